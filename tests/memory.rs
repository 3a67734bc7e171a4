//! Allocation counts of the zero-copy paths, and models larger than 2 GiB.
#![allow(unsafe_code)]

use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{
    allocations::{CountingAllocator, measure_allocations},
    assert_fails, models, run_oracle,
};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn tensor_files_allocate_payload_only_for_owned_load() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("large.pb");
    let mut tensor = Tensor::zeros(DType::FLOAT32, &[64, 1 << 20]).unwrap();
    *tensor.as_mut_slice().unwrap().last_mut().unwrap() = 7.0f32;
    let (_, save_allocations) =
        measure_allocations(|| save_tensor(&tensor, &path, "large").unwrap());
    assert!(save_allocations.bytes < 1 << 20, "{save_allocations:?}");
    let (_, load_allocations) = measure_allocations(|| load_tensor(&path, IfNeeded).unwrap());
    assert!(load_allocations.bytes < 260 << 20, "{load_allocations:?}");
    let (loaded, map_allocations) =
        measure_allocations(|| load_tensor(&path, Never).unwrap().into_dlpack(IfNeeded).unwrap());
    // The fields other than the payload are read into buffers of a fixed size.
    assert!(map_allocations.bytes < 64 << 10, "{map_allocations:?}");
    // SAFETY: the export keeps the mapping alive.
    let loaded = unsafe { Tensor::from_dlpack(loaded, Never) }.unwrap();
    assert_eq!(loaded.as_slice::<f32>().unwrap().last(), Some(&7.0));
}

#[test]
fn model_from_bytes_does_not_parse_typed_weights() {
    use protobuf::Message;
    let weight = onnx_protobuf::TensorProto {
        dims: vec![1 << 20],
        data_type: 7,
        int64_data: vec![5; 1 << 20],
        ..Default::default()
    };
    let mut model = onnx_protobuf::ModelProto::default();
    model.graph.mut_or_insert_default().initializer.push(weight);
    let bytes = model.write_to_bytes().unwrap();
    let (model, open_allocations) =
        measure_allocations(|| Model::from_bytes(bytes, ReadOptions::new()).unwrap());
    assert!(open_allocations.bytes < 4096, "{open_allocations:?}");
    assert!(
        model.tensors()[0].to_tensor(IfNeeded).unwrap().as_slice::<i64>().unwrap()
            == vec![5; 1 << 20]
    );
}

#[test]
fn tensor_exchange_allocates_at_most_once() {
    dlferry_support::load_runtime();
    let tensor = Tensor::zeros(DType::FLOAT32, &[2, 3, 4, 5]).unwrap();
    let (managed, export) = measure_allocations(|| tensor.into_dlpack(Never).unwrap());
    // SAFETY: the export keeps its memory alive.
    let (tensor, import) =
        measure_allocations(|| unsafe { Tensor::from_dlpack(managed, Never) }.unwrap());
    let (_, borrow) = measure_allocations(|| interop::BorrowedValue::new(&tensor.view()).unwrap());
    assert_eq!((export.count, import.count, borrow.count), (1, 1, 0));
}

#[test]
fn run_copies_no_input_or_output_of_real_model() {
    let directory = tempfile::tempdir().unwrap();
    let mut model =
        Model::open(run_oracle("models", "write_minilm_test_data", &[&directory.path()])).unwrap();
    // A graph input that is also an output exposes the address that ONNX Runtime received.
    let graph = model.proto_mut().graph.as_mut().unwrap();
    graph.output.extend(graph.input.clone());
    dlferry_support::load_runtime();
    let session = Session::from_bytes(&model.to_bytes().unwrap(), &SessionOptions::new()).unwrap();
    let inputs = ["input_ids", "attention_mask", "token_type_ids"].map(|name| {
        let path = directory.path().join(format!("{name}.pb"));
        save_tensor(&load_tensor(&path, IfNeeded).unwrap(), &path, name).unwrap();
        (name, load_tensor(path, Never).unwrap())
    });
    let make_request =
        || Request::new().inputs(inputs.iter().map(|(name, tensor)| (*name, tensor))).copy(Never);
    let expected = std::fs::read(directory.path().join("expected.bin")).unwrap();

    let (outputs, run_allocations) =
        measure_allocations(|| session.run_with(make_request()).unwrap());
    assert!(
        inputs
            .iter()
            .all(|(name, tensor)| outputs.tensor(name).unwrap().data_ptr() == tensor.data_ptr())
    );
    let hidden = outputs.tensor("last_hidden_state").unwrap();
    assert!(hidden.as_bytes().unwrap() == expected);
    assert!(run_allocations.bytes < 4096 && hidden.nbytes() > 300_000, "{run_allocations:?}");

    let mut buffer = Tensor::zeros(DType::FLOAT32, hidden.shape()).unwrap();
    let address = buffer.data_ptr();
    session
        .run_with(make_request().output_into("last_hidden_state", buffer.view_mut(Never).unwrap()))
        .unwrap();
    assert!(buffer.data_ptr() == address && buffer.as_bytes().unwrap() == expected);
}

#[test]
fn save_uses_external_data_above_2_gib() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("large.onnx");
    let mut gib_tensor = Tensor::zeros(DType::UINT8, &[1 << 30]).unwrap();
    *gib_tensor.as_bytes_mut().unwrap().last_mut().unwrap() = 9;
    let last = Tensor::from_vec(vec![-1i64], &[]).unwrap();
    let nodes = vec![NodeProto::new("Gather", ["b", "last"], ["y"])];
    let model = models::make_model(nodes, &[], &[("y", ValueType::fixed(DType::UINT8, &[]))]);
    let weights = [("a", &gib_tensor), ("b", &gib_tensor), ("last", &last)];
    let model = Model::new(
        weights
            .into_iter()
            .fold(model, |model, (name, tensor)| models::with_weight(model, name, tensor)),
    );

    assert_fails(model.to_bytes(), ErrorKind::Limit, &["2 GiB"]);
    assert_fails(
        model.save(&path, SaveOptions::new().external_data(ExternalData::Never)),
        ErrorKind::Limit,
        &["large.onnx"],
    );
    let saved = model.save(&path, SaveOptions::new()).unwrap();
    assert!(saved.warnings()[0].contains("would exceed 2 GiB") && saved.bytes() > 2 << 30);
    let storages: Vec<_> =
        Model::open(&path).unwrap().tensors().iter().map(StoredTensor::storage).collect();
    assert_eq!(storages, [Storage::External, Storage::External, Storage::Raw]);
    dlferry_support::load_runtime();
    let session =
        Session::open(&path, &SessionOptions::new().optimization(OptimizationLevel::None)).unwrap();
    assert_eq!(
        session.run_with(Request::new()).unwrap().tensor("y").unwrap().as_bytes().unwrap(),
        [9]
    );
}

#[test]
fn from_model_accepts_weights_above_2_gib_in_any_graph() {
    dlferry_support::load_runtime();
    let mut gib_tensor = Tensor::zeros(DType::UINT8, &[1 << 30]).unwrap();
    *gib_tensor.as_bytes_mut().unwrap().last_mut().unwrap() = 9;
    let make_weight = |name| TensorProto::from_tensor(name, &gib_tensor, Never).unwrap();
    let make_byte_type = || ValueType::fixed(DType::UINT8, &[]);
    let make_gather_node =
        |name: &str| NodeProto::new("Gather", [name, "last"], [&*format!("{name}_last")]);
    let constant = NodeProto::new("Constant", [""; 0], ["b"])
        .with(AttributeProto::tensor("value", make_weight("")));
    let mut graph = *models::make_model(
        vec![
            constant,
            make_gather_node("a"),
            make_gather_node("b"),
            NodeProto::new("Add", ["a_last", "b_last"], ["sum"]),
        ],
        &[],
        &[("sum", make_byte_type())],
    )
    .graph
    .unwrap();
    graph.initializer.push(make_weight("a"));
    let inputs = [
        ("last", ValueType::fixed(DType::INT64, &[])),
        ("condition", ValueType::fixed(DType::BOOL, &[])),
    ];

    let mut main_graph_model =
        models::make_model(graph.node.clone(), &inputs, &[("sum", make_byte_type())]);
    main_graph_model.graph.as_mut().unwrap().initializer.push(make_weight("a"));
    let cast = NodeProto::new("Cast", ["last"], ["cast"]).with(AttributeProto::int("to", 2));
    let else_branch =
        *models::make_model(vec![cast], &[], &[("cast", make_byte_type())]).graph.unwrap();
    let branch_model = models::make_model(
        vec![models::make_if_node(&["y"], graph, else_branch)],
        &inputs,
        &[("y", make_byte_type())],
    );
    for model in [main_graph_model, branch_model] {
        let session = Session::from_model(&Model::new(model), &SessionOptions::new()).unwrap();
        let feeds = [
            ("last", Tensor::from_vec(vec![-1i64], &[])),
            ("condition", Tensor::from_vec(vec![true], &[])),
        ];
        let outputs = session.run(feeds.map(|(name, tensor)| (name, tensor.unwrap()))).unwrap();
        assert_eq!(outputs.into_values()[0].as_tensor().unwrap().as_bytes().unwrap(), [18]);
    }
}
