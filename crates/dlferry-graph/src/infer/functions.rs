//! Model-local functions: resolves the callee of a node and summarizes the effects of a call.
//!
//! Each function is summarized eagerly, which bounds the call depth and the expanded node count.
//! Its body is imported as a graph on the first call that inference reaches.

use std::{borrow::Cow, cell::OnceCell};

use dlferry_bridge::{Result, bail};
use dlferry_codec::{
    internal::{get_stored_len, iter_nested_nodes},
    proto::{AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto, Text},
};
use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::{Analysis, analysis::NodeFacts};
use crate::{
    facts::{Fact, data_type},
    graph::{Graph, GraphKind, NodeId, Origin, ROOT},
    ops::{KNOWN_OPSETS, Operator, Purity},
    protos::{NodeExt, decode_text, is_default_domain, take_body},
    weights::{MAX_SMALL_BYTES, WeightReader, is_readable},
};

pub const MAX_CALL_DEPTH: usize = 32;
/// The maximum total number of nodes that all calls may expand to.
pub const MAX_EXPANSION: u64 = 4_000_000;

/// A function's domain, name and overload.
type Key = [Text; 3];

fn make_key(domain: &Option<Text>, name: &Option<Text>, overload: &Option<Text>) -> Key {
    let domain = if is_default_domain(domain) { &None } else { domain };
    [domain, name, overload].map(|part| part.clone().unwrap_or_default())
}

/// The properties that all calls of one function share.
#[derive(Clone, Copy)]
struct Summary {
    purity: Purity,
    /// The number of nodes that a call expands to, including nested calls.
    node_count: u64,
    /// The nesting depth of the calls inside the function.
    depth: usize,
}

/// The imported body of a function, with its initial analysis.
pub struct Body {
    graph: Graph,
    pub analysis: Analysis,
}

pub struct Functions<'a> {
    /// The function definitions before folding.
    pub protos: Vec<FunctionProto>,
    indices: HashMap<Key, usize>,
    summaries: Vec<Option<Summary>>,
    bodies: Vec<OnceCell<Option<Body>>>,
    weights: WeightReader<'a>,
    /// Returns whether the user has declared the custom operator with this domain and name to be
    /// pure.
    is_pure: &'a dyn Fn(&str, &str) -> bool,
}

impl<'a> Functions<'a> {
    /// Indexes the functions of `model`. Returns an error for recursion or if a limit is exceeded.
    pub fn new(
        model: &ModelProto,
        weights: WeightReader<'a>,
        is_pure: &'a dyn Fn(&str, &str) -> bool,
    ) -> Result<Self> {
        let protos = &model.functions;
        let mut indices = HashMap::default();
        for (index, function) in protos.iter().enumerate() {
            let key = make_key(&function.domain, &function.name, &function.overload);
            if indices.insert(key, index).is_some() {
                bail!(
                    Malformed,
                    "function {:?} is defined twice in domain {:?}",
                    decode_text(&function.name),
                    decode_text(&function.domain)
                );
            }
        }
        let mut functions = Self {
            protos: protos.clone(),
            indices,
            summaries: vec![None; protos.len()],
            bodies: protos.iter().map(|_| OnceCell::new()).collect(),
            weights,
            is_pure,
        };
        let calls = model.graph.iter().flat_map(|graph| functions.list_callees(&graph.node));
        let mut total_nodes = 0u64;
        for index in calls.chain(0..protos.len()).collect::<Vec<_>>() {
            total_nodes = total_nodes
                .saturating_add(functions.summarize_function(protos, index, 1)?.node_count);
            if total_nodes > MAX_EXPANSION {
                let name = decode_text(&protos[index].name);
                bail!(
                    Limit,
                    "calls of function {name:?} expand the model beyond the limit of {MAX_EXPANSION} nodes"
                );
            }
        }
        Ok(functions)
    }

    /// Returns the memoized summary of the function at `index`, which is reached at call depth
    /// `level`.
    fn summarize_function(
        &mut self,
        protos: &[FunctionProto],
        index: usize,
        level: usize,
    ) -> Result<Summary> {
        let function = &protos[index];
        let cached = self.summaries[index];
        if level + cached.map_or(0, |summary| summary.depth) > MAX_CALL_DEPTH {
            let name = decode_text(&function.name);
            bail!(
                Limit,
                "function {name:?} calls itself, or exceeds the call depth limit of {MAX_CALL_DEPTH}"
            );
        }
        if let Some(summary) = cached {
            return Ok(summary);
        }
        let mut summary = Summary { purity: Purity::Pure, node_count: 0, depth: 0 };
        let is_weight = |attribute: &AttributeProto| {
            attribute.t.as_ref().is_some_and(|tensor| get_stored_len(tensor) > MAX_SMALL_BYTES)
        };
        for node in iter_nested_nodes(&function.node) {
            if let Some(callee) = self.find_callee(node) {
                let inner = self.summarize_function(protos, callee, level + 1)?;
                summary.node_count = summary.node_count.saturating_add(inner.node_count);
                summary.depth = summary.depth.max(inner.depth + 1);
            }
            summary.node_count = summary.node_count.saturating_add(1);
            let purity = match self.classify_node(node, node.input.len(), node.output.len()).purity
            {
                // Any input of the function may be the one that is overwritten.
                Purity::Overwrites(_) => Purity::Overwrites(0),
                // Running the function would require serializing its weight.
                Purity::Pure if node.attribute.iter().any(is_weight) => Purity::Unknown,
                purity => purity,
            };
            summary.purity = summary.purity.max(purity);
        }
        self.summaries[index] = Some(summary);
        Ok(summary)
    }

    fn find_callee(&self, node: &NodeProto) -> Option<usize> {
        if self.indices.is_empty() {
            return None;
        }
        self.indices.get(&make_key(&node.domain, &node.op_type, &node.overload)).copied()
    }

    /// Returns the properties of `node` that do not depend on the values of its inputs.
    pub fn classify_node(
        &self,
        node: &NodeProto,
        input_count: usize,
        output_count: usize,
    ) -> NodeFacts {
        let domain = decode_text(&node.domain);
        let is_declared_pure =
            !is_default_domain(&node.domain) && (self.is_pure)(domain, node.op());
        if let Some(index) = self.find_callee(node) {
            // A built-in operator with this name takes precedence over the function.
            if is_declared_pure || Operator::may_be_built_in(node) {
                return NodeFacts::default();
            }
            let purity = self.summaries[index].map_or(Purity::Unknown, |summary| summary.purity);
            return NodeFacts { callee: Some(index), purity, ..NodeFacts::default() };
        }
        let mut operator = Operator::from_node(node).unwrap_or_default();
        if is_declared_pure {
            operator = operator.with_declared_purity();
        }
        let unknown = Fact::default();
        let inputs: SmallVec<[_; 6]> = smallvec![Some(&unknown); input_count];
        NodeFacts {
            operator,
            purity: operator.get_purity(&inputs, output_count),
            ..NodeFacts::default()
        }
    }

    /// Returns the function's body, or `None` if it is malformed or its opset has no shape rules.
    pub(super) fn get_body(&self, index: usize) -> Option<&Body> {
        let import = || {
            let mut function = self.protos[index].clone();
            let body = take_body(&mut function);
            let graph = Graph::import(body, GraphKind::Function, &function.opset_import).ok()?;
            if graph.opset != 0 && !KNOWN_OPSETS.contains(&graph.opset) {
                return None;
            }
            let describe = |tensor: &_| Fact::from_constant(tensor, &self.weights);
            Some(Body { analysis: Analysis::new(&graph, self, describe).ok()?, graph })
        };
        self.bodies[index].get_or_init(import).as_ref()
    }

    /// Returns a flag for each function that is in `roots` or transitively called by one. `bodies`
    /// contains the current function definitions.
    pub fn find_reachable(&self, bodies: &[FunctionProto], mut roots: Vec<usize>) -> Vec<bool> {
        let mut is_reachable = vec![false; bodies.len()];
        while let Some(index) = roots.pop() {
            if !is_reachable[index] {
                is_reachable[index] = true;
                roots.extend(self.list_callees(&bodies[index].node));
                let defaults = bodies[index]
                    .attribute_proto
                    .iter()
                    .filter_map(|attribute| attribute.g.as_ref());
                roots.extend(defaults.flat_map(|graph| self.list_callees(&graph.node)));
            }
        }
        is_reachable
    }

    /// Lists the indices of the functions that `nodes` and their subgraphs call.
    pub fn list_callees(&self, nodes: &[NodeProto]) -> Vec<usize> {
        if self.indices.is_empty() {
            return Vec::new();
        }
        iter_nested_nodes(nodes).filter_map(|node| self.find_callee(node)).collect()
    }

    /// Returns whether any function writes to one of its inputs.
    pub fn has_input_writer(&self) -> bool {
        self.summaries.iter().flatten().any(|summary| summary.purity == Purity::Overwrites(0))
    }
}

impl Body {
    /// Returns the graph for a call that omits the inputs selected by `is_omitted`.
    pub(super) fn without_inputs(&self, is_omitted: impl Fn(usize) -> bool) -> Cow<'_, Graph> {
        let mut graph = Cow::Borrowed(&self.graph);
        if (0..self.graph[ROOT].inputs.len()).any(&is_omitted) {
            graph.to_mut().omit_inputs(is_omitted);
        }
        graph
    }
}

impl Analysis {
    /// Initializes the results that need no traversal: each node's operator and each stored
    /// tensor's fact. `describe_constant` returns the fact of a constant.
    pub fn new(
        graph: &Graph,
        functions: &Functions<'_>,
        describe_constant: impl Fn(&TensorProto) -> Result<Fact>,
    ) -> Result<Self> {
        let mut analysis = Self::with_defaults(graph);
        for value in graph.value_ids() {
            analysis[value] = match &graph[value].origin {
                Origin::Constant(tensor) => describe_constant(tensor)?,
                Origin::Initializer(tensor) if is_readable(tensor) => Fact::from_header(tensor),
                Origin::Sparse(sparse) => {
                    let dtype = sparse.values.as_ref().and_then(|values| values.data_type);
                    Fact::from_shape(dtype.unwrap_or(data_type::UNDEFINED), &sparse.dims)
                }
                _ => continue,
            };
        }
        for node in (0..graph.node_count()).map(NodeId) {
            analysis.classify_node(graph, functions, node);
        }
        Ok(analysis)
    }

    /// Looks up the operator of a node that was added or replaced.
    pub fn classify_node(&mut self, graph: &Graph, functions: &Functions<'_>, id: NodeId) {
        let node = &graph[id];
        self[id] = functions.classify_node(&node.proto, node.inputs.len(), node.outputs.len());
        if !node.subgraphs.is_empty() && self[id].purity.is_repeatable() {
            self[id].purity = Purity::Unknown;
        }
    }
}
