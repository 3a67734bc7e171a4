//! Translates [`SessionOptions`] into ONNX Runtime's `OrtSessionOptions`.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ffi::CString};

use dlferry_bridge::{Error, Result, error};

use super::{config::check_values, model_source::ModelSource, providers::Providers};
use crate::{
    OptimizationLevel, Runtime, SessionOptions,
    api::{Owned, call, create, sys, to_c_string, to_os_path},
    session::{logging, options::DATA_DIRECTORY_KEY},
};

const BORROW_PAYLOADS_KEY: &str = "session.use_external_initializer_file_buffers_directly";
const DETERMINISTIC_KEY: &str = "session.use_deterministic_compute";
const MEMORY_PATTERN_KEY: &str = "session.enable_mem_pattern";
const ENV_ALLOCATORS_KEY: &str = "session.use_env_allocators";

/// Validates `options` as a load would, without loading a model.
#[cfg(feature = "fold")]
pub(crate) fn check_options(options: &SessionOptions) -> Result<()> {
    let runtime = Runtime::get()?;
    let mut providers = Providers::from_requested(&options.providers, runtime)?;
    create_native_options(ModelSource::Bytes(&[], None), options, &mut providers, runtime).map(drop)
}

pub(super) fn create_native_options(
    model_source: ModelSource<'_>,
    options: &SessionOptions,
    providers: &mut Providers,
    runtime: &Runtime,
) -> Result<Owned<sys::OrtSessionOptions>> {
    use sys::GraphOptimizationLevel::*;
    check_values(options)?;
    let level = match options.optimization {
        OptimizationLevel::None => ORT_DISABLE_ALL,
        OptimizationLevel::Basic => ORT_ENABLE_BASIC,
        OptimizationLevel::Extended => ORT_ENABLE_EXTENDED,
        OptimizationLevel::All => ORT_ENABLE_ALL,
    };
    // SAFETY: the options are valid, and ONNX Runtime copies the strings.
    unsafe {
        let native = create!(CreateSessionOptions())?;
        logging::configure_logging(native.ptr(), options.log)?;
        call!(SetIntraOpNumThreads(native.ptr(), options.threads as i32))?;
        #[cfg(unix)]
        super::pool_threads::register_thread_functions(&native)?;
        call!(SetSessionGraphOptimizationLevel(native.ptr(), level))?;
        if !options.arena {
            call!(DisableCpuMemArena(native.ptr()))?;
        }
        for (key, value) in build_config(model_source, options, providers, runtime)? {
            call!(AddSessionConfigEntry(native.ptr(), to_c_string(key)?.as_ptr(), value.as_ptr()))
                .map_err(|error| error.context(format_args!("configuration key {key:?}")))?;
        }
        for (name, &size) in &options.dims {
            let name = to_c_string(name)?;
            call!(AddFreeDimensionOverrideByName(native.ptr(), name.as_ptr(), size))?;
            call!(AddFreeDimensionOverride(native.ptr(), name.as_ptr(), size))?;
        }
        // ONNX Runtime reads this key only from version 1.32.
        if options.config.get(DETERMINISTIC_KEY).is_some_and(|value| value == "1") {
            call!(SetDeterministicCompute(native.ptr(), true))?;
        }
        providers.append_providers(&native, options.arena, runtime)?;
        // The memory pattern optimization packs a run's tensors into one block for each input
        // shape. With dlferry's allocator it saves no time, and increases peak memory.
        if uses_pooled_allocator(options, runtime)
            && providers.are_cpu_only()
            && !options.config.contains_key(MEMORY_PATTERN_KEY)
        {
            call!(DisableMemPattern(native.ptr()))?;
        }
        for path in &options.libraries {
            // The dynamic loader does not search the working directory for a bare file name.
            let canonical_path = path.canonicalize().map_err(|cause| Error::io(path, cause))?;
            call!(RegisterCustomOpsLibrary_V2(native.ptr(), to_os_path(&canonical_path).as_ptr()))
                .map_err(|error| error.context(path.display()))?;
        }
        Ok(native)
    }
}

fn uses_pooled_allocator(options: &SessionOptions, runtime: &Runtime) -> bool {
    !options.arena && runtime.has_pooled_allocator
}

/// Merges the user's configuration keys with dlferry's. The keys for the ownership and location of
/// the weights depend on `model_source`, and override the user's.
fn build_config<'a>(
    model_source: ModelSource<'_>,
    options: &'a SessionOptions,
    providers: &Providers,
    runtime: &Runtime,
) -> Result<BTreeMap<&'a str, CString>> {
    let mut config = BTreeMap::new();
    // The CUDA plugin provider rejects this key together with graph capture.
    if uses_pooled_allocator(options, runtime) && !providers.get_info(options).captures_graph {
        config.insert(ENV_ALLOCATORS_KEY, c"1".into());
    }
    for (key, value) in &options.config {
        config.insert(&**key, to_c_string(value)?);
    }
    match model_source {
        ModelSource::File(_) | ModelSource::Bytes(_, None) => {}
        ModelSource::Bytes(_, Some(directory)) => {
            let name = CString::new(directory.as_os_str().as_encoded_bytes()).map_err(|_| {
                error!(
                    InvalidArgument,
                    "`base_dir` must not contain a NUL character, got {directory:?}"
                )
            })?;
            config.insert(DATA_DIRECTORY_KEY, name);
        }
        ModelSource::Copied(_) | ModelSource::FileWithData(..) => {
            config.insert(BORROW_PAYLOADS_KEY, c"0".into());
        }
        ModelSource::Borrowed(_) => {
            config.insert(BORROW_PAYLOADS_KEY, c"1".into());
        }
    }
    Ok(config)
}
