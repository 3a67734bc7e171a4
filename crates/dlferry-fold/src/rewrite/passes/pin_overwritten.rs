//! Finds the values that a kernel modifies in place, as a BatchNormalization in training mode does
//! with its inputs. Such a value is not constant, and must not be merged with another value.

use dlferry_graph::{
    graph::{Graph, GraphKind, ROOT, Table, ValueId},
    infer::{Analysis, Functions},
    ops::Purity,
};

pub fn find_overwritten_values(
    graph: &Graph,
    analysis: &Analysis,
    functions: &Functions<'_>,
) -> Vec<ValueId> {
    let nodes = graph.list_ordered_nodes();
    let mut pending: Vec<ValueId> = Vec::new();
    // The caller of a function may overwrite its results.
    if graph.kind == GraphKind::Function && functions.has_input_writer() {
        pending.extend(graph.iter_outputs(ROOT));
    }
    for &node in &nodes {
        if let Purity::Overwrites(first_index) = analysis[node].purity {
            pending.extend(graph[node].inputs.iter().skip(first_index.into()).flatten());
        }
    }
    if pending.is_empty() {
        return pending;
    }
    // A loop's body aliases the memory of the loop's inputs.
    for &node in nodes.iter().filter(|&&node| !graph[node].subgraphs.is_empty()) {
        pending.extend(graph[node].inputs().filter(|&input| !analysis[input].is_integer()));
    }
    // Upstream values are included, since the output of a node such as Reshape aliases its input.
    let mut is_visited = Table::<ValueId, bool>::default();
    let mut overwritten = Vec::new();
    while let Some(value) = pending.pop() {
        if is_visited[value] {
            continue;
        }
        is_visited[value] = true;
        overwritten.push(value);
        if let Some(producer) = graph.producer(value) {
            pending.extend(graph[producer].inputs());
            pending.extend(graph[producer].subgraphs.iter().flat_map(|&s| graph.iter_outputs(s)));
        }
    }
    overwritten
}
