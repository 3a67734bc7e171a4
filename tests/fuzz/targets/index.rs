//! Opens an arbitrary checkpoint index in a directory with valid shards, then saves a copy there.
#![no_main]

use std::{fs, sync::LazyLock};

use dlferry::*;
use tempfile::TempDir;

/// The file `secret` is outside the checkpoint directory, so no index may read it.
static ROOT: LazyLock<TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("model/sub")).unwrap();
    for (path, names, value) in [
        ("model/one.safetensors", ["a", "b"], 1u8),
        ("model/sub/two.safetensors", ["b", "c"], 1),
        ("secret", ["a", "c"], 0),
    ] {
        let tensor = Value::from(Tensor::from_vec(vec![value; 4], &[4]).unwrap());
        let staged = root.path().join("staged.safetensors");
        let weights = Weights::new(names.map(|name| (name, tensor.clone()))).unwrap();
        weights.save(&staged).unwrap();
        fs::rename(staged, root.path().join(path)).unwrap();
    }
    root
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let directory = ROOT.path().join("model");
    let index = directory.join("model.safetensors.index.json");
    fs::write(&index, data).unwrap();
    let Ok(weights) = Weights::open(&index) else { return };
    for name in weights.names() {
        assert_eq!(weights.tensor(name, CopyPolicy::IfNeeded).unwrap().as_bytes().unwrap(), [1; 4]);
    }
    // A save parses the other indexes in the directory to find the files that they reference.
    if weights.names().next().is_some() {
        let copy = directory.join("copy.safetensors.index.json");
        weights.save_with(&copy, SaveOptions::new().shard_size(4)).unwrap();
        let mut names = [&weights, &Weights::open(&copy).unwrap()]
            .map(|checkpoint| checkpoint.names().map(String::from).collect::<Vec<_>>());
        names.iter_mut().for_each(|list| list.sort());
        assert_eq!(names[0], names[1]);
        assert!(directory.join("one.safetensors").exists());
    }
});
