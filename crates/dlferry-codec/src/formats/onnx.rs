//! The weights of an ONNX model.

use std::sync::Arc;

use dlferry_bridge::{CopyPolicy, Error, Result, Value, ValueType, error};

use super::contents::{Contents, Item, TensorSource};
use crate::{
    Model, SaveOptions, Saved, StoredTensor,
    io::{DataFiles, Payload, Target},
    proto::{
        SparseTensorProto, TensorProto,
        walk::{AnyTensor, AnyTensorRef},
    },
};

type OwnedMessage = AnyTensor<Box<TensorProto>, Box<SparseTensorProto>>;

/// A [`StoredTensor`] that owns its messages.
struct Weight {
    message: OwnedMessage,
    duplicates: Vec<OwnedMessage>,
    files: Arc<DataFiles>,
}

fn clone_message(message: AnyTensorRef<'_>) -> OwnedMessage {
    match message {
        AnyTensor::Dense(tensor) => AnyTensor::Dense(tensor.clone().into()),
        AnyTensor::Sparse(sparse) => AnyTensor::Sparse(sparse.clone().into()),
    }
}

fn borrow_message(message: &OwnedMessage) -> AnyTensorRef<'_> {
    match message {
        AnyTensor::Dense(tensor) => AnyTensor::Dense(tensor),
        AnyTensor::Sparse(sparse) => AnyTensor::Sparse(sparse),
    }
}

impl TensorSource for Weight {
    fn value_type(&self) -> Result<ValueType> {
        borrow_message(&self.message).get_value_type()
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        let stored = StoredTensor::new("".into(), borrow_message(&self.message), &self.files, None);
        let duplicates = self.duplicates.iter().map(borrow_message).collect();
        StoredTensor { duplicates, ..stored }.read_value(copy)
    }

    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        // Only `read` compares the duplicates.
        if !self.duplicates.is_empty() {
            return Ok(None);
        }
        borrow_message(&self.message).get_raw_payload(&self.files)
    }
}

pub(super) fn read_file(file: Payload, files: &DataFiles) -> Result<Contents> {
    Ok(collect_model_contents(&Model::decode(file.bytes(), files)?))
}

pub(crate) fn collect_model_contents(model: &Model) -> Contents {
    let files = Arc::new(model.files.clone());
    let make_item = |stored: StoredTensor<'_>| {
        let duplicates = stored.duplicates.into_iter().map(clone_message).collect();
        let message = clone_message(stored.message);
        Item::new(stored.name, Weight { message, duplicates, files: files.clone() })
    };
    let contents =
        Contents::new(model.weights().into_iter().map(make_item).collect(), model.metadata());
    Contents { files: model.files.clone(), path: model.path().map(Into::into), ..contents }
}

/// Always fails, since a model cannot be built from tensors alone.
pub(super) fn write_file(_: &Contents, target: &Target, _: &SaveOptions) -> Result<Saved> {
    Err(make_write_error(target))
}

pub(super) fn make_write_error(target: &Target) -> Error {
    error!(
        InvalidArgument,
        "{}: tensors are saved as .pb, .npy, .npz or .safetensors, or as shards with an index such \
         as model.safetensors.index.json, not as an ONNX model",
        target.path().display()
    )
}
