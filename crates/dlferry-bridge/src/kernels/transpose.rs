//! Copies a plane whose row axis is densest in the source and whose column axis is densest in the
//! target.
//!
//! The plane is split into cache-sized tiles. Each tile uses the fastest kernel for its shape:
//! channel interleaving, a SIMD transpose, or a row-wise copy.
#![allow(unsafe_code)]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use super::simd_transpose;
use super::{
    multiversion,
    plane::{Axis, Cursor, copy_rows},
};

/// The side of a tile in bytes: long enough for the prefetcher, while a tile fits the L2 cache.
const TILE_BYTES: usize = 512;

/// Copies the plane in tiles, so that every cache line is fully used before it is evicted.
///
/// # Safety
/// Every element of the plane must be readable in the source and writable in the target.
pub(super) unsafe fn transpose_plane(start: Cursor, rows: Axis, columns: Axis, width: usize) {
    let side = (TILE_BYTES / width).clamp(4, 256);
    // A narrow plane, such as an image's three channels, gets long tiles.
    let tile_rows = side * (side / columns.len).max(1);
    let tile_columns = side * (side / rows.len).max(1);
    for row in (0..rows.len).step_by(tile_rows) {
        for column in (0..columns.len).step_by(tile_columns) {
            let corner = start.advance_by(rows, row).advance_by(columns, column);
            let rows = Axis { len: tile_rows.min(rows.len - row), ..rows };
            let columns = Axis { len: tile_columns.min(columns.len - column), ..columns };
            // SAFETY: the tile is inside the plane.
            unsafe { transpose_tile(corner, rows, columns, width) };
        }
    }
}

/// # Safety
/// As for [`transpose_plane`].
unsafe fn transpose_tile(corner: Cursor, rows: Axis, columns: Axis, width: usize) {
    let rows_are_adjacent = rows.source_stride == width as isize;
    if rows_are_adjacent
        && columns.len <= 4
        && rows.target_stride == (columns.len * width) as isize
        && matches!(width, 1 | 2 | 4)
    {
        // SAFETY: the tile is valid, and the condition checks the required layout.
        return unsafe { interleave_tile(corner, rows.len, columns, width) };
    }
    // NEON has deinterleaving loads, which the compiler emits only if a loop reads all channels of
    // a pixel at once.
    if cfg!(target_arch = "aarch64")
        && rows_are_adjacent
        && columns.source_stride == (rows.len * width) as isize
    {
        // SAFETY: the tile is valid, and the condition checks the required layout.
        unsafe {
            match (width, rows.len) {
                (1, 2) => return deinterleave_channels::<u8, 2>(corner, rows, columns.len),
                (1, 3) => return deinterleave_channels::<u8, 3>(corner, rows, columns.len),
                (1, 4) => return deinterleave_channels::<u8, 4>(corner, rows, columns.len),
                (2, 2) => return deinterleave_channels::<u16, 2>(corner, rows, columns.len),
                (2, 3) => return deinterleave_channels::<u16, 3>(corner, rows, columns.len),
                (2, 4) => return deinterleave_channels::<u16, 4>(corner, rows, columns.len),
                (4, 2) => return deinterleave_channels::<u32, 2>(corner, rows, columns.len),
                (4, 3) => return deinterleave_channels::<u32, 3>(corner, rows, columns.len),
                _ => {}
            }
        }
    }
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if rows_are_adjacent {
        // SAFETY: the tile is valid, and the rows are adjacent in the source.
        unsafe {
            match width {
                1 => return simd_transpose::transpose_tile::<16>(corner, rows, columns),
                2 => return simd_transpose::transpose_tile::<8>(corner, rows, columns),
                4 => return simd_transpose::transpose_tile::<4>(corner, rows, columns),
                8 => return simd_transpose::transpose_tile::<2>(corner, rows, columns),
                _ => {}
            }
        }
    }
    // SAFETY: the caller upholds this function's contract.
    unsafe { copy_rows(corner, rows, columns, width) }
}

multiversion! {
    unsafe fn interleave_tile / interleave_tile_portable(
        corner: Cursor, len: usize, columns: Axis, width: usize
    ) {
        // SAFETY: the contract is that of `interleave_typed_tile`, for a width of 1, 2 or 4.
        unsafe {
            match width {
                1 => interleave_typed_tile::<u8>(corner, len, columns),
                2 => interleave_typed_tile::<u16>(corner, len, columns),
                _ => interleave_typed_tile::<u32>(corner, len, columns),
            }
        }
    }
}

/// # Safety
/// As for [`interleave_channels`], with 1 to 4 columns.
#[inline(always)]
unsafe fn interleave_typed_tile<T: Copy>(corner: Cursor, len: usize, columns: Axis) {
    // SAFETY: the caller upholds this function's contract, and each arm passes `columns.len` as
    // `N`.
    unsafe {
        match columns.len {
            1 => interleave_channels::<T, 1>(corner, len, columns),
            2 => interleave_channels::<T, 2>(corner, len, columns),
            3 => interleave_channels::<T, 3>(corner, len, columns),
            _ => interleave_channels::<T, 4>(corner, len, columns),
        }
    }
}

/// Interleaves `N` contiguous runs of `len` elements, as in a conversion to channels-last.
///
/// # Safety
/// Each of the `N` columns must have `len` readable, adjacent elements in the source, and
/// `N * len` adjacent elements must be writable in the target.
#[inline(always)]
unsafe fn interleave_channels<T: Copy, const N: usize>(corner: Cursor, len: usize, columns: Axis) {
    let runs: [*const T; N] =
        std::array::from_fn(|column| corner.advance_by(columns, column).source.cast());
    for index in 0..len {
        for (column, run) in runs.iter().enumerate() {
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                let element = run.add(index).read_unaligned();
                corner.target.cast::<T>().add(index * N + column).write_unaligned(element);
            }
        }
    }
}

/// Splits interleaved elements into `N` runs of `len`, as in a conversion to channels-first.
///
/// # Safety
/// `N * len` adjacent elements must be readable in the source, and each of the `N` rows must have
/// `len` writable, adjacent elements in the target.
unsafe fn deinterleave_channels<T: Copy, const N: usize>(corner: Cursor, rows: Axis, len: usize) {
    let runs: [*mut T; N] = std::array::from_fn(|row| corner.advance_by(rows, row).target.cast());
    for index in 0..len {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let first = corner.source.cast::<T>().add(index * N);
            let pixel: [T; N] = std::array::from_fn(|row| first.add(row).read_unaligned());
            for (run, channel) in runs.iter().zip(pixel) {
                run.add(index).write_unaligned(channel);
            }
        }
    }
}
