//! Passes over a whole graph.
//!
//! [`pin_overwritten`] runs before the first traversal, [`dce`] and [`dedupe_constants`] between
//! traversals, and [`declarations`], [`local_constants`] and [`misinferred_constants`] after the
//! last.

pub mod dce;
pub mod declarations;
pub mod dedupe_constants;
pub mod local_constants;
pub mod misinferred_constants;
pub mod pin_overwritten;
