//! Bypasses a lossless Cast whose consumer is another Cast.
//!
//! - A round trip from int32 through int64, or from float32 through float64, is removed.
//! - Casts from uint8 to int32 and then to float32 become one Cast.
//! - A Cast of dimensions to float64 is lossless too, since no dimension is that large.
//!
//! A Cast from an integer to a float is not bypassed if the final dtype cannot represent the
//! integer, since an out-of-range float does not wrap around as an integer does.

use dlferry_bridge::{DType, DTypeKind};
use dlferry_graph::{
    facts::{Fact, data_type},
    graph::Edit,
    ops::Kind,
    symbols::Symbols,
};

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let context = context.match_editable(Kind::Cast)?;
    // Within a scope ONNX Runtime also removes a round trip, so a signaling NaN is preserved in
    // both models.
    let first = context.get_producer(0)?.match_editable(Kind::Cast)?;
    if first.node().scope != context.node().scope {
        return None;
    }
    let source = first.input(0)?;
    let from = context.get_fact(source);
    let [via, to] = [first.output()?, context.output()?].map(|value| context.get_fact(value).dtype);
    if !is_lossless(via, from, context.symbols) {
        return None;
    }
    if to == from.dtype {
        return context.replace_output(source);
    }
    let is_equivalent = match (
        NumberSet::from_dtype(from.dtype)?,
        NumberSet::from_dtype(via)?,
        NumberSet::from_dtype(to)?,
    ) {
        // A runtime may round to float16 through float32.
        _ if to == data_type::FLOAT16 => false,
        (_, _, NumberSet::Floats { .. }) | (_, NumberSet::Integers(..), _) => true,
        _ if to == data_type::BOOL => true,
        (NumberSet::Integers(..), ..) => is_lossless(to, from, context.symbols),
        // An out-of-range float converts to the same value only for these dtypes.
        _ => matches!(to, data_type::INT32 | data_type::INT64),
    };
    if !is_equivalent {
        return None;
    }
    context.replace_inputs([source])
}

/// The set of numbers that a dtype can represent.
#[derive(Clone, Copy)]
enum NumberSet {
    /// The minimum and the maximum.
    Integers(i128, i128),
    Floats {
        digits: u32,
    },
}

impl NumberSet {
    fn from_dtype(dtype: i32) -> Option<Self> {
        Some(match dtype {
            data_type::BOOL => Self::Integers(0, 1),
            data_type::FLOAT16 => Self::Floats { digits: 11 },
            data_type::FLOAT => Self::Floats { digits: f32::MANTISSA_DIGITS },
            data_type::DOUBLE => Self::Floats { digits: f64::MANTISSA_DIGITS },
            _ => {
                let dtype = DType::from_onnx(dtype).ok().filter(|dtype| !dtype.is_sub_byte())?;
                let count = 1i128 << dtype.bits().min(64);
                match dtype.kind() {
                    DTypeKind::Int => Self::Integers(-count / 2, count / 2 - 1),
                    DTypeKind::UInt => Self::Integers(0, count - 1),
                    _ => return None,
                }
            }
        })
    }

    /// Returns the range in which the dtype represents every integer exactly.
    fn get_exact_integer_range(self) -> (i128, i128) {
        match self {
            Self::Integers(min, max) => (min, max),
            Self::Floats { digits } => (-(1 << digits), 1 << digits),
        }
    }
}

/// Returns whether `dtype` can represent every possible element of `fact`.
fn is_lossless(dtype: i32, fact: &Fact, symbols: &Symbols) -> bool {
    let Some((source_set, target_set)) =
        NumberSet::from_dtype(fact.dtype).zip(NumberSet::from_dtype(dtype))
    else {
        return false;
    };
    match (source_set, target_set) {
        (NumberSet::Floats { digits }, NumberSet::Floats { digits: target_digits }) => {
            digits <= target_digits
        }
        (NumberSet::Floats { .. }, NumberSet::Integers(..)) => false,
        (NumberSet::Integers(source_min, source_max), _) => {
            let (min, max) = target_set.get_exact_integer_range();
            let [low, high] = [min, max].map(|b| b.clamp(i64::MIN.into(), i64::MAX.into()) as i64);
            let fits = |&element| symbols.is_between(element, low, high);
            (min <= source_min && source_max <= max)
                || fact.integers().is_some_and(|elements| elements.iter().all(fits))
        }
    }
}
