//! Splits a model into a small message and its weights, and merges them again, for libraries that
//! edit graphs without accessing weights.
//!
//! In the message, each weight is a placeholder: an external tensor whose location is its index.

use std::{collections::BTreeMap, ptr};

use dlferry_bridge::{CopyPolicy, Result, Value, error};

use super::{duplicates::list_duplicates, tensor_container::TensorContainer};
use crate::{
    Model, ModelEditor, Storage, StoredTensor,
    io::{LARGE_PAYLOAD, get_external_data_value},
    model::editor::stream::Ownership,
    proto::{
        StringStringEntryProto, TensorProto, data_type,
        walk::{self, AnyTensor},
    },
    wire::{Alignment, Framing},
};

/// A model whose weights have been replaced by placeholders.
pub struct StrippedModel {
    /// The serialized model with placeholders.
    pub message: Vec<u8>,
    /// The name and the message of each weight, by placeholder index.
    pub weights: Vec<(String, TensorProto)>,
    /// A model without a graph, which owns the files that `weights` are read from.
    pub file_owner: Model,
}

/// Applies `editor` to `model` and strips its weights. Sparse tensors become dense. Only the dtype
/// and shape of a new value are kept unless it is [shared](Ownership::Shared).
pub fn strip_weights(model: &Model, editor: &ModelEditor<'_>) -> Result<StrippedModel> {
    let tensors = editor.compute_values().map(|result| match result? {
        (name, Value::Tensor(tensor), Ownership::Owned | Ownership::Borrowed) => {
            let data_type = Some(tensor.dtype().to_onnx()?);
            let (name, dims) = (Some(name.into()), tensor.shape().to_vec());
            let mut without_values = TensorProto { name, data_type, dims, ..Default::default() };
            without_values.set_external_data(Vec::new());
            Ok(without_values)
        }
        (name, value, _) => TensorProto::from_value(name, &value, CopyPolicy::IfNeeded),
    });
    let edited = editor.apply_tensors(model.clone(), tensors.collect::<Result<_>>()?)?;
    // A library that indexes initializers by name drops duplicates. An edit sets all of one name.
    for stored in list_duplicates(edited.proto(), &edited.files) {
        if !editor.is_assigned(stored.name()) {
            stored.check_duplicates()?;
        }
    }
    let mut model = densify_tensors(&edited)?;

    let is_weight = |stored: &StoredTensor<'_>| {
        let is_large = stored.nbytes().is_ok_and(|len| len >= LARGE_PAYLOAD);
        let is_numeric =
            stored.proto().is_some_and(|proto| proto.data_type != Some(data_type::STRING));
        stored.storage() == Storage::External
            || (is_numeric && (is_large || stored.is_initializer()))
    };
    // `names` has an entry for each tensor, in traversal order. Only weights have a name.
    let tensors = model.tensors().into_iter();
    let names: Vec<Option<String>> =
        tensors.map(|stored| is_weight(&stored).then(|| stored.name().into())).collect();
    let mut names = names.into_iter();
    let mut proto = std::mem::take(model.proto_mut());
    let mut weights = Vec::new();
    walk::mutable::visit_model(&mut proto, &mut |_, message| {
        if let (Some(name), AnyTensor::Dense(tensor)) = (names.next().flatten(), message) {
            let placeholder = make_placeholder(tensor, weights.len());
            weights.push((name, std::mem::replace(tensor, placeholder)));
        }
    });
    let message = proto.to_encoder(Alignment::Off).into_vec()?;
    Ok(StrippedModel { message, weights, file_owner: model })
}

/// Replaces each placeholder of `model` by the item of `weights` at its index, and returns the
/// placeholders' names.
///
/// A weight is a message with the model that owns its files, or `None` if the caller assigns the
/// value afterwards.
pub fn merge_weights(
    model: &mut Model,
    weights: &[Option<(&Model, &TensorProto)>],
) -> Result<Vec<String>> {
    let mut names = vec![String::new(); weights.len()];
    for stored in model.tensors() {
        if let Some(index) = stored.proto().and_then(get_placeholder_index)
            && let Some(name) = names.get_mut(index)
        {
            *name = stored.name().into();
        }
    }
    let mut files = model.files.clone();
    model.proto_mut().try_for_each_tensor(|tensor| {
        if !tensor.is_external() {
            return Ok(());
        }
        let weight = get_placeholder_index(tensor).and_then(|index| weights.get(index));
        let weight = weight.ok_or_else(|| {
            error!(ExternalData, "tensor {:?}: external data was not found: expected the data file that `location` names", tensor.name)
        })?;
        tensor.clear_external_data();
        let Some((source, stored)) = *weight else { return Ok(()) };
        let mut values = stored.clone();
        if stored.is_external() {
            values.inline_external_data(&source.files)?;
            files.prefers_data_file = true;
        }
        let TensorProto { name, doc_string, metadata_props, .. } = std::mem::take(tensor);
        *tensor = TensorProto { name, doc_string, metadata_props, ..values };
        Ok(())
    })?;
    // Many weights share one source, so the sources are deduplicated by address.
    let sources = weights.iter().flatten().map(|&(source, _)| (ptr::from_ref(source), source));
    for source in BTreeMap::from_iter(sources).values() {
        files.merge_files(&source.files);
    }
    model.files = files;
    Ok(names)
}

fn densify_tensors(model: &Model) -> Result<Model> {
    let mut editor = ModelEditor::new();
    for stored in model.tensors().into_iter().filter(|stored| stored.storage() == Storage::Sparse) {
        editor.set_weight_with(stored.name().to_owned(), move || {
            stored.to_value(CopyPolicy::IfNeeded)
        });
    }
    editor.apply(model)
}

fn make_placeholder(tensor: &TensorProto, index: usize) -> TensorProto {
    let TensorProto { name, data_type, dims, doc_string, metadata_props, .. } = tensor.clone();
    let mut placeholder =
        TensorProto { name, data_type, dims, doc_string, metadata_props, ..Default::default() };
    placeholder.set_external_data(vec![StringStringEntryProto::new("location", index.to_string())]);
    placeholder
}

fn get_placeholder_index(tensor: &TensorProto) -> Option<usize> {
    let location = get_external_data_value(tensor, "location").filter(|_| tensor.is_external())?;
    location.to_str_lossy().parse().ok()
}
