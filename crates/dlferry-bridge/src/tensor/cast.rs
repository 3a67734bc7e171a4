//! Casts a tensor to another dtype, and detects elements outside that dtype's range.
#![allow(unsafe_code)]

use std::{
    mem::MaybeUninit,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use byteorder::{ByteOrder, NativeEndian};

use super::{copy::Packing, descriptor::Descriptor, layout::Size, scalar::make_decoder};
use crate::{
    DType, DTypeKind, RawParts, Result, Scalar, Tensor, bail,
    kernels::{
        cast::{BLOCK_LEN, BlockBuffer, Plan, floats::SmallFloat, is_within_bounds},
        parallel,
    },
    memory::allocation::Allocation,
};

/// The treatment of an element outside the target dtype's range.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Overflow {
    Allow,
    Reject,
}

pub(super) fn cast_tensor(source: &Descriptor, dtype: DType, overflow: Overflow) -> Result<Tensor> {
    source.device.check_host()?;
    if source.dtype == dtype {
        return Tensor::copy_from_descriptor(source, Packing::Packed);
    }
    if !source.dtype.is_numeric() || !dtype.is_numeric() {
        bail!(
            DType,
            "cannot cast {} to {dtype}: expected bool, or scalar numbers of at most 64 bits",
            source.dtype
        );
    }
    let shape = source.layout.shape();
    if source.layout.size.len == 0 {
        return Tensor::zeros(dtype, shape);
    }
    let mut allocation =
        Allocation::new_uninit(Size::from_shape(shape, dtype.get_padded_bytes() * 8)?.nbytes)?;
    let gathered;
    let bytes = if source.layout.contiguous && (source.padded || !source.dtype.is_sub_byte()) {
        source.as_bytes()?
    } else {
        gathered = Tensor::copy_from_descriptor(source, Packing::Padded)?;
        gathered.as_bytes()?
    };
    if let Err(index) = cast_elements(bytes, source.dtype, allocation.as_uninit(), dtype, overflow)
    {
        let value = make_decoder(source.dtype)(source.read_element_bits(index));
        bail!(OutOfRange, "element {index} is {value}, which is outside the range of {dtype}");
    }
    let parts = RawParts::new(ptr::null(), dtype, shape).padded(true);
    // SAFETY: `allocation` is aligned, and the cast has written every padded element.
    let tensor = unsafe { Tensor::from_allocation(allocation, 0, parts)? };
    if dtype.is_sub_byte() { tensor.deep_copy() } else { Ok(tensor) }
}

/// Fills `target` from the contiguous, padded elements of another dtype, or returns the index of
/// the first element that `overflow` rejects.
fn cast_elements(
    source: &[u8],
    from: DType,
    target: &mut [MaybeUninit<u8>],
    to: DType,
    overflow: Overflow,
) -> Result<(), usize> {
    if from.kind() == DTypeKind::Complex && to.kind() == DTypeKind::Complex {
        let (from, to) = (from.get_component_dtype(), to.get_component_dtype());
        return cast_elements(source, from, target, to, overflow).map_err(|index| index / 2);
    }
    let plan = Plan::new(from, to);
    let range_check =
        (overflow == Overflow::Reject && to != DType::BOOL).then(|| RangeCheck::new(from, to));
    let (source_width, target_width) = (from.get_padded_bytes(), to.get_padded_bytes());
    let thread_count = parallel::get_thread_count(source.len().max(target.len()));
    // If possible, a target chunk is one huge page, so no two threads wait on the same page fault.
    let chunk_len = (parallel::BYTES_PER_THREAD / target_width)
        .min((source.len() / source_width).div_ceil(thread_count).next_multiple_of(BLOCK_LEN));
    let chunks =
        source.chunks(chunk_len * source_width).zip(target.chunks_mut(chunk_len * target_width));
    let first_rejected = AtomicUsize::new(usize::MAX);
    parallel::for_each(thread_count, chunks.enumerate(), |(chunk_index, (source, target))| {
        let blocks = source
            .chunks(BLOCK_LEN * source_width)
            .zip(target.chunks_mut(BLOCK_LEN * target_width));
        for (block_index, (source, target)) in blocks.enumerate() {
            let result = plan.cast_block(source, target);
            if let Some(range_check) = &range_check
                && let Some(index) = range_check.find_overflow(source, result)
            {
                let block_start = chunk_index * chunk_len + block_index * BLOCK_LEN;
                first_rejected.fetch_min(block_start + index, Relaxed);
                return;
            }
        }
    });
    match first_rejected.into_inner() {
        usize::MAX => Ok(()),
        index => Err(index),
    }
}

/// Finds the elements that a cast did not preserve, apart from rounding.
struct RangeCheck {
    from: DType,
    /// The target dtype. It is not bool.
    to: DType,
    to_float32: Plan,
    /// An element whose nearest float32 is strictly between these bounds is in range.
    bounds: [f32; 2],
}

impl RangeCheck {
    fn new(from: DType, to: DType) -> Self {
        let make_symmetric = |limit: f32| [-limit, limit];
        let bounds = match to.get_component_dtype() {
            DType::FLOAT64 | DType::FLOAT32 => make_symmetric(f32::INFINITY),
            DType::FLOAT16 => make_symmetric(half::f16::MAX.to_f32().next_up()),
            DType::BFLOAT16 => make_symmetric(half::bf16::MAX.to_f32().next_up()),
            DType::FLOAT8_E8M0FNU => [0.0, (1u128 << 127) as f32],
            _ => match (SmallFloat::from_dtype(to), (1u128 << to.bits()) as f32) {
                (Some(format), _) => make_symmetric(format.get_overflow_threshold()),
                (None, count) if to.kind() == DTypeKind::UInt => [-1.0, count],
                (None, count) => [-count / 2.0 - 1.0, count / 2.0],
            },
        };
        Self { from, to, to_float32: Plan::new(from, DType::FLOAT32), bounds }
    }

    /// Returns the index of the first element of the block `source` that `result` did not preserve.
    fn find_overflow(&self, source: &[u8], result: &[u8]) -> Option<usize> {
        let mut buffer = BlockBuffer::new();
        let values: &[f32] =
            bytemuck::cast_slice(self.to_float32.cast_block(source, &mut buffer.0));
        if is_within_bounds(values, self.bounds) {
            return None;
        }
        let (read_source, read_result) =
            (make_reader(source, self.from), make_reader(result, self.to));
        // Only the floats narrower than a byte saturate, which is undetectable in the result.
        let is_saturating = self.to.is_sub_byte();
        let [low, high] = self.bounds;
        let mut suspects = (0..values.len()).filter(|&i| !(values[i] > low && values[i] < high));
        suspects.find(|&index| match (read_source(index), read_result(index)) {
            (_, Scalar::Float(_)) if is_saturating => true,
            (Scalar::Float(a), Scalar::Float(b)) if a.is_nan() => !b.is_nan(),
            (Scalar::Float(a), Scalar::Float(b)) if a.is_infinite() => a != b,
            (_, Scalar::Float(b)) => !b.is_finite(),
            (a, b) => truncate_scalar(a) != truncate_scalar(b),
        })
    }
}

/// Returns a function that decodes the real part of the padded element at an index of `bytes`.
fn make_reader(bytes: &[u8], dtype: DType) -> impl Fn(usize) -> Scalar {
    let decode = make_decoder(dtype.get_component_dtype());
    let mask = u128::MAX >> (128 - dtype.bits());
    move |index| {
        let element = &bytes[index * dtype.get_padded_bytes()..];
        decode(NativeEndian::read_uint128(element, dtype.get_component_bytes()) & mask)
    }
}

/// Returns the integer part of a real `scalar`, saturated, or `None` for NaN.
fn truncate_scalar(scalar: Scalar) -> Option<i128> {
    match scalar {
        Scalar::Bool(value) => Some(value.into()),
        Scalar::Int(value) => Some(value.into()),
        Scalar::UInt(value) => Some(value.into()),
        Scalar::Float(value) | Scalar::Complex(value, _) => {
            (!value.is_nan()).then_some(value as i128)
        }
    }
}
