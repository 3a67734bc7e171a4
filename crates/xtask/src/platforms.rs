//! Cross-compiles for other platforms, and tests them under emulation.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};

use crate::{
    python::Python,
    shell::{
        Run, ensure_directory, get_target_path, is_installed, make_cargo, make_command,
        runs_successfully,
    },
    toolchains::{make_cargo_for_target, make_oldest_cargo},
};

const BRIDGE_AND_CODEC: &str = "test --no-fail-fast --tests -p dlferry-bridge -p dlferry-codec";
const FEATURES: [&str; 8] =
    ["", "ort", "fold", "half", "complex", "ndarray", "onnx-protobuf", "pyo3"];

/// A target platform whose binaries run under an emulator.
struct EmulatedPlatform {
    triple: &'static str,
    linker: &'static str,
    runner: &'static str,
    /// The space-separated Debian packages that provide `linker` and `runner`.
    packages: &'static str,
}

const BIG_ENDIAN: EmulatedPlatform = EmulatedPlatform {
    triple: "s390x-unknown-linux-gnu",
    linker: "s390x-linux-gnu-gcc",
    runner: "qemu-s390x -L /usr/s390x-linux-gnu",
    packages: "qemu-user gcc-s390x-linux-gnu libc6-dev-s390x-cross",
};
const ARM: EmulatedPlatform = EmulatedPlatform {
    triple: "aarch64-unknown-linux-gnu",
    linker: "aarch64-linux-gnu-gcc",
    runner: "qemu-aarch64 -cpu neoverse-n1",
    packages: "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross libstdc++6-arm64-cross",
};
const WINDOWS: EmulatedPlatform = EmulatedPlatform {
    triple: "x86_64-pc-windows-gnu",
    linker: "x86_64-w64-mingw32-gcc",
    runner: "wine",
    packages: "wine wine64 gcc-mingw-w64-x86-64-win32",
};

impl EmulatedPlatform {
    fn make_cross_command(&self, arguments: &str) -> Result<Command> {
        install_debian_packages(self.packages)?;
        let emulator = self.runner.split(' ').next().unwrap_or_default();
        ensure!(
            is_installed(emulator) && is_installed(self.linker),
            "{} needs {emulator} and {}; on Debian, run `sudo apt-get install {}`",
            self.triple,
            self.linker,
            self.packages
        );
        let prefix = format!("CARGO_TARGET_{}", self.triple.to_uppercase().replace('-', "_"));
        let mut cargo = make_cargo_for_target(self.triple, arguments)?;
        cargo
            .env(format!("{prefix}_LINKER"), self.linker)
            .env(format!("{prefix}_RUNNER"), self.runner);
        // Some tests compile a C library, or start their own executable.
        cargo.env("DLFERRY_TEST_CC", self.linker).env("DLFERRY_TEST_RUNNER", self.runner);
        // With glib's own allocator, older versions of qemu can deadlock when a threaded test forks.
        cargo.env("G_SLICE", "always-malloc");
        Ok(cargo)
    }
}

/// Installs missing `packages` when running as root on Debian. Otherwise does nothing.
fn install_debian_packages(packages: &str) -> Result<()> {
    if !is_installed("apt-get")
        || runs_successfully("dpkg", &format!("--status {packages}"))
        || make_command("id", "-u").read_stdout()? != "0"
    {
        return Ok(());
    }
    make_command("apt-get", "update -qq").run()?;
    make_command("apt-get", &format!("install -y -qq --no-install-recommends {packages}"))
        .env("DEBIAN_FRONTEND", "noninteractive")
        .stdout(Stdio::null())
        .run()
}

pub fn test_big_endian() -> Result<()> {
    BIG_ENDIAN.make_cross_command(BRIDGE_AND_CODEC)?.run()
}

/// Runs the aarch64 tests, with the official aarch64 build of the pinned ONNX Runtime version.
pub fn test_arm() -> Result<()> {
    let python = Python::set_up()?;
    let version = python.get_runtime_version()?;
    let wheel = format!("onnxruntime=={version} --platform manylinux_2_28_aarch64");
    let runtime = python.unpack_packages(&wheel, &format!("onnxruntime-{version}-aarch64"))?;
    let crates = "-p dlferry-bridge -p dlferry-codec -p dlferry-support";
    let tests = "--lib --test bridge --test codec --test formats --test runtime";
    let mut tests = ARM.make_cross_command(&format!("test --no-fail-fast {crates} {tests}"))?;
    // These need a process with one thread, and qemu starts a thread of its own.
    tests.args(["--", "--skip", "load_disables_telemetry", "--skip", "use_environment_disables"]);
    tests.env("QEMU_LD_PREFIX", create_arm_sysroot()?);
    python.configure_command(tests.env("ORT_DYLIB_PATH", runtime.join("onnxruntime"))).run()
}

/// Creates the sysroot for qemu. It overrides `/proc/cpuinfo`, because ONNX Runtime parses that
/// file and crashes on x86 entries.
fn create_arm_sysroot() -> Result<PathBuf> {
    ensure_directory("aarch64-root", |root| {
        fs::create_dir_all(root.join("proc"))?;
        make_command("cp", "-rs /usr/aarch64-linux-gnu/lib").arg(root).run()?;
        let neoverse_n1 = "Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n\
                           CPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1";
        let count = fs::read_to_string("/proc/cpuinfo")?.matches("processor\t").count();
        let entries = (0..count).map(|index| format!("processor\t: {index}\n{neoverse_n1}\n\n"));
        Ok(fs::write(root.join("proc/cpuinfo"), entries.collect::<String>())?)
    })
}

pub fn test_windows() -> Result<()> {
    let mut tests = WINDOWS.make_cross_command(BRIDGE_AND_CODEC)?;
    let libraries = get_target_path("wine-libraries");
    fs::create_dir_all(&libraries)?;
    let mut compiler = make_command(WINDOWS.linker, "-shared tests/support/bcryptprimitives.c -o");
    compiler.arg(libraries.join("bcryptprimitives.dll")).run()?;
    tests
        .env("WINEPATH", libraries)
        .env("WINEPREFIX", get_target_path("wine"))
        .env("WINEDEBUG", "-all");
    // Wine would offer to download Mono and Gecko, which no test needs.
    tests.env("WINEDLLOVERRIDES", "mscoree,mshtml=").run()
}

/// Compiles every crate with the minimum supported Rust version and for macOS and Windows, and
/// compiles each feature alone.
pub fn check_compilation() -> Result<()> {
    let python = Python::set_up()?;
    let crates =
        "--workspace --exclude xtask --exclude codegen --exclude dlferry-support --all-features";
    python.configure_command(&mut make_oldest_cargo(&format!("check --locked {crates}"))?).run()?;
    for triple in ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"] {
        python
            .configure_command(&mut make_cargo_for_target(triple, &format!("check {crates}"))?)
            .run()?;
    }
    check_each_feature()
}

fn check_each_feature() -> Result<()> {
    for feature in FEATURES {
        make_cargo("check --quiet --locked -p dlferry --no-default-features --features")
            .arg(feature)
            .run()?;
    }
    for feature in ["", "fold"] {
        make_cargo("check --quiet --locked -p dlferry-ort --features").arg(feature).run()?;
    }
    let tree = make_cargo("tree --locked --prefix none -e normal,build -p dlferry-bridge -p dlferry-codec -p dlferry-fold").read_stdout()?;
    let forbidden = tree
        .lines()
        .find(|line| ["ort", "pyo3", "onnx-protobuf"].iter().any(|name| line.starts_with(name)));
    ensure!(
        forbidden.is_none(),
        "a crate that must be independent of ONNX Runtime and Python depends on {forbidden:?}"
    );
    Ok(())
}
