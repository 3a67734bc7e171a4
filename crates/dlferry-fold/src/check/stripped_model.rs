//! Converts the weights of a model to graph inputs, so that an executor receives them without
//! serialization, or loads the model without them.

use dlferry_codec::{
    Model,
    internal::{edit_nested_nodes, iter_all_nodes, iter_subgraphs, iter_subgraphs_mut},
    proto::{GraphProto, NodeProto, TensorProto, Text},
};
use dlferry_graph::{
    facts::data_type,
    ops::{Kind, Operator},
    protos::{decode_text, make_value_info},
};
use foldhash::{HashMap, HashSet};

/// A model whose weights have been converted to graph inputs.
pub struct StrippedModel {
    pub model: Model,
    /// The removed tensors, each named after the input that replaces it.
    pub weights: Vec<TensorProto>,
}

impl StrippedModel {
    /// Converts each initializer, and each Constant node of the main graph, to an input if its size
    /// is at least `get_min_bytes(tensor)`. Smaller tensors are retained, since some operators
    /// require constant inputs. A subgraph's initializer is converted only if its name is unique.
    pub fn new(original: &Model, get_min_bytes: impl Fn(&TensorProto) -> usize) -> Self {
        let is_weight = |tensor: &TensorProto| {
            original.resolve(tensor).nbytes().is_ok_and(|bytes| bytes >= get_min_bytes(tensor))
                && !decode_text(&tensor.name).is_empty()
                && tensor.data_type != Some(data_type::STRING)
        };
        let mut model = original.clone();
        let main = model.proto_mut().graph.get_or_insert_default();
        let mut weights: Vec<_> = main.initializer.extract_if(.., |t| is_weight(t)).collect();
        main.node.retain(|node| {
            let weight = get_constant_tensor(node).filter(is_weight);
            let is_kept = weight.is_none();
            weights.extend(weight);
            is_kept
        });
        let mut subgraphs = iter_all_nodes(original.proto()).flat_map(iter_subgraphs);
        if subgraphs.any(|graph| graph.initializer.iter().any(is_weight)) {
            let definitions = count_definitions(original);
            let can_move = |tensor: &mut TensorProto| {
                is_weight(tensor)
                    && tensor.name.as_ref().and_then(|n| definitions.get(n)) == Some(&1)
            };
            edit_nested_nodes(&mut main.node, &mut |node| {
                for graph in iter_subgraphs_mut(node) {
                    weights.extend(graph.initializer.extract_if(.., can_move));
                }
            });
        }
        let mut input_names: HashSet<_> =
            main.input.iter().map(|input| input.name.clone()).collect();
        for tensor in weights.iter().filter(|tensor| input_names.insert(tensor.name.clone())) {
            main.input.push(make_value_info(tensor));
        }
        Self { model, weights }
    }
}

/// Returns the dense tensor of `node`, named after its output, if `node` is a Constant.
fn get_constant_tensor(node: &NodeProto) -> Option<TensorProto> {
    let ([attribute], [name]) = (&node.attribute[..], &node.output[..]) else { return None };
    let tensor = attribute.t.as_deref()?;
    if Operator::from_node(node)?.kind != Kind::Constant {
        return None;
    }
    let mut tensor = tensor.clone();
    tensor.name = Some(name.clone());
    Some(tensor)
}

/// Counts, for each value name in `model`, its definitions and its occurrences as a graph output.
pub fn count_definitions(model: &Model) -> HashMap<&Text, usize> {
    fn iter_declared_names(graph: &GraphProto) -> impl Iterator<Item = &Text> {
        let io_names = graph.input.iter().chain(&graph.output).map(|info| &info.name);
        io_names.chain(graph.initializer.iter().map(|tensor| &tensor.name)).flatten()
    }
    let proto = model.proto();
    let graphs =
        proto.graph.as_deref().into_iter().chain(iter_all_nodes(proto).flat_map(iter_subgraphs));
    let node_outputs = iter_all_nodes(proto).flat_map(|node| &node.output);
    let parameters = proto.functions.iter().flat_map(|function| &function.input);
    let mut counts = HashMap::default();
    for name in graphs.flat_map(iter_declared_names).chain(node_outputs).chain(parameters) {
        *counts.entry(name).or_default() += 1;
    }
    counts
}
