//! Pairs each weight of the second model with its counterpart in the first, and lists the weights
//! that differ by more than the tolerance.
//!
//! The counterpart is the weight with the same name. For a new name, it is the nearest candidate of
//! the same shape, among the removed weights and the value that the first model computes under that
//! name.

use dlferry_bridge::{CopyPolicy, DTypeKind, Result, Scalar, Tensor, Value};
use dlferry_codec::{Model, internal::iter_all_nodes, proto::Text};
use dlferry_graph::{
    errors::is_fatal,
    graph::prune::iter_defined_names,
    protos::{is_constant_node, is_dequantize_node, is_gather_node},
};
use foldhash::{HashMap, HashSet};

use super::{Change, FIRST, Part, SECOND, first_node::extract_submodel};
use crate::{
    Difference, Executor, Tolerance,
    check::{
        runner::{Feeds, Runnable},
        tables::{Tables, list_value_names},
        values::compute_distance,
    },
};

/// Approximate number of elements sampled to find the nearest weight.
const SAMPLE_COUNT: usize = 256;

pub struct ChangedWeight {
    pub name: String,
    pub difference: Difference,
    /// The weight with the change reverted, or `None` for a table, whose change no run can fully
    /// exercise.
    pub reverted: Option<Value>,
}

/// A weight with the metadata needed to find its counterpart.
struct Weight {
    value: Value,
    samples: Vec<Scalar>,
    is_table: bool,
}

pub fn find_changed_weights(
    models: [&Model; 2],
    changes: &[Change],
    feeds: &Feeds,
    executor: &dyn Executor,
    tolerance: Tolerance,
) -> Result<Vec<ChangedWeight>> {
    let (changes, removed): (Vec<&Change>, Vec<&Change>) = changes
        .iter()
        .filter(|change| change.part == Part::Weight)
        // A weight may have changed only its dtype.
        .filter(|change| change.difference.as_ref().is_none_or(|d| d.mismatch().is_some()))
        .partition(|change| change.second().is_some());
    if changes.is_empty() {
        return Ok(Vec::new());
    }
    let tables = models.map(Tables::from_model);
    let read = |side: usize, change: &Change| -> Result<Weight> {
        let (model, name) = (models[side], change.name());
        let mut value = model.tensor(name)?.to_value(CopyPolicy::IfNeeded)?;
        let is_table = tables[side].contains(name) && value.as_tensor().is_ok_and(|t| t.len() > 1);
        if is_table && change.first() != change.second() {
            value = dequantize_table(model, name, executor)?.unwrap_or(value);
        }
        Ok(Weight::new(value, is_table))
    };
    let removed = removed.iter().map(|change| read(FIRST, change)).collect::<Result<Vec<_>>>()?;
    let computed = evaluate_added_names(models[FIRST], &changes, feeds, executor)?;
    let nested_names = list_nested_outputs(models[FIRST]);

    let mut changed_weights = Vec::new();
    for change in changes {
        let (name, weight) = (change.name(), read(SECOND, change)?);
        let same_name = change.first().map(|_| read(FIRST, change)).transpose()?;
        let is_table = weight.is_table || same_name.as_ref().is_some_and(|other| other.is_table);
        let counterparts = match &same_name {
            Some(other) => vec![other],
            // A subgraph's value cannot be evaluated, and non-table integers are shapes or axes.
            None if list_value_names(name).any(|name| nested_names.contains(name)) => continue,
            None if !is_table && !is_float(&weight.value) => continue,
            None => {
                let removed = removed.iter().filter(|other| other.is_table == is_table);
                weight.find_nearest_weights(computed.get(name).into_iter().chain(removed))
            }
        };
        let mut changed_weight = None;
        for counterpart in counterparts {
            let expected = match convert_to_dtype_like(&counterpart.value, &weight.value) {
                Some(expected) => expected,
                None if is_table => counterpart.value.clone(),
                None => continue,
            };
            let difference = tolerance.compare(&weight.value, &expected)?;
            // A converter may round differently.
            if difference.mismatch().is_none()
                || tolerance.compare(&weight.value, &counterpart.value)?.mismatch().is_none()
            {
                changed_weight = None;
                break;
            }
            let revert = || tolerance.revert_mismatches(&weight.value, &expected);
            let reverted = (!is_table).then(revert).transpose()?;
            changed_weight.get_or_insert(ChangedWeight { name: name.into(), difference, reverted });
        }
        changed_weights.extend(changed_weight);
    }
    Ok(changed_weights)
}

impl Weight {
    fn new(value: Value, is_table: bool) -> Self {
        let get_samples = |tensor: &Tensor| {
            Ok(tensor.scalars()?.step_by((tensor.len() / SAMPLE_COUNT) | 1).collect())
        };
        let samples = value.as_tensor().and_then(get_samples).unwrap_or_default();
        Self { value, samples, is_table }
    }

    /// Returns the `candidates` of the same shape whose samples are nearest to this weight's.
    fn find_nearest_weights<'a>(
        &self,
        candidates: impl Iterator<Item = &'a Self>,
    ) -> Vec<&'a Self> {
        let get_distance = |other: &Self| {
            self.samples
                .iter()
                .zip(&other.samples)
                .map(|(&a, &b)| compute_distance(a, b))
                .sum::<f64>()
        };
        let has_same_shape = |other: &&Self| matches!([&self.value, &other.value], [Value::Tensor(a), Value::Tensor(b)] if a.shape() == b.shape());
        let mut candidates: Vec<_> = candidates.filter(has_same_shape).collect();
        let minimum = candidates.iter().map(|c| get_distance(c)).fold(f64::INFINITY, f64::min);
        candidates.retain(|candidate| get_distance(candidate) == minimum);
        candidates
    }
}

fn is_float(value: &Value) -> bool {
    value.as_tensor().is_ok_and(|tensor| tensor.dtype().kind() == DTypeKind::Float)
}

/// Converts `value` to the dtype of `target`. Returns `None` if the shapes differ, only one is a
/// float tensor, or an element overflows.
fn convert_to_dtype_like(value: &Value, target: &Value) -> Option<Value> {
    let (Value::Tensor(tensor), Value::Tensor(target)) = (value, target) else {
        return (value.to_string() == target.to_string()).then(|| value.clone());
    };
    if tensor.shape() != target.shape() {
        return None;
    }
    if tensor.dtype() == target.dtype() {
        return Some(value.clone());
    }
    if !is_float(value) || target.dtype().kind() != DTypeKind::Float {
        return None;
    }
    tensor.astype_checked(target.dtype()).ok().map(Value::from)
}

/// Evaluates the values that the main graph of `model` computes under the names of the added
/// weights.
fn evaluate_added_names<'a>(
    model: &Model,
    changes: &[&'a Change],
    feeds: &Feeds,
    executor: &dyn Executor,
) -> Result<HashMap<&'a str, Weight>> {
    let defined: HashSet<&Text> =
        model.proto().graph.iter().flat_map(|g| iter_defined_names(g)).collect();
    let added =
        changes.iter().filter(|change| change.first().is_none()).map(|change| change.name());
    let names: Vec<&str> = added.filter(|&name| defined.contains(&Text::from(name))).collect();
    let values =
        evaluate_names(model, names.iter().map(|&name| name.into()).collect(), feeds, executor)?;
    Ok(names.into_iter().zip(values.into_iter().map(|value| Weight::new(value, false))).collect())
}

/// Returns the output names of the non-Constant nodes in subgraphs and functions.
fn list_nested_outputs(model: &Model) -> HashSet<&str> {
    let proto = model.proto();
    let nodes = iter_all_nodes(proto).filter(|node| !is_constant_node(node));
    let mut names: HashSet<&Text> = nodes.flat_map(|node| &node.output).collect();
    for name in proto.graph.iter().flat_map(|graph| iter_defined_names(graph)) {
        names.remove(name);
    }
    names.into_iter().filter_map(|name| std::str::from_utf8(name).ok()).collect()
}

/// Dequantizes the whole table `name`, if a DequantizeLinear consumes it or rows gathered from it.
fn dequantize_table(model: &Model, name: &str, executor: &dyn Executor) -> Result<Option<Value>> {
    let mut model = model.clone();
    let mut sources = vec![Text::from(name)];
    for node in &mut model.proto_mut().graph.get_or_insert_default().node {
        if !node.input.first().is_some_and(|input| sources.contains(input)) {
            continue;
        }
        if is_gather_node(node) {
            sources.extend(node.output.clone());
        } else if is_dequantize_node(node) {
            node.input[0] = sources.swap_remove(0);
            let outputs = node.output.clone();
            return Ok(evaluate_names(&model, outputs, &Feeds::new(), executor)?.pop());
        }
    }
    Ok(None)
}

/// Evaluates the values `names` in the main graph of `model`. Returns an empty list if the executor
/// fails.
fn evaluate_names(
    model: &Model,
    names: Vec<Text>,
    feeds: &Feeds,
    executor: &dyn Executor,
) -> Result<Vec<Value>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    match Runnable::new(&extract_submodel(model, names.into_iter()))?.run_model(executor, feeds) {
        Err(error) if !is_fatal(&error) => Ok(Vec::new()),
        result => result,
    }
}
