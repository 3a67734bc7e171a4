//! Converts small float constants to and from `f64`.

use dlferry_bridge::{DType, TensorView};
use dlferry_codec::proto::TensorProto;
use dlferry_graph::{facts::data_type, graph::ValueId};
use half::f16;

use super::RewriteContext;
use crate::rewrite::context::encode_constant;

/// Maximum element count of a constant that a fusion reads.
pub const MAX_FLOAT_COUNT: usize = 1 << 20;

/// Returns whether runtimes implement Conv, Gemm and Mul for `dtype`.
pub fn is_fusable(dtype: i32) -> bool {
    matches!(dtype, data_type::FLOAT | data_type::DOUBLE | data_type::FLOAT16)
}

/// Returns the elements of the constant `value`, if all are finite floats.
pub fn read_floats(context: &RewriteContext<'_>, value: ValueId) -> Option<Vec<f64>> {
    let fact = context.get_fact(value);
    if !is_fusable(fact.dtype) || fact.get_element_count()? > MAX_FLOAT_COUNT {
        return None;
    }
    let tensor =
        context.weights.read_value(context.graph.constant(value)?).ok()?.into_tensor().ok()?;
    let numbers = tensor.astype(DType::FLOAT64).ok()?.as_slice::<f64>().ok()?.to_vec();
    numbers.iter().all(|number| number.is_finite()).then_some(numbers)
}

/// Returns whether `dtype` represents `factor` without overflow or underflow.
pub fn is_in_range(dtype: i32, factor: f64) -> bool {
    factor == 0.0
        || match dtype {
            data_type::FLOAT16 => f16::from_f64(factor).is_normal(),
            data_type::FLOAT => (factor as f32).is_normal(),
            _ => factor.is_normal(),
        }
}

/// Encodes `numbers` as a constant of `dtype`. Returns `None` if an element overflows.
pub fn encode_floats(dtype: i32, numbers: &[f64], shape: &[i64]) -> Option<TensorProto> {
    if !numbers.iter().all(|number| number.is_finite()) {
        return None;
    }
    let numbers = TensorView::from_slice(numbers, shape).ok()?;
    encode_constant(numbers.astype_checked(DType::from_onnx(dtype).ok()?).ok()?)
}
