//! Detects whether a model uses float16.

use dlferry_codec::{
    internal::{iter_all_nodes, iter_subgraphs},
    proto::{AttributeProto, GraphProto, ModelProto, TypeProto},
};
use dlferry_graph::{
    facts::data_type,
    protos::{decode_text, get_referenced_name},
};

/// Returns whether any tensor, declaration or dtype attribute in `model` is or may be float16.
pub fn uses_float16(model: &ModelProto) -> bool {
    fn is_float16_type(declared: &Option<Box<TypeProto>>) -> bool {
        let Some(declared) = declared else { return false };
        declared.tensor_type.as_ref().is_some_and(|t| t.elem_type == Some(data_type::FLOAT16))
            || declared.sequence_type.as_ref().is_some_and(|t| is_float16_type(&t.elem_type))
            || declared.optional_type.as_ref().is_some_and(|t| is_float16_type(&t.elem_type))
    }
    let graph_has_float16 = |graph: &GraphProto| {
        let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_deref());
        graph.initializer.iter().chain(sparse).any(|t| t.data_type == Some(data_type::FLOAT16))
            || [&graph.input, &graph.output, &graph.value_info]
                .into_iter()
                .flatten()
                .any(|info| is_float16_type(&info.r#type))
    };
    let is_dtype_attribute = |attribute: &AttributeProto| {
        decode_text(&attribute.name) == "to" || decode_text(&attribute.name).ends_with("type")
    };
    // A function that takes a dtype from its caller may use any attribute name for it.
    let mut attributes = iter_all_nodes(model).flat_map(|node| &node.attribute);
    let has_dtype_reference = attributes
        .any(|attribute| get_referenced_name(attribute).is_some() && is_dtype_attribute(attribute));
    let attribute_has_float16 = |attribute: &AttributeProto| {
        (attribute.i == Some(data_type::FLOAT16.into())
            && (has_dtype_reference || is_dtype_attribute(attribute)))
            || attribute
                .t
                .as_ref()
                .is_some_and(|tensor| tensor.data_type == Some(data_type::FLOAT16))
    };
    model.graph.as_deref().is_some_and(graph_has_float16)
        || model
            .functions
            .iter()
            .flat_map(|function| &function.attribute_proto)
            .any(attribute_has_float16)
        || iter_all_nodes(model).any(|node| {
            node.attribute.iter().any(attribute_has_float16)
                || iter_subgraphs(node).any(graph_has_float16)
        })
}
