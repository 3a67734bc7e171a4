use dlferry::{
    fold::{Executor, FoldOptions, InferOptions, Reason, fold, infer},
    proto::*,
    *,
};
use dlferry_support::{
    assert_fails,
    models::{make_float_type, make_model, make_tensor_type, with_weight},
    run_oracle,
};

use crate::{
    fold_with_executor, list_models, make_closure_executor, make_node, make_ort_executor,
    make_range_tensor,
};

fn make_failing_executor() -> impl Executor {
    make_closure_executor(|_, _| Err(Error::new(ErrorKind::Runtime, "execution is disabled")))
}

fn make_xy_model(nodes: Vec<NodeProto>) -> ModelProto {
    make_model(nodes, &[("x", make_float_type("n 2"))], &[("y", make_float_type("n 2"))])
}

#[test]
fn fold_handles_100_000_node_chain_on_small_stack() {
    let make_name = |index: usize| match index {
        0 => "x".into(),
        100_000 => "y".into(),
        _ => format!("v{index}"),
    };
    let make_chain_step = |index| {
        make_node(["Identity", "Sin"][index % 2], &[&make_name(index)], &make_name(index + 1))
    };
    let chain = make_xy_model((0..100_000).rev().map(make_chain_step).collect());
    let thread_builder = std::thread::Builder::new().stack_size(256 << 10);
    let folded = thread_builder
        .spawn(|| fold_with_executor(chain, &make_failing_executor()).unwrap().1.nodes_after());
    assert_eq!(folded.unwrap().join().unwrap(), 50_000);
}

#[test]
fn fold_rejects_malformed_graph() {
    let cases = [
        (vec![make_node("Neg", &["undefined"], "y")], "the value \"undefined\" is not defined"),
        (vec![make_node("Neg", &["x"], "z")], "the value \"y\" is not defined"),
        (
            vec![make_node("Neg", &["x"], "y"), make_node("Abs", &["x"], "y")],
            "\"y\" is defined twice",
        ),
        (
            vec![make_node("Neg", &["y"], "z"), make_node("Abs", &["z"], "y")],
            "\"z\" depends on itself",
        ),
        (vec![make_node("Neg", &["\x1b[2J"], "y")], "\\u{1b}[2J"),
    ];
    for (nodes, fragment) in cases {
        assert_fails(
            fold_with_executor(make_xy_model(nodes), &make_failing_executor()),
            ErrorKind::Malformed,
            &[fragment],
        );
    }
}

#[test]
fn fold_rejects_truncated_initializer() {
    let mut truncated = with_weight(
        make_xy_model(vec![make_node("Add", &["x", "w"], "y")]),
        "w",
        &make_range_tensor(&[100]),
    );
    truncated.graph.as_mut().unwrap().initializer[0].dims = vec![1 << 40];
    assert_fails(
        fold_with_executor(truncated, &make_failing_executor()),
        ErrorKind::Length,
        &["\"w\"", "400"],
    );
}

#[test]
fn fold_limits_subgraph_depth_to_32() {
    let make_nested_model = |depth| {
        let make_outputs = || [ValueInfoProto::new("y", &make_float_type("n 2")).unwrap()];
        let make_branch_attribute = |name, inner| {
            AttributeProto::graph(name, GraphProto::new("g", [inner], [], make_outputs()))
        };
        let nested = (0..depth).fold(make_node("Abs", &["x"], "y"), |inner, _| {
            let other = make_branch_attribute("else_branch", make_node("Neg", &["x"], "y"));
            make_node("If", &["c"], "y")
                .with(make_branch_attribute("then_branch", inner))
                .with(other)
        });
        with_weight(make_xy_model(vec![nested]), "c", &Tensor::from_vec(vec![true], &[]).unwrap())
    };
    let (_, report) = fold_with_executor(make_nested_model(32), &make_failing_executor()).unwrap();
    assert_eq!(report.operators().filter(|op| op.2 > 0).collect::<Vec<_>>(), [("Abs", 1, 1)]);
    assert_fails(
        fold_with_executor(make_nested_model(33), &make_failing_executor()),
        ErrorKind::Limit,
        &["limit of 32"],
    );
}

/// Builds a model in which function `i` calls function `next(i)` `calls` times. A call to an index
/// of `functions` or more becomes a Neg node.
fn make_function_model(
    functions: usize,
    calls: usize,
    next: impl Fn(usize) -> usize,
) -> ModelProto {
    let make_call_node = |index: usize, input: &str, output: &str| {
        let mut call = make_node(&format!("f{index}"), &[input], output);
        call.domain = Some("my".into());
        if index < functions { call } else { make_node("Neg", &[input], output) }
    };
    let mut model = make_xy_model(vec![make_call_node(0, "x", "y")]);
    for index in 0..functions {
        let mut function = FunctionProto::default();
        (function.domain, function.name) = (Some("my".into()), Some(format!("f{index}").into()));
        (function.input, function.output) = (vec!["v0".into()], vec![format!("v{calls}").into()]);
        let make_step = |step_index| {
            make_call_node(next(index), &format!("v{step_index}"), &format!("v{}", step_index + 1))
        };
        function.node = (0..calls).map(make_step).collect();
        function.opset_import = model.opset_import.clone();
        model.functions.push(function);
    }
    model
}

#[test]
fn fold_limits_function_depth_recursion_and_expansion() {
    let get_next_index = |index| index + 1;
    assert_eq!(
        fold_with_executor(make_function_model(32, 1, get_next_index), &make_failing_executor())
            .unwrap()
            .1
            .nodes_after(),
        33
    );
    assert_fails(
        fold_with_executor(make_function_model(33, 1, get_next_index), &make_failing_executor()),
        ErrorKind::Limit,
        &["call depth limit of 32"],
    );
    assert_fails(
        fold_with_executor(make_function_model(2, 1, |i| 1 - i), &make_failing_executor()),
        ErrorKind::Limit,
        &["calls itself"],
    );
    assert_fails(
        fold_with_executor(make_function_model(30, 10, get_next_index), &make_failing_executor()),
        ErrorKind::Limit,
        &["f0", "4000000"],
    );
}

#[test]
fn input_dims_replaces_fixed_dimension_beside_input_value() {
    let nodes = vec![make_node("Add", &["x", "offset"], "y")];
    let inputs = [("x", make_float_type("1 3")), ("offset", make_float_type("3"))];
    let model = Model::new(make_model(nodes, &inputs, &[("y", make_float_type("1 3"))]));
    let options = FoldOptions::new()
        .input_dims("x", &[Dim::Named("n".into()), Dim::Unknown])
        .input_value("offset", Tensor::from_slice(&[2i64], &[]).unwrap());
    let (folded, report) = fold(model, &make_ort_executor(), &options).unwrap();
    assert_eq!((folded.inputs().len(), report.checked_samples()), (1, 3));
    assert_eq!(folded.outputs()[0].value_type(), &make_float_type("n 3"));
}

#[test]
fn fixed_dimensions_propagate_to_shapes_and_outputs() {
    let nodes = vec![make_node("Transpose", &["in:0"], "y"), make_node("Shape", &["y"], "s")];
    let outputs = [("y", make_float_type("3 m n")), ("s", make_tensor_type(DType::INT64, "3"))];
    let model = Model::new(make_model(nodes, &[("in:0", make_float_type("n m 3"))], &outputs));
    let fold_with_options =
        |options: FoldOptions| fold(model.clone(), &make_failing_executor(), &options);
    let (folded, report) =
        fold_with_options(FoldOptions::new().dim("n", 1).input_shape("in:0", &[-1, 8, 3])).unwrap();
    assert_eq!(folded.inputs()[0].value_type(), &make_float_type("1 8 3"));
    assert_eq!(folded.outputs()[0].value_type(), &make_float_type("3 8 1"));
    assert_eq!(report.nodes_after(), 1);
    assert_fails(
        fold_with_options(FoldOptions::new().dim("k", 1)),
        ErrorKind::Name,
        &["\"k\"", r#"["m", "n"]"#],
    );
    assert_fails(
        fold_with_options(FoldOptions::new().input_shape("in", &[])),
        ErrorKind::Name,
        &["in:0"],
    );
    for shape in [&[1, 8][..], &[1, 8, 0], &[-2, 8, 3]] {
        let result = fold_with_options(FoldOptions::new().input_shape("in:0", shape));
        assert_fails(result, ErrorKind::Shape, &["in:0", "float32[n, m, 3]"]);
    }
}

/// Randomly replaces dimensions and attributes with boundary values, and changes operators and
/// edges.
fn mutate_graph(graph: &mut GraphProto, ops: &[Option<Text>], rng: &mut fastrand::Rng) {
    const BOUNDARY_VALUES: [i64; 10] = [0, 1, -1, 2, -2, 65, 1 << 31, 1 << 62, i64::MAX, i64::MIN];
    let pick_boundary_value =
        |rng: &mut fastrand::Rng| BOUNDARY_VALUES[rng.usize(..BOUNDARY_VALUES.len())];
    let shapes = graph
        .input
        .iter_mut()
        .filter_map(|i| i.r#type.as_mut()?.tensor_type.as_mut()?.shape.as_mut());
    for shape in shapes {
        match rng.u8(..12) {
            0 => drop(shape.dim.pop()),
            1..4 => shape
                .dim
                .iter_mut()
                .for_each(|dim| dim.dim_value = rng.bool().then(|| pick_boundary_value(rng))),
            _ => {}
        }
    }
    for tensor in graph.initializer.iter_mut().filter(|tensor| tensor.data_type == Some(7)) {
        let len = tensor.dims.iter().product::<i64>();
        if rng.bool() && tensor.raw_data.is_some() {
            tensor.raw_data =
                Some((0..len).flat_map(|_| pick_boundary_value(rng).to_le_bytes()).collect());
        }
    }
    for node in &mut graph.node {
        match rng.u8(..16) {
            0 | 1 => node.op_type = ops[rng.usize(..ops.len())].clone(),
            2 => drop(node.input.pop()),
            3 => rng.shuffle(&mut node.input),
            4 => node.input.insert(0, "".into()),
            5 => node.output.insert(0, "".into()),
            _ => {}
        }
        for attribute in &mut node.attribute {
            match rng.u8(..6) {
                0 => attribute.i = Some(pick_boundary_value(rng)),
                1 => attribute.ints.iter_mut().for_each(|entry| *entry = pick_boundary_value(rng)),
                2 => attribute.ints.resize(rng.usize(..6), 1),
                _ => {}
            }
            attribute.g.iter_mut().for_each(|inner| mutate_graph(inner, ops, rng));
        }
    }
}

#[test]
fn graph_analysis_does_not_panic_on_mutated_models() {
    let directory = tempfile::tempdir().unwrap();
    run_oracle("fold_operators", "write_cases", &[&directory.path()]);
    let dynamic = directory.path().join("dynamic");
    run_oracle("fold_random", "write_models", &[&dynamic, &"100"]);
    let models: Vec<_> =
        list_models(&dynamic).iter().map(|path| Model::open(path).unwrap()).collect();
    let nodes = models.iter().flat_map(|model| &model.proto().graph.as_ref().unwrap().node);
    let mut ops: Vec<_> = nodes.map(|node| node.op_type.clone()).collect();
    ops.sort();
    ops.dedup();
    let (mut rng, mut folded_count) = (fastrand::Rng::with_seed(0), 0);
    let rounds = std::env::var("DLFERRY_DAMAGE_ROUNDS").map_or(4, |text| text.parse().unwrap());
    for model in (0..rounds).flat_map(|_| &models) {
        let mut mutated = model.proto().clone();
        mutated
            .opset_import
            .iter_mut()
            .for_each(|opset| opset.version = opset.version.min(Some(21)));
        mutate_graph(mutated.graph.as_mut().unwrap(), &ops, &mut rng);
        let mut annotated = Model::new(mutated.clone());
        if let Ok(inference) = infer(&annotated, &InferOptions::new()) {
            inference.annotate(&mut annotated).expect("`annotate` must accept the inferred model");
        }
        if let Ok((result, _)) = fold_with_executor(mutated, &make_failing_executor()) {
            fold(result, &make_failing_executor(), &FoldOptions::new())
                .expect("`fold` must accept its own output");
            folded_count += 1;
        }
    }
    assert!(folded_count > models.len(), "only {folded_count} mutated models were folded");
}

#[test]
fn memory_limit_stops_exponential_growth() {
    let make_doubling_nodes = |step: usize| {
        let (from, pair, to) = (format!("v{step}"), format!("s{step}"), format!("v{}", step + 1));
        let join =
            make_node("ConcatFromSequence", &[&pair], &to).with(AttributeProto::int("axis", 0));
        [make_node("SequenceConstruct", &[&from, &from], &pair), join]
    };
    let model = make_model(
        (0..60).flat_map(make_doubling_nodes).collect(),
        &[],
        &[("v60", make_float_type("?"))],
    );
    let (model, options) = (
        with_weight(model, "v0", &make_range_tensor(&[2])),
        FoldOptions::new().memory_limit(1 << 20),
    );
    let (_, report) = fold(Model::new(model), &make_ort_executor(), &options).unwrap();
    assert!(report.left().iter().any(|node| node.reason() == Reason::Memory), "{report}");
    assert!(report.nodes_after() < 100, "{report}");
}

/// Folds `nodes` and returns the total number of nodes passed to the executor.
fn count_executed_nodes(
    nodes: Vec<NodeProto>,
    outputs: &[(&str, ValueType)],
    options: FoldOptions,
) -> usize {
    let mut proto = with_weight(
        make_model(nodes, &[("x", make_float_type("n 4"))], outputs),
        "c0",
        &make_range_tensor(&[512]),
    );
    proto.opset_import[0].version = Some(21);
    let (runtime, count) = (make_ort_executor(), std::cell::Cell::new(0));
    let counting_executor = make_closure_executor(|batch, inputs| {
        count.set(
            count.get() + Model::from_bytes(batch.to_vec(), ReadOptions::new())?.nodes().count(),
        );
        runtime.run(batch, inputs)
    });
    let (_, report) = fold(Model::new(proto), &counting_executor, &options).unwrap();
    assert!(report.left().is_empty(), "{}", report.left()[0]);
    count.get()
}

#[test]
fn fold_executes_each_node_once_when_inference_reads_it() {
    let make_chain_step = |step_index: usize| {
        let [from, to, index, row] =
            [("c", step_index), ("c", step_index + 1), ("i", step_index), ("r", step_index)]
                .map(|(letter, number)| format!("{letter}{number}"));
        [
            make_node("Sin", &[&from], &to),
            make_node("ArgMax", &[&to], &index),
            make_node("Gather", &["x", &index], &row),
        ]
    };
    let rows: Vec<_> = (0..200).map(|step_index| format!("r{step_index}")).collect();
    let sum = make_node("Sum", &rows.iter().map(|row| &**row).collect::<Vec<_>>(), "y");
    let nodes: Vec<_> = (0..200).flat_map(make_chain_step).chain([sum]).collect();
    // Only a few intermediate results fit in the smaller limit.
    for limit in [1 << 30, 10_000] {
        let options = FoldOptions::new().memory_limit(limit);
        assert_eq!(
            count_executed_nodes(nodes.clone(), &[("y", make_float_type("..."))], options),
            400
        );
    }
}

#[test]
fn fold_builds_sequence_without_executor() {
    let make_name = |step_index: usize| format!("s{step_index}");
    let mut nodes =
        vec![make_node("SequenceConstruct", &["c0"], "s0"), make_node("Size", &["c0"], "at")];
    nodes.extend((0..5000).map(|step_index| {
        make_node("SequenceInsert", &[&make_name(step_index), "c0"], &make_name(step_index + 1))
    }));
    nodes.push(make_node("SequenceAt", &["s5000", "at"], "y"));
    assert_eq!(
        count_executed_nodes(nodes, &[("y", make_float_type("512"))], FoldOptions::new()),
        0
    );
}
