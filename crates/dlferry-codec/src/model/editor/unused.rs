//! Rejects a new weight that no node uses. Its name is almost always misspelled, and the intended
//! weight would silently keep its old value.

use dlferry_bridge::{Result, bail};
use foldhash::HashSet;

use crate::{
    Model, StoredTensor,
    proto::{GraphProto, Text, nodes::iter_subgraphs},
    suggest::suggest_name,
};

/// Fails if one of `names` is not a tensor, a graph input or a consumed value of `model`.
pub(super) fn check_new_weights(model: &Model, names: &[&str]) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let tensors = model.tensors();
    let mut known_names: HashSet<&[u8]> =
        tensors.iter().map(|tensor| tensor.name().as_bytes()).collect();
    if names.iter().all(|name| known_names.contains(name.as_bytes())) {
        return Ok(());
    }
    let training = model.proto().training_info.iter().filter_map(|info| info.algorithm.as_deref());
    for graph in model.proto().graph.as_deref().into_iter().chain(training) {
        let inputs = graph.input.iter().filter_map(|input| input.name.as_ref());
        known_names
            .extend(collect_consumed_names(graph).into_iter().chain(inputs).map(|name| &name[..]));
    }
    let Some(name) = names.iter().find(|name| !known_names.contains(name.as_bytes())) else {
        return Ok(());
    };
    let hint = suggest_name(name, model.weights().iter().map(StoredTensor::name))
        .map(|existing| format!("; the nearest existing weight is {existing:?}"));
    bail!(Name, "weight {name:?} is new, and no node reads it{}", hint.unwrap_or_default())
}

/// Returns the names that the nodes and outputs of `graph` consume, including through subgraphs.
fn collect_consumed_names(graph: &GraphProto) -> HashSet<&Text> {
    let outputs = graph.output.iter().filter_map(|output| output.name.as_ref());
    let mut names: HashSet<_> =
        graph.node.iter().flat_map(|node| &node.input).chain(outputs).collect();
    for subgraph in graph.node.iter().flat_map(iter_subgraphs) {
        let mut outer_names = collect_consumed_names(subgraph);
        let inputs = subgraph.input.iter().filter_map(|input| input.name.as_ref());
        let initializers = subgraph.initializer.iter().filter_map(|tensor| tensor.name.as_ref());
        for local in
            subgraph.node.iter().flat_map(|node| &node.output).chain(inputs).chain(initializers)
        {
            outer_names.remove(local);
        }
        names.extend(outer_names);
    }
    names
}
