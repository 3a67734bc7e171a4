//! The key of a cache entry: a digest of everything that the optimized model depends on.

use std::env::consts;

use dlferry_bridge::Result;
use dlferry_codec::internal::map_file;

use super::digest::compute_digest;
use crate::{Runtime, SessionOptions, runtime, session::load::stripped_model::StrippedModel};

pub(super) fn compute_key(stripped_model: &StrippedModel, settings_digest: &str) -> String {
    let mut parts = vec![settings_digest.as_bytes(), &stripped_model.message];
    parts.extend(stripped_model.files.contents.iter().map(|bytes| &**bytes));
    compute_digest(&parts)
}

/// Returns a digest of every part of the key except the model.
pub(super) fn hash_settings(options: &SessionOptions, runtime: &Runtime) -> Result<String> {
    let ops: Vec<String> =
        options.ops.iter().map(|op| op.format_declaration()).collect::<Result<_>>()?;
    let libraries: Vec<_> =
        options.libraries.iter().map(|path| map_file(path)).collect::<Result<_>>()?;
    let settings = format!(
        "{:?}",
        (
            env!("CARGO_PKG_VERSION"),
            (runtime.version(), runtime::get_build_info(), runtime.providers()?),
            &options.dims,
            (consts::OS, consts::ARCH, get_processor_features()),
            (options.optimization, options.threads, &options.config, ops, libraries.len()),
        )
    );
    let mut parts = vec![settings.as_bytes()];
    parts.extend(libraries.iter().map(|bytes| &**bytes));
    Ok(compute_digest(&parts))
}

/// Returns the CPU's vendor, model and instruction sets, by which ONNX Runtime selects kernels and
/// layouts.
#[cfg(target_arch = "x86_64")]
fn get_processor_features() -> impl std::fmt::Debug {
    #[allow(unsafe_code, unused_unsafe, reason = "the call is safe only from Rust 1.94 on")]
    // SAFETY: every x86-64 processor has the instruction.
    let read_cpuid = |leaf, subleaf| unsafe { std::arch::x86_64::__cpuid_count(leaf, subleaf) };
    let (vendor, basic) = (read_cpuid(0, 0), read_cpuid(1, 0));
    let extended = (vendor.eax >= 7).then(|| [read_cpuid(7, 0), read_cpuid(7, 1)]);
    // The operating system may not enable registers that the processor has.
    let usable = [is_x86_feature_detected!("avx"), is_x86_feature_detected!("avx512f")];
    // `basic.ebx` is omitted, because it identifies the core that executed the instruction.
    (vendor, [basic.eax, basic.ecx, basic.edx], extended, usable)
}

#[cfg(all(not(target_arch = "x86_64"), target_os = "linux"))]
fn get_processor_features() -> impl std::fmt::Debug {
    #[allow(unsafe_code)]
    // SAFETY: the call has no precondition.
    [libc::AT_HWCAP, libc::AT_HWCAP2].map(|kind| unsafe { libc::getauxval(kind) })
}

#[cfg(all(target_arch = "aarch64", not(target_os = "linux")))]
fn get_processor_features() -> impl std::fmt::Debug {
    use std::arch::is_aarch64_feature_detected as has;
    [has!("fp16"), has!("bf16"), has!("dotprod"), has!("i8mm"), has!("sve"), has!("sve2")]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64", target_os = "linux")))]
fn get_processor_features() -> impl std::fmt::Debug {}
