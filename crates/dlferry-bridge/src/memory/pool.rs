//! A pool that reuses the memory of large tensors while a session or fold exists.
//!
//! The kernel zeroes each new page, which can take eight times as long as the operator that fills
//! it, so freed blocks stay mapped, on huge pages where Linux has them. ONNX Runtime's arena avoids
//! that cost too, but one small output keeps the whole arena alive.
//!
//! The pool stores address ranges. A request splits the smallest idle range that fits, and a freed
//! block merges with adjacent idle ranges, so memory is reused across tensor sizes; a free list per
//! size class would retain the peak of every class at once. Any range can be unmapped separately,
//! so a block in use keeps no other memory alive.
//!
//! The limit on idle memory is derived from recent runs:
//!
//! - A *run* is one session call or one fold, delimited by a [`RunGuard`].
//! - A run's *peak* is the largest increase of the bytes in use during the run.
//! - A [`PoolHandle`]'s *reservation* is the largest peak of its recent runs.
//! - A *miss* is a request that no idle range can serve, so that new pages are mapped.

use std::{
    cell::Cell,
    ops::Range,
    ptr,
    sync::{
        MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    pages::{self, HUGE_PAGE},
    range_set::RangeSet,
};
use crate::process::fork::{Process, StaticLock};

/// Runs per window. A reservation is the peak over the current and previous windows.
const RUNS_PER_WINDOW: usize = 16;
/// The idle limit without a reservation, so that small runs do not each fault in a huge page.
const MIN_IDLE_LIMIT: usize = 2 * HUGE_PAGE;
/// A shorter idle range between blocks in use stays mapped, as with malloc. Unmapping it would
/// split a mapping, and Linux limits a process to about 65,000 mappings.
const MIN_UNMAP_BYTES: usize = 128 << 10;
/// After this many consecutive runs with a miss, a miss grows the pool instead of replacing the
/// idle ranges by a larger one. Otherwise the same replacement could recur in every run.
const MISSED_RUNS_BEFORE_GROWTH: usize = 2;

static POOL: StaticLock<Pool> = StaticLock::new(Pool {
    idle: RangeSet::new(),
    used_bytes: 0,
    handle_count: 0,
    reserved_bytes: 0,
    runs: ActiveRuns { process: None, count: 0, max_count: 0, min_used_bytes: 0, peak_bytes: 0 },
});

thread_local! {
    static THREAD_RUN: Cell<ThreadRun> = const { Cell::new(ThreadRun::new(false)) };
}

/// The pool usage of the current thread's run.
#[derive(Clone, Copy)]
struct ThreadRun {
    /// The total size of the blocks that the run has allocated, including freed ones.
    allocated_bytes: usize,
    has_missed: bool,
    /// If `true`, a miss keeps the idle ranges mapped.
    keeps_idle: bool,
}

impl ThreadRun {
    const fn new(keeps_idle: bool) -> Self {
        Self { allocated_bytes: 0, has_missed: false, keeps_idle }
    }
}

struct Pool {
    idle: RangeSet,
    used_bytes: usize,
    handle_count: usize,
    /// The sum of all handles' reservations.
    reserved_bytes: usize,
    runs: ActiveRuns,
}

/// Combined statistics of the runs in progress, since a block cannot be attributed to one run.
struct ActiveRuns {
    /// The process that `count` applies to. A forked child resets `count`, since the threads that
    /// were running do not exist in it.
    process: Option<Process>,
    count: usize,
    max_count: usize,
    min_used_bytes: usize,
    peak_bytes: usize,
}

impl Pool {
    /// Returns the larger of `reserved_bytes` and the peak of the runs in progress.
    fn get_required_bytes(&self) -> usize {
        let is_running = self.runs.count > 0 && self.runs.process.is_some_and(Process::is_current);
        self.reserved_bytes.max(if is_running { self.runs.peak_bytes } else { 0 })
    }

    /// Returns the limit on idle bytes: twice the required bytes, to allow for fragmentation.
    fn get_idle_limit(&self) -> usize {
        let limit = self.get_required_bytes().saturating_mul(2).max(MIN_IDLE_LIMIT);
        if self.handle_count == 0 { 0 } else { limit }
    }

    fn reset_statistics(&mut self) {
        self.runs.min_used_bytes = self.used_bytes;
        self.runs.peak_bytes = 0;
        self.runs.max_count = self.runs.count;
    }

    fn take_block(&mut self, len: usize) -> Option<Block> {
        let start = self.idle.take_bytes(len)?;
        self.used_bytes += len;
        let mut run = THREAD_RUN.get();
        run.allocated_bytes = run.allocated_bytes.saturating_add(len);
        THREAD_RUN.set(run);
        self.runs.peak_bytes = self.runs.peak_bytes.max(self.used_bytes - self.runs.min_used_bytes);
        Some(Block { range: start..start + len, is_fresh: false })
    }
}

/// Removes the idle bytes above `limit` from `pool`, and unmaps them after releasing the lock.
#[allow(unsafe_code)]
fn shrink_and_unlock_pool(mut pool: MutexGuard<'_, Pool>, limit: usize) {
    let min_len = if pool.used_bytes == 0 { 0 } else { MIN_UNMAP_BYTES };
    let excess_ranges = pool.idle.shrink_to(limit, min_len);
    drop(pool);
    for range in excess_ranges {
        // SAFETY: `range` was idle, and has been removed from the pool.
        if !unsafe { pages::unmap_pages(&range) } {
            POOL.lock().idle.insert(range);
        }
    }
}

/// Applies `update` to the pool, and then unmaps the idle bytes above the new limit.
fn update_pool(update: impl FnOnce(&mut Pool)) {
    let mut pool = POOL.lock();
    update(&mut pool);
    let limit = pool.get_idle_limit();
    shrink_and_unlock_pool(pool, limit);
}

/// Page-aligned memory with arbitrary contents, which is returned to the pool on drop.
pub struct Block {
    range: Range<usize>,
    is_fresh: bool,
}

impl Block {
    /// Allocates at least `len` bytes. Returns `None` if `len` is below eight pages, no
    /// [`PoolHandle`] exists, or mapping fails; the caller then uses the global allocator.
    #[inline]
    pub fn new(len: usize) -> Option<Self> {
        let len = round_to_size_class(len)?;
        let mut pool = POOL.lock();
        if pool.handle_count == 0 {
            return None;
        }
        if let Some(block) = pool.take_block(len) {
            return Some(block);
        }
        // Every idle range is shorter than `len`. If their total is large, unmap them first, so
        // that the new mapping does not raise peak memory.
        let run = THREAD_RUN.get();
        THREAD_RUN.set(ThreadRun { has_missed: true, ..run });
        let is_idle_total_large =
            pool.idle.total_bytes() > MIN_IDLE_LIMIT.max(pool.get_required_bytes() / 4);
        shrink_and_unlock_pool(
            pool,
            if is_idle_total_large && !run.keeps_idle { 0 } else { usize::MAX },
        );

        // Map 25% extra, which uses no physical memory until it is accessed. Otherwise each output
        // that the caller retains would cause another miss.
        let range =
            pages::map_pages(len.saturating_add(len / 4)).or_else(|| pages::map_pages(len))?;
        let mut pool = POOL.lock();
        pool.idle.insert(range);
        let mut block = pool.take_block(len)?;
        block.is_fresh = true;
        Some(block)
    }

    /// Returns `true` if the pool mapped new pages for this block.
    pub fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    /// Returns a pointer to the first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.range.start)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        update_pool(|pool| {
            pool.used_bytes -= self.range.len();
            pool.runs.min_used_bytes = pool.runs.min_used_bytes.min(pool.used_bytes);
            pool.idle.insert(self.range.clone());
        });
    }
}

/// Rounds `len` up by at most a sixteenth, so that a tensor that grows slightly in each run usually
/// fits its previous block. Returns `None` if `len` is too small for the pool.
#[inline]
fn round_to_size_class(len: usize) -> Option<usize> {
    // No page is smaller than 4 KiB, so a small `len` needs no call of `sysconf`.
    if len < 8 * 4096 {
        return None;
    }
    let page_size = pages::get_page_size().filter(|page_size| len >= 8 * page_size)?;
    let granularity = 1usize << (len.ilog2() - 4);
    len.checked_next_multiple_of(granularity.max(page_size))
}

/// Keeps the pool enabled while it exists, and tracks the reservation of one session or fold.
pub struct PoolHandle {
    // The fields change only under the pool's lock. They are atomic so that `&self` can write them.
    window_run_count: AtomicUsize,
    window_peak_bytes: AtomicUsize,
    reserved_bytes: AtomicUsize,
    consecutive_missed_runs: AtomicUsize,
}

impl PoolHandle {
    /// Enables the pool until the handle is dropped.
    #[expect(clippy::new_without_default, reason = "creating a handle enables the pool")]
    pub fn new() -> Self {
        POOL.lock().handle_count += 1;
        Self {
            window_run_count: 0.into(),
            window_peak_bytes: 0.into(),
            reserved_bytes: 0.into(),
            consecutive_missed_runs: 0.into(),
        }
    }

    /// Starts a run whose peak memory is reserved for later runs.
    #[inline]
    pub fn start_run(&self) -> RunGuard<'_> {
        RunGuard::new(Some(self))
    }

    /// Starts a run that will not be repeated, so its memory is pooled only until it ends.
    #[inline]
    pub fn start_single_run(&self) -> RunGuard<'_> {
        RunGuard::new(None)
    }

    /// Releases the memory that this handle's earlier runs reserved.
    pub fn release_reservation(&self) {
        update_pool(|pool| {
            pool.reserved_bytes -= self.reserved_bytes.swap(0, Relaxed);
            self.window_peak_bytes.store(0, Relaxed);
        });
    }

    /// Updates this handle's reservation with a `run` that has just ended.
    fn record_run(&self, pool: &mut Pool, run: ThreadRun) {
        let missed_runs =
            if run.has_missed { self.consecutive_missed_runs.load(Relaxed) + 1 } else { 0 };
        self.consecutive_missed_runs.store(missed_runs, Relaxed);
        // Cap the peak, so that a small session does not reserve a concurrent large session's peak.
        let max_peak = run.allocated_bytes.saturating_mul(pool.runs.max_count.max(1));
        let peak = self.window_peak_bytes.load(Relaxed).max(pool.runs.peak_bytes.min(max_peak));
        let run_count = self.window_run_count.load(Relaxed) + 1;
        let old_reservation = self.reserved_bytes.load(Relaxed);
        let ends_window = run_count == RUNS_PER_WINDOW;
        let reservation = if ends_window { peak } else { old_reservation.max(peak) };
        pool.reserved_bytes = pool.reserved_bytes - old_reservation + reservation;
        self.reserved_bytes.store(reservation, Relaxed);
        self.window_run_count.store(run_count % RUNS_PER_WINDOW, Relaxed);
        self.window_peak_bytes.store(if ends_window { 0 } else { peak }, Relaxed);
        if ends_window {
            // If runs always overlap, as in a busy server, nothing else resets an old peak.
            pool.reset_statistics();
        }
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        update_pool(|pool| {
            pool.handle_count -= 1;
            pool.reserved_bytes -= self.reserved_bytes.load(Relaxed);
        });
    }
}

/// A run in progress, which ends when the guard is dropped.
#[must_use]
pub struct RunGuard<'a> {
    /// The handle that reserves the run's peak, if any.
    handle: Option<&'a PoolHandle>,
    process: Process,
    /// The state of the enclosing run on this thread, such as a fold or a custom kernel's caller.
    outer_run: ThreadRun,
}

impl<'a> RunGuard<'a> {
    fn new(handle: Option<&'a PoolHandle>) -> Self {
        let process = Process::current();
        let mut pool = POOL.lock();
        if pool.runs.process != Some(process) {
            pool.runs.process = Some(process);
            pool.runs.count = 0;
        }
        if pool.runs.count == 0 {
            pool.reset_statistics();
        }
        pool.runs.count += 1;
        pool.runs.max_count = pool.runs.max_count.max(pool.runs.count);
        let missed_runs = handle.map_or(0, |handle| handle.consecutive_missed_runs.load(Relaxed));
        let outer_run =
            THREAD_RUN.replace(ThreadRun::new(missed_runs >= MISSED_RUNS_BEFORE_GROWTH));
        Self { handle, process, outer_run }
    }
}

impl Drop for RunGuard<'_> {
    fn drop(&mut self) {
        let run = THREAD_RUN.replace(self.outer_run);
        if !self.process.is_current() {
            return;
        }
        update_pool(|pool| {
            pool.runs.count -= 1;
            if let Some(handle) = self.handle {
                handle.record_run(pool, run);
            }
        });
    }
}
