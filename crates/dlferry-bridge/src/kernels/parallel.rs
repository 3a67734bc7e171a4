//! Splits large copies over threads. Page faults dominate their time, and scale with the core
//! count.

use std::{
    cell::Cell,
    num::NonZeroUsize,
    sync::{Mutex, OnceLock, PoisonError},
    thread,
};

use once_cell::race::OnceNonZeroUsize;

/// The minimum byte count per thread. Below it, the spawn overhead exceeds the speedup.
pub(crate) const BYTES_PER_THREAD: usize = 2 << 20;
/// The maximum thread count of a copy. More threads would only contend for memory bandwidth.
const MAX_THREADS: usize = 8;

thread_local! {
    /// True while this thread runs the jobs of a parallel loop, which already occupies the cores.
    static IS_IN_PARALLEL_LOOP: Cell<bool> = const { Cell::new(false) };
}

/// Returns the number of threads to use for a job that copies `nbytes`.
pub fn get_thread_count(nbytes: usize) -> usize {
    match nbytes / BYTES_PER_THREAD {
        0 | 1 => 1,
        _ if IS_IN_PARALLEL_LOOP.get() => 1,
        chunk_count => chunk_count.min(get_core_count()).min(MAX_THREADS),
    }
}

/// Returns the number of cores. The cache is not a `LazyLock`, which would stay locked in a child
/// that was forked during initialization.
fn get_core_count() -> usize {
    static CORE_COUNT: OnceNonZeroUsize = OnceNonZeroUsize::new();
    CORE_COUNT.get_or_init(|| thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)).get()
}

/// Runs `work` on every job, on up to `thread_count` threads including the calling one.
pub fn for_each<J>(
    thread_count: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J) + Sync,
) {
    if thread_count == 1 {
        return jobs.for_each(work);
    }
    let jobs = Mutex::new(jobs);
    let take_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    let run_jobs = || {
        let was_in_loop = IS_IN_PARALLEL_LOOP.replace(true);
        std::iter::from_fn(take_job).for_each(&work);
        IS_IN_PARALLEL_LOOP.set(was_in_loop);
    };
    thread::scope(|scope| {
        for _ in 1..thread_count {
            // If spawning fails, the remaining threads run the jobs.
            let _ = thread::Builder::new().spawn_scoped(scope, run_jobs);
        }
        run_jobs();
    });
}

/// Like [`for_each`], but starts no job after one has failed, and returns the first error.
pub fn try_for_each<J, E: Send + Sync>(
    thread_count: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let first_error = OnceLock::new();
    for_each(thread_count, jobs.take_while(|_| first_error.get().is_none()), |job| {
        if let Err(error) = work(job) {
            let _ = first_error.set(error);
        }
    });
    first_error.into_inner().map_or(Ok(()), Err)
}

/// Runs `work` on corresponding chunks of `source` and `target`, where `source_unit` source items
/// map to `target_unit` target items. Only the last chunks may end inside a unit.
pub(super) fn zip_chunks<T: Send>(
    source: &[u8],
    source_unit: usize,
    target: &mut [T],
    target_unit: usize,
    work: impl Fn(&[u8], &mut [T]) + Sync,
) {
    let thread_count = get_thread_count(source.len().max(target.len()));
    if thread_count == 1 {
        return work(source, target);
    }
    // Each target chunk is one huge page, so that no two threads wait on the same page fault.
    let units = BYTES_PER_THREAD / target_unit;
    let chunks = source.chunks(units * source_unit).zip(target.chunks_mut(units * target_unit));
    for_each(thread_count, chunks, |(source, target)| work(source, target));
}

/// Runs `work` on chunks of `data`. The length of every chunk but the last is 2 MiB.
pub(super) fn for_each_chunk<T: Send>(data: &mut [T], work: impl Fn(&mut [T]) + Sync) {
    for_each(get_thread_count(data.len()), data.chunks_mut(BYTES_PER_THREAD), work);
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn try_for_each_runs_every_job() {
        let sum = AtomicUsize::new(0);
        let result = try_for_each(3, 1..=100, |job| {
            sum.fetch_add(job, Ordering::Relaxed);
            Ok::<(), ()>(())
        });
        assert_eq!((result, sum.into_inner()), (Ok(()), 5050));
    }

    #[test]
    fn try_for_each_stops_at_first_error() {
        for thread_count in [1, 3] {
            let result =
                try_for_each(thread_count, 0.., |job| if job == 7 { Err(job) } else { Ok(()) });
            assert_eq!(result, Err(7u64));
        }
    }
}
