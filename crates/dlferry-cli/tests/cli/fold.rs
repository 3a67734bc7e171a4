use std::path::{Path, PathBuf};

use dlferry::{
    Model, SaveOptions,
    proto::{AttributeProto, NodeProto},
};
use dlferry_support::{
    models::{make_float_type, make_model},
    run_oracle,
};
use serde_json::json;
use tempfile::tempdir;

use crate::{ProcessOutput, get_example_path, make_command, run_dlferry};

#[test]
fn fold_prints_operator_table() {
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("out.onnx");
    let output =
        run_dlferry(&[&"fold", &get_example_path("model.onnx"), &output_path, &"--check", &"2"]);
    assert_eq!(output.stderr, "", "expected no progress bar without a terminal");
    let stdout = output.assert_exit(0, &["outputs are bit-identical in 2 runs"]).stdout;
    let stdout = stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(stdout.starts_with("before after Transpose 1 0 all nodes 4 3 size"), "{stdout}");
}

#[test]
fn fold_output_passes_test_data() {
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("out.onnx");
    run_dlferry(&[&"fold", &get_example_path("model.onnx"), &output_path]).assert_exit(0, &[]);
    run_dlferry(&[&"run", &output_path, &"--test-data", &get_example_path("")]).assert_exit(0, &[]);
}

#[test]
fn fold_fixes_input_dimensions() {
    let directory = tempdir().unwrap();
    let (source, output_path) = (get_example_path("model.onnx"), directory.path().join("out.onnx"));
    for flag in ["--dim=batch=7", "--input-shape=x:7x3"] {
        run_dlferry(&[&"fold", &source, &output_path, &flag]).assert_exit(0, &[]);
        assert_eq!(
            Model::open(&output_path).unwrap().outputs()[0].value_type(),
            &make_float_type("7 2")
        );
    }
}

#[test]
fn fold_reports_check_on_given_input_as_json() {
    let directory = tempdir().unwrap();
    let (source, output_path) = (get_example_path("model.onnx"), directory.path().join("out.onnx"));
    let input = format!("x={}", get_example_path("input_0.pb").display());
    let report =
        run_dlferry(&[&"fold", &source, &output_path, &"--json", &"--check=1", &"-i", &input])
            .parse_json();
    assert_eq!(report["operators"]["Transpose"], json!({"before": 1, "after": 0}));
    assert_eq!(report["checked"], 1);
    assert_eq!(report["bytes_after"], output_path.metadata().unwrap().len());
}

#[test]
fn fold_explain_lists_skipped_node_with_escaped_name() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    let mut node = NodeProto::new("Odd\x1b[2J", [], ["y"]);
    node.name = Some("bell\x07".into());
    Model::new(make_model(vec![node], &[], &[("y", make_float_type(""))]))
        .save(&path, SaveOptions::new())
        .unwrap();
    let summary = "1 constant node not folded; --explain lists the reasons";
    run_dlferry(&[&"fold", &path, &path]).assert_exit(0, &[summary]);
    let line = r#"Odd\u{1b}[2J "bell\u{7}": the operator is not known to be pure"#;
    run_dlferry(&[&"fold", &path, &path, &"--explain"]).assert_exit(0, &[line]);
}

#[test]
fn fold_writes_no_file_on_failure() {
    let directory = tempdir().unwrap();
    let (source, output_path) = (get_example_path("model.onnx"), directory.path().join("out.onnx"));
    run_dlferry(&[&"fold", &source, &output_path, &"--max-growth=lots"])
        .assert_exit(2, &["lots", "unlimited"]);
    run_dlferry(&[&"fold", &source, &output_path, &"--input-shape=x:1,4"])
        .assert_exit(1, &["3 on axis 1", "MatMul"]);
    run_dlferry(&[&"fold", &get_example_path("input_0.pb"), &output_path])
        .assert_exit(1, &["input_0.pb", "tensor"]);
    let mut without_runtime = make_command(&[&"fold", &source, &output_path]);
    ProcessOutput::from_command(
        without_runtime.env("ORT_DYLIB_PATH", directory.path().join("gone.so")),
    )
    .assert_exit(1, &["gone.so"]);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn fold_bounds_peak_memory() {
    let directory = tempdir().unwrap();
    let (source, output_path) =
        (directory.path().join("in.onnx"), directory.path().join("out.onnx"));
    // The input model is 640 MiB, and the folded model is 768 MiB.
    run_oracle("fold_models", "write_large_model", &[&source, &"12"]);
    let (program, runtime) =
        (env!("CARGO_BIN_EXE_dlferry"), dlferry_support::load_runtime().path());
    let peak = run_oracle(
        "fold_models",
        "print_fold_peak_mib",
        &[&program, &runtime, &source, &output_path],
    );
    assert!(peak.parse::<u32>().unwrap() <= 512, "{peak} MiB");
    run_oracle("fold_models", "verify_large_model", &[&output_path, &"12"]);
}

fn save_model(path: &Path, nodes: Vec<NodeProto>, inputs: &[(&str, &str)], output: &str) {
    let inputs: Vec<_> = inputs.iter().map(|&(name, dims)| (name, make_float_type(dims))).collect();
    Model::new(make_model(nodes, &inputs, &[("y", make_float_type(output))]))
        .save(path, SaveOptions::new())
        .unwrap();
}

#[test]
fn dim_flags_accept_multiple_values_in_any_argument_order() {
    let directory = tempdir().unwrap();
    let (source, output_path) =
        (directory.path().join("in.onnx"), directory.path().join("out.onnx"));
    save_model(
        &source,
        vec![NodeProto::new("Add", ["a", "b"], ["y"])],
        &[("a", "n 1"), ("b", "1 m")],
        "n m",
    );
    let command_lines: [&[&dyn AsRef<std::ffi::OsStr>]; 5] = [
        &[&"fold", &"--input-shape", &"a:2,1", &"b:1,8", &source, &output_path],
        &[&"fold", &source, &output_path, &"--input-shape", &"a:2x1,b:1x8"],
        &[&"fold", &source, &output_path, &"--dim", &"n=2,m=8"],
        &[&"fold", &source, &"--dim", &"n=2", &"m=8", &output_path],
        &[&"infer", &source, &"--input-shape", &"a:2,1", &"b:1,8", &output_path],
    ];
    for line in command_lines {
        run_dlferry(line).assert_exit(0, &[]);
        assert_eq!(
            Model::open(&output_path).unwrap().outputs()[0].value_type(),
            &make_float_type("2 8")
        );
        std::fs::remove_file(&output_path).unwrap();
    }
}

#[test]
fn dim_flag_rejects_negative_additional_value() {
    run_dlferry(&[&"fold", &get_example_path("model.onnx"), &"-n", &"--dim", &"n=2", &"m=-8"])
        .assert_exit(2, &["m=-8"]);
}

#[test]
fn dim_flag_value_is_not_parsed_as_output_path() {
    let directory = tempdir().unwrap();
    let mut fold =
        make_command(&[&"fold", &get_example_path("model.onnx"), &"--dim", &"n=2", &"m=8"]);
    ProcessOutput::from_command(fold.current_dir(&directory)).assert_exit(2, &["<OUT>"]);
}

#[test]
fn fold_dry_run_prints_same_report_without_writing() {
    let directory = tempdir().unwrap();
    let (source, output_path) = (get_example_path("model.onnx"), directory.path().join("out.onnx"));
    let dry_run_report =
        run_dlferry(&[&"fold", &source, &output_path, &"--dry-run", &"--json", &"--check=1"])
            .parse_json();
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    assert_eq!(
        dry_run_report,
        run_dlferry(&[&"fold", &source, &output_path, &"--json", &"--check=1"]).parse_json()
    );
}

#[test]
fn fold_requires_output_path_unless_dry_run() {
    let source = get_example_path("model.onnx");
    run_dlferry(&[&"fold", &source, &"--dry-run"])
        .assert_exit(0, &["Transpose", "no file was written"]);
    run_dlferry(&[&"fold", &source]).assert_exit(2, &["OUT"]);
}

#[test]
fn fold_explain_groups_skipped_nodes_by_cause() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    let names: Vec<String> = (0..12).map(|index| format!("c{index}")).collect();
    let mut nodes = Vec::new();
    for (size, name) in (1000..).zip(&names) {
        let shape = AttributeProto::ints("value_ints", [size]);
        nodes.push(NodeProto::new("Constant", None, [format!("{name}_shape")]).with(shape));
        nodes.push(NodeProto::new("ConstantOfShape", [format!("{name}_shape")], [name.clone()]));
    }
    let inputs = names.iter().map(String::as_str).chain(["x"]).map(String::from);
    nodes.push(NodeProto::new("Concat", inputs, ["y".into()]).with(AttributeProto::int("axis", 0)));
    save_model(&path, nodes, &[("x", "n")], "m");
    let group = "12 nodes, growth: the result would grow the model past the budget; override with --max-growth";
    run_dlferry(&[&"fold", &path, &"-n", &"--explain", &"--max-growth=0"])
        .assert_exit(0, &[group, "ConstantOfShape \"c0\": 3.9 KiB", "and 2 more"]);
    run_dlferry(&[&"fold", &path, &"-n", &"--explain"])
        .assert_exit(0, &["0 constant nodes not folded"]);
}

#[test]
fn fold_fuse_reports_fusion_and_tolerance() {
    let directory = tempdir().unwrap();
    let (source, output_path) = (get_example_path("model.onnx"), directory.path().join("out.onnx"));
    run_dlferry(&[&"fold", &source, &output_path, &"--fuse", &"--check=1", &"--explain"])
        .assert_exit(
            0,
            &[
                "fused 1 Add into MatMul",
                "within the tolerance in 1 run; the largest difference is",
            ],
        );
}

#[test]
fn diff_matches_identical_models() {
    let source = get_example_path("model.onnx");
    run_dlferry(&[&"diff", &source, &source])
        .assert_exit(0, &["the interfaces, nodes and weights are the same"]);
}

/// Fuses the example model into a file in `directory`, and returns the original and fused paths.
fn fuse_example(directory: &Path) -> (PathBuf, PathBuf) {
    let (source, output_path) = (get_example_path("model.onnx"), directory.join("out.onnx"));
    run_dlferry(&[&"fold", &source, &output_path, &"--fuse"]).assert_exit(0, &[]);
    (source, output_path)
}

#[test]
fn diff_reports_structural_changes() {
    let directory = tempdir().unwrap();
    let (source, output_path) = fuse_example(directory.path());
    run_dlferry(&[&"diff", &source, &output_path]).assert_exit(1, &["Gemm", "only in the first"]);
}

#[test]
fn diff_check_matches_outputs_within_tolerance() {
    let directory = tempdir().unwrap();
    let (source, output_path) = fuse_example(directory.path());
    let report =
        run_dlferry(&[&"diff", &source, &output_path, &"--check=2", &"--atol=1e-4", &"--json"])
            .assert_exit(0, &[])
            .parse_json();
    assert_eq!((&report["matches"], &report["checked"]), (&json!(true), &json!(2)));
    assert_eq!(report["operators"]["Gemm"], json!({"first": 0, "second": 1}));
}

/// Saves two models that differ only in their first node, which is Abs in one and Neg in the other.
fn save_differing_models(directory: &Path) -> [PathBuf; 2] {
    ["Abs", "Neg"].map(|op| {
        let path = directory.join(format!("{op}.onnx"));
        let nodes = vec![NodeProto::new(op, ["x"], ["t"]), NodeProto::new("Exp", ["t"], ["y"])];
        save_model(&path, nodes, &[("x", "9")], "9");
        path
    })
}

#[test]
fn diff_check_names_first_differing_node() {
    let directory = tempdir().unwrap();
    let [first, second] = save_differing_models(directory.path());
    run_dlferry(&[&"diff", &first, &second, &"--check=1"])
        .assert_exit(1, &["the first node whose result differs is Abs \"t\""]);
}

#[test]
fn diff_without_check_does_not_load_runtime() {
    let directory = tempdir().unwrap();
    let [first, second] = save_differing_models(directory.path());
    ProcessOutput::from_command(
        make_command(&[&"diff", &first, &second]).env("ORT_DYLIB_PATH", "none"),
    )
    .assert_exit(1, &["Abs(x) -> Neg(x)"]);
}
