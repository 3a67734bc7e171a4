use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{assert_fails, models::*};

use crate::{get_floats, make_vector};

/// Creates a session with the outputs `-x`, `|x|`, `x` and the weight `w`.
fn make_four_output_session() -> Session {
    let nodes = vec![NodeProto::new("Neg", ["x"], ["neg"]), NodeProto::new("Abs", ["x"], ["abs"])];
    let outputs = [
        ("neg", make_float_type("n")),
        ("abs", make_float_type("n")),
        ("x", make_float_type("n")),
        ("w", make_float_type("2")),
    ];
    make_session(with_weight(
        make_model(nodes, &[("x", make_float_type("n"))], &outputs),
        "w",
        &make_vector(&[7.0, 8.0]),
    ))
}

fn make_request<'a>() -> Request<'a> {
    Request::new().input("x", make_vector(&[-1.0, 2.0]))
}

fn get_output_names(outputs: &Outputs) -> Vec<&str> {
    outputs.iter().map(|(name, _)| name).collect()
}

#[test]
fn session_reports_names_dtypes_and_symbolic_shapes() {
    let inputs = [
        ("a", make_float_type("batch 3 ?")),
        ("scalar", make_tensor_type(DType::INT64, "")),
        ("any", make_float_type("...")),
    ];
    let nodes =
        vec![NodeProto::new("Neg", ["any"], ["y"]), NodeProto::new("Neg", ["scalar"], ["z"])];
    let session = make_session(make_model(
        nodes,
        &inputs,
        &[("y", make_float_type("...")), ("z", make_tensor_type(DType::INT64, ""))],
    ));
    let format_value_infos = |declarations: &[ValueInfo]| {
        declarations
            .iter()
            .map(|info| format!("{} {}", info.name(), info.value_type()))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        format_value_infos(session.inputs()),
        ["a float32[batch, 3, ?]", "scalar int64[]", "any float32[...]"]
    );
    assert_eq!(format_value_infos(session.outputs()), ["y float32[...]", "z int64[]"]);
}

#[test]
fn outputs_follow_requested_order() {
    let session = make_four_output_session();
    assert_eq!(
        get_output_names(&session.run_with(make_request()).unwrap()),
        ["neg", "abs", "x", "w"]
    );
    let outputs = session.run_with(make_request().outputs(["abs", "neg", "abs"])).unwrap();
    assert_eq!(
        (get_output_names(&outputs), get_floats(&outputs, "neg")),
        (vec!["abs", "neg", "abs"], vec![1.0, -2.0])
    );
    assert_fails(outputs.get("w"), ErrorKind::Name, &["\"w\"", "\"abs\""]);
    let mut duplicate = outputs.into_values().remove(2).into_tensor().unwrap();
    assert_eq!(duplicate.as_mut_slice::<f32>().unwrap(), [1.0, 2.0]);
}

#[test]
fn output_into_fills_buffer_for_every_output_kind() {
    let session = make_four_output_session();
    for is_bound in [false, true] {
        for (name, expected) in [("neg", [1.0, -2.0]), ("x", [-1.0, 2.0]), ("w", [7.0, 8.0])] {
            let mut buffer = [0.0f32; 2];
            let request = make_request()
                .output_into(name, TensorViewMut::from_slice(&mut buffer, &[2]).unwrap());
            let outputs = session
                .run_with(if is_bound { request.output_device(Device::CPU) } else { request })
                .unwrap();
            assert_eq!((buffer, get_floats(&outputs, "abs")), (expected, vec![1.0, 2.0]), "{name}");
            assert!(!get_output_names(&outputs).contains(&name));
        }
    }
}

#[test]
fn output_into_rejects_mismatched_buffer() {
    let session = make_four_output_session();
    let run_into_buffer = |name, dtype, shape: &[i64]| {
        let mut buffer = Tensor::zeros(dtype, shape).unwrap();
        session.run_with(make_request().output_into(name, buffer.view_mut(Never).unwrap()))
    };
    assert_fails(
        run_into_buffer("neg", DType::INT32, &[2]),
        ErrorKind::DType,
        &["output \"neg\"", "float32", "int32"],
    );
    assert_fails(run_into_buffer("x", DType::FLOAT32, &[3]), ErrorKind::Shape, &["[2]", "[3]"]);
    for name in ["neg", "w"] {
        for shape in [&[1][..], &[3], &[2, 1]] {
            assert!(run_into_buffer(name, DType::FLOAT32, shape).is_err(), "{name} {shape:?}");
        }
    }
}

#[test]
fn run_overrides_initializer_that_is_an_input() {
    let declarations = [("x", make_float_type("1")), ("w", make_float_type("1"))];
    let model = make_model(
        vec![NodeProto::new("Add", ["x", "w"], ["y"])],
        &declarations,
        &[("y", make_float_type("1"))],
    );
    let session = make_session(with_weight(model, "w", &make_vector(&[10.0])));
    assert_eq!(session.inputs().len(), 1);
    assert_eq!(get_floats(&session.run([("x", make_vector(&[1.0]))]).unwrap(), "y"), [11.0]);
    assert_eq!(
        get_floats(
            &session.run([("w", make_vector(&[2.0])), ("x", make_vector(&[1.0]))]).unwrap(),
            "y"
        ),
        [3.0]
    );
}

#[test]
fn take_moves_out_only_the_named_output() {
    let mut outputs = make_four_output_session().run_with(make_request()).unwrap();
    let address = outputs.tensor("abs").unwrap().data_ptr();
    let mut taken = outputs.take_tensor("abs").unwrap();
    assert_eq!(taken.as_mut_slice::<f32>().unwrap().as_ptr().cast(), address);
    assert_fails(outputs.take("abs"), ErrorKind::Name, &["\"abs\"", "taken"]);
    assert_fails(outputs.get("abs"), ErrorKind::Name, &["\"abs\"", "taken"]);
    assert_eq!(get_floats(&outputs, "w"), [7.0, 8.0]);
    let descriptions: Vec<_> = outputs.into_values().iter().map(Value::to_string).collect();
    assert_eq!(descriptions, ["float32[2]", "none", "float32[2]", "float32[2]"]);
}

#[test]
fn take_rejects_unknown_name() {
    let mut outputs = make_four_output_session().run_with(make_request()).unwrap();
    assert_fails(outputs.take("other"), ErrorKind::Name, &["\"other\"", "\"neg\""]);
}

#[test]
fn run_accepts_maps_of_tensors_and_views() {
    use std::collections::{BTreeMap, HashMap};

    let declarations = [("a", make_float_type("2")), ("b", make_float_type("2"))];
    let outputs = [("y", make_float_type("2")), ("a", make_float_type("2"))];
    let session = make_session(make_model(
        vec![NodeProto::new("Sub", ["a", "b"], ["y"])],
        &declarations,
        &outputs,
    ));
    let (a, b) = (make_vector(&[5.0, 7.0]), [1.0f32, 2.0]);
    let view = TensorView::from_slice(&b, &[2]).unwrap();
    let tensors = HashMap::from([("a".to_owned(), a.clone()), ("b".to_owned(), make_vector(&b))]);
    let mixed = BTreeMap::from(inputs! { "b" => &view, "a" => &a });
    let runs = [
        session.run_map(&tensors),
        session.run_map(&mixed),
        session.run_with(Request::new().input_map(&mixed).copy(Never)),
        session.run(inputs! { "a" => a.clone(), &String::from("b") => view.clone() }),
    ];
    for (outputs, is_shared) in
        runs.map(Result::unwrap).into_iter().zip([false, false, true, false])
    {
        assert_eq!(get_floats(&outputs, "y"), [4.0, 5.0]);
        assert_eq!(outputs.tensor("a").unwrap().data_ptr() == a.data_ptr(), is_shared);
    }
}
