//! Reading input files, and what happens when another program modifies them.

use std::{fs, path::Path};

use dlferry_bridge::{CopyPolicy, DType, ErrorKind, Result, Tensor};
use dlferry_codec::{
    Model, ReadOptions, SaveOptions, Weights, internal::get_raw_weight, load_tensor, save_tensor,
};

use crate::{assert_fails, make_external_options, wire::*};

const FILE_NAMES: [&str; 4] = ["w.pb", "w.npy", "w.npz", "w.safetensors"];
const UINT8: i64 = 2;

/// Returns bytes whose period divides no chunk length, so that a wrong offset changes them.
fn make_bytes(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

fn write_tensor(path: &Path, len: usize) {
    let tensor = Tensor::from_vec(make_bytes(len), &[len as i64]).unwrap();
    save_tensor(&tensor, path, "w").unwrap();
}

fn read_first_weight(weights: &Weights) -> Result<Tensor> {
    weights.tensor(weights.names().next().unwrap(), CopyPolicy::IfNeeded)
}

/// Inverts every byte, and keeps the inode and the length.
fn overwrite_in_place(path: &Path) {
    let inverted = Vec::from_iter(fs::read(path).unwrap().iter().map(|byte| !byte));
    let mut file = fs::File::options().write(true).open(path).unwrap();
    std::io::Write::write_all(&mut file, &inverted).unwrap();
}

#[track_caller]
fn assert_overwritten<T>(result: Result<T>, name: &str) {
    let kind = ErrorKind::Io(std::io::ErrorKind::Other);
    assert_fails(result, kind, &[name, "overwritten in place"]);
}

/// Returns a model with every kind of field, at lengths on both sides of the parser's thresholds.
fn make_model(field_len: usize) -> Vec<u8> {
    let contents = make_bytes(field_len);
    let dims = [field_len as i64];
    let group =
        [encode_varint(99 << 3 | 3), encode_field(1, &contents), encode_varint(99 << 3 | 4)]
            .concat();
    let attribute =
        [encode_field(1, "blob"), encode_field(4, &contents), encode_int(20, 3)].concat();
    encode_model(&[
        encode_field(1, [encode_field(4, "Custom"), encode_field(5, attribute)].concat()),
        encode_field(5, encode_named_tensor("raw", UINT8, &dims, &encode_field(9, &contents))),
        encode_field(
            5,
            encode_named_tensor("packed", 7, &dims, &encode_packed(7, &vec![-3; field_len])),
        ),
        encode_field(
            5,
            encode_named_tensor("unpacked", 7, &dims, &encode_int(7, -3).repeat(field_len)),
        ),
        encode_field(10, &contents),
        encode_field(98, &contents),
        group,
    ])
}

#[test]
fn load_tensor_owns_its_memory_by_default() {
    let directory = tempfile::tempdir().unwrap();
    for name in FILE_NAMES {
        for len in [0, 10, 5000] {
            let path = directory.path().join(name);
            write_tensor(&path, len);
            let mut tensor = load_tensor(&path, CopyPolicy::IfNeeded).unwrap();
            fs::write(&path, "").unwrap();
            assert_eq!(tensor.as_bytes_mut().unwrap(), make_bytes(len), "{name}");
        }
    }
}

#[test]
fn load_tensor_reads_a_large_file_in_parallel_chunks() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("w.pb");
    let len = (6 << 20) + 5;
    write_tensor(&path, len);
    let tensor = load_tensor(&path, CopyPolicy::IfNeeded).unwrap();
    assert!(tensor.as_bytes().unwrap() == make_bytes(len));
}

#[test]
fn weights_share_read_only_mapping_under_never_policy() {
    let directory = tempfile::tempdir().unwrap();
    for name in FILE_NAMES {
        let path = directory.path().join(name);
        write_tensor(&path, 5000);
        let weights = Weights::open(&path).unwrap();
        let map_weight =
            || weights.tensor(weights.names().next().unwrap(), CopyPolicy::Never).unwrap();
        let (first, second) = (map_weight(), map_weight());
        assert!(first.is_readonly() && first.data_ptr() == second.data_ptr(), "{name}");
        assert_eq!(first.as_bytes().unwrap(), make_bytes(5000));
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "timestamps may be too coarse")]
fn weights_reject_a_file_overwritten_with_the_same_length() {
    let directory = tempfile::tempdir().unwrap();
    for name in FILE_NAMES {
        for len in [10, 5000] {
            let path = directory.path().join(name);
            write_tensor(&path, len);
            let weights = Weights::open(&path).unwrap();
            overwrite_in_place(&path);
            assert_overwritten(read_first_weight(&weights), name);
        }
    }
}

#[test]
#[cfg(unix)]
fn weights_reject_a_truncated_file() {
    let directory = tempfile::tempdir().unwrap();
    for name in FILE_NAMES {
        let path = directory.path().join(name);
        write_tensor(&path, 100_000);
        let weights = Weights::open(&path).unwrap();
        fs::write(&path, "").unwrap();
        assert_overwritten(read_first_weight(&weights), name);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn weights_reject_an_overwrite_that_restores_the_modification_time() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("w.safetensors");
    write_tensor(&path, 5000);
    let modified = path.metadata().unwrap().modified().unwrap();
    let weights = Weights::open(&path).unwrap();
    overwrite_in_place(&path);
    fs::File::open(&path).unwrap().set_modified(modified).unwrap();
    assert_overwritten(read_first_weight(&weights), "w.safetensors");
}

#[test]
#[cfg(unix)]
fn weights_remain_readable_after_content_preserving_file_change() {
    use std::os::unix::fs::PermissionsExt;
    let changes: [fn(&Path); 5] = [
        |path| write_tensor(path, 7),
        |path| fs::remove_file(path).unwrap(),
        |path| fs::rename(path, path.with_extension("old")).unwrap(),
        |path| fs::hard_link(path, path.with_extension("link")).unwrap(),
        |path| fs::set_permissions(path, fs::Permissions::from_mode(0o400)).unwrap(),
    ];
    for change in changes {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("w.safetensors");
        write_tensor(&path, 5000);
        let weights = Weights::open(&path).unwrap();
        change(&path);
        assert_eq!(read_first_weight(&weights).unwrap().as_bytes().unwrap(), make_bytes(5000));
    }
}

#[test]
fn model_open_matches_from_bytes() {
    let directory = tempfile::tempdir().unwrap();
    for field_len in [1, 1023, 1024, 16_370, 16_384, 40_000] {
        let path = directory.path().join(format!("{field_len}.onnx"));
        fs::write(&path, make_model(field_len)).unwrap();
        let expected = Model::from_bytes(make_model(field_len), ReadOptions::new()).unwrap();
        let actual = Model::open(&path).unwrap();
        assert!(actual.to_bytes().unwrap() == expected.to_bytes().unwrap(), "{field_len}");
    }
}

#[test]
#[cfg(unix)]
fn model_keeps_names_and_attributes_after_truncation() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    fs::write(&path, make_model(40_000)).unwrap();
    let model = Model::open(&path).unwrap();
    fs::write(&path, "").unwrap();
    let graph = model.proto().graph.as_ref().unwrap();
    assert_eq!(graph.initializer[1].name.as_ref().unwrap(), "packed");
    assert_eq!(graph.doc_string.as_deref().unwrap(), make_bytes(40_000));
    assert_eq!(graph.node[0].attribute[0].s.as_deref().unwrap(), make_bytes(40_000));
}

#[test]
#[cfg(unix)]
fn model_rejects_every_read_after_truncation() {
    let directory = tempfile::tempdir().unwrap();
    let (path, output) = (directory.path().join("m.onnx"), directory.path().join("out.onnx"));
    for field_len in [2000, 100_000] {
        fs::write(&path, make_model(field_len)).unwrap();
        let model = Model::open(&path).unwrap();
        fs::write(&path, "").unwrap();
        for stored in model.tensors() {
            assert_overwritten(stored.to_value(CopyPolicy::IfNeeded), "m.onnx");
        }
        for message in &model.proto().graph.as_ref().unwrap().initializer[..2] {
            assert_overwritten(message.to_value(CopyPolicy::IfNeeded), "m.onnx");
        }
        assert_overwritten(model.to_bytes(), "m.onnx");
        assert_overwritten(model.save(&output, SaveOptions::new()), "m.onnx");
        assert!(!output.exists());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn model_save_rejects_an_overwritten_data_file() {
    let directory = tempfile::tempdir().unwrap();
    let (path, output) = (directory.path().join("m.onnx"), directory.path().join("out.onnx"));
    let original = Model::from_bytes(make_model(100_000), ReadOptions::new()).unwrap();
    original.save(&path, make_external_options()).unwrap();
    let model = Model::open(&path).unwrap();
    overwrite_in_place(&directory.path().join("m.onnx.data"));
    assert_overwritten(model.save(&output, SaveOptions::new()), "m.onnx.data");
    assert!(!output.exists());
}

#[test]
fn raw_weight_reads_any_range_within_bounds() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("w.safetensors");
    write_tensor(&path, 5000);
    let weight = get_raw_weight(&Weights::open(&path).unwrap(), "w").unwrap().unwrap();
    assert_eq!((weight.dtype, &weight.shape[..]), (DType::UINT8, &[5000][..]));
    let mut buffer = [0; 100];
    weight.payload.read_at(4900, &mut buffer).unwrap();
    assert_eq!(buffer, make_bytes(5000)[4900..]);
    assert_fails(weight.payload.read_at(4901, &mut buffer), ErrorKind::OutOfRange, &["4901"]);
}
