//! Loads the folded model in the executor, without its weights, and repairs a rejected model.
//!
//! A runtime infers shapes at load time, and rejects a model whose shapes are inconsistent. Folding
//! exposes more shapes, including those in a branch that never runs with these dimensions, and
//! those on which the runtime's inference and its kernel disagree. The inputs of such a node are
//! routed through a [barrier](super::barrier).
//!
//! A node outside any branch gets a barrier only if a run of the original proves that it is valid.

use std::collections::BTreeSet;

use dlferry_bridge::{Error, Result, bail};
use dlferry_codec::{
    Model,
    internal::{edit_nested_nodes, iter_subgraphs},
    proto::{NodeProto, TensorProto, Text},
};
use dlferry_graph::{
    errors::{format_more_suffix, format_unrunnable_node, is_fatal},
    facts::data_type,
    protos::{NodeExt, escape_control_chars, get_label},
};
use foldhash::{HashMap, HashSet};

use super::{
    barrier::{self, InputIndex},
    inputs::Inputs,
    runner::Runnable,
    stripped_model::StrippedModel,
};
use crate::{Executor, FoldOptions, Report, Stage, evaluate::uses_float16};

/// Maximum number of barriers. The search fails if the model is still rejected with this many.
const MAX_BARRIERS: usize = 512;
/// Prefix of the name that each node gets during the search. The index that follows identifies the
/// node in the executor's error message, whatever that message's format.
const MARKER: &str = "dlferry_node_";

/// Returns the minimum size at which `tensor` is stripped from the loaded model. Inference may read
/// the elements of an integer tensor, but needs only the shape of any other weight.
fn get_min_weight_bytes(tensor: &TensorProto) -> usize {
    if matches!(tensor.data_type, Some(data_type::INT64 | data_type::INT32)) {
        16 << 10
    } else {
        256
    }
}

/// The part of a model that the executor checks.
#[derive(Clone, Copy)]
pub enum LoadDepth {
    /// Only the shapes, with [`Executor::check_shapes`].
    Shapes,
    /// The shapes and the kernels, with [`Executor::load`].
    Kernels,
}

/// Returns the error with which `executor` rejects `model`, if any. A fatal error is propagated.
pub fn get_load_error(
    model: &Model,
    depth: LoadDepth,
    executor: &dyn Executor,
) -> Result<Option<Error>> {
    let stripped = StrippedModel::new(model, get_min_weight_bytes).model.to_bytes();
    let result = stripped.and_then(|bytes| match depth {
        LoadDepth::Shapes => executor.check_shapes(&bytes),
        LoadDepth::Kernels => executor.load(&bytes),
    });
    match result {
        Err(error) if is_fatal(&error) => Err(error),
        result => Ok(result.err()),
    }
}

/// Repairs `folded` so that it loads, if `original` loads. Returns an error if no repair is found.
pub fn ensure_loadable(
    original: &Model,
    folded: &mut Model,
    depth: LoadDepth,
    executor: &dyn Executor,
    options: &FoldOptions,
    report: &mut Report,
) -> Result<()> {
    let Some(cause) = get_load_error(folded, depth, executor)? else { return Ok(()) };
    if get_load_error(original, LoadDepth::Kernels, executor)?.is_some() {
        return Ok(());
    }
    let mut search = BarrierSearch::new(folded, executor, options);
    let mut is_repaired = search.find_barriers(SearchScope::SubgraphsOnly)?;
    if !is_repaired {
        search.barriers.clear();
        is_repaired = search.find_barriers(SearchScope::AllNodes)?;
        let mut node_indices = search.barriers.iter().map(|&(node_index, _)| node_index);
        if let Some(node_index) =
            node_indices.find(|node_index| search.main_graph_nodes.contains(node_index))
            && !(is_repaired && can_run_original(original, folded, executor, options)?)
        {
            let node = search.nodes[node_index];
            let has_fixed_dims = options.has_fixed_dims();
            return Err(cause.context(format_unrunnable_node(
                node,
                &get_label(node),
                has_fixed_dims,
            )));
        }
    }
    if !is_repaired {
        return Err(cause.context(match options.has_fixed_dims() {
            false => "the runtime would reject the folded model",
            true => "the fixed dimensions are invalid for the model",
        }));
    }

    let mut node_indices: Vec<usize> =
        search.barriers.iter().map(|&(node_index, _)| node_index).collect();
    node_indices.dedup();
    let Some(&first) = node_indices.first() else { return Ok(()) };
    let node = search.nodes[first];
    let problem = format!(
        "the runtime rejects {} {:?}{} once its input shapes are known, as in a branch that cannot run with them",
        escape_control_chars(&node.format_qualified_op()),
        get_label(node),
        format_more_suffix(node_indices.len() - 1),
    );
    if options.preserves_rounding() && uses_float16(folded.proto()) {
        bail!(
            Unsupported,
            "{problem}: a Loop that hides the input shape may move a float16 rounding point, so the fold needs \
             round_float16 (--round-float16)"
        );
    }
    report.add_warning(format!(
        "{problem}: a Loop of zero iterations now hides the shape of the node's input"
    ));
    let barriers = search.barriers;
    barrier::insert_barriers(folded, &barriers)
}

/// Returns whether `original` completes a run on generated inputs with the fixed dimensions of
/// `folded`.
fn can_run_original(
    original: &Model,
    folded: &Model,
    executor: &dyn Executor,
    options: &FoldOptions,
) -> Result<bool> {
    let inputs = Inputs::new(original, folded, &options.check, options.memory_limit)?;
    let mut strategies = inputs.list_strategies();
    match Runnable::new(original)?.run_with_accepted_inputs(
        executor,
        &inputs,
        &mut strategies,
        0,
        "the original model",
    ) {
        Err(error) if is_fatal(&error) => Err(error),
        result => Ok(result.is_ok()),
    }
}

/// The nodes whose inputs may get a barrier.
#[derive(Clone, Copy, PartialEq)]
enum SearchScope {
    AllNodes,
    SubgraphsOnly,
}

/// Searches for a small set of barriers with which the model loads.
struct BarrierSearch<'a> {
    executor: &'a dyn Executor,
    options: &'a FoldOptions,
    /// The model with each node renamed to [`MARKER`] and its index.
    marked: Model,
    /// The nodes of the main graph and its subgraphs, in file order.
    nodes: Vec<&'a NodeProto>,
    /// The indices of the nodes that are directly in the main graph.
    main_graph_nodes: HashSet<usize>,
    initializers: HashMap<&'a Text, &'a TensorProto>,
    barriers: BTreeSet<InputIndex>,
}

impl<'a> BarrierSearch<'a> {
    fn new(model: &'a Model, executor: &'a dyn Executor, options: &'a FoldOptions) -> Self {
        let main = model.proto().graph.as_deref();
        let mut nodes = Vec::new();
        let mut main_graph_nodes = HashSet::default();
        for node in main.iter().flat_map(|graph| &graph.node) {
            main_graph_nodes.insert(nodes.len());
            list_nodes(std::slice::from_ref(node), &mut nodes);
        }
        let graphs = main.into_iter().chain(nodes.iter().flat_map(|node| iter_subgraphs(node)));
        let tensors = graphs.flat_map(|graph| &graph.initializer);
        let initializers =
            tensors.filter_map(|tensor| Some((tensor.name.as_ref()?, tensor))).collect();

        let mut marked = model.clone();
        let mut node_indices = 0..;
        edit_nested_nodes(
            &mut marked.proto_mut().graph.get_or_insert_default().node,
            &mut |node| {
                node.name =
                    node_indices.next().map(|node_index| format!("{MARKER}{node_index}_").into());
            },
        );
        Self {
            executor,
            options,
            marked,
            nodes,
            main_graph_nodes,
            initializers,
            barriers: BTreeSet::new(),
        }
    }

    /// Adds one barrier for each load error. Returns whether the model finally loads.
    fn find_barriers(&mut self, scope: SearchScope) -> Result<bool> {
        let is_in_scope = |search: &Self, node_index| {
            scope == SearchScope::AllNodes || !search.main_graph_nodes.contains(&node_index)
        };
        while let Some(error) = self.try_load_with_barriers([])? {
            let failed_node =
                parse_node_index(&error).filter(|&node_index| node_index < self.nodes.len());
            // An error that names a node with subgraphs may be caused by any node inside them.
            let failed_node = failed_node
                .filter(|&node_index| iter_subgraphs(self.nodes[node_index]).next().is_none());
            let candidates: Vec<InputIndex> = match failed_node {
                Some(node_index) if !is_in_scope(self, node_index) => return Ok(false),
                Some(node_index) => self.list_candidate_inputs(node_index),
                None => {
                    let node_indices =
                        (0..self.nodes.len()).filter(|&node_index| is_in_scope(self, node_index));
                    self.find_shortest_suffix(
                        node_indices
                            .flat_map(|node_index| self.list_candidate_inputs(node_index))
                            .collect(),
                    )?
                }
            };
            let Some(&input) = candidates.first() else { return Ok(false) };
            if self.barriers.len() >= MAX_BARRIERS {
                return Ok(false);
            }
            self.barriers.insert(input);
        }
        Ok(true)
    }

    /// Returns the load error of the model with the current barriers and `extra_barriers`.
    fn try_load_with_barriers(
        &self,
        extra_barriers: impl IntoIterator<Item = InputIndex>,
    ) -> Result<Option<Error>> {
        self.options.report_progress(Stage::Checking, self.barriers.len(), MAX_BARRIERS)?;
        let mut model = self.marked.clone();
        barrier::insert_barriers(
            &mut model,
            &self.barriers.iter().copied().chain(extra_barriers).collect(),
        )?;
        get_load_error(&model, LoadDepth::Kernels, self.executor)
    }

    /// Returns the inputs of node `node_index` that can get a barrier. Initializers come last,
    /// since a kernel may prepack them. An empty initializer may mean an omitted input, and is
    /// excluded.
    fn list_candidate_inputs(&self, node_index: usize) -> Vec<InputIndex> {
        let inputs = &self.nodes[node_index].input;
        let get_initializer = |input_index: usize| self.initializers.get(&inputs[input_index]);
        let mut candidates: Vec<InputIndex> =
            (0..inputs.len()).map(|input_index| (node_index, input_index)).collect();
        candidates.retain(|input @ &(_, input_index)| {
            !inputs[input_index].is_empty()
                && !self.barriers.contains(input)
                && get_initializer(input_index).is_none_or(|tensor| !tensor.dims.contains(&0))
        });
        candidates.sort_by_key(|&(_, input_index)| get_initializer(input_index).is_some());
        candidates
    }

    /// Bisects for the shortest suffix of `inputs` whose barriers make the model load, for an error
    /// that names no node. The first element of that suffix needs a barrier. Returns an empty list
    /// if barriers on all `inputs` are not sufficient.
    fn find_shortest_suffix(&self, mut inputs: Vec<InputIndex>) -> Result<Vec<InputIndex>> {
        if self.try_load_with_barriers(inputs.iter().copied())?.is_some() {
            return Ok(Vec::new());
        }
        let mut sufficient = 0;
        let mut insufficient = inputs.len();
        while sufficient + 1 < insufficient {
            let middle = sufficient.midpoint(insufficient);
            match self.try_load_with_barriers(inputs[middle..].iter().copied())? {
                None => sufficient = middle,
                Some(_) => insufficient = middle,
            }
        }
        Ok(inputs.split_off(sufficient))
    }
}

/// Appends each of `nodes` to `list`, followed by the nodes of its subgraphs.
fn list_nodes<'n>(nodes: &'n [NodeProto], list: &mut Vec<&'n NodeProto>) {
    for node in nodes {
        list.push(node);
        for graph in iter_subgraphs(node) {
            list_nodes(&graph.node, list);
        }
    }
}

/// Returns the index of the last marked node in the message of `error`, which is the innermost.
fn parse_node_index(error: &Error) -> Option<usize> {
    let message = error.to_string();
    let (_, after_marker) = message.rsplit_once(MARKER)?;
    let (node_index, _) = after_marker.split_once('_')?;
    node_index.parse().ok()
}
