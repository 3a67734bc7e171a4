//! The Python class that wraps a tensor, and conversion to another library's array type.
//!
//! The class is separate from the Python package's `dlferry.Tensor`, because a third-party PyO3
//! extension must work without that package.

use pyo3::{
    exceptions::PyException,
    prelude::*,
    types::{PyDict, PyTuple},
};

use super::{
    cuda_array::get_cuda_array_interface,
    export::{ExportOptions, to_capsule},
    gil::detach_if_large,
    numpy::{self, to_numpy},
    ownership::{make_writable_if_unshared, release_tensor},
    shutdown::CallGuard,
};
use crate::{CopyPolicy, Tensor};

/// A DLPack producer. Pass it to any library's `from_dlpack`, or to `numpy.asarray`.
#[pyclass(name = "DLPackTensor", frozen)]
pub(super) struct PyDlpackTensor(pub Tensor);

#[pymethods]
impl PyDlpackTensor {
    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The dtype's name, as NumPy and ml_dtypes spell it.
    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype().to_string()
    }

    /// The device that contains the memory, such as "cpu" or "cuda:0".
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_capsule(py, &self.0, &ExportOptions::new(stream, max_version, dl_device, copy))
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        self.0.device().to_dlpack()
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        get_cuda_array_interface(py, &self.0)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        numpy::as_array(py, &self.0, dtype, copy)
    }

    fn __repr__(&self) -> String {
        format!("<DLPackTensor {}{:?} on {}>", self.0.dtype(), self.0.shape(), self.0.device())
    }
}

impl Drop for PyDlpackTensor {
    fn drop(&mut self) {
        release_tensor(&mut self.0);
    }
}

/// Converts to an object that any library's `from_dlpack`, and `numpy.asarray`, imports without a
/// copy. The object has the attributes `shape`, `dtype` and `device`.
impl<'py> IntoPyObject<'py> for Tensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Bound::new(py, PyDlpackTensor(make_writable_if_unshared(self))).map(Bound::into_any)
    }
}

/// Converts `tensor` to an array of the same library as `example`, such as NumPy, PyTorch, CuPy or
/// JAX. If that library has no `from_dlpack`, returns the result of `tensor.into_pyobject`.
///
/// The memory is shared whenever the library supports its layout. A read-only host tensor is copied
/// for every library except NumPy and dlferry, because the others ignore the read-only flag. A host
/// tensor is also copied if its strides are negative or unsupported by the library.
///
/// # Errors
/// Raises the exception of the library's `from_dlpack` if it rejects the tensor, and otherwise the
/// exceptions of [`to_numpy`] and [`to_capsule`].
pub fn to_array_like<'py>(
    tensor: Tensor,
    example: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = example.py();
    let tensor = make_writable_if_unshared(tensor);
    let _guard = CallGuard::start(py);
    let Some(library) = find_array_library(example)? else { return tensor.into_pyobject(py) };
    let name = library.getattr("__name__")?;
    if name.eq("numpy")? {
        return to_numpy(py, &tensor, CopyPolicy::IfNeeded);
    }
    let is_host = tensor.device().is_host();
    let convert = |tensor: Tensor| library.call_method1("from_dlpack", (tensor,));
    let convert_copy = || convert(detach_if_large(py, tensor.nbytes(), || tensor.deep_copy())?);
    if tensor.is_readonly() && is_host && name.ne("dlferry")? {
        return convert_copy();
    }
    // DLPack has no way to query which strides a library supports. JAX, for example, accepts only
    // dense layouts.
    let is_strided = is_host && !tensor.is_contiguous();
    match convert(tensor.clone()) {
        Err(error) if is_strided && error.is_instance_of::<PyException>(py) => convert_copy(),
        result => result,
    }
}

/// Finds the module whose `from_dlpack` creates arrays of the same library as `example`.
fn find_array_library<'py>(example: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    if let Some(namespace) = example.getattr_opt("__array_namespace__")? {
        return namespace.call0().map(Some);
    }
    let modules = example.py().import("sys")?.getattr("modules")?;
    for class in example.get_type().mro() {
        let module: String = class.getattr("__module__")?.str()?.extract()?;
        let package = modules.call_method1("get", (module.split('.').next(),))?;
        // A script may have imported another library's function under that name.
        if module != "__main__" && package.hasattr("from_dlpack")? {
            return Ok(Some(package));
        }
    }
    Ok(None)
}
