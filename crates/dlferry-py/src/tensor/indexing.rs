//! Python subscripts, and the arguments of a tensor's `reshape` and `permute`.

use dlferry::{ErrorKind, Tensor, error};
use dlferry_bridge::internal::{Index, index_tensor};
use pyo3::{
    prelude::*,
    types::{PyBool, PyEllipsis, PyInt, PySlice, PyTuple},
};
use smallvec::{SmallVec, smallvec};

use crate::{
    errors::{get_type_name, raise},
    python_modules::ERRORS,
};

/// Returns the view `tensor[key]`, by NumPy's rules for basic indexing.
pub(crate) fn get_item(tensor: &Tensor, key: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let keys: SmallVec<[_; 6]> = match key.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter().collect(),
        Err(_) => smallvec![key.clone()],
    };
    let ellipsis_count = keys.iter().filter(|key| key.is_instance_of::<PyEllipsis>()).count();
    let index_count = keys.iter().filter(|key| !key.is_none()).count() - ellipsis_count;
    let rank = tensor.shape().len();
    if ellipsis_count > 1 {
        return Err(make_index_error(format!(
            "an index can have only one ellipsis, got {ellipsis_count}"
        )));
    }
    if index_count > rank {
        return Err(make_index_error(format!(
            "too many indices: the tensor has rank {rank}, got {index_count} indices"
        )));
    }
    let mut indices = SmallVec::<[_; 6]>::new();
    let mut axis = 0;
    for key in &keys {
        if key.is_none() {
            indices.push(Index::NewAxis);
        } else if key.is_instance_of::<PyEllipsis>() {
            let skipped = &tensor.shape()[axis..axis + rank - index_count];
            indices.extend(skipped.iter().map(|&len| Index::Range { start: 0, len, step: 1 }));
            axis += skipped.len();
        } else {
            indices.push(parse_axis_index(key, axis, tensor.shape()[axis])?);
            axis += 1;
        }
    }
    select_view(tensor, &indices)
}

/// Returns the non-negative row index that `key` selects, if `key` is an `int` in range.
#[inline]
pub(crate) fn find_row_index(tensor: &Tensor, key: &Bound<'_, PyAny>) -> Option<i64> {
    wrap_index(key.cast_exact::<PyInt>().ok()?.extract().ok()?, *tensor.shape().first()?)
}

/// Maps an index in `-len..len` to `0..len`.
fn wrap_index(index: i64, len: i64) -> Option<i64> {
    (-len..len).contains(&index).then(|| if index < 0 { index + len } else { index })
}

pub(crate) fn select_view(tensor: &Tensor, indices: &[Index]) -> PyResult<Tensor> {
    index_tensor(tensor, indices).map_err(|error| match error.kind() {
        ErrorKind::Unsupported => error!(Unsupported, "{error}: call .numpy() first").into(),
        _ => error.into(),
    })
}

fn parse_axis_index(key: &Bound<'_, PyAny>, axis: usize, dim: i64) -> PyResult<Index> {
    if let Ok(slice) = key.cast::<PySlice>() {
        let range = slice.indices(dim as isize)?;
        return Ok(Index::Range {
            start: range.start as i64,
            len: range.slicelength as i64,
            step: range.step as i64,
        });
    }
    if !is_integer(key)? {
        raise!(
            ArgumentType,
            "an index must be an int, a slice, None or ..., got {}: for advanced indexing, call .numpy() first",
            get_type_name(key)
        );
    }
    match key.extract().ok().and_then(|index| wrap_index(index, dim)) {
        Some(index) => Ok(Index::Single(index)),
        None => Err(make_index_error(format!(
            "index {key} is out of range for axis {axis} of size {dim}"
        ))),
    }
}

/// Returns whether `key` is an integer index. A bool or a one-element array converts to an int, but
/// means advanced indexing.
fn is_integer(key: &Bound<'_, PyAny>) -> PyResult<bool> {
    if key.is_exact_instance_of::<PyInt>() {
        return Ok(true);
    }
    if key.is_instance_of::<PyBool>() || !key.hasattr("__index__")? {
        return Ok(false);
    }
    let (Some(rank), Some(dtype)) = (key.getattr_opt("ndim")?, key.getattr_opt("dtype")?) else {
        return Ok(true);
    };
    // NumPy computes a dtype's `str` in Python, which takes microseconds.
    let is_numpy_integer =
        dtype.getattr_opt("kind")?.is_some_and(|kind| matches!(kind.extract(), Ok('i' | 'u')));
    Ok(rank.eq(0)? && (is_numpy_integer || dtype.to_string().contains("int")))
}

fn make_index_error(message: String) -> PyErr {
    Python::attach(|py| {
        let exception = ERRORS.get(py)?.call_method1("IndexOutOfRangeError", (message,))?;
        Ok(PyErr::from_value(exception))
    })
    .unwrap_or_else(|error: PyErr| error)
}

/// Extracts `arguments`, which are the ints of the parameter `name`, or one sequence of them.
fn extract_ints(arguments: &Bound<'_, PyTuple>, name: &str) -> PyResult<Vec<i64>> {
    let extract_items = || arguments.iter().map(|item| item.extract()).collect::<PyResult<_>>();
    let ints = if arguments.len() == 1 && !arguments.get_item(0)?.is_exact_instance_of::<PyInt>() {
        arguments.get_item(0)?.extract().or_else(|_| extract_items())
    } else {
        extract_items()
    };
    let Ok(ints) = ints else {
        raise!(ArgumentType, "{name} must be ints, or one sequence of ints, got {arguments}");
    };
    Ok(ints)
}

/// Returns the non-negative axes that `permute(*arguments)` requests.
pub(crate) fn resolve_axes(
    tensor: &Tensor,
    arguments: &Bound<'_, PyTuple>,
) -> PyResult<Vec<usize>> {
    let rank = tensor.shape().len() as i64;
    let resolve_axis = |axis| match wrap_index(axis, rank) {
        Some(axis) => Ok(axis as usize),
        None => raise!(Shape, "axis {axis} is out of range for a tensor of rank {rank}"),
    };
    extract_ints(arguments, "axes")?.into_iter().map(resolve_axis).collect()
}

/// Returns the shape that `reshape(*arguments)` requests, with its -1 inferred.
pub(crate) fn resolve_shape(tensor: &Tensor, arguments: &Bound<'_, PyTuple>) -> PyResult<Vec<i64>> {
    let mut shape = extract_ints(arguments, "shape")?;
    let Some(unknown_axis) = shape.iter().position(|&dim| dim == -1) else { return Ok(shape) };
    let known_dims = shape.iter().enumerate().filter(|&(axis, _)| axis != unknown_axis);
    let product = known_dims.fold(1i64, |product, (_, &dim)| product.saturating_mul(dim.max(0)));
    let len = tensor.len() as i64;
    if product == 0 || len % product != 0 {
        raise!(Shape, "cannot reshape {len} elements to the shape {shape:?}");
    }
    shape[unknown_axis] = len / product;
    Ok(shape)
}
