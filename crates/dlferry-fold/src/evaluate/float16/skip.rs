//! Skips the constant nodes whose results cannot be stored without moving a rounding point.

use dlferry_graph::graph::{GraphKind, NodeId, ROOT, ValueId};
use foldhash::HashMap;

use crate::{Reason, evaluate::Folding};

/// The nodes that are assumed to remain in the model.
#[derive(Clone, Copy)]
pub enum RetainedNodes {
    /// The non-constant nodes.
    NotConstant,
    /// The non-constant nodes, and the constant nodes that the last plan skipped.
    NotConstantOrSkipped,
    All,
}

/// Skips each constant node whose bound result a retained node consumes, and all nodes downstream
/// of it. Returns whether any node was skipped.
pub fn skip_unrounded_nodes(folding: &mut Folding, retained: RetainedNodes) -> bool {
    let Folding { graph, constants, .. } = folding;
    if !constants.float16.is_enabled {
        return false;
    }
    let mut constant_consumers = HashMap::<ValueId, Vec<NodeId>>::default();
    // The values that a retained node or the function's caller consumes.
    let mut live_values = Vec::new();
    if graph.kind == GraphKind::Function {
        live_values.extend(graph.iter_outputs(ROOT));
    }
    for node in graph.list_ordered_nodes() {
        let state = &constants[node];
        let is_retained = match retained {
            RetainedNodes::NotConstant => !state.is_constant,
            RetainedNodes::NotConstantOrSkipped => {
                !state.is_constant || state.skip_reason.is_some()
            }
            RetainedNodes::All => true,
        };
        if is_retained {
            live_values.extend(graph[node].inputs());
        }
        if state.is_constant {
            for input in graph[node].inputs() {
                constant_consumers.entry(input).or_default().push(node);
            }
        }
    }

    let mut has_skipped_any = false;
    while let Some(value) = live_values.pop() {
        let Some(producer) = graph.producer(value) else { continue };
        if !constants.float16.is_bound(value) || !constants[producer].is_constant {
            continue;
        }
        has_skipped_any = true;
        constants[producer].skip_reason = Some(Reason::Precision);
        let mut to_skip = vec![producer];
        while let Some(node) = to_skip.pop() {
            if !constants[node].is_constant {
                continue;
            }
            constants[node].is_constant = false;
            live_values.extend(graph[node].inputs());
            let consumers =
                graph[node].outputs().filter_map(|output| constant_consumers.get(&output));
            to_skip.extend(consumers.flatten());
        }
    }
    has_skipped_any
}
