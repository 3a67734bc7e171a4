//! The graph representation of an ONNX model, and the analyses that need no runtime: symbolic
//! dimensions, operator definitions, shape inference, extraction and verification.
//!
//! Programs use [`infer()`], [`extract()`] and
//! [`verify()`] through `dlferry::fold`. The hidden modules are shared with the
//! constant folder and are not a stable API.
//!
//! Dependencies run in one direction: `infer` uses `ops`, which uses `facts`, which uses `symbols`.
//! `graph` holds the structure only. Each analysis stores its results in its own side table.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod dim_expressions;
#[doc(hidden)]
pub mod errors;
mod extract;
#[doc(hidden)]
pub mod facts;
#[doc(hidden)]
pub mod fixed_dims;
#[doc(hidden)]
pub mod graph;
#[doc(hidden)]
pub mod infer;
#[doc(hidden)]
pub mod ops;
#[doc(hidden)]
pub mod protos;
#[doc(hidden)]
pub mod symbols;
mod verify;
#[doc(hidden)]
pub mod weights;

pub use extract::{Extraction, extract};
pub use infer::{InferOptions, Inference, Loss, infer};
pub use verify::verify;
