//! Operators that execute subgraphs: If, Loop, Scan and SequenceMap.
//!
//! The inference driver traverses the subgraphs. Before that, an `infer_*_inputs` rule computes the
//! inputs of the body. Afterwards, the shape rule computes the node's outputs from those of the
//! body. A *state* is a loop-carried dependency.

use dlferry_codec::proto::NodeProto;

use crate::{
    facts::{Contents, Fact, Sequence, data_type},
    ops::framework::{
        Body, FirstIteration, InferenceContext, Kind, Operator, Purity, context::normalize_axis,
        subgraph::CarriedState,
    },
    protos::decode_text,
    symbols::{InferenceMode, Sym},
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let make_control_flow =
        |shape| Operator::shape_only(shape).purity(|_, _| Purity::ControlFlow).dtype_by_rule();
    Some(match name {
        "If" => make_control_flow(infer_if).kind(Kind::If),
        "Loop" => make_control_flow(infer_loop).kind(Kind::Loop).first_iteration(infer_loop_inputs),
        "Scan" => make_control_flow(infer_scan).kind(Kind::Scan).first_iteration(infer_scan_inputs),
        "SequenceMap" => {
            make_control_flow(infer_sequence_map).first_iteration(infer_sequence_map_inputs)
        }
        _ => return None,
    })
}

/// Returns the subgraph indices of `then_branch` and `else_branch`, or `None` if the If is
/// malformed.
pub fn get_branch_indices(node: &NodeProto) -> Option<[usize; 2]> {
    let [first, second] = &node.attribute[..] else { return None };
    if [first, second].iter().any(|attribute| attribute.g.is_none() || !attribute.graphs.is_empty())
    {
        return None;
    }
    match [first, second].map(|attribute| decode_text(&attribute.name)) {
        ["then_branch", "else_branch"] => Some([0, 1]),
        ["else_branch", "then_branch"] => Some([1, 0]),
        _ => None,
    }
}

fn infer_if(context: &mut InferenceContext<'_>) -> Option<()> {
    let [then_index, else_index] = get_branch_indices(context.node)?;
    let then_body = context.bodies.get(then_index)?;
    let else_body = context.bodies.get(else_index)?;
    if then_body.outputs.len() != context.outputs.len()
        || else_body.outputs.len() != context.outputs.len()
    {
        return None;
    }
    let assumes_valid = context.symbols.mode == InferenceMode::AssumeValid;
    context.outputs = match context.get_integer(0) {
        Some(Sym::Known(0)) => else_body.outputs.clone(),
        Some(Sym::Known(_)) => then_body.outputs.clone(),
        _ if assumes_valid && then_body.must_fail => else_body.outputs.clone(),
        _ if assumes_valid && else_body.must_fail => then_body.outputs.clone(),
        _ => {
            let pairs = then_body.outputs.iter().zip(&else_body.outputs);
            pairs.map(|(a, b)| a.join(b, context.symbols)).collect()
        }
    };
    Some(())
}

/// Returns the facts of the inputs from index `first` onward. An omitted input is unknown.
fn clone_inputs_from(context: &InferenceContext<'_>, first: usize) -> impl Iterator<Item = Fact> {
    context.inputs.iter().skip(first).map(|input| input.cloned().unwrap_or_default())
}

fn infer_loop_inputs(context: &InferenceContext<'_>) -> Option<FirstIteration> {
    // ONNX Runtime passes these two inputs with rank 0 or 1, as the body declares.
    let mut iteration = Fact { dtype: data_type::INT64, ..Fact::default() };
    let mut condition = Fact { dtype: data_type::BOOL, ..Fact::default() };
    if context.symbols.mode == InferenceMode::AssumeValid {
        iteration.contents = Contents::Integers([context.symbols.make_dim()].into());
        condition.contents = Contents::Integers([Sym::Known(1)].into());
    }
    Some(FirstIteration {
        inputs: [iteration, condition].into_iter().chain(clone_inputs_from(context, 2)).collect(),
        carried: (2..context.inputs.len())
            .map(|input| CarriedState { input, output: input - 1 })
            .collect(),
        max_trip_count: match context.get_input(0) {
            Some(_) => context.get_integer(0).and_then(Sym::known),
            None => Some(i64::MAX),
        },
    })
}

/// Returns the iteration count of a Loop.
fn infer_trip_count(context: &InferenceContext<'_>, body: &Body) -> Sym {
    let is_true = |fact: &Fact| fact.integers() == Some(&[Sym::Known(1)]);
    // ONNX Runtime evaluates the body's condition output even if the node has no `cond` input.
    let is_condition_always_true =
        context.get_input(1).is_none_or(is_true) && body.outputs.first().is_some_and(is_true);
    match context.get_integer(0) {
        Some(max_trip_count) if is_condition_always_true => {
            context.symbols.max(max_trip_count, Sym::Known(0))
        }
        _ => context.symbols.make_dim(),
    }
}

fn infer_loop(context: &mut InferenceContext<'_>) -> Option<()> {
    let [body] = context.bodies else { return None };
    let trip_count = infer_trip_count(context, body);
    for (index, result) in body.outputs.iter().skip(1).enumerate() {
        let fact = match context.inputs.get(index + 2) {
            Some(&start) => {
                infer_final_state(context, start?, body.inputs.get(index + 2)?, result, trip_count)
            }
            None => infer_scan_output(context, result, trip_count, 0),
        };
        context.set_fact(index, fact);
    }
    Some(())
}

/// Returns the final fact of a state whose initial fact is `start`, and which each iteration
/// transforms from `before` to `after`.
fn infer_final_state(
    context: &InferenceContext<'_>,
    start: &Fact,
    before: &Fact,
    after: &Fact,
    trip_count: Sym,
) -> Fact {
    let symbols = context.symbols;
    // A final dimension is known if it grows by the same amount in each iteration.
    let extrapolate_dim = |start: Sym, before: Sym, after: Sym| {
        let step = symbols.sub(after, before);
        symbols.is_named(step).then(|| symbols.add(start, symbols.mul(step, trip_count)))
    };
    let mut last = start.join(after, symbols);
    if let (Some(last), Some(start), Some(before), Some(after)) =
        (last.sequence(), start.sequence(), before.sequence(), after.sequence())
    {
        let len = extrapolate_dim(start.len, before.len, after.len).unwrap_or(last.len);
        return Sequence { len, ..last.clone() }.into();
    }
    if let (Some(dims), Some(start), Some(before), Some(after)) =
        (&last.dims, &start.dims, &before.dims, &after.dims)
        && before.len() == dims.len()
    {
        let get_final_dim = |axis: usize| {
            extrapolate_dim(start[axis], before[axis], after[axis]).unwrap_or(dims[axis])
        };
        last.dims = Some((0..dims.len()).map(get_final_dim).collect());
    }
    if !last.is_container() && start.optional().is_none() {
        last.dtype = start.dtype.max(after.dtype);
    }
    last
}

/// Returns the fact of a scan output: `result` stacked `trip_count` times along a new `axis`.
fn infer_scan_output(
    context: &InferenceContext<'_>,
    result: &Fact,
    trip_count: Sym,
    axis: i64,
) -> Fact {
    let dims = || {
        let mut dims = result.dims.as_deref()?.to_vec();
        // If the body never runs, the other dimensions are implementation-defined.
        let has_run = match context.symbols.mode {
            InferenceMode::Conservative => context.symbols.is_at_least(trip_count, 1),
            InferenceMode::AssumeValid => trip_count != Sym::Known(0),
        };
        dims.insert(normalize_axis(axis, dims.len() + 1)?, trip_count);
        has_run.then(|| dims.into())
    };
    Fact { dtype: result.dtype, dims: dims(), ..Fact::default() }
}

/// Returns the number of state inputs of a Scan. Opset 8, which has a batch axis, is unsupported.
fn count_scan_states(context: &InferenceContext<'_>) -> Option<usize> {
    let scan_input_count = usize::try_from(context.get_int("num_scan_inputs")?).ok()?;
    if context.opset <= 8 {
        return None;
    }
    context.inputs.len().checked_sub(scan_input_count)
}

fn get_scan_axis(context: &InferenceContext<'_>, name: &str, index: usize) -> Option<i64> {
    context.get_ints(name).map_or(Some(0), |axes| axes.get(index).copied())
}

/// Returns the length of the scan input at `index`, and the shape of its slices.
fn get_scan_input_dims(
    context: &InferenceContext<'_>,
    state_count: usize,
    index: usize,
) -> Option<(Sym, Vec<Sym>)> {
    let mut dims = context.get_dims(state_count + index)?.to_vec();
    let axis = normalize_axis(get_scan_axis(context, "scan_input_axes", index)?, dims.len())?;
    Some((dims.remove(axis), dims))
}

fn infer_scan_inputs(context: &InferenceContext<'_>) -> Option<FirstIteration> {
    let state_count = count_scan_states(context)?;
    let mut inputs: Vec<Fact> = clone_inputs_from(context, 0).collect();
    for (index, input) in inputs[state_count..].iter_mut().enumerate() {
        let dims = get_scan_input_dims(context, state_count, index).map(|(_, dims)| dims.into());
        *input = Fact { dtype: input.dtype, dims, ..Fact::default() };
    }
    let max_trip_count =
        get_scan_input_dims(context, state_count, 0).and_then(|(len, _)| len.known());
    Some(FirstIteration {
        inputs,
        carried: (0..state_count)
            .map(|state| CarriedState { input: state, output: state })
            .collect(),
        max_trip_count,
    })
}

fn infer_scan(context: &mut InferenceContext<'_>) -> Option<()> {
    let [body] = context.bodies else { return None };
    for (index, result) in body.outputs.iter().enumerate() {
        context.set_output_dtype(index, result.dtype);
    }
    let state_count = count_scan_states(context)?;
    let trip_count = get_scan_input_dims(context, state_count, 0)
        .map_or_else(|| context.symbols.make_dim(), |(len, _)| len);
    for (index, result) in body.outputs.iter().enumerate() {
        let fact = match index.checked_sub(state_count) {
            None => infer_final_state(
                context,
                context.get_input(index)?,
                body.inputs.get(index)?,
                result,
                trip_count,
            ),
            Some(scan_index) => infer_scan_output(
                context,
                result,
                trip_count,
                get_scan_axis(context, "scan_output_axes", scan_index)?,
            ),
        };
        context.set_fact(index, fact);
    }
    Some(())
}

fn infer_sequence_map_inputs(context: &InferenceContext<'_>) -> Option<FirstIteration> {
    let item =
        |input: Fact| input.sequence().map_or(input.clone(), |s| s.get_any_item(context.symbols));
    Some(FirstIteration {
        inputs: clone_inputs_from(context, 0).map(item).collect(),
        carried: Vec::new(),
        max_trip_count: None,
    })
}

fn infer_sequence_map(context: &mut InferenceContext<'_>) -> Option<()> {
    let [body] = context.bodies else { return None };
    let len = context.get_input(0)?.sequence()?.len;
    for (index, result) in body.outputs.iter().enumerate() {
        // A dimension that is not a function of the model's inputs may differ between items.
        let generalize_dim =
            |&dim: &Sym| if context.symbols.is_named(dim) { dim } else { Sym::VARIES };
        let dims = result.dims.as_ref().map(|dims| dims.iter().map(generalize_dim).collect());
        let item = Fact { dtype: result.dtype, dims, ..Fact::default() };
        context.set_fact(index, Sequence::new_uniform(&item, len).into());
    }
    Some(())
}
