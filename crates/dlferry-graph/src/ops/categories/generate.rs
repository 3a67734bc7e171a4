//! Operators whose output shape comes from the values of an input or an attribute.

use dlferry_bridge::CopyPolicy;
use dlferry_codec::proto::TensorProto;

use crate::{
    facts::{Fact, data_type},
    ops::framework::{
        Cost, InferenceContext, Kind, Operator,
        cost::compute_extent,
        elements::{TrackedInput, generate_elements},
        fractions, infer_same_shape, match_unchanged_shape,
    },
    protos::{attribute_type, to_constant_tensor},
    symbols::{InferenceMode, Sym},
};

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "Constant" => Operator::pure(infer_constant).kind(Kind::Constant).moves_elements(),
        "ConstantOfShape" => Operator::pure(infer_constant_of_shape)
            .dtype(data_type::FLOAT)
            .elements(infer_constant_of_shape_elements)
            .moves_elements(),
        "Expand" => Operator::pure(infer_expand)
            .kind(Kind::Expand)
            .elements(infer_expand_elements)
            .cost(estimate_expand_cost)
            .no_op(match_unchanged_shape)
            .moves_elements(),
        "Tile" => Operator::pure(infer_tile)
            .elements(infer_tile_elements)
            .no_op(match_unchanged_shape)
            .moves_elements(),
        "Range" => {
            Operator::pure(infer_range).elements(infer_range_elements).shape_depends_on_floats()
        }
        "OneHot" => Operator::pure(infer_one_hot).dtype_from_input(2).shape_depends_on_floats(),
        "EyeLike" => Operator::pure(infer_like_input),
        _ => return None,
    })
}

/// Returns the fact of a tensor attribute.
fn make_tensor_fact(tensor: &TensorProto) -> Option<Fact> {
    let fact = Fact::from_shape(tensor.data_type?, &tensor.dims);
    if fact.is_trackable()
        && let Ok(value) = tensor.to_value(CopyPolicy::IfNeeded)
    {
        return Some(Fact::from_value(&value));
    }
    Some(fact)
}

/// Infers a Constant that was not converted to an initializer: a sparse one, or one whose value is
/// a function attribute reference.
fn infer_constant(context: &mut InferenceContext<'_>) -> Option<()> {
    let [attribute] = &context.node.attribute[..] else { return None };
    let fact = match &attribute.sparse_tensor {
        Some(sparse) if attribute.r#type == Some(attribute_type::SPARSE_TENSOR) => {
            Fact::from_shape(sparse.values.as_ref()?.data_type?, &sparse.dims)
        }
        _ => make_tensor_fact(&to_constant_tensor(attribute.clone()).ok()?)?,
    };
    context.set_fact(0, fact);
    Some(())
}

fn infer_constant_of_shape(context: &mut InferenceContext<'_>) -> Option<()> {
    if let Some(value) = context.get_attribute("value", attribute_type::TENSOR) {
        let dtype = value.t.as_ref().and_then(|tensor| tensor.data_type);
        context.set_dtype(dtype.unwrap_or(data_type::UNDEFINED));
    }
    context.set_shape(context.get_dims_from_input(0)?)
}

fn infer_constant_of_shape_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let value =
        make_tensor_fact(context.get_attribute("value", attribute_type::TENSOR)?.t.as_ref()?)?;
    let &[fill] = value.integers()? else { return None };
    generate_elements(shape, |_| Some(fill))
}

/// Copies the input's shape, and its dtype unless the `dtype` attribute is set.
pub fn infer_like_input(context: &mut InferenceContext<'_>) -> Option<()> {
    if let Some(dtype) = context.get_dtype_attribute("dtype") {
        context.set_dtype(dtype);
    }
    infer_same_shape(context)
}

fn infer_expand(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_shape(
        context.broadcast_shapes(context.get_dims(0)?, &context.get_dims_from_input(1)?)?,
    )
}

/// Estimates the memory of one offset per contiguous input block that the kernel copies.
fn estimate_expand_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let dims = context.get_dims(0)?;
    let pairs = dims.iter().rev().zip(context.get_output_dims()?.iter().rev());
    let unchanged_rank =
        pairs.take_while(|(input_dim, output_dim)| input_dim == output_dim).count();
    let block_count = compute_extent(&dims[..dims.len() - unchanged_rank])?;
    Some(Cost::from_memory(block_count.saturating_mul(8)))
}

fn infer_expand_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let source = TrackedInput::from_input(context, 0)?;
    generate_elements(shape, |index| source.get_broadcast_element(index))
}

fn infer_tile(context: &mut InferenceContext<'_>) -> Option<()> {
    let dims = context.get_dims(0)?;
    let Some(repeats) =
        context.get_dims_from_input(1).filter(|repeats| repeats.len() == dims.len())
    else {
        return context.set_rank(dims.len());
    };
    let dims =
        dims.iter().zip(repeats).map(|(&dim, repeat_count)| context.symbols.mul(dim, repeat_count));
    context.set_shape(dims.collect::<Vec<_>>())
}

fn infer_tile_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let source = TrackedInput::from_input(context, 0)?;
    generate_elements(shape, |index| {
        source.get_element(index.iter().zip(&source.shape).map(|(i, &dim)| i % dim.max(1)))
    })
}

fn infer_range(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_shape([compute_range_len(context).unwrap_or_else(|| context.symbols.make_dim())])
}

fn compute_range_len(context: &InferenceContext<'_>) -> Option<Sym> {
    if let (Some(&[start]), Some(&[limit]), Some(&[delta])) =
        (context.get_numbers(0), context.get_numbers(1), context.get_numbers(2))
    {
        // Implementations round at different steps, so the length is known only if all variants
        // agree.
        let exact = limit - start;
        let rounded = exact as f32;
        let len = (exact / delta).ceil();
        let float32_lens =
            [(f64::from(rounded) / delta).ceil(), (rounded / delta as f32).ceil().into()];
        let runtimes_agree = context.get_dtype(0) == data_type::DOUBLE || float32_lens == [len; 2];
        return (runtimes_agree && len.is_finite()).then_some(Sym::Known(len.max(0.0) as i64));
    }
    if context.symbols.mode == InferenceMode::AssumeValid && context.get_input(0)?.is_float() {
        // Scaling all three inputs by their denominator preserves the length. Floats are exact only
        // if that denominator is a power of two.
        return fractions::with_numerators(context, |context, denominator| {
            let len = compute_range_len(context)?;
            (denominator.count_ones() == 1).then_some(len)
        });
    }
    let symbols = context.symbols;
    let bounds @ [start, limit, delta] =
        [context.get_integer(0)?, context.get_integer(1)?, context.get_integer(2)?];
    // ONNX Runtime computes the length in float64.
    let is_exact = |bound: Sym| match (bound, symbols.mode) {
        (Sym::Expression(_), InferenceMode::AssumeValid) => true,
        _ => symbols.is_between(bound, -(1 << 52), 1 << 52),
    };
    match delta {
        Sym::Known(step) if step != 0 && bounds.into_iter().all(is_exact) => {
            let span = symbols.mul(symbols.sub(limit, start), step.signum());
            Some(symbols.ceil_div(symbols.max(span, Sym::Known(0)), step.abs()))
        }
        _ => Some(symbols.make_opaque_dim("range", &bounds)),
    }
}

fn infer_range_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let start = context.get_integer(0)?;
    let delta = context.get_integer(2)?;
    generate_elements(shape, |index| {
        Some(context.symbols.add(start, context.symbols.mul(delta, index[0])))
    })
}

fn infer_one_hot(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    let depth = match context.get_numbers(1) {
        Some(&[depth]) => Sym::Known(depth as i64),
        _ => context.get_dim_from_input(1),
    };
    dims.insert(context.get_axis(-1, dims.len() + 1)?, depth);
    context.set_shape(dims)
}
