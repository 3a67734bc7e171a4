//! Allocates tensors with a session's allocators.
#![allow(unsafe_code)]

use std::ffi::c_void;

use dlferry_bridge::{CopyPolicy, DType, Device, Result, Tensor, bail, internal::Size};

use crate::{
    api::{Owned, call, get, sys},
    device::{KeepAlive, SessionDevices, memory_info},
    value::raw_tensor::RawTensor,
};

/// An allocation that is returned to `allocator` on drop.
struct Allocation {
    data: *mut c_void,
    allocator: Owned<sys::OrtAllocator>,
}

// SAFETY: ONNX Runtime's allocators may free from any thread.
unsafe impl Send for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `data` came from `allocator`. A destructor cannot report an error.
        let _ = unsafe { call!(AllocatorFree(self.allocator.ptr(), self.data)) };
    }
}

/// A borrowed `OrtSession`, with the state that its tensors need.
#[derive(Clone, Copy)]
pub(crate) struct SessionRef<'a> {
    pub ptr: *mut sys::OrtSession,
    pub devices: &'a SessionDevices,
    /// Returns an owner of the session, for a tensor in its memory.
    pub keep_alive: &'a dyn Fn() -> KeepAlive,
}

impl SessionRef<'_> {
    /// Allocates a tensor on `device`. Host memory is zeroed.
    ///
    /// # Safety
    /// `ptr` must be valid, `devices` must belong to it, and `keep_alive` must keep it alive.
    pub unsafe fn allocate_tensor(
        self,
        dtype: DType,
        shape: &[i64],
        device: Device,
    ) -> Result<Tensor> {
        let nbytes = Size::from_shape(shape, dtype.bits())?.nbytes;
        let _device_guard = self.devices.synchronize_devices(&[], device)?;
        let allocator_device = self.devices.get_allocator_device(device)?;
        // SAFETY: the allocation has `nbytes` bytes, is zeroed if it is host memory, and is owned
        // exclusively by the tensor.
        unsafe {
            let allocator = memory_info::create_allocator(self.ptr, allocator_device)?;
            let data = match get!(AllocatorAlloc(allocator.ptr(), nbytes.max(1))) {
                Ok(data) if !data.is_null() => data,
                _ => bail!(OutOfMemory, "could not allocate {nbytes} bytes on {device}"),
            };
            if device.is_host() {
                data.cast::<u8>().write_bytes(0, nbytes);
            }
            let raw = RawTensor { data, dtype, shape, device, nbytes };
            let allocation = Allocation { data, allocator };
            self.devices.create_owning_tensor(raw, allocation, (self.keep_alive)())
        }
    }

    /// Copies the contiguous, packed tensor `source` into the session's memory on the same device.
    /// Writes to `source` must have completed, as they have for the inputs of a finished run.
    ///
    /// # Safety
    /// As for [`allocate_tensor`](Self::allocate_tensor).
    pub unsafe fn copy_tensor(self, source: &Tensor) -> Result<Tensor> {
        // SAFETY: the caller upholds this function's contract.
        let mut copy =
            unsafe { self.allocate_tensor(source.dtype(), source.shape(), source.device())? };
        self.devices.copy_elements(source, &mut copy.view_mut(CopyPolicy::Never)?)?;
        Ok(copy)
    }
}
