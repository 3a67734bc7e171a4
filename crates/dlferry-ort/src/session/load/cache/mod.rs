//! The cache of optimized models.
//!
//! For the first session, ONNX Runtime saves the optimized graph with prepacked weights. Every
//! session, including the first, then loads that entry with optimization disabled. ONNX Runtime
//! maps the data file, so all sessions share one copy. After any failure here, the caller loads
//! without the cache.
//!
//! The key is hashed from the same message and weights that the entry is built from, so the two
//! cannot disagree.

mod digest;
mod entry;
mod eviction;
mod key;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use dlferry_bridge::{Result, bail};
use dlferry_codec::Model;
use entry::{Entry, SourceVersion};

use super::{
    model_source::ModelSource,
    native::{NativeSession, SessionFactory},
    optimized::{self, SAVING_KEYS},
    stripped_model::StrippedModel,
};
use crate::{OptimizationLevel, SessionOptions, session::aliasing::Aliasing};

const SAVE_PREPACKED_KEY: &str = "session.save_external_prepacked_constant_initializers";
/// Configuration keys with these prefixes change how ONNX Runtime loads a model.
const LOADING_KEYS: [&str; 2] = ["ep.context", "session.load_model_format"];
const DEFAULT_CACHE_SIZE: u64 = 10 << 30;

/// Creates a session from the cache entry for `model`, and first writes the entry if it is missing
/// or corrupt. `model` is `None` if dlferry cannot parse it.
pub(super) fn load_cached_session(
    factory: &mut SessionFactory<'_>,
    model: Option<&Model>,
    aliasing: &Aliasing,
    options: &SessionOptions,
    cache: &Path,
    warnings: &mut Vec<String>,
) -> Result<NativeSession> {
    let Some(model) = model else {
        bail!(Unsupported, "the cache supports only .onnx models, got another format")
    };
    check_cache_support(factory, options, cache)?;
    let stripped_model = StrippedModel::from_model(model, aliasing)?;
    let settings = key::hash_settings(options, factory.runtime)?;
    let entry = Entry { cache, key: key::compute_key(&stripped_model, &settings) };

    if entry.exists() {
        match open_entry(factory, &entry, options) {
            Ok(session) => return Ok(session),
            Err(error) => {
                let directory = entry.get_directory();
                warnings
                    .push(format!("the cache entry {} is unusable: {error}", directory.display()));
            }
        }
    }
    let lock = entry.acquire_lock(compute_lock_timeout(&stripped_model), factory.call)?;
    // Another worker may have written the entry while this thread waited for the lock.
    if entry.exists()
        && let Ok(session) = open_entry(factory, &entry, options)
    {
        return Ok(session);
    }
    let source_files = get_source_files(model);
    let pending_entry = entry.create_pending_entry(&lock, &source_files)?;
    let saving_options =
        SessionOptions { profile: None, ..options.clone() }.config(SAVE_PREPACKED_KEY, "1");
    optimized::write_model(
        factory,
        ModelSource::Borrowed(&stripped_model),
        &saving_options,
        &pending_entry.model,
        &pending_entry.data_name,
    )?;
    // A mapped file may have been modified in place since the key was computed.
    if key::compute_key(&stripped_model, &key::hash_settings(options, factory.runtime)?)
        != entry.key
    {
        bail!(
            Malformed,
            "the model's files changed during the load; expected unmodified files until the cache entry is written"
        );
    }
    let source = model.path().and_then(|path| SourceVersion::new(path, &source_files, &settings));
    let path = entry.commit_entry(pending_entry, source)?;
    entry.record_use();
    eviction::evict_entries(&entry, options.cache_size.unwrap_or(DEFAULT_CACHE_SIZE));
    drop(lock);
    load_entry_model(factory, &path, options)
}

fn check_cache_support(
    factory: &SessionFactory<'_>,
    options: &SessionOptions,
    cache: &Path,
) -> Result<()> {
    if cache.as_os_str().is_empty() {
        bail!(InvalidArgument, "the cache directory must not be an empty path");
    }
    if cache.starts_with("~") {
        bail!(
            InvalidArgument,
            "cache directory {cache:?} starts with an unexpanded `~`; pass an absolute path"
        );
    }
    if !factory.providers.are_cpu_only() {
        bail!(
            Unsupported,
            "the cache supports only CPU sessions, but `providers` has a non-CPU provider: {:?}",
            options.providers.iter().map(|provider| &provider.name).collect::<Vec<_>>()
        );
    }
    if let Some(path) = &options.save_optimized {
        bail!(Unsupported, "the cache cannot be combined with `save_optimized`, got {path:?}");
    }
    for prefixes in [&LOADING_KEYS[..], &SAVING_KEYS] {
        if let Some(key) = options.find_config_key(prefixes) {
            bail!(Unsupported, "the cache cannot be combined with configuration key {key:?}");
        }
    }
    Ok(())
}

/// Returns the timeout for another writer's lock: 30 seconds, plus one second per 16 MiB. That is
/// several times the expected write time, so a slower writer is probably suspended.
fn compute_lock_timeout(stripped_model: &StrippedModel) -> Duration {
    let bytes: usize = stripped_model.files.contents.iter().map(|payload| payload.len()).sum();
    Duration::from_secs(30 + (bytes >> 24) as u64)
}

/// Returns the paths of the model file and its data files, or none for an in-memory model.
fn get_source_files(model: &Model) -> Vec<PathBuf> {
    let Some(path) = model.path() else { return Vec::new() };
    let mut files = dlferry_codec::internal::list_data_files(model);
    files.push(path.into());
    files
}

fn open_entry(
    factory: &mut SessionFactory<'_>,
    entry: &Entry<'_>,
    options: &SessionOptions,
) -> Result<NativeSession> {
    entry.record_use();
    load_entry_model(factory, &entry.verify_model()?, options)
}

/// Loads the model of an entry, which is already optimized.
fn load_entry_model(
    factory: &mut SessionFactory<'_>,
    path: &Path,
    options: &SessionOptions,
) -> Result<NativeSession> {
    factory.create_session(
        ModelSource::File(path),
        &options.clone().optimization(OptimizationLevel::None),
        None,
    )
}
