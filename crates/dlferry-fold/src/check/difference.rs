//! The measured difference between two values.

use std::fmt;

/// The difference between a value and its expected value.
#[derive(Clone, Debug, Default)]
pub struct Difference {
    pub(super) largest: f64,
    /// `None` if the value has no numbers, and NaN if their similarity is undefined.
    pub(super) cosine_similarity: Option<f64>,
    pub(super) mismatch: Option<String>,
}

impl PartialEq for Difference {
    fn eq(&self, other: &Self) -> bool {
        (self.largest, self.cosine_similarity(), self.mismatch())
            == (other.largest, other.cosine_similarity(), other.mismatch())
    }
}

impl Difference {
    /// Creates a difference in dtype, shape or kind, for which no elements can be compared.
    pub(super) fn new_incomparable(mismatch: String) -> Self {
        Self { largest: f64::INFINITY, cosine_similarity: Some(f64::NAN), mismatch: Some(mismatch) }
    }

    /// Returns the largest absolute difference between two elements. It is infinite if the types
    /// cannot be compared, or if only one of two elements is NaN.
    pub fn largest(&self) -> f64 {
        self.largest
    }

    /// Returns the cosine similarity of the two flattened tensors, from -1 to 1. Over several
    /// tensors or runs, it is the lowest. It is `None` if the value has no numbers, or if the
    /// [largest](Self::largest) difference is infinite.
    pub fn cosine_similarity(&self) -> Option<f64> {
        self.cosine_similarity.filter(|similarity| !similarity.is_nan())
    }

    /// Returns a human-readable description of the first mismatch, or `None` if the value is within
    /// the tolerance.
    pub fn mismatch(&self) -> Option<&str> {
        self.mismatch.as_deref()
    }

    /// Returns a predicate phrase for a report, such as "is the same".
    pub(super) fn format_summary(&self) -> String {
        let similarity = self.cosine_similarity().map(|s| format!(" (cosine similarity {s:.6})"));
        let similarity = similarity.unwrap_or_default();
        match (self.mismatch(), self.largest()) {
            (Some(mismatch), largest) if largest > 0.0 && largest.is_finite() => {
                format!("differs by up to {largest:.2e}{similarity}: {mismatch}")
            }
            (Some(mismatch), _) => format!("differs: {mismatch}"),
            (None, 0.0) => "is the same".into(),
            (None, largest) => format!(
                "is within the tolerance; the largest difference is {largest:.2e}{similarity}"
            ),
        }
    }

    /// Marks the difference of a weight as one that a check did not exercise.
    pub(super) fn mark_unexercised(&mut self) {
        let detail = self.mismatch.take().map(|mismatch| format!(": {mismatch}"));
        self.mismatch = Some(format!("not exercised by the check{}", detail.unwrap_or_default()));
    }

    /// Accumulates the difference of one `part` of the value, which `location` identifies.
    pub(super) fn add_part(&mut self, part: Self, location: impl fmt::Display) {
        self.largest = self.largest.max(part.largest);
        let similarities = self.cosine_similarity.into_iter().chain(part.cosine_similarity);
        self.cosine_similarity =
            similarities.reduce(|a, b| if a.is_nan() || a < b { a } else { b });
        if self.mismatch.is_none() {
            self.mismatch = part.mismatch.map(|mismatch| format!("{location}: {mismatch}"));
        }
    }
}
