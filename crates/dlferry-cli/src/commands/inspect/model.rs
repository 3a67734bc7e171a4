//! Describes an ONNX model.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    path::Path,
};

use dlferry::{
    CopyPolicy, Model, StoredTensor, ValueInfo, ValueType,
    proto::{NodeProto, OperatorSetIdProto},
};
use dlferry_codec::internal::{WeightTotals, get_stored_type, is_default_domain};
use serde_json::{Value as Json, json};

use super::{
    lists::{format_rows, format_totals, serialize_totals, truncate_section},
    tensors::{ReadMode, describe_tensors, warn_unreadable_tensors},
};
use crate::{
    console::CommandOutput,
    format::{collect_metadata, format_count, format_field, format_metadata, format_table},
    json::{merge_objects, serialize_value_info},
};

pub(super) fn describe_model(path: &Path, model: &Model, lists_all: bool) -> CommandOutput {
    let proto = model.proto();
    let opsets: Vec<_> = proto.opset_import.iter().map(get_opset).collect();
    let producer =
        format!("{} {}", format_field(&proto.producer_name), format_field(&proto.producer_version));
    let producer = producer.trim();
    let mut properties = vec![format!("IR {}", proto.ir_version.unwrap_or(0))];
    properties.extend(opsets.iter().map(|(domain, version)| format!("{domain} {version}")));
    if !producer.is_empty() {
        properties.push(format!("producer {producer}"));
    }
    let mut lines = vec![format!("{}: ONNX model, {}", path.display(), properties.join(", "))];

    let (inputs, outputs) = (model.inputs(), model.outputs());
    for (title, infos) in [("inputs", &inputs), ("outputs", &outputs)] {
        lines.push(title.into());
        let to_row =
            |info: &ValueInfo| [info.name().into(), info.value_type().to_string(), String::new()];
        lines.extend(format_rows(infos.iter().map(to_row).collect(), lists_all));
    }
    let metadata = collect_metadata(&proto.metadata_props);
    lines.extend(truncate_section(format_metadata(&metadata), lists_all));

    let node_count = model.nodes().count();
    let operators = count_operators(model);
    lines.push(format_count(node_count, "node"));
    lines.extend(format_table(
        operators.iter().map(|(name, count)| [name.clone(), count.to_string()]),
    ));

    let totals = WeightTotals::from_model(model);
    let zero_copy_bytes = count_zero_copy_bytes(model);
    // Round the percentage down, so that 100% is printed only if every byte can be mapped.
    let per_mille = (u128::from(zero_copy_bytes) * 1000).checked_div(totals.bytes.into());
    let percentage = per_mille.unwrap_or(1000) as f64 / 10.0;
    lines.extend(format_totals(&totals, &format!(", {percentage}% can be mapped without a copy")));
    let graph_inputs = proto.graph.iter().flat_map(|graph| &graph.input);
    let input_names: HashSet<_> = graph_inputs.map(|input| format_field(&input.name)).collect();
    let weights = model.weights();
    let weights = weights.iter().map(|weight| {
        let value_type = get_stored_type(weight).unwrap_or(ValueType::Unknown);
        let is_input = weight.is_initializer() && input_names.contains(weight.name());
        (ValueInfo::new(weight.name(), value_type), get_read_mode(weight), is_input)
    });
    lines.push(format_count(weights.len(), "weight"));
    let (rows, tensors) = describe_tensors(weights, lists_all);
    lines.extend(rows);

    let json = json!({
        "kind": "model",
        "ir_version": proto.ir_version,
        "opsets": Json::from_iter(opsets),
        "producer": producer,
        "metadata": Json::from_iter(metadata),
        "inputs": inputs.iter().map(serialize_value_info).collect::<Json>(),
        "outputs": outputs.iter().map(serialize_value_info).collect::<Json>(),
        "nodes": node_count,
        "operators": Json::from_iter(operators),
        "parameters": totals.parameter_count,
        "weights": merge_objects(serialize_totals(&totals), json!({"zero_copy_bytes": zero_copy_bytes})),
        "tensors": tensors,
    });
    CommandOutput::new(lines, json)
}

fn get_opset(import: &OperatorSetIdProto) -> (String, i64) {
    let domain = format_field(&import.domain);
    let domain = if domain.is_empty() { "ai.onnx".into() } else { domain };
    (domain, import.version.unwrap_or(0))
}

/// Returns the node count of each operator, in descending order of count.
fn count_operators(model: &Model) -> Vec<(String, usize)> {
    let qualify_op_type = |node: &NodeProto| match format_field(&node.domain) {
        _ if is_default_domain(&node.domain) => format_field(&node.op_type),
        domain => format!("{domain}.{}", format_field(&node.op_type)),
    };
    let mut counts = BTreeMap::new();
    for node in model.nodes() {
        *counts.entry(qualify_op_type(node)).or_default() += 1;
    }
    let mut operators = Vec::from_iter(counts);
    operators.sort_by_key(|(_, count)| Reverse(*count));
    operators
}

fn get_read_mode(tensor: &StoredTensor<'_>) -> ReadMode {
    ReadMode::from_zero_copy_read(tensor.to_value(CopyPolicy::Never))
}

/// Returns the size of the tensors that can be mapped, and prints a warning if any is unreadable.
fn count_zero_copy_bytes(model: &Model) -> u64 {
    let mut bytes = 0;
    let mut read_errors = Vec::new();
    for tensor in model.tensors() {
        match get_read_mode(&tensor) {
            ReadMode::ZeroCopy => bytes += tensor.nbytes().unwrap_or(0) as u64,
            ReadMode::Copy(_) => {}
            ReadMode::Unreadable(error) => read_errors.push(error.to_string()),
        }
    }
    warn_unreadable_tensors(&read_errors);
    bytes
}
