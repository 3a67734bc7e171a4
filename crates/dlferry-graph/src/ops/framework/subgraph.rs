//! The types that the inference driver, which traverses subgraphs, exchanges with control-flow
//! rules.

use crate::facts::Fact;

/// The inferred facts of a subgraph.
pub struct Body {
    pub inputs: Vec<Fact>,
    pub outputs: Vec<Fact>,
    /// Whether the subgraph contains a node that fails in every run.
    pub must_fail: bool,
}

/// The inputs that a loop node passes to its body in the first iteration.
pub struct FirstIteration {
    pub inputs: Vec<Fact>,
    pub carried: Vec<CarriedState>,
    /// The maximum iteration count, if it is a constant.
    pub max_trip_count: Option<i64>,
}

/// A loop-carried dependency: the body's `output` is its `input` in the next iteration.
pub struct CarriedState {
    pub input: usize,
    pub output: usize,
}
