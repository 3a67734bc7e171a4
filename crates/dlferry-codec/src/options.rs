//! Options for reading and writing files.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

use dlferry_bridge::{Error, Result, bail};

use crate::{
    Format,
    io::{ReadMode, WriteObserver},
    wire::Alignment,
};

/// Options for reading a file.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ReadOptions {
    pub(crate) mode: ReadMode,
    pub(crate) base_dir: Option<PathBuf>,
}

impl ReadOptions {
    /// Creates options that read each tensor on request, and resolve external data relative to the
    /// file.
    pub fn new() -> Self {
        Self::default()
    }

    /// Enables or disables lazy reads. With `false`, opening reads the file and its external data
    /// into memory without mapping them, so later changes to the files have no effect.
    pub fn map(self, map: bool) -> Self {
        Self { mode: if map { ReadMode::Lazy } else { ReadMode::Eager }, ..self }
    }

    /// Sets the directory of the external data. A message decoded from bytes has no default.
    pub fn base_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { base_dir: Some(directory.into()), ..self }
    }
}

/// Selects the tensors that a save writes to a data file. A tensor that ONNX Runtime can only read
/// inline, such as the sizes of a Split, stays inline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExternalData {
    /// The tensors that were external, plus those of `Always` if the rest exceeds 2 GiB.
    #[default]
    Auto,
    /// Every numeric tensor of 1 KiB or more.
    Always,
    /// No tensors. The save fails if the model exceeds 2 GiB.
    Never,
}

impl FromStr for ExternalData {
    type Err = Error;

    /// Parses `auto`, `always` or `never`, in any letter case.
    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => {
                bail!(InvalidArgument, "external data must be auto, always or never, got {text:?}")
            }
        }
    }
}

/// Options for writing a file.
#[derive(Clone, Debug)]
#[must_use]
pub struct SaveOptions {
    pub(crate) align: bool,
    pub(crate) external: ExternalData,
    pub(crate) shard_size: Option<u64>,
    pub(crate) observer: WriteObserver,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self {
            align: true,
            external: ExternalData::Auto,
            shard_size: None,
            observer: WriteObserver::default(),
        }
    }
}

impl SaveOptions {
    /// Creates options that align payloads and use [`ExternalData::Auto`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether inline payloads of 1 KiB or more are aligned to 64 bytes, so that they load
    /// without a copy. That adds 67 bytes each, and every protobuf reader decodes the same message.
    /// External payloads are aligned to a page, or with `false` to 64 bytes.
    pub fn align(self, align: bool) -> Self {
        Self { align, ..self }
    }

    /// Selects the tensors that are written to a data file.
    pub fn external_data(self, external: ExternalData) -> Self {
        Self { external, ..self }
    }

    /// Sets the maximum total size of the tensors in one shard, by default 5 GB. A larger tensor
    /// gets its own shard. This applies only to a path like `model.safetensors.index.json`.
    pub fn shard_size(self, bytes: u64) -> Self {
        Self { shard_size: Some(bytes), ..self }
    }

    pub(crate) fn alignment(&self) -> Alignment {
        if self.align { Alignment::On } else { Alignment::Off }
    }

    /// Rejects a shard size that is zero, or that does not apply to `format`.
    pub(crate) fn check_shard_size(&self, path: &Path, format: Format) -> Result<()> {
        let path = path.display();
        match self.shard_size {
            Some(_) if format != Format::SafetensorsIndex => bail!(
                InvalidArgument,
                "{path}: a shard size requires an index, such as model.safetensors.index.json, \
                 got {format}"
            ),
            Some(0) => bail!(InvalidArgument, "{path}: the shard size must be more than 0, got 0"),
            _ => Ok(()),
        }
    }
}
