//! Selects the reader and the writer of each format.

use dlferry_bridge::Result;

use super::{contents::Contents, detect, npy, npz, onnx, pb, pytorch, safetensors, sharded};
use crate::{
    Format, SaveOptions, Saved,
    io::{DataFiles, Payload, Target},
};

/// Decodes a file, and opens the files that it references through the second argument.
type Reader = fn(Payload, &DataFiles) -> Result<Contents>;
type Writer = fn(&Contents, &Target, &SaveOptions) -> Result<Saved>;

/// Returns the reader and the writer of `format`.
pub(super) fn get_codec(format: Format) -> (Reader, Writer) {
    match format {
        Format::Onnx => (onnx::read_file, onnx::write_file),
        Format::Pb => (pb::read_file, pb::write_file),
        Format::Npy => (npy::read_file, npy::write_file),
        Format::Npz => (npz::read_file, npz::write_file),
        Format::Safetensors => (safetensors::read_file, safetensors::write_file),
        Format::SafetensorsIndex => (sharded::read_file, sharded::write_file),
        Format::PyTorch => (pytorch::read_file, pytorch::write_file),
    }
}

/// Reads a file with an unknown extension as a PyTorch checkpoint or as an ONNX model.
pub(super) fn read_by_signature(file: Payload, files: &DataFiles) -> Result<Contents> {
    if pytorch::has_signature(&file)? {
        return pytorch::read_file(file, files);
    }
    onnx::read_file(file.clone(), files).or_else(|error| {
        let prefix = file.read_prefix(detect::SIGNATURE_LEN)?;
        let expected = "an ONNX model or a PyTorch zip checkpoint";
        Err(detect::detect_foreign_format(&prefix, expected).unwrap_or(error))
    })
}
