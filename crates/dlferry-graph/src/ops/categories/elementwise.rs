//! Elementwise operators, with and without broadcasting.

use dlferry_bridge::{DTypeKind, Result, Scalar, Value, bail};
use dlferry_codec::proto::NodeProto;

use crate::protos::{NodeExt, is_default_domain};
use crate::{
    facts::{Fact, data_type},
    ops::framework::{
        AppliedTwice, Arithmetic, Cost, InferenceContext, Kind, Operator, cost,
        elements::map_elements, fractions, infer_same_shape, match_single_input,
    },
    symbols::{
        InferenceMode,
        Sym::{self, Known},
        Symbols,
    },
};

/// Builds an element rule from a closure that takes the [`Symbols`] and one element of each input,
/// as in `element_rule!(|s, a, b| s.add(a, b))`.
macro_rules! element_rule {
    (|$symbols:pat_param, $($operand:ident),*| $result:expr) => {
        |context, _, shape| {
            map_elements(context, shape, |operands| {
                let $symbols = context.symbols;
                let &[$($operand),*] = operands else { return None };
                Option::from($result)
            })
        }
    };
}

/// Returns whether the output of `node` never contains -0.
pub fn excludes_negative_zero(node: &NodeProto) -> bool {
    is_default_domain(&node.domain) && matches!(node.op(), "Abs" | "Exp" | "Softmax")
}

pub fn find_operator(name: &str) -> Option<Operator> {
    let unary = Operator::pure(infer_same_shape).elementwise();
    let binary = Operator::pure(infer_broadcast).elementwise();
    let with_correct_rounding = |operator: Operator| operator.arithmetic(Arithmetic::Pointwise);
    let make_arithmetic = |kind| with_correct_rounding(binary).kind(kind).quiets_nans();
    let with_idempotence =
        |operator: Operator| operator.passes_nans().twice(AppliedTwice::Idempotent);
    let predicate = binary.dtype(data_type::BOOL);
    let variadic = binary.cost(cost::estimate_temporaries_cost::<1>);
    Some(match name {
        "Identity" => Operator::pure(infer_identity)
            .kind(Kind::Identity)
            .no_op(match_single_input)
            .rearranges_elements(),
        "Add" => make_arithmetic(Kind::Add)
            .elements(element_rule!(|s, a, b| s.add(a, b)))
            .fractions(fractions::infer_add)
            .floats(|x| Some(x.first()? + x.get(1)?))
            .no_op(match_neutral_operand::<0>),
        "Sub" => make_arithmetic(Kind::Sub)
            .elements(element_rule!(|s, a, b| s.sub(a, b)))
            .fractions(fractions::infer_sub)
            .floats(|x| Some(x.first()? - x.get(1)?))
            .no_op(match_neutral_right_operand::<0>),
        "Mul" => make_arithmetic(Kind::Mul)
            .elements(element_rule!(|s, a, b| s.mul(a, b)))
            .fractions(fractions::infer_mul)
            .floats(|x| Some(x.first()? * x.get(1)?))
            .no_op(match_neutral_operand::<1>),
        "Div" => make_arithmetic(Kind::Div)
            .elements(element_rule!(|s, a, b| s.div(a, b)))
            .fractions(fractions::infer_div)
            .floats(|x| Some(x.first()? / x.get(1)?))
            .no_op(match_neutral_right_operand::<1>)
            .cost(estimate_division_cost)
            .guard(check_division),
        "Mod" => {
            binary.elements(infer_mod_elements).cost(estimate_division_cost).guard(check_division)
        }
        "Neg" => with_correct_rounding(unary)
            .passes_nans()
            .twice(AppliedTwice::SelfInverse)
            .elements(element_rule!(|s, a| s.mul(a, -1))),
        "Abs" => with_idempotence(with_correct_rounding(unary))
            .elements(element_rule!(|s, a| compute_abs(s, a))),
        "Pow" => binary.fractions(fractions::infer_pow),
        "Sqrt" => unary.quiets_nans().fractions(fractions::infer_sqrt),
        "Floor" => with_idempotence(unary)
            .fractions(fractions::infer_floor)
            .floats(|x| Some(x.first()?.floor())),
        "Ceil" => with_idempotence(unary)
            .fractions(fractions::infer_ceil)
            .floats(|x| Some(x.first()?.ceil())),
        "Clip" => with_idempotence(with_correct_rounding(unary)),
        "Relu" | "Round" => with_idempotence(unary),
        "Sign" => with_idempotence(unary)
            .elements(element_rule!(|s, a| s.max(s.min(a, Known(1)), Known(-1)))),
        "Max" => with_idempotence(variadic)
            .elements(element_rule!(|s, a, b| s.max(a, b)))
            .no_op(match_single_input),
        "Min" => with_idempotence(variadic)
            .elements(element_rule!(|s, a, b| s.min(a, b)))
            .no_op(match_single_input),
        "Sum" => variadic.no_op(match_single_input),
        "Mean" => variadic,
        "BitShift" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" | "PRelu" => binary,
        "GeGLU" | "SwiGLU" => {
            Operator::pure(infer_broadcast).cost(cost::estimate_temporaries_cost::<2>)
        }

        "Equal" => predicate.elements(element_rule!(|s, a, b| compare_equal(s, a, b))),
        "Less" => predicate.elements(element_rule!(|s, a, b| s.compare_less(a, b))),
        "Greater" => predicate.elements(element_rule!(|s, a, b| s.compare_less(b, a))),
        "LessOrEqual" => predicate.elements(element_rule!(|s, a, b| s.compare_less_or_equal(a, b))),
        "GreaterOrEqual" => {
            predicate.elements(element_rule!(|s, a, b| s.compare_less_or_equal(b, a)))
        }
        "And" => with_idempotence(predicate)
            .elements(element_rule!(|s, a, b| s.min(a, b)))
            .no_op(match_neutral_operand::<1>),
        "Or" => with_idempotence(predicate)
            .elements(element_rule!(|s, a, b| s.max(a, b)))
            .no_op(match_neutral_operand::<0>),
        "Xor" => {
            predicate.elements(element_rule!(|s, a, b| s.sub(Known(1), compare_equal(s, a, b))))
        }
        "Not" => unary
            .twice(AppliedTwice::SelfInverse)
            .elements(element_rule!(|s, a| s.sub(Known(1), a))),
        "IsInf" | "IsNaN" => unary.dtype(data_type::BOOL),
        "Where" => binary
            .kind(Kind::Where)
            .dtype_from_input(1)
            .elements(element_rule!(|s, condition, a, b| select_element(s, condition, a, b)))
            .cost(cost::estimate_temporaries_cost::<2>)
            .moves_elements(),

        "Cos" | "Erf" | "Exp" | "Log" | "Reciprocal" | "Sigmoid" | "Sin" | "Tanh" => {
            unary.quiets_nans()
        }
        "BitwiseNot" => unary.twice(AppliedTwice::SelfInverse),
        "Acos" | "Acosh" | "Asin" | "Asinh" | "Atan" | "Atanh" | "Cosh" | "Elu" | "HardSigmoid" => {
            unary
        }
        "LeakyRelu" | "Selu" | "Shrink" | "Sinh" | "Softplus" | "Softsign" | "Tan" => unary,
        "ThresholdedRelu" => unary,
        "Celu" | "Expm1" | "Gelu" | "HardSwish" | "Log1p" | "Mish" | "Swish" => {
            unary.cost(cost::estimate_temporaries_cost::<2>)
        }
        _ => return None,
    })
}

fn infer_identity(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_fact(0, context.get_input(0)?.clone());
    Some(())
}

pub fn infer_broadcast(context: &mut InferenceContext<'_>) -> Option<()> {
    let is_scalar = |index| context.get_dims(index).is_some_and(<[Sym]>::is_empty);
    if (1..context.inputs.len()).all(is_scalar) {
        return infer_same_shape(context);
    }
    let mut dims = context.get_dims(0)?.to_vec();
    for index in 1..context.inputs.len() {
        dims = context.broadcast_shapes(&dims, context.get_dims(index)?)?;
    }
    context.set_shape(dims)
}

/// Returns whether every element of the input at `index` is the integer `neutral`, and the other
/// input has the output shape. Floats have a separate rewrite, because adding 0 or multiplying by 1
/// can change their bit pattern.
fn is_neutral(context: &InferenceContext<'_>, index: usize, neutral: i64) -> bool {
    let is_all_neutral =
        |elements: &[Sym]| elements.iter().all(|&element| element == Known(neutral));
    context.inputs.len() == 2
        && context.get_integers(index).is_some_and(is_all_neutral)
        && context.has_input_shape(1 - index)
}

/// Matches a node as a no-op if its second input is `NEUTRAL`.
fn match_neutral_right_operand<const NEUTRAL: i64>(
    context: &InferenceContext<'_>,
) -> Option<usize> {
    is_neutral(context, 1, NEUTRAL).then_some(0)
}

/// Matches a node as a no-op if either input is `NEUTRAL`.
fn match_neutral_operand<const NEUTRAL: i64>(context: &InferenceContext<'_>) -> Option<usize> {
    if is_neutral(context, 0, NEUTRAL) {
        Some(1)
    } else {
        match_neutral_right_operand::<NEUTRAL>(context)
    }
}

fn compute_abs(symbols: &Symbols, a: Sym) -> Sym {
    symbols.max(a, symbols.mul(a, -1))
}

/// Returns 1 if `a == b`, and 0 otherwise.
pub fn compare_equal(symbols: &Symbols, a: Sym, b: Sym) -> Sym {
    symbols.min(symbols.compare_less_or_equal(a, b), symbols.compare_less_or_equal(b, a))
}

fn select_element(symbols: &Symbols, condition: Sym, a: Sym, b: Sym) -> Sym {
    match condition {
        Known(0) => b,
        Known(_) => a,
        _ if a == b => a,
        _ if symbols.mode == InferenceMode::Conservative => symbols.make_integer(),
        _ => symbols.add(b, symbols.mul(condition, symbols.sub(a, b))),
    }
}

fn infer_mod_elements(context: &InferenceContext<'_>, _: usize, shape: &[i64]) -> Option<Vec<Sym>> {
    let symbols = context.symbols;
    // With `fmod`, the result has the sign of the dividend, and ONNX Runtime computes in float64.
    let matches_modulo =
        |operand: Sym| !context.get_flag("fmod") || symbols.is_between(operand, 0, 1 << 53);
    map_elements(context, shape, |operands| match *operands {
        [a, b] if matches_modulo(a) && matches_modulo(b) => Some(symbols.modulo(a, b)),
        _ => None,
    })
}

/// Requests the guard unless the divisor is known to be safe. Integer division by 0, or of the
/// minimum integer by -1, traps on some processors.
fn estimate_division_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let is_safe_divisor = |divisor: &Sym| divisor.known().is_some_and(|d| d != 0 && d != -1);
    let is_safe = context.get_input(0).is_some_and(Fact::is_float)
        || context.get_integers(1).is_some_and(|divisors| divisors.iter().all(is_safe_divisor));
    Some(Cost { needs_guard: !is_safe, ..Cost::default() })
}

fn check_division(_: &NodeProto, inputs: &[Option<&Value>]) -> Result<()> {
    let [dividend, Some(Value::Tensor(divisor))] = inputs else { return Ok(()) };
    if !matches!(divisor.dtype().kind(), DTypeKind::Int | DTypeKind::UInt) {
        return Ok(());
    }
    let min_value = Scalar::Int(i64::MIN >> (64 - divisor.dtype().bits().min(64)));
    let overflows = match dividend {
        Some(Value::Tensor(dividend)) => {
            divisor.scalars()?.any(|element| element == Scalar::Int(-1))
                && dividend.scalars()?.any(|element| element == min_value)
        }
        _ => false,
    };
    if divisor.scalars()?.any(|element| matches!(element, Scalar::Int(0) | Scalar::UInt(0))) {
        bail!(OutOfRange, "integer division by zero: the divisor contains 0");
    }
    if overflows {
        bail!(
            OutOfRange,
            "integer division overflows: the minimum {} is divided by -1",
            divisor.dtype()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::ops::{Diagnosis, framework::testing::make_case};

    #[test]
    fn div_infers_symbolic_elements() {
        let division = make_case("Div", ["= 6 * n, n, -7", "== 2"]);
        assert_eq!(division.format_elements().unwrap(), "3 * n, n // 2, -3");
    }

    #[test]
    fn equal_infers_symbolic_elements() {
        assert_eq!(
            make_case("Equal", ["= n, n + 1", "= -1, n + 1"]).format_elements().unwrap(),
            "0, 1"
        );
    }

    #[test]
    fn mod_infers_symbolic_elements() {
        assert_eq!(
            make_case("Mod", ["= 4 * n + 1, -1", "== 4"]).format_elements().unwrap(),
            "1, 3"
        );
    }

    #[test]
    fn add_zero_is_no_op_without_broadcasting() {
        assert_eq!(make_case("Add", ["== 0", "= n, 2"]).find_no_op_input(), Some(1));
        assert_eq!(make_case("Add", ["= 0, 0", "== n"]).find_no_op_input(), None);
    }

    #[test]
    fn div_needs_guard_only_for_unsafe_divisor() {
        let needs_guard = |divisor| make_case("Div", ["= n", divisor]).estimate_cost().needs_guard;
        assert_eq!(["= 2", "= 0", "= -1", "= m"].map(needs_guard), [false, true, true, true]);
    }

    #[test]
    fn add_reports_incompatible_shapes() {
        assert!(matches!(
            make_case("Add", ["n, 128", "64"]).infer_diagnosis(),
            Diagnosis::Impossible(_)
        ));
    }
}
