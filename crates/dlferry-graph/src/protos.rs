//! Accessors and constructors for ONNX protobuf messages.

use dlferry_bridge::{Result, StringTensor, Tensor, Value, bail};
use dlferry_codec::internal::{iter_all_nodes, iter_subgraphs};
use dlferry_codec::proto::{
    AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    TensorProto, Text, TypeProto, ValueInfoProto,
};
use foldhash::{HashMap, HashSet};

use crate::{graph::prune::list_captured_names, weights::encode_value};

pub use dlferry_codec::{internal::is_default_domain, proto::attribute_type};

/// Returns `text` as a `str`, or an empty string if it is absent or not UTF-8.
pub fn decode_text(text: &Option<Text>) -> &str {
    text.as_ref().and_then(|text| std::str::from_utf8(text).ok()).unwrap_or("")
}

/// Escapes the control characters of `text`, for use in a message.
pub fn escape_control_chars(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '\'' | '"' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

/// Returns the opset version of the default domain in `imports`.
pub fn get_default_opset(imports: &[OperatorSetIdProto]) -> Option<i64> {
    imports.iter().rfind(|import| is_default_domain(&import.domain))?.version
}

/// Returns an error if a graph has two different initializers with the same name. ONNX Runtime's
/// choice between them depends on their size and storage, so no edit or save could preserve the
/// model's behavior.
///
/// Also returns an error if an initializer of one branch shadows an outer value that another branch
/// uses. ONNX Runtime then passes the outer value to both branches, contrary to the ONNX
/// specification.
pub fn check_initializers(model: &ModelProto) -> Result<()> {
    for graph in
        model.graph.as_deref().into_iter().chain(iter_all_nodes(model).flat_map(iter_subgraphs))
    {
        let mut initializers = HashMap::default();
        for tensor in &graph.initializer {
            if initializers.insert(&tensor.name, tensor).is_some_and(|other| other != tensor) {
                let [name, graph_name] = [&tensor.name, &graph.name].map(decode_text);
                bail!(
                    Malformed,
                    "graph {graph_name:?} has two different initializers named {name:?}; expected unique names"
                );
            }
        }
    }
    let main_initializers: HashMap<_, _> =
        model.graph.iter().flat_map(|graph| &graph.initializer).map(|t| (&t.name, t)).collect();
    for node in iter_all_nodes(model).filter(|&node| iter_subgraphs(node).count() > 1) {
        let captured: HashSet<&Text> = list_captured_names(node).into_iter().collect();
        for tensor in iter_subgraphs(node).flat_map(|graph| &graph.initializer) {
            if let Some(name) = tensor.name.as_ref().filter(|name| captured.contains(name))
                && main_initializers.get(&tensor.name) != Some(&tensor)
            {
                bail!(
                    Malformed,
                    "initializer {name:?} of a branch shadows an outer value that another branch reads; expected unique names"
                );
            }
        }
    }
    Ok(())
}

/// Returns whether a `dim_param` only marks a dimension as dynamic, as `?`, `*`, `-1`, `None` and
/// `unknown_dim` do. Two such dimensions need not be equal.
pub fn is_placeholder_dim(name: &str) -> bool {
    const WORDS: &str =
        "none null nil nan unk unknown undefined unspecified any auto dyn dynamic variable";
    const SUFFIXES: [&str; 6] = ["", "dim", "dimension", "axis", "axes", "size"];
    let word = name.replace(|character: char| !character.is_alphanumeric(), "").to_lowercase();
    !word.contains(char::is_alphabetic)
        || name.eq_ignore_ascii_case("n/a")
        || WORDS
            .split(' ')
            .filter_map(|prefix| word.strip_prefix(prefix))
            .any(|rest| SUFFIXES.contains(&rest))
}

pub trait NodeExt {
    fn op(&self) -> &str;
    /// Returns whether any attribute references an attribute of the enclosing function.
    fn has_reference(&self) -> bool;
    /// Returns the operator name, prefixed with `domain.` unless it is in the default domain.
    fn format_qualified_op(&self) -> String;
}

impl NodeExt for NodeProto {
    fn op(&self) -> &str {
        decode_text(&self.op_type)
    }

    fn has_reference(&self) -> bool {
        self.attribute.iter().any(|attribute| get_referenced_name(attribute).is_some())
    }

    fn format_qualified_op(&self) -> String {
        let op = self.op_type.clone().unwrap_or_default();
        match &self.domain {
            Some(domain) if !is_default_domain(&self.domain) => format!("{domain}.{op}"),
            _ => op.to_string(),
        }
    }
}

/// Returns whether `node` is a standard Constant.
pub fn is_constant_node(node: &NodeProto) -> bool {
    node.op() == "Constant" && is_default_domain(&node.domain)
}

/// Returns whether `node` is a standard Gather.
pub fn is_gather_node(node: &NodeProto) -> bool {
    node.op() == "Gather" && is_default_domain(&node.domain)
}

/// Returns whether `node` is a DequantizeLinear, which the default domain and `com.microsoft` both
/// define.
pub fn is_dequantize_node(node: &NodeProto) -> bool {
    node.op() == "DequantizeLinear"
}

/// Returns the name of the function attribute that `attribute` references, if any.
pub fn get_referenced_name(attribute: &AttributeProto) -> Option<&Text> {
    attribute.ref_attr_name.as_ref().filter(|name| !name.is_empty())
}

/// Replaces each attribute reference of `node` by the first attribute in `arguments` with that
/// name, and removes the references that have none.
pub fn bind_references(node: &mut NodeProto, arguments: [&[AttributeProto]; 2]) {
    node.attribute.retain_mut(|attribute| {
        let Some(referenced_name) = get_referenced_name(attribute) else { return true };
        let mut candidates = arguments.into_iter().flatten();
        let Some(value) = candidates.find(|value| value.name.as_ref() == Some(referenced_name))
        else {
            return false;
        };
        let name = attribute.name.take();
        attribute.clone_from(value);
        attribute.name = name;
        true
    });
}

/// Returns the name of `node`, or else that of its first output.
pub fn get_label(node: &NodeProto) -> Text {
    node.name.iter().chain(&node.output).find(|name| !name.is_empty()).cloned().unwrap_or_default()
}

/// Converts the attribute of a Constant node to a dense tensor. Returns the attribute as the error
/// if it has no dense form.
///
/// As in ONNX Runtime, the attribute's type takes precedence over its name: onnx's helpers write
/// `value_float=3` as an integer.
pub fn to_constant_tensor(
    mut attribute: AttributeProto,
) -> Result<TensorProto, Box<AttributeProto>> {
    use attribute_type::*;
    if get_referenced_name(&attribute).is_some() {
        return Err(attribute.into());
    }
    let make_shape = |len: usize| [len as i64];
    let value = match attribute.r#type.unwrap_or(0) {
        TENSOR => return attribute.t.take().map(|tensor| *tensor).ok_or_else(|| attribute.into()),
        INT => Tensor::from_slice(&[attribute.i.unwrap_or(0)], &[]).map(Value::from),
        FLOAT => Tensor::from_slice(&[attribute.f.unwrap_or(0.0)], &[]).map(Value::from),
        INTS => {
            Tensor::from_slice(&attribute.ints, &make_shape(attribute.ints.len())).map(Value::from)
        }
        FLOATS => Tensor::from_slice(&attribute.floats, &make_shape(attribute.floats.len()))
            .map(Value::from),
        STRING => {
            StringTensor::new([attribute.s.clone().unwrap_or_default()], &[]).map(Value::from)
        }
        STRINGS => StringTensor::new(&attribute.strings, &make_shape(attribute.strings.len()))
            .map(Value::from),
        _ => return Err(attribute.into()),
    };
    value.and_then(|value| encode_value(&value)).map_err(|_| attribute.into())
}

/// Creates a `TypeProto` with the dtype and shape of `tensor`.
pub fn make_tensor_type(tensor: &TensorProto) -> Box<TypeProto> {
    let mut declared = Box::<TypeProto>::default();
    let tensor_type = declared.tensor_type.get_or_insert_default();
    tensor_type.elem_type = tensor.data_type;
    let shape = tensor_type.shape.get_or_insert_default();
    shape.dim.resize_with(tensor.dims.len(), Default::default);
    for (dim, &value) in shape.dim.iter_mut().zip(&tensor.dims) {
        dim.dim_value = Some(value);
    }
    declared
}

/// Creates a `ValueInfoProto` with a name and no type.
pub fn make_untyped_value_info(name: impl Into<Text>) -> ValueInfoProto {
    let mut info = ValueInfoProto::default();
    info.name = Some(name.into());
    info
}

/// Creates a `ValueInfoProto` with the name, dtype and shape of `tensor`.
pub fn make_value_info(tensor: &TensorProto) -> ValueInfoProto {
    let mut info = make_untyped_value_info(tensor.name.clone().unwrap_or_default());
    info.r#type = Some(make_tensor_type(tensor));
    info
}

/// Returns whether `info` declares a tensor with a dtype.
pub fn is_typed(info: &ValueInfoProto) -> bool {
    let tensor = info.r#type.as_ref().and_then(|declared| declared.tensor_type.as_ref());
    tensor.is_some_and(|tensor| tensor.elem_type.is_some_and(|dtype| dtype != 0))
}

/// Moves a function's nodes and `value_info` into a graph with the same inputs and outputs.
pub fn take_body(function: &mut FunctionProto) -> GraphProto {
    let inputs = function.input.iter().cloned().map(make_untyped_value_info);
    let outputs = function.output.iter().cloned().map(make_untyped_value_info);
    let mut body = GraphProto::new("", std::mem::take(&mut function.node), inputs, outputs);
    body.value_info = std::mem::take(&mut function.value_info);
    body
}
