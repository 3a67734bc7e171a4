//! Runs a model on inputs that it accepts.

use dlferry_bridge::{DTypeKind, Error, Result, Value, ValueType, bail, error};
use dlferry_codec::{Model, internal::edit_all_nodes};
use dlferry_graph::{
    errors::is_fatal, ops::make_seed_attribute, protos::decode_text, weights::WeightReader,
};
use foldhash::{HashMap, HashSet};

use super::{
    inputs::{CheckRuns, InputStrategy, Inputs},
    stripped_model::StrippedModel,
};
use crate::{Executor, evaluate::align_value};

/// Initializers of at least this many bytes are passed to the executor as inputs.
const MIN_FED_BYTES: usize = 16 << 10;

pub type Feeds = Vec<(String, Value)>;

/// Returns a copy of `model` with a seed for each random operator, so that two models draw the same
/// numbers.
pub fn add_seeds(model: &Model) -> Model {
    let mut model = model.clone();
    edit_all_nodes(model.proto_mut(), &mut |node| node.attribute.extend(make_seed_attribute(node)));
    model
}

/// A serialized model with its large weights split off, ready for an executor.
pub struct Runnable {
    bytes: Vec<u8>,
    weights: Feeds,
    /// The type of each graph input, including those with a default.
    inputs: HashMap<String, ValueType>,
    output_count: usize,
}

impl Runnable {
    pub fn new(model: &Model) -> Result<Self> {
        let stripped = StrippedModel::new(&add_seeds(model), |_| MIN_FED_BYTES);
        let mut weights = Feeds::new();
        // A graph may list the same initializer twice.
        let mut seen = HashSet::default();
        for tensor in stripped.weights.iter().filter(|tensor| seen.insert(&tensor.name)) {
            weights.push((
                decode_text(&tensor.name).into(),
                align_value(WeightReader(model).read_value(tensor)?)?,
            ));
        }
        let inputs = model.proto().graph.iter().flat_map(|graph| &graph.input);
        let inputs =
            inputs.map(|input| (decode_text(&input.name).into(), input.value_type())).collect();
        Ok(Self {
            bytes: stripped.model.to_bytes()?,
            weights,
            inputs,
            output_count: model.outputs().len(),
        })
    }

    /// Runs the model on those of `feeds` that match one of its inputs. Floats are cast to the
    /// input's float dtype.
    pub fn run_model(
        &self,
        executor: &dyn Executor,
        feeds: &[(String, Value)],
    ) -> Result<Vec<Value>> {
        let mut inputs = Vec::new();
        for (name, value) in feeds {
            if let Some(declared) = self.inputs.get(name) {
                inputs.push((&**name, cast_floats(value, declared)?));
            }
        }
        let fed: HashSet<&str> = inputs.iter().map(|input| input.0).collect();
        let weights = self.weights.iter().filter(|(name, _)| !fed.contains(&**name));
        inputs.extend(weights.map(|(name, value)| (&**name, value.clone())));
        check_output_count(executor.run_values(&self.bytes, &inputs)?, self.output_count)
    }

    /// Runs the model with the first of `strategies` that it accepts, and removes the earlier
    /// strategies. If none is accepted, the error is prefixed with `hint`.
    pub fn run_with_accepted_inputs(
        &self,
        executor: &dyn Executor,
        inputs: &Inputs<'_>,
        strategies: &mut Vec<InputStrategy>,
        run: usize,
        hint: &str,
    ) -> Result<(Feeds, Vec<Value>)> {
        try_strategies(inputs, strategies, run, hint, |feeds| self.run_model(executor, feeds))
    }
}

/// Calls `run_model` on generated inputs for `model`, preferably a batch of one sample, until it
/// succeeds. Returns those inputs, which include `supplied` and have `dims`, and the result.
pub fn find_accepted_inputs<T>(
    model: &Model,
    supplied: &[(String, Value)],
    dims: &[(String, i64)],
    run_model: impl Fn(&[(String, Value)]) -> Result<T>,
) -> Result<(Vec<(String, Value)>, T)> {
    let runs = CheckRuns { count: 1, inputs: supplied.into(), dims: dims.into() };
    let inputs = Inputs::new(model, model, &runs, u64::MAX)?;
    let mut strategies = inputs.list_strategies();
    strategies.sort_by_key(|strategy| !strategy.has_one_sample());
    let hint = format!(
        "the model does not run on generated inputs; {}pass inputs with --input",
        inputs.format_dims_hint("--dim")
    );
    try_strategies(&inputs, &mut strategies, 0, &hint, run_model)
}

/// Implements [`Runnable::run_with_accepted_inputs`] for any function `run_model`.
fn try_strategies<T>(
    inputs: &Inputs<'_>,
    strategies: &mut Vec<InputStrategy>,
    run: usize,
    hint: &str,
    run_model: impl Fn(&[(String, Value)]) -> Result<T>,
) -> Result<(Feeds, T)> {
    let mut failures = Vec::new();
    while let Some(strategy) = strategies.first() {
        inputs.on_attempt.map_or(Ok(()), |on_attempt| on_attempt())?;
        let result = inputs.make_feeds(strategy, run).and_then(|feeds| {
            let outputs = run_model(&feeds)?;
            Ok((feeds, outputs))
        });
        match result {
            Err(error) if !is_fatal(&error) => {
                // With unsafe integers, a random index may have caused the failure.
                let failed = strategies.remove(0);
                if failed.has_safe_integers() {
                    failures.push(error);
                }
            }
            result => return result,
        }
    }
    Err(select_most_frequent_error(failures).context(hint))
}

/// Casts the float tensors in `value` to the float dtype that `declared` has.
pub fn cast_floats(value: &Value, declared: &ValueType) -> Result<Value> {
    match (value, declared) {
        (Value::Tensor(tensor), &ValueType::Tensor(dtype, _))
            if tensor.dtype() != dtype
                && [tensor.dtype().kind(), dtype.kind()] == [DTypeKind::Float; 2] =>
        {
            tensor.astype(dtype).map(Value::from)
        }
        (Value::Sequence(items), ValueType::Sequence(item_type)) => {
            let items = items.iter().map(|item| cast_floats(item, item_type));
            items.collect::<Result<_>>().map(Value::Sequence)
        }
        (_, ValueType::Optional(inner)) => cast_floats(value, inner),
        _ => Ok(value.clone()),
    }
}

/// Returns `outputs`, or an error if their number is not `expected_count`.
pub fn check_output_count(outputs: Vec<Value>, expected_count: usize) -> Result<Vec<Value>> {
    if outputs.len() != expected_count {
        bail!(
            Runtime,
            "expected {expected_count} outputs from the executor, got {}",
            outputs.len()
        );
    }
    Ok(outputs)
}

/// Returns the most frequent error, ignoring digits. It is the least likely to have been caused by
/// the generated inputs.
fn select_most_frequent_error(mut failures: Vec<Error>) -> Error {
    let strip_digits = |error: &Error| error.to_string().replace(|c: char| c.is_ascii_digit(), "");
    let messages: Vec<String> = failures.iter().map(strip_digits).collect();
    let count_occurrences =
        |index: &usize| messages.iter().filter(|&other| *other == messages[*index]).count();
    match (0..messages.len()).rev().max_by_key(count_occurrences) {
        Some(index) => failures.swap_remove(index),
        None => error!(
            Runtime,
            "the model rejects every generated input: expected at least one successful run"
        ),
    }
}
