//! Lets Ctrl-C cancel a run on the main thread.
//!
//! Python's C handler for SIGINT only sets a flag, which the main thread checks when it next runs
//! Python code. dlferry installs a handler that calls Python's and then cancels the main thread's
//! run. Moving the run to another thread instead would take longer than a small run does.
//!
//! A program's Python handler may return without raising. The cancelled run is then restarted. A
//! run that is not idempotent is cancelled only if the default handler is installed.

use dlferry::Result;
use dlferry_bridge::internal::python::CallGuard;
use pyo3::prelude::*;

/// Whether a cancelled run may be restarted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retry {
    /// The run has no side effects.
    Idempotent,
    /// The run writes to the caller's arrays, or calls kernels that may have side effects.
    Never,
}

/// Calls `run` without the GIL, and lets Ctrl-C cancel it. ONNX Runtime must be loaded.
#[inline]
#[cfg_attr(not(unix), expect(unused_variables))]
pub(crate) fn run_interruptibly<T: Send>(
    py: Python<'_>,
    guard: &CallGuard,
    retry: Retry,
    run: impl Fn() -> Result<T> + Sync,
) -> PyResult<T> {
    #[cfg(unix)]
    while let Some(watch) = unix::SigintWatch::start(py, retry)? {
        // A signal that arrived before the watch started has not cancelled the run.
        py.check_signals()?;
        let result = guard.detach(py, &run);
        let was_interrupted = watch.stop_watching();
        if !was_interrupted {
            return Ok(result?);
        }
        py.check_signals()?;
        let was_cancelled =
            result.as_ref().is_err_and(|error| error.kind() == dlferry::ErrorKind::Cancelled);
        if !was_cancelled || retry == Retry::Never {
            return Ok(result?);
        }
    }
    Ok(guard.detach(py, &run)?)
}

#[cfg(unix)]
#[allow(unsafe_code)]
mod unix {
    use std::{
        cell::Cell,
        ffi::{c_int, c_void},
        mem, ptr,
        sync::{
            Arc,
            atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst},
        },
    };

    use dlferry_ort::internal::CancellationFlag;
    use pyo3::prelude::*;

    use dlferry_bridge::{intern, internal::python::LazyModule};

    use super::Retry;

    /// The cancellation flag of the watched run, or null.
    static WATCHED: AtomicPtr<CancellationFlag> = AtomicPtr::new(ptr::null_mut());
    static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    static ACTIVE_HANDLER_COUNT: AtomicUsize = AtomicUsize::new(0);
    /// The address of Python's C handler, or 0 until it is found.
    static PYTHON_HANDLER: AtomicUsize = AtomicUsize::new(0);

    thread_local! {
        /// Caches whether this is the main thread, keyed by the thread's cancellation flag. A fork
        /// makes the forking thread the main one, but also gives it a new flag, which invalidates
        /// the cache.
        static IS_MAIN: Cell<(*const CancellationFlag, bool)> = const { Cell::new((ptr::null(), false)) };
    }

    /// A guard that lets Ctrl-C cancel the main thread's run until it is dropped.
    pub(super) struct SigintWatch(Arc<CancellationFlag>);

    impl SigintWatch {
        /// Starts watching, or returns `None` if Ctrl-C must not cancel this thread's next run.
        #[inline]
        pub fn start(py: Python<'_>, retry: Retry) -> PyResult<Option<Self>> {
            let flag = CancellationFlag::for_current_thread()?;
            // A nested run inside a kernel is cancelled with the enclosing run.
            if flag.is_busy() || !is_main_thread(py, &flag)? {
                return Ok(None);
            }
            if retry == Retry::Never && !has_default_handler(py)? {
                return Ok(None);
            }
            install_handler();
            WAS_INTERRUPTED.store(false, SeqCst);
            WATCHED.store(Arc::as_ptr(&flag).cast_mut(), SeqCst);
            Ok(Some(Self(flag)))
        }

        /// Stops watching, and returns whether SIGINT arrived.
        #[inline]
        pub fn stop_watching(self) -> bool {
            drop(self);
            WAS_INTERRUPTED.load(SeqCst)
        }
    }

    impl Drop for SigintWatch {
        #[inline]
        fn drop(&mut self) {
            WATCHED.store(ptr::null_mut(), SeqCst);
            // A signal handler on another thread may still be using the flag.
            while ACTIVE_HANDLER_COUNT.load(SeqCst) > 0 {
                std::thread::yield_now();
            }
            self.0.reset();
        }
    }

    extern "C" fn handle_interrupt(signal: c_int) {
        // SAFETY: this handler is installed only after `PYTHON_HANDLER` is set to Python's handler.
        let python_handler =
            unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(PYTHON_HANDLER.load(SeqCst)) };
        python_handler(signal);
        ACTIVE_HANDLER_COUNT.fetch_add(1, SeqCst);
        // SAFETY: the watch keeps the flag alive until `WATCHED` is null and no handler is running.
        if let Some(flag) = unsafe { WATCHED.load(SeqCst).as_ref() } {
            WAS_INTERRUPTED.store(true, SeqCst);
            flag.cancel();
        }
        ACTIVE_HANDLER_COUNT.fetch_sub(1, SeqCst);
    }

    /// Installs `handle_interrupt` in front of Python's handler. Does nothing if SIGINT is ignored,
    /// has its default action, or is handled by another library. Each call of `signal.signal`
    /// reinstalls Python's handler, so this check runs before every run.
    #[inline]
    fn install_handler() {
        let own_handler = handle_interrupt as extern "C" fn(c_int) as usize;
        // SAFETY: the struct is filled before it is read, and keeps the flags of Python's handler.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
            if action.sa_flags & libc::SA_SIGINFO == 0 && is_python_handler(action.sa_sigaction) {
                PYTHON_HANDLER.store(mem::replace(&mut action.sa_sigaction, own_handler), SeqCst);
                libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
            }
        }
    }

    /// Returns whether `handler` is Python's, the only one that `handle_interrupt` may call. Any
    /// other handler may chain to the one that it replaced, which could be `handle_interrupt`, and
    /// recurse. faulthandler's handler does that and is also in Python's library, so only the first
    /// handler found in that library is accepted.
    fn is_python_handler(handler: usize) -> bool {
        let python_handler = PYTHON_HANDLER.load(SeqCst);
        if python_handler != 0 {
            return handler == python_handler;
        }
        // Caches the last handler of another library, to avoid repeating `dladdr`.
        static LAST_FOREIGN_HANDLER: AtomicUsize = AtomicUsize::new(0);
        let get_library_base = |address: *const c_void| {
            // SAFETY: `dladdr` takes any address, and fills the struct if it succeeds.
            unsafe {
                let mut info: libc::Dl_info = mem::zeroed();
                if libc::dladdr(address, &mut info) == 0 { None } else { Some(info.dli_fbase) }
            }
        };
        if [libc::SIG_DFL, libc::SIG_IGN, LAST_FOREIGN_HANDLER.load(SeqCst)].contains(&handler) {
            return false;
        }
        let python = pyo3::ffi::PyErr_CheckSignals as *const c_void;
        let is_in_python_library = get_library_base(handler as *const c_void)
            .is_some_and(|library| Some(library) == get_library_base(python));
        if !is_in_python_library {
            LAST_FOREIGN_HANDLER.store(handler, SeqCst);
        }
        is_in_python_library
    }

    #[inline]
    fn is_main_thread(py: Python<'_>, flag: &Arc<CancellationFlag>) -> PyResult<bool> {
        let (cached_flag, is_main) = IS_MAIN.get();
        if cached_flag == Arc::as_ptr(flag) {
            return Ok(is_main);
        }
        let threading = py.import("threading")?;
        let main = threading.call_method0("main_thread")?.getattr("ident")?;
        let is_main = main.eq(threading.call_method0("get_ident")?)?;
        IS_MAIN.set((Arc::as_ptr(flag), is_main));
        Ok(is_main)
    }

    fn has_default_handler(py: Python<'_>) -> PyResult<bool> {
        // `_signal` is microseconds faster than `signal`, which converts each result to an enum.
        static SIGNAL: LazyModule = LazyModule::new("_signal");
        let signal = SIGNAL.get(py)?;
        let handler = signal.call_method1(intern!(py, "getsignal"), (libc::SIGINT,))?;
        Ok(handler.is(&signal.getattr(intern!(py, "default_int_handler"))?))
    }
}
