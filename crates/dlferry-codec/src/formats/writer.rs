//! Saves tensors whose names, dtypes and shapes are not known in advance.

use std::{collections::HashSet, fmt, ops::Range, path::Path};

use dlferry_bridge::{CopyPolicy, DType, Result, Value, bail};

use super::{
    contents::{Contents, Item, Metadata, RawWeight, TensorSource},
    onnx, safetensors, sharded,
};
use crate::{
    Format, SaveOptions, Saved, Weights,
    io::{DataFiles, StagedFile, Target, check_overwrite, encode_payload},
};

/// Saves a checkpoint from tensors that are produced one at a time, in bounded memory.
///
/// A header or an index describes every tensor, so the values go to a temporary file beside the
/// target until [`finish`](Self::finish). [`Weights::lazy`] avoids that second write if the dtypes
/// and shapes are known. Dropping the writer leaves the target path unchanged.
///
/// ```
/// use dlferry::{DType, SaveOptions, Tensor, WeightsWriter};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("weights.safetensors");
/// let mut writer = WeightsWriter::new(&path, SaveOptions::new())?;
/// for layer in 0..3 {
///     writer.write_tensor(format!("layer.{layer}"), Tensor::zeros(DType::FLOAT16, &[64, 64])?)?;
/// }
/// writer.set_metadata("format", "pt");
/// assert_eq!(writer.finish()?.tensor_count(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct WeightsWriter {
    target: Target,
    format: Format,
    options: SaveOptions,
    tensors: Vec<(String, PendingTensor)>,
    names: HashSet<String>,
    metadata: Metadata,
    /// `None` after a failed write, which leaves the file's length unknown.
    spill_file: Option<StagedFile>,
}

enum PendingTensor {
    /// Numeric elements in this range of the spill file.
    Spilled(DType, Vec<i64>, Range<usize>),
    Strings(Value),
}

impl WeightsWriter {
    /// Prepares to save tensors at `path`, in the [`Format`] of its extension.
    ///
    /// # Errors
    /// `InvalidArgument` if [`Weights::save_with`] would reject `path` or `options`, and `Io` if
    /// the temporary file cannot be created.
    pub fn new(path: impl AsRef<Path>, options: SaveOptions) -> Result<Self> {
        let format = Format::of(&path).unwrap_or(Format::Onnx);
        options.check_shard_size(path.as_ref(), format)?;
        // The working directory may change before `finish`. An empty path has its own error.
        let path = path.as_ref();
        let target = Target::from_path(&std::path::absolute(path).unwrap_or(path.into()))?;
        check_overwrite(&target, &DataFiles::default())?;
        match format {
            Format::Onnx => return Err(onnx::make_write_error(&target)),
            Format::SafetensorsIndex => drop(sharded::get_checked_stem(&target)?),
            _ => {}
        }
        let spill_file = Some(StagedFile::create(&target)?);
        let (tensors, names, metadata) = Default::default();
        Ok(Self { target, format, options, tensors, names, metadata, spill_file })
    }

    /// Adds the tensor `name`, whose memory may be reused when this returns. A device tensor is
    /// copied to the host. Only string tensors stay in memory.
    ///
    /// # Errors
    /// `Name` if `name` is repeated, `DType` if `value` is not a numeric or string tensor, `Io` if
    /// the temporary file cannot be written, and the errors of
    /// [`Tensor::to_host`](dlferry_bridge::Tensor::to_host). `Name`, `DType` or `Shape` if the
    /// format is safetensors and cannot store the tensor.
    pub fn write_tensor(&mut self, name: impl Into<String>, value: impl Into<Value>) -> Result<()> {
        let name = name.into();
        if self.names.contains(&name) {
            bail!(Name, "several tensors are named {name:?}: expected unique names");
        }
        let pending = self.spill_value(&name, value.into());
        let pending = pending.map_err(|error| error.context(format_args!("tensor {name:?}")))?;
        self.names.insert(name.clone());
        self.tensors.push((name, pending));
        Ok(())
    }

    fn spill_value(&mut self, name: &str, value: Value) -> Result<PendingTensor> {
        // The remaining tensors may take long to produce, so this error must not wait for `finish`.
        if matches!(self.format, Format::Safetensors | Format::SafetensorsIndex) {
            safetensors::validate_tensor(name, &TensorSource::value_type(&value)?)?;
        }
        if let Value::Strings(_) = value {
            return Ok(PendingTensor::Strings(value));
        }
        let tensor = value.into_tensor()?.to_host()?;
        let bytes = encode_payload(&tensor, CopyPolicy::IfNeeded)?;
        let mut file = self.take_spill_file()?;
        let start = file.len() as usize;
        file.append(&bytes)?;
        self.spill_file = Some(file);
        let range = start..start + bytes.len();
        Ok(PendingTensor::Spilled(tensor.dtype(), tensor.shape().into(), range))
    }

    fn take_spill_file(&mut self) -> Result<StagedFile> {
        let Some(file) = self.spill_file.take() else {
            bail!(InvalidArgument, "{}: an earlier write failed", self.target.path().display());
        };
        Ok(file)
    }

    /// Adds or replaces the metadata entry `key`.
    pub fn set_metadata(&mut self, key: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Saves the tensors, as [`Weights::save_with`] does.
    ///
    /// # Errors
    /// The errors of [`Weights::save_with`].
    pub fn finish(mut self) -> Result<Saved> {
        let mut spill_file = self.take_spill_file()?;
        let spilled = spill_file.map_from_offset(0)?;
        let make_item = |(name, pending): (String, _)| match pending {
            PendingTensor::Spilled(dtype, shape, range) => {
                Item::new(name, RawWeight { dtype, shape, payload: spilled.slice(range) })
            }
            PendingTensor::Strings(value) => Item::new(name, value),
        };
        let items = self.tensors.into_iter().map(make_item).collect();
        let weights = Weights::from_contents(Contents::new(items, Metadata::new()))?;
        weights.with_metadata(self.metadata).save_with(self.target.path(), self.options)
    }
}

impl fmt::Debug for WeightsWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightsWriter").field("path", &self.target.path()).finish_non_exhaustive()
    }
}
