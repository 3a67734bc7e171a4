//! The values and nodes that an edit adds to a graph.

use dlferry_codec::proto::{AttributeProto, NodeProto, TensorProto};

use super::ValueId;
use crate::protos::{NodeExt, decode_text, is_default_domain};

/// A value that an edit uses. A new value is named after the value that it replaces.
pub enum Operand {
    Value(ValueId),
    Constant(Box<TensorProto>),
    /// An output of a new node, which is inserted before the node being edited.
    Output {
        node: Box<NewNode>,
        output_index: usize,
        count: usize,
    },
    /// An operand whose name derives from this `ValueId`, not from the replaced value.
    NamedAfter(ValueId, Box<Operand>),
}

/// A node without its outputs.
pub struct NewNode {
    pub proto: NodeProto,
    pub inputs: Vec<Operand>,
}

impl NewNode {
    /// Creates a node of the default domain.
    pub fn new(op_type: &str, inputs: impl IntoIterator<Item = Operand>) -> Self {
        Self { proto: NodeProto::new::<&str>(op_type, [], []), inputs: Vec::from_iter(inputs) }
    }

    /// Creates a node with the operator and attributes of `other`, which must be in the default
    /// domain.
    pub fn from_template(other: &NodeProto, inputs: impl IntoIterator<Item = Operand>) -> Self {
        debug_assert!(is_default_domain(&other.domain));
        Self::new(other.op(), inputs).with_attributes(&other.attribute)
    }

    /// Sets an attribute, replacing any with the same name.
    pub fn with(mut self, attribute: AttributeProto) -> Self {
        self.proto.attribute.retain(|other| other.name != attribute.name);
        self.proto.attribute.push(attribute);
        self
    }

    pub fn with_attributes(mut self, attributes: &[AttributeProto]) -> Self {
        for attribute in attributes {
            self = self.with(attribute.clone());
        }
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.proto.attribute.retain(|other| decode_text(&other.name) != name);
        self
    }

    /// Copies the name of `other`, which the edit is about to remove.
    pub fn with_name_from(mut self, other: &NodeProto) -> Self {
        self.proto.name = other.name.clone();
        self
    }
}

impl Operand {
    /// Returns whether `predicate` is true for any existing value that the operand depends on.
    pub fn depends_on(&self, predicate: &impl Fn(ValueId) -> bool) -> bool {
        match self {
            Self::Value(value) => predicate(*value),
            Self::Constant(_) => false,
            Self::Output { node, .. } => {
                node.inputs.iter().any(|input| input.depends_on(predicate))
            }
            Self::NamedAfter(_, operand) => operand.depends_on(predicate),
        }
    }
}

impl From<ValueId> for Operand {
    fn from(value: ValueId) -> Self {
        Self::Value(value)
    }
}

impl From<TensorProto> for Operand {
    fn from(tensor: TensorProto) -> Self {
        Self::Constant(tensor.into())
    }
}

impl From<NewNode> for Operand {
    fn from(node: NewNode) -> Self {
        Self::Output { node: node.into(), output_index: 0, count: 1 }
    }
}
