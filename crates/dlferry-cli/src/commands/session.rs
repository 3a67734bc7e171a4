//! Session flags, and the creation and execution of a session.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use dlferry::{
    ByteSize, LogLevel, Model, OptimizationLevel, Outputs, ReadOptions, Request, Result, Session,
    SessionOptions,
};
use serde_json::json;

use crate::{
    arguments::{inputs::NamedValue, parsers::parse_key_value},
    commands::runtime::load_runtime,
    console::{CommandOutput, print_warnings},
};

#[derive(clap::Args)]
#[group(id = "session")]
pub(crate) struct SessionFlags {
    /// Number of intra-op threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Graph optimization level: none, basic, extended or all [default: all]
    #[arg(long, value_name = "LEVEL")]
    optimize: Option<OptimizationLevel>,
    /// An execution provider, such as cuda; repeat it in order of preference
    #[arg(long = "provider", value_name = "NAME", value_delimiter = ',')]
    providers: Vec<String>,
    /// A plugin library whose execution providers --provider can select; may be repeated
    #[arg(long = "plugin", value_name = "FILE")]
    plugins: Vec<PathBuf>,
    /// An ONNX Runtime session configuration entry, such as session.disable_prepacking=1; may be
    /// repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    config: Vec<(String, String)>,
    /// The directory of the model's external data [default: the model's directory]
    #[arg(long, value_name = "DIR")]
    base_dir: Option<PathBuf>,
    /// Cache the optimized model in DIR, to reduce the startup time of later runs
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// The size limit of the cache, beyond which old entries are deleted [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<ByteSize>,
    /// Minimum severity of the ONNX Runtime log messages to print: verbose, info, warning or error
    #[arg(long, value_name = "LEVEL")]
    log: Option<LogLevel>,
    /// Write per-node timings to FILE, in Chrome trace format
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Save the model that ONNX Runtime has optimized to FILE
    #[arg(long, value_name = "FILE")]
    save_optimized: Option<PathBuf>,
}

impl SessionFlags {
    /// Creates a session for the model at `path`, and prints the session's warnings.
    pub fn open_session(&self, path: &Path) -> Result<Session> {
        self.prepare_load(path)?;
        self.open_prepared_session(path)
    }

    /// Loads ONNX Runtime, and returns the model at `path` if dlferry can parse it.
    pub fn prepare_load(&self, path: &Path) -> Result<Option<Model>> {
        // Open the model first, so that an invalid path or file fails before any runtime download.
        // Skip a pipe, which can be read only once, and `.ort` files, which dlferry cannot parse.
        let is_stream =
            path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
        let is_ort =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ort"));
        let model = (!is_stream && !is_ort).then(|| self.open_model(path)).transpose()?;
        self.load_runtime_and_plugins()?;
        Ok(model)
    }

    /// Creates a session after [`prepare_load`](Self::prepare_load), and prints its warnings.
    pub fn open_prepared_session(&self, path: &Path) -> Result<Session> {
        Session::open(path, &self.to_options())
            .inspect(|session| print_warnings(session.warnings()))
    }

    /// Opens the model at `path`, resolving its external data against `--base-dir`.
    pub fn open_model(&self, path: &Path) -> Result<Model> {
        match &self.base_dir {
            Some(directory) => Model::open_with(path, ReadOptions::new().base_dir(directory)),
            None => Model::open(path),
        }
    }

    /// Creates a session for `model`, and prints the session's warnings.
    pub fn create_session(&self, model: &Model) -> Result<Session> {
        self.load_runtime_and_plugins()?;
        Session::from_model(model, &self.to_options())
            .inspect(|session| print_warnings(session.warnings()))
    }

    /// Writes the profile, if any, and adds the providers and warnings of `session` to `output`.
    pub fn finish_session(&self, session: &Session, output: &mut CommandOutput) -> Result<()> {
        if self.profile.is_some() {
            session.end_profiling()?;
        }
        output.json["providers"] = json!(session.providers());
        output.json["warnings"] = json!(session.warnings());
        Ok(())
    }

    /// Loads ONNX Runtime, and registers each plugin under the stem of its file name.
    fn load_runtime_and_plugins(&self) -> Result<()> {
        let runtime = load_runtime()?;
        for library in &self.plugins {
            let name = library.file_stem().unwrap_or_default().to_string_lossy();
            runtime.register_provider(&name, library)?;
        }
        Ok(())
    }

    fn to_options(&self) -> SessionOptions {
        let level = self.optimize.unwrap_or_default();
        let mut options =
            SessionOptions::new().threads(self.threads.unwrap_or(0)).optimization(level);
        for name in &self.providers {
            options = options.provider(name);
        }
        for (key, value) in &self.config {
            options = options.config(key, value);
        }
        if let Some(directory) = &self.base_dir {
            options = options.base_dir(directory);
        }
        if let Some(directory) = &self.cache {
            options = options.cache(directory);
        }
        if let Some(ByteSize(bytes)) = self.cache_size {
            options = options.cache_size(bytes);
        }
        if let Some(level) = self.log {
            options = options.log(level);
        }
        if let Some(path) = &self.profile {
            options = options.profile(path);
        }
        if let Some(path) = &self.save_optimized {
            options = options.save_optimized(path);
        }
        options
    }
}

pub(super) fn run_session(
    session: &Session,
    inputs: &[NamedValue],
    timeout: Option<Duration>,
) -> Result<Outputs> {
    let mut request =
        Request::new().inputs(inputs.iter().map(|(name, value)| (name.as_str(), value)));
    if let Some(timeout) = timeout {
        request = request.timeout(timeout);
    }
    session.run_with(request)
}
