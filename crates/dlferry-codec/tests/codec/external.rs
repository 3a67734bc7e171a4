use std::{fs, path::Path};

use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::*;

use crate::{
    assert_fails, list_file_names, make_external_options,
    models::{assert_contains_all_tensors, encode_all_locations_model},
    to_little_endian,
    wire::*,
};

fn encode_external_tensor(entries: &[(&str, &str)]) -> Vec<u8> {
    let entries = entries.iter().flat_map(|(key, value)| {
        encode_field(13, [encode_field(1, key), encode_field(2, value)].concat())
    });
    encode_tensor_proto(5, &[2], &entries.chain(encode_int(14, 1)).collect::<Vec<_>>())
}

fn load_external_bytes(directory: &Path, entries: &[(&str, &str)]) -> Result<Vec<u8>> {
    let path = directory.join("model.onnx");
    fs::write(&path, encode_model(&[encode_field(5, encode_external_tensor(entries))])).unwrap();
    Ok(to_little_endian(&Model::open(path)?.tensor("w")?.to_tensor(IfNeeded)?))
}

#[test]
fn external_data_accepts_optional_range_and_either_separator() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("sub")).unwrap();
    fs::write(directory.path().join("sub/data"), [1, 2, 3, 4, 5, 6]).unwrap();
    for location in ["sub/data", "sub\\data", ".\\sub/../sub/data"] {
        assert_eq!(
            load_external_bytes(directory.path(), &[("location", location)]).unwrap(),
            [1, 2, 3, 4]
        );
        assert_eq!(
            load_external_bytes(directory.path(), &[("offset", "1"), ("location", location)])
                .unwrap(),
            [2, 3, 4, 5]
        );
    }
    let message =
        encode_external_tensor(&[("location", "sub/data"), ("offset", "2"), ("length", "4")]);
    let read_tensor = |options| {
        ValueFile::from_bytes(message.clone(), &ValueType::Unknown, options)?
            .tensor()?
            .to_tensor(IfNeeded)
    };
    assert_eq!(
        to_little_endian(&read_tensor(ReadOptions::new().base_dir(directory.path())).unwrap()),
        [3, 4, 5, 6]
    );
    assert_fails(read_tensor(ReadOptions::new()), ErrorKind::ExternalData, &["base_dir"]);
}

#[test]
fn external_data_rejects_unsafe_locations_and_invalid_ranges() {
    let outer = tempfile::tempdir().unwrap();
    let (directory, secret) = (outer.path().join("model"), outer.path().join("secret"));
    fs::create_dir(&directory).unwrap();
    fs::write(&secret, [0; 8]).unwrap();
    fs::write(directory.join("data"), [0; 8]).unwrap();
    for location in
        [secret.to_str().unwrap(), "../secret", "a/../../secret", "..\\secret", "C:\\secret", "."]
    {
        assert_fails(
            load_external_bytes(&directory, &[("location", location)]),
            ErrorKind::ExternalData,
            &["\"w\"", &format!("{location:?}")],
        );
    }
    for (key, value) in
        [("offset", "6"), ("length", "9"), ("offset", "18446744073709551615"), ("offset", "-1")]
    {
        assert_fails(
            load_external_bytes(&directory, &[("location", "data"), (key, value)]),
            ErrorKind::ExternalData,
            &["\"data\"", value],
        );
    }
    assert_fails(
        load_external_bytes(&directory, &[("location", "data"), ("length", "8")]),
        ErrorKind::Length,
        &["4", "8"],
    );
    assert_fails(
        load_external_bytes(&directory, &[("location", "nonexistent")]),
        ErrorKind::Io(std::io::ErrorKind::NotFound),
        &["nonexistent"],
    );
    assert_fails(load_external_bytes(&directory, &[]), ErrorKind::ExternalData, &["no location"]);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&secret, directory.join("link")).unwrap();
        assert_fails(
            load_external_bytes(&directory, &[("location", "link")]),
            ErrorKind::ExternalData,
            &["outside"],
        );
    }
}

#[cfg(unix)]
#[test]
fn external_data_supports_symlinks_into_blob_directory() {
    let cache = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshots/main"));
    [&blobs, &snapshot].iter().for_each(|directory| fs::create_dir_all(directory).unwrap());
    let stored = encode_model(&[encode_field(
        5,
        encode_external_tensor(&[("location", "model.onnx_data")]),
    )]);
    for (blob, name, contents) in
        [("aa", "model.onnx", stored.clone()), ("bb", "model.onnx_data", vec![1, 2, 3, 4])]
    {
        fs::write(blobs.join(blob), contents).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    let model = Model::open(snapshot.join("model.onnx")).unwrap();
    assert_eq!(
        to_little_endian(&model.tensor("w").unwrap().to_tensor(IfNeeded).unwrap()),
        [1, 2, 3, 4]
    );
    model.save(snapshot.join("model.onnx"), SaveOptions::new()).unwrap();
    assert_eq!(
        (list_file_names(&blobs), fs::read(blobs.join("aa")).unwrap()),
        (vec!["aa".into(), "bb".into()], stored)
    );
}

#[test]
fn external_save_round_trips_tensors_in_every_location() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    let original =
        Model::from_bytes(encode_all_locations_model(70_001), ReadOptions::new()).unwrap();
    assert_eq!(original.save(&path, make_external_options()).unwrap().warnings(), [""; 0]);
    let model = Model::open(&path).unwrap();
    for tensor in model.tensors() {
        assert_eq!(
            (tensor.storage(), tensor.to_tensor(Never).unwrap().data_ptr().addr() % 4096),
            (Storage::External, 0)
        );
    }
    assert_contains_all_tensors(&model, 70_001);
    assert!(model.to_bytes().unwrap() == original.to_bytes().unwrap());
}

#[test]
fn external_save_converts_typed_fields_to_raw() {
    let directory = tempfile::tempdir().unwrap();
    let typed = Model::from_bytes(
        crate::wire::encode_model(&[encode_field(
            5,
            encode_tensor_proto(5, &[600], &encode_packed(5, &[-2; 600])),
        )]),
        ReadOptions::new(),
    );
    let saved =
        typed.unwrap().save(directory.path().join("typed.onnx"), make_external_options()).unwrap();
    assert_eq!(fs::read(saved.data_file().unwrap()).unwrap(), [0xFE, 0xFF].repeat(600));
}

#[test]
fn failed_save_leaves_directory_unchanged() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    let stored =
        encode_model(&[encode_field(5, encode_external_tensor(&[("location", "nonexistent")]))]);
    fs::write(&path, &stored).unwrap();
    let saved = Model::open(&path).unwrap().save(&path, SaveOptions::new());
    assert_fails(saved, ErrorKind::Io(std::io::ErrorKind::NotFound), &["\"w\"", "nonexistent"]);
    assert_eq!(
        (list_file_names(directory.path()), fs::read(path).unwrap()),
        (vec!["model.onnx".into()], stored)
    );
}

#[cfg(unix)]
#[test]
fn external_location_is_first_resolved_literally() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
    let directory = tempfile::tempdir().unwrap();
    for (seed, location) in (1..).zip(["w:0", "a\\b", "c:d", " spaced ", "50%25"]) {
        fs::write(directory.path().join(location), [seed; 4]).unwrap();
        assert_eq!(
            load_external_bytes(directory.path(), &[("location", location)]).unwrap(),
            [seed; 4]
        );
    }
    let path = directory.path().join(OsStr::from_bytes(b"\xC8\xA8.onnx"));
    Model::from_bytes(encode_all_locations_model(2000), ReadOptions::new())
        .unwrap()
        .save(&path, make_external_options())
        .unwrap();
    assert_contains_all_tensors(&Model::open(&path).unwrap(), 2000);
}
