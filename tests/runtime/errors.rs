use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{assert_fails, models::*};

#[test]
fn run_reports_expected_and_actual_for_invalid_request() {
    let session = make_session(make_example_model());
    let make_zeros = |dtype, shape: &[i64]| Tensor::zeros(dtype, shape).unwrap();
    let valid_input = make_zeros(DType::FLOAT32, &[1, 3]);
    let expected = "expected float32[batch, 3]";
    assert_fails(session.run([("X", &valid_input)]), ErrorKind::Name, &["\"X\"", "\"x\""]);
    assert_fails(
        session.run([("x", &valid_input), ("x", &valid_input)]),
        ErrorKind::Name,
        &["twice"],
    );
    assert_fails(
        session.run_with(Request::new()),
        ErrorKind::Name,
        &["\"x\" is missing", expected],
    );
    assert_fails(
        session.run([("x", make_zeros(DType::FLOAT64, &[1, 3]))]),
        ErrorKind::DType,
        &["\"x\"", expected, "float64[1, 3]"],
    );
    assert_fails(
        session.run([("x", make_zeros(DType::FLOAT32, &[1, 4]))]),
        ErrorKind::Shape,
        &[expected, "float32[1, 4]"],
    );
    assert_fails(
        session.run([("x", make_zeros(DType::FLOAT32, &[3]))]),
        ErrorKind::Shape,
        &[expected, "float32[3]"],
    );
    assert_fails(session.run([("x", Value::None)]), ErrorKind::DType, &[expected, "none"]);
    assert_fails(
        session.run_with(Request::new().input("x", &valid_input).outputs(["z"])),
        ErrorKind::Name,
        &["\"z\"", "\"y\""],
    );
    assert_fails(
        session.run_with(Request::new().input("x", &valid_input).outputs([])),
        ErrorKind::InvalidArgument,
        &["at least one output"],
    );
}

#[test]
fn run_rejects_inaccessible_device() {
    let session = make_session(make_negate_model());
    for device in [Device::cuda(0), Device::from_dlpack(8, 0).unwrap()] {
        let parts = RawParts::new(std::ptr::without_provenance(0x1000), DType::FLOAT32, &[4])
            .device(device);
        let x = unsafe { Tensor::from_raw_parts(parts, Access::Writable, (), Never) }.unwrap();
        assert_fails(
            session.run([("x", &x)]),
            ErrorKind::Device,
            &["input \"x\"", &device.to_string()],
        );
        let request = Request::new().input("x", crate::make_vector(&[1.0])).output_device(device);
        assert_fails(session.run_with(request), ErrorKind::Device, &[&device.to_string()]);
    }
}

#[test]
fn unavailable_provider_error_lists_available_providers() {
    dlferry_support::load_runtime();
    let model = Model::new(make_negate_model()).to_bytes().unwrap();
    let open_with_provider =
        |name| Session::from_bytes(&model, &SessionOptions::new().provider(name));
    assert!(
        open_with_provider("cpu").is_ok()
            && open_with_provider("CPUExecutionProvider").is_ok()
            && open_with_provider("azure").is_ok()
    );
    assert_fails(
        open_with_provider("cuda"),
        ErrorKind::Unsupported,
        &["\"cuda\"", "CPUExecutionProvider"],
    );
}

#[test]
fn open_error_names_the_file() {
    dlferry_support::load_runtime();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("bad.onnx");
    let open_session = || Session::open(&path, &SessionOptions::new());
    assert_fails(open_session(), ErrorKind::Io(std::io::ErrorKind::NotFound), &["bad.onnx"]);
    std::fs::write(&path, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_fails(open_session(), ErrorKind::WrongFormat, &["bad.onnx", "Git LFS"]);

    let declarations = [("x", make_float_type("..."))];
    let node = NodeProto::new("NoSuchOperator", ["x", "x"], ["y"]);
    Model::new(make_model(vec![node], &declarations, &[("y", make_float_type("..."))]))
        .save(&path, SaveOptions::new())
        .unwrap();
    assert_fails(open_session(), ErrorKind::Runtime, &["bad.onnx", "NoSuchOperator"]);
}

#[test]
fn run_error_names_the_node() {
    let mut node = NodeProto::new("MatMul", ["x", "x"], ["y"]);
    node.name = Some("failing_node".into());
    let result = make_session(make_model(
        vec![node],
        &[("x", make_float_type("..."))],
        &[("y", make_float_type("..."))],
    ))
    .run([("x", Tensor::zeros(DType::FLOAT32, &[2, 3]).unwrap())]);
    assert_fails(result, ErrorKind::Runtime, &["failing_node"]);
}

#[test]
fn runtime_load_rejects_second_library() {
    let runtime = dlferry_support::load_runtime();
    assert_eq!(
        Runtime::load(runtime.path().parent().unwrap()).unwrap().version(),
        runtime.version()
    );
    assert_fails(Runtime::load("elsewhere.so"), ErrorKind::InvalidArgument, &["is already loaded"]);
}
