//! Decides whether the edits of a rewrite satisfy the [constraints](super).

use dlferry_graph::{
    graph::{Edit, Graph, NewNode, NodeId, Operand, ValueId},
    ops::Float16Kernel,
};

use super::{Float16, is_parameter};

impl Float16 {
    /// Returns whether `edits` at `node` preserve every rounding point. If they do, the constraints
    /// are updated, so the caller must apply them.
    pub fn accept_edits(&mut self, graph: &mut Graph, node: NodeId, edits: &[Edit]) -> bool {
        if !self.is_enabled {
            return true;
        }
        let preserves_rounding =
            edits.iter().all(|edit| self.preserves_rounding(graph, node, edit));
        match find_duplicate(graph, node, edits) {
            Some(duplicate) if !preserves_rounding => self.try_merge_nodes(graph, node, duplicate),
            _ => preserves_rounding,
        }
    }

    fn preserves_rounding(&self, graph: &Graph, node: NodeId, edit: &Edit) -> bool {
        let is_frozen = |value: ValueId| self.is_frozen(graph.resolve_alias(value));
        let can_set_input = |index: usize, new: Option<&Operand>| {
            let old = graph[node].input(index);
            matches!(new, Some(&Operand::Value(value)) if Some(value) == old)
                || !(old.is_some_and(is_frozen)
                    || new.is_some_and(|new| new.depends_on(&is_frozen)))
        };
        match edit {
            Edit::Store(value, _) => !self.is_bound(*value),
            Edit::Replace { old, new } => !is_frozen(*old) && !new.depends_on(&is_frozen),
            Edit::SetInput(index, new) => can_set_input(*index, Some(new)),
            Edit::ReplaceNode(new) if has_same_kernel(graph, node, new) => {
                let input_count = graph[node].inputs.len().max(new.inputs.len());
                (0..input_count).all(|index| can_set_input(index, new.inputs.get(index)))
            }
            Edit::ReplaceNode(new) => {
                !graph[node].outputs().any(is_frozen)
                    && !self.anchored_values.contains_key(&node)
                    && !new.inputs.iter().any(|input| input.depends_on(&is_frozen))
            }
            Edit::Inline(_) => !graph.list_captured_values(node).into_iter().any(|value| {
                is_frozen(value) && (graph.producer(value).is_some() || is_parameter(graph, value))
            }),
            Edit::Remove => !graph[node].inputs().any(is_frozen),
        }
    }

    /// Moves the constraints of `node` to the equal node `duplicate`, and returns true, if both
    /// round identically.
    fn try_merge_nodes(&mut self, graph: &mut Graph, node: NodeId, duplicate: NodeId) -> bool {
        let iter_output_pairs = || graph[node].outputs().zip(graph[duplicate].outputs());
        if graph[node].scope != graph[duplicate].scope
            || iter_output_pairs()
                .any(|(old, new)| self.values[old].signature != self.values[new].signature)
        {
            return false;
        }
        for (old, new) in iter_output_pairs() {
            if let Some(anchors) = self.anchors.remove(&old) {
                self.anchors.entry(new).or_default().extend(anchors);
            }
            let old = self.values[old];
            let new = &mut self.values[new];
            new.is_frozen |= old.is_frozen;
            new.is_bound |= old.is_bound;
            new.has_shape_anchor |= old.has_shape_anchor;
        }
        if let Some(values) = self.anchored_values.remove(&node) {
            for &value in &values {
                let anchors =
                    self.anchors.get_mut(&graph.resolve_alias(value)).into_iter().flatten();
                anchors.filter(|anchor| **anchor == node).for_each(|anchor| *anchor = duplicate);
            }
            self.anchored_values.entry(duplicate).or_default().extend(values);
            graph[duplicate].may_outlive_outputs = true;
        }
        true
    }
}

/// Returns whether `new` affects the promotion of adjacent nodes in the same way as `node`.
fn has_same_kernel(graph: &Graph, node: NodeId, new: &NewNode) -> bool {
    let protos = [&graph[node].proto, &new.proto];
    protos[0].op_type == protos[1].op_type
        || protos.map(Float16Kernel::from_node) == [Float16Kernel::Native; 2]
}

/// Returns the equal node by which `edits` replace `node`, if they eliminate a common
/// subexpression.
fn find_duplicate(graph: &Graph, node: NodeId, edits: &[Edit]) -> Option<NodeId> {
    let [Edit::Replace { new: Operand::Value(new), .. }, .., Edit::Remove] = edits else {
        return None;
    };
    graph.producer(*new).filter(|&other| {
        graph[other].proto.op_type == graph[node].proto.op_type
            && graph[other].input(0) == graph[node].input(0)
    })
}
