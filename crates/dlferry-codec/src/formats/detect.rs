//! Detects the actual format of a file that fails to parse, for the error message.

use bytes::{Buf, Bytes};
use dlferry_bridge::{Error, Result, error};
use prost::{
    DecodeError,
    encoding::{WireType, decode_key},
};

use crate::{
    io::{MessageCursor, Payload},
    proto::{ModelProto, TensorProto},
    wire::{Framing, decode_body_len},
};

/// The number of leading bytes that [`detect_foreign_format`] examines.
pub(crate) const SIGNATURE_LEN: usize = 512;

pub(super) const ZIP_SIGNATURE: &[u8] = b"PK\x03\x04";

pub(crate) const LFS_POINTER: &str =
    "the file is a Git LFS pointer, not the actual data: run `git lfs pull`";

/// The pickled integer that starts a checkpoint in PyTorch's pre-zip format.
const PRE_ZIP_MAGIC: &[u8] = b"\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";

pub(crate) fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version https://git-lfs")
}

pub(crate) fn is_model(model: &ModelProto) -> bool {
    model.graph.is_some()
}

/// Decodes `bytes` as a model, or returns `None` if they are not one.
pub(crate) fn parse_model(bytes: &Bytes) -> Option<ModelProto> {
    let model = match ModelProto::parse(bytes) {
        Ok(model) => model,
        // A lenient parse can decode a tensor as a model, so the result must also have an opset.
        Err(_) => ModelProto::parse_leniently(bytes).ok().filter(has_opset)?,
    };
    if is_model(&model) { Some(model) } else { None }
}

fn has_opset(model: &ModelProto) -> bool {
    model.opset_import.iter().any(|opset| opset.version.is_some())
}

pub(crate) fn is_tensor(tensor: &TensorProto) -> bool {
    tensor.data_type.is_some()
}

/// Decodes `bytes` as a message that satisfies `is_plausible`. Otherwise the error describes how
/// the input differs from the `expected` format.
pub(crate) fn parse_message<M: Framing>(
    bytes: &Bytes,
    expected: &str,
    is_plausible: impl Fn(&M) -> bool,
) -> Result<M> {
    match M::parse(bytes) {
        Ok(message) if is_plausible(&message) => Ok(message),
        result => Err(make_parse_error(bytes, expected, result.err())),
    }
}

/// Returns an error if `bytes` are empty or have the signature of a format other than `expected`.
pub(crate) fn detect_foreign_format(bytes: &[u8], expected: &str) -> Option<Error> {
    let prefix = bytes[..bytes.len().min(SIGNATURE_LEN)].to_ascii_lowercase();
    let text = prefix.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&prefix).trim_ascii_start();
    let starts_with_any = |prefixes: &[&[u8]]| prefixes.iter().any(|start| text.starts_with(start));
    let actual = match bytes {
        [] => return Some(error!(Malformed, "the file is empty, not {expected}")),
        _ if is_lfs_pointer(bytes) => return Some(error!(WrongFormat, "{LFS_POINTER}")),
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => "a model in ONNX Runtime's own .ort format",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy .npy file",
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as an .npz file or a PyTorch checkpoint",
        [0x1F, 0x8B, ..] => "a gzip archive",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [b'l' | b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => "a GGML file",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file, such as Keras weights",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        [0x28, 0xB5, 0x2F, 0xFD, ..] => "a Zstandard archive",
        [0xFD, b'7', b'z', b'X', b'Z', ..] => "an xz archive",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file",
        [0x80, 2..=5, ..] if bytes.windows(12).take(16).any(|window| window == PRE_ZIP_MAGIC) => {
            "in PyTorch's legacy pre-zip format (save it again with PyTorch 1.6 or later)"
        }
        [0x80, 2..=5, ..] => "a Python pickle",
        _ if bytes.get(257..262) == Some(b"ustar") => "a tar archive",
        _ if starts_with_any(&[b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--"]) => {
            "an HTML or XML page, probably from a failed download"
        }
        _ if starts_with_any(&[b"{\"", b"{\n", b"{\r"]) => "JSON text",
        _ => return None,
    };
    Some(error!(WrongFormat, "the file is {actual}, not {expected}"))
}

/// Returns the error for `bytes` that do not start with the `signature` of the `expected` format.
pub(crate) fn make_signature_error(expected: &str, signature: &[u8], bytes: &[u8]) -> Error {
    let actual = &bytes[..bytes.len().min(signature.len())];
    error!(
        WrongFormat,
        "the file is not {expected}: expected the signature \"{}\", found \"{}\"",
        signature.escape_ascii(),
        actual.escape_ascii()
    )
}

fn make_parse_error(bytes: &Bytes, expected: &str, cause: Option<DecodeError>) -> Error {
    let payload = Payload::from(bytes.clone());
    match payload.read_prefix(SIGNATURE_LEN).map(|prefix| detect_foreign_format(&prefix, expected))
    {
        Err(error) | Ok(Some(error)) => return error,
        Ok(None) => {}
    }
    if parse_model(bytes).is_some() {
        return error!(WrongFormat, "the file is an ONNX model, not {expected}");
    }
    if TensorProto::parse(bytes).is_ok_and(|tensor| is_tensor(&tensor)) {
        return error!(WrongFormat, "the file is an ONNX tensor, not {expected}");
    }
    match (cause, get_min_file_len(&payload)) {
        (Some(_), Some(min_len)) => {
            error!(
                Malformed,
                "the file is truncated: expected at least {min_len} bytes, found {}",
                bytes.len()
            )
        }
        // The kind of a prost error is private, so only its text identifies the recursion limit.
        (Some(cause), _) if cause.to_string().contains("recursion limit") => {
            error!(Limit, "messages are nested more than 100 deep, which is protobuf's limit")
        }
        (Some(cause), _) => error!(Malformed, "the file is corrupt, or is not {expected}: {cause}"),
        (None, _) => {
            error!(
                Malformed,
                "the file is truncated, or is not {expected}: required fields are missing"
            )
        }
    }
}

/// Returns the minimum expected size of `file` if a top-level field extends past its end.
fn get_min_file_len(file: &Payload) -> Option<u64> {
    let mut rest = MessageCursor::new(file);
    while rest.has_remaining() {
        let (tag, wire) = decode_key(&mut rest).ok()?;
        // ONNX has no field number this high, so the file has another format.
        if tag >= 100 {
            return None;
        }
        let len = match wire {
            // The file ends inside a varint, so at least one byte is missing.
            WireType::Varint | WireType::LengthDelimited
                if rest.chunk().len() == rest.remaining()
                    && rest.chunk().iter().all(|byte| byte & 0x80 != 0) =>
            {
                rest.remaining() as u64 + 1
            }
            WireType::StartGroup | WireType::EndGroup => return None,
            wire => decode_body_len(wire, &mut rest)?,
        };
        if len > rest.remaining() as u64 {
            return Some(((file.len() - rest.remaining()) as u64).saturating_add(len));
        }
        rest.advance(len as usize);
    }
    None
}
