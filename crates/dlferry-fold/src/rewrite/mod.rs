//! The graph rewriting framework and its entries.
//!
//! | module | contents |
//! |---|---|
//! | [`context`], [`constant_stats`] | the read-only view of a node that a rewrite receives |
//! | [`adjacent_casts`] | a check that the traversal applies to the edits of every rewrite |
//! | [`rules`] | the rewrites that keep results bit-identical |
//! | [`fuse`] | the opt-in rewrites that may change rounding |
//! | [`passes`] | the passes over a whole graph |
//!
//! A [`Rewrite`] inspects one node and returns [edits](Edit), which the traversal applies. The
//! traversal rejects edits that would create adjacent Casts or move a float16 rounding point, so no
//! rewrite checks for either.
//!
//! A rewrite changes only the visited node. Most *bypass* a producer: the node consumes the
//! producer's input instead, and the producer becomes dead if it has no other consumer. No rewrite
//! therefore needs a list of consumers, and a chain of any length takes one traversal. An edit that
//! enlarges the model must make the producer dead, or fit the [budget](RewriteContext::may_grow).

pub mod adjacent_casts;
mod constant_stats;
mod context;
pub mod fuse;
pub mod passes;
pub mod rules;

pub use context::{ConstantStats, Evaluation, RewriteContext, encode_constant, make_int_list};
use dlferry_graph::graph::Edit;

/// The point at which the traversal tries a rewrite on a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The node's inputs are inferred, and its subgraphs have not been visited.
    BeforeInference,
    /// The node's outputs are inferred too.
    AfterInference,
}

pub trait Rewrite {
    /// Returns the edits to apply at the node, in order, or `None` if the rewrite does not match.
    fn find_edits(&mut self, context: &RewriteContext<'_>) -> Option<Vec<Edit>>;
}

/// A stateless rewrite is a plain function.
impl<F: Fn(&RewriteContext<'_>) -> Option<Vec<Edit>>> Rewrite for F {
    fn find_edits(&mut self, context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
        self(context)
    }
}
