//! Estimates the serialized size of a graph.

use dlferry_codec::internal::get_stored_len;

use super::{Graph, NodeId, ValueId};

impl Graph {
    /// Returns the serialized size of a constant, or 0 for any other value.
    pub fn get_constant_bytes(&self, value: ValueId) -> u64 {
        self.constant(value).map_or(0, get_stored_len)
    }

    /// Returns a lower bound on the serialized size of `node`.
    pub fn get_node_bytes(&self, node: NodeId) -> u64 {
        let node = &self[node];
        let values = node.inputs().chain(node.outputs()).map(|value| &self[value].name);
        let texts = values.chain(&node.proto.name).chain(&node.proto.op_type);
        texts.map(|text| text.len() as u64 + 2).sum()
    }

    /// Returns the total size of the nodes and of all constants, including unused ones.
    pub fn count_all_bytes(&self) -> i128 {
        self.count_bytes_with(self.value_ids())
    }

    /// Returns the total size of the nodes and of the used constants.
    pub fn count_live_bytes(&self) -> i128 {
        self.count_bytes_with(self.value_ids().filter(|&value| self[value].uses > 0))
    }

    fn count_bytes_with(&self, values: impl Iterator<Item = ValueId>) -> i128 {
        let nodes = self.list_ordered_nodes().into_iter().map(|node| self.get_node_bytes(node));
        values.map(|value| self.get_constant_bytes(value)).chain(nodes).map(i128::from).sum()
    }
}
