//! `dlferry.StringTensor`.

use dlferry_bridge::internal::python::to_string_array;
use pyo3::{
    prelude::*,
    types::{PyBytes, PyList, PyTuple},
};

use crate::tensor::numeric::require_single_element;

/// A tensor of strings, which DLPack does not support. `as_tensor` creates one from a NumPy array.
#[pyclass(name = "StringTensor", module = "dlferry", frozen)]
pub(crate) struct PyStringTensor(pub dlferry::StringTensor);

impl PyStringTensor {
    fn to_bytes_list<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, self.0.iter().map(|string| PyBytes::new(py, string)))
    }
}

#[pymethods]
impl PyStringTensor {
    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// Always "string".
    #[getter]
    fn dtype(&self) -> &'static str {
        "string"
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.0.shape().len()
    }

    /// The number of strings.
    #[getter]
    fn size(&self) -> usize {
        self.0.len()
    }

    /// Convert the tensor to nested lists.
    ///
    /// Returns:
    ///     Nested lists of `str`, or one `str` for rank 0.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.numpy(py)?.call_method0("tolist")
    }

    /// Extract the only element.
    ///
    /// Returns:
    ///     The element as a `str`.
    ///
    /// Raises:
    ///     ValueError: The tensor does not have exactly one element.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        require_single_element(self.0.len())?;
        self.numpy(py)?.call_method0("item")
    }

    /// Copy the tensor to a NumPy array.
    ///
    /// Returns:
    ///     An array of `str` objects. Bytes that are not UTF-8 become lone surrogates, as in
    ///     `os.fsdecode`, and convert back to the same bytes.
    pub fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_string_array(py, &self.0)
    }

    /// Copy the tensor to a NumPy array, for `numpy.asarray`.
    ///
    /// Args:
    ///     dtype: The dtype to cast to. By default, `object`.
    ///     copy: True or None, because strings are always copied.
    ///
    /// Returns:
    ///     The result of `numpy()`, cast to `dtype`.
    ///
    /// Raises:
    ///     BufferError: `copy` is False.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlferry::CopyPolicy::from(copy).must_copy(Some(dlferry::CopyReason::TypedField))?;
        let array = self.numpy(py)?;
        match dtype {
            Some(dtype) => array.call_method1("astype", (dtype,)),
            None => Ok(array),
        }
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let rebuild = py.import("dlferry._native")?.getattr("_rebuild_strings")?;
        (rebuild, (self.to_bytes_list(py)?, self.shape(py)?)).into_pyobject(py)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        const PREVIEW_COUNT: usize = 6;
        let leading_items =
            PyList::new(py, self.0.iter().take(PREVIEW_COUNT).map(String::from_utf8_lossy))?
                .to_string();
        let preview = if self.0.len() > PREVIEW_COUNT {
            format!("{}, ...]", leading_items.trim_end_matches(']'))
        } else {
            leading_items
        };
        Ok(format!("dlferry.StringTensor({preview}, shape={})", self.shape(py)?))
    }
}

/// Unpickles a string tensor. Stored pickles reference this function, so its name and signature are
/// fixed.
#[pyfunction(name = "_rebuild_strings")]
pub(crate) fn rebuild_strings(
    items: Vec<Bound<'_, PyBytes>>,
    shape: Vec<i64>,
) -> PyResult<PyStringTensor> {
    let strings = dlferry::StringTensor::new(items.iter().map(|item| item.as_bytes()), &shape)?;
    Ok(PyStringTensor(strings))
}
