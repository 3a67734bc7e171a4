use std::fs;

use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::*;

use crate::{CAN_SHARE_MEMORY, assert_fails, to_little_endian, wire::*};

fn encode_weight(name: &str, len: usize, seed: u8) -> Vec<u8> {
    encode_named_tensor(name, 2, &[len as i64], &encode_field(9, make_pattern(len, seed)))
}

/// Encodes a model with a tensor of `len` bytes in every kind of location. `TENSOR_SEEDS` lists
/// their names.
pub fn encode_all_locations_model(len: usize) -> Vec<u8> {
    let list =
        [encode_field(1, "items"), encode_field(10, encode_weight("", len, 3)), encode_int(20, 9)]
            .concat();
    let inner = [encode_branch("deep", &[encode_field(5, encode_weight("w", len, 4))])];
    let graph = [
        encode_constant("c", &encode_weight("", len, 1)),
        encode_field(
            1,
            [encode_field(2, "n"), encode_field(4, "Custom"), encode_field(5, list)].concat(),
        ),
        encode_branch("b", &inner),
        encode_field(5, encode_weight("w", len, 0)),
    ];
    let node = [
        encode_field(2, "k"),
        encode_field(4, "Constant"),
        encode_field(
            5,
            [encode_field(1, "value"), encode_field(5, encode_weight("", len, 5))].concat(),
        ),
    ];
    let function =
        [encode_field(1, "F"), encode_field(7, node.concat()), encode_field(10, "local")].concat();
    [
        encode_model(&graph),
        encode_field(20, encode_field(2, encode_field(5, encode_weight("step", len, 6)))),
        encode_field(25, function),
    ]
    .concat()
}

pub const TENSOR_SEEDS: [(&str, u8); 6] = [
    ("w", 0),
    ("c", 1),
    ("n@items[0]", 3),
    ("b@then_branch/deep@then_branch/w", 4),
    ("local.F/k", 5),
    ("training_info[0].algorithm/step", 6),
];

pub fn assert_contains_all_tensors(model: &Model, len: usize) {
    let actual = model
        .tensors()
        .iter()
        .map(|tensor| {
            (tensor.name().to_owned(), to_little_endian(&tensor.to_tensor(Never).unwrap()))
        })
        .collect::<Vec<_>>();
    assert!(actual == TENSOR_SEEDS.map(|(name, seed)| (name.to_owned(), make_pattern(len, seed))));
}

#[test]
fn replace_reaches_tensors_in_every_location() {
    let original = Model::from_bytes(encode_all_locations_model(3), ReadOptions::new()).unwrap();
    assert_contains_all_tensors(&original, 3);
    for (replaced, _) in TENSOR_SEEDS {
        let mut model = original.clone();
        model.replace(replaced, &Tensor::from_vec(vec![258i16], &[]).unwrap().into()).unwrap();
        let model = Model::from_bytes(model.to_bytes().unwrap(), ReadOptions::new()).unwrap();
        for (name, seed) in TENSOR_SEEDS {
            let expected = if name == replaced { vec![2, 1] } else { make_pattern(3, seed) };
            assert_eq!(
                to_little_endian(&model.tensor(name).unwrap().to_tensor(IfNeeded).unwrap()),
                expected
            );
        }
    }
    assert_fails(original.tensor("nope"), ErrorKind::Name, &["nope"]);
}

#[test]
fn save_preserves_non_utf8_text_and_unknown_fields() {
    let group =
        [encode_varint(903 << 3 | 3), encode_int(1, 5), encode_varint(903 << 3 | 4)].concat();
    let unknown_fields = [
        encode_int(900, 7),
        encode_field(901, "new"),
        encode_varint(902 << 3 | 5),
        vec![1, 2, 3, 4],
        group,
    ]
    .concat();
    let gbk = [0xC8, 0xA8, 0xD6, 0xD8];
    let metadata = encode_field(16, [encode_field(1, "k"), encode_field(2, [0xE9])].concat());
    let encode_initializer = |data| {
        [
            encode_int(2, 2),
            encode_field(8, gbk),
            encode_field(9, [data]),
            encode_field(12, b"caf\xE9"),
            metadata.clone(),
            unknown_fields.clone(),
        ]
        .concat()
    };
    let node = [
        encode_field(3, gbk),
        encode_field(5, [encode_int(20, 77), unknown_fields.clone()].concat()),
        unknown_fields.clone(),
    ]
    .concat();
    let encode_whole_model = |data| {
        [
            encode_model(&[
                encode_field(1, &node),
                encode_field(5, encode_initializer(data)),
                unknown_fields.clone(),
            ]),
            unknown_fields.clone(),
        ]
        .concat()
    };

    let mut loaded = Model::from_bytes(encode_whole_model(1), ReadOptions::new()).unwrap();
    assert_eq!(loaded.to_bytes().unwrap(), encode_whole_model(1));
    let name = loaded.tensors()[0].name().to_owned();
    loaded.replace(&name, &Tensor::from_vec(vec![9u8], &[]).unwrap().into()).unwrap();
    assert_eq!(loaded.to_bytes().unwrap(), encode_whole_model(9));
}

#[test]
fn save_aligns_large_payloads_without_changing_the_message() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    for shift in 0..64 {
        let graph = [
            encode_field(2, "g".repeat(shift)),
            encode_field(
                5,
                encode_named_tensor("raw", 7, &[128], &encode_field(9, make_pattern(1024, 1))),
            ),
            encode_field(
                5,
                [encode_int(1, 256), encode_int(2, 1), encode_field(4, make_pattern(1024, 2))]
                    .concat(),
            ),
            encode_field(5, encode_weight("small", 1023, 3)),
        ];
        let original = Model::from_bytes(encode_model(&graph), ReadOptions::new()).unwrap();
        original.save(&path, SaveOptions::new().align(false)).unwrap();
        assert_eq!(fs::read(&path).unwrap(), encode_model(&graph));
        assert_eq!(
            original.save(&path, SaveOptions::new()).unwrap().bytes() as usize,
            encode_model(&graph).len() + 2 * 67
        );

        let bytes = fs::read(&path).unwrap();
        for seed in [1, 2] {
            assert_eq!(
                bytes.windows(1024).position(|window| window == make_pattern(1024, seed)).unwrap()
                    % 64,
                0
            );
        }
        let saved = Model::open(&path).unwrap();
        assert_eq!(saved.proto(), original.proto());
        assert_eq!(
            saved.tensors().iter().all(|tensor| tensor.to_tensor(Never).is_ok()),
            CAN_SHARE_MEMORY
        );
    }
}

#[test]
fn save_over_mapped_file_preserves_size_and_live_tensors() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    fs::write(&path, encode_all_locations_model(70_000)).unwrap();
    let mut model = Model::open(&path).unwrap();
    let live = model.tensor("w").unwrap().to_tensor(Never).unwrap();
    let sizes = [(); 2]
        .map(|()| Model::open(&path).unwrap().save(&path, SaveOptions::new()).unwrap().bytes());
    assert_eq!(sizes, [fs::metadata(&path).unwrap().len(); 2]);
    assert_contains_all_tensors(&Model::open(&path).unwrap(), 70_000);

    // The file that `model` opened has been replaced by one with different offsets.
    model.save(&path, SaveOptions::new()).unwrap();
    assert_contains_all_tensors(&Model::open(&path).unwrap(), 70_000);
    model.replace("w", &Tensor::zeros(DType::UINT8, &[1]).unwrap().into()).unwrap();
    model.save(&path, SaveOptions::new()).unwrap();
    drop(model);
    assert!(live.as_bytes().unwrap() == make_pattern(70_000, 0));
    // On Windows, a replaced file may keep a hidden name for as long as it is mapped.
    drop(live);
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}

#[test]
fn unmapped_model_survives_file_truncation() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    let model = Model::from_bytes(encode_all_locations_model(9000), ReadOptions::new()).unwrap();
    let saved = model.save(&path, SaveOptions::new().external_data(ExternalData::Always)).unwrap();
    let read = Model::open_with(&path, ReadOptions::new().map(false)).unwrap();
    fs::write(&path, "").unwrap();
    fs::write(saved.data_file().unwrap(), "").unwrap();
    assert_contains_all_tensors(&read, 9000);
}

#[test]
fn from_bytes_enforces_protobuf_recursion_limit() {
    let encode_nested_model = |depth| {
        encode_model(&[(0..depth).fold(Vec::new(), |inner, _| encode_branch("b", &[inner]))])
    };
    assert!(Model::from_bytes(encode_nested_model(32), ReadOptions::new()).is_ok());
    assert_fails(
        Model::from_bytes(encode_nested_model(2000), ReadOptions::new()),
        ErrorKind::Limit,
        &["100 deep"],
    );
}

#[test]
fn producer_finds_node_by_output_name() {
    use proto::*;
    let nodes = [
        NodeProto::new("Dropout", ["x"], ["kept", ""]),
        NodeProto::new("Split", ["kept", ""], ["a", "b"]),
    ];
    let graph = GraphProto::new("g", nodes, [], []);
    let model = Model::new(ModelProto::new(graph.clone(), 21));
    let split = model.producer("b").unwrap();
    assert_eq!(model.producer(&split.input[0]), Some(&graph.node[0]));
    assert!(model.producer(&split.input[1]).is_none() && model.producer("x").is_none());
    let producers = graph.producers();
    assert_eq!((producers.len(), producers[&b"a"[..]]), (3, split));
}

#[test]
fn attribute_returns_last_exact_name_match() {
    use proto::*;
    let make_axis = |value| AttributeProto::int("axis", value);
    let split = NodeProto::new("Split", ["x"], ["a", "b"]).with(make_axis(0)).with(make_axis(1));
    assert_eq!(split.attribute("axis").unwrap().i, Some(1));
    assert!(split.attribute("Axis").is_none());
}

#[test]
fn custom_domain_constant_keeps_tensors_inline_with_distinct_names() {
    use proto::*;
    let values = Tensor::zeros(DType::UINT8, &[4096]).unwrap();
    let make_attribute = |name| {
        AttributeProto::tensor(
            name,
            TensorProto::from_tensor("", &values, Default::default()).unwrap(),
        )
    };
    let mut node = NodeProto::new("Constant", ["x"], ["y"])
        .with(make_attribute("a"))
        .with(make_attribute("b"));
    node.domain = Some("demo".into());
    let model = Model::new(ModelProto::new(GraphProto::new("g", [node], [], []), 21));
    let tensors = model.tensors();
    assert_ne!(tensors[0].name(), tensors[1].name());
    let directory = tempfile::tempdir().unwrap();
    let saved =
        model.save(directory.path().join("m.onnx"), crate::make_external_options()).unwrap();
    assert_eq!(saved.data_file(), None);
}
