//! Integration tests of the ONNX Runtime adapter.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod cache;
mod cancellation;
mod containers;
mod dtypes;
mod errors;
mod in_place;
mod interop;
mod loading;
mod options;
mod ownership;
mod requests;
mod soundness;
#[cfg(unix)]
mod telemetry;

use dlferry::{DType, Outputs, Tensor, proto::*};
use dlferry_support::{load_runtime, models::*};

fn get_floats(outputs: &Outputs, name: &str) -> Vec<f32> {
    outputs.tensor(name).unwrap().as_slice().unwrap().to_vec()
}

fn make_vector(values: &[f32]) -> Tensor {
    Tensor::from_slice(values, &[values.len() as i64]).unwrap()
}

fn make_bool_scalar(value: bool) -> Tensor {
    Tensor::from_vec(vec![value], &[]).unwrap()
}

/// Returns whether the loaded ONNX Runtime is version 1.`minor` or later.
fn is_runtime_at_least(minor: u32) -> bool {
    load_runtime().version().split('.').nth(1).unwrap().parse::<u32>().unwrap() >= minor
}

/// Builds `y = x + w`, where `w` has 1,024 elements equal to `value`. That is large enough to be
/// aligned, borrowed or stored externally.
fn make_add_model(value: f32) -> ModelProto {
    let nodes = vec![NodeProto::new("Add", ["x", "w"], ["y"])];
    let model =
        make_model(nodes, &[("x", make_float_type("1"))], &[("y", make_float_type("1024"))]);
    with_weight(model, "w", &make_vector(&[value; 1024]))
}

/// Runs `session` with `x` = 0 and returns the last element of `y`.
fn run_and_get_last(session: &dlferry::Session) -> f32 {
    let x = Tensor::zeros(DType::FLOAT32, &[1]).unwrap();
    *get_floats(&session.run([("x", x)]).unwrap(), "y").last().unwrap()
}

/// Builds a 200-way Split whose `sizes` input exceeds 1 KiB. Its output is the last element of `x`.
fn make_split_model() -> ModelProto {
    let parts: Vec<_> = (1..200).map(|part| format!("part{part}")).chain(["y".into()]).collect();
    let node = NodeProto::new("Split", ["x", "sizes"], parts.iter().map(String::as_str));
    let sizes: Vec<i64> = (1..=200).map(|part| (part == 200).into()).collect();
    let model =
        make_model(vec![node], &[("x", make_float_type("1"))], &[("y", make_float_type("1"))]);
    with_weight(model, "sizes", &Tensor::from_vec(sizes, &[200]).unwrap())
}

/// Builds `y = x + weight` inside an If branch that runs when `x` is not 1.
fn make_branch_add_model(weight: &Tensor) -> ModelProto {
    let mut else_branch =
        make_branch(vec![NodeProto::new("Add", ["x", "w"], ["sum"])], &["sum"], "n");
    else_branch
        .initializer
        .push(TensorProto::from_tensor("w", weight, Default::default()).unwrap());
    let then_branch =
        make_branch(vec![NodeProto::new("Neg", ["x"], ["negated"])], &["negated"], "m");
    let nodes = vec![
        NodeProto::new("Equal", ["x", "one"], ["condition"]),
        make_if_node(&["y"], then_branch, else_branch),
    ];
    with_weight(
        make_model(nodes, &[("x", make_float_type("1"))], &[("y", make_float_type("?"))]),
        "one",
        &make_vector(&[1.0]),
    )
}
