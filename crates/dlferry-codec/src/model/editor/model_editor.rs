//! The public editing API.

use std::{fmt, path::Path};

use dlferry_bridge::{CopyPolicy, Result, Value, bail};
use foldhash::{HashMap, HashSet};

use super::{
    splice::splice_tensors,
    stream::{Ownership, write_values},
    unused::check_new_weights,
};
use crate::{
    ExternalData, Model, ModelWriter, SaveOptions, Saved, Storage,
    context::add_path_context,
    model::payloads::get_external_data_len,
    proto::{StringStringEntryProto, TensorProto, find::to_str_lossy},
};

type ValueSource<'a> = Box<dyn Fn() -> Result<(Value, Ownership)> + Send + Sync + 'a>;

/// A batch of edits to a model's weights and metadata.
///
/// Tensors are identified by [name](crate::StoredTensor::name). An edit also updates the declared
/// type of the tensor, and removes the `value_info` entries that it may have invalidated. The last
/// edit of a name takes precedence. No model changes until [`apply`](Self::apply) or
/// [`save`](Self::save) creates an edited copy.
///
/// ```
/// use dlferry::{CopyPolicy, DType, Model, ModelEditor, SaveOptions, Tensor};
///
/// # let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("edited.onnx");
/// let model = Model::open(source)?;
/// let mut editor = ModelEditor::new();
/// editor.set_weight_with("bias", || Ok(Tensor::zeros(DType::FLOAT32, &[2])?.into()));
/// editor.set_metadata("version", "2");
/// editor.save(&model, &path, SaveOptions::new())?;
///
/// let bias = Model::open(&path)?.tensor("bias")?.to_tensor(CopyPolicy::IfNeeded)?;
/// assert_eq!(bias.as_slice::<f32>()?, [0.0, 0.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
pub struct ModelEditor<'a> {
    /// The edited tensors in insertion order. A removed tensor has no source.
    weights: Vec<(String, Option<ValueSource<'a>>)>,
    /// The index of each name in `weights`.
    indices: HashMap<String, usize>,
    /// The edited metadata entries. A removed entry has no value.
    metadata: Vec<(String, Option<String>)>,
}

impl<'a> ModelEditor<'a> {
    /// Creates an editor without edits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns true if the editor has no edits.
    pub fn is_empty(&self) -> bool {
        self.weights.is_empty() && self.metadata.is_empty()
    }

    /// Sets the tensor `name` to `value`, whose memory the edited model shares. A sparse tensor
    /// becomes dense. If no tensor has that name, this adds an initializer, which a node must use.
    pub fn set_weight(&mut self, name: impl Into<String>, value: impl Into<Value>) -> &mut Self {
        let value = value.into();
        self.set_weight_source(name, move || Ok((value.clone(), Ownership::Shared)))
    }

    /// Sets the tensor `name` to the result of `compute`, which each [`apply`](Self::apply) or
    /// [`save`](Self::save) calls once.
    pub fn set_weight_with(
        &mut self,
        name: impl Into<String>,
        compute: impl Fn() -> Result<Value> + Send + Sync + 'a,
    ) -> &mut Self {
        self.set_weight_source(name, move || Ok((compute()?, Ownership::Owned)))
    }

    /// Sets the tensor `name` to the result of `source`, which also reports who owns the memory.
    #[doc(hidden)]
    pub fn set_weight_source(
        &mut self,
        name: impl Into<String>,
        source: impl Fn() -> Result<(Value, Ownership)> + Send + Sync + 'a,
    ) -> &mut Self {
        self.insert_edit(name.into(), Some(Box::new(source)))
    }

    /// Removes the tensor `name` if it exists. Removing a Constant node's tensor removes the node.
    /// The tensor's consumers are not changed, so the model is invalid if any remain.
    pub fn remove_weight(&mut self, name: impl Into<String>) -> &mut Self {
        self.insert_edit(name.into(), None)
    }

    /// Adds or replaces the `metadata_props` entry `key`.
    pub fn set_metadata(&mut self, key: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.metadata.push((key.into(), Some(value.into())));
        self
    }

    /// Removes the `metadata_props` entry `key` if it exists.
    pub fn remove_metadata(&mut self, key: impl Into<String>) -> &mut Self {
        self.metadata.push((key.into(), None));
        self
    }

    /// Returns an edited copy of `model`, with all new values in memory.
    ///
    /// # Errors
    /// `Name` if a name is ambiguous, or a new initializer is unused or has the name of a node
    /// output. `DType` if ONNX cannot store a value, `Unsupported` for an item of a list of sparse
    /// tensors, and any error of a `compute` function.
    pub fn apply(&self, model: &Model) -> Result<Model> {
        check_new_weights(model, &self.list_assigned_names())?;
        let tensors = self.compute_values().map(|result| {
            let (name, value, ownership) = result?;
            let is_borrowed = ownership == Ownership::Borrowed;
            let copy = if is_borrowed { CopyPolicy::Always } else { CopyPolicy::IfNeeded };
            TensorProto::from_value(name, &value, copy)
        });
        self.apply_tensors(model.clone(), tensors.collect::<Result<_>>()?)
    }

    /// Saves an edited copy of `model` as [`Model::save`] does. Each computed value is written
    /// while the next is computed, so memory use does not grow with the size of the model.
    ///
    /// # Errors
    /// The errors of [`apply`](Self::apply) and [`Model::save`].
    pub fn save(
        &self,
        model: &Model,
        path: impl AsRef<Path>,
        options: SaveOptions,
    ) -> Result<Saved> {
        self.save_if_approved(model, path.as_ref(), &options, &|| Ok(()))
    }

    /// Saves like [`save`](Self::save), but replaces no file unless `approve` succeeds.
    #[doc(hidden)]
    pub fn save_if_approved(
        &self,
        model: &Model,
        path: &Path,
        options: &SaveOptions,
        approve: &dyn Fn() -> Result<()>,
    ) -> Result<Saved> {
        check_new_weights(model, &self.list_assigned_names())
            .map_err(|error| error.context(format_args!("{} was not saved", path.display())))?;
        let mut model = model.clone();
        self.record_data_file(&mut model);
        let is_external = match options.external {
            ExternalData::Auto => model.files.prefers_data_file,
            external => external == ExternalData::Always,
        };
        let writer = ModelWriter::from_files(&model.files, path, is_external)?;
        let (tensors, writer) = write_values(self.compute_values(), writer)?;
        let mut model = self.apply_tensors(model, tensors)?;
        let tensors = model.count_tensors();
        let saved = writer.save_if_approved(std::mem::take(model.proto_mut()), options, approve)?;
        Ok(Saved { tensors, ..saved })
    }

    /// Returns the structure and metadata of the edited model, in which each assigned tensor is
    /// empty. No value is computed.
    #[doc(hidden)]
    pub fn apply_without_values(&self, model: &Model) -> Result<Model> {
        let make_empty = |name: &str| TensorProto { name: Some(name.into()), ..Default::default() };
        let mut model = model.clone();
        self.edit_model(
            &mut model,
            self.list_assigned_names().into_iter().map(make_empty).collect(),
        )?;
        Ok(model)
    }

    /// Returns true if the editor assigns a value to the tensor `name`.
    #[doc(hidden)]
    pub fn is_assigned(&self, name: &str) -> bool {
        self.indices.get(name).is_some_and(|&index| self.weights[index].1.is_some())
    }

    fn insert_edit(&mut self, name: String, source: Option<ValueSource<'a>>) -> &mut Self {
        let index = *self.indices.entry(name.clone()).or_insert(self.weights.len());
        match self.weights.get_mut(index) {
            Some(edit) => edit.1 = source,
            None => self.weights.push((name, source)),
        }
        self
    }

    fn list_assigned_names(&self) -> Vec<&str> {
        let assigned = self.weights.iter().filter(|(_, source)| source.is_some());
        assigned.map(|(name, _)| name.as_str()).collect()
    }

    /// Computes the value of each assigned tensor when the iterator is advanced to it.
    pub(crate) fn compute_values(&self) -> impl Iterator<Item = Result<(&str, Value, Ownership)>> {
        self.weights.iter().filter_map(|(name, source)| {
            Some(source.as_ref()?().map(|(value, ownership)| (name.as_str(), value, ownership)))
        })
    }

    /// Applies the edits, given the encoded results of [`compute_values`](Self::compute_values).
    pub(crate) fn apply_tensors(
        &self,
        mut model: Model,
        tensors: Vec<TensorProto>,
    ) -> Result<Model> {
        if !self.is_empty() {
            self.record_data_file(&mut model);
            self.edit_model(&mut model, tensors)?;
            self.check_node_output_names(&model)?;
        }
        Ok(model)
    }

    fn edit_model(&self, model: &mut Model, tensors: Vec<TensorProto>) -> Result<()> {
        let removed = self.weights.iter().filter(|(_, source)| source.is_none());
        let removed_names = removed.map(|(name, _)| name.as_str()).collect();
        splice_tensors(model.proto_mut(), &self.list_assigned_names(), tensors, &removed_names)?;
        let entries = &mut model.proto_mut().metadata_props;
        for (key, value) in &self.metadata {
            let has_key = |entry: &StringStringEntryProto| to_str_lossy(&entry.key) == **key;
            let index = entries.iter().position(has_key).unwrap_or(entries.len());
            entries.retain(|entry| !has_key(entry));
            if let Some(value) = value {
                entries.insert(index, StringStringEntryProto::new(&**key, &**value));
            }
        }
        Ok(())
    }

    /// Rejects an assigned initializer that has the name of a node output, since ONNX Runtime would
    /// silently use the output instead.
    fn check_node_output_names(&self, model: &Model) -> Result<()> {
        let Some(graph) = &model.proto().graph else { return Ok(()) };
        let outputs: HashSet<_> = graph.node.iter().flat_map(|node| &node.output).collect();
        for name in graph.initializer.iter().filter_map(|tensor| tensor.name.as_ref()) {
            if outputs.contains(name)
                && str::from_utf8(name).is_ok_and(|name| self.is_assigned(name))
            {
                bail!(Name, "weight {name:?} conflicts with a node output; expected a unique name");
            }
        }
        Ok(())
    }

    /// Records that `model` has a data file, before the edits replace its external tensors.
    fn record_data_file(&self, model: &mut Model) {
        if self.weights.iter().any(|(_, source)| source.is_some()) {
            model.files.prefers_data_file |= get_external_data_len(model) > 0;
        }
    }
}

impl fmt::Debug for ModelEditor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelEditor")
            .field("assigned", &self.list_assigned_names())
            .field("metadata", &self.metadata)
            .finish_non_exhaustive()
    }
}

impl Model {
    /// Sets the dense tensor [`name`](crate::StoredTensor::name) to `value`, whose memory the model
    /// then shares. The tensor keeps its doc string and metadata. Its declared type is updated, and
    /// the `value_info` entries that may have become invalid are removed. A [`ModelEditor`] is
    /// faster for many tensors.
    ///
    /// # Errors
    /// `Name` if `name` is unknown or ambiguous, `Unsupported` if the tensor is sparse, and `DType`
    /// if ONNX cannot store `value`.
    pub fn replace(&mut self, name: &str, value: &Value) -> Result<()> {
        if self.find_tensor(name)?.storage() == Storage::Sparse {
            bail!(Unsupported, "tensor {name:?} is sparse, and only dense tensors can be replaced");
        }
        let tensor = TensorProto::from_value(name, value, CopyPolicy::IfNeeded)
            .map_err(|error| add_path_context(self.path(), error))?;
        ModelEditor::new().set_weight(name, value.clone()).edit_model(self, vec![tensor])
    }
}
