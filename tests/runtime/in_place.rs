use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{assert_fails, models::*};

use crate::get_floats;

const SHAPE: [i64; 3] = [1, 3, 1];

/// Creates a session whose `present` is `past` with `update` written at `index`. `nodes` follow the
/// TensorScatter and produce `extra_outputs`.
fn make_scatter_session(mut nodes: Vec<NodeProto>, extra_outputs: &[(&str, ValueType)]) -> Session {
    nodes.insert(0, NodeProto::new("TensorScatter", ["past", "update", "index"], ["present"]));
    let inputs = [
        ("past", make_float_type("1 n 1")),
        ("update", make_float_type("1 1 1")),
        ("index", make_tensor_type(DType::INT64, "1")),
    ];
    make_session(make_model(
        nodes,
        &inputs,
        &[&[("present", make_float_type("1 n 1"))], extra_outputs].concat(),
    ))
}

fn make_update_request(update: f32, index: i64, cache: &mut [f32; 3]) -> Request<'_> {
    Request::new()
        .input("update", Tensor::from_vec(vec![update], &[1, 1, 1]).unwrap())
        .input("index", Tensor::from_vec(vec![index], &[1]).unwrap())
        .in_place("past", "present", TensorViewMut::from_slice(cache, &SHAPE).unwrap())
}

#[test]
fn in_place_tensor_scatter_does_not_copy() {
    let nodes = vec![
        NodeProto::new("Neg", ["present"], ["negated"]),
        NodeProto::new("Shape", ["past"], ["shape"]),
    ];
    let extra_outputs =
        [("negated", make_float_type("...")), ("shape", make_tensor_type(DType::INT64, "3"))];
    let (session, mut cache) = (make_scatter_session(nodes, &extra_outputs), [1.0, 2.0, 3.0]);
    session.run_with(make_update_request(8.0, 0, &mut cache).copy(Never)).unwrap();
    let bound_request =
        make_update_request(9.0, 2, &mut cache).copy(Never).output_device(Device::CPU);
    let outputs = session.run_with(bound_request).unwrap();
    assert_eq!((cache, get_floats(&outputs, "negated")), ([8.0, 2.0, 9.0], vec![-8.0, -2.0, -9.0]));
    assert_fails(outputs.get("present"), ErrorKind::Name, &[]);
}

#[test]
fn in_place_preserves_old_value_for_other_consumers() {
    let make_sub_nodes = || vec![NodeProto::new("Sub", ["present", "past"], ["change"])];
    let make_subgraph = || make_branch(make_sub_nodes(), &["change"], "...");
    let branch_nodes = vec![
        NodeProto::new("Equal", ["index", "index"], ["condition"]),
        make_if_node(&["y"], make_subgraph(), make_subgraph()),
    ];
    for (nodes, name, expected) in [
        (make_sub_nodes(), "change", [0.0, 6.0, 0.0]),
        (branch_nodes, "y", [0.0, 6.0, 0.0]),
        (vec![], "past", [1.0, 2.0, 3.0]),
    ] {
        let (session, mut cache) =
            (make_scatter_session(nodes, &[(name, make_float_type("..."))]), [1.0, 2.0, 3.0]);
        let result = session.run_with(make_update_request(8.0, 1, &mut cache).copy(Never));
        assert_fails(result, ErrorKind::CopyRequired(CopyReason::Shared), &["present", "in place"]);
        let outputs = session.run_with(make_update_request(8.0, 1, &mut cache)).unwrap();
        assert_eq!((cache, get_floats(&outputs, name)), ([1.0, 8.0, 3.0], expected.to_vec()));
    }
}

#[test]
fn in_place_copies_for_other_operators() {
    let declarations = [("a", make_float_type("2 2")), ("b", make_float_type("2 2"))];
    let nodes = vec![NodeProto::new("Transpose", ["a"], ["transposed"])];
    let session = make_session(make_model(
        nodes,
        &declarations,
        &[("transposed", make_float_type("2 2")), declarations[0].clone()],
    ));
    let (mut a, mut b) = ([1.0f32, 2.0, 3.0, 4.0], [0.0f32; 4]);
    let request = Request::new()
        .in_place("a", "transposed", TensorViewMut::from_slice(&mut a, &[2, 2]).unwrap())
        .in_place("b", "a", TensorViewMut::from_slice(&mut b, &[2, 2]).unwrap());
    session.run_with(request).unwrap();
    assert_eq!((a, b), ([1.0, 3.0, 2.0, 4.0], [1.0, 2.0, 3.0, 4.0]));
}

#[test]
fn in_place_validates_buffer_as_input_and_output() {
    let (session, mut cache) = (make_scatter_session(vec![], &[]), [1.0, 2.0, 3.0]);
    let duplicate_request = make_update_request(0.0, 0, &mut cache)
        .input("past", Tensor::zeros(DType::FLOAT32, &SHAPE).unwrap());
    assert_fails(session.run_with(duplicate_request), ErrorKind::Name, &["\"past\" is fed twice"]);
    assert_fails(
        session.run_with(make_update_request(0.0, 3, &mut cache)),
        ErrorKind::Runtime,
        &["TensorScatter"],
    );
    let flat = TensorViewMut::from_slice(&mut cache, &[3]).unwrap();
    let result = session.run_with(Request::new().in_place("past", "present", flat));
    assert_fails(result, ErrorKind::Shape, &["input \"past\"", "float32[3]"]);
    assert_eq!(cache, [1.0, 2.0, 3.0]);
}
