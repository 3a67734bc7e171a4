//! Extracts the part of a model between named input and output values.
//!
//! [`prune_graph`] removes the unneeded nodes. This module declares the types of the new inputs and
//! outputs, removes uncalled functions, and collects warnings.

use dlferry_bridge::{Result, ValueType, bail};
use dlferry_codec::{
    Model,
    internal::{iter_all_nodes, iter_subgraphs, iter_subgraphs_mut},
    proto::{GraphProto, SparseTensorProto, TensorShapeProtoDimension, Text, ValueInfoProto},
};
use foldhash::{HashMap, HashSet};

use crate::{
    errors::{add_model_path, format_more_suffix, format_suggestion},
    facts::Fact,
    graph::{
        Graph, GraphKind,
        prune::{iter_defined_names, prune_graph},
    },
    infer::{Functions, InferOptions, infer},
    protos::{check_initializers, decode_text, make_untyped_value_info, make_value_info},
    symbols::{Sym, Symbols},
    weights::WeightReader,
};

/// The result of [`extract`](crate::extract()).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Extraction {
    /// The extracted model. It shares its weights with the original.
    pub model: Model,
    /// Warnings about the extracted model, such as an input that was not requested.
    pub warnings: Vec<String>,
}

/// Extracts the part of `model` that computes the values `outputs` from the values `inputs`. The
/// new inputs and outputs are declared with their inferred types.
///
/// An empty `outputs` selects the model's outputs. A model input that the part still needs is kept.
///
/// # Errors
///
/// `Name` if the main graph has no value with one of the names, `Unsupported` if the type of a new
/// input is unknown, and `Malformed` if the graph is invalid.
pub fn extract(model: &Model, inputs: &[&str], outputs: &[&str]) -> Result<Extraction> {
    extract_subgraph(model, inputs, outputs).map_err(|error| add_model_path(model, error))
}

fn extract_subgraph(model: &Model, inputs: &[&str], outputs: &[&str]) -> Result<Extraction> {
    let Some(main) = &model.proto().graph else {
        bail!(Malformed, "the model has no graph: the required field `graph` is missing")
    };
    check_initializers(model.proto())?;
    let defined: HashSet<&Text> = iter_defined_names(main).collect();
    for &name in inputs.iter().chain(outputs) {
        if !defined.contains(&Text::from(name.to_owned())) {
            return reject_unknown_name(model, main, name);
        }
    }
    let types = infer_value_infos(model);
    let declare = |names: &[&str]| -> Vec<ValueInfoProto> {
        let mut seen = HashSet::default();
        let names = names.iter().filter(|&&name| seen.insert(name));
        names
            .map(|&name| {
                types.get(name).cloned().unwrap_or_else(|| make_untyped_value_info(name.to_owned()))
            })
            .collect()
    };
    let new_inputs = declare(inputs);
    if let Some(info) = new_inputs.iter().find(|info| info.value_type() == ValueType::Unknown) {
        bail!(
            Unsupported,
            "the type of {:?} cannot be inferred, but an input requires a type: declare the type \
             in the model's value_info, or choose another value",
            decode_text(&info.name)
        );
    }
    let new_outputs = if outputs.is_empty() { main.output.clone() } else { declare(outputs) };

    let inputs_may_decide_shapes =
        new_inputs.iter().any(|info| may_decide_shapes(info) && !main.input.contains(info));
    let mut extracted = model.clone();
    let proto = extracted.proto_mut();
    proto.training_info.clear();
    let graph = proto.graph.get_or_insert_default();
    prune_graph(graph, new_inputs, new_outputs);
    let functions = Functions::new(model.proto(), WeightReader(model), &|_, _| false)?;
    let mut is_called = functions
        .find_reachable(&functions.protos, functions.list_callees(&graph.node))
        .into_iter();
    proto.functions.retain(|_| is_called.next() == Some(true));
    let graph = proto.graph.as_deref().cloned().unwrap_or_default();
    // The import only validates the extracted graph.
    Graph::import(graph, GraphKind::from_model(proto), &proto.opset_import)?;
    if inputs_may_decide_shapes {
        reinfer_shapes(&mut extracted);
    }
    Ok(Extraction { warnings: collect_warnings(&extracted, inputs), model: extracted })
}

/// Returns whether the elements of the value `info` can determine a shape, as a Reshape target or a
/// Resize scale does.
fn may_decide_shapes(info: &ValueInfoProto) -> bool {
    let to_symbol = |dim: &TensorShapeProtoDimension| dim.dim_value.map_or(Sym::VARIES, Sym::Known);
    let fact = info
        .r#type
        .as_ref()
        .map(|declared| Fact::from_declared_type(declared, Some(&to_symbol), &Symbols::default()));
    fact.is_none_or(|fact| fact.is_integer() || fact.is_trackable())
}

/// Clears the declared dimensions and infers those of the outputs again. The declarations were
/// valid only for the values that the new inputs had in the full model, and ONNX Runtime would rely
/// on them.
fn reinfer_shapes(extracted: &mut Model) {
    fn clear_dims(graph: &mut GraphProto) {
        for declared in graph.value_info.iter_mut().chain(&mut graph.output) {
            let shape =
                declared.r#type.as_mut().and_then(|t| t.tensor_type.as_mut()?.shape.as_mut());
            if let Some(shape) = shape {
                shape.dim.fill_with(Default::default);
            }
        }
        graph.node.iter_mut().flat_map(iter_subgraphs_mut).for_each(clear_dims);
    }
    clear_dims(extracted.proto_mut().graph.get_or_insert_default());
    let types = infer_value_infos(extracted);
    for output in &mut extracted.proto_mut().graph.get_or_insert_default().output {
        if let Some(inferred) = types.get(decode_text(&output.name)) {
            output.r#type.clone_from(&inferred.r#type);
        }
    }
}

/// Returns the error for a `name` that the main graph does not define, with a suggestion if there
/// is one.
fn reject_unknown_name<T>(model: &Model, main: &GraphProto, name: &str) -> Result<T> {
    let mut subgraph_names =
        iter_all_nodes(model.proto()).flat_map(iter_subgraphs).flat_map(iter_defined_names);
    if subgraph_names.any(|other| other == name) {
        bail!(
            Name,
            "the value {name:?} is inside a subgraph, and only values of the main graph can be extracted"
        );
    }
    if let Some(node) =
        main.node.iter().find(|node| !name.is_empty() && decode_text(&node.name) == name)
    {
        bail!(Name, "{name:?} names a node, not a value; its outputs are {:?}", node.output);
    }
    let names = iter_defined_names(main).filter_map(|name| std::str::from_utf8(name).ok());
    bail!(Name, "there is no value named {name:?}{}", format_suggestion(name, names))
}

/// Returns a declaration for each value of the main graph whose type is inferred or declared.
fn infer_value_infos(model: &Model) -> HashMap<String, ValueInfoProto> {
    let mut annotated = model.clone();
    // If inference fails, as for an unsupported opset, the declared types are used.
    if let Ok(inference) = infer(model, &InferOptions::new()) {
        _ = inference.annotate(&mut annotated);
    }
    let main = annotated.proto_mut().graph.take().unwrap_or_default();
    let declare_as_dense = |sparse: &SparseTensorProto| {
        let mut dense = sparse.values.as_deref()?.clone();
        dense.dims.clone_from(&sparse.dims);
        Some(make_value_info(&dense))
    };
    let sparse = main.sparse_initializer.iter().filter_map(declare_as_dense);
    let stored = main.initializer.iter().map(make_value_info).chain(sparse);
    // If a name has several declarations, the last one in this chain takes precedence.
    let declarations =
        main.value_info.into_iter().chain(stored).chain(main.output).chain(main.input);
    let typed = declarations.filter(|info| info.value_type() != ValueType::Unknown);
    typed.map(|info| (decode_text(&info.name).into(), info)).collect()
}

fn collect_warnings(extracted: &Model, requested_inputs: &[&str]) -> Vec<String> {
    let mut warnings = Vec::new();
    let inputs = extracted.inputs();
    let mut extra_inputs = inputs
        .iter()
        .filter(|input| !requested_inputs.is_empty() && !requested_inputs.contains(&input.name()));
    if let Some(first) = extra_inputs.next() {
        let name = first.name();
        let suffix = format_more_suffix(extra_inputs.count());
        warnings.push(format!(
            "the extracted model also keeps the input {name:?}{suffix}, because its outputs depend on that input"
        ));
    }
    let outputs = extracted.outputs();
    let mut unranked = inputs.iter().chain(&outputs).filter(|info| {
        matches!(
            info.value_type(),
            ValueType::Unknown | ValueType::Tensor(_, None) | ValueType::Strings(None)
        )
    });
    if let Some(first) = unranked.next() {
        let name = first.name();
        let suffix = format_more_suffix(unranked.count());
        warnings.push(format!(
            "the rank of {name:?}{suffix} is unknown, but onnx's checker requires a rank"
        ));
    }
    warnings
}
