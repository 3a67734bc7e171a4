//! The report that a fold returns.

mod fused;
mod left;

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use dlferry_codec::internal::iter_all_nodes;
use dlferry_codec::proto::ModelProto;
use dlferry_graph::errors::format_more_suffix;
use dlferry_graph::protos::{NodeExt, escape_control_chars};
use foldhash::HashMap;
pub use fused::FusedNode;
pub use left::{LeftNode, Reason};

/// Selects the original or the folded model, and indexes the pairs in a [`Report`].
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Before,
    After,
}

/// A summary of a fold. It is displayed as a table of the changed operator counts and the model
/// size, followed by the counts of the rewrites, the fusions and the overridable initializers.
#[derive(Clone, Debug, Default)]
pub struct Report {
    operators: BTreeMap<String, [usize; 2]>,
    bytes: [u64; 2],
    pub(crate) left: Vec<LeftNode>,
    pub(crate) fused: Vec<FusedNode>,
    pub(crate) warnings: Vec<String>,
    rewrites: BTreeMap<&'static str, usize>,
    pub(crate) overridable_initializers: usize,
    pub(crate) checked_samples: usize,
    pub(crate) checked: usize,
    pub(crate) largest_difference: Option<f64>,
    pub(crate) data_file: Option<PathBuf>,
}

impl Report {
    /// Iterates over the operators in name order, with the node count of each before and after the
    /// fold. Nodes in subgraphs and functions are included.
    pub fn operators(&self) -> impl Iterator<Item = (&str, usize, usize)> {
        self.operators.iter().map(|(name, &[before, after])| (&**name, before, after))
    }

    /// Returns the node count of the original model.
    pub fn nodes_before(&self) -> usize {
        self.operators().map(|(_, before, _)| before).sum()
    }

    /// Returns the node count of the folded model.
    pub fn nodes_after(&self) -> usize {
        self.operators().map(|(_, _, after)| after).sum()
    }

    /// Returns the size of the original model, including its external data.
    pub fn bytes_before(&self) -> u64 {
        self.bytes[Side::Before as usize]
    }

    /// Returns the size of the folded model, including its external data.
    pub fn bytes_after(&self) -> u64 {
        self.bytes[Side::After as usize]
    }

    /// Returns the nodes with only constant inputs that were not folded, each with its reason.
    pub fn left(&self) -> &[LeftNode] {
        &self.left
    }

    /// Returns the nodes that [fusions](crate::FoldOptions::fuse) removed.
    pub fn fused(&self) -> &[FusedNode] {
        &self.fused
    }

    /// Iterates over the applied rewrites in name order, with the count of each.
    /// [`skip_rewrite`](crate::FoldOptions::skip_rewrite) accepts these names.
    pub fn rewrites(&self) -> impl Iterator<Item = (&str, usize)> {
        self.rewrites.iter().map(|(&name, &count)| (name, count))
    }

    /// Returns the number of initializers that were not treated as constants because they are also
    /// inputs. See [`freeze_initializers`](crate::FoldOptions::freeze_initializers).
    pub fn overridable_initializers(&self) -> usize {
        self.overridable_initializers
    }

    /// Returns the number of samples that matched the original after a fixed dimension was
    /// [replaced](crate::FoldOptions::input_dims).
    pub fn checked_samples(&self) -> usize {
        self.checked_samples
    }

    /// Returns warnings about an incomplete fold, such as an opset that the executor does not
    /// support.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Returns the number of input sets on which both models matched, bitwise or within the
    /// tolerance.
    pub fn checked(&self) -> usize {
        self.checked
    }

    /// Returns the largest absolute difference in any output, or `None` without a check.
    pub fn largest_difference(&self) -> Option<f64> {
        self.largest_difference
    }

    /// Returns the path of the external data file, if one was written.
    pub fn data_file(&self) -> Option<&Path> {
        self.data_file.as_deref()
    }

    /// Records the operator counts of `model` and its size, `bytes`.
    pub(crate) fn record_model(&mut self, side: Side, model: &ModelProto, bytes: u64) {
        self.bytes[side as usize] = bytes;
        for (operator, count) in count_operators(model) {
            self.operators.entry(operator).or_default()[side as usize] += count;
        }
    }

    pub(crate) fn count_rewrite(&mut self, name: &'static str) {
        *self.rewrites.entry(name).or_default() += 1;
    }

    pub(crate) fn add_warning(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Adds a warning if the executor failed on any node, which the caller rarely expects.
    pub(crate) fn warn_of_failures(&mut self) {
        let mut failed = self.left.iter().filter(|node| node.reason() == Reason::Failed);
        if let Some(first) = failed.next() {
            self.warnings.push(format!("left {first}{}", format_more_suffix(failed.count())));
        }
    }
}

pub(crate) fn count_operators(model: &ModelProto) -> impl Iterator<Item = (String, usize)> {
    let mut counts = HashMap::default();
    for node in iter_all_nodes(model) {
        counts.entry((&node.domain, &node.op_type)).or_insert((node, 0)).1 += 1;
    }
    counts.into_values().map(|(node, count)| (node.format_qualified_op(), count))
}

/// Formats `bytes` with a binary unit, such as `1.5 MiB`.
pub(crate) fn format_size(bytes: u64) -> String {
    dlferry_codec::ByteSize(bytes).to_string()
}

/// Formats rows of a name and two values as aligned columns.
pub(crate) fn format_table(rows: &[[String; 3]]) -> String {
    let width = rows.iter().map(|row| row[0].chars().count()).max().unwrap_or(0).min(60);
    let format_row =
        |[name, first, second]: &[String; 3]| format!("{name:width$} {first:>11} {second:>11}");
    rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![[String::new(), "before".into(), "after".into()]];
        for (name, before, after) in self.operators().filter(|(_, before, after)| before != after) {
            rows.push([escape_control_chars(name), before.to_string(), after.to_string()]);
        }
        rows.push([
            "all nodes".into(),
            self.nodes_before().to_string(),
            self.nodes_after().to_string(),
        ]);
        let [before, after] = self.bytes.map(format_size);
        rows.push(["size".into(), before, after]);
        f.write_str(&format_table(&rows))?;
        for (name, count) in self.rewrites() {
            write!(f, "\napplied {count} {name}")?;
        }
        let mut patterns = BTreeMap::<String, usize>::new();
        for node in &self.fused {
            *patterns.entry(node.format_pattern()).or_default() += 1;
        }
        for (pattern, count) in patterns {
            write!(f, "\nfused {count} {pattern}")?;
        }
        if let count @ 1.. = self.overridable_initializers {
            let subject = if count == 1 {
                "initializer that is also an input"
            } else {
                "initializers that are also inputs"
            };
            write!(
                f,
                "\nskipped {count} {subject}; override with freeze_initializers (--freeze-initializers)"
            )?;
        }
        if self.checked_samples > 0 {
            write!(f, "\neach of {} samples matches the original", self.checked_samples)?;
        }
        Ok(())
    }
}
