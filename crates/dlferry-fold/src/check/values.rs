//! Compares two values, bitwise or within a tolerance.

use std::ops::Range;

use dlferry_bridge::{
    ByteOrder, CopyPolicy, DType, DTypeKind, Result, Scalar, Tensor, TensorView, Value, bail,
};
use dlferry_codec::Bytes;
use foldhash::HashMap;

use super::{
    Difference,
    rounding::{Rounding, RoundingBound},
    statistics::{ErrorLimit, Statistics},
};

/// The number of elements that are compared at a time. As float64, two chunks fit in the L2 cache.
/// It is a multiple of 8, so that a chunk of packed elements starts on a byte.
const CHUNK_LEN: usize = 8192;

/// The allowed deviation of a float from its expected value. Elements of other dtypes must be
/// equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    /// `rtol` and `atol`, or `None` for a bitwise comparison.
    bounds: Option<[f64; 2]>,
    rounding: Rounding,
    /// If true, tensors of two different float dtypes can be compared.
    is_across_dtypes: bool,
}

impl Tolerance {
    /// Requires bit-identical elements, so -0 differs from 0, and NaN payloads must match.
    pub const BITS: Self = Self { bounds: None, rounding: Rounding::None, is_across_dtypes: false };

    /// Requires bit-identical elements, except between two different float dtypes, where it accepts
    /// the rounding error of converting an element to them.
    pub const CONVERSION: Self =
        Self { rounding: Rounding::Conversion, ..Self::BITS }.across_dtypes();

    /// Creates a tolerance of `atol + rtol * |expected|`, under which any NaN matches any other.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `rtol` or `atol` is negative or NaN.
    pub fn new(rtol: f64, atol: f64) -> Result<Self> {
        for (name, bound) in [("rtol", rtol), ("atol", atol)] {
            if bound.is_nan() || bound < 0.0 {
                bail!(InvalidArgument, "{name} must be a non-negative number, got {bound}");
            }
        }
        Ok(Self { bounds: Some([rtol, atol]), ..Self::BITS })
    }

    /// Returns a tolerance that also compares tensors of two different float dtypes, by value.
    #[must_use]
    pub const fn across_dtypes(self) -> Self {
        Self { is_across_dtypes: true, ..self }
    }

    /// Returns a tolerance that also accepts the rounding error of a model that computes in
    /// `precision`.
    pub(crate) fn with_precision(self, precision: Option<DType>) -> Self {
        Self { rounding: Rounding::Computation(precision), ..self }
    }

    /// Returns [`BITS`](Self::BITS) if both tolerances are 0, and otherwise calls
    /// [`new`](Self::new).
    pub(crate) fn from_bounds(rtol: f64, atol: f64) -> Result<Self> {
        if [rtol, atol] == [0.0; 2] { Ok(Self::BITS) } else { Self::new(rtol, atol) }
    }

    /// Returns the difference between `actual` and `expected`. A mismatch is not an error.
    ///
    /// # Errors
    ///
    /// `Device` if a tensor is not in host memory, and `OutOfMemory` if a contiguous copy cannot be
    /// allocated.
    pub fn compare(self, actual: &Value, expected: &Value) -> Result<Difference> {
        let pairs: Vec<(String, &Value, &Value)> = match (actual, expected) {
            (Value::Tensor(a), Value::Tensor(b))
                if a.shape() == b.shape() && self.can_compare_dtypes(a.dtype(), b.dtype()) =>
            {
                return self.compare_tensors(a, b);
            }
            (Value::Strings(a), Value::Strings(b)) if a.shape() == b.shape() => {
                let decode = String::from_utf8_lossy;
                let first = a.iter().zip(b.iter()).enumerate().find(|(_, (a, b))| a != b);
                let mismatch = first.map(|(index, (a, b))| {
                    format!("string {index} is {:?}, expected {:?}", decode(a), decode(b))
                });
                return Ok(Difference { mismatch, ..Difference::default() });
            }
            (Value::Sequence(a), Value::Sequence(b)) if a.len() == b.len() => {
                let items = a.iter().zip(b).enumerate();
                items.map(|(index, (a, b))| (format!("item {index}"), a, b)).collect()
            }
            (Value::Map(a), Value::Map(b)) if a.len() == b.len() => {
                let actual_entries: HashMap<_, _> =
                    a.iter().map(|(key, value)| (key, value)).collect();
                let get_actual = |key| actual_entries.get(key).copied().unwrap_or(&Value::None);
                b.iter().map(|(key, b)| (format!("key {key}"), get_actual(key), b)).collect()
            }
            (Value::None, Value::None) => Vec::new(),
            _ => {
                return Ok(Difference::new_incomparable(format!(
                    "got {actual}, expected {expected}"
                )));
            }
        };
        let mut total = Difference::default();
        for (location, actual, expected) in pairs {
            total.add_part(self.compare(actual, expected)?, location);
        }
        Ok(total)
    }

    /// Returns whether tensors of the dtypes `a` and `b` are compared element by element.
    pub(super) fn can_compare_dtypes(self, a: DType, b: DType) -> bool {
        a == b || (self.is_across_dtypes && [a, b].iter().all(|d| d.get_float_spacing().is_some()))
    }

    fn compare_tensors(self, actual: &Tensor, expected: &Tensor) -> Result<Difference> {
        let has_same_dtype = actual.dtype() == expected.dtype();
        let to_bytes = |tensor: &Tensor| tensor.to_bytes(ByteOrder::HOST, CopyPolicy::IfNeeded);
        let (actual_bytes, expected_bytes) = (to_bytes(actual)?, to_bytes(expected)?);
        let (actual_bytes, expected_bytes) = (actual_bytes.as_bytes()?, expected_bytes.as_bytes()?);
        if actual.is_empty() || (has_same_dtype && actual_bytes == expected_bytes) {
            let has_numbers = !actual.is_empty() && actual.dtype().kind() != DTypeKind::Opaque;
            let cosine_similarity = has_numbers.then_some(1.0);
            return Ok(Difference { cosine_similarity, ..Difference::default() });
        }
        let bound = self.rounding.compute_bound(actual.dtype(), expected)?;
        let rounding = bound.map_or(ErrorLimit::NONE, RoundingBound::get_element_limit);
        // The limits for a dtype that float64 represents exactly.
        let limits = match actual.dtype().kind() {
            _ if actual.dtype().get_float_spacing().is_some() => Some([self.get_limit(), rounding]),
            DTypeKind::Int | DTypeKind::UInt if actual.dtype().bits() <= 32 => {
                Some([ErrorLimit::NONE; 2])
            }
            _ => None,
        };
        let (mut total, mut first_mismatch) = (Statistics::default(), None);
        for start in (0..actual.len()).step_by(CHUNK_LEN) {
            let range = start..actual.len().min(start + CHUNK_LEN);
            let a = view_elements(actual_bytes, actual.dtype(), &range)?;
            let b = view_elements(expected_bytes, expected.dtype(), &range)?;
            if let Some(limits) = limits
                && let (a, b) = (a.astype(DType::FLOAT64)?, b.astype(DType::FLOAT64)?)
                && let Some(chunk) =
                    Statistics::from_finite_numbers(a.as_slice()?, b.as_slice()?, limits)
                // Only `compare_scalars` finds the index of a mismatch.
                && (chunk.mismatch_count == 0 || first_mismatch.is_some())
            {
                total.merge(&chunk);
            } else if let Some((index, a, b)) = self.compare_scalars(&a, &b, bound, &mut total)? {
                first_mismatch.get_or_insert((start + index, a, b));
            }
        }
        let count = total.mismatch_count;
        let mismatch = first_mismatch.map(|(index, a, b)| {
            format!("{count} of {} values differ; value {index} is {a}, expected {b}", actual.len())
        });
        let mismatch = mismatch.or_else(|| bound?.find_total_mismatch(&total));
        let cosine_similarity = Some(total.compute_cosine_similarity());
        Ok(Difference { largest: total.largest_distance, cosine_similarity, mismatch })
    }

    /// Adds each pair of elements of two packed, contiguous views to `total`, and returns the index
    /// and the elements of the first mismatch. It accepts any numeric dtype, NaN and infinity.
    fn compare_scalars(
        self,
        actual: &TensorView<'_>,
        expected: &TensorView<'_>,
        bound: Option<RoundingBound>,
        total: &mut Statistics,
    ) -> Result<Option<(usize, Scalar, Scalar)>> {
        let (actual_bytes, expected_bytes) = (actual.as_bytes()?, expected.as_bytes()?);
        let has_same_dtype = actual.dtype() == expected.dtype();
        let width = actual.dtype().bits();
        let is_identical = |index: usize, a: Scalar, b: Scalar| {
            if !has_same_dtype {
                return matches!((a, b), (Scalar::Float(a), Scalar::Float(b))
                    if a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()));
            }
            let mut bits = index * width..(index + 1) * width;
            if width.is_multiple_of(8) {
                let bytes = bits.start / 8..bits.end / 8;
                return actual_bytes[bytes.clone()] == expected_bytes[bytes];
            }
            bits.all(|bit| (actual_bytes[bit / 8] ^ expected_bytes[bit / 8]) >> (bit % 8) & 1 == 0)
        };
        let mut first_mismatch = None;
        for (index, (a, b)) in actual.scalars()?.zip(expected.scalars()?).enumerate() {
            total.add_products(a, b);
            if is_identical(index, a, b) {
                continue;
            }
            let distance = compute_distance(a, b);
            total.largest_distance = total.largest_distance.max(distance);
            if self.is_within_bounds(a, b) {
                continue;
            }
            if let Some(error) = get_rounding_error(bound, a, b) {
                total.rounding_error_sum += error;
                total.squared_rounding_error += error * error;
            } else {
                first_mismatch.get_or_insert((index, a, b));
                total.mismatch_count += 1;
            }
        }
        Ok(first_mismatch)
    }

    /// Returns the error limit of `rtol` and `atol`.
    fn get_limit(self) -> ErrorLimit {
        let to_limit =
            |[relative, absolute]: [f64; 2]| ErrorLimit { floor: absolute, absolute, relative };
        self.bounds.map_or(ErrorLimit::NONE, to_limit)
    }

    /// Returns `actual` with each element outside the tolerance replaced by that of `expected`,
    /// which must have the same dtype and shape.
    pub(super) fn revert_mismatches(self, actual: &Value, expected: &Value) -> Result<Value> {
        let (Some(_), Value::Tensor(actual), Value::Tensor(expected)) =
            (self.bounds, actual, expected)
        else {
            return Ok(expected.clone());
        };
        if actual.dtype().is_sub_byte() {
            return Ok(expected.clone().into());
        }
        let mut bytes = to_le_bytes(expected)?.as_bytes()?.to_vec();
        let actual_bytes = to_le_bytes(actual)?;
        let width = actual.dtype().bits() / 8;
        let elements = bytes.chunks_mut(width).zip(actual_bytes.as_bytes()?.chunks(width));
        for ((target, source), (a, b)) in elements.zip(actual.scalars()?.zip(expected.scalars()?)) {
            if self.is_within_bounds(a, b) {
                target.copy_from_slice(source);
            }
        }
        from_le_bytes(bytes.into(), actual.dtype(), actual.shape()).map(Value::from)
    }

    /// Returns whether `actual`, whose bits differ from `expected`, is within `rtol` and `atol`.
    fn is_within_bounds(self, actual: Scalar, expected: Scalar) -> bool {
        if self.bounds.is_none() {
            return false;
        }
        let is_close = |a: f64, b: f64| {
            let is_within = b.is_finite() && self.get_limit().contains((a - b).abs(), b);
            a == b || (a.is_nan() && b.is_nan()) || is_within
        };
        match (actual, expected) {
            (Scalar::Float(a), Scalar::Float(b)) => is_close(a, b),
            (Scalar::Complex(a, a_im), Scalar::Complex(b, b_im)) => {
                is_close(a, b) && is_close(a_im, b_im)
            }
            (a, b) => a == b,
        }
    }
}

/// Returns the difference between two floats, if `bound` accepts it.
fn get_rounding_error(
    bound: Option<RoundingBound>,
    actual: Scalar,
    expected: Scalar,
) -> Option<f64> {
    let (Some(bound), Scalar::Float(a), Scalar::Float(b)) = (bound, actual, expected) else {
        return None;
    };
    if a.is_nan() && b.is_nan() {
        return Some(0.0);
    }
    let is_within = bound.get_element_limit().contains((a - b).abs(), b);
    (a.is_finite() && b.is_finite() && is_within).then_some(a - b)
}

/// Borrows a `range` of the packed elements in `bytes`. Its start must be a multiple of 8.
fn view_elements<'a>(
    bytes: &'a [u8],
    dtype: DType,
    range: &Range<usize>,
) -> Result<TensorView<'a>> {
    let start = range.start / 8 * dtype.bits();
    let nbytes = (range.len() * dtype.bits()).div_ceil(8);
    TensorView::from_bytes(&bytes[start..][..nbytes], dtype, &[range.len() as i64])
}

/// Returns the little-endian encoding of `tensor`.
fn to_le_bytes(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_bytes(ByteOrder::Little, CopyPolicy::IfNeeded)
}

/// Creates a tensor from its little-endian encoding, `bytes`.
pub(super) fn from_le_bytes(bytes: Bytes, dtype: DType, shape: &[i64]) -> Result<Tensor> {
    Tensor::from_bytes(bytes, dtype, shape, ByteOrder::Little, CopyPolicy::IfNeeded)
}

/// Returns the absolute difference of two elements. It is infinite between a NaN and a number, and
/// 0 between two NaNs.
pub(super) fn compute_distance(a: Scalar, b: Scalar) -> f64 {
    let get_distance = |a: f64, b: f64| match (a.is_nan(), b.is_nan()) {
        (false, false) if a != b => (a - b).abs(),
        (true, false) | (false, true) => f64::INFINITY,
        _ => 0.0,
    };
    match (a, b) {
        (Scalar::Float(a), Scalar::Float(b)) => get_distance(a, b),
        (Scalar::Complex(a, a_im), Scalar::Complex(b, b_im)) => {
            get_distance(a, b).max(get_distance(a_im, b_im))
        }
        (Scalar::Int(a), Scalar::Int(b)) => a.abs_diff(b) as f64,
        (Scalar::UInt(a), Scalar::UInt(b)) => a.abs_diff(b) as f64,
        (a, b) if a != b => 1.0,
        _ => 0.0,
    }
}
