//! `dlferry.Tensor` and `dlferry.StringTensor`, and conversions between them and Python objects.

pub(crate) mod dtype;
mod exchange_api;
mod from_list;
pub(crate) mod from_python;
pub(crate) mod indexing;
pub(crate) mod numeric;
pub(crate) mod pickling;
pub(crate) mod raw;
mod rows;
pub(crate) mod strings;
pub(crate) mod to_python;
