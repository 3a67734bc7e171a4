//! Formats the tensor lists and totals that models and checkpoints have in common.

use std::collections::HashMap;

use dlferry::ByteSize;
use dlferry_codec::internal::WeightTotals;
use serde_json::{Value as Json, json};

use crate::format::{format_count, format_table};

/// Maximum number of lines of a list without `--all`.
const MAX_LINE_COUNT: usize = 32;

/// Formats `rows` of a name, a type and a note. In a long list, unless `lists_all` is set, rows
/// that differ only in the numbers of their names are merged into one.
pub(super) fn format_rows(rows: Vec<[String; 3]>, lists_all: bool) -> Vec<String> {
    if lists_all || rows.len() <= MAX_LINE_COUNT {
        return format_table(rows);
    }
    let mut indices = HashMap::new();
    let mut groups: Vec<([String; 3], usize)> = Vec::new();
    for row in rows {
        let key = [replace_numbers(&row[0]), row[1].clone(), row[2].clone()];
        let index = *indices.entry(key).or_insert(groups.len());
        match groups.get_mut(index) {
            Some((_, count)) => *count += 1,
            None => groups.push((row, 1)),
        }
    }
    let omitted_count: usize = groups.iter().skip(MAX_LINE_COUNT).map(|(_, count)| count).sum();
    let format_group = |([name, value_type, note], count): ([String; 3], usize)| match count {
        1 => [name, value_type, note],
        _ => [format!("{} ({count})", replace_numbers(&name)), value_type, note],
    };
    let mut lines = format_table(groups.into_iter().take(MAX_LINE_COUNT).map(format_group));
    lines.push(format_footer(omitted_count));
    lines
}

/// Omits the end of the section `lines`, which starts with a title, unless `lists_all` is set.
pub(super) fn truncate_section(mut lines: Vec<String>, lists_all: bool) -> Vec<String> {
    if !lists_all && lines.len() > MAX_LINE_COUNT + 1 {
        let omitted_count = lines.drain(MAX_LINE_COUNT + 1..).count();
        lines.push(format_footer(omitted_count));
    }
    lines
}

fn format_footer(omitted_count: usize) -> String {
    match omitted_count {
        0 => "  (--all lists each)".into(),
        _ => format!("  and {omitted_count} more (--all lists each)"),
    }
}

/// Replaces each number in `name` by `*`.
fn replace_numbers(name: &str) -> String {
    let mut pattern = String::new();
    for c in name.chars() {
        if !c.is_ascii_digit() {
            pattern.push(c);
        } else if !pattern.ends_with('*') {
            pattern.push('*');
        }
    }
    pattern
}

/// Formats the parameter count and the size, followed by `note` and a row for each dtype.
pub(super) fn format_totals(totals: &WeightTotals, note: &str) -> Vec<String> {
    let digits = totals.parameter_count.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    let count = Vec::from_iter(groups).join(",");
    let noun = if totals.parameter_count == 1 { "parameter" } else { "parameters" };
    let mut lines = vec![format!("{count} {noun}, {} of weights{note}", ByteSize(totals.bytes))];
    lines.extend(format_table(totals.by_dtype.iter().map(|(dtype, (count, bytes))| {
        [
            dtype.clone(),
            ByteSize(*bytes).to_string(),
            format!("in {}", format_count(*count, "tensor")),
        ]
    })));
    lines
}

pub(super) fn serialize_totals(totals: &WeightTotals) -> Json {
    let entries = totals.by_dtype.iter();
    let by_dtype: Json = entries
        .map(|(dtype, (count, bytes))| (dtype, json!({"tensors": count, "bytes": bytes})))
        .collect();
    json!({"bytes": totals.bytes, "by_dtype": by_dtype})
}
