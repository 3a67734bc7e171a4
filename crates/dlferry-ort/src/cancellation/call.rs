//! Tracks whether a thread is executing a call into ONNX Runtime.

use std::sync::Arc;

use dlferry_bridge::Result;

use super::{
    exit,
    flag::{CancelReason, CancellationFlag, NativeOptions},
};
use crate::api::sys;

/// A guard for a run, a load or another call into ONNX Runtime. Its flag can cancel the call, and
/// process exit waits until the guard is dropped.
pub(crate) struct CallScope {
    pub(super) flag: Arc<CancellationFlag>,
    /// Whether the flag's run options were modified, so that no later call may reuse them.
    is_modified: bool,
}

impl CallScope {
    /// Marks this thread as inside ONNX Runtime. Fails if the process is exiting.
    #[inline]
    pub fn enter() -> Result<Self> {
        let mut flag = CancellationFlag::for_current_thread()?;
        // A custom kernel may run another session, whose timeout must not cancel the outer run.
        if flag.is_busy() {
            flag = CancellationFlag::new()?;
        }
        flag.set_busy(true);
        let call = Self { flag, is_modified: false };
        if exit::is_another_thread_exiting() {
            return Err(CancelReason::Exiting.to_error());
        }
        Ok(call)
    }

    #[inline]
    pub fn run_options(&self) -> *const sys::OrtRunOptions {
        self.flag.run_options()
    }

    /// Returns the run options for modification. The thread's next call gets new ones.
    pub fn take_run_options(&mut self) -> *mut sys::OrtRunOptions {
        self.is_modified = true;
        self.run_options().cast_mut()
    }

    /// Returns the cancellation error, if this call has been cancelled.
    #[inline]
    pub fn check_cancellation(&self) -> Result<()> {
        self.flag.reason().map_or(Ok(()), |reason| Err(reason.to_error()))
    }

    /// Calls `load`, which creates a session from `options`. The flag stores `options` during the
    /// call, so that process exit can cancel the load.
    pub fn run_cancellable_load<T>(&self, options: &NativeOptions, load: impl FnOnce() -> T) -> T {
        *self.flag.lock_load_options() = Some(options.clone());
        let result = load();
        *self.flag.lock_load_options() = None;
        result
    }
}

impl Drop for CallScope {
    #[inline]
    fn drop(&mut self) {
        self.flag.reset();
        self.flag.set_busy(false);
        if self.is_modified {
            self.flag.detach_from_thread();
        }
    }
}
