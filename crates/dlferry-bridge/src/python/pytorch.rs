//! Workarounds for PyTorch tensors, beyond the DLPack protocol.

use pyo3::{exceptions::PyRuntimeError, prelude::*};

use super::{
    buffer_export::get_buffer_format,
    errors::{get_type_name, to_buffer_error},
    producer_types::ProducerType,
};
use crate::{DType, DTypeKind, Device, Tensor, error, intern};

/// Returns whether `object` has a lazy negation or conjugation, which PyTorch stores in flags that
/// DLPack does not export. The conjugation flag is read only for a complex `dtype`.
pub(super) fn is_lazy(object: &Bound<'_, PyAny>, dtype: DType) -> PyResult<bool> {
    Ok(is_neg(object)? || (dtype.kind() == DTypeKind::Complex && is_conj(object)?))
}

#[inline]
fn is_neg(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.call_method0(intern!(object.py(), "is_neg"))?.is_truthy()
}

#[inline]
fn is_conj(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.call_method0(intern!(object.py(), "is_conj"))?.is_truthy()
}

/// Returns whether a tensor that was not imported through the exchange API is lazy. Resolving reads
/// the elements, so a tensor with a fake or freed storage is an error.
#[cold]
pub(super) fn needs_resolving(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    // `data_ptr` raises for a sparse tensor, which `__dlpack__` rejects later.
    if let Ok(address) = object.call_method0("data_ptr")
        && object.call_method0("numel")?.gt(0)?
    {
        require_memory(object, address.extract()?)?;
    }
    Ok(is_neg(object)? || is_conj(object)?)
}

/// Rejects a tensor whose storage is fake or freed. Such a storage has a null address, so the
/// tensor's `address` equals its storage offset.
#[inline]
pub(super) fn require_memory(object: &Bound<'_, PyAny>, address: u64) -> PyResult<()> {
    // Reading the offset takes as long as the import, so it is skipped for an address that no
    // offset can equal. No storage reaches 64 TiB, and most addresses are above that.
    const MAX_OFFSET: u64 = 1 << 46;
    if address < MAX_OFFSET && address == get_storage_offset(object)? {
        return Err(to_buffer_error(error!(
            Dlpack,
            "cannot import a {} that has no memory: its storage is fake or freed",
            get_type_name(object)
        )));
    }
    Ok(())
}

/// Returns the current address of the first element, or `None` for a class that reuses PyTorch's
/// `__dlpack__` but has no `data_ptr`.
pub(super) fn get_data_ptr(object: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let method = object.getattr_opt(intern!(object.py(), "data_ptr"))?;
    method.map(|method| method.call0()?.extract()).transpose()
}

/// Returns the byte offset of the tensor's first element in its storage.
#[cold]
fn get_storage_offset(object: &Bound<'_, PyAny>) -> PyResult<u64> {
    let get_integer = |name| object.call_method0(name)?.extract::<u64>();
    let offset = get_integer(intern!(object.py(), "storage_offset"))?;
    if offset == 0 {
        Ok(0)
    } else {
        Ok(offset.saturating_mul(get_integer(intern!(object.py(), "element_size"))?))
    }
}

/// If `imported` shares the CPU storage of the PyTorch tensor `object`, marks that storage as not
/// resizable, so that `resize_` raises instead of freeing it. Only `numpy()` sets that mark, and it
/// is permanent, so this is for imports that outlive their call.
#[inline]
pub fn forbid_resize(object: &Bound<'_, PyAny>, imported: &Tensor) -> PyResult<()> {
    if imported.device() != Device::CPU
        || !ProducerType::from_object(object)?.is_torch_tensor
        || get_data_ptr(object)? != Some(imported.data_ptr().addr())
    {
        return Ok(());
    }
    let py = object.py();
    let mut alias = object.call_method0(intern!(py, "detach"))?;
    if get_buffer_format(imported.dtype()).is_none() {
        let uint8 = py.import("torch")?.getattr("uint8")?;
        alias = alias.call_method1("as_strided", ((0,), (1,)))?.call_method1("view", (uint8,))?;
    }
    match alias.call_method0(intern!(py, "numpy")) {
        // NumPy is not installed, or `object` is of a subclass that PyTorch does not convert.
        Err(error) if error.is_instance_of::<PyRuntimeError>(py) => Ok(()),
        result => result.map(drop),
    }
}

/// Runs `operation` with `device` as PyTorch's current device, because PyTorch exports only tensors
/// on the current device.
pub(super) fn with_current_device<T>(
    py: Python<'_>,
    device: Device,
    operation: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    // Only CUDA and ROCm have streams, and `torch.cuda` manages the devices of both.
    if device.default_stream().is_none() {
        return operation();
    }
    let cuda = py.import("torch")?.getattr("cuda")?;
    let (_, index) = device.to_dlpack();
    if cuda.call_method0("current_device")?.eq(index)? {
        return operation();
    }
    let context = cuda.call_method1("device", (index,))?;
    context.call_method0("__enter__")?;
    let result = operation();
    context.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    result
}

/// Returns whether the innermost Python frame is PyTorch's. The protocol does not identify the
/// consumer, but `torch.from_dlpack` is a Python function that `asarray` and `as_tensor` also call.
#[cold]
pub(super) fn is_caller(py: Python<'_>) -> bool {
    let get_module_name = || {
        let frame = py.import("sys")?.call_method0("_getframe")?;
        frame.getattr("f_globals")?.get_item("__name__")?.extract::<String>()
    };
    get_module_name().is_ok_and(|name| name == "torch.utils.dlpack")
}
