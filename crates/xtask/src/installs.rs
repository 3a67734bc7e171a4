//! Tests each installation method outside the checkout by running the example model.
//!
//! The builds are unoptimized and share one target directory to save time. Installs from git use
//! the last commit, not the working tree.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{
    python::Python,
    shell::{Run, get_only_file, get_root, get_target_path, make_cargo, make_command},
};

const PUBLISHED_CRATES: [&str; 8] = [
    "dlferry-bridge",
    "dlferry-codec",
    "dlferry-graph",
    "dlferry-fold",
    "dlferry-ort",
    "dlferry",
    "dlferry-cli",
    "dlferry-capi",
];

const PYTHON_EXAMPLE: &str = "import dlferry; \
    print(dlferry.Session('model.onnx').run(None, {'x': dlferry.load_tensor('input_0.pb')})[0].numpy().tolist())";
const RUST_EXAMPLE: &str = r#"fn main() -> dlferry::Result<()> {
    let x = dlferry::load_tensor("input_0.pb", Default::default())?;
    let outputs = dlferry::Session::open("model.onnx", &Default::default())?.run([("x", x)])?;
    Ok(println!("{:?}", outputs.tensor("y")?.as_slice::<f32>()?))
}"#;

pub fn run_tests() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let install_directory = InstallDirectory(scratch.path());
    for name in ["model.onnx", "input_0.pb"] {
        fs::copy(get_root().join("docs/example").join(name), install_directory.0.join(name))?;
    }
    let git = format!("file://{}", get_root().display());
    let user_python = install_directory.test_python_packages(&git)?;

    let installed = install_directory.0.join("installed");
    install_directory.build(
        make_cargo(&format!("install --quiet --debug --locked --git {git} dlferry-cli --root"))
            .arg(&installed),
    )?;
    install_directory.check_example_output(
        user_python.configure_command(&mut make_cli_command(&installed.join("bin/dlferry"))),
    )?;
    install_directory.test_rust_project(&user_python)
}

/// Checks that the wheel contains every source file. The Python tests use a copy of the sources, so
/// they would miss an omission.
fn check_package_files(user_python: &Python) -> Result<()> {
    let package = user_python.find_package_directory("dlferry")?;
    let sources = get_root().join("crates/dlferry-py/python/dlferry");
    for path in make_command("git", "ls-files").current_dir(sources).read_stdout()?.lines() {
        ensure!(package.join(path).is_file(), "the installed package lacks {path}");
    }
    Ok(())
}

fn make_cli_command(program: &Path) -> Command {
    make_command(program, "run model.onnx -i x=input_0.pb")
}

/// A directory outside the checkout that contains the example model and its input.
struct InstallDirectory<'a>(&'a Path);

impl InstallDirectory<'_> {
    fn build(&self, command: &mut Command) -> Result<()> {
        command
            .env("CARGO_TARGET_DIR", get_target_path("installs"))
            .env("CARGO_PROFILE_DEV_DEBUG", "false");
        // The checkout, the sdist and pip's clone have the same sources with different timestamps.
        // Comparing checksums compiles a crate again only if its files differ or are missing.
        command.env("RUSTC_BOOTSTRAP", "1").env("CARGO_UNSTABLE_CHECKSUM_FRESHNESS", "true");
        command.env("CARGO_INCREMENTAL", "0");
        command.env("MATURIN_PEP517_ARGS", "--profile dev").current_dir(self.0).run()
    }

    fn check_example_output(&self, job: &mut Command) -> Result<()> {
        let printed = job
            .current_dir(self.0)
            .env_remove("ORT_DYLIB_PATH")
            .env("DLFERRY_CACHE", self.0.join("empty-cache"))
            .env("DLFERRY_OFFLINE", "1")
            .read_stdout()?;
        ensure!(printed.contains("[14.5, 0.0]"), "{job:?} printed {printed:?}");
        Ok(())
    }

    /// Installs the wheel, the sdist and a git URL in turn into one new environment, and returns
    /// it.
    fn test_python_packages(&self, git: &str) -> Result<Python> {
        let (test_python, user_python) = (Python::set_up()?, Python::create(&self.0.join("venv"))?);
        test_python.make_module_command("maturin sdist --out").arg(self.0.join("sdist")).run()?;
        self.build(
            user_python
                .make_module_command("pip wheel --quiet --no-deps --wheel-dir wheel")
                .arg(get_root()),
        )?;
        let sources = [
            get_only_file(&self.0.join("wheel"))?,
            get_only_file(&self.0.join("sdist"))?,
            format!("git+{git}").into(),
        ];
        self.check_gpu_runtime_is_preserved(&test_python, &sources[0])?;
        for source in sources {
            user_python.make_module_command("pip uninstall --quiet --yes dlferry").run()?;
            self.build(
                user_python.make_module_command("pip install --quiet --no-cache-dir").arg(source),
            )?;
            ensure!(
                user_python.find_package_directory("onnxruntime").is_err(),
                "installing dlferry must not install onnxruntime"
            );
            self.check_example_output(
                make_command(&user_python.program, "-c").arg(PYTHON_EXAMPLE),
            )?;
            self.check_example_output(&mut make_cli_command(
                &user_python.program.with_file_name("dlferry"),
            ))?;
            self.check_bundled_runtime(&user_python)?;
            check_package_files(&user_python)?;
        }
        Ok(user_python)
    }

    fn check_bundled_runtime(&self, user_python: &Python) -> Result<()> {
        let report = make_command(&user_python.program, "-m dlferry runtime --json")
            .env("DLFERRY_CACHE", self.0.join("empty-cache"))
            .env_remove("ORT_DYLIB_PATH")
            .read_stdout()?;
        ensure!(
            report.replace(' ', "").contains(r#""origin":"bundled""#),
            "expected the wheel's bundled ONNX Runtime, got {report}"
        );
        for notice in ["LICENSE", "ThirdPartyNotices.txt"] {
            let path =
                user_python.find_package_directory("dlferry")?.join("_onnxruntime").join(notice);
            ensure!(path.is_file(), "the package is missing ONNX Runtime's {notice}");
        }
        Ok(())
    }

    /// Checks that the wheel does not require `onnxruntime`, which pip would install over the files
    /// of `onnxruntime-gpu`.
    fn check_gpu_runtime_is_preserved(&self, test_python: &Python, wheel: &Path) -> Result<()> {
        let user_python = Python::create(&self.0.join("gpu-venv"))?;
        user_python
            .make_module_command(&format!(
                "pip install --quiet --no-deps onnxruntime-gpu=={}",
                test_python.get_runtime_version()?
            ))
            .run()?;
        user_python.make_module_command("pip install --quiet").arg(wheel).run()?;
        let providers = make_command(&user_python.program, "-c")
            .arg("import dlferry; print(dlferry.available_providers())")
            .read_stdout()?;
        ensure!(providers.contains("CUDA"), "expected a CUDA provider, got {providers}");
        Ok(())
    }

    /// Builds and runs a new project that depends on the output of `cargo package`.
    fn test_rust_project(&self, user_python: &Python) -> Result<()> {
        let packages: String = PUBLISHED_CRATES.iter().map(|name| format!(" -p {name}")).collect();
        make_cargo(&format!("package --quiet --locked --allow-dirty --no-verify{packages}"))
            .run()?;
        let project = self.0.join("project");
        fs::create_dir_all(project.join("src"))?;
        let (mut manifest, mut patches) = (
            String::from("[package]\nname = 'job'\nedition = '2024'\n[dependencies]\n"),
            String::new(),
        );
        for name in PUBLISHED_CRATES {
            let packaged = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
            // `-m` resets the modification times, so that Cargo does not reuse a stale build.
            make_command("tar", "-xmzf")
                .arg(get_target_path(&format!("package/{packaged}.crate")))
                .current_dir(self.0)
                .run()?;
            manifest += &format!("{name} = '{}'\n", env!("CARGO_PKG_VERSION"));
            patches += &format!("{name}.path = '../{packaged}'\n");
        }
        fs::write(project.join("Cargo.toml"), format!("{manifest}[patch.crates-io]\n{patches}"))?;
        fs::write(project.join("src/main.rs"), RUST_EXAMPLE)?;
        self.build(make_cargo("build --quiet --manifest-path").arg(project.join("Cargo.toml")))?;
        self.check_example_output(
            user_python
                .configure_command(&mut make_command(get_target_path("installs/debug/job"), "")),
        )
    }
}
