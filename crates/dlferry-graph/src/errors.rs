//! Classifies errors and formats the parts that several error messages share.

use std::io;

use dlferry_bridge::{Error, ErrorKind};
use dlferry_codec::{
    Model,
    internal::suggest_name,
    proto::{NodeProto, Text},
};

use crate::protos::{NodeExt, escape_control_chars};

/// The error kind of a job that its caller has interrupted.
pub const INTERRUPTED: ErrorKind = ErrorKind::Io(io::ErrorKind::Interrupted);

/// Returns whether an executor's `error` aborts the whole fold, rather than one executor run.
pub fn is_fatal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::RuntimeMissing | ErrorKind::Cancelled | INTERRUPTED)
}

/// Prefixes `error` with the path of `model`, unless the message already starts with it.
pub fn add_model_path(model: &Model, error: Error) -> Error {
    match model.path().map(|path| path.display().to_string()) {
        Some(path) if !error.to_string().starts_with(&format!("{path}: ")) => error.context(path),
        _ => error,
    }
}

/// Formats the prefix of the error for a node, outside any branch, that fails in every run.
pub fn format_unrunnable_node(node: &NodeProto, label: &Text, has_fixed_dims: bool) -> String {
    let node = format!("{} node {label:?}", escape_control_chars(&node.format_qualified_op()));
    if has_fixed_dims {
        format!("the fixed dimensions are invalid for {node}")
    } else {
        format!("{node} cannot run")
    }
}

/// Formats the suffix of a message that names one list item and omits `count` others.
pub fn format_more_suffix(count: usize) -> String {
    if count == 0 { String::new() } else { format!(" (and {count} more)") }
}

/// Formats the suffix of a message that suggests the item of `names` nearest to `requested`.
pub fn format_suggestion<'a>(requested: &str, names: impl Iterator<Item = &'a str>) -> String {
    suggest_name(requested, names)
        .map_or(String::new(), |name| format!("; the nearest is {name:?}"))
}
