//! Custom operators, and running a single operator.

pub(crate) mod attributes;
pub(crate) mod custom_op;
pub(crate) mod run_op;
