//! Copies a node with its subgraphs, so that it can be run or inferred in isolation.

use dlferry_codec::{
    internal::iter_subgraphs_mut,
    proto::{GraphProto, NodeProto, Text, ValueInfoProto},
};
use foldhash::HashSet;

use super::{Graph, NodeId, Origin, ScopeId, ValueId};
use crate::protos::is_default_domain;

/// Returns the name of `value` in a copy. The original name is not used because it may not be
/// UTF-8.
pub fn get_copy_name(value: ValueId) -> String {
    format!("v{}", value.0)
}

impl Graph {
    /// Lists the values that the node's subgraphs use but do not compute: values of enclosing
    /// scopes, and all stored tensors.
    pub fn list_captured_values(&self, node: NodeId) -> Vec<ValueId> {
        let mut scopes = self[node].subgraphs.clone();
        let mut local_values = HashSet::default();
        let mut used_values = Vec::new();
        while let Some(scope) = scopes.pop() {
            let inputs = self[scope].inputs.iter().copied();
            local_values
                .extend(inputs.filter(|&input| matches!(self[input].origin, Origin::Input)));
            used_values.extend(self.iter_outputs(scope));
            for inner in self.iter_computing_nodes(scope).map(|inner| &self[inner]) {
                local_values.extend(inner.outputs());
                used_values.extend(inner.inputs().map(|input| self.resolve_alias(input)));
                scopes.extend(&inner.subgraphs);
            }
        }
        // Remove duplicates and the values that the subgraphs define.
        used_values.retain(|&value| local_values.insert(value));
        used_values
    }

    /// Iterates over the nodes of `scope`, skipping those whose output has been replaced by a
    /// constant.
    fn iter_computing_nodes(&self, scope: ScopeId) -> impl Iterator<Item = NodeId> + '_ {
        let computes = |&node: &NodeId| self[node].outputs().all(|v| self.producer(v).is_some());
        self.iter_nodes(scope).filter(computes)
    }

    /// Copies the node, with values renamed by [`get_copy_name`]. The caller must define its
    /// [captured values](Self::list_captured_values).
    pub fn copy_node(&self, id: NodeId) -> NodeProto {
        let name =
            |value: Option<ValueId>| Text::from(value.map(get_copy_name).unwrap_or_default());
        let node = &self[id];
        let mut proto = NodeProto::default();
        proto.input =
            node.inputs.iter().map(|input| name(input.map(|v| self.resolve_alias(v)))).collect();
        proto.output = node.outputs.iter().copied().map(name).collect();
        proto.op_type = node.proto.op_type.clone();
        proto.overload = node.proto.overload.clone();
        if !is_default_domain(&node.proto.domain) {
            proto.domain = node.proto.domain.clone();
        }
        proto.attribute = node.proto.attribute.clone();
        for (slot, &scope) in iter_subgraphs_mut(&mut proto).zip(&node.subgraphs) {
            *slot = self.copy_scope(scope);
        }
        proto
    }

    fn copy_scope(&self, scope: ScopeId) -> GraphProto {
        let rename_value_info = |declared: &ValueInfoProto, name: String| {
            let mut info = declared.clone();
            info.name = Some(name.into());
            info
        };
        let proto = &self[scope].proto;
        let inputs = proto.input.iter().zip(&self[scope].inputs);
        let inputs =
            inputs.map(|(declared, &input)| rename_value_info(declared, get_copy_name(input)));
        let nodes = self.iter_computing_nodes(scope).map(|node| self.copy_node(node));
        let mut copy = GraphProto::new("body", nodes, inputs, []);
        let mut output_values = HashSet::default();
        for (declared, value) in proto.output.iter().zip(self.iter_outputs(scope)) {
            let mut name = get_copy_name(value);
            // ONNX Runtime requires each subgraph output to be a distinct output of a node in that
            // subgraph.
            let is_local = self.producer(value).is_some_and(|node| self[node].scope == scope);
            if !is_local || !output_values.insert(value) {
                name = format!("s{}_{}", scope.0, copy.output.len());
                copy.node.push(NodeProto::new("Identity", [get_copy_name(value)], [name.clone()]));
            }
            copy.output.push(rename_value_info(declared, name));
        }
        copy
    }
}
