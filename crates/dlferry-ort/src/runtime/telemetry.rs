//! Disables ONNX Runtime's telemetry, unless the user has enabled it.
//!
//! Only `ORT_DISABLE_TELEMETRY` disables all telemetry on every version. Except on Windows, setting
//! a variable is sound only while the process has one thread, so a constructor sets it before
//! `main`. If dlferry is opened after other threads have started, the C API is the fallback.
#![allow(unsafe_code)]

use std::{env, hint::black_box, ptr};

use dlferry_bridge::{Result, bail};

use crate::api::call;

const VARIABLE: &str = "ORT_DISABLE_TELEMETRY";

/// The versions that have telemetry, and whose C API cannot suppress it outside Windows.
const VARIABLE_ONLY_VERSIONS: [&str; 2] = ["1.29.", "1.30."];

#[used]
#[cfg_attr(windows, unsafe(link_section = ".CRT$XCU"))]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func,mod_init_funcs"))]
#[cfg_attr(not(any(windows, target_vendor = "apple", miri)), unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: extern "C" fn() = set_default_variable;

/// Returns whether the variable enables telemetry, or `None` if it is unset or is not a boolean.
fn read_setting() -> Option<bool> {
    match &*env::var(VARIABLE).ok()?.trim_ascii().to_ascii_lowercase() {
        "1" | "true" | "yes" | "on" | "y" => Some(false),
        "0" | "false" | "no" | "off" | "n" => Some(true),
        _ => None,
    }
}

/// Returns `true` if the user has enabled telemetry.
pub fn is_telemetry_enabled() -> bool {
    read_setting() == Some(true)
}

/// Sets the variable, if it has no valid value and setting it is sound.
pub(super) extern "C" fn set_default_variable() {
    // This reference makes the linker retain the constructor when it links a static library.
    black_box(&CONSTRUCTOR);
    if read_setting().is_none()
        && (cfg!(windows) || num_threads::is_single_threaded() == Some(true))
    {
        // SAFETY: no other thread can read the environment, or Windows locks it.
        unsafe { env::set_var(VARIABLE, "1") };
    }
}

/// Disables the telemetry events of the loaded library, or fails if `version` does not support
/// that. Call this before creating the environment, which logs the first event.
pub(super) fn disable_telemetry(version: Option<&str>) -> Result<()> {
    let needs_variable = !cfg!(windows)
        && version.is_none_or(|version| {
            VARIABLE_ONLY_VERSIONS.iter().any(|prefix| version.starts_with(prefix))
        });
    match read_setting() {
        Some(true) => Ok(()),
        None if needs_variable => bail!(
            Runtime,
            "ONNX Runtime {} sends telemetry unless {VARIABLE}=1, and dlferry cannot set that in a \
             process with several threads. Set it before the program starts, or to 0 to allow telemetry",
            version.unwrap_or("of unknown version")
        ),
        // SAFETY: the library is loaded, and the function ignores its argument.
        _ => unsafe { call!(DisableTelemetryEvents(ptr::null())) },
    }
}
