//! Reads and writes named tensors in each `Format`.
//!
//! Each format is a module with a `read_file` and a `write_file`, which convert between a file and
//! `Contents`. `dispatch` selects the module.

mod archive;
pub(crate) mod contents;
pub(crate) mod convert;
pub(crate) mod detect;
mod device;
pub(crate) mod directory;
mod dispatch;
pub(crate) mod format;
mod npy;
mod npz;
pub(crate) mod onnx;
mod pb;
mod pytorch;
mod read_ahead;
mod safetensors;
pub(crate) mod sharded;
pub(crate) mod single_value;
pub(crate) mod totals;
pub(crate) mod weights;
pub(crate) mod writer;

pub(crate) use sharded::index::Index;
