//! Creates, converts and frees managed tensors.

use std::ffi::{c_char, c_void};

use dlferry::{
    Access, CopyPolicy, DType, Device, RawParts, Tensor, bail,
    dlpack::{DLManagedTensor, DLManagedTensorVersioned},
};
use dlferry_ort::internal::{copy_imported_to_host, normalize_bool_tensor};

use crate::{
    arguments::{
        DlferryCopyPolicy, borrow_tensor, deref_out_pointer, deref_pointer_mut, export_tensor,
        read_optional_str, read_slice, read_str, require_non_null, to_copy_policy,
    },
    status::{DlferryStatus, catch_errors},
};

/// Creates a writable tensor in `*out` over the `len` bytes at `data`, without a copy.
///
/// The elements must be aligned and in row-major order, and packed if they are narrower than a
/// byte. `dtype` is a name such as "float32" or "int4". `device` is a name such as "cuda:0", or
/// NULL for the CPU. The caller keeps ownership of `data`, which must outlive the tensor. The
/// caller owns `*out`, and may set its DLPACK_FLAG_BITMASK_READ_ONLY flag if `data` is constant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_tensor_wrap(
    data: *mut c_void,
    len: usize,
    dtype: *const c_char,
    shape: *const i64,
    rank: usize,
    device: *const c_char,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // No element is read before `len` is validated.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let shape = read_slice(shape, rank, "shape")?;
        let dtype: DType = read_str(dtype, "dtype")?.parse()?;
        let device = read_optional_str(device, "device")?.map_or(Ok(Device::CPU), str::parse)?;
        let parts = RawParts::new(data, dtype, shape).device(device);
        let tensor = Tensor::from_raw_parts(parts, Access::Writable, (), CopyPolicy::Never)?;
        let nbytes = tensor.nbytes();
        if nbytes != len {
            bail!(Length, "`len` must be {nbytes} bytes for {dtype} of shape {shape:?}, got {len}");
        }
        out.write(export_tensor(tensor)?);
        Ok(())
    })
}

/// Calls the deleter of `tensor`, which may come from any library. `tensor` and its deleter may be
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_tensor_free(tensor: *mut DLManagedTensorVersioned) {
    // SAFETY: the caller upholds the crate's pointer contract.
    // Every DLPack version stores the deleter at the same offset.
    unsafe {
        if !tensor.is_null()
            && let Some(deleter) = (*tensor).deleter
        {
            deleter(tensor);
        }
    }
}

/// Converts `*tensor`, which the caller owns, to the layout that ONNX Runtime requires: row-major,
/// aligned and packed, with every bool 0 or 1.
///
/// A tensor that already has this layout is unchanged. Any other tensor is freed, and `*tensor` is
/// replaced by a copy. On failure, `*tensor` is unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_tensor_contiguous(
    tensor: *mut *mut DLManagedTensorVersioned,
    copy: DlferryCopyPolicy,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // The borrowed tensor is dropped before returning; only its copy is exported.
    catch_errors(|| unsafe {
        let tensor = deref_pointer_mut(tensor, "tensor")?;
        let copy = to_copy_policy(copy)?;
        let shared = borrow_tensor(*tensor, CopyPolicy::Never)
            .and_then(|borrowed| borrowed.contiguous(CopyPolicy::Never))
            .and_then(|contiguous| normalize_bool_tensor(contiguous, CopyPolicy::Never));
        if copy == CopyPolicy::Never || (copy == CopyPolicy::IfNeeded && shared.is_ok()) {
            return shared.map(drop);
        }
        drop(shared);
        let copied = match borrow_tensor(*tensor, CopyPolicy::Never) {
            Ok(borrowed) => borrowed.deep_copy()?,
            Err(_) => borrow_tensor(*tensor, CopyPolicy::Always)?,
        };
        let copied = normalize_bool_tensor(copied, CopyPolicy::IfNeeded)?;
        dlferry_tensor_free(std::mem::replace(tensor, export_tensor(copied)?));
        Ok(())
    })
}

/// Converts the elements of a borrowed host tensor to `dtype`, a name such as "bfloat16", with the
/// values of NumPy and ml_dtypes. `*out` is contiguous and in new memory, and the caller owns it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_tensor_astype(
    tensor: *const DLManagedTensorVersioned,
    dtype: *const c_char,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // The borrowed tensor is dropped before returning; only the result is exported.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let tensor = borrow_tensor(tensor, CopyPolicy::IfNeeded)?;
        out.write(export_tensor(tensor.astype(read_str(dtype, "dtype")?.parse()?)?)?);
        Ok(())
    })
}

/// Copies a borrowed tensor from any device into `*out`, on the CPU, which the caller owns.
///
/// The call first waits for all pending work on a CUDA device. Memory on any other device must
/// belong to a plugin execution provider.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_tensor_to_host(
    tensor: *const DLManagedTensorVersioned,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // The borrowed tensor is dropped before returning; only its copy is exported.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let tensor = borrow_tensor(tensor, CopyPolicy::IfNeeded)?;
        out.write(export_tensor(copy_to_device(&tensor, Device::CPU)?)?);
        Ok(())
    })
}

/// Copies a borrowed tensor into `*out`, which is contiguous and which the caller owns. `device` is
/// "cpu" or a CUDA device such as "cuda:0". The copy is complete when this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_tensor_to_device(
    tensor: *const DLManagedTensorVersioned,
    device: *const c_char,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // The borrowed tensor is dropped before returning; only its copy is exported.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let tensor = borrow_tensor(tensor, CopyPolicy::IfNeeded)?;
        out.write(export_tensor(copy_to_device(&tensor, read_str(device, "device")?.parse()?)?)?);
        Ok(())
    })
}

/// Copies `tensor` to `device`, even if `tensor` is already on `device`.
fn copy_to_device(tensor: &Tensor, device: Device) -> dlferry::Result<Tensor> {
    let source = tensor.device();
    if source == device || (source.is_host() && device == Device::CPU) {
        tensor.deep_copy()
    } else if source.is_cuda() {
        tensor.to_device(device)
    } else {
        copy_imported_to_host(tensor)?.to_device(device)
    }
}

/// Converts a legacy tensor to a versioned tensor in `*out`, which the caller owns. The call takes
/// ownership of `tensor`, even on failure. Its deleter runs once: when `*out` is freed, if the two
/// share memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_from_legacy(
    tensor: *mut DLManagedTensor,
    copy: DlferryCopyPolicy,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        require_non_null(tensor, "tensor")?;
        // Import `tensor` before returning any other error, so that its deleter runs.
        let copy = to_copy_policy(copy);
        let import_policy = *copy.as_ref().unwrap_or(&CopyPolicy::Never);
        let tensor = Tensor::from_dlpack_raw(tensor, import_policy);
        let out = deref_out_pointer(out)?;
        copy?;
        out.write(export_tensor(tensor?)?);
        Ok(())
    })
}

/// Converts a versioned tensor to a legacy tensor, with the ownership rules of
/// dlferry_from_legacy().
///
/// A legacy tensor has no flags, so a read-only or padded tensor requires a copy. To avoid copying
/// a read-only tensor that will not be written to, clear DLPACK_FLAG_BITMASK_READ_ONLY first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_to_legacy(
    tensor: *mut DLManagedTensorVersioned,
    copy: DlferryCopyPolicy,
    out: *mut *mut DLManagedTensor,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        require_non_null(tensor, "tensor")?;
        // Import `tensor` before returning any other error, so that its deleter runs.
        let copy = to_copy_policy(copy);
        let import_policy = if matches!(copy, Ok(CopyPolicy::Never) | Err(_)) {
            CopyPolicy::Never
        } else {
            CopyPolicy::IfNeeded
        };
        let tensor = Tensor::from_dlpack_raw(tensor, import_policy);
        let out = deref_out_pointer(out)?;
        let copy = copy?;
        out.write(tensor?.into_dlpack_legacy(copy)?.into_raw());
        Ok(())
    })
}
