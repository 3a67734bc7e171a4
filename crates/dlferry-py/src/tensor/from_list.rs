//! Converts Python numbers and strings, and nested lists of them, to a declared dtype.
//!
//! Regular lists of built-in values that fit a built-in dtype are converted here. Everything else
//! goes through NumPy, and `_numpy.py` reports the numbers that do not fit.

use dlferry::{DType, Element, StringTensor, Tensor, Value};
use dlferry_bridge::{
    intern,
    internal::{
        MAX_RANK, Size, StringBuffer,
        python::{append_string, from_string_array, make_writable_if_unshared},
    },
};
use pyo3::{
    prelude::*,
    types::{PyBool, PyFloat, PyInt, PyList, PyTuple},
};
use smallvec::SmallVec;

use crate::python_modules::NUMPY_HELPERS;

/// Converts `values` to a tensor of `dtype`.
pub(super) fn convert_numbers(values: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Value> {
    let tensor = match dtype {
        DType::FLOAT32 => collect_elements(values, |item| {
            let wide = read_float(item)?;
            Some(wide as f32).filter(|rounded| rounded.is_finite() == wide.is_finite())
        }),
        DType::FLOAT64 => collect_elements(values, read_float),
        DType::BOOL => collect_elements(values, |item| {
            read_integer::<u8>(item).filter(|&number| number <= 1).map(|number| number == 1)
        }),
        DType::INT8 => collect_elements(values, read_integer::<i8>),
        DType::INT16 => collect_elements(values, read_integer::<i16>),
        DType::INT32 => collect_elements(values, read_integer::<i32>),
        DType::INT64 => collect_elements(values, read_integer::<i64>),
        DType::UINT8 => collect_elements(values, read_integer::<u8>),
        DType::UINT16 => collect_elements(values, read_integer::<u16>),
        DType::UINT32 => collect_elements(values, read_integer::<u32>),
        DType::UINT64 => collect_elements(values, read_integer::<u64>),
        _ => None,
    };
    let tensor = match tensor {
        Some(tensor) => tensor,
        None => NUMPY_HELPERS
            .get(values.py())?
            .call_method1(intern!(values.py(), "from_python_values"), (values, dtype.to_string()))?
            .extract()?,
    };
    // Under `copy=False` an output may share this tensor, and outputs are writable.
    Ok(make_writable_if_unshared(tensor).into())
}

/// Converts `values` to a tensor of strings.
pub(super) fn convert_strings(values: &Bound<'_, PyAny>) -> PyResult<StringTensor> {
    if let Some(shape) = find_shape(values) {
        let mut buffer = StringBuffer::with_capacity(shape.first().map_or(1, |&dim| dim as usize));
        if visit_items(values, &shape, &mut |item| append_string(&mut buffer, item).ok()).is_some()
        {
            return Ok(buffer.into_tensor(&shape)?);
        }
    }
    from_string_array(&values.py().import("numpy")?.call_method1("array", (values, "O"))?)
}

fn collect_elements<T: Element>(
    values: &Bound<'_, PyAny>,
    read_element: impl Fn(&Bound<'_, PyAny>) -> Option<T>,
) -> Option<Tensor> {
    let shape = find_shape(values)?;
    let mut elements = Vec::new();
    elements.try_reserve_exact(Size::from_shape(&shape, 8).ok()?.len).ok()?;
    visit_items(values, &shape, &mut |item| read_element(item).map(|item| elements.push(item)))?;
    Tensor::from_vec(elements, &shape).ok()
}

#[inline]
fn read_float(item: &Bound<'_, PyAny>) -> Option<f64> {
    match item.cast::<PyFloat>() {
        Ok(float) => Some(float.value()),
        Err(_) => read_integer::<i64>(item).map(|integer| integer as f64),
    }
}

#[inline]
fn read_integer<T: TryFrom<i64>>(item: &Bound<'_, PyAny>) -> Option<T> {
    if !item.is_exact_instance_of::<PyInt>() && !item.is_exact_instance_of::<PyBool>() {
        return None;
    }
    item.extract::<i64>().ok()?.try_into().ok()
}

/// Returns the lengths of the first list at each depth, or `None` if they are nested too deeply.
fn find_shape(values: &Bound<'_, PyAny>) -> Option<SmallVec<[i64; 8]>> {
    let mut shape = SmallVec::new();
    let mut first = values.clone();
    while first.is_exact_instance_of::<PyList>() || first.is_exact_instance_of::<PyTuple>() {
        if shape.len() == MAX_RANK {
            return None;
        }
        shape.push(first.len().ok()? as i64);
        let Ok(item) = first.get_item(0) else { break };
        first = item;
    }
    Some(shape)
}

/// Calls `visit` on each innermost item, in row-major order. Returns `None` if `visit` does, or if
/// `values` are not nested lists or tuples of `shape`.
fn visit_items(
    values: &Bound<'_, PyAny>,
    shape: &[i64],
    visit: &mut impl FnMut(&Bound<'_, PyAny>) -> Option<()>,
) -> Option<()> {
    let Some((&len, item_shape)) = shape.split_first() else { return visit(values) };
    let visit_item = |item: Bound<'_, PyAny>| {
        if item_shape.is_empty() { visit(&item) } else { visit_items(&item, item_shape, visit) }
    };
    match (values.cast_exact::<PyList>(), values.cast_exact::<PyTuple>()) {
        (Ok(list), _) if list.len() as i64 == len => list.iter().try_for_each(visit_item),
        (_, Ok(tuple)) if tuple.len() as i64 == len => tuple.iter().try_for_each(visit_item),
        _ => None,
    }
}
