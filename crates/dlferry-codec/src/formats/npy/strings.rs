//! NumPy's fixed-width strings.

use dlferry_bridge::{DType, Result, StringTensor, Tensor, bail};

use super::header::{Element, Header};

/// Decodes the stored cells, which `read_elements` returns as a tensor of a dtype and a shape.
pub(super) fn decode_strings(
    header: &Header,
    read_elements: impl FnOnce(DType, &[i64]) -> Result<Tensor>,
) -> Result<StringTensor> {
    let (dtype, width) = match header.element {
        Element::Bytes(width) => (DType::UINT8, width),
        Element::Unicode(width) => (DType::UINT32, width),
        Element::Number(dtype) => bail!(DType, "expected strings, found {dtype}"),
    };
    let nbytes = header.nbytes()?;
    let count = nbytes / (width * dtype.bits() / 8);
    let cells = read_elements(dtype, &[count as i64, width as i64])?;
    // A string tensor aborts if an allocation fails while it grows. A trial allocation of twice the
    // estimated size reports that as an error instead.
    let estimated_len = count.saturating_mul(size_of::<usize>()).saturating_add(nbytes);
    let trial_len = estimated_len.saturating_mul(2);
    let mut trial = Vec::<u8>::new();
    if trial.try_reserve_exact(trial_len).is_err() {
        bail!(OutOfMemory, "could not allocate {trial_len} bytes: out of host memory");
    }
    drop(std::hint::black_box(trial));
    let mut shape = header.shape.clone();
    if header.fortran {
        shape.reverse();
    }
    let strings = if dtype == DType::UINT32 {
        StringTensor::from_utf32(cells, &shape)?
    } else {
        let strings = cells.as_bytes()?.chunks(width).map(|cell| {
            &cell[..cell.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
        });
        StringTensor::new(strings, &shape)?
    };
    if header.fortran { strings.reverse_axes() } else { Ok(strings) }
}

/// Encodes as NumPy's Unicode type (`U`) if every string is UTF-8, and as bytes (`S`) otherwise.
pub(super) fn encode_strings(strings: &StringTensor) -> Result<(Element, Tensor)> {
    if let Some(cells) = strings.as_utf32() {
        return Ok((Element::Unicode(cells.shape()[1] as usize), cells.clone()));
    }
    if let Some(index) = strings.iter().position(|string| string.ends_with(&[0])) {
        bail!(OutOfRange, "string {index} ends in a NUL, which NumPy would strip");
    }
    let count_units = |string: &[u8]| {
        if string.is_ascii() {
            return Some(string.len());
        }
        str::from_utf8(string).ok().map(|text| text.chars().count())
    };
    let unicode_width =
        strings.iter().try_fold(1, |width, string| Some(count_units(string)?.max(width)));
    let allocate_cells =
        |dtype, width: usize| Tensor::zeros(dtype, &[strings.len() as i64, width as i64]);
    let Some(width) = unicode_width else {
        let width = strings.iter().map(<[u8]>::len).fold(1, usize::max);
        let mut data = allocate_cells(DType::UINT8, width)?;
        for (cell, string) in data.as_bytes_mut()?.chunks_mut(width).zip(strings.iter()) {
            cell[..string.len()].copy_from_slice(string);
        }
        return Ok((Element::Bytes(width), data));
    };
    let mut data = allocate_cells(DType::UINT32, width)?;
    for (cell, string) in data.as_mut_slice::<u32>()?.chunks_mut(width).zip(strings.iter()) {
        if string.is_ascii() {
            cell.iter_mut().zip(string).for_each(|(unit, &byte)| *unit = byte.into());
        } else if let Ok(text) = str::from_utf8(string) {
            cell.iter_mut().zip(text.chars()).for_each(|(unit, c)| *unit = c.into());
        }
    }
    Ok((Element::Unicode(width), data))
}
