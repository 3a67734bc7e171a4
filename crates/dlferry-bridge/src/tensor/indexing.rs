//! Sliced, indexed, read-only and reshaped views of a tensor.
#![allow(unsafe_code)]

use std::ops::{Bound, Range, RangeBounds};

use super::{
    layout::{Dims, check_element_count},
    storage::Owner,
};
use crate::{Access, CopyPolicy, CopyReason, RawParts, Result, Tensor, bail};

/// The selection along one axis. Indices are non-negative and zero-based.
#[derive(Clone, Copy, Debug)]
pub enum Index {
    /// Selects one index, and removes the axis from the shape.
    Single(i64),
    /// Selects `len` indices, beginning at `start` and `step` apart.
    Range {
        /// The first index.
        start: i64,
        /// The number of indices.
        len: i64,
        /// The difference between consecutive indices, which may be negative.
        step: i64,
    },
    /// Inserts an axis of length 1, without consuming an axis of the tensor.
    NewAxis,
}

/// Returns the view of `tensor` that `indices` selects. Trailing axes are kept whole.
///
/// A view of packed sub-byte elements must start on a byte boundary. It is read-only if it shares a
/// byte with elements outside the view.
pub fn index_tensor(tensor: &Tensor, indices: &[Index]) -> Result<Tensor> {
    let (mut shape, mut strides) = (Dims::new(), Dims::new());
    // The offset of the view's first element from the tensor's first element, in elements.
    let mut element_offset = 0;
    let mut axes = tensor.shape().iter().copied().zip(tensor.strides().iter().copied());
    for &index in indices {
        let (start, len, step) = match index {
            Index::Single(start) => (start, 1, 1),
            Index::Range { start, len, step } => (start, len, if len > 1 { step } else { 1 }),
            Index::NewAxis => {
                shape.push(1);
                strides.push(1);
                continue;
            }
        };
        let Some((dim, stride)) = axes.next() else {
            bail!(Shape, "too many indices for shape {:?}: got {indices:?}", tensor.shape());
        };
        if len != 0 {
            let last = i128::from(start) + (i128::from(len) - 1) * i128::from(step);
            if !(0..dim).contains(&start) || !(0..i128::from(dim)).contains(&last) {
                bail!(Shape, "expected indices in 0..{dim}, got {index:?}");
            }
            element_offset += start * stride;
        }
        if matches!(index, Index::Range { .. }) {
            shape.push(len);
            strides.push(stride * step);
        }
    }
    for (dim, stride) in axes {
        shape.push(dim);
        strides.push(stride);
    }

    let tensor_parts = tensor.descriptor().to_raw_parts();
    let mut parts = RawParts { shape: &shape, ..tensor_parts }.strides(&strides);
    let bits = tensor_parts.get_storage_bits() as i64;
    if !shape.contains(&0) {
        parts = add_bit_offset(parts, element_offset * bits)?;
    }
    // SAFETY: every index was checked against its axis, so `parts` is a subset of the elements.
    let view = unsafe { tensor.create_view(parts)? };
    let fills_whole_bytes = view.is_contiguous() && (view.len() * bits as usize).is_multiple_of(8);
    let may_share_byte = bits % 8 != 0 && !fills_whole_bytes && view.len() != tensor.len();
    if may_share_byte {
        return Ok(to_read_only(&view));
    }
    Ok(view)
}

fn add_bit_offset(parts: RawParts<'_>, bits: i64) -> Result<RawParts<'_>> {
    if bits % 8 != 0 {
        bail!(
            Unsupported,
            "a view of packed {} elements must start on a byte boundary, got bit offset {bits} \
             inside a byte",
            parts.dtype
        );
    }
    let bytes = bits / 8;
    if parts.device.has_addresses() {
        Ok(RawParts { data: parts.data.wrapping_offset(bytes as isize), ..parts })
    } else {
        Ok(RawParts { byte_offset: parts.byte_offset.wrapping_add_signed(bytes), ..parts })
    }
}

/// Returns a read-only view of `tensor`.
pub fn to_read_only(tensor: &Tensor) -> Tensor {
    let owner = Owner::Base(tensor.shared.get_base().clone());
    // SAFETY: the base keeps the descriptor's memory alive, and `Protected` permits no write.
    unsafe { Tensor::new_unchecked(tensor.descriptor().clone(), Access::Protected, owner) }
}

/// Returns a view of `tensor` with `shape` and the same row-major element order, or `None` if no
/// strides can represent that view.
pub fn reshape_view(tensor: &Tensor, shape: &[i64]) -> Result<Option<Tensor>> {
    check_element_count(tensor.len(), shape)?;
    if tensor.is_contiguous() {
        return tensor.reshape(shape, CopyPolicy::Never).map(Some);
    }
    let old_axes = tensor.shape().iter().zip(tensor.strides()).rev();
    let mut old_axes = old_axes.filter(|&(&dim, _)| dim > 1);
    let mut strides = Dims::from_elem(1, shape.len());
    // Assign strides from the innermost new axis outwards, consuming a run of `run_len` elements
    // that are `step` apart. If `dim` does not divide `run_len`, extend the run by the next old
    // axis, whose stride must continue the run.
    let (mut run_len, mut step) = (1, 1);
    for (&dim, stride) in shape.iter().zip(&mut strides).rev() {
        while run_len % dim != 0 {
            let Some((&old_dim, &old_stride)) = old_axes.next() else { return Ok(None) };
            if run_len == 1 {
                step = old_stride;
            } else if old_stride != step * run_len {
                return Ok(None);
            }
            run_len *= old_dim;
        }
        *stride = step;
        run_len /= dim;
        step *= dim;
    }
    let parts = RawParts { shape, ..tensor.descriptor().to_raw_parts() }.strides(&strides);
    // SAFETY: each new axis stays within a run of evenly spaced elements, and all runs are
    // consumed.
    unsafe { tensor.create_view(parts).map(Some) }
}

/// Methods that select a range along one axis.
impl Tensor {
    /// Selects the indices in `range` along `axis`. The result shares this tensor's memory and
    /// keeps it alive, on any device.
    ///
    /// A copy is necessary only if the range starts inside a byte of packed sub-byte elements.
    ///
    /// # Errors
    /// `Shape` if `axis` or `range` is out of bounds, and `CopyRequired` if `copy` forbids a
    /// necessary copy. A copy can also fail with `Device` or `OutOfMemory`.
    ///
    /// # Examples
    /// ```
    /// use dlferry::{CopyPolicy, Tensor};
    ///
    /// let matrix = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[3, 2])?;
    /// let rows = matrix.slice_axis(0, 1.., CopyPolicy::Never)?;
    /// assert_eq!(rows.data_ptr(), matrix.as_slice::<i32>()?[2..].as_ptr().cast());
    /// drop(matrix);
    /// assert_eq!(rows.as_slice::<i32>()?, [3, 4, 5, 6]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn slice_axis(
        &self,
        axis: usize,
        range: impl RangeBounds<i64>,
        copy: CopyPolicy,
    ) -> Result<Self> {
        let Range { start, end } = resolve_range(self.shape(), axis, range)?;
        let starts_inside_byte = start < end && self.is_inside_byte(axis, start);
        if !copy.must_copy(starts_inside_byte.then_some(CopyReason::Packing))? {
            return self.slice_range(axis, start, end);
        }
        if !starts_inside_byte {
            return self.slice_range(axis, start, end)?.deep_copy();
        }
        // Every eighth index is byte-aligned, so at most seven extra indices are unpacked.
        let skipped_count = start % 8;
        let unpacked =
            self.slice_range(axis, start - skipped_count, end)?.unpack(CopyPolicy::IfNeeded)?;
        unpacked.slice_range(axis, skipped_count, skipped_count + end - start)?.deep_copy()
    }

    /// Returns `true` if the packed elements at `index` along `axis` do not start on a byte
    /// boundary.
    fn is_inside_byte(&self, axis: usize, index: i64) -> bool {
        if self.is_padded() || self.is_empty() {
            return false;
        }
        // Eight elements fill whole bytes, so the element offset is reduced modulo 8.
        let element_offset = index * self.strides()[axis] % 8;
        element_offset * self.dtype().bits() as i64 % 8 != 0
    }

    fn slice_range(&self, axis: usize, start: i64, end: i64) -> Result<Self> {
        let outer_axes =
            self.shape()[..axis].iter().map(|&len| Index::Range { start: 0, len, step: 1 });
        let sliced_axis = Index::Range { start, len: end - start, step: 1 };
        index_tensor(self, &outer_axes.chain([sliced_axis]).collect::<Vec<_>>())
    }
}

/// Converts `range` to a half-open range, and checks it against the length of `axis` in `shape`.
pub(crate) fn resolve_range(
    shape: &[i64],
    axis: usize,
    range: impl RangeBounds<i64>,
) -> Result<Range<i64>> {
    let Some(&dim) = shape.get(axis) else {
        bail!(Shape, "`axis` must be less than the rank of shape {shape:?}, got {axis}");
    };
    let start = match range.start_bound() {
        Bound::Included(&first) => first,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => dim,
    };
    if start < 0 || start > end || end > dim {
        bail!(
            Shape,
            "`range` must be within 0..{dim} for axis {axis} of shape {shape:?}, got {start}..{end}"
        );
    }
    Ok(start..end)
}
