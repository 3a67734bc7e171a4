//! Formats values, tables and counts as human-readable text.

use std::path::Path;

use dlferry::{
    Value, ValueInfo,
    proto::{StringStringEntryProto, Text},
};

/// Maximum number of elements in the preview of a value.
pub(crate) const PREVIEW_LEN: usize = 8;
/// Maximum number of entries in a list of nodes. The JSON output lists all entries.
const MAX_LIST_LEN: usize = 10;
/// Maximum number of characters that are printed of a metadata value.
const MAX_METADATA_CHARS: usize = 100;

/// Escapes terminal control characters, because names come from untrusted files.
pub(crate) fn escape_text(text: &str) -> String {
    escape_controls(text, |c| c.escape_default().to_string())
}

/// Applies `escape` to each control character and bidirectional formatting character in `text`.
pub(crate) fn escape_controls(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}') {
            escaped += &escape(c);
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Formats `rows` as indented lines with aligned columns. Numeric columns are right-aligned.
pub(crate) fn format_table<const N: usize>(
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let rows: Vec<[String; N]> =
        rows.into_iter().map(|row| row.map(|cell| escape_text(&cell))).collect();
    let columns: [(usize, bool); N] = std::array::from_fn(|index| {
        let mut cells = rows.iter().map(|row| &row[index]);
        let width = cells.clone().map(|cell| cell.chars().count()).max().unwrap_or(0).min(60);
        (width, index > 0 && cells.all(|cell| cell.starts_with(|c: char| c.is_ascii_digit())))
    });
    let format_row = |row: &[String; N]| {
        let cells = row.iter().zip(columns).map(|(cell, (width, is_numeric))| {
            if is_numeric { format!("  {cell:>width$}") } else { format!("  {cell:width$}") }
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(format_row).collect()
}

/// Formats a table with the name and type of each of `values`.
pub(crate) fn format_value_infos(values: &[ValueInfo]) -> Vec<String> {
    format_table(values.iter().map(|info| [info.name().into(), info.value_type().to_string()]))
}

/// Prefixes the first `MAX_LIST_LEN` of `entries` with `indent`, and appends a count of the rest.
pub(crate) fn format_list(
    indent: &str,
    entries: impl ExactSizeIterator<Item = String>,
) -> Vec<String> {
    let omitted_count = entries.len().saturating_sub(MAX_LIST_LEN);
    let footer =
        (omitted_count > 0).then(|| format!("and {omitted_count} more (--json lists all)"));
    entries.take(MAX_LIST_LEN).chain(footer).map(|entry| format!("{indent}{entry}")).collect()
}

/// Formats the line that names the external data file of a saved model.
pub(crate) fn format_data_file(path: &Path) -> String {
    format!("external data file: {}", path.display())
}

/// Formats `count` followed by the singular or plural of `noun`, such as `2 tensors`.
pub(crate) fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats the first `PREVIEW_LEN` elements of `value`, such as `[1.0, 2.0, ...]`.
pub(crate) fn format_preview(value: &Value) -> String {
    let (elements, len): (Vec<String>, usize) = match value {
        Value::Tensor(tensor) => {
            let scalars = tensor.scalars().into_iter().flatten();
            (scalars.take(PREVIEW_LEN).map(|scalar| scalar.to_string()).collect(), tensor.len())
        }
        Value::Strings(strings) => {
            let quoted =
                strings.iter().map(|string| format!("{:?}", String::from_utf8_lossy(string)));
            (quoted.take(PREVIEW_LEN).collect(), strings.len())
        }
        Value::Sequence(items) => {
            (items.iter().take(PREVIEW_LEN).map(format_item).collect(), items.len())
        }
        Value::Map(entries) => {
            let pairs = entries.iter().map(|(key, value)| format!("{key}: {}", format_item(value)));
            (pairs.take(PREVIEW_LEN).collect(), entries.len())
        }
        _ => return String::new(),
    };
    let text = elements.join(", ") + if len > PREVIEW_LEN { ", ..." } else { "" };
    if matches!(value, Value::Map(_)) { format!("{{{text}}}") } else { format!("[{text}]") }
}

/// Formats an item of a sequence or map. A tensor has its type before its values, unless its rank
/// is 0.
fn format_item(item: &Value) -> String {
    let preview = format_preview(item);
    match item {
        _ if is_scalar(item) => preview[1..preview.len() - 1].into(),
        Value::Sequence(_) | Value::Map(_) => preview,
        _ => format!("{item} {preview}").trim_end().into(),
    }
}

/// Returns whether `value` is a numeric or string tensor of rank 0.
pub(crate) fn is_scalar(value: &Value) -> bool {
    match value {
        Value::Tensor(tensor) => tensor.shape().is_empty(),
        Value::Strings(strings) => strings.shape().is_empty(),
        _ => false,
    }
}

/// Converts an optional protobuf string field. An absent field becomes an empty string.
pub(crate) fn format_field(field: &Option<Text>) -> String {
    field.as_ref().map(Text::to_string).unwrap_or_default()
}

/// Converts a `metadata_props` field to key-value pairs.
pub(crate) fn collect_metadata(entries: &[StringStringEntryProto]) -> Vec<(String, String)> {
    entries.iter().map(|entry| (format_field(&entry.key), format_field(&entry.value))).collect()
}

/// Formats the metadata section, which is omitted if `entries` is empty. Long values are truncated,
/// because one may contain an entire tokenizer vocabulary.
pub(crate) fn format_metadata(entries: &[(String, String)]) -> Vec<String> {
    let format_row =
        |(key, value): &(String, String)| match value.char_indices().nth(MAX_METADATA_CHARS) {
            Some((end, _)) => [format!("{key} = {}...", &value[..end])],
            None => [format!("{key} = {value}")],
        };
    if entries.is_empty() {
        return Vec::new();
    }
    let mut lines = vec!["metadata".into()];
    lines.extend(format_table(entries.iter().map(format_row)));
    lines
}
