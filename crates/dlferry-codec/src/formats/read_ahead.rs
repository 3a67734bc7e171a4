//! Reads the next tensors in parallel while a caller looks them up in file order.
//!
//! A tensor of a few megabytes is too small to occupy several threads by itself. A batch is never
//! larger than what the caller has already read in order, so at most half of the reads are wasted.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use dlferry_bridge::{
    CopyPolicy, Result, Value,
    internal::{ForkSafeMutex, for_each, get_thread_count},
};

use super::contents::{Contents, Item};
use crate::io::Payload;

/// A smaller tensor is read faster than it is passed between threads.
const MIN_TENSOR_BYTES: usize = 32 << 10;
const MAX_BATCH_BYTES: usize = 32 << 20;
/// The maximum number of tensors, of any size, that are examined for one batch.
const MAX_BATCH_LEN: usize = 1024;

#[derive(Default)]
pub(super) struct ReadAhead {
    next_index: AtomicUsize,
    /// The size of the tensors that the caller has read in order, up to `MAX_BATCH_BYTES`.
    run_bytes: AtomicUsize,
    /// The values of the current batch that have not been returned, by index.
    values: ForkSafeMutex<HashMap<usize, Value>>,
}

impl ReadAhead {
    /// Returns the index after that of the previous read.
    pub fn get_next_index(&self) -> usize {
        self.next_index.load(Relaxed)
    }

    /// Reads the tensor at `index` of `contents`, which must be the same in every call.
    pub fn read(&self, contents: &Contents, index: usize, copy: CopyPolicy) -> Result<Value> {
        let item = &contents.items[index];
        if self.get_next_index() != index {
            self.run_bytes.store(0, Relaxed);
        }
        self.next_index.store(index + 1, Relaxed);
        let Some(payload) = get_batchable_payload(item).filter(|_| copy != CopyPolicy::Never)
        else {
            return contents.read(item, copy);
        };
        let max_bytes = self.run_bytes.load(Relaxed);
        self.run_bytes.store(max_bytes.saturating_add(payload.len()).min(MAX_BATCH_BYTES), Relaxed);
        let mut value = self.values.lock().remove(&index);
        if value.is_none() && payload.len() < max_bytes {
            let mut batch = read_batch(contents, index, max_bytes);
            value = batch.remove(&index);
            // The previous batch is dropped after the lock is released.
            std::mem::swap(&mut *self.values.lock(), &mut batch);
        }
        match value {
            Some(value) if payload.check_unchanged().is_ok() => Ok(value),
            // Reading the tensor again reports the error.
            _ => contents.read(item, copy),
        }
    }
}

fn get_batchable_payload(item: &Item) -> Option<Payload> {
    let payload = item.source.get_raw_payload().ok()??;
    (payload.len() >= MIN_TENSOR_BYTES && payload.is_from_file()).then_some(payload)
}

/// Reads the tensors from index `start` on that fit in `max_bytes`, and omits any that fails.
fn read_batch(contents: &Contents, start: usize, max_bytes: usize) -> HashMap<usize, Value> {
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for (index, item) in contents.items.iter().enumerate().skip(start).take(MAX_BATCH_LEN) {
        let Some(payload) = get_batchable_payload(item) else { continue };
        // A large tensor would leave the other threads idle, and is split over threads by itself.
        if payload.len() > (max_bytes - batch_bytes).min(MAX_BATCH_BYTES / 4) {
            break;
        }
        batch_bytes += payload.len();
        batch.push((index, item, None));
    }
    let thread_count = get_thread_count(batch_bytes).min(batch.len()).max(1);
    for_each(thread_count, batch.iter_mut(), |(_, item, value)| {
        *value = contents.read(item, CopyPolicy::Always).ok();
    });
    batch.into_iter().filter_map(|(index, _, value)| Some((index, value?))).collect()
}
