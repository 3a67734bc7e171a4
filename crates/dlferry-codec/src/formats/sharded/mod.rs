//! A checkpoint that consists of safetensors files, its shards, and an index that lists them.

pub(crate) mod index;
mod names;
mod read;

use std::{collections::BTreeMap, path::PathBuf};

use dlferry_bridge::{Result, bail};
use index::Index;
pub(super) use read::read_file;

use super::{contents::Contents, safetensors::PlannedTensor};
use crate::{
    SaveOptions, Saved,
    formats::safetensors,
    io::{DataFile, StagedFile, Target, commit_files},
};

const DEFAULT_SHARD_SIZE: u64 = 5_000_000_000;

/// Returns the prefix of the shard names. Fails if `target` cannot be an index.
pub(super) fn get_checked_stem(target: &Target) -> Result<String> {
    if target.is_stream() {
        bail!(
            InvalidArgument,
            "{}: a stream cannot have shards: expected a regular file",
            target.path().display()
        );
    }
    let stem = names::get_stem(target.path())?;
    names::check_not_hidden(target.path(), &stem)?;
    Ok(stem)
}

pub(super) fn write_file(
    contents: &Contents,
    target: &Target,
    options: &SaveOptions,
) -> Result<Saved> {
    let stem = get_checked_stem(target)?;
    let tensors = safetensors::plan_tensors(contents, target.path())?;
    let shards = split_into_shards(&tensors, options.shard_size.unwrap_or(DEFAULT_SHARD_SIZE));
    let shard_names = names::format_shard_names(&stem, shards.len());
    let headers = index::build_shard_metadata(&contents.metadata, &shard_names);
    let mut data_files = Vec::new();
    for ((shard, metadata), name) in shards.iter().zip(&headers).zip(shard_names) {
        let file = safetensors::stage_tensors(contents, shard, metadata, target)?.finish()?;
        data_files.push(DataFile { file, default_name: name.into() });
    }
    let total_size = tensors.iter().map(|tensor| tensor.size.nbytes as u64).sum();
    let mut write_index = |names: &[PathBuf], file: &mut StagedFile| {
        let mut index = Index { weight_map: BTreeMap::new(), metadata: contents.metadata.clone() };
        for (shard, name) in shards.iter().zip(names) {
            let entry =
                |tensor: &PlannedTensor<'_>| (tensor.key.clone(), name.display().to_string());
            index.weight_map.extend(shard.iter().map(entry));
        }
        file.append(index.to_text(total_size).as_bytes())
    };
    let (saved, shards) = commit_files(target, data_files, &contents.files, &mut write_index)?;
    Ok(Saved { shards, tensors: tensors.len(), ..saved })
}

/// Partitions `tensors` into shards in order. A tensor larger than `shard_size` gets its own shard.
fn split_into_shards<'a, 'c>(
    tensors: &'a [PlannedTensor<'c>],
    shard_size: u64,
) -> Vec<&'a [PlannedTensor<'c>]> {
    let mut shards = Vec::new();
    let mut start = 0;
    let mut shard_len = 0u64;
    for (tensor_index, tensor) in tensors.iter().enumerate() {
        let nbytes = tensor.size.nbytes as u64;
        if tensor_index > start && shard_len.saturating_add(nbytes) > shard_size {
            shards.push(&tensors[start..tensor_index]);
            start = tensor_index;
            shard_len = 0;
        }
        shard_len = shard_len.saturating_add(nbytes);
    }
    if start < tensors.len() {
        shards.push(&tensors[start..]);
    }
    shards
}
