//! Folds the main graph and then each function, iterating to a fixed point.
//!
//! These are steps 2 to 7 of a [fold](crate::job). Each round [traverses](traversal) the graph,
//! removes dead nodes, and stores constant results. [`explain`] reports the nodes that remain.
//!
//! All graphs of a model share one growth budget. A graph's `max_bytes` is its size at import plus
//! the remaining budget.

mod explain;
mod kernels;
mod traversal;

use std::mem::take;

use dlferry_bridge::{Result, bail};
use dlferry_codec::proto::{GraphProto, ModelProto, OperatorSetIdProto};
use dlferry_graph::{
    errors::is_fatal,
    facts::Fact,
    graph::{Edit, Graph, GraphKind, NewNode, NodeId, ValueId},
    infer::{Analysis, Functions},
    ops::{self, KNOWN_OPSETS, Kind},
    protos::{check_initializers, decode_text, get_default_opset, take_body},
    weights::WeightReader,
};
use foldhash::HashMap;

use crate::{
    Executor, FoldOptions, Reason, Report,
    evaluate::{self, Constants, Evaluator, Float16, Folding, Purpose, Spill},
    rewrite::passes::{
        dce, declarations,
        dedupe_constants::{self, ConstantPool},
        local_constants::SubgraphInputs,
        misinferred_constants::ComputedInputs,
        pin_overwritten,
    },
};

/// Highest opset that every executor is assumed to support. Newer opsets are probed with a trivial
/// model.
const BASELINE_OPSET: i64 = 21;
/// Maximum number of rounds per graph. Real models need two or three.
const MAX_ROUNDS: usize = 16;

/// The changes that a fold has made.
#[derive(Clone, Copy, Default)]
pub struct FoldStatus {
    /// Whether it made any change other than removing unused nodes and constants.
    pub is_changed: bool,
    /// Whether the folded model is known to need only [kernels] that the original needs.
    pub has_original_kernels: bool,
}

struct Pipeline<'a> {
    evaluator: Evaluator<'a>,
    report: &'a mut Report,
    /// The remaining growth budget in bytes, or `None` if it is unlimited.
    budget: Option<i128>,
    pool: ConstantPool,
    status: FoldStatus,
    kernels: kernels::Kernels,
    has_float16: bool,
    model_opset: Option<i64>,
    /// For each probed opset, whether the executor rejects it.
    probed_opsets: HashMap<i64, bool>,
}

/// Folds `model` in place. The growth budget is derived from `report.bytes_before()`.
pub fn fold_model(
    model: &mut ModelProto,
    weights: WeightReader<'_>,
    spill: Option<&mut Spill>,
    executor: &dyn Executor,
    options: &FoldOptions,
    report: &mut Report,
) -> Result<FoldStatus> {
    if model.graph.is_none() {
        bail!(Malformed, "the model has no graph: the required field `graph` is missing");
    }
    check_initializers(model)?;
    if !model.training_info.is_empty() {
        report.add_warning("nothing was folded: training may change any of this model's weights");
        return Ok(FoldStatus::default());
    }
    let is_pure = |domain: &str, op_type: &str| executor.is_pure(domain, op_type);
    let functions = &Functions::new(model, weights, &is_pure)?;
    let mut pipeline = Pipeline {
        evaluator: Evaluator { executor, options, weights, functions, spill },
        budget: options.max_growth.get_budget(report.bytes_before()).map(i128::from),
        report,
        pool: ConstantPool::default(),
        status: FoldStatus::default(),
        kernels: Default::default(),
        has_float16: evaluate::uses_float16(model),
        model_opset: get_default_opset(&model.opset_import),
        probed_opsets: HashMap::default(),
    };
    pipeline.fold_graphs(model)?;
    // Failures that an unsupported opset caused already have their own warning.
    if !pipeline.probed_opsets.values().any(|&is_rejected| is_rejected) {
        pipeline.report.warn_of_failures();
    }
    Ok(pipeline.status)
}

impl Pipeline<'_> {
    /// Folds the main graph and each function, and removes the functions whose last call was
    /// folded.
    fn fold_graphs(&mut self, model: &mut ModelProto) -> Result<()> {
        let functions = self.evaluator.functions;
        let kind = GraphKind::from_model(model);
        let main = model.graph.get_or_insert_default();
        let was_called =
            functions.find_reachable(&model.functions, functions.list_callees(&main.node));
        **main = self.fold_graph(take(main), kind, &model.opset_import)?;

        for function in &mut model.functions {
            let opset = get_default_opset(&function.opset_import);
            if opset.is_some_and(|opset| !ops::can_edit_function(opset, self.model_opset)) {
                continue;
            }
            let body =
                self.fold_graph(take_body(function), GraphKind::Function, &function.opset_import);
            let name = decode_text(&function.name);
            let body = body.map_err(|error| error.context(format_args!("function {name:?}")))?;
            function.node = body.node;
            function.value_info = body.value_info;
        }

        // A function that had no callers in the original may be used externally, so it is retained.
        let mut roots = functions.list_callees(&main.node);
        roots.extend((0..was_called.len()).filter(|&index| !was_called[index]));
        let mut is_kept = functions.find_reachable(&model.functions, roots).into_iter();
        model.functions.retain(|_| is_kept.next() == Some(true));
        Ok(())
    }

    fn fold_graph(
        &mut self,
        proto: GraphProto,
        kind: GraphKind,
        imports: &[OperatorSetIdProto],
    ) -> Result<GraphProto> {
        // Without the default domain, no standard operator is available to replace a node.
        let Some(opset) = get_default_opset(imports) else { return Ok(proto) };
        if !KNOWN_OPSETS.contains(&opset) {
            let (oldest, newest) = KNOWN_OPSETS.into_inner();
            let reason = if opset < oldest {
                format!("the oldest supported opset is {oldest}")
            } else {
                format!("the newest supported opset is {newest}")
            };
            self.report.add_warning(format!("opset {opset} was not folded: {reason}"));
            return Ok(proto);
        }
        let mut folding = self.prepare_graph(Graph::import(proto, kind, imports)?)?;
        let computed_inputs = ComputedInputs::from_graph(&folding.graph);
        let subgraph_inputs = SubgraphInputs::from_graph(&folding.graph);
        let max_bytes = self.budget.map(|budget| budget + folding.graph.count_all_bytes());
        self.pool = ConstantPool::default();
        remove_dead_nodes(&mut folding);
        for value in folding.graph.value_ids() {
            if folding.graph[value].uses > 0 {
                self.dedupe_constant(&mut folding, value)?;
            }
        }
        for round in 0..MAX_ROUNDS {
            let revision = folding.graph.revision;
            traversal::traverse_graph(self, &mut folding, max_bytes, round == 0)?;
            remove_dead_nodes(&mut folding);
            self.store_results(&mut folding, max_bytes)?;
            if folding.graph.revision == revision {
                break;
            }
        }
        if let Some(spill) = &mut self.evaluator.spill {
            spill.finish_graph(&mut folding.graph, self.evaluator.functions.protos.is_empty())?;
        }
        self.budget = get_remaining_bytes(max_bytes, &folding.graph);
        self.status.is_changed |= folding.graph.revision > 0;
        self.report.left.extend(explain::list_unfolded_nodes(&folding));
        self.export_graph(folding, &computed_inputs, &subgraph_inputs)
    }

    /// Creates the side tables of `graph`, and pins the values that a kernel may overwrite.
    fn prepare_graph(&mut self, mut graph: Graph) -> Result<Folding> {
        let Evaluator { functions, weights, .. } = self.evaluator;
        let mut analysis = Analysis::new(&graph, functions, |t| Fact::from_constant(t, &weights))?;
        let mut constants = Constants::new(&graph, Float16::default());
        constants.is_opset_rejected = self.is_opset_rejected(graph.opset)?;
        for value in pin_overwritten::find_overwritten_values(&graph, &analysis, functions) {
            graph.demote_constant(value);
            graph[value].is_pinned = true;
            analysis[value].contents = Default::default();
            if let Some(producer) = graph.producer(value) {
                constants.mark_failed(
                    producer,
                    Reason::Unsupported,
                    "a later node may modify the result in place",
                );
            }
        }
        constants.kept_nodes = self.evaluator.options.controls.find_kept_nodes(&graph, functions);
        for node in constants.kept_nodes.clone() {
            constants.mark_failed(node, Reason::Kept, "");
        }
        if self.evaluator.options.preserves_rounding() {
            constants.float16 = Float16::new(&mut graph, &analysis, functions, self.has_float16);
        }
        Ok(Folding { graph, analysis, constants })
    }

    /// Plans which results to store, and evaluates and stores them. A failed node changes which
    /// results are worth storing, so the remainder is then planned again.
    fn store_results(&mut self, folding: &mut Folding, max_bytes: Option<i128>) -> Result<()> {
        while folding.graph.list_ordered_nodes().iter().any(|&id| folding.constants[id].is_constant)
        {
            let mut selected = folding.plan_results(get_remaining_bytes(max_bytes, &folding.graph));
            let planned_count = selected.len();
            if planned_count == 0 {
                break;
            }
            evaluate::evaluate_values(&mut self.evaluator, folding, &selected, Purpose::Store)?;
            selected.retain(|&value| folding.graph.constant(value).is_some());
            for &value in &selected {
                self.dedupe_constant(folding, value)?;
            }
            remove_dead_nodes(folding);
            if selected.len() == planned_count {
                break;
            }
        }
        Ok(())
    }

    /// Replaces the constant `value` by an equal, earlier constant, if one exists.
    fn dedupe_constant(&mut self, folding: &mut Folding, value: ValueId) -> Result<()> {
        let Folding { graph, analysis, .. } = folding;
        if !self.evaluator.options.controls.skips_rewrite(dedupe_constants::NAME)
            && let Some(earlier) =
                self.pool.find_duplicate(graph, analysis, &self.evaluator.weights, value)?
        {
            graph.merge_constants(value, earlier);
            self.report.count_rewrite(dedupe_constants::NAME);
        }
        Ok(())
    }

    /// Corrects the graph's outputs, names and declarations, then verifies and exports it.
    fn export_graph(
        &mut self,
        folding: Folding,
        computed: &ComputedInputs,
        subgraph_inputs: &SubgraphInputs,
    ) -> Result<GraphProto> {
        let Folding { mut graph, mut analysis, .. } = folding;
        let functions = self.evaluator.functions;
        let misinferred =
            computed.find_misinferred_inputs(&graph, &analysis, &self.evaluator.weights)?;
        for (node, index, constant) in misinferred {
            let identity = NewNode::new("Identity", [constant.into()]).into();
            for added in graph.apply_edit(node, Edit::SetInput(index, identity)).nodes {
                analysis.classify_node(&graph, functions, added);
            }
        }
        // ONNX Runtime returns the result of a sparse Constant as a sparse tensor, so that result
        // must not be a graph output directly.
        let copies = graph.bind_outputs(|node| analysis[node].operator.kind != Kind::Constant);
        for (copy, source) in copies {
            analysis[copy] = analysis[source].clone();
            if let Some(identity) = graph.producer(copy) {
                analysis.classify_node(&graph, functions, identity);
            }
        }
        subgraph_inputs.localize_constants(&mut graph, &mut analysis);
        graph.rename_repeated_nodes();
        let corrections = declarations::update_declarations(
            &mut graph,
            &analysis,
            self.evaluator.options.has_fixed_dims(),
        );
        if let Some(first) = corrections.first() {
            let suffix = dlferry_graph::errors::format_more_suffix(corrections.len() - 1);
            self.report.add_warning(format!("a declared shape was corrected: {first}{suffix}"));
        }

        let is_allowed = |node: NodeId| {
            let result = graph[node].output(0).map(|output| &analysis[output]);
            analysis[node].operator.kind != Kind::Identity
                || result.is_none_or(|result| ops::has_identity(graph.opset, result))
        };
        graph
            .verify(is_allowed)
            .map_err(|error| error.context("the folded model would be invalid"))?;
        // A fusion sets attributes, such as `pads`, that only the kernel validates.
        self.status.has_original_kernels = self.report.fused.is_empty()
            && functions.protos.is_empty()
            && self.kernels.covers_graph(&graph, &analysis);
        let opset = graph.opset;
        graph.restore_subgraph_names(|value| ops::has_identity(opset, &analysis[value]));
        Ok(graph.export())
    }

    /// Returns whether the executor rejects a trivial model in `opset`, and if so adds a warning to
    /// the report.
    fn is_opset_rejected(&mut self, opset: i64) -> Result<bool> {
        if opset <= BASELINE_OPSET {
            return Ok(false);
        }
        if let Some(&cached) = self.probed_opsets.get(&opset) {
            return Ok(cached);
        }
        let is_rejected = match evaluate::probe_opset(self.evaluator.executor, opset) {
            Err(error) if is_fatal(&error) => return Err(error),
            Err(_) => evaluate::probe_opset(self.evaluator.executor, BASELINE_OPSET).is_ok(),
            Ok(()) => false,
        };
        if is_rejected {
            self.report.add_warning(format!(
                "opset {opset} is too new for the runtime, so nodes that must be run were not folded"
            ));
        }
        self.probed_opsets.insert(opset, is_rejected);
        Ok(is_rejected)
    }
}

/// Returns the bytes by which `graph` may still grow, or `None` if there is no limit.
fn get_remaining_bytes(max_bytes: Option<i128>, graph: &Graph) -> Option<i128> {
    max_bytes.map(|max_bytes| max_bytes - graph.count_live_bytes())
}

fn remove_dead_nodes(folding: &mut Folding) {
    let Folding { graph, analysis, constants } = folding;
    let mut liveness = dce::compute_liveness(graph, analysis, &constants.kept_nodes);
    let anchors = constants.float16.find_dead_anchors(graph, &liveness);
    if !anchors.is_empty() {
        liveness = dce::compute_liveness(graph, analysis, &(&anchors | &constants.kept_nodes));
    }
    for anchor in anchors {
        constants[anchor].skip_reason = Some(Reason::Precision);
    }
    graph.remove_dead_nodes(liveness);
    constants.evict_unused_results(graph);
}
