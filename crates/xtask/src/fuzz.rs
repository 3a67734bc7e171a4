//! Runs the cargo-fuzz targets in `tests/fuzz`.

use anyhow::Result;

use crate::{
    python::Python,
    shell::{Run, get_target_path, make_cargo, make_command},
};

const TARGETS: [&str; 7] = ["tensor", "model", "npy", "pytorch", "index", "dlpack", "fold"];

/// Fuzzes each of `selected_targets`, or every target if it is empty, for `seconds`.
pub fn run_targets(seconds: u32, selected_targets: &[&str]) -> Result<()> {
    let (tools, corpus) = (get_target_path("tools"), get_target_path("fuzz-corpus"));
    let cargo_fuzz = tools.join("bin/cargo-fuzz");
    if !cargo_fuzz.exists() {
        make_cargo("install --debug --locked cargo-fuzz --root").arg(&tools).run()?;
    }
    if !corpus.exists() {
        make_command(Python::set_up()?.program, "tests/oracles/fuzz_seeds.py")
            .arg(&corpus)
            .run()?;
    }
    for name in if selected_targets.is_empty() { &TARGETS } else { selected_targets } {
        let mut fuzzer = make_command(
            &cargo_fuzz,
            &format!("run --fuzz-dir tests/fuzz --codegen-units 8 {name} --target-dir"),
        );
        fuzzer
            .arg(get_target_path("fuzz"))
            .arg(corpus.join(name))
            .arg("--")
            .arg(format!("-max_total_time={seconds}"));
        // Untouched zeroed pages use no physical memory, and a failed allocation is returned as an
        // error.
        fuzzer.args([
            "-max_len=8192",
            "-timeout=20",
            "-malloc_limit_mb=1000000",
            "-rss_limit_mb=6000",
        ]);
        fuzzer.env("ASAN_OPTIONS", "allocator_may_return_null=1:max_allocation_size_mb=512");
        fuzzer.env("RUSTC_BOOTSTRAP", "1").run()?;
    }
    Ok(())
}
