//! A FIFO cache of evaluation results that may be needed again.
//!
//! Inference requests one value at a time. Without cached intermediate results, each node of a
//! chain would re-evaluate the chain from its start.

use std::{collections::BTreeMap, rc::Rc};

use dlferry_bridge::Value;
use dlferry_graph::graph::ValueId;
use foldhash::HashMap;

/// An evaluation result and its size in memory.
#[derive(Clone)]
pub struct SizedValue {
    pub value: Rc<Value>,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Cache {
    /// Each result with its insertion time.
    entries: HashMap<ValueId, (SizedValue, u64)>,
    by_age: BTreeMap<u64, ValueId>,
    clock: u64,
    bytes: u64,
}

impl Cache {
    pub fn contains(&self, value: ValueId) -> bool {
        self.entries.contains_key(&value)
    }

    pub fn insert(&mut self, value: ValueId, result: SizedValue) {
        self.take(value);
        self.clock += 1;
        self.bytes = self.bytes.saturating_add(result.bytes);
        self.entries.insert(value, (result, self.clock));
        self.by_age.insert(self.clock, value);
    }

    pub fn take(&mut self, value: ValueId) -> Option<SizedValue> {
        let (result, time) = self.entries.remove(&value)?;
        self.by_age.remove(&time);
        self.bytes = self.bytes.saturating_sub(result.bytes);
        Some(result)
    }

    /// Evicts the oldest results until the total size is at most `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        while self.bytes > bytes
            && let Some((_, &oldest)) = self.by_age.first_key_value()
        {
            self.take(oldest);
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(ValueId) -> bool) {
        let evicted: Vec<_> = self.by_age.values().copied().filter(|&v| !is_kept(v)).collect();
        for value in evicted {
            self.take(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shrink_to_evicts_oldest_entry_first() {
        let mut cache = Cache::default();
        for index in [0, 1, 2, 0] {
            cache.insert(ValueId(index), SizedValue { value: Value::None.into(), bytes: 10 });
        }
        cache.shrink_to(29);
        assert_eq!([0, 1, 2].map(|index| cache.contains(ValueId(index))), [true, false, true]);
    }
}
