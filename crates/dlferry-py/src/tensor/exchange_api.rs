//! DLPack's C exchange API for `dlferry.Tensor`, through which a consumer imports a tensor without
//! calling into Python.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use dlferry::{
    CopyPolicy, DType, Device, Result, Tensor,
    dlpack::{DLManagedTensorVersioned, DLTensor, Managed},
    error,
};
use dlferry_bridge::internal::python::{OrBufferError, order_default_stream, to_versioned_dlpack};
use dlpark::{ffi::DLDevice, python::DlpackExchangeProducer};
use pyo3::prelude::*;

use crate::tensor::numeric::PyTensor;

// SAFETY: each managed tensor keeps its memory alive, and a view points into the frozen object.
unsafe impl DlpackExchangeProducer for PyTensor {
    const HAS_DLTENSOR_VIEW: bool = true;

    fn managed_tensor_no_sync(
        &self,
        py: Python<'_>,
    ) -> PyResult<Managed<DLManagedTensorVersioned>> {
        order_default_stream(py, &self.tensor)?;
        to_versioned_dlpack(self.tensor.clone(), (1, 3), CopyPolicy::Never).or_buffer_error()
    }

    fn tensor_view_no_sync(&self, py: Python<'_>) -> PyResult<DLTensor> {
        order_default_stream(py, &self.tensor)?;
        self.tensor.as_dl_tensor().or_buffer_error()
    }

    /// Returns the default stream, which each export has synchronized with the tensor.
    fn current_work_stream(_: Python<'_>, _: DLDevice) -> PyResult<*mut c_void> {
        Ok(ptr::null_mut())
    }

    fn allocate(prototype: &DLTensor) -> Result<Managed<DLManagedTensorVersioned>, String> {
        allocate_zeros(prototype).map_err(|error| error.to_string())
    }

    fn from_managed_tensor_no_sync(
        py: Python<'_>,
        managed: Managed<DLManagedTensorVersioned>,
    ) -> PyResult<Py<Self>> {
        // SAFETY: the exchange API requires the caller to pass a valid managed tensor.
        let tensor = unsafe { Tensor::from_dlpack(managed, CopyPolicy::IfNeeded) }?;
        Py::new(py, Self::from(tensor))
    }
}

/// Allocates a tensor of the dtype and shape that a consumer's `prototype` describes.
fn allocate_zeros(prototype: &DLTensor) -> Result<Managed<DLManagedTensorVersioned>> {
    let device = Device::from_dlpack(prototype.device.device_type.0, prototype.device.device_id)?;
    let dtype =
        DType::from_dlpack(prototype.dtype.code.0, prototype.dtype.bits, prototype.dtype.lanes)?;
    if device != Device::CPU {
        return Err(error!(Device, "the exchange API allocates only on the CPU, got {device}"));
    }
    let shape = match prototype.ndim {
        0 => &[][..],
        // SAFETY: the prototype's `shape` has `ndim` entries.
        rank @ 1.. if !prototype.shape.is_null() => unsafe {
            std::slice::from_raw_parts(prototype.shape, rank as usize)
        },
        rank => {
            return Err(error!(
                Dlpack,
                "the prototype must have `ndim` >= 0 and a non-null `shape`, got {rank} and {:?}",
                prototype.shape
            ));
        }
    };
    Tensor::zeros(dtype, shape)?.into_dlpack(CopyPolicy::Never)
}
