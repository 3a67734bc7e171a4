//! Delays freeing the device and pinned memory of the tensors that a session has returned.
//!
//! A tensor may be dropped while a consumer's kernel still reads it on an unknown stream. The
//! session's allocator would reuse that memory in the next run, so it is freed only after a device
//! synchronization.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use dlferry_bridge::{
    Device,
    internal::{Cuda, ForkSafeMutex},
};

/// Keeps a session alive while memory from one of its providers is in use.
pub(crate) type KeepAlive = Arc<dyn Send + Sync>;

/// Each allocation counts as at least this size, which bounds the number of pending allocations.
const MIN_COUNTED_BYTES: usize = 64 << 10;

/// Memory on a device, which is freed when `_owner` is dropped.
pub(super) struct DeviceAllocation {
    pub device: Device,
    pub nbytes: usize,
    pub _owner: Box<dyn Send>,
}

/// The allocations whose tensors have been dropped.
#[derive(Default)]
pub(super) struct PendingFrees {
    allocations: ForkSafeMutex<Vec<DeviceAllocation>>,
    /// The total size of `allocations`, which a run reads without taking the lock.
    nbytes: AtomicUsize,
}

impl PendingFrees {
    /// Returns the total size, which is 0 only if no allocation is pending.
    #[inline]
    pub fn nbytes(&self) -> usize {
        self.nbytes.load(SeqCst)
    }

    /// Frees the allocations, and returns the CUDA devices that were synchronized. On other
    /// devices, later work is queued after the work that still reads the memory.
    pub fn free_allocations(&self) -> Vec<Device> {
        let allocations = {
            let mut allocations = self.allocations.lock();
            self.nbytes.store(0, SeqCst);
            mem::take(&mut *allocations)
        };
        let mut idle_devices = Vec::new();
        for allocation in allocations {
            let (device, is_pinned) = (allocation.device, allocation.device == Device::CUDA_HOST);
            if !idle_devices.contains(&device)
                && let Some(cuda) =
                    Cuda::for_device(if is_pinned { Device::cuda(0) } else { device })
            {
                // A stream of any device can read pinned memory.
                let result = if is_pinned {
                    cuda.wait_for_active_devices()
                } else {
                    cuda.wait_for_device(device)
                };
                if result.is_err() {
                    self.push_allocation(allocation);
                    continue;
                }
                idle_devices.push(device);
            }
        }
        idle_devices
    }

    fn push_allocation(&self, allocation: DeviceAllocation) {
        let mut allocations = self.allocations.lock();
        self.nbytes.fetch_add(allocation.nbytes.max(MIN_COUNTED_BYTES), SeqCst);
        allocations.push(allocation);
    }
}

impl Drop for PendingFrees {
    /// Frees the pending allocations, since a borrowed session may outlive this queue.
    fn drop(&mut self) {
        if self.nbytes() > 0 {
            self.free_allocations();
        }
    }
}

/// Owns a tensor's device memory, and moves it to the [`PendingFrees`] on drop. `_session` is the
/// last field, so the session outlives the memory.
pub(super) struct DeferredFree {
    pub allocation: Option<DeviceAllocation>,
    pub pending_frees: Arc<PendingFrees>,
    pub _session: KeepAlive,
}

impl Drop for DeferredFree {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            self.pending_frees.push_allocation(allocation);
        }
    }
}
