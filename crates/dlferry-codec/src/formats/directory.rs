//! Finds the checkpoint in a directory.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use dlferry_bridge::{Error, Result, bail};

use super::{Index, sharded::index::MAX_LEN};
use crate::{
    Format,
    io::{Payload, ReadMode, atomic::names::has_shard_number},
};

/// The names that transformers, diffusers and PEFT load, as a safetensors and as a PyTorch file.
const STANDARD_NAMES: [[&str; 2]; 3] = [
    ["model.safetensors", "pytorch_model.bin"],
    ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"],
    ["adapter_model.safetensors", "adapter_model.bin"],
];
/// The prefixes of the files in which a trainer saves its own state.
const TRAINER_PREFIXES: [&str; 6] =
    ["training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state", "random_states"];
const MAX_NAMES_IN_ERROR: usize = 8;

/// Returns the checkpoint file in the directory `path`, or `path` itself if it is not a directory.
///
/// A file that transformers would load takes precedence: `model.safetensors` or its index, and
/// then `pytorch_model.bin` or its index. The same applies to the names of diffusers and PEFT.
/// Otherwise the directory must have one file in a known [`Format`], apart from shards and a
/// trainer's state. Subdirectories are not searched.
///
/// # Errors
/// `InvalidArgument` if the directory has no checkpoint or several, and `Io` if it cannot be read.
pub fn find_checkpoint(path: impl AsRef<Path>) -> Result<PathBuf> {
    let directory = path.as_ref();
    if !directory.is_dir() {
        return Ok(directory.into());
    }
    let list_names = || directory.read_dir()?.map(|entry| Ok(entry?.file_name())).collect();
    let names: std::io::Result<Vec<_>> = list_names();
    let mut names = names.map_err(|cause| Error::io(directory, cause))?;
    names.retain(|name| {
        !name.as_encoded_bytes().starts_with(b".") && is_checkpoint(directory, name)
    });
    names.sort();
    let find_standard_names = |alternatives: [&str; 2]| {
        let find_names = |standard: &str| {
            let index_name = format!("{standard}.index.json");
            Vec::from_iter(names.iter().filter(|name| *name == standard || **name == *index_name))
        };
        alternatives.into_iter().map(find_names).find(|names| !names.is_empty())
    };
    let mut candidates: Vec<_> =
        STANDARD_NAMES.into_iter().filter_map(find_standard_names).flatten().collect();
    if candidates.is_empty() {
        candidates.extend(names.iter().filter(|name| {
            let text = name.to_string_lossy();
            !has_shard_number(&text)
                && !TRAINER_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
                && !directory.join(name).is_dir()
        }));
    }
    if candidates.len() > 1 {
        let shards: Vec<_> =
            candidates.iter().flat_map(|name| list_shards(&directory.join(name))).collect();
        candidates.retain(|name| !shards.iter().any(|shard| **name == **shard));
    }
    let context = directory.display();
    match candidates[..] {
        [name] => Ok(directory.join(name)),
        [] if names.iter().any(|name| has_shard_number(&name.to_string_lossy())) => bail!(
            InvalidArgument,
            "{context}: the directory has shards but no index, such as model.safetensors.index.json"
        ),
        [] => bail!(
            InvalidArgument,
            "{context}: the directory has no checkpoint: expected a file such as \
             model.safetensors, pytorch_model.bin or model.onnx"
        ),
        _ => bail!(
            InvalidArgument,
            "{context}: the directory is ambiguous: expected one checkpoint, found {}, including \
             {:?}; pass the path of one",
            candidates.len(),
            &candidates[..candidates.len().min(MAX_NAMES_IN_ERROR)]
        ),
    }
}

/// Returns true if the file `name` has a known format, or a name that only a checkpoint would have.
fn is_checkpoint(directory: &Path, name: &OsStr) -> bool {
    let extension = Path::new(name).extension().unwrap_or_default().to_ascii_lowercase();
    match extension.to_str() {
        Some("pt" | "pth") => true,
        // Files of many other kinds have these extensions.
        Some("bin" | "ckpt") => {
            STANDARD_NAMES.iter().any(|[_, standard]| name == *standard)
                || Format::detect(directory.join(name)).is_some()
        }
        _ => Format::of(name).is_some(),
    }
}

/// Returns the shard names that the index at `path` lists, or none if it is not a readable index.
fn list_shards(path: &Path) -> Vec<String> {
    let is_index = path.extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("json"));
    let read_index = || Payload::open(path, ReadMode::Transient)?.0.read_prefix(MAX_LEN);
    let bytes = (is_index && path.is_file()).then(read_index).and_then(Result::ok);
    bytes.map_or(Vec::new(), |bytes| Index::find_shard_names(&bytes))
}
