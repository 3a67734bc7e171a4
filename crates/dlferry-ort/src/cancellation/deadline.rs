//! Implements timeouts with one timer thread, which exits when it is idle.

use std::{
    collections::BTreeMap,
    sync::Arc,
    thread::{self, Thread},
    time::{Duration, Instant},
};

use dlferry_bridge::{
    Result, bail, error,
    internal::{Process, StaticLock},
};

use super::{
    call::CallScope,
    flag::{CancelReason, CancellationFlag},
};

/// The maximum sleep duration of the timer thread, which exits after two wake-ups without a
/// deadline.
const MAX_SLEEP: Duration = Duration::from_millis(500);

static TIMER: StaticLock<Timer> =
    StaticLock::new(Timer { deadlines: BTreeMap::new(), was_used: false, worker: None });

/// An expiry time, and the address of its flag as a tiebreaker.
type Key = (Instant, usize);

struct Timer {
    deadlines: BTreeMap<Key, Arc<CancellationFlag>>,
    /// Whether a deadline has been added since the thread last woke.
    was_used: bool,
    worker: Option<TimerThread>,
}

struct TimerThread {
    thread: Thread,
    wakes_at: Instant,
    /// A forked child has to start a thread of its own.
    process: Process,
}

/// Converts `seconds` to a timeout. Returns `None`, which means no timeout, if `seconds` is
/// infinite or overflows a `Duration`, and an `InvalidArgument` error if it is negative or NaN.
#[inline]
pub fn convert_timeout(seconds: f64) -> Result<Option<Duration>> {
    if seconds.is_nan() || seconds < 0.0 {
        bail!(InvalidArgument, "timeout must be a non-negative number of seconds, got {seconds}");
    }
    Ok(Duration::try_from_secs_f64(seconds).ok())
}

/// Cancels a call at its expiry time, unless the `Deadline` is dropped first.
pub(crate) struct Deadline(Key);

impl Deadline {
    /// Cancels `call` after `timeout`. Returns `None` if no timer is needed: `timeout` is zero, or
    /// overflows `Instant`.
    pub fn start_timer(timeout: Duration, call: &CallScope) -> Result<Option<Self>> {
        if timeout.is_zero() {
            call.flag.cancel_with_reason(CancelReason::TimedOut);
            return Ok(None);
        }
        let now = Instant::now();
        let Some(expiry) = now.checked_add(timeout) else { return Ok(None) };
        let mut timer = TIMER.lock();
        match &mut timer.worker {
            // Unparking the thread costs more than a small run, so it is done only for an earlier
            // deadline.
            Some(worker) if worker.process.is_current() => {
                if expiry < worker.wakes_at {
                    worker.wakes_at = expiry;
                    worker.thread.unpark();
                }
            }
            worker_slot => {
                let result = thread::Builder::new().name("dlferry-timer".into()).spawn(run_timer);
                let handle = result.map_err(|cause| {
                    error!(Runtime, "could not start the timeout thread: {cause}")
                })?;
                let thread = handle.thread().clone();
                *worker_slot =
                    Some(TimerThread { thread, wakes_at: now, process: Process::current() });
            }
        }
        let key = (expiry, Arc::as_ptr(&call.flag).addr());
        timer.deadlines.insert(key, call.flag.clone());
        timer.was_used = true;
        Ok(Some(Self(key)))
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        TIMER.lock().deadlines.remove(&self.0);
    }
}

fn run_timer() {
    while let Some(sleep) = cancel_expired_calls() {
        thread::park_timeout(sleep);
    }
}

/// Cancels the calls whose deadlines have expired. Returns the sleep duration, or `None` to exit.
fn cancel_expired_calls() -> Option<Duration> {
    let mut timer = TIMER.lock();
    let now = Instant::now();
    while let Some(earliest) = timer.deadlines.first_entry() {
        let (expiry, _) = *earliest.key();
        if expiry > now {
            break;
        }
        earliest.remove().cancel_with_reason(CancelReason::TimedOut);
    }
    let until_next = timer.deadlines.first_key_value().map(|((expiry, _), _)| *expiry - now);
    let was_used = std::mem::take(&mut timer.was_used);
    if !was_used && until_next.is_none() {
        timer.worker = None;
        return None;
    }
    let sleep = until_next.unwrap_or(MAX_SLEEP).min(MAX_SLEEP);
    let worker = timer.worker.as_mut()?;
    worker.wakes_at = now + sleep;
    Some(sleep)
}
