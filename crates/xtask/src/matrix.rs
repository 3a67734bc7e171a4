//! The platforms and versions that CI does not cover.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::{
    checks, devices, free_threaded, languages, platforms, runtimes, shell::run_concurrently,
};

type Task = fn() -> Result<()>;

/// Tasks that build in `target/debug`. Some also install into `target/venv`.
const HOST_TASKS: &[(&str, Task)] = &[
    ("runtimes", runtimes::run_tests),
    ("newest-python", checks::test_newest_python),
    ("devices", devices::run_tests),
    ("languages", languages::run_tests),
    ("free-threaded", free_threaded::run_tests),
];
/// Tasks that build in other directories, so they can run concurrently with `HOST_TASKS`.
const CROSS_TASKS: &[(&str, Task)] = &[
    ("arm", platforms::test_arm),
    ("windows", platforms::test_windows),
    ("compile", platforms::check_compilation),
];

pub fn find_task(name: &str) -> Option<Task> {
    HOST_TASKS.iter().chain(CROSS_TASKS).find(|task| task.0 == name).map(|task| task.1)
}

/// Runs every task, even after one has failed, and prints a summary.
pub fn run_tasks() -> Result<()> {
    let run_tasks = |tasks: &[(&'static str, Task)]| -> Vec<_> {
        let run_task = |&(name, task): &(_, Task)| {
            let start = Instant::now();
            let result = task();
            (name, result, start.elapsed().as_secs())
        };
        tasks.iter().map(run_task).collect()
    };
    let (host_results, cross_results) =
        run_concurrently(|| run_tasks(HOST_TASKS), || run_tasks(CROSS_TASKS));
    let mut failed_tasks = Vec::new();
    for (name, result, seconds) in host_results.into_iter().chain(cross_results) {
        match result {
            Ok(()) => eprintln!("== {name} passed in {seconds} s"),
            Err(error) => {
                eprintln!("== {name} failed after {seconds} s: {error:#}");
                failed_tasks.push(name);
            }
        }
    }
    ensure!(failed_tasks.is_empty(), "failed tasks: {}", failed_tasks.join(", "));
    Ok(())
}
