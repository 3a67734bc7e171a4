//! Creates an `OrtSession`, and keeps alive the memory that it references.
//!
//! [`SessionFactory::create_session`] converts the options to an `OrtSessionOptions` and loads the
//! model. After a failure, it may retry without the provider that is the most likely cause.
#![allow(unsafe_code)]

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use dlferry_bridge::{Result, internal::ForkSafeMutex};
use dlferry_codec::Bytes;

use super::{
    model_source::ModelSource, native_options::create_native_options, providers::Providers,
};
use crate::{
    Runtime, SessionOptions,
    api::{Owned, call, create, sys, to_os_path},
    cancellation::CallScope,
    custom_op::{Registry, Usage},
    session::profile::Profile,
};

/// The maximum number of retries after [`Registry::is_registration_race`]. One race can occur for
/// each new custom operator domain.
const MAX_RACE_RETRIES: usize = 16;

const BORROW_BYTES_KEY: &str = "session.use_ort_model_bytes_directly";

/// An `OrtSession` and the memory that it references. `session` is the first field, so it is
/// dropped first.
pub(crate) struct NativeSession {
    session: Owned<sys::OrtSession>,
    _registry: Registry,
    _borrowed: Vec<Bytes>,
    profile: ForkSafeMutex<Option<Profile>>,
}

impl NativeSession {
    #[inline]
    pub fn ptr(&self) -> *mut sys::OrtSession {
        self.session.ptr()
    }

    /// Writes the profile, and returns its path. Returns `None` if the session is not profiling, or
    /// the profile has been written already.
    pub fn end_profiling(&self) -> Result<Option<PathBuf>> {
        let Some(profile) = self.profile.lock().take() else { return Ok(None) };
        // SAFETY: the session is valid, and was created with the options of `profile`.
        unsafe { profile.end_profiling(self.ptr()) }.map(Some)
    }
}

impl Drop for NativeSession {
    fn drop(&mut self) {
        if let Err(error) = self.end_profiling() {
            log::warn!("the profile was not written: {error}");
        }
    }
}

/// Creates the sessions of one load. Writing a cache entry requires several sessions.
pub(super) struct SessionFactory<'a> {
    pub runtime: &'static Runtime,
    pub call: &'a CallScope,
    /// The model's usage of each custom operator in the options.
    pub usages: Vec<Usage>,
    pub providers: Providers,
}

impl SessionFactory<'_> {
    /// Creates a session on the most preferred providers that work. If `optimized_path` is set,
    /// ONNX Runtime writes the optimized model there.
    pub fn create_session(
        &mut self,
        model_source: ModelSource<'_>,
        options: &SessionOptions,
        optimized_path: Option<&Path>,
    ) -> Result<NativeSession> {
        let mut race_count = 0;
        loop {
            let native_options =
                create_native_options(model_source, options, &mut self.providers, self.runtime)?;
            if let Some(path) = optimized_path {
                // SAFETY: the options are valid, and ONNX Runtime copies the path.
                unsafe {
                    call!(SetOptimizedModelFilePath(
                        native_options.ptr(),
                        to_os_path(path).as_ptr()
                    ))?
                };
            }
            let profile = match &options.profile {
                Some(path) => {
                    // SAFETY: the options are valid.
                    Some(unsafe { Profile::start_profiling(native_options.ptr(), path)? })
                }
                None => None,
            };
            // SAFETY: the options create one session, which `NativeSession` drops before the
            // registry.
            let registry = unsafe {
                Registry::new(&options.ops, &self.usages, &native_options, self.runtime)?
            };
            // If CUDA fails here, its provider also fails below, and the next provider is tried.
            let _current_device = self.providers.get_info(options).save_current_device().ok();
            let mut borrowed = Vec::new();
            // SAFETY: `NativeSession` drops the session before `borrowed`.
            let result = unsafe {
                self.load_model_source(
                    model_source,
                    options,
                    Arc::new(native_options),
                    &mut borrowed,
                )
            };
            match registry.check_load_result(result) {
                Ok(session) => {
                    return Ok(NativeSession {
                        session,
                        _registry: registry,
                        _borrowed: borrowed,
                        profile: ForkSafeMutex::new(profile),
                    });
                }
                Err(error) => {
                    self.call.check_cancellation()?;
                    if Registry::is_registration_race(&error) && race_count < MAX_RACE_RETRIES {
                        race_count += 1;
                    } else {
                        self.providers.skip_failed_provider(error)?;
                    }
                }
            }
        }
    }

    /// Loads `model_source`, and appends to `borrowed` the buffers that the session references.
    ///
    /// # Safety
    /// The contents of `borrowed` must outlive the session.
    unsafe fn load_model_source(
        &self,
        model_source: ModelSource<'_>,
        options: &SessionOptions,
        native_options: Arc<Owned<sys::OrtSessionOptions>>,
        borrowed: &mut Vec<Bytes>,
    ) -> Result<Owned<sys::OrtSession>> {
        let env = self.runtime.as_env_ptr();
        let load_bytes = |bytes: &[u8]| {
            // SAFETY: every argument is valid, and `borrowed` retains `bytes` if the session
            // references them.
            unsafe {
                create!(CreateSessionFromArray(
                    env,
                    bytes.as_ptr().cast(),
                    bytes.len(),
                    native_options.ptr()
                ))
            }
        };
        // SAFETY: every argument is valid, and the path ends in a NUL.
        let load_path = |path: &Path| unsafe {
            create!(CreateSession(env, to_os_path(path).as_ptr(), native_options.ptr()))
        };
        self.call.run_cancellable_load(&native_options, || match model_source {
            ModelSource::File(path) => load_path(path),
            // SAFETY: the options are valid, and create only this session.
            ModelSource::FileWithData(path, files) => unsafe {
                files.copy_weights_during_load(native_options.ptr(), || load_path(path))
            },
            ModelSource::Bytes(bytes, _) if options.config.contains_key(BORROW_BYTES_KEY) => {
                borrowed.push(Bytes::copy_from_slice(bytes));
                load_bytes(&borrowed[0])
            }
            ModelSource::Bytes(bytes, _) => load_bytes(bytes),
            // SAFETY: the options are valid, and create only this session.
            ModelSource::Copied(stripped_model) => unsafe {
                stripped_model.files.copy_weights_during_load(native_options.ptr(), || {
                    load_bytes(&stripped_model.message)
                })
            },
            ModelSource::Borrowed(stripped_model) => {
                borrowed.clone_from(&stripped_model.files.contents);
                // SAFETY: the options are valid, and the contents outlive the session.
                unsafe { stripped_model.files.register_files(native_options.ptr())? };
                load_bytes(&stripped_model.message)
            }
        })
    }
}
