//! Cargo for other targets and for the oldest Rust, from rustup or else from conda-forge.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::shell::{
    Run, create_conda_environment, get_target_path, make_cargo, make_command, runs_successfully,
};

/// Builds a Cargo command for `triple`, with a target directory that all cross builds share.
pub fn make_cargo_for_target(triple: &str, arguments: &str) -> Result<Command> {
    let mut cargo = make_cargo(&format!("{arguments} --locked --target {triple}"));
    cargo
        .env("CARGO_TARGET_DIR", get_target_path("platforms"))
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    let libraries =
        Path::new(&make_command("rustc", "--print sysroot").read_stdout()?).join("lib/rustlib");
    if libraries.join(triple).exists()
        || runs_successfully("rustup", &format!("target add {triple}"))
    {
        return Ok(cargo);
    }
    let sysroot = create_private_sysroot(&libraries).with_context(|| {
        format!("rustup could not add {triple}, and the conda-forge fallback failed")
    })?;
    cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1").env("RUSTC", sysroot.join("rustc"));
    Ok(cargo)
}

/// Creates a sysroot with conda-forge's standard library sources and a `rustc` wrapper that uses
/// it. conda-forge has prebuilt libraries for other targets only for some versions.
#[cfg(unix)]
fn create_private_sysroot(libraries: &Path) -> Result<PathBuf> {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let version = make_command("rustc", "--version").read_stdout()?;
    let version =
        version.split(' ').nth(1).context("`rustc --version` printed no version number")?;
    let sysroot = get_target_path(&format!("sysroot-{version}"));
    let wrapper = sysroot.join("rustc");
    if !wrapper.exists() {
        create_conda_environment(&format!("--no-deps rust-src={version}"), &sysroot)?;
        let host = make_command("rustc", "--print host-tuple").read_stdout()?;
        symlink(libraries.join(&host), sysroot.join("lib/rustlib").join(&host))?;
        fs::write(&wrapper, "#!/bin/sh\nexec rustc --sysroot \"$(dirname \"$0\")\" \"$@\"\n")?;
        fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755))?;
    }
    Ok(sysroot)
}

#[cfg(not(unix))]
fn create_private_sysroot(_: &Path) -> Result<PathBuf> {
    anyhow::bail!("a private sysroot can be created only on Unix")
}

/// Builds a Cargo command with `arguments` for the workspace's `rust-version`.
pub fn make_oldest_cargo(arguments: &str) -> Result<Command> {
    let version = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");
    let directory = get_target_path(&format!("rust-{version}"));
    let install = format!("toolchain install {version} --profile minimal --no-self-update");
    let rustc: PathBuf = if runs_successfully("rustup", &install) {
        make_command("rustup", &format!("which --toolchain {version} rustc")).read_stdout()?.into()
    } else {
        if !directory.join("bin/cargo").exists() {
            create_conda_environment(&format!("rust={version}"), &directory)?;
        }
        directory.join("bin/rustc")
    };
    let mut cargo = make_command(rustc.with_file_name("cargo"), arguments);
    cargo.env("RUSTC", rustc).env("CARGO_TARGET_DIR", get_target_path("oldest-rust"));
    Ok(cargo)
}
