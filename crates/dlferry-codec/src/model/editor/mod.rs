//! Applies a batch of weight and metadata edits to a model.
//!
//! New values are requested one at a time, so that a save does not keep them all in memory. Each is
//! encoded as a `TensorProto`. `stream` writes the payloads to a temporary file, `splice` inserts
//! the tensors into the model, and `declarations` updates the declared types.

mod declarations;
pub(crate) mod model_editor;
mod splice;
pub(crate) mod stream;
mod unused;
