use std::{fs, path::Path, process::Command};

use dlferry::{Model, SaveOptions, Tensor, save_tensor};
use dlferry_support::{models, run_oracle};
use serde_json::json;
use tempfile::tempdir;

use crate::{ProcessOutput, get_example_path, make_command, run_dlferry};

#[test]
fn run_minilm_is_bit_identical_to_python_onnxruntime() {
    let directory = tempfile::tempdir().unwrap();
    let model = run_oracle("models", "write_minilm_test_data", &[&directory.path()]);
    let make_path = |name: &str| directory.path().join(name);
    let named_input = format!("input_ids={}", make_path("input_ids.pb").display());
    let (mask, types, output_directory) =
        (make_path("attention_mask.pb"), make_path("token_type_ids.pb"), make_path("new/out"));
    run_dlferry(&[
        &"run",
        &model,
        &"-i",
        &types,
        &"-i",
        &named_input,
        &"-i",
        &mask,
        &"-o",
        &output_directory,
    ])
    .assert_exit(0, &["float32[2, 128, 384]"]);
    run_oracle(
        "models",
        "assert_same_bytes",
        &[&output_directory.join("output_0.pb"), &make_path("expected.bin")],
    );
}

#[test]
fn run_passes_onnx_backend_test_data() {
    let directories = run_oracle("models", "print_simple_model_directories", &[]);
    assert!(directories.lines().count() >= 15, "{directories}");
    for directory in directories.lines().map(Path::new) {
        run_dlferry(&[&"run", &directory.join("model.onnx"), &"--test-data", &directory])
            .assert_exit(0, &["ok"]);
    }
}

#[test]
fn run_accepts_every_input_syntax() {
    let directory = tempfile::tempdir().unwrap();
    let unusual_path = directory.path().join("a=b c.pb");
    fs::copy(get_example_path("input_0.pb"), &unusual_path).unwrap();
    let path = unusual_path.display();
    for argument in [format!("x={path}"), format!(" x = {path}"), path.to_string()] {
        let report =
            run_dlferry(&[&"run", &get_example_path("model.onnx"), &"-i", &argument, &"--json"])
                .assert_exit(0, &[])
                .parse_json();
        assert_eq!(report["outputs"][0]["first_values"], json!([14.5, 0.0]));
    }
}

#[test]
fn run_rejects_unknown_input_name() {
    let unknown_input = format!("z={}", get_example_path("input_0.pb").display());
    run_dlferry(&[&"run", &get_example_path("model.onnx"), &"-i", &unknown_input])
        .assert_exit(1, &["no input named \"z\"", "\"x\""]);
}

#[test]
fn run_reports_missing_input() {
    run_dlferry(&[&"run", &get_example_path("model.onnx")])
        .assert_exit(1, &["\"x\" is missing", "float32[batch, 3]"]);
}

#[test]
fn run_reports_missing_input_file() {
    run_dlferry(&[&"run", &get_example_path("model.onnx"), &"-i", &"x=gone.pb"])
        .assert_exit(1, &["gone.pb"]);
}

#[test]
fn run_rejects_tensor_file_as_model() {
    run_dlferry(&[&"run", &get_example_path("input_0.pb")])
        .assert_exit(1, &["input_0.pb", "a", "tensor"]);
}

#[test]
fn run_rejects_unknown_provider() {
    run_dlferry(&[&"run", &get_example_path("model.onnx"), &"--provider", &"tpu"])
        .assert_exit(1, &["\"tpu\""]);
}

/// Runs the example model with `--test-data` and `--atol`. If `expected` has elements and a shape,
/// saves them as `output_0.pb` first.
fn run_test_data(expected: Option<(&[f32], &[i64])>, atol: &str) -> ProcessOutput {
    let directory = tempfile::tempdir().unwrap();
    fs::copy(get_example_path("input_0.pb"), directory.path().join("input_0.pb")).unwrap();
    if let Some((elements, shape)) = expected {
        let tensor = Tensor::from_slice(elements, shape).unwrap();
        save_tensor(&tensor, directory.path().join("output_0.pb"), "").unwrap();
    }
    run_dlferry(&[
        &"run",
        &get_example_path("model.onnx"),
        &"--test-data",
        &directory.path(),
        &"--atol",
        &atol,
    ])
}

#[test]
fn test_data_requires_expected_output() {
    run_test_data(None, "0").assert_exit(1, &["no output_0.pb"]);
}

#[test]
fn test_data_reports_first_mismatched_element() {
    run_test_data(Some((&[14.5, 0.25], &[1, 2])), "0")
        .assert_exit(1, &["1 of 2 values differ; value 1 is 0.0, expected 0.25"]);
}

#[test]
fn test_data_accepts_difference_within_atol() {
    run_test_data(Some((&[14.5, 0.25], &[1, 2])), "0.3").assert_exit(0, &["y: ok"]);
}

#[test]
fn test_data_reports_non_finite_mismatch() {
    for element in [f32::NAN, f32::INFINITY] {
        run_test_data(Some((&[element, 0.0], &[1, 2])), "1").assert_exit(1, &["value 0"]);
    }
}

#[test]
fn test_data_reports_shape_mismatch() {
    run_test_data(Some((&[14.5, 0.0], &[2])), "0")
        .assert_exit(1, &["got float32[1, 2], expected float32[2]"]);
}

/// Runs the example model in `directory` with the space-separated `flags`.
fn run_example(directory: &Path, flags: &str) -> ProcessOutput {
    let mut run = make_command(&[
        &"run",
        &get_example_path("model.onnx"),
        &"-i",
        &get_example_path("input_0.pb"),
    ]);
    ProcessOutput::from_command(run.args(flags.split(' ')).current_dir(directory))
}

#[test]
fn run_timeout_cancels_run() {
    let directory = tempfile::tempdir().unwrap();
    let (model, n) = (directory.path().join("counter.onnx"), directory.path().join("n.pb"));
    Model::new(models::make_counter_model()).save(&model, SaveOptions::new()).unwrap();
    save_tensor(&Tensor::from_vec(vec![i64::MAX], &[]).unwrap(), &n, "n").unwrap();
    for timeout in ["0.05", "50ms", " 0.05 s"] {
        run_dlferry(&[&"run", &model, &"-i", &n, &"--timeout", &timeout])
            .assert_exit(1, &["counter.onnx", "timed out"]);
    }
}

#[test]
fn run_timeout_accepts_infinity() {
    run_example(tempdir().unwrap().path(), "--timeout inf").assert_exit(0, &["14.5"]);
}

#[test]
fn run_timeout_rejects_invalid_duration() {
    run_example(tempdir().unwrap().path(), "--timeout soon").assert_exit(2, &["500ms"]);
}

#[test]
fn run_optimize_level_applies_to_saved_model_and_profile() {
    let directory = tempdir().unwrap();
    let read_file = |name| {
        String::from_utf8_lossy(&fs::read(directory.path().join(name)).unwrap()).into_owned()
    };
    run_example(
        directory.path(),
        "--optimize extended --save-optimized saved.onnx --profile p.json",
    )
    .assert_exit(0, &["14.5"]);
    assert!(
        read_file("saved.onnx").contains("FusedGemm") && read_file("p.json").contains("FusedGemm")
    );
    run_example(directory.path(), "--optimize basic --profile p.json").assert_exit(0, &["14.5"]);
    assert!(read_file("p.json").contains("Relu"));
}

#[test]
fn run_log_prints_runtime_messages() {
    run_example(tempdir().unwrap().path(), "--log info").assert_exit(0, &["onnxruntime info: "]);
}

#[test]
fn run_config_sets_session_entry() {
    run_example(tempdir().unwrap().path(), "--config session.disable_cpu_ep_fallback=1")
        .assert_exit(1, &["fallback"]);
}

#[test]
fn run_config_requires_key_and_value() {
    run_example(tempdir().unwrap().path(), "--config nonsense").assert_exit(2, &["KEY=VALUE"]);
}

#[test]
fn run_cache_reuses_entry() {
    let directory = tempdir().unwrap();
    for _ in 0..2 {
        assert_eq!(
            run_example(directory.path(), "--cache cache").assert_exit(0, &["14.5"]).stderr,
            ""
        );
    }
    assert_eq!(directory.path().join("cache").read_dir().unwrap().count(), 2);
}

#[test]
fn run_cache_warns_if_path_is_not_directory() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("p.json"), "[]").unwrap();
    run_example(directory.path(), "--cache p.json")
        .assert_exit(0, &["14.5", "warning: the cache was not used", "p.json"]);
}

#[test]
fn run_skips_unavailable_provider_with_warning() {
    let output = run_example(tempdir().unwrap().path(), "--provider cuda,cpu --json");
    let report = output.assert_exit(0, &["warning: ", "\"cuda\""]).parse_json();
    assert_eq!(report["providers"], json!(["CPUExecutionProvider"]));
    assert_eq!(report["warnings"].as_array().unwrap().len(), 1);
}

#[test]
fn run_rejects_directory_as_model() {
    run_dlferry(&[&"run", &"."]).assert_exit(1, &["directory"]);
}

#[test]
fn run_reads_model_from_pipe() {
    let directory = tempfile::tempdir().unwrap();
    let run_shell = |script: &str| {
        let mut bash = Command::new("bash");
        bash.args(["-c", script])
            .current_dir(&directory)
            .env("dlferry", env!("CARGO_BIN_EXE_dlferry"));
        bash.env("model", get_example_path("model.onnx")).env("x", get_example_path("input_0.pb"));
        ProcessOutput::from_command(
            bash.env("ORT_DYLIB_PATH", dlferry_support::load_runtime().path()),
        )
    };
    run_shell("cat $model | $dlferry run /dev/stdin -i $x").assert_exit(0, &["14.5"]);
    run_shell("mkfifo m.onnx; cp $model m.onnx & $dlferry run m.onnx -i $x")
        .assert_exit(0, &["14.5"]);
    run_shell("$dlferry run <(cat $model) -i <(cat $x) --cache cache").assert_exit(0, &["14.5"]);
    run_shell("echo '<html>' | $dlferry run /dev/stdin").assert_exit(1, &["/dev/stdin", "HTML"]);
}
