//! Detects whether a model has changed since inference.
//!
//! The hash excludes tensor data, which may be gigabytes on disk, and the declared types of node
//! outputs, which an annotation replaces.

use std::hash::{BuildHasher, Hash, Hasher};

use dlferry_codec::proto::{
    AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, SparseTensorProto,
    TensorProto, TypeProto, ValueInfoProto,
};
use foldhash::fast::FixedState;

/// Hashes the model's versions, nodes, attributes and inputs, and the dtypes and shapes of its
/// weights.
pub(super) fn compute_fingerprint(model: &ModelProto) -> u64 {
    let hasher = &mut FixedState::default().build_hasher();
    // From IR version 4 on, an initializer that is also an input may be overridden.
    model.ir_version.hash(hasher);
    hash_each(&model.opset_import, hasher, hash_opset);
    hash_each(model.graph.as_deref(), hasher, hash_graph);
    hash_each(&model.functions, hasher, |function, hasher| {
        (&function.domain, &function.name, &function.overload).hash(hasher);
        (&function.input, &function.output).hash(hasher);
        hash_each(&function.opset_import, hasher, hash_opset);
        hash_each(&function.attribute_proto, hasher, hash_attribute);
        hash_each(&function.node, hasher, hash_node);
    });
    hasher.finish()
}

/// Hashes the items followed by their count, which delimits the list.
fn hash_each<T, H: Hasher>(
    items: impl IntoIterator<Item = T>,
    hasher: &mut H,
    hash_item: impl Fn(T, &mut H),
) {
    let mut count = 0;
    for item in items {
        hash_item(item, hasher);
        count += 1;
    }
    hasher.write_usize(count);
}

fn hash_opset(opset: &OperatorSetIdProto, hasher: &mut impl Hasher) {
    (&opset.domain, opset.version).hash(hasher);
}

fn hash_graph<H: Hasher>(graph: &GraphProto, hasher: &mut H) {
    hash_each(&graph.input, hasher, |input, hasher| (&input.name, input.value_type()).hash(hasher));
    hash_each(&graph.output, hasher, |output, hasher| output.name.hash(hasher));
    hash_each(&graph.initializer, hasher, hash_tensor);
    hash_each(&graph.sparse_initializer, hasher, hash_sparse_tensor);
    hash_each(&graph.node, hasher, hash_node);
}

fn hash_node<H: Hasher>(node: &NodeProto, hasher: &mut H) {
    (&node.domain, &node.op_type, &node.overload, &node.input, &node.output).hash(hasher);
    hash_each(&node.attribute, hasher, hash_attribute);
}

fn hash_attribute<H: Hasher>(attribute: &AttributeProto, hasher: &mut H) {
    let AttributeProto { name, ref_attr_name, i, ints, s, strings, .. } = attribute;
    (name, ref_attr_name, i, ints, s, strings).hash(hasher);
    let floats = attribute.f.iter().chain(&attribute.floats);
    hash_each(floats, hasher, |float, hasher| float.to_bits().hash(hasher));
    hash_each(attribute.t.as_deref().into_iter().chain(&attribute.tensors), hasher, hash_tensor);
    hash_each(attribute.g.as_deref().into_iter().chain(&attribute.graphs), hasher, hash_graph);
    hash_each(attribute.tp.as_deref().into_iter().chain(&attribute.type_protos), hasher, hash_type);
    let sparse = attribute.sparse_tensor.as_deref().into_iter().chain(&attribute.sparse_tensors);
    hash_each(sparse, hasher, hash_sparse_tensor);
}

fn hash_tensor(tensor: &TensorProto, hasher: &mut impl Hasher) {
    (&tensor.name, tensor.data_type, &tensor.dims).hash(hasher);
}

fn hash_sparse_tensor<H: Hasher>(tensor: &SparseTensorProto, hasher: &mut H) {
    tensor.dims.hash(hasher);
    hash_each(tensor.values.as_deref(), hasher, hash_tensor);
}

fn hash_type(declared: &TypeProto, hasher: &mut impl Hasher) {
    let mut value = ValueInfoProto::default();
    value.r#type = Some(Box::new(declared.clone()));
    value.value_type().hash(hasher);
}
