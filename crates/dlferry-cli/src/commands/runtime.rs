//! `dlferry runtime`.

use dlferry::{Origin, Result, Runtime};
use dlferry_ort::internal::is_telemetry_enabled;
use serde_json::json;

use crate::{
    console::{CommandOutput, print_diagnostic},
    format::format_table,
};

/// Loads ONNX Runtime, downloading it if none is installed.
pub(crate) fn load_runtime() -> Result<&'static Runtime> {
    Runtime::get_or_fetch(|message| print_diagnostic("note", message))
}

pub(crate) fn run_command() -> Result<CommandOutput> {
    let runtime = load_runtime()?;
    let version = runtime.version();
    let path = runtime.path().display().to_string();
    let providers = runtime.providers()?;
    let origin = match runtime.origin() {
        Origin::Variable => "variable",
        Origin::Python => "python",
        Origin::Cache => "cache",
        Origin::System => "system",
        Origin::Bundled => "bundled",
        _ => "explicit",
    };
    let telemetry_off = !is_telemetry_enabled();
    let mut lines = vec![format!("ONNX Runtime {version}")];
    lines.extend(format_table([
        ["library".into(), path.clone()],
        ["found in".into(), runtime.origin().to_string()],
        ["providers".into(), providers.join(", ")],
        [
            "telemetry".into(),
            if telemetry_off { "off" } else { "on (set by ORT_DISABLE_TELEMETRY)" }.into(),
        ],
    ]));
    let json = json!({
        "version": version,
        "path": path,
        "origin": origin,
        "providers": providers,
        "telemetry_off": telemetry_off,
    });
    Ok(CommandOutput::new(lines, json))
}
