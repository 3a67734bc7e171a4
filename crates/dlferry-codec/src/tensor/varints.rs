//! Decodes runs of varints one block at a time.
//!
//! A varint stores seven bits per byte, and the top bit is set in every byte except the last. A
//! scalar decoder must find the end of each varint before it can start the next. This decoder first
//! finds all ends in a block of 64 bytes, as a bit mask. It then loads each varint as one word and
//! removes the top bits, without a branch on the length.

use prost::encoding::decode_varint;

const CONTINUATION_BITS: u64 = 0x8080_8080_8080_8080;
const BLOCK: usize = 64;
/// The maximum length of a varint in bytes.
const MAX_VARINT_LEN: usize = 10;
/// The approximate number of bytes that one thread decodes at a time.
const CHUNK_LEN: usize = 512 << 10;

/// Counts the varints that end in `run`.
pub(super) fn count_varints(run: &[u8]) -> usize {
    // Sums that fit in a byte vectorize best.
    let ends = |chunk: &[u8]| chunk.iter().fold(0u8, |sum, byte| sum + u8::from(*byte < 0x80));
    run.chunks(128).map(|chunk| usize::from(ends(chunk))).sum()
}

/// Splits `run` at varint boundaries into chunks of about [`CHUNK_LEN`] bytes.
pub(super) fn split_run(mut run: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = run
            .iter()
            .skip(CHUNK_LEN)
            .position(|byte| *byte < 0x80)
            .map_or(run.len(), |index| CHUNK_LEN + index + 1);
        run.split_off(..end).filter(|chunk| !chunk.is_empty())
    })
}

/// Yields each varint of `run`. A truncated or overlong varint yields `None` and ends the
/// iteration.
pub(super) fn iter_varints(mut run: &[u8]) -> impl Iterator<Item = Option<u64>> {
    std::iter::from_fn(move || {
        if run.is_empty() {
            return None;
        }
        let varint = decode_varint(&mut run).ok();
        if varint.is_none() {
            run = &[];
        }
        Some(varint)
    })
}

/// Fills `slots`, whose length must be [`count_varints`], with the converted varints of `run`.
/// `convert` returns a value and whether the varint is in range.
///
/// Returns false if a varint is out of range, truncated or too long.
#[allow(unsafe_code)]
pub(super) fn decode_run<T>(
    run: &[u8],
    slots: &mut [T],
    convert: impl Fn(u64) -> (T, bool),
) -> bool {
    // AMD's `pext` is very slow before Zen 3, which is also AMD's first generation with VAES.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("vaes")
    {
        #[target_feature(enable = "bmi1,bmi2")]
        fn decode_with_pext<T>(
            run: &[u8],
            slots: &mut [T],
            convert: impl Fn(u64) -> (T, bool),
        ) -> bool {
            decode_blocks(run, slots, convert, |word| {
                std::arch::x86_64::_pext_u64(word, !CONTINUATION_BITS)
            })
        }
        // SAFETY: BMI1 and BMI2 were detected above.
        return unsafe { decode_with_pext(run, slots, convert) };
    }
    decode_blocks(run, slots, convert, compact_bits)
}

#[inline(always)]
fn decode_blocks<T>(
    mut run: &[u8],
    mut slots: &mut [T],
    convert: impl Fn(u64) -> (T, bool),
    compact_bits: impl Fn(u64) -> u64,
) -> bool {
    let mut all_fit = true;
    // The OR of all tenth bytes. A tenth byte contains only bit 63, so it must be 0 or 1.
    let mut tenth_bytes = 0;
    let mut fill = |slot: &mut T, varint| {
        let (value, fits) = convert(varint);
        *slot = value;
        all_fit &= fits;
    };
    while let Some(window) = run.first_chunk::<{ BLOCK + MAX_VARINT_LEN }>() {
        let mut ends = find_varint_ends(window);
        if ends == 0 {
            return false;
        }
        let Some(block) = slots.split_off_mut(..ends.count_ones() as usize) else { return false };
        let mut start = 0;
        // If no eight consecutive bytes have the continuation bit, every varint fits in a word.
        let pairs = !ends & (!ends >> 1);
        let quads = pairs & (pairs >> 2);
        let all_short = (quads & (quads >> 4)) == 0;
        // Returns the value of the next varint's first eight bytes, its length, and its bytes.
        let mut next = || {
            // `start` is always below `BLOCK`. The `%` lets the compiler elide a bounds check.
            let bytes = &window[start % BLOCK..][..MAX_VARINT_LEN];
            let end = ends.trailing_zeros() as usize + 1;
            let word = u64::from_le_bytes(bytes.as_chunks().0[0]);
            let len = end - start;
            // This clears the lowest set bit.
            ends &= ends.wrapping_sub(1);
            start = end;
            // The mask keeps the bytes up to the first one without a continuation bit.
            let last = !word & CONTINUATION_BITS;
            (compact_bits(word & (last ^ last.wrapping_sub(1))), len, bytes)
        };
        if all_short {
            block.iter_mut().for_each(|slot| fill(slot, next().0));
        } else {
            for slot in block {
                let (low_bits, len, bytes) = next();
                // A mask avoids a branch on the length.
                let byte_or_zero =
                    |index: usize| u64::from(bytes[index]) & u64::from(len > index).wrapping_neg();
                tenth_bytes |= byte_or_zero(9);
                fill(slot, low_bits | (byte_or_zero(8) & 0x7F) << 56 | byte_or_zero(9) << 63);
            }
        }
        run = &run[start..];
    }
    // The remaining bytes are fewer than one window.
    let mut rest = iter_varints(run);
    for slot in slots {
        let Some(varint) = rest.next().flatten() else { return false };
        fill(slot, varint);
    }
    rest.next().is_none() && all_fit && tenth_bytes <= 1
}

/// Returns a mask with one bit for each of the first 64 bytes, set where a varint ends.
#[inline(always)]
fn find_varint_ends(window: &[u8; BLOCK + MAX_VARINT_LEN]) -> u64 {
    window[..BLOCK].as_chunks().0.iter().enumerate().fold(0, |ends, (index, word)| {
        let flags = (!u64::from_le_bytes(*word) & CONTINUATION_BITS) >> 7;
        // The multiplication gathers the low bit of each byte into the top byte.
        ends | (flags.wrapping_mul(0x0102_0408_1020_4080) >> 56) << (8 * index)
    })
}

/// Concatenates the low seven bits of each byte of `word`.
#[inline(always)]
fn compact_bits(word: u64) -> u64 {
    let word = (word & 0x007F_007F_007F_007F) | (word & 0x7F00_7F00_7F00_7F00) >> 1;
    let word = (word & 0x0000_3FFF_0000_3FFF) | (word & 0x3FFF_0000_3FFF_0000) >> 2;
    (word & 0x0FFF_FFFF) | (word & 0x0FFF_FFFF_0000_0000) >> 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_run_matches_prost_on_valid_and_corrupt_input() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut run = Vec::new();
            for _ in 0..seed % 150 {
                prost::encoding::encode_varint(
                    rng.u64(..) >> rng.u32(seed as u32 % 2 * 8..64),
                    &mut run,
                );
            }
            if seed % 3 == 0 && !run.is_empty() {
                let index = rng.usize(..run.len());
                run[index..].iter_mut().take(rng.usize(1..80)).for_each(|byte| *byte |= 0x80);
            }
            let expected = iter_varints(&run).collect::<Option<Vec<_>>>();
            let mut values = vec![0; count_varints(&run)];
            let keep = |value| (value, true);
            assert_eq!(
                decode_run(&run, &mut values, keep).then(|| values.clone()),
                expected,
                "seed {seed}"
            );
            values.fill(0);
            assert_eq!(
                decode_blocks(&run, &mut values, keep, compact_bits).then_some(values),
                expected,
                "seed {seed}"
            );
        }
    }

    #[test]
    fn split_run_splits_at_varint_boundaries() {
        let run = [0x80, 0x80, 0x01].repeat(CHUNK_LEN);
        let chunks: Vec<_> = split_run(&run).collect();
        assert!(
            chunks.len() == 3
                && chunks.concat() == run
                && chunks.iter().all(|chunk| chunk.ends_with(&[1]))
        );
    }
}
