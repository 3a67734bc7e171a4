//! Evaluates constant nodes in batches, releasing each result after its last use.
//!
//! A [`Schedule`] partitions the nodes into steps, and consecutive steps run as one batch. A failed
//! batch is bisected, so that only the failing step is skipped.
//!
//! This file runs a batch, [`select`] chooses its nodes, and [`results`] routes its outputs.

mod results;
mod select;

use std::{ops::Range, rc::Rc};

use dlferry_bridge::{CopyPolicy, Result, Value, bail};
use dlferry_graph::{
    errors::is_fatal,
    graph::{NodeId, ValueId},
};
use foldhash::{HashMap, HashSet};

use super::{Evaluator, Folding, batch, cache::SizedValue, schedule::Schedule};
use crate::{Reason, Stage};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The results become facts for inference, and the graph is not changed.
    Inference,
    /// The results become constants.
    Store,
}

struct Run<'r, 'a> {
    evaluator: &'r mut Evaluator<'a>,
    folding: &'r mut Folding,
    schedule: Schedule,
    requested: HashSet<ValueId>,
    purpose: Purpose,
    /// The results that a later batch consumes, and their total size.
    pending: HashMap<ValueId, SizedValue>,
    pending_bytes: u64,
}

/// Evaluates the `requested` values for `purpose`. A node that cannot be evaluated is marked as
/// failed.
pub fn evaluate_values(
    evaluator: &mut Evaluator<'_>,
    folding: &mut Folding,
    requested: &[ValueId],
    purpose: Purpose,
) -> Result<()> {
    let mut run = Run {
        schedule: Schedule::new(folding, requested),
        requested: requested.iter().copied().collect(),
        pending: HashMap::default(),
        pending_bytes: 0,
        evaluator,
        folding,
        purpose,
    };
    run.load_available_results(requested)?;
    let mut first = 0;
    while first < run.schedule.steps.len() {
        if purpose == Purpose::Store {
            run.evaluator.options.report_progress(
                Stage::Evaluating,
                first,
                run.schedule.steps.len(),
            )?;
        }
        if let Some(spill) = &mut run.evaluator.spill {
            spill.start_write(&mut run.folding.graph)?;
        }
        let end = run.find_batch_end(first);
        run.run_batch(first..end)?;
        first = end;
    }
    match &mut evaluator.spill {
        Some(spill) => spill.finish_write(&mut folding.graph),
        None => Ok(()),
    }
}

impl Run<'_, '_> {
    /// Returns `value` if it is available from an earlier batch, as a constant, or from inference.
    fn get_available_value(&self, value: ValueId) -> Result<Option<Rc<Value>>> {
        if let Some(sized) = self.pending.get(&value) {
            return Ok(Some(sized.value.clone()));
        }
        if let Some(tensor) = self.folding.graph.constant(value) {
            return Ok(Some(self.evaluator.weights.read_value(tensor)?.into()));
        }
        Ok(self.folding.analysis[value].to_tensor().map(|tensor| Rc::new(tensor.into())))
    }

    fn get_input_values(&self, node: NodeId) -> Result<Vec<Option<Rc<Value>>>> {
        let get_value = |input: &Option<ValueId>| {
            input.map_or(Ok(None), |input| self.get_available_value(input))
        };
        self.folding.graph[node].inputs.iter().map(get_value).collect()
    }

    /// Runs `steps` as one batch. On failure, bisects the range down to the failing step.
    fn run_batch(&mut self, steps: Range<usize>) -> Result<()> {
        let indices =
            self.schedule.steps[steps.start].start..self.schedule.steps[steps.end - 1].end;
        let nodes = self.select_batch_nodes(steps.clone())?;
        let graph = &self.folding.graph;
        let outputs: Vec<ValueId> = nodes
            .iter()
            .flat_map(|&node| graph[node].outputs())
            .filter(|&output| self.is_batch_output(output, indices.end))
            .collect();
        let batch_result = match self.get_native_kernel(steps.start) {
            _ if outputs.is_empty() => Ok(Vec::new()),
            Some(native) => {
                let inputs = self.get_input_values(nodes[0])?;
                // The inputs are released first, so that the node can edit a sequence in place.
                self.release_inputs(indices.clone());
                if self.is_long_sequence(outputs[0])
                    && let Some(sequence) = self.folding.graph[nodes[0]].inputs().next()
                {
                    self.folding.constants.cache.take(sequence);
                }
                (native.run)(&self.folding.graph[nodes[0]].proto, inputs).map(|result| vec![result])
            }
            None => {
                let inputs = self.collect_batch_inputs(&nodes)?;
                batch::run_nodes(self.evaluator, self.folding, &nodes, inputs, &outputs)
            }
        };
        match batch_result.and_then(|results| self.validate_results(&outputs, results)) {
            Ok(results) => {
                if self.purpose == Purpose::Inference {
                    for &node in &nodes {
                        self.folding.constants[node].run_count += 1;
                    }
                }
                self.release_inputs(indices.clone());
                self.route_results(results, indices.end)
            }
            Err(error) if is_fatal(&error) => Err(error),
            Err(error) if steps.len() == 1 || self.folding.constants.is_opset_rejected => {
                for node in nodes {
                    self.folding.constants.mark_failed(
                        node,
                        Reason::Failed,
                        error.to_string().trim(),
                    );
                }
                self.release_inputs(indices);
                Ok(())
            }
            Err(_) => {
                let middle = steps.start.midpoint(steps.end);
                self.run_batch(steps.start..middle)?;
                self.run_batch(middle..steps.end)
            }
        }
    }

    /// Returns whether `value` is a sequence so long that copying it for each edit would take
    /// quadratic time.
    fn is_long_sequence(&self, value: ValueId) -> bool {
        self.folding.analysis[value].sequence().is_some_and(|sequence| sequence.items.is_none())
    }

    /// Returns the values that `nodes` consume but do not produce.
    fn collect_batch_inputs(&self, nodes: &[NodeId]) -> Result<Vec<(ValueId, Value)>> {
        let graph = &self.folding.graph;
        let mut seen: HashSet<ValueId> = nodes.iter().flat_map(|&n| graph[n].outputs()).collect();
        let mut inputs = Vec::new();
        let consumed = nodes
            .iter()
            .flat_map(|&node| graph[node].inputs().chain(graph.list_captured_values(node)));
        for input in consumed {
            if seen.insert(input)
                && let Some(value) = self.get_available_value(input)?
            {
                inputs.push((input, Rc::unwrap_or_clone(value)));
            }
        }
        Ok(inputs)
    }

    /// Pairs `results` with `outputs`. Returns an error if a result contradicts inference, or is a
    /// tensor that a model cannot store.
    fn validate_results(
        &self,
        outputs: &[ValueId],
        results: Vec<Value>,
    ) -> Result<Vec<(ValueId, Value)>> {
        if results.len() != outputs.len() {
            bail!(
                Runtime,
                "expected {} outputs from the executor, got {}",
                outputs.len(),
                results.len()
            );
        }
        let validate = |(&output, mut result): (&ValueId, Value)| {
            if let Value::Tensor(tensor) = &mut result {
                tensor.dtype().to_onnx()?;
                *tensor = tensor.contiguous(CopyPolicy::IfNeeded)?;
                tensor.as_bytes()?;
            }
            let expected = &self.folding.analysis[output];
            if !expected.is_compatible_with(&result) {
                bail!(Runtime, "expected {expected}, got {result}");
            }
            Ok((output, result))
        };
        outputs.iter().zip(results).map(validate).collect()
    }
}
