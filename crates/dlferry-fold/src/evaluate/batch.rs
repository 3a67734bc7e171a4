//! Builds and runs the small models that an executor receives.
//!
//! A batch contains copies of constant nodes and of the functions that they call. The values that
//! they consume are passed as inputs, so that no weight is serialized.

use dlferry_bridge::{DType, DTypeKind, Dim, Result, Tensor, Value, ValueType, bail};
use dlferry_codec::{
    Model,
    internal::iter_all_nodes,
    proto::{AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto},
};
use dlferry_graph::{
    graph::{Graph, NodeId, ValueId, get_copy_name},
    infer::Functions,
    ops::Arithmetic,
    protos::is_default_domain,
};

use super::{Evaluator, Folding};
use crate::Executor;

/// The first IR version that supports function overloads.
const IR_WITH_OVERLOADS: i64 = 10;
/// The alignment, in bytes, of the tensors that ONNX Runtime allocates.
const ALIGNMENT: usize = 64;

/// Returns the type with which a batch declares `value` as an input.
fn make_tensor_type(value: &Value) -> Result<ValueType> {
    let to_dims = |shape: &[i64]| Some(shape.iter().copied().map(Dim::Fixed).collect());
    match value {
        Value::Tensor(tensor) => Ok(ValueType::Tensor(tensor.dtype(), to_dims(tensor.shape()))),
        Value::Strings(strings) => Ok(ValueType::Strings(to_dims(strings.shape()))),
        other => make_unshaped_type(other),
    }
}

/// Returns the type of `value` without a shape, as needed for a sequence whose items may differ in
/// shape.
fn make_unshaped_type(value: &Value) -> Result<ValueType> {
    Ok(match value {
        Value::Tensor(tensor) => ValueType::Tensor(tensor.dtype(), None),
        Value::Strings(_) => ValueType::Strings(None),
        Value::Sequence(items) if !items.is_empty() => {
            ValueType::Sequence(make_unshaped_type(&items[0])?.into())
        }
        other => bail!(
            Unsupported,
            "an executor input must be a tensor or a non-empty sequence, got {other}"
        ),
    })
}

/// Copies `value` if it is a float tensor that is not aligned to [`ALIGNMENT`]. A kernel's
/// summation order may depend on the alignment.
pub fn align_value(value: Value) -> Result<Value> {
    match value {
        Value::Tensor(tensor)
            if tensor.dtype().kind() == DTypeKind::Float
                && !tensor.data_ptr().addr().is_multiple_of(ALIGNMENT) =>
        {
            Ok(tensor.deep_copy()?.into())
        }
        other => Ok(other),
    }
}

/// Runs `nodes` on `inputs` as one model, and returns the values of `outputs`.
pub fn run_nodes(
    evaluator: &Evaluator<'_>,
    folding: &Folding,
    nodes: &[NodeId],
    inputs: Vec<(ValueId, Value)>,
    outputs: &[ValueId],
) -> Result<Vec<Value>> {
    let Folding { graph, analysis, constants } = folding;
    let may_accumulate =
        nodes.iter().any(|&node| analysis[node].operator.arithmetic == Arithmetic::Any);
    let mut batch = GraphProto::new("constants", nodes.iter().map(|&n| graph.copy_node(n)), [], []);
    let has_subgraphs = nodes.iter().any(|&node| !graph[node].subgraphs.is_empty());
    let mut feeds = Vec::new();
    for (input, value) in inputs {
        // Two kinds of input become initializers, since the runtime needs their values at load
        // time: an empty tensor, which an operator such as Resize treats as an omitted input, and
        // axes or dimensions, which determine the output ranks of a Scan's body.
        let fact = &analysis[input];
        let may_determine_shape = fact.is_integer() && fact.is_trackable();
        if fact.get_element_count() == Some(0) || (has_subgraphs && may_determine_shape) {
            let tensor = TensorProto::from_value(get_copy_name(input), &value, Default::default())?;
            batch.initializer.push(tensor);
        } else if let Some(empty) = analysis[input].sequence().filter(|s| s.len == 0.into()) {
            // An empty sequence value has no dtype, so a SequenceEmpty node creates it instead.
            let dtype = AttributeProto::int("dtype", empty.item.dtype.into());
            let node = NodeProto::new("SequenceEmpty", None, [get_copy_name(input)]).with(dtype);
            batch.node.insert(0, node);
        } else {
            let input_type = make_tensor_type(&value)
                .map_err(|error| error.context(format_args!("value {:?}", graph[input].name)))?;
            batch.input.push(ValueInfoProto::new(get_copy_name(input), &input_type)?);
            feeds.push((
                get_copy_name(input),
                if may_accumulate { align_value(value)? } else { value },
            ));
        }
    }
    let results = nodes.iter().flat_map(|&node| graph[node].outputs());
    for name in
        results.filter(|&value| constants.float16.has_shape_anchor(value)).map(get_copy_name)
    {
        batch.node.push(NodeProto::new("Shape", [name.clone()], [name + "_shape"]));
    }
    for &output in outputs {
        let mut name = get_copy_name(output);
        // ONNX Runtime does not cancel a Cast that produces a graph output.
        if constants.float16.is_frozen(output)
            && !graph[output].is_output
            && analysis[output].has_basic_dtype()
        {
            name += "_read";
            batch.node.push(NodeProto::new("Identity", [get_copy_name(output)], [name.clone()]));
        }
        batch.output.push(ValueInfoProto::new(name, &ValueType::Unknown)?);
    }

    let model = make_batch_model(batch, graph, evaluator.functions);
    let feeds: Vec<_> = feeds.iter().map(|(name, value)| (&**name, value.clone())).collect();
    evaluator.executor.run_values(&Model::new(model).to_bytes()?, &feeds)
}

/// Wraps `batch` in a model with the functions that it calls and the opsets that it uses.
fn make_batch_model(batch: GraphProto, graph: &Graph, functions: &Functions<'_>) -> ModelProto {
    let callees = functions.list_callees(&batch.node);
    let mut model = ModelProto::new(batch, graph.opset);
    if !callees.is_empty() {
        let protos = &functions.protos;
        let reached = protos.iter().zip(functions.find_reachable(protos, callees));
        model.functions =
            reached.filter(|(_, is_reached)| *is_reached).map(|(f, _)| f.clone()).collect();
        model.ir_version = model.ir_version.max(Some(IR_WITH_OVERLOADS));
    }
    let function_imports = model.functions.iter().flat_map(|function| &function.opset_import);
    for import in graph
        .imports
        .iter()
        .chain(function_imports)
        .filter(|import| !is_default_domain(&import.domain))
    {
        if model.opset_import.iter().all(|existing| existing.domain != import.domain)
            && iter_all_nodes(&model).any(|node| node.domain == import.domain)
        {
            model.opset_import.push(import.clone());
        }
    }
    model
}

/// Runs a trivial model to test whether `executor` supports `opset`.
pub fn probe_opset(executor: &dyn Executor, opset: i64) -> Result<()> {
    let scalar = ValueType::fixed(DType::FLOAT32, &[]);
    let input = ValueInfoProto::new("x", &scalar)?;
    let output = ValueInfoProto::new("y", &scalar)?;
    let graph = GraphProto::new("probe", [NodeProto::new("Neg", ["x"], ["y"])], [input], [output]);
    let model = Model::new(ModelProto::new(graph, opset)).to_bytes()?;
    executor.run_values(&model, &[("x", Tensor::zeros(DType::FLOAT32, &[])?.into())]).map(drop)
}
