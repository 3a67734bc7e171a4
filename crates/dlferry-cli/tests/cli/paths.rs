//! Special paths: symbolic links, named pipes and non-UTF-8 file names.
#![cfg(target_os = "linux")]

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::symlink},
    process::Command,
    thread,
};

use dlferry::{ExternalData, Model, ReadOptions, SaveOptions, Tensor, proto::NodeProto};
use dlferry_support::models;

use crate::{ProcessOutput, get_example_path, make_command, run_dlferry};

#[test]
fn save_through_stdout_symlink_writes_only_model_bytes() {
    let directory = tempfile::tempdir().unwrap();
    let [link, plain, redirected] =
        ["link.onnx", "plain.onnx", "redirected"].map(|name| directory.path().join(name));
    symlink("/proc/self/fd/1", &link).unwrap();
    for subcommand in ["fold", "convert"] {
        run_dlferry(&[&subcommand, &get_example_path("model.onnx"), &plain]).assert_exit(0, &[]);
        let mut to_link = make_command(&[&subcommand, &get_example_path("model.onnx"), &link]);
        let piped = to_link.output().unwrap();
        assert!(piped.status.success() && !piped.stderr.is_empty());
        ProcessOutput::from_command(to_link.stdout(File::create(&redirected).unwrap()))
            .assert_exit(0, &[]);
        let expected = fs::read(&plain).unwrap();
        assert!(piped.stdout == expected && fs::read(&redirected).unwrap() == expected);
        assert!(link.is_symlink());
    }
}

#[test]
fn convert_to_named_pipe_writes_weights_inline() {
    let directory = tempfile::tempdir().unwrap();
    let [source, pipe] = ["m.onnx", "pipe.onnx"].map(|name| directory.path().join(name));
    let graph = models::make_model(vec![NodeProto::new("Neg", ["w"], ["y"])], &[], &[]);
    let weight = Tensor::from_vec(vec![1.0f32; 1000], &[1000]).unwrap();
    let external_options = SaveOptions::new().external_data(ExternalData::Always);
    Model::new(models::with_weight(graph, "w", &weight)).save(&source, external_options).unwrap();
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    run_dlferry(&[&"convert", &source, &pipe, &"--external-data=always"])
        .assert_exit(1, &["a stream"]);
    let reader = thread::spawn({
        let pipe = pipe.clone();
        || fs::read(pipe).unwrap()
    });
    run_dlferry(&[&"convert", &source, &pipe]).assert_exit(0, &[]);
    let model = Model::from_bytes(reader.join().unwrap(), ReadOptions::new()).unwrap();
    let received = model.tensor("w").unwrap().to_tensor(Default::default()).unwrap();
    assert_eq!(received.as_slice::<f32>().unwrap(), [1.0; 1000]);
    assert_eq!(directory.path().read_dir().unwrap().count(), 3);
}

#[test]
fn commands_accept_non_utf8_paths() {
    let directory = tempfile::tempdir().unwrap();
    fs::copy(get_example_path("model.onnx"), directory.path().join("m.onnx")).unwrap();
    fs::copy(get_example_path("input_0.pb"), directory.path().join("x.pb")).unwrap();
    let run_command_line = |line: &[u8]| {
        let arguments = line.split(|byte| *byte == b' ').map(OsStr::from_bytes);
        ProcessOutput::from_command(make_command(&[]).args(arguments).current_dir(&directory))
    };
    run_command_line(b"convert x.pb \xFF=.npy").assert_exit(0, &[]);
    run_command_line(b"convert m.onnx \xFE.onnx").assert_exit(0, &[]);
    run_command_line(b"inspect \xFE.onnx").assert_exit(0, &["4 nodes"]);
    run_command_line(b"fold \xFE.onnx \xFD.onnx --check 1 -i x=\xFF=.npy")
        .assert_exit(0, &["bit-identical"]);
    run_command_line(b"run \xFD.onnx -i x=\xFF=.npy -o \xFC --json").assert_exit(0, &["14.5"]);
    run_command_line(b"run \xFD.onnx -i \xFF=.npy").assert_exit(0, &["14.5"]);
}

#[test]
fn fold_rejects_checkpoint_output_path() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    fs::write(&path, "old").unwrap();
    run_dlferry(&[&"fold", &get_example_path("model.onnx"), &path])
        .assert_exit(1, &["model.safetensors", ".onnx"]);
    assert_eq!(fs::read(path).unwrap(), b"old");
}
