//! Prunes a main graph to the nodes between given input and output values.
//!
//! Pruning edits the protobuf message directly, so it preserves names, node order and Constant
//! nodes, and works in any opset.

use std::mem::take;

use dlferry_codec::{
    internal::{iter_nested_nodes, iter_subgraphs},
    proto::{GraphProto, NodeProto, Text, ValueInfoProto},
};
use foldhash::{HashMap, HashSet};

use super::make_unique_name;

/// Iterates over the names of the dense and sparse initializers of `graph`.
pub fn iter_initializer_names(graph: &GraphProto) -> impl Iterator<Item = &Text> {
    let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_deref());
    graph.initializer.iter().chain(sparse).filter_map(|tensor| tensor.name.as_ref())
}

/// Iterates over the names of the values that `graph` defines, excluding those of its subgraphs.
pub fn iter_defined_names(graph: &GraphProto) -> impl Iterator<Item = &Text> {
    let inputs = graph.input.iter().filter_map(|input| input.name.as_ref());
    let results = graph.node.iter().flat_map(|node| &node.output);
    inputs.chain(iter_initializer_names(graph)).chain(results).filter(|name| !name.is_empty())
}

/// Lists the names of the node's inputs and of the values that its subgraphs capture.
fn list_used_names(node: &NodeProto) -> Vec<&Text> {
    node.input.iter().filter(|name| !name.is_empty()).chain(list_captured_names(node)).collect()
}

/// Lists the names of the outer-scope values that the node's subgraphs use.
pub fn list_captured_names(node: &NodeProto) -> Vec<&Text> {
    let mut names = Vec::new();
    for graph in iter_subgraphs(node) {
        let local_names: HashSet<&Text> = iter_defined_names(graph).collect();
        let outputs = graph.output.iter().filter_map(|output| output.name.as_ref());
        let used_names = graph.node.iter().flat_map(list_used_names).chain(outputs);
        names.extend(used_names.filter(|name| !local_names.contains(name)));
    }
    names
}

/// Removes everything that is not needed to compute `outputs` from `inputs`. An original input that
/// is still needed is kept, and listed after `inputs`.
pub fn prune_graph(
    graph: &mut GraphProto,
    inputs: Vec<ValueInfoProto>,
    outputs: Vec<ValueInfoProto>,
) {
    let names = |value_infos: &[ValueInfoProto]| -> HashSet<Text> {
        value_infos.iter().filter_map(|info| info.name.clone()).collect()
    };
    let input_names = names(&inputs);
    let (is_kept, needed) = find_needed_nodes(graph, &input_names, names(&outputs));
    let is_needed = |name: &Option<Text>| name.as_ref().is_some_and(|name| needed.contains(name));

    let inner =
        iter_nested_nodes(&graph.node).flat_map(iter_subgraphs).flat_map(iter_defined_names);
    let mut reserved_names: HashSet<Text> =
        iter_defined_names(graph).chain(inner).cloned().collect();
    let mut is_kept = is_kept.into_iter();
    graph.node.retain(|_| is_kept.next() == Some(true));
    // A node that is kept for another output must not redefine a value that is now an input.
    for name in graph.node.iter_mut().flat_map(|node| &mut node.output) {
        if input_names.contains(name) {
            *name = make_unique_name(&mut reserved_names, &mut 0, name);
        }
    }
    graph.initializer.retain(|tensor| is_needed(&tensor.name));
    graph
        .sparse_initializer
        .retain(|sparse| sparse.values.as_ref().is_some_and(|v| is_needed(&v.name)));
    let original_inputs = take(&mut graph.input).into_iter().filter(|input| is_needed(&input.name));
    graph.input = inputs.into_iter().chain(original_inputs).collect();
    graph.output = outputs;

    let defined: HashSet<Text> = iter_defined_names(graph).cloned().collect();
    let is_defined = |name: &Option<Text>| name.as_ref().is_some_and(|name| defined.contains(name));
    let io_names: HashSet<Text> = input_names.into_iter().chain(names(&graph.output)).collect();
    let is_input_or_output =
        |name: &Option<Text>| name.as_ref().is_some_and(|name| io_names.contains(name));
    graph.value_info.retain(|info| is_defined(&info.name) && !is_input_or_output(&info.name));
    graph.quantization_annotation.retain(|annotation| {
        let mut parameters = annotation.quant_parameter_tensor_names.iter();
        is_defined(&annotation.tensor_name) && parameters.all(|entry| is_defined(&entry.value))
    });
}

/// Returns a flag for each node that is needed, and the needed values that are not in
/// `input_names`.
fn find_needed_nodes(
    graph: &GraphProto,
    input_names: &HashSet<Text>,
    output_names: HashSet<Text>,
) -> (Vec<bool>, HashSet<Text>) {
    let mut producers = HashMap::default();
    for (index, node) in graph.node.iter().enumerate() {
        producers.extend(node.output.iter().map(|name| (name, index)));
    }
    let mut is_kept = vec![false; graph.node.len()];
    let mut needed = HashSet::default();
    let mut pending: Vec<&Text> = output_names.iter().collect();
    while let Some(name) = pending.pop() {
        if input_names.contains(name) || !needed.insert(name.clone()) {
            continue;
        }
        if let Some(&index) = producers.get(name).filter(|&&index| !is_kept[index]) {
            is_kept[index] = true;
            pending.extend(list_used_names(&graph.node[index]));
        }
    }
    (is_kept, needed)
}
