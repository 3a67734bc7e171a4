//! The Python object that exported a device tensor, acting as that tensor's [`DeviceOwner`].
//!
//! Only the producer tracks the pending writes to the tensor, and it can copy the tensor on any
//! kind of device. Both operations go through `__dlpack__`: a call with `stream` makes that stream
//! wait for the pending work, and a call with `copy=True` makes a copy.
//!
//! Python code may modify the object after the import, so before each copy it is exported again and
//! compared with the tensor.
#![allow(unsafe_code)]

use std::{
    any::Any,
    mem::ManuallyDrop,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use pyo3::{IntoPyObjectExt, exceptions::PyBufferError, prelude::*, types::PyDict};

use super::{
    capsules::consume_capsule,
    errors::{OrBufferError, from_exception, get_type_name, to_buffer_error, with_saved_exception},
    gil::{LARGE_COPY_BYTES, detach_if_large},
    pytorch, request,
    shutdown::CallGuard,
};
use crate::{
    CopyPolicy, Device, Error, ErrorKind, Result, Tensor, bail,
    device::cuda::{Cuda, Event},
    device::owner::{DeviceOwner, attach_device_owner, get_device_owner},
    error,
};

/// The library that implements an object's `__dlpack__`. PyTorch needs several workarounds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Library {
    PyTorch,
    Other,
}

pub(super) struct Producer {
    object: ManuallyDrop<Py<PyAny>>,
    library: Library,
    device: Device,
    /// Whether the tensor is a copy that `object` made. `object` can then synchronize a stream with
    /// that copy, but its values may differ from the tensor's.
    is_copy_source: bool,
    /// An event recorded after the writes that were pending at the import. On a later call the
    /// producer may have a different current stream, which is not ordered after those writes.
    import_event: Option<Event>,
    /// The stream that the last import synchronized, or 0. The next run on that stream skips the
    /// synchronization, which would take the GIL. Later runs do not.
    synchronized_stream: AtomicUsize,
    /// PyTorch's `data_ptr` at the import. Other producers' capsules keep the memory alive, but
    /// PyTorch's references only a storage, which `resize_` can reallocate.
    pytorch_address: Option<usize>,
}

impl Producer {
    pub fn new(object: Bound<'_, PyAny>, library: Library, device: Device) -> Self {
        Self {
            object: ManuallyDrop::new(object.unbind()),
            library,
            device,
            is_copy_source: false,
            import_event: None,
            synchronized_stream: AtomicUsize::new(0),
            pytorch_address: None,
        }
    }

    /// Returns the producer of `tensor` or, for a view, of its base tensor.
    pub fn from_tensor(tensor: &Tensor) -> Option<&Self> {
        let (device_owner, _) = get_device_owner(tensor)?;
        (device_owner as &dyn Any).downcast_ref()
    }

    /// Imports the object's tensor for `stream`, with `self` as its device owner.
    pub fn import_tensor(
        mut self,
        py: Python<'_>,
        copy: CopyPolicy,
        stream: Option<usize>,
    ) -> PyResult<Tensor> {
        let argument = self.make_stream_argument(py, stream)?;
        let capsule = self.export_capsule(&argument, copy)?;
        if self.library == Library::PyTorch {
            self.pytorch_address = pytorch::get_data_ptr(self.object.bind(py))?;
        }
        self.attach_to(consume_capsule(&capsule, copy)?, stream)
    }

    /// Imports a copy that `__dlpack__` makes on the same device, synchronized with `stream`.
    pub fn import_copy(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<Tensor> {
        let capsule = self.export_copy(
            &self.make_stream_argument(py, stream)?,
            Some(request::VERSION),
            None,
        )?;
        let mut device_owner = Self::new(self.object.bind(py).clone(), self.library, self.device);
        device_owner.is_copy_source = true;
        device_owner.attach_to(consume_capsule(&capsule, CopyPolicy::IfNeeded)?, stream)
    }

    /// Makes `self` the device owner of `tensor`, which the object has just exported for `stream`.
    pub fn attach_to(mut self, tensor: Tensor, stream: Option<usize>) -> PyResult<Tensor> {
        self.import_event = record_event(self.device, stream)?;
        self.synchronized_stream = AtomicUsize::new(stream.unwrap_or(0));
        Ok(attach_device_owner(tensor, self))
    }

    /// Returns an error if the imported memory has been freed.
    pub fn require_memory(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(imported_address) = self.pytorch_address
            && pytorch::get_data_ptr(self.object.bind(py))? != Some(imported_address)
        {
            return Err(to_buffer_error(error!(
                Device,
                "PyTorch has moved or freed this tensor's memory on {}", self.device
            )));
        }
        Ok(())
    }

    /// Makes `stream` wait for pending writes to the tensor.
    fn order_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        self.require_memory(stream.py())?;
        self.export_capsule(stream, CopyPolicy::IfNeeded)?;
        wait_for_event(stream, self.import_event.as_ref())
    }

    /// Calls [`Self::order_stream`] with the stream handle `stream`.
    fn order_stream_handle(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.order_stream(&self.make_stream_argument(py, Some(stream))?)
    }

    /// Returns the `stream` argument for `__dlpack__`. Only CUDA and ROCm have stream handles, so
    /// it is None on other devices.
    fn make_stream_argument<'py>(
        &self,
        py: Python<'py>,
        stream: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let has_streams = self.device.default_stream().is_some();
        let handle = if has_streams { stream } else { None };
        handle.into_bound_py_any(py)
    }

    /// Exports the object's current tensor. In the DLPack protocol, this call also makes `stream`
    /// wait for pending writes.
    fn export_capsule<'py>(
        &self,
        stream: &Bound<'py, PyAny>,
        copy: CopyPolicy,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = stream.py();
        // Older PyTorch versions do not synchronize for None, so pass the default stream's id.
        let stream = if stream.is_none() && self.library == Library::PyTorch {
            &self.device.default_stream().into_bound_py_any(py)?
        } else {
            stream
        };
        let response = self
            .with_current_device(py, |object| request::export_for_stream(object, stream, copy))?;
        self.ensure_stream_order(&response)?;
        Ok(response.capsule)
    }

    /// Synchronizes the whole device if `__dlpack__` did not accept `stream`. Only CUDA devices can
    /// be synchronized, so this is an error on any other device that has streams.
    pub fn ensure_stream_order(&self, response: &request::ExportResponse<'_>) -> PyResult<()> {
        let (py, device) = (response.capsule.py(), self.device);
        if response.accepted_stream || device.default_stream().is_none() {
            return Ok(());
        }
        match Cuda::for_device(device) {
            Some(cuda) => py.detach(|| cuda.wait_for_device(device)).or_buffer_error(),
            None => Err(to_buffer_error(error!(
                Device,
                "{}.__dlpack__ takes no stream, so writes on {device} cannot be synchronized",
                get_type_name(self.object.bind(py))
            ))),
        }
    }

    /// Exports a copy on `device`, by default the object's device, synchronized with `stream`.
    pub fn export_copy<'py>(
        &self,
        stream: &Bound<'py, PyAny>,
        max_version: Option<(u32, u32)>,
        device: Option<Device>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let arguments = PyDict::new(stream.py());
        arguments.set_item("max_version", max_version)?;
        arguments.set_item("dl_device", device.map(Device::to_dlpack))?;
        arguments.set_item("copy", true)?;
        let response = self.with_current_device(stream.py(), |object| {
            request::export_with_arguments(object, stream, &arguments)
        })?;
        self.ensure_stream_order(&response)?;
        Ok(response.capsule)
    }

    fn with_current_device<'py, T>(
        &self,
        py: Python<'py>,
        operation: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>,
    ) -> PyResult<T> {
        let object = self.object.bind(py);
        if self.library == Library::PyTorch {
            pytorch::with_current_device(py, self.device, || operation(object))
        } else {
            operation(object)
        }
    }

    /// Imports the object's current tensor. Returns `None` if it can no longer be exported.
    fn import_current_tensor(&self, py: Python<'_>) -> PyResult<Option<Tensor>> {
        match self.export_capsule(&py.None().into_bound(py), CopyPolicy::IfNeeded) {
            Ok(capsule) => consume_capsule(&capsule, CopyPolicy::IfNeeded).map(Some),
            // JAX raises BufferError for an array that has been deleted or donated.
            Err(error) if error.is_instance_of::<PyBufferError>(py) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns whether the object still has the shape and memory of `base`.
    fn is_unchanged(&self, py: Python<'_>, base: &Tensor) -> PyResult<bool> {
        if self.is_copy_source {
            return Ok(false);
        }
        self.require_memory(py)?;
        let Some(current) = self.import_current_tensor(py)? else { return Ok(false) };
        Ok(current.device() == base.device()
            && current.shape() == base.shape()
            && current.covers_tensor(base))
    }

    /// Returns the producer of `tensor`, or an error unless the object still has exactly the shape
    /// and memory of `tensor`, so that copying the object copies the tensor.
    pub fn get_unchanged_producer<'a>(py: Python<'_>, tensor: &'a Tensor) -> PyResult<&'a Self> {
        let device = tensor.device();
        let (Some(producer), Some((_, base))) =
            (Self::from_tensor(tensor), get_device_owner(tensor))
        else {
            return Err(to_buffer_error(error!(
                Device,
                "cannot copy a tensor on {device} that has no producer object"
            )));
        };
        if tensor.shape() != base.shape() || !tensor.covers_tensor(base) {
            return Err(to_buffer_error(error!(
                Device,
                "a view of data on {device} cannot be copied: create the view in the source library"
            )));
        }
        if !producer.is_unchanged(py, base)? {
            return Err(to_buffer_error(error!(
                Device,
                "cannot copy a tensor on {device}: its producer object was modified after the import"
            )));
        }
        Ok(producer)
    }

    /// Makes the object copy itself to the host. Returns `None` if it no longer matches `base`.
    fn export_host_copy(&self, py: Python<'_>, base: &Tensor) -> PyResult<Option<Tensor>> {
        if !self.is_unchanged(py, base)? {
            return Ok(None);
        }
        let no_stream = py.None().into_bound(py);
        let capsule = self.export_copy(&no_stream, Some(request::VERSION), Some(Device::CPU))?;
        consume_capsule(&capsule, CopyPolicy::IfNeeded).map(Some)
    }

    /// Copies the object within its library. Returns `None` if the object has no copy method.
    pub fn duplicate_object<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.with_current_device(py, |object| {
            // `deepcopy` of a PyTorch view would copy the entire storage.
            if self.library == Library::PyTorch && object.hasattr("clone")? {
                object.call_method0("clone").map(Some)
            } else if self.library == Library::PyTorch || object.hasattr("__deepcopy__")? {
                py.import("copy")?.call_method1("deepcopy", (object,)).map(Some)
            } else {
                Ok(None)
            }
        })
    }

    /// Runs `operation` attached to the interpreter, from any thread.
    fn with_python<T>(&self, operation: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
        let convert_error = |py: Python<'_>, error: PyErr| {
            let message = error.value(py).to_string();
            if error.is_instance_of::<PyBufferError>(py) {
                Error::new(ErrorKind::Device, message).with_source(error)
            } else {
                from_exception(ErrorKind::Device, error)
                    .context(get_type_name(self.object.bind(py)))
            }
        };
        let result = Python::try_attach(|py| {
            let _guard = CallGuard::start(py);
            operation(py).map_err(|error| convert_error(py, error))
        });
        let device = self.device;
        let Some(result) = result else {
            bail!(Device, "cannot access a tensor on {device}: the Python interpreter has exited");
        };
        result
    }
}

impl DeviceOwner for Producer {
    fn copy_to_host(&self, base: &Tensor) -> Result<Option<Tensor>> {
        self.with_python(|py| self.export_host_copy(py, base))
    }

    fn wait_for_writes(&self, cuda: &Cuda, device: Device) -> Result<()> {
        let is_ordered = self.with_python(|py| {
            // Synchronizing the device can replace a failed export, but freed memory is an error.
            self.require_memory(py)?;
            match self.order_stream(&py.None().into_bound(py)) {
                Err(error) if error.is_instance_of::<PyBufferError>(py) => Ok(false),
                Err(error) => Err(error),
                Ok(()) => Ok(true),
            }
        })?;
        if is_ordered { Ok(()) } else { cuda.wait_for_device(device) }
    }

    fn make_stream_wait(&self, stream: usize) -> Result<()> {
        if self.synchronized_stream.swap(0, Relaxed) == stream {
            return Ok(());
        }
        self.with_python(|py| self.order_stream_handle(py, stream))
    }
}

impl Drop for Producer {
    /// Releases the object immediately. Without the GIL, PyO3 would defer the release until its
    /// next call, and the device memory would stay allocated until then.
    fn drop(&mut self) {
        // SAFETY: `self.object` is not used again. After finalization it is leaked.
        let release = || unsafe { ManuallyDrop::drop(&mut self.object) };
        Python::try_attach(|py| with_saved_exception(py, release));
    }
}

/// Makes the consumer's `stream` wait for pending writes to a device tensor.
pub(super) fn make_stream_wait(tensor: &Tensor, stream: &Bound<'_, PyAny>) -> PyResult<()> {
    if let Some(producer) = Producer::from_tensor(tensor) {
        return producer.order_stream(stream);
    }
    if let Some(device_owner) = tensor.device_owner() {
        let handle = stream.extract().unwrap_or(Cuda::DEFAULT_STREAM);
        return stream.py().detach(|| device_owner.make_stream_wait(handle)).or_buffer_error();
    }
    // A tensor without a device owner came from a bare capsule, exported for the default stream.
    let event = record_event(tensor.device(), None)?;
    wait_for_event(stream, event.as_ref())
}

/// Calls [`make_stream_wait`] with the stream handle `stream`.
pub(super) fn make_stream_handle_wait(
    py: Python<'_>,
    tensor: &Tensor,
    stream: usize,
) -> PyResult<()> {
    match Producer::from_tensor(tensor) {
        Some(producer) => {
            producer.order_stream_handle(py, stream)?;
            producer.synchronized_stream.store(stream, Relaxed);
            Ok(())
        }
        None => make_stream_wait(tensor, &stream.into_bound_py_any(py)?),
    }
}

/// Records an event on `stream`. Returns `None` if no CUDA driver is loaded for `device`.
fn record_event(device: Device, stream: Option<usize>) -> PyResult<Option<Event>> {
    let Some(cuda) = Cuda::for_device(device) else { return Ok(None) };
    let stream = stream.unwrap_or(Cuda::DEFAULT_STREAM);
    // SAFETY: the DLPack protocol requires the caller to pass a valid stream handle.
    unsafe { cuda.record_event(device, stream) }.map(Some).or_buffer_error()
}

/// Makes `stream`, which is a handle or None, wait for `event` if there is one.
fn wait_for_event(stream: &Bound<'_, PyAny>, event: Option<&Event>) -> PyResult<()> {
    let Some(event) = event else { return Ok(()) };
    let stream = stream.extract::<Option<usize>>()?.unwrap_or(Cuda::DEFAULT_STREAM);
    // SAFETY: the DLPack protocol requires the caller to pass a valid stream handle.
    unsafe { event.make_stream_wait(stream) }.or_buffer_error()
}

/// Runs `operation`, which may copy `tensor`. Releases the GIL if `tensor` is large or on a device.
#[inline]
pub fn detach_if_on_device<T: Send>(
    py: Python<'_>,
    tensor: &Tensor,
    operation: impl FnOnce() -> T + Send,
) -> T {
    let nbytes = if tensor.device().is_host() { tensor.nbytes() } else { LARGE_COPY_BYTES };
    detach_if_large(py, nbytes, operation)
}

/// Calls [`Tensor::to_host`], releasing the GIL for a device tensor.
#[inline]
pub fn to_host(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    if tensor.device().is_host() {
        return Ok(tensor.clone());
    }
    py.detach(|| tensor.to_host()).or_buffer_error()
}
