//! The rewrites that keep every result bit-identical, and the order in which they are tried.
//!
//! To add one, create a file that documents the cases it matches, and add a line to [`REWRITES`].

mod cast_chain;
mod cast_like;
mod complete_stft;
mod concat_chain;
mod concat_of_split;
pub(super) mod constant_where;
mod cse;
mod empty_concat_inputs;
mod idempotent;
mod inline_if;
mod known_elements;
mod known_optional;
mod known_sequence;
mod merged_axes;
pub(super) mod neutral_operand;
mod no_op;
mod reshape_around;
mod reshape_chain;
mod reshape_target;
mod slice_chain;
mod split_sequence;
mod transpose_chain;

use super::{Phase, Rewrite, RewriteContext, context};

/// Creates the state of a rewrite for one traversal.
type MakeRewrite = fn() -> Box<dyn Rewrite>;

/// Every rewrite with its name in a report, in the order in which they are tried.
pub const REWRITES: &[(&str, Phase, MakeRewrite)] = &[
    ("complete_stft", Phase::BeforeInference, || Box::new(complete_stft::rewrite_node)),
    ("inline_if", Phase::BeforeInference, || Box::new(inline_if::rewrite_node)),
    ("no_op", Phase::AfterInference, || Box::new(no_op::rewrite_node)),
    ("cast_like", Phase::AfterInference, || Box::new(cast_like::rewrite_node)),
    ("cast_chain", Phase::AfterInference, || Box::new(cast_chain::rewrite_node)),
    ("neutral_operand", Phase::AfterInference, || Box::new(neutral_operand::rewrite_node)),
    ("idempotent", Phase::AfterInference, || Box::new(idempotent::rewrite_node)),
    ("constant_where", Phase::AfterInference, || Box::new(constant_where::rewrite_node)),
    ("known_optional", Phase::AfterInference, || Box::new(known_optional::rewrite_node)),
    ("known_sequence", Phase::AfterInference, || Box::new(known_sequence::rewrite_node)),
    ("split_sequence", Phase::AfterInference, || Box::new(split_sequence::rewrite_node)),
    ("empty_concat_inputs", Phase::AfterInference, || Box::new(empty_concat_inputs::rewrite_node)),
    ("concat_of_split", Phase::AfterInference, || Box::new(concat_of_split::rewrite_node)),
    ("concat_chain", Phase::AfterInference, || Box::new(concat_chain::rewrite_node)),
    ("slice_chain", Phase::AfterInference, || Box::new(slice_chain::rewrite_node)),
    ("merged_axes", Phase::AfterInference, || Box::new(merged_axes::rewrite_node)),
    ("transpose_chain", Phase::AfterInference, || Box::new(transpose_chain::rewrite_node)),
    ("reshape_target", Phase::AfterInference, || Box::new(reshape_target::rewrite_node)),
    ("reshape_chain", Phase::AfterInference, || Box::new(reshape_chain::rewrite_node)),
    ("reshape_around", Phase::AfterInference, || Box::new(reshape_around::rewrite_node)),
    ("cse", Phase::AfterInference, || Box::<cse::Cse>::default()),
    ("known_elements", Phase::AfterInference, || {
        Box::<known_elements::UseKnownElements>::default()
    }),
];
