//! Packs and unpacks sub-byte elements. The packed form is one bit stream, least significant bit
//! first, and the padded form has one byte per element.

use std::mem::MaybeUninit;

use super::{Target, multiversion, parallel};

/// Packs the low `bits` of each source byte. Unused bits in the last byte are zero.
pub(crate) fn pack_elements(source: &[u8], target: &mut Target, bits: usize) {
    assert_eq!(target.len(), (source.len() * bits).div_ceil(8));
    parallel::zip_chunks(source, 8, target, bits, |source, target| {
        pack_chunk(source, target, bits)
    });
}

/// Unpacks each element of `bits` bits to one byte, whose high bits are zero.
pub(crate) fn unpack_elements(source: &[u8], target: &mut Target, bits: usize) {
    assert_eq!(source.len(), (target.len() * bits).div_ceil(8));
    parallel::zip_chunks(source, bits, target, 8, |source, target| {
        unpack_chunk(source, target, bits)
    });
}

/// Copies `total_bits` packed bits, and clears the unused bits of the last byte.
pub(crate) fn copy_packed_bits(source: &[u8], target: &mut Target, total_bits: usize) {
    super::copy_bytes(source, target);
    let used_bits = total_bits % 8;
    if used_bits > 0 {
        target[source.len() - 1].write(source[source.len() - 1] & make_mask(used_bits));
    }
}

/// Packs `elements` one at a time, for any width `bits`. They must fill `target` exactly.
pub(crate) fn write_bits(elements: impl Iterator<Item = u8>, target: &mut Target, bits: usize) {
    // The low `pending_bits` bits of `pending` have yet to be written.
    let (mut pending, mut pending_bits) = (0u16, 0);
    let mut written_count = 0;
    for element in elements {
        pending |= u16::from(element & make_mask(bits)) << pending_bits;
        pending_bits += bits;
        if pending_bits >= 8 {
            target[written_count].write(pending as u8);
            written_count += 1;
            pending >>= 8;
            pending_bits -= 8;
        }
    }
    if pending_bits > 0 {
        target[written_count].write(pending as u8);
    }
}

/// Reads `bits` bits at the possibly negative `bit_offset` from `base`.
///
/// # Safety
/// The bytes that contain those bits must be readable.
#[allow(unsafe_code)]
pub(crate) unsafe fn read_bits(base: *const u8, bit_offset: i64, bits: usize) -> u8 {
    let (byte, shift) = (bit_offset.div_euclid(8) as isize, bit_offset.rem_euclid(8) as usize);
    // SAFETY: the second byte is read only if the element extends into it.
    let pair =
        unsafe { [*base.offset(byte), if shift + bits > 8 { *base.offset(byte + 1) } else { 0 }] };
    (u16::from_le_bytes(pair) >> shift) as u8 & make_mask(bits)
}

fn make_mask(bits: usize) -> u8 {
    u8::MAX >> (8 - bits)
}

/// Applies `map` to each whole group of `N` source and `M` target bytes. Returns the remainders.
#[inline(always)]
fn map_groups<'a, const N: usize, const M: usize>(
    source: &'a [u8],
    target: &'a mut Target,
    map: impl Fn([u8; N]) -> [u8; M],
) -> (&'a [u8], &'a mut Target) {
    let group_count = (source.len() / N).min(target.len() / M);
    for (source_group, target_group) in source.as_chunks().0.iter().zip(target.as_chunks_mut().0) {
        *target_group = map(*source_group).map(MaybeUninit::new);
    }
    (&source[group_count * N..], &mut target[group_count * M..])
}

multiversion! {
    fn pack_chunk / pack_chunk_portable(source: &[u8], target: &mut Target, bits: usize) {
        let (source, target) = match bits {
            4 => map_groups(source, target, |pair| {
                let pair = u16::from_le_bytes(pair) & 0x0F0F;
                [(pair | pair >> 4) as u8]
            }),
            2 => map_groups(source, target, |quad| {
                let quad = u32::from_le_bytes(quad) & 0x0303_0303;
                [(quad | quad >> 6 | quad >> 12 | quad >> 18) as u8]
            }),
            6 => map_groups(source, target, |quad: [u8; 4]| {
                let [a, b, c, d] = quad.map(|element| element & 0x3F);
                [a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2]
            }),
            _ => (source, target),
        };
        write_bits(source.iter().copied(), target, bits);
    }
}

multiversion! {
    fn unpack_chunk / unpack_chunk_portable(source: &[u8], target: &mut Target, bits: usize) {
        let (source, target) = match bits {
            4 => map_groups(source, target, |[byte]| {
                let byte = u16::from(byte);
                ((byte | byte << 4) & 0x0F0F).to_le_bytes()
            }),
            2 => map_groups(source, target, |[byte]| {
                let byte = u32::from(byte);
                ((byte | byte << 6 | byte << 12 | byte << 18) & 0x0303_0303).to_le_bytes()
            }),
            6 => map_groups(source, target, |[a, b, c]| {
                [a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2].map(|element| element & 0x3F)
            }),
            _ => (source, target),
        };
        for (index, element) in target.iter_mut().enumerate() {
            let (byte, shift) = (index * bits / 8, index * bits % 8);
            let pair = [source[byte], source.get(byte + 1).copied().unwrap_or(0)];
            element.write((u16::from_le_bytes(pair) >> shift) as u8 & make_mask(bits));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{make_random_bytes, run_kernel},
        *,
    };

    fn pack_bit_by_bit(elements: &[u8], bits: usize) -> Vec<u8> {
        let mut packed = vec![0; (elements.len() * bits).div_ceil(8)];
        for bit in 0..elements.len() * bits {
            packed[bit / 8] |= (elements[bit / bits] >> (bit % bits) & 1) << (bit % 8);
        }
        packed
    }

    fn check_pack_and_unpack(bits: usize, len: usize) {
        let offset = len % 5;
        let elements = &make_random_bytes(offset + len)[offset..];
        let packed = pack_bit_by_bit(elements, bits);
        let masked: Vec<u8> = elements.iter().map(|element| element & make_mask(bits)).collect();
        for kernel in [pack_elements, pack_chunk_portable] {
            let actual = run_kernel(packed.len(), len % 3, |target| kernel(elements, target, bits));
            assert!(actual == packed, "packing {len} of {bits} bits");
        }
        for kernel in [unpack_elements, unpack_chunk_portable] {
            let actual = run_kernel(len, offset, |target| kernel(&packed, target, bits));
            assert!(actual == masked, "unpacking {len} of {bits} bits");
        }
    }

    #[test]
    fn bit_packing_matches_reference_at_every_width_and_length() {
        for bits in 1..8 {
            (0..300).for_each(|len| check_pack_and_unpack(bits, len));
        }
    }

    #[test]
    fn bit_packing_matches_reference_across_threads() {
        check_pack_and_unpack(6, (4 << 20) + 3);
    }
}
