//! Reads and writes tensors and checkpoints.

pub(crate) mod decode;
pub(crate) mod files;
pub(crate) mod weight_reader;
pub(crate) mod weights;
