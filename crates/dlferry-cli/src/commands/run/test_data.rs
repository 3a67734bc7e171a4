//! `dlferry run --test-data`, for directories in the layout of ONNX's backend tests.
//!
//! A data set is a directory of `input_N.pb` and `output_N.pb` files. The directory that is passed
//! either is a data set or contains data sets named `test_data_set_N`.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use dlferry::{Error, Result, Session, ValueInfo, bail, fold::Tolerance};
use serde_json::json;

use crate::{
    arguments::inputs::{NamedValue, load_single_value},
    commands::session::run_session,
    console::CommandOutput,
    format::format_count,
};

/// Runs `session` on each data set in `directory`, and compares the actual and expected outputs.
pub(super) fn run_test_data(
    session: &Session,
    directory: &Path,
    tolerance: &Tolerance,
    timeout: Option<Duration>,
) -> Result<CommandOutput> {
    let mut data_sets = list_indexed_entries(directory, "test_data_set_", "")?;
    if data_sets.is_empty() {
        data_sets.push((0, directory.into()));
    }
    let mut lines = Vec::new();
    let mut results = Vec::new();
    for (_, data_set) in data_sets {
        let expected = load_indexed_files(&data_set, "output", session.outputs())?;
        if expected.is_empty() {
            bail!(
                InvalidArgument,
                "{}: expected output files, found no output_0.pb",
                data_set.display()
            );
        }
        let outputs = run_session(
            session,
            &load_indexed_files(&data_set, "input", session.inputs())?,
            timeout,
        );
        let outputs = outputs.map_err(|error| error.context(data_set.display()))?;
        for (name, value) in &expected {
            let difference = tolerance.compare(outputs.get(name)?, value)?;
            let difference = difference.mismatch();
            lines.push(format!("{}: {name}: {}", data_set.display(), difference.unwrap_or("ok")));
            results.push(json!({
                "test_data": data_set.display().to_string(),
                "name": name,
                "difference": difference,
            }));
        }
    }
    let succeeded = results.iter().all(|result| result["difference"].is_null());
    let json = json!({"passed": succeeded, "outputs": results});
    Ok(CommandOutput { succeeded, ..CommandOutput::new(lines, json) })
}

/// Loads the `{role}_N.pb` files in `directory`. Each is matched to one of `declarations` by its
/// stored name or, if no declaration has that name, by the index `N`.
fn load_indexed_files(
    directory: &Path,
    role: &str,
    declarations: &[ValueInfo],
) -> Result<Vec<NamedValue>> {
    let load_file = |(index, path): (usize, PathBuf)| {
        let by_index = declarations.get(index);
        let (stored_name, value) = load_single_value(&path, by_index)?;
        let by_name = declarations.iter().find(|info| info.name() == stored_name);
        let Some(info) = by_name.or(by_index) else {
            let count = format_count(declarations.len(), role);
            bail!(
                Name,
                "{}: index {index} is out of range for a model with {count}",
                path.display()
            );
        };
        Ok((info.name().into(), value))
    };
    list_indexed_entries(directory, &format!("{role}_"), ".pb")?
        .into_iter()
        .map(load_file)
        .collect()
}

/// Returns the entries of `directory` named `{prefix}N{suffix}`, sorted by the index `N`.
fn list_indexed_entries(
    directory: &Path,
    prefix: &str,
    suffix: &str,
) -> Result<Vec<(usize, PathBuf)>> {
    let parse_index = |entry: fs::DirEntry| {
        let name = entry.file_name().to_str()?.to_ascii_lowercase();
        Some((name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?, entry.path()))
    };
    let entries = directory.read_dir().map_err(|cause| Error::io(directory, cause))?;
    let mut indexed_entries: Vec<_> = entries.flatten().filter_map(parse_index).collect();
    indexed_entries.sort();
    Ok(indexed_entries)
}
