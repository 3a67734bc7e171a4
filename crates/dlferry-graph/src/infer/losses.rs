//! Finds the nodes at which a shape becomes unknown.
//!
//! A shape is known if every dimension is a constant or an expression over the input dimensions.
//! Only the first node of each chain is reported, because it causes the unknown shapes downstream.

use std::fmt;

use dlferry_bridge::Dim;
use serde::{Serialize, Serializer, ser::SerializeStruct};

use super::{Analysis, names::DimNames};
use crate::{
    facts::{Contents, Fact, data_type},
    graph::{Graph, NodeId, ROOT, ScopeId, Table, ValueId},
    ops::{Diagnosis, Purity},
    protos::{NodeExt, escape_control_chars},
    symbols::{Sym, Symbols},
};

/// A node whose input types are fully known, but that has an output whose type is not. It displays
/// as one line, with control characters escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    name: String,
    op_type: String,
    output: String,
    message: String,
}

impl Loss {
    /// Returns the node's name, or the name of its first output if the node is unnamed.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the operator name, prefixed with `domain.` unless it is in the default domain.
    pub fn op_type(&self) -> &str {
        &self.op_type
    }

    /// Returns the name of the first output whose type is not fully known.
    pub fn output(&self) -> &str {
        &self.output
    }

    /// Returns a human-readable explanation of why the shape is unknown.
    pub fn message(&self) -> &str {
        &self.message
    }
}

/// Serializes as an entry of `losses` in the output of `dlferry infer --json`.
impl Serialize for Loss {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Loss", 4)?;
        fields.serialize_field("name", self.name())?;
        fields.serialize_field("op_type", self.op_type())?;
        fields.serialize_field("output", self.output())?;
        fields.serialize_field("message", self.message())?;
        fields.end()
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}: {}", escape_control_chars(&self.op_type), self.name, self.message)
    }
}

pub(super) struct LossFinder<'a> {
    pub graph: &'a Graph,
    pub analysis: &'a Analysis,
    pub symbols: &'a Symbols,
    pub names: &'a DimNames<'a>,
    /// Returns the original name of a value.
    pub name: &'a dyn Fn(ValueId) -> String,
    /// Returns whether the user registered a rule for a node's operator.
    pub has_custom_rule: &'a dyn Fn(NodeId) -> bool,
}

impl LossFinder<'_> {
    /// Lists the losses in topological order, followed by the first dimension that cannot be
    /// formatted.
    pub fn find_losses(&self) -> Vec<Loss> {
        let mut losses = Vec::new();
        let mut is_lost = Table::default();
        for &input in &self.graph[ROOT].inputs {
            is_lost[input] = !self.has_known_type(&self.analysis[input]);
        }
        self.visit_scope(ROOT, &mut is_lost, &mut losses);
        losses.extend(self.find_unprintable_dim());
        losses
    }

    /// Appends the losses of `scope`. `is_lost` marks the values whose shape or elements are
    /// unknown because of an earlier loss.
    fn visit_scope(
        &self,
        scope: ScopeId,
        is_lost: &mut Table<ValueId, bool>,
        losses: &mut Vec<Loss>,
    ) {
        let graph = self.graph;
        for node in graph.iter_nodes(scope) {
            let mut follows_loss = graph[node].inputs().any(|input| is_lost[input]);
            for &inner in &graph[node].subgraphs {
                for &input in &graph[inner].inputs {
                    if self.has_known_type(&self.analysis[input]) {
                        continue;
                    }
                    is_lost[input] = true;
                    if !follows_loss {
                        let message = "a dimension changes between iterations";
                        losses.push(self.make_loss(node, input, message.into()));
                        follows_loss = true;
                    }
                }
                self.visit_scope(inner, is_lost, losses);
                follows_loss |= graph.iter_outputs(inner).any(|output| is_lost[output]);
            }
            let first_unknown =
                graph[node].outputs().find(|&output| !self.has_known_type(&self.analysis[output]));
            if !follows_loss && let Some(output) = first_unknown {
                losses.push(self.make_loss(node, output, self.describe_cause(node)));
            }
            for output in graph[node].outputs() {
                let fact = &self.analysis[output];
                let has_unknown_element =
                    || fact.integers().is_some_and(|elements| !self.are_named(elements));
                is_lost[output] =
                    !self.has_known_type(fact) || (follows_loss && has_unknown_element());
            }
        }
    }

    /// Finds the first node output with a dimension that is known but cannot be formatted as an
    /// expression.
    fn find_unprintable_dim(&self) -> Option<Loss> {
        let is_unprintable = |&output: &ValueId| {
            let mut dims = self.analysis[output].dims.iter().flat_map(|dims| dims.iter());
            dims.any(|&dim| self.names.to_dim(dim) == Dim::Unknown && self.symbols.is_named(dim))
        };
        let (node, output) = self.graph.list_ordered_nodes().into_iter().find_map(|node| {
            let output = self.graph[node].outputs().find(is_unprintable)?;
            Some((node, output))
        })?;
        let cause = "a dimension cannot be formatted: the expression is too long, or depends on an \
                     unnamed dimension of a sequence";
        Some(self.make_loss(node, output, cause.into()))
    }

    fn are_named(&self, symbols: &[Sym]) -> bool {
        symbols.iter().all(|&dim| self.symbols.is_named(dim))
    }

    fn has_known_type(&self, fact: &Fact) -> bool {
        match &fact.contents {
            Contents::Sequence(sequence) => match &sequence.items {
                Some(items) => items.iter().all(|item| self.has_known_type(item)),
                None => self.has_known_type(&sequence.item),
            },
            Contents::Optional(optional) => self.has_known_type(&optional.inner),
            Contents::Map(..) => true,
            _ => {
                fact.dtype != data_type::UNDEFINED
                    && fact.dims.as_ref().is_some_and(|d| self.are_named(d))
            }
        }
    }

    fn describe_cause(&self, node: NodeId) -> String {
        let node_facts = &self.analysis[node];
        let cause = match node_facts.diagnosis {
            _ if (self.has_custom_rule)(node) => {
                "the custom rule for the operator does not determine the shape"
            }
            Diagnosis::Impossible(reason) => {
                return format!("the node cannot run: the inputs {reason}");
            }
            Diagnosis::Malformed(reason, value) => return format!("{reason}, got {value}"),
            Diagnosis::Disputed => {
                "onnx and ONNX Runtime compute different shapes for these inputs"
            }
            Diagnosis::None if node_facts.callee.is_some() => {
                "a shape becomes unknown inside the called function"
            }
            Diagnosis::None if !node_facts.operator.has_rule => "the operator has no rule",
            Diagnosis::None if node_facts.purity == Purity::ControlFlow => {
                "the shape depends on which branch runs, or on the iteration count"
            }
            Diagnosis::None => "the shape depends on the data, or on the runtime",
        };
        cause.into()
    }

    fn make_loss(&self, node: NodeId, output: ValueId, message: String) -> Loss {
        let proto = &self.graph[node].proto;
        let node_name =
            proto.name.as_ref().filter(|name| !name.is_empty()).map(ToString::to_string);
        let name = node_name.or_else(|| self.graph[node].outputs().next().map(self.name));
        let output = (self.name)(output);
        Loss {
            name: name.unwrap_or_default(),
            op_type: proto.format_qualified_op(),
            output,
            message,
        }
    }
}
