//! The interface through which the constant folder runs nodes, so that it depends on no runtime.

use std::path::Path;

use dlferry_bridge::{Result, Tensor, Value};

/// Runs the constant parts of a model, so that folded results have the runtime's own arithmetic.
///
/// If a method returns an error, the nodes that caused it stay in the model, and the report gives
/// the error as their reason. Three error kinds abort the fold instead:
/// [`RuntimeMissing`](dlferry_bridge::ErrorKind::RuntimeMissing),
/// [`Cancelled`](dlferry_bridge::ErrorKind::Cancelled), and [`Io`](dlferry_bridge::ErrorKind::Io)
/// with `Interrupted`.
pub trait Executor {
    /// Runs `model`, a small serialized ONNX model whose weights are all in `inputs`, and returns
    /// its outputs in graph order. The outputs of `model` declare no type.
    ///
    /// The inputs are contiguous CPU tensors, and must not be modified. The fold retains the
    /// outputs, so a later run must not reuse their memory. An output may alias an input.
    ///
    /// # Errors
    ///
    /// An implementation returns an error of any kind if it cannot run `model`.
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>>;

    /// Runs `model` like [`run`](Self::run), but also accepts strings and sequences. A fold always
    /// calls this method. The default implementation forwards tensors to `run`.
    ///
    /// # Errors
    ///
    /// The default implementation returns the errors of `run`, and `DType` if an input is not a
    /// tensor, in which case its consumers are not folded.
    fn run_values(&self, model: &[u8], inputs: &[(&str, Value)]) -> Result<Vec<Value>> {
        let tensors = inputs.iter().map(|(name, value)| Ok((*name, value.as_tensor()?.clone())));
        let outputs = self.run(model, &tensors.collect::<Result<Vec<_>>>()?)?;
        Ok(outputs.into_iter().map(Value::from).collect())
    }

    /// Checks that the runtime can load `model`, whose weights have been converted to inputs,
    /// without running it. The default implementation accepts every model.
    ///
    /// # Errors
    ///
    /// An implementation returns an error of any kind if the runtime rejects `model`. A fold then
    /// tries to repair the model. The repair needs fewer loads if the message contains the name of
    /// the rejected node; if it contains several node names, the last is used.
    fn load(&self, model: &[u8]) -> Result<()> {
        let _ = model;
        Ok(())
    }

    /// Checks `model` like [`load`](Self::load), but need only infer its shapes. A fold calls this
    /// instead if `model` needs no kernel that the original does not. The default implementation
    /// calls `load`.
    ///
    /// # Errors
    ///
    /// As for `load`.
    fn check_shapes(&self, model: &[u8]) -> Result<()> {
        self.load(model)
    }

    /// Runs the model file at `path`, whose data file is in the same directory. The check calls
    /// this method so that the runtime reads the folded model as it will be saved. The default
    /// implementation returns `None`, and the check then reads the file and calls
    /// [`run_values`](Self::run_values).
    ///
    /// # Errors
    ///
    /// An implementation returns an error of any kind if it cannot run the model, which fails the
    /// check.
    fn run_file(&self, path: &Path, inputs: &[(&str, Value)]) -> Option<Result<Vec<Value>>> {
        let _ = (path, inputs);
        None
    }

    /// Returns whether the custom operator `op_type` of `domain` is deterministic and has no side
    /// effects. Only then are its nodes folded and merged. The default implementation returns
    /// false.
    fn is_pure(&self, domain: &str, op_type: &str) -> bool {
        let _ = (domain, op_type);
        false
    }
}
