//! Moves new payloads from memory to a temporary file while a model is being built.
//!
//! Each payload is replaced by a mapping of its copy, so the model remains usable. If all payloads
//! end up external, the temporary file becomes the data file, and they are written only once.

use std::{
    fmt,
    path::{Path, PathBuf},
    slice,
};

use bytes::Bytes;
use dlferry_bridge::{Error, Result};

use super::{
    layout::{CACHE_LINE, PAGE, SpillFile},
    payloads::has_data_file,
    save,
};
use crate::{
    Model, SaveOptions, Saved,
    io::{DataFiles, LARGE_PAYLOAD, StagedFile, Target, check_overwrite},
    proto::{ModelProto, TensorProto},
};

/// Payloads of at least this size are page-aligned. For smaller ones, that much padding could
/// exceed a size budget.
const MIN_PAGE_ALIGNED_LEN: usize = 1 << 20;

/// Saves a model whose new tensors do not fit in memory together.
///
/// Pass each new tensor to [`write_tensor`](Self::write_tensor), add it to the model, and then call
/// [`finish`](Self::finish). Dropping the writer instead leaves the target path unchanged.
///
/// ```
/// use dlferry::{CopyPolicy, DType, Model, ModelWriter, SaveOptions, Tensor, proto::*};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("model.onnx");
/// let mut model = Model::new(ModelProto::new(GraphProto::default(), 21));
/// let mut writer = ModelWriter::new(&model, &path)?;
/// for name in ["w1", "w2"] {
///     let values = Tensor::zeros(DType::FLOAT32, &[256, 256])?;
///     let mut tensor = TensorProto::from_tensor(name, &values, CopyPolicy::IfNeeded)?;
///     writer.write_tensor(&mut tensor)?;
///     model.proto_mut().graph.get_or_insert_default().initializer.push(tensor);
/// }
/// assert_eq!(writer.finish(&model, SaveOptions::new())?.tensor_count(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ModelWriter {
    target: Target,
    files: DataFiles,
    pub(super) spill: SpillFile,
}

/// A model in a temporary directory, which is removed on drop.
pub struct TempModel(tempfile::TempDir);

impl TempModel {
    /// Returns the path of the model's file.
    pub fn get_path(&self) -> PathBuf {
        self.0.path().join("model.onnx")
    }
}

impl ModelWriter {
    /// Prepares to save `model`, or an edited version of it, at `path`. No file is created yet. If
    /// `model` has a data file, the written tensors go to the new data file by default.
    ///
    /// # Errors
    /// `InvalidArgument` if `path` is a directory, has another format's extension, or is a data
    /// file that a model references.
    pub fn new(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        Self::from_files(&model.files, path.as_ref(), has_data_file(model))
    }

    pub(crate) fn from_files(files: &DataFiles, path: &Path, is_external: bool) -> Result<Self> {
        let spill = SpillFile { is_external, ..SpillFile::default() };
        Ok(Self { target: save::resolve_target(path, files)?, files: files.clone(), spill })
    }

    /// Writes the `raw_data` of `tensor` to a temporary file beside the target, and replaces it by
    /// a mapping of that file. A tensor under 1 KiB stays in memory.
    ///
    /// # Errors
    /// `Io` if the temporary file cannot be written.
    pub fn write_tensor(&mut self, tensor: &mut TensorProto) -> Result<()> {
        match tensor.raw_data.as_mut().filter(|payload| payload.len() >= LARGE_PAYLOAD) {
            Some(payload) => self.write_payloads(slice::from_mut(payload)),
            None => Ok(()),
        }
    }

    /// Saves `model` at the writer's path, as [`Model::save`] does.
    ///
    /// # Errors
    /// The errors of [`Model::save`].
    pub fn finish(mut self, model: &Model, options: SaveOptions) -> Result<Saved> {
        check_overwrite(&self.target, &model.files)?;
        self.files = model.files.clone();
        let saved = self.save_if_approved(model.proto().clone(), &options, &|| Ok(()))?;
        Ok(Saved { tensors: model.count_tensors(), ..saved })
    }

    /// Writes the non-empty `payloads`, and replaces each by a mapping of its copy.
    pub(super) fn write_payloads(&mut self, payloads: &mut [Bytes]) -> Result<()> {
        if payloads.is_empty() {
            return Ok(());
        }
        let file = match &mut self.spill.file {
            Some(file) => file,
            none => none.insert(StagedFile::create(&self.target)?),
        };
        let mut offsets = Vec::new();
        for payload in &*payloads {
            let alignment = if payload.len() < MIN_PAGE_ALIGNED_LEN { CACHE_LINE } else { PAGE };
            file.pad_to_offset(file.len().next_multiple_of(alignment))?;
            offsets.push(file.len());
            file.append_payload(&payload.clone().into())?;
        }
        let mapped = file.map_from_offset(offsets[0])?;
        for (payload, &offset) in payloads.iter_mut().zip(&offsets) {
            let start = (offset - offsets[0]) as usize;
            let copy = mapped.slice(start..start + payload.len());
            *payload = copy.bytes().clone();
            self.spill.offsets.insert(payload.as_ptr().addr(), (offset, copy));
        }
        Ok(())
    }
}

// The constant folder validates a result before it commits it.
#[doc(hidden)]
impl ModelWriter {
    /// Returns true if the target is a stream, such as a pipe, whose writes cannot be undone.
    pub fn is_for_stream(&self) -> bool {
        self.target.is_stream()
    }

    /// Returns a second writer for the same payloads. It copies them instead of renaming the
    /// temporary file, so it remains valid after `self` is consumed.
    pub fn duplicate(&self) -> Self {
        let spill = SpillFile { file: None, offsets: self.spill.offsets.clone(), ..self.spill };
        Self { target: self.target.clone(), files: self.files.clone(), spill }
    }

    /// Saves `model` in a temporary directory beside the target.
    pub fn save_temp_copy(&self, model: ModelProto, options: &SaveOptions) -> Result<TempModel> {
        let parent = self.target.get_staging_directory();
        let directory = tempfile::Builder::new().prefix(".dlferry-check-").tempdir_in(&parent);
        let copy = TempModel(directory.map_err(|cause| Error::io(&parent, cause))?);
        let options = save::get_effective_options(&self.target, options)?;
        let writer = Self { target: Target::from_path(&copy.get_path())?, ..self.duplicate() };
        writer.save_if_approved(model, &options, &|| Ok(())).map(|_| copy)
    }

    /// Computes the number of bytes that a save of `model` would write, without saving it.
    pub fn measure_save(self, model: ModelProto, options: &SaveOptions) -> Result<Saved> {
        save::measure_message(model, &self.files, &self.target, options, &self.spill)
    }

    /// Writes `model`, and commits the files if `approve` then succeeds.
    pub fn save_if_approved(
        self,
        model: ModelProto,
        options: &SaveOptions,
        approve: &dyn Fn() -> Result<()>,
    ) -> Result<Saved> {
        save::write_message(model, &self.files, &self.target, options, self.spill, approve)
    }
}

impl fmt::Debug for ModelWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelWriter").field("path", &self.target.path()).finish_non_exhaustive()
    }
}
