//! Loads a model into ONNX Runtime.
//!
//! dlferry parses the model first, in time proportional to its nodes and not to its weights. The
//! parse reveals what ONNX Runtime neither reports nor checks: which inputs can be updated in
//! place, which inputs a kernel overwrites, and whether the model needs a workaround. ONNX Runtime
//! then receives:
//!
//! | form | condition |
//! |---|---|
//! | the unchanged path or bytes | all weights are inline and no workaround is needed; the weights are copied |
//! | the path, and the data files in memory | only initializers are external and no workaround is needed; the weights are copied |
//! | a stripped model with borrowed weights | a [`Model`] has most of its weights in the caller's memory |
//! | a stripped model with copied weights | any other model, or ONNX Runtime has rejected the path |
//! | a mapped cache entry | the options have a cache directory |
#![allow(unsafe_code)]

mod cache;
mod config;
mod memory_files;
mod model_source;
mod native;
mod native_options;
mod optimized;
mod paths;
#[cfg(unix)]
mod pool_threads;
mod providers;
mod spinning;
mod stream;
mod stripped_model;
mod workarounds;

use std::{collections::HashMap, error::Error as _, path::Path, sync::atomic::AtomicU8};

use dlferry_bridge::{Error, ErrorKind, Result, bail};
use dlferry_codec::{
    Model,
    internal::{
        FileId, check_unchanged, count_external_tensors, get_parent_dir, list_data_files, read_file,
    },
    proto::Text,
};
use memory_files::MemoryFiles;
use model_source::ModelSource;
pub(crate) use native::NativeSession;
use native::SessionFactory;
#[cfg(feature = "fold")]
pub(crate) use native_options::check_options;
use providers::Providers;
use stripped_model::StrippedModel;

use crate::{
    Runtime, SessionOptions,
    cancellation::{self, CallScope},
    custom_op::{Usage, resolve_name_conflicts},
    device::ProviderInfo,
    session::{
        aliasing::Aliasing,
        zip_map::{ZipMap, replace_zip_maps},
    },
};

/// A native session, and the information collected during its load.
pub(crate) struct LoadedSession {
    pub session: NativeSession,
    pub aliasing: Aliasing,
    pub zip_maps: HashMap<Text, ZipMap>,
    pub providers: Vec<String>,
    pub provider_info: ProviderInfo,
    pub warnings: Vec<String>,
}

/// The maximum number of loads of a model file that is replaced concurrently.
const MAX_ATTEMPTS: usize = 20;

/// Loads the model at `path`, and retries if the file was replaced during the load.
///
/// dlferry reads the model and opens its data files, and ONNX Runtime then reads the model again. A
/// save replaces the model before its data file, so the files are consistent if the model file has
/// the same identity afterwards.
pub(crate) fn load_file(path: &Path, options: &SessionOptions) -> Result<LoadedSession> {
    // A load whose `save_optimized` target is `path` replaces the file itself.
    if options.save_optimized.as_ref().is_some_and(|target| paths::is_same_path(target, path)) {
        return load_file_once(path, options);
    }
    for _ in 0..MAX_ATTEMPTS {
        let identity_before = FileId::from_path(path);
        let loaded = load_file_once(path, options);
        let is_cancelled = loaded.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled);
        if is_cancelled {
            return loaded;
        }
        // A file that was only deleted, such as a temporary model, does not count as replaced.
        let was_replaced = FileId::from_path(path)
            .is_some_and(|identity_after| Some(identity_after) != identity_before);
        if !was_replaced {
            return loaded;
        }
    }
    bail!(
        ExternalData,
        "{}: the file was replaced during each of {MAX_ATTEMPTS} attempts to load it",
        path.display()
    )
}

fn load_file_once(path: &Path, options: &SessionOptions) -> Result<LoadedSession> {
    let metadata = path.metadata().map_err(|cause| Error::io(path, cause))?;
    let model_directory = get_parent_dir(path);
    let data_directory = options
        .base_dir
        .as_deref()
        .filter(|directory| !paths::is_same_path(directory, model_directory));
    config::check_output_files(options, Some(path), &[])?;
    let contents;
    let model_source = if metadata.is_file() && data_directory.is_none() {
        ModelSource::File(path)
    } else {
        contents = read_file(path)?;
        ModelSource::Bytes(&contents, Some(data_directory.unwrap_or(model_directory)))
    };
    // SAFETY: no session that is returned borrows from a model that was parsed from `model_source`,
    // and the names in `Aliasing` are copies.
    let (model, parse_error) = match unsafe { model_source.parse_model() } {
        Ok(model) => (Some(model), None),
        Err(error) => (None, Some(error)),
    };
    load_session(model, Some(model_source), options).map_err(|error| match parse_error {
        // dlferry's parser has better messages for a corrupt model, but cannot read the ORT format.
        Some(parse_error) if !paths::is_ort_format(path) => match model_source {
            // An error from opening a file already includes the path.
            ModelSource::File(_) => parse_error,
            _ => parse_error.context(path.display()),
        },
        _ => error.context(path.display()),
    })
}

pub(crate) fn load_bytes(bytes: &[u8], options: &SessionOptions) -> Result<LoadedSession> {
    let model_source = ModelSource::Bytes(bytes, options.base_dir.as_deref());
    // SAFETY: no session that is returned borrows from a model that was parsed from `bytes`, and
    // the names in `Aliasing` are copies.
    let model = unsafe { model_source.parse_model() }.ok();
    load_session(model, Some(model_source), options)
}

pub(crate) fn load_model(model: &Model, options: &SessionOptions) -> Result<LoadedSession> {
    let loaded = load_session(Some(model.clone()), None, options);
    match model.path() {
        Some(path) => loaded.map_err(|error| error.context(path.display())),
        None => loaded,
    }
}

/// Creates the session. `model` is `None` if dlferry cannot parse its source `serialized`, which
/// ONNX Runtime may still accept. If `serialized` is `None`, ONNX Runtime receives a stripped
/// model.
fn load_session(
    mut model: Option<Model>,
    serialized: Option<ModelSource<'_>>,
    options: &SessionOptions,
) -> Result<LoadedSession> {
    static LOAD_COUNT: AtomicU8 = AtomicU8::new(0);
    let data_files = model.as_ref().map(list_data_files).unwrap_or_default();
    config::check_output_files(options, model.as_ref().and_then(Model::path), &data_files)?;
    let runtime = Runtime::get()?;
    let call = CallScope::enter()?;
    let providers = Providers::from_requested(&options.providers, runtime)?;
    // A model that is written to a file, by ONNX Runtime or by a provider, keeps its nodes.
    let may_replace_nodes = providers.are_cpu_only()
        && options.save_optimized.is_none()
        && options.find_config_key(&["ep.context"]).is_none();
    let zip_maps = match &mut model {
        Some(model) if may_replace_nodes => replace_zip_maps(model)?,
        _ => HashMap::new(),
    };
    let proto = model.as_ref().map(Model::proto);
    let mut factory = SessionFactory {
        runtime,
        call: &call,
        usages: options.ops.iter().map(|op| Usage::new(op, proto)).collect(),
        providers,
    };
    let aliasing = proto.map(Aliasing::from_model).unwrap_or_default();
    let mut warnings = Vec::new();
    let options = &mut options.clone();
    let minor_version =
        runtime.version().strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
    spinning::limit_spinning(options, minor_version);
    if let Some(proto) = proto {
        warnings.extend(resolve_name_conflicts(proto, options, factory.providers.are_cpu_only())?);
        workarounds::avoid_inlining_weights(proto, options, minor_version);
    }

    let mut cached = None;
    if let Some(directory) = &options.cache {
        match cache::load_cached_session(
            &mut factory,
            model.as_ref(),
            &aliasing,
            options,
            directory,
            &mut warnings,
        ) {
            Ok(session) => cached = Some(session),
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            Err(error) => warnings.push(format!("the cache was not used: {error}")),
        }
    }
    let session = match cached {
        Some(session) => Ok(session),
        None => {
            let is_edited = !zip_maps.is_empty();
            load_uncached_session(
                &mut factory,
                model.as_ref(),
                serialized,
                is_edited,
                &aliasing,
                options,
            )
        }
    };
    // ONNX Runtime read the weights through mappings, so their files must not have changed during
    // the load.
    model.as_ref().map_or(Ok(()), check_unchanged)?;
    let session = session?;
    cancellation::register_exit_handler(&LOAD_COUNT);
    let providers = factory.providers.get_names();
    let provider_info = factory.providers.get_info(options);
    warnings.splice(0..0, factory.providers.warnings);
    Ok(LoadedSession { session, aliasing, zip_maps, providers, provider_info, warnings })
}

/// Creates the session without a cache. If `is_edited`, `serialized` no longer matches `model`.
fn load_uncached_session(
    factory: &mut SessionFactory<'_>,
    model: Option<&Model>,
    serialized: Option<ModelSource<'_>>,
    is_edited: bool,
    aliasing: &Aliasing,
    options: &SessionOptions,
) -> Result<NativeSession> {
    let create_session =
        |factory: &mut SessionFactory<'_>, model_source: ModelSource<'_>| match &options
            .save_optimized
        {
            Some(target) => optimized::save_model(factory, model_source, model, options, target),
            None => factory.create_session(model_source, options, None),
        };
    let Some(model) = model else {
        let Some(model_source) = serialized else {
            bail!(InvalidArgument, "expected a model or its serialized form, got neither")
        };
        return create_session(factory, model_source);
    };
    let is_self_contained = count_external_tensors(model) == 0;
    match serialized {
        _ if is_edited => {}
        // Providers derive the names of context files and of their caches from the path.
        Some(ModelSource::File(path)) => {
            let data_files = if is_self_contained { None } else { MemoryFiles::from_model(model) };
            if (is_self_contained || data_files.is_some()) && !workarounds::needs_workaround(model)?
            {
                let model_source = match &data_files {
                    Some(files) => ModelSource::FileWithData(path, files),
                    None => ModelSource::File(path),
                };
                let providers = factory.providers.clone();
                match create_session(factory, model_source) {
                    // ONNX Runtime rejects some files that it accepts as a stripped model, such as
                    // one whose shape inference reads external data. An error with a source comes
                    // from a custom operator.
                    Err(error)
                        if error.kind() == ErrorKind::Runtime && error.source().is_none() =>
                    {
                        factory.providers = providers
                    }
                    result => return result,
                }
            }
        }
        Some(model_source) if is_self_contained && !workarounds::needs_workaround(model)? => {
            return create_session(factory, model_source);
        }
        _ => {}
    }
    let stripped_model = StrippedModel::from_model(model, aliasing)?;
    if serialized.is_none() && stripped_model.is_mostly_in_memory() {
        create_session(factory, ModelSource::Borrowed(&stripped_model.read_payloads()?))
    } else {
        create_session(factory, ModelSource::Copied(&stripped_model))
    }
}
