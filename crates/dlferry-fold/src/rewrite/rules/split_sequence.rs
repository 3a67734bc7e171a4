//! Bypasses a SplitToSequence, so that its consumers use the input tensor.
//!
//! - If the chunk lengths are known, a SequenceAt becomes an output of a Split. Common
//!   subexpression elimination then merges the Splits of several such nodes.
//! - If each chunk has length 1, a SequenceAt becomes a Gather.
//! - Otherwise a SequenceAt with a non-negative index becomes a Slice.
//! - A ConcatFromSequence that reverses the split is replaced by the tensor.

use dlferry_bridge::Tensor;
use dlferry_codec::proto::AttributeProto;
use dlferry_graph::{
    facts::{MAX_ELEMENTS, data_type},
    graph::{Edit, NewNode, Operand, ValueId},
    ops::{Kind, normalize_axis},
};

use super::{
    RewriteContext,
    context::{encode_constant, make_int_list},
    known_sequence::get_integer_input,
};

/// The parameters of a SplitToSequence.
struct SplitParams {
    data: ValueId,
    axis: usize,
    chunks: Chunks,
}

#[derive(Clone, Copy, PartialEq)]
enum Chunks {
    /// One chunk per index, with the axis removed.
    Squeezed,
    /// Chunks of this length, except that the last may be shorter.
    Uniform(i64),
    /// Chunks whose lengths are the elements of this value.
    Explicit(ValueId),
}

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !matches!(context.kind(), Kind::SequenceAt | Kind::ConcatFromSequence) {
        return None;
    }
    let params =
        SplitParams::from_node(&context.get_producer(0)?.match_editable(Kind::SplitToSequence)?)?;
    if !context.is_editable() || !context.can_add_operator_for(params.data) {
        return None;
    }
    if context.has_kind(Kind::ConcatFromSequence) {
        let rank = context.get_dims(params.data)?.len();
        let (axis, adds_axis) = context.read_node(|inference| {
            Some((
                normalize_axis(inference.get_int("axis")?, rank)?,
                inference.get_flag("new_axis"),
            ))
        })?;
        let is_squeezed = params.chunks == Chunks::Squeezed;
        let is_inverse = axis == params.axis && adds_axis == is_squeezed;
        return if is_inverse { context.replace_output(params.data) } else { None };
    }
    let index = get_integer_input(context, 1)?;
    match params.make_split(context) {
        Some((split, count)) => context.replace_output(Operand::Output {
            node: split.into(),
            output_index: normalize_axis(index, count)?,
            count,
        }),
        None => Some(vec![params.make_chunk_node(index)?.into()]),
    }
}

impl SplitParams {
    fn from_node(splitter: &RewriteContext<'_>) -> Option<Self> {
        let data = splitter.input(0)?;
        let rank = splitter.get_dims(data)?.len();
        splitter.read_node(|inference| {
            let keeps_axis = inference.get_int("keepdims").unwrap_or(1) != 0;
            let chunks = match (splitter.input(1), inference.get_dims(1)) {
                (None, _) if keeps_axis => Chunks::Uniform(1),
                (None, _) => Chunks::Squeezed,
                // With a split, ONNX ignores `keepdims` and some versions of ONNX Runtime do not.
                _ if !keeps_axis => return None,
                (_, Some([])) => {
                    Chunks::Uniform(inference.get_integer(1)?.known().filter(|&dim| dim > 0)?)
                }
                (Some(lengths), Some([_])) => Chunks::Explicit(lengths),
                _ => return None,
            };
            Some(Self { data, axis: inference.get_axis(0, rank)?, chunks })
        })
    }

    /// Returns an equivalent Split and its output count, if that count is known.
    fn make_split(&self, context: &RewriteContext<'_>) -> Option<(NewNode, usize)> {
        let with_lengths = |lengths: Vec<i64>| {
            let count = lengths.len();
            Some((context.make_node_with_ints("Split", self.data.into(), "split", lengths)?, count))
        };
        let (split, count) = match self.chunks {
            Chunks::Squeezed => return None,
            Chunks::Uniform(chunk_len) => {
                let dim = context.get_dims(self.data)?[self.axis].known()?;
                let starts =
                    (0..dim).step_by(usize::try_from(chunk_len).ok()?).take(MAX_ELEMENTS + 1);
                with_lengths(starts.map(|start| chunk_len.min(dim - start)).collect())?
            }
            Chunks::Explicit(lengths) => match context.get_fact(lengths).to_known_integers() {
                Some(lengths) => with_lengths(lengths)?,
                None if context.graph.opset >= 13
                    && context.get_fact(lengths).dtype == data_type::INT64 =>
                {
                    let split = NewNode::new("Split", [self.data.into(), lengths.into()]);
                    (split, context.get_fact(lengths).get_element_count()?)
                }
                None => return None,
            },
        };
        let split = split.with(AttributeProto::int("axis", self.axis as i64));
        if !(1..=MAX_ELEMENTS).contains(&count) {
            return None;
        }
        Some((split, count))
    }

    /// Returns a node that computes only the chunk at `index`.
    fn make_chunk_node(&self, index: i64) -> Option<NewNode> {
        let axis = self.axis as i64;
        let make_gather = |index: Operand| {
            NewNode::new("Gather", [self.data.into(), index])
                .with(AttributeProto::int("axis", axis))
        };
        match self.chunks {
            Chunks::Squeezed => {
                let scalar = Tensor::from_slice(&[index], &[]).ok()?;
                Some(make_gather(encode_constant(scalar)?.into()))
            }
            Chunks::Uniform(1) => Some(make_gather(make_int_list(&[index])?)),
            Chunks::Uniform(chunk_len) if index >= 0 => {
                let start = index.checked_mul(chunk_len)?;
                let bounds = [
                    make_int_list(&[start])?,
                    make_int_list(&[start.checked_add(chunk_len)?])?,
                    make_int_list(&[axis])?,
                ];
                Some(NewNode::new("Slice", [self.data.into()].into_iter().chain(bounds)))
            }
            _ => None,
        }
    }
}
