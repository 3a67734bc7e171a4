//! The consumer side of DLPack's Python protocol and C exchange API.
//!
//! A host tensor is imported through the C exchange API if its type supports it, because that is
//! fastest. Any other tensor is imported through `__dlpack__`. A device tensor retains the source
//! object as its [`Producer`].
#![allow(unsafe_code)]

use std::ptr;

use dlpark::ffi::DLPackExchangeAPI;
use pyo3::{prelude::*, types::PyCapsule};

use super::{
    capsules::{consume_capsule, import_managed_tensor},
    errors::{OrBufferError, make_masked_array_error},
    gil::detach_if_large,
    producer::{self, Library, Producer},
    producer_types::ProducerType,
    pytorch, request,
};
use crate::{CopyPolicy, CopyReason, Device, Tensor, device::cuda::Cuda, intern};

/// The options of an import.
#[derive(Clone, Copy, Debug)]
pub struct ImportOptions {
    /// Whether the elements may be copied.
    pub copy: CopyPolicy,
    /// The stream that must wait for pending writes to a device tensor. `None` is the default one.
    pub stream: Option<usize>,
    /// Whether the caller synchronizes the whole CUDA device before it reads the tensor, and drops
    /// the tensor afterwards. The producer then does not synchronize a stream, which is faster.
    pub waits_for_device: bool,
}

impl ImportOptions {
    /// Creates options for the default stream.
    #[inline]
    pub fn new(copy: impl Into<CopyPolicy>) -> Self {
        Self { copy: copy.into(), stream: None, waits_for_device: false }
    }
}

/// Imports a DLPack capsule or producer. Returns `None` if `object` is neither.
#[inline]
pub fn from_dlpack(object: &Bound<'_, PyAny>, import: ImportOptions) -> PyResult<Option<Tensor>> {
    if object.is_exact_instance_of::<PyCapsule>() {
        return from_capsule(object, import).map(Some);
    }
    from_producer(object, ProducerType::from_object(object)?, import)
}

#[inline]
pub(super) fn from_capsule(capsule: &Bound<'_, PyAny>, import: ImportOptions) -> PyResult<Tensor> {
    let tensor = consume_capsule(capsule, import.copy)?;
    if let Some(stream) = import.stream {
        producer::make_stream_handle_wait(capsule.py(), &tensor, stream)?;
    }
    Ok(tensor)
}

/// Imports a tensor that a dlferry Python object already wraps. The stream is synchronized again,
/// because the producer may have queued more work since the first import.
#[inline]
pub fn reimport_tensor(py: Python<'_>, tensor: &Tensor, import: ImportOptions) -> PyResult<Tensor> {
    if import.copy == CopyPolicy::Always {
        return copy_tensor(py, tensor, import.stream);
    }
    if tensor.device().is_host() {
        return Ok(tensor.clone());
    }
    if let Some(stream) = import.stream {
        producer::make_stream_handle_wait(py, tensor, stream)?;
    } else if let Some(producer) = Producer::from_tensor(tensor) {
        producer.require_memory(py)?;
    }
    Ok(tensor.clone())
}

#[inline]
pub(super) fn from_producer(
    object: &Bound<'_, PyAny>,
    producer_type: ProducerType,
    import: ImportOptions,
) -> PyResult<Option<Tensor>> {
    // PyTorch's export references the tensor, not its storage, and `Module.half()` or `set_`
    // replaces that storage. A detached alias retains the current storage, shape and strides of
    // `object`, and can be exported even if `object` requires a gradient.
    let detached;
    let (object, producer_type) = if producer_type.has_torch_dlpack {
        detached = object.call_method0(intern!(object.py(), "detach"))?;
        (&detached, ProducerType::from_object(&detached)?)
    } else {
        (object, producer_type)
    };
    if import.copy != CopyPolicy::Always {
        return import_shared_tensor(object, producer_type, import);
    }
    match import_shared_tensor(
        object,
        producer_type,
        ImportOptions { copy: CopyPolicy::IfNeeded, ..import },
    )? {
        Some(tensor) => copy_tensor(object.py(), &tensor, import.stream).map(Some),
        None => Ok(None),
    }
}

fn copy_tensor(py: Python<'_>, tensor: &Tensor, stream: Option<usize>) -> PyResult<Tensor> {
    if !tensor.device().is_host() {
        return copy_on_device(py, tensor, stream);
    }
    detach_if_large(py, tensor.nbytes(), || tensor.deep_copy()).or_buffer_error()
}

/// Copies a device tensor on the same device, synchronized with `stream` or the default stream.
pub(super) fn copy_on_device(
    py: Python<'_>,
    tensor: &Tensor,
    stream: Option<usize>,
) -> PyResult<Tensor> {
    if Cuda::for_device(tensor.device()).is_some() {
        return py.detach(|| tensor.deep_copy()).or_buffer_error();
    }
    let producer = Producer::get_unchanged_producer(py, tensor)?;
    // A separate Python object is preferred, because it can synchronize streams and be copied
    // again.
    if let Some(duplicate_object) = producer.duplicate_object(py)?
        && let Some(copy) = from_dlpack(
            &duplicate_object,
            ImportOptions { stream, ..ImportOptions::new(CopyPolicy::IfNeeded) },
        )?
        && (copy.data_ptr() != tensor.data_ptr() || copy.is_empty())
    {
        return Ok(copy);
    }
    producer.import_copy(py, stream)
}

/// Imports `object`, sharing its memory where possible. Returns `None` if `object` is not a DLPack
/// producer. `producer_type` must describe the type of `object`.
#[inline]
fn import_shared_tensor(
    object: &Bound<'_, PyAny>,
    producer_type: ProducerType,
    import: ImportOptions,
) -> PyResult<Option<Tensor>> {
    if producer_type.is_masked_array {
        return Err(make_masked_array_error());
    }
    let tensor = if let Some(api) = producer_type.exchange_api
        // SAFETY: `api` is the exchange table of the type of `object`.
        && let Some(tensor) = unsafe { from_exchange_api(object, api, import) }
    {
        tensor
    } else if !producer_type.has_dlpack && !object.hasattr(intern!(object.py(), "__dlpack__"))? {
        return Ok(None);
    } else if producer_type.is_torch_tensor && pytorch::needs_resolving(object)? {
        return import_resolved_tensor(object, import);
    } else if producer_type.has_torch_dlpack || import.stream.is_some() {
        import_with_declared_device(object, producer_type, import)?
    } else {
        import_without_declared_device(object, import)?
    };
    if producer_type.is_torch_tensor {
        if !tensor.is_empty() {
            pytorch::require_memory(object, tensor.data_ptr().addr() as u64)?;
        }
        if pytorch::is_lazy(object, tensor.dtype())? {
            return import_resolved_tensor(object, import);
        }
    }
    Ok(Some(tensor))
}

/// Calls `__dlpack__` without calling `__dlpack_device__` first. That call would take as long as
/// the import, and `stream=None` selects the default stream on every device.
#[inline]
fn import_without_declared_device(
    object: &Bound<'_, PyAny>,
    import: ImportOptions,
) -> PyResult<Tensor> {
    let response = request::export_for_default_stream(object, import.copy)?;
    let tensor = consume_capsule(&response.capsule, import.copy)?;
    if tensor.device().is_host() {
        return Ok(tensor);
    }
    let producer = Producer::new(object.clone(), Library::Other, tensor.device());
    producer.ensure_stream_order(&response)?;
    let tensor = producer.attach_to(tensor, None)?;
    reimport_tensor(object.py(), &tensor, import)
}

/// Calls `__dlpack_device__` first, because the arguments of `__dlpack__` depend on the device.
#[cold]
fn import_with_declared_device(
    object: &Bound<'_, PyAny>,
    producer_type: ProducerType,
    import: ImportOptions,
) -> PyResult<Tensor> {
    let device = match get_declared_device(object) {
        Some(device) if !device.is_host() => device,
        _ => return import_without_declared_device(object, import),
    };
    let library = if producer_type.has_torch_dlpack { Library::PyTorch } else { Library::Other };
    Producer::new(object.clone(), library, device).import_tensor(
        object.py(),
        import.copy,
        import.stream,
    )
}

/// Returns the device that `__dlpack_device__` reports, or `None` if that method is missing or
/// fails. `None` does not imply the CPU: an import then reads the device from the exported capsule.
pub fn get_declared_device(object: &Bound<'_, PyAny>) -> Option<Device> {
    let result = object.call_method0(intern!(object.py(), "__dlpack_device__")).ok()?;
    let (device_type, device_id) = result.extract().ok()?;
    Device::from_dlpack(device_type, device_id).ok()
}

/// Makes PyTorch materialize a lazy conjugation or negation, and imports the resulting copy.
#[cold]
fn import_resolved_tensor(
    object: &Bound<'_, PyAny>,
    import: ImportOptions,
) -> PyResult<Option<Tensor>> {
    import.copy.must_copy(Some(CopyReason::Lazy)).or_buffer_error()?;
    let resolved = object.call_method0("resolve_conj")?.call_method0("resolve_neg")?;
    import_shared_tensor(&resolved, ProducerType::from_object(&resolved)?, import)
}

/// Imports through the C exchange API, which does not synchronize. Returns `None`, for a retry with
/// `__dlpack__`, after a failure and for a device tensor that the caller does not wait for.
///
/// # Safety
/// `api` must be the table of the type of `object`.
#[inline]
unsafe fn from_exchange_api(
    object: &Bound<'_, PyAny>,
    api: &DLPackExchangeAPI,
    import: ImportOptions,
) -> Option<Tensor> {
    let export = api.managed_tensor_from_py_object_no_sync?;
    let mut managed = ptr::null_mut();
    // SAFETY: `export` belongs to the type of `object`, and on success transfers ownership of
    // `managed`.
    let tensor = unsafe {
        if export(object.as_ptr().cast(), &mut managed) != 0 {
            drop(PyErr::take(object.py()));
            return None;
        }
        import_managed_tensor(object.py(), managed, import.copy).ok()?
    };
    let device = tensor.device();
    let is_synchronized =
        device.is_host() || (import.waits_for_device && Cuda::for_device(device).is_some());
    is_synchronized.then_some(tensor)
}
