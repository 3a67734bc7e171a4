//! Replaces a manifest together with its data files, so that a kill at any moment leaves either the
//! old set or the new set complete.
//!
//! Renaming the manifest is the one atomic operation, so no file that the current manifest
//! references is ever modified. If the new data files need the names of the old ones, the manifest
//! is replaced twice:
//!
//! 1. The data files get temporary names, and a manifest that references those replaces the old
//!    one. The new set is saved from this point on.
//! 2. Each data file is hard-linked to its final name, a manifest that references those replaces
//!    the first, and the temporary names are removed.
//!
//! onnx rejects a data file that has two links, so step 2 does not call `fsync`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use dlferry_bridge::Result;

use super::{
    directory_lock::DirectoryLock,
    manifest::read_references,
    names,
    references::{References, entry_exists, is_index},
    rename,
    staged::{FinishedFile, StagedFile, sync_directory},
    target::Target,
};
use crate::{
    Saved,
    io::{DataFiles, Payload, ReadMode, get_parent_dir, paths::get_file_name},
};

/// A finished data file or shard.
pub(crate) struct DataFile {
    pub file: FinishedFile,
    /// The final file name, unless another manifest references that name.
    pub default_name: PathBuf,
}

/// Writes a manifest that references data files with the given file names.
type WriteManifest<'a> = &'a mut dyn FnMut(&[PathBuf], &mut StagedFile) -> Result<()>;

/// Commits a manifest at `target` with `data_files` in the same directory. `input` lists the files
/// that they derive from. Returns the report, without a tensor count, and the data file paths.
pub(crate) fn commit_files(
    target: &Target,
    data_files: Vec<DataFile>,
    input: &DataFiles,
    write_manifest: WriteManifest<'_>,
) -> Result<(Saved, Vec<PathBuf>)> {
    let mut stage_manifest = |paths: &[PathBuf]| {
        let names: Vec<_> = paths.iter().map(|path| get_file_name(path).into()).collect();
        let mut manifest = StagedFile::create(target)?;
        write_manifest(&names, &mut manifest).map(|()| manifest)
    };
    if data_files.is_empty() && !is_index(target.path()) {
        return Ok((Saved::new(stage_manifest(&[])?.commit()?, 0), Vec::new()));
    }
    let _lock = DirectoryLock::acquire(get_parent_dir(target.path()))?;
    let Plan { mut paths, temporary_paths, obsolete_paths, mut warnings } =
        Plan::new(target.path(), &data_files, input);
    let data_len: u64 = data_files.iter().map(|data| data.file.len).sum();
    let manifest = stage_manifest(&paths)?.finish()?;
    let mut manifest_len = manifest.len;
    if temporary_paths.is_empty() {
        rename_data_and_manifest(target, data_files, &paths, manifest)?;
    } else {
        let temporary_manifest = stage_manifest(&temporary_paths)?.finish()?;
        let temporary_len = temporary_manifest.len;
        rename_data_and_manifest(target, data_files, &temporary_paths, temporary_manifest)?;
        sync_directory(target);
        match link_final_paths(target, &temporary_paths, &paths, manifest) {
            Ok(()) => warnings.extend(temporary_paths.iter().filter_map(|path| {
                let cause = rename::remove_file(path).err()?;
                Some(format!("remove {}, or onnx will reject the model: {cause}", path.display()))
            })),
            Err(error) => {
                let (path, name) = (target.path().display(), temporary_paths[0].display());
                warnings.push(format!("{path} is saved, but its weights stay in {name}: {error}"));
                (paths, manifest_len) = (temporary_paths, temporary_len);
            }
        }
    }
    sync_directory(target);
    // An obsolete path may equal a new path, possibly in another letter case.
    let mut new_references = References::default();
    new_references.add_paths(target.path(), &paths);
    remove_files(obsolete_paths.iter().filter(|path| new_references.find_referrer(path).is_none()));
    Ok((Saved { warnings, ..Saved::new(data_len + manifest_len, 0) }, paths))
}

/// The paths that a commit creates and removes.
#[derive(Default)]
struct Plan {
    /// The final path of each data file.
    paths: Vec<PathBuf>,
    /// The temporary path of each data file. Empty if the commit takes only one step.
    temporary_paths: Vec<PathBuf>,
    /// Old shards, and temporary files of a killed save, that no other manifest references.
    obsolete_paths: Vec<PathBuf>,
    warnings: Vec<String>,
}

impl Plan {
    fn new(target: &Path, data_files: &[DataFile], input: &DataFiles) -> Self {
        let mut plan = Self::default();
        let mut old_references = References::default();
        match read_references(target, is_index(target)) {
            Ok(paths) => {
                old_references.add_paths(target, &paths);
                plan.obsolete_paths = paths;
            }
            Err(cause) => old_references.add_unreadable(target, &cause),
        }
        plan.obsolete_paths.retain(|path| {
            get_parent_dir(path) == get_parent_dir(target)
                && (names::is_temporary(path) || is_index(target) && names::is_shard(path))
        });
        let is_old_reference = |path: &PathBuf| old_references.find_referrer(path).is_some();
        plan.paths =
            data_files.iter().map(|data| target.with_file_name(&data.default_name)).collect();
        if plan.obsolete_paths.is_empty()
            && !plan.paths.iter().any(|path| entry_exists(path) || is_old_reference(path))
        {
            return plan;
        }

        let mut other_references = References::scan_directory(target);
        other_references.add_input(input, target);
        // The input itself may have a data file's name, as a single shard does.
        if let Some(owner) = input.owner() {
            other_references.add_paths(owner, &[owner.into()]);
        }
        // If the old index lists some of these shards, the others also belong to its checkpoint.
        // They were not loaded, so they contain the only copy of their tensors.
        if plan.paths.iter().any(is_old_reference) {
            let unlisted =
                plan.paths.iter().filter(|path| entry_exists(path) && !is_old_reference(path));
            other_references.add_paths(target, &Vec::from_iter(unlisted.cloned()));
        }
        let is_free =
            |path: &PathBuf| other_references.find_referrer(path).is_none() && !path.is_dir();
        for path in plan.paths.iter_mut().filter(|path| !is_free(path)) {
            let numbered =
                names::iter_numbered_paths(path).find(is_free).expect("an endless sequence");
            if plan.warnings.is_empty() {
                plan.warnings.push(format!(
                    "the weights of {} are in {}, since {} is in use by {}",
                    target.display(),
                    get_file_name(&numbered).display(),
                    get_file_name(path).display(),
                    other_references.find_referrer(path).unwrap_or("a directory"),
                ));
            }
            *path = numbered;
        }
        if plan.paths.iter().any(is_old_reference) {
            for path in &plan.paths {
                for temporary in names::iter_temporary_paths(path).filter(is_free) {
                    if !is_old_reference(&temporary) {
                        plan.temporary_paths.push(temporary);
                        break;
                    }
                    plan.obsolete_paths.push(temporary);
                }
            }
        }
        plan.obsolete_paths.retain(is_free);
        plan
    }
}

/// Moves the data files to `paths`, which no manifest references, and then replaces the manifest.
fn rename_data_and_manifest(
    target: &Target,
    data_files: Vec<DataFile>,
    paths: &[PathBuf],
    manifest: FinishedFile,
) -> Result<()> {
    let mut renamed_count = 0;
    let rename_all = || {
        for (data, path) in data_files.into_iter().zip(paths) {
            data.file.rename(path)?;
            renamed_count += 1;
        }
        sync_directory(target);
        manifest.replace_target(target)
    };
    rename_all().inspect_err(|_| remove_files(&paths[..renamed_count]))
}

/// Links the data files to `final_paths`, and replaces the temporary manifest. On failure the
/// temporary manifest remains, and the new links are removed.
fn link_final_paths(
    target: &Target,
    temporary_paths: &[PathBuf],
    final_paths: &[PathBuf],
    manifest: FinishedFile,
) -> Result<()> {
    let link_all = || {
        for (temporary, path) in temporary_paths.iter().zip(final_paths) {
            let _ = rename::remove_file(path);
            // Some file systems have no hard links.
            fs::hard_link(temporary, path).or_else(|_| copy_file(target, temporary, path))?;
        }
        manifest.replace_target(target)
    };
    link_all().inspect_err(|_| remove_files(final_paths))
}

fn copy_file(target: &Target, from: &Path, to: &Path) -> Result<()> {
    let mut copy = StagedFile::create(target)?;
    copy.append_payload(&Payload::open(from, ReadMode::Transient)?.0)?;
    copy.finish()?.rename(to)
}

/// Removes `paths` and ignores errors, since a leftover file does not affect the save.
fn remove_files<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) {
    for path in paths {
        let _ = rename::remove_file(path);
    }
}
