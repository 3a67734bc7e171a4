//! Formats the output of `fold --explain`.

use dlferry::fold::{LeftNode, Reason, Report};

use crate::format::{format_count, format_list};

/// Returns the flag that enables folding the nodes that were skipped for `reason`.
fn get_override_flag(reason: Reason) -> Option<&'static str> {
    match reason {
        Reason::Growth => Some("--max-growth"),
        Reason::StoredTwice => Some("--max-growth unlimited"),
        Reason::Memory => Some("--memory-limit"),
        Reason::Precision => Some("--round-float16"),
        Reason::Overridable => Some("--freeze-initializers"),
        _ => None,
    }
}

/// Formats the number of skipped nodes. A node skipped for `Precision` may have variable inputs.
pub(super) fn format_skipped_count(report: &Report) -> String {
    let are_constant = report.left().iter().all(|node| node.reason() != Reason::Precision);
    let noun = if are_constant { "constant node" } else { "node" };
    format!("{} not folded", format_count(report.left().len(), noun))
}

/// Lists the fused nodes, followed by the skipped nodes grouped by cause.
pub(super) fn format_explanation(report: &Report) -> Vec<String> {
    let mut lines: Vec<String> = report.fused().iter().map(|node| format!("  {node}")).collect();
    lines.push(format_skipped_count(report));
    let mut groups: Vec<Vec<&LeftNode>> = Vec::new();
    for node in report.left() {
        match groups.iter_mut().find(|group| group[0].cause() == node.cause()) {
            Some(group) => group.push(node),
            None => groups.push(vec![node]),
        }
    }
    for group in groups {
        let reason = group[0].reason();
        let cause = group[0].cause();
        let hint = get_override_flag(reason)
            .map(|flag| format!("; override with {flag}"))
            .unwrap_or_default();
        if let [node] = group[..] {
            lines.push(format!("  {node}{hint}"));
            continue;
        }
        lines.push(format!("  {}, {reason}: {cause}{hint}", format_count(group.len(), "node")));
        let entries = group.iter().map(|node| {
            let entry = format!("{} {:?}: {}", node.op_type(), node.name(), node.detail());
            entry.trim_end_matches([':', ' ']).into()
        });
        lines.extend(format_list("    ", entries));
    }
    lines
}
