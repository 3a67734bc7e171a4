//! Converts between `TensorProto` messages and values.

mod align;
mod decode;
mod encode;
pub(crate) mod sparse;
pub(crate) mod storage;
pub(crate) mod stored;
mod typed;
mod varints;
