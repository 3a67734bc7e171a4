//! The options of a session, which are validated only when a model is loaded.

use std::{collections::BTreeMap, path::PathBuf, str::FromStr, time::UNIX_EPOCH};

use dlferry_bridge::{Error, Result, bail};

use crate::{CustomOp, LogLevel};

/// The directory that contains the external data of a model that is loaded from bytes.
pub(crate) const DATA_DIRECTORY_KEY: &str = "session.model_external_initializers_file_folder_path";
pub(crate) const LEVEL_KEY: &str = "session.graph_optimization_level";

/// The extent of ONNX Runtime's graph optimization. Each level includes the previous levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum OptimizationLevel {
    /// No optimization.
    None,
    /// Constant folding, removal of redundant nodes, and simple fusions.
    Basic,
    /// Fusions into ONNX Runtime's own operators, such as attention.
    Extended,
    /// Memory layout optimizations for this processor.
    #[default]
    All,
}

impl FromStr for OptimizationLevel {
    type Err = Error;

    /// Parses `none`, `basic`, `extended` or `all`, case-insensitively. Any other `text` is an
    /// `InvalidArgument` error.
    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "none" => Ok(Self::None),
            "basic" => Ok(Self::Basic),
            "extended" => Ok(Self::Extended),
            "all" => Ok(Self::All),
            _ => bail!(
                InvalidArgument,
                "optimization level must be none, basic, extended or all, got {text:?}"
            ),
        }
    }
}

/// An execution provider's name and options.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Provider {
    pub name: String,
    pub settings: Vec<(String, String)>,
}

/// The options for creating a [`Session`](crate::Session).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SessionOptions {
    pub(crate) threads: usize,
    pub(crate) optimization: OptimizationLevel,
    pub(crate) arena: bool,
    pub(crate) providers: Vec<Provider>,
    pub(crate) config: BTreeMap<String, String>,
    pub(crate) dims: BTreeMap<String, i64>,
    pub(crate) ops: Vec<CustomOp>,
    pub(crate) libraries: Vec<PathBuf>,
    pub(crate) base_dir: Option<PathBuf>,
    pub(crate) cache: Option<PathBuf>,
    pub(crate) cache_size: Option<u64>,
    pub(crate) log: Option<LogLevel>,
    pub(crate) profile: Option<PathBuf>,
    pub(crate) save_optimized: Option<PathBuf>,
}

impl SessionOptions {
    /// Returns the defaults: the CPU provider, one thread per core, and all optimizations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of intra-op threads. With 0, ONNX Runtime uses one thread per core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Sets the graph optimization level, which may change the rounding of results.
    pub fn optimization(self, level: OptimizationLevel) -> Self {
        Self { optimization: level, ..self }
    }

    /// Sets whether CPU memory comes from ONNX Runtime's arena instead of dlferry's allocator. Both
    /// reuse memory, but one small output keeps the whole arena allocated.
    pub fn arena(self, arena: bool) -> Self {
        Self { arena, ..self }
    }

    /// Adds an execution provider, in order of preference. `name` is ONNX Runtime's name, with or
    /// without `ExecutionProvider`, and is case-insensitive. The CPU provider is last unless it is
    /// listed.
    ///
    /// A provider that is unavailable or fails is skipped with a
    /// [warning](crate::Session::warnings), if another listed provider remains.
    pub fn provider(self, name: &str) -> Self {
        self.provider_with(name, [("", ""); 0])
    }

    /// Adds a provider as [`provider`](Self::provider) does, with its `options`, such as
    /// `device_id`.
    pub fn provider_with(
        mut self,
        name: &str,
        options: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let settings = options.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        self.providers.push(Provider { name: name.into(), settings });
        self
    }

    /// Sets a session configuration key of ONNX Runtime, such as `session.disable_prepacking`. The
    /// values `true` and `false` are converted to `1` and `0`.
    ///
    /// A key with a dedicated option, such as `session.intra_op_num_threads`, sets that option and
    /// is validated like it. Such a key does not replace a path that is already set.
    pub fn config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let (key, mut value) = (key.into(), value.into());
        // ONNX Runtime would silently treat both `true` and `false` as disabled.
        for (word, digit) in [("true", "1"), ("false", "0")] {
            if value.eq_ignore_ascii_case(word) {
                value = digit.into();
            }
        }
        if self.set_option_by_key(&key, &value).is_some() {
            self.config.remove(&key);
        } else {
            self.config.insert(key, value);
        }
        self
    }

    /// Sets the option that corresponds to `key`. Returns `None` if there is none, or if `value` is
    /// invalid.
    fn set_option_by_key(&mut self, key: &str, value: &str) -> Option<()> {
        use {LogLevel::*, OptimizationLevel as Level};
        let set_path = |option: &mut Option<PathBuf>, path: &str| {
            if option.is_none() && !value.is_empty() {
                *option = Some(path.into());
            }
        };
        match key {
            "session.intra_op_num_threads" => self.threads = value.trim().parse().ok()?,
            "session.enable_cpu_mem_arena" => self.arena = value.parse::<u8>().ok()? != 0,
            "session.log_severity_level" => {
                let levels = [Some(Verbose), Some(Info), Some(Warning), Some(Error), None];
                self.log = *levels.get(value.parse::<usize>().ok()?)?;
            }
            LEVEL_KEY => {
                self.optimization = match value.to_ascii_lowercase().trim_start_matches("ort_") {
                    "disable_all" => Level::None,
                    "enable_basic" => Level::Basic,
                    "enable_extended" => Level::Extended,
                    "enable_layout" | "enable_all" => Level::All,
                    _ => return None,
                }
            }
            DATA_DIRECTORY_KEY => set_path(&mut self.base_dir, value),
            "session.optimized_model_filepath" => set_path(&mut self.save_optimized, value),
            "session.enable_profiling" if value == "0" => {}
            // `value` is a file name prefix, to which ONNX Runtime would also append a timestamp.
            "session.enable_profiling" => {
                let milliseconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
                set_path(&mut self.profile, &format!("{value}_{milliseconds}.json"));
            }
            _ => return None,
        }
        Some(())
    }

    /// Fixes each dynamic input dimension with the name or denotation `name` to `size`, which lets
    /// ONNX Runtime optimize for that size.
    pub fn dim(mut self, name: impl Into<String>, size: i64) -> Self {
        self.dims.insert(name.into(), size);
        self
    }

    /// Adds a custom operator. Several operators may share a name, for different versions or
    /// dtypes.
    pub fn op(mut self, op: CustomOp) -> Self {
        self.ops.push(op);
        self
    }

    /// Adds the operators of a shared library that exports `RegisterCustomOps`. The library's code
    /// runs in this process, so it must be trusted.
    pub fn op_library(mut self, path: impl Into<PathBuf>) -> Self {
        self.libraries.push(path.into());
        self
    }

    /// Sets the directory of the model's external data. The default is the model file's directory.
    /// [`Session::from_bytes`](crate::Session::from_bytes) requires it for a model with external
    /// data.
    pub fn base_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { base_dir: Some(directory.into()), ..self }
    }

    /// Sets a directory in which to cache the optimized and prepacked model. Later sessions map the
    /// entry, so they start faster and share its memory. Any number of processes may use the
    /// directory concurrently.
    ///
    /// An entry is keyed by the model's content, so it is never stale. If the directory is
    /// unusable, the session loads without the cache and has a [warning](crate::Session::warnings).
    pub fn cache(self, directory: impl Into<PathBuf>) -> Self {
        Self { cache: Some(directory.into()), ..self }
    }

    /// Sets the size limit of the [cache](Self::cache) in bytes, 10 GiB by default. Writing an
    /// entry deletes the entries for earlier versions of its model file, and then the least
    /// recently used entries until the rest fit. The new entry is never deleted.
    pub fn cache_size(self, bytes: u64) -> Self {
        Self { cache_size: Some(bytes), ..self }
    }

    /// Prints ONNX Runtime's messages of this level and above on standard error.
    pub fn log(self, level: LogLevel) -> Self {
        Self { log: Some(level), ..self }
    }

    /// Enables profiling of each node of each run. The profile is written to `path` in Chrome's
    /// trace format by [`end_profiling`](crate::Session::end_profiling), or when the session is
    /// dropped.
    pub fn profile(self, path: impl Into<PathBuf>) -> Self {
        Self { profile: Some(path.into()), ..self }
    }

    /// Saves the optimized model to `path`, in the ORT format if `path` ends in `.ort`. At
    /// [`OptimizationLevel::All`] the result is specific to this type of processor.
    pub fn save_optimized(self, path: impl Into<PathBuf>) -> Self {
        Self { save_optimized: Some(path.into()), ..self }
    }

    /// Returns the first configuration key that starts with one of `prefixes`.
    pub(crate) fn find_config_key(&self, prefixes: &[&str]) -> Option<&String> {
        self.config.keys().find(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)))
    }
}
