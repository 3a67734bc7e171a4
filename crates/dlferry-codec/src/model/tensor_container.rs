//! The operations that loading and saving require of a file's top-level message.

use std::collections::HashSet;

use dlferry_bridge::Result;

use crate::{
    io::{DataFiles, get_external_data_value},
    proto::{
        ModelProto, TensorProto,
        read_by_value::find_names_read_by_value,
        walk::{self, AnyTensor, Root, TensorRole},
    },
    wire::Framing,
};

/// The storage from which both ONNX Runtime and onnx can read a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readable {
    Anywhere,
    OnlyInline,
}

/// A message that can be the top level of a file: a model, a tensor or a container.
pub(crate) trait TensorContainer: Framing {
    /// Visits every dense tensor, and both parts of every sparse tensor.
    fn for_each_tensor(&mut self, visit: &mut dyn FnMut(&mut TensorProto));

    /// Returns the message if it is a model.
    fn as_model(&self) -> Option<&ModelProto> {
        None
    }

    /// Returns the [`Readable`] of each tensor, in the order of
    /// [`for_each_tensor`](Self::for_each_tensor).
    fn list_readability(&mut self) -> Vec<Readable> {
        let mut readabilities = Vec::new();
        self.for_each_tensor(&mut |_| readabilities.push(Readable::Anywhere));
        readabilities
    }

    /// Visits the tensors until the first error, and prefixes that error with the tensor's name.
    fn try_for_each_tensor(
        &mut self,
        mut visit: impl FnMut(&mut TensorProto) -> Result<()>,
    ) -> Result<()> {
        self.visit_until_error(|tensor| {
            visit(tensor).map_err(|error| error.context(tensor.format_label()))
        })
    }

    /// Visits the tensors until the first error, and returns that error unchanged.
    fn visit_until_error(
        &mut self,
        mut visit: impl FnMut(&mut TensorProto) -> Result<()>,
    ) -> Result<()> {
        let mut result = Ok(());
        self.for_each_tensor(&mut |tensor| {
            if result.is_ok() {
                result = visit(tensor);
            }
        });
        result
    }

    /// Opens the data files now, so that they stay readable if a later save replaces them. A file
    /// that cannot be opened is reported when one of its tensors is read.
    fn open_data_files(&mut self, files: &DataFiles) {
        let mut locations = HashSet::new();
        self.for_each_tensor(&mut |tensor| {
            if tensor.is_external() {
                locations.extend(get_external_data_value(tensor, "location").cloned());
            }
        });
        for location in locations {
            let _ = files.open_data_file(&location);
        }
    }
}

impl TensorContainer for ModelProto {
    fn for_each_tensor(&mut self, visit: &mut dyn FnMut(&mut TensorProto)) {
        walk::mutable::visit_model(self, &mut |_, message| message.for_each_dense(visit));
    }

    fn as_model(&self) -> Option<&ModelProto> {
        Some(self)
    }

    fn list_readability(&mut self) -> Vec<Readable> {
        let read_by_value = find_names_read_by_value(self);
        let mut readabilities = Vec::new();
        walk::mutable::visit_model(self, &mut |location, message| {
            let is_inline_only = match location.role {
                // onnx loads no external data for sparse tensors or for initializers inside
                // functions, and its checker then fails.
                _ if matches!(message, AnyTensor::Sparse(_)) => true,
                TensorRole::Initializer if location.scope.root == Root::Function => true,
                TensorRole::Initializer => {
                    message.name().is_some_and(|name| read_by_value.contains(name))
                }
                TensorRole::Constant(output) => read_by_value.contains(output),
                // A kernel reads its attributes without access to the model's directory.
                TensorRole::Attribute => true,
                TensorRole::ListAttribute => false,
            };
            let readable = if is_inline_only { Readable::OnlyInline } else { Readable::Anywhere };
            message.for_each_dense(&mut |_| readabilities.push(readable));
        });
        readabilities
    }
}
