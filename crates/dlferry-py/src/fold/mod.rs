//! `dlferry.fold` and `dlferry.compare`.

pub(crate) mod compare;
pub(crate) mod comparison;
pub(crate) mod executor;
pub(crate) mod function;
pub(crate) mod report;
