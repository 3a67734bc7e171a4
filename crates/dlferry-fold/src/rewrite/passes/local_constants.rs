//! Keeps the constants that determine shapes in the subgraph that uses them.
//!
//! onnx's shape inference reads a constant's elements only in the graph that defines it. If merging
//! equal constants has moved one to an outer graph, onnx would infer less than it did for the
//! original, and its full checker may then reject the model.

use dlferry_graph::{
    graph::{Edit, Graph, GraphKind, NodeId, Operand, ROOT, Table, ValueId},
    infer::Analysis,
    protos::NodeExt,
};
use foldhash::HashMap;

/// The inputs of each node in a subgraph, when the graph was imported.
pub struct SubgraphInputs(HashMap<(NodeId, usize), OriginalInput>);

#[derive(Clone, Copy)]
struct OriginalInput {
    value: ValueId,
    /// Whether onnx could read its elements, as a constant of the node's own graph.
    is_readable: bool,
}

impl SubgraphInputs {
    pub fn from_graph(graph: &Graph) -> Self {
        let describe = |(node, index, value): (NodeId, usize, ValueId)| {
            let is_readable =
                graph.constant(value).is_some() && graph[value].scope == graph[node].scope;
            ((node, index), OriginalInput { value, is_readable })
        };
        Self(list_subgraph_inputs(graph).into_iter().map(describe).collect())
    }

    /// Copies into each subgraph the outer constants that inference may read, except
    /// those that it could not read in the original either.
    pub fn localize_constants(&self, graph: &mut Graph, analysis: &mut Analysis) {
        // Such a subgraph can have neither an initializer nor a Constant node of integers.
        if graph.kind == GraphKind::ModelWithListedInitializers && graph.opset < 9 {
            return;
        }
        let mut inputs = list_subgraph_inputs(graph);
        inputs.retain(|&(node, index, value)| {
            graph.constant(value).is_some()
                && graph[value].scope != graph[node].scope
                && may_determine_shape(graph, analysis, node, index, value)
                && !self.0.get(&(node, index)).is_some_and(|original| {
                    !original.is_readable && graph.resolve_alias(original.value) == value
                })
        });
        let mut use_counts = Table::<ValueId, usize>::default();
        inputs.iter().for_each(|&(.., value)| use_counts[value] += 1);
        let mut copies = HashMap::default();
        for (node, index, value) in inputs {
            let scope = graph[node].scope;
            let copy = *copies.entry((scope, value)).or_insert_with(|| {
                // The first subgraph takes the constant itself if no other use remains.
                if std::mem::take(&mut use_counts[value]) == graph[value].uses {
                    return value;
                }
                let original = self.0.get(&(node, index)).map(|original| original.value);
                let original = original.filter(|&original| {
                    let is_merged = original != value && graph.resolve_alias(original) == value;
                    is_merged && graph.constant(original).is_some() && !graph[original].is_output
                });
                if let Some(original) = original {
                    graph[original].alias = None;
                    return original;
                }
                let Some(tensor) = graph.constant(value).cloned() else { return value };
                let edit = Edit::SetInput(index, Operand::Constant(tensor.into()));
                graph.apply_edit(node, edit).constants[0]
            });
            graph[copy].scope = scope;
            graph[node].inputs[index] = Some(copy);
            analysis[copy] = analysis[value].clone();
        }
    }
}

/// Lists `(node, input index, value)` for each input of each node in a subgraph.
fn list_subgraph_inputs(graph: &Graph) -> Vec<(NodeId, usize, ValueId)> {
    let scopes = graph.list_live_scopes().into_iter().filter(|&scope| scope != ROOT);
    let list_inputs = |node: NodeId| {
        let inputs = graph[node].inputs.iter().enumerate();
        inputs.filter_map(move |(index, input)| Some((node, index, (*input)?)))
    };
    scopes.flat_map(|scope| graph.iter_nodes(scope)).flat_map(list_inputs).collect()
}

/// Returns whether onnx's inference may read the elements of `value`, the input `index` of `node`.
fn may_determine_shape(
    graph: &Graph,
    analysis: &Analysis,
    node: NodeId,
    index: usize,
    value: ValueId,
) -> bool {
    let operator = &analysis[node].operator;
    // An operator with several inputs takes its data first, unless it generates a tensor.
    let is_data = index == 0 && graph[node].inputs.len() > 1 && !operator.shape_depends_on_floats;
    let reads_no_elements = operator.is_elementwise
        || matches!(graph[node].proto.op(), "Concat" | "Gather")
        || !graph[node].subgraphs.is_empty();
    analysis[value].is_trackable()
        && (analysis[value].is_integer() || operator.shape_depends_on_floats)
        && !(is_data || reads_no_elements || graph[value].is_pinned)
}
