//! A method call with constant keyword arguments, without creating a bound method or a dict.
#![allow(unsafe_code)]

use std::ptr;

use pyo3::{
    ffi::PyObject,
    prelude::*,
    types::{PyDict, PyString, PyTuple},
};

type VectorcallMethod = unsafe extern "C" fn(
    *mut PyObject,
    *const *mut PyObject,
    usize,
    *mut PyObject,
) -> *mut PyObject;

const MAX_KEYWORDS: usize = 3;

pub(crate) struct KeywordCall {
    method: Py<PyString>,
    keywords: Py<PyDict>,
    names: Py<PyTuple>,
    values: Vec<Py<PyAny>>,
    vectorcall: Option<VectorcallMethod>,
}

impl KeywordCall {
    pub fn new(method: &Bound<'_, PyString>, keywords: &Bound<'_, PyDict>) -> PyResult<Self> {
        let vectorcall = if keywords.len() <= MAX_KEYWORDS { find_vectorcall() } else { None };
        Ok(Self {
            method: method.clone().unbind(),
            keywords: keywords.clone().unbind(),
            names: PyTuple::new(method.py(), keywords.keys())?.unbind(),
            values: keywords.values().iter().map(Bound::unbind).collect(),
            vectorcall,
        })
    }

    #[inline]
    pub fn call_method_on<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        let Some(vectorcall) = self.vectorcall else {
            return object.call_method(&self.method, (), Some(self.keywords.bind(py)));
        };
        let get_value = |index: usize| self.values.get(index).map_or(ptr::null_mut(), Py::as_ptr);
        let arguments: [_; 1 + MAX_KEYWORDS] =
            [object.as_ptr(), get_value(0), get_value(1), get_value(2)];
        // SAFETY: `object` is the only positional argument, and a live value follows for each name.
        unsafe {
            let result =
                vectorcall(self.method.as_ptr(), arguments.as_ptr(), 1, self.names.as_ptr());
            Bound::from_owned_ptr_or_err(py, result)
        }
    }
}

/// Looks up `PyObject_VectorcallMethod` dynamically. Python has exported it since 3.9, but it is
/// part of the stable ABI only since 3.12.
fn find_vectorcall() -> Option<VectorcallMethod> {
    #[cfg(unix)]
    // SAFETY: `symbol` is null, or a function with the signature `VectorcallMethod`.
    return unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"PyObject_VectorcallMethod".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<VectorcallMethod>>(symbol)
    };
    #[cfg(not(unix))]
    None
}
