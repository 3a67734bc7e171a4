//! Copies a tensor to, from or within a device.
//!
//! dlferry copies CUDA memory itself, and every copy is complete when the call returns. On any
//! other device, the tensor's [`DeviceOwner`] makes the copy.
#![allow(unsafe_code)]

use super::{
    cuda::{Cuda, DeviceMemory, DeviceSource},
    owner::{DeviceOwner, get_device_owner},
};
use crate::{
    Access, CopyPolicy, DType, Device, RawParts, Result, Tensor, bail,
    memory::allocation::Allocation,
    tensor::{
        copy::Packing,
        descriptor::Descriptor,
        layout::{self, Size},
    },
};

/// Methods that copy a tensor between devices.
impl Tensor {
    /// Returns this tensor if it is in host memory, and otherwise a contiguous host copy that is
    /// made after the pending work on it.
    ///
    /// # Errors
    /// [`Device`](crate::ErrorKind::Device) if a CUDA call fails, or if the tensor is on another
    /// kind of device and the session or Python object that it came from cannot copy it.
    pub fn to_host(&self) -> Result<Self> {
        let device = self.device();
        if device.is_host() {
            return Ok(self.clone());
        }
        if self.is_empty() {
            return Self::zeros(self.dtype(), self.shape());
        }
        if let Some(cuda) = Cuda::for_device(device) {
            order_default_stream(cuda, device, self.device_owner())?;
            return download_tensor(cuda, self.descriptor())?.contiguous(CopyPolicy::IfNeeded);
        }
        let Some((device_owner, base)) = get_device_owner(self) else {
            bail!(
                Device,
                "a tensor on {device} cannot be copied to the host: no producer is attached"
            );
        };
        if !self.covers_tensor(base) {
            bail!(
                Device,
                "a view of data on {device} cannot be copied: create the view in the producing \
                 library, or copy the whole tensor first"
            );
        }
        let Some(copy) = device_owner.copy_to_host(base)? else {
            bail!(
                Device,
                "a tensor on {device} cannot be copied to the host: its producer has changed or \
                 does not support the copy"
            );
        };
        if !copy.device().is_host() || (copy.dtype(), copy.shape()) != (base.dtype(), base.shape())
        {
            bail!(Device, "expected a host copy of {base:?} from its producer, got {copy:?}");
        }
        if copy.shape() == self.shape() {
            return Ok(copy);
        }
        copy.reshape(self.shape(), CopyPolicy::IfNeeded)
    }

    /// Returns this tensor if it is on `device`, and otherwise a contiguous copy there. `device` is
    /// the CPU or a CUDA device, and needs no session. The copy is complete when this returns.
    ///
    /// # Errors
    /// [`Device`](crate::ErrorKind::Device) for any other `device`, or if the CUDA driver is
    /// missing or fails, and [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if allocation fails.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.clone());
        }
        if device == Device::CPU {
            return self.to_host()?.as_cpu_tensor();
        }
        let cuda = load_cuda_driver(device)?;
        let source = if self.device().is_cuda() { self.clone() } else { self.to_host()? };
        // A strided CUDA source is first gathered on its own device: the gather kernel could write
        // to another GPU only with peer access, which not every pair of GPUs supports.
        let source = source.contiguous(CopyPolicy::IfNeeded)?;
        let memory = if source.device().is_host() {
            cuda.upload_bytes(device, source.as_bytes()?, source.device() == Device::CUDA_HOST)?
        } else {
            order_default_stream(cuda, source.device(), source.device_owner())?;
            let memory = cuda.allocate_memory(device, source.nbytes())?;
            let elements = DeviceSource::from_bytes(
                source.device(),
                source.data_ptr().cast(),
                source.nbytes(),
            );
            // SAFETY: `source` is contiguous and alive, and `memory` has the same size.
            unsafe { cuda.gather_elements(&elements, memory.as_ptr())? };
            memory
        };
        from_device_memory(memory, self.dtype(), self.shape(), device)
    }

    /// Relabels pinned host memory as CPU memory, without a copy.
    pub(crate) fn as_cpu_tensor(&self) -> Result<Self> {
        self.device().check_host()?;
        if self.device() == Device::CPU {
            return Ok(self.clone());
        }
        // SAFETY: these are the tensor's own elements, and the CPU can access pinned memory.
        unsafe { self.create_view(self.descriptor().to_raw_parts().device(Device::CPU)) }
    }

    /// Returns a contiguous, packed copy on the same CUDA device, or on the CPU for host memory.
    pub(crate) fn copy_on_same_device(
        source: &Descriptor,
        device_owner: Option<&dyn DeviceOwner>,
    ) -> Result<Self> {
        let device = source.device;
        let Some(cuda) = Cuda::for_device(device) else {
            return Self::copy_from_descriptor(source, Packing::Packed);
        };
        order_default_stream(cuda, device, device_owner)?;
        let Some(elements) = DeviceSource::from_descriptor(source).filter(|_| !source.padded)
        else {
            // Only the host has kernels that pack sub-byte elements.
            return download_tensor(cuda, source)?.to_device(device);
        };
        let memory = cuda.allocate_memory(device, source.layout.size.nbytes)?;
        // SAFETY: the tensor or view keeps `source` alive, and `memory` has its size.
        unsafe { cuda.gather_elements(&elements, memory.as_ptr())? };
        from_device_memory(memory, source.dtype, source.layout.shape(), device)
    }
}

/// Creates a tensor on the CUDA `device` from contiguous, packed, little-endian bytes, which
/// `read_at(offset, buffer)` writes into pinned buffers on several threads.
pub fn read_to_device(
    dtype: DType,
    shape: &[i64],
    device: Device,
    read_at: &(dyn Fn(usize, &mut [u8]) -> Result<()> + Sync),
) -> Result<Tensor> {
    let nbytes = Size::from_shape(shape, dtype.bits())?.nbytes;
    let memory = load_cuda_driver(device)?.upload_from_reader(device, nbytes, read_at)?;
    from_device_memory(memory, dtype, shape, device)
}

fn load_cuda_driver(device: Device) -> Result<&'static Cuda> {
    if device != Device::cuda(device.to_dlpack().1 as u16) {
        bail!(Device, "expected cpu or a cuda device as the target of a copy, got {device}");
    }
    Cuda::load().map_err(|error| error.context(device))
}

/// Orders the work that writes a tensor before later work on the default stream.
fn order_default_stream(
    cuda: &Cuda,
    device: Device,
    device_owner: Option<&dyn DeviceOwner>,
) -> Result<()> {
    match device_owner {
        Some(device_owner) => device_owner.wait_for_writes(cuda, device),
        None => cuda.wait_for_device(device),
    }
}

fn from_device_memory(
    memory: DeviceMemory,
    dtype: DType,
    shape: &[i64],
    device: Device,
) -> Result<Tensor> {
    let parts = RawParts::new(memory.as_ptr().cast(), dtype, shape).device(device);
    // SAFETY: every caller has initialized `memory` for `shape`, and the tensor is its sole owner.
    unsafe { Tensor::from_raw_parts(parts, Access::Exclusive, memory, CopyPolicy::Never) }
}

/// Copies CUDA elements to the host, after the default stream's pending work. Sub-byte elements
/// stay padded or strided.
fn download_tensor(cuda: &Cuda, source: &Descriptor) -> Result<Tensor> {
    let parts = source.to_raw_parts();
    let (elements, span, host_parts) = match DeviceSource::from_descriptor(source) {
        Some(elements) => {
            let contiguous = RawParts::new(parts.data.cast(), parts.dtype, parts.shape);
            (elements, 0..source.layout.size.nbytes as isize, contiguous.padded(parts.padded))
        }
        // Strided packed elements are not byte-addressable, so their whole span is copied.
        None => {
            let bits = parts.get_storage_bits();
            let span = layout::get_byte_span(parts.shape, source.layout.strides(), bits, bits)?;
            let lowest_address = parts.data.wrapping_offset(span.start);
            let bytes = DeviceSource::from_bytes(source.device, lowest_address, span.len());
            (bytes, span, parts.device(Device::CPU))
        }
    };
    let mut allocation = Allocation::new_uninit(span.len())?;
    // SAFETY: the tensor or view keeps `source` alive. After the copy, `allocation` contains the
    // whole span, with the first element at offset `-span.start`.
    unsafe {
        cuda.download_elements(&elements, allocation.as_uninit())?;
        Tensor::from_allocation(allocation, -span.start, host_parts)
    }
}
