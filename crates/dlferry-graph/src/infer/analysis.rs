//! The side tables that store inference results: a [`Fact`] for each value, and [`NodeFacts`] for
//! each node.

use std::ops::{Index, IndexMut};

use dlferry_bridge::{Result, bail};
use smallvec::SmallVec;

use crate::{
    errors::format_unrunnable_node,
    facts::Fact,
    graph::{Graph, NodeId, ScopeId, Table, ValueId},
    ops::{Cost, Diagnosis, InferenceContext, Kind, Operator, Purity, get_branch_indices},
    symbols::{Sym, Symbols},
};

/// The inference results for one node.
#[derive(Clone, Default)]
pub struct NodeFacts {
    pub operator: Operator,
    /// The index of the model's function that the node calls.
    pub callee: Option<usize>,
    pub purity: Purity,
    pub diagnosis: Diagnosis,
    /// The cost of running the body of `callee`, if the cost has a known bound.
    pub body_cost: Option<Cost>,
}

/// The branches of an If whose condition is the same in every run.
pub struct KnownBranch {
    pub taken: ScopeId,
    pub untaken: ScopeId,
}

#[derive(Clone)]
pub struct Analysis {
    values: Table<ValueId, Fact>,
    nodes: Table<NodeId, NodeFacts>,
}

impl Analysis {
    pub(super) fn with_defaults(graph: &Graph) -> Self {
        Self {
            values: Table::with_len(graph.value_count()),
            nodes: Table::with_len(graph.node_count()),
        }
    }

    /// Returns an error if `node` fails in every run. If `has_fixed_dims`, the message attributes
    /// the failure to the fixed dimensions.
    pub fn check_runnable(&self, graph: &Graph, node: NodeId, has_fixed_dims: bool) -> Result<()> {
        let Diagnosis::Impossible(reason) = self[node].diagnosis else { return Ok(()) };
        let inputs = graph[node].inputs().take(4).map(|input| self[input].to_string());
        bail!(
            Shape,
            "{}: the inputs ({}) {reason}",
            format_unrunnable_node(&graph[node].proto, &graph.get_label(node), has_fixed_dims),
            inputs.collect::<Vec<_>>().join(" and "),
        );
    }

    pub fn get_input_facts(&self, graph: &Graph, node: NodeId) -> SmallVec<[Option<&Fact>; 6]> {
        graph[node].inputs.iter().map(|input| input.map(|input| &self[input])).collect()
    }

    pub fn get_output_facts(&self, graph: &Graph, node: NodeId) -> Vec<Fact> {
        let fact = |output: &Option<ValueId>| output.map(|v| self[v].clone()).unwrap_or_default();
        graph[node].outputs.iter().map(fact).collect()
    }

    /// Returns whether `scope` contains a node that fails in every run.
    pub fn always_fails(&self, graph: &Graph, scope: ScopeId) -> bool {
        graph.iter_nodes(scope).any(|node| matches!(self[node].diagnosis, Diagnosis::Impossible(_)))
    }

    /// Returns the taken and untaken branches if the node is an If with a known condition.
    pub fn get_known_branch(&self, graph: &Graph, id: NodeId) -> Option<KnownBranch> {
        let node = &graph[id];
        if self[id].operator.kind != Kind::If {
            return None;
        }
        let [then, otherwise] = get_branch_indices(&node.proto)?.map(|index| node.subgraphs[index]);
        match self[node.input(0)?].integers()? {
            [Sym::Known(0)] => Some(KnownBranch { taken: otherwise, untaken: then }),
            [Sym::Known(_)] => Some(KnownBranch { taken: then, untaken: otherwise }),
            _ => None,
        }
    }

    /// Calls `callback` with an [`InferenceContext`] for `node` that contains its inferred outputs.
    pub fn with_inference_context<T>(
        &self,
        graph: &Graph,
        symbols: &Symbols,
        node: NodeId,
        callback: impl FnOnce(&InferenceContext<'_>) -> T,
    ) -> T {
        let outputs = self.get_output_facts(graph, node);
        let inputs = self.get_input_facts(graph, node);
        callback(&InferenceContext::new(&graph[node].proto, graph.opset, &inputs, outputs, symbols))
    }
}

impl Index<ValueId> for Analysis {
    type Output = Fact;

    fn index(&self, value: ValueId) -> &Fact {
        &self.values[value]
    }
}

impl IndexMut<ValueId> for Analysis {
    fn index_mut(&mut self, value: ValueId) -> &mut Fact {
        &mut self.values[value]
    }
}

impl Index<NodeId> for Analysis {
    type Output = NodeFacts;

    fn index(&self, node: NodeId) -> &NodeFacts {
        &self.nodes[node]
    }
}

impl IndexMut<NodeId> for Analysis {
    fn index_mut(&mut self, node: NodeId) -> &mut NodeFacts {
        &mut self.nodes[node]
    }
}
