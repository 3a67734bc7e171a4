//! Describes tensor files and checkpoints.

use std::path::Path;

use dlferry::{
    ByteSize, CopyPolicy, CopyReason, Error, ErrorKind, ReadOptions, Result, Value, ValueFile,
    ValueInfo, ValueType, Weights,
};
use dlferry_codec::internal::WeightTotals;
use serde_json::{Value as Json, json};

use super::lists::{format_rows, format_totals, serialize_totals, truncate_section};
use crate::{
    console::{CommandOutput, print_diagnostic},
    format::{
        collect_metadata, format_count, format_field, format_metadata, format_preview, format_table,
    },
    json::{merge_objects, serialize_value, serialize_value_info},
};

/// Describes a `.pb` file, with a preview of its elements.
pub(super) fn describe_value(path: &Path) -> Result<CommandOutput> {
    let file = ValueFile::open(path, &ValueType::Unknown, ReadOptions::new())?;
    let (value, copy_reason) = map_or_copy_value(|copy| file.to_value(copy))?;
    let mut rows = vec![["name".into(), file.name()]];
    let mut json = merge_objects(serialize_value(&value), json!({"name": file.name()}));
    if let Ok(stored) = file.tensor()
        && let Some(proto) = stored.proto()
    {
        let storage = stored.storage();
        let nbytes = stored.nbytes()? as u64;
        let zero_copy = copy_reason.is_none() && matches!(value, Value::Tensor(_));
        let note = match copy_reason {
            Some(reason) => format!(", requires a copy: {reason}"),
            None if zero_copy => ", can be mapped without a copy".into(),
            None => String::new(),
        };
        let doc = format_field(&proto.doc_string);
        let metadata = collect_metadata(&proto.metadata_props);
        rows.push(["storage".into(), format!("{storage}, {}{note}", ByteSize(nbytes))]);
        rows.push(["doc".into(), doc.clone()]);
        for (key, value) in &metadata {
            rows.push(["metadata".into(), format!("{key} = {value}")]);
        }
        let details = json!({
            "storage": storage.to_string(),
            "bytes": nbytes,
            "zero_copy": zero_copy,
            "doc_string": doc,
            "metadata": Json::from_iter(metadata),
        });
        json = merge_objects(json, details);
    }
    rows.push(["values".into(), format_preview(&value)]);
    let mut lines = vec![format!("{}: {value}", path.display())];
    lines.extend(format_table(rows.into_iter().filter(|[_, cell]| !cell.is_empty())));
    Ok(CommandOutput::new(lines, json))
}

/// Describes an `.npy` file, with a preview of its elements.
pub(super) fn describe_array(path: &Path) -> Result<CommandOutput> {
    let weights = Weights::open(path)?;
    let (value, copy_reason) = map_or_copy_value(|copy| weights.get("", copy))?;
    let note = match copy_reason {
        Some(reason) => format!("requires a copy: {reason}"),
        None => "can be mapped without a copy".into(),
    };
    let mut lines = vec![format!("{}: {value}", path.display())];
    lines.extend(format_table([
        ["storage".into(), note],
        ["values".into(), format_preview(&value)],
    ]));
    let details = json!({"name": "", "zero_copy": copy_reason.is_none()});
    Ok(CommandOutput::new(lines, merge_objects(serialize_value(&value), details)))
}

/// Lists the tensors of a checkpoint. An unsupported tensor, such as a pickled one, is listed with
/// its error. A corrupt tensor fails the command.
pub(super) fn describe_checkpoint(path: &Path, lists_all: bool) -> Result<CommandOutput> {
    let weights = Weights::open(path)?;
    weights.open_shards()?;
    let mut entries = Vec::new();
    let mut read_errors = Vec::new();
    for name in weights.names() {
        let value_type = weights.value_type(name).unwrap_or(ValueType::Unknown);
        // `CopyPolicy::Never` reports a compressed tensor as `CopyRequired` without inflating it.
        let read_mode = ReadMode::from_zero_copy_read(weights.get(name, CopyPolicy::Never));
        match read_mode {
            ReadMode::Unreadable(error) if !is_unsupported(&error) => return Err(error),
            ReadMode::Unreadable(ref error) => read_errors.push(error.to_string()),
            _ => {}
        }
        entries.push((ValueInfo::new(name, value_type), read_mode, false));
    }
    warn_unreadable_tensors(&read_errors);
    let metadata = Vec::from_iter(weights.metadata().clone());
    let mut lines = vec![format!("{}: {}", path.display(), format_count(entries.len(), "tensor"))];
    let (rows, tensors) = describe_tensors(entries.into_iter(), lists_all);
    lines.extend(rows);
    let totals = WeightTotals::from_weights(&weights)?;
    lines.extend(format_totals(&totals, ""));
    lines.extend(truncate_section(format_metadata(&metadata), lists_all));
    let json = json!({
        "kind": "weights",
        "parameters": totals.parameter_count,
        "weights": serialize_totals(&totals),
        "tensors": tensors,
        "metadata": Json::from_iter(metadata),
    });
    Ok(CommandOutput::new(lines, json))
}

/// Calls `read` with `CopyPolicy::Never`. If that requires a copy, returns a copy and the reason.
fn map_or_copy_value<T>(read: impl Fn(CopyPolicy) -> Result<T>) -> Result<(T, Option<CopyReason>)> {
    match read(CopyPolicy::Never) {
        Ok(value) => Ok((value, None)),
        Err(error) => match error.kind() {
            ErrorKind::CopyRequired(reason) => Ok((read(CopyPolicy::IfNeeded)?, Some(reason))),
            _ => Err(error),
        },
    }
}

fn is_unsupported(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::DType | ErrorKind::Unsupported | ErrorKind::Limit)
}

/// How a stored tensor can be read.
pub(super) enum ReadMode {
    ZeroCopy,
    Copy(CopyReason),
    Unreadable(Error),
}

impl ReadMode {
    /// Classifies the `result` of a read with `CopyPolicy::Never`.
    pub fn from_zero_copy_read(result: Result<Value>) -> Self {
        match result {
            Ok(Value::Tensor(_)) => Self::ZeroCopy,
            Ok(_) => Self::Copy(CopyReason::TypedField),
            Err(error) => match error.kind() {
                ErrorKind::CopyRequired(reason) => Self::Copy(reason),
                _ => Self::Unreadable(error),
            },
        }
    }
}

/// Returns the table rows and the JSON array that describe `tensors`, each with a flag that is
/// true if it is also a graph input.
pub(super) fn describe_tensors(
    tensors: impl Iterator<Item = (ValueInfo, ReadMode, bool)>,
    lists_all: bool,
) -> (Vec<String>, Json) {
    let mut rows = Vec::new();
    let mut objects = Vec::new();
    for (info, read_mode, is_input) in tensors {
        let (note, error) = match &read_mode {
            ReadMode::ZeroCopy => (String::new(), None),
            ReadMode::Copy(reason) => (format!("requires a copy: {reason}"), None),
            ReadMode::Unreadable(error) => ("cannot be read".into(), Some(error.to_string())),
        };
        let note = match (is_input, note.is_empty()) {
            (true, true) => "also an input".into(),
            (true, false) => format!("also an input; {note}"),
            (false, _) => note,
        };
        rows.push([info.name().into(), info.value_type().to_string(), note]);
        let zero_copy = matches!(read_mode, ReadMode::ZeroCopy);
        let details = json!({"zero_copy": zero_copy, "is_input": is_input, "error": error});
        objects.push(merge_objects(serialize_value_info(&info), details));
    }
    (format_rows(rows, lists_all), objects.into())
}

pub(super) fn warn_unreadable_tensors(read_errors: &[String]) {
    if let Some(error) = read_errors.first() {
        let count = format_count(read_errors.len(), "tensor");
        print_diagnostic("warning", format_args!("{count} cannot be read; first error: {error}"));
    }
}
