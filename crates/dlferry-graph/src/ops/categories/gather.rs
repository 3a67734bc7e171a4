//! Operators that read or write elements by index.

use dlferry_codec::proto::NodeProto;

use crate::{
    facts::{Contents, Fact},
    ops::framework::{
        Cost, InferenceContext, Operator,
        context::normalize_axis,
        elements::{TrackedInput, generate_elements},
        infer_same_shape,
    },
    protos::NodeExt,
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let scatter = Operator::pure(infer_same_shape).cost(estimate_scatter_cost);
    Some(match name {
        "Gather" => Operator::pure(infer_gather).elements(infer_gather_elements).moves_elements(),
        "GatherElements" => Operator::pure(|context| context.set_shape(context.get_dims(1)?)),
        "GatherND" => Operator::pure(infer_gather_nd),
        "Scatter" | "ScatterElements" => scatter.elements(infer_scatter_elements),
        "ScatterND" => scatter.elements(infer_scatter_nd_elements),
        "TensorScatter" => Operator::pure(infer_same_shape),
        _ => return None,
    })
}

/// A node input whose elements index an axis of another input.
pub struct TableLookup {
    pub indices_input: usize,
    pub table_input: usize,
    pub axis: i64,
}

pub fn get_table_lookups(context: &InferenceContext<'_>) -> Vec<TableLookup> {
    let make_lookup =
        |indices_input, table_input, axis| TableLookup { indices_input, table_input, axis };
    match context.node.op() {
        "Gather" | "GatherElements" => {
            vec![make_lookup(1, 0, context.get_int("axis").unwrap_or(0))]
        }
        "GatherBlockQuantized" => {
            vec![make_lookup(1, 0, context.get_int("gather_axis").unwrap_or(0))]
        }
        "EmbedLayerNormalization" | "QEmbedLayerNormalization" => {
            vec![make_lookup(0, 2, 0), make_lookup(1, 4, 0), make_lookup(8, 3, 0)]
        }
        _ => Vec::new(),
    }
}

/// Returns whether `node` may read only a subset of its first input, other than through a
/// `TableLookup`.
pub fn reads_part_of_first_input(node: &NodeProto) -> bool {
    matches!(node.op(), "Slice" | "GatherND" | "Compress")
}

fn infer_gather(context: &mut InferenceContext<'_>) -> Option<()> {
    let data = context.get_dims(0)?;
    let axis = context.get_axis(0, data.len())?;
    let mut indices =
        context.get_integers(1).into_iter().flatten().filter_map(|index| index.known());
    if !context.symbols.is_in_subgraph()
        && let Sym::Known(dim @ 0..) = data[axis]
        && indices.any(|index| !(-dim..dim).contains(&index))
    {
        return context.report_impossible("have an index that is out of range for `axis`");
    }
    context.set_shape([&data[..axis], context.get_dims(1)?, &data[axis + 1..]].concat())
}

fn infer_gather_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    if let Contents::ShapeOf(unranked) = context.get_input(0)?.contents {
        let dim =
            |axis: &Sym| Some(Fact::get_unranked_dim(unranked, axis.known()?, context.symbols));
        return context.get_integers(1)?.iter().map(dim).collect();
    }
    let data = TrackedInput::from_input(context, 0)?;
    let indices = TrackedInput::from_input(context, 1)?;
    let axis = context.get_axis(0, data.shape.len())?;
    generate_elements(shape, |index| {
        let (outer_index, inner) = index[axis..].split_at(indices.shape.len());
        let data_index = indices.get_element(outer_index.iter().copied())?.known()?;
        let data_index =
            normalize_axis(data_index, usize::try_from(data.shape[axis]).ok()?)? as i64;
        data.get_element([&index[..axis], &[data_index], inner].concat())
    })
}

fn infer_gather_nd(context: &mut InferenceContext<'_>) -> Option<()> {
    let data = context.get_dims(0)?;
    let (depth, outer) = context.get_dims(1)?.split_last()?;
    let batch_dims = context.get_int("batch_dims").unwrap_or(0);
    if batch_dims < 0 {
        return context.report_malformed("attribute `batch_dims` must be non-negative", batch_dims);
    }
    let indexed_rank = depth.known()?.checked_add(batch_dims)?;
    context.set_shape([outer, data.get(usize::try_from(indexed_rank).ok()?..)?].concat())
}

fn infer_scatter_nd_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let indices = TrackedInput::from_input(context, 1)?;
    let (&depth, outer) = indices.shape.split_last()?;
    let inner = shape.get(usize::try_from(depth).ok()?..)?;
    if context.get_input(2)?.shape()? != [outer, inner].concat() {
        return None;
    }
    apply_updates(context, |update| {
        let (outer_index, inner_index) = update.split_at(outer.len());
        let data_index = (0..depth)
            .map(|axis| indices.get_element(outer_index.iter().copied().chain([axis]))?.known());
        data_index.chain(inner_index.iter().copied().map(Some)).collect()
    })
}

fn infer_scatter_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let indices = TrackedInput::from_input(context, 1)?;
    let axis = context.get_axis(0, shape.len())?;
    if indices.shape.len() != shape.len() || context.get_input(2)?.shape()? != indices.shape {
        return None;
    }
    apply_updates(context, |update| {
        let mut index = update.to_vec();
        index[axis] = indices.get_element(update.iter().copied())?.known()?;
        Some(index)
    })
}

/// Returns the elements of the `data` input with the `updates` input applied. `map_index` maps an
/// index in `updates` to its destination index in `data`.
fn apply_updates(
    context: &InferenceContext<'_>,
    map_index: impl Fn(&[i64]) -> Option<Vec<i64>>,
) -> Option<Vec<Sym>> {
    if context.get_string("reduction").is_some_and(|reduction| reduction != b"none") {
        return None;
    }
    let shape = context.get_input(0)?.shape()?;
    let updates = context.get_input(2)?;
    let update_elements = updates.integers()?;
    let offsets = generate_elements(&updates.shape()?, |update| {
        let mut offset = 0;
        for (coordinate, &dim) in map_index(update)?.into_iter().zip(&shape) {
            offset = offset * dim + normalize_axis(coordinate, usize::try_from(dim).ok()?)? as i64;
        }
        Some(Sym::Known(offset))
    })?;
    let mut elements = context.get_integers(0)?.to_vec();
    for (index, (offset, &update)) in offsets.iter().zip(update_elements).enumerate() {
        // The order of two writes to the same offset is undefined.
        if offsets[..index].contains(offset) {
            return None;
        }
        *elements.get_mut(offset.known()? as usize)? = update;
    }
    Some(elements)
}

/// Estimates the memory of one int64 offset per index.
fn estimate_scatter_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    Some(Cost::from_memory(context.get_input_extent(1)?.saturating_mul(8)))
}
