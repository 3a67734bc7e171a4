//! Concat and Split.

use crate::{
    ops::framework::{
        InferenceContext, Kind, Operator,
        context::{normalize_axis, to_symbols},
        elements::{TrackedInput, generate_elements},
        match_single_input,
    },
    symbols::{InferenceMode, Sym},
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let operator = match name {
        "Concat" => Operator::pure(infer_concat)
            .kind(Kind::Concat)
            .elements(infer_concat_elements)
            .no_op(match_single_input),
        "Split" => Operator::pure(infer_split)
            .kind(Kind::Split)
            .elements(infer_split_elements)
            .no_op(match_single_output),
        _ => return None,
    };
    Some(operator.rearranges_elements())
}

fn infer_concat(context: &mut InferenceContext<'_>) -> Option<()> {
    let shapes: Vec<&[Sym]> =
        (0..context.inputs.len()).filter_map(|index| context.get_dims(index)).collect();
    let axis = normalize_axis(context.get_int("axis")?, shapes.first()?.len())?;
    let are_all_ranked = shapes.len() == context.inputs.len();
    if !are_all_ranked && context.symbols.mode == InferenceMode::Conservative {
        return None;
    }
    let mut dims = compute_concat_dims(context, &shapes, axis)?;
    if !are_all_ranked {
        dims[axis] = context.symbols.make_dim();
    }
    context.set_shape(dims)
}

/// Returns the shape that results from concatenating `shapes` along `axis`.
pub fn compute_concat_dims(
    context: &InferenceContext<'_>,
    shapes: &[&[Sym]],
    axis: usize,
) -> Option<Vec<Sym>> {
    let symbols = context.symbols;
    let rank = shapes.first()?.len();
    if shapes.iter().any(|shape| shape.len() != rank) {
        return None;
    }
    // ONNX Runtime allows an empty input to differ on the other axes, so only a non-empty input
    // determines those dimensions.
    let is_non_empty = |shape: &[Sym]| shape.iter().all(|&dim| symbols.is_at_least(dim, 1));
    let mut non_empty_shapes = None;
    let mut dims = Vec::with_capacity(rank);
    for current_axis in 0..rank {
        let axis_dims: Vec<Sym> = shapes.iter().map(|shape| shape[current_axis]).collect();
        if current_axis == axis {
            dims.push(symbols.sum(&axis_dims));
            continue;
        } else if axis_dims.iter().all(|&dim| dim == axis_dims[0]) {
            dims.push(axis_dims[0]);
            continue;
        }
        axis_dims.iter().for_each(|&dim| symbols.require_equal(axis_dims[0], dim));
        let non_empty_shapes = non_empty_shapes.get_or_insert_with(|| {
            shapes.iter().copied().filter(|shape| is_non_empty(shape)).collect::<Vec<_>>()
        });
        let constant = axis_dims.iter().copied().find(|dim| dim.known().is_some());
        if let Some(constant) = constant
            && axis_dims.iter().any(|dim| dim.differs_from(constant))
        {
            let is_certain =
                non_empty_shapes.iter().any(|shape| shape[current_axis].differs_from(constant))
                    && non_empty_shapes.iter().any(|shape| shape[current_axis] == constant);
            return if is_certain {
                context.report_impossible("differ in a dimension other than `axis`")
            } else {
                None
            };
        }
        dims.push(match (symbols.mode, non_empty_shapes.first()) {
            (InferenceMode::AssumeValid, _) => {
                let named = axis_dims.iter().copied().find(|&dim| symbols.is_named(dim));
                constant.or(named).unwrap_or(axis_dims[0])
            }
            (InferenceMode::Conservative, Some(shape)) => shape[current_axis],
            (InferenceMode::Conservative, None) => {
                let axis_and_rank = [current_axis, rank].map(|value| Sym::Known(value as i64));
                symbols.make_opaque_dim("concat", &[&axis_and_rank, &shapes.concat()[..]].concat())
            }
        });
    }
    Some(dims)
}

fn infer_concat_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let axis = context.get_axis(0, shape.len())?;
    let parts = TrackedInput::from_all_inputs(context)?;
    generate_elements(shape, |index| {
        let mut source_index = index.to_vec();
        for part in &parts {
            if source_index[axis] < part.shape[axis] {
                return part.get_element(source_index);
            }
            source_index[axis] -= part.shape[axis];
        }
        None
    })
}

fn infer_split(context: &mut InferenceContext<'_>) -> Option<()> {
    let dtype = context.get_dtype(0);
    for output in &mut context.outputs {
        output.dtype = dtype;
    }
    let mut dims = context.get_dims(0)?.to_vec();
    let axis = context.get_axis(0, dims.len())?;
    let mut split_dims = match context.get_input(1) {
        Some(_) => context.get_dims_from_input(1)?,
        None => to_symbols(context.get_ints("split").unwrap_or_default()),
    };
    if split_dims.is_empty() {
        split_dims = compute_equal_split(context, dims[axis])?;
    }
    if split_dims.len() != context.outputs.len() {
        return None;
    }
    if context.symbols.sum(&split_dims).differs_from(dims[axis]) {
        return context.report_impossible(
            "have `split` lengths whose sum differs from the dimension at `axis`",
        );
    }
    for (index, dim) in split_dims.into_iter().enumerate() {
        dims[axis] = dim;
        context.set_output(index, dtype, &dims);
    }
    Some(())
}

/// Returns the output lengths of a Split without `split`. With `num_outputs`, the last may be
/// smaller.
fn compute_equal_split(context: &InferenceContext<'_>, dim: Sym) -> Option<Vec<Sym>> {
    let symbols = context.symbols;
    let count = context.outputs.len();
    let part_count = count as i64;
    let num_outputs = context.get_int("num_outputs");
    if let Some(num_outputs) = num_outputs
        && num_outputs != part_count
    {
        return context.report_malformed(
            "attribute `num_outputs` must equal the node's output count",
            num_outputs,
        );
    }
    Some(match dim {
        Sym::Known(dim) => {
            let part_dim = dim.checked_add(part_count - 1)?.checked_div(part_count)?;
            (0..part_count)
                .map(|part| part_dim.min(dim - part_dim.saturating_mul(part)).into())
                .collect()
        }
        dim if num_outputs.is_none() => vec![symbols.div(dim, part_count); count],
        dim => {
            let part_dim = symbols.ceil_div(dim, part_count);
            let last_dim = symbols.sub(dim, symbols.mul(part_dim, part_count - 1));
            (1..=count).map(|part| if part < count { part_dim } else { last_dim }).collect()
        }
    })
}

fn infer_split_elements(
    context: &InferenceContext<'_>,
    output_index: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let source = TrackedInput::from_input(context, 0)?;
    let axis = context.get_axis(0, shape.len())?;
    generate_elements(shape, |index| {
        let mut source_index = index.to_vec();
        for preceding_output in &context.outputs[..output_index] {
            source_index[axis] =
                source_index[axis].checked_add(preceding_output.dims.as_ref()?[axis].known()?)?;
        }
        source.get_element(source_index)
    })
}

fn match_single_output(context: &InferenceContext<'_>) -> Option<usize> {
    (context.outputs.len() == 1 && context.has_input_shape(0)).then_some(0)
}

#[cfg(test)]
mod tests {
    use dlferry_codec::proto::AttributeProto;

    use crate::ops::framework::testing::make_case;

    #[test]
    fn concat_conservatively_ignores_dims_of_possibly_empty_inputs() {
        let make_concat = || make_case("Concat", ["n, 3", "2, m"]).int("axis", 0);
        assert_eq!(make_concat().format_shapes(), "[n + 2, 3]");
        assert_eq!(make_concat().conservative().format_shapes(), "[n + 2, ?]");
    }

    #[test]
    fn split_allows_smaller_last_output() {
        let halves = make_case("Split", ["n"]).int("num_outputs", 2).outputs(2);
        assert_eq!(halves.format_shapes(), "[(n + 1) // 2] [n - (n + 1) // 2]");
    }

    #[test]
    fn concat_discards_shape_for_mistyped_axis() {
        let mistyped =
            make_case("Concat", ["2, 2", "2, 2"]).with(AttributeProto::float("axis", 1.0));
        assert_eq!(mistyped.format_shapes(), "[...]");
    }
}
