//! The Python environments that contain the oracles, the other array libraries and the linters.

use std::{
    env::consts::{DLL_PREFIX, DLL_SUFFIX},
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::shell::{
    Run, create_conda_environment, ensure_directory, get_only_file, get_root, get_target_path,
    is_installed, make_command,
};

/// Pins every package of the test environment, for each platform and Python version.
const LOCK_FILE: &str = "tests/requirements.txt";
/// Pins the packages that run on `dlferry.onnxruntime`. The tests install them on top of the rest.
const PACKAGES_LOCK_FILE: &str = "tests/packages/requirements.txt";
/// The lines of `LOCK_FILE` that `PACKAGES_LOCK_FILE` overrides, for optimum-onnx.
const OVERRIDDEN_PREFIXES: [&str; 3] = ["transformers==", "tokenizers==", "huggingface-hub=="];
const UV_VERSION: &str = "0.14.1";
/// The lines of `LOCK_FILE` for PyPI's build of PyTorch, and for the packages that only it needs.
const PYPI_TORCH_PREFIXES: [&str; 4] = ["torch==", "triton==", "cuda-", "nvidia-"];
/// conda-forge mirrors may lack a Python 3.14 build of the version in `LOCK_FILE`.
const NEWEST_PYTHON_TORCH_VERSION: &str = "2.10.0";

/// Copies the package's sources and the native module at `argv[1]` into this environment, and
/// writes the `dlferry` script.
const INSTALL_SCRIPT: &str = r#"
import os, pathlib, shutil, sys, sysconfig
package = pathlib.Path(sysconfig.get_path("platlib"), "dlferry")
script = pathlib.Path(sysconfig.get_path("scripts"), "dlferry")
shutil.rmtree(package, ignore_errors=True)
shutil.copytree("crates/dlferry-py/python/dlferry", package)
if os.name == "nt":
    shutil.copy(sys.argv[1], package / "_native.pyd")
    script.with_suffix(".bat").write_text('@"%~dp0python" -m dlferry %*')
else:
    shutil.copy(sys.argv[1], package / "_native.abi3.so")
    script.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m dlferry "$@"\n')
    script.chmod(0o755)
"#;

/// Resolves the `requirements.in` of both lock files. A package keeps its locked version unless
/// `uv_arguments` has `--upgrade` or `--upgrade-package NAME`.
pub fn regenerate_lock_file(uv_arguments: &[&str]) -> Result<()> {
    let directory = ensure_directory(&format!("uv-{UV_VERSION}"), |directory| {
        Python::create(directory)?
            .make_module_command(&format!("pip install --quiet uv=={UV_VERSION}"))
            .run()
    })?;
    let make_compile_command = |lock_file: &str| {
        let mut command = Python::from_directory(&directory).make_module_command(
            "uv pip compile --quiet --universal --python-version 3.11 --no-annotate",
        );
        command
            .args([&lock_file.replace(".txt", ".in"), "--output-file", lock_file])
            .args(["--custom-compile-command", "cargo xtask lock"])
            .args(uv_arguments);
        command
    };
    make_compile_command(LOCK_FILE).run()?;

    let locked = fs::read_to_string(get_root().join(LOCK_FILE))?;
    let is_overridden = |line: &str| OVERRIDDEN_PREFIXES.iter().any(|name| line.starts_with(name));
    let shared_lines: Vec<_> = locked.lines().filter(|line| !is_overridden(line)).collect();
    let constraints = directory.join("constraints.txt");
    fs::write(&constraints, shared_lines.join("\n"))?;
    let shared_names = shared_lines.iter().filter_map(|line| Some(line.split_once("==")?.0));
    make_compile_command(PACKAGES_LOCK_FILE)
        .arg("--constraints")
        .arg(constraints)
        .args(shared_names.flat_map(|name| ["--no-emit-package", name]))
        .run()
}

fn read_torch_version() -> Result<String> {
    let locked = fs::read_to_string(get_root().join(LOCK_FILE))?;
    let version = locked.lines().find_map(|line| line.strip_prefix("torch=="));
    Ok(version.with_context(|| format!("{LOCK_FILE} does not pin torch"))?.into())
}

pub struct Python {
    pub program: PathBuf,
}

impl Python {
    /// Returns the environment of the tests and linters, which [`Self::set_up`] creates.
    pub fn for_tests() -> Self {
        Self::from_directory(&get_target_path("venv"))
    }

    /// Creates the environment of the tests and linters in `target/venv`, unless it is up to date.
    pub fn set_up() -> Result<Self> {
        Self::ensure_current("venv", &[LOCK_FILE], |directory| {
            // conda-forge has a PyTorch without CUDA, a fifth the size of PyPI's.
            if cfg!(target_os = "linux") && is_installed("micromamba") {
                return Self::create_with_conda("python=3.11", &read_torch_version()?, directory);
            }
            Self::create(directory)?.install_exactly(&get_root().join(LOCK_FILE))
        })
    }

    /// Sets up the newest Python, with the newest NumPy in the lock file, in `target/newest-venv`.
    pub fn set_up_newest() -> Result<Self> {
        Self::ensure_current("newest-venv", &[LOCK_FILE], |directory| {
            let python_specs = "python=3.14 python_abi=*=*_cp314";
            Self::create_with_conda(python_specs, NEWEST_PYTHON_TORCH_VERSION, directory)
        })
    }

    /// Sets up the GPU environment in `target/gpu-venv`. Its CUDA libraries are not locked.
    pub fn set_up_for_gpu() -> Result<Self> {
        let requirements = "tests/devices/requirements.txt";
        Self::ensure_current("gpu-venv", &[requirements], |directory| {
            Self::create(directory)?
                .make_module_command("pip install --quiet -r")
                .arg(requirements)
                .run()
        })
    }

    /// Sets up the benchmark environment in `target/bench-venv`.
    pub fn set_up_for_benchmarks() -> Result<Self> {
        let requirements = "benches/requirements.txt";
        Self::ensure_current("bench-venv", &[LOCK_FILE, requirements], |directory| {
            Self::create(directory)?.install_locked(&format!("-r {requirements}"))
        })
    }

    /// Sets up a free-threaded Python in `target/free-threaded-venv`.
    pub fn set_up_free_threaded() -> Result<Self> {
        Self::ensure_current("free-threaded-venv", &[LOCK_FILE], |directory| {
            if is_installed("micromamba") {
                create_conda_environment("pip python-freethreading=3.14", directory)?;
            } else {
                let result = make_command("python3.14t", "-m venv --clear").arg(directory).run();
                result
                    .context("the free-threaded tests require python3.14t or micromamba on PATH")?;
            }
            Self::from_directory(directory).install_locked("maturin numpy pytest")
        })
    }

    /// Calls `create` on an empty `target/{name}`, unless it has succeeded there before and none of
    /// `input_files` has changed since.
    fn ensure_current(
        name: &str,
        input_files: &[&str],
        create: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        // Concurrent tasks share an environment.
        fs::create_dir_all(get_target_path(""))?;
        let lock = File::create(get_target_path(&format!("{name}.lock")))?;
        lock.lock()?;
        let directory = get_target_path(name);
        let stamp = directory.join("installed");
        let inputs = input_files.iter().map(|path| fs::read_to_string(get_root().join(path)));
        let expected = inputs.collect::<Result<String, _>>()?;
        if !fs::read_to_string(&stamp).is_ok_and(|installed| installed == expected) {
            let _ = fs::remove_dir_all(&directory);
            create(&directory)?;
            fs::write(stamp, expected)?;
        }
        Ok(Self::from_directory(&directory))
    }

    /// Takes the interpreter and PyTorch from conda-forge. pip then installs the rest of the lock
    /// file, and replaces any Python package whose version differs from it.
    fn create_with_conda(python_specs: &str, torch_version: &str, directory: &Path) -> Result<()> {
        let specs = format!("pip {python_specs} pytorch={torch_version}=cpu_generic*");
        create_conda_environment(&specs, directory)?;
        let locked = fs::read_to_string(get_root().join(LOCK_FILE))?;
        let is_torch = |line: &str| PYPI_TORCH_PREFIXES.iter().any(|name| line.starts_with(name));
        let lines: Vec<_> = locked.lines().filter(|line| !is_torch(line)).collect();
        let requirements = directory.join("requirements.txt");
        fs::write(&requirements, lines.join("\n"))?;
        Self::from_directory(directory).install_exactly(&requirements)
    }

    /// Installs the packages in the file `requirements`, and no dependency that it omits.
    fn install_exactly(&self, requirements: &Path) -> Result<()> {
        self.make_module_command("pip install --quiet --no-deps -r").arg(requirements).run()
    }

    /// Installs these space-separated requirements, at the lock file's versions where it has them.
    fn install_locked(&self, requirements: &str) -> Result<()> {
        self.make_module_command(&format!("pip install --quiet -c {LOCK_FILE} {requirements}"))
            .run()
    }

    /// Creates an empty virtual environment in `directory`.
    pub fn create(directory: &Path) -> Result<Self> {
        let system = ["python3", "python"].into_iter().find(|name| is_installed(name));
        make_command(system.context("Python 3.11 or later is needed")?, "-m venv --clear")
            .arg(directory)
            .run()?;
        Ok(Self::from_directory(directory))
    }

    fn from_directory(directory: &Path) -> Self {
        Self {
            program: directory.join(if cfg!(windows) {
                "Scripts/python.exe"
            } else {
                "bin/python"
            }),
        }
    }

    /// Builds the wheel with the Cargo `profile`.
    pub fn build_wheel(&self, profile: &str) -> Result<PathBuf> {
        let wheels = get_target_path("wheels").join(profile);
        let _ = fs::remove_dir_all(&wheels);
        self.make_module_command(&format!(
            "maturin build --quiet --locked --profile {profile} --out"
        ))
        .arg(&wheels)
        .arg("--interpreter")
        .arg(&self.program)
        .run()?;
        get_only_file(&wheels)
    }

    /// Builds the wheel with the Cargo `profile` and installs it, replacing any installed version.
    pub fn install_package(&self, profile: &str) -> Result<()> {
        self.make_module_command("pip install --quiet --no-deps --force-reinstall")
            .arg(self.build_wheel(profile)?)
            .run()
    }

    /// Installs the package with the native module that is already in `target/debug`. maturin would
    /// compile every crate a second time, since the tests enable other features.
    pub fn install_debug_build(&self) -> Result<()> {
        let library = get_target_path("debug").join(format!("{DLL_PREFIX}_native{DLL_SUFFIX}"));
        make_command(&self.program, "-c").arg(INSTALL_SCRIPT).arg(library).read_stdout().map(drop)
    }

    /// Installs `packages` without dependencies into `target/{name}`, and returns that directory.
    pub fn unpack_packages(&self, packages: &str, name: &str) -> Result<PathBuf> {
        let install = format!("pip install --quiet --no-deps --no-compile {packages} --target");
        ensure_directory(name, |directory| self.make_module_command(&install).arg(directory).run())
    }

    /// Returns the directory of the installed `package`.
    pub fn find_package_directory(&self, package: &str) -> Result<PathBuf> {
        let code = "import importlib.util, sys; \
            print(*getattr(importlib.util.find_spec(sys.argv[1]), 'submodule_search_locations', []))";
        let directory = make_command(&self.program, "-c").args([code, package]).read_stdout()?;
        ensure!(!directory.is_empty(), "{package} is not installed");
        Ok(directory.into())
    }

    /// Returns the version of the installed `onnxruntime` package.
    pub fn get_runtime_version(&self) -> Result<String> {
        let code = "from importlib.metadata import version; print(version('onnxruntime'))";
        make_command(&self.program, "-c").arg(code).read_stdout()
    }

    /// Builds a `python -m` command with the space-separated `arguments`.
    pub fn make_module_command(&self, arguments: &str) -> Command {
        let mut python = make_command(&self.program, &format!("-m {arguments}"));
        self.configure_command(&mut python).env("PIP_ROOT_USER_ACTION", "ignore");
        python
    }

    /// Configures `command` to use this interpreter and its ONNX Runtime.
    pub fn configure_command<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("DLFERRY_PYTHON", &self.program).env("PYO3_PYTHON", &self.program)
    }
}
