//! Cancels the calls of other threads before the process exits. Exit destroys ONNX Runtime's static
//! objects, which would crash a thread that is still loading or running a model.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use super::flag::{CancelReason, CancellationFlag};

/// Limits the wait for cancelled calls, since a custom kernel may never return.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The number of loads, and of runs, after which the exit handler is registered again.
const MAX_REGISTRATIONS: u8 = 8;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Returns `true` if this thread must not call ONNX Runtime. The exiting thread may still call it,
/// so that the program's own exit handlers work.
#[inline]
pub(super) fn is_another_thread_exiting() -> bool {
    IS_EXITING.load(SeqCst) && !IS_EXITING_THREAD.get()
}

/// Cancels every run and load, waits for them, and rejects later calls from other threads.
pub extern "C" fn cancel_calls_at_exit() {
    if IS_EXITING.swap(true, SeqCst) {
        return;
    }
    IS_EXITING_THREAD.set(true);
    let start = Instant::now();
    let mut busy_flags = CancellationFlag::list_busy_flags();
    while !busy_flags.is_empty() && start.elapsed() < EXIT_TIMEOUT {
        for flag in &busy_flags {
            flag.cancel_with_reason(CancelReason::Exiting);
            flag.cancel_load();
        }
        thread::sleep(Duration::from_millis(1));
        busy_flags.retain(|flag| flag.is_busy());
    }
}

/// Registers [`cancel_calls_at_exit`] to run before the destructors of all existing static objects.
///
/// ONNX Runtime creates many static objects lazily, and exit handlers run in reverse order. The
/// handler is therefore registered after each of the first `MAX_REGISTRATIONS` calls, which
/// `call_count` counts.
#[inline]
pub(crate) fn register_exit_handler(call_count: &AtomicU8) {
    if call_count.load(SeqCst) < MAX_REGISTRATIONS {
        call_count.fetch_add(1, SeqCst);
        #[cfg(unix)]
        #[allow(unsafe_code)]
        // SAFETY: the handler takes no argument and does not unwind.
        unsafe {
            libc::atexit(cancel_calls_at_exit)
        };
    }
}
