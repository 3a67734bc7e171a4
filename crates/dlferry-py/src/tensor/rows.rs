//! Iteration over a tensor's first axis, and the row views that it creates on first use.
#![allow(unsafe_code)]

use std::{
    ops::Deref,
    sync::{
        OnceLock,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use dlferry::Tensor;
use dlferry_bridge::internal::{Index, index_tensor, python::release_tensor};
use pyo3::{ffi, prelude::*};

use crate::tensor::{indexing, numeric::PyTensor};

/// The tensor of a Python object. A row's view is deferred, since it costs more than the object.
pub(crate) enum LazyTensor {
    Ready(Tensor),
    /// The row `index` of `parent`. `view` is dropped first, so it never calls a deleter.
    Row {
        view: OnceLock<Tensor>,
        parent: Py<PyTensor>,
        index: i64,
    },
}

impl Deref for LazyTensor {
    type Target = Tensor;

    #[inline]
    fn deref(&self) -> &Tensor {
        match self {
            Self::Ready(tensor) => tensor,
            Self::Row { view, parent, index } => view.get_or_init(|| {
                index_tensor(&parent.get().tensor, &[Index::Single(*index)])
                    .expect("the row is in range and starts on a byte boundary")
            }),
        }
    }
}

impl Drop for LazyTensor {
    #[inline]
    fn drop(&mut self) {
        if let Self::Ready(tensor) = self {
            release_tensor(tensor);
        }
    }
}

/// Returns the row `index` of `parent`, which must be in range.
#[inline]
pub(crate) fn get_row(parent: &Bound<'_, PyTensor>, index: i64) -> PyResult<PyTensor> {
    let tensor = &parent.get().tensor;
    if tensor.dtype().is_sub_byte() {
        return indexing::select_view(tensor, &[Index::Single(index)]).map(PyTensor::from);
    }
    let parent = parent.clone().unbind();
    Ok(PyTensor { tensor: LazyTensor::Row { view: OnceLock::new(), parent, index } })
}

/// An iterator over the rows at `range(next_index, stop, step)`.
#[pyclass(name = "TensorIterator", module = "dlferry", frozen)]
pub(crate) struct RowIterator {
    parent: Py<PyTensor>,
    next_index: AtomicI64,
    stop: i64,
    step: i64,
}

impl RowIterator {
    pub fn new(parent: &Bound<'_, PyTensor>, start: i64, stop: i64, step: i64) -> Self {
        Self { parent: parent.clone().unbind(), next_index: start.into(), stop, step }
    }
}

#[pymethods]
impl RowIterator {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTensor>>> {
        // Without a GIL, two threads may get the same row, as with a list's iterator.
        let index = self.next_index.load(Relaxed);
        if index == self.stop {
            return Ok(None);
        }
        self.next_index.store(index + self.step, Relaxed);
        let row = Bound::new(py, get_row(self.parent.bind(py), index)?)?;
        // A tensor reports no references to the garbage collector, which would still spend most of
        // the time of `list(tensor)` on visiting the rows.
        // SAFETY: `row` is alive, and Python can free an object that is no longer tracked.
        unsafe {
            if ffi::PyObject_GC_IsTracked(row.as_ptr()) != 0 {
                ffi::PyObject_GC_UnTrack(row.as_ptr().cast());
            }
        }
        Ok(Some(row))
    }
}
