//! Tests of custom operators, their attributes, and `run_op`.

mod attributes;
mod folding;
mod kernels;
mod library;
mod run_op;
mod soundness;

use dlferry::{proto::*, *};
use dlferry_support::{load_runtime, models};

/// Builds a node in the `demo` domain.
fn make_demo_node(name: &str, inputs: &[&str], outputs: &[&str]) -> NodeProto {
    let mut node = NodeProto::new(name, inputs.iter().copied(), outputs.iter().copied());
    node.domain = Some("demo".into());
    node
}

/// Builds a model with input `x` and output `y` that imports `version` of the `demo` domain.
fn make_demo_model(nodes: Vec<NodeProto>, shape: &str, version: i64) -> ModelProto {
    let mut model = models::make_model(
        nodes,
        &[("x", models::make_float_type(shape))],
        &[("y", models::make_float_type("..."))],
    );
    model.opset_import.push(OperatorSetIdProto::new("demo", version));
    model
}

fn make_options(ops: &[&CustomOp]) -> SessionOptions {
    load_runtime();
    ops.iter().fold(SessionOptions::new().threads(1), |options, &op| options.op(op.clone()))
}

fn open_session(model: ModelProto, ops: &[&CustomOp]) -> Result<Session> {
    Session::from_bytes(&Model::new(model).to_bytes()?, &make_options(ops))
}

/// Wraps `op`, which must be `demo.Test`, in an `Op` for `run_op`.
fn make_standalone_op(op: &CustomOp) -> Op {
    Op::new("Test")
        .domain("demo")
        .options(make_options(&[op]).optimization(OptimizationLevel::None))
}

/// Declares one float32 input and one float32 output on `op`.
fn with_unary_ports(op: CustomOp) -> CustomOp {
    op.input(DType::FLOAT32).output(DType::FLOAT32)
}

/// Builds an operator that computes `y = alpha * x`.
fn make_scale_op() -> CustomOp {
    with_unary_ports(CustomOp::with_state(
        "demo",
        "Scale",
        |attributes| attributes.get_or("alpha", 1.0f32),
        |alpha, context| {
            let x = context.input(0)?;
            let mut y = context.output(0, x.shape())?;
            let pairs = y.as_mut_slice::<f32>()?.iter_mut().zip(x.as_slice::<f32>()?);
            pairs.for_each(|(y, x)| *y = alpha * x);
            Ok(())
        },
    ))
}

fn make_vector<T: Element>(values: &[T]) -> Tensor {
    Tensor::from_slice(values, &[values.len() as i64]).unwrap()
}

fn get_elements<T: Element>(value: &Value) -> Vec<T> {
    value.as_tensor().unwrap().as_slice().unwrap().to_vec()
}

fn compute_y(session: &Session, x: &[f32]) -> Vec<f32> {
    get_elements(session.run([("x", &make_vector(x))]).unwrap().get("y").unwrap())
}
