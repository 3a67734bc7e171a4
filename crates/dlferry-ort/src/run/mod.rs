//! Executes one request, and detects aliasing between its inputs and outputs.
//!
//! A run binds the inputs, plans the outputs, calls ONNX Runtime, and takes ownership of the
//! results. Each step is linear in the number of inputs and outputs.
#![allow(unsafe_code)]

mod binder;
pub(crate) mod config;
mod containers;
mod feeds;
mod fetches;
pub(crate) mod flatten;
mod invoke;
pub(crate) mod outputs;
pub(crate) mod request;

use std::sync::{Arc, Mutex, PoisonError, atomic::AtomicU8};

use binder::InputBinder;
use dlferry_bridge::{CopyPolicy, Device, Error, Result, TensorViewMut, error};
use feeds::Feeds;
use fetches::Fetches;

use crate::{
    Outputs, Request,
    cancellation::{self, CallScope, Deadline},
    custom_op,
    device::allocate::SessionRef,
    session::signature::Signature,
    value::extract::Extractor,
};

/// Registers the timeout and cancel tokens of `request`, and runs `request` on `session`.
///
/// # Safety
/// `session` must be valid, and safe to run while `run_lock` is held, or concurrently if there is
/// no lock. `signature` must belong to `session`, whose `keep_alive` must return its owner.
pub(crate) unsafe fn run_request(
    session: SessionRef<'_>,
    signature: &Arc<Signature>,
    run_lock: Option<&Mutex<()>>,
    request: &mut Request<'_>,
) -> Result<Outputs> {
    static RUN_COUNT: AtomicU8 = AtomicU8::new(0);
    let mut call = CallScope::enter()?;
    if !request.config.is_empty() {
        config::add_entries(&mut call, &request.config)?;
    }
    let _deadline = match request.timeout {
        Some(timeout) => Deadline::start_timer(timeout, &call)?,
        None => None,
    };
    let tokens = std::mem::take(&mut request.tokens);
    let _registrations: Vec<_> = tokens.iter().map(|token| token.register_call(&call)).collect();
    let _lock = run_lock.map(|lock| lock.lock().unwrap_or_else(PoisonError::into_inner));
    // SAFETY: the caller upholds this function's contract.
    let outputs = unsafe { execute_request(&call, session, signature, request) };
    cancellation::register_exit_handler(&RUN_COUNT);
    outputs
}

/// # Safety
/// As for [`run_request`], and `run_lock` must be held.
unsafe fn execute_request(
    call: &CallScope,
    session: SessionRef<'_>,
    signature: &Arc<Signature>,
    request: &mut Request<'_>,
) -> Result<Outputs> {
    // A captured graph would read the address of the first run's copy, which that run frees.
    let is_captured = session.devices.capture().is_some();
    let input_copy = if is_captured { CopyPolicy::Never } else { request.copy };
    // SAFETY: the values that `binder` creates are declared after it, and so are dropped before it.
    let mut binder = unsafe { InputBinder::new(session, input_copy) };
    binder.borrowed_ranges.reserve_ranges(request.inputs.len() + request.buffers.len());
    let mut feeds = Feeds::new(signature);
    for (index_hint, (name, input)) in request.inputs.iter().enumerate() {
        feeds.add_input(name, index_hint, &input.0, &mut binder).map_err(|error| {
            if is_captured { error.context("the provider captures a graph") } else { error }
        })?;
    }
    binder.copy = request.copy;
    let mut fetches = Fetches::new(signature);
    for buffer in &mut request.buffers {
        let in_place_input = match buffer.input {
            Some(name) => Some(feeds.add_in_place_input(name, &mut buffer.view)?),
            None => None,
        };
        fetches.add_buffer(buffer, in_place_input, &mut binder)?;
        if !request.are_buffers_ordered {
            session.devices.make_stream_wait_for_input(buffer.view.device(), None)?;
        }
    }
    feeds.check_required_inputs()?;
    fetches.mark_copied_outputs(&feeds, request.copy)?;
    fetches.add_returned_outputs(request.outputs.as_deref(), request.includes_buffered_outputs)?;
    if let Some(capture) = session.devices.capture() {
        capture.check_request(request, fetches.has_returned_outputs())?;
        // SAFETY: the session is valid, and outlives the capture that owns these tensors.
        let allocate_buffer = |buffer: &TensorViewMut<'_>| unsafe {
            let session = SessionRef { keep_alive: &|| Arc::new(()), ..session };
            session.allocate_tensor(buffer.dtype(), buffer.shape(), buffer.device())
        };
        fetches.bind_scratch_buffers(
            capture,
            &request.buffers,
            &feeds,
            &mut binder,
            allocate_buffer,
        )?;
    }
    binder.borrowed_ranges.sort_ranges();
    if !request.buffers.is_empty()
        && let Some(output_index) = binder.borrowed_ranges.find_overlapping_output()
    {
        let error = error!(
            InvalidArgument,
            "the buffer overlaps an input or another buffer; expected disjoint memory"
        );
        return Err(signature.outputs.add_error_context(output_index, error));
    }
    call.check_cancellation()?;

    let device = session.devices.get_allocator_device(request.device.unwrap_or(Device::CPU))?;
    let device_guard = session.devices.synchronize_devices(&binder.used_devices, device)?;
    // SAFETY: the session, the names and the values are valid, and there is one value per name.
    let result = unsafe {
        if device_guard.needs_provider_sync || fetches.needs_binding(device) {
            let output_devices = fetches.get_output_devices(device);
            let binding = invoke::IoBinding::new(session.ptr, device)?;
            if device_guard.needs_provider_sync {
                binding.synchronize_devices()?;
            }
            binding.run_session(call, &feeds.named, &mut fetches.named, &output_devices)
        } else {
            invoke::run_session(session.ptr, call, &feeds.named, &mut fetches.named)
        }
    };
    result.map_err(|error| find_root_cause(error, call))?;

    // The inputs' values are released first, so that the outputs can reuse their heap blocks.
    drop(feeds);
    let extractor = Extractor {
        borrowed_ranges: &binder.borrowed_ranges,
        copy: request.copy,
        shares_inputs: request.copy == CopyPolicy::Never,
        session,
    };
    // SAFETY: every range that the run borrowed is in `borrowed_ranges`.
    unsafe {
        // The returned outputs are extracted before any buffer is filled, since an output may alias
        // the previous contents of an in-place buffer.
        let outputs = fetches.take_returned_outputs(&extractor, request.returns_zip_map_scores)?;
        fetches.fill_buffers(&mut request.buffers, &extractor)?;
        Ok(outputs)
    }
}

/// Returns the most specific error for a failed run: a custom kernel's error, the cancellation
/// reason, or else `error`.
fn find_root_cause(error: Error, call: &CallScope) -> Error {
    custom_op::take_kernel_error(&error)
        .or_else(|| call.check_cancellation().err())
        .unwrap_or(error)
}
