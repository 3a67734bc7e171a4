//! The conversion loops, and the route from one dtype to another.
//!
//! Narrow floats convert only to and from float32, and narrow integers to and from int32. A cast is
//! a chain of such steps, so the number of loops is linear in the number of dtypes.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, slice};

use bytemuck::Pod;
use half::{f16, slice::HalfFloatSliceExt};

use super::floats::{self, SmallFloat};
use crate::{
    DType,
    DTypeKind::{Bool, Complex, Float, Int, UInt},
    kernels::{Target, multiversion},
};

/// A conversion that one loop performs. Sub-byte elements are padded.
#[derive(Clone, Copy)]
pub(super) struct Step {
    source: DType,
    pub target: DType,
    /// The format of `source` or `target`, if one of them is a small float.
    small_float: SmallFloat,
    /// Whether the cast ends in a float narrower than float32. The intermediate float32 is then
    /// rounded to odd, so that the result is rounded only once.
    is_for_narrow_float: bool,
}

impl Step {
    /// Returns the first step from `source` to `final_dtype`. At most one of them may be complex.
    pub fn new(source: DType, final_dtype: DType) -> Self {
        let target = get_next_dtype(source, final_dtype);
        let narrower = if source.bits() < target.bits() { source } else { target };
        let final_component = final_dtype.get_component_dtype();
        Self {
            source,
            target,
            small_float: SmallFloat::from_dtype(narrower).unwrap_or_default(),
            is_for_narrow_float: final_component.kind() == Float && final_component.bits() < 32,
        }
    }

    /// Converts the aligned elements of `source`, and returns `target` as initialized bytes.
    pub fn run<'a>(&self, source: &[u8], target: &'a mut Target) -> &'a [u8] {
        convert(self, source, target);
        // SAFETY: every loop checks the length of `target`, and writes all of it.
        unsafe { slice::from_raw_parts(target.as_ptr().cast(), target.len()) }
    }
}

fn get_next_dtype(source: DType, target: DType) -> DType {
    match (source.kind(), target.kind()) {
        (Complex, Bool) => target,
        (Complex, _) => source.get_component_dtype(),
        (_, Complex) if source == target.get_component_dtype() => target,
        (_, Complex) => get_next_dtype(source, target.get_component_dtype()),
        (Float, _) if source.bits() < 32 => DType::FLOAT32,
        _ if source.bits() < 32 => DType::INT32,
        (_, Bool) => target,
        (_, Float) if source == DType::UINT32 => DType::INT64,
        (_, Float) if source == DType::FLOAT32 || target == DType::FLOAT64 => target,
        (_, Float) => DType::FLOAT32,
        (Float, _) if target.bits() < 32 || target == DType::INT32 => DType::INT32,
        (Float, _) if source == DType::FLOAT32 => DType::FLOAT64,
        (Float, _) if target == DType::UINT32 => DType::INT64,
        _ if source.bits() == 64 && target.bits() < 32 => DType::INT32,
        _ => target,
    }
}

/// Returns `target` as a slice of `len` elements. Panics if it has another length or is misaligned.
#[inline(always)]
fn cast_target<T: Pod>(target: &mut Target, len: usize) -> &mut [MaybeUninit<T>] {
    let start = target.as_mut_ptr().cast::<MaybeUninit<T>>();
    assert!(start.is_aligned() && target.len() == len * size_of::<T>());
    // SAFETY: the alignment and length were checked, and `T` has no padding.
    unsafe { slice::from_raw_parts_mut(start, len) }
}

/// Like [`cast_target`], but zeroes the elements, for a function that requires initialized ones.
#[inline(always)]
fn zero_target<T: Pod>(target: &mut Target, len: usize) -> &mut [T] {
    let start = cast_target::<T>(target, len).as_mut_ptr().cast::<T>();
    // SAFETY: `start` points to `len` writable elements, and zero is a valid `Pod`.
    unsafe {
        start.write_bytes(0, len);
        slice::from_raw_parts_mut(start, len)
    }
}

#[inline(always)]
fn map_elements<S: Pod, T: Pod>(source: &[u8], target: &mut Target, map: impl Fn(S) -> T) {
    let source: &[S] = bytemuck::cast_slice(source);
    for (slot, &element) in cast_target(target, source.len()).iter_mut().zip(source) {
        *slot = MaybeUninit::new(map(element));
    }
}

/// Truncates a float toward zero. NaN and values out of range become the minimum, as on x86, which
/// unlike the saturation of `as` can be vectorized.
macro_rules! truncate {
    ($value:ident: $float:ty => $integer:ty) => {{
        let min = <$integer>::MIN as $float;
        let value = if $value.abs() < -min { $value } else { min };
        // SAFETY: `value` is finite and in the integer's range.
        unsafe { value.to_int_unchecked::<$integer>() }
    }};
}

multiversion! {
    fn convert / convert_portable(step: &Step, source: &[u8], target: &mut Target) {
        macro_rules! map {
            ($($map:tt)+) => { map_elements(source, target, $($map)+) };
        }
        let Step { source: from, target: to, small_float, is_for_narrow_float } = *step;
        // Shifting an integer left and back by this amount extends it from its width to 32 bits.
        let unused_bits = 32usize.saturating_sub(from.bits());
        match (from.kind(), from.bits(), to.kind(), to.bits()) {
            (Complex, 32, Bool, _) => map!(|[a, b]: [u16; 2]| u8::from((a | b) << 1 != 0)),
            (Complex, 64, Bool, _) => map!(|[a, b]: [u32; 2]| u8::from((a | b) << 1 != 0)),
            (Complex, _, Bool, _) => map!(|[a, b]: [u64; 2]| u8::from((a | b) << 1 != 0)),
            (Complex, 32, ..) => map!(|[real, _]: [u16; 2]| real),
            (Complex, 64, ..) => map!(|[real, _]: [u32; 2]| real),
            (Complex, ..) => map!(|[real, _]: [u64; 2]| real),
            (.., Complex, 32) => map!(|real: u16| [real, 0]),
            (.., Complex, 64) => map!(|real: u32| [real, 0]),
            (.., Complex, _) => map!(|real: u64| [real, 0]),

            (Float, 32, Bool, _) => map!(|x: f32| u8::from(x != 0.0)),
            (Float, _, Bool, _) => map!(|x: f64| u8::from(x != 0.0)),
            (_, 32, Bool, _) => map!(|x: u32| u8::from(x != 0)),
            (.., Bool, _) => map!(|x: u64| u8::from(x != 0)),
            (Bool, ..) => map!(|x: u8| i32::from(x != 0)),

            _ if from == DType::FLOAT16 => {
                let source: &[f16] = bytemuck::cast_slice(source);
                source.convert_to_f32_slice(zero_target(target, source.len()));
            }
            _ if to == DType::FLOAT16 => {
                let source: &[f32] = bytemuck::cast_slice(source);
                zero_target::<f16>(target, source.len()).convert_from_f32_slice(source);
            }
            _ if from == DType::BFLOAT16 => map!(floats::decode_bfloat16),
            _ if to == DType::BFLOAT16 => map!(floats::encode_bfloat16),
            _ if from == DType::FLOAT8_E8M0FNU => map!(floats::decode_exponent),
            _ if to == DType::FLOAT8_E8M0FNU => map!(floats::encode_exponent),
            // A closure that is not inlined is neither vectorized nor compiled for AVX2.
            (Float, ..=8, ..) => map!(#[inline(always)] move |code| small_float.decode(code)),
            (.., Float, ..=8) => map!(#[inline(always)] move |x| small_float.encode(x)),
            (Float, 32, Float, _) => map!(|x: f32| f64::from(x)),
            (Float, _, Float, _) if is_for_narrow_float => map!(floats::round_to_odd),
            (Float, _, Float, _) => map!(|x: f64| x as f32),

            (Float, 32, ..) => map!(|x: f32| truncate!(x: f32 => i32)),
            (Float, _, Int, 32) => map!(|x: f64| truncate!(x: f64 => i32)),
            (Float, _, Int, _) => map!(|x: f64| truncate!(x: f64 => i64)),
            (Float, ..) => {
                map!(|x: f64| if x >= 0.0 { x as u64 } else { truncate!(x: f64 => i64) as u64 })
            }
            (Int, 32, Float, 32) if is_for_narrow_float => map!(|x: i32| floats::round_to_odd(x.into())),
            (Int, _, Float, 32) if is_for_narrow_float => {
                map!(|x: i64| floats::round_integer_to_odd(x.unsigned_abs()).copysign(x as f32))
            }
            (.., Float, 32) if is_for_narrow_float => map!(floats::round_integer_to_odd),
            (Int, 32, Float, 32) => map!(|x: i32| x as f32),
            (Int, 32, Float, _) => map!(|x: i32| f64::from(x)),
            (Int, _, Float, 32) => map!(|x: i64| x as f32),
            (Int, _, Float, _) => map!(|x: i64| x as f64),
            (.., Float, 32) => map!(|x: u64| x as f32),
            (.., Float, _) => map!(|x: u64| x as f64),

            (Int, ..=8, ..) => map!(|x: u8| i32::from(x) << unused_bits >> unused_bits),
            (UInt, ..=8, ..) => map!(|x: u8| u32::from(x) << unused_bits >> unused_bits),
            (Int, 16, ..) => map!(|x: i16| i32::from(x)),
            (UInt, 16, ..) => map!(|x: u16| u32::from(x)),
            (Int, 32, _, 64) => map!(|x: i32| i64::from(x)),
            (UInt, 32, _, 64) => map!(|x: u32| u64::from(x)),
            (_, 64, _, 32) => map!(|x: u64| x as u32),
            (_, 32, _, 16) => map!(|x: u32| x as u16),
            (_, 32, _, ..=8) => map!(|x: u32| x as u8),
            // Only the signedness changes.
            _ => map!(|byte: u8| byte),
        }
    }
}
