//! The evaluator's side tables: which nodes are constant, their costs, and why they are not folded.

use std::ops::{Index, IndexMut};

use dlferry_graph::{
    facts::Fact,
    graph::{Graph, NodeId, Table, ValueId},
    ops::{Cost, Kind, Purity},
    protos::NodeExt,
};
use foldhash::HashSet;

use super::{Float16, Folding, cache::Cache};
use crate::{Reason, rewrite::Evaluation};

/// The reason why a node cannot be evaluated.
#[derive(Clone)]
pub struct Failure {
    pub reason: Reason,
    pub detail: String,
}

/// Classifies a Loop or Scan by whether it can be evaluated as one node, including its body.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LoopStatus {
    /// The node is not a loop, or it consumes a non-constant value.
    #[default]
    NotConstant,
    Runnable,
    /// The loop consumes only constants, but cannot be evaluated for this reason.
    Rejected(Reason),
}

/// The evaluation state of one node.
#[derive(Default)]
pub struct NodeState {
    /// True if the node is pure and consumes only constants or outputs of constant nodes.
    pub is_constant: bool,
    pub cost: Cost,
    pub loop_status: LoopStatus,
    /// The permanent reason why the node cannot be evaluated, if any.
    pub failure: Option<Box<Failure>>,
    /// The reason why the last plan skipped this evaluable node, or why a rewrite or its removal
    /// was rejected.
    pub skip_reason: Option<Reason>,
    /// The number of times that the node has been evaluated for inference.
    pub(super) run_count: u8,
}

/// The metadata of an evaluated result, which stays valid after the result is evicted.
pub(super) struct Evaluated {
    pub fact: Fact,
    /// The size of the result when stored in a file.
    pub stored_bytes: u64,
}

/// The evaluator's side tables for one graph.
pub struct Constants {
    nodes: Table<NodeId, NodeState>,
    pub(super) evaluated: Table<ValueId, Option<Box<Evaluated>>>,
    pub(super) cache: Cache,
    pub float16: Float16,
    /// The nodes that the caller requires to remain unchanged.
    pub kept_nodes: HashSet<NodeId>,
    /// True if the executor rejects every model in the graph's opset.
    pub is_opset_rejected: bool,
}

impl Constants {
    pub fn new(graph: &Graph, float16: Float16) -> Self {
        let nodes = Table::with_len(graph.node_count());
        Self {
            nodes,
            evaluated: Table::default(),
            cache: Cache::default(),
            float16,
            kept_nodes: HashSet::default(),
            is_opset_rejected: false,
        }
    }

    /// Marks `node` as permanently impossible to evaluate. Only the first `reason` is recorded.
    pub fn mark_failed(&mut self, node: NodeId, reason: Reason, detail: impl Into<String>) {
        let state = &mut self[node];
        state.failure.get_or_insert_with(|| Box::new(Failure { reason, detail: detail.into() }));
        state.is_constant = false;
    }

    /// Evicts the cached results that have no remaining uses.
    pub fn evict_unused_results(&mut self, graph: &Graph) {
        self.cache.retain(|value| graph[value].uses > 0);
    }
}

impl Folding {
    pub fn is_computable(&self, value: ValueId) -> bool {
        self.constants.is_computable(&self.graph, value)
    }

    pub fn has_computable_inputs(&self, node: NodeId) -> bool {
        self.graph[node].inputs().all(|input| self.is_computable(input))
    }

    /// Returns whether `node`, which must have been inferred, can be evaluated.
    pub fn can_run(&self, node: NodeId) -> bool {
        let is_pure = self.analysis[node].purity == Purity::Pure
            || self.constants[node].loop_status == LoopStatus::Runnable;
        let kind = self.analysis[node].operator.kind;
        // Inference folds the Shape of a bound value, even though that value cannot be stored.
        let is_shape_of_bound_value = kind == Kind::Shape
            && self.graph[node].outputs().any(|output| self.graph[output].uses > 0)
            && self.graph[node].inputs().any(|input| self.constants.float16.is_bound(input));
        is_pure
            && kind != Kind::Constant
            && !is_shape_of_bound_value
            && self.constants[node].failure.is_none()
            && !self.graph[node].proto.has_reference()
            && self.has_computable_inputs(node)
    }

    /// Replaces the inferred facts of the outputs of `node` by those from earlier evaluations.
    pub fn restore_evaluated_facts(&mut self, node: NodeId) {
        for output in self.graph[node].outputs() {
            if let Some(evaluated) = &self.constants.evaluated[output] {
                self.analysis[output] = evaluated.fact.clone();
            }
        }
    }

    /// Returns whether `value` has been evaluated or is fully inferred.
    pub fn is_evaluated(&self, value: ValueId) -> bool {
        self.constants.evaluated[value].is_some() || self.analysis[value].is_fully_known()
    }

    /// Returns whether the byte size of every output of `node` is known.
    pub fn has_known_output_sizes(&self, node: NodeId) -> bool {
        self.graph[node].outputs().all(|output| {
            let fact = &self.analysis[output];
            self.is_evaluated(output) || (fact.string_bounds().is_none() && fact.nbytes().is_some())
        })
    }

    /// Returns the size of `value` when stored in a file, or 0 if it is unknown.
    pub fn estimate_stored_bytes(&self, value: ValueId) -> u64 {
        match &self.constants.evaluated[value] {
            Some(evaluated) => evaluated.stored_bytes,
            None => self.analysis[value].nbytes().unwrap_or(0),
        }
    }
}

impl Evaluation for Constants {
    fn is_constant(&self, node: NodeId) -> bool {
        self[node].is_constant
    }

    fn has_failed(&self, node: NodeId) -> bool {
        self[node].failure.is_some()
    }

    fn is_kept(&self, node: NodeId) -> bool {
        self.kept_nodes.contains(&node)
    }
}

impl Index<NodeId> for Constants {
    type Output = NodeState;

    fn index(&self, node: NodeId) -> &NodeState {
        &self.nodes[node]
    }
}

impl IndexMut<NodeId> for Constants {
    fn index_mut(&mut self, node: NodeId) -> &mut NodeState {
        &mut self.nodes[node]
    }
}
