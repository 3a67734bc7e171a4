//! Finds the first node at which two models diverge.
//!
//! The search compares the values that have the same name in both main graphs, in the first graph's
//! order. They are evaluated in groups, to bound the memory of each run.

use std::fmt;

use dlferry_bridge::{Result, Value};
use dlferry_codec::{
    Model,
    proto::{NodeProto, Text},
};
use dlferry_graph::{
    errors::is_fatal,
    graph::prune::{iter_defined_names, prune_graph},
    protos::{NodeExt, escape_control_chars, make_untyped_value_info},
    weights::estimate_stored_bytes,
};
use foldhash::HashSet;

use super::CompareOptions;
use crate::{
    Difference, Executor, Stage,
    check::runner::{Feeds, Runnable},
};

/// Number of values that the first run evaluates.
const INITIAL_GROUP_SIZE: usize = 32;
/// Target size of the values of each later run, estimated from the previous run.
const BYTES_PER_RUN: u64 = 256 << 20;
/// Maximum factor by which the group size grows between runs, since later values may be larger.
const MAX_GROWTH: u64 = 8;

/// A node whose result differs between two models. It is displayed as one line, with control
/// characters escaped.
#[derive(Clone, Debug, PartialEq)]
pub struct DifferingNode {
    name: String,
    op_type: String,
    output: String,
    difference: Difference,
}

impl DifferingNode {
    /// Returns the node's name in the first model, or the output's name if the node is unnamed.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the node's operator in the first model, prefixed with the domain unless that is the
    /// default domain.
    pub fn op_type(&self) -> &str {
        &self.op_type
    }

    /// Returns the name of the output that differs.
    pub fn output(&self) -> &str {
        &self.output
    }

    /// Returns the difference in that output.
    pub fn difference(&self) -> &Difference {
        &self.difference
    }
}

impl fmt::Display for DifferingNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let description = escape_control_chars(&self.difference.format_summary());
        write!(
            f,
            "{} {:?}: {:?} {description}",
            escape_control_chars(&self.op_type),
            self.name,
            self.output
        )
    }
}

/// Returns the first differing node upstream of `outputs`, or `None` if the executor fails to
/// evaluate a value.
pub fn find_first_differing_node(
    [first, second]: [&Model; 2],
    outputs: &[String],
    feeds: &Feeds,
    executor: &dyn Executor,
    options: &CompareOptions,
) -> Result<Option<DifferingNode>> {
    let upstream = extract_submodel(first, outputs.iter().map(|name| name.clone().into()));
    let shared: HashSet<&Text> =
        second.proto().graph.iter().flat_map(|graph| iter_defined_names(graph)).collect();
    let mut candidates: Vec<(&NodeProto, &Text)> = Vec::new();
    for node in upstream.proto().graph.iter().flat_map(|graph| &graph.node) {
        candidates.extend(
            node.output.iter().filter(|name| shared.contains(name)).map(|name| (node, name)),
        );
    }
    let tolerance = options.get_output_tolerance([first, second])?;
    let mut remaining = &candidates[..];
    let mut group_size = INITIAL_GROUP_SIZE;
    while !remaining.is_empty() {
        options.report_progress(
            Stage::Checking,
            candidates.len() - remaining.len(),
            candidates.len(),
        )?;
        let (group, later) = remaining.split_at(group_size.min(remaining.len()));
        remaining = later;
        let evaluate_group = |model| -> Result<Vec<Value>> {
            let submodel = extract_submodel(model, group.iter().map(|&(_, name)| name.clone()));
            Runnable::new(&submodel)?.run_model(executor, feeds)
        };
        let result =
            evaluate_group(first).and_then(|expected| Ok((expected, evaluate_group(second)?)));
        let (expected, actual) = match result {
            Err(error) if !is_fatal(&error) => return Ok(None),
            result => result?,
        };
        let bytes: u64 = expected.iter().map(estimate_stored_bytes).sum();
        let fitting_count = (group_size as u64).saturating_mul(BYTES_PER_RUN) / bytes.max(1);
        group_size = fitting_count.clamp(1, group_size as u64 * MAX_GROWTH) as usize;
        for ((node, output), (actual, expected)) in group.iter().zip(actual.iter().zip(&expected)) {
            let difference = tolerance.compare(actual, expected)?;
            if difference.mismatch().is_some() {
                let name = node.name.as_ref().filter(|name| !name.is_empty()).unwrap_or(output);
                return Ok(Some(DifferingNode {
                    name: name.to_string(),
                    op_type: node.format_qualified_op(),
                    output: output.to_string(),
                    difference,
                }));
            }
        }
    }
    Ok(None)
}

/// Returns the submodel of `model` that computes the values `names`.
pub fn extract_submodel(model: &Model, names: impl Iterator<Item = Text>) -> Model {
    let mut submodel = model.clone();
    prune_graph(
        submodel.proto_mut().graph.get_or_insert_default(),
        Vec::new(),
        names.map(make_untyped_value_info).collect(),
    );
    submodel
}
