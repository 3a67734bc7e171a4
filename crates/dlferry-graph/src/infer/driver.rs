//! Applies the shape rules to nodes in topological order.
//!
//! `infer` traverses whole scopes with [`Driver::infer_scope`]. A fold rewrites nodes during its
//! own traversal, so it calls [`Driver::enter_subgraph`] before each subgraph and
//! [`Driver::infer_node`] for each node.
//!
//! A function call is inferred by traversing the function's body with the caller's inputs and
//! attributes. A loop body is traversed until the facts of its loop-carried values reach a fixed
//! point.

use std::borrow::Cow;

use dlferry_codec::proto::{AttributeProto, NodeProto, TensorShapeProtoDimension};

use super::{Analysis, Functions};
use crate::{
    facts::{DimResolver, Fact, data_type},
    graph::{Graph, NodeId, Origin, ROOT, ScopeId},
    ops::{Body, Cost, Diagnosis, FirstIteration, InferenceContext},
    protos::{NodeExt, bind_references},
    symbols::{InferenceMode, Sym, Symbols},
};

/// The maximum number of passes over a loop body in the search for a fixed point.
const MAX_FIXED_POINT_PASSES: usize = 4;
/// The loop nesting depth at which the fixed-point search is skipped, because nested passes
/// multiply.
const MAX_NESTED_LOOPS: usize = 3;
/// The symbol count at which the fixed-point search is skipped. Function calls inside loops can
/// reach it.
const MAX_SYMBOLS: usize = 500_000;

/// Computes a node's output facts from its inputs and output count, if the user has registered a
/// rule for its operator.
type CustomRules<'a> = &'a dyn Fn(&NodeProto, &[Option<&Fact>], usize) -> Option<Vec<Fact>>;

#[derive(Clone, Copy)]
pub struct Driver<'a> {
    functions: &'a Functions<'a>,
    symbols: &'a Symbols,
    /// Inside a function call: the caller's attributes and the function's default attributes.
    arguments: Option<[&'a [AttributeProto]; 2]>,
    /// The loop nesting depth of the current scope.
    loop_depth: usize,
    custom_rules: Option<CustomRules<'a>>,
}

impl<'a> Driver<'a> {
    pub fn new(functions: &'a Functions<'a>, symbols: &'a Symbols) -> Self {
        Self { functions, symbols, arguments: None, loop_depth: 0, custom_rules: None }
    }

    pub fn with_rules(self, custom_rules: CustomRules<'a>) -> Self {
        Self { custom_rules: Some(custom_rules), ..self }
    }

    /// Sets the facts of the root scope's inputs. ONNX Runtime enforces their dtypes and constant
    /// dimensions.
    pub fn init_inputs(&self, graph: &Graph, analysis: &mut Analysis, resolver: DimResolver<'_>) {
        for (declared, &input) in graph[ROOT].proto.input.iter().zip(&graph[ROOT].inputs) {
            let declared = declared.r#type.as_ref();
            let mut fact = declared
                .map(|declared| Fact::from_declared_type(declared, Some(resolver), self.symbols))
                .unwrap_or_default();
            match &graph[input].origin {
                Origin::Constant(_) => continue,
                // ONNX Runtime does not check a default value against the declared shape.
                Origin::Initializer(default)
                    if self.symbols.mode == InferenceMode::Conservative =>
                {
                    fact = fact.join(&Fact::from_shape(fact.dtype, &default.dims), self.symbols);
                }
                _ => {}
            }
            fact.normalize(self.symbols);
            analysis[input] = fact;
        }
    }

    /// Calls [`init_inputs`](Self::init_inputs) with a new symbol for each dynamic dimension,
    /// because no runtime checks that dimensions with the same name are equal.
    pub fn init_inputs_without_names(&self, graph: &Graph, analysis: &mut Analysis) {
        self.init_inputs(graph, analysis, &|dim| {
            dim.dim_value
                .filter(|&value| value >= 0)
                .map_or_else(|| self.symbols.make_dim(), Sym::Known)
        });
    }

    /// Sets the facts of the inputs of one of the node's subgraphs.
    ///
    /// A loop-carried value keeps the dimensions that the body returns unchanged. Finding those
    /// dimensions requires extra passes, which `InferenceMode::Conservative` skips.
    pub fn enter_subgraph(
        &self,
        graph: &Graph,
        analysis: &mut Analysis,
        node: NodeId,
        scope: ScopeId,
    ) {
        let Some(first) = self.get_first_iteration(graph, analysis, node) else {
            return self.set_inputs(graph, analysis, scope, &[]);
        };
        let states =
            self.find_fixed_point(graph, analysis, node, scope, &first).unwrap_or_else(|| {
                first.carried.iter().map(|state| first.inputs[state.input].to_type_only()).collect()
            });
        self.begin_iteration(graph, analysis, node, scope, &states);
    }

    /// Computes the fact of each loop-carried value that is true in every iteration, by widening
    /// the initial facts with the body's results until they converge. Returns `None` if a limit is
    /// reached first.
    fn find_fixed_point(
        &self,
        graph: &Graph,
        analysis: &mut Analysis,
        node: NodeId,
        scope: ScopeId,
        first: &FirstIteration,
    ) -> Option<Vec<Fact>> {
        if first.carried.is_empty() {
            return Some(Vec::new());
        }
        let may_search = self.symbols.mode == InferenceMode::AssumeValid
            && self.loop_depth < MAX_NESTED_LOOPS
            && self.symbols.symbol_count() < MAX_SYMBOLS;
        if !may_search {
            return None;
        }
        let mut states: Vec<Fact> = first
            .carried
            .iter()
            .map(|state| first.inputs[state.input].without_elements())
            .collect();
        for _ in 0..MAX_FIXED_POINT_PASSES {
            self.begin_iteration(graph, analysis, node, scope, &states);
            self.symbols.with_subgraph_scope(|| self.infer_subgraph(graph, analysis, node, scope));
            let results: Vec<_> = graph.iter_outputs(scope).map(|value| &analysis[value]).collect();
            let mut has_changed = false;
            for (state, carried) in states.iter_mut().zip(&first.carried) {
                let result = results.get(carried.output).copied().cloned().unwrap_or_default();
                let mut widened = state.generalize(&result, &|| Sym::VARIES);
                widened.dtype = state.dtype;
                has_changed |= widened != *state;
                *state = widened;
            }
            if !has_changed {
                return Some(states);
            }
        }
        None
    }

    /// Returns the body's inputs in the first iteration, if `node` is a Loop, Scan or other
    /// iterating operator.
    pub fn get_first_iteration(
        &self,
        graph: &Graph,
        analysis: &Analysis,
        node: NodeId,
    ) -> Option<FirstIteration> {
        let rule = analysis[node].operator.first_iteration?;
        let proto = self.bind_attributes(&graph[node].proto)?;
        let inputs = analysis.get_input_facts(graph, node);
        rule(&InferenceContext::new(&proto, graph.opset, &inputs, Vec::new(), self.symbols))
    }

    /// Sets the facts of a loop body's inputs for an arbitrary iteration, with a new symbol for
    /// each varying dimension.
    fn begin_iteration(
        &self,
        graph: &Graph,
        analysis: &mut Analysis,
        node: NodeId,
        scope: ScopeId,
        states: &[Fact],
    ) {
        let Some(mut iteration) = self.get_first_iteration(graph, analysis, node) else { return };
        for (state, carried) in states.iter().zip(&iteration.carried) {
            iteration.inputs[carried.input] = state.with_fresh_dims(self.symbols);
        }
        self.set_inputs(graph, analysis, scope, &iteration.inputs);
    }

    /// Sets the facts of a subgraph's inputs to `input_facts`, supplemented by the declared types.
    pub fn set_inputs(
        &self,
        graph: &Graph,
        analysis: &mut Analysis,
        scope: ScopeId,
        input_facts: &[Fact],
    ) {
        let inputs = graph[scope].proto.input.iter().zip(&graph[scope].inputs);
        for (index, (declared, &input)) in inputs.enumerate() {
            let mut fact = input_facts.get(index).cloned().unwrap_or_default();
            if let Some(declared) = &declared.r#type {
                // A loop-carried value may change shape, regardless of the body's declaration.
                let declared_fact = Fact::from_declared_type(declared, None, self.symbols);
                let is_untyped = fact.dtype == data_type::UNDEFINED && !fact.is_container();
                if is_untyped || declared_fact.optional().is_some() != fact.optional().is_some() {
                    fact = declared_fact;
                }
                // Only a Loop's iteration number and condition have an element but no shape. Both
                // use the declared rank.
                if fact.dims.is_none() && fact.integers().is_some() {
                    let resolve_to_one = |_: &TensorShapeProtoDimension| Sym::Known(1);
                    fact.dims =
                        Fact::from_declared_type(declared, Some(&resolve_to_one), self.symbols)
                            .dims;
                }
            }
            if fact.dims.is_none() && fact.integers().is_some() {
                fact.dims = Some([].into());
            }
            fact.normalize(self.symbols);
            analysis[input] = fact;
        }
    }

    /// Infers one of the node's subgraphs.
    fn infer_subgraph(&self, graph: &Graph, analysis: &mut Analysis, node: NodeId, scope: ScopeId) {
        let loop_depth =
            self.loop_depth + usize::from(analysis[node].operator.first_iteration.is_some());
        Self { loop_depth, ..*self }.infer_scope(graph, analysis, scope);
    }

    /// Infers every node of `scope`, whose input facts must be set.
    pub fn infer_scope(&self, graph: &Graph, analysis: &mut Analysis, scope: ScopeId) {
        for node in graph.iter_nodes(scope) {
            for &inner in &graph[node].subgraphs {
                self.symbols.with_subgraph_scope(|| {
                    self.enter_subgraph(graph, analysis, node, inner);
                    self.infer_subgraph(graph, analysis, node, inner);
                });
            }
            self.infer_node(graph, analysis, node);
        }
    }

    /// Infers the outputs of a node whose inputs and subgraphs are already inferred.
    pub fn infer_node(&self, graph: &Graph, analysis: &mut Analysis, id: NodeId) {
        let node = &graph[id];
        let mut node_facts = analysis[id].clone();
        let inputs = analysis.get_input_facts(graph, id);
        let mut outputs = vec![Fact::default(); node.outputs.len()];
        if let Some(proto) = self.bind_attributes(&node.proto) {
            if let Some(rules) = self.custom_rules
                && let Some(facts) = rules(&proto, &inputs, outputs.len())
            {
                for (output, fact) in outputs.iter_mut().zip(facts) {
                    *output = fact;
                }
            } else if let Some(callee) = node_facts.callee {
                (node_facts.diagnosis, node_facts.body_cost) =
                    self.infer_call(callee, &proto, &inputs, &mut outputs);
            } else {
                let bodies: Vec<Body> = node
                    .subgraphs
                    .iter()
                    .map(|&scope| describe_body(graph, analysis, scope))
                    .collect();
                let mut context =
                    InferenceContext::new(&proto, graph.opset, &inputs, outputs, self.symbols);
                context.bodies = &bodies;
                node_facts.operator.infer(&mut context);
                if bodies.is_empty() {
                    node_facts.purity = node_facts.operator.get_purity(&inputs, node.outputs.len());
                }
                node_facts.diagnosis = context.diagnosis();
                outputs = context.outputs;
            }
        }
        drop(inputs);
        analysis[id] = node_facts;
        for (output, mut fact) in node.outputs.iter().zip(outputs) {
            if let Some(output) = *output {
                // `infer` falls back to the declared dtype, which it stored before the first pass.
                if self.symbols.mode == InferenceMode::AssumeValid
                    && fact.dtype == data_type::UNDEFINED
                    && !fact.is_container()
                {
                    fact.dtype = analysis[output].dtype;
                }
                fact.normalize(self.symbols);
                analysis[output] = fact;
            }
        }
    }

    /// Estimates the cost of running an inferred node, excluding outputs of known size. Returns
    /// `None` if the cost or an output size has no known bound.
    pub fn estimate_cost(&self, graph: &Graph, analysis: &Analysis, node: NodeId) -> Option<Cost> {
        let node_facts = &analysis[node];
        if node_facts.callee.is_some() {
            return node_facts.body_cost;
        }
        let is_sized = graph[node].outputs().all(|output| analysis[output].nbytes().is_some());
        if !is_sized && !node_facts.operator.is_sized_by_data {
            return None;
        }
        let proto = self.bind_attributes(&graph[node].proto)?;
        let inputs = analysis.get_input_facts(graph, node);
        let outputs = analysis.get_output_facts(graph, node);
        node_facts.operator.estimate_cost(&InferenceContext::new(
            &proto,
            graph.opset,
            &inputs,
            outputs,
            self.symbols,
        ))
    }

    /// Infers `outputs` through a function's body. Returns the diagnosis of the call and, in
    /// conservative mode, the cost of running the body.
    fn infer_call(
        &self,
        callee: usize,
        caller: &NodeProto,
        inputs: &[Option<&Fact>],
        outputs: &mut [Fact],
    ) -> (Diagnosis, Option<Cost>) {
        let Some(body) = self.functions.get_body(callee) else { return (Diagnosis::None, None) };
        let graph = body.without_inputs(|index| inputs.get(index).is_none_or(Option::is_none));
        let defaults = &self.functions.protos[callee].attribute_proto;
        let inner = Driver { arguments: Some([&caller.attribute, defaults]), ..*self };
        let mut analysis = body.analysis.clone();
        for (&parameter, &argument) in graph[ROOT].inputs.iter().zip(inputs) {
            analysis[parameter] = argument.cloned().unwrap_or_default();
        }
        inner.infer_scope(&graph, &mut analysis, ROOT);
        for (output, result) in outputs.iter_mut().zip(graph.iter_outputs(ROOT)) {
            *output = analysis[result].clone();
        }

        // onnx's inference also descends into calls, so a disputed shape in the body applies to the
        // call.
        let is_disputed =
            graph.iter_nodes(ROOT).any(|node| analysis[node].diagnosis == Diagnosis::Disputed);
        let diagnosis = if is_disputed { Diagnosis::Disputed } else { Diagnosis::None };
        let cost = match self.symbols.mode {
            InferenceMode::Conservative => inner.estimate_body_cost(&graph, &analysis),
            InferenceMode::AssumeValid => None,
        };
        (diagnosis, cost)
    }

    /// Estimates the total cost of the nodes of an inferred function body, including their outputs.
    fn estimate_body_cost(&self, graph: &Graph, analysis: &Analysis) -> Option<Cost> {
        let mut total = Cost::default();
        for node in graph.iter_nodes(ROOT) {
            let cost = self.estimate_cost(graph, analysis, node)?;
            let results = graph[node].outputs().filter_map(|output| analysis[output].nbytes());
            total.memory = results.chain([cost.memory]).fold(total.memory, u64::saturating_add);
            total.steps = total.steps.saturating_add(cost.steps);
            total.needs_guard |= cost.needs_guard;
            total.may_crash |= cost.may_crash;
        }
        Some(total)
    }

    /// Returns `node` with attribute references replaced by the caller's attributes, or `None` if
    /// it has references and there is no caller.
    fn bind_attributes<'n>(&self, node: &'n NodeProto) -> Option<Cow<'n, NodeProto>> {
        if !node.has_reference() {
            return Some(Cow::Borrowed(node));
        }
        let arguments = self.arguments?;
        let mut node = node.clone();
        bind_references(&mut node, arguments);
        Some(Cow::Owned(node))
    }
}

fn describe_body(graph: &Graph, analysis: &Analysis, scope: ScopeId) -> Body {
    Body {
        inputs: graph[scope].inputs.iter().map(|&input| analysis[input].clone()).collect(),
        outputs: graph.iter_outputs(scope).map(|output| analysis[output].clone()).collect(),
        must_fail: analysis.always_fails(graph, scope),
    }
}

impl Analysis {
    /// Runs one inference pass over `graph`. Only the dtypes and constant dimensions of the result
    /// are meaningful, because the symbol table is dropped.
    pub fn infer_graph(mut self, graph: &Graph, functions: &Functions<'_>) -> Self {
        let symbols = Symbols::default();
        let driver = Driver::new(functions, &symbols);
        driver.init_inputs_without_names(graph, &mut self);
        driver.infer_scope(graph, &mut self, ROOT);
        self
    }
}
