//! `dlferry.CancelToken`.

use pyo3::prelude::*;

/// A token that cancels runs from any thread. Any number of runs may share one token.
#[pyclass(name = "CancelToken", module = "dlferry", frozen)]
pub(crate) struct PyCancelToken {
    token: dlferry::CancelToken,
    parents: Vec<dlferry::CancelToken>,
}

impl PyCancelToken {
    /// Returns this token and its parents. Cancelling any of them stops a run.
    pub fn get_tokens(&self) -> impl Iterator<Item = &dlferry::CancelToken> {
        [&self.token].into_iter().chain(&self.parents)
    }
}

#[pymethods]
impl PyCancelToken {
    #[new]
    fn new() -> Self {
        Self { token: dlferry::CancelToken::new(), parents: Vec::new() }
    }

    /// Cancel every run that uses this token, without waiting for it.
    ///
    /// An active run stops before its next node, and a later run before it starts. Each raises
    /// `CancelledError`.
    fn cancel(&self) {
        self.token.cancel();
    }

    /// Whether `cancel` has been called.
    #[getter]
    fn cancelled(&self) -> bool {
        self.get_tokens().any(dlferry::CancelToken::is_cancelled)
    }

    /// Returns a token that is cancelled with this one or with `other`, or independently.
    #[pyo3(signature = (other=None))]
    fn _create_child(&self, other: Option<&Self>) -> Self {
        let parents = self.get_tokens().chain(other.into_iter().flat_map(Self::get_tokens));
        Self { token: dlferry::CancelToken::new(), parents: parents.cloned().collect() }
    }

    fn __repr__(&self) -> &'static str {
        if self.cancelled() { "<dlferry.CancelToken, cancelled>" } else { "<dlferry.CancelToken>" }
    }
}
