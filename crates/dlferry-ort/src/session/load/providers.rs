//! Selects the available execution providers, and appends them to a session's options.
//!
//! A provider can fail in three ways: it is unavailable, it rejects its options, or the load fails
//! with it. In each case it is removed from the list with a warning, if another provider remains.
#![allow(unsafe_code)]

use dlferry_bridge::{Error, Result};

use super::stream;
use crate::{
    Runtime, SessionOptions,
    api::{KeyValueArrays, Owned, call, create, sys, to_c_string},
    device::ProviderInfo,
    runtime::{self, plugins},
    session::options::Provider,
};

pub(super) const CPU: &str = "CPUExecutionProvider";
const GRAPH_CAPTURE_KEYS: [&str; 3] =
    ["enable_cuda_graph", "trt_cuda_graph_enable", "enableGraphCapture"];

/// The remaining candidate providers, with their full names and in order of preference.
#[derive(Clone)]
pub(super) struct Providers {
    pub listed: Vec<Provider>,
    /// One warning for each provider that was skipped.
    pub warnings: Vec<String>,
}

impl Providers {
    /// Selects the providers of `requested` that `runtime` has. Fails if none of them is available.
    pub fn from_requested(requested: &[Provider], runtime: &Runtime) -> Result<Self> {
        let mut listed: Vec<Provider> = Vec::new();
        let mut missing = Vec::new();
        for provider in requested {
            match runtime.resolve_provider_name(&provider.name) {
                Ok(name) if listed.iter().any(|earlier| earlier.name == name) => {}
                Ok(name) => {
                    let settings = stream::normalize_settings(&provider.settings)
                        .map_err(|error| error.context(&name))?;
                    listed.push(Provider { name, settings });
                }
                Err(error) => missing.push(error),
            }
        }
        if listed.is_empty() && !missing.is_empty() {
            return Err(missing.swap_remove(0));
        }
        Ok(Self { listed, warnings: missing.iter().map(format_skip_warning).collect() })
    }

    pub fn are_cpu_only(&self) -> bool {
        self.listed.iter().all(|provider| provider.name == CPU)
    }

    /// Returns the provider names, in the order in which ONNX Runtime assigns nodes to them.
    pub fn get_names(&self) -> Vec<String> {
        let mut names: Vec<String> =
            self.listed.iter().map(|provider| provider.name.clone()).collect();
        if !names.iter().any(|name| name == CPU) {
            names.push(CPU.into());
        }
        names
    }

    pub fn get_info(&self, options: &SessionOptions) -> ProviderInfo {
        // TensorRT RTX has a graph capture option like CUDA's, but handles changed addresses
        // itself.
        let settings =
            self.listed.iter().filter(|provider| !provider.name.starts_with("NvTensorRT"));
        let settings =
            settings.flat_map(|provider| &provider.settings).map(|(key, value)| (key, value));
        let captures_graph = settings.chain(&options.config).any(|(key, value)| {
            GRAPH_CAPTURE_KEYS.iter().any(|suffix| key.ends_with(suffix))
                && (value == "1" || value.eq_ignore_ascii_case("true"))
        });
        let cuda_provider = self.listed.iter().find(|provider| needs_cuda(&provider.name));
        ProviderInfo {
            stream: self.get_stream(),
            uses_cuda: cuda_provider.is_some(),
            cuda_ordinal: cuda_provider
                .and_then(|provider| plugins::get_device_id(&provider.settings).trim().parse().ok())
                .unwrap_or(0),
            uses_webgpu: self.listed.iter().any(|provider| provider.name.starts_with("WebGpu")),
            captures_graph: captures_graph && !self.are_cpu_only(),
        }
    }

    /// Returns the caller's stream, if every provider except the CPU provider has that same stream.
    fn get_stream(&self) -> Option<usize> {
        let device_providers = self.listed.iter().filter(|provider| provider.name != CPU);
        let mut streams = device_providers.map(|provider| stream::get_stream(&provider.settings));
        let first = streams.next()?;
        if streams.all(|other| other == first) { first } else { None }
    }

    /// Appends the providers to `options`, and skips those that fail.
    pub fn append_providers(
        &mut self,
        options: &Owned<sys::OrtSessionOptions>,
        uses_arena: bool,
        runtime: &Runtime,
    ) -> Result<()> {
        let mut index = 0;
        while let Some(Provider { name, settings }) = self.listed.get(index) {
            let result = match &**name {
                // ONNX Runtime implicitly appends the CPU provider last.
                CPU if index + 1 == self.listed.len() => Ok(()),
                // SAFETY: the options are valid, and the path is the loaded library's.
                CPU => unsafe {
                    runtime::append_cpu_provider(runtime.path(), options.ptr(), uses_arena)
                },
                _ => append_provider(options, name, settings, runtime),
            };
            match result {
                Ok(()) => index += 1,
                Err(error) if self.listed.len() > 1 => self.skip_provider(index, error),
                Err(error) => return Err(error.context(name)),
            }
        }
        Ok(())
    }

    /// Skips the first non-CPU provider after a failed load, since its device may be missing.
    /// Returns `error` if there is no such provider, or if no other provider would remain.
    pub fn skip_failed_provider(&mut self, error: Error) -> Result<()> {
        match self.listed.iter().position(|provider| provider.name != CPU) {
            Some(index) if self.listed.len() > 1 => {
                self.skip_provider(index, error);
                Ok(())
            }
            _ => Err(error),
        }
    }

    fn skip_provider(&mut self, index: usize, error: Error) {
        let provider = self.listed.remove(index);
        self.warnings.push(format_skip_warning(&error.context(provider.name)));
    }
}

fn needs_cuda(provider: &str) -> bool {
    ["CUDA", "Tensorrt", "NvTensorRT"].iter().any(|prefix| provider.starts_with(prefix))
}

fn format_skip_warning(error: &Error) -> String {
    format!("an execution provider was skipped: {error}")
}

fn append_provider(
    options: &Owned<sys::OrtSessionOptions>,
    name: &str,
    settings: &[(String, String)],
    runtime: &Runtime,
) -> Result<()> {
    if needs_cuda(name) {
        runtime.load_cuda_libraries();
    }
    if runtime.is_plugin(name)? {
        return plugins::append_plugin_provider(runtime.environment(), options, name, settings);
    }
    let settings = KeyValueArrays::new(settings)?;
    let (keys, values, len) = settings.as_raw_parts();
    // SAFETY: `keys` and `values` each contain `len` C strings, which outlive the calls.
    unsafe {
        match name {
            "CUDAExecutionProvider" => {
                let cuda = create!(CreateCUDAProviderOptions())?;
                call!(UpdateCUDAProviderOptions(cuda.ptr(), keys, values, len))?;
                call!(SessionOptionsAppendExecutionProvider_CUDA_V2(options.ptr(), cuda.ptr()))
            }
            "TensorrtExecutionProvider" => {
                let tensorrt = create!(CreateTensorRTProviderOptions())?;
                call!(UpdateTensorRTProviderOptions(tensorrt.ptr(), keys, values, len))?;
                call!(SessionOptionsAppendExecutionProvider_TensorRT_V2(
                    options.ptr(),
                    tensorrt.ptr()
                ))
            }
            _ => call!(SessionOptionsAppendExecutionProvider(
                options.ptr(),
                to_c_string(name)?.as_ptr(),
                keys,
                values,
                len
            )),
        }
    }
}
