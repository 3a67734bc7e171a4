//! Checks a model whose fixed dimensions were replaced against the original, sample by sample.
//!
//! The resized model first runs with the old dimensions. It then runs on a larger batch, and the
//! original runs on each *window* of that batch: as many consecutive samples as it accepts.

use dlferry_bridge::{
    ByteOrder, CopyPolicy, Dim, Result, Scalar, StringTensor, Value, ValueType, bail,
};
use dlferry_codec::{
    Model,
    internal::{edit_all_nodes, iter_all_nodes, iter_subgraphs},
};
use dlferry_graph::{
    errors::is_fatal,
    graph::{Graph, GraphKind, NodeId, Origin, ROOT, Table, ValueId, make_unique_name},
    protos::{NodeExt, decode_text, escape_control_chars, get_label, make_untyped_value_info},
};
use foldhash::HashMap;

use super::{
    CheckRuns, Tolerance,
    inputs::{InputStrategy, Inputs},
    runner::{Feeds, Runnable},
    values::from_le_bytes,
};
use crate::{Executor, FoldOptions, Report, Stage};

/// The number of windows in the checked batch, unless a larger batch size is requested.
const MIN_WINDOWS: i64 = 3;
/// The limit on that number, which bounds the time and memory for a large batch size.
const MAX_WINDOWS: i64 = 8;
/// The number of intermediate values that one run returns in the search for a mismatch.
const VALUES_PER_RUN: usize = 128;

/// A fixed input dimension that is replaced.
pub struct ReplacedDim {
    /// The name of the dimension in the resized model.
    pub name: String,
    pub old: i64,
    /// The requested value, or `None` if the dimension stays dynamic.
    pub new: Option<i64>,
    /// The lowest axis on which an input has the dimension.
    pub axis: usize,
}

impl ReplacedDim {
    /// Returns whether the indices along the dimension must be independent samples. Along any other
    /// dimension, such as an image's height, the original already combines them.
    pub fn is_batch(&self) -> bool {
        self.axis == 0 || self.old == 1
    }
}

/// One run of the resized model, and one window of it for the original.
struct Window<'a> {
    feeds: &'a Feeds,
    original_feeds: Feeds,
    /// The number of samples in a window.
    len: i64,
    index: i64,
    count: i64,
}

struct SampleCheck<'a> {
    original: &'a Model,
    resized: &'a Model,
    runnables: [Runnable; 2],
    replaced_dims: &'a [ReplacedDim],
    executor: &'a dyn Executor,
    options: &'a FoldOptions,
    tolerance: Tolerance,
}

/// Returns an error that names a node unless `resized` computes what `original` does for each
/// sample.
pub fn check_samples(
    original: &Model,
    resized: &Model,
    replaced_dims: &[ReplacedDim],
    executor: &dyn Executor,
    options: &FoldOptions,
    report: &mut Report,
) -> Result<()> {
    let resized = &name_nodes(resized);
    let runnables = [Runnable::new(original)?, Runnable::new(resized)?];
    let tolerance = options.get_sample_tolerance(original)?;
    let check =
        SampleCheck { original, resized, runnables, replaced_dims, executor, options, tolerance };
    let runs = check.make_runs(None)?;
    let inputs = Inputs::new(resized, resized, &runs, options.memory_limit)?;
    let mut strategies = inputs.list_strategies();
    let hint = &inputs.format_hint("the original model");
    // Boolean inputs alternate between runs, so a second run takes the other branch.
    let has_branches = iter_all_nodes(original.proto()).flat_map(iter_subgraphs).next().is_some();
    for run in 0..options.check.count.max(1 + usize::from(has_branches)) {
        let (feeds, _) = check.runnables[0].run_with_accepted_inputs(
            executor,
            &inputs,
            &mut strategies,
            run,
            hint,
        )?;
        if let Some(cause) = check.find_mismatch(&feeds, None, 1)? {
            bail!(
                Shape,
                "a constant that contains a replaced dimension cannot be resized: {cause}"
            );
        }
        for dim in replaced_dims.iter().filter(|dim| run == 0 || dim.is_batch()) {
            check.check_dim(dim, &strategies[0], run, report).map_err(|error| {
                error.context(format_args!("cannot replace {} on axis {}", dim.old, dim.axis))
            })?;
        }
    }
    Ok(())
}

/// Returns a copy of `model` in which each node has a name, for the executor's error messages.
fn name_nodes(model: &Model) -> Model {
    let nodes = iter_all_nodes(model.proto());
    let mut names = nodes.filter_map(|node| node.name.clone()).collect();
    let (mut model, mut suffix) = (model.clone(), 0);
    edit_all_nodes(model.proto_mut(), &mut |node| {
        if decode_text(&node.name).is_empty() {
            node.name = Some(make_unique_name(&mut names, &mut suffix, &get_label(node)));
        }
    });
    model
}

impl SampleCheck<'_> {
    /// Compares both models with a multiple of the old value of `dim`, and records the result.
    fn check_dim(
        &self,
        dim: &ReplacedDim,
        strategy: &InputStrategy,
        run: usize,
        report: &mut Report,
    ) -> Result<()> {
        let make_feeds = |length| {
            let runs = self.make_runs(Some((dim, length)))?;
            Inputs::new(self.resized, self.resized, &runs, self.options.memory_limit)?
                .make_feeds(strategy, run)
        };
        let count = match dim.is_batch() {
            true => (dim.new.unwrap_or(0) / dim.old).clamp(MIN_WINDOWS, MAX_WINDOWS),
            false => 2,
        };
        let length = dim.old.saturating_mul(count);
        let result =
            make_feeds(length).and_then(|feeds| self.find_mismatch(&feeds, Some(dim), count));
        let cause = match (result, dim.new) {
            (Ok(None), _) => {
                report.checked_samples += length as usize;
                return Ok(());
            }
            (Ok(Some(cause)), _) if dim.is_batch() => bail!(Shape, "{cause}"),
            (Ok(Some(cause)), _) => cause,
            // Only the requested value of such a dimension must be valid.
            (Err(error), Some(new)) if !dim.is_batch() && !is_fatal(&error) => {
                self.runnables[1].run_model(self.executor, &make_feeds(new)?)?;
                format!("the model does not run with {length}")
            }
            (Err(error), _) => return Err(error),
        };
        report.add_warning(format!(
            "{} on axis {} is not a batch size, so the original cannot confirm the outputs for another value: {cause}",
            dim.old, dim.axis
        ));
        Ok(())
    }

    /// Returns the caller's check inputs and dimensions, adapted so that each replaced dimension
    /// has its old value, except the one in `changed`.
    fn make_runs(&self, changed: Option<(&ReplacedDim, i64)>) -> Result<CheckRuns> {
        let mut runs = self.options.check.clone();
        for dim in self.replaced_dims {
            let changed = changed.filter(|(other, _)| other.name == dim.name);
            let length = changed.map_or(dim.old, |(_, length)| length);
            runs.dims.retain(|(name, _)| *name != dim.name);
            runs.dims.push((dim.name.clone(), length));
            runs.inputs = self.select_inputs(&runs.inputs, dim, 0, length)?;
        }
        Ok(runs)
    }

    /// Applies [`select_range`] to each axis of `feeds` that has the dimension `dim`.
    fn select_inputs(
        &self,
        feeds: &Feeds,
        dim: &ReplacedDim,
        start: i64,
        len: i64,
    ) -> Result<Feeds> {
        let inputs = self.resized.inputs();
        let types: HashMap<&str, &ValueType> =
            inputs.iter().map(|input| (input.name(), input.value_type())).collect();
        let mut feeds = feeds.clone();
        for (name, value) in &mut feeds {
            let dims = types.get(&**name).and_then(|declared| declared.shape()).unwrap_or_default();
            for (axis, declared) in dims.iter().enumerate() {
                if matches!(declared, Dim::Named(name) if *name == dim.name) {
                    *value = select_range(value, axis, start, len)?;
                }
            }
        }
        Ok(feeds)
    }

    /// Runs the resized model on `feeds`, and the original on each of `count` windows along `dim`.
    /// Returns a description of the node that causes the first mismatch.
    fn find_mismatch(
        &self,
        feeds: &Feeds,
        dim: Option<&ReplacedDim>,
        count: i64,
    ) -> Result<Option<String>> {
        let [original, resized] = &self.runnables;
        let actual = resized.run_model(self.executor, feeds)?;
        let mut previous = Vec::new();
        for index in 0..count {
            self.options.report_progress(Stage::Checking, index as usize, count as usize)?;
            let original_feeds = match dim {
                Some(dim) => self.select_inputs(feeds, dim, index * dim.old, dim.old)?,
                None => feeds.clone(),
            };
            let len = dim.map_or(0, |dim| dim.old);
            let window = Window { feeds, original_feeds, len, index, count };
            let expected = original.run_model(self.executor, &window.original_feeds)?;
            for (output_index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                if let Some(mismatch) = self.compare_window(&window, actual, expected)? {
                    return self.describe_cause(&window, output_index, mismatch).map(Some);
                }
            }
            if index == 1 && dim.is_some_and(ReplacedDim::is_batch) {
                let cause = self.find_hidden_mismatch(&window, &expected, &previous)?;
                if cause.is_some() {
                    return Ok(cause);
                }
            }
            previous = expected;
        }
        Ok(None)
    }

    /// Compares the intermediate values if an output of the original is the same in `expected` and
    /// in the `previous` window. Such an output, like that of a detector that finds nothing in
    /// random pixels, matches even if the samples are combined.
    fn find_hidden_mismatch(
        &self,
        window: &Window<'_>,
        expected: &[Value],
        previous: &[Value],
    ) -> Result<Option<String>> {
        let graph = &self.import_original()?;
        let is_variable = find_variable_values(graph);
        let mut is_inconclusive = false;
        for (&output, (value, previous)) in
            graph[ROOT].outputs.iter().zip(expected.iter().zip(previous))
        {
            if !is_variable[output] || self.tolerance.compare(value, previous)?.mismatch().is_some()
            {
                continue;
            }
            if is_all_nan(value) {
                return Ok(Some(format!(
                    "output {:?} of the original is NaN for the check's inputs; pass valid ones with check_inputs (--check 1 -i NAME=FILE)",
                    graph[output].name
                )));
            }
            is_inconclusive = true;
        }
        if !is_inconclusive {
            return Ok(None);
        }
        for values in list_variable_results(graph, &is_variable).chunks(VALUES_PER_RUN) {
            let [actual, expected] = self.compute_values(window, graph, values)?;
            for (&value, (actual, expected)) in values.iter().zip(actual.iter().zip(&expected)) {
                // Where the batch is merged with another axis, the indices of a sample are unknown.
                let shapes = [get_shape(actual), get_shape(expected)];
                let mut dims = shapes[0].iter().zip(&shapes[1]);
                let has_known_layout = dims.all(|(&new, &old)| {
                    new == old || (old == window.len && new == old * window.count)
                });
                if has_known_layout
                    && shapes[0].len() == shapes[1].len()
                    && let Some(mismatch) = self.compare_window(window, actual, expected)?
                    && let Some(node) = graph.producer(value)
                {
                    return Ok(Some(describe_node(graph, node, &mismatch)));
                }
            }
        }
        Ok(None)
    }

    fn import_original(&self) -> Result<Graph> {
        let proto = self.original.proto();
        let main = proto.graph.as_deref().cloned().unwrap_or_default();
        Graph::import(main, GraphKind::from_model(proto), &proto.opset_import)
    }

    /// Compares the part of `actual` that belongs to `window` with `expected`. A value that has not
    /// grown is compared as a whole.
    fn compare_window(
        &self,
        window: &Window<'_>,
        actual: &Value,
        expected: &Value,
    ) -> Result<Option<String>> {
        if let (Value::Sequence(actual), Value::Sequence(expected)) = (actual, expected)
            && actual.len() == expected.len()
        {
            let mut results =
                actual.iter().zip(expected).map(|(a, b)| self.compare_window(window, a, b));
            return results.find_map(Result::transpose).transpose();
        }
        let old_shape = get_shape(expected);
        let mut dims = get_shape(actual).into_iter().zip(old_shape.iter().copied()).enumerate();
        let grown =
            dims.find(|&(_, (new, old))| new != old && new == old.saturating_mul(window.count));
        // If `[1, 6]` has become `[1, 12]`, the samples are not on the axis that was the batch.
        let grown = grown.filter(|&(axis, (_, old))| {
            old == window.len || !old_shape[..axis].contains(&window.len)
        });
        let actual = match grown {
            Some((axis, (_, old))) => select_range(actual, axis, window.index * old, old)?,
            None => actual.clone(),
        };
        Ok(self.tolerance.compare(&actual, expected)?.mismatch().map(Into::into))
    }

    /// Searches upstream from a mismatched output for a node whose variable inputs all match.
    fn describe_cause(
        &self,
        window: &Window<'_>,
        output_index: usize,
        mut mismatch: String,
    ) -> Result<String> {
        let graph = &self.import_original()?;
        let is_variable = find_variable_values(graph);
        let mut unexamined = list_variable_results(graph, &is_variable);
        let mut mismatches = HashMap::<ValueId, Option<String>>::default();
        let mut value = graph[ROOT].outputs[output_index];
        'walk: while let Some(node) = graph.producer(value) {
            let inputs = list_used_values(graph, node).into_iter();
            for input in
                inputs.filter(|&input| is_variable[input] && graph.producer(input).is_some())
            {
                while !mismatches.contains_key(&input) && !unexamined.is_empty() {
                    let values =
                        unexamined.split_off(unexamined.len().saturating_sub(VALUES_PER_RUN));
                    let [actual, expected] = self.compute_values(window, graph, &values)?;
                    for (value, (a, b)) in values.into_iter().zip(actual.iter().zip(&expected)) {
                        mismatches.insert(value, self.compare_window(window, a, b)?);
                    }
                }
                if let Some(Some(input_mismatch)) = mismatches.get(&input) {
                    (value, mismatch) = (input, input_mismatch.clone());
                    continue 'walk;
                }
            }
            return Ok(describe_node(graph, node, &mismatch));
        }
        Ok(format!("output {:?} differs: {mismatch}", graph[value].name))
    }

    /// Runs the resized and the original model with `values` as their outputs.
    fn compute_values(
        &self,
        window: &Window<'_>,
        graph: &Graph,
        values: &[ValueId],
    ) -> Result<[Vec<Value>; 2]> {
        self.options.report_progress(Stage::Checking, 0, 1)?;
        let run_model = |model: &Model, feeds| {
            let mut model = model.clone();
            let outputs =
                values.iter().map(|&value| make_untyped_value_info(graph[value].name.clone()));
            model.proto_mut().graph.get_or_insert_default().output = outputs.collect();
            Runnable::new(&model)?.run_model(self.executor, feeds)
        };
        let actual = run_model(self.resized, window.feeds)?;
        Ok([actual, run_model(self.original, &window.original_feeds)?])
    }
}

fn describe_node(graph: &Graph, node: NodeId, mismatch: &str) -> String {
    let op_type = escape_control_chars(&graph[node].proto.format_qualified_op());
    let label = graph.get_label(node);
    format!(
        "{op_type} node {label:?} does not compute the original's result for each sample: {mismatch}"
    )
}

/// Lists the variable results of the main graph's nodes, in topological order.
fn list_variable_results(graph: &Graph, is_variable: &Table<ValueId, bool>) -> Vec<ValueId> {
    let values = graph.iter_nodes(ROOT).flat_map(|node| graph[node].outputs());
    values.filter(|&value| is_variable[value]).collect()
}

fn is_all_nan(value: &Value) -> bool {
    let Value::Tensor(tensor) = value else { return false };
    let is_nan = |scalar| matches!(scalar, Scalar::Float(number) if number.is_nan());
    !tensor.is_empty() && tensor.scalars().is_ok_and(|mut scalars| scalars.all(is_nan))
}

/// Lists the inputs of `node` and the outer values that its subgraphs use.
fn list_used_values(graph: &Graph, node: NodeId) -> Vec<ValueId> {
    graph[node].inputs().chain(graph.list_captured_values(node)).collect()
}

/// Marks the values that depend on the elements of an input, rather than only on shapes.
pub fn find_variable_values(graph: &Graph) -> Table<ValueId, bool> {
    let mut is_variable = Table::default();
    for value in graph.value_ids() {
        is_variable[value] = matches!(graph[value].origin, Origin::Input);
    }
    for node in graph.list_ordered_nodes() {
        let depends_on_elements = !matches!(graph[node].proto.op(), "Shape" | "Size")
            && list_used_values(graph, node).into_iter().any(|value| is_variable[value]);
        graph[node].outputs().for_each(|output| is_variable[output] = depends_on_elements);
    }
    is_variable
}

/// Returns the shape of a tensor, or the length of a sequence as a shape of rank 1.
fn get_shape(value: &Value) -> Vec<i64> {
    match value {
        Value::Tensor(tensor) => tensor.shape().into(),
        Value::Strings(strings) => strings.shape().into(),
        Value::Sequence(items) => vec![items.len() as i64],
        _ => Vec::new(),
    }
}

/// Copies `len` indices of `value` along `axis`, from `start` on. The indices wrap around.
fn select_range(value: &Value, axis: usize, start: i64, len: i64) -> Result<Value> {
    let mut shape = get_shape(value);
    let Some(&length @ 1..) = shape.get(axis) else {
        bail!(Shape, "expected at least one sample on axis {axis}, got {value}");
    };
    let outer_count: i64 = shape[..axis].iter().product();
    let blocks = (0..outer_count)
        .flat_map(|outer| (start..start + len).map(move |index| outer * length + index % length));
    let get_ranges = |total_len: usize| {
        let block_len = total_len / (outer_count * length).max(1) as usize;
        blocks.map(move |block| block as usize * block_len..(block as usize + 1) * block_len)
    };
    shape[axis] = len;
    match value {
        Value::Strings(strings) => {
            let strings: Vec<&[u8]> = strings.iter().collect();
            let selected = get_ranges(strings.len()).flat_map(|range| &strings[range]);
            StringTensor::new(selected, &shape).map(Value::from)
        }
        Value::Sequence(items) => {
            Ok(Value::Sequence(get_ranges(items.len()).flat_map(|r| items[r].to_vec()).collect()))
        }
        _ => {
            let tensor = value.as_tensor()?;
            if tensor.dtype().is_sub_byte() {
                bail!(
                    Unsupported,
                    "the per-sample check cannot split a tensor of {}",
                    tensor.dtype()
                );
            }
            let bytes = tensor.to_bytes(ByteOrder::Little, CopyPolicy::IfNeeded)?;
            let bytes = bytes.as_bytes()?;
            let blocks: Vec<&[u8]> = get_ranges(bytes.len()).map(|range| &bytes[range]).collect();
            from_le_bytes(blocks.concat().into(), tensor.dtype(), &shape).map(Value::from)
        }
    }
}
