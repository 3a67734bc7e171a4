use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use dlferry::{proto::*, *};
use dlferry_support::{models, run_oracle};
use serde_json::json;

use crate::{get_example_path, make_command, run_dlferry};

#[test]
fn inspect_prints_tensor_type_storage_and_preview() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("no-extension");
    save_tensor(&Tensor::from_vec((0..600i16).collect(), &[2, 300]).unwrap(), &path, "w").unwrap();
    run_dlferry(&[&"inspect", &path]).assert_exit(
        0,
        &[
            "int16[2, 300]",
            "raw, 1.2 KiB, can be mapped without a copy",
            "[0, 1, 2, 3, 4, 5, 6, 7, ...]",
        ],
    );
    let report = run_dlferry(&[&"inspect", &path, &"--json"]).parse_json();
    assert_eq!(
        [&report["name"], &report["shape"], &report["zero_copy"]],
        [&json!("w"), &json!([2, 300]), &json!(true)]
    );
}

#[test]
fn inspect_prints_model_inputs_nodes_and_weights() {
    run_dlferry(&[&"inspect", &get_example_path("model.onnx")]).assert_exit(
        0,
        &["x  float32[batch, 3]", "4 nodes", "32 B of weights", "bias    float32[2]"],
    );
}

/// Writes a model with tensors in subgraphs and functions to `directory`, and returns its path.
fn write_nested_model(directory: &Path) -> PathBuf {
    let path = directory.join("nested.onnx");
    run_oracle("models", "write_model_with_nested_tensors", &[&path]);
    path
}

#[test]
fn inspect_counts_nested_operators_and_weights() {
    let directory = tempfile::tempdir().unwrap();
    let path = write_nested_model(directory.path());
    let report = run_dlferry(&[&"inspect", &path, &"--json"]).parse_json();
    assert_eq!(
        report["operators"],
        json!({"Constant": 2, "Identity": 2, "If": 1, "Sum": 1, "local.Make": 1})
    );
    assert_eq!(
        report["weights"]["by_dtype"],
        json!({"bool": {"tensors": 1, "bytes": 1}, "float32": {"tensors": 6, "bytes": 7200}})
    );
}

#[test]
fn inspect_reports_mappable_bytes() {
    let directory = tempfile::tempdir().unwrap();
    let path = write_nested_model(directory.path());
    let report = run_dlferry(&[&"inspect", &path, &"--json"]).parse_json();
    assert!(report["weights"]["zero_copy_bytes"].as_u64().unwrap() < 7201);
    Model::open(&path).unwrap().save(&path, SaveOptions::new()).unwrap();
    run_dlferry(&[&"inspect", &path]).assert_exit(0, &["100% can be mapped"]);
}

#[test]
fn inspect_lists_pickled_member_with_error() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("mixed.npz");
    run_oracle("formats", "write_npz_with_pickled_member", &[&path]);
    run_dlferry(&[&"inspect", &path]).assert_exit(0, &["3 tensors", "int8[2]", "pickled"]);
    let tensors = run_dlferry(&[&"inspect", &path, &"--json"]).parse_json()["tensors"].take();
    let has_error = tensors.as_array().unwrap().iter().map(|tensor| tensor["error"].is_string());
    assert!(has_error.eq([false, true, false]));
}

#[test]
fn command_output_escapes_control_characters() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    let name = "\u{1b}[2J\u{9b}\u{7}\r\u{202E}";
    let model = models::make_model(
        vec![NodeProto::new(name, [name], ["y"])],
        &[(name, models::make_float_type(name))],
        &[],
    );
    Model::new(model).save(&path, SaveOptions::new()).unwrap();
    let json = run_dlferry(&[&"inspect", &path, &"--json"]);
    assert_eq!(json.parse_json()["inputs"][0]["name"], name);
    for output in [run_dlferry(&[&"inspect", &path]), json, run_dlferry(&[&"run", &path])] {
        let combined_output = output.stdout + &output.stderr;
        assert!(
            combined_output.contains("[2J")
                && !combined_output.contains(['\u{1b}', '\u{9b}', '\u{7}', '\r', '\u{202E}']),
            "{combined_output:?}"
        );
    }
}

#[test]
fn inspect_ignores_broken_pipe() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = make_command(&[&"inspect", &get_example_path("model.onnx")])
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
}
