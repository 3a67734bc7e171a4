//! DLPack's C types, and [`Tensor`] import and export through them.
//!
//! The types are those of the `dlpark` crate, 0.10. [`Managed`] owns a managed tensor and calls
//! its deleter when dropped; `into_raw` and `from_raw` transfer its ownership to and from C.
#![allow(unsafe_code)]

mod float4;

use std::slice;

use dlpark::{
    DlpackFlags,
    ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType},
    metadata::Dynamic,
};
pub use dlpark::{
    Managed, ManagedTensorBase,
    ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor},
};

use crate::{
    Access, CopyPolicy, CopyReason, DType, Device, RawParts, Result, Tensor, TensorView, bail,
    error,
    tensor::{descriptor::Descriptor, layout::check_rank, storage::Owner},
};

/// DLPack import and export.
impl Tensor {
    /// Takes ownership of a versioned or legacy managed tensor. Its deleter runs exactly once: with
    /// the last clone, or before this function returns if it fails or copies.
    ///
    /// Only misaligned host memory requires a copy. PyTorch's float4, which has two lanes, becomes
    /// [`DType::FLOAT4_E2M1FN`] with the last dimension doubled.
    ///
    /// # Errors
    /// `Dlpack` if `managed` violates the specification, `DType` or `Device` if its dtype or device
    /// is invalid, and the errors of [`from_raw_parts`](Self::from_raw_parts).
    ///
    /// # Safety
    /// The memory that `managed` describes must be initialized and valid until its deleter runs,
    /// on any thread. Every tensor that dlferry or dlpark exports meets this requirement.
    #[inline]
    pub unsafe fn from_dlpack<M: ManagedTensorBase>(
        managed: Managed<M>,
        copy: CopyPolicy,
    ) -> Result<Self> {
        let flags = managed.flags();
        let access = if flags.contains(DlpackFlags::READ_ONLY) {
            Access::Protected
        } else {
            Access::Writable
        };
        // SAFETY: the descriptor and its memory are valid until the deleter runs, and `owner`
        // defers the deleter while `parts` or the tensor is in use.
        let tensor = unsafe {
            let parts = to_raw_parts(managed.tensor())?;
            let padded = flags.contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED);
            if padded && parts.dtype.get_lane_dtype().is_sub_byte() && !parts.dtype.is_sub_byte() {
                bail!(Dlpack, "a padded DLPack tensor must have one lane, got {}", parts.dtype);
            }
            let owner = Owner::Foreign(managed.into_deleter());
            Self::from_owner(&parts.padded(padded), access, owner, copy)?
        };
        if float4::is_paired(tensor.dtype()) {
            return tensor.split_float4_pairs(copy);
        }
        Ok(tensor)
    }

    /// Like [`from_dlpack`](Self::from_dlpack), for a raw pointer from C.
    ///
    /// # Errors
    /// `Dlpack` if `managed` is null, or if its major version is not 1, in which case its deleter
    /// has run. Otherwise the errors of [`from_dlpack`](Self::from_dlpack).
    ///
    /// # Safety
    /// `managed` must be null, or a valid managed tensor whose ownership the caller transfers. Its
    /// deleter may be null, and must be safe to call from any thread.
    pub unsafe fn from_dlpack_raw<M: ManagedTensorBase>(
        managed: *mut M,
        copy: CopyPolicy,
    ) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let managed = Managed::from_raw(managed).map_err(|cause| {
                error!(Dlpack, "`managed` must be a valid DLPack tensor: {cause}")
            })?;
            Self::from_dlpack(managed, copy)
        }
    }

    /// Exports the tensor as a `DLManagedTensorVersioned`, flagged read-only if
    /// [`is_readonly`](Self::is_readonly). Only `CopyPolicy::Always` copies.
    ///
    /// # Errors
    /// The errors of [`deep_copy`](Self::deep_copy), under `CopyPolicy::Always`.
    #[inline]
    pub fn into_dlpack(self, copy: CopyPolicy) -> Result<Managed<DLManagedTensorVersioned>> {
        if copy.must_copy(None)? {
            return self.deep_copy()?.export_managed(DlpackFlags::IS_COPIED);
        }
        self.export_versioned(DlpackFlags::empty())
    }

    /// Exports the tensor with its read-only and padded flags added to `flags`. `flags` must be
    /// empty, or `IS_COPIED` for a uniquely owned copy.
    #[inline]
    pub(crate) fn export_versioned(
        self,
        mut flags: DlpackFlags,
    ) -> Result<Managed<DLManagedTensorVersioned>> {
        flags.set(DlpackFlags::READ_ONLY, self.is_readonly());
        flags.set(DlpackFlags::IS_SUBBYTE_TYPE_PADDED, self.is_padded());
        self.export_managed(flags)
    }

    /// Exports the tensor as a `DLManagedTensor`. That type has no flags, so a read-only or padded
    /// tensor requires a copy.
    ///
    /// # Errors
    /// `CopyRequired` if `copy` forbids a necessary copy, and the errors of
    /// [`deep_copy`](Self::deep_copy).
    pub fn into_dlpack_legacy(self, copy: CopyPolicy) -> Result<Managed<DLManagedTensor>> {
        let copy_reason = if self.is_empty() {
            None
        } else if self.is_padded() {
            Some(CopyReason::Packing)
        } else if self.is_readonly() {
            Some(CopyReason::ReadOnly)
        } else {
            None
        };
        let tensor = if copy.must_copy(copy_reason)? { self.deep_copy()? } else { self };
        tensor.export_managed(DlpackFlags::empty())
    }

    #[inline]
    fn export_managed<M: ManagedTensorBase>(self, flags: DlpackFlags) -> Result<Managed<M>> {
        let dl_tensor = to_dl_tensor(self.descriptor());
        let mut managed = Dynamic::new(self.shape(), self.strides())
            .prepare_as::<M>()
            .map_err(|cause| {
                error!(Dlpack, "cannot export shape {:?} through DLPack: {cause}", self.shape())
            })?
            .initialize(self.shared);
        // The managed tensor keeps its own copies of the shape and the strides.
        let target = managed.tensor_mut();
        *target = DLTensor { shape: target.shape, strides: target.strides, ..dl_tensor };
        // SAFETY: the descriptor is complete, the context keeps its memory alive, and `IS_COPIED`
        // is passed only for a uniquely owned copy.
        unsafe {
            managed.set_flags_unchecked(flags);
            Ok(managed.finish())
        }
    }
}

/// DLPack import.
impl<'a> TensorView<'a> {
    /// Borrows the memory that `tensor` describes, with its dtype and layout unchanged.
    ///
    /// # Errors
    /// `Dlpack` if `tensor` violates the specification, `DType` or `Device` if its dtype or device
    /// is invalid, and the errors of [`from_raw_parts`](Self::from_raw_parts).
    ///
    /// # Safety
    /// `tensor` must be valid, and its memory must stay valid and unchanged during `'a`.
    pub unsafe fn from_dl_tensor(tensor: &'a DLTensor) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { Self::from_raw_parts(to_raw_parts(tensor)?) }
    }
}

macro_rules! impl_as_dl_tensor {
    ($($tensor_type:ty),*) => {$(
        impl $tensor_type {
            /// Returns a `DLTensor` that points into `self`, and is valid until `self` is moved or
            /// dropped.
            ///
            /// # Errors
            /// `CopyRequired` if the elements are padded, since a `DLTensor` has no flags.
            pub fn as_dl_tensor(&self) -> Result<DLTensor> {
                CopyPolicy::Never.must_copy(self.is_padded().then_some(CopyReason::Packing))?;
                Ok(to_dl_tensor(self.descriptor()))
            }
        }
    )*};
}

impl_as_dl_tensor!(Tensor, TensorView<'_>);

#[inline]
fn to_dl_tensor(descriptor: &Descriptor) -> DLTensor {
    let (code, bits, lanes) = descriptor.dtype.to_dlpack();
    let (device_type, device_id) = descriptor.device.to_dlpack();
    let (shape, strides) = (descriptor.layout.shape(), descriptor.layout.strides());
    DLTensor {
        data: descriptor.data.cast(),
        device: DLDevice { device_type: DLDeviceType(device_type), device_id },
        ndim: shape.len() as i32,
        dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
        shape: shape.as_ptr().cast_mut(),
        strides: strides.as_ptr().cast_mut(),
        byte_offset: descriptor.byte_offset,
    }
}

/// Converts `tensor` to `RawParts`, validating its rank, dtype, device and array pointers.
///
/// # Safety
/// `shape` and `strides`, if not null, must point to `ndim` values that stay valid during `'a`.
#[inline]
unsafe fn to_raw_parts<'a>(tensor: &DLTensor) -> Result<RawParts<'a>> {
    let Ok(rank) = usize::try_from(tensor.ndim) else {
        bail!(Dlpack, "`ndim` of a DLPack tensor must be non-negative, got {}", tensor.ndim);
    };
    check_rank(rank)?;
    let read_dims = |pointer: *mut i64, field_name: &str| {
        if rank == 0 {
            return Ok(&[][..]);
        }
        if pointer.is_null() || !pointer.is_aligned() {
            bail!(
                Dlpack,
                "`{field_name}` of a DLPack tensor of rank {rank} must be non-null and aligned, \
                 got {pointer:p}"
            );
        }
        // SAFETY: the caller upholds this function's contract.
        Ok(unsafe { slice::from_raw_parts(pointer, rank) })
    };
    let dtype = DType::from_dlpack(tensor.dtype.code.0, tensor.dtype.bits, tensor.dtype.lanes)?;
    let device = Device::from_dlpack(tensor.device.device_type.0, tensor.device.device_id)?;
    let shape = read_dims(tensor.shape, "shape")?;
    let parts = RawParts::new(tensor.data, dtype, shape).device(device);
    let parts = RawParts { byte_offset: tensor.byte_offset, ..parts };
    // Null strides mean row-major. DLPack 1.2 forbids them, but they are unambiguous.
    if tensor.strides.is_null() {
        return Ok(parts);
    }
    Ok(parts.strides(read_dims(tensor.strides, "strides")?))
}
