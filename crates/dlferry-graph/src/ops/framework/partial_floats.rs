//! Tracks small float tensors with partially known elements, as in a Cast of the shape `[n, 3, 8]`.
//!
//! Only known elements are tracked, and only through operators that IEEE 754 specifies exactly.
//! Unlike [fractions](super::fractions), the results are valid for every dimension value.

use super::{
    Arithmetic, InferenceContext,
    elements::{self, ElementRule},
    fractions::{get_trackable_shape, is_tracked_float},
};
use crate::{
    facts::{Contents, Fact, data_type},
    symbols::Sym,
};

/// Computes an output element from the input elements. The caller rounds it to the output dtype.
pub type FloatRule = fn(&[f64]) -> Option<f64>;

/// The encoding of an unknown element. A known element is encoded as the bits of its `f64`, so that
/// the integer data-movement rules apply to it.
const UNKNOWN: Sym = Sym::VARIES;

fn encode_element(number: Option<f64>) -> Sym {
    number.map_or(UNKNOWN, |number| Sym::Known(number.to_bits() as i64))
}

/// Decodes `element`. A NaN decodes as unknown, because its payload is not tracked.
fn decode_element(element: Sym) -> Option<f64> {
    Some(f64::from_bits(element.known()? as u64)).filter(|number| !number.is_nan())
}

/// Sets the contents of the outputs if the node consumes or produces a partially known float
/// tensor.
pub fn infer_contents(
    context: &mut InferenceContext<'_>,
    arithmetic: Arithmetic,
    float_rule: Option<FloatRule>,
    element_rule: Option<ElementRule>,
) {
    let is_cast = arithmetic == Arithmetic::Cast;
    let is_partial = |input: &Fact| match &input.contents {
        Contents::PartialNumbers(_) => true,
        Contents::Integers(values) => {
            is_cast && values.iter().any(|element| element.known().is_none())
        }
        _ => false,
    };
    // CastLike reads only the dtype of its second input.
    let inputs = if is_cast { context.inputs.get(..1).unwrap_or_default() } else { context.inputs };
    if !inputs.iter().flatten().any(|input| is_partial(input)) {
        return;
    }
    let facts: Vec<_> =
        inputs.iter().map(|input| input.map(|fact| encode_fact(fact, arithmetic))).collect();
    let inputs: Vec<_> = facts.iter().map(Option::as_ref).collect();
    let encoded_context = context.with_inputs(&inputs);
    for (index, output) in encoded_context.outputs.iter().enumerate() {
        if !is_tracked_float(output.dtype) && !is_tracked_float(context.get_dtype(0)) {
            continue;
        }
        let elements = match (float_rule, element_rule) {
            (Some(rule), _) => infer_arithmetic(&encoded_context, index, rule),
            (None, Some(rule)) if arithmetic == Arithmetic::None => {
                infer_data_movement(&encoded_context, index, rule)
            }
            _ => None,
        };
        if let Some(contents) = elements.and_then(|elements| to_contents(context, index, &elements))
        {
            context.outputs[index].contents = contents;
        }
    }
}

/// Returns `fact` with its elements encoded. Integer inputs, such as indices, are encoded only for
/// a cast.
fn encode_fact(fact: &Fact, arithmetic: Arithmetic) -> Fact {
    let elements = match &fact.contents {
        Contents::Integers(values) if arithmetic == Arithmetic::Cast => {
            let to_exact = |element: &Sym| element.known().filter(|n| n.unsigned_abs() < 1 << 53);
            values
                .iter()
                .map(|element| encode_element(to_exact(element).map(|n| n as f64)))
                .collect()
        }
        _ if !is_tracked_float(fact.dtype) || !fact.is_trackable() => return fact.clone(),
        Contents::Numbers(values) => {
            values.iter().map(|&number| encode_element(Some(number))).collect()
        }
        Contents::PartialNumbers(values) => values.iter().copied().map(encode_element).collect(),
        _ => vec![UNKNOWN; fact.get_element_count().unwrap_or(0)].into(),
    };
    Fact { contents: Contents::Integers(elements), ..fact.clone() }
}

fn infer_data_movement(
    context: &InferenceContext<'_>,
    index: usize,
    rule: ElementRule,
) -> Option<Vec<Sym>> {
    let output = &context.outputs[index];
    // This excludes Where, whose first input is not a float.
    if !is_tracked_float(output.dtype) || output.dtype != context.get_dtype(0) {
        return None;
    }
    let elements = rule(context, index, &get_trackable_shape(context, index)?)?;
    (Some(elements.len()) == output.get_element_count()).then_some(elements)
}

fn infer_arithmetic(
    context: &InferenceContext<'_>,
    index: usize,
    rule: FloatRule,
) -> Option<Vec<Sym>> {
    elements::map_elements(context, &get_trackable_shape(context, index)?, |operands| {
        let numbers: Option<Vec<f64>> = operands.iter().copied().map(decode_element).collect();
        Some(encode_element(numbers.and_then(|numbers| rule(&numbers))))
    })
}

/// Rounds `elements` to the dtype of the output at `index`, and returns them as its contents.
fn to_contents(context: &InferenceContext<'_>, index: usize, elements: &[Sym]) -> Option<Contents> {
    let numbers = elements.iter().copied().map(decode_element);
    let numbers: Vec<Option<f64>> = match context.outputs[index].dtype {
        data_type::DOUBLE => numbers.collect(),
        // float64 has enough precision that double rounding equals a single rounding to float32.
        data_type::FLOAT => numbers.map(|number| Some(f64::from(number? as f32))).collect(),
        data_type::INT64 | data_type::INT32 => {
            let to_integer = |number: Option<f64>| match number {
                Some(number) if number.abs() < f64::from(i32::MAX) => Sym::Known(number as i64),
                _ => context.symbols.make_integer(),
            };
            return Some(Contents::Integers(numbers.map(to_integer).collect()));
        }
        _ => return None,
    };
    match numbers.iter().copied().collect() {
        Some(values) => Some(Contents::Numbers(values)),
        None => {
            numbers.iter().any(Option::is_some).then(|| Contents::PartialNumbers(numbers.into()))
        }
    }
}
