//! The native parts of `dlferry.Model` and `dlferry.infer`.

pub(crate) mod edits;
pub(crate) mod infer;
pub(crate) mod native;
pub(crate) mod source;
pub(crate) mod value_info;
