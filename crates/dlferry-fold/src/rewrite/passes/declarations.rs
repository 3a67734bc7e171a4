//! Updates the types that a graph declares to agree with the inferred types.
//!
//! After folding, onnx's inference derives more shapes, so a declaration that it could not check
//! before may now make the model invalid.
//!
//! - An incorrect `value_info` entry is removed.
//! - An incorrect shape of an output, or of a subgraph's input, is corrected.
//! - A dimension on which onnx's inference and ONNX Runtime disagree is made dynamic.
//! - A subgraph output that has become an initializer gets a type.

use std::mem::take;

use dlferry_codec::proto::{TensorShapeProto, TypeProto, TypeProtoTensor, ValueInfoProto};
use dlferry_graph::{
    facts::{Contents, Fact, data_type},
    graph::{Graph, GraphKind, ROOT, Table, ValueId},
    infer::Analysis,
    ops::Diagnosis,
    protos::{is_typed, make_tensor_type},
    symbols::Sym,
};
use foldhash::HashMap;

/// Updates the declarations in `graph`, and returns a message for each correction. If
/// `has_fixed_dims`, the outputs get the dimensions that follow from them.
pub fn update_declarations(
    graph: &mut Graph,
    analysis: &Analysis,
    has_fixed_dims: bool,
) -> Vec<String> {
    let is_misinferred = find_misinferred_values(graph, analysis);
    remove_incorrect_value_info(graph, analysis, &is_misinferred, has_fixed_dims);
    let mut corrections = Vec::new();
    for scope in graph.list_live_scopes() {
        let mut proto = take(&mut graph[scope].proto);
        let outputs = proto.output.iter_mut().zip(&graph[scope].outputs);
        // The inputs of the root graph are its interface, so their declarations are not changed.
        let inputs = proto.input.iter_mut().zip(&graph[scope].inputs).filter(|_| scope != ROOT);
        for (declared, &value) in outputs.chain(inputs) {
            let is_in_subgraph = scope != ROOT && graph.kind != GraphKind::Function;
            if is_in_subgraph
                && let Some(tensor) = graph.constant(value)
                && !is_typed(declared)
            {
                declared.r#type = Some(make_tensor_type(tensor));
            }
            let name = declared.name.clone().unwrap_or_default();
            let declared_type = declared.value_type();
            let Some((tensor, fact)) = get_element_tensor(declared, &analysis[value]) else {
                continue;
            };
            let Some(shape) = &mut tensor.shape else { continue };
            let dims = fact.dims.as_deref();
            let is_incorrect = dims.is_some_and(|dims| has_conflicting_dims(shape, dims));
            if is_incorrect {
                corrections.push(format!(
                    "{name:?} was declared {declared_type}, but is {}",
                    analysis[value]
                ));
            }
            let dims = dims.unwrap_or_default();
            if is_incorrect && shape.dim.len() != dims.len() {
                shape.dim = vec![Default::default(); dims.len()];
            }
            if is_incorrect || (has_fixed_dims && scope == ROOT) {
                copy_known_dims(shape, dims);
            }
            if has_fixed_dims {
                clear_negative_dims(shape);
            }
            if is_misinferred[value] && clear_unproven_dims(shape, dims) {
                corrections
                    .push(format!("{name:?} was declared {declared_type}, which onnx would now reject, so its unproven dimensions were cleared"));
            }
        }
        graph[scope].proto = proto;
    }
    corrections
}

/// Marks the values downstream of a node whose output shape onnx infers incorrectly.
fn find_misinferred_values(graph: &Graph, analysis: &Analysis) -> Table<ValueId, bool> {
    let mut is_misinferred = Table::default();
    for node in graph.list_ordered_nodes() {
        // Only single-input nodes are sources. If another input causes the disagreement, either
        // `misinferred_constants` has made it opaque to onnx, or it was always a constant.
        let is_source = analysis[node].diagnosis == Diagnosis::Disputed
            && matches!(graph[node].inputs[..], [Some(input)] if analysis[input].get_element_count().is_some());
        if is_source || graph[node].inputs().any(|input| is_misinferred[input]) {
            for output in graph[node].outputs() {
                is_misinferred[output] = true;
            }
        }
    }
    is_misinferred
}

fn remove_incorrect_value_info(
    graph: &mut Graph,
    analysis: &Analysis,
    is_misinferred: &Table<ValueId, bool>,
    has_fixed_dims: bool,
) {
    let mut scopes = graph.list_live_scopes();
    scopes.retain(|&scope| !graph[scope].proto.value_info.is_empty());
    if scopes.is_empty() {
        return;
    }
    // Two values may have the same name. The superseded one has an alias or the lower id, so the
    // map retains the current value.
    let current = graph.value_ids().filter(|&value| graph[value].alias.is_none());
    let values: HashMap<_, _> = current.map(|value| (graph[value].name.clone(), value)).collect();
    for scope in scopes {
        graph[scope].proto.value_info.retain_mut(|info| {
            let Some(&value) = info.name.as_ref().and_then(|name| values.get(name)) else {
                return false;
            };
            let Some((declared, fact)) = get_element_tensor(info, &analysis[value]) else {
                return true;
            };
            if let Some(shape) = &mut declared.shape
                && has_fixed_dims
            {
                clear_negative_dims(shape);
            }
            !is_misinferred[value] && is_consistent(declared, fact)
        });
    }
}

/// Returns the tensor type that `info` declares, and its fact, unwrapping sequences and optionals.
fn get_element_tensor<'d, 'f>(
    info: &'d mut ValueInfoProto,
    mut fact: &'f Fact,
) -> Option<(&'d mut TypeProtoTensor, &'f Fact)> {
    let mut declared: &mut TypeProto = info.r#type.as_mut()?;
    loop {
        (declared, fact) = match &fact.contents {
            Contents::Sequence(sequence) => {
                (declared.sequence_type.as_mut()?.elem_type.as_mut()?, &sequence.item)
            }
            Contents::Optional(optional) => {
                (declared.optional_type.as_mut()?.elem_type.as_mut()?, &optional.inner)
            }
            _ => return Some((declared.tensor_type.as_mut()?, fact)),
        };
    }
}

fn is_consistent(declared: &TypeProtoTensor, fact: &Fact) -> bool {
    let shapes = declared.shape.as_ref().zip(fact.dims.as_ref());
    (fact.dtype == data_type::UNDEFINED || declared.elem_type == Some(fact.dtype))
        && shapes.is_none_or(|(shape, dims)| !has_conflicting_dims(shape, dims))
}

/// Clears each declared dimension that was not inferred. Returns whether any was cleared.
fn clear_unproven_dims(shape: &mut TensorShapeProto, dims: &[Sym]) -> bool {
    let mut has_cleared = false;
    for (axis, dim) in shape.dim.iter_mut().enumerate() {
        if dims.get(axis).is_none_or(|inferred_dim| inferred_dim.known().is_none()) {
            has_cleared |= dim.dim_value.take().is_some();
        }
    }
    has_cleared
}

fn has_conflicting_dims(shape: &TensorShapeProto, dims: &[Sym]) -> bool {
    let mut dim_pairs = shape.dim.iter().zip(dims);
    shape.dim.len() != dims.len()
        || dim_pairs.any(|(dim, inferred_dim)| {
            dim.dim_value.is_some_and(|d| inferred_dim.differs_from(d.into()))
        })
}

/// Copies the known `dims` into `shape`, if the ranks are equal.
fn copy_known_dims(shape: &mut TensorShapeProto, dims: &[Sym]) {
    if shape.dim.len() != dims.len() {
        return;
    }
    for (dim, inferred_dim) in
        shape.dim.iter_mut().zip(dims).filter(|(_, inferred_dim)| inferred_dim.known().is_some())
    {
        dim.dim_value = inferred_dim.known();
        dim.dim_param = None;
    }
}

/// Clears negative dimensions. Some exporters write -1 for a dynamic dimension, and onnx treats it
/// as a literal that conflicts with a fixed dimension.
fn clear_negative_dims(shape: &mut TensorShapeProto) {
    for dim in &mut shape.dim {
        dim.dim_value = dim.dim_value.filter(|&value| value >= 0);
    }
}
