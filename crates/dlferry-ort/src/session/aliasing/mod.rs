//! Finds how a graph aliases the memory of its inputs, which ONNX Runtime neither reports nor
//! checks.
//!
//! The analysis runs at load time. It finds the inputs that can safely share memory with an output,
//! and the values that a kernel overwrites although ONNX defines them as read-only.

mod in_place;

use std::collections::{HashMap, HashSet};

use dlferry_codec::{
    internal::{get_standard_op, iter_nested_nodes, iter_subgraphs},
    proto::{GraphProto, ModelProto, NodeProto, Text},
};
pub(crate) use in_place::InPlaceUpdate;

/// The result of the analysis. The names are deep copies, so it may outlive the model's memory.
#[derive(Default)]
pub(crate) struct Aliasing {
    /// Maps each input that can share its memory with an output to its update.
    pub in_place: HashMap<Text, InPlaceUpdate<Text>>,
    /// The values of the main graph that a kernel may overwrite, although they are only its inputs.
    pub overwritten: HashSet<Text>,
}

impl Aliasing {
    pub fn from_model(model: &ModelProto) -> Self {
        let Some(graph) = &model.graph else { return Self::default() };
        let updates = in_place::find_updates(graph).into_iter().filter_map(|(cache, update)| {
            Some((copy_name(cache), update.try_map(|name| Some(copy_name(name)))?))
        });
        Self { in_place: updates.collect(), overwritten: find_overwritten_values(model, graph) }
    }
}

/// Returns the running statistics that BatchNormalization overwrites in training mode, and their
/// transitive inputs, since a node such as Reshape aliases its input's memory.
fn find_overwritten_values(model: &ModelProto, graph: &GraphProto) -> HashSet<Text> {
    let is_training =
        |node: &NodeProto| get_standard_op(node) == b"BatchNormalization" && node.output.len() > 1;
    let has_training_function =
        model.functions.iter().any(|function| iter_nested_nodes(&function.node).any(is_training));
    let may_call_training_function = |node: &NodeProto| {
        has_training_function
            && model.functions.iter().any(|function| function.name == node.op_type)
    };
    let has_training_subgraph = |node: &NodeProto| {
        let mut inner_nodes = iter_subgraphs(node).flat_map(|inner| iter_nested_nodes(&inner.node));
        inner_nodes.any(|inner| is_training(inner) || may_call_training_function(inner))
    };
    let mut pending: Vec<&Text> = Vec::new();
    for node in &graph.node {
        if is_training(node) {
            // The running mean and variance come after X, the scale and the bias.
            pending.extend(node.input.iter().skip(3));
        } else if may_call_training_function(node) || has_training_subgraph(node) {
            pending.extend(get_consumed_names(node));
        }
    }
    if pending.is_empty() {
        return HashSet::new();
    }
    let mut producers: HashMap<&Text, &NodeProto> = HashMap::new();
    for node in &graph.node {
        producers.extend(node.output.iter().map(|name| (name, node)));
    }
    let mut overwritten = HashSet::new();
    while let Some(name) = pending.pop() {
        if overwritten.insert(copy_name(name))
            && let Some(producer) = producers.get(name)
        {
            pending.extend(get_consumed_names(producer));
        }
    }
    overwritten
}

/// Returns the inputs of `node`, and every name that its subgraphs consume or return.
fn get_consumed_names(node: &NodeProto) -> impl Iterator<Item = &Text> {
    iter_nested_nodes(std::slice::from_ref(node)).flat_map(|inner| {
        inner.input.iter().chain(iter_subgraphs(inner).flat_map(get_output_names))
    })
}

fn get_output_names(graph: &GraphProto) -> impl Iterator<Item = &Text> {
    graph.output.iter().filter_map(|output| output.name.as_ref())
}

/// Copies the bytes of `name`. `Clone` would share the model's memory.
fn copy_name(name: &Text) -> Text {
    name.to_vec().into()
}
