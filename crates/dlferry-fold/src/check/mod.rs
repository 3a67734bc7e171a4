//! Validates a folded model, and compares two models or two values.
//!
//! | module | purpose |
//! |---|---|
//! | `load`, `barrier` | load the folded model in the executor, and repair a rejected model |
//! | `stripped_model` | converts the weights of a model to graph inputs |
//! | `values`, `rounding`, `difference` | compare two values, by default within the rounding error of their dtypes |
//! | `inputs`, `runner` | generate inputs that a model accepts, and run it |
//! | `tables` | finds the weights that a run reads only partially, and the inputs that index them |
//! | `folded` | compares the outputs of a folded model with the original's |
//! | `samples` | compares a model whose batch size was replaced with the original, sample by sample |
//! | `compare` | compares two arbitrary models |

mod barrier;
pub mod compare;
mod difference;
pub mod folded;
mod inputs;
pub mod load;
mod rounding;
mod runner;
pub mod samples;
mod statistics;
mod stripped_model;
mod tables;
mod values;

pub use difference::Difference;
pub use inputs::CheckRuns;
pub use rounding::find_precision;
pub use runner::{add_seeds, find_accepted_inputs};
pub use values::Tolerance;
