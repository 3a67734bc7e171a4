//! Converts a file to another format.

use std::{
    collections::HashSet,
    fmt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use dlferry_bridge::{CopyPolicy, DType, Result, ValueType, bail, internal::Size};

use super::{
    contents::{Contents, get_fixed_size},
    directory::find_checkpoint,
    format::SUFFIXES,
    onnx::collect_model_contents,
};
use crate::{
    Format, Model, ReadOptions, SaveOptions, Saved, ValueFile, Weights,
    formats::sharded::index::override_metadata,
    io::{Target, WriteObserver},
    proto::StringStringEntryProto,
};

/// Selects the tensors and metadata that [`convert`] writes, and its save options.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConvertOptions {
    tensors: Vec<String>,
    metadata: Vec<(String, String)>,
    dtype: Option<DType>,
    save: SaveOptions,
    progress: Option<Progress>,
}

#[derive(Clone)]
struct Progress(Arc<dyn Fn(u64, u64) + Send + Sync>);

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

impl ConvertOptions {
    /// Creates options that convert every tensor and keep the source's metadata.
    pub fn new() -> Self {
        Self::default()
    }

    /// Restricts the conversion to the tensor `name`. Each further call adds a tensor.
    pub fn tensor(mut self, name: impl Into<String>) -> Self {
        self.tensors.push(name.into());
        self
    }

    /// Adds or replaces the metadata entry `key`.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.push((key.into(), value.into()));
        self
    }

    /// Casts the floating-point tensors to `dtype`, as [`Weights::with_dtype`] does. The target
    /// cannot be a model, whose nodes would still compute in the old dtype.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets the options for writing the target.
    pub fn save(self, save: SaveOptions) -> Self {
        Self { save, ..self }
    }

    /// Sets a function that receives the number of bytes written so far, and the total size of the
    /// weights, which the former never exceeds.
    pub fn progress(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Progress(Arc::new(report))), ..self }
    }

    /// Returns the save options, which report the progress relative to the result of `count_bytes`.
    fn make_save_options(&self, count_bytes: impl FnOnce() -> u64) -> SaveOptions {
        let Some(Progress(report)) = self.progress.clone() else { return self.save.clone() };
        let (written, total) = (AtomicU64::new(0), count_bytes());
        let observe = move |len: u64| {
            report((written.fetch_add(len, Ordering::Relaxed) + len).min(total), total);
        };
        SaveOptions { observer: WriteObserver(Some(Arc::new(observe))), ..self.save.clone() }
    }
}

/// Returns the total size of the numeric tensors of `contents`.
fn count_bytes(contents: &Contents) -> u64 {
    let sizes = contents.items.iter().filter_map(|item| {
        let Ok(ValueType::Tensor(dtype, Some(dims))) = contents.value_type(item) else {
            return None;
        };
        Size::from_shape(&Vec::from_iter(dims.iter().map(get_fixed_size)), dtype.bits()).ok()
    });
    sizes.fold(0, |total, size| total.saturating_add(size.nbytes as u64))
}

/// Converts `source` to the [`Format`] of `target`, one tensor at a time. The two may be the same
/// file. A stream without an extension, such as `/dev/stdout`, gets the format of `source`.
/// `source` may be [a checkpoint's directory](find_checkpoint).
///
/// A conversion to `.onnx`, or from `.pb` to `.pb`, preserves a whole model. Any other conversion
/// writes its [weights](Model::weights). An unnamed tensor is named after `source`.
///
/// # Errors
/// `InvalidArgument` for an unknown extension or for options that the format does not support,
/// `Name` for an unknown tensor or for several tensors in a single-tensor format, and the errors of
/// [`Weights::open`] and [`Weights::save`].
pub fn convert(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<Saved> {
    let source = &*find_checkpoint(source)?;
    let target = target.as_ref();
    let format = get_target_format(source, target)?;
    options.save.check_shard_size(target, format)?;
    let is_unfiltered = options.tensors.is_empty();
    match (Format::of(source), format) {
        (_, Format::Onnx) if !is_unfiltered => {
            bail!(
                InvalidArgument,
                "{}: selected tensors cannot be saved as a model: expected a tensor file format \
                 for the selection {:?}",
                target.display(),
                options.tensors
            )
        }
        (_, Format::Onnx) if options.dtype.is_some() => bail!(
            InvalidArgument,
            "{}: `dtype` casts weights but not a model's nodes: expected a tensor file format, such \
             as .safetensors",
            target.display()
        ),
        (_, Format::Onnx) => convert_model(Model::open(source)?, target, options),
        (Some(Format::Pb), Format::Pb) if is_unfiltered && options.dtype.is_none() => {
            match Model::open(source) {
                Ok(model) => convert_model(model, target, options),
                Err(_) if source.is_file() => convert_value(source, target, options),
                // A stream cannot be read a second time.
                Err(error) => Err(error),
            }
        }
        _ => convert_tensors(source, target, format, options),
    }
}

fn get_target_format(source: &Path, target: &Path) -> Result<Format> {
    if let Some(format) = Format::of(target) {
        return Ok(format);
    }
    if let Some(format) = Format::of(source)
        && Target::from_path(target).is_ok_and(|target| target.is_stream())
    {
        return Ok(format);
    }
    let suffixes = SUFFIXES.map(|(_, suffix)| suffix).join(", ");
    bail!(InvalidArgument, "{}: the extension must be one of {suffixes}", target.display())
}

fn convert_model(mut model: Model, target: &Path, options: &ConvertOptions) -> Result<Saved> {
    add_metadata(&mut model.proto_mut().metadata_props, options);
    model.save(target, options.make_save_options(|| count_bytes(&collect_model_contents(&model))))
}

/// Converts `.pb` to `.pb`. Unlike [`convert_tensors`], this keeps containers, the doc string and
/// unknown fields.
fn convert_value(source: &Path, target: &Path, options: &ConvertOptions) -> Result<Saved> {
    let mut file = ValueFile::open(source, &ValueType::Unknown, ReadOptions::new())?;
    // Decoding rejects a corrupt file, which would otherwise be copied unchanged.
    file.to_value(CopyPolicy::IfNeeded)?;
    if !options.metadata.is_empty() {
        add_metadata(file.metadata_mut()?, options);
    }
    file.save(target, options.save.clone())
}

fn add_metadata(entries: &mut Vec<StringStringEntryProto>, options: &ConvertOptions) {
    for (key, value) in &options.metadata {
        entries.retain(|entry| entry.key.as_ref().is_none_or(|old| old != &**key));
        entries.push(StringStringEntryProto::new(&**key, &**value));
    }
}

fn convert_tensors(
    source: &Path,
    target: &Path,
    format: Format,
    options: &ConvertOptions,
) -> Result<Saved> {
    let mut weights = Weights::open(source)?;
    if let Some(dtype) = options.dtype {
        weights = weights.with_dtype(dtype)?;
    }
    weights.open_shards()?;
    let stem = source.file_stem().unwrap_or_default().to_string_lossy();
    if !options.tensors.is_empty() {
        // An unnamed tensor can be selected by the default name that it gets in the target.
        if !options.tensors.iter().any(String::is_empty) {
            weights = weights.with_default_name(&stem)?;
        }
        let mut seen = HashSet::new();
        weights = weights.select(options.tensors.iter().filter(|name| seen.insert(*name)))?;
    }
    let tensor_count = weights.names().len();
    if matches!(format, Format::Pb | Format::Npy) && tensor_count != 1 {
        match tensor_count {
            0 => {
                bail!(InvalidArgument, "{}: expected one tensor, found no tensor", source.display())
            }
            _ => bail!(
                Name,
                "{}: expected one tensor, found {tensor_count} tensors",
                source.display()
            ),
        }
    }
    if !options.metadata.is_empty() {
        let mut metadata = weights.metadata().clone();
        for (key, value) in &options.metadata {
            override_metadata(&mut metadata, key, value);
        }
        weights = weights.with_metadata(metadata);
    }
    let weights = weights.with_default_name(&stem)?;
    let contents = &weights.get_complete()?.contents;
    weights.save_as(target, format, &options.make_save_options(|| count_bytes(contents)))
}
