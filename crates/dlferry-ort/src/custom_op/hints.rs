//! Callbacks that report in-place and alias pairs.
//!
//! These callbacks receive no operator pointer, so each distinct list of pairs needs its own C
//! function. There is a fixed number of slots, each with a list and the function that returns it. A
//! new list occupies the first free slot for the lifetime of the process.
#![allow(unsafe_code)]

use std::ffi::c_int;

use dlferry_bridge::{Result, bail};
use once_cell::race::OnceBox;

type Getter = unsafe extern "system" fn(*mut *mut c_int, *mut *mut c_int) -> usize;

/// (input, output) index pairs, stored as two parallel arrays.
#[derive(Clone, PartialEq)]
struct Pairs {
    inputs: Vec<c_int>,
    outputs: Vec<c_int>,
}

/// Expands to an array with four consecutive instances of `get_pairs` for each `$first`.
macro_rules! getters {
    ($($first:literal)*) => {
        [$(get_pairs::<$first>, get_pairs::<{ $first + 1 }>,
           get_pairs::<{ $first + 2 }>, get_pairs::<{ $first + 3 }>),*]
    };
}

const GETTERS: [Getter; 64] = getters!(0 4 8 12 16 20 24 28 32 36 40 44 48 52 56 60);
static LISTS: [OnceBox<Pairs>; 64] = [const { OnceBox::new() }; 64];

unsafe extern "system" fn get_pairs<const SLOT: usize>(
    inputs: *mut *mut c_int,
    outputs: *mut *mut c_int,
) -> usize {
    let Some(pairs) = LISTS[SLOT].get() else { return 0 };
    // SAFETY: `inputs` and `outputs` are valid out-pointers, and ONNX Runtime only reads the
    // arrays.
    unsafe {
        *inputs = pairs.inputs.as_ptr().cast_mut();
        *outputs = pairs.outputs.as_ptr().cast_mut();
    }
    pairs.inputs.len()
}

/// Does nothing, because the arrays are static.
pub(super) extern "system" fn release_pairs(_: *mut c_int, _: *mut c_int) {}

/// Assigns `pairs` to a slot and returns the slot's callback, or `None` if `pairs` is empty.
pub(super) fn register_pairs(pairs: &[(usize, usize)]) -> Result<Option<Getter>> {
    if pairs.is_empty() {
        return Ok(None);
    }
    let (inputs, outputs) =
        pairs.iter().map(|&(input, output)| (input as c_int, output as c_int)).unzip();
    let pairs = Pairs { inputs, outputs };
    for (list, getter) in LISTS.iter().zip(GETTERS) {
        if *list.get_or_init(|| Box::new(pairs.clone())) == pairs {
            return Ok(Some(getter));
        }
    }
    bail!(
        Limit,
        "a process may use at most {} distinct lists of in-place or alias pairs",
        LISTS.len()
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn register_pairs_assigns_one_slot_per_distinct_list() {
        for input in 0..64 {
            let getter = super::register_pairs(&[(input, 7)]).unwrap().unwrap();
            let (mut inputs, mut outputs) = (std::ptr::null_mut(), std::ptr::null_mut());
            // SAFETY: `getter` sets both out-pointers to arrays of the length that it returns.
            let actual = unsafe { (getter(&mut inputs, &mut outputs), *inputs, *outputs) };
            assert_eq!(actual, (1, input as i32, 7));
        }
        assert!(super::register_pairs(&[(3, 7)]).is_ok());
        assert!(super::register_pairs(&[(64, 7)]).is_err());
    }
}
