//! Copy and cast kernels. Each writes every byte of its target, so the target may be uninitialized.

use std::mem::MaybeUninit;

pub(crate) mod cast;
pub(crate) mod gather;
pub(crate) mod pack;
pub(crate) mod parallel;
mod plane;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod simd_transpose;
pub(crate) mod swap;
mod transpose;
pub(crate) mod utf32;

/// The possibly uninitialized output buffer of a kernel.
type Target = [MaybeUninit<u8>];

/// Defines the function `$name`, whose body is compiled for both AVX2 and the baseline instruction
/// set and selected at run time. `$portable` names the baseline version, so that tests can call it.
macro_rules! multiversion {
    (fn $($rest:tt)*) => { multiversion!([] $($rest)*); };
    (unsafe fn $($rest:tt)*) => { multiversion!([unsafe] $($rest)*); };
    ([$($safety:tt)?] $name:ident / $portable:ident($($argument:ident: $kind:ty),*) $body:block) => {
        #[inline(always)]
        $($safety)? fn $portable($($argument: $kind),*) $body

        // An unsafe body has the same contract as the functions that call it here.
        #[allow(unsafe_code, unsafe_op_in_unsafe_fn)]
        $($safety)? fn $name($($argument: $kind),*) {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
                #[target_feature(enable = "avx2,f16c")]
                $($safety)? fn run_with_avx2($($argument: $kind),*) {
                    $portable($($argument),*)
                }
                // SAFETY: the processor has AVX2 and F16C.
                return unsafe { run_with_avx2($($argument),*) };
            }
            $portable($($argument),*)
        }
    };
}
use multiversion;

/// Copies `source` to `target`, which must have the same length. Large copies use several threads.
#[allow(unsafe_code)]
pub(crate) fn copy_bytes(source: &[u8], target: &mut Target) {
    assert_eq!(source.len(), target.len());
    parallel::zip_chunks(source, 1, target, 1, |source, target| {
        // SAFETY: the chunks have equal lengths, and a `&mut` slice overlaps no other slice.
        unsafe { source.as_ptr().copy_to_nonoverlapping(target.as_mut_ptr().cast(), target.len()) }
    });
}

/// Runs `kernel` on a target of `len` bytes at `offset` in a larger buffer, checks that the rest of
/// the buffer is unchanged, and returns the target's bytes.
#[cfg(test)]
#[allow(unsafe_code)]
fn run_kernel(len: usize, offset: usize, kernel: impl FnOnce(&mut Target)) -> Vec<u8> {
    let mut target = vec![MaybeUninit::new(0xAA); offset + len + 32];
    kernel(&mut target[offset..offset + len]);
    // SAFETY: every byte was initialized above.
    let bytes: Vec<u8> = target.iter().map(|byte| unsafe { byte.assume_init() }).collect();
    assert!(bytes[..offset].iter().chain(&bytes[offset + len..]).all(|&byte| byte == 0xAA));
    bytes[offset..offset + len].to_vec()
}

#[cfg(test)]
fn make_random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
