//! Derives the [constraints](super) from a graph, before any edit.
//!
//! A value is *inexact* if ONNX Runtime may pass it on with more precision than float16 has. That
//! depends on which nodes are promoted, and on which Casts cancel.

use std::{collections::BTreeSet, hash::BuildHasher};

use dlferry_bridge::{DType, DTypeKind};
use dlferry_graph::{
    facts::{Contents, Fact, data_type},
    graph::{Graph, GraphKind, NodeId, Origin, ROOT, ScopeId, Table, ValueId},
    infer::{Analysis, Functions},
    ops::{Arithmetic, Float16Kernel, Kind},
    protos::decode_text,
};
use foldhash::fast::FixedState;
use half::f16;
use smallvec::SmallVec;

use super::{Float16, is_parameter};
use crate::rewrite::adjacent_casts::{is_significant_cast, may_cast};

struct Builder<'a> {
    graph: &'a Graph,
    analysis: &'a Analysis,
    /// True if the model uses float16, in which case a value of unknown dtype may be float16.
    has_float16: bool,
    consumers: Table<ValueId, SmallVec<[NodeId; 2]>>,
    /// The node that contains each subgraph.
    owners: Table<ScopeId, Option<NodeId>>,
    is_inexact: Table<ValueId, bool>,
    /// True for the output of each Cast that a chain of Casts connects to an inexact value.
    is_in_cast_chain: Table<ValueId, bool>,
    result: Float16,
}

impl Float16 {
    /// Derives the constraints of a graph that has not been inferred yet.
    pub fn new(
        graph: &mut Graph,
        analysis: &Analysis,
        functions: &Functions<'_>,
        has_float16: bool,
    ) -> Self {
        let mut all_nodes = (0..graph.node_count()).map(NodeId);
        if !has_float16 && !all_nodes.any(|node| is_second_integer_cast(graph, analysis, node)) {
            return Self::default();
        }
        let analysis = &analysis.clone().infer_graph(graph, functions);
        let nodes = graph.list_ordered_nodes();
        let mut builder = Builder {
            graph,
            analysis,
            has_float16,
            consumers: Table::default(),
            owners: Table::default(),
            is_inexact: Table::default(),
            is_in_cast_chain: Table::default(),
            result: Self { is_enabled: true, ..Self::default() },
        };
        builder.derive_constraints(&nodes);
        let result = builder.result;
        for &anchor in result.anchored_values.keys() {
            graph[anchor].may_outlive_outputs = true;
        }
        result
    }
}

impl Builder<'_> {
    fn derive_constraints(&mut self, nodes: &[NodeId]) {
        let graph = self.graph;
        for &node in nodes {
            for input in self.get_operands(node) {
                self.consumers[input].push(node);
            }
            for &subgraph in &graph[node].subgraphs {
                self.owners[subgraph] = Some(node);
            }
        }
        let parameters = graph[ROOT].inputs.iter().copied().filter(|&v| is_parameter(graph, v));
        for parameter in parameters.clone() {
            self.is_inexact[parameter] = self.may_be_float16(parameter);
        }
        for &node in nodes {
            self.mark_inexact_outputs(node);
        }
        self.mark_cast_chains(nodes);
        // A signature includes those of the downstream Casts, so consumers are visited first.
        for &node in nodes.iter().rev() {
            self.constrain_node(node);
        }
        self.bind_shape_arithmetic(nodes);
        for parameter in parameters {
            self.bind_value(parameter);
            self.anchor_consumers(parameter, true);
        }
    }

    /// Returns the inputs that are graph edges in ONNX Runtime, which replaces a CastLike by a Cast
    /// of its first input.
    fn get_operands(&self, node: NodeId) -> SmallVec<[ValueId; 4]> {
        let count =
            if self.analysis[node].operator.kind == Kind::CastLike { 1 } else { usize::MAX };
        self.graph[node].inputs().take(count).collect()
    }

    fn may_be_float16(&self, value: ValueId) -> bool {
        let fact = &self.analysis[value];
        fact.dtype == data_type::FLOAT16
            || (self.has_float16 && fact.dtype == data_type::UNDEFINED && !fact.is_container())
    }

    fn get_kernel(&self, node: NodeId) -> Float16Kernel {
        Float16Kernel::from_node(&self.graph[node].proto)
    }

    fn may_cast(&self, node: NodeId) -> bool {
        may_cast(self.analysis, node)
    }

    fn is_cast_output(&self, value: ValueId) -> bool {
        self.graph.producer(value).is_some_and(|producer| self.may_cast(producer))
    }

    fn is_function_output(&self, value: ValueId) -> bool {
        self.graph.kind == GraphKind::Function && self.graph[value].is_output
    }

    fn is_local_consumer(&self, value: ValueId, consumer: NodeId) -> bool {
        self.graph[value].scope == self.graph[consumer].scope
    }

    fn bind_value(&mut self, value: ValueId) {
        let constraints = &mut self.result.values[value];
        constraints.is_frozen = true;
        constraints.is_bound = true;
    }

    /// Makes `consumer` an anchor of `value`, together with the nodes whose subgraphs contain
    /// `consumer`.
    fn add_anchor(&mut self, value: ValueId, consumer: NodeId) {
        self.bind_value(value);
        let is_shape = self.analysis[consumer].operator.kind == Kind::Shape;
        if is_shape && self.is_local_consumer(value, consumer) {
            self.result.values[value].has_shape_anchor = true;
        } else {
            self.result.anchors.entry(value).or_default().push(consumer);
        }
        let mut next = Some(consumer);
        while let Some(anchor) = next {
            self.result.anchored_values.entry(anchor).or_default().push(value);
            let owner = self.owners[self.graph[anchor].scope];
            next = owner.filter(|_| !self.is_local_consumer(value, anchor));
        }
    }

    /// Returns a consumer of `value` with a float16 kernel, which prevents the promotion of the
    /// producer. A Shape is the last choice, since a fold can often remove it.
    fn find_native_consumer(&self, value: ValueId) -> Option<NodeId> {
        let is_native = |&consumer: &NodeId| {
            self.is_local_consumer(value, consumer)
                && self.get_kernel(consumer) == Float16Kernel::Native
        };
        let consumers = self.consumers[value].iter().copied().filter(is_native);
        consumers.min_by_key(|&consumer| self.analysis[consumer].operator.kind == Kind::Shape)
    }

    fn mark_inexact_outputs(&mut self, node: NodeId) {
        let (graph, analysis) = (self.graph, self.analysis);
        let has_inexact_input = self.get_operands(node).iter().any(|&input| self.is_inexact[input]);
        let is_inexact = match analysis[node].operator.arithmetic {
            // A subgraph's outputs are always rounded.
            _ if !graph[node].subgraphs.is_empty() => false,
            Arithmetic::None => {
                has_inexact_input || graph[node].proto.attribute.iter().any(|a| a.f.is_some())
            }
            Arithmetic::Cast => {
                has_inexact_input
                    || !graph[node].input(0).is_some_and(|input| fits_float16(&analysis[input]))
            }
            Arithmetic::Pointwise | Arithmetic::Any => true,
        };
        let outputs: SmallVec<[ValueId; 2]> =
            graph[node].outputs().filter(|&output| self.may_be_float16(output)).collect();
        if !is_inexact {
            return;
        }
        // A node that is certain to run its float16 kernel has exact outputs.
        if self.get_kernel(node) == Float16Kernel::Native
            && !self.may_cast(node)
            && let Some((output, consumer)) =
                outputs.iter().find_map(|&v| Some((v, self.find_native_consumer(v)?)))
        {
            self.add_anchor(output, consumer);
            self.result.values[output].signature = 1;
            return;
        }
        for output in outputs {
            self.is_inexact[output] = true;
            self.bind_value(output);
        }
    }

    fn mark_cast_chains(&mut self, nodes: &[NodeId]) {
        let graph = self.graph;
        let casts: Vec<NodeId> =
            nodes.iter().copied().filter(|&node| self.may_cast(node)).collect();
        let is_marked = |builder: &Self, value: ValueId| {
            builder.is_inexact[value] || builder.is_in_cast_chain[value]
        };
        let mark_outputs = |builder: &mut Self, cast: NodeId| {
            for output in graph[cast].outputs() {
                builder.is_in_cast_chain[output] = true;
                builder.result.values[output].is_frozen = true;
            }
        };
        for &cast in casts.iter().rev() {
            if is_second_integer_cast(graph, self.analysis, cast)
                && let Some(input) = graph[cast].input(0)
            {
                self.is_in_cast_chain[input] |= is_significant_cast(graph, self.analysis, input);
            }
            let is_in_chain = self.analysis[cast].callee.is_some()
                || graph[cast].outputs().any(|v| is_marked(self, v) || self.is_function_output(v));
            if !is_in_chain {
                continue;
            }
            mark_outputs(self, cast);
            for input in self.get_operands(cast) {
                self.is_in_cast_chain[input] |= self.is_cast_output(input);
                // Otherwise a rewrite could connect this Cast to another.
                self.result.values[input].is_frozen |= graph.producer(input).is_some();
            }
        }
        for &cast in &casts {
            if self.get_operands(cast).iter().any(|&input| is_marked(self, input)) {
                mark_outputs(self, cast);
            }
        }
    }

    /// Binds the values between a dynamic shape and an inexact value that is computed from shapes
    /// alone, such as the scale of an attention. If they became constants, ONNX Runtime's optimizer
    /// would fold the inexact value, and round it.
    fn bind_shape_arithmetic(&mut self, nodes: &[NodeId]) {
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
        enum Dependency {
            #[default]
            Constants,
            /// Includes promoted nodes with constant inputs, which the optimizer cannot fold.
            Shapes,
            Elements,
        }
        let (graph, analysis) = (self.graph, self.analysis);
        let mut dependencies = Table::<ValueId, Dependency>::default();
        for value in graph.value_ids().filter(|&v| matches!(graph[v].origin, Origin::Input)) {
            dependencies[value] = Dependency::Elements;
        }
        let is_static = |value: ValueId| {
            analysis[value]
                .dims
                .as_deref()
                .is_some_and(|dims| dims.iter().all(|d| d.known().is_some()))
        };
        for &node in nodes {
            let inputs = self.get_operands(node);
            let dependency = match analysis[node].operator.kind {
                Kind::Shape if inputs.iter().all(|&input| is_static(input)) => {
                    Dependency::Constants
                }
                Kind::Shape => Dependency::Shapes,
                _ if !graph[node].subgraphs.is_empty() => Dependency::Elements,
                _ => inputs.iter().map(|&input| dependencies[input]).max().unwrap_or_default(),
            };
            for output in graph[node].outputs() {
                let is_promoted =
                    self.is_inexact[output] && self.get_kernel(node) == Float16Kernel::Promoted;
                dependencies[output] =
                    if is_promoted { dependency.max(Dependency::Shapes) } else { dependency };
            }
        }
        let mut feeds_inexact = Table::<ValueId, bool>::default();
        for &node in nodes.iter().rev() {
            for output in graph[node].outputs().filter(|&v| dependencies[v] == Dependency::Shapes) {
                if self.is_inexact[output] || feeds_inexact[output] {
                    self.bind_value(output);
                    let is_shape = analysis[node].operator.kind == Kind::Shape;
                    graph[node].inputs().for_each(|input| feeds_inexact[input] |= !is_shape);
                }
            }
        }
    }

    fn constrain_node(&mut self, node: NodeId) {
        let graph = self.graph;
        let inputs = self.get_operands(node);
        // A node is promotable if its adjacent nodes may determine whether it is promoted, and
        // promotion may change its result.
        let is_promotable =
            matches!(self.get_kernel(node), Float16Kernel::Native | Float16Kernel::Unknown)
                && inputs.iter().any(|&input| self.may_be_float16(input))
                && graph[node].outputs().any(|output| self.is_inexact[output]);
        if is_promotable {
            // A node without input edges is not promoted, so an edge of any dtype may matter.
            let has_float16_edge = inputs.iter().any(|&input| {
                self.may_be_float16(input)
                    && graph.producer(input).is_some()
                    && self.is_local_consumer(input, node)
            });
            for input in inputs.into_iter().filter(|&input| graph.producer(input).is_some()) {
                if self.may_be_float16(input) || !has_float16_edge {
                    self.bind_value(input);
                }
            }
        }
        for output in graph[node].outputs() {
            let feeds_cast = self.is_function_output(output)
                || self.consumers[output].iter().any(|&consumer| self.may_cast(consumer));
            // A Cast to float16 is followed by the Casts that promote its consumers.
            let has_adjacent_casts = match (self.is_inexact[output], self.is_in_cast_chain[output])
            {
                (true, true) => true,
                (false, false) => false,
                _ => feeds_cast,
            };
            if has_adjacent_casts || (is_promotable && self.is_inexact[output]) {
                self.bind_value(output);
                self.anchor_consumers(output, has_adjacent_casts);
            }
            if self.is_function_output(output) {
                self.bind_value(output);
            }
            if graph[output].is_output && self.result.values[output].is_frozen {
                self.result.values[output].signature = FixedState::default().hash_one(output);
            }
        }
    }

    /// Anchors the consumers that may prevent the promotion of the value's producer or, with
    /// `has_adjacent_casts`, the removal of a Cast. Sets the value's signature from them.
    fn anchor_consumers(&mut self, value: ValueId, has_adjacent_casts: bool) {
        /// Consumers of one class have the same effect on rounding.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        enum Class {
            Native,
            Cast { dtype: i32, signature: u64 },
            Unique(NodeId),
        }
        let mut classes = BTreeSet::new();
        let mut consumers = self.consumers[value].clone();
        consumers.sort_by_key(|&consumer| self.analysis[consumer].operator.kind == Kind::Shape);
        for consumer in consumers {
            let kind = self.analysis[consumer].operator.kind;
            let class = match (self.get_kernel(consumer), self.graph[consumer].output(0)) {
                _ if !self.is_local_consumer(value, consumer) => Class::Unique(consumer),
                (Float16Kernel::Promoted, _)
                    if self.analysis[value].dtype == data_type::FLOAT16 =>
                {
                    continue;
                }
                (Float16Kernel::Native, Some(output)) if kind == Kind::Cast => Class::Cast {
                    dtype: self.analysis[output].dtype,
                    signature: self.result.values[output].signature,
                },
                (Float16Kernel::Native, _) if kind == Kind::Shape || !has_adjacent_casts => {
                    Class::Native
                }
                _ => Class::Unique(consumer),
            };
            if classes.insert(class) || class != Class::Native {
                self.add_anchor(value, consumer);
            }
        }
        self.result.values[value].signature = FixedState::default().hash_one(classes);
    }
}

/// Returns whether `node` casts the output of a Cast to an integer dtype to another integer dtype
/// or to bool. If the first Cast consumes a float, the result depends on whether ONNX Runtime
/// cancels that Cast, so the pair gets the constraints of a float16 Cast chain.
fn is_second_integer_cast(graph: &Graph, analysis: &Analysis, node: NodeId) -> bool {
    let get_integer_target = |node: NodeId| {
        if analysis[node].operator.kind != Kind::Cast {
            return None;
        }
        let to = graph[node]
            .proto
            .attribute
            .iter()
            .find(|attribute| decode_text(&attribute.name) == "to")?
            .i?;
        let kind = DType::from_onnx(to.try_into().ok()?).ok()?.kind();
        matches!(kind, DTypeKind::Int | DTypeKind::UInt | DTypeKind::Bool).then_some(to)
    };
    get_integer_target(node).is_some_and(|second| {
        let first =
            graph[node].input(0).and_then(|input| get_integer_target(graph.producer(input)?));
        first.is_some_and(|first| first != second && first != i64::from(data_type::BOOL))
    })
}

/// Returns whether float16 represents every element of `fact` exactly.
fn fits_float16(fact: &Fact) -> bool {
    let fits = |number: f64| f16::from_f64(number).to_f64() == number;
    match &fact.contents {
        _ if matches!(
            fact.dtype,
            data_type::BOOL | data_type::UINT8 | data_type::INT8 | data_type::FLOAT16
        ) =>
        {
            true
        }
        Contents::Numbers(numbers) => numbers.iter().copied().all(fits),
        _ => fact.to_known_integers().is_some_and(|values| values.iter().all(|&n| fits(n as f64))),
    }
}
