//! Copies any strided layout to a contiguous one.
//!
//! A [`Plan`] first merges axes that are contiguous with each other. It then copies one 2-D plane
//! at a time: row by row if the innermost axis has the smallest source stride, and otherwise as a
//! tiled transposition.
#![allow(unsafe_code)]

use std::slice;

use smallvec::SmallVec;

use super::{
    Target, parallel,
    plane::{Axis, Cursor, copy_rows},
    transpose,
};

/// A layout reduced to the fewest axes and the widest elements that describe it.
#[derive(Clone)]
pub(crate) struct Plan {
    axes: SmallVec<[Axis; 5]>,
    /// The number of bytes that are contiguous in both source and target.
    width: usize,
}

impl Plan {
    /// Creates the plan for a non-empty tensor whose elements are `width` bytes wide.
    pub fn new(shape: &[i64], byte_strides: &[i64], mut width: usize) -> Self {
        let mut axes = SmallVec::<[Axis; 5]>::new();
        let mut target_stride = width as isize;
        for (&len, &stride) in shape.iter().zip(byte_strides).rev().filter(|(len, _)| **len > 1) {
            let (len, source_stride) = (len as usize, stride as isize);
            match axes.last_mut() {
                // Adjacent elements merge into one wider element.
                None if source_stride == width as isize => width *= len,
                // An axis whose stride equals the inner axis's extent merges with that axis.
                Some(inner)
                    if inner.source_stride.checked_mul(inner.len as isize)
                        == Some(source_stride) =>
                {
                    inner.len *= len
                }
                _ => axes.push(Axis { len, source_stride, target_stride }),
            }
            target_stride *= len as isize;
        }
        axes.reverse();
        Self { axes, width }
    }

    /// Iterates over the length and source byte stride of each remaining axis, outermost first.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.axes.iter().map(|axis| (axis.len, axis.source_stride))
    }

    /// Returns the number of bytes that are contiguous in both source and target.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Returns `true` if the source is already contiguous.
    pub fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    /// Copies the elements at `source` to `target`, and returns `target` as initialized bytes.
    ///
    /// # Safety
    /// Every element that the plan describes must be readable from `source`.
    pub unsafe fn gather_elements<'a>(
        &self,
        source: *const u8,
        target: &'a mut Target,
    ) -> &'a mut [u8] {
        let nbytes = self.axes.iter().map(|axis| axis.len).product::<usize>() * self.width;
        assert!(!self.is_contiguous() && target.len() == nbytes);
        let start = Cursor { source, target: target.as_mut_ptr().cast() };
        let thread_count = parallel::get_thread_count(nbytes);
        // Split the outermost axis that has at least 16 indices per thread, or else axis 0.
        let split_axis =
            self.axes.iter().position(|axis| axis.len >= 16 * thread_count).unwrap_or(0);
        let axis = self.axes[split_axis];
        let granularity = if axis.len >= 16 * thread_count { 16 } else { 1 };
        let chunk_len = axis.len.div_ceil(thread_count).next_multiple_of(granularity);
        let start = &start;
        parallel::for_each(thread_count, (0..axis.len).step_by(chunk_len), |start_index| {
            let mut part = self.clone();
            part.axes[split_axis].len = chunk_len.min(axis.len - start_index);
            // SAFETY: `part` is a subset of the plan, and its target overlaps no other part's.
            unsafe { part.copy_planes(start.advance_by(axis, start_index)) };
        });
        // SAFETY: the parts together have written all `nbytes` bytes.
        unsafe { slice::from_raw_parts_mut(start.target, nbytes) }
    }

    /// Copies the plane of the innermost axis and one other, for each index of the remaining axes.
    ///
    /// # Safety
    /// Every element of the plan must be readable in the source and writable in the target.
    unsafe fn copy_planes(mut self, start: Cursor) {
        let width = self.width;
        let Some(columns) = self.axes.pop() else { return };
        // If another axis has a smaller source stride than `columns`, a row-wise copy would use one
        // element per cache line. A tiled copy uses the whole line.
        let densest_axis = (0..self.axes.len())
            .filter(|&axis| self.axes[axis].source_stride != 0)
            .min_by_key(|&axis| self.axes[axis].source_stride.unsigned_abs())
            .filter(|&axis| {
                self.axes[axis].source_stride.unsigned_abs() < columns.source_stride.unsigned_abs()
            });
        let rows = match densest_axis {
            Some(axis) => self.axes.remove(axis),
            None => self.axes.pop().unwrap_or(Axis { len: 1, source_stride: 0, target_stride: 0 }),
        };
        for_each_index(&self.axes, start, &|corner| {
            // SAFETY: the plane is a subset of the plan.
            unsafe {
                if densest_axis.is_some() {
                    transpose::transpose_plane(corner, rows, columns, width);
                } else {
                    copy_rows(corner, rows, columns, width);
                }
            }
        });
    }
}

fn for_each_index(axes: &[Axis], start: Cursor, visit: &impl Fn(Cursor)) {
    match axes.split_first() {
        None => visit(start),
        Some((&axis, inner)) => {
            for index in 0..axis.len {
                for_each_index(inner, start.advance_by(axis, index), visit);
            }
        }
    }
}
