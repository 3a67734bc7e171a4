//! One traversal of a graph in topological order. For each node, [`Traversal::visit_node`]:
//!
//! 1. tries the rewrites that precede inference, such as inlining an If;
//! 2. visits the node's subgraphs;
//! 3. infers the node's outputs, first evaluating any small constant input that determines a shape;
//! 4. tries the remaining rewrites, and the fusions if they are enabled;
//! 5. estimates the cost of evaluating the node, if it is constant.
//!
//! A node that an edit adds is visited immediately, so the side tables are never stale.

use std::cell::RefCell;

use dlferry_bridge::{Result, bail};
use dlferry_graph::{
    facts::Fact,
    graph::{Edit, GraphKind, NodeId, ROOT, ScopeId, ValueId},
    infer::Driver,
    ops::{Diagnosis, Kind},
    protos::NodeExt,
    symbols::Symbols,
    weights::MAX_SMALL_BYTES,
};
use smallvec::SmallVec;

use super::{Pipeline, get_remaining_bytes};
use crate::{
    FusedNode, Reason, Stage,
    evaluate::{Folding, LoopStatus, Purpose, evaluate_values, loop_cost::estimate_loop_cost},
    rewrite::{
        ConstantStats, Evaluation, Phase, Rewrite, RewriteContext,
        adjacent_casts::AdjacentCasts,
        fuse::{FUSIONS, Fusion},
        rules::REWRITES,
    },
};

/// With debug assertions, a graph of up to this many nodes is verified after each rewrite.
const MAX_VERIFIED_NODES: usize = 400;
/// Number of visited nodes between progress callbacks.
const NODES_PER_PROGRESS: usize = 4096;

type NamedRewrite = (&'static str, Phase, RefCell<Box<dyn Rewrite>>);

struct Traversal<'w, 'a> {
    pipeline: &'w mut Pipeline<'a>,
    folding: &'w mut Folding,
    symbols: &'w Symbols,
    driver: Driver<'w>,
    rewrites: Vec<NamedRewrite>,
    adjacent_casts: AdjacentCasts,
    visited_count: usize,
    is_first_round: bool,
    /// The bytes by which edits may still grow the model, or `None` if there is no limit.
    remaining_bytes: Option<i128>,
    stats: ConstantStats,
}

/// The effect of the rewrites on the visited node.
#[derive(PartialEq)]
enum RewriteResult {
    Kept,
    Removed,
}

/// Traverses the graph once, without growing it beyond `max_bytes`.
pub fn traverse_graph(
    pipeline: &mut Pipeline<'_>,
    folding: &mut Folding,
    max_bytes: Option<i128>,
    is_first_round: bool,
) -> Result<()> {
    let remaining_bytes = get_remaining_bytes(max_bytes, &folding.graph);
    let symbols = &Symbols::default();
    let driver = Driver::new(pipeline.evaluator.functions, symbols);
    driver.init_inputs_without_names(&folding.graph, &mut folding.analysis);
    let adjacent_casts = AdjacentCasts::new(&folding.graph, &folding.analysis);
    let controls = &pipeline.evaluator.options.controls;
    let rewrites = REWRITES.iter().filter(|(name, ..)| !controls.skips_rewrite(name));
    let rewrites =
        rewrites.map(|&(name, phase, make)| (name, phase, RefCell::new(make()))).collect();
    let mut traversal = Traversal {
        pipeline,
        folding,
        symbols,
        driver,
        rewrites,
        adjacent_casts,
        visited_count: 0,
        is_first_round,
        remaining_bytes,
        stats: ConstantStats::default(),
    };
    traversal.visit_scope(ROOT)
}

impl Traversal<'_, '_> {
    fn make_context(&self, id: NodeId) -> RewriteContext<'_> {
        let Folding { graph, analysis, constants } = &*self.folding;
        RewriteContext {
            id,
            graph,
            analysis,
            symbols: self.symbols,
            evaluation: constants,
            weights: self.pipeline.evaluator.weights,
            has_model_opset: self.pipeline.model_opset == Some(graph.opset),
            may_grow: self
                .remaining_bytes
                .is_none_or(|remaining_bytes| remaining_bytes > MAX_SMALL_BYTES.into()),
            stats: &self.stats,
        }
    }

    fn visit_scope(&mut self, scope: ScopeId) -> Result<()> {
        let mut next = self.folding.graph.iter_nodes(scope).next();
        while let Some(node) = next {
            self.visit_node(node)?;
            next = self.folding.graph.get_next_node(node);
        }
        Ok(())
    }

    fn visit_node(&mut self, node: NodeId) -> Result<()> {
        if self.visited_count.is_multiple_of(NODES_PER_PROGRESS) {
            let total = self.folding.graph.node_count();
            self.pipeline.evaluator.options.report_progress(
                Stage::Analysing,
                self.visited_count,
                total,
            )?;
        }
        self.visited_count += 1;
        self.folding.graph.resolve_inputs(node);
        self.folding.constants[node].skip_reason = None;
        if !self.folding.graph[node].subgraphs.is_empty() {
            self.evaluate_shape_inputs(node)?;
        }
        let revision = self.folding.graph.revision;
        if self.try_rewrites(node, Phase::BeforeInference)? == RewriteResult::Removed {
            return Ok(());
        }
        let is_original = self.is_first_round
            && self.folding.graph.revision == revision
            && !self.folding.graph[node].is_added;
        for subgraph in self.folding.graph[node].subgraphs.clone() {
            self.symbols.with_subgraph_scope(|| {
                self.driver.enter_subgraph(
                    &self.folding.graph,
                    &mut self.folding.analysis,
                    node,
                    subgraph,
                );
                self.visit_scope(subgraph)
            })?;
        }

        self.infer_node(node);
        if is_original {
            let Folding { graph, analysis, .. } = &*self.folding;
            self.pipeline.kernels.record_original(graph, analysis, node);
        }
        self.classify_loop(node);
        // An evaluable node with known output sizes needs no further inference.
        let is_fully_inferred =
            self.folding.can_run(node) && self.folding.has_known_output_sizes(node);
        if !is_fully_inferred && self.evaluate_shape_inputs(node)? {
            self.infer_node(node);
        }
        self.check_runnable(node)?;
        self.folding.constants[node].is_constant = self.folding.can_run(node);

        if self.try_rewrites(node, Phase::AfterInference)? == RewriteResult::Kept
            && self.try_fusions(node)? == RewriteResult::Kept
            && self.folding.constants[node].is_constant
        {
            self.estimate_node_cost(node)?;
        }
        Ok(())
    }

    fn infer_node(&mut self, node: NodeId) {
        self.driver.infer_node(&self.folding.graph, &mut self.folding.analysis, node);
        self.folding.restore_evaluated_facts(node);
        // Known elements would let the consumers of a kept node be folded without it.
        let Folding { graph, analysis, constants } = &mut *self.folding;
        for output in graph[node].outputs().filter(|_| constants.is_kept(node)) {
            if !analysis[output].is_container() {
                analysis[output].contents = Default::default();
            }
        }
    }

    /// Determines whether `node` is a loop that can be evaluated as one node, and estimates its
    /// cost.
    fn classify_loop(&mut self, node: NodeId) {
        if !matches!(self.folding.analysis[node].operator.kind, Kind::Loop | Kind::Scan) {
            return;
        }
        let has_constant_inputs = self.folding.has_computable_inputs(node);
        let Folding { graph, analysis, constants } = &mut *self.folding;
        let state = &mut constants[node];
        state.loop_status = LoopStatus::NotConstant;
        if has_constant_inputs
            && graph.list_captured_values(node).iter().all(|&v| graph.constant(v).is_some())
        {
            let cost = estimate_loop_cost(graph, analysis, self.pipeline.evaluator.functions, node);
            state.cost = cost.unwrap_or_default();
            state.loop_status = match cost {
                Ok(_) => LoopStatus::Runnable,
                Err(reason) => LoopStatus::Rejected(reason),
            };
        }
    }

    /// Evaluates the constant inputs of `node` whose elements are unknown and may determine a
    /// shape. Returns whether there were any.
    fn evaluate_shape_inputs(&mut self, node: NodeId) -> Result<bool> {
        let folding = &*self.folding;
        let node_info = &folding.analysis[node];
        let shape_depends_on_floats =
            node_info.callee.is_some() || node_info.operator.shape_depends_on_floats;
        let is_needed = |&input: &ValueId| {
            let fact = &folding.analysis[input];
            folding.graph.producer(input).is_some_and(|node| folding.constants[node].is_constant)
                && (shape_depends_on_floats || fact.is_integer())
                && fact.is_trackable()
                && !folding.is_evaluated(input)
        };
        let needed: SmallVec<[ValueId; 2]> =
            folding.graph[node].inputs().filter(is_needed).collect();
        if !needed.is_empty() {
            evaluate_values(
                &mut self.pipeline.evaluator,
                self.folding,
                &needed,
                Purpose::Inference,
            )?;
        }
        Ok(!needed.is_empty())
    }

    /// Estimates the cost of a constant node, and evaluates it now if its output sizes are unknown.
    fn estimate_node_cost(&mut self, node: NodeId) -> Result<()> {
        let Folding { graph, analysis, constants } = &mut *self.folding;
        let outputs: SmallVec<[ValueId; 2]> = graph[node].outputs().collect();
        if outputs.iter().all(|&output| analysis[output].is_fully_known()) {
            return Ok(());
        }
        let cost = self.driver.estimate_cost(graph, analysis, node);
        // `classify_loop` has already set the cost of a constant loop.
        if constants[node].loop_status == LoopStatus::NotConstant {
            match cost {
                Some(cost) => constants[node].cost = cost,
                None => constants.mark_failed(node, Reason::UnknownSize, ""),
            }
        }
        if self.folding.constants[node].is_constant && !self.folding.has_known_output_sizes(node) {
            evaluate_values(
                &mut self.pipeline.evaluator,
                self.folding,
                &outputs,
                Purpose::Inference,
            )?;
        }
        Ok(())
    }

    /// Returns an error if `node` is malformed, or if it is outside any branch and cannot run.
    fn check_runnable(&self, node: NodeId) -> Result<()> {
        let Folding { graph, analysis, .. } = &*self.folding;
        if let Diagnosis::Malformed(message, value) = analysis[node].diagnosis {
            bail!(Malformed, "node {:?}: {message}, got {value}", graph.get_label(node));
        }
        let always_runs = graph[node].scope == ROOT && graph.kind != GraphKind::Function;
        if !always_runs {
            return Ok(());
        }
        analysis.check_runnable(graph, node, self.pipeline.evaluator.options.has_fixed_dims())
    }

    fn try_rewrites(&mut self, id: NodeId, current_phase: Phase) -> Result<RewriteResult> {
        if self.folding.constants.is_kept(id) {
            return Ok(RewriteResult::Kept);
        }
        for index in 0..self.rewrites.len() {
            let (name, phase, ref rewrite) = self.rewrites[index];
            if phase != current_phase {
                continue;
            }
            let edits = rewrite.borrow_mut().find_edits(&self.make_context(id));
            let Some(edits) = edits.filter(|edits| self.accept_edits(id, edits)) else { continue };
            self.pipeline.report.count_rewrite(name);
            if self.apply_edits(id, edits, current_phase)? == RewriteResult::Removed {
                return Ok(RewriteResult::Removed);
            }
        }
        Ok(RewriteResult::Kept)
    }

    /// Returns whether ONNX Runtime still inserts and cancels the same Casts after `edits`.
    fn accept_edits(&mut self, node: NodeId, edits: &[Edit]) -> bool {
        let Folding { graph, analysis, constants } = &mut *self.folding;
        let creates_adjacent_casts =
            |edit| self.adjacent_casts.is_created_by_edit(graph, analysis, node, edit);
        if !self.pipeline.evaluator.options.fuse && edits.iter().any(creates_adjacent_casts) {
            return false;
        }
        let preserves_rounding = constants.float16.accept_edits(graph, node, edits);
        if !preserves_rounding {
            constants[node].skip_reason = Some(Reason::Precision);
        }
        preserves_rounding
    }

    /// Applies the first matching fusion that fits the growth budget and the memory limit.
    fn try_fusions(&mut self, id: NodeId) -> Result<RewriteResult> {
        let options = self.pipeline.evaluator.options;
        let Folding { graph, constants, .. } = &*self.folding;
        if !options.fuse || constants[id].is_constant || constants.is_kept(id) {
            return Ok(RewriteResult::Kept);
        }
        let context = self.make_context(id);
        // An executor that rejects the opset cannot scale a weight, so such fusions get no memory.
        let memory = if constants.is_opset_rejected { 0 } else { options.memory_limit };
        let get_growth =
            |fusion: &Fusion| fusion.growth - i128::from(graph.get_node_bytes(fusion.removed));
        let describe =
            |node| (graph.get_label(node).to_string(), graph[node].proto.format_qualified_op());
        let fusions = FUSIONS.iter().filter(|(name, _)| !options.controls.skips_rewrite(name));
        let mut fusions = fusions.filter_map(|&(name, find_fusion)| {
            let fusion = find_fusion(&context)?;
            Some((
                name,
                FusedNode::new(describe(fusion.removed), fusion.into.map(describe)),
                fusion,
            ))
        });
        let is_allowed = |(_, fused, fusion): &(&str, FusedNode, Fusion)| {
            fusion.memory <= memory
                && !options.controls.skips_rewrite(&fused.format_pattern())
                && self
                    .remaining_bytes
                    .is_none_or(|remaining_bytes| get_growth(fusion) <= remaining_bytes.max(0))
        };
        let Some((name, fused, fusion)) = fusions.find(is_allowed) else {
            return Ok(RewriteResult::Kept);
        };
        let remaining_bytes =
            self.remaining_bytes.map(|remaining_bytes| remaining_bytes - get_growth(&fusion));
        self.pipeline.report.count_rewrite(name);
        self.pipeline.report.fused.push(fused);
        let result = self.apply_edits(id, fusion.edits, Phase::AfterInference);
        // `apply_edit` charged for each new constant, but `fusion.growth` also accounts for freed
        // bytes.
        self.remaining_bytes = remaining_bytes;
        result
    }

    fn apply_edits(
        &mut self,
        id: NodeId,
        edits: Vec<Edit>,
        current_phase: Phase,
    ) -> Result<RewriteResult> {
        let is_removed = matches!(edits.last(), Some(Edit::Remove));
        for edit in edits {
            self.apply_edit(id, edit)?;
        }
        if cfg!(debug_assertions) && self.folding.graph.node_count() <= MAX_VERIFIED_NODES {
            self.folding.graph.verify_order()?;
        }
        if current_phase == Phase::AfterInference {
            self.folding.constants[id].is_constant = !is_removed && self.folding.can_run(id);
        }
        Ok(if is_removed { RewriteResult::Removed } else { RewriteResult::Kept })
    }

    /// Applies `edit`, and updates the side tables for the nodes and constants that it adds.
    fn apply_edit(&mut self, node: NodeId, edit: Edit) -> Result<()> {
        let functions = self.pipeline.evaluator.functions;
        let Folding { graph, analysis, .. } = &mut *self.folding;
        let has_new_operator = matches!(edit, Edit::ReplaceNode(_));
        let has_new_input = matches!(edit, Edit::SetInput(..) | Edit::ReplaceNode(_));
        let node_count = graph.node_count();
        let added = graph.apply_edit(node, edit);
        for new in (node_count..graph.node_count()).map(NodeId) {
            analysis.classify_node(graph, functions, new);
        }
        if has_new_operator {
            analysis.classify_node(graph, functions, node);
        }
        if let Some((old, placeholder)) = added.placeholder {
            analysis[placeholder] = analysis[old].clone();
        }
        for constant in added.constants {
            if let Some(tensor) = self.folding.graph.constant(constant) {
                let fact = Fact::from_constant(tensor, &self.pipeline.evaluator.weights)?;
                self.folding.analysis[constant] = fact;
            }
            self.pipeline.dedupe_constant(self.folding, constant)?;
            if self.folding.graph[constant].alias.is_none() {
                let bytes = self.folding.graph.get_constant_bytes(constant);
                self.remaining_bytes =
                    self.remaining_bytes.map(|remaining_bytes| remaining_bytes - i128::from(bytes));
            }
        }
        for new in added.nodes {
            self.visit_node(new)?;
        }
        if has_new_input {
            self.folding.graph.resolve_inputs(node);
        }
        Ok(())
    }
}
