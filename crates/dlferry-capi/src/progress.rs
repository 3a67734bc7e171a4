//! Adapts a C callback to the progress observer of a fold or a comparison.

use std::{
    ffi::{c_char, c_void},
    ops::ControlFlow,
};

use dlferry::fold::Stage;

use crate::status::to_c_message;

/// Receives the progress of a fold or a comparison, on the thread that started it: the `stage`,
/// such as "checking", and its `completed` and `total` steps. `stage` is valid during the call.
/// Returning false stops the work with DLFERRY_IO, before any file is replaced.
pub type DlferryProgress = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        stage: *const c_char,
        completed: usize,
        total: usize,
    ) -> bool,
>;

/// Returns an observer that calls `callback`, unless that is null.
///
/// # Safety
///
/// `callback` must be safe to call with `context` for as long as the observer is used.
pub(crate) unsafe fn make_observer(
    callback: DlferryProgress,
    context: *mut c_void,
) -> impl Fn(Stage, usize, usize) -> ControlFlow<()> + Send + Sync + 'static {
    let address = context.expose_provenance();
    move |stage, completed, total| {
        let context = std::ptr::with_exposed_provenance_mut(address);
        let stage = to_c_message(stage.to_string());
        // SAFETY: the caller guarantees that the call is valid, and `stage` outlives it.
        let call = |callback: unsafe extern "C" fn(_, _, _, _) -> bool| unsafe {
            callback(context, stage.as_ptr(), completed, total)
        };
        if callback.is_none_or(call) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}
