//! Operators on optional values. An executor cannot accept an optional, so they are never
//! evaluated.

use crate::{
    facts::{Fact, Optional, data_type},
    ops::framework::{InferenceContext, Kind, Operator},
    protos::attribute_type,
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let operator = match name {
        "Optional" => Operator::not_run(infer_optional).dtype_by_rule().kind(Kind::Optional),
        "OptionalGetElement" => Operator::not_run(infer_optional_get_element)
            .dtype_by_rule()
            .kind(Kind::OptionalGetElement),
        "OptionalHasElement" => Operator::not_run(|context| context.set_shape([]))
            .dtype(data_type::BOOL)
            .elements(infer_has_element_value),
        _ => return None,
    };
    Some(operator.moves_elements())
}

fn infer_optional(context: &mut InferenceContext<'_>) -> Option<()> {
    let inner = match context.get_input(0) {
        Some(inner) if inner.optional().is_some() => return None,
        Some(inner) => inner.clone(),
        None => {
            let declared =
                context.get_attribute("type", attribute_type::TYPE_PROTO)?.tp.as_ref()?;
            Fact::from_declared_type(declared, None, context.symbols)
        }
    };
    context.set_fact(0, Optional { inner, is_present: Some(context.has_input(0)) }.into());
    Some(())
}

/// Infers OptionalGetElement. From opset 18, the input may also be a plain tensor or sequence.
fn infer_optional_get_element(context: &mut InferenceContext<'_>) -> Option<()> {
    let input = context.get_input(0)?;
    context.set_fact(0, input.optional().map_or(input, |optional| &optional.inner).clone());
    Some(())
}

fn infer_has_element_value(
    context: &InferenceContext<'_>,
    _: usize,
    _: &[i64],
) -> Option<Vec<Sym>> {
    let is_present = match context.get_input(0) {
        None => false,
        Some(input) if input.dtype != data_type::UNDEFINED || input.sequence().is_some() => true,
        Some(input) => input.optional()?.is_present?,
    };
    Some(vec![Sym::Known(is_present.into())])
}
