//! Constant folding for ONNX models: exact, in bounded memory, on any [`Executor`]. The crate also
//! [compares](compare()) two models, and re-exports shape inference ([`infer()`]) and submodel
//! extraction ([`extract()`]).
//!
//! The folded model computes bit-identical results, keeps its inputs, outputs and metadata, and
//! grows by at most a [budget](MaxGrowth). Shapes and shape arithmetic are computed symbolically;
//! the executor runs every other constant node.
//!
//! ```
//! use dlferry::{DType, Error, ErrorKind, Model, Result, Tensor, ValueType, proto::*};
//! use dlferry::fold::{Executor, FoldOptions, fold};
//!
//! struct NoRuntime;
//!
//! impl Executor for NoRuntime {
//!     fn run(&self, _: &[u8], _: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
//!         Err(Error::new(ErrorKind::Unsupported, "this executor runs nothing"))
//!     }
//! }
//!
//! let graph = GraphProto::new(
//!     "size",
//!     [NodeProto::new("Size", ["x"], ["y"])],
//!     [ValueInfoProto::new("x", &ValueType::fixed(DType::FLOAT32, &[2, 3]))?],
//!     [ValueInfoProto::new("y", &ValueType::fixed(DType::INT64, &[]))?],
//! );
//! let (folded, report) = fold(Model::new(ModelProto::new(graph, 21)), &NoRuntime, &FoldOptions::new())?;
//! assert_eq!(report.nodes_after(), 0);
//! assert_eq!(folded.tensor("y")?.to_tensor(Default::default())?.as_slice::<i64>()?, [6]);
//! # Ok::<(), Error>(())
//! ```

#![forbid(unsafe_code)]

mod check;
mod controls;
mod evaluate;
mod executor;
mod interface;
mod job;
mod options;
mod pipeline;
mod progress;
mod report;
mod rewrite;
mod serialize;

pub use check::{
    Difference, Tolerance,
    compare::{
        Change, CompareOptions, Comparison, DifferingNode, Part, compare, compare_weights,
        is_checkpoint,
    },
};
pub use dlferry_graph::{Extraction, InferOptions, Inference, Loss, extract, infer::infer, verify};
pub use executor::Executor;
pub use job::{fold, fold_to_file};
pub use options::{FoldOptions, MaxGrowth};
pub use progress::Stage;
pub use report::{FusedNode, LeftNode, Reason, Report};

/// Unstable items for the other dlferry crates.
#[doc(hidden)]
pub mod internal {
    pub use crate::check::find_accepted_inputs;
}
