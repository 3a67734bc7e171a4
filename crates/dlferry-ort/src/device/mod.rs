//! Device synchronization and device memory for a session's runs.
//!
//! ONNX Runtime uses its own streams, so a run is not ordered after the kernels that still write
//! its inputs. Its own synchronization happens only after it has copied an input for a CPU node,
//! and covers only the thread's current device. dlferry therefore synchronizes through the CUDA
//! driver.
#![allow(unsafe_code)]

pub(crate) mod allocate;
mod capture;
mod deferred_free;
pub(crate) mod memory_info;
mod queue_lock;
pub(crate) mod transfer;

use std::sync::Arc;

pub(crate) use capture::Capture;
pub(crate) use deferred_free::KeepAlive;
use deferred_free::{DeferredFree, DeviceAllocation, PendingFrees};
use dlferry_bridge::{
    Access, CopyPolicy, Device, Result, Tensor, TensorViewMut,
    internal::{Cuda, CurrentDevice, DeviceOwner},
};
use queue_lock::QueueLock;

use crate::value::raw_tensor::RawTensor;

/// A session on the caller's stream synchronizes the whole device to free dropped outputs only when
/// their total size exceeds this limit.
const MAX_PENDING_FREE_BYTES: usize = 64 << 20;

/// The properties of a session's providers that affect its runs. A session that dlferry did not
/// load has the defaults.
#[derive(Clone, Copy, Default)]
pub(crate) struct ProviderInfo {
    /// The caller's CUDA stream, if all providers except the CPU provider use it.
    pub stream: Option<usize>,
    pub uses_cuda: bool,
    /// The `device_id` of the first CUDA provider.
    pub cuda_ordinal: i32,
    pub uses_webgpu: bool,
    /// Whether a provider records its first run and replays it for later runs, as a CUDA graph
    /// does.
    pub captures_graph: bool,
}

impl ProviderInfo {
    /// Returns a guard that restores the thread's current CUDA device on drop. The CUDA provider
    /// changes the current device during a load or run, and does not restore it.
    pub fn save_current_device(&self) -> Result<Option<CurrentDevice<'static>>> {
        let cuda = if self.uses_cuda { Cuda::for_device(Device::cuda(0)) } else { None };
        cuda.map(Cuda::keep_current_device).transpose()
    }
}

/// The device state of one session.
#[derive(Default)]
pub(crate) struct SessionDevices {
    provider_info: ProviderInfo,
    pending_frees: Arc<PendingFrees>,
    capture: Capture,
}

/// The guard that [`SessionDevices::synchronize_devices`] returns. It must outlive the run.
#[derive(Default)]
pub(crate) struct DeviceGuard {
    /// Whether a device can only be synchronized by ONNX Runtime, through an `IoBinding`.
    pub needs_provider_sync: bool,
    /// Restores the thread's current CUDA device on drop.
    _current_device: Option<CurrentDevice<'static>>,
    _queue_lock: Option<QueueLock>,
}

impl SessionDevices {
    pub fn new(provider_info: ProviderInfo) -> Self {
        Self { provider_info, pending_frees: Arc::default(), capture: Capture::default() }
    }

    pub fn stream(&self) -> Option<usize> {
        self.provider_info.stream
    }

    /// Returns the capture state, if a provider captures a graph.
    #[inline]
    pub fn capture(&self) -> Option<&Capture> {
        self.provider_info.captures_graph.then_some(&self.capture)
    }

    /// Returns the device that identifies ONNX Runtime's allocator for `device`. ONNX Runtime
    /// identifies pinned memory by the GPU's ordinal, whereas its DLPack device id is 0.
    #[inline]
    pub fn get_allocator_device(&self, device: Device) -> Result<Device> {
        if device != Device::CUDA_HOST {
            return Ok(device);
        }
        Device::from_dlpack(device.to_dlpack().0, self.provider_info.cuda_ordinal)
    }

    /// Makes the caller's stream wait for the work that is writing an input on `device`.
    #[inline]
    pub fn make_stream_wait_for_input(
        &self,
        device: Device,
        device_owner: Option<&dyn DeviceOwner>,
    ) -> Result<()> {
        let Some(stream) = self.provider_info.stream.filter(|_| device.is_cuda()) else {
            return Ok(());
        };
        if let Some(device_owner) = device_owner {
            return device_owner.make_stream_wait(stream);
        }
        // Without a producer, DLPack defines the tensor as ready on the default stream.
        let Some(cuda) = Cuda::for_device(device) else { return Ok(()) };
        // SAFETY: the default stream always exists, and the caller's stream outlives the session.
        unsafe { cuda.record_event(device, Cuda::DEFAULT_STREAM)?.make_stream_wait(stream) }
    }

    /// Copies contiguous, packed elements into `target`, which has their dtype and shape.
    pub fn copy_elements(&self, source: &Tensor, target: &mut TensorViewMut<'_>) -> Result<()> {
        // SAFETY: the caller's stream outlives the session.
        unsafe { transfer::copy_elements(source, target, self.provider_info.stream) }
    }

    /// Waits for pending work on `used_devices`, the devices of the inputs and buffers, and frees
    /// the memory of dropped tensors. `target` is the device for new allocations.
    #[inline]
    pub fn synchronize_devices(
        &self,
        used_devices: &[Device],
        target: Device,
    ) -> Result<DeviceGuard> {
        let is_cpu_only = !self.provider_info.uses_cuda && !self.provider_info.uses_webgpu;
        if is_cpu_only
            && used_devices.is_empty()
            && target.is_host()
            && self.pending_frees.nbytes() == 0
        {
            return Ok(DeviceGuard::default());
        }
        self.synchronize_active_devices(used_devices, target)
    }

    fn synchronize_active_devices(
        &self,
        used_devices: &[Device],
        target: Device,
    ) -> Result<DeviceGuard> {
        let max_pending_bytes = self.provider_info.stream.map_or(0, |_| MAX_PENDING_FREE_BYTES);
        let must_free = self.pending_frees.nbytes() > max_pending_bytes;
        let is_neither_host_nor_cuda = |device: &Device| !device.is_host() && !device.is_cuda();
        let needs_queue_lock = self.provider_info.uses_webgpu
            || (must_free && !self.provider_info.uses_cuda)
            || used_devices.iter().chain([&target]).any(is_neither_host_nor_cuda);
        let mut guard = DeviceGuard {
            needs_provider_sync: false,
            _current_device: self.provider_info.save_current_device()?,
            _queue_lock: needs_queue_lock.then(QueueLock::acquire),
        };
        let idle_devices =
            if must_free { self.pending_frees.free_allocations() } else { Vec::new() };
        for &device in used_devices.iter().filter(|device| !idle_devices.contains(device)) {
            match Cuda::for_device(device) {
                // SAFETY: the caller's stream outlives the session.
                Some(cuda) => unsafe {
                    transfer::synchronize_cuda(cuda, device, self.provider_info.stream)?
                },
                None => guard.needs_provider_sync = true,
            }
        }
        Ok(guard)
    }

    /// Creates a tensor that owns session memory, which is freed when `memory` is dropped.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw_parts`], and `memory` must be the only owner of the data.
    pub unsafe fn create_owning_tensor(
        &self,
        raw: RawTensor<'_>,
        memory: impl Send + 'static,
        session: KeepAlive,
    ) -> Result<Tensor> {
        let (parts, device, nbytes) = (raw.to_parts(), raw.device, raw.nbytes);
        let (access, copy) = (Access::Exclusive, CopyPolicy::IfNeeded);
        if device.is_host() && device != Device::CUDA_HOST {
            // SAFETY: the caller upholds this function's contract.
            return unsafe { Tensor::from_raw_parts(parts, access, (memory, session), copy) };
        }
        let allocation = DeviceAllocation { device, nbytes, _owner: Box::new(memory) };
        let owner = DeferredFree {
            allocation: Some(allocation),
            pending_frees: self.pending_frees.clone(),
            _session: session,
        };
        // SAFETY: the caller upholds this function's contract.
        let tensor = unsafe { Tensor::from_raw_parts(parts, access, owner, copy)? };
        Ok(transfer::attach_session_owner(tensor, self.provider_info.stream))
    }
}
