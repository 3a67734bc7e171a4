//! Validates and transcodes UTF-32.

use super::{multiversion, parallel};

multiversion! {
    fn check_chunk / check_chunk_portable(units: &[u32], is_valid: &mut bool) {
        // The XOR and the subtraction move the surrogates above every valid unit.
        let mut maximum = 0u32;
        for &unit in units {
            maximum = maximum.max((unit ^ 0xD800).wrapping_sub(0x800));
        }
        *is_valid = maximum < 0x11_0000 - 0x800;
    }
}

/// Returns the index of the first unit that is a surrogate or above U+10FFFF.
pub(crate) fn find_invalid_unit(units: &[u32]) -> Option<usize> {
    let thread_count = parallel::get_thread_count(size_of_val(units));
    let result = parallel::try_for_each(thread_count, units.chunks(1 << 16), |chunk| {
        let mut is_valid = false;
        check_chunk(chunk, &mut is_valid);
        is_valid.then_some(()).ok_or(())
    });
    result.err().and_then(|()| units.iter().position(|&unit| char::from_u32(unit).is_none()))
}

/// Appends the UTF-8 encoding of `units` to `text`, without their trailing NULs. Returns `false`
/// if a unit is invalid.
#[inline]
pub(crate) fn append_utf8(units: &[u32], text: &mut Vec<u8>) -> bool {
    let units = &units[..units.iter().rposition(|&unit| unit != 0).map_or(0, |last| last + 1)];
    if units.iter().fold(0, |bits, unit| bits | unit) < 0x80 {
        text.extend(units.iter().map(|&unit| unit as u8));
        return true;
    }
    for &unit in units {
        let Some(character) = char::from_u32(unit) else { return false };
        let end = text.len() + character.len_utf8();
        let mut bytes = [0; 4];
        character.encode_utf8(&mut bytes);
        // A copy of constant length needs no call to `memcpy`.
        text.extend_from_slice(&bytes);
        text.truncate(end);
    }
    true
}
