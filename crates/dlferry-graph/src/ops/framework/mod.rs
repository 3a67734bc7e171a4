//! The types and shared rules with which the categories describe operators.

mod builder;
mod common;
pub mod context;
pub mod cost;
pub mod elements;
pub mod fractions;
mod operator;
mod partial_floats;
mod properties;
mod string_bounds;
pub mod subgraph;
#[cfg(test)]
pub mod testing;

pub use common::{infer_same_shape, match_single_input, match_unchanged_shape};
pub use context::{Diagnosis, InferenceContext, normalize_axis};
pub use cost::{Cost, MAX_STEPS};
pub use operator::{NativeInputs, NativeKernel, Operator};
pub use properties::{AppliedTwice, Arithmetic, Kind, Purity, SignalingNans};
pub use subgraph::{Body, FirstIteration};
