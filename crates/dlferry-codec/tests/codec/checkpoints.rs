//! Named tensors with metadata, in one file or in shards.

use std::{
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::*;

use crate::{assert_fails, list_file_names};

const INDEX: &str = "model.safetensors.index.json";

/// Builds four 100-byte tensors, filled with `seed` to `seed + 3`.
fn make_weights(seed: u8) -> Weights {
    let make_tensor = |value| Tensor::from_vec(vec![value; 100], &[100]).unwrap();
    Weights::new(["a", "b", "c", "d"].into_iter().zip((seed..).map(make_tensor))).unwrap()
}

fn save_sharded(seed: u8, path: &Path, size: u64) -> Saved {
    make_weights(seed).save_with(path, SaveOptions::new().shard_size(size)).unwrap()
}

fn read_first_bytes(path: &Path) -> Vec<u8> {
    let weights = Weights::open(path).unwrap();
    weights
        .names()
        .map(|name| weights.tensor(name, Never).unwrap().as_bytes().unwrap()[0])
        .collect()
}

#[test]
fn convert_preserves_metadata_in_every_format() {
    let directory = tempfile::tempdir().unwrap();
    let entries = [("format", "pt"), ("", "\"quoted\"\n\u{0}é"), ("total_size", "text")];
    let mut source = directory.path().join("first.safetensors");
    make_weights(0).with_metadata(entries).save(&source).unwrap();
    for name in ["w.npz", INDEX, "w.safetensors"] {
        let target = directory.path().join(name);
        convert(&source, &target, &ConvertOptions::new()).unwrap();
        let metadata = Weights::open(&target).unwrap().metadata().clone();
        assert_eq!(
            metadata,
            entries.map(|(key, value)| (key.into(), value.into())).into(),
            "{name}"
        );
        source = target;
    }
}

#[test]
fn npy_save_rejects_metadata() {
    let directory = tempfile::tempdir().unwrap();
    let entries = [("format", "pt")];
    let single = make_weights(0).select(["a"]).unwrap().with_metadata(entries);
    assert_fails(
        single.save(directory.path().join("w.npy")),
        ErrorKind::InvalidArgument,
        &["metadata"],
    );
}

#[test]
fn sharded_save_replaces_previous_shards() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(INDEX);
    fs::write(directory.path().join("model-00001-of-00009.safetensors"), "unrelated shard")
        .unwrap();
    for (seed, size, count) in [(10, 200, 2), (20, 299, 2), (30, 1, 4), (40, 400, 1)] {
        assert_eq!(save_sharded(seed, &path, size).shards().len(), count);
        assert_eq!(read_first_bytes(&path), [seed, seed + 1, seed + 2, seed + 3]);
        let mut expected: Vec<_> =
            (1..=count).map(|n| format!("model-{n:05}-of-{count:05}.safetensors")).collect();
        expected.extend(["model-00001-of-00009.safetensors".into(), INDEX.into()]);
        expected.sort();
        assert_eq!(list_file_names(directory.path()), expected);
    }
}

#[test]
fn sharded_save_keeps_shards_of_backup_index() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(INDEX);
    save_sharded(40, &path, 400);
    fs::copy(&path, directory.path().join("index.bak")).unwrap();
    assert!(save_sharded(50, &path, 400).warnings()[0].contains("in use"));
    fs::rename(directory.path().join("index.bak"), &path).unwrap();
    assert_eq!(read_first_bytes(&path), [40, 41, 42, 43]);
    fs::rename(&path, directory.path().join("best.json")).unwrap();
    assert!(save_sharded(60, &path, 400).warnings()[0].contains("in use"));
    fs::rename(directory.path().join("best.json"), &path).unwrap();
    assert_eq!(read_first_bytes(&path), [40, 41, 42, 43]);
}

#[test]
fn shard_size_requires_index_path() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(INDEX);
    let result = make_weights(0)
        .save_with(path.with_file_name("w.safetensors"), SaveOptions::new().shard_size(1));
    assert_fails(result, ErrorKind::InvalidArgument, &[INDEX]);
}

#[test]
fn sharded_save_keeps_shards_of_copied_index_with_any_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(INDEX);
    for name in ["best.json", "a", "z.txt", "old.npy", "old.safetensors"] {
        let copy = directory.path().join(name);
        save_sharded(1, &path, 400);
        fs::copy(&path, &copy).unwrap();
        save_sharded(11, &path, 400);
        save_sharded(21, &path, 200);
        fs::rename(copy, &path).unwrap();
        assert_eq!(read_first_bytes(&path), [1, 2, 3, 4], "{name}");
    }
}

#[test]
fn sharded_save_keeps_listed_file_that_is_not_named_like_a_shard() {
    let directory = tempfile::tempdir().unwrap();
    let (path, base) = (directory.path().join(INDEX), directory.path().join("base.safetensors"));
    make_weights(1).save(&base).unwrap();
    fs::write(&path, r#"{"weight_map": {"a": "base.safetensors"}}"#).unwrap();
    save_sharded(11, &path, 400);
    assert_eq!(read_first_bytes(&base), [1, 2, 3, 4]);
}

#[test]
fn convert_keeps_shard_that_is_its_input() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(INDEX);
    let input = save_sharded(1, &path, 200).shards()[1].clone();
    convert(&input, &path, &ConvertOptions::new()).unwrap();
    assert_eq!([read_first_bytes(&input), read_first_bytes(&path)], [[3, 4], [3, 4]]);
}

#[test]
fn sharded_save_keeps_shards_of_index_with_irregular_json() {
    let variants = [
        r#""weight_map": 5, "weight_map": {"#,
        r#""weight_map": {"a": null,"#,
        r#""weight\u005fmap": {"#,
    ];
    let edits = variants.map(|spelling| (r#""weight_map": {"#, spelling.to_owned()));
    for (old, new) in edits.into_iter().chain([("{", " ".repeat(5000) + "{")]) {
        let directory = tempfile::tempdir().unwrap();
        let (path, copy) = (directory.path().join(INDEX), directory.path().join("best.index.json"));
        save_sharded(1, &path, 400);
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.contains(old));
        fs::write(&copy, text.replacen(old, &new, 1)).unwrap();
        save_sharded(50, &path, 400);
        assert_eq!(
            [read_first_bytes(&copy), read_first_bytes(&path)],
            [[1, 2, 3, 4], [50, 51, 52, 53]],
            "{new}"
        );
    }
}

#[test]
fn sharded_save_tolerates_concurrent_writes_to_other_files() {
    let directory = tempfile::tempdir().unwrap();
    let (path, is_done) = (directory.path().join(INDEX), AtomicBool::new(false));
    let state = format!("{{\"losses\": [{}0]}}", "0.25, ".repeat(200_000));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                fs::write(directory.path().join("trainer_state.json"), &state).unwrap();
                fs::write(directory.path().join("model.log"), &state[1..5000]).unwrap();
            }
        });
        let saves =
            scope.spawn(|| (0..100).for_each(|seed| drop(save_sharded(seed, &path, 400)))).join();
        is_done.store(true, SeqCst);
        saves.unwrap();
    });
    assert_eq!(read_first_bytes(&path), [99, 100, 101, 102]);
}

#[test]
fn index_parsing_ignores_encoding_whitespace_and_key_order() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(INDEX);
    save_sharded(1, &path, 200);
    let clean = fs::read_to_string(&path).unwrap();
    let reordered = r#"{"weight_map":{"d":"./model-00002-of-00002.safetensors",
        "c":"model-00002-of-00002.safetensors","\u0062":"model-00001-of-00002.safetensors",
        "a":"model-00001-of-00002.safetensors"},"metadata":null,"more":[]}"#;
    let utf_16 = format!("\u{FEFF}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.replace('\n', "\r\n"),
        clean.replace(' ', "\t"),
        format!("\u{FEFF}{clean}"),
        reordered.into(),
    ];
    for contents in texts.map(String::into_bytes).into_iter().chain([utf_16]) {
        fs::write(&path, contents).unwrap();
        assert_eq!(read_first_bytes(&path), [1, 2, 3, 4]);
    }
}

#[test]
fn invalid_index_error_names_shard_or_tensor() {
    let outer = tempfile::tempdir().unwrap();
    let (directory, secret) = (outer.path().join("model"), outer.path().join("secret.safetensors"));
    fs::create_dir(&directory).unwrap();
    make_weights(1).save(&secret).unwrap();
    make_weights(1).save(directory.join("one.safetensors")).unwrap();
    fs::write(directory.join("short.safetensors"), &fs::read(&secret).unwrap()[..400]).unwrap();
    let open_index = |name: &str, shard: &str| {
        fs::write(directory.join(INDEX), format!(r#"{{"weight_map": {{{name:?}: {shard:?}}}}}"#))
            .unwrap();
        let weights = Weights::open(directory.join(INDEX))?;
        weights.open_shards().map(|()| weights)
    };
    assert!(open_index("b", "one.safetensors").unwrap().names().eq(["a", "b", "c", "d"]));
    assert_fails(
        open_index("z", "one.safetensors"),
        ErrorKind::Name,
        &[INDEX, "\"z\"", "one.safetensors"],
    );
    let not_found = ErrorKind::Io(std::io::ErrorKind::NotFound);
    assert_fails(
        open_index("a", "missing.safetensors"),
        not_found,
        &[INDEX, "missing.safetensors"],
    );
    assert_fails(
        open_index("a", "short.safetensors"),
        ErrorKind::Malformed,
        &["short.safetensors", "truncated"],
    );
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&secret, directory.join("link")).unwrap();
        assert_fails(open_index("a", "link"), ErrorKind::ExternalData, &["\"link\""]);
    }
    for shard in ["../secret.safetensors", "..\\secret.safetensors", secret.to_str().unwrap(), ""] {
        assert_fails(open_index("a", shard), ErrorKind::ExternalData, &[&format!("{shard:?}")]);
    }
}

#[test]
fn lazy_save_keeps_one_tensor_in_memory() {
    struct CountedBuffer(Arc<AtomicUsize>);
    impl AsRef<[u8]> for CountedBuffer {
        fn as_ref(&self) -> &[u8] {
            &[7; 100]
        }
    }
    impl Drop for CountedBuffer {
        fn drop(&mut self) {
            self.0.fetch_sub(1, SeqCst);
        }
    }
    let (directory, live_count) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
    let make_tensor = move |_: &str| {
        assert_eq!(live_count.fetch_add(1, SeqCst), 0);
        let bytes = Bytes::from_owner(CountedBuffer(live_count.clone()));
        Tensor::from_bytes(bytes, DType::UINT8, &[100], ByteOrder::Little, Never).map(Value::from)
    };
    let make_types =
        |len| ["a", "b", "c"].map(|name| (name, ValueType::fixed(DType::UINT8, &[len])));
    for name in ["w.npz", "w.safetensors", INDEX] {
        let path = directory.path().join(name);
        Weights::lazy(make_types(100), make_tensor.clone()).unwrap().save(&path).unwrap();
        let result = Weights::lazy(make_types(99), make_tensor.clone()).unwrap().save(&path);
        assert_fails(result, ErrorKind::DType, &["\"a\"", "uint8[99]", "uint8[100]"]);
        assert_eq!(read_first_bytes(&path), [7; 3]);
    }
}

#[test]
fn save_fails_if_unopened_shard_is_corrupt() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(INDEX);
    fs::write(&save_sharded(1, &path, 200).shards()[1], "corrupt").unwrap();
    let weights = Weights::open(&path).unwrap();
    assert_eq!(weights.tensor("b", IfNeeded).unwrap().as_bytes().unwrap(), [2; 100]);
    assert!(weights.names().eq(["a", "b", "c", "d"]));
    assert_fails(weights.get("c", IfNeeded), ErrorKind::Malformed, &["\"c\"", "00002-of-00002"]);
    assert_fails(weights.save(&path), ErrorKind::Malformed, &[INDEX, "00002-of-00002"]);
}

#[test]
fn convert_reports_progress_up_to_total() {
    let directory = tempfile::tempdir().unwrap();
    let source = directory.path().join("w.safetensors");
    make_weights(0).save(&source).unwrap();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx").as_ref();
    for (source, name, total) in
        [(&*source, "w.npz", 400), (&source, INDEX, 400), (model, "m.onnx", 32)]
    {
        let (sender, receiver) = std::sync::mpsc::channel();
        let report = move |written, total| sender.send((written, total)).unwrap();
        convert(source, directory.path().join(name), &ConvertOptions::new().progress(report))
            .unwrap();
        let reports = Vec::from_iter(receiver);
        assert!(reports.is_sorted() && reports.last() == Some(&(total, total)), "{reports:?}");
    }
}

#[test]
fn safetensors_header_must_describe_adjacent_tensors() {
    let open_header = |dtype: &str, shape: &str, offsets: &str| {
        let first = r#""a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}"#;
        let second =
            format!(r#""b":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#);
        let header = format!(r#"{{{second},"__metadata__":null,{first},{first}}}"#);
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
        Weights::from_bytes(bytes, Format::Safetensors, ReadOptions::new())
    };
    assert!(open_header("I16", "[]", "[2,4]").unwrap().names().eq(["a", "b"]));
    for (dtype, shape, offsets) in [
        ("U8", "[3]", "[1,4]"),
        ("U8", "[1]", "[3,4]"),
        ("U8", "[3]", "[2,4]"),
        ("U8", "[2]", "[4,2]"),
        ("F4", "[5]", "[2,4]"),
        ("U8", "[0,9223372036854775808]", "[2,2]"),
        ("U8", "[4294967296,4294967296]", "[2,2]"),
    ] {
        assert_fails(open_header(dtype, shape, offsets), ErrorKind::Malformed, &["tensor \"b\""]);
    }
}

#[test]
fn lazy_weights_reject_unknown_shape() {
    let unsized_type = [("a", ValueType::Tensor(DType::UINT8, None))];
    let lazy = Weights::lazy(unsized_type, |_| Ok(Value::None));
    assert_fails(lazy, ErrorKind::Shape, &["\"a\"", "expected a fixed shape"]);
}

#[test]
fn save_value_accepts_only_values_that_load_value_can_read() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("v.pb");
    for value in [Value::None, Value::Map(Vec::new())] {
        assert_fails(save_value(&value, &path, "v"), ErrorKind::DType, &["v.pb", "ValueFile"]);
    }
    let sequence = Value::Sequence(vec![Tensor::from_vec(vec![7u8], &[1]).unwrap().into()]);
    save_value(&sequence, &path, "v").unwrap();
    let Value::Sequence(items) = load_value(&path, CopyPolicy::IfNeeded).unwrap() else { panic!() };
    assert_eq!(items[0].as_tensor().unwrap().as_slice::<u8>().unwrap(), [7]);
}

#[test]
fn unsupported_dtype_error_suggests_supporting_formats() {
    let directory = tempfile::tempdir().unwrap();
    for dtype in DType::all() {
        let tensor = Tensor::zeros(dtype, &[8]).unwrap();
        let save_as = |name: &str| save_tensor(&tensor, directory.path().join(name), "t");
        let Err(error) = save_as("t.npy") else { continue };
        for extension in [".pb", ".safetensors"] {
            let is_suggested = error.to_string().contains(extension);
            assert_eq!(is_suggested, save_as(&format!("t{extension}")).is_ok(), "{error}");
        }
    }
}
