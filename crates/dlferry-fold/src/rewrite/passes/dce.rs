//! Dead code elimination: finds the nodes on which no graph output depends.
//!
//! The pass traverses each scope in reverse order and counts the uses of each value. A node is dead
//! if none of its outputs is used, unless it has a side effect or is in `retained`.

use dlferry_graph::{
    graph::{Graph, Liveness, NodeId, ROOT, ScopeId, Table},
    infer::Analysis,
    ops::Purity,
};
use foldhash::HashSet;

pub fn compute_liveness(
    graph: &Graph,
    analysis: &Analysis,
    retained: &HashSet<NodeId>,
) -> Liveness {
    let mut liveness = Liveness { dead: Vec::new(), uses: Table::with_len(graph.value_count()) };
    count_uses(graph, analysis, retained, ROOT, &mut liveness);
    liveness
}

fn count_uses(
    graph: &Graph,
    analysis: &Analysis,
    retained: &HashSet<NodeId>,
    scope: ScopeId,
    liveness: &mut Liveness,
) {
    for &value in graph[scope].outputs.iter().chain(&graph[scope].annotated) {
        liveness.uses[graph.resolve_alias(value)] += 1;
    }
    for node in graph.iter_nodes_rev(scope) {
        let is_used = |value| liveness.uses[value] > 0 && graph.producer(value) == Some(node);
        if !graph[node].outputs().any(is_used)
            && !has_side_effect(graph, analysis, node)
            && !retained.contains(&node)
        {
            liveness.dead.push(node);
            continue;
        }
        for input in graph[node].inputs() {
            liveness.uses[graph.resolve_alias(input)] += 1;
        }
        for &subgraph in &graph[node].subgraphs {
            count_uses(graph, analysis, retained, subgraph, liveness);
        }
    }
}

fn has_side_effect(graph: &Graph, analysis: &Analysis, node: NodeId) -> bool {
    match analysis[node].purity {
        Purity::Overwrites(_) => true,
        // A custom node without outputs exists only for its side effect.
        purity => graph[node].outputs.is_empty() && !purity.is_repeatable(),
    }
}
