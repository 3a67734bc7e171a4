//! Operators on sequences.
//!
//! The operators that only move items have native kernels in
//! [`sequence_kernels`](super::sequence_kernels).

use dlferry_bridge::Value;

use super::{
    concat::compute_concat_dims,
    sequence_kernels::{
        run_sequence_at, run_sequence_construct, run_sequence_erase, run_sequence_insert,
        run_sequence_length,
    },
};
use crate::{
    facts::{Fact, ITEM_BYTES, MAX_ELEMENTS, Sequence, data_type},
    ops::framework::{
        Cost, InferenceContext, Kind, NativeKernel, Operator, context::normalize_axis, cost,
    },
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let pure = |shape| Operator::pure(shape).dtype_by_rule().moves_elements().sized_by_data();
    let native = |shape, run| {
        pure(shape)
            .native(NativeKernel { is_worthwhile: |_| true, run })
            .cost(cost::estimate_zero_cost)
    };
    Some(match name {
        "SequenceEmpty" => native(infer_sequence_empty, |_, _| Ok(Value::Sequence(Vec::new())))
            .kind(Kind::SequenceEmpty),
        "SequenceConstruct" => {
            native(infer_sequence_construct, run_sequence_construct).kind(Kind::SequenceConstruct)
        }
        "SequenceInsert" => {
            native(infer_sequence_insert, run_sequence_insert).kind(Kind::SequenceInsert)
        }
        "SequenceErase" => {
            native(infer_sequence_erase, run_sequence_erase).kind(Kind::SequenceErase)
        }
        "SequenceAt" => native(infer_sequence_at, run_sequence_at).kind(Kind::SequenceAt),
        "SequenceLength" => native(|context| context.set_shape([]), run_sequence_length)
            .dtype(data_type::INT64)
            .elements(|context, _, _| Some(vec![get_input_sequence(context)?.len])),
        "SplitToSequence" => {
            pure(infer_split_to_sequence).cost(estimate_split_cost).kind(Kind::SplitToSequence)
        }
        "ConcatFromSequence" => pure(infer_concat_from_sequence).kind(Kind::ConcatFromSequence),
        _ => return None,
    })
}

fn get_input_sequence<'a>(context: &InferenceContext<'a>) -> Option<&'a Sequence> {
    context.get_input(0)?.sequence()
}

/// Returns the items of the input sequence and the normalized position in the input at `index`, if
/// both are known. An omitted position is `default`.
fn get_items_and_position(
    context: &InferenceContext<'_>,
    index: usize,
    default: i64,
) -> Option<(Vec<Fact>, usize)> {
    let items = get_input_sequence(context)?.items.clone()?;
    let position = match context.get_input(index) {
        Some(_) => context.get_integer(index)?.known()?,
        None => default,
    };
    let position = if position < 0 { position + items.len() as i64 } else { position };
    Some((items, usize::try_from(position).ok()?))
}

fn infer_sequence_empty(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut sequence = Sequence::from_items(Vec::new());
    sequence.item.dtype = context.get_dtype_attribute("dtype").unwrap_or(data_type::FLOAT);
    context.set_fact(0, sequence.into());
    Some(())
}

fn infer_sequence_construct(context: &mut InferenceContext<'_>) -> Option<()> {
    let items = context.inputs.iter().map(|input| input.cloned()).collect::<Option<_>>()?;
    context.set_fact(0, Sequence::from_items(items).into());
    Some(())
}

fn infer_sequence_insert(context: &mut InferenceContext<'_>) -> Option<()> {
    let input = get_input_sequence(context)?;
    let new_item = context.get_input(1)?;
    let output = match get_items_and_position(context, 2, input.len.known().unwrap_or(0)) {
        Some((mut items, position)) if position <= items.len() => {
            items.insert(position, new_item.clone());
            Sequence::from_items(items)
        }
        _ => {
            let mut output =
                input.generalize(&Sequence::new_uniform(new_item, 1.into()), &|| Sym::VARIES);
            output.len = context.symbols.add(input.len, 1);
            output.bytes = input
                .bytes
                .zip(Sequence::get_item_bytes(new_item))
                .map(|(a, b)| a.saturating_add(b));
            output
        }
    };
    context.set_fact(0, output.into());
    Some(())
}

fn infer_sequence_erase(context: &mut InferenceContext<'_>) -> Option<()> {
    let input = get_input_sequence(context)?;
    let len = context.symbols.sub(input.len, 1);
    let mut output = Sequence { len, items: None, ..input.clone() };
    if let Some((mut items, position)) = get_items_and_position(context, 1, -1)
        && position < items.len()
    {
        items.remove(position);
        output = Sequence::from_items(items);
        output.item.dtype = input.item.dtype;
    }
    context.set_fact(0, output.into());
    Some(())
}

fn infer_sequence_at(context: &mut InferenceContext<'_>) -> Option<()> {
    let generic_item = get_input_sequence(context)?.get_any_item(context.symbols);
    let item = get_items_and_position(context, 1, 0)
        .and_then(|(items, position)| items.into_iter().nth(position));
    context.set_fact(0, item.unwrap_or(generic_item));
    Some(())
}

fn infer_split_to_sequence(context: &mut InferenceContext<'_>) -> Option<()> {
    let dtype = context.get_dtype(0);
    let make_unknown_sequence =
        || Sequence::new_uniform(&Fact { dtype, ..Fact::default() }, context.symbols.make_dim());
    context
        .set_fact(0, compute_split_sequence(context).unwrap_or_else(make_unknown_sequence).into());
    Some(())
}

/// Returns the output sequence of a SplitToSequence.
fn compute_split_sequence(context: &InferenceContext<'_>) -> Option<Sequence> {
    let symbols = context.symbols;
    let dims = context.get_dims(0)?;
    let axis = context.get_axis(0, dims.len())?;
    let make_item = |split_dim: &[Sym]| {
        Fact::from_dims(
            context.get_dtype(0),
            &[&dims[..axis], split_dim, &dims[axis + 1..]].concat(),
        )
    };
    let keeps_axis = context.get_int("keepdims").unwrap_or(1) != 0;
    if !context.has_input(1) {
        let split_dim: &[Sym] = if keeps_axis { &[Sym::Known(1)] } else { &[] };
        return Some(Sequence::new_uniform(&make_item(split_dim), dims[axis]));
    }
    // If `split` is present, ONNX ignores `keepdims`, but some versions of ONNX Runtime do not.
    if !keeps_axis {
        return None;
    }
    if let Some([len]) = context.get_dims_with_rank(1) {
        return match context.get_dims_from_input(1) {
            Some(split_dims) if !split_dims.is_empty() => Some(Sequence::from_items(
                split_dims.iter().map(|&split_dim| make_item(&[split_dim])).collect(),
            )),
            _ if len == Sym::Known(0) => None,
            _ => Some(Sequence::new_uniform(&make_item(&[Sym::VARIES]), len)),
        };
    }
    // Otherwise `split` must be a scalar, which is the length of each chunk.
    let [] = context.get_dims_with_rank(1)?;
    let chunk_dim = context.get_integer(1)?;
    if let Some(len) = symbols.divide_exactly(dims[axis], chunk_dim)
        && symbols.is_at_least(chunk_dim, 1)
    {
        return Some(Sequence::new_uniform(&make_item(&[chunk_dim]), len));
    }
    let chunk_dim = chunk_dim.known().filter(|&chunk_dim| chunk_dim > 0)?;
    Some(match symbols.ceil_div(dims[axis], chunk_dim) {
        Sym::Known(len) if len <= MAX_ELEMENTS as i64 => {
            let get_chunk_dim = |index: i64| {
                symbols.min(chunk_dim.into(), symbols.sub(dims[axis], index * chunk_dim))
            };
            Sequence::from_items((0..len).map(|index| make_item(&[get_chunk_dim(index)])).collect())
        }
        len => Sequence::new_uniform(&make_item(&[Sym::VARIES]), len),
    })
}

/// Estimates the output memory if the items are unknown: there is at most one item for each index
/// along `axis`, or for each entry of `split`.
fn estimate_split_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    if context.outputs.first()?.nbytes().is_some() {
        return cost::estimate_zero_cost(context);
    }
    let dims = context.get_dims(0)?;
    let axis_extent = cost::compute_extent(&[dims[context.get_axis(0, dims.len())?]])?;
    let item_count = get_output_sequence_len(context)
        .unwrap_or(axis_extent.max(context.get_input_extent(1).unwrap_or(0)));
    Some(Cost::from_memory(
        context.get_input(0)?.nbytes()?.saturating_add(item_count.saturating_mul(ITEM_BYTES)),
    ))
}

fn get_output_sequence_len(context: &InferenceContext<'_>) -> Option<u64> {
    cost::compute_extent(&[context.outputs.first()?.sequence()?.len])
}

fn infer_concat_from_sequence(context: &mut InferenceContext<'_>) -> Option<()> {
    let sequence = get_input_sequence(context)?;
    context.set_dtype(sequence.item.dtype);
    let mut dims = sequence.get_any_item(context.symbols).dims?.to_vec();
    let is_stack = context.get_flag("new_axis");
    let axis = normalize_axis(context.get_int("axis")?, dims.len() + usize::from(is_stack))?;
    if is_stack {
        dims.insert(axis, sequence.len);
    } else if let Some(items) = &sequence.items {
        let shapes: Option<Vec<&[Sym]>> = items.iter().map(|item| item.dims.as_deref()).collect();
        dims = compute_concat_dims(context, &shapes?, axis)?;
    } else if sequence.item.dims.as_ref()?[axis] != Sym::VARIES {
        dims[axis] = context.symbols.mul(dims[axis], sequence.len);
    }
    context.set_shape(dims)
}
