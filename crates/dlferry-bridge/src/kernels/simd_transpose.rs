//! Transposes a tile in vector registers, which compilers do not do automatically.
//!
//! SSE2 and NEON are baseline features of x86-64 and aarch64. Wider instructions would not help,
//! since the copy is limited by memory bandwidth.
#![allow(unsafe_code)]

use std::{array, mem::MaybeUninit};

use super::plane::{Axis, Cursor, copy_rows};

const CACHE_LINE: usize = 64;
const REGISTER_BYTES: usize = 16;
/// The number of columns that prefetching runs ahead of the copy.
const PREFETCH_DISTANCE: usize = 6;

#[repr(C, align(64))]
struct Staging([u8; 80 << 10]);

/// Transposes a tile in blocks of `N` by `N` elements, where `N` elements fill one register.
///
/// # Safety
/// As for [`transpose_plane`](super::transpose::transpose_plane), and `rows.source_stride` must
/// equal the element width.
pub(super) unsafe fn transpose_tile<const N: usize>(
    mut corner: Cursor,
    rows: Axis,
    mut columns: Axis,
) {
    // Columns with a large stride map to few cache sets, and evict each other before their lines
    // are fully read. Such columns are first copied next to each other into `staging`.
    let mut staging = MaybeUninit::<Staging>::uninit();
    let width = REGISTER_BYTES / N;
    let column_bytes = rows.len * width;
    // An odd number of cache lines spreads the staged columns over all cache sets.
    let pitch = column_bytes.next_multiple_of(CACHE_LINE) | CACHE_LINE;
    if column_bytes > CACHE_LINE
        && columns.source_stride.unsigned_abs() > 2 * pitch
        && columns.len > 8
        && columns.len * pitch <= size_of::<Staging>()
    {
        let start = staging.as_mut_ptr().cast::<u8>();
        for column in 0..columns.len {
            let prefetch_start = corner.advance_by(columns, column + PREFETCH_DISTANCE).source;
            // SAFETY: one column of the tile has `column_bytes` bytes, and `staging` fits every
            // column.
            unsafe {
                for offset in (0..column_bytes).step_by(CACHE_LINE) {
                    register::prefetch_line(prefetch_start.wrapping_add(offset));
                }
                let source = corner.advance_by(columns, column).source;
                source.copy_to_nonoverlapping(start.add(column * pitch), column_bytes);
            }
        }
        corner.source = start;
        columns.source_stride = pitch as isize;
    }
    let (whole_rows, whole_columns) = (rows.len / N * N, columns.len / N * N);
    // SAFETY: the blocks and the right and bottom edges are inside the tile.
    unsafe {
        for row in (0..whole_rows).step_by(N) {
            for column in (0..whole_columns).step_by(N) {
                transpose_block::<N>(
                    corner.advance_by(rows, row).advance_by(columns, column),
                    rows,
                    columns,
                );
            }
        }
        if whole_columns < columns.len {
            let right_edge = Axis { len: columns.len - whole_columns, ..columns };
            let rows = Axis { len: whole_rows, ..rows };
            copy_rows(corner.advance_by(columns, whole_columns), rows, right_edge, width);
        }
        let bottom_edge = Axis { len: rows.len - whole_rows, ..rows };
        copy_rows(corner.advance_by(rows, whole_rows), bottom_edge, columns, width);
    }
}

/// # Safety
/// As for [`transpose_tile`], for the `N` rows and `N` columns from `corner` on.
#[inline(always)]
unsafe fn transpose_block<const N: usize>(corner: Cursor, rows: Axis, columns: Axis) {
    // SAFETY: each load reads one column of the block, and each store writes one row.
    unsafe {
        let mut lines: [register::Vector; N] = array::from_fn(|column| {
            corner.advance_by(columns, column).source.cast::<register::Vector>().read_unaligned()
        });
        // Interleaving the two halves log2(N) times transposes them.
        for _ in 0..N.ilog2() {
            lines = array::from_fn(|line| {
                register::interleave_lanes::<N>(lines[line / 2], lines[line / 2 + N / 2], line % 2)
            });
        }
        for (row, line) in lines.into_iter().enumerate() {
            corner.advance_by(rows, row).target.cast::<register::Vector>().write_unaligned(line);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::x86_64::*;

    pub type Vector = __m128i;

    /// Interleaves the low (`half` 0) or high (`half` 1) half of the `N` elements of `a` and `b`.
    #[inline(always)]
    pub fn interleave_lanes<const N: usize>(a: Vector, b: Vector, half: usize) -> Vector {
        // SAFETY: every x86-64 processor has SSE2.
        unsafe {
            match (N, half) {
                (16, 0) => _mm_unpacklo_epi8(a, b),
                (16, _) => _mm_unpackhi_epi8(a, b),
                (8, 0) => _mm_unpacklo_epi16(a, b),
                (8, _) => _mm_unpackhi_epi16(a, b),
                (4, 0) => _mm_unpacklo_epi32(a, b),
                (4, _) => _mm_unpackhi_epi32(a, b),
                (_, 0) => _mm_unpacklo_epi64(a, b),
                _ => _mm_unpackhi_epi64(a, b),
            }
        }
    }

    #[inline(always)]
    pub fn prefetch_line(address: *const u8) {
        // SAFETY: a prefetch never faults, for any address.
        unsafe { _mm_prefetch(address.cast(), _MM_HINT_T0) }
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::{aarch64::*, asm};

    pub type Vector = uint8x16_t;

    /// Interleaves the low (`half` 0) or high (`half` 1) half of the `N` elements of `a` and `b`.
    #[inline(always)]
    pub fn interleave_lanes<const N: usize>(a: Vector, b: Vector, half: usize) -> Vector {
        macro_rules! zip {
            ($zip:ident, $widen:ident, $narrow:ident) => {
                $narrow($zip($widen(a), $widen(b)))
            };
        }
        // SAFETY: every aarch64 processor that runs an operating system has NEON.
        unsafe {
            match (N, half) {
                (16, 0) => vzip1q_u8(a, b),
                (16, _) => vzip2q_u8(a, b),
                (8, 0) => zip!(vzip1q_u16, vreinterpretq_u16_u8, vreinterpretq_u8_u16),
                (8, _) => zip!(vzip2q_u16, vreinterpretq_u16_u8, vreinterpretq_u8_u16),
                (4, 0) => zip!(vzip1q_u32, vreinterpretq_u32_u8, vreinterpretq_u8_u32),
                (4, _) => zip!(vzip2q_u32, vreinterpretq_u32_u8, vreinterpretq_u8_u32),
                (_, 0) => zip!(vzip1q_u64, vreinterpretq_u64_u8, vreinterpretq_u8_u64),
                _ => zip!(vzip2q_u64, vreinterpretq_u64_u8, vreinterpretq_u8_u64),
            }
        }
    }

    #[inline(always)]
    pub fn prefetch_line(address: *const u8) {
        // SAFETY: a prefetch never faults, for any address. Stable Rust has no intrinsic for
        // `prfm`.
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }
}
