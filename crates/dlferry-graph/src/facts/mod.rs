//! Static information about values: a [`Fact`], whose dimensions are [symbols](crate::symbols).
//!
//! A fact such as `float32[n, 2 * m]` is true in every run that computes the value. The dtype, the
//! rank, a dimension or the elements may each be unknown. Elements are tracked only for small
//! tensors, because models compute shapes in those.

mod container;
mod declared;
mod fact;

pub use container::ITEM_BYTES;
pub use declared::DimResolver;
pub use dlferry_codec::proto::data_type;
pub use fact::{Contents, Fact, MAX_ELEMENTS, Optional, STRING_BYTES, Sequence, StringBounds};
