//! Conversions between dlferry's values and types and ONNX Runtime's `OrtValue` and `OrtTypeInfo`.

pub(crate) mod attribute;
pub(crate) mod bools;
pub(crate) mod borrow;
pub(crate) mod borrowed_ranges;
pub(crate) mod elements;
pub(crate) mod extract;
pub(crate) mod raw_tensor;
pub(crate) mod strings;
pub(crate) mod type_check;
pub(crate) mod types;
