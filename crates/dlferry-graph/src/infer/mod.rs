//! Shape inference: computes the facts of a graph's values, without modifying the graph or running
//! an executor.
//!
//! For `x` of shape `[n, 6]`, it infers these facts:
//!
//! ```text
//! s = Shape(x)             int64[2]    with the elements n, 6
//! b = Gather(s, [0])       int64[1]    with the element n
//! t = Concat(b, [2, -1])   int64[3]    with the elements n, 2, -1
//! y = Reshape(x, t)        float32[n, 2, 3]
//! ```
//!
//! The shape rules are in [`ops`](crate::ops). This module applies them, including in subgraphs and
//! functions.

mod analysis;
mod annotate;
mod custom_rules;
mod dead_branches;
mod driver;
mod fingerprint;
mod functions;
mod inference;
mod losses;
mod model;
mod names;
mod options;
mod requirements;
mod stored;

pub use analysis::Analysis;
pub use driver::Driver;
pub use functions::{Functions, MAX_CALL_DEPTH, MAX_EXPANSION};
pub use inference::Inference;
pub use losses::Loss;
pub use model::infer;
pub use options::InferOptions;
pub use requirements::{InputRequirements, is_mask_name};
