//! Builders for small test models.

use dlferry::{proto::*, *};

/// Builds a tensor type from a `shape` such as `"batch 3 ?"`, or `"..."` for an unknown rank.
pub fn make_tensor_type(dtype: DType, shape: &str) -> ValueType {
    let parse_dim = |text: &str| match text.parse() {
        Ok(size) => Dim::Fixed(size),
        Err(_) if text == "?" => Dim::Unknown,
        Err(_) => Dim::Named(text.into()),
    };
    ValueType::Tensor(
        dtype,
        (shape != "...").then(|| shape.split_whitespace().map(parse_dim).collect()),
    )
}

/// Builds a float32 tensor type; see [`make_tensor_type`] for the syntax of `shape`.
pub fn make_float_type(shape: &str) -> ValueType {
    make_tensor_type(DType::FLOAT32, shape)
}

/// Builds an opset 25 model.
pub fn make_model(
    nodes: Vec<NodeProto>,
    inputs: &[(&str, ValueType)],
    outputs: &[(&str, ValueType)],
) -> ModelProto {
    let make_value_infos = |declarations: &[(&str, ValueType)]| -> Vec<_> {
        declarations
            .iter()
            .map(|(name, value_type)| ValueInfoProto::new(*name, value_type).unwrap())
            .collect()
    };
    ModelProto::new(
        GraphProto::new("test", nodes, make_value_infos(inputs), make_value_infos(outputs)),
        25,
    )
}

/// Adds an initializer to the main graph.
pub fn with_weight(mut model: ModelProto, name: &str, tensor: &Tensor) -> ModelProto {
    let weight = TensorProto::from_tensor(name, tensor, CopyPolicy::IfNeeded).unwrap();
    model.graph.get_or_insert_default().initializer.push(weight);
    model
}

/// Creates a single-threaded session with default options.
pub fn make_session(model: ModelProto) -> Session {
    make_session_with(model, SessionOptions::new()).unwrap()
}

/// Creates a single-threaded session with `options`.
pub fn make_session_with(model: ModelProto, options: SessionOptions) -> Result<Session> {
    crate::load_runtime();
    Session::from_bytes(&Model::new(model).to_bytes()?, &options.threads(1))
}

/// Builds a subgraph without inputs, whose `outputs` are float32 tensors of `shape`.
pub fn make_branch(nodes: Vec<NodeProto>, outputs: &[&str], shape: &str) -> GraphProto {
    let outputs: Vec<_> = outputs.iter().map(|name| (*name, make_float_type(shape))).collect();
    *make_model(nodes, &[], &outputs).graph.unwrap()
}

/// Builds an If node whose condition is the value `condition`.
pub fn make_if_node(
    outputs: &[&str],
    then_branch: GraphProto,
    else_branch: GraphProto,
) -> NodeProto {
    NodeProto::new("If", ["condition"], outputs.iter().copied())
        .with(AttributeProto::graph("then_branch", then_branch))
        .with(AttributeProto::graph("else_branch", else_branch))
}

/// Builds a Loop that increments `y` from 0, with the input `n` as its trip count.
pub fn make_counter_model() -> ModelProto {
    let (int_type, bool_type) =
        (make_tensor_type(DType::INT64, ""), make_tensor_type(DType::BOOL, ""));
    let body = make_model(
        vec![
            NodeProto::new("Identity", ["condition"], ["condition_out"]),
            NodeProto::new("Add", ["before", "one"], ["after"]),
        ],
        &[
            ("step", int_type.clone()),
            ("condition", bool_type.clone()),
            ("before", int_type.clone()),
        ],
        &[("condition_out", bool_type), ("after", int_type.clone())],
    );
    let node = NodeProto::new("Loop", ["n", "", "zero"], ["y"])
        .with(AttributeProto::graph("body", *body.graph.unwrap()));
    let make_scalar = |value: i64| Tensor::from_vec(vec![value], &[]).unwrap();
    let model = make_model(vec![node], &[("n", int_type.clone())], &[("y", int_type)]);
    with_weight(with_weight(model, "zero", &make_scalar(0)), "one", &make_scalar(1))
}

/// Builds `y = -x` for float32 tensors of any shape.
pub fn make_negate_model() -> ModelProto {
    make_model(
        vec![NodeProto::new("Neg", ["x"], ["y"])],
        &[("x", make_float_type("..."))],
        &[("y", make_float_type("..."))],
    )
}

/// Builds the model in docs/example: `y = relu(x @ transpose(weight) + bias)`.
pub fn make_example_model() -> ModelProto {
    let make_node =
        |op: &str, inputs: &[&str], output| NodeProto::new(op, inputs.iter().copied(), [output]);
    let nodes = vec![
        make_node("Transpose", &["weight"], "transposed"),
        make_node("MatMul", &["x", "transposed"], "product"),
        make_node("Add", &["product", "bias"], "sum"),
        make_node("Relu", &["sum"], "y"),
    ];
    let graph = *make_model(
        nodes,
        &[("x", make_float_type("batch 3"))],
        &[("y", make_float_type("batch 2"))],
    )
    .graph
    .unwrap();
    let weight = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, -1.0, 0.0, -1.0], &[2, 3]).unwrap();
    let bias = Tensor::from_vec(vec![0.5f32, 1.0], &[2]).unwrap();
    with_weight(with_weight(ModelProto::new(graph, 21), "weight", &weight), "bias", &bias)
}
