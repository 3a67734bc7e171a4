//! The default tolerances, which follow the floating-point dtype.
//!
//! No bound is absolute: each scales with the expected tensor, so that two different models do not
//! match merely because their outputs are small.

use dlferry_bridge::{DType, Result, Scalar, Tensor, ValueType};
use dlferry_codec::{Model, internal::iter_all_nodes};
use dlferry_graph::protos::decode_text;

use super::statistics::{ErrorLimit, Statistics};

/// The dtypes in which models compute, from the least precise. Each has the relative error that a
/// whole model may accumulate in one output element.
const ACCUMULATED_ERRORS: [(DType, f64); 4] = [
    (DType::BFLOAT16, 8e-2),
    (DType::FLOAT16, 2e-2),
    (DType::FLOAT32, 1e-4),
    (DType::FLOAT64, 1e-12),
];
/// The allowed error of a whole tensor's L2 norm, relative to that of one element. Rounding errors
/// are rarely at their bound, whereas an incorrect factor affects every element.
const NORM_ERROR_RATIO: f64 = 0.25;
/// The allowed standard deviation of the error, relative to that of the expected tensor.
const DEVIATION_ERROR_RATIO: f64 = 0.25;
/// The fraction of the allowed L2 error that is accepted even in a constant tensor.
const NOISE_RATIO: f64 = 0.2;
/// The minimum number of elements for which a standard deviation is meaningful.
const MIN_DEVIATION_COUNT: f64 = 16.0;
/// The magnitude below which an element counts as 0, in a tensor whose elements reach 1.
const NEGLIGIBLE: f64 = 1e-12;
/// Approximate number of elements from which a tensor's typical magnitude is estimated.
const SAMPLE_COUNT: usize = 4096;

/// The rounding error that a tolerance accepts, in addition to its `rtol` and `atol`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    None,
    /// The error of one conversion, between tensors whose dtypes differ.
    Conversion,
    /// The error of a model that computes in this dtype, or in the less precise of two tensors'
    /// dtypes if they differ.
    Computation(Option<DType>),
}

/// The rounding error that is accepted for one pair of tensors.
#[derive(Clone, Copy)]
pub struct RoundingBound {
    relative: f64,
    absolute: f64,
    /// The limit on the L2 norm of the error, relative to that of the expected tensor.
    relative_norm: f64,
}

impl Rounding {
    /// Returns the bound for a tensor of `actual_dtype` and `expected`, or `None` if no rounding
    /// error is accepted.
    pub fn compute_bound(
        self,
        actual_dtype: DType,
        expected: &Tensor,
    ) -> Result<Option<RoundingBound>> {
        let dtypes = [actual_dtype, expected.dtype()];
        let converted_dtypes = if dtypes[0] == dtypes[1] { &[][..] } else { &dtypes };
        let conversion = converted_dtypes.iter().filter_map(|&dtype| get_conversion_bound(dtype));
        let conversion = conversion.reduce(|a, b| RoundingBound {
            relative: a.relative + b.relative,
            absolute: a.absolute + b.absolute,
            ..a
        });
        let precision = match self {
            Self::None => return Ok(None),
            Self::Conversion => return Ok(conversion),
            Self::Computation(precision) => precision,
        };
        let is_used = |dtype| precision == Some(dtype) || converted_dtypes.contains(&dtype);
        let Some(&(dtype, relative)) = ACCUMULATED_ERRORS.iter().find(|row| is_used(row.0)) else {
            return Ok(None);
        };
        let (typical, largest) = estimate_magnitudes(expected)?;
        // Small elements may underflow, but not the whole tensor.
        let underflow = get_conversion_bound(dtype).map_or(0.0, |bound| bound.absolute);
        let absolute = (relative * typical).max(underflow.min(relative * largest));
        Ok(Some(RoundingBound { relative, absolute, relative_norm: relative * NORM_ERROR_RATIO }))
    }
}

impl RoundingBound {
    /// Returns the limit on the error of one element.
    pub(super) fn get_element_limit(self) -> ErrorLimit {
        ErrorLimit { floor: self.absolute, absolute: 0.0, relative: self.relative }
    }

    /// Returns a mismatch if the rounding errors in `total`, each of which is within the element
    /// limit, are too large together.
    pub(super) fn find_total_mismatch(self, total: &Statistics) -> Option<String> {
        let error = (total.squared_rounding_error / total.expected_squares).sqrt();
        let limit = self.relative_norm;
        if error > limit {
            return Some(format!(
                "the relative L2 error is {error:.2e}, expected at most {limit:.2e}"
            ));
        }
        // A large mean masks the variation from relative bounds, as in a nearly uniform softmax.
        let count = total.finite_count as f64;
        let compute_deviation =
            |sum: f64, squares: f64| (squares / count - (sum / count).powi(2)).max(0.0).sqrt();
        let error = compute_deviation(total.rounding_error_sum, total.squared_rounding_error);
        let deviation = compute_deviation(total.expected_sum, total.expected_squares);
        let noise = NOISE_RATIO * self.relative_norm * (total.expected_squares / count).sqrt();
        let limit = DEVIATION_ERROR_RATIO * deviation + noise;
        (count >= MIN_DEVIATION_COUNT && error > limit).then(|| {
            format!(
                "the standard deviation of the error is {error:.2e}, expected at most {limit:.2e}"
            )
        })
    }
}

/// Returns the error of rounding a number to `dtype`, or `None` unless that is a float dtype.
fn get_conversion_bound(dtype: DType) -> Option<RoundingBound> {
    let (epsilon, smallest) = dtype.get_float_spacing()?;
    // ONNX Runtime's float16 converter rounds every smaller magnitude up to 1e-7.
    let absolute = smallest * if dtype == DType::FLOAT16 { 2.0 } else { 0.5 };
    Some(RoundingBound { relative: epsilon / 2.0, absolute, relative_norm: f64::INFINITY })
}

/// Estimates the typical and the largest magnitude of the finite elements of `tensor`.
///
/// An element near 0 is often the sum of larger terms, and has their rounding error. The typical
/// magnitude is therefore the standard deviation. If more elements are small than in a normal
/// distribution, it shrinks towards their magnitude, so that a mask value or pixel coordinates do
/// not mask errors in the scores beside them.
fn estimate_magnitudes(tensor: &Tensor) -> Result<(f64, f64)> {
    let step = tensor.len() / SAMPLE_COUNT + 1;
    // Random indices cannot have the period of a row.
    let mut rng = fastrand::Rng::with_seed(0);
    let mut scalars = tensor.scalars()?;
    let samples = std::iter::from_fn(|| scalars.nth(rng.usize(..2 * step - 1)));
    let mut samples: Vec<f64> = samples
        .filter_map(|scalar| match scalar {
            Scalar::Float(number) if number.is_finite() => Some(number),
            _ => None,
        })
        .collect();
    let mean = samples.iter().sum::<f64>() / samples.len() as f64;
    let variance = samples.iter().map(|n| (n - mean).powi(2)).sum::<f64>() / samples.len() as f64;
    let largest = samples.iter().fold(0.0, |largest, number| number.abs().max(largest));
    // Zeros, and the nearly zero outputs of a dead channel, do not indicate the magnitude.
    samples.retain(|number| number.abs() > NEGLIGIBLE * largest.min(1.0));
    samples.sort_unstable_by(|a, b| a.abs().total_cmp(&b.abs()));
    if samples.is_empty() {
        return Ok((0.0, 0.0));
    }
    let deviation = variance.sqrt();
    let estimate_from_quantile = |divisor: usize| {
        let quantile = samples[samples.len() / divisor].abs();
        // The standard deviation of a normal distribution that has this quantile.
        let implied = 0.8 * divisor as f64 * quantile;
        // Heavy tails are common, so only a much larger deviation indicates a second scale.
        (implied * (4.0 * implied / deviation).min(1.0).powi(2)).max(quantile)
    };
    let divisors = [10, 100].into_iter().filter(|&d| d == 10 || samples.len() >= 16 * d);
    Ok((divisors.map(estimate_from_quantile).fold(deviation, f64::min), largest))
}

/// Returns the least precise of `dtypes` in which a model can compute.
pub fn select_least_precise(dtypes: &[DType]) -> Option<DType> {
    ACCUMULATED_ERRORS.iter().map(|row| row.0).find(|dtype| dtypes.contains(dtype))
}

/// Returns the least precise float dtype among the inputs, outputs, weights and casts of `model`.
pub fn find_precision(model: &Model) -> Option<DType> {
    let interface = model.inputs().into_iter().chain(model.outputs());
    let interface = interface.filter_map(|info| match info.value_type() {
        ValueType::Tensor(dtype, _) => Some(*dtype),
        _ => None,
    });
    let weights = model.tensors().into_iter().filter_map(|tensor| tensor.dtype().ok()?);
    let casts = iter_all_nodes(model.proto())
        .flat_map(|node| &node.attribute)
        .filter(|attribute| decode_text(&attribute.name) == "to")
        .filter_map(|attribute| DType::from_onnx(attribute.i?.try_into().ok()?).ok());
    select_least_precise(&interface.chain(weights).chain(casts).collect::<Vec<_>>())
}
