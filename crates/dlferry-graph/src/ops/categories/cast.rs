//! Operators that change the dtype.

use super::elementwise::compare_equal;
use crate::{
    facts::data_type,
    ops::framework::{Arithmetic, InferenceContext, Kind, Operator, fractions, infer_same_shape},
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let make_cast = |shape| {
        Operator::pure(shape)
            .elements(infer_cast_elements)
            .fractions(fractions::infer_cast)
            .floats(|x| x.first().copied())
            .no_op(match_unchanged_dtype)
            .elementwise()
            .arithmetic(Arithmetic::Cast)
    };
    Some(match name {
        "Cast" => make_cast(infer_cast).dtype_by_rule().kind(Kind::Cast),
        "CastLike" => make_cast(infer_same_shape).dtype_from_input(1).kind(Kind::CastLike),
        "BitCast" => Operator::pure(infer_cast).dtype_by_rule(),
        _ => return None,
    })
}

fn infer_cast(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(context.get_dtype_attribute("to")?);
    infer_same_shape(context)
}

fn infer_cast_elements(
    context: &InferenceContext<'_>,
    index: usize,
    _: &[i64],
) -> Option<Vec<Sym>> {
    let elements = context.get_integers(0)?;
    if context.outputs[index].dtype != data_type::BOOL {
        return Some(elements.into());
    }
    let is_zero = |&element: &Sym| compare_equal(context.symbols, element, Sym::Known(0));
    Some(
        elements
            .iter()
            .map(|element| context.symbols.sub(Sym::Known(1), is_zero(element)))
            .collect(),
    )
}

fn match_unchanged_dtype(context: &InferenceContext<'_>) -> Option<usize> {
    let result = context.outputs.first()?;
    // A cast to a float of 8 bits or fewer may saturate, even if the input has the same dtype.
    let is_exact = result.has_basic_dtype() || result.dtype == data_type::BFLOAT16;
    (is_exact && result.dtype == context.get_dtype(0)).then_some(0)
}
