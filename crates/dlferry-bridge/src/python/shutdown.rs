//! Delays interpreter shutdown until daemon threads have returned from their dlferry calls.
//!
//! Before 3.14, Python terminates a daemon thread that requests the GIL during finalization by
//! unwinding its stack, which aborts the process if the stack has Rust frames. So every call that
//! may run Python code holds a [`CallGuard`]. After the last `atexit` handler, the exiting thread
//! cancels the active runs and waits until no other thread is in a guarded call. A thread that
//! starts one later is parked forever, as in Python 3.14.
//!
//! The ONNX Runtime adapter has a separate registry, which also serves Rust and C programs. That
//! registry waits at C's `atexit` for calls inside ONNX Runtime. This module waits earlier, at
//! Python's `atexit`, for calls that may request the GIL.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use pyo3::{prelude::*, types::PyDict};

/// Bounds the wait, because the user's Python code may never return.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

static IS_HOOK_REGISTERED: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The number of threads that are in a guarded call.
static GUARDED_THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The nesting depth of guarded calls on this thread. It stays above 0 on the exiting thread.
    static CALL_DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Marks a call into dlferry that interpreter shutdown waits for.
pub struct CallGuard(());

impl CallGuard {
    /// Starts a guarded call. If shutdown has begun, parks this thread forever instead.
    #[inline]
    pub fn start(py: Python<'_>) -> Self {
        let depth = CALL_DEPTH.get();
        CALL_DEPTH.set(depth + 1);
        if depth == 0 {
            GUARDED_THREAD_COUNT.fetch_add(1, SeqCst);
            if IS_EXITING.load(SeqCst) {
                py.detach(park_current_thread);
            }
            // A third-party extension never calls `register_exit_hook`, so its first call does. If
            // the registration fails, the call proceeds and shutdown does not wait for it.
            if !IS_HOOK_REGISTERED.load(SeqCst) {
                drop(register_exit_hook(py, || ()));
            }
        }
        Self(())
    }

    /// Runs `operation` without the GIL. If shutdown began in the meantime, parks the thread
    /// instead of returning a cancellation error that nothing could handle.
    #[inline]
    pub fn detach<T: Send>(&self, py: Python<'_>, operation: impl FnOnce() -> T + Send) -> T {
        py.detach(|| {
            let result = operation();
            if is_exit_waiting_for_this_call() {
                park_current_thread();
            }
            result
        })
    }
}

impl Drop for CallGuard {
    #[inline]
    fn drop(&mut self) {
        let depth = CALL_DEPTH.get();
        CALL_DEPTH.set(depth - 1);
        if depth == 1 {
            GUARDED_THREAD_COUNT.fetch_sub(1, SeqCst);
        }
    }
}

/// Returns whether shutdown is waiting for this thread to finish its outermost guarded call.
#[inline]
pub fn is_exit_waiting_for_this_call() -> bool {
    IS_EXITING.load(SeqCst) && CALL_DEPTH.get() == 1
}

/// Removes this thread from the count that shutdown waits for, and never returns.
#[cold]
fn park_current_thread() {
    GUARDED_THREAD_COUNT.fetch_sub(1, SeqCst);
    loop {
        thread::park();
    }
}

/// The `atexit` handler. `atexit` drops its handlers only after calling all of them, so the wait
/// happens in `drop`, when the program's own handlers no longer need their threads.
#[pyclass(frozen)]
struct ExitHook {
    was_called: AtomicBool,
    cancel_runs: fn(),
}

#[pymethods]
impl ExitHook {
    fn __call__(&self) {
        self.was_called.store(true, SeqCst);
    }

    /// Resets the count in a forked child, which has only the thread that forked.
    #[staticmethod]
    fn reset_thread_count() {
        GUARDED_THREAD_COUNT.store(usize::from(CALL_DEPTH.get() > 0), SeqCst);
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        if !self.was_called.load(SeqCst) {
            return;
        }
        let own_count = usize::from(CALL_DEPTH.get() > 0);
        // From here on this thread counts as inside a guarded call, so that it is never parked.
        CALL_DEPTH.set(CALL_DEPTH.get() + 1);
        IS_EXITING.store(true, SeqCst);
        let cancel_runs = self.cancel_runs;
        let wait = || {
            let start = Instant::now();
            cancel_runs();
            while GUARDED_THREAD_COUNT.load(SeqCst) > own_count && start.elapsed() < EXIT_TIMEOUT {
                thread::sleep(Duration::from_millis(1));
            }
        };
        Python::try_attach(|py| py.detach(wait));
    }
}

/// Registers a hook that calls `cancel_runs` at interpreter shutdown and then waits until no thread
/// holds a [`CallGuard`]. Later calls do nothing.
#[cold]
pub fn register_exit_hook(py: Python<'_>, cancel_runs: fn()) -> PyResult<()> {
    if IS_HOOK_REGISTERED.swap(true, SeqCst) {
        return Ok(());
    }
    let hook = Bound::new(py, ExitHook { was_called: AtomicBool::new(false), cancel_runs })?;
    if let Some(register_at_fork) = py.import("os")?.getattr_opt("register_at_fork")? {
        let keywords = PyDict::new(py);
        keywords.set_item("after_in_child", hook.getattr("reset_thread_count")?)?;
        register_at_fork.call((), Some(&keywords))?;
    }
    py.import("atexit")?.call_method1("register", (hook,))?;
    Ok(())
}
