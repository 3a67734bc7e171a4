//! Rewrites the constructs for which ONNX Runtime returns uninitialized memory: a bool weight with
//! a byte above 1, and a subgraph that lists an output twice or returns one of its inputs. Only the
//! copy of the model that ONNX Runtime receives is changed.

use std::{cell::LazyCell, collections::HashSet};

use dlferry_bridge::{Result, internal::Size};
use dlferry_codec::{
    Model,
    internal::{
        edit_all_nodes, get_standard_op, iter_all_nodes, iter_nested_nodes, iter_subgraphs,
        iter_subgraphs_mut, map_payload,
    },
    proto::{GraphProto, ModelProto, NodeProto, TensorProto, Text},
};

use crate::{
    SessionOptions,
    value::{bools, elements},
};

/// Returns `true` if `model` must be rewritten before ONNX Runtime loads it.
pub(super) fn needs_workaround(model: &Model) -> Result<bool> {
    for stored in model.tensors() {
        if let Some(tensor) = stored.proto().filter(|tensor| is_bool(tensor))
            && let Some(payload) = map_payload(model, tensor)?
        {
            // ONNX Runtime would read the length that the shape implies, past the validated bytes.
            let is_short =
                Size::from_shape(&tensor.dims, 8).is_ok_and(|size| payload.len() < size.len);
            if is_short || !bools::are_valid_bools(&payload) {
                return Ok(true);
            }
        }
    }
    let nodes = iter_all_nodes(model.proto()).filter(|node| shares_outputs_with_subgraph(node));
    Ok(nodes.flat_map(iter_subgraphs).any(|graph| !find_unwritten_outputs(graph).is_empty()))
}

/// Disables ONNX Runtime's constant folding if `model` has an If whose branch has a weight. Before
/// version 1.30, that pass reads freed memory when it inlines such a branch.
pub(super) fn avoid_inlining_weights(
    model: &ModelProto,
    options: &mut SessionOptions,
    minor_version: Option<u32>,
) {
    const KEY: &str = "optimization.disable_specified_optimizers";
    if minor_version.is_none_or(|minor| minor >= 30) {
        return;
    }
    // A weight below 128 bytes stays inline in its message, and is not affected.
    let is_weight = |tensor: &TensorProto| {
        Size::from_shape(&tensor.dims, 64).is_ok_and(|size| size.nbytes >= 128)
    };
    let has_weight = |branch: &GraphProto| {
        let nested = iter_nested_nodes(&branch.node).flat_map(iter_subgraphs);
        let initializers = nested.chain([branch]).flat_map(|graph| &graph.initializer);
        let attributes = iter_nested_nodes(&branch.node).flat_map(|node| &node.attribute);
        initializers.chain(attributes.filter_map(|attribute| attribute.t.as_deref())).any(is_weight)
    };
    if iter_all_nodes(model)
        .filter(|node| get_standard_op(node) == b"If")
        .flat_map(iter_subgraphs)
        .any(has_weight)
    {
        options.config.entry(KEY.into()).or_default().push_str(";ConstantFolding");
    }
}

/// Removes each unused initializer of `proto` whose external data is unreadable. ONNX Runtime
/// accepts such a model, since it never opens that data.
pub(super) fn remove_unused_missing_weights(proto: &mut ModelProto, model: &Model) {
    let used_names = LazyCell::new(|| collect_used_names(model.proto()));
    let Some(graph) = &mut proto.graph else { return };
    graph.initializer.retain(|tensor| {
        map_payload(model, tensor).is_ok()
            || tensor.name.as_ref().is_none_or(|name| used_names.contains(name))
    });
}

pub(super) fn collect_used_names(model: &ModelProto) -> HashSet<&Text> {
    let graphs =
        model.graph.as_deref().into_iter().chain(iter_all_nodes(model).flat_map(iter_subgraphs));
    let value_infos = graphs.flat_map(|graph| graph.input.iter().chain(&graph.output));
    let node_inputs = iter_all_nodes(model).flat_map(|node| &node.input);
    node_inputs.chain(value_infos.filter_map(|value_info| value_info.name.as_ref())).collect()
}

/// Normalizes each byte of an inline bool tensor to 0 or 1.
pub(super) fn normalize_bools(tensor: &mut TensorProto) {
    if is_bool(tensor)
        && let Some(payload) = tensor.raw_data.as_mut().filter(|raw| !bools::are_valid_bools(raw))
    {
        let mut normalized = payload.to_vec();
        bools::normalize_bools(&mut normalized);
        *payload = normalized.into();
    }
}

/// Inserts an Identity node for each subgraph output that no node would write.
pub(super) fn add_output_identities(model: &mut ModelProto) {
    let mut added_count = 0;
    edit_all_nodes(model, &mut |node| {
        if !shares_outputs_with_subgraph(node) {
            return;
        }
        for graph in iter_subgraphs_mut(node) {
            for index in find_unwritten_outputs(graph) {
                added_count += 1;
                let new_name = Text::from(format!("dlferry.output.{added_count}"));
                let old_name =
                    graph.output[index].name.replace(new_name.clone()).unwrap_or_default();
                graph.node.push(NodeProto::new("Identity", [old_name], [new_name]));
            }
        }
    });
}

fn is_bool(tensor: &TensorProto) -> bool {
    tensor.data_type == Some(elements::BOOL as i32)
}

/// Returns `true` for If and Scan, whose subgraphs write directly into the node's outputs. A Loop
/// copies its body's outputs instead.
fn shares_outputs_with_subgraph(node: &NodeProto) -> bool {
    matches!(get_standard_op(node), b"If" | b"Scan")
}

/// Returns the indices of the outputs that are an input of `graph`, or duplicate an earlier output.
fn find_unwritten_outputs(graph: &GraphProto) -> Vec<usize> {
    let mut seen: HashSet<_> = graph.input.iter().map(|input| &input.name).collect();
    (0..graph.output.len()).filter(|&index| !seen.insert(&graph.output[index].name)).collect()
}
