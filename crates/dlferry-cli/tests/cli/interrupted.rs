//! An interrupted save leaves either the complete old model or the complete new model.
#![cfg(target_os = "linux")]

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Instant,
};

use dlferry::{proto::*, *};
use dlferry_support::models;

use crate::{ProcessOutput, make_command};

const MATRIX_SIZE: i64 = 700;
const WEIGHT_COUNT: i32 = 3;

/// Command lines that overwrite a model that has external data with a different model.
const OVERWRITE_COMMANDS: [&[&str]; 2] =
    [&["fold", "m.onnx", "m.onnx"], &["convert", "m.onnx", "m.onnx", "--no-align"]];

fn make_matrix(seed: i32) -> Tensor {
    Tensor::from_vec(
        (seed..).take((MATRIX_SIZE * MATRIX_SIZE) as usize).collect(),
        &[MATRIX_SIZE, MATRIX_SIZE],
    )
    .unwrap()
}

/// Creates a directory with a model `m.onnx` that adds transposed external weights to its input.
fn create_original_model() -> tempfile::TempDir {
    let dynamic_type = models::make_tensor_type(DType::INT32, "? ?");
    let mut model = models::make_model(
        Vec::new(),
        &[("y0", dynamic_type.clone())],
        &[(&format!("y{WEIGHT_COUNT}"), dynamic_type)],
    );
    for index in 0..WEIGHT_COUNT {
        let [weight, transposed, before, after] = [("w", 0), ("t", 0), ("y", 0), ("y", 1)]
            .map(|(kind, next)| format!("{kind}{}", index + next));
        model = models::with_weight(model, &weight, &make_matrix(index));
        model.graph.as_mut().unwrap().node.extend([
            NodeProto::new("Transpose", [&*weight], [&*transposed]),
            NodeProto::new("Add", [&*before, &*transposed], [&*after]),
        ]);
    }
    let directory = tempfile::tempdir().unwrap();
    Model::new(model)
        .save(
            directory.path().join("m.onnx"),
            SaveOptions::new().external_data(ExternalData::Always),
        )
        .unwrap();
    directory
}

/// Asserts that `m.onnx` computes the expected sums. Returns `true` if its bytes differ from `old`.
fn assert_model_intact(directory: &Path, old: &[u8]) -> bool {
    let path = directory.join("m.onnx");
    let session = Session::open(
        &path,
        &SessionOptions::new().threads(1).optimization(OptimizationLevel::None),
    )
    .unwrap();
    let outputs =
        session.run([("y0", Tensor::zeros(DType::INT32, &[1, 1]).unwrap())]).unwrap().into_values();
    let sums = outputs[0].as_tensor().unwrap().as_slice::<i32>().unwrap();
    let side = MATRIX_SIZE as i32;
    let expected = (0..side)
        .flat_map(|row| (0..side).map(move |column| WEIGHT_COUNT * (column * side + row) + 3));
    assert!(sums.iter().copied().eq(expected));
    fs::read(path).unwrap() != old
}

/// Returns the sorted file names in `directory`, excluding the temporary files of a killed process.
fn list_final_files(directory: &Path) -> Vec<String> {
    let names = directory.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.retain(|name| !name.ends_with(".tmp"));
    names.sort();
    names
}

/// Builds a command that runs `dlferry` with `arguments` in `directory`, prefixed by `wrapper`.
fn make_wrapped_command(wrapper: &[&str], arguments: &[&str], directory: &Path) -> Command {
    let inner = make_command(&[]);
    let mut outer = Command::new(wrapper[0]);
    outer.args(&wrapper[1..]).arg(inner.get_program()).args(arguments).current_dir(directory);
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

/// Compiles `fault_injector.c` into `directory`, and returns the `LD_PRELOAD` setting that loads
/// it.
fn build_fault_injector(directory: &Path) -> String {
    let library = directory.join("fault_injector.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/fault_injector.c");
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", source, "-ldl", "-o"])
            .arg(&library)
            .status()
            .unwrap()
            .success()
    );
    format!("LD_PRELOAD={}", library.display())
}

#[test]
fn save_is_atomic_under_kill_or_full_disk_at_every_file_operation() {
    let build_directory = tempfile::tempdir().unwrap();
    let preload = build_fault_injector(build_directory.path());
    for (arguments, fault) in OVERWRITE_COMMANDS
        .into_iter()
        .flat_map(|arguments| [(arguments, "kill"), (arguments, "full")])
    {
        let mut observed_versions = Vec::new();
        for step in 1.. {
            let directory = create_original_model();
            let old = fs::read(directory.path().join("m.onnx")).unwrap();
            let settings =
                ["env", &preload, &format!("FAULT={fault}"), &format!("FAULT_AT={step}")];
            let output = ProcessOutput::from_command(&mut make_wrapped_command(
                &settings,
                arguments,
                directory.path(),
            ));
            let is_new = assert_model_intact(directory.path(), &old);
            if !output.stderr.contains("fault injected") {
                assert!(output.code == Some(0) && is_new, "{}", output.stderr);
                break;
            }
            if fault == "full" && !is_new {
                output.assert_exit(1, &["No space left", "m.onnx"]);
                assert_eq!(
                    directory.path().read_dir().unwrap().count(),
                    2,
                    "step {step} left a temporary file"
                );
            }
            observed_versions.push(is_new);
            // The next save removes the temporary hard link, because onnx requires a link count of
            // 1.
            ProcessOutput::from_command(make_command(&[]).args(arguments).current_dir(&directory))
                .assert_exit(0, &[]);
            assert_eq!(
                list_final_files(directory.path()),
                ["m.onnx", "m.onnx.data"],
                "step {step}"
            );
            assert_eq!(directory.path().join("m.onnx.data").metadata().unwrap().nlink(), 1);
        }
        println!("{}: injected {} faults of kind {fault}", arguments[0], observed_versions.len());
        assert!(
            observed_versions.len() > 6
                && observed_versions.contains(&true)
                && observed_versions.contains(&false),
            "{observed_versions:?}"
        );
    }
}

#[test]
fn sharded_save_is_atomic_under_kill_or_full_disk_at_every_file_operation() {
    const INDEX: &str = "w.safetensors.index.json";
    let build_directory = tempfile::tempdir().unwrap();
    let preload = build_fault_injector(build_directory.path());
    let make_weights = |value: u8| {
        let tensor = Tensor::from_vec(vec![value; 10], &[10]).unwrap();
        Weights::new(["a", "b", "c"].map(|name| (name, tensor.clone()))).unwrap()
    };
    let read_fill_value = |directory: &Path| {
        let weights = Weights::open(directory.join(INDEX)).unwrap();
        let read_first_byte =
            |name| weights.tensor(name, CopyPolicy::Never).unwrap().as_bytes().unwrap()[0];
        assert!(
            read_first_byte("a") == read_first_byte("b")
                && read_first_byte("b") == read_first_byte("c")
        );
        read_first_byte("a")
    };
    for (fault, shard_size, expected_files) in
        [("kill", "10", 5), ("full", "10", 5), ("kill", "20", 4), ("full", "20", 4)]
    {
        let arguments = ["convert", "new.npz", INDEX, "--shard-size", shard_size];
        let mut observed_versions = Vec::new();
        for step in 1.. {
            let directory = tempfile::tempdir().unwrap();
            make_weights(1)
                .save_with(directory.path().join(INDEX), SaveOptions::new().shard_size(10))
                .unwrap();
            make_weights(2).save(directory.path().join("new.npz")).unwrap();
            let settings =
                ["env", &preload, &format!("FAULT={fault}"), &format!("FAULT_AT={step}")];
            let output = ProcessOutput::from_command(&mut make_wrapped_command(
                &settings,
                &arguments,
                directory.path(),
            ));
            observed_versions.push(read_fill_value(directory.path()));
            if fault == "full" {
                assert_eq!(
                    output.code == Some(0),
                    observed_versions.ends_with(&[2]),
                    "{}",
                    output.stderr
                );
            }
            if !output.stderr.contains("fault injected") {
                assert_eq!(list_final_files(directory.path()).len(), expected_files);
                break;
            }
        }
        assert!(
            observed_versions.len() > 10
                && observed_versions[0] == 1
                && observed_versions.ends_with(&[2])
        );
    }
}

#[test]
fn concurrent_saves_to_one_path_leave_complete_model() {
    let (directory, other) = (create_original_model(), tempfile::tempdir().unwrap());
    // The folded model's weights differ in name and value, so a mix of both models fails the check.
    let (plain, folded) = (other.path().join("plain.onnx"), other.path().join("folded.onnx"));
    for (action, source) in [("convert", &plain), ("fold", &folded)] {
        ProcessOutput::from_command(&mut make_command(&[
            &action,
            &directory.path().join("m.onnx"),
            source,
        ]))
        .assert_exit(0, &[]);
    }
    for _ in 0..15 {
        let spawn_command = |source: &Path| {
            let mut convert = make_command(&[&"convert", &source, &"m.onnx"]);
            convert.current_dir(&directory).stdout(Stdio::null()).spawn().unwrap()
        };
        for mut writer in [&plain, &folded, &plain, &folded].map(|source| spawn_command(source)) {
            assert!(writer.wait().unwrap().success());
        }
        assert_model_intact(directory.path(), &[]);
        assert_eq!(directory.path().read_dir().unwrap().count(), 2);
    }
}

#[test]
fn save_is_atomic_under_signal_at_any_time() {
    const DELAY_COUNT: u32 = 12;
    for arguments in OVERWRITE_COMMANDS {
        // Reset SIGINT, because the child of a background job inherits SIG_IGN for it.
        let spawn_command = |directory: &Path| {
            make_wrapped_command(&["env", "--default-signal=INT"], arguments, directory)
                .stdout(Stdio::null())
                .spawn()
                .unwrap()
        };
        let (directory, start_time) = (create_original_model(), Instant::now());
        assert!(spawn_command(directory.path()).wait().unwrap().success());
        let run_duration = start_time.elapsed();
        for delay_index in 0..DELAY_COUNT {
            let directory = create_original_model();
            let mut child = spawn_command(directory.path());
            thread::sleep(run_duration * delay_index / DELAY_COUNT);
            let signal = if delay_index % 2 == 0 { "INT" } else { "KILL" };
            Command::new("sh")
                .args(["-c", &format!("kill -s {signal} {}", child.id())])
                .status()
                .unwrap();
            child.wait().unwrap();
            assert_model_intact(directory.path(), &[]);
        }
    }
}

#[test]
fn convert_rejects_huge_declared_size_under_memory_limit() {
    let directory = tempfile::tempdir().unwrap();
    let terabyte = [0x08, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20];
    let header = b"{'descr':'|u1','fortran_order':False,'shape':(1099511627776,)}\n";
    let make_sparse_model = |dims: &[u8]| {
        let stored = [&[0x0A, 7, 0x08, 0, 0x10, 2, 0x42, 1, b'w', 0x18], dims].concat();
        [&[0x08, 10, 0x3A, stored.len() as u8 + 2, 0x7A, stored.len() as u8], &stored[..]].concat()
    };
    let expected_files = [
        ("raw.pb", [&terabyte[..], &[0x10, 2, 0x4A, 1, 0]].concat(), "1099511627776 bytes"),
        ("typed.pb", [&terabyte[..], &[0x10, 2, 0x2A, 1, 0]].concat(), "1099511627776 entries"),
        ("cut.pb", [&[0x10, 2, 0x4A], &terabyte[1..]].concat(), "truncated"),
        (
            "array.npy",
            [&b"\x93NUMPY\x01\x00"[..], &[header.len() as u8, 0], header].concat(),
            "1099511627776",
        ),
        ("sparse.onnx", make_sparse_model(&terabyte[1..]), "exceeds the limit"),
        (
            "within_limits.onnx",
            make_sparse_model(&[0x80, 0x80, 0x80, 0x80, 0x10]),
            "could not allocate 4294967296 bytes",
        ),
    ];
    for (name, contents, expected_message) in expected_files {
        fs::write(directory.path().join(name), contents).unwrap();
        // Limit CPU time instead of wall-clock time, so that system load cannot cause a failure.
        let limits = ["sh", "-c", "ulimit -v 1048576; ulimit -t 1; exec \"$0\" \"$@\""];
        ProcessOutput::from_command(&mut make_wrapped_command(
            &limits,
            &["convert", name, "out.npz"],
            directory.path(),
        ))
        .assert_exit(1, &[name, expected_message]);
    }
}
