//! The run options of one thread, whose terminate flag any other thread may set.
//!
//! Each thread reuses one [`CancellationFlag`] for all of its runs. A static list references all
//! flags, so that process exit can find the busy flags.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, AtomicU8, Ordering::SeqCst},
    },
};

use dlferry_bridge::{
    Error, Result, error,
    internal::{Process, StaticLock},
};

use crate::{
    Runtime,
    api::{Owned, call, create, sys},
};

static FLAGS: StaticLock<Vec<Weak<CancellationFlag>>> = StaticLock::new(Vec::new());

thread_local! {
    static THREAD_FLAG: RefCell<Option<Arc<CancellationFlag>>> = const { RefCell::new(None) };
}

/// The cause of a cancellation. The values start at 1, because a flag stores 0 if it is not
/// cancelled.
#[derive(Clone, Copy)]
pub(crate) enum CancelReason {
    TimedOut = 1,
    Cancelled,
    Exiting,
}

impl CancelReason {
    pub fn to_error(self) -> Error {
        match self {
            Self::TimedOut => error!(TimedOut, "the run timed out"),
            Self::Cancelled => error!(Cancelled, "the run was cancelled"),
            Self::Exiting => {
                error!(Cancelled, "the run was cancelled because the process is exiting")
            }
        }
    }
}

pub(super) type NativeOptions = Arc<Owned<sys::OrtSessionOptions>>;

/// Cancels the current ONNX Runtime call of one thread.
pub struct CancellationFlag {
    options: Owned<sys::OrtRunOptions>,
    /// The first [`CancelReason`], or 0.
    reason: AtomicU8,
    is_busy: AtomicBool,
    /// The options of the session that is being loaded, which have their own cancellation flag.
    load_options: Mutex<Option<NativeOptions>>,
    process: Process,
}

impl CancellationFlag {
    /// Returns the flag that this thread's next run uses, unless that run is nested in another.
    #[inline]
    pub fn for_current_thread() -> Result<Arc<Self>> {
        let thread_flag = THREAD_FLAG.try_with(|thread_flag| {
            let mut thread_flag = thread_flag.borrow_mut();
            match &*thread_flag {
                Some(flag) if flag.process.is_current() => Ok(flag.clone()),
                _ => Ok(thread_flag.insert(Self::new()?).clone()),
            }
        });
        // The thread-local value may already be destroyed if the thread is exiting.
        thread_flag.unwrap_or_else(|_| Self::new())
    }

    #[cold]
    pub(super) fn new() -> Result<Arc<Self>> {
        Runtime::get()?;
        let flag = Arc::new(Self {
            // SAFETY: ONNX Runtime is loaded.
            options: unsafe { create!(CreateRunOptions())? },
            reason: AtomicU8::new(0),
            is_busy: AtomicBool::new(false),
            load_options: Mutex::new(None),
            process: Process::current(),
        });
        let mut flags = FLAGS.lock();
        // The entries of exited threads are removed only when the list would reallocate.
        if flags.len() == flags.capacity() {
            flags.retain(|flag| flag.strong_count() > 0);
        }
        flags.push(Arc::downgrade(&flag));
        Ok(flag)
    }

    /// Stops reusing this flag for the current thread's runs.
    #[cold]
    pub(super) fn detach_from_thread(self: &Arc<Self>) {
        let _ =
            THREAD_FLAG.try_with(|flag| flag.borrow_mut().take_if(|flag| Arc::ptr_eq(flag, self)));
    }

    /// Returns the flags of the calls that are in progress in this process.
    pub(crate) fn list_busy_flags() -> Vec<Arc<Self>> {
        let mut flags: Vec<_> = FLAGS.lock().iter().filter_map(Weak::upgrade).collect();
        flags.retain(|flag| flag.process.is_current() && flag.is_busy());
        flags
    }

    /// Returns `true` if the flag's thread is inside a run or a load.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(SeqCst)
    }

    #[inline]
    pub(super) fn set_busy(&self, is_busy: bool) {
        self.is_busy.store(is_busy, SeqCst);
    }

    #[inline]
    pub(super) fn run_options(&self) -> *const sys::OrtRunOptions {
        self.options.ptr()
    }

    #[inline]
    pub(super) fn reason(&self) -> Option<CancelReason> {
        let reason = self.reason.load(SeqCst);
        let reasons = [CancelReason::TimedOut, CancelReason::Cancelled, CancelReason::Exiting];
        reasons.into_iter().find(|candidate| *candidate as u8 == reason)
    }

    /// Cancels the current run, or else the next run. This function is async-signal-safe.
    pub fn cancel(&self) {
        self.cancel_with_reason(CancelReason::Cancelled);
    }

    /// Clears a pending cancellation, so that it does not affect the next run.
    #[inline]
    pub fn reset(&self) {
        if self.reason.load(SeqCst) != 0 {
            self.reason.store(0, SeqCst);
            // SAFETY: the options are valid. The call only clears a flag, and cannot fail.
            let _ = unsafe { call!(RunOptionsUnsetTerminate(self.options.ptr())) };
        }
    }

    pub(super) fn cancel_with_reason(&self, reason: CancelReason) {
        let set_reason = || self.reason.compare_exchange(0, reason as u8, SeqCst, SeqCst);
        let _ = set_reason();
        // SAFETY: the options are valid. The call only sets a flag, and cannot fail.
        let _ = unsafe { call!(RunOptionsSetTerminate(self.options.ptr())) };
        // A concurrent `reset` may have cleared the reason, and a set terminate flag requires a
        // reason.
        let _ = set_reason();
    }

    pub(super) fn cancel_load(&self) {
        if let Some(options) = &*self.lock_load_options() {
            // SAFETY: the options are valid, and this flag is meant to be set from another thread.
            let _ = unsafe { call!(SessionOptionsSetLoadCancellationFlag(options.ptr(), true)) };
        }
    }

    pub(super) fn lock_load_options(&self) -> MutexGuard<'_, Option<NativeOptions>> {
        self.load_options.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
