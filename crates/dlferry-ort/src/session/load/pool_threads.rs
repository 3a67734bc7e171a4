//! Creates the threads of the sessions' pools, so that a fork can wait until they are blocked.
//!
//! A pool thread holds a mutex while it changes between spinning and blocked, shortly after a run
//! ends. A child that is forked at that instant inherits the locked mutex, and deadlocks in its
//! first run of that session. A fixed delay cannot prevent this, since the scheduler may postpone
//! the change for any time. Only Linux reports a thread's state, so other systems use that delay.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use dlferry_bridge::{
    Result,
    internal::{Process, StaticLock},
};

use crate::{
    api::{Owned, call, sys},
    cancellation::CancellationFlag,
};

/// Limits the wait of a fork, since a user can configure a spin of any duration.
const FORK_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// The delay of a fork where the state of a thread is unknown. It is many times the spin duration.
const FALLBACK_DELAY: Duration = Duration::from_millis(2);

static THREADS: StaticLock<Vec<Arc<PoolThread>>> = StaticLock::new(Vec::new());

struct PoolThread {
    process: Process,
    worker: sys::OrtThreadWorkerFn,
    /// The address of the argument of `worker`.
    argument: usize,
    /// The kernel's ID of the thread, which the thread sets when it starts.
    id: OnceLock<i64>,
}

impl PoolThread {
    /// Returns whether the thread is blocked, or `None` if the system does not report that.
    fn is_blocked(&self) -> Option<bool> {
        let Some(id) = self.id.get() else { return Some(false) };
        let stat = std::fs::read(format!("/proc/self/task/{id}/stat")).ok()?;
        // The state follows the thread's name, which is in parentheses and may contain any byte.
        Some(stat.rsplit(|&byte| byte == b')').next()?.starts_with(b" S"))
    }
}

/// The target of an `OrtCustomThreadHandle`.
struct ThreadHandle {
    pthread: libc::pthread_t,
    thread: Arc<PoolThread>,
}

/// Makes the sessions of `options` create their pool threads through this module.
pub(super) fn register_thread_functions(options: &Owned<sys::OrtSessionOptions>) -> Result<()> {
    // SAFETY: the options are valid, and the functions do not unwind.
    unsafe {
        call!(SessionOptionsSetCustomCreateThreadFn(options.ptr(), Some(create_thread)))?;
        call!(SessionOptionsSetCustomJoinThreadFn(options.ptr(), Some(join_thread)))
    }
}

/// Starts a thread with the default attributes, as ONNX Runtime would. Returns null on failure.
unsafe extern "C" fn create_thread(
    _options: *mut c_void,
    worker: sys::OrtThreadWorkerFn,
    argument: *mut c_void,
) -> sys::OrtCustomThreadHandle {
    static IS_HANDLER_INSTALLED: AtomicBool = AtomicBool::new(false);
    // This installs the handler that acquires every `StaticLock`. Handlers run in reverse order, so
    // `wait_until_pools_block` runs while those locks are still free.
    let process = Process::current();
    if !IS_HANDLER_INSTALLED.swap(true, Relaxed) {
        // SAFETY: the handler takes no argument and does not unwind.
        unsafe { libc::pthread_atfork(Some(wait_until_pools_block), None, None) };
    }
    let argument = argument.expose_provenance();
    let thread = Arc::new(PoolThread { process, worker, argument, id: OnceLock::new() });
    // SAFETY: zero is a valid `pthread_t`, and the handle keeps `thread` alive until the join.
    unsafe {
        let mut pthread = std::mem::zeroed();
        let thread_pointer = Arc::as_ptr(&thread).cast_mut().cast();
        if libc::pthread_create(&mut pthread, ptr::null(), run_worker, thread_pointer) != 0 {
            return ptr::null();
        }
        THREADS.lock().push(thread.clone());
        Box::into_raw(Box::new(ThreadHandle { pthread, thread })).cast()
    }
}

extern "C" fn run_worker(thread: *mut c_void) -> *mut c_void {
    // SAFETY: `create_thread` passes a `PoolThread` that outlives this thread.
    let thread = unsafe { &*thread.cast::<PoolThread>() };
    #[cfg(target_os = "linux")]
    // SAFETY: this system call takes no argument.
    let id = i64::from(unsafe { libc::syscall(libc::SYS_gettid) } as libc::pid_t);
    #[cfg(not(target_os = "linux"))]
    let id = 0;
    thread.id.get_or_init(|| id);
    // SAFETY: ONNX Runtime provided `worker` and its argument for one call.
    unsafe { (thread.worker)(ptr::with_exposed_provenance_mut(thread.argument)) };
    ptr::null_mut()
}

unsafe extern "C" fn join_thread(handle: sys::OrtCustomThreadHandle) {
    // SAFETY: ONNX Runtime passes each handle of `create_thread` once.
    let handle = unsafe { Box::from_raw(handle.cast::<ThreadHandle>().cast_mut()) };
    THREADS.lock().retain(|thread| !Arc::ptr_eq(thread, &handle.thread));
    // SAFETY: the thread is neither joined nor detached.
    unsafe { libc::pthread_join(handle.pthread, ptr::null_mut()) };
}

/// Waits until every pool thread is blocked. It stops waiting during a run or a load, which may
/// keep the threads busy, and makes a fork unsafe in any case.
extern "C" fn wait_until_pools_block() {
    let (start, threads) = (Instant::now(), THREADS.lock().clone());
    for thread in threads.iter().filter(|thread| thread.process.is_current()) {
        loop {
            match thread.is_blocked() {
                Some(true) => break,
                Some(false) => thread::sleep(POLL_INTERVAL),
                None => return thread::sleep(FALLBACK_DELAY),
            }
            if start.elapsed() > FORK_TIMEOUT || !CancellationFlag::list_busy_flags().is_empty() {
                return;
            }
        }
    }
}
