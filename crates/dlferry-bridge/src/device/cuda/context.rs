//! The initialized driver: contexts, synchronization, events, allocation and plain copies.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_uint, c_void},
    num::NonZeroUsize,
    ptr,
    sync::Mutex,
};

use libloading::Library;
use once_cell::race::{OnceBox, OnceNonZeroUsize};

use super::driver::{self, Address, Driver, Handle, find_loaded_library, get_output};
use crate::{Device, Result, bail, error};

const EVENT_DISABLE_TIMING: c_uint = 2;
const MEM_ATTACH_GLOBAL: c_uint = 1;
const POINTER_ATTRIBUTE_CONTEXT: c_int = 1;
const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;

static CUDA: OnceBox<Cuda> = OnceBox::new();

/// The initialized CUDA driver.
pub struct Cuda {
    pub(super) driver: Driver,
    devices: Vec<DeviceState>,
}

/// The resources of one device. Each is created on first use and lives as long as the process.
#[derive(Default)]
pub(super) struct DeviceState {
    handle: c_int,
    context: OnceNonZeroUsize,
    pub gather_kernel: OnceNonZeroUsize,
    /// A pair of buffers for each thread of a transfer. One transfer at a time holds the lock, and
    /// leaves no copy pending.
    pub staging_buffers: Mutex<Vec<[StagingBuffer; 2]>>,
}

/// Initialized pinned memory for one chunk of a transfer, and the stream that copies it.
pub(super) struct StagingBuffer {
    pub data: *mut u8,
    pub stream: Handle,
}

// SAFETY: the memory is accessed only under the `staging_buffers` lock, by one thread per buffer.
unsafe impl Send for StagingBuffer {}

impl Cuda {
    /// The handle of the legacy default stream, which all threads share.
    pub const DEFAULT_STREAM: usize = 1;

    /// Returns the driver if `device` is a CUDA device and the process has loaded a working driver.
    pub fn for_device(device: Device) -> Option<&'static Self> {
        if !device.is_cuda() {
            return None;
        }
        CUDA.get().or_else(|| Self::from_library(find_loaded_library(driver::LIBRARY_NAME)?).ok())
    }

    /// Returns the driver, loading it if the process has not.
    pub fn load() -> Result<&'static Self> {
        if let Some(cuda) = CUDA.get() {
            return Ok(cuda);
        }
        // SAFETY: this is the system's driver library.
        let library = unsafe { Library::new(driver::LIBRARY_NAME) }.map_err(|cause| {
            error!(Device, "the CUDA driver {} could not be loaded", driver::LIBRARY_NAME)
                .with_source(cause)
        })?;
        Self::from_library(library)
    }

    fn from_library(library: Library) -> Result<&'static Self> {
        let driver = Driver::from_library(library)?;
        // SAFETY: the only pointers are valid out-pointers.
        let devices = unsafe {
            driver.cuInit(0)?;
            (0..get_output(|count| driver.cuDeviceGetCount(count))?)
                .map(|ordinal| {
                    let handle = get_output(|handle| driver.cuDeviceGet(handle, ordinal))?;
                    Ok(DeviceState { handle, ..DeviceState::default() })
                })
                .collect::<Result<_>>()?
        };
        Ok(CUDA.get_or_init(|| Box::new(Self { driver, devices })))
    }

    /// Waits for the pending work of every stream of `device`.
    pub fn wait_for_device(&self, device: Device) -> Result<()> {
        // SAFETY: the call has no arguments.
        self.with_context(device, || unsafe { self.driver.cuCtxSynchronize() })
    }

    /// Waits for every device whose primary context the process has created.
    pub fn wait_for_active_devices(&self) -> Result<()> {
        for device in (0..self.devices.len() as u16).map(Device::cuda) {
            if self.is_active(device)? {
                self.wait_for_device(device)?;
            }
        }
        Ok(())
    }

    /// Waits for the pending work of the default stream of `device`.
    pub fn wait_for_default_stream(&self, device: Device) -> Result<()> {
        // SAFETY: the default stream always exists.
        unsafe { self.wait_for_stream(device, Self::DEFAULT_STREAM) }
    }

    /// Waits for the pending work of one stream of `device`.
    ///
    /// # Safety
    /// `stream` must be the handle of a live stream or of a default stream.
    pub unsafe fn wait_for_stream(&self, device: Device, stream: usize) -> Result<()> {
        // SAFETY: the caller upholds this function's contract.
        self.with_context(device, || unsafe { self.driver.cuStreamSynchronize(stream) })
    }

    /// Copies `nbytes` after the pending work of `stream`, and waits for the copy. `source` and
    /// `target` may be host pointers.
    ///
    /// # Safety
    /// `nbytes` must be readable at `source` and writable at `target`, without overlap. `stream`
    /// must be as for [`wait_for_stream`](Self::wait_for_stream).
    pub unsafe fn copy_bytes(
        &self,
        device: Device,
        source: *const c_void,
        target: *mut c_void,
        nbytes: usize,
        stream: usize,
    ) -> Result<()> {
        // The pointer of an empty tensor may be null or dangling.
        if nbytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller upholds this function's contract.
        self.with_context(device, || unsafe {
            self.driver.cuMemcpyAsync(to_address(target), to_address(source), nbytes, stream)?;
            self.driver.cuStreamSynchronize(stream)
        })
    }

    /// Records an event after the work that is queued on `stream`.
    ///
    /// # Safety
    /// As for [`wait_for_stream`](Self::wait_for_stream).
    pub unsafe fn record_event(&'static self, device: Device, stream: usize) -> Result<Event> {
        // SAFETY: the event is created before use, and the caller guarantees that `stream` is
        // valid.
        self.with_context(device, || unsafe {
            let handle =
                get_output(|event| self.driver.cuEventCreate(event, EVENT_DISABLE_TIMING))?;
            let event = Event { cuda: self, device, handle };
            self.driver.cuEventRecord(handle, stream)?;
            Ok(event)
        })
    }

    /// Allocates `nbytes` of uninitialized memory on `device`, which may be a managed device.
    pub(crate) fn allocate_memory(
        &'static self,
        device: Device,
        nbytes: usize,
    ) -> Result<DeviceMemory> {
        let is_managed = device.to_dlpack().0 != Device::cuda(0).to_dlpack().0;
        // SAFETY: the only pointer is a valid out-pointer.
        let address = self.with_context(device, || unsafe {
            get_output(|address| match is_managed {
                true => self.driver.cuMemAllocManaged(address, nbytes.max(1), MEM_ATTACH_GLOBAL),
                false => self.driver.cuMemAlloc_v2(address, nbytes.max(1)),
            })
            .map_err(|error| error.context(format_args!("allocating {nbytes} bytes")))
        })?;
        Ok(DeviceMemory { cuda: self, device, address })
    }

    /// Returns the device whose memory contains `address`.
    pub fn get_pointer_device(&self, address: usize) -> Result<Device> {
        // SAFETY: the driver validates the address, and each out-pointer has its attribute's type.
        let (ordinal, context) = unsafe {
            let get_attribute = |attribute, value: *mut c_void| {
                self.driver.cuPointerGetAttribute(value, attribute, address as Address)
            };
            let (mut ordinal, mut context): (c_int, Handle) = (0, 0);
            get_attribute(POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut ordinal).cast())?;
            get_attribute(POINTER_ATTRIBUTE_CONTEXT, (&raw mut context).cast())?;
            (ordinal, context)
        };
        let device = Device::cuda(ordinal as u16);
        // Memory from a stream-ordered pool belongs to no context.
        if context != 0 && context != self.get_primary_context(device)? {
            bail!(
                Device,
                "expected memory of the primary context of {device}, got memory of another context \
                 ({context:#x})"
            );
        }
        Ok(device)
    }

    /// Returns a guard that restores this thread's current device when it is dropped.
    pub fn keep_current_device(&self) -> Result<CurrentDevice<'_>> {
        Ok(CurrentDevice { cuda: self, context: self.get_current_context()? })
    }

    /// Runs `work` with the primary context of `device` as this thread's current context.
    pub(super) fn with_context<T>(
        &self,
        device: Device,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let run_in_context = || {
            let (previous, primary) =
                (self.get_current_context()?, self.get_primary_context(device)?);
            if previous == primary {
                return work();
            }
            // SAFETY: the primary context is retained, and the previous one is live or null.
            unsafe {
                self.driver.cuCtxSetCurrent(primary)?;
                let result = work();
                self.driver.cuCtxSetCurrent(previous).and(result)
            }
        };
        run_in_context().map_err(|error| error.context(device))
    }

    pub(super) fn get_state(&self, device: Device) -> Result<&DeviceState> {
        let (count, (_, ordinal)) = (self.devices.len(), device.to_dlpack());
        let state = self.devices.get(ordinal as usize);
        state
            .ok_or_else(|| error!(Device, "expected a device ordinal below {count}, got {ordinal}"))
    }

    fn get_primary_context(&self, device: Device) -> Result<Handle> {
        let state = self.get_state(device)?;
        // SAFETY: the only pointer is a valid out-pointer.
        get_or_create_handle(&state.context, |context| unsafe {
            self.driver.cuDevicePrimaryCtxRetain(context, state.handle)
        })
    }

    fn get_current_context(&self) -> Result<Handle> {
        // SAFETY: the only pointer is a valid out-pointer.
        get_output(|context| unsafe { self.driver.cuCtxGetCurrent(context) })
    }

    /// Returns the primary context of device 0, which the CUDA runtime selects for a thread that
    /// has no context. Returns null if that context does not exist yet, since creating it allocates
    /// hundreds of megabytes of device memory.
    fn get_default_context(&self) -> Result<Handle> {
        let device = Device::cuda(0);
        if self.is_active(device)? { self.get_primary_context(device) } else { Ok(0) }
    }

    /// Returns whether the process has created the primary context of `device`.
    fn is_active(&self, device: Device) -> Result<bool> {
        let (handle, mut flags) = (self.get_state(device)?.handle, 0);
        // SAFETY: the only pointers are valid out-pointers.
        let is_active = get_output(|is_active| unsafe {
            self.driver.cuDevicePrimaryCtxGetState(handle, &mut flags, is_active)
        })?;
        Ok(is_active != 0)
    }
}

/// Returns the handle in `cell`, which `create` initializes on first use.
pub(super) fn get_or_create_handle(
    cell: &OnceNonZeroUsize,
    create: impl FnOnce(&mut Handle) -> Result<()>,
) -> Result<Handle> {
    let handle = cell.get_or_try_init(|| {
        NonZeroUsize::new(get_output(create)?)
            .ok_or_else(|| error!(Device, "the CUDA driver returned a null handle: expected a valid handle after a successful call"))
    })?;
    Ok(handle.get())
}

pub(super) fn to_address<T>(pointer: *const T) -> Address {
    pointer.expose_provenance() as Address
}

/// Device memory that dlferry allocated.
pub(crate) struct DeviceMemory {
    cuda: &'static Cuda,
    device: Device,
    pub(super) address: Address,
}

impl DeviceMemory {
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

impl Drop for DeviceMemory {
    /// Waits for the device first, since a consumer's kernel on any stream may still read the
    /// memory.
    fn drop(&mut self) {
        let driver = &self.cuda.driver;
        // SAFETY: `self` owns the allocation, and frees it once. A failure cannot be reported.
        let _ = self.cuda.with_context(self.device, || unsafe {
            driver.cuCtxSynchronize()?;
            driver.cuMemFree_v2(self.address)
        });
    }
}

/// A CUDA event: the work that was queued on a stream when the event was recorded.
pub struct Event {
    cuda: &'static Cuda,
    device: Device,
    handle: Handle,
}

impl Event {
    /// Makes `stream` wait for the event, without blocking the caller.
    ///
    /// # Safety
    /// As for [`Cuda::wait_for_stream`].
    pub unsafe fn make_stream_wait(&self, stream: usize) -> Result<()> {
        // SAFETY: the event is live, and the caller guarantees that `stream` is valid.
        self.cuda.with_context(self.device, || unsafe {
            self.cuda.driver.cuStreamWaitEvent(stream, self.handle, 0)
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and CUDA defers its destruction while a stream waits for
        // it.
        let destroy = || unsafe { self.cuda.driver.cuEventDestroy_v2(self.handle) };
        let _ = self.cuda.with_context(self.device, destroy);
    }
}

/// A guard that restores the thread's current device on drop. See [`Cuda::keep_current_device`].
pub struct CurrentDevice<'a> {
    cuda: &'a Cuda,
    context: Handle,
}

impl Drop for CurrentDevice<'_> {
    fn drop(&mut self) {
        let context = match self.context {
            0 => self.cuda.get_default_context().unwrap_or(0),
            context => context,
        };
        if context != 0 {
            // SAFETY: the context is retained, or was current when the guard was created.
            let _ = unsafe { self.cuda.driver.cuCtxSetCurrent(context) };
        }
    }
}
