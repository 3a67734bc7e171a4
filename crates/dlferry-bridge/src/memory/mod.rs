//! Host memory: fallible allocation, and the pool that reuses large blocks between runs.

pub(crate) mod allocation;
mod arena;
mod pages;
pub(crate) mod pool;
mod range_set;
