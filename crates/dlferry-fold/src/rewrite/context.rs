//! The read-only view of a node that a rewrite receives.
//!
//! A [`RewriteContext`] combines a node with the graph and the side tables, and is cheap to copy. A
//! rewrite matches a pattern by following a node's [producers](RewriteContext::get_producer).
//! The methods return `None` where the pattern does not match, so that `?` ends the rewrite.

use std::cell::RefCell;

use dlferry_bridge::Tensor;
use dlferry_codec::proto::{AttributeProto, TensorProto};
use dlferry_graph::{
    facts::Fact,
    graph::{Edit, Graph, NewNode, Node, NodeId, Operand, ValueId},
    infer::Analysis,
    ops::{Diagnosis, InferenceContext, Kind, Operator},
    protos::NodeExt,
    symbols::{Sym, Symbols},
    weights::{WeightReader, encode_value},
};
use foldhash::HashMap;
use smallvec::SmallVec;

/// The little-endian encoding of one element.
pub type ElementBytes = SmallVec<[u8; 8]>;

/// The cache of [`constant_stats`](super::constant_stats).
#[derive(Default)]
pub struct ConstantStats {
    pub(super) fills: RefCell<HashMap<ValueId, Option<ElementBytes>>>,
    pub(super) magnitudes: RefCell<HashMap<ValueId, Option<f64>>>,
}

/// The evaluation state that a rewrite can query. It is a trait because `evaluate` depends on this
/// module.
pub trait Evaluation {
    /// Returns whether `node` depends only on constants and can be evaluated.
    fn is_constant(&self, node: NodeId) -> bool;
    /// Returns whether `value` is a constant or can be computed from constants.
    fn is_computable(&self, graph: &Graph, value: ValueId) -> bool {
        graph.constant(value).is_some()
            || graph.producer(value).is_some_and(|node| self.is_constant(node))
    }
    /// Returns whether `node` has been marked as impossible to evaluate.
    fn has_failed(&self, node: NodeId) -> bool;
    /// Returns whether the caller requires `node` to remain unchanged.
    fn is_kept(&self, node: NodeId) -> bool;
}

/// A node together with its graph and side tables.
#[derive(Clone, Copy)]
pub struct RewriteContext<'a> {
    pub id: NodeId,
    pub graph: &'a Graph,
    pub analysis: &'a Analysis,
    pub symbols: &'a Symbols,
    pub evaluation: &'a dyn Evaluation,
    pub weights: WeightReader<'a>,
    /// True if the graph has the model's opset. A function may have a different one.
    pub has_model_opset: bool,
    /// True if the budget allows an edit that adds a small constant without removing a node.
    pub may_grow: bool,
    pub stats: &'a ConstantStats,
}

impl<'a> RewriteContext<'a> {
    pub(super) fn node(&self) -> &'a Node {
        &self.graph[self.id]
    }

    pub(super) fn operator(&self) -> &'a Operator {
        &self.analysis[self.id].operator
    }

    pub(super) fn kind(&self) -> Kind {
        self.operator().kind
    }

    pub(super) fn has_kind(&self, kind: Kind) -> bool {
        self.kind() == kind
    }

    pub(super) fn is_pure(&self) -> bool {
        self.analysis[self.id].purity.is_repeatable()
    }

    pub(super) fn input(&self, index: usize) -> Option<ValueId> {
        self.node().input(index).map(|input| self.graph.resolve_alias(input))
    }

    /// Returns the node's output, if it has exactly one.
    pub(super) fn output(&self) -> Option<ValueId> {
        match self.node().outputs[..] {
            [output] => output,
            _ => None,
        }
    }

    pub(super) fn get_fact(&self, value: ValueId) -> &'a Fact {
        &self.analysis[value]
    }

    pub(super) fn get_dims(&self, value: ValueId) -> Option<&'a [Sym]> {
        self.get_fact(value).dims.as_deref()
    }

    /// Returns the dimensions of the node's only output.
    pub(super) fn get_output_dims(&self) -> Option<&'a [Sym]> {
        self.get_dims(self.output()?)
    }

    /// Calls `reader` with the node's attributes and input facts. Returns `None` if it accesses an
    /// attribute of an unexpected type.
    pub(super) fn read_node<T>(
        &self,
        reader: impl FnOnce(&InferenceContext<'_>) -> Option<T>,
    ) -> Option<T> {
        self.analysis.with_inference_context(self.graph, self.symbols, self.id, |inference| {
            reader(inference).filter(|_| !inference.has_mistyped_attribute())
        })
    }

    pub(super) fn is_computable(&self, value: ValueId) -> bool {
        self.evaluation.is_computable(self.graph, value)
    }

    /// Returns whether another value may replace `value`. A graph output may then need an Identity,
    /// which not every dtype supports.
    pub(super) fn can_be_replaced(&self, value: ValueId) -> bool {
        let definition = &self.graph[value];
        !definition.is_pinned && (!definition.is_output || self.get_fact(value).has_basic_dtype())
    }

    /// Returns whether the node can be changed or bypassed: it is pure and well-formed, and none of
    /// its values is pinned.
    pub(super) fn is_editable(&self) -> bool {
        let node = self.node();
        let is_unpinned = |value: ValueId| !self.graph[self.graph.resolve_alias(value)].is_pinned;
        self.is_pure()
            && self.analysis[self.id].diagnosis == Diagnosis::None
            && !self.evaluation.has_failed(self.id)
            && !node.proto.has_reference()
            && node.inputs().chain(node.outputs()).all(is_unpinned)
    }

    /// Returns `self` if the node is an editable node of this `kind`.
    pub(super) fn match_editable(self, kind: Kind) -> Option<Self> {
        if self.has_kind(kind) && self.is_editable() { Some(self) } else { None }
    }

    /// Returns the producer of `value`. A kept node is hidden, so that no rewrite bypasses it.
    pub(super) fn get_value_producer(&self, value: ValueId) -> Option<Self> {
        let id = self.graph.producer(value).filter(|&id| !self.evaluation.is_kept(id))?;
        Some(Self { id, ..*self })
    }

    /// Returns the producer of the input at `index`.
    pub(super) fn get_producer(&self, index: usize) -> Option<Self> {
        self.get_value_producer(self.input(index)?)
    }

    /// Returns the producer of the input at `index`, if it is in the same scope and has no other
    /// consumer.
    pub(super) fn get_exclusive_producer(&self, index: usize) -> Option<Self> {
        let producer = self.get_producer(index)?;
        let has_single_use = self.graph[producer.output()?].uses == 1;
        (has_single_use && producer.node().scope == self.node().scope).then_some(producer)
    }

    /// Returns the index of the variable input and the constant input's value, if exactly one of
    /// the two inputs is a constant.
    pub(super) fn split_constant_operand(&self) -> Option<(usize, ValueId)> {
        let (lhs, rhs) = (self.input(0)?, self.input(1)?);
        match (self.graph.constant(lhs), self.graph.constant(rhs)) {
            (None, Some(_)) => Some((0, rhs)),
            (Some(_), None) => Some((1, lhs)),
            _ => None,
        }
    }

    /// Returns whether a new node may consume `value`, which requires a dtype that every opset and
    /// runtime supports.
    pub(super) fn can_add_operator_for(&self, value: ValueId) -> bool {
        self.has_model_opset && self.get_fact(value).has_basic_dtype()
    }

    /// Returns the edits that replace the node's only output by `new`, and remove the node.
    pub(super) fn replace_output(&self, new: impl Into<Operand>) -> Option<Vec<Edit>> {
        let old = self.output().filter(|&old| self.can_be_replaced(old))?;
        Some(vec![Edit::Replace { old, new: new.into() }, Edit::Remove])
    }

    /// Returns the edit that replaces all inputs of the node by `inputs`.
    pub(super) fn replace_inputs(
        &self,
        inputs: impl IntoIterator<Item = ValueId>,
    ) -> Option<Vec<Edit>> {
        let operands = inputs.into_iter().map(Operand::from);
        Some(vec![NewNode::from_template(&self.node().proto, operands).into()])
    }

    /// Creates a node that takes `data` and the integers `entries`. They are the attribute `name`
    /// before opset 13, and the second input from opset 13.
    pub(super) fn make_node_with_ints(
        &self,
        op_type: &str,
        data: Operand,
        name: &'static str,
        entries: Vec<i64>,
    ) -> Option<NewNode> {
        Some(match self.graph.opset {
            ..13 => NewNode::new(op_type, [data]).with(AttributeProto::ints(name, entries)),
            _ => NewNode::new(op_type, [data, make_int_list(&entries)?]),
        })
    }
}

/// Creates a constant int64 vector from `entries`.
pub fn make_int_list(entries: &[i64]) -> Option<Operand> {
    Some(encode_constant(Tensor::from_slice(entries, &[entries.len() as i64]).ok()?)?.into())
}

/// Encodes `tensor` as the message of a new constant.
pub fn encode_constant(tensor: Tensor) -> Option<TensorProto> {
    encode_value(&tensor.into()).ok()
}
