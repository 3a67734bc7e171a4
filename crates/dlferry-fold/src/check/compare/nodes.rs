//! Describes nodes and functions as text, so that they can be compared as strings.
//!
//! The elements of tensor attributes are omitted, because they are compared as weights.

use std::ops::Deref;

use dlferry_codec::{
    Bytes, Model,
    proto::{
        AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, Text,
        ValueInfoProto,
    },
};
use dlferry_graph::protos::{attribute_type, get_referenced_name, is_default_domain};

/// Pairs of a name and a description.
type Descriptions = Vec<(String, String)>;

/// Decodes `name`, escaping invalid UTF-8 so that distinct names stay distinct.
fn decode_name(name: &impl Deref<Target = [u8]>) -> String {
    std::str::from_utf8(name).map_or_else(|_| name.escape_ascii().to_string(), Into::into)
}

pub fn decode_optional_name(name: &Option<Text>) -> String {
    name.as_ref().map(decode_name).unwrap_or_default()
}

/// Joins `names` with commas, quoting those that contain a delimiter.
fn join_names<'a>(names: impl IntoIterator<Item = &'a Text>) -> String {
    let quote_name =
        |name: String| if name.contains([',', '=', '"', ')']) { format!("{name:?}") } else { name };
    names.into_iter().map(decode_name).map(quote_name).collect::<Vec<_>>().join(", ")
}

fn format_operator(domain: &Option<Text>, name: &Option<Text>, overload: &Option<Text>) -> String {
    let domain =
        if is_default_domain(domain) { String::new() } else { decode_optional_name(domain) + "." };
    let name = domain + &decode_optional_name(name);
    let overload = decode_optional_name(overload);
    if overload.is_empty() { name } else { format!("{name}:{overload}") }
}

fn format_function_name(function: &FunctionProto) -> String {
    format_operator(&function.domain, &function.name, &function.overload)
}

pub fn describe_opsets(imports: &[OperatorSetIdProto]) -> Descriptions {
    let format_domain = |domain| {
        if is_default_domain(domain) { "ai.onnx".into() } else { decode_optional_name(domain) }
    };
    imports
        .iter()
        .map(|import| (format_domain(&import.domain), import.version.unwrap_or(0).to_string()))
        .collect()
}

/// Describes each function, excluding its nodes.
pub fn describe_functions(model: &Model) -> Descriptions {
    let describe = |function: &FunctionProto| {
        let call = format_arguments(&function.input, &function.attribute_proto);
        let mut imports = describe_opsets(&function.opset_import);
        imports.sort();
        (
            format_function_name(function),
            format!("{call} -> ({}) in {imports:?}", join_names(&function.output)),
        )
    };
    model.proto().functions.iter().map(describe).collect()
}

/// Describes each node, keyed by the name of its first output. In a subgraph or function, the key
/// is prefixed with the path to it.
pub fn describe_nodes(model: &Model) -> Descriptions {
    let mut descriptions = Vec::new();
    if let Some(main) = &model.proto().graph {
        append_node_descriptions(&main.node, "", &mut descriptions);
    }
    for function in &model.proto().functions {
        append_node_descriptions(
            &function.node,
            &format!("{} > ", format_function_name(function)),
            &mut descriptions,
        );
    }
    descriptions
}

fn append_node_descriptions(
    nodes: &[NodeProto],
    path_prefix: &str,
    descriptions: &mut Descriptions,
) {
    for node in nodes {
        let output = node.output.iter().find(|name| !name.is_empty());
        let name = format!(
            "{path_prefix}{}",
            output.map_or_else(|| decode_optional_name(&node.name), decode_name)
        );
        descriptions.push((name.clone(), format_node(node)));
        for attribute in &node.attribute {
            for (index, graph) in
                attribute.g.as_deref().into_iter().chain(&attribute.graphs).enumerate()
            {
                let index = if index == 0 { String::new() } else { format!("[{index}]") };
                append_node_descriptions(
                    &graph.node,
                    &format!("{name}.{}{index} > ", decode_optional_name(&attribute.name)),
                    descriptions,
                );
            }
        }
    }
}

fn format_node(node: &NodeProto) -> String {
    let call = format_operator(&node.domain, &node.op_type, &node.overload)
        + &format_arguments(&node.input, &node.attribute);
    if node.output.len() == 1 { call } else { format!("{call} as {}", join_names(&node.output)) }
}

fn format_arguments(inputs: &[Text], attributes: &[AttributeProto]) -> String {
    let mut attributes: Vec<String> = attributes.iter().map(format_attribute).collect();
    attributes.sort();
    let inputs = (!inputs.is_empty()).then(|| join_names(inputs));
    format!("({})", inputs.into_iter().chain(attributes).collect::<Vec<_>>().join(", "))
}

/// Formats `attribute` as `name=value`. The value comes from the fields that are set, since an old
/// file may omit the attribute's type.
fn format_attribute(attribute: &AttributeProto) -> String {
    let format_signature = |graph: &GraphProto| {
        let join_info_names = |infos: &[ValueInfoProto]| {
            join_names(infos.iter().filter_map(|info| info.name.as_ref()))
        };
        format!("({}) -> ({})", join_info_names(&graph.input), join_info_names(&graph.output))
    };
    let format_strings =
        |items: &[Bytes]| format!("{:?}", items.iter().map(decode_name).collect::<Vec<_>>());
    let has_tensor = attribute.t.is_some() || attribute.sparse_tensor.is_some();
    // Some writers omit a numeric field whose value is 0.
    let parts = [
        get_referenced_name(attribute).map(|name| format!("@{}", decode_name(name))),
        attribute.i.filter(|&number| number != 0).map(|number| number.to_string()),
        attribute.f.filter(|number| number.to_bits() != 0).map(|number| format!("{number:?}")),
        attribute.s.as_ref().map(|string| format!("{:?}", decode_name(string))),
        (!attribute.ints.is_empty()).then(|| format!("{:?}", attribute.ints)),
        (!attribute.floats.is_empty()).then(|| format!("{:?}", attribute.floats)),
        (!attribute.strings.is_empty()).then(|| format_strings(&attribute.strings)),
        has_tensor.then(|| "a tensor".into()),
        attribute.tp.as_ref().map(|declared| format!("{declared:?}")),
    ];
    let graphs = attribute.g.as_deref().into_iter().chain(&attribute.graphs).map(format_signature);
    let value: String = parts.into_iter().flatten().chain(graphs).collect();
    let default_value = match attribute.r#type {
        Some(attribute_type::INT) => "0",
        Some(attribute_type::FLOAT) => "0.0",
        _ => "[]",
    };
    format!(
        "{}={}",
        decode_optional_name(&attribute.name),
        if value.is_empty() { default_value } else { &value }
    )
}
