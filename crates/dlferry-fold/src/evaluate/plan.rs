//! Selects the results to store, from their sizes alone.
//!
//! Constant nodes form regions, connected by the results and weights that they share. A region is
//! folded completely if the budget allows. Otherwise each result is compared with the weights that
//! only it uses. If it does not fit, its node is skipped and the node's inputs are considered in
//! turn.

use dlferry_graph::{
    graph::{NodeId, ValueId},
    weights::MAX_SMALL_BYTES,
};
use foldhash::HashMap;

use super::{
    Folding,
    float16::{RetainedNodes, skip_unrounded_nodes},
};
use crate::Reason;

/// Maximum number of plans that each skip more float16 nodes, before all such nodes are skipped.
const MAX_PLANS: usize = 8;
/// The encoded size of a stored tensor, excluding its name, dimensions and elements.
const TENSOR_OVERHEAD_BYTES: i128 = 16;
/// The padding, in bytes, with which a save aligns a large tensor.
const ALIGNMENT_PADDING: i128 = 67;

/// The planner's state for one value.
#[derive(Clone, Copy, Default)]
struct ValueState {
    /// The number of uses by constant nodes.
    constant_uses: usize,
    /// True if the value must exist when the model runs.
    is_needed: bool,
    /// True if the value is a weight derived from a needed weight, which storing it would
    /// duplicate.
    is_duplicate: bool,
    /// The bytes charged to the budget if the value is selected for storing, otherwise `None`.
    charge: Option<i128>,
}

struct Planner<'a> {
    folding: &'a mut Folding,
    states: Vec<ValueState>,
    /// The constant nodes that consume each weight.
    consumers: HashMap<ValueId, Vec<NodeId>>,
    /// The bytes saved by removing each node: its own size, and that of the inputs that only it
    /// uses.
    savings: Vec<i128>,
    is_unlimited: bool,
}

impl Folding {
    /// Returns the results to store, in topological order, so that the model grows by at most
    /// `budget` bytes and no float16 rounding point moves.
    pub fn plan_results(&mut self, budget: Option<i128>) -> Vec<ValueId> {
        // The consumers of a node that has failed are still marked as constant.
        for node in self.graph.list_ordered_nodes() {
            if self.constants[node].is_constant {
                self.constants[node].is_constant = self.has_computable_inputs(node);
                self.constants[node].skip_reason = None;
            }
        }
        let mut plan_count = 0;
        skip_unrounded_nodes(self, RetainedNodes::NotConstant);
        loop {
            let selected = select_results(self, budget);
            plan_count += 1;
            let retained = if plan_count < MAX_PLANS {
                RetainedNodes::NotConstantOrSkipped
            } else {
                RetainedNodes::All
            };
            if !skip_unrounded_nodes(self, retained) {
                return selected;
            }
        }
    }
}

/// Returns the results to store within `budget`, ignoring the float16 constraints.
fn select_results(folding: &mut Folding, budget: Option<i128>) -> Vec<ValueId> {
    let mut nodes = folding.graph.list_ordered_nodes();
    nodes.retain(|&node| folding.constants[node].is_constant);
    if nodes.is_empty() {
        return Vec::new();
    }
    let mut planner = Planner {
        states: vec![ValueState::default(); folding.graph.value_count()],
        consumers: HashMap::default(),
        savings: vec![0; folding.graph.node_count()],
        is_unlimited: budget.is_none(),
        folding,
    };
    let regions = planner.partition_regions(&nodes);
    let mut region_growths: Vec<_> = regions
        .iter()
        .map(|region| {
            planner.select_region_results(region, None);
            (planner.estimate_growth(region), region)
        })
        .collect();
    if let Some(mut remaining) = budget {
        // Regions that shrink the model come first, so that their savings enlarge the budget for
        // the others.
        region_growths.sort_by_key(|(growth, _)| *growth);
        for (mut growth, region) in region_growths {
            if growth > remaining.max(0) {
                planner.select_region_results(region, Some(remaining.max(0)));
                growth = planner.estimate_growth(region);
            }
            remaining -= growth;
        }
    }
    let outputs = regions.iter().flatten().flat_map(|&node| planner.folding.graph[node].outputs());
    outputs.filter(|output| planner.states[output.0].charge.is_some()).collect()
}

impl Planner<'_> {
    fn is_weight(&self, value: ValueId) -> bool {
        self.folding.estimate_stored_bytes(value) > MAX_SMALL_BYTES
    }

    /// Returns the bytes that storing `value` would add to the file.
    fn estimate_file_bytes(&self, value: ValueId) -> i128 {
        let bytes = self.folding.estimate_stored_bytes(value);
        let rank = self.folding.analysis[value].dims.as_ref().map_or(0, |dims| dims.len());
        let header = self.folding.graph[value].name.len() + 3 * rank;
        // A save aligns each payload of 1 KiB or more.
        let padding = if bytes >= MAX_SMALL_BYTES { ALIGNMENT_PADDING } else { 0 };
        i128::from(bytes) + header as i128 + TENSOR_OVERHEAD_BYTES + padding
    }

    /// Partitions `nodes` into regions, and fills in `savings`, `consumers` and the `constant_uses`
    /// of each value.
    fn partition_regions(&mut self, nodes: &[NodeId]) -> Vec<Vec<NodeId>> {
        let graph = &self.folding.graph;
        let mut sets = UnionFind::new(graph.node_count());
        for &node in nodes {
            self.savings[node.0] = graph.get_node_bytes(node).into();
            for input in graph[node].inputs() {
                self.states[input.0].constant_uses += 1;
                let producer = graph.producer(input);
                if graph[input].uses == 1 {
                    self.savings[node.0] += i128::from(graph.get_constant_bytes(input));
                    if let Some(producer) = producer
                        && graph[producer].outputs.len() == 1
                    {
                        self.savings[node.0] += self.savings[producer.0];
                    }
                }
                let mut adjacent = producer;
                if self.is_weight(input) {
                    let consumers = self.consumers.entry(input).or_default();
                    adjacent = producer.or(consumers.first().copied());
                    consumers.push(node);
                }
                if let Some(adjacent) = adjacent {
                    sets.merge_sets(node.0, adjacent.0);
                }
            }
        }
        let mut regions = Vec::<Vec<NodeId>>::new();
        let mut region_indices = HashMap::default();
        for &node in nodes {
            let index = *region_indices.entry(sets.find_root(node.0)).or_insert(regions.len());
            if index == regions.len() {
                regions.push(Vec::new());
            }
            regions[index].push(node);
        }
        regions
    }

    /// Selects the results of `region` to store, within `allowance` bytes if it is given.
    fn select_region_results(&mut self, region: &[NodeId], mut allowance: Option<i128>) {
        let mut pending = self.reset_region(region);
        pending.reverse();
        while let Some(value) = pending.pop() {
            if self.states[value.0].is_needed {
                continue;
            }
            self.states[value.0].is_needed = true;
            let mut to_skip = self.mark_duplicates(value);
            if let Some(node) = self.folding.graph.producer(value)
                && self.folding.constants[node].skip_reason.is_none()
            {
                let share = self.savings[node.0] / self.folding.graph[node].outputs.len() as i128;
                let charge = (self.estimate_file_bytes(value) - share).max(0);
                if self.folding.analysis[value].is_container() {
                    to_skip.push((node, Reason::Unsupported));
                } else if self.states[value.0].is_duplicate {
                    to_skip.push((node, Reason::StoredTwice));
                } else if allowance.is_some_and(|allowance| charge > allowance) {
                    to_skip.push((node, Reason::Growth));
                } else {
                    self.states[value.0].charge = Some(charge);
                    allowance = allowance.map(|allowance| allowance - charge);
                }
            }
            // A skipped node needs its inputs, and none of its outputs is stored.
            for (node, reason) in to_skip {
                if self.folding.constants[node].skip_reason.is_none() {
                    self.folding.constants[node].skip_reason = Some(reason);
                    pending.extend(self.folding.graph[node].inputs());
                    for output in self.folding.graph[node].outputs() {
                        let refund = self.states[output.0].charge.take().unwrap_or(0);
                        allowance = allowance.map(|allowance| allowance + refund);
                    }
                }
            }
        }
    }

    /// Clears the previous selection for `region`, and returns its values that have a use other
    /// than a constant node.
    fn reset_region(&mut self, region: &[NodeId]) -> Vec<ValueId> {
        let Folding { graph, constants, .. } = &mut *self.folding;
        let mut used_outside = Vec::new();
        for &node in region {
            constants[node].skip_reason = None;
            for value in graph[node].inputs().chain(graph[node].outputs()) {
                let state = &mut self.states[value.0];
                *state = ValueState { constant_uses: state.constant_uses, ..ValueState::default() };
                if graph[value].uses > state.constant_uses {
                    used_outside.push(value);
                }
            }
        }
        used_outside
    }

    /// Marks the weights derived from `needed` as duplicates. Returns the producers of those that
    /// were already selected, which must now be skipped.
    fn mark_duplicates(&mut self, needed: ValueId) -> Vec<(NodeId, Reason)> {
        if self.is_unlimited
            || self.states[needed.0].is_duplicate
            || !self.consumers.contains_key(&needed)
        {
            return Vec::new();
        }
        let mut to_skip = Vec::new();
        let mut pending = vec![needed];
        while let Some(value) = pending.pop() {
            for &consumer in self.consumers.get(&value).into_iter().flatten() {
                for output in self.folding.graph[consumer].outputs() {
                    if !self.is_weight(output) || self.states[output.0].is_duplicate {
                        continue;
                    }
                    self.states[output.0].is_duplicate = true;
                    pending.push(output);
                    if self.states[output.0].charge.is_some() {
                        to_skip.push((consumer, Reason::StoredTwice));
                    }
                }
            }
        }
        to_skip
    }

    /// Returns an upper bound on the model's growth from the current selection for `region`.
    fn estimate_growth(&self, region: &[NodeId]) -> i128 {
        let Folding { graph, constants, .. } = &*self.folding;
        let mut growth = 0;
        let mut removed_uses = HashMap::<ValueId, usize>::default();
        for &node in region.iter().filter(|&&node| constants[node].skip_reason.is_none()) {
            let stored =
                graph[node].outputs().filter(|output| self.states[output.0].charge.is_some());
            growth += stored.map(|output| self.estimate_file_bytes(output)).sum::<i128>();
            growth -= i128::from(graph.get_node_bytes(node));
            // A constant is removed together with its last consumer.
            for input in graph[node].inputs().filter(|&input| graph.constant(input).is_some()) {
                let use_count = removed_uses.entry(input).or_default();
                *use_count += 1;
                if *use_count == graph[input].uses {
                    growth -= i128::from(graph.get_constant_bytes(input));
                }
            }
        }
        growth
    }
}

/// Disjoint sets of indices, each represented by its smallest member.
struct UnionFind {
    parents: Vec<usize>,
}

impl UnionFind {
    fn new(len: usize) -> Self {
        Self { parents: (0..len).collect() }
    }

    fn find_root(&mut self, mut member: usize) -> usize {
        while self.parents[member] != member {
            self.parents[member] = self.parents[self.parents[member]];
            member = self.parents[member];
        }
        member
    }

    fn merge_sets(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find_root(a), self.find_root(b));
        self.parents[a.max(b)] = a.min(b);
    }
}

#[cfg(test)]
mod tests {
    use dlferry_bridge::{DType, Tensor};
    use dlferry_codec::{
        Model,
        proto::{GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto},
    };

    use super::*;
    use crate::{
        evaluate::{Constants, Float16},
        rewrite::passes::dce,
    };
    use dlferry_graph::{
        facts::Fact,
        graph::{Graph, GraphKind, ROOT},
        infer::{Analysis, Driver, Functions},
        symbols::Symbols,
        weights::WeightReader,
    };

    /// Plans `nodes`, given as operator, inputs and output, in a graph with the weights `w`, `row`
    /// and `column`. Returns the stored names, then each skipped node with its reason.
    fn plan_nodes(
        nodes: &[(&str, &str, &str)],
        outputs: &str,
        budget: Option<i128>,
    ) -> Vec<String> {
        let nodes = nodes.iter().map(|&(op, from, to)| NodeProto::new(op, from.split(' '), [to]));
        let make_output =
            |name| ValueInfoProto::new(name, &dlferry_bridge::ValueType::Unknown).unwrap();
        let mut proto = GraphProto::new("g", nodes, [], outputs.split(' ').map(make_output));
        for (name, shape) in [("w", [100, 100]), ("row", [1, 100]), ("column", [100, 1])] {
            let zeros = Tensor::zeros(DType::FLOAT32, &shape).unwrap();
            proto
                .initializer
                .push(TensorProto::from_tensor(name, &zeros, Default::default()).unwrap());
        }
        let model = Model::new(ModelProto::new(proto.clone(), 21));
        let functions = Functions::new(model.proto(), WeightReader(&model), &|_, _| false).unwrap();
        let mut graph =
            Graph::import(proto, GraphKind::Model, &model.proto().opset_import).unwrap();
        let mut analysis = Analysis::new(&graph, &functions, |t| Ok(Fact::from_header(t))).unwrap();
        graph.remove_dead_nodes(dce::compute_liveness(&graph, &analysis, &Default::default()));
        Driver::new(&functions, &Symbols::default()).infer_scope(&graph, &mut analysis, ROOT);
        let constants = Constants::new(&graph, Float16::default());
        let mut folding = Folding { graph, analysis, constants };
        let order = folding.graph.list_ordered_nodes();
        for &node in &order {
            folding.constants[node].is_constant = folding.can_run(node);
        }
        let stored = select_results(&mut folding, budget);
        let skipped = order.into_iter().filter_map(|node| {
            Some(format!(
                "{}: {}",
                folding.graph.get_label(node),
                folding.constants[node].skip_reason?
            ))
        });
        stored.iter().map(|&value| folding.graph[value].name.to_string()).chain(skipped).collect()
    }

    #[test]
    fn plan_stores_only_last_result_of_chain() {
        assert_eq!(plan_nodes(&[("Neg", "w", "a"), ("Abs", "a", "b")], "b", Some(100)), ["b"]);
    }

    #[test]
    fn plan_stores_inputs_of_result_over_budget() {
        let nodes = [("Neg", "row", "a"), ("Add", "a column", "b")];
        assert_eq!(plan_nodes(&nodes, "b", Some(1000)), ["a", "b: growth"]);
        assert_eq!(plan_nodes(&nodes, "b", Some(40_000)), ["b"]);
    }

    #[test]
    fn plan_adds_freed_weight_to_budget_of_other_regions() {
        let nodes = [("Add", "row column", "sum"), ("ReduceSum", "w", "total")];
        assert_eq!(plan_nodes(&nodes, "sum total", Some(0)), ["sum", "total"]);
    }

    #[test]
    fn plan_duplicates_live_weight_only_without_budget() {
        let nodes = [("Neg", "w", "a")];
        assert_eq!(plan_nodes(&nodes, "a w", Some(1 << 30)), ["a: stored_twice"]);
        assert_eq!(plan_nodes(&nodes, "a w", None), ["a"]);
    }
}
