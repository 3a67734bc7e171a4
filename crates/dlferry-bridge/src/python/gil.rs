//! Lets other Python threads run during a large copy.

use pyo3::{marker::Ungil, prelude::*};

/// The minimum size of a copy for which the GIL is released.
pub const LARGE_COPY_BYTES: usize = 64 << 10;

/// Runs `operation`, which may copy `nbytes`, and releases the GIL if that is a large copy.
#[inline]
pub fn detach_if_large<T: Ungil>(
    py: Python<'_>,
    nbytes: usize,
    operation: impl FnOnce() -> T + Ungil,
) -> T {
    if nbytes < LARGE_COPY_BYTES { operation() } else { py.detach(operation) }
}
