//! A Python extension that takes and returns the arrays of any library, with the feature `pyo3`.

use pyo3::prelude::*;

#[pymodule]
mod pyo3_example {
    use dlferry::{CopyPolicy, Tensor, python};
    use pyo3::prelude::*;

    /// Doubles the float32 values of `x`. Any library's `from_dlpack` accepts the result.
    #[pyfunction]
    fn double_values(x: Tensor) -> PyResult<Tensor> {
        let x = x.to_host()?.contiguous(CopyPolicy::IfNeeded)?;
        let values = x.as_slice::<f32>()?.iter().map(|value| 2.0 * value).collect();
        Ok(Tensor::from_vec(values, x.shape())?)
    }

    /// Returns a view of the first `count` rows as an array of the same library, for any dtype and
    /// device.
    #[pyfunction]
    fn get_first_rows<'py>(array: &Bound<'py, PyAny>, count: i64) -> PyResult<Bound<'py, PyAny>> {
        let tensor = python::from_object(array, CopyPolicy::IfNeeded)?;
        python::to_array_like(tensor.slice_axis(0, ..count, CopyPolicy::IfNeeded)?, array)
    }

    /// Converts `x` to an array of the same library as `example`.
    #[pyfunction]
    fn convert_like<'py>(x: Tensor, example: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        python::to_array_like(x, example)
    }
}
