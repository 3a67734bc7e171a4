//! Tests `dlferry convert`, and the other subcommands on the file formats that it supports.

use std::{fs, path::Path, process::Command};

use dlferry::{CopyPolicy, Model};
use dlferry_support::{get_root, load_runtime, run_oracle};
use serde_json::{Value as Json, json};

fn run_dlferry(directory: &Path, arguments: &str) -> Result<Json, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dlferry"));
    let output =
        command.args(arguments.split(' ')).arg("--json").current_dir(directory).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{arguments}: {output:?}"),
    }
}

#[test]
fn convert_output_is_readable_by_numpy_safetensors_and_onnx() {
    let directory = tempfile::tempdir().unwrap();
    let names = run_oracle("formats", "write_files", &[&directory.path()]);
    let convert = |files: &str| run_dlferry(directory.path(), &format!("convert {files}"));
    fs::create_dir(directory.path().join("out")).unwrap();
    for name in names.split(' ') {
        convert(&format!("{name}.npy out/{name}.pb")).unwrap();
        convert(&format!("out/{name}.pb out/{name}.npy")).unwrap();
    }
    convert("stored.npz out/stored.npz").unwrap();
    convert("deflated.npz out/deflated.npz").unwrap();
    convert("plain.npz out/plain.safetensors").unwrap();
    convert("plain.safetensors out/plain.npz").unwrap();
    convert("plain.safetensors plain.safetensors").unwrap();
    run_oracle("formats", "check_files", &[&directory.path()]);
}

#[test]
fn convert_rejects_invalid_conversion_without_modifying_output() {
    let directory = tempfile::tempdir().unwrap();
    run_oracle("formats", "write_files", &[&directory.path()]);
    let output_directory = directory.path().join("out");
    fs::create_dir(&output_directory).unwrap();
    let existing_files = ["int8.npy", "int8.pb", "plain.safetensors", "stored.npz"];
    for name in existing_files {
        fs::write(output_directory.join(name), "old").unwrap();
    }
    let cases = [
        ("pickled.npy out/int8.npy", "pickled.npy: the array contains pickled"),
        ("complex128.npy out/plain.safetensors", "safetensors does not support complex128"),
        ("text.npy out/plain.safetensors", "cannot store string[2, 3]"),
        ("stored.npz out/int8.npy", "select one with --tensor"),
        ("stored.npz out/int8.pb --tensor nothing", "no tensor named \"nothing\""),
        ("stored.npz out/int8.pb --tensor flaot32", "the nearest is \"float32\""),
        ("stored.npz out/stored.npz --shard-size 1MB", "requires an index"),
        ("int8.npy out/model.onnx", "not an ONNX model"),
        ("int8.npy out/int8.txt", "the extension must be"),
        ("int8.npy out/int8.npy --no-align", "require an .onnx or .pb output"),
    ];
    for (files, expected_message) in cases {
        let message = run_dlferry(directory.path(), &format!("convert {files}")).unwrap_err();
        assert!(message.contains(expected_message), "{files}: {message}");
    }
    for name in existing_files {
        assert_eq!(fs::read(output_directory.join(name)).unwrap(), b"old", "{name}");
    }
}

#[test]
fn convert_round_trips_pytorch_bfloat16_and_float8() {
    let directory = tempfile::tempdir().unwrap();
    let convert = |files: String| run_dlferry(directory.path(), &format!("convert {files}"));
    for name in
        run_oracle("formats", "write_torch_tensors", &[&directory.path().join("all.safetensors")])
            .split(' ')
    {
        convert(format!("all.safetensors {name}.pb --tensor {name}")).unwrap();
        convert(format!("{name}.pb {name}.safetensors")).unwrap();
        assert!(
            convert(format!("{name}.pb {name}.npy"))
                .unwrap_err()
                .contains("NumPy files do not support")
        );
    }
    run_oracle("formats", "check_torch_tensors", &[&directory.path()]);
}

/// Creates a directory with the example model, the oracle's files, and `x.npy` converted to
/// `x.NPZ` and `x.SafeTensors`.
fn create_mixed_case_files() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    run_oracle("formats", "write_files", &[&directory.path()]);
    fs::copy(get_root().join("docs/example/model.onnx"), directory.path().join("model.onnx"))
        .unwrap();
    run_dlferry(directory.path(), "convert x.npy x.NPZ").unwrap();
    run_dlferry(directory.path(), "convert x.NPZ x.SafeTensors").unwrap();
    directory
}

#[test]
fn run_reads_every_format_case_insensitively() {
    load_runtime();
    let directory = create_mixed_case_files();
    let run_subcommand = |arguments: &str| run_dlferry(directory.path(), arguments).unwrap();
    for input in ["x=x.npy", "x.NPZ", "x=x.SafeTensors"] {
        let report = run_subcommand(&format!("run model.onnx -i {input}"));
        assert_eq!(report["outputs"][0]["first_values"], json!([14.5, 0.0, 0.0, 3.0]), "{input}");
    }
    let message = run_dlferry(directory.path(), "run model.onnx -i plain.npz").unwrap_err();
    assert!(message.contains("no input named \"scalar\""), "{message}");
}

#[test]
fn inspect_reads_every_format_case_insensitively() {
    let directory = create_mixed_case_files();
    let run_subcommand = |arguments: &str| run_dlferry(directory.path(), arguments).unwrap();
    assert_eq!(
        run_subcommand("inspect x.npy")["first_values"],
        json!([1.0, 2.0, 3.0, 0.0, 0.0, -2.0])
    );
    let expected_tensors = json!([{"name": "x", "type": "float32[2, 3]", "dtype": "float32", "shape": [2, 3], "zero_copy": true, "is_input": false, "error": null}]);
    assert_eq!(run_subcommand("inspect x.NPZ")["tensors"], expected_tensors);
    assert_eq!(run_subcommand("inspect x.SafeTensors")["tensors"], expected_tensors);
    assert_eq!(run_subcommand("inspect deflated.npz")["tensors"][0]["zero_copy"], false);
}

#[test]
fn convert_writes_equivalent_mappable_minilm() {
    let (directory, source) =
        (tempfile::tempdir().unwrap(), run_oracle("formats", "print_minilm_path", &[]));
    fs::copy(&source, directory.path().join("minilm.onnx")).unwrap();
    let convert = |files: &str| run_dlferry(directory.path(), &format!("convert {files}")).unwrap();
    let count_unmappable_weights = |name: &str| {
        let model = Model::open(directory.path().join(name)).unwrap();
        let large = model.tensors().into_iter().filter(|tensor| tensor.nbytes().unwrap() >= 1024);
        large.filter(|tensor| tensor.to_tensor(CopyPolicy::Never).is_err()).count()
    };
    convert("minilm.onnx out.onnx");
    convert("minilm.onnx out.npz");
    convert("minilm.onnx out.safetensors");
    let external = convert("minilm.onnx external.onnx --external-data always");
    assert_eq!(external["data_file"], "external.onnx.data");
    assert_eq!(convert("external.onnx inline.onnx --external-data never")["data_file"], Json::Null);
    assert!(count_unmappable_weights("minilm.onnx") > 0);
    assert_eq!(["out.onnx", "external.onnx", "inline.onnx"].map(count_unmappable_weights), [0; 3]);
    run_oracle("formats", "check_minilm", &[&source, &directory.path()]);
}

#[test]
fn convert_round_trips_shards_with_metadata() {
    let directory = tempfile::tempdir().unwrap();
    let run_subcommand = |arguments: &str| run_dlferry(directory.path(), arguments).unwrap();
    fs::copy(get_root().join("docs/example/model.onnx"), directory.path().join("m.onnx")).unwrap();
    let report =
        run_subcommand("convert m.onnx w.safetensors.index.json --shard-size 24B --metadata a=b=c");
    assert_eq!(
        report["shards"],
        json!(["w-00001-of-00002.safetensors", "w-00002-of-00002.safetensors"])
    );
    run_subcommand("convert w.safetensors.index.json back.npz --metadata format=pt");
    let [sharded, merged] = ["w.safetensors.index.json", "back.npz"]
        .map(|name| run_subcommand(&format!("inspect {name}")));
    assert_eq!(sharded["tensors"], merged["tensors"]);
    assert_eq!(
        sharded["tensors"][0]["name"],
        run_subcommand("inspect m.onnx")["tensors"][0]["name"]
    );
    assert_eq!(merged["metadata"], json!({"a": "b=c", "format": "pt"}));
}

#[test]
fn convert_round_trips_pytorch_float4() {
    let directory = tempfile::tempdir().unwrap();
    run_oracle("formats", "write_float4", &[&directory.path().join("w.safetensors")]);
    run_dlferry(directory.path(), "convert w.safetensors w.pb").unwrap();
    run_dlferry(directory.path(), "convert w.pb back.safetensors").unwrap();
    run_oracle("formats", "check_float4", &[&directory.path()]);
}

#[test]
#[cfg(target_os = "linux")]
fn convert_preserves_old_file_when_out_of_memory_or_disk() {
    let directory = tempfile::tempdir().unwrap();
    run_oracle("formats", "write_compressed_zeros", &[&directory.path().join("zeros.npz")]);
    let large = dlferry::Tensor::zeros(dlferry::DType::UINT8, &[4 << 20]).unwrap();
    dlferry::save_tensor(&large, directory.path().join("large.npy"), "").unwrap();
    for target in ["old.npy", "old.npz", "old.safetensors"] {
        fs::write(directory.path().join(target), "old").unwrap();
        let cases = [
            ("-v 250000", "zeros.npz", "could not allocate"),
            ("-f 1024", "large.npy", "too large"),
        ];
        for (limit, source, expected_message) in cases {
            let script =
                format!("trap '' XFSZ; ulimit {limit}; exec \"$0\" convert {source} {target}");
            let mut shell = Command::new("sh");
            let output = shell
                .args(["-c", &script, env!("CARGO_BIN_EXE_dlferry")])
                .current_dir(&directory)
                .output()
                .unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(1)
                    && message.contains(expected_message)
                    && message.lines().count() == 1,
                "{message}"
            );
            assert_eq!(fs::read(directory.path().join(target)).unwrap(), b"old");
        }
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 5);
}
