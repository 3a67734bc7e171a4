//! The process-wide ONNX Runtime library.
//!
//! The library is loaded on first use and is never unloaded. [`locate`] lists its candidate paths,
//! and [`download`] downloads it if the caller allows that. Loads are serialized by [`load_lock`];
//! after a successful load, [`Runtime::get`] takes no lock.

pub(crate) mod allocator;
mod cuda_libraries;
mod download;
mod library;
mod load_lock;
mod locate;
pub(crate) mod plugins;
mod settings;
mod shared_allocator;
pub(crate) mod sharing;
pub(crate) mod telemetry;

use std::{
    fmt,
    path::{Path, PathBuf},
};

use dlferry_bridge::{Error, ErrorKind, Result, bail, error};
pub(crate) use library::append_cpu_provider;
pub use library::get_build_info;
use load_lock::LoadLock;
pub use locate::{Origin, PythonPackagePaths, set_python_package_paths};
use once_cell::race::OnceBox;
use ort::{
    AsPointer,
    environment::{Environment, EnvironmentBuilder},
};

use crate::api::sys;

static RUNTIME: OnceBox<Runtime> = OnceBox::new();

/// ONNX Runtime's shared library, version 1.25 or later. A process loads it once, and never unloads
/// it.
///
/// The search order is: the file or directory in `ORT_DYLIB_PATH`; the `onnxruntime` package of the
/// Python on `PATH` or in `DLFERRY_PYTHON`; dlferry's cache; the system's library path; the CPU
/// library that dlferry's Python package bundles.
pub struct Runtime {
    path: PathBuf,
    origin: Origin,
    version: String,
    environment: Environment,
    /// One sentence for each earlier candidate library that failed to load.
    skipped_libraries: String,
    /// Whether dlferry's CPU allocator is registered with `environment`.
    pub(crate) has_pooled_allocator: bool,
}

impl Runtime {
    /// Returns the library, which the first call locates and loads. Nothing is downloaded.
    ///
    /// # Errors
    /// `RuntimeMissing` if no usable library is found, and `Runtime` if its environment cannot be
    /// created or its telemetry cannot be disabled.
    #[inline]
    pub fn get() -> Result<&'static Self> {
        match RUNTIME.get() {
            Some(runtime) => Ok(runtime),
            None => load_runtime_once(Self::find_and_open_library),
        }
    }

    /// Returns the library as [`get`](Self::get) does. If none is found, downloads the pinned
    /// official wheel into the cache with pip, after passing a progress message to `announce`.
    /// Concurrent downloads are serialized by a lock file.
    ///
    /// # Errors
    /// As for [`get`](Self::get). `RuntimeMissing` also if pip fails or `DLFERRY_OFFLINE=1` forbids
    /// the download, and `Io` if the cache is not writable.
    pub fn get_or_fetch(announce: impl FnOnce(&str)) -> Result<&'static Self> {
        load_runtime_once(|| match Self::find_and_open_library() {
            Err(not_found_error)
                if not_found_error.kind() == ErrorKind::RuntimeMissing
                    && settings::get_dylib_path().is_none() =>
            {
                if settings::is_offline() {
                    return Err(not_found_error.context("DLFERRY_OFFLINE forbids a download"));
                }
                Self::open_library(&download::ensure_cached_library(announce)?, Origin::Cache)
            }
            result => result,
        })
    }

    /// Loads the library at `path`, which may also be its directory.
    ///
    /// # Errors
    /// As for [`get`](Self::get), and `InvalidArgument` if another library is already loaded.
    pub fn load(path: impl AsRef<Path>) -> Result<&'static Self> {
        let path = locate::resolve_library_path(path.as_ref());
        let mut is_opened = false;
        let runtime = load_runtime_once(|| {
            let runtime = Self::open_library(&path, Origin::Explicit)?;
            is_opened = true;
            Ok(runtime)
        })?;
        if !is_opened && runtime.path.canonicalize().ok() != path.canonicalize().ok() {
            bail!(
                InvalidArgument,
                "{}: the ONNX Runtime at {} is already loaded",
                path.display(),
                runtime.path.display()
            );
        }
        Ok(runtime)
    }

    /// Returns the path of the library file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the source from which the library was loaded.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Returns the library's version, such as `1.32.0`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Returns the built-in execution providers, followed by those of
    /// [registered](Self::register_provider) plugins that have found a device.
    ///
    /// # Errors
    /// `Runtime` if ONNX Runtime cannot list its providers or devices.
    pub fn providers(&self) -> Result<Vec<String>> {
        let mut providers = library::list_builtin_providers()?;
        for plugin in plugins::list_providers(&self.environment)? {
            if !providers.contains(&plugin) {
                providers.push(plugin);
            }
        }
        Ok(providers)
    }

    /// Loads the plugin `library`, which contains execution providers such as WebGPU or OpenVINO.
    /// Sessions can then use the providers that [`providers`](Self::providers) lists. Their option
    /// `device_id` selects a device.
    ///
    /// `name` is a registration name of your choice, which some plugins use as their provider name.
    /// Registering the same file with the same name again does nothing. The plugin's code runs in
    /// this process, so it must be trusted.
    ///
    /// # Errors
    /// `Io` if `library` does not exist, `Name` if `name` is registered for another file, and
    /// `Runtime` if ONNX Runtime cannot load the plugin.
    pub fn register_provider(&self, name: &str, library: impl AsRef<Path>) -> Result<()> {
        let library = library.as_ref();
        let file_name = library.file_name().unwrap_or_default().to_string_lossy();
        if ["cuda", "tensorrt"].iter().any(|word| file_name.contains(word)) {
            self.load_cuda_libraries();
        }
        plugins::register_plugin(&self.environment, name, library)
    }

    /// Returns `true` if the provider `name` belongs to a plugin.
    pub(crate) fn is_plugin(&self, name: &str) -> Result<bool> {
        Ok(!library::list_builtin_providers()?.iter().any(|built_in| built_in == name))
    }

    /// Loads the CUDA libraries that pip has installed beside ONNX Runtime, or for this
    /// interpreter.
    pub(crate) fn load_cuda_libraries(&self) {
        // A wheel's library is in `site-packages/onnxruntime/capi`.
        let sibling_directory =
            self.path.ancestors().nth(3).map(|packages| packages.join("nvidia"));
        let mut directories: Vec<PathBuf> = sibling_directory.into_iter().collect();
        if let Some(python) = locate::PYTHON_PACKAGE_PATHS.get() {
            directories.extend_from_slice(&python.nvidia);
        }
        cuda_libraries::preload_libraries(&directories);
    }

    /// Resolves `name`, which is case-insensitive and may omit `ExecutionProvider`, to a full
    /// provider name.
    pub(crate) fn resolve_provider_name(&self, name: &str) -> Result<String> {
        let available = self.providers()?;
        let requested_name = name.trim();
        let is_match = |full_name: &&String| {
            requested_name.eq_ignore_ascii_case(full_name)
                || requested_name
                    .eq_ignore_ascii_case(full_name.trim_end_matches("ExecutionProvider"))
        };
        if let Some(full_name) = available.iter().find(is_match) {
            return Ok(full_name.clone());
        }
        let period = if self.skipped_libraries.is_empty() { "" } else { "." };
        bail!(
            Unsupported,
            "the ONNX Runtime at {} has no execution provider {name:?}; \
             the available providers are {}{period}{}",
            self.path.display(),
            available.join(", "),
            self.skipped_libraries
        )
    }

    pub(crate) fn environment(&self) -> &Environment {
        &self.environment
    }

    pub(crate) fn as_env_ptr(&self) -> *const sys::OrtEnv {
        self.environment.ptr()
    }

    /// Uses the `environment` that the program built with ort. ort allows one environment per
    /// process, so a second call can only pass the same environment.
    pub(crate) fn adopt_environment(environment: &Environment) -> Result<&'static Self> {
        load_runtime_once(|| {
            Self::from_environment(Path::new(library::SYSTEM_NAME), Origin::Host, || {
                Ok(environment.clone())
            })
        })
    }

    /// Loads the library in `ORT_DYLIB_PATH`, or else the first candidate that can be opened.
    fn find_and_open_library() -> Result<Self> {
        // A path that the user has set is never skipped silently.
        if let Some(path) = settings::get_dylib_path() {
            return Self::open_library(&locate::resolve_library_path(&path), Origin::Variable)
                .map_err(|error| error.context("ORT_DYLIB_PATH"));
        }
        let mut skipped_libraries = String::new();
        for (origin, get_path) in locate::CANDIDATES {
            let Some(path) = get_path() else { continue };
            match ort::init_from(&path) {
                Ok(builder) => {
                    let runtime = Self::create_environment(builder, &path, origin)?;
                    return Ok(Self { skipped_libraries, ..runtime });
                }
                // Most systems have no such library, so its absence is not reported.
                Err(cause) if origin == Origin::System && !library::is_version_mismatch(&cause) => {
                }
                Err(cause) => {
                    skipped_libraries +=
                        &format!(" Skipped {}.", library::make_load_error(&path, &cause));
                }
            }
        }
        bail!(
            RuntimeMissing,
            "ONNX Runtime was not found. Run `pip install onnxruntime` or `dlferry runtime`, or \
             set ORT_DYLIB_PATH to its shared library.{skipped_libraries}"
        )
    }

    fn open_library(path: &Path, origin: Origin) -> Result<Self> {
        let builder =
            ort::init_from(path).map_err(|cause| library::make_load_error(path, &cause))?;
        Self::create_environment(builder, path, origin)
    }

    /// Creates the environment with `builder`, which ort returned when it loaded the library at
    /// `path`.
    fn create_environment(
        builder: EnvironmentBuilder,
        path: &Path,
        origin: Origin,
    ) -> Result<Self> {
        let builder =
            builder.with_name("dlferry").with_telemetry(telemetry::is_telemetry_enabled());
        let hint = "A program that uses the ort crate directly must pass its Environment to \
                    `interop::use_environment` before dlferry first uses ONNX Runtime";
        Self::from_environment(path, origin, || {
            builder.build().map_err(|cause| error!(Runtime, "could not create the environment of the ONNX Runtime at {path:?}: {cause}. {hint}"))
        })
    }

    fn from_environment(
        requested_path: &Path,
        origin: Origin,
        get_environment: impl FnOnce() -> Result<Environment>,
    ) -> Result<Self> {
        let path = library::get_loaded_path().unwrap_or_else(|| requested_path.into());
        let version = library::read_version(&path);
        telemetry::disable_telemetry(version.as_deref())?;
        let environment = get_environment()?;
        #[allow(unsafe_code)]
        // SAFETY: the environment is valid.
        let has_pooled_allocator =
            unsafe { shared_allocator::register_default_allocator(environment.ptr().cast_mut())? };
        Ok(Self {
            path,
            origin,
            version: version.unwrap_or_else(|| "unknown".into()),
            environment,
            skipped_libraries: String::new(),
            has_pooled_allocator,
        })
    }
}

/// Calls `load` unless a library is already loaded. A failure is not cached.
#[cold]
fn load_runtime_once(load: impl FnOnce() -> Result<Runtime, Error>) -> Result<&'static Runtime> {
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let _lock = LoadLock::acquire()?;
    telemetry::set_default_variable();
    RUNTIME.get_or_try_init(|| load().map(Box::new))
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Runtime({} at {})", self.version, self.path.display())
    }
}
