//! Checks the structure of a model that a user has edited.
//!
//! Importing each graph detects undefined values, duplicate definitions and cycles. Unsorted nodes
//! only cause a warning, because ONNX Runtime sorts them.

use dlferry_bridge::{Result, bail};
use dlferry_codec::{
    Model,
    internal::{iter_all_nodes, iter_nested_nodes, iter_subgraphs},
    proto::{NodeProto, Text},
};
use foldhash::{HashMap, HashSet};

use crate::{
    graph::{Graph, GraphKind, prune::iter_defined_names},
    protos::{decode_text, take_body},
};

/// Checks that every value that `model` uses is defined exactly once and that the graph has no
/// cycle. Returns a warning for each defect that ONNX Runtime tolerates, such as unsorted nodes.
///
/// # Errors
///
/// `Malformed`, naming the node or value, if a check fails. `Limit` if subgraphs are nested too
/// deeply.
pub fn verify(model: &Model) -> Result<Vec<String>> {
    let model = model.proto();
    let Some(main) = model.graph.as_deref() else {
        bail!(Malformed, "the model has no graph: the required field `graph` is missing")
    };
    Graph::import(main.clone(), GraphKind::from_model(model), &model.opset_import)?;
    for function in &model.functions {
        Graph::import(
            take_body(&mut function.clone()),
            GraphKind::Function,
            &function.opset_import,
        )
        .map_err(|error| {
            error.context(format_args!("function {:?}", decode_text(&function.name)))
        })?;
    }
    let graphs = std::iter::once(main).chain(iter_all_nodes(model).flat_map(iter_subgraphs));
    let bodies = model.functions.iter().map(|function| &function.node);
    let mut node_lists = graphs.map(|graph| &graph.node).chain(bodies);
    let warning = node_lists.find_map(|nodes| find_use_before_definition(nodes)).map(|name| {
        format!("the nodes are not sorted, which onnx's checker rejects: {name:?} is read before it is computed")
    });
    Ok(warning.into_iter().collect())
}

/// Finds the first value that a node, or one of its subgraphs, uses before a later node defines it.
fn find_use_before_definition(nodes: &[NodeProto]) -> Option<&Text> {
    let mut indices = HashMap::default();
    for (index, node) in nodes.iter().enumerate() {
        indices
            .extend(node.output.iter().filter(|name| !name.is_empty()).map(|name| (name, index)));
    }
    nodes.iter().enumerate().find_map(|(index, node)| {
        let inner = || iter_nested_nodes(std::slice::from_ref(node));
        // A subgraph may define a value with the same name as a later outer value.
        let local_names: HashSet<_> =
            inner().flat_map(iter_subgraphs).flat_map(iter_defined_names).collect();
        let is_later = |name: &Text| indices.get(name).is_some_and(|&other| other > index);
        inner()
            .flat_map(|consumer| &consumer.input)
            .find(|name| is_later(name) && !local_names.contains(name))
    })
}
