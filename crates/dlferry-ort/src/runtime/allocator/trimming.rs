//! Calls `malloc_trim` while a model is loaded, to release free heap pages.
//!
//! ONNX Runtime reads each weight into malloc's heap, prepacks it into memory from dlferry's
//! allocator, and frees the first copy. glibc retains the freed chunks, which dlferry's allocator
//! does not reuse, so both copies of every weight would stay resident.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

/// A trim traverses the whole heap, so a load below both of these thresholds is not trimmed.
const MIN_TRIM_INTERVAL_BYTES: usize = 4 << 20;
const MIN_LOAD_DURATION: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
struct LoadState {
    fresh_bytes: usize,
    next_trim: usize,
}

thread_local! {
    static LOAD_STATE: Cell<Option<LoadState>> = const { Cell::new(None) };
}

/// Enables periodic trimming on this thread, and trims once more on drop.
pub(crate) struct TrimGuard {
    /// The state of the enclosing load, if this load is nested.
    outer: Option<LoadState>,
    start_time: Instant,
}

impl TrimGuard {
    pub fn new() -> Self {
        let outer = LOAD_STATE
            .replace(Some(LoadState { fresh_bytes: 0, next_trim: MIN_TRIM_INTERVAL_BYTES }));
        Self { outer, start_time: Instant::now() }
    }
}

impl Drop for TrimGuard {
    fn drop(&mut self) {
        LOAD_STATE.set(self.outer);
        if self.start_time.elapsed() >= MIN_LOAD_DURATION {
            trim_heap();
        }
    }
}

/// Records that the allocator has mapped `len` new bytes, and trims the heap at each threshold.
pub(super) fn record_new_mapping(len: usize) {
    let Some(mut state) = LOAD_STATE.get() else { return };
    state.fresh_bytes += len;
    if state.fresh_bytes >= state.next_trim {
        trim_heap();
        // The interval grows geometrically, so even the largest model needs only about 100 trims.
        state.next_trim = state.fresh_bytes + MIN_TRIM_INTERVAL_BYTES.max(state.fresh_bytes / 16);
    }
    LOAD_STATE.set(Some(state));
}

/// Calls `malloc_trim`. In a program with another global allocator, the first call initializes
/// glibc's allocator and a concurrent call crashes, so concurrent calls are skipped until then.
fn trim_heap() {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);
    if HAS_STARTED.swap(true, SeqCst) && !IS_INITIALIZED.load(SeqCst) {
        return;
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    // SAFETY: the call releases only pages that no allocation uses.
    unsafe {
        libc::malloc_trim(0)
    };
    IS_INITIALIZED.store(true, SeqCst);
}
