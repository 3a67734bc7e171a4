//! Calls ONNX Runtime's `Run`, or the slower `RunWithBinding`.
#![allow(unsafe_code)]

use std::{ffi::c_char, ptr};

use dlferry_bridge::{Device, Result};
use smallvec::SmallVec;

use crate::{
    api::{Owned, OwnedValue, call, create, get_default_allocator, sys},
    cancellation::CallScope,
    device::memory_info,
};

pub(super) type List<T> = SmallVec<[T; 4]>;

/// The inputs or outputs of a run. ONNX Runtime allocates each output whose value is `None`.
pub(super) struct NamedValues {
    names: List<*const c_char>,
    pub values: List<Option<OwnedValue>>,
}

impl NamedValues {
    #[inline]
    pub fn with_capacity(capacity: usize) -> Self {
        Self { names: List::with_capacity(capacity), values: List::with_capacity(capacity) }
    }

    /// Appends `name` and `value`, and returns the new entry's index.
    #[inline]
    pub fn push_entry(&mut self, name: *const c_char, value: Option<OwnedValue>) -> usize {
        self.names.push(name);
        self.values.push(value);
        self.names.len() - 1
    }

    fn to_pointers(&self) -> List<*mut sys::OrtValue> {
        self.values.iter().map(|value| value.as_ref().map_or(ptr::null_mut(), Owned::ptr)).collect()
    }
}

/// Calls `Run`, and stores the values that ONNX Runtime allocated in `outputs`.
///
/// # Safety
/// The session, the names and the values must be valid.
#[inline]
pub(super) unsafe fn run_session(
    session: *mut sys::OrtSession,
    call: &CallScope,
    inputs: &NamedValues,
    outputs: &mut NamedValues,
) -> Result<()> {
    let feeds = inputs.to_pointers();
    let mut fetches = outputs.to_pointers();
    // SAFETY: the name and value arrays have equal lengths. ONNX Runtime replaces the null pointers
    // with values that the caller owns.
    unsafe {
        call!(Run(
            session,
            call.run_options(),
            inputs.names.as_ptr(),
            feeds.as_ptr().cast(),
            feeds.len(),
            outputs.names.as_ptr(),
            fetches.len(),
            fetches.as_mut_ptr()
        ))?;
        for (slot, pointer) in outputs.values.iter_mut().zip(fetches) {
            if slot.is_none() {
                *slot = OwnedValue::new(pointer).ok();
            }
        }
    }
    Ok(())
}

/// An `OrtIoBinding`, which is required to return outputs on a device, and to detect whether an
/// optional output was written.
pub(super) struct IoBinding {
    session: *mut sys::OrtSession,
    binding: Owned<sys::OrtIoBinding>,
}

impl IoBinding {
    /// Creates a binding for `session`. Fails if `session` has no allocator for `device`.
    ///
    /// # Safety
    /// `session` must outlive the binding.
    pub unsafe fn new(session: *mut sys::OrtSession, device: Device) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            memory_info::create_allocator(session, device)?;
            Ok(Self { session, binding: create!(CreateIoBinding(session))? })
        }
    }

    /// Synchronizes the devices of the nodes that read an input or write an output. Call this
    /// before binding inputs, since binding immediately copies an input that is on another device.
    pub fn synchronize_devices(&self) -> Result<()> {
        // SAFETY: the binding is valid.
        unsafe {
            call!(SynchronizeBoundInputs(self.binding.ptr()))?;
            call!(SynchronizeBoundOutputs(self.binding.ptr()))
        }
    }

    /// Calls `RunWithBinding`, and replaces the values of `outputs` with the results. An output
    /// without a buffer is allocated on its entry of `devices`.
    ///
    /// # Safety
    /// As for [`run_session`].
    pub unsafe fn run_session(
        self,
        call: &CallScope,
        inputs: &NamedValues,
        outputs: &mut NamedValues,
        devices: &[Device],
    ) -> Result<()> {
        let binding = self.binding.ptr();
        // SAFETY: every name and value outlives the binding. The caller owns the result array and
        // its values, which are in binding order.
        unsafe {
            for (&name, value) in inputs.names.iter().zip(inputs.to_pointers()) {
                call!(BindInput(binding, name, value))?;
            }
            for ((&name, value), &device) in outputs.names.iter().zip(&outputs.values).zip(devices)
            {
                match value {
                    Some(buffer) => call!(BindOutput(binding, name, buffer.ptr()))?,
                    None => call!(BindOutputToDevice(
                        binding,
                        name,
                        memory_info::create_info(device)?.ptr()
                    ))?,
                }
            }
            call!(RunWithBinding(self.session, call.run_options(), binding))?;
            let allocator = get_default_allocator()?;
            let (mut list, mut len) = (ptr::null_mut(), 0);
            call!(GetBoundOutputValues(binding, allocator, &mut list, &mut len))?;
            outputs.values = (0..len).map(|index| OwnedValue::new(*list.add(index)).ok()).collect();
            outputs.values.resize_with(outputs.names.len(), || None);
            call!(AllocatorFree(allocator, list.cast()))
        }
    }
}
