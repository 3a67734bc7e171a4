//! Associates device memory with the library that produced it.
//!
//! DLPack describes where a tensor's memory is, but not which pending work writes to it or how to
//! copy it. The producing library knows both, so it is attached to the memory as a [`DeviceOwner`],
//! which every clone and view of the tensor can call.
#![allow(unsafe_code)]

use std::any::Any;

use super::cuda::Cuda;
use crate::{Access, Device, Result, Tensor, tensor::storage::Owner};

/// The library that produced a device tensor.
pub trait DeviceOwner: Any + Send + Sync {
    /// Copies `base`, the tensor that this owner was attached to, to the host. Returns `None` if
    /// the library cannot. This is not called for memory that the CUDA driver can copy.
    fn copy_to_host(&self, _base: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// Orders all work that writes the tensor before a copy on CUDA's default stream. The default
    /// implementation synchronizes the whole device.
    fn wait_for_writes(&self, cuda: &Cuda, device: Device) -> Result<()> {
        cuda.wait_for_device(device)
    }

    /// Makes a run's CUDA `stream` wait for the work that writes the tensor, unless it already
    /// does.
    fn make_stream_wait(&self, _stream: usize) -> Result<()> {
        Ok(())
    }
}

/// The contents of `Owner::Boxed` for a tensor with a device owner.
struct OwnedDeviceTensor {
    base: Tensor,
    device_owner: Box<dyn DeviceOwner>,
}

/// Returns a view of `base` whose memory has `device_owner` attached.
pub fn attach_device_owner(base: Tensor, device_owner: impl DeviceOwner) -> Tensor {
    let access = if base.is_readonly() { Access::ReadOnly } else { base.shared.access };
    let descriptor = base.descriptor().clone();
    let owner = OwnedDeviceTensor { base, device_owner: Box::new(device_owner) };
    // SAFETY: `owner` keeps the descriptor's memory alive, and `access` is no wider than `base`'s.
    unsafe { Tensor::new_unchecked(descriptor, access, Owner::Boxed(Box::new(owner))) }
}

/// Returns the device owner of `tensor`'s memory, and the tensor that it was attached to.
pub fn get_device_owner(tensor: &Tensor) -> Option<(&dyn DeviceOwner, &Tensor)> {
    let Owner::Boxed(owner) = &tensor.shared.get_base().owner else { return None };
    let OwnedDeviceTensor { base, device_owner } = owner.downcast_ref()?;
    Some((&**device_owner, base))
}

impl Tensor {
    pub(crate) fn device_owner(&self) -> Option<&dyn DeviceOwner> {
        get_device_owner(self).map(|(device_owner, _)| device_owner)
    }

    /// Returns `true` if this view contains all elements of `base`, in the same order.
    pub(crate) fn covers_tensor(&self, base: &Self) -> bool {
        let same_start =
            self.data_ptr() == base.data_ptr() && self.byte_offset() == base.byte_offset();
        let same_type = self.dtype() == base.dtype() && self.is_padded() == base.is_padded();
        let same_order = (self.shape(), self.strides()) == (base.shape(), base.strides())
            || (self.is_contiguous() && base.is_contiguous() && self.len() == base.len());
        same_start && same_type && same_order
    }
}
