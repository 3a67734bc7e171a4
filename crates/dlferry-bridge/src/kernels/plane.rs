//! Row-wise copy of a 2-D plane, which is described by a [`Cursor`] and two [`Axis`] values.
#![allow(unsafe_code)]

use super::multiversion;

/// One axis of a copy: its length, and its byte strides in the source and the target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub len: usize,
    pub source_stride: isize,
    pub target_stride: isize,
}

/// A pair of corresponding source and target addresses.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub source: *const u8,
    pub target: *mut u8,
}

// SAFETY: the threads of one job read a shared source and write disjoint parts of the target.
unsafe impl Sync for Cursor {}

impl Cursor {
    #[inline(always)]
    pub fn advance_by(self, axis: Axis, count: usize) -> Self {
        Self {
            source: self.source.wrapping_offset(axis.source_stride * count as isize),
            target: self.target.wrapping_offset(axis.target_stride * count as isize),
        }
    }
}

/// Copies a plane row by row. The target's columns must be adjacent.
///
/// # Safety
/// Every element of the plane must be readable in the source and writable in the target.
pub(super) unsafe fn copy_rows(start: Cursor, rows: Axis, columns: Axis, width: usize) {
    // SAFETY: the caller upholds this function's contract.
    unsafe { copy_rows_by_width(Plane { start, rows, columns }, width) }
}

#[derive(Clone, Copy)]
struct Plane {
    start: Cursor,
    rows: Axis,
    columns: Axis,
}

multiversion! {
    unsafe fn copy_rows_by_width / copy_rows_by_width_portable(plane: Plane, width: usize) {
        // SAFETY: the contract is that of `copy_rows`, and each type is as wide as the elements.
        unsafe {
            match width {
                1 => copy_typed_rows::<u8>(plane),
                2 => copy_typed_rows::<u16>(plane),
                4 => copy_typed_rows::<u32>(plane),
                8 => copy_typed_rows::<u64>(plane),
                16 => copy_typed_rows::<u128>(plane),
                _ => for row in 0..plane.rows.len {
                    let row_start = plane.start.advance_by(plane.rows, row);
                    for column in 0..plane.columns.len {
                        let cursor = row_start.advance_by(plane.columns, column);
                        cursor.source.copy_to_nonoverlapping(cursor.target, width);
                    }
                },
            }
        }
    }
}

/// # Safety
/// As for [`copy_rows`], with elements as wide as `T`.
#[inline(always)]
unsafe fn copy_typed_rows<T: Copy>(plane: Plane) {
    // Passing the common strides as constants lets the compiler vectorize each loop.
    let width = size_of::<T>() as isize;
    // SAFETY: the caller upholds this function's contract, and each arm passes the plane's stride.
    unsafe {
        match plane.columns.source_stride {
            0 => copy_strided_rows::<T>(plane, 0),
            stride if stride == -width => copy_strided_rows::<T>(plane, -width),
            stride if stride == 2 * width => copy_strided_rows::<T>(plane, 2 * width),
            stride if stride == 3 * width => copy_strided_rows::<T>(plane, 3 * width),
            stride if stride == 4 * width => copy_strided_rows::<T>(plane, 4 * width),
            stride => copy_strided_rows::<T>(plane, stride),
        }
    }
}

/// # Safety
/// As for [`copy_typed_rows`], and `stride` must equal `columns.source_stride`.
#[inline(always)]
unsafe fn copy_strided_rows<T: Copy>(Plane { start, rows, columns }: Plane, stride: isize) {
    for row in 0..rows.len {
        let Cursor { source, target } = start.advance_by(rows, row);
        for column in 0..columns.len {
            // SAFETY: the element is inside the plane.
            unsafe {
                let element = source.offset(column as isize * stride).cast::<T>().read_unaligned();
                target.cast::<T>().add(column).write_unaligned(element);
            }
        }
    }
}
