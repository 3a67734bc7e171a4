//! Selects the nodes of each batch, and rejects those that must not be evaluated.

use std::ops::Range;

use dlferry_bridge::Result;
use dlferry_graph::{
    graph::NodeId,
    ops::{MAX_STEPS, NativeKernel},
};

use super::{Purpose, Run};
use crate::{
    Reason,
    evaluate::{Failure, Folding},
    report::format_size,
};

/// Maximum node count of a batch. Batching amortizes the executor's startup cost, but that cost
/// grows superlinearly with the node count.
const BATCH_NODES: usize = 256;
/// Maximum node count of a step. A step of float16 nodes cannot be split, so it may exceed
/// `BATCH_NODES`.
const MAX_STEP_NODES: usize = 2048;
/// Maximum size of the weights, results and scratch memory of a batch with several steps.
const BATCH_BYTES: u64 = 32 << 20;
/// Maximum number of times that a node is evaluated for inference when its result cannot be cached.
const MAX_RUNS: u8 = 16;

impl Run<'_, '_> {
    fn get_step_nodes(&self, step: usize) -> &[NodeId] {
        &self.schedule.order[self.schedule.steps[step].clone()]
    }

    /// Returns the memory needed for the results and scratch space of `step`.
    fn estimate_step_bytes(&self, step: usize) -> u64 {
        let Folding { graph, analysis, constants } = &*self.folding;
        let mut bytes = 0u64;
        for &node in self.get_step_nodes(step) {
            let results = graph[node].outputs().filter_map(|output| analysis[output].nbytes());
            bytes = results.chain([constants[node].cost.memory]).fold(bytes, u64::saturating_add);
        }
        bytes
    }

    /// Returns the memory available for new results if the cache is emptied.
    fn get_free_bytes(&self) -> u64 {
        self.evaluator.options.memory_limit.saturating_sub(self.pending_bytes)
    }

    /// Returns the built-in kernel that evaluates `step` without the executor, if there is one.
    pub(super) fn get_native_kernel(&self, step: usize) -> Option<NativeKernel> {
        let &[node] = self.get_step_nodes(step) else { return None };
        let &[Some(output)] = &self.folding.graph[node].outputs[..] else { return None };
        let native = self.folding.analysis[node].operator.native?;
        (native.is_worthwhile)(&self.folding.analysis[output]).then_some(native)
    }

    /// Returns the exclusive end of the batch that starts at step `first`.
    pub(super) fn find_batch_end(&self, first: usize) -> usize {
        if self.get_native_kernel(first).is_some() {
            return first + 1;
        }
        let Folding { graph, analysis, constants } = &*self.folding;
        let max_bytes = BATCH_BYTES.min(self.get_free_bytes());
        let mut bytes = 0u64;
        let mut node_count = 0;
        let mut work = 0u64;
        for step in first..self.schedule.steps.len() {
            let mut must_be_first = false;
            bytes = bytes.saturating_add(self.estimate_step_bytes(step));
            for &node in self.get_step_nodes(step) {
                let weights = graph[node].inputs().filter(|&input| graph.constant(input).is_some());
                let weights = weights.filter_map(|input| analysis[input].nbytes());
                bytes = weights.fold(bytes, u64::saturating_add);
                work = work.saturating_add(constants[node].cost.steps);
                must_be_first |= constants[node].cost.needs_guard;
                node_count += 1;
            }
            let is_full = bytes > max_bytes || node_count > BATCH_NODES || work > MAX_STEPS;
            if step > first && (is_full || must_be_first || self.get_native_kernel(step).is_some())
            {
                return step;
            }
        }
        self.schedule.steps.len()
    }

    /// Returns the nodes of `steps` that may be evaluated, and marks the others as failed.
    pub(super) fn select_batch_nodes(&mut self, steps: Range<usize>) -> Result<Vec<NodeId>> {
        let mut selected = Vec::new();
        let mut total_bytes = 0u64;
        for step in steps {
            let needed_bytes = self.estimate_step_bytes(step);
            let step_start = selected.len();
            let is_too_long = self.get_step_nodes(step).len() > MAX_STEP_NODES;
            for index in self.schedule.steps[step].clone() {
                let node = self.schedule.order[index];
                if !self.folding.has_computable_inputs(node) {
                    self.folding.constants[node].is_constant = false;
                } else if is_too_long {
                    let detail =
                        format!("more than {MAX_STEP_NODES} nodes would have to run together");
                    self.folding.constants.mark_failed(node, Reason::Precision, detail);
                } else if let Some(Failure { reason, detail }) =
                    self.find_failure(node, needed_bytes)?
                {
                    self.folding.constants.mark_failed(node, reason, detail);
                } else if self.folding.constants[node].is_constant {
                    selected.push(node);
                }
            }
            let Folding { graph, constants, .. } = &*self.folding;
            if !constants.float16.is_self_contained(graph, &selected[step_start..], &self.requested)
            {
                for node in selected.split_off(step_start) {
                    if self.folding.constants.float16.has_bound_value(&self.folding.graph, node) {
                        self.folding.constants.mark_failed(node, Reason::Precision, "");
                    } else if self.folding.has_computable_inputs(node) {
                        selected.push(node);
                    } else {
                        self.folding.constants[node].is_constant = false;
                    }
                }
            }
            if selected.len() > step_start {
                total_bytes = total_bytes.saturating_add(needed_bytes);
            }
        }
        let spare_bytes = self.get_free_bytes().saturating_sub(total_bytes);
        self.folding.constants.cache.shrink_to(spare_bytes);
        Ok(selected)
    }

    /// Returns the reason why `node` must not be evaluated, if any. Its step needs `needed_bytes`
    /// of memory.
    fn find_failure(&self, node: NodeId, needed_bytes: u64) -> Result<Option<Failure>> {
        let reject = |reason, detail: String| Ok(Some(Failure { reason, detail }));
        let state = &self.folding.constants[node];
        if needed_bytes > self.get_free_bytes() {
            let detail = format!(
                "{}, with {} free",
                format_size(needed_bytes),
                format_size(self.get_free_bytes())
            );
            return reject(Reason::Memory, detail);
        }
        if state.cost.steps > MAX_STEPS {
            return reject(Reason::Work, format!("{:.0e} operations", state.cost.steps as f64));
        }
        if self.purpose == Purpose::Inference && state.run_count >= MAX_RUNS {
            let detail =
                format!("the node has been run {MAX_RUNS} times, and its result cannot be cached");
            return reject(Reason::Work, detail);
        }
        if state.cost.may_crash {
            let detail = "the kernel may crash on an empty or missing input";
            return reject(Reason::Unsupported, detail.into());
        }
        if !state.cost.needs_guard {
            return Ok(None);
        }

        let inputs = self.get_input_values(node)?;
        let has_all_inputs =
            inputs.iter().flatten().count() == self.folding.graph[node].inputs().count();
        let guard = match self.folding.analysis[node].operator.guard {
            Some(guard) if has_all_inputs => guard,
            _ => {
                let detail = "the kernel could abort the process, as on a division by zero, and its inputs cannot be checked";
                return reject(Reason::Unsupported, detail.into());
            }
        };
        let inputs: Vec<_> = inputs.iter().map(Option::as_deref).collect();
        match guard(&self.folding.graph[node].proto, &inputs) {
            Ok(()) => Ok(None),
            Err(error) => reject(Reason::Failed, error.to_string()),
        }
    }
}
