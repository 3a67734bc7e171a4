//! File formats and their extensions.

use std::{fmt, fs::File, io::Read, path::Path};

use super::detect::ZIP_SIGNATURE;

/// A file format. It is displayed as its extension, such as `.npy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// An ONNX model.
    Onnx,
    /// One ONNX value, or a model.
    Pb,
    /// One NumPy array.
    Npy,
    /// A zip archive of NumPy arrays.
    Npz,
    /// Named tensors after a JSON header.
    Safetensors,
    /// The index of a checkpoint whose tensors are in several files, its shards.
    SafetensorsIndex,
    /// The zip archive of `torch.save`, which is only read. It has no fixed extension.
    PyTorch,
}

/// The extension of every format except `PyTorch`.
pub(super) const SUFFIXES: [(Format, &str); 6] = [
    (Format::Onnx, ".onnx"),
    (Format::Pb, ".pb"),
    (Format::Npy, ".npy"),
    (Format::Npz, ".npz"),
    (Format::Safetensors, ".safetensors"),
    (Format::SafetensorsIndex, ".safetensors.index.json"),
];

impl Format {
    /// Returns the format for the case-insensitive extension of `path`. An index may have a variant
    /// in its name, as in `model.safetensors.index.fp16.json`.
    pub fn of(path: impl AsRef<Path>) -> Option<Self> {
        let name = path.as_ref().file_name()?.to_string_lossy().to_ascii_lowercase();
        if name.ends_with(".json") && name.contains(".index.") {
            return Some(Self::SafetensorsIndex);
        }
        let has_suffix = |suffix| name.strip_suffix(suffix).is_some_and(|stem| !stem.is_empty());
        SUFFIXES.into_iter().find(|(_, suffix)| has_suffix(*suffix)).map(|(format, _)| format)
    }

    /// Returns the format like [`of`](Self::of), and `PyTorch` if the extension is unknown and
    /// `path` is a regular file that starts like a zip archive.
    pub fn detect(path: impl AsRef<Path>) -> Option<Self> {
        let path = path.as_ref();
        Self::of(path).or_else(|| {
            let mut signature = [0; ZIP_SIGNATURE.len()];
            path.is_file().then(|| File::open(path)?.read_exact(&mut signature))?.ok()?;
            (signature == ZIP_SIGNATURE).then_some(Self::PyTorch)
        })
    }

    pub(crate) fn is_protobuf(self) -> bool {
        matches!(self, Self::Onnx | Self::Pb)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = SUFFIXES.iter().find(|(format, _)| format == self);
        f.pad(entry.map_or(".pt", |(_, suffix)| suffix))
    }
}
