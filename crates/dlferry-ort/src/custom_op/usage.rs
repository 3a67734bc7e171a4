//! Finds a custom operator's calls and opset in a model, which ONNX Runtime does not report.

use dlferry_codec::{
    internal::iter_nested_nodes,
    proto::{ModelProto, NodeProto, Text},
};

use super::CustomOp;

pub(crate) struct Usage {
    /// The version of the operator's domain that the model imports, if that is known.
    pub version: Option<i64>,
    pub is_called: bool,
    /// Whether a node may omit an input. ONNX Runtime crashes during shape inference for such a
    /// node.
    pub may_omit_inputs: bool,
}

impl Usage {
    /// Analyzes the calls of `op` in `model`, which is `None` if dlferry cannot parse the model.
    pub fn new(op: &CustomOp, model: Option<&ModelProto>) -> Self {
        let has_optional_input = op.inputs.iter().any(|port| port.is_optional());
        let Some(model) = model else {
            return Self { version: None, is_called: false, may_omit_inputs: has_optional_input };
        };
        let is_call = |node: &&NodeProto| {
            is_text_equal(&node.domain, &op.domain) && is_text_equal(&node.op_type, &op.name)
        };
        let graph_calls: Vec<&NodeProto> = model
            .graph
            .iter()
            .flat_map(|graph| iter_nested_nodes(&graph.node))
            .filter(is_call)
            .collect();
        let is_called_in_function = model
            .functions
            .iter()
            .flat_map(|function| iter_nested_nodes(&function.node))
            .any(|node| is_call(&node));
        let mut imports = model
            .opset_import
            .iter()
            .chain(model.functions.iter().flat_map(|function| &function.opset_import));
        // The caller of a function may omit an input that the function forwards to `op`.
        let may_omit_input = is_called_in_function
            || graph_calls.iter().any(|node| node.input.iter().any(|name| name.is_empty()));
        Self {
            version: imports
                .find(|opset| is_text_equal(&opset.domain, &op.domain))
                .and_then(|opset| opset.version),
            is_called: is_called_in_function || !graph_calls.is_empty(),
            may_omit_inputs: may_omit_input && has_optional_input,
        }
    }
}

fn is_text_equal(text: &Option<Text>, expected: &str) -> bool {
    text.as_deref().unwrap_or_default() == expected.as_bytes()
}
