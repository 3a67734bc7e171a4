//! Finds the tensors whose values ONNX's shape inference reads. Inference cannot read a data file,
//! so ONNX Runtime rejects a model in which one of them is external.

use std::collections::{HashMap, HashSet};

use super::nodes::{get_standard_op, iter_all_nodes, iter_subgraphs};
use crate::proto::{ModelProto, NodeProto, Text};

/// Returns the names of the values that inference reads, in any graph of `model`.
pub fn find_names_read_by_value(model: &ModelProto) -> HashSet<Text> {
    let mut pending: Vec<&Text> = iter_all_nodes(model).flat_map(iter_value_inputs).collect();
    let sources = if pending.is_empty() { HashMap::new() } else { collect_sources(model) };
    let mut names = HashSet::new();
    while let Some(name) = pending.pop() {
        if !name.is_empty() && names.insert(name.clone()) {
            pending.extend(sources.get(name).into_iter().flatten());
        }
    }
    names
}

/// Maps each value to the values that can replace it. ONNX Runtime removes no-op nodes, inlines
/// functions and branches, and then infers shapes again.
fn collect_sources(model: &ModelProto) -> HashMap<&Text, Vec<&Text>> {
    let mut functions: HashMap<_, Vec<_>> = HashMap::new();
    for function in &model.functions {
        functions.entry(&function.name).or_default().push(function);
    }
    let mut sources: HashMap<_, Vec<_>> = HashMap::new();
    for node in iter_all_nodes(model) {
        let mut pairs = Vec::new();
        match get_standard_op(node) {
            b"Identity" | b"Cast" | b"CastLike" | b"Dropout" | b"Expand" | b"Slice" => {
                if let (Some(output), Some(input)) = (node.output.first(), node.input.first()) {
                    pairs.push((output, input));
                }
            }
            b"Add" | b"Sub" | b"Mul" | b"Div" => {
                if let Some(output) = node.output.first() {
                    pairs.extend(node.input.iter().map(|input| (output, input)));
                }
            }
            b"If" => {
                for branch in iter_subgraphs(node) {
                    let results = branch.output.iter().filter_map(|result| result.name.as_ref());
                    pairs.extend(node.output.iter().zip(results));
                }
            }
            _ => {}
        }
        for function in functions.get(&node.op_type).into_iter().flatten() {
            pairs.extend(function.input.iter().zip(&node.input));
            pairs.extend(node.output.iter().zip(&function.output));
        }
        for (value, source) in pairs {
            sources.entry(value).or_default().push(source);
        }
    }
    sources
}

/// Yields the inputs of `node` whose values, in addition to their types, inference reads.
fn iter_value_inputs(node: &NodeProto) -> impl Iterator<Item = &Text> {
    let is_contrib = node.domain.as_ref().is_some_and(|domain| domain == "com.microsoft");
    let indices = match node.op_type.as_deref() {
        Some(op) if is_contrib => get_contrib_input_indices(op),
        _ => get_standard_input_indices(get_standard_op(node)),
    };
    indices.iter().filter_map(|&index| node.input.get(index))
}

fn get_standard_input_indices(op: &[u8]) -> &'static [usize] {
    match op {
        b"ConstantOfShape" | b"BlackmanWindow" | b"HammingWindow" | b"HannWindow" => &[0],
        // ONNX Runtime reads a constant condition in order to inline the branch.
        b"If" => &[0],
        // Before opset 11, inference checks that OneHot's indices are not negative.
        b"OneHot" | b"MelWeightMatrix" => &[0, 1],
        b"Range" => &[0, 1, 2],
        b"AffineGrid" | b"CenterCropPad" | b"Expand" | b"Reshape" | b"Split"
        | b"SplitToSequence" | b"Squeeze" | b"Tile" | b"TopK" | b"Unsqueeze" | b"Upsample" => &[1],
        _ if op.starts_with(b"Reduce") => &[1],
        b"Col2Im" | b"DFT" => &[1, 2],
        b"Pad" | b"STFT" => &[1, 3],
        b"Resize" => &[1, 2, 3],
        b"Slice" => &[1, 2, 3, 4],
        _ => &[],
    }
}

fn get_contrib_input_indices(op: &[u8]) -> &'static [usize] {
    match op {
        b"ExpandDims" | b"GreedySearch" | b"Pad" | b"Sampling" => &[1],
        b"Range" => &[0, 1, 2],
        b"BeamSearch" | b"WhisperBeamSearch" => &[1, 3, 4],
        b"ConvTransposeWithDynamicPads" => &[2],
        _ => &[],
    }
}
