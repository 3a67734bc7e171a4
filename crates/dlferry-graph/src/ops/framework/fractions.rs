//! Tracks small float tensors that contain dimensions, as in `Floor(Cast(height) * 0.5)`.
//!
//! The elements are exact fractions, which match ONNX Runtime for dimensions up to a few million.
//! The constant folder must be correct for every dimension, so it does not use fractions.

use std::{cell::Cell, rc::Rc};

use super::{
    Arithmetic, InferenceContext,
    elements::{self, ElementRule},
};
use crate::{
    facts::{Contents, Fact, data_type},
    symbols::Sym,
};

/// float32 arithmetic is exact only if the denominator is a power of two up to this value.
const MAX_EXACT_DENOMINATOR: i64 = 256;
/// The maximum denominator of a constant. A rule whose result could be rounded calls [`is_exact`],
/// which has a lower limit.
const MAX_DENOMINATOR: i64 = 1 << 30;
/// float32 represents every integer of a smaller magnitude exactly.
const FLOAT32_INTEGER_LIMIT: u64 = 1 << 24;

/// Returns the output numerator and denominator, given the input numerators and their common
/// denominator.
pub type FractionRule = fn(&InferenceContext<'_>, &[Sym], i64) -> Option<(Sym, i64)>;

pub fn is_tracked_float(dtype: i32) -> bool {
    matches!(dtype, data_type::FLOAT | data_type::DOUBLE)
}

/// Returns the elements of a float tensor as numerators and a common denominator.
pub fn to_fractions(fact: &Fact) -> Option<(Rc<[Sym]>, i64)> {
    match &fact.contents {
        Contents::Fractions(numerators, denominator) => Some((numerators.clone(), *denominator)),
        Contents::Numbers(numbers) if is_tracked_float(fact.dtype) => {
            let mut denominators = (0..=MAX_DENOMINATOR.ilog2()).map(|power| 1i64 << power);
            let denominator = denominators.find(|&denominator| {
                numbers.iter().all(|n| n.abs() < 1e7 && (n * denominator as f64).fract() == 0.0)
            })?;
            let numerator = |number: &f64| Sym::Known((number * denominator as f64) as i64);
            Some((numbers.iter().map(numerator).collect(), denominator))
        }
        _ => None,
    }
}

/// Returns whether float32 represents `numerator` exactly. An expression is assumed to fit.
fn may_fit_float32(numerator: Sym) -> bool {
    numerator.known().is_none_or(|value| value.unsigned_abs() < FLOAT32_INTEGER_LIMIT)
}

fn is_exact(denominator: i64) -> bool {
    denominator.count_ones() == 1 && denominator <= MAX_EXACT_DENOMINATOR
}

/// Calls `callback` with a context whose float inputs are replaced by their integer numerators, and
/// with their common denominator.
pub fn with_numerators<T>(
    context: &InferenceContext<'_>,
    callback: impl FnOnce(&InferenceContext<'_>, i64) -> Option<T>,
) -> Option<T> {
    let floats = context.inputs.iter().flatten().filter(|input| !input.is_integer());
    let denominators: Vec<i64> =
        floats.map(|input| Some(to_fractions(input)?.1)).collect::<Option<_>>()?;
    let common_denominator = denominators.iter().copied().max().unwrap_or(1);
    if denominators.iter().any(|denominator| common_denominator % denominator != 0) {
        return None;
    }
    let as_integers = |input: &Fact| {
        let Some((numerators, denominator)) = to_fractions(input) else { return input.clone() };
        let scaled = numerators
            .iter()
            .map(|&numerator| context.symbols.mul(numerator, common_denominator / denominator));
        Fact {
            dtype: data_type::INT64,
            contents: Contents::Integers(scaled.collect()),
            ..input.clone()
        }
    };
    let facts: Vec<Option<Fact>> =
        context.inputs.iter().map(|input| input.map(as_integers)).collect();
    let inputs: Vec<Option<&Fact>> = facts.iter().map(Option::as_ref).collect();
    callback(&context.with_inputs(&inputs), common_denominator)
}

fn to_contents(numerators: Vec<Sym>, denominator: i64) -> Contents {
    let number = |numerator: &Sym| {
        let number = numerator.known()? as f64 / denominator as f64;
        (f64::from(number as f32) == number).then_some(number)
    };
    if let Some(numbers) = numerators.iter().map(number).collect() {
        return Contents::Numbers(numbers);
    }
    if numerators.iter().all(|&numerator| may_fit_float32(numerator)) {
        Contents::Fractions(numerators.into(), denominator)
    } else {
        Contents::Unknown
    }
}

/// Returns the shape of the output at `index`, if that output is small enough to track.
pub fn get_trackable_shape(context: &InferenceContext<'_>, index: usize) -> Option<Vec<i64>> {
    context.outputs.get(index).filter(|output| output.is_trackable())?.shape()
}

/// Infers the contents of the first output of a data-movement node.
pub fn infer_data_movement(context: &InferenceContext<'_>, rule: ElementRule) -> Option<Contents> {
    if !is_tracked_float(context.outputs.first()?.dtype) || !is_tracked_float(context.get_dtype(0))
    {
        return None;
    }
    let shape = get_trackable_shape(context, 0)?;
    with_numerators(context, |context, denominator| {
        let numerators = rule(context, 0, &shape)?;
        if Some(numerators.len()) != context.outputs[0].get_element_count() {
            return None;
        }
        Some(to_contents(numerators, denominator))
    })
}

/// Infers the contents of the first output of an arithmetic node with a float input or output.
pub fn infer_arithmetic(
    context: &InferenceContext<'_>,
    rule: FractionRule,
    arithmetic: Arithmetic,
) -> Option<Contents> {
    let dtype = context.outputs.first()?.dtype;
    let is_to_integer = matches!(dtype, data_type::INT64 | data_type::INT32)
        && is_tracked_float(context.get_dtype(0));
    if !is_tracked_float(dtype) && !is_to_integer {
        return None;
    }
    let shape = get_trackable_shape(context, 0)?;
    // CastLike reads only the dtype of its second input.
    let inputs =
        if arithmetic == Arithmetic::Cast { context.inputs.get(..1)? } else { context.inputs };
    let has_integer = inputs.iter().flatten().any(|input| input.is_integer());
    if has_integer && inputs.len() > 1 {
        return None;
    }
    with_numerators(&context.with_inputs(inputs), |context, denominator| {
        // All output elements must have the same denominator.
        let common_denominator = Cell::new(None);
        let numerators = elements::map_elements(context, &shape, |operands| {
            let (numerator, denominator) = rule(context, operands, denominator)?;
            let previous = common_denominator.replace(Some(denominator));
            if previous.is_some_and(|previous| previous != denominator) {
                return None;
            }
            Some(numerator)
        })?;
        if is_to_integer {
            Some(Contents::Integers(numerators.into()))
        } else {
            Some(to_contents(numerators, common_denominator.get()?))
        }
    })
}

pub fn infer_cast(
    context: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    if context.outputs[0].is_integer() {
        return Some((context.symbols.div(operands[0], denominator), 1));
    }
    may_fit_float32(operands[0]).then_some((operands[0], denominator))
}

pub fn infer_add(
    context: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    is_exact(denominator).then(|| (context.symbols.sum(operands), denominator))
}

pub fn infer_sub(
    context: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    let &[a, b] = operands else { return None };
    is_exact(denominator).then(|| (context.symbols.sub(a, b), denominator))
}

pub fn infer_mul(
    context: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    let &[a, b] = operands else { return None };
    is_exact(denominator).then(|| (context.symbols.mul(a, b), denominator * denominator))
}

/// Returns the exact quotient. ONNX Runtime rounds the quotient, but never across an integer, so a
/// subsequent Floor or Ceil is correct.
pub fn infer_div(
    _: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    let &[a, Sym::Known(b @ 1..MAX_DENOMINATOR)] = operands else { return None };
    is_exact(denominator).then_some((a, b))
}

pub fn infer_floor(
    context: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    Some((context.symbols.floor_div(*operands.first()?, denominator), 1))
}

pub fn infer_ceil(
    context: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    Some((context.symbols.ceil_div(*operands.first()?, denominator), 1))
}

/// Returns `(base / denominator) ^ exponent` if it is an integer, such as the root of a square.
fn compute_integer_power(base: Sym, exponent: f64, denominator: i64) -> Option<(Sym, i64)> {
    let power = (base.known()? as f64 / denominator as f64).powf(exponent);
    (power.fract() == 0.0 && power.abs() < 1e6).then_some((Sym::Known(power as i64), 1))
}

pub fn infer_pow(
    _: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    let &[base, exponent] = operands else { return None };
    compute_integer_power(base, exponent.known()? as f64 / denominator as f64, denominator)
}

pub fn infer_sqrt(
    _: &InferenceContext<'_>,
    operands: &[Sym],
    denominator: i64,
) -> Option<(Sym, i64)> {
    compute_integer_power(*operands.first()?, 0.5, denominator)
}
