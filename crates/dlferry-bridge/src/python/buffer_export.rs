//! Exports a tensor through Python's buffer protocol, for NumPy and pickle.
//!
//! The public tensor classes do not implement the protocol, because `torch.asarray` prefers it to
//! DLPack and interprets any buffer as a flat array of float32.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int, c_void},
    ptr,
};

use pyo3::{ffi, prelude::*};
use smallvec::SmallVec;

use super::{
    errors::to_buffer_error,
    numpy_abi::{IS_LONG_64_BITS, NumpyApi, get_type_number},
    ownership::{make_writable_if_unshared, release_tensor},
};
use crate::{DType, Device, Tensor, error};

/// Returns the `struct` module's format code for `dtype`, if there is one.
pub fn get_buffer_format(dtype: DType) -> Option<&'static CStr> {
    Some(match dtype {
        DType::BOOL => c"?",
        DType::INT8 => c"b",
        DType::UINT8 => c"B",
        DType::INT16 => c"h",
        DType::UINT16 => c"H",
        DType::INT32 => c"i",
        DType::UINT32 => c"I",
        DType::INT64 if IS_LONG_64_BITS => c"l",
        DType::INT64 => c"q",
        DType::UINT64 if IS_LONG_64_BITS => c"L",
        DType::UINT64 => c"Q",
        DType::FLOAT16 => c"e",
        DType::FLOAT32 => c"f",
        DType::FLOAT64 => c"d",
        DType::COMPLEX64 => c"Zf",
        DType::COMPLEX128 => c"Zd",
        _ => return None,
    })
}

/// Copies a small CPU tensor to a NumPy array, which is faster than creating the [`TensorBuffer`]
/// that would share it. Returns `None` if `tensor` is large, or its bytes need a conversion.
#[inline]
pub fn copy_to_array_if_small<'py>(
    py: Python<'py>,
    tensor: &Tensor,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    const MAX_BYTES: usize = 256;
    if tensor.nbytes() > MAX_BYTES || tensor.device() != Device::CPU {
        return Ok(None);
    }
    NumpyApi::get_or_load(py)?.and_then(|api| api.copy_tensor(py, tensor)).transpose()
}

/// A host tensor whose dtype has a `struct` format. Pass it to `memoryview` or `numpy.asarray`.
#[pyclass(frozen)]
pub struct TensorBuffer {
    tensor: Tensor,
    format: &'static CStr,
    /// The shape, followed by the strides in bytes.
    dimensions: SmallVec<[isize; 8]>,
}

impl TensorBuffer {
    /// Creates a buffer that shares the memory of `tensor`.
    #[inline]
    pub fn new(tensor: Tensor) -> PyResult<Self> {
        let (device, dtype) = (tensor.device(), tensor.dtype());
        if !device.is_host() {
            let error = error!(Device, "a buffer requires host memory, got a tensor on {device}");
            return Err(to_buffer_error(error));
        }
        let Some(format) = get_buffer_format(dtype) else {
            return Err(to_buffer_error(error!(
                DType,
                "the buffer protocol has no format for {dtype}"
            )));
        };
        let item_size = (dtype.bits() / 8) as isize;
        let rank = tensor.shape().len();
        let mut dimensions = SmallVec::from_elem(0, 2 * rank);
        for (axis, (&dim, &stride)) in tensor.shape().iter().zip(tensor.strides()).enumerate() {
            dimensions[axis] = dim as isize;
            dimensions[rank + axis] = (stride as isize).wrapping_mul(item_size);
        }
        Ok(Self { tensor: make_writable_if_unshared(tensor), format, dimensions })
    }

    /// Converts to a NumPy array whose `base` is this buffer.
    #[inline]
    pub fn into_array(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let type_number = get_type_number(self.tensor.dtype());
        // SAFETY: `type_number` is that of the buffer's own dtype.
        unsafe { self.into_array_of_type(py, type_number) }
    }

    /// Like [`into_array`](Self::into_array), with the dtype `type_number` if NumPy's ABI is known.
    ///
    /// # Safety
    /// `type_number` must be that of a numeric dtype with the buffer's item size.
    #[inline]
    pub(super) unsafe fn into_array_of_type(
        self,
        py: Python<'_>,
        type_number: Option<c_int>,
    ) -> PyResult<Bound<'_, PyAny>> {
        let base = Bound::new(py, self)?;
        // The garbage collector cannot traverse the buffer, but would visit it in every pass.
        // SAFETY: `base` is a live object, and PyO3's deallocator accepts an untracked one.
        unsafe {
            if ffi::PyObject_GC_IsTracked(base.as_ptr()) != 0 {
                ffi::PyObject_GC_UnTrack(base.as_ptr().cast());
            }
        }
        let buffer = base.get();
        let (Some(api), Some(type_number)) = (NumpyApi::get_or_load(py)?, type_number) else {
            return py.import("numpy")?.call_method1("asarray", (base,));
        };
        let layout = buffer.dimensions.split_at(buffer.tensor.shape().len());
        let is_writable = !buffer.tensor.is_readonly();
        // SAFETY: the arguments describe the tensor, which `base` keeps alive.
        unsafe {
            api.wrap_memory(base.as_any(), buffer.get_data(), type_number, layout, is_writable)
        }
    }

    /// Returns the address of the first element, which is not null even for an empty tensor.
    #[inline]
    fn get_data(&self) -> *mut c_void {
        if self.tensor.is_empty() {
            return ptr::dangling_mut::<u128>().cast();
        }
        self.tensor.data_ptr().cast_mut()
    }
}

#[pymethods]
impl TensorBuffer {
    /// Accepts only the request flags that `memoryview` passes, and those of NumPy's
    /// `setflags(write=True)`. Other consumers use a memoryview.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a valid `view` to fill. The pointers stored in it stay valid,
        // because `view.obj` references this frozen object.
        let view = unsafe { &mut *view };
        view.obj = ptr::null_mut();
        let Self { tensor, format, dimensions } = this.get();
        let (data, len) = (this.get().get_data(), tensor.nbytes() as isize);
        let readonly = tensor.is_readonly().into();
        if flags == ffi::PyBUF_WRITABLE && tensor.is_contiguous() {
            // SAFETY: `data` points to `len` bytes. The call rejects read-only memory.
            let status =
                unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), data, len, readonly, flags) };
            return if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) };
        }
        if flags != ffi::PyBUF_FULL_RO {
            return Err(to_buffer_error(error!(
                InvalidArgument,
                "expected a buffer request with PyBUF_FULL_RO, got flags {flags:#x}: use a memoryview"
            )));
        }
        let rank = tensor.shape().len();
        let shape = dimensions.as_ptr().cast_mut();
        view.buf = data;
        view.len = len;
        view.itemsize = (tensor.dtype().bits() / 8) as isize;
        view.readonly = readonly;
        view.format = format.as_ptr().cast_mut();
        view.ndim = rank as c_int;
        view.shape = if rank > 0 { shape } else { ptr::null_mut() };
        view.strides = if rank > 0 { shape.wrapping_add(rank) } else { ptr::null_mut() };
        view.suboffsets = ptr::null_mut();
        view.internal = ptr::null_mut();
        view.obj = this.into_ptr();
        Ok(())
    }
}

impl Drop for TensorBuffer {
    fn drop(&mut self) {
        release_tensor(&mut self.tensor);
    }
}
