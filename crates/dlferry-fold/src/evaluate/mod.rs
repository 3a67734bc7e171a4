//! Identifies constant nodes, selects the results to store, and evaluates them.
//!
//! A node is *constant* if it is pure and consumes only constants or outputs of constant nodes. It
//! is evaluated either for inference, which does not change the graph, or to store its result as a
//! constant. Per-node and per-value state is in side tables, not in the graph.
//!
//! | module | purpose |
//! |---|---|
//! | `constants` | the side tables |
//! | `plan` | selects the results to store, from their sizes alone |
//! | `schedule` | orders the nodes, and partitions them into steps |
//! | `run` | runs the steps in batches, within the memory limit |
//! | `batch` | builds the models that an executor receives |
//! | `cache` | caches results for inference |
//! | `spill` | writes large results to disk |
//! | `loop_cost` | estimates the cost of a constant Loop or Scan |
//! | `float16` | preserves the points at which ONNX Runtime rounds to float16 |

mod batch;
mod cache;
mod constants;
mod float16;
pub mod loop_cost;
mod plan;
mod run;
mod schedule;
mod spill;

pub use batch::{align_value, probe_opset};
pub use constants::{Constants, Failure, LoopStatus};
use dlferry_graph::{
    graph::Graph,
    infer::{Analysis, Functions},
    weights::WeightReader,
};
pub use float16::{Float16, uses_float16};
pub use run::{Purpose, evaluate_values};
pub use spill::Spill;

use crate::{Executor, FoldOptions};

/// A graph that is being folded, with its side tables.
pub struct Folding {
    pub graph: Graph,
    pub analysis: Analysis,
    pub constants: Constants,
}

/// The dependencies needed to evaluate nodes.
pub struct Evaluator<'a> {
    pub executor: &'a dyn Executor,
    pub options: &'a FoldOptions,
    pub weights: WeightReader<'a>,
    pub functions: &'a Functions<'a>,
    pub spill: Option<&'a mut Spill>,
}
