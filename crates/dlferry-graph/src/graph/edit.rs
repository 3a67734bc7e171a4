//! Graph mutations.
//!
//! A rewrite returns [edits](Edit), and [`Graph::apply_edit`] applies them. Replacing a value only
//! sets its alias. Each consumer resolves the alias later, in [`Graph::resolve_inputs`], so no
//! consumer lists are maintained.

use std::mem::take;

use dlferry_codec::proto::{NodeProto, TensorProto, Text};
use smallvec::SmallVec;

use super::{Definition, Graph, NewNode, Node, NodeId, Operand, Origin, ScopeId, Table, ValueId};

/// A mutation at one node.
pub enum Edit {
    /// Replaces all uses of `old`, which must not be pinned, with `new`.
    Replace { old: ValueId, new: Operand },
    /// Replaces one of the node's outputs with a constant.
    Store(ValueId, Box<TensorProto>),
    /// Sets the node's input at this index.
    SetInput(usize, Operand),
    /// Replaces the node's operator, attributes and inputs, and keeps its outputs.
    ReplaceNode(Box<NewNode>),
    /// Moves the nodes of one of the node's subgraphs in front of the node.
    Inline(ScopeId),
    /// Removes the node, whose outputs must be unused.
    Remove,
}

/// The constants and nodes that an edit has added to the node's scope.
#[derive(Default)]
pub struct Added {
    pub constants: SmallVec<[ValueId; 1]>,
    /// The added nodes, in topological order.
    pub nodes: SmallVec<[NodeId; 1]>,
    /// An output that was detached from the node, and the unused placeholder value at its index.
    pub placeholder: Option<(ValueId, ValueId)>,
}

/// The dead nodes, and the use count of each value among the live nodes.
pub struct Liveness {
    pub dead: Vec<NodeId>,
    pub uses: Table<ValueId, usize>,
}

impl From<NewNode> for Edit {
    fn from(node: NewNode) -> Self {
        Self::ReplaceNode(node.into())
    }
}

impl Graph {
    pub fn apply_edit(&mut self, node: NodeId, edit: Edit) -> Added {
        let mut added = Added::default();
        self.revision += 1;
        match edit {
            Edit::Replace { old, new } => {
                let new = self.build_operand(new, &self.get_base_name(old), node, &mut added);
                added.placeholder =
                    self.replace_value(old, new).map(|placeholder| (old, placeholder));
            }
            Edit::Store(value, tensor) => {
                added.placeholder =
                    self.store_constant(value, *tensor).map(|placeholder| (value, placeholder));
                added.constants.push(value);
            }
            Edit::SetInput(index, new) => {
                self[node].inputs[index] = Some(self.build_input(new, node, index, &mut added));
            }
            Edit::ReplaceNode(new) => {
                let NewNode { proto, inputs } = *new;
                let build = |(index, input)| Some(self.build_input(input, node, index, &mut added));
                let inputs = inputs.into_iter().enumerate().map(build).collect();
                let node = &mut self[node];
                node.inputs = inputs;
                node.is_added |= node.proto.op_type != proto.op_type;
                node.proto.op_type = proto.op_type;
                node.proto.attribute = proto.attribute;
                node.proto.name = proto.name.or(node.proto.name.take());
            }
            Edit::Inline(inner) => {
                added.nodes = self.iter_nodes(inner).collect();
                for &moved in &added.nodes {
                    self.unlink_node(moved);
                    self.link_node(moved, self[node].scope, Some(node));
                }
                self[inner].is_inlined = true;
            }
            Edit::Remove => self.unlink_node(node),
        }
        added
    }

    /// Builds input `index` of `node_id`. A new value is named after the input that it replaces.
    fn build_input(
        &mut self,
        new: Operand,
        node_id: NodeId,
        index: usize,
        added: &mut Added,
    ) -> ValueId {
        let name = self[node_id].input(index).map(|old| self.get_base_name(old));
        let name = name.unwrap_or_else(|| self.get_label(node_id));
        let new = self.build_operand(new, &name, node_id, added);
        self[new].uses += 1;
        new
    }

    /// Returns the value for `operand`, after inserting the constants and nodes that it needs
    /// before `node_id`.
    fn build_operand(
        &mut self,
        operand: Operand,
        name: &Text,
        node_id: NodeId,
        added: &mut Added,
    ) -> ValueId {
        let scope = self[node_id].scope;
        match operand {
            Operand::Value(value) => self.resolve_alias(value),
            Operand::Constant(tensor) => {
                let value = self.define_value(name, scope, Origin::Constant(tensor));
                added.constants.push(value);
                value
            }
            Operand::Output { node, output_index, count } => {
                let NewNode { proto, inputs } = *node;
                let inputs: Vec<ValueId> = inputs
                    .into_iter()
                    .map(|input| self.build_operand(input, name, node_id, added))
                    .collect();
                let outputs: Vec<ValueId> =
                    (0..count).map(|_| self.define_value(name, scope, Origin::Input)).collect();
                added.nodes.push(self.add_node(proto, &inputs, &outputs, Some(node_id)));
                outputs[output_index]
            }
            Operand::NamedAfter(other, operand) => {
                self.build_operand(*operand, &self.get_base_name(other), node_id, added)
            }
        }
    }

    /// Adds a node that produces `outputs` to their scope, before `next` or else at the end.
    pub(super) fn add_node(
        &mut self,
        proto: NodeProto,
        inputs: &[ValueId],
        outputs: &[ValueId],
        next: Option<NodeId>,
    ) -> NodeId {
        let id = NodeId(self.nodes.len());
        let scope = self[outputs[0]].scope;
        let mut node = Node { is_added: true, ..Node::new(proto, scope) };
        for &input in inputs {
            node.inputs.push(Some(input));
            self[input].uses += 1;
        }
        for (output_index, &output) in outputs.iter().enumerate() {
            node.outputs.push(Some(output));
            self[output].origin = Origin::Node(id);
            self[output].output_index = output_index;
        }
        self.nodes.push(node);
        self.link_node(id, scope, next);
        id
    }

    /// Replaces each input of `node` with the value that it aliases.
    pub fn resolve_inputs(&mut self, node: NodeId) {
        for index in 0..self[node].inputs.len() {
            self[node].inputs[index] =
                self[node].inputs[index].map(|input| self.resolve_alias(input));
        }
    }

    /// Makes `new` the alias of `old`. Returns the result of
    /// [`detach_output`](Self::detach_output).
    fn replace_value(&mut self, old: ValueId, new: ValueId) -> Option<ValueId> {
        if old == new {
            return None;
        }
        let placeholder = self.detach_output(old);
        self[old].alias = Some(new);
        self[new].uses += self[old].uses;
        self[new].is_output |= self[old].is_output;
        placeholder
    }

    /// Replaces the constant `old` with the equal constant `new`, and moves `new` to a scope that
    /// is visible to the consumers of both.
    pub fn merge_constants(&mut self, old: ValueId, new: ValueId) {
        self[new].scope = match self[new].uses {
            0 => self[old].scope,
            _ => self.find_common_scope(self[old].scope, self[new].scope),
        };
        self.replace_value(old, new);
        self.revision += 1;
    }

    /// Replaces a node's output with a constant. Returns the result of
    /// [`detach_output`](Self::detach_output).
    pub fn store_constant(&mut self, value: ValueId, tensor: TensorProto) -> Option<ValueId> {
        let placeholder = self.detach_output(value);
        self[value].origin = Origin::Constant(tensor.into());
        self.revision += 1;
        placeholder
    }

    /// Disconnects the function inputs for which `is_omitted` is true, as if the caller had omitted
    /// them.
    pub fn omit_inputs(&mut self, is_omitted: impl Fn(usize) -> bool) {
        let mut is_absent = Table::<ValueId, bool>::default();
        for (index, &input) in self[super::ROOT].inputs.iter().enumerate() {
            is_absent[input] = is_omitted(index);
        }
        for input in self.nodes.iter_mut().flat_map(|node| &mut node.inputs) {
            input.take_if(|input| is_absent[*input]);
        }
    }

    /// Converts a constant to an initializer whose elements may differ at run time.
    pub fn demote_constant(&mut self, value: ValueId) {
        if let Origin::Constant(tensor) = &mut self[value].origin {
            self[value].origin = Origin::Initializer(take(tensor));
        }
    }

    /// Detaches `value` from a producer that may remain in the graph, such as one with several
    /// outputs. Returns the placeholder value that replaces it among the producer's outputs.
    fn detach_output(&mut self, value: ValueId) -> Option<ValueId> {
        let may_remain =
            |&node: &NodeId| self[node].outputs.len() > 1 || self[node].may_outlive_outputs;
        let node = self.producer(value).filter(may_remain)?;
        let Definition { scope, output_index, .. } = self[value];
        let placeholder = self.define_value(&self[value].name.clone(), scope, Origin::Node(node));
        self[placeholder].output_index = output_index;
        self[node].outputs[output_index] = Some(placeholder);
        Some(placeholder)
    }

    /// Removes the dead nodes and updates the use counts.
    pub fn remove_dead_nodes(&mut self, liveness: Liveness) {
        for node in liveness.dead {
            self.unlink_node(node);
        }
        for value in self.value_ids() {
            self[value].uses = liveness.uses[value];
        }
        for node in self.list_ordered_nodes() {
            self.resolve_inputs(node);
        }
    }
}
