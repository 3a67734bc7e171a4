//! The public [`infer`]: imports a model, runs inference, and converts the facts to named types.

use std::cell::OnceCell;

use dlferry_bridge::{Result, bail};
use dlferry_codec::{
    Model,
    internal::iter_all_nodes,
    proto::{ModelProto, NodeProto, TensorProto, Text},
};
use foldhash::{HashMap, HashSet};

use super::{
    Analysis, Driver, Functions, InferOptions, Inference,
    annotate::Entry,
    custom_rules::{apply_rule, find_rule, with_rule_context},
    dead_branches,
    losses::LossFinder,
    names::DimNames,
};
use crate::{
    dim_expressions::name_unnamed_dims,
    errors::add_model_path,
    facts::Fact,
    graph::{Graph, GraphKind, NodeId, ROOT, ScopeId, ValueId},
    ops::{KNOWN_OPSETS, has_rule_in_old_opsets},
    protos::{NodeExt, check_initializers, get_default_opset, is_default_domain},
    symbols::{InferenceMode, Symbols},
    weights::WeightReader,
};

/// Infers the dtype and shape of every value of `model`, including those in subgraphs. Needs no
/// runtime and reads no large weight.
///
/// ```
/// use dlferry::{DType, Dim, Model, ValueType, proto::*};
/// use dlferry::fold::{InferOptions, infer};
///
/// let input_type = ValueType::Tensor(DType::FLOAT32, Some(vec![Dim::Named("n".into())]));
/// let concat = NodeProto::new("Concat", ["x", "x"], ["y"]).with(AttributeProto::int("axis", 0));
/// let input = ValueInfoProto::new("x", &input_type)?;
/// let output = ValueInfoProto::new("y", &ValueType::Unknown)?;
/// let graph = GraphProto::new("repeat", [concat], [input], [output]);
/// let inference = infer(&Model::new(ModelProto::new(graph, 21)), &InferOptions::new())?;
/// assert_eq!(inference.get("y").unwrap().to_string(), "float32[2 * n]");
/// # Ok::<(), dlferry::Error>(())
/// ```
///
/// # Errors
///
/// `Malformed` if the graph is invalid, `Unsupported` if its opset has no shape rules, and `Limit`
/// if subgraphs are nested too deeply. `Name`, `Shape` or `InvalidArgument` if a dimension in
/// `options` does not match the model. An error from a custom rule keeps its kind.
pub fn infer(model: &Model, options: &InferOptions) -> Result<Inference> {
    infer_model(model, options).map_err(|error| add_model_path(model, error))
}

fn infer_model(model: &Model, options: &InferOptions) -> Result<Inference> {
    let proto = model.proto();
    let Some(original) = &proto.graph else {
        bail!(Malformed, "the model has no graph: the required field `graph` is missing")
    };
    check_opset(proto)?;
    check_initializers(proto)?;
    let mut main = (**original).clone();
    options.fixed_dims.apply_to_graph(&mut main)?;
    name_unnamed_dims(&mut main.input, &[]);
    let symbols = &Symbols::new(InferenceMode::AssumeValid);
    let names = DimNames::new(original, &main, symbols)?;
    let graph = Graph::import(main, GraphKind::from_model(proto), &proto.opset_import)?;
    let functions = Functions::new(proto, WeightReader(model), &|_, _| false)?;
    let mut analysis =
        Analysis::new(&graph, &functions, |tensor| describe_constant(tensor, model))?;
    let renamed: HashMap<ValueId, Text> = graph.renamed.iter().cloned().collect();
    let get_name = |value: ValueId| renamed.get(&value).unwrap_or(&graph[value].name);
    apply_declared_dtypes(&graph, &mut analysis, symbols);

    let first_error = OnceCell::new();
    let custom_rules = |node: &NodeProto, inputs: &[Option<&Fact>], outputs: usize| {
        // The driver is infallible, so the first error is stored and no further custom rule is
        // called.
        if first_error.get().is_some() {
            return None;
        }
        let rule = find_rule(node, options)?;
        match apply_rule(rule, node, inputs, outputs, &names) {
            Ok(facts) => Some(facts),
            Err(error) => {
                first_error.get_or_init(|| with_rule_context(node, error));
                Some(Vec::new())
            }
        }
    };
    let driver = Driver::new(&functions, symbols).with_rules(&custom_rules);
    driver.init_inputs(&graph, &mut analysis, &|dim| names.resolve_input_dim(dim));
    driver.infer_scope(&graph, &mut analysis, ROOT);
    if symbols.can_simplify() {
        driver.infer_scope(&graph, &mut analysis, ROOT);
    }
    if let Some(error) = first_error.into_inner() {
        return Err(error);
    }
    if !options.fixed_dims.is_empty() {
        for node in graph.iter_nodes(ROOT) {
            analysis.check_runnable(&graph, node, true)?;
        }
    }

    let invalid_branches = dead_branches::find_dead_branches(&graph, &analysis);
    let mut scopes = vec![Vec::new(); graph.scope_count()];
    let mut add_entry = |value: ValueId| {
        scopes[graph[value].scope.0].push(Entry {
            name: get_name(value).clone(),
            value_type: names.to_value_type(&analysis[value]),
            omitted: invalid_branches.omitted[value],
        });
    };
    let input_values: HashSet<ValueId> = graph[ROOT].inputs.iter().copied().collect();
    graph[ROOT].inputs.iter().copied().for_each(&mut add_entry);
    graph.value_ids().filter(|value| !input_values.contains(value)).for_each(add_entry);
    let finder = LossFinder {
        graph: &graph,
        analysis: &analysis,
        symbols,
        names: &names,
        name: &|value| get_name(value).to_string(),
        has_custom_rule: &|node: NodeId| find_rule(&graph[node].proto, options).is_some(),
    };
    Ok(Inference::new(
        model,
        scopes,
        finder.find_losses(),
        options.fixed_dims.clone(),
        invalid_branches.first_node.map(|node| graph.get_label(node)),
    ))
}

/// Returns an error if a node of `model` has no shape rule in the model's default opset.
fn check_opset(model: &ModelProto) -> Result<()> {
    let opset = get_default_opset(&model.opset_import);
    let Some(opset) = opset.filter(|opset| !KNOWN_OPSETS.contains(opset)) else { return Ok(()) };
    let (oldest, newest) = KNOWN_OPSETS.into_inner();
    let is_unsupported = |node: &&NodeProto| {
        is_default_domain(&node.domain) && !(opset < oldest && has_rule_in_old_opsets(node.op()))
    };
    if let Some(node) = iter_all_nodes(model).find(is_unsupported) {
        bail!(
            Unsupported,
            "the model has opset {opset}, but shape inference supports opsets {oldest} to {newest} \
             for the operator {:?}",
            node.op()
        );
    }
    Ok(())
}

/// Returns the fact of a constant, with its elements if it is small. A constant whose data file is
/// missing still has a dtype and shape.
pub(super) fn describe_constant(tensor: &TensorProto, model: &Model) -> Result<Fact> {
    let header = Fact::from_header(tensor);
    if !header.is_trackable() {
        return Ok(header);
    }
    match WeightReader(model).read_value(tensor) {
        Ok(value) => Ok(Fact::from_value(&value)),
        Err(_) if model.resolve(tensor).storage() == dlferry_codec::Storage::External => Ok(header),
        Err(error) => Err(error),
    }
}

/// Sets each node output's dtype to the declared one. ONNX Runtime enforces declared dtypes, but
/// not declared shapes.
fn apply_declared_dtypes(graph: &Graph, analysis: &mut Analysis, symbols: &Symbols) {
    let mut dtypes = HashMap::default();
    for scope in (0..graph.scope_count()).map(ScopeId).map(|scope| &graph[scope]) {
        let outputs = scope.proto.output.iter().zip(&scope.outputs);
        let outputs = outputs.map(|(declared, &output)| (Some(&graph[output].name), declared));
        let value_infos = scope.proto.value_info.iter().map(|info| (info.name.as_ref(), info));
        for (name, declared) in value_infos.chain(outputs) {
            let Some(declared_type) = &declared.r#type else { continue };
            let dtype = Fact::from_declared_type(declared_type, None, symbols).dtype;
            if let Some(name) = name {
                dtypes.insert(name, dtype);
            }
        }
    }
    for value in graph.value_ids().filter(|&value| graph.producer(value).is_some()) {
        analysis[value].dtype = dtypes.get(&graph[value].name).copied().unwrap_or_default();
    }
}
