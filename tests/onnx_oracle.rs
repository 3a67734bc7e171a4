//! Compares the codec with the `onnx` Python package.

use std::fs;

use dlferry::{CopyPolicy::*, *};
use dlferry_support::{get_root, models::make_float_type, run_oracle};

#[test]
fn schema_matches_onnx() {
    let field_count: usize =
        run_oracle("tensors", "check_schema", &[&get_root().join("proto/onnx.proto")])
            .parse()
            .unwrap();
    assert!(field_count > 150);
}

#[test]
fn raw_and_typed_tensors_match_onnx_for_all_dtypes() {
    let (onnx_directory, output_directory) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    assert_eq!(run_oracle("tensors", "write_tensors", &[&onnx_directory.path()]), "28");
    for entry in onnx_directory.path().read_dir().unwrap().map(Result::unwrap) {
        let value = ValueFile::open(entry.path(), &ValueType::Unknown, ReadOptions::new())
            .unwrap()
            .to_value(IfNeeded);
        let file = ValueFile::new("t", &value.unwrap(), &ValueType::Unknown).unwrap();
        file.save(output_directory.path().join(entry.file_name()), SaveOptions::new()).unwrap();
    }
    run_oracle("tensors", "check_tensors", &[&output_directory.path()]);
}

#[test]
fn dtype_encodings_match_ml_dtypes() {
    let reference: serde_json::Value =
        serde_json::from_str(&run_oracle("tensors", "print_dtype_tables", &[])).unwrap();
    let (table, values) =
        (reference["table"].as_object().unwrap(), reference["values"].as_object().unwrap());
    assert_eq!((table.len(), values.len()), (27, 11));
    for (name, row) in table {
        let dtype: DType = row[1].as_str().unwrap().parse().unwrap();
        assert_eq!(
            (
                &dtype.to_string(),
                &serde_json::json!([dtype.to_onnx().unwrap(), row[1], dtype.bits()])
            ),
            (name, row)
        );
    }
    for (name, expected) in values {
        for (pattern, text) in expected.as_array().unwrap().iter().enumerate() {
            let byte = [pattern as u8];
            let view = TensorView::from_bytes(&byte, name.parse().unwrap(), &[]).unwrap();
            let Some(Scalar::Float(actual_value)) = view.scalars().unwrap().next() else {
                panic!("expected a float scalar for {name}")
            };
            let expected_value: f64 = text.as_str().unwrap().parse().unwrap();
            assert!(
                actual_value.to_bits() == expected_value.to_bits()
                    || (actual_value.is_nan() && expected_value.is_nan()),
                "{name} {pattern}"
            );
        }
    }
}

#[test]
fn sequences_optionals_and_maps_match_onnx() {
    let directory = tempfile::tempdir().unwrap();
    run_oracle("tensors", "write_containers", &[&directory.path()]);
    let sequence = ValueType::Sequence(make_float_type("...").into());
    let optional = ValueType::Optional(make_float_type("...").into());
    let cases = [
        ("sequence", sequence.clone(), "a sequence of 2"),
        ("sequence", ValueType::Unknown, "a sequence of 2"),
        ("empty", sequence.clone(), "a sequence of 0"),
        ("present", optional.clone(), "float32[3]"),
        ("absent", optional, "none"),
        ("nested", ValueType::Optional(sequence.into()), "a sequence of 2"),
        ("map", ValueType::Map(Some(DType::INT64), make_float_type("...").into()), "a map of 2"),
    ];
    for (name, declared, expected) in cases {
        let path = directory.path().join(format!("{name}.pb"));
        let file = ValueFile::open(&path, &declared, ReadOptions::new()).unwrap();
        let value = file.to_value(IfNeeded).unwrap();
        assert_eq!((&*file.name(), &*value.to_string()), ("s", expected));
        assert_eq!(
            ValueFile::new("s", &value, &declared).unwrap().to_bytes().unwrap(),
            fs::read(path).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn saved_models_match_onnx_in_contents_and_results() {
    let directory = tempfile::tempdir().unwrap();
    let [original, aligned, external, onnx_external, inlined] =
        ["original", "aligned", "external", "onnx_external", "inlined"]
            .map(|name| directory.path().join(format!("{name}.onnx")));
    run_oracle("models", "write_model_with_nested_tensors", &[&original]);
    run_oracle("models", "save_with_external_data", &[&original, &onnx_external]);
    let model = Model::open(&original).unwrap();
    model.save(&aligned, SaveOptions::new()).unwrap();
    model.save(&external, SaveOptions::new().external_data(ExternalData::Always)).unwrap();
    Model::open(&onnx_external)
        .unwrap()
        .save(&inlined, SaveOptions::new().external_data(ExternalData::Never))
        .unwrap();
    run_oracle("models", "assert_same_message", &[&original, &aligned, &inlined]);
    run_oracle("models", "assert_same_output", &[&original, &aligned, &external, &inlined]);
}
