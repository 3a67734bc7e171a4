//! Copies between the host and a session's device, outside a run.
#![allow(unsafe_code)]

use std::ptr;

use dlferry_bridge::{
    CopyPolicy, Device, Result, Tensor, TensorViewMut,
    internal::{Cuda, DeviceOwner, attach_device_owner},
};

use super::queue_lock::QueueLock;
use crate::{
    Runtime, api::call, cancellation::CallScope, runtime::plugins, value::borrow::borrow_as_value,
};

/// The [`DeviceOwner`] of a session's device memory. A run returns only after its outputs are
/// written, so no stream has to wait for the run, but a consumer may have written to the memory
/// since.
struct SessionMemory {
    /// The caller's stream, if the session has one.
    stream: Option<usize>,
}

/// Attaches a [`SessionMemory`] to a device `tensor`, so that it can be copied to the host.
pub(crate) fn attach_session_owner(tensor: Tensor, stream: Option<usize>) -> Tensor {
    if tensor.device().is_host() {
        tensor
    } else {
        attach_device_owner(tensor, SessionMemory { stream })
    }
}

/// Synchronizes `stream` if there is one, and otherwise the whole `device`.
///
/// # Safety
/// `stream` must be the handle of a valid CUDA stream, if it is `Some`.
pub(super) unsafe fn synchronize_cuda(
    cuda: &Cuda,
    device: Device,
    stream: Option<usize>,
) -> Result<()> {
    match stream {
        // SAFETY: the caller upholds this function's contract.
        Some(stream) => unsafe { cuda.wait_for_stream(device, stream) },
        None => cuda.wait_for_device(device),
    }
}

impl DeviceOwner for SessionMemory {
    fn copy_to_host(&self, tensor: &Tensor) -> Result<Option<Tensor>> {
        let mut host = Tensor::zeros(tensor.dtype(), tensor.shape())?;
        // SAFETY: no stream handle is passed.
        unsafe { copy_elements(tensor, &mut host.view_mut(CopyPolicy::Never)?, None)? };
        Ok(Some(host))
    }

    fn wait_for_writes(&self, cuda: &Cuda, device: Device) -> Result<()> {
        // SAFETY: the caller's stream outlives the session and its outputs.
        unsafe { synchronize_cuda(cuda, device, self.stream) }
    }
}

/// Calls [`Tensor::to_host`] for a tensor that was imported from C, and so has no [`DeviceOwner`].
/// Non-CUDA memory is copied through ONNX Runtime if a plugin is registered.
pub fn copy_imported_to_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_host().or_else(|error| {
        let may_be_plugin_memory = !tensor.device().is_cuda() && plugins::has_registered_plugin();
        if may_be_plugin_memory && tensor.is_contiguous() && !tensor.is_padded() {
            return attach_session_owner(tensor.clone(), None).to_host();
        }
        Err(error)
    })
}

/// Copies the contiguous, packed `source` into `target`, which has the same size in bytes, after
/// the pending work on their devices.
///
/// # Safety
/// Nothing else may access `target` during the call, except through `source`.
pub unsafe fn overwrite_elements(source: &Tensor, target: &Tensor) -> Result<()> {
    let devices = [source.device(), target.device()];
    for device in devices {
        Cuda::for_device(device).map_or(Ok(()), |cuda| cuda.wait_for_device(device))?;
    }
    let distance = source.data_ptr().addr().abs_diff(target.data_ptr().addr());
    let copy;
    let source = if devices[0] == devices[1] && distance < source.nbytes() {
        copy = source.to_host()?.deep_copy()?;
        &copy
    } else {
        source
    };
    // SAFETY: the caller upholds this function's contract, and no stream handle is passed.
    unsafe { copy_elements(source, &mut target.foreign_view_mut()?, None) }
}

/// Copies the contiguous, packed `source` into `target`, which has the same dtype and shape. CUDA
/// copies on `stream`, or else on the default stream.
///
/// # Safety
/// As for [`synchronize_cuda`].
pub(super) unsafe fn copy_elements(
    source: &Tensor,
    target: &mut TensorViewMut<'_>,
    stream: Option<usize>,
) -> Result<()> {
    assert!(source.is_contiguous() && source.nbytes() == target.nbytes());
    let (from, to) = (source.device(), target.device());
    if source.is_empty() {
        return Ok(());
    }
    if from.is_host() && to.is_host() {
        target.as_bytes_mut()?.copy_from_slice(source.as_bytes()?);
        return Ok(());
    }
    let device = if from.is_host() { to } else { from };
    let result = match Cuda::for_device(device) {
        // SAFETY: both have `source.nbytes()` bytes, and `target` is borrowed exclusively.
        Some(cuda) => unsafe {
            let stream = stream.unwrap_or(Cuda::DEFAULT_STREAM);
            cuda.copy_bytes(
                device,
                source.data_ptr(),
                target.data_ptr().cast_mut(),
                source.nbytes(),
                stream,
            )
        },
        None => copy_with_provider(source, target),
    };
    result.map_err(|error| error.context(format_args!("copying from {from} to {to}")))
}

/// Copies with ONNX Runtime's `CopyTensors`, which dispatches to the plugin provider of the memory.
fn copy_with_provider(source: &Tensor, target: &mut TensorViewMut<'_>) -> Result<()> {
    let env = Runtime::get()?.as_env_ptr().cast_mut();
    let _call = CallScope::enter()?;
    let _queue_lock = QueueLock::acquire();
    // SAFETY: both values are dropped before their memory, and the call blocks without a stream.
    unsafe {
        let (source, target) = (borrow_as_value!(source)?, borrow_as_value!(target)?);
        let (source, mut target) = (source.ptr().cast_const(), target.ptr().cast_const());
        call!(CopyTensors(env, &source, &mut target, ptr::null_mut(), 1))
    }
}
