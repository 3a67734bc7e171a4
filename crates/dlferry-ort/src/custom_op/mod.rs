//! Operators whose kernels are Rust closures.
//!
//! A [`CustomOp`] is only a definition. When a session is created, [`registry`] selects the
//! operators that match the model, and [`callbacks`] builds the table of C functions for each of
//! them.

mod attributes;
mod callbacks;
mod context;
mod definition;
mod hints;
mod infer;
mod names;
mod port;
mod registry;
mod usage;

pub use attributes::Attributes;
pub(crate) use callbacks::take_kernel_error;
pub use context::KernelContext;
pub use definition::CustomOp;
pub(crate) use definition::count_required_outputs;
#[cfg(feature = "fold")]
pub(crate) use definition::is_pure;
pub(crate) use names::resolve_name_conflicts;
pub use port::Port;
pub(crate) use registry::Registry;
pub(crate) use usage::Usage;
