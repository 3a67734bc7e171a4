//! Session creation from a path, bytes or a `Model`.

use std::{fs, sync::Arc};

use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{assert_fails, load_runtime, models::*, run_oracle};

use crate::*;

fn make_options() -> SessionOptions {
    load_runtime();
    SessionOptions::new().threads(1)
}

fn make_borrowing_session(model: ModelProto) -> Session {
    Session::from_model(&Model::new(model), &make_options()).unwrap()
}

#[test]
fn from_model_borrows_weight_for_session_lifetime() {
    let address = CustomOp::new("demo", "Address", |context| {
        let address = context.input(0)?.data_ptr().addr() as u64;
        context.set_output(0, &Tensor::from_vec(vec![address], &[])?.into())
    });
    let options = make_options().op(address.input(DType::FLOAT32).output(DType::UINT64));
    let mut node = NodeProto::new("Address", ["w"], ["y"]);
    node.domain = Some("demo".into());
    let mut proto = make_model(vec![node], &[], &[("y", make_tensor_type(DType::UINT64, ""))]);
    proto.opset_import.push(OperatorSetIdProto::new("demo", 1));
    let assert_weight_address = |model: Model| {
        let weight = model.tensor("w").unwrap().to_tensor(Never).unwrap().data_ptr().addr();
        let session = Session::from_model(&model, &options).unwrap();
        drop(model);
        let outputs = session.run_with(Request::new()).unwrap();
        let kernel_address = outputs.tensor("y").unwrap().as_slice::<u64>().unwrap()[0];
        // ONNX Runtime before 1.31 copies borrowed weights.
        assert_eq!(kernel_address == weight as u64, is_runtime_at_least(31));
        session
    };

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let model = Model::new(with_weight(proto, "w", &make_vector(&[0.0; 1024])));
    model.save(&path, SaveOptions::new().external_data(ExternalData::Always)).unwrap();
    let memory = Arc::new([1.0f32; 1024]);
    let parts = RawParts::new(memory.as_ptr().cast(), DType::FLOAT32, &[1024]);
    let weight = unsafe { Tensor::from_raw_parts(parts, Access::ReadOnly, memory.clone(), Never) };
    let mut edited = Model::open(&path).unwrap();
    edited.replace("w", &weight.unwrap().into()).unwrap();
    let session = assert_weight_address(edited);
    assert_eq!(Arc::strong_count(&memory), 2);
    drop(session);
    assert_eq!(Arc::strong_count(&memory), 1);
}

#[test]
fn from_model_matches_open_for_every_tensor_location() {
    let directory = tempfile::tempdir().unwrap();
    let (inline, external) = (directory.path().join("a.onnx"), directory.path().join("b.onnx"));
    run_oracle("models", "write_model_with_nested_tensors", &[&inline]);
    let model = Model::open(&inline).unwrap();
    model.save(&external, SaveOptions::new().external_data(ExternalData::Always)).unwrap();
    let compute_y = |session: Result<Session>| {
        get_floats(&session.unwrap().run_with(Request::new()).unwrap(), "y")
    };
    let expected =
        compute_y(Session::open(&inline, &make_options().optimization(OptimizationLevel::None)));
    assert_eq!(compute_y(Session::open(&inline, &make_options())), expected);
    for model in [model, Model::open(&external).unwrap()] {
        assert_eq!(compute_y(Session::from_model(&model, &make_options())), expected);
    }
}

#[test]
fn from_model_inlines_weights_that_shape_inference_reads() {
    assert_eq!(run_and_get_last(&make_borrowing_session(make_split_model())), 0.0);

    let mut outer = make_split_model();
    let graph = outer.graph.as_mut().unwrap();
    let mut function = FunctionProto::default();
    (function.name, function.domain) = (Some("Last".into()), Some("local".into()));
    (function.input, function.output) = (vec!["x".into(), "split_sizes".into()], vec!["y".into()]);
    function.opset_import = outer.opset_import.clone();
    function.node =
        std::mem::replace(&mut graph.node, vec![NodeProto::new("Last", ["x", "sizes"], ["y"])]);
    function.node[0].input[1] = "split_sizes".into();
    graph.node[0].domain = function.domain.clone();
    outer.functions.push(function);
    outer.opset_import.push(OperatorSetIdProto::new("local", 1));
    assert_eq!(run_and_get_last(&make_borrowing_session(outer)), 0.0);
}

#[test]
fn optimization_does_not_modify_borrowed_weights() {
    let (kernel, twos) =
        (Tensor::from_vec(vec![1.0f32; 512], &[512, 1, 1, 1]).unwrap(), make_vector(&[2.0; 512]));
    let nodes = vec![
        NodeProto::new("Conv", ["x", "kernel"], ["c"]),
        NodeProto::new("BatchNormalization", ["c", "twos", "twos", "twos", "twos"], ["y"]),
    ];
    let model = make_model(
        nodes,
        &[("x", make_float_type("1 1 1 1"))],
        &[("y", make_float_type("1 512 1 1"))],
    );
    let model = with_weight(with_weight(model, "kernel", &kernel), "twos", &twos);
    let x = Tensor::from_vec(vec![4.0f32], &[1, 1, 1, 1]).unwrap();
    let compute_y = |session: Session| get_floats(&session.run([("x", &x)]).unwrap(), "y");
    assert_eq!(compute_y(make_borrowing_session(model.clone())), compute_y(make_session(model)));
    assert_eq!(
        (kernel.as_slice().unwrap(), twos.as_slice().unwrap()),
        (&[1.0f32; 512][..], &[2.0f32; 512][..])
    );
}

#[test]
fn run_copies_output_that_is_a_borrowed_weight() {
    let weight = make_vector(&[3.0; 1024]);
    let session = make_borrowing_session(with_weight(
        make_model(vec![], &[], &[("w", make_float_type("1024"))]),
        "w",
        &weight,
    ));
    let mut output =
        session.run_with(Request::new()).unwrap().into_values().remove(0).into_tensor().unwrap();
    output.as_mut_slice::<f32>().unwrap().fill(0.0);
    assert_eq!(weight.as_slice::<f32>().unwrap(), [3.0; 1024]);
}

#[test]
fn session_runs_after_model_file_is_overwritten() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    for options in [
        make_options(),
        make_options().cache(directory.path().join("cache")),
        make_options().base_dir("."),
    ] {
        Model::new(make_add_model(5.0)).save(&path, SaveOptions::new()).unwrap();
        let session = Session::open(&path, &options).unwrap();
        fs::write(&path, b"").unwrap();
        assert_eq!(run_and_get_last(&session), 5.0);
    }
}

#[test]
fn base_dir_and_config_key_locate_external_data() {
    let (data_directory, other_directory) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (path, other_path) =
        (data_directory.path().join("m.onnx"), other_directory.path().join("m.onnx"));
    let make_external_options = || SaveOptions::new().external_data(ExternalData::Always);
    Model::new(make_add_model(5.0)).save(&path, make_external_options()).unwrap();
    Model::new(make_add_model(6.0)).save(&other_path, make_external_options()).unwrap();
    let bytes = fs::read(&path).unwrap();
    let key = "session.model_external_initializers_file_folder_path";
    let config_options = make_options().config(key, data_directory.path().to_str().unwrap());
    for session in [
        Session::from_bytes(&bytes, &make_options().base_dir(data_directory.path())),
        Session::from_bytes(&bytes, &config_options),
        Session::from_bytes(&bytes, &config_options.clone().cache(other_directory.path())),
        Session::open(&other_path, &make_options().base_dir(data_directory.path())),
        Session::open(&other_path, &config_options),
        Session::open(&other_path, &config_options.clone().cache(other_directory.path())),
    ] {
        let session = session.unwrap();
        assert_eq!((run_and_get_last(&session), session.warnings()), (5.0, &[][..]));
    }
    fs::remove_file(data_directory.path().join("m.onnx.data")).unwrap();
    let result = Session::from_model(&Model::open(&path).unwrap(), &make_options());
    assert_fails(result, ErrorKind::Io(std::io::ErrorKind::NotFound), &["m.onnx.data", "\"w\""]);
}

#[cfg(unix)]
#[test]
fn base_dir_accepts_hub_cache_symlinks() {
    let (blobs, snapshot) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let external = SaveOptions::new().external_data(ExternalData::Always);
    Model::new(make_add_model(5.0)).save(blobs.path().join("m.onnx"), external).unwrap();
    for name in ["m.onnx", "m.onnx.data"] {
        std::os::unix::fs::symlink(blobs.path().join(name), snapshot.path().join(name)).unwrap();
    }
    let session =
        Session::open(snapshot.path().join("m.onnx"), &make_options().base_dir(snapshot.path()));
    assert_eq!(run_and_get_last(&session.unwrap()), 5.0);
}
