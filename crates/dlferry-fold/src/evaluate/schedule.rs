//! Orders the nodes on which the requested values depend, and partitions them into steps.

use std::ops::Range;

use dlferry_graph::graph::{NodeId, ValueId};
use foldhash::{HashMap, HashSet};

use super::Folding;

pub struct Schedule {
    /// The nodes in evaluation order, each scheduled as late as possible.
    pub order: Vec<NodeId>,
    /// The index in `order` of each value's last consumer.
    last_use: HashMap<ValueId, usize>,
    /// Ranges of `order` that must run in one batch. Most contain one node.
    pub steps: Vec<Range<usize>>,
}

impl Schedule {
    pub fn new(folding: &Folding, requested: &[ValueId]) -> Self {
        let order = list_needed_nodes(folding, requested);
        let mut last_use = HashMap::default();
        for (index, &node) in order.iter().enumerate() {
            last_use.extend(folding.graph[node].inputs().map(|input| (input, index)));
        }
        Self { steps: partition_steps(folding, &order), order, last_use }
    }

    /// Returns whether a node at `index` or later consumes `value`.
    pub fn is_used_from(&self, value: ValueId, index: usize) -> bool {
        self.last_use.get(&value).is_some_and(|&last| last >= index)
    }
}

/// Returns the constant nodes needed to compute `requested`, in depth-first order. The search stops
/// at a value that is cached or fully inferred.
fn list_needed_nodes(folding: &Folding, requested: &[ValueId]) -> Vec<NodeId> {
    enum Visit {
        Inputs,
        Node,
    }
    let get_pending_visit = |value: ValueId| {
        let is_ready =
            folding.constants.cache.contains(value) || folding.analysis[value].is_fully_known();
        if is_ready && !folding.constants.float16.is_bound(value) {
            return None;
        }
        Some((folding.graph.producer(value)?, Visit::Inputs))
    };
    let mut order = Vec::new();
    let mut seen = HashSet::default();
    let mut stack: Vec<_> = requested.iter().rev().copied().filter_map(get_pending_visit).collect();
    while let Some((node, visit)) = stack.pop() {
        match visit {
            Visit::Node => order.push(node),
            Visit::Inputs if folding.constants[node].is_constant && seen.insert(node) => {
                stack.push((node, Visit::Node));
                stack.extend(folding.graph[node].inputs().rev().filter_map(get_pending_visit));
            }
            Visit::Inputs => {}
        }
    }
    order
}

/// Partitions `order` into steps. A batch boundary rounds every float16 value that crosses it, so a
/// step extends from the producer of a bound value to its last consumer.
fn partition_steps(folding: &Folding, order: &[NodeId]) -> Vec<Range<usize>> {
    let Folding { graph, constants, .. } = folding;
    let mut last_consumer = HashMap::default();
    for (index, &consumer) in order.iter().enumerate() {
        let bound_inputs =
            graph[consumer].inputs().filter(|&input| constants.float16.is_bound(input));
        for producer in bound_inputs.filter_map(|input| graph.producer(input)) {
            last_consumer.insert(producer, index);
        }
    }
    let mut steps = Vec::with_capacity(order.len());
    let mut start = 0;
    let mut last = 0;
    for (index, node) in order.iter().enumerate() {
        last = last.max(last_consumer.get(node).copied().unwrap_or(index));
        if last == index {
            steps.push(start..index + 1);
            start = index + 1;
        }
    }
    steps
}
