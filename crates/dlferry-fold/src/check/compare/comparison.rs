//! The result of [`compare`](crate::compare()).

use std::{collections::BTreeMap, fmt};

use dlferry_graph::{errors::format_more_suffix, protos::escape_control_chars};

use super::DifferingNode;
use crate::{
    Difference,
    report::{format_size, format_table},
};

/// Maximum number of changes printed for each [`Part`]. The remainder is only counted.
const MAX_PRINTED_CHANGES: usize = 8;
/// Maximum number of characters printed for a description, since an attribute may contain thousands
/// of numbers.
const MAX_PRINTED_CHARS: usize = 300;

/// The kind of model element to which a [`Change`] applies. It is displayed in lower case, such as
/// `input`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Part {
    /// A graph input, with its index and type.
    Input,
    /// A graph output, with its index and type.
    Output,
    /// The opset version of a domain.
    Opset,
    /// A function's inputs, outputs, defaults and opsets.
    Function,
    /// A node's operator, inputs and attributes. A node is identified by the name of its first
    /// output.
    Node,
    /// An initializer, or a tensor in an attribute.
    Weight,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A model element that differs between the two models, or that only one of them has. It is
/// displayed as one line, with control characters escaped.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub(super) part: Part,
    pub(super) name: String,
    pub(super) sides: [Option<String>; 2],
    pub(super) difference: Option<Difference>,
}

impl Change {
    /// Returns the kind of element that changed.
    pub fn part(&self) -> Part {
        self.part
    }

    /// Returns the element's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns a human-readable description of the element in the first model, or `None` if it is
    /// absent there.
    pub fn first(&self) -> Option<&str> {
        self.sides[0].as_deref()
    }

    /// Returns a human-readable description of the element in the second model, or `None` if it is
    /// absent there.
    pub fn second(&self) -> Option<&str> {
        self.sides[1].as_deref()
    }

    /// Returns the numerical difference of a weight whose types differ at most in the float dtype,
    /// or whose change a check did not exercise.
    pub fn difference(&self) -> Option<&Difference> {
        self.difference.as_ref()
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, second) = (self.first().map(truncate_text), self.second().map(truncate_text));
        let description = match (first, second, &self.difference) {
            (Some(first), Some(second), Some(difference)) if first != second => {
                format!("{first} -> {second}, which {}", difference.format_summary())
            }
            (Some(both), _, Some(difference)) => format!("{both} {}", difference.format_summary()),
            (Some(first), Some(second), None) => format!("{first} -> {second}"),
            (Some(first), None, None) => format!("only in the first, {first}"),
            (None, second, _) => format!("only in the second, {}", second.unwrap_or_default()),
        };
        write!(f, "{} {:?}: {}", self.part, self.name, escape_control_chars(&description))
    }
}

fn truncate_text(text: &str) -> String {
    match text.char_indices().nth(MAX_PRINTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// The results of running both models.
#[derive(Clone, Debug, Default)]
pub(super) struct CheckResults {
    pub run_count: usize,
    pub outputs: Vec<(String, Difference)>,
    pub first_node: Option<DifferingNode>,
    /// The changed weights that the runs did not exercise. It is empty if an output differs.
    pub unexercised_weights: BTreeMap<String, Difference>,
    pub warnings: Vec<String>,
}

/// The differences between two models or checkpoints. It is displayed as a human-readable report.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub(super) operators: BTreeMap<String, [usize; 2]>,
    /// The number of inputs, outputs, nodes and weights in each model.
    pub(super) counts: Vec<(Part, [usize; 2])>,
    pub(super) weight_bytes: [u64; 2],
    /// True if a weight differs, but within the tolerance.
    pub(super) has_close_weights: bool,
    pub(super) changes: Vec<Change>,
    pub(super) results: Option<CheckResults>,
    /// The difference of each tensor, if two checkpoints were compared.
    pub(super) tensors: Option<Vec<(String, Difference)>>,
}

impl Comparison {
    /// Returns whether the models match.
    ///
    /// With a check, they match if they have the same outputs, each within the tolerance, and the
    /// runs exercised every changed weight. The [difference](Change::difference) of an unexercised
    /// weight is marked as such. Without a check, they match if there are no
    /// [changes](Self::changes). Between checkpoints, another float dtype is a change only if no
    /// tolerance was set.
    pub fn matches(&self) -> bool {
        match &self.results {
            Some(results) => {
                results.run_count > 0
                    && results.unexercised_weights.is_empty()
                    && self.outputs().all(|(_, difference)| difference.mismatch().is_none())
            }
            None => self.changes.is_empty(),
        }
    }

    /// Iterates over the operators in name order, with the node count of each in the first and the
    /// second model. Nodes in subgraphs and functions are included.
    pub fn operators(&self) -> impl Iterator<Item = (&str, usize, usize)> {
        self.operators.iter().map(|(name, &[first, second])| (&**name, first, second))
    }

    /// Returns the differences, grouped by [`Part`]. Node names, doc strings, metadata and the
    /// storage format of weights are ignored.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// Returns the number of times that the models were run. The runs stop at the first mismatch.
    pub fn checked(&self) -> usize {
        self.results.as_ref().map_or(0, |results| results.run_count)
    }

    /// Iterates over the outputs of both models, with the difference of each accumulated over all
    /// runs.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, &Difference)> {
        let outputs = self.results.iter().flat_map(|results| &results.outputs);
        outputs.map(|(name, difference)| (&**name, difference))
    }

    /// Iterates over the tensors of two checkpoints, with the difference of each. It is infinite
    /// for a tensor that is missing or has an incomparable type. Two models have no entries.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Difference)> {
        self.tensors.iter().flatten().map(|(name, difference)| (&**name, difference))
    }

    /// Returns the largest absolute difference in any output, or in any tensor of two checkpoints.
    /// It is `None` for two models without a check.
    pub fn largest_difference(&self) -> Option<f64> {
        self.outputs()
            .chain(self.tensors())
            .map(|(_, difference)| difference.largest())
            .reduce(f64::max)
    }

    /// Returns the lowest [cosine similarity](Difference::cosine_similarity) of any output, or of
    /// any tensor of two checkpoints. It is `None` if there is none, or if one cannot be compared.
    pub fn cosine_similarity(&self) -> Option<f64> {
        let mut total = Difference::default();
        self.outputs()
            .chain(self.tensors())
            .for_each(|(name, difference)| total.add_part(difference.clone(), name));
        total.cosine_similarity()
    }

    /// Returns the first node upstream of a mismatched output whose result differs from the value
    /// with the same name in the second model.
    pub fn first_differing_node(&self) -> Option<&DifferingNode> {
        self.results.as_ref()?.first_node.as_ref()
    }

    /// Returns warnings that weaken a match, such as an output that was all NaN in every run.
    pub fn warnings(&self) -> &[String] {
        self.results.as_ref().map_or(&[], |results| &results.warnings)
    }

    fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let make_row = |name: String, [a, b]: [usize; 2]| [name, a.to_string(), b.to_string()];
        let mut rows = vec![[String::new(), "first".into(), "second".into()]];
        let changed = self.operators.iter().filter(|(_, [first, second])| first != second);
        rows.extend(changed.map(|(name, &counts)| make_row(escape_control_chars(name), counts)));
        rows.extend(self.counts.iter().map(|&(part, counts)| make_row(format!("{part}s"), counts)));
        let [first, second] = self.weight_bytes.map(format_size);
        rows.push(["size of weights".into(), first, second]);
        f.write_str(&format_table(&rows))
    }

    /// Writes a line for each tensor of two checkpoints that is not identical, and a summary.
    fn write_tensors(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut changes = self.changes.iter().peekable();
        for (name, difference) in self.tensors() {
            match changes.next_if(|change| change.name == name) {
                Some(change) => write!(f, "\n{change}")?,
                None if difference.largest() == 0.0 => {}
                None => write!(f, "\nweight {name:?} {}", difference.format_summary())?,
            }
        }
        match (self.changes.len(), self.has_close_weights) {
            (0, false) => f.write_str("\nthe weights are the same"),
            (0, true) => f.write_str("\nthe weights are the same, within the tolerance"),
            (count, _) => write!(f, "\n{count} of {} weights differ", self.tensors().count()),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_table(f)?;
        if self.tensors.is_some() {
            return self.write_tensors(f);
        }
        for changes in self.changes.chunk_by(|a, b| a.part == b.part) {
            for change in changes.iter().take(MAX_PRINTED_CHANGES) {
                write!(f, "\n{change}")?;
            }
            if changes.len() > MAX_PRINTED_CHANGES {
                write!(
                    f,
                    "\nand {} more {}s",
                    changes.len() - MAX_PRINTED_CHANGES,
                    changes[0].part
                )?;
            }
        }
        if self.changes.is_empty() {
            let qualifier = if self.has_close_weights { ", within the tolerance" } else { "" };
            write!(f, "\nthe interfaces, nodes and weights are the same{qualifier}")?;
        }
        for (name, difference) in self.outputs() {
            write!(f, "\nresult {name:?} {}", escape_control_chars(&difference.format_summary()))?;
        }
        if let Some(node) = self.first_differing_node() {
            write!(f, "\nthe first node whose result differs is {node}")?;
        }
        if let Some(CheckResults { unexercised_weights, .. }) = &self.results
            && let Some(name) = unexercised_weights.keys().next()
        {
            let suffix = format_more_suffix(unexercised_weights.len() - 1);
            write!(
                f,
                "\nno match: the runs did not exercise every change to the weight {name:?}{suffix}"
            )?;
        }
        match (self.checked(), self.matches()) {
            (0, _) | (_, false) => Ok(()),
            (1, true) => f.write_str("\nthe results match in 1 run"),
            (runs, true) => write!(f, "\nthe results match in {runs} runs"),
        }
    }
}
