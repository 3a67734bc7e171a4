//! `dlferry.Tensor`.
//!
//! A tensor transfers memory between libraries, and has no arithmetic. Operations on all of its
//! elements as Python numbers, such as `tolist` and `==`, are delegated to NumPy.

use dlferry::{
    ByteOrder, CopyPolicy, Scalar, Tensor,
    python::{ExportOptions, to_capsule},
};
use dlferry_bridge::{
    intern,
    internal::{python, reshape_view},
};
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    pyclass::CompareOp,
    types::{PyBytes, PyComplex, PyDict, PyInt, PyMemoryView, PyTuple},
};

use crate::{
    errors::raise,
    python_modules::{NATIVE, PICKLE},
    tensor::{
        dtype, indexing,
        rows::{LazyTensor, RowIterator, get_row},
    },
};

/// A tensor of numbers, of any dtype and on any device.
///
/// Create one with `from_dlpack`, `as_tensor`, `decode` or `load_tensor`. Pass it to any library's
/// `from_dlpack`, or to `numpy.asarray`. The consumer keeps the memory alive.
// `mapping` prevents C code from treating a tensor as a sequence. PyTorch would otherwise call
// `len` on a rank-0 tensor in a list.
#[pyclass(name = "Tensor", module = "dlferry", frozen, weakref, mapping)]
pub(crate) struct PyTensor {
    pub tensor: LazyTensor,
}

impl From<Tensor> for PyTensor {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Self { tensor: LazyTensor::Ready(python::make_writable_if_unshared(tensor)) }
    }
}

impl PyTensor {
    /// Returns the tensor in host memory, copying it if it is on a device.
    pub fn to_host_tensor(&self, py: Python<'_>) -> PyResult<Tensor> {
        let _guard = python::CallGuard::start(py);
        python::to_host(py, &self.tensor)
    }

    /// Returns the packed little-endian bytes, sharing the tensor's memory where possible.
    pub fn to_memoryview<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        let buffer = python::TensorBuffer::new(self.to_le_bytes(py)?)?;
        PyMemoryView::from(Bound::new(py, buffer)?.as_any())
    }

    fn to_le_bytes(&self, py: Python<'_>) -> PyResult<Tensor> {
        let host = self.to_host_tensor(py)?;
        Ok(python::detach_if_large(py, host.nbytes(), || {
            host.to_bytes(ByteOrder::Little, CopyPolicy::IfNeeded)
        })?)
    }

    fn compare_elements<'py>(
        &self,
        other: &Bound<'py, PyAny>,
        operator: CompareOp,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = self.numpy(other.py())?;
        // NumPy would first probe a tensor for several other protocols.
        match other.cast_exact::<Self>() {
            Ok(other) => array.rich_compare(other.get().numpy(other.py())?, operator),
            Err(_) => array.rich_compare(other, operator),
        }
    }

    /// Returns the elements as a NumPy array, copying them if they are on a device.
    fn to_host_array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let _guard = python::CallGuard::start(py);
        python::as_array(py, &self.to_host_tensor(py)?, None, None)
    }
}

#[pymethods]
impl PyTensor {
    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// The stride of each dimension, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.strides())
    }

    /// The dtype's name, as in NumPy and ml_dtypes. It also compares equal to their dtype objects.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dtype::get_dtype_name(py, self.tensor.dtype())
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.tensor.shape().len()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.tensor.len()
    }

    /// The device that contains the memory, such as "cpu" or "cuda:0".
    #[getter]
    fn device(&self) -> String {
        self.tensor.device().to_string()
    }

    /// The size of the elements in bytes, excluding any gaps between them.
    #[getter]
    fn nbytes(&self) -> usize {
        self.tensor.nbytes()
    }

    /// Whether the tensor is exported as read-only.
    #[getter]
    fn readonly(&self) -> bool {
        self.tensor.is_readonly()
    }

    /// The address of the first element, or 0 if there is none.
    #[getter]
    fn data_ptr(&self) -> usize {
        self.tensor.data_ptr().addr()
    }

    /// Convert the tensor to row-major order.
    ///
    /// Args:
    ///     copy: True always copies, and False never does. By default a copy is made if required.
    ///
    /// Returns:
    ///     A contiguous `Tensor`.
    ///
    /// Raises:
    ///     BufferError: `copy` is False and a copy is required, or the device cannot make one.
    #[pyo3(signature = (*, copy=None))]
    fn contiguous(&self, py: Python<'_>, copy: Option<bool>) -> PyResult<Self> {
        let tensor =
            python::detach_if_on_device(py, &self.tensor, || self.tensor.contiguous(copy.into()))?;
        Ok(tensor.into())
    }

    /// Change the tensor's shape without changing its elements.
    ///
    /// Args:
    ///     *shape: The new dimensions, or one sequence of them. One dimension may be -1.
    ///     copy: True always copies, and False never does. By default the result is a view whenever
    ///         NumPy's would be.
    ///
    /// Returns:
    ///     A `Tensor` of the requested shape.
    ///
    /// Raises:
    ///     BufferError: `copy` is False and a copy is required.
    ///     TypeError: `shape` does not consist of ints.
    ///     ValueError: `shape` does not match the element count.
    #[pyo3(signature = (*shape, copy=None))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>, copy: Option<bool>) -> PyResult<Self> {
        let py = shape.py();
        let shape = indexing::resolve_shape(&self.tensor, shape)?;
        let reshaped = match reshape_view(&self.tensor, &shape)? {
            Some(view) if copy != Some(true) => Ok(view),
            _ => python::detach_if_on_device(py, &self.tensor, || {
                self.tensor.reshape(&shape, copy.into())
            }),
        };
        Ok(reshaped?.into())
    }

    /// Reorder the tensor's axes, without a copy.
    ///
    /// Args:
    ///     *axes: Each axis once, in the new order, or one sequence of them. -1 is the last axis.
    ///
    /// Returns:
    ///     A `Tensor` that shares this tensor's memory, on any device.
    ///
    /// Raises:
    ///     TypeError: `axes` does not consist of ints.
    ///     ValueError: `axes` is not a permutation of the tensor's axes.
    #[pyo3(signature = (*axes))]
    fn permute(&self, axes: &Bound<'_, PyTuple>) -> PyResult<Self> {
        Ok(self.tensor.permute(&indexing::resolve_axes(&self.tensor, axes)?)?.into())
    }

    /// A view with the axes in reverse order, as in NumPy.
    #[getter(T)]
    fn reverse_axes(&self) -> PyResult<Self> {
        let axes: Vec<usize> = (0..self.ndim()).rev().collect();
        Ok(self.tensor.permute(&axes)?.into())
    }

    /// Convert the elements to `dtype`, with the values of NumPy and ml_dtypes.
    ///
    /// Floats round to nearest, with ties to even, and overflow to infinity. A dtype without
    /// infinity overflows to NaN, and one without NaN saturates. Integers wrap, and floats become
    /// integers by truncation. A complex number loses its imaginary part.
    ///
    /// Args:
    ///     dtype: A name such as "bfloat16", or a NumPy, ml_dtypes or PyTorch dtype.
    ///
    /// Returns:
    ///     A contiguous `Tensor` in new memory, even if the dtype is unchanged.
    ///
    /// Raises:
    ///     BufferError: The tensor is on a device. Call `to_host` first.
    ///     MemoryError: The result cannot be allocated.
    ///     TypeError: `dtype` is unknown, or the tensor's dtype is opaque or a vector.
    fn astype(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, dtype, tensor) = (dtype.py(), dtype::parse_dtype(dtype)?, &*self.tensor);
        Ok(python::detach_if_large(py, tensor.nbytes(), || tensor.astype(dtype))?.into())
    }

    /// Copy the tensor to host memory, after any pending writes, unless it is already there.
    ///
    /// Returns:
    ///     A `Tensor` in host memory.
    ///
    /// Raises:
    ///     BufferError: The copy from the device fails.
    fn to_host(&self, py: Python<'_>) -> PyResult<Self> {
        self.to_host_tensor(py).map(Self::from)
    }

    /// Copy the tensor to `device`, unless it is already there.
    ///
    /// Args:
    ///     device: "cpu", or a CUDA device such as "cuda" or "cuda:1". No session is needed.
    ///
    /// Returns:
    ///     A `Tensor` on `device`. A copy is contiguous.
    ///
    /// Raises:
    ///     BufferError: The device type is unsupported, or the CUDA driver is missing or fails.
    ///     MemoryError: The device is out of memory.
    ///     ValueError: `device` is not a valid device name.
    fn to_device(&self, device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, device) = (device.py(), crate::arguments::parse_device(device)?);
        Ok(python::CallGuard::start(py).detach(py, || self.tensor.to_device(device))?.into())
    }

    /// Convert the tensor to nested lists.
    ///
    /// Returns:
    ///     Nested lists of Python numbers, or one number for rank 0.
    ///
    /// Raises:
    ///     BufferError: The copy from the device fails.
    ///     TypeError: Neither NumPy nor ml_dtypes has the dtype.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.to_host_array(py)?.call_method0(intern!(py, "tolist"))
    }

    /// Extract the only element.
    ///
    /// Returns:
    ///     The element as a Python number.
    ///
    /// Raises:
    ///     BufferError: The copy from the device fails.
    ///     TypeError: The dtype is opaque or a vector.
    ///     ValueError: The tensor does not have exactly one element.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        require_single_element(self.tensor.len())?;
        let scalar = if self.tensor.device().is_host() {
            self.tensor.scalars()?.next()
        } else {
            self.to_host_tensor(py)?.scalars()?.next()
        };
        match scalar {
            Some(Scalar::Bool(value)) => value.into_bound_py_any(py),
            Some(Scalar::Int(value)) => value.into_bound_py_any(py),
            Some(Scalar::UInt(value)) => value.into_bound_py_any(py),
            Some(Scalar::Float(value)) => value.into_bound_py_any(py),
            Some(Scalar::Complex(re, im)) => Ok(PyComplex::from_doubles(py, re, im).into_any()),
            _ => raise!(DType, "Python has no number for {}", self.tensor.dtype()),
        }
    }

    fn __getitem__(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        let tensor = &this.get().tensor;
        match indexing::find_row_index(tensor, key) {
            Some(index) => get_row(this, index),
            None => Ok(indexing::get_item(tensor, key)?.into()),
        }
    }

    fn __len__(&self) -> PyResult<usize> {
        match self.tensor.shape().first() {
            Some(&len) => Ok(len as usize),
            None => raise!(ArgumentType, "a tensor of rank 0 has no length"),
        }
    }

    fn __iter__(this: &Bound<'_, Self>) -> PyResult<RowIterator> {
        Ok(RowIterator::new(this, 0, this.get().__len__()? as i64, 1))
    }

    fn __reversed__(this: &Bound<'_, Self>) -> PyResult<RowIterator> {
        Ok(RowIterator::new(this, this.get().__len__()? as i64 - 1, -1, -1))
    }

    fn __contains__(&self, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.numpy(value.py())?.contains(value)
    }

    fn __format__<'py>(this: &Bound<'py, Self>, spec: &str) -> PyResult<Bound<'py, PyAny>> {
        match spec {
            "" => Ok(this.str()?.into_any()),
            _ => this.get().numpy(this.py())?.call_method1("__format__", (spec,)),
        }
    }

    /// Convert the tensor to a NumPy array that shares its memory.
    ///
    /// Returns:
    ///     An array, with a dtype from ml_dtypes if NumPy lacks it. Sub-byte elements are copied,
    ///     because NumPy stores one per byte.
    ///
    /// Raises:
    ///     BufferError: The tensor is on a device. Call `to_host` first.
    ///     TypeError: Neither NumPy nor ml_dtypes has the dtype.
    pub fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.__array__(py, None, None)
    }

    /// Convert the tensor to a NumPy array, for `numpy.asarray`.
    ///
    /// Args:
    ///     dtype: The dtype to cast to. By default, the tensor's dtype.
    ///     copy: True always copies, and False never does. By default a copy is made if required.
    ///
    /// Returns:
    ///     An array that shares the tensor's memory unless a copy was made.
    ///
    /// Raises:
    ///     BufferError: The tensor is on a device, or `copy` is False and a copy is required.
    ///     TypeError: Neither NumPy nor ml_dtypes has the tensor's dtype.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let _guard = python::CallGuard::start(py);
        python::as_array(py, &self.tensor, dtype, copy)
    }

    // The next five methods behave as in NumPy. With Python's defaults, a tensor would always be
    // true, would equal only itself, and would not convert to a number.
    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        if self.tensor.len() == 1 { self.item(py) } else { self.to_host_array(py) }?.is_truthy()
    }

    fn __eq__<'py>(&self, other: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.compare_elements(other, CompareOp::Eq)
    }

    fn __ne__<'py>(&self, other: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.compare_elements(other, CompareOp::Ne)
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<PyInt>().call1((self.item(py)?,))
    }

    fn __float__(&self, py: Python<'_>) -> PyResult<f64> {
        self.item(py)?.extract()
    }

    /// Hash by identity, as in PyTorch.
    fn __hash__(this: &Bound<'_, Self>) -> usize {
        this.as_ptr().addr() >> 4
    }

    /// Export a DLPack capsule, as the array API standard defines.
    ///
    /// Args:
    ///     stream: The consumer's stream, which waits for pending writes. None selects the default
    ///         stream, and -1 disables synchronization.
    ///     max_version: The consumer's newest DLPack version. None selects a legacy capsule.
    ///     dl_device: The type and id of the target device. By default, the tensor's device.
    ///     copy: True always copies, and False never does. By default a copy is made if required,
    ///         or if a stride is negative.
    ///
    /// Returns:
    ///     A capsule that one consumer can import.
    ///
    /// Raises:
    ///     BufferError: `stream` or `dl_device` is invalid, `copy` is False and a copy is required,
    ///         or a device operation fails.
    ///     MemoryError: A copy cannot be allocated.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_capsule(py, &self.tensor, &ExportOptions::new(stream, max_version, dl_device, copy))
    }

    /// The CUDA Array Interface, for a CUDA tensor whose dtype NumPy has.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        python::get_cuda_array_interface(py, &self.tensor)
    }

    /// Identify the tensor's device for DLPack.
    ///
    /// Returns:
    ///     A pair of the DLPack device type and the device id.
    fn __dlpack_device__(&self) -> (u32, i32) {
        self.tensor.device().to_dlpack()
    }

    /// Pickle the tensor as little-endian bytes, which protocol 5 can transfer out of band.
    fn __reduce_ex__<'py>(&self, py: Python<'py>, protocol: i32) -> PyResult<Bound<'py, PyTuple>> {
        let native = NATIVE.get(py)?;
        let (rebuild, payload) = if protocol >= 5 {
            let buffer =
                PICKLE.get(py)?.call_method1("PickleBuffer", (self.to_memoryview(py)?,))?;
            (native.getattr("_rebuild_tensor")?, buffer)
        } else {
            let bytes = PyBytes::new(py, self.to_le_bytes(py)?.as_bytes()?);
            (native.getattr("_rebuild_writable_tensor")?, bytes.into_any())
        };
        (rebuild, (payload, self.tensor.dtype().to_dlpack(), self.shape(py)?)).into_pyobject(py)
    }

    /// Copy the elements to host memory, for `copy.copy`.
    fn __copy__(&self, py: Python<'_>) -> PyResult<Self> {
        let tensor = &*self.tensor;
        if !tensor.device().is_host() {
            return Ok(self.to_host_tensor(py)?.contiguous(CopyPolicy::IfNeeded)?.into());
        }
        Ok(python::detach_if_large(py, tensor.nbytes(), || tensor.deep_copy())?.into())
    }

    /// Copy the elements to host memory, for `copy.deepcopy`.
    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(&self, _memo: &Bound<'_, PyAny>) -> PyResult<Self> {
        self.__copy__(_memo.py())
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        const PREVIEW_COUNT: usize = 6;
        let tensor = &*self.tensor;
        let mut parts = Vec::new();
        if let Ok(scalars) = tensor.scalars() {
            let mut preview: Vec<_> =
                scalars.take(PREVIEW_COUNT).map(|scalar| scalar.to_string()).collect();
            if tensor.len() > PREVIEW_COUNT {
                preview.push("...".into());
            }
            parts.push(format!(
                "[{}]",
                preview.join(", ").replace("true", "True").replace("false", "False")
            ));
        }
        parts.push(format!("shape={}, dtype='{}'", self.shape(py)?, tensor.dtype()));
        if !tensor.is_contiguous() {
            parts.push(format!("strides={}", self.strides(py)?));
        }
        if tensor.device() != dlferry::Device::CPU {
            parts.push(format!("device='{}'", tensor.device()));
        }
        if tensor.is_readonly() {
            parts.push("readonly=True".into());
        }
        Ok(format!("dlferry.Tensor({})", parts.join(", ")))
    }
}

pub(crate) fn require_single_element(len: usize) -> PyResult<()> {
    match len {
        1 => Ok(()),
        _ => raise!(Shape, "item() needs a tensor of one element, got {len} elements"),
    }
}
