//! Updates a graph's declared types when its weights change type or are removed.
//!
//! A runtime either prefers `value_info` to its own inference or rejects a model in which they
//! conflict. The types of computed graph outputs are the model's interface, and are not changed.

use std::slice;

use dlferry_bridge::{Dim, ValueType};
use foldhash::{HashMap, HashSet};

use crate::proto::{nodes::*, walk::AnyTensorRef, *};

/// The changes to the values of one graph.
#[derive(Default)]
pub(super) struct Changes {
    /// The new type of each weight whose replacement may change the types of other values.
    retyped: HashMap<Text, ValueType>,
    /// The node outputs whose types may have changed.
    stale: Vec<Text>,
    deleted: HashSet<Text>,
}

impl Changes {
    pub fn mark_retyped(&mut self, name: &Option<Text>, tensor: &TensorProto) {
        self.retyped.insert(name.clone().unwrap_or_default(), get_type_or_unknown(tensor));
    }

    pub fn mark_stale(&mut self, names: &[Text]) {
        self.stale.extend_from_slice(names);
    }

    pub fn mark_deleted(&mut self, name: &Option<Text>) {
        self.deleted.extend(name.clone());
    }

    pub fn has_new_types(&self) -> bool {
        !self.retyped.is_empty() || !self.stale.is_empty()
    }

    /// Updates the graph's inputs, outputs and `value_info`.
    pub fn update_graph(self, graph: &mut GraphProto) {
        graph.input.retain(|input| !is_among(input, &self.deleted));
        self.update_types(graph.input.iter_mut().chain(&mut graph.output));
        self.update_value_info(&mut graph.node, &mut graph.value_info);
    }

    /// Updates the `value_info` of a graph or function, and removes the stale entries.
    pub fn update_value_info(self, nodes: &mut [NodeProto], value_info: &mut Vec<ValueInfoProto>) {
        let stale = if self.has_new_types() {
            self.invalidate_dependents(nodes)
        } else {
            HashSet::default()
        };
        value_info.retain(|info| !is_among(info, &stale) && !is_among(info, &self.deleted));
        self.update_types(value_info.iter_mut());
    }

    fn update_types<'a>(&self, declarations: impl Iterator<Item = &'a mut ValueInfoProto>) {
        for declaration in declarations {
            if let Some(name) = &declaration.name
                && let Some(new) = self.retyped.get(name)
                && !is_compatible(declaration, new)
                && let Ok(updated) = ValueInfoProto::new("", new)
            {
                declaration.r#type = updated.r#type;
            }
        }
    }

    /// Returns the node outputs that depend on a retyped value, and clears the `value_info` in the
    /// subgraphs of those nodes.
    fn invalidate_dependents(&self, nodes: &mut [NodeProto]) -> HashSet<Text> {
        let mut consumers = collect_consumers(nodes);
        let mut stale: HashSet<Text> = self.stale.iter().cloned().collect();
        let mut pending: Vec<Text> = self.retyped.keys().chain(&self.stale).cloned().collect();
        let mut is_reached = vec![false; nodes.len()];
        while let Some(name) = pending.pop() {
            for index in consumers.remove(&name).unwrap_or_default() {
                if is_reached[index] {
                    continue;
                }
                is_reached[index] = true;
                let node = &mut nodes[index];
                stale.extend(node.output.iter().cloned());
                pending.extend(node.output.iter().cloned());
                edit_nested_nodes(slice::from_mut(node), &mut |inner| {
                    iter_subgraphs_mut(inner).for_each(|graph| graph.value_info.clear());
                });
            }
        }
        stale
    }
}

/// Maps each value to the indices of the nodes that consume it, directly or in a subgraph.
fn collect_consumers(nodes: &[NodeProto]) -> HashMap<Text, Vec<usize>> {
    let mut consumers: HashMap<Text, Vec<usize>> = HashMap::default();
    for (index, node) in nodes.iter().enumerate() {
        for nested in iter_nested_nodes(slice::from_ref(node)) {
            let subgraph_outputs = iter_subgraphs(nested)
                .flat_map(|graph| &graph.output)
                .filter_map(|output| output.name.as_ref());
            for name in nested.input.iter().chain(subgraph_outputs) {
                consumers.entry(name.clone()).or_default().push(index);
            }
        }
    }
    // An empty name denotes an omitted input or output.
    consumers.remove(&Text::default());
    consumers
}

fn is_among(declaration: &ValueInfoProto, names: &HashSet<Text>) -> bool {
    declaration.name.as_ref().is_some_and(|name| names.contains(name))
}

pub(super) fn get_type_or_unknown(tensor: &TensorProto) -> ValueType {
    AnyTensorRef::Dense(tensor).get_value_type().unwrap_or(ValueType::Unknown)
}

/// Returns true if `declaration` accepts the `actual` type. An unknown type matches any
/// declaration.
pub(super) fn is_compatible(declaration: &ValueInfoProto, actual: &ValueType) -> bool {
    let declared = declaration.to_info();
    let has_dtype = match (declared.value_type(), actual) {
        (_, ValueType::Unknown) => return true,
        (ValueType::Tensor(declared, _), ValueType::Tensor(actual, _)) => declared == actual,
        (ValueType::Strings(_), ValueType::Strings(_)) => true,
        _ => false,
    };
    let actual_dims = actual.shape().unwrap_or_default();
    let is_matching =
        |(dim, actual_dim): (&Dim, &Dim)| !matches!(dim, Dim::Fixed(_)) || dim == actual_dim;
    let has_shape = |dims: &[Dim]| {
        dims.len() == actual_dims.len() && dims.iter().zip(actual_dims).all(is_matching)
    };
    has_dtype && declared.value_type().shape().is_none_or(has_shape)
}
