//! Preserves the points at which ONNX Runtime rounds to float16.
//!
//! On the CPU, ONNX Runtime *promotes* a node that has no float16 kernel: it casts the inputs to
//! float32 and the outputs back. It also promotes a node that has such a kernel, if all of its
//! adjacent float16 nodes are promoted. It then cancels adjacent Casts, its own and the model's, so
//! a value may pass from one node to the next unrounded. The rounding of a value therefore depends
//! on the operators of the adjacent nodes, even on a Shape node whose result is unused.
//!
//! [`constraints`] derives these constraints from the imported graph:
//!
//! | term | constraint |
//! |---|---|
//! | a *frozen* value | no rewrite replaces it, or adds or removes a consumer |
//! | a *bound* value | it is frozen, and is never stored for a consumer or passed between batches |
//! | an *anchor* | this consumer of a bound value is retained while the producer is, even if dead |
//!
//! [`edits`] applies them to rewrites, [`skip`] to the plan, and this file to dead code
//! elimination and to batches.

mod constraints;
mod detect;
mod edits;
mod skip;

pub use detect::uses_float16;
use dlferry_graph::graph::{Graph, GraphKind, Liveness, NodeId, Origin, ROOT, Table, ValueId};
use foldhash::{HashMap, HashSet};
pub(super) use skip::{RetainedNodes, skip_unrounded_nodes};

#[derive(Clone, Copy, Default)]
struct ValueConstraints {
    is_frozen: bool,
    is_bound: bool,
    /// True if a Shape node is an anchor. A batch substitutes a Shape node of its own.
    has_shape_anchor: bool,
    /// A hash of the consumers on which rounding depends. Two equal nodes round identically if
    /// their outputs have equal signatures.
    signature: u64,
}

/// The constraints on one graph. The default has none.
#[derive(Default)]
pub struct Float16 {
    is_enabled: bool,
    values: Table<ValueId, ValueConstraints>,
    /// The anchors of each value, other than a Shape node in its scope.
    anchors: HashMap<ValueId, Vec<NodeId>>,
    /// The values of which each node is an anchor.
    anchored_values: HashMap<NodeId, Vec<ValueId>>,
}

impl Float16 {
    pub fn is_bound(&self, value: ValueId) -> bool {
        self.values[value].is_bound
    }

    pub(super) fn is_frozen(&self, value: ValueId) -> bool {
        self.values[value].is_frozen
    }

    pub(super) fn has_shape_anchor(&self, value: ValueId) -> bool {
        self.values[value].has_shape_anchor
    }

    /// Returns the anchors that are dead according to `liveness`, but on which the rounding of a
    /// live or retained producer depends.
    pub fn find_dead_anchors(&self, graph: &Graph, liveness: &Liveness) -> HashSet<NodeId> {
        let mut dead_anchors = HashSet::default();
        if self.anchored_values.is_empty() {
            return dead_anchors;
        }
        let is_live = |node: NodeId| graph[node].outputs().any(|value| liveness.uses[value] > 0);
        for node in graph.list_ordered_nodes().into_iter().filter(|&node| !is_live(node)) {
            let needs_anchor = |&value: &ValueId| match graph.producer(graph.resolve_alias(value)) {
                Some(producer) => is_live(producer) || dead_anchors.contains(&producer),
                None => is_parameter(graph, value),
            };
            if self.anchored_values.get(&node).is_some_and(|values| values.iter().any(needs_anchor))
            {
                dead_anchors.insert(node);
            }
        }
        dead_anchors
    }

    /// Returns whether `node` produces or consumes a bound value.
    pub(super) fn has_bound_value(&self, graph: &Graph, node: NodeId) -> bool {
        graph[node].inputs().chain(graph[node].outputs()).any(|value| self.is_bound(value))
    }

    /// Returns whether a batch of `nodes` rounds as the model does. The batch must contain the
    /// producer and the anchors of each bound value, and may return such a value only if the model
    /// does.
    pub(super) fn is_self_contained(
        &self,
        graph: &Graph,
        nodes: &[NodeId],
        requested: &HashSet<ValueId>,
    ) -> bool {
        if !nodes.iter().any(|&node| self.has_bound_value(graph, node)) {
            return true;
        }
        let members: HashSet<NodeId> = nodes.iter().copied().collect();
        nodes.iter().map(|&node| &graph[node]).all(|node| {
            let has_producer = |input: ValueId| {
                let producer = graph.producer(input);
                producer.is_some_and(|id| members.contains(&id) && graph[id].scope == node.scope)
            };
            let has_consumers = |output: ValueId| {
                let has_same_role = match graph[output].is_output {
                    true => graph.kind != GraphKind::Function,
                    false => !requested.contains(&output),
                };
                let mut anchors = self.anchors.get(&output).into_iter().flatten();
                has_same_role && anchors.all(|anchor| members.contains(anchor))
            };
            node.inputs().filter(|&input| self.is_bound(input)).all(has_producer)
                && node.outputs().filter(|&output| self.is_bound(output)).all(has_consumers)
        })
    }
}

/// Returns whether `value` is an input of a function. ONNX Runtime inlines functions, so such a
/// value may have any producer.
fn is_parameter(graph: &Graph, value: ValueId) -> bool {
    let definition = &graph[value];
    graph.kind == GraphKind::Function
        && definition.scope == ROOT
        && matches!(definition.origin, Origin::Input)
}
