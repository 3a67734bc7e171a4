//! Serializes all work on non-CUDA devices.
//!
//! WebGPU sessions share one queue, which ONNX Runtime locks only inside a run. Binding an input or
//! copying a tensor concurrently on another thread produces incorrect values, or crashes.

use std::{
    cell::Cell,
    sync::{Mutex, MutexGuard, PoisonError},
};

static QUEUE: Mutex<()> = Mutex::new(());

thread_local! {
    /// The lock is reentrant, because a custom operator may copy a tensor, or run a session, inside
    /// a run.
    static HOLDS_LOCK: Cell<bool> = const { Cell::new(false) };
}

/// Releases the lock on drop. The inner guard is `None` if this thread already held the lock.
pub(super) struct QueueLock(Option<MutexGuard<'static, ()>>);

impl QueueLock {
    pub fn acquire() -> Self {
        let was_held = HOLDS_LOCK.replace(true);
        if was_held {
            return Self(None);
        }
        Self(Some(QUEUE.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl Drop for QueueLock {
    fn drop(&mut self) {
        if self.0.is_some() {
            HOLDS_LOCK.set(false);
        }
    }
}
