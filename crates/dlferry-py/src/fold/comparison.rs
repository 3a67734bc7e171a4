//! The result classes of `dlferry.compare`.

use std::collections::BTreeMap;

use dlferry::fold;
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyDict},
};

/// The result of comparing two models or checkpoints. It is true if they match, and prints as a report.
#[pyclass(name = "Comparison", module = "dlferry", frozen)]
pub(crate) struct PyComparison(pub fold::Comparison);

#[pymethods]
impl PyComparison {
    /// With a check, whether every output is within the tolerance. Without a check, whether
    /// `changes` is empty.
    #[getter]
    fn matches(&self) -> bool {
        self.0.matches()
    }

    /// The node count of each operator, in the first model and in the second.
    #[getter]
    fn operators(&self) -> BTreeMap<&str, (usize, usize)> {
        self.0.operators().map(|(name, first, second)| (name, (first, second))).collect()
    }

    /// The differences between the models' inputs, outputs, opsets, nodes and weights.
    #[getter]
    fn changes(&self) -> Vec<PyChange> {
        self.0.changes().iter().cloned().map(PyChange).collect()
    }

    /// The number of runs. The check stops at the first mismatch.
    #[getter]
    fn checked(&self) -> usize {
        self.0.checked()
    }

    /// The largest absolute difference in any output of a check, or in any tensor of checkpoints.
    #[getter]
    fn largest_difference(&self) -> Option<f64> {
        self.0.largest_difference()
    }

    /// The lowest cosine similarity of any output, if there was a check and each can be compared.
    #[getter]
    fn cosine_similarity(&self) -> Option<f64> {
        self.0.cosine_similarity()
    }

    /// After a mismatch, the first upstream node whose output differs.
    #[getter]
    fn first_differing_node(&self) -> Option<PyDifferingNode> {
        self.0.first_differing_node().cloned().map(PyDifferingNode)
    }

    /// The difference of each output over all runs, by output name.
    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_difference_dict(py, self.0.outputs())
    }

    /// The difference of each tensor of two checkpoints, by name. It is infinite for a tensor that
    /// is missing or has an incomparable type.
    #[getter]
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_difference_dict(py, self.0.tensors())
    }

    /// Limitations of the check. Each was also issued as a `RuntimeWarning`.
    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    fn __bool__(&self) -> bool {
        self.0.matches()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Comparison:\n{}>", self.0)
    }
}

fn to_difference_dict<'a, 'py>(
    py: Python<'py>,
    entries: impl Iterator<Item = (&'a str, &'a fold::Difference)>,
) -> PyResult<Bound<'py, PyDict>> {
    entries.map(|(name, difference)| (name, PyDifference(difference.clone()))).into_py_dict(py)
}

/// An item that only one model has, or that differs between the models.
#[pyclass(name = "Change", module = "dlferry", frozen)]
pub(crate) struct PyChange(fold::Change);

#[pymethods]
impl PyChange {
    /// The kind of item: "input", "output", "opset", "function", "node" or "weight".
    #[getter]
    fn part(&self) -> String {
        self.0.part().to_string()
    }

    /// The item's name. A node is identified by its first output.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// A description of the item in the first model, or None if it is absent.
    #[getter]
    fn first(&self) -> Option<&str> {
        self.0.first()
    }

    /// A description of the item in the second model, or None if it is absent.
    #[getter]
    fn second(&self) -> Option<&str> {
        self.0.second()
    }

    /// The difference between the elements, for a weight that changed at most its float dtype.
    #[getter]
    fn difference(&self) -> Option<PyDifference> {
        self.0.difference().cloned().map(PyDifference)
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}

/// A node whose output differs between two models.
#[pyclass(name = "DifferingNode", module = "dlferry", frozen)]
pub(crate) struct PyDifferingNode(fold::DifferingNode);

#[pymethods]
impl PyDifferingNode {
    /// The node's name in the first model, or that of the output if it has none.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The node's operator in the first model.
    #[getter]
    fn op_type(&self) -> &str {
        self.0.op_type()
    }

    /// The name of the output that differs.
    #[getter]
    fn output(&self) -> &str {
        self.0.output()
    }

    /// The difference in that output.
    #[getter]
    fn difference(&self) -> PyDifference {
        PyDifference(self.0.difference().clone())
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}

/// The difference between a value of the second model and that of the first.
#[pyclass(name = "Difference", module = "dlferry", frozen)]
pub(crate) struct PyDifference(fold::Difference);

#[pymethods]
impl PyDifference {
    /// The largest absolute difference between two elements. It is infinite if the shapes differ.
    #[getter]
    fn largest(&self) -> f64 {
        self.0.largest()
    }

    /// The cosine similarity of the flattened tensors, or None if it is undefined.
    #[getter]
    fn cosine_similarity(&self) -> Option<f64> {
        self.0.cosine_similarity()
    }

    /// A description of where the value exceeds the tolerance, or None if it does not.
    #[getter]
    fn mismatch(&self) -> Option<&str> {
        self.0.mismatch()
    }

    fn __repr__(&self) -> String {
        let mismatch = self.0.mismatch().map(|mismatch| format!(": {mismatch:?}"));
        format!("<Difference of up to {:.2e}{}>", self.0.largest(), mismatch.unwrap_or_default())
    }
}
