//! Caches the type numbers that NumPy assigns to the dtypes of ml_dtypes at run time, so that their
//! arrays can be read and created through NumPy's binary interface.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use pyo3::prelude::*;

use crate::{DType, intern};

/// NumPy's first type number for a registered dtype.
const FIRST_USER_TYPE_NUMBER: c_int = 256;

/// The type number of each dtype in [`DType::all`], or 0 if none is cached.
static TYPE_NUMBERS: [AtomicI32; 64] = [const { AtomicI32::new(0) }; 64];

/// Caches the type number of `numpy_dtype`, which corresponds to `dtype`, if it is from ml_dtypes.
/// Sub-byte dtypes are excluded because they need packing, and complex ones because no unsigned
/// integer has both their size and their alignment.
pub(super) fn cache_type_number(dtype: DType, numpy_dtype: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = numpy_dtype.py();
    if let 8 | 16 = dtype.bits()
        && let Some(entry) = find_entry(dtype)
        && entry.load(Relaxed) == 0
        && let number @ FIRST_USER_TYPE_NUMBER.. =
            numpy_dtype.getattr(intern!(py, "num"))?.extract::<c_int>()?
        && numpy_dtype.getattr("type")?.getattr("__module__")?.eq("ml_dtypes")?
    {
        entry.store(number, Relaxed);
    }
    Ok(())
}

/// Returns the cached type number of `dtype`.
pub(super) fn find_type_number(dtype: DType) -> Option<c_int> {
    Some(find_entry(dtype)?.load(Relaxed)).filter(|&number| number != 0)
}

/// Returns the dtype whose cached type number is `number`.
pub(super) fn find_dtype(number: c_int) -> Option<DType> {
    if number < FIRST_USER_TYPE_NUMBER {
        return None;
    }
    DType::all().nth(TYPE_NUMBERS.iter().position(|entry| entry.load(Relaxed) == number)?)
}

fn find_entry(dtype: DType) -> Option<&'static AtomicI32> {
    TYPE_NUMBERS.get(DType::all().position(|named_dtype| named_dtype == dtype)?)
}
