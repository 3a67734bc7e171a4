//! Reports why each node with only constant inputs was not folded, and each node at which an edit
//! was rejected because it may move a float16 rounding point.

use dlferry_graph::{
    graph::{NodeId, Origin, ROOT, Table, ValueId},
    ops::{Kind, Purity},
    protos::NodeExt,
};

use crate::{
    LeftNode, Reason,
    evaluate::{Failure, Folding, LoopStatus},
    report::format_size,
};

pub fn list_unfolded_nodes(folding: &Folding) -> Vec<LeftNode> {
    let Folding { graph, analysis, .. } = folding;
    let mut is_unfolded = Table::<NodeId, bool>::default();
    let mut unfolded = Vec::new();
    let mut is_overridable = Table::<ValueId, bool>::default();
    for &input in graph[ROOT].inputs.iter().filter(|&&input| !graph[input].is_pinned) {
        is_overridable[input] = matches!(graph[input].origin, Origin::Initializer(_));
    }
    for node in graph.list_ordered_nodes() {
        let is_constant = |value: ValueId| match graph[value].origin {
            Origin::Node(producer) => is_unfolded[producer],
            Origin::Constant(_) | Origin::Sparse(_) => true,
            Origin::Input | Origin::Initializer(_) => is_overridable[value],
        };
        let has_constant_inputs =
            graph[node].inputs().all(is_constant) && analysis[node].operator.kind != Kind::Constant;
        if !has_constant_inputs && folding.constants[node].skip_reason != Some(Reason::Precision) {
            continue;
        }
        // The consumers of this node count as constant only if the node is deterministic.
        is_unfolded[node] = has_constant_inputs
            && (analysis[node].purity.is_repeatable()
                || folding.constants[node].loop_status == LoopStatus::Runnable);
        let Failure { reason, detail } =
            if has_constant_inputs && graph[node].inputs().any(|input| is_overridable[input]) {
                Failure { reason: Reason::Overridable, detail: String::new() }
            } else {
                get_skip_reason(folding, node)
            };
        let op_type = graph[node].proto.format_qualified_op();
        unfolded.push(LeftNode::new(graph.get_label(node).to_string(), op_type, reason, &detail));
    }
    unfolded
}

fn get_skip_reason(folding: &Folding, id: NodeId) -> Failure {
    let Folding { graph, analysis, constants } = folding;
    let node = &graph[id];
    let without_detail = |reason| Failure { reason, detail: String::new() };
    let unsupported = |detail: &str| Failure { reason: Reason::Unsupported, detail: detail.into() };
    if let Some(failure) = &constants[id].failure {
        return (**failure).clone();
    }
    if constants[id].skip_reason == Some(Reason::Precision) {
        return without_detail(Reason::Precision);
    }
    match analysis[id].purity {
        Purity::Random => return without_detail(Reason::Random),
        Purity::Dequantizes => return without_detail(Reason::Quantized),
        Purity::NotRun => return unsupported("the operator is pure, but a fold does not run it"),
        Purity::ControlFlow => match constants[id].loop_status {
            LoopStatus::Runnable => {}
            LoopStatus::Rejected(Reason::Unsupported) => {
                return unsupported("the loop body contains an operator that a fold does not run");
            }
            LoopStatus::Rejected(reason) => return without_detail(reason),
            LoopStatus::NotConstant => {
                return unsupported("only the nodes in the subgraphs are folded");
            }
        },
        Purity::Overwrites(_) => return unsupported("the node modifies its inputs in place"),
        Purity::Unknown if analysis[id].callee.is_some() => {
            return unsupported(
                "the called function contains a weight, or an operator that is not known to be pure",
            );
        }
        Purity::Unknown => return unsupported("the operator is not known to be pure"),
        Purity::Pure => {}
    }
    if node.proto.has_reference() {
        return unsupported("an attribute comes from the function's caller");
    }
    if node.inputs().any(|input| matches!(graph[input].origin, Origin::Sparse(_))) {
        return unsupported(
            "an input is a sparse initializer, which a fold does not convert to a dense tensor",
        );
    }
    match constants[id].skip_reason {
        Some(Reason::Unsupported) => unsupported("only tensors can be stored in a model"),
        Some(reason) => {
            let bytes = node.outputs().map(|output| folding.estimate_stored_bytes(output));
            Failure { reason, detail: format_size(bytes.fold(0, u64::saturating_add)) }
        }
        None => without_detail(Reason::Upstream),
    }
}
