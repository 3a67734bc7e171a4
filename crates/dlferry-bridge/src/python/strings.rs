//! Converts string tensors to and from NumPy arrays.
//!
//! Bytes that are not UTF-8 correspond to lone surrogates, as in `os.fsdecode`.
#![allow(unsafe_code)]

use std::{ffi::c_char, mem, slice};

use pyo3::{
    ffi,
    prelude::*,
    types::{PyBytes, PyList, PyString},
};

use super::{
    errors::get_type_name,
    numpy_abi::{NumpyApi, OBJECT_TYPE_NUMBER, PlainArray, UNICODE_TYPE_NUMBER, get_type_number},
};
use crate::{CopyPolicy, DType, StringTensor, error, intern, tensor::strings::StringBuffer};

/// Appends the `str` or `bytes` object `item` to `buffer`.
#[inline(always)]
pub fn append_string(buffer: &mut StringBuffer, item: &Bound<'_, PyAny>) -> PyResult<()> {
    if let Ok(text) = item.cast_exact::<PyString>()
        && let Ok(text) = text.to_str()
    {
        buffer.push_string(text.as_bytes());
        return Ok(());
    }
    append_other_string(buffer, item)
}

/// Appends an `item` that is not an exact `str` of valid Unicode.
fn append_other_string(buffer: &mut StringBuffer, item: &Bound<'_, PyAny>) -> PyResult<()> {
    if let Ok(bytes) = item.cast::<PyBytes>() {
        buffer.push_string(bytes.as_bytes());
    } else if item.is_instance_of::<PyString>() {
        let (encoding, errors) = (c"utf-8".as_ptr(), c"surrogateescape".as_ptr());
        // SAFETY: `item` is a live `str`, and the result is a new reference or null.
        let bytes = unsafe {
            let bytes = ffi::PyUnicode_AsEncodedString(item.as_ptr(), encoding, errors);
            Bound::from_owned_ptr_or_err(item.py(), bytes)?
        };
        buffer.push_string(bytes.cast::<PyBytes>()?.as_bytes());
    } else {
        let name = get_type_name(item);
        return Err(error!(ArgumentType, "expected strings, but got {name}").into());
    }
    Ok(())
}

/// Copies a NumPy array of strings, of bytes, or of objects of those types.
pub fn from_string_array(array: &Bound<'_, PyAny>) -> PyResult<StringTensor> {
    let py = array.py();
    NumpyApi::get_or_load(py)?;
    let plain_array = PlainArray::from_object(array);
    if let Some(PlainArray { data, shape, type_number, .. }) = &plain_array
        && let len @ 1.. = shape.iter().product::<i64>() as usize
    {
        let mut buffer = StringBuffer::with_capacity(len);
        if *type_number == OBJECT_TYPE_NUMBER {
            for index in 0..len {
                // SAFETY: the array has `len` contiguous references. NumPy reads null as None.
                let item = unsafe {
                    let item = data.cast::<*mut ffi::PyObject>().add(index).read();
                    Bound::from_borrowed_ptr_or_opt(py, item)
                };
                append_string(&mut buffer, &item.unwrap_or_else(|| py.None().into_bound(py)))?;
            }
            return Ok(buffer.into_tensor(shape)?);
        }
        if *type_number == UNICODE_TYPE_NUMBER
            && let width @ 1.. = array.getattr(intern!(py, "itemsize"))?.extract::<usize>()? / 4
        {
            // SAFETY: the array has `len` contiguous, aligned items of `width` code points.
            let code_points = unsafe { slice::from_raw_parts(data.cast::<u32>(), len * width) };
            if code_points.chunks(width).all(|item| buffer.push_utf32(item)) {
                return Ok(buffer.into_tensor(shape)?);
            }
        }
    }
    let shape: Vec<i64> = array.getattr(intern!(py, "shape"))?.extract()?;
    let items = array.call_method0(intern!(py, "ravel"))?.call_method0(intern!(py, "tolist"))?;
    let mut buffer = StringBuffer::with_capacity(items.len()?);
    items.try_iter()?.try_for_each(|item| append_string(&mut buffer, &item?))?;
    Ok(buffer.into_tensor(&shape)?)
}

/// Shares the memory of a contiguous Unicode array, for a call that writes it and then drops the
/// result. Returns `None` for any other object, and for an array that contains a surrogate.
pub fn share_unicode_array(object: &Bound<'_, PyAny>) -> Option<StringTensor> {
    let py = object.py();
    if object.get_type().name().ok()? == "ndarray" {
        NumpyApi::get_or_load(py).ok()?;
    }
    let mut array =
        PlainArray::from_object(object).filter(|array| array.type_number == UNICODE_TYPE_NUMBER)?;
    let width = object.getattr(intern!(py, "itemsize")).ok()?.extract::<i64>().ok()? / 4;
    let cell_shape = [array.shape.iter().product(), width];
    let shape = mem::replace(&mut array.shape, cell_shape[..].into());
    array.type_number = get_type_number(DType::UINT32)?;
    StringTensor::from_utf32(array.to_tensor(CopyPolicy::Never)?.ok()?, &shape).ok()
}

/// Decodes `bytes` to a `str`, so that different invalid bytes stay different.
#[inline]
pub fn decode_string<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let (text, len) = (bytes.as_ptr().cast::<c_char>(), bytes.len() as isize);
    // SAFETY: `text` points to `len` bytes, and the result is a new reference or null.
    unsafe {
        let string = ffi::PyUnicode_DecodeUTF8(text, len, c"surrogateescape".as_ptr());
        Bound::from_owned_ptr_or_err(py, string)
    }
}

/// Copies `strings` to a NumPy array of `str` objects.
pub fn to_string_array<'py>(
    py: Python<'py>,
    strings: &StringTensor,
) -> PyResult<Bound<'py, PyAny>> {
    let items = strings.iter().map(|string| decode_string(py, string));
    if let Some(api) = NumpyApi::get_or_load(py)? {
        return api.create_object_array(py, strings.shape(), items);
    }
    let items = PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?;
    let array = py.import("numpy")?.call_method1("array", (items, "O"))?;
    array.call_method1("reshape", (strings.shape(),))
}
