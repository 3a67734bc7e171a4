//! Lock-free, lazily initialized Python values.
//!
//! PyO3's cells release the GIL while they are locked. If another thread forks at that moment, the
//! child inherits the lock and deadlocks.

use once_cell::race::OnceBox;
use pyo3::{prelude::*, types::PyString};

/// A module that is imported when it is first needed.
pub struct LazyModule {
    name: &'static str,
    module: OnceBox<Py<PyModule>>,
}

impl LazyModule {
    /// Creates a handle for the module with the fully qualified `name`.
    pub const fn new(name: &'static str) -> Self {
        Self { name, module: OnceBox::new() }
    }

    /// Returns the module, importing it on the first call.
    #[inline]
    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyModule>> {
        let import = || py.import(self.name).map(|module| Box::new(module.unbind()));
        Ok(self.module.get_or_try_init(import)?.bind(py))
    }
}

/// The cache for one call site of [`intern`](crate::intern).
#[derive(Default)]
pub struct Interned(OnceBox<Py<PyString>>);

impl Interned {
    /// Creates an empty cache.
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    /// Returns the interned string, creating it from `text` on the first call.
    #[inline]
    pub fn get<'py>(&self, py: Python<'py>, text: &str) -> &Bound<'py, PyString> {
        self.0.get_or_init(|| Box::new(PyString::intern(py, text).unbind())).bind(py)
    }
}

/// Returns a string literal as an interned Python string, cached per call site.
#[doc(hidden)]
#[macro_export]
macro_rules! intern {
    ($py:expr, $text:literal) => {{
        use $crate::internal::python::Interned;
        static INTERNED: Interned = Interned::new();
        INTERNED.get($py, $text)
    }};
}
