//! The tensor types, with their dtypes, layouts and views.

mod accessors;
pub(crate) mod byte_order;
mod cast;
pub(crate) mod copy;
pub(crate) mod descriptor;
pub(crate) mod dtype;
pub(crate) mod element;
pub(crate) mod indexing;
mod into_vec;
pub(crate) mod layout;
#[cfg(feature = "ndarray")]
mod ndarray_interop;
pub(crate) mod owned;
pub(crate) mod raw_parts;
pub(crate) mod scalar;
pub(crate) mod storage;
pub(crate) mod strings;
pub(crate) mod view;
