//! `dlferry.ModelMetadata`.

use std::collections::BTreeMap;

use pyo3::prelude::*;

/// A model's metadata, under onnxruntime's attribute names. A missing string is empty.
#[pyclass(name = "ModelMetadata", module = "dlferry", frozen, get_all)]
pub(crate) struct PyModelMetadata {
    /// The tool that wrote the model.
    producer_name: String,
    /// The model's namespace, such as "org.example".
    domain: String,
    /// The model's version, or None if it is unset.
    version: Option<i64>,
    /// The model's doc string.
    description: String,
    /// The name of the main graph.
    graph_name: String,
    /// The doc string of the main graph.
    graph_description: String,
    /// The model's `metadata_props`.
    custom_metadata_map: BTreeMap<String, String>,
}

impl From<dlferry::ModelMetadata> for PyModelMetadata {
    fn from(metadata: dlferry::ModelMetadata) -> Self {
        Self {
            producer_name: metadata.producer_name,
            domain: metadata.domain,
            version: metadata.version,
            description: metadata.description,
            graph_name: metadata.graph_name,
            graph_description: metadata.graph_description,
            custom_metadata_map: metadata.custom,
        }
    }
}

#[pymethods]
impl PyModelMetadata {
    fn __repr__(&self) -> String {
        format!("<dlferry.ModelMetadata of {:?} by {:?}>", self.graph_name, self.producer_name)
    }
}
