//! Replaces a Reshape that merges axes, a Transpose, and a Reshape that splits them again by one
//! Transpose.
//!
//! PyTorch's exporter transposes attention keys in this way: `[b, h, n, d]` becomes
//! `[b * h, n, d]`, then `[b * h, d, n]`, then `[b, h, d, n]`.

use std::ops::Range;

use dlferry_graph::{
    graph::Edit,
    ops::{Kind, get_dims_if_non_empty, get_permutation},
    symbols::{Sym, Symbols},
};

use super::{RewriteContext, transpose_chain::make_transpose_edits};

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let context = context.match_editable(Kind::Reshape)?;
    let transpose = context.get_exclusive_producer(0)?.match_editable(Kind::Transpose)?;
    let merge = transpose.get_producer(0)?.match_editable(Kind::Reshape)?;
    let source = merge.input(0)?;
    let dims = context.get_dims(source)?;
    // For an empty tensor only the final shape matters, so the merged shape is computed as if no
    // dimension were 0.
    let groups = group_axes(context.symbols, dims, &merge.read_node(get_dims_if_non_empty)?)?;
    let perm = transpose.read_node(get_permutation).filter(|perm| perm.len() == groups.len())?;
    let order: Vec<usize> = perm.into_iter().flat_map(|group| groups[group].clone()).collect();
    if !order.iter().map(|&axis| &dims[axis]).eq(context.get_output_dims()?) {
        return None;
    }
    make_transpose_edits(&context, source, order)
}

/// Returns, for each of `merged_dims`, the range of axes in `dims` whose product it is. The entry
/// that is `None`, or else the last entry, gets the axes that remain after matching from both ends.
fn group_axes(
    symbols: &Symbols,
    dims: &[Sym],
    merged_dims: &[Option<Sym>],
) -> Option<Vec<Range<usize>>> {
    let has_product = |range: &Range<usize>, dim: Sym| symbols.product(&dims[range.clone()]) == dim;
    let wildcard_axis =
        merged_dims.iter().position(Option::is_none).unwrap_or(merged_dims.len().checked_sub(1)?);
    let mut groups = vec![0..0; merged_dims.len()];
    let mut front = 0;
    let mut back = dims.len();
    for (axis, &dim) in merged_dims.iter().enumerate().take(wildcard_axis) {
        let dim = dim?;
        groups[axis] = (front..=back).map(|end| front..end).find(|r| has_product(r, dim))?;
        front = groups[axis].end;
    }
    for (axis, &dim) in merged_dims.iter().enumerate().skip(wildcard_axis + 1).rev() {
        let dim = dim?;
        groups[axis] =
            (front..=back).rev().map(|start| start..back).find(|r| has_product(r, dim))?;
        back = groups[axis].start;
    }
    groups[wildcard_axis] = front..back;
    Some(groups)
}
