//! The result classes of `dlferry.fold`.

use std::{collections::BTreeMap, path::Path};

use dlferry::fold;
use pyo3::prelude::*;

/// The result of a fold. It prints as a table of the changed operator counts and the model sizes.
#[pyclass(name = "Report", module = "dlferry", frozen)]
pub(crate) struct PyReport {
    pub report: fold::Report,
    /// The folded model if `dst` was None: bytes for a path, and otherwise the same type as `src`.
    #[pyo3(get)]
    pub model: Option<Py<PyAny>>,
}

#[pymethods]
impl PyReport {
    /// The node count of each operator, before and after, including subgraphs and functions.
    #[getter]
    fn operators(&self) -> BTreeMap<&str, (usize, usize)> {
        self.report.operators().map(|(name, before, after)| (name, (before, after))).collect()
    }

    /// The node count of the original model.
    #[getter]
    fn nodes_before(&self) -> usize {
        self.report.nodes_before()
    }

    /// The node count of the folded model.
    #[getter]
    fn nodes_after(&self) -> usize {
        self.report.nodes_after()
    }

    /// The size of the original model, including its external data.
    #[getter]
    fn bytes_before(&self) -> u64 {
        self.report.bytes_before()
    }

    /// The size of the folded model, including its external data.
    #[getter]
    fn bytes_after(&self) -> u64 {
        self.report.bytes_after()
    }

    /// The nodes with only constant inputs that were not folded, each with the reason.
    #[getter]
    fn left(&self) -> Vec<PyLeftNode> {
        self.report.left().iter().cloned().map(PyLeftNode).collect()
    }

    /// The nodes that `fuse` has removed.
    #[getter]
    fn fused(&self) -> Vec<PyFusedNode> {
        self.report.fused().iter().cloned().map(PyFusedNode).collect()
    }

    /// The count of each applied rewrite, by the name that `skip_rewrites` accepts.
    #[getter]
    fn rewrites(&self) -> BTreeMap<&str, usize> {
        self.report.rewrites().collect()
    }

    /// The number of initializers that are also inputs, which only `freeze_initializers` folds.
    #[getter]
    fn overridable_initializers(&self) -> usize {
        self.report.overridable_initializers()
    }

    /// The number of samples that matched the original after a fixed dimension was replaced.
    #[getter]
    fn checked_samples(&self) -> usize {
        self.report.checked_samples()
    }

    /// The problems that limited the fold. Each was also issued as a `RuntimeWarning`.
    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.report.warnings().to_vec()
    }

    /// The number of check runs whose outputs were bit-identical, or within the tolerance.
    #[getter]
    fn checked(&self) -> usize {
        self.report.checked()
    }

    /// The largest absolute difference in any output during the check, or None without a check.
    #[getter]
    fn largest_difference(&self) -> Option<f64> {
        self.report.largest_difference()
    }

    /// The external data file, if one was written.
    #[getter]
    fn data_file(&self) -> Option<&Path> {
        self.report.data_file()
    }

    fn __str__(&self) -> String {
        self.report.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Report: {} nodes to {}>", self.nodes_before(), self.nodes_after())
    }
}

/// A node with only constant inputs that was not folded.
#[pyclass(name = "LeftNode", module = "dlferry", frozen)]
pub(crate) struct PyLeftNode(fold::LeftNode);

#[pymethods]
impl PyLeftNode {
    /// The node's name, or that of its first output if it has none.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The operator, prefixed with its domain and a dot unless it is a standard one.
    #[getter]
    fn op_type(&self) -> &str {
        self.0.op_type()
    }

    /// A machine-readable reason, such as "growth" or "random".
    #[getter]
    fn reason(&self) -> String {
        self.0.reason().to_string()
    }

    /// A human-readable reason.
    #[getter]
    fn message(&self) -> &str {
        self.0.message()
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}

/// A node that `fuse` has removed.
#[pyclass(name = "FusedNode", module = "dlferry", frozen)]
pub(crate) struct PyFusedNode(fold::FusedNode);

#[pymethods]
impl PyFusedNode {
    /// The node's name, or that of its first output if it has none.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The node's operator.
    #[getter]
    fn op_type(&self) -> &str {
        self.0.op_type()
    }

    /// The name of the node that this one was fused into, or None for a no-op such as `x + 0`.
    #[getter]
    fn target_name(&self) -> Option<&str> {
        self.0.target_name()
    }

    /// The original operator of the target node.
    #[getter]
    fn target_op_type(&self) -> Option<&str> {
        self.0.target_op_type()
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}
