//! Converts string tensors to and from `OrtValue`s. ONNX Runtime stores each element as a C++
//! string, so the conversion always copies.
#![allow(unsafe_code)]

use dlferry_bridge::{
    Result, StringTensor,
    internal::{Size, StringBuffer},
};

use crate::{
    api::{OwnedValue, call, create, get, get_default_allocator, sys},
    value::elements,
};

/// The number of strings from which one `FillStringTensor` is faster than a call for each string.
const MIN_FILL_COUNT: usize = 16;
const MAX_MEAN_FILL_BYTES: usize = 32;

pub(crate) fn create_value(strings: &StringTensor) -> Result<OwnedValue> {
    let shape = strings.shape();
    // SAFETY: the value is created with the shape of `strings`.
    unsafe {
        let value = create!(CreateTensorAsOrtValue(
            get_default_allocator()?,
            shape.as_ptr(),
            shape.len(),
            elements::STRING
        ))?;
        write_elements(value.ptr(), strings)?;
        Ok(value)
    }
}

/// # Safety
/// `value` must be a valid string tensor of the shape of `strings`.
pub(crate) unsafe fn write_elements(
    value: *mut sys::OrtValue,
    strings: &StringTensor,
) -> Result<()> {
    // SAFETY: the caller upholds this function's contract.
    if strings.len() >= MIN_FILL_COUNT && unsafe { try_fill_elements(value, strings)? } {
        return Ok(());
    }
    for (index, string) in strings.iter().enumerate() {
        // SAFETY: each buffer is resized to `string.len()`, which also preserves embedded NUL
        // bytes.
        unsafe {
            let buffer = get!(GetResizedStringTensorElementBuffer(value, index, string.len()))?;
            buffer.cast::<u8>().copy_from_nonoverlapping(string.as_ptr(), string.len());
        }
    }
    Ok(())
}

/// Writes all elements in one call, from a NUL-terminated copy. Writes nothing and returns `false`
/// if a string contains NUL, or if the strings are too long for the copy to be faster.
///
/// # Safety
/// As for [`write_elements`].
unsafe fn try_fill_elements(value: *mut sys::OrtValue, strings: &StringTensor) -> Result<bool> {
    let text_bytes: usize = strings.iter().map(|string| string.len() + 1).sum();
    if text_bytes / MAX_MEAN_FILL_BYTES > strings.len() {
        return Ok(false);
    }
    // The bytes between the strings keep this nonzero value until the text is searched for NUL.
    let mut text = vec![1u8; text_bytes];
    let (mut start, mut starts) = (0, Vec::with_capacity(strings.len()));
    for string in strings.iter() {
        text[start..start + string.len()].copy_from_slice(string);
        starts.push(start);
        start += string.len() + 1;
    }
    if text.contains(&0) {
        return Ok(false);
    }
    starts.iter().skip(1).chain([&text_bytes]).for_each(|next_start| text[next_start - 1] = 0);
    let pointers: Vec<_> =
        starts.into_iter().map(|start| text.as_ptr().wrapping_add(start).cast()).collect();
    // SAFETY: there is one NUL-terminated string for each element, and ONNX Runtime copies them.
    unsafe { call!(FillStringTensor(value, pointers.as_ptr(), pointers.len()))? };
    Ok(true)
}

/// Copies the strings of a string tensor.
///
/// # Safety
/// `value` must be a valid string tensor of this shape.
pub(crate) unsafe fn read_elements(
    value: *const sys::OrtValue,
    shape: &[i64],
) -> Result<StringTensor> {
    let len = Size::from_shape(shape, 1)?.len;
    let mut offsets = vec![0; len + 1];
    // SAFETY: both buffers have the sizes that are passed with them.
    let text = unsafe {
        let mut text = vec![0u8; get!(GetStringTensorDataLength(value))?];
        call!(GetStringTensorContent(
            value,
            text.as_mut_ptr().cast(),
            text.len(),
            offsets.as_mut_ptr(),
            len
        ))?;
        text
    };
    // ONNX Runtime returns the start offsets, and the last string ends at `text.len()`.
    offsets[len] = text.len();
    StringBuffer { text, offsets }.into_tensor(shape)
}
