//! Traverses the nodes of a model: in the main graph, in functions, and in the subgraphs of both.

use crate::proto::{GraphProto, ModelProto, NodeProto};

/// Yields the graphs in the attributes of `node`, such as the branches of an If.
pub fn iter_subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute
        .iter()
        .flat_map(|attribute| attribute.g.as_deref().into_iter().chain(&attribute.graphs))
}

/// Yields the graphs in the attributes of `node` mutably.
pub fn iter_subgraphs_mut(node: &mut NodeProto) -> impl Iterator<Item = &mut GraphProto> {
    let attributes = node.attribute.iter_mut();
    attributes
        .flat_map(|attribute| attribute.g.as_deref_mut().into_iter().chain(&mut attribute.graphs))
}

/// Yields `nodes` and, recursively, the nodes of their subgraphs.
pub fn iter_nested_nodes(nodes: &[NodeProto]) -> impl Iterator<Item = &NodeProto> {
    let mut pending = vec![nodes.iter()];
    std::iter::from_fn(move || {
        loop {
            let Some(node) = pending.last_mut()?.next() else {
                pending.pop();
                continue;
            };
            pending.extend(iter_subgraphs(node).map(|graph| graph.node.iter()));
            return Some(node);
        }
    })
}

/// Yields every node that a run of `model` may execute.
pub fn iter_all_nodes(model: &ModelProto) -> impl Iterator<Item = &NodeProto> {
    let in_functions = model.functions.iter().map(|function| &function.node);
    let lists = model.graph.iter().map(|graph| &graph.node).chain(in_functions);
    lists.flat_map(|nodes| iter_nested_nodes(nodes))
}

/// Calls `edit` on `nodes` and on the nodes of their subgraphs, in pre-order.
pub fn edit_nested_nodes(nodes: &mut [NodeProto], edit: &mut dyn FnMut(&mut NodeProto)) {
    for node in nodes {
        edit(node);
        for graph in iter_subgraphs_mut(node) {
            edit_nested_nodes(&mut graph.node, edit);
        }
    }
}

/// Calls `edit` on every node that [`iter_all_nodes`] yields.
pub fn edit_all_nodes(model: &mut ModelProto, edit: &mut dyn FnMut(&mut NodeProto)) {
    if let Some(graph) = &mut model.graph {
        edit_nested_nodes(&mut graph.node, edit);
    }
    for function in &mut model.functions {
        edit_nested_nodes(&mut function.node, edit);
    }
}

/// Returns true for the domain of ONNX's standard operators: absent, empty or `ai.onnx`.
pub fn is_default_domain(domain: &Option<impl AsRef<[u8]>>) -> bool {
    domain.as_ref().is_none_or(|domain| matches!(domain.as_ref(), b"" | b"ai.onnx"))
}

/// Returns the `op_type` of a node in the default domain, and an empty name for any other node.
pub fn get_standard_op(node: &NodeProto) -> &[u8] {
    node.op_type.as_deref().filter(|_| is_default_domain(&node.domain)).unwrap_or_default()
}
