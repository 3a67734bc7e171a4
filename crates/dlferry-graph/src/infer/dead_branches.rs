//! Finds the dimensions that an annotation must omit so that ONNX Runtime still loads the model.
//!
//! A branch that is never taken may be invalid for the shapes that it would receive. PyTorch
//! exports one for `squeeze(1)` on an unknown dimension. If that dimension is declared, ONNX
//! Runtime rejects the whole model.

use super::Analysis;
use crate::{
    facts::data_type,
    graph::{Graph, NodeId, ScopeId, Table, ValueId},
};

/// The part of a value's shape that an annotation omits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OmittedShapeInfo {
    #[default]
    Nothing,
    /// The constant dimensions.
    ConstantDims,
    Shape,
}

pub struct DeadBranches {
    /// The first node with an invalid dead branch.
    pub first_node: Option<NodeId>,
    pub omitted: Table<ValueId, OmittedShapeInfo>,
}

pub fn find_dead_branches(graph: &Graph, analysis: &Analysis) -> DeadBranches {
    let mut dead_branches = DeadBranches { first_node: None, omitted: Table::default() };
    let mut pending = Vec::new();
    for node in graph.list_ordered_nodes() {
        for &scope in &graph[node].subgraphs {
            if is_invalid_branch(graph, analysis, node, scope) {
                dead_branches.first_node.get_or_insert(node);
                for inner in graph.iter_nodes(scope) {
                    pending.extend(graph[inner].inputs().chain(graph[inner].outputs()));
                    for output in graph[inner].outputs() {
                        dead_branches.omitted[output] = OmittedShapeInfo::Shape;
                    }
                }
            }
        }
    }
    // ONNX Runtime could infer an omitted dimension from upstream values, so their dimensions are
    // omitted too.
    let mut is_visited = Table::<ValueId, bool>::default();
    while let Some(value) = pending.pop() {
        let Some(producer) = graph.producer(value) else { continue };
        if is_visited[value] {
            continue;
        }
        is_visited[value] = true;
        let subgraphs = &graph[producer].subgraphs;
        // The rank of a subgraph's result may be known only because the taken branch is known.
        let minimum = if subgraphs.is_empty() {
            OmittedShapeInfo::ConstantDims
        } else {
            OmittedShapeInfo::Shape
        };
        dead_branches.omitted[value] = dead_branches.omitted[value].max(minimum);
        pending.extend(graph[producer].inputs());
        pending.extend(subgraphs.iter().flat_map(|&scope| graph.iter_outputs(scope)));
    }
    dead_branches
}

/// Returns whether the subgraph `scope` of `node` always fails, or is never taken and has an output
/// without an inferable shape.
fn is_invalid_branch(graph: &Graph, analysis: &Analysis, node: NodeId, scope: ScopeId) -> bool {
    let has_no_shape = |inner: NodeId| {
        let mut facts = graph[inner].outputs().map(|output| &analysis[output]);
        facts.any(|fact| fact.dims.is_none() && fact.dtype != data_type::UNDEFINED)
    };
    let is_untaken =
        analysis.get_known_branch(graph, node).is_some_and(|branch| branch.untaken == scope);
    analysis.always_fails(graph, scope) || (is_untaken && graph.iter_nodes(scope).any(has_no_shape))
}
