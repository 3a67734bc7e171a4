//! Copies ONNX Runtime's CPU library and license to the directory that maturin adds to the wheel.
//!
//! The package cannot depend on `onnxruntime`: it installs the same files as `onnxruntime-gpu`, so
//! installing one breaks the other. It is therefore only a build requirement, and its library is
//! bundled for environments that have neither.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

/// Prints the files to bundle, one per line, without importing the package.
const LIST_FILES: &str = "\
import re, sys
from importlib.metadata import files
pattern = r'LICENSE|ThirdPartyNotices\\.txt|onnxruntime\\.dll|libonnxruntime\\.(so\\..*|.*dylib)'
for file in files('onnxruntime'):
    if file.parts[0] == 'onnxruntime' and re.fullmatch(pattern, file.name):
        sys.stdout.buffer.write(f'{file.locate()}\\n'.encode())";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=PYO3_PYTHON");
    if env::var("CARGO_CFG_TARGET_OS")? == "macos" {
        // maturin passes this too, but `cargo xtask test` links the extension without maturin.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-undefined,dynamic_lookup");
    }
    let directory =
        PathBuf::from(env::var_os("OUT_DIR").ok_or("Cargo sets OUT_DIR")?).join("_onnxruntime");
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir(&directory)?;
    let python = env::var_os("PYO3_PYTHON").unwrap_or("python3".into());
    let listing = Command::new(python).args(["-c", LIST_FILES]).output();
    let Some(listing) = listing.ok().filter(|listing| listing.status.success()) else {
        println!(
            "cargo::warning=the build's Python has no onnxruntime package, so the wheel will not bundle ONNX Runtime"
        );
        // Cargo treats a missing file as changed, so the next build searches again.
        println!("cargo::rerun-if-changed={}", directory.join("LICENSE").display());
        return Ok(());
    };
    for file in String::from_utf8(listing.stdout)?.lines().map(PathBuf::from) {
        println!("cargo::rerun-if-changed={}", file.display());
        fs::copy(&file, directory.join(file.file_name().ok_or("a listed path has no file name")?))?;
    }
    Ok(())
}
