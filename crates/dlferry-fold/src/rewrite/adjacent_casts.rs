//! Detects edits that would make two Casts adjacent, where ONNX Runtime would then change a value.
//!
//! ONNX Runtime removes a Cast whose consumers are all Casts, even with optimization disabled.
//! Without a Cast to float64 and back, a signaling NaN stays signaling. Without a Cast from a float
//! to a wide integer, a Cast to a narrower integer no longer wraps around.

use dlferry_graph::{
    facts::data_type,
    graph::{Edit, Graph, GraphKind, NodeId, Operand, Origin, ROOT, Table, ValueId},
    infer::Analysis,
    ops::Arithmetic,
};

pub struct AdjacentCasts {
    /// True for each value that a Cast consumes, or would after branches and functions are inlined.
    feeds_cast: Table<ValueId, bool>,
}

impl AdjacentCasts {
    pub fn new(graph: &Graph, analysis: &Analysis) -> Self {
        let mut feeds_cast = Table::<ValueId, bool>::default();
        for output in graph.iter_outputs(ROOT) {
            feeds_cast[output] = graph.kind == GraphKind::Function;
        }
        let mut scopes = vec![ROOT];
        while let Some(scope) = scopes.pop() {
            for node in graph.iter_nodes_rev(scope) {
                if may_cast(analysis, node) {
                    graph[node].inputs().for_each(|input| feeds_cast[input] = true);
                }
                for &subgraph in &graph[node].subgraphs {
                    scopes.push(subgraph);
                    for (result, output) in graph.iter_outputs(subgraph).zip(&graph[node].outputs) {
                        feeds_cast[result] |= output.is_some_and(|output| feeds_cast[output]);
                    }
                }
            }
        }
        Self { feeds_cast }
    }

    /// Returns whether `edit` at `node` would make a Cast consume the output of a
    /// [significant](is_significant_cast) Cast.
    pub fn is_created_by_edit(
        &self,
        graph: &Graph,
        analysis: &Analysis,
        node: NodeId,
        edit: &Edit,
    ) -> bool {
        let is_significant =
            |value| is_significant_cast(graph, analysis, graph.resolve_alias(value));
        match *edit {
            Edit::Replace { old, new: Operand::Value(new) } => {
                self.feeds_cast[old] && !may_cast(analysis, node) && is_significant(new)
            }
            Edit::Inline(branch) => {
                let casts = graph.iter_nodes(branch).filter(|&inner| may_cast(analysis, inner));
                let mut inputs = casts.flat_map(|cast| graph[cast].inputs());
                inputs.any(|input| graph[input].scope != branch && is_significant(input))
            }
            _ => false,
        }
    }
}

/// Returns whether `node` is a Cast or a function call, whose body may begin or end with a Cast.
pub fn may_cast(analysis: &Analysis, node: NodeId) -> bool {
    analysis[node].operator.arithmetic == Arithmetic::Cast || analysis[node].callee.is_some()
}

/// Returns whether `value` may be the output of a Cast from a float to float64 or to an integer.
pub fn is_significant_cast(graph: &Graph, analysis: &Analysis, value: ValueId) -> bool {
    let may_be_float =
        |v: ValueId| analysis[v].is_float() || analysis[v].dtype == data_type::UNDEFINED;
    let may_come_from_float = match graph[value].origin {
        Origin::Node(node) if analysis[node].callee.is_some() => true,
        Origin::Node(node) => {
            may_cast(analysis, node) && graph[node].input(0).is_some_and(may_be_float)
        }
        Origin::Input => graph.kind == GraphKind::Function,
        _ => false,
    };
    let has_other_dtype = matches!(
        analysis[value].dtype,
        data_type::FLOAT | data_type::FLOAT16 | data_type::BFLOAT16 | data_type::BOOL
    );
    may_come_from_float && !has_other_dtype
}
