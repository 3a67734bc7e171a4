//! Routes each result to a later batch, the cache or the graph.

use std::{ops::Range, rc::Rc};

use dlferry_bridge::{Result, Value};
use dlferry_graph::{
    facts::Fact,
    graph::ValueId,
    weights::{encode_value, estimate_stored_bytes},
};

use super::{Purpose, Run};
use crate::evaluate::{cache::SizedValue, constants::Evaluated};

impl Run<'_, '_> {
    /// Stores the `requested` results that are already available, and moves the cached inputs of
    /// the scheduled nodes to `pending`.
    pub(super) fn load_available_results(&mut self, requested: &[ValueId]) -> Result<()> {
        if self.purpose == Purpose::Store {
            let mut ready = Vec::new();
            for &value in requested {
                let cached = self.folding.constants.cache.take(value).map(|sized| sized.value);
                let get_inferred_value =
                    || Some(Rc::new(self.folding.analysis[value].to_tensor()?.into()));
                ready.extend(cached.or_else(get_inferred_value).map(|result| (value, result)));
            }
            self.store_constants(ready)?;
        }
        for &node in &self.schedule.order {
            for input in self.folding.graph[node].inputs() {
                if let Some(sized) = self.folding.constants.cache.take(input) {
                    self.pending_bytes = self.pending_bytes.saturating_add(sized.bytes);
                    self.pending.insert(input, sized);
                }
            }
        }
        Ok(())
    }

    /// Returns whether a later evaluation may need `value`. A bound value is never cached.
    fn should_cache(&self, value: ValueId) -> bool {
        let graph = &self.folding.graph;
        let has_siblings = graph.producer(value).is_some_and(|node| graph[node].outputs.len() > 1);
        // The current evaluation accounts for one use. A multi-output node should not be
        // re-evaluated for another output, so any use justifies caching its outputs.
        let min_uses = if has_siblings { 1 } else { 2 };
        self.purpose == Purpose::Inference
            && (self.requested.contains(&value) || graph[value].uses >= min_uses)
            && !self.folding.constants.float16.is_bound(value)
    }

    /// Returns whether `value` must be an output of the batch that ends before index `end`.
    pub(super) fn is_batch_output(&self, value: ValueId, end: usize) -> bool {
        self.requested.contains(&value)
            || self.schedule.is_used_from(value, end)
            || self.should_cache(value)
            || (self.folding.graph[value].is_output
                && self.folding.constants.float16.is_frozen(value))
    }

    /// Releases the results whose last consumer is at one of `indices` in the schedule.
    pub(super) fn release_inputs(&mut self, indices: Range<usize>) {
        for &node in &self.schedule.order[indices.clone()] {
            for input in self.folding.graph[node].inputs() {
                if !self.schedule.is_used_from(input, indices.end)
                    && let Some(sized) = self.pending.remove(&input)
                {
                    self.pending_bytes = self.pending_bytes.saturating_sub(sized.bytes);
                    if self.should_cache(input) {
                        self.folding.constants.cache.insert(input, sized);
                    }
                }
            }
        }
    }

    /// Routes the `results` of the batch that ends before index `end`.
    pub(super) fn route_results(
        &mut self,
        results: Vec<(ValueId, Value)>,
        end: usize,
    ) -> Result<()> {
        let mut to_store = Vec::new();
        for (value, result) in results {
            let is_requested = self.requested.contains(&value);
            if is_requested && self.purpose == Purpose::Store {
                to_store.push((value, Rc::new(result)));
                continue;
            }
            let is_sequence = matches!(result, Value::Sequence(_));
            if is_requested || (self.should_cache(value) && !is_sequence) {
                let fact = Fact::from_value(&result);
                self.folding.analysis[value] = fact.clone();
                let evaluated = Evaluated { fact, stored_bytes: estimate_stored_bytes(&result) };
                self.folding.constants.evaluated[value] = Some(evaluated.into());
            }
            let bytes = self.folding.analysis[value].nbytes();
            let sized = SizedValue {
                bytes: bytes.unwrap_or_else(|| estimate_stored_bytes(&result)),
                value: result.into(),
            };
            if self.schedule.is_used_from(value, end) {
                self.pending_bytes = self.pending_bytes.saturating_add(sized.bytes);
                self.pending.insert(value, sized);
            } else if self.should_cache(value) {
                self.folding.constants.cache.insert(value, sized);
            }
        }
        self.store_constants(to_store)
    }

    fn store_constants(&mut self, results: Vec<(ValueId, Rc<Value>)>) -> Result<()> {
        let mut values = Vec::with_capacity(results.len());
        for (value, result) in results {
            self.folding.analysis[value] = Fact::from_value(&result);
            self.folding.graph.store_constant(value, encode_value(&result)?);
            values.push(value);
        }
        if let Some(spill) = &mut self.evaluator.spill {
            spill.queue_constants(&values);
        }
        Ok(())
    }
}
