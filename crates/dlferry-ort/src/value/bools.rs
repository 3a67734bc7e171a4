//! Normalizes bool tensors, so that ONNX Runtime only receives the bytes 0 and 1.
//!
//! Kernels use the byte as an integer: Compress sums its mask to size its output, and then
//! returns uninitialized memory. As in NumPy, any nonzero byte is true.

use dlferry_bridge::{CopyPolicy, CopyReason, DType, Result, Tensor, TensorView};

pub(crate) fn are_valid_bools(bytes: &[u8]) -> bool {
    // Without an early exit, the compiler can vectorize the loop.
    bytes.iter().fold(0, |bits, byte| bits | byte) <= 1
}

pub(crate) fn normalize_bools(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
}

/// Returns a copy reason if the contiguous `view` contains a bool byte above 1. Device memory is
/// not readable, and is not checked.
#[inline]
pub(crate) fn get_copy_reason(view: &TensorView<'_>) -> Option<CopyReason> {
    let is_invalid =
        view.dtype() == DType::BOOL && view.as_bytes().is_ok_and(|b| !are_valid_bools(b));
    if is_invalid { Some(CopyReason::BoolBytes) } else { None }
}

/// Returns the contiguous `tensor`, or a normalized copy if it contains a bool byte above 1.
#[inline]
pub fn normalize_bool_tensor(tensor: Tensor, copy: CopyPolicy) -> Result<Tensor> {
    if tensor.dtype() != DType::BOOL {
        return Ok(tensor);
    }
    let Some(reason) = get_copy_reason(&tensor.view()) else { return Ok(tensor) };
    copy.must_copy(Some(reason))?;
    let mut normalized = tensor;
    normalize_bools(normalized.view_mut(CopyPolicy::IfNeeded)?.as_bytes_mut()?);
    Ok(normalized)
}
