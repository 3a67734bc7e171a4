//! Safe calls for which unguarded ONNX Runtime would expose uninitialized or aliased memory.

use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{assert_fails, load_runtime, models::*};

use crate::{get_floats, make_bool_scalar, make_vector};

const NONCANONICAL_BOOLS: [u8; 4] = [255, 0, 2, 0];

fn make_bool_tensor(bytes: &[u8]) -> Tensor {
    let shape = [bytes.len() as i64];
    Tensor::from_bytes(bytes.to_vec(), DType::BOOL, &shape, ByteOrder::HOST, Never).unwrap()
}

/// Builds a model where `kept` is `x` compressed by `mask`, and `inverse` is `Not(mask)`.
fn make_mask_model(mut nodes: Vec<NodeProto>, inputs: &[(&str, ValueType)]) -> ModelProto {
    nodes.push(NodeProto::new("Compress", ["x", "mask"], ["kept"]));
    nodes.push(NodeProto::new("Not", ["mask"], ["inverse"]));
    let inputs = [&[("x", make_float_type("n"))], inputs].concat();
    make_model(
        nodes,
        &inputs,
        &[("kept", make_float_type("?")), ("inverse", make_tensor_type(DType::BOOL, "n"))],
    )
}

/// Runs a [`make_mask_model`] model whose mask is `NONCANONICAL_BOOLS` repeated `repeat_count`
/// times, and checks both outputs.
#[track_caller]
fn assert_masks(session: &Session, request: Request<'_>, repeat_count: usize) {
    let x = make_vector(&[1.0, 2.0, 3.0, 4.0].repeat(repeat_count));
    let outputs = session.run_with(request.input("x", x)).unwrap();
    assert_eq!(get_floats(&outputs, "kept"), [1.0, 3.0].repeat(repeat_count));
    assert_eq!(
        outputs.tensor("inverse").unwrap().as_bytes().unwrap(),
        [0, 1, 0, 1].repeat(repeat_count)
    );
}

#[test]
fn bool_input_treats_nonzero_bytes_as_true() {
    let session =
        make_session(make_mask_model(vec![], &[("mask", make_tensor_type(DType::BOOL, "n"))]));
    let mask = make_bool_tensor(&NONCANONICAL_BOOLS);
    let strided_bytes = [255u8, 9, 0, 9, 2, 9, 0];
    let parts = RawParts::new(strided_bytes.as_ptr().cast(), DType::BOOL, &[4]).strides(&[2]);
    let strided = unsafe { TensorView::from_raw_parts(parts) }.unwrap();
    for input in [Input::from(&mask), mask.view().into(), strided.into()] {
        for copy in [IfNeeded, Always] {
            assert_masks(&session, Request::new().input("mask", input.clone()).copy(copy), 1);
        }
    }
    assert_eq!(mask.as_bytes().unwrap(), NONCANONICAL_BOOLS);

    let expected_kind = ErrorKind::CopyRequired(CopyReason::BoolBytes);
    let run_without_copy = |mask: Input<'_>| {
        session.run_with(
            Request::new().input("x", make_vector(&[0.0; 4])).input("mask", mask).copy(Never),
        )
    };
    assert_fails(run_without_copy((&mask).into()), expected_kind, &["input \"mask\"", "0 or 1"]);
    assert_fails(run_without_copy(mask.view().into()), expected_kind, &["input \"mask\""]);
    assert_fails(interop::BorrowedValue::new(&mask.view()), expected_kind, &[]);
    assert!(run_without_copy(make_bool_tensor(&[1, 0, 1, 0]).into()).is_ok());
}

#[test]
fn bool_sequence_input_treats_nonzero_bytes_as_true() {
    let nodes = vec![NodeProto::new("SequenceAt", ["masks", "last"], ["mask"])];
    let masks = ValueType::Sequence(make_tensor_type(DType::BOOL, "n").into());
    let last = Tensor::from_vec(vec![-1i64], &[]).unwrap();
    let session =
        make_session(with_weight(make_mask_model(nodes, &[("masks", masks)]), "last", &last));
    let masks = Value::Sequence(vec![
        make_bool_tensor(&[0; 4]).into(),
        make_bool_tensor(&NONCANONICAL_BOOLS).into(),
    ]);
    assert_masks(&session, Request::new().input("masks", masks), 1);
}

#[test]
fn run_op_treats_nonzero_bool_bytes_as_true() {
    load_runtime();
    let get_first_bytes =
        |values: Vec<Value>| values[0].as_tensor().unwrap().as_bytes().unwrap().to_vec();
    assert_eq!(
        get_first_bytes(run_op(&Op::new("Not"), [make_bool_tensor(&NONCANONICAL_BOOLS)]).unwrap()),
        [0, 1, 0, 1]
    );
    let constant = Op::new("Constant").attribute("value", make_bool_tensor(&NONCANONICAL_BOOLS));
    assert_eq!(
        get_first_bytes(run_op(&constant, [(); 0].map(|()| Value::None)).unwrap()),
        [1, 0, 1, 0]
    );
}

#[test]
fn bool_weight_treats_nonzero_bytes_as_true() {
    load_runtime();
    let directory = tempfile::tempdir().unwrap();
    let (path, unoptimized) = (
        directory.path().join("m.onnx"),
        SessionOptions::new().optimization(OptimizationLevel::None),
    );
    for (repeat_count, external) in [(1, ExternalData::Never), (500, ExternalData::Always)] {
        let mask = make_bool_tensor(&NONCANONICAL_BOOLS.repeat(repeat_count));
        let constant =
            AttributeProto::tensor("value", TensorProto::from_tensor("", &mask, Never).unwrap());
        let constant_node_model = make_mask_model(
            vec![NodeProto::new("Constant", [""; 0], ["mask"]).with(constant)],
            &[],
        );
        for proto in [with_weight(make_mask_model(vec![], &[]), "mask", &mask), constant_node_model]
        {
            let model = Model::new(proto);
            model.save(&path, SaveOptions::new().external_data(external)).unwrap();
            let bytes = std::fs::read(&path).unwrap();
            for session in [
                Session::from_model(&model, &unoptimized),
                Session::open(&path, &unoptimized),
                Session::from_bytes(&bytes, &unoptimized.clone().base_dir(directory.path())),
                Session::open(&path, &unoptimized.clone().cache(directory.path().join("cache"))),
            ] {
                assert_masks(&session.unwrap(), Request::new(), repeat_count);
            }
        }
    }
}

/// Encodes `model` with a bool initializer `name` whose four bytes are stored in `mask.bin`.
fn with_external_mask(mut model: ModelProto, name: &str, length: &str) -> Vec<u8> {
    let mut mask = TensorProto::default();
    (mask.name, mask.data_type, mask.dims) = (Some(name.into()), Some(9), vec![4]);
    mask.data_location = Some(1);
    let entries = [("location", "mask.bin"), ("length", length)];
    mask.external_data = entries.map(|(key, value)| StringStringEntryProto::new(key, value)).into();
    model.graph.as_mut().unwrap().initializer.push(mask);
    dlferry_codec::internal::encode_unaligned(&model).unwrap()
}

#[test]
fn external_bool_weight_is_validated_only_if_consumed() {
    load_runtime();
    let directory = tempfile::tempdir().unwrap();
    let open_session = |bytes: Vec<u8>| {
        Session::from_bytes(&bytes, &SessionOptions::new().base_dir(directory.path()))
    };
    let open_with_length =
        |length| open_session(with_external_mask(make_mask_model(vec![], &[]), "mask", length));
    assert_fails(open_with_length("4"), ErrorKind::Io(std::io::ErrorKind::NotFound), &["mask.bin"]);
    let unused = open_session(with_external_mask(crate::make_add_model(5.0), "unused", "4"));
    assert_eq!(crate::run_and_get_last(&unused.unwrap()), 5.0);

    std::fs::write(directory.path().join("mask.bin"), NONCANONICAL_BOOLS).unwrap();
    assert_masks(&open_with_length("0").unwrap(), Request::new(), 1);
    std::fs::write(directory.path().join("mask.bin"), [1, 0, 255, 0]).unwrap();
    assert_fails(open_with_length("2"), ErrorKind::Runtime, &["mask"]);
}

fn make_duplicate_output_session() -> Session {
    let y = ("y", make_float_type("n"));
    let nodes = vec![NodeProto::new("Neg", ["x"], ["y"])];
    make_session(make_model(
        nodes,
        &[("x", make_float_type("n"))],
        &[y.clone(), ("x", make_float_type("n")), y],
    ))
}

#[test]
fn duplicate_outputs_are_never_mutably_aliased() {
    let session = make_duplicate_output_session();
    let make_request = || Request::new().input("x", make_vector(&[1.0, -2.0]));
    for request in [
        make_request(),
        make_request().outputs(["y", "x", "y"]),
        make_request().output_device(Device::CPU),
        make_request().outputs(["y", "x", "y"]).output_device(Device::CPU),
    ] {
        let values = session.run_with(request).unwrap().into_values();
        let [mut first, _, mut second] =
            <[Value; 3]>::try_from(values).unwrap().map(|value| value.into_tensor().unwrap());
        assert!(first.as_bytes_mut().is_err() && second.as_bytes_mut().is_err());
        first.view_mut(IfNeeded).unwrap().as_mut_slice::<f32>().unwrap().fill(0.0);
        assert_eq!(second.as_mut_slice::<f32>().unwrap(), [-1.0, 2.0]);
    }
}

#[test]
fn output_into_fills_buffer_of_duplicate_output() {
    let mut buffer = [7.0f32; 2];
    let request = Request::new()
        .input("x", make_vector(&[1.0, -2.0]))
        .output_into("y", TensorViewMut::from_slice(&mut buffer, &[2]).unwrap());
    let outputs = make_duplicate_output_session().run_with(request).unwrap();
    assert_eq!((buffer, outputs.iter().len()), ([-1.0, 2.0], 1));
}

#[test]
fn if_branch_supports_duplicate_outputs() {
    let [none, all] = [OptimizationLevel::None, OptimizationLevel::All];
    for (shape, level) in [("2", none), ("2", all), ("...", none), ("...", all)] {
        let make_duplicate_output_branch =
            |op| make_branch(vec![NodeProto::new(op, ["x"], ["inner"])], &["inner"; 2], shape);
        let model = make_model(
            vec![make_if_node(
                &["a", "b"],
                make_duplicate_output_branch("Neg"),
                make_duplicate_output_branch("Abs"),
            )],
            &[("x", make_float_type("2")), ("condition", make_tensor_type(DType::BOOL, ""))],
            &[("a", make_float_type("2")), ("b", make_float_type("2"))],
        );
        let session = make_session_with(model, SessionOptions::new().optimization(level)).unwrap();
        for (condition, expected) in [(true, [-1.5, 2.5]), (false, [1.5, 2.5])] {
            let outputs = session
                .run([("x", make_vector(&[1.5, -2.5])), ("condition", make_bool_scalar(condition))])
                .unwrap();
            assert_eq!([get_floats(&outputs, "a"), get_floats(&outputs, "b")], [expected; 2]);
        }
    }
}

#[test]
fn scan_body_supports_inputs_as_outputs() {
    let declarations = [("state", make_float_type("2")), ("row", make_float_type("2"))];
    let body = *make_model(vec![], &declarations, &declarations).graph.unwrap();
    let scan = NodeProto::new("Scan", ["start", "rows"], ["end", "same_rows"])
        .with(AttributeProto::graph("body", body))
        .with(AttributeProto::int("num_scan_inputs", 1));
    let inputs = [("start", make_float_type("2")), ("rows", make_float_type("3 2"))];
    let session = make_session(make_model(
        vec![scan],
        &inputs,
        &[("end", make_float_type("2")), ("same_rows", make_float_type("3 2"))],
    ));
    let rows = [1.5f32, 2.5, 3.5, 4.5, 5.5, 6.5];
    let feeds = [
        ("start", make_vector(&[7.5, 8.5])),
        ("rows", Tensor::from_slice(&rows, &[3, 2]).unwrap()),
    ];
    let outputs = session.run(feeds).unwrap();
    assert_eq!(
        (get_floats(&outputs, "end"), get_floats(&outputs, "same_rows")),
        (vec![7.5, 8.5], rows.into())
    );
}

#[test]
fn output_into_rejects_absent_optional() {
    let make_optional_type = || ValueType::Optional(make_float_type("1").into());
    let nodes = vec![NodeProto::new("Identity", ["x"], ["y"])];
    let session = make_session(make_model(
        nodes,
        &[("x", make_optional_type())],
        &[("x", make_optional_type()), ("y", make_optional_type())],
    ));
    for name in ["x", "y"] {
        let run_into_buffer = |x: Value| {
            let mut buffer = [7.0f32];
            let view = TensorViewMut::from_slice(&mut buffer, &[1]).unwrap();
            session.run_with(Request::new().input("x", x).output_into(name, view)).map(|_| buffer)
        };
        assert_eq!(run_into_buffer(make_vector(&[3.0]).into()).unwrap(), [3.0]);
        assert_fails(run_into_buffer(Value::None), ErrorKind::DType, &[name, "none"]);
    }
}

#[test]
fn training_batch_normalization_does_not_modify_inputs_or_weights() {
    load_runtime();
    let make_ones = || make_vector(&[1.0; 512]);
    let inputs = ["x", "ones", "ones", "mean_alias", "variance"];
    let nodes = vec![
        NodeProto::new("Identity", ["mean"], ["mean_alias"]),
        NodeProto::new("BatchNormalization", inputs, ["y", "new_mean", "new_variance"])
            .with(AttributeProto::int("training_mode", 1)),
    ];
    let declarations = [("x", make_float_type("2 512")), ("mean", make_float_type("512"))];
    let (mean, variance) = (make_ones(), make_ones());
    let model = with_weight(
        make_model(nodes, &declarations, &[("y", make_float_type("2 512"))]),
        "ones",
        &make_ones(),
    );
    let model = Model::new(with_weight(model, "variance", &variance));
    let session =
        Session::from_model(&model, &SessionOptions::new().optimization(OptimizationLevel::None))
            .unwrap();
    let x = Tensor::from_vec([[4.0f32; 512], [8.0; 512]].concat(), &[2, 512]).unwrap();
    let outputs = session.run([("x", &x), ("mean", &mean)]).unwrap();
    assert!((get_floats(&outputs, "y")[512] - 2.0).abs() < 1e-4);
    for unmodified in [&mean, &variance] {
        assert_eq!(unmodified.as_slice::<f32>().unwrap(), [1.0; 512]);
    }
    let result = session.run_with(Request::new().input("x", &x).input("mean", &mean).copy(Never));
    assert_fails(result, ErrorKind::CopyRequired(CopyReason::Shared), &["\"mean\"", "Batch"]);
}

#[test]
fn from_bytes_copies_buffer_that_the_session_retains() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.ort");
    make_session_with(crate::make_add_model(5.0), SessionOptions::new().save_optimized(&path))
        .unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    let options = SessionOptions::new()
        .config("session.use_ort_model_bytes_directly", "1")
        .config("session.use_ort_model_bytes_for_initializers", "1");
    let session = Session::from_bytes(&bytes, &options).unwrap();
    bytes.fill(0);
    assert_eq!(crate::run_and_get_last(&session), 5.0);
    std::hint::black_box(bytes);
}

#[test]
fn run_reports_allocation_failure() {
    let nodes = vec![NodeProto::new("ConstantOfShape", ["shape"], ["y"])];
    let declarations = [("shape", make_tensor_type(DType::INT64, "1"))];
    let session = make_session(make_model(nodes, &declarations, &[("y", make_float_type("n"))]));
    let run_with_len =
        |len: i64| session.run([("shape", Tensor::from_vec(vec![len], &[1]).unwrap())]);
    assert_fails(run_with_len(1 << 55), ErrorKind::Runtime, &["alloc"]);
    assert_eq!(get_floats(&run_with_len(2).unwrap(), "y"), [0.0; 2]);
}
