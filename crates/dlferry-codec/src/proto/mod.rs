//! ONNX's protobuf messages and enums.
//!
//! A message preserves unknown fields, and shares the memory that it was decoded from. Messages
//! gain fields as ONNX does, so create them with a constructor or `Default`. Each enum is a module
//! of `i32` constants, such as [`data_type::FLOAT`].
//!
//! ```
//! use dlferry::{DType, Model, ValueType, proto::*};
//!
//! let float = ValueType::fixed(DType::FLOAT32, &[2]);
//! let graph = GraphProto::new(
//!     "leaky",
//!     [NodeProto::new("LeakyRelu", ["x"], ["y"]).with(AttributeProto::float("alpha", 0.1))],
//!     [ValueInfoProto::new("x", &float)?],
//!     [ValueInfoProto::new("y", &float)?],
//! );
//! let bytes = Model::new(ModelProto::new(graph, 21)).to_bytes()?;
//! let model = Model::from_bytes(bytes, Default::default())?;
//! assert_eq!(model.outputs()[0].value_type(), &float);
//! # Ok::<(), dlferry::Error>(())
//! ```

mod build;
pub(crate) mod find;
#[rustfmt::skip]
mod generated;
pub(crate) mod nodes;
pub(crate) mod read_by_value;
mod types;
pub(crate) mod walk;

pub use generated::*;

pub use crate::wire::{packed::Packed, text::Text};
