//! Cancels runs from another thread. A token stores the flags of the runs that use it.

use std::{fmt, sync::Arc};

use dlferry_bridge::internal::ForkSafeMutex;

use super::{CallScope, CancellationFlag};

/// Cancels runs from any thread. Clones share one state, and any number of runs may use one token.
///
/// ```
/// use dlferry::{CancelToken, ErrorKind, Request, Session, SessionOptions, Tensor};
///
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
/// let session = Session::open(model, &SessionOptions::new())?;
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[1, 3])?;
/// let token = CancelToken::new();
/// token.cancel();
/// let result = session.run_with(Request::new().input("x", x).cancel(&token));
/// assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct CancelToken(Arc<ForkSafeMutex<State>>);

#[derive(Default)]
struct State {
    is_cancelled: bool,
    runs: Vec<Arc<CancellationFlag>>,
}

impl CancelToken {
    /// Creates a token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cancels each current run that uses this token before its next node, and each later run
    /// before it starts. Returns without waiting for the runs.
    pub fn cancel(&self) {
        let mut state = self.0.lock();
        state.is_cancelled = true;
        for run in &state.runs {
            run.cancel();
        }
    }

    /// Returns `true` if [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.lock().is_cancelled
    }

    /// Registers `call` for cancellation by this token, until the result is dropped.
    pub(crate) fn register_call<'a>(&'a self, call: &'a CallScope) -> Registration<'a> {
        let mut state = self.0.lock();
        if state.is_cancelled {
            call.flag.cancel();
        }
        state.runs.push(call.flag.clone());
        Registration { token: self, call }
    }
}

impl fmt::Debug for CancelToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelToken").field("is_cancelled", &self.is_cancelled()).finish()
    }
}

/// Removes a call from its token's list when it is dropped.
pub(crate) struct Registration<'a> {
    token: &'a CancelToken,
    call: &'a CallScope,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.token.0.lock().runs.retain(|run| !Arc::ptr_eq(run, &self.call.flag));
    }
}
