//! Byte swapping of numbers that are 1, 2, 4, 8 or 16 bytes wide.

use std::mem::MaybeUninit;

use byteorder::{BigEndian, ByteOrder};

use super::{Target, multiversion, parallel};

pub(crate) fn swap_bytes_in_place(data: &mut [u8], width: usize) {
    if width > 1 {
        parallel::for_each_chunk(data, |chunk| swap_chunk(chunk, width));
    }
}

pub(crate) fn copy_swapped_bytes(source: &[u8], target: &mut Target, width: usize) {
    assert!(source.len() == target.len() && source.len().is_multiple_of(width));
    parallel::zip_chunks(source, width, target, width, |source, target| {
        copy_swapped_chunk(source, target, width)
    });
}

/// Expands `$body` with `$swap` bound to a function that reverses an array of `$width` bytes.
macro_rules! dispatch_width {
    ($width:expr, |$swap:ident| $body:expr) => {
        dispatch_width!($width, $swap, $body, 2 read_u16, 4 read_u32, 8 read_u64, 16 read_u128)
    };
    ($width:expr, $swap:ident, $body:expr, $($bytes:literal $read:ident),*) => {
        match $width {
            $($bytes => {
                let $swap = |number: &[u8; $bytes]| BigEndian::$read(number).to_le_bytes();
                $body
            })*
            other => unreachable!("expected a swap width of 2, 4, 8 or 16 bytes, got {other}"),
        }
    };
}

multiversion! {
    fn swap_chunk / swap_chunk_portable(data: &mut [u8], width: usize) {
        dispatch_width!(width, |swap| for number in data.as_chunks_mut().0 {
            *number = swap(number);
        })
    }
}

multiversion! {
    fn copy_swapped_chunk / copy_swapped_chunk_portable(
        source: &[u8], target: &mut Target, width: usize
    ) {
        dispatch_width!(width, |swap| {
            for (number, slot) in source.as_chunks().0.iter().zip(target.as_chunks_mut().0) {
                *slot = swap(number).map(MaybeUninit::new);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{make_random_bytes, run_kernel},
        *,
    };

    fn reverse_numbers(bytes: &[u8], width: usize) -> Vec<u8> {
        bytes.chunks(width).flat_map(|number| number.iter().rev().copied()).collect()
    }

    #[test]
    fn swap_reverses_each_number_at_every_length_and_alignment() {
        for (width, count) in [2, 4, 8, 16].into_iter().flat_map(|w| (0..140).map(move |n| (w, n)))
        {
            let offset = count % 33;
            let bytes = make_random_bytes(offset + width * count);
            let (source, len) = (&bytes[offset..], width * count);
            let expected = reverse_numbers(source, width);
            for kernel in [copy_swapped_bytes, copy_swapped_chunk_portable] {
                assert_eq!(
                    run_kernel(len, count % 7, |target| kernel(source, target, width)),
                    expected
                );
            }
            for kernel in [swap_bytes_in_place, swap_chunk_portable] {
                let mut data = bytes.clone();
                kernel(&mut data[offset..], width);
                assert_eq!(data[offset..], expected);
            }
        }
    }

    #[test]
    fn swap_matches_reference_across_threads() {
        let mut data = make_random_bytes((4 << 20) + 24);
        let expected = reverse_numbers(&data, 8);
        assert!(
            run_kernel(data.len(), 0, |target| copy_swapped_bytes(&data, target, 8)) == expected
        );
        swap_bytes_in_place(&mut data, 8);
        assert!(data == expected);
    }
}
