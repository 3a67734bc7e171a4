//! The CUDA Array Interface, which Numba and PyCUDA use instead of DLPack.
#![allow(unsafe_code)]

use pyo3::{exceptions::PyAttributeError, prelude::*, types::PyDict, types::PyTuple};

use super::{
    buffer_export::get_buffer_format,
    errors::{OrBufferError, get_type_name, make_masked_array_error},
    export::order_default_stream,
    import::{ImportOptions, reimport_tensor},
    numpy::get_numpy_dtype,
    shutdown::CallGuard,
};
use crate::{
    Access, ByteOrder, CopyPolicy, DType, Device, RawParts, Result, Tensor,
    device::cuda::Cuda,
    device::owner::{DeviceOwner, attach_device_owner},
    intern,
};

const VERSION: u32 = 3;

/// The device owner of an imported array. The interface's `stream` entry is optional and is valid
/// only during the import, so every access synchronizes the whole device instead.
struct UnknownStream(&'static Cuda, Device);

impl DeviceOwner for UnknownStream {
    fn make_stream_wait(&self, _stream: usize) -> Result<()> {
        self.0.wait_for_device(self.1)
    }
}

/// Imports the memory of `array`, or returns `None` if it has no `__cuda_array_interface__`.
pub(super) fn from_cuda_array(
    array: &Bound<'_, PyAny>,
    import: ImportOptions,
) -> PyResult<Option<Tensor>> {
    let py = array.py();
    let Some(interface) = array.getattr_opt(intern!(py, "__cuda_array_interface__"))? else {
        return Ok(None);
    };
    let get = |key| interface.call_method1("get", (key,));
    if !get("mask")?.is_none() {
        return Err(make_masked_array_error());
    }
    let numpy_dtype =
        py.import("numpy")?.call_method1("dtype", (interface.get_item("typestr")?,))?;
    let dtype: DType = numpy_dtype.getattr("name")?.extract::<String>()?.parse()?;
    let is_big_endian = numpy_dtype.getattr("str")?.extract::<String>()?.starts_with('>');
    let shape: Vec<i64> = interface.get_item("shape")?.extract()?;
    let byte_strides: Option<Vec<i64>> = get("strides")?.extract()?;
    let (address, is_readonly): (usize, Bound<'_, PyAny>) =
        interface.get_item("data")?.extract()?;
    let access = if is_readonly.is_truthy()? { Access::ReadOnly } else { Access::Writable };

    let owner = array.clone().unbind();
    let create_tensor = || -> Result<Tensor> {
        let cuda = Cuda::load()?;
        // An empty array has no address, and so no device.
        let device = if address == 0 { Device::cuda(0) } else { cuda.get_pointer_device(address)? };
        let parts = RawParts::new(std::ptr::with_exposed_provenance(address), dtype, &shape)
            .device(device)
            .byte_order(if is_big_endian { ByteOrder::Big } else { ByteOrder::Little });
        let parts = byte_strides.as_ref().map_or(parts, |strides| parts.byte_strides(strides));
        // SAFETY: the interface guarantees that the memory is valid while `owner` is alive.
        let tensor = unsafe { Tensor::from_raw_parts(parts, access, owner, CopyPolicy::Never)? };
        cuda.wait_for_device(device)?;
        Ok(attach_device_owner(tensor, UnknownStream(cuda, device)))
    };
    let tensor = py.detach(create_tensor).map_err(|error| error.context(get_type_name(array)));
    reimport_tensor(py, &tensor.or_buffer_error()?, import).map(Some)
}

/// Returns the value of `__cuda_array_interface__`. It waits for the pending work on the tensor,
/// because consumers such as PyTorch ignore the interface's `stream` entry.
///
/// # Errors
/// `AttributeError` unless the tensor is on a CUDA device and NumPy has its dtype.
pub fn get_cuda_array_interface<'py>(
    py: Python<'py>,
    tensor: &Tensor,
) -> PyResult<Bound<'py, PyDict>> {
    let (device, dtype) = (tensor.device(), tensor.dtype());
    let Some(cuda) = Cuda::for_device(device).filter(|_| get_buffer_format(dtype).is_some()) else {
        return Err(PyAttributeError::new_err(format!(
            "__cuda_array_interface__ needs a CUDA tensor of a NumPy dtype, got {dtype} on {device}"
        )));
    };
    let _guard = CallGuard::start(py);
    order_default_stream(py, tensor)?;
    py.detach(|| cuda.wait_for_default_stream(device)).or_buffer_error()?;

    let item_size = (dtype.bits() / 8) as i64;
    let byte_strides = tensor.strides().iter().map(|stride| stride * item_size);
    let strides = (!tensor.is_contiguous()).then(|| PyTuple::new(py, byte_strides)).transpose()?;
    let interface = PyDict::new(py);
    interface.set_item("version", VERSION)?;
    interface.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    interface.set_item("strides", strides)?;
    interface.set_item("typestr", get_numpy_dtype(py, &dtype.to_string())?.getattr("str")?)?;
    interface.set_item("data", (tensor.data_ptr().addr(), tensor.is_readonly()))?;
    interface.set_item("stream", py.None())?;
    Ok(interface)
}
