use std::sync::Arc;

use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{assert_fails, models::*};

use crate::{get_floats, make_vector};

fn make_pass_through_session() -> Session {
    let declarations = [("x", make_float_type("...")), ("y", make_float_type("..."))];
    make_session(make_model(
        vec![NodeProto::new("Neg", ["x"], ["y"])],
        &declarations[..1],
        &declarations,
    ))
}

/// Wraps `values` in a tensor that owns a clone of the `Arc`.
fn wrap_values(values: &Arc<Vec<f32>>, offset: usize, shape: &[i64], strides: &[i64]) -> Tensor {
    let parts =
        RawParts::new(values[offset..].as_ptr().cast(), DType::FLOAT32, shape).strides(strides);
    unsafe { Tensor::from_raw_parts(parts, Access::ReadOnly, values.clone(), Never) }.unwrap()
}

#[test]
fn run_copies_output_that_is_an_input() {
    let memory = Arc::new(vec![1.0, 2.0]);
    let outputs =
        make_pass_through_session().run([("x", wrap_values(&memory, 0, &[2], &[1]))]).unwrap();
    assert_ne!(outputs.tensor("x").unwrap().data_ptr(), memory.as_ptr().cast());
    assert_eq!((get_floats(&outputs, "x"), Arc::strong_count(&memory)), (vec![1.0, 2.0], 1));
}

#[test]
fn run_with_copy_never_shares_output_that_is_an_input() {
    let memory = Arc::new(vec![1.0, 2.0]);
    let request = Request::new().input("x", wrap_values(&memory, 0, &[2], &[1])).copy(Never);
    let outputs = make_pass_through_session().run_with(request).unwrap();
    let (x, y) = (outputs.tensor("x").unwrap().clone(), outputs.tensor("y").unwrap().clone());
    drop(outputs);
    assert_eq!(
        (x.data_ptr(), x.is_readonly(), Arc::strong_count(&memory)),
        (memory.as_ptr().cast(), true, 2)
    );
    drop(x);
    assert_eq!((Arc::strong_count(&memory), y.as_slice::<f32>().unwrap()), (1, &[-1.0, -2.0][..]));
}

#[test]
fn run_copies_output_that_is_a_borrowed_view() {
    let (session, mut values) = (make_pass_through_session(), vec![1.0f32, 2.0]);
    let make_request = || Request::new().input("x", TensorView::from_slice(&values, &[2]).unwrap());
    assert_fails(
        session.run_with(make_request().copy(Never)),
        ErrorKind::CopyRequired(CopyReason::Borrowed),
        &["output \"x\""],
    );
    let outputs = session.run_with(make_request()).unwrap();
    values.fill(0.0);
    assert_eq!(get_floats(&outputs, "x"), [1.0, 2.0]);
}

#[test]
fn run_copies_strided_inputs() {
    let (session, memory) = (make_pass_through_session(), Arc::new(vec![1.0, 2.0, 3.0, 4.0]));
    for (offset, strides, expected) in [
        (0, [1, 2], [1.0, 3.0, 2.0, 4.0]),
        (3, [-2, -1], [4.0, 3.0, 2.0, 1.0]),
        (1, [0, 1], [2.0, 3.0, 2.0, 3.0]),
    ] {
        let x = wrap_values(&memory, offset, &[2, 2], &strides);
        for input in [Input::from(&x), x.view().into()] {
            let result = session.run_with(Request::new().input("x", input.clone()).copy(Never));
            assert_fails(result, ErrorKind::CopyRequired(CopyReason::Strided), &["input \"x\""]);
            let outputs = session.run([("x", input)]).unwrap();
            assert_eq!(
                (get_floats(&outputs, "x"), get_floats(&outputs, "y")),
                (expected.to_vec(), expected.map(|v| -v).to_vec())
            );
        }
    }
}

#[test]
fn run_accepts_empty_input_with_any_strides_and_null_pointer() {
    let parts =
        RawParts::new(std::ptr::null(), DType::FLOAT32, &[1, 8, 0, 4]).strides(&[9, -1, 0, 77]);
    let x = unsafe { TensorView::from_raw_parts(parts) }.unwrap();
    for (_, value) in make_pass_through_session()
        .run_with(Request::new().input("x", x).copy(Never))
        .unwrap()
        .iter()
    {
        let tensor = value.as_tensor().unwrap();
        assert_eq!(
            (tensor.shape(), tensor.as_slice::<f32>().unwrap()),
            (&[1, 8, 0, 4][..], &[][..])
        );
    }
}

#[test]
fn run_returns_exclusively_owned_outputs() {
    let nodes =
        vec![NodeProto::new("Identity", ["w"], ["a"]), NodeProto::new("Identity", ["a"], ["b"])];
    let outputs = ["w", "a", "b"].map(|name| (name, make_float_type("300")));
    let session =
        make_session(with_weight(make_model(nodes, &[], &outputs), "w", &make_vector(&[5.0; 300])));
    // Writing to an output must not modify the session's weight or another output.
    for value in (0..2).flat_map(|_| session.run_with(Request::new()).unwrap().into_values()) {
        let mut tensor = value.into_tensor().unwrap();
        assert_eq!(tensor.as_slice::<f32>().unwrap(), [5.0; 300]);
        tensor.as_mut_slice::<f32>().unwrap().fill(0.0);
    }
    assert_eq!(get_floats(&session.run_with(Request::new()).unwrap(), "b"), [5.0; 300]);
}

#[test]
fn outputs_outlive_session() {
    let nodes =
        vec![NodeProto::new("Identity", ["w"], ["a"]), NodeProto::new("Identity", ["a"], ["b"])];
    let outputs = ["w", "a", "b"].map(|name| (name, make_float_type("300")));
    let session =
        make_session(with_weight(make_model(nodes, &[], &outputs), "w", &make_vector(&[5.0; 300])));
    let outputs = session.run_with(Request::new()).unwrap();
    drop(session);
    let b = std::thread::spawn(move || get_floats(&outputs, "b")).join().unwrap();
    assert_eq!(b, [5.0; 300]);
}

#[test]
fn concurrent_runs_share_session_and_input() {
    let nodes = vec![NodeProto::new("Add", ["shared", "addend"], ["y"])];
    let session = make_session(make_model(
        nodes,
        &[("shared", make_float_type("2")), ("addend", make_float_type("1"))],
        &[("y", make_float_type("2"))],
    ));
    let shared = make_vector(&[0.0, 0.5]);
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let (session, shared) = (&session, &shared);
            scope.spawn(move || {
                for addend in (0..500).map(|run| (thread * 500 + run) as f32) {
                    let outputs = session
                        .run([("shared", shared), ("addend", &make_vector(&[addend]))])
                        .unwrap();
                    assert_eq!(get_floats(&outputs, "y"), [addend, addend + 0.5]);
                }
            });
        }
    });
}

#[test]
fn allocate_returns_tensor_that_outlives_the_session() {
    let session = make_session(make_negate_model());
    let mut buffer = session.allocate(DType::FLOAT32, &[2], Device::CPU).unwrap();
    assert_eq!(buffer.as_slice::<f32>().unwrap(), [0.0; 2]);
    session
        .run_with(
            Request::new()
                .input("x", make_vector(&[1.0, 2.0]))
                .output_into("y", buffer.view_mut(Never).unwrap()),
        )
        .unwrap();
    assert_fails(
        session.allocate(DType::FLOAT32, &[2], Device::cuda(0)),
        ErrorKind::Device,
        &["cuda:0"],
    );
    drop(session);
    assert_eq!(buffer.as_slice::<f32>().unwrap(), [-1.0, -2.0]);
}
