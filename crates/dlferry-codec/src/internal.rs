//! The unstable API for dlferry's other crates: graph traversal, access to payloads that stay in
//! their files, weight stripping, and atomic file helpers.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use dlferry_bridge::{Result, Value, ValueType};

use crate::{
    Model, StoredTensor, Weights,
    formats::{contents::TensorSource, onnx::collect_model_contents},
    io::{ReadMode, StagedFile, Target},
    model::tensor_container::TensorContainer,
    proto::{ModelProto, TensorProto},
    wire::{Alignment, Framing},
};
pub use crate::{
    formats::{contents::RawWeight, totals::WeightTotals},
    io::{
        paths::get_parent_dir,
        read::{
            file_id::FileId,
            payload::{LARGE_PAYLOAD, Payload},
        },
    },
    model::{
        background_writer::BackgroundWriter,
        editor::stream::Ownership,
        layout::MAX_MESSAGE,
        payloads::*,
        strip::{StrippedModel, merge_weights, strip_weights},
        writer::TempModel,
    },
    proto::{nodes::*, read_by_value::find_names_read_by_value},
    suggest::suggest_name,
};

/// Maps the whole file at `path`, which no other program may modify.
pub fn map_file(path: &Path) -> Result<Bytes> {
    Ok(Payload::open(path, ReadMode::Transient)?.0.map_bytes())
}

/// Reads the whole file or stream at `path`.
pub fn read_file(path: &Path) -> Result<Bytes> {
    Payload::open(path, ReadMode::Eager)?.0.read()
}

/// Writes `contents` to `path` atomically.
pub fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let mut file = StagedFile::create(&Target::from_path(path)?)?;
    file.append(contents)?;
    file.commit().map(drop)
}

/// Locates the weight `name` without reading it. Returns `None` unless it is a [`RawWeight`].
pub fn get_raw_weight(weights: &Weights, name: &str) -> Result<Option<RawWeight>> {
    weights.contents.get_raw_weight(weights.get_item(name)?)
}

/// Returns the [weights](Model::weights) of `model` without reading them.
pub fn get_model_weights(model: &Model) -> Result<Weights> {
    Weights::from_contents(collect_model_contents(model))
}

/// Returns `weights` with the metadata of `model`, whose data files a save then does not replace.
pub fn with_model_metadata(mut weights: Weights, model: &Model) -> Weights {
    weights.contents.metadata = model.metadata();
    weights.contents.files = model.files.clone();
    weights
}

/// Returns the paths of the data files that `model` has opened.
pub fn list_data_files(model: &Model) -> Vec<PathBuf> {
    model.files.list_paths()
}

/// Makes a save of `model` keep the data files of `input`, unless it replaces `input` itself.
pub fn inherit_data_files(model: &mut Model, input: &Model) {
    model.files.inherit_files(&input.files);
}

/// Calls `edit` on every dense tensor, and on both parts of every sparse tensor, until it fails.
pub fn edit_tensors(
    model: &mut ModelProto,
    edit: impl FnMut(&mut TensorProto) -> Result<()>,
) -> Result<()> {
    model.visit_until_error(edit)
}

/// Serializes `model` without alignment padding, and with its external data references unchanged.
pub fn encode_unaligned(model: &ModelProto) -> Result<Vec<u8>> {
    model.to_encoder(Alignment::Off).into_vec()
}

/// Returns the dtype and shape that `tensor` declares.
pub fn get_stored_type(tensor: &StoredTensor<'_>) -> Result<ValueType> {
    tensor.message.get_value_type()
}

/// Returns the dtype and shape of a numeric or string tensor.
pub fn get_value_type(value: &Value) -> Result<ValueType> {
    value.value_type()
}
