//! Conversion between PyTorch's float4, a byte with two lanes, and single float4 elements.
//!
//! Both forms have the same bytes. The last dimension and the strides differ by a factor of two.
#![allow(unsafe_code)]

use crate::{CopyPolicy, CopyReason, DType, RawParts, Result, Tensor, bail, tensor::layout::Dims};

/// Returns `true` if `dtype` is float4 with two lanes.
#[inline]
pub(crate) fn is_paired(dtype: DType) -> bool {
    dtype.get_lane_dtype() == DType::FLOAT4_E2M1FN && dtype.bits() == 8
}

/// Conversions to and from PyTorch's two-lane float4.
impl Tensor {
    /// Returns a view of a float4 tensor in PyTorch's form: two lanes, and the last dimension
    /// halved.
    ///
    /// # Errors
    /// `Shape` unless the tensor is packed float4 whose rows are contiguous, have an even length,
    /// and start on a byte boundary.
    pub fn pair_float4(&self) -> Result<Self> {
        if !self.has_rows_of_float4_pairs() {
            bail!(Shape, "expected float4 in packed rows of even length, got {self:?}");
        }
        let (mut shape, mut strides) = (Dims::from(self.shape()), Dims::from(self.strides()));
        let last = shape.len() - 1;
        shape[last] /= 2;
        for stride in &mut strides[..last] {
            *stride /= 2;
        }
        let (code, bits, _) = self.dtype().to_dlpack();
        let dtype = DType::from_dlpack(code, bits, 2)?;
        let parts = RawParts { dtype, shape: &shape, ..self.descriptor().to_raw_parts() };
        // SAFETY: each new element is the byte that contains two adjacent old elements.
        unsafe { self.create_view(parts.strides(&strides)) }
    }

    fn has_rows_of_float4_pairs(&self) -> bool {
        if self.dtype() != DType::FLOAT4_E2M1FN || self.is_padded() {
            return false;
        }
        let ([outer_shape @ .., column_count], [outer_strides @ .., column_stride]) =
            (self.shape(), self.strides())
        else {
            return false;
        };
        let mut outer_axes = outer_shape.iter().zip(outer_strides);
        let rows_start_on_bytes =
            self.is_empty() || outer_axes.all(|(&dim, stride)| dim == 1 || stride % 2 == 0);
        column_count % 2 == 0 && *column_stride == 1 && rows_start_on_bytes
    }

    /// Splits each two-lane element into two, as the inverse of [`Self::pair_float4`]. A last axis
    /// whose stride is not 1 requires a copy.
    #[cold]
    pub(crate) fn split_float4_pairs(self, copy: CopyPolicy) -> Result<Self> {
        assert!(is_paired(self.dtype()));
        let (mut shape, mut strides) = (Dims::from(self.shape()), Dims::from(self.strides()));
        if strides.pop().is_some_and(|last| last != 1) {
            copy.must_copy(Some(CopyReason::Strided))?;
            return self.deep_copy()?.split_float4_pairs(copy);
        }
        // A tensor of rank 0 is one pair.
        let pair_count = shape.pop().unwrap_or(1);
        shape.push(pair_count * 2);
        for stride in &mut strides {
            *stride *= 2;
        }
        strides.push(1);
        let dtype = DType::FLOAT4_E2M1FN;
        let parts = RawParts { dtype, shape: &shape, ..self.descriptor().to_raw_parts() };
        // SAFETY: each byte of the old layout contains two adjacent new elements.
        unsafe { self.create_view(parts.strides(&strides)) }
    }
}
