//! Decodes, encodes, loads and saves single tensors.

use std::{ffi::c_char, ptr};

use dlferry::{
    Bytes, CopyPolicy, CopyReason, ValueFile, ValueType, dlpack::DLManagedTensorVersioned,
};
use dlferry_ort::internal::copy_imported_to_host;

use crate::{
    arguments::{
        DlferryCopyPolicy, borrow_tensor, deref_out_pointer, export_tensor, make_read_options,
        read_optional_str, read_path, to_c_string, to_copy_policy,
    },
    bytes::{CallerBytes, DlferryBytes},
    status::{DlferryStatus, catch_errors},
};

/// Decodes a serialized TensorProto into `*out`, which the caller owns.
///
/// If `message.release` is set, the call takes ownership of `message`, even on failure, and the
/// tensor shares its memory if possible. Otherwise `message` is borrowed, and the tensor is a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_decode_tensor(
    message: DlferryBytes,
    copy: DlferryCopyPolicy,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { dlferry_decode_tensor_with(message, ptr::null(), copy, out, ptr::null_mut()) }
}

/// Like dlferry_decode_tensor(), but resolves external data against the directory `base_dir` and
/// writes the tensor's name to `*name`. `base_dir` and `name` may be NULL. External data is read,
/// or mapped with DLFERRY_COPY_NEVER.
///
/// The caller owns `*name`, which is NUL-terminated, and frees it with dlferry_bytes_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_decode_tensor_with(
    message: DlferryBytes,
    base_dir: *const c_char,
    copy: DlferryCopyPolicy,
    out: *mut *mut DLManagedTensorVersioned,
    name: *mut DlferryBytes,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // The tensor shares `message` only if this call owns `message`.
    catch_errors(|| unsafe {
        let is_borrowed = message.release.is_none();
        let message = Bytes::from_owner(CallerBytes(message));
        let out = deref_out_pointer(out)?;
        let copy = to_copy_policy(copy)?;
        let message_range = message.as_ptr_range();
        let decoded =
            ValueFile::from_bytes(message, &ValueType::Unknown, make_read_options(base_dir)?)?;
        if !name.is_null() {
            to_c_string(&decoded.name())?;
        }
        let mut tensor = decoded.tensor()?.to_tensor(copy)?;
        let may_share_message =
            message_range.contains(&tensor.data_ptr().cast()) || tensor.is_empty();
        if is_borrowed && may_share_message {
            copy.must_copy(Some(CopyReason::Borrowed))?;
            tensor = tensor.deep_copy()?;
        }
        out.write(export_tensor(tensor)?);
        if !name.is_null() {
            name.write(DlferryBytes::from_string(decoded.name()));
        }
        Ok(())
    })
}

/// Serializes a borrowed tensor as a TensorProto. `name` may be NULL. The caller owns `*out`, and
/// frees it with dlferry_bytes_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_encode_tensor(
    tensor: *const DLManagedTensorVersioned,
    name: *const c_char,
    out: *mut DlferryBytes,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let tensor = copy_imported_to_host(&borrow_tensor(tensor, CopyPolicy::IfNeeded)?)?;
        let name = read_optional_str(name, "name")?.unwrap_or_default();
        out.write(dlferry::encode_tensor(&tensor, name)?.into());
        Ok(())
    })
}

/// Loads the single tensor of a .pb, .npy, .npz or .safetensors file into `*out`, which the caller
/// owns. The tensor is writable, except that DLFERRY_COPY_NEVER returns a read-only mapping.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_load_tensor(
    path: *const c_char,
    copy: DlferryCopyPolicy,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let tensor = dlferry::load_tensor(read_path(path, "path")?, to_copy_policy(copy)?)?;
        out.write(export_tensor(tensor)?);
        Ok(())
    })
}

/// Saves a borrowed tensor in the format given by the extension of `path`. `name` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_save_tensor(
    tensor: *const DLManagedTensorVersioned,
    path: *const c_char,
    name: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let tensor = copy_imported_to_host(&borrow_tensor(tensor, CopyPolicy::IfNeeded)?)?;
        let name = read_optional_str(name, "name")?.unwrap_or_default();
        dlferry::save_tensor(&tensor, read_path(path, "path")?, name)?;
        Ok(())
    })
}
