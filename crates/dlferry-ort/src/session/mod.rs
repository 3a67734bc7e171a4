//! A loaded model, and the public methods that run it.
//!
//! [`load`] creates the `OrtSession` and [`run`] runs it. Clones of a [`Session`], and tensors in
//! its providers' memory, share one `SharedState`, which releases the `OrtSession` when the last of
//! them is dropped.
#![allow(unsafe_code)]

pub(crate) mod aliasing;
pub(crate) mod load;
pub(crate) mod logging;
pub(crate) mod metadata;
pub(crate) mod options;
pub(crate) mod profile;
mod run_async;
pub(crate) mod signature;
pub(crate) mod zip_map;

use std::{
    fmt,
    mem::ManuallyDrop,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use dlferry_bridge::{
    DType, Device, Result, Tensor, ValueInfo, error,
    internal::{PoolHandle, Process},
};
use dlferry_codec::Model;
use ort::AsPointer;

use self::{
    load::{LoadedSession, NativeSession},
    signature::Signature,
    zip_map::ZipMap,
};
use crate::{
    Input, ModelMetadata, Outputs, Request, SessionOptions,
    api::{Owned, get, sys},
    cancellation::CallScope,
    device::{KeepAlive, SessionDevices, allocate::SessionRef},
    run,
    runtime::allocator::TrimGuard,
};

/// A model that ONNX Runtime has loaded. Clones share it, and any number of threads may run it
/// concurrently.
#[derive(Clone)]
pub struct Session {
    shared: Arc<SharedState>,
    signature: Arc<Signature>,
    /// Whether the memory pool retains a run's memory for the next run.
    retains_memory: bool,
}

/// The state that clones share. `handle` and `devices` are dropped manually, because `drop` must
/// sometimes leak them.
struct SharedState {
    handle: ManuallyDrop<Handle>,
    providers: Vec<String>,
    warnings: Vec<String>,
    devices: ManuallyDrop<SessionDevices>,
    pool_handle: PoolHandle,
    process: Process,
}

/// A valid `OrtSession`, by the kind of its owner.
pub(crate) enum Handle {
    Native(NativeSession),
    /// An ort session, whose runs are serialized because ort's custom operators take `&mut self`.
    Adopted(ort::session::Session, Mutex<()>),
    /// A session that the program owns and releases.
    Borrowed(ManuallyDrop<Owned<sys::OrtSession>>),
}

impl Handle {
    fn ptr(&self) -> *mut sys::OrtSession {
        match self {
            Self::Native(session) => session.ptr(),
            Self::Adopted(session, _) => session.ptr().cast_mut(),
            Self::Borrowed(session) => session.ptr(),
        }
    }
}

impl Session {
    /// Loads the model at `path`, with its external data. The session copies the weights, so the
    /// files may be overwritten afterwards.
    ///
    /// # Errors
    /// `Io` if a file cannot be read, `Malformed` or `WrongFormat` if it is not a valid model,
    /// `ExternalData` for invalid external data, `InvalidArgument` for invalid `options`,
    /// `Unsupported` if no requested provider is available, `RuntimeMissing` if ONNX Runtime is not
    /// found, and `Runtime` if it rejects the model. A custom operator's error retains its kind.
    pub fn open(path: impl AsRef<Path>, options: &SessionOptions) -> Result<Self> {
        Self::from_loader(|| load::load_file(path.as_ref(), options))
    }

    /// Loads the serialized `model`, which may be dropped afterwards. A model with external data
    /// requires [`SessionOptions::base_dir`].
    ///
    /// # Errors
    /// As for [`open`](Self::open), except that a corrupt `model` is an error of kind `Runtime`.
    pub fn from_bytes(model: &[u8], options: &SessionOptions) -> Result<Self> {
        Self::from_loader(|| load::load_bytes(model, options))
    }

    /// Loads `model` with its current edits, at any size. The session copies the weights that are
    /// in files. It borrows the in-memory tensors of `model`, and keeps them alive, if they are at
    /// least half of the weights' bytes. Otherwise the session also copies those tensors.
    ///
    /// ONNX Runtime still copies a weight that it prepacks, that is misaligned or that belongs to a
    /// subgraph. Before version 1.31 it copies all weights.
    ///
    /// ```
    /// use dlferry::{Model, Session, SessionOptions, Tensor};
    ///
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
    /// let mut model = Model::open(path)?;
    /// model.replace("bias", &Tensor::from_vec(vec![100.0f32, 100.0], &[2])?.into())?;
    /// let session = Session::from_model(&model, &SessionOptions::new())?;
    /// let outputs = session.run([("x", Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[1, 3])?)])?;
    /// assert_eq!(outputs.tensor("y")?.as_slice::<f32>()?, [114.0, 96.0]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`open`](Self::open), and `Limit` if the model exceeds 2 GiB without its weights.
    pub fn from_model(model: &Model, options: &SessionOptions) -> Result<Self> {
        Self::from_loader(|| load::load_model(model, options))
    }

    fn from_loader(load: impl FnOnce() -> Result<LoadedSession>) -> Result<Self> {
        let pool_handle = PoolHandle::new();
        let LoadedSession { session, aliasing, zip_maps, providers, provider_info, warnings } = {
            // A tuple drops its fields in order, so the pool releases its memory before the heap is
            // trimmed.
            let _loading = (pool_handle.start_single_run(), TrimGuard::new());
            load()?
        };
        for warning in &warnings {
            log::warn!("{warning}");
        }
        // SAFETY: the session is valid.
        let signature = unsafe { Signature::from_session(session.ptr())? };
        let signature = signature.with_aliasing(&aliasing).with_zip_maps(zip_maps);
        let handle = ManuallyDrop::new(Handle::Native(session));
        let devices = ManuallyDrop::new(SessionDevices::new(provider_info));
        let process = Process::current();
        Ok(Self::new(
            SharedState { handle, providers, warnings, devices, pool_handle, process },
            signature,
        ))
    }

    /// Wraps a session that dlferry did not load.
    pub(crate) fn from_handle(handle: Handle) -> Result<Self> {
        // SAFETY: the session is valid.
        let signature = unsafe { Signature::from_session(handle.ptr())? };
        let shared = SharedState {
            handle: ManuallyDrop::new(handle),
            providers: Vec::new(),
            warnings: Vec::new(),
            devices: ManuallyDrop::default(),
            pool_handle: PoolHandle::new(),
            process: Process::current(),
        };
        Ok(Self::new(shared, signature))
    }

    fn new(shared: SharedState, signature: Signature) -> Self {
        Self { shared: Arc::new(shared), signature: Arc::new(signature), retains_memory: true }
    }

    pub(crate) fn without_memory_retention(self) -> Self {
        Self { retains_memory: false, ..self }
    }

    /// Returns the inputs, in the graph's order. An overridable initializer is not listed.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.signature.inputs.infos[..self.signature.graph_input_count]
    }

    /// Returns the initializers that are also graph inputs, which a run may override by name.
    pub fn overridable_initializers(&self) -> &[ValueInfo] {
        &self.signature.inputs.infos[self.signature.graph_input_count..]
    }

    /// Returns the outputs, in the graph's order.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.signature.outputs.infos
    }

    /// Returns the model's producer, description and custom metadata.
    ///
    /// # Errors
    /// `Runtime` if ONNX Runtime cannot read the metadata.
    pub fn metadata(&self) -> Result<ModelMetadata> {
        // SAFETY: the session is valid.
        unsafe { ModelMetadata::from_session(self.ptr()) }
    }

    /// Returns the execution providers in use, in order of preference. The list is empty for an
    /// [adopted](crate::interop::adopt) session, since ONNX Runtime does not report them.
    pub fn providers(&self) -> &[String] {
        &self.shared.providers
    }

    /// Returns the CUDA stream that every non-CPU provider received as `user_compute_stream`, if
    /// there is one. Work that writes an input must be enqueued on this stream, or on a stream that
    /// it waits for. The stream must outlive the session and its outputs.
    #[doc(hidden)]
    pub fn stream(&self) -> Option<usize> {
        self.shared.devices.stream()
    }

    /// Returns the warnings from the load: a skipped provider, an unused cache, or disabled
    /// optimization. Each is also sent to the `log` crate.
    pub fn warnings(&self) -> &[String] {
        &self.shared.warnings
    }

    /// Stops [profiling](SessionOptions::profile), writes the file and returns its path.
    ///
    /// # Errors
    /// `InvalidArgument` if the session is not profiling, `Io` if the file cannot be written, and
    /// `Runtime` if ONNX Runtime writes no profile.
    pub fn end_profiling(&self) -> Result<PathBuf> {
        let profile_path = match &*self.shared.handle {
            Handle::Native(session) if self.shared.process.is_current() => {
                session.end_profiling()?
            }
            _ => None,
        };
        profile_path.ok_or_else(|| error!(InvalidArgument, "the session is not profiling: `profile` was not set in this process, or profiling has ended"))
    }

    /// Runs the model on named inputs, and returns every output.
    ///
    /// An output that aliases an input is copied.
    ///
    /// # Errors
    /// `Name` for an unknown, duplicate or missing input; `DType`, `Shape` or `Device` for an input
    /// that does not match the model or its providers; and `Runtime` if a node fails. A custom
    /// operator's error retains its kind.
    pub fn run<'a, I: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, I)>,
    ) -> Result<Outputs> {
        self.run_with(Request::new().inputs(inputs))
    }

    /// Runs the model as [`run`](Self::run) does, on the entries of a borrowed map.
    ///
    /// ```
    /// use std::collections::HashMap;
    ///
    /// use dlferry::{Session, SessionOptions, Tensor};
    ///
    /// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
    /// let session = Session::open(model, &SessionOptions::new())?;
    /// let mut feeds = HashMap::new();
    /// feeds.insert("x".to_string(), Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[1, 3])?);
    /// assert_eq!(session.run_map(&feeds)?.tensor("y")?.as_slice::<f32>()?, [14.5, 0.0]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn run_map<'a, N: AsRef<str> + ?Sized + 'a, I: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (&'a N, I)>,
    ) -> Result<Outputs> {
        self.run_with(Request::new().input_map(inputs))
    }

    /// Runs `request`, which may select outputs, output buffers, an output device, a copy policy, a
    /// timeout and cancel tokens.
    ///
    /// A device tensor is used in place, on its device. The run first waits for the device's
    /// pending work, or only for the [caller's stream](Self::stream) if there is one.
    ///
    /// # Errors
    /// As for [`run`](Self::run), and `CopyRequired` if the copy policy forbids a required copy,
    /// `InvalidArgument` if a buffer overlaps an input or another buffer, `TimedOut` and
    /// `Cancelled`.
    pub fn run_with(&self, mut request: Request<'_>) -> Result<Outputs> {
        let run_lock = match &*self.shared.handle {
            Handle::Native(_) | Handle::Borrowed(_) => None,
            Handle::Adopted(_, lock) => Some(lock),
        };
        let pool_handle = &self.shared.pool_handle;
        // SAFETY: the session is valid.
        let shrinks_pool = !request.config.is_empty()
            && unsafe { run::config::take_pool_shrinkage(self.ptr(), &mut request.config)? };
        if shrinks_pool {
            pool_handle.release_reservation();
        }
        let _run = if self.retains_memory && !shrinks_pool {
            pool_handle.start_run()
        } else {
            pool_handle.start_single_run()
        };
        // SAFETY: `Run` is thread-safe, and the signature and the lock belong to this session.
        self.with_session_ref(|session| unsafe {
            run::run_request(session, &self.signature, run_lock, &mut request)
        })
    }

    /// Allocates a tensor with this session's allocator for `device`, such as a GPU or pinned host
    /// memory. Host memory is zeroed, and device memory is uninitialized until a run writes it.
    ///
    /// # Errors
    /// `Shape` for an invalid `shape`, `Device` if the session has no provider for `device`, and
    /// `OutOfMemory`.
    pub fn allocate(&self, dtype: DType, shape: &[i64], device: Device) -> Result<Tensor> {
        // SAFETY: every field of `session` belongs to this valid session.
        self.with_session_ref(|session| unsafe { session.allocate_tensor(dtype, shape, device) })
    }

    #[inline]
    fn with_session_ref<T>(&self, callback: impl FnOnce(SessionRef<'_>) -> T) -> T {
        let keep_alive = &|| self.shared.clone() as KeepAlive;
        callback(SessionRef { ptr: self.ptr(), devices: &self.shared.devices, keep_alive })
    }

    fn ptr(&self) -> *mut sys::OrtSession {
        self.shared.handle.ptr()
    }
}

/// Returns the time at which `session` started profiling, in nanoseconds.
pub fn get_profiling_start_time(session: &Session) -> Result<u64> {
    // SAFETY: the session is valid.
    unsafe { get!(SessionGetProfilingStartTimeNs(session.ptr())) }
}

/// Returns the ZipMap that dlferry computes for the output `name` of `session`, if there is one.
#[inline]
pub fn get_zip_map<'a>(session: &'a Session, name: &str) -> Option<&'a ZipMap> {
    let Signature { zip_maps, outputs, .. } = &*session.signature;
    if zip_maps.is_empty() { None } else { zip_maps.get(&outputs.find_index(name)?) }
}

/// Copies `output`, which a run of `session` has just returned, on the same device.
pub fn copy_output(session: &Session, output: &Tensor) -> Result<Tensor> {
    if output.device() == Device::CPU {
        return output.deep_copy();
    }
    // SAFETY: every field of the `SessionRef` belongs to this valid session.
    let copy = session.with_session_ref(|session| unsafe { session.copy_tensor(output) });
    // Every session accepts a pinned input, but only a session with its provider can allocate
    // pinned memory.
    if copy.is_err() && output.device().is_host() { output.deep_copy() } else { copy }
}

impl Drop for SharedState {
    /// Releases the session, or leaks it in a forked child and during process exit. A release joins
    /// the session's threads, which a child does not have, and uses static objects that exit
    /// destroys.
    fn drop(&mut self) {
        if self.process.is_current()
            && let Ok(_call) = CallScope::enter()
        {
            // SAFETY: neither field is used again, and the session's memory is freed before the
            // session.
            unsafe {
                ManuallyDrop::drop(&mut self.devices);
                ManuallyDrop::drop(&mut self.handle);
            }
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish()
    }
}
