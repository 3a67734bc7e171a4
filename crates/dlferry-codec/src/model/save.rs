//! Validates a save's target, writes the message and its data file, and commits them.

use std::path::{Path, PathBuf};

use dlferry_bridge::{Result, bail};

use super::{
    layout::{self, Layout, SpillFile},
    tensor_container::TensorContainer,
};
use crate::{
    ExternalData, Format, SaveOptions, Saved,
    io::{DataFile, DataFiles, StagedFile, Target, check_overwrite, commit_files, encode_location},
    wire::{EncodedChunk, Encoder},
};

/// Encodes `message` with all its tensors inline.
pub(crate) fn encode_inline(
    mut message: impl TensorContainer,
    files: &DataFiles,
) -> Result<Encoder> {
    let options = SaveOptions::new().external_data(ExternalData::Never);
    Layout::arrange_tensors(&mut message, files, &options, &SpillFile::default())?;
    Ok(message.to_encoder(options.alignment()))
}

/// Returns the target for an ONNX message that was read from `files`. Fails if `path` has another
/// format's extension, or is a data file that is in use.
pub(crate) fn resolve_target(path: &Path, files: &DataFiles) -> Result<Target> {
    if let Some(format) = Format::of(path)
        && !format.is_protobuf()
    {
        let path = path.display();
        bail!(
            InvalidArgument,
            "{path}: an ONNX file cannot have the extension {format}: use .onnx or .pb"
        );
    }
    let target = Target::from_path(path)?;
    check_overwrite(&target, files)?;
    Ok(target)
}

fn get_data_file_name(model: &Path) -> PathBuf {
    Path::new(model.file_name().unwrap_or_default()).with_added_extension("data")
}

pub(crate) fn save_message(
    message: impl TensorContainer,
    files: &DataFiles,
    path: &Path,
    options: &SaveOptions,
) -> Result<Saved> {
    write_message(
        message,
        files,
        &resolve_target(path, files)?.with_observer(&options.observer),
        options,
        SpillFile::default(),
        &|| Ok(()),
    )
}

/// Saves `message` at `target`. `approve` is called after the files are written and before any is
/// renamed, and its error cancels the save. It may be called twice.
pub(super) fn write_message(
    mut message: impl TensorContainer,
    files: &DataFiles,
    target: &Target,
    options: &SaveOptions,
    spill: SpillFile,
    approve: &dyn Fn() -> Result<()>,
) -> Result<Saved> {
    let path = target.path();
    options.check_shard_size(path, Format::Onnx)?;
    let options = get_effective_options(target, options)?;
    let layout = Layout::arrange_tensors(&mut message, files, &options, &spill)
        .map_err(|error| error.context(path.display()))?;
    let mut data_files = Vec::new();
    // A spill file that does not become the data file must outlive the copies from it.
    let mut spill_file = spill.file;
    if layout.has_data_file() {
        let mut data = match spill_file.take_if(|_| layout.starts_with_spill_file) {
            Some(spill_file) => spill_file,
            None => StagedFile::create(target)?,
        };
        for (offset, payload) in &layout.pending {
            data.pad_to_offset(*offset)?;
            data.append_payload(payload)?;
        }
        data_files.push(DataFile { file: data.finish()?, default_name: get_data_file_name(path) });
    }

    let mut write_manifest = |names: &[PathBuf], manifest: &mut StagedFile| {
        if let [name] = names {
            layout::set_location(&mut message, encode_location(name).into());
        }
        message.to_encoder(options.alignment()).iter_chunks().try_for_each(
            |chunk| match chunk {
                EncodedChunk::Frame(bytes) => manifest.append(bytes),
                EncodedChunk::Payload(bytes) => manifest.append_payload(&bytes.clone().into()),
            },
        )?;
        files.check_owner_unchanged()?;
        approve()
    };
    let (mut saved, mut data_paths) = commit_files(target, data_files, files, &mut write_manifest)?;

    let data_file = data_paths.pop();
    let warnings = &mut saved.warnings;
    if let Some(data) = &data_file {
        let data = data.display();
        if layout.has_moved_large {
            let path = path.display();
            warnings.push(format!("{path} would exceed 2 GiB, so its values are in {data}"));
        }
        if get_data_file_name(path).to_str().is_none() {
            warnings.push(format!(
                "the name of {data} is not UTF-8, so the onnx package cannot load it"
            ));
        }
    }
    if layout.has_moved_inline_only {
        warnings.push(format!(
            "{}: to stay under 2 GiB, tensors were moved to the data file that ONNX Runtime or \
             onnx cannot read there, such as attributes",
            path.display()
        ));
    }
    Ok(Saved { data_file, tensors: 1, ..saved })
}

/// Computes the number of bytes that [`write_message`] would write.
pub(super) fn measure_message(
    mut message: impl TensorContainer,
    files: &DataFiles,
    target: &Target,
    options: &SaveOptions,
    spill: &SpillFile,
) -> Result<Saved> {
    let options = get_effective_options(target, options)?;
    let layout = Layout::arrange_tensors(&mut message, files, &options, spill)
        .map_err(|error| error.context(target.path().display()))?;
    let data_name = get_data_file_name(target.path());
    layout::set_location(&mut message, encode_location(&data_name).into());
    Ok(Saved::new(message.compute_framed_len(options.alignment()) as u64 + layout.end, 1))
}

/// Returns `options` with external data disabled if `target` is a stream, which has no directory.
pub(super) fn get_effective_options(target: &Target, options: &SaveOptions) -> Result<SaveOptions> {
    if !target.is_stream() {
        return Ok(options.clone());
    }
    if options.external == ExternalData::Always {
        bail!(
            InvalidArgument,
            "{}: a stream cannot have a data file: expected external data auto or never, got \
             always",
            target.path().display()
        );
    }
    Ok(options.clone().external_data(ExternalData::Never))
}
