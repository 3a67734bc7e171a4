use std::fs;

use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::*;

use crate::{assert_fails, wire::*};

#[test]
fn load_error_identifies_actual_file_format() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("download.bin");
    let tensor_bytes = encode_tensor_proto(2, &[200], &encode_field(9, [0; 200]));
    let model_bytes = encode_model(&[encode_field(5, &tensor_bytes)]);
    let cases: [(&[u8], ErrorKind, &str); 7] = [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            ErrorKind::WrongFormat,
            "Git LFS",
        ),
        (b"\n<!DOCTYPE html>\n<html><body>404</body></html>", ErrorKind::WrongFormat, "HTML"),
        (b"\x14\0\0\0ORTM\0\0\x0a\0", ErrorKind::WrongFormat, ".ort"),
        (b"\x89HDF\r\n\x1a\n", ErrorKind::WrongFormat, "HDF5"),
        (b"", ErrorKind::Malformed, "empty"),
        (&model_bytes[..100], ErrorKind::Malformed, "truncated"),
        (&tensor_bytes[..100], ErrorKind::Malformed, "truncated"),
    ];
    for (contents, kind, fragment) in cases {
        fs::write(&path, contents).unwrap();
        assert_fails(Model::open(&path), kind, &["download.bin", fragment]);
        assert_fails(load_tensor(&path, IfNeeded), kind, &["download.bin", fragment]);
    }
    assert_fails(
        decode_tensor(model_bytes.clone(), IfNeeded),
        ErrorKind::WrongFormat,
        &["an ONNX model"],
    );
    assert_fails(
        Model::from_bytes(tensor_bytes.clone(), ReadOptions::new()),
        ErrorKind::WrongFormat,
        &["an ONNX tensor"],
    );
    let sequence =
        [encode_field(1, "s"), encode_int(2, 1), encode_field(3, &tensor_bytes)].concat();
    assert_fails(decode_tensor(sequence, IfNeeded), ErrorKind::WrongFormat, &["a sequence"]);
    let declared = ValueType::Sequence(ValueType::Unknown.into());
    assert_fails(
        ValueFile::from_bytes(tensor_bytes, &declared, ReadOptions::new()),
        ErrorKind::WrongFormat,
        &["an ONNX tensor"],
    );
    assert_fails(
        Model::open(directory.path().join("nonexistent")),
        ErrorKind::Io(std::io::ErrorKind::NotFound),
        &["nonexistent"],
    );
}

#[test]
fn decode_tensor_rejects_every_truncation() {
    let encoded = encode_tensor(&Tensor::zeros(DType::INT32, &[2, 150]).unwrap(), "w").unwrap();
    assert!(
        (0..encoded.len()).all(|len| decode_tensor(encoded[..len].to_vec(), IfNeeded).is_err())
    );
}

#[cfg(unix)]
#[test]
fn save_tensor_uses_default_or_existing_permissions() {
    use std::os::unix::fs::PermissionsExt;
    let directory = tempfile::tempdir().unwrap();
    let (path, plain) = (directory.path().join("t.pb"), directory.path().join("plain"));
    let get_mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let tensor = Tensor::zeros(DType::INT8, &[1]).unwrap();
    fs::write(&plain, "").unwrap();
    save_tensor(&tensor, &path, "").unwrap();
    assert_eq!(get_mode(&path), get_mode(&plain));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    save_tensor(&tensor, &path, "").unwrap();
    assert_eq!(get_mode(&path), 0o640);
}

#[test]
fn save_tensor_rejects_directory_path() {
    let directory = tempfile::tempdir().unwrap();
    let tensor = Tensor::zeros(DType::INT8, &[1]).unwrap();
    assert_fails(
        save_tensor(&tensor, directory.path(), ""),
        ErrorKind::InvalidArgument,
        &["not a regular file"],
    );
}

#[test]
#[allow(unsafe_code)]
fn write_to_mapped_tensor_is_copy_on_write() {
    let directory = tempfile::tempdir().unwrap();
    let (path, copy) = (directory.path().join("t.pb"), directory.path().join("copy.pb"));
    save_tensor(&Tensor::zeros(DType::UINT8, &[100_000]).unwrap(), &path, "").unwrap();
    let mapped = load_tensor(&path, Never).unwrap();
    // SAFETY: no slice of the mapping is live. PyTorch writes to read-only tensors in the same way.
    unsafe { mapped.data_ptr().cast::<u8>().cast_mut().write_volatile(7) };
    save_tensor(&mapped, &copy, "").unwrap();
    assert_eq!(
        [path, copy].map(|path| load_tensor(path, Never).unwrap().as_bytes().unwrap()[0]),
        [0, 7]
    );
}
