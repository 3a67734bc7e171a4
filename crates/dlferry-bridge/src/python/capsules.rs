//! Moves DLPack managed tensors into and out of Python capsules.
//!
//! A capsule named `dltensor` or `dltensor_versioned` owns its managed tensor. A consumer takes
//! ownership by prefixing the name with `used_`, after which the capsule does not call the deleter.
#![allow(unsafe_code)]

use std::ffi::CStr;

use dlpark::DlpackFlags;
use pyo3::{ffi, prelude::*, sync::critical_section::with_critical_section, types::PyCapsule};

use super::{
    errors::{OrBufferError, with_saved_exception},
    gil::{LARGE_COPY_BYTES, detach_if_large},
};
use crate::{
    CopyPolicy, Result, Tensor,
    dlpack::{DLManagedTensor, DLManagedTensorVersioned, Managed, ManagedTensorBase},
    error,
};

/// Imports the tensor in `capsule`. The capsule is marked as used even if the import fails.
#[inline]
pub(super) fn consume_capsule(capsule: &Bound<'_, PyAny>, copy: CopyPolicy) -> PyResult<Tensor> {
    let py = capsule.py();
    // In free-threaded Python, two threads could otherwise both find the capsule unused.
    let capsule_tensor = with_critical_section(capsule, || take_capsule_tensor(capsule));
    // SAFETY: the capsule contained a managed tensor of this type, and no longer owns it.
    unsafe {
        match capsule_tensor {
            CapsuleTensor::Versioned(managed) => import_managed_tensor(py, managed, copy),
            CapsuleTensor::Legacy(managed) => import_managed_tensor(py, managed, copy),
            CapsuleTensor::AlreadyUsed => Err(error!(
                Dlpack,
                "expected an unused DLPack capsule, got one that has been used already"
            )),
            CapsuleTensor::NotDlpack => {
                Err(error!(Dlpack, "expected a DLPack capsule, but got {capsule}"))
            }
        }
    }
    .or_buffer_error()
}

enum CapsuleTensor {
    Versioned(*mut DLManagedTensorVersioned),
    Legacy(*mut DLManagedTensor),
    AlreadyUsed,
    NotDlpack,
}

/// Marks a DLPack capsule as used. Runs no Python code, which could switch threads.
#[inline]
fn take_capsule_tensor(capsule: &Bound<'_, PyAny>) -> CapsuleTensor {
    if !capsule.is_exact_instance_of::<PyCapsule>() {
        return CapsuleTensor::NotDlpack;
    }
    // SAFETY: `capsule` is a capsule, its name is null or a C string, and the new names are static.
    unsafe {
        let name = ffi::PyCapsule_GetName(capsule.as_ptr());
        let rename = |used_name: &'static CStr| {
            let managed = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name);
            ffi::PyCapsule_SetName(capsule.as_ptr(), used_name.as_ptr());
            managed
        };
        if name.is_null() {
            return CapsuleTensor::NotDlpack;
        }
        match CStr::from_ptr(name).to_bytes() {
            b"dltensor_versioned" => {
                CapsuleTensor::Versioned(rename(c"used_dltensor_versioned").cast())
            }
            b"dltensor" => CapsuleTensor::Legacy(rename(c"used_dltensor").cast()),
            b"used_dltensor" | b"used_dltensor_versioned" => CapsuleTensor::AlreadyUsed,
            _ => CapsuleTensor::NotDlpack,
        }
    }
}

/// Takes ownership of `managed`. Releases the GIL if the import may copy.
///
/// # Safety
/// `managed` must meet the requirements of [`Tensor::from_dlpack_raw`].
#[inline]
pub(super) unsafe fn import_managed_tensor<M: ManagedTensorBase>(
    py: Python<'_>,
    managed: *mut M,
    copy: CopyPolicy,
) -> Result<Tensor> {
    // SAFETY: guaranteed by the caller. The descriptor is read only after its version is checked.
    unsafe {
        let managed = Managed::from_raw(managed).map_err(|cause| {
            error!(Dlpack, "the capsule must contain a valid DLPack tensor: {cause}")
        })?;
        if copy == CopyPolicy::Never && managed.flags().contains(DlpackFlags::IS_COPIED) {
            return Err(error!(Dlpack, "the producer made a copy, which `copy=False` forbids"));
        }
        let tensor = managed.tensor();
        let address = tensor.data.addr().wrapping_add(tensor.byte_offset as usize);
        let alignment = usize::from(tensor.dtype.bits / 8).clamp(1, 8);
        let may_copy = copy == CopyPolicy::Always || !address.is_multiple_of(alignment);
        // The size is unknown until the descriptor is validated, so any copy counts as large.
        let nbytes = if may_copy { LARGE_COPY_BYTES } else { 0 };
        detach_if_large(py, nbytes, || Tensor::from_dlpack(managed, copy))
    }
}

#[inline]
pub(super) fn make_versioned_capsule(
    py: Python<'_>,
    managed: Managed<DLManagedTensorVersioned>,
) -> PyResult<Bound<'_, PyAny>> {
    make_capsule(py, managed, c"dltensor_versioned")
}

#[inline]
pub(super) fn make_legacy_capsule(
    py: Python<'_>,
    managed: Managed<DLManagedTensor>,
) -> PyResult<Bound<'_, PyAny>> {
    make_capsule(py, managed, c"dltensor")
}

/// Creates a capsule that deletes `managed` unless a consumer takes ownership.
///
/// A consumer that rejects a capsule drops it while an exception is pending. dlpark's capsule would
/// run the deleter in that state, so this destructor saves the exception first.
#[inline]
fn make_capsule<'py, M: ManagedTensorBase>(
    py: Python<'py>,
    managed: Managed<M>,
    name: &'static CStr,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn destroy_capsule<M: ManagedTensorBase>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python holds the GIL here. Until a consumer renames it, the capsule owns an `M`.
        unsafe {
            let name = ffi::PyCapsule_GetName(capsule);
            if !name.is_null() && CStr::from_ptr(name).to_bytes().starts_with(b"dltensor") {
                let managed =
                    Managed::<M>::from_raw(ffi::PyCapsule_GetPointer(capsule, name).cast());
                with_saved_exception(Python::assume_attached(), || drop(managed));
            }
        }
    }
    // SAFETY: `name` is static, and ownership is transferred only after the capsule is created.
    let capsule = unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyCapsule_New(managed.as_ptr().cast(), name.as_ptr(), Some(destroy_capsule::<M>)),
        )?
    };
    managed.into_raw();
    Ok(capsule)
}
