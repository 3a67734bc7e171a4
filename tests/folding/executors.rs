use std::{
    cell::{Cell, RefCell},
    ops::ControlFlow,
};

use dlferry::{
    fold::{Executor, FoldOptions, MaxGrowth, Reason, Report, fold},
    proto::*,
    *,
};
use dlferry_support::{
    assert_fails,
    models::{make_float_type, make_model, make_tensor_type, with_weight},
};

use crate::{
    fold_with_executor, make_closure_executor, make_node, make_ort_executor, make_range_tensor,
};

/// Builds `y = x + op(w)`.
pub fn make_add_model(op: NodeProto, weight: &Tensor) -> ModelProto {
    let nodes = vec![op, make_node("Add", &["x", "c"], "y")];
    with_weight(
        make_model(nodes, &[("x", make_float_type(""))], &[("y", make_float_type("..."))]),
        "w",
        weight,
    )
}

fn make_negate_weight_model() -> ModelProto {
    make_add_model(make_node("Neg", &["w"], "c"), &make_range_tensor(&[2]))
}

fn get_reasons(report: &Report) -> Vec<Reason> {
    report.left().iter().map(|node| node.reason()).collect()
}

#[test]
fn executor_receives_weights_without_copy() {
    let (weight, runtime, input_addresses) =
        (make_range_tensor(&[512, 256]), make_ort_executor(), RefCell::new(Vec::new()));
    let executor = make_closure_executor(|model, inputs| {
        assert!(model.len() < 200, "{} bytes", model.len());
        input_addresses.borrow_mut().extend(inputs.iter().map(|(_, tensor)| tensor.data_ptr()));
        runtime.run(model, inputs)
    });
    let (folded, _) =
        fold_with_executor(make_add_model(make_node("Transpose", &["w"], "c"), &weight), &executor)
            .unwrap();
    assert!(input_addresses.borrow().contains(&weight.data_ptr()));
    let result = folded.tensor("c").unwrap().to_tensor(CopyPolicy::Never).unwrap();
    assert_eq!(result.shape(), [256, 512]);
    assert_eq!(result.as_slice::<f32>().unwrap()[..3], [0.0, 256.0, 512.0]);
}

#[test]
fn fold_isolates_failed_node_in_few_executor_calls() {
    let make_name = |index: usize| format!("c{index}");
    let get_op_type = |index| if index == 5000 { "Atan" } else { "Sin" };
    let nodes = (0..20_000)
        .map(|index| make_node(get_op_type(index), &[&make_name(index)], &make_name(index + 1)));
    let chain = make_model(nodes.collect(), &[], &[("c20000", make_float_type("2"))]);
    let (runtime, call_count) = (make_ort_executor(), Cell::new(0));
    let executor = make_closure_executor(|model, inputs| {
        call_count.set(call_count.get() + 1);
        match model.windows(4).any(|bytes| bytes == b"Atan") {
            true => Err(Error::new(ErrorKind::Runtime, "no such kernel")),
            false => runtime.run(model, inputs),
        }
    });
    let (_, report) =
        fold_with_executor(with_weight(chain, "c0", &make_range_tensor(&[2])), &executor).unwrap();
    assert_eq!(report.nodes_after(), 15_000);
    assert!(call_count.get() < 80, "{} calls", call_count.get());
    assert_eq!(
        report.left()[0].to_string(),
        r#"Atan "c5001": the executor could not run the node: no such kernel"#
    );
    assert_eq!(report.left()[1].reason(), Reason::Upstream);
    assert!(report.warnings()[0].contains("no such kernel"));
}

#[test]
fn fold_rejects_executor_outputs_with_mismatched_count_dtype_or_shape() {
    let cases = [
        (vec![], "expected 1 outputs from the executor, got 0"),
        (vec![make_range_tensor(&[2]); 2], "expected 1 outputs from the executor, got 2"),
        (vec![make_range_tensor(&[1, 2])], "expected float32[2], got float32[1, 2]"),
        (vec![Tensor::zeros(DType::FLOAT64, &[2]).unwrap()], "expected float32[2], got float64[2]"),
    ];
    for (outputs, fragment) in cases {
        let (_, report) = fold_with_executor(
            make_negate_weight_model(),
            &make_closure_executor(|_, _| Ok(outputs.clone())),
        )
        .unwrap();
        assert_eq!(report.nodes_after(), 2);
        assert!(report.left()[0].message().contains(fragment), "{}", report.left()[0]);
    }
}

#[test]
fn fold_accepts_strided_executor_output() {
    let view =
        make_closure_executor(|_, inputs| Ok(inputs[0].1.permute(&[1, 0]).into_iter().collect()));
    let (folded, _) = fold_with_executor(
        make_add_model(make_node("Transpose", &["w"], "c"), &make_range_tensor(&[2, 3])),
        &view,
    )
    .unwrap();
    let result = folded.tensor("c").unwrap().to_tensor(CopyPolicy::IfNeeded).unwrap();
    assert_eq!(result.as_slice::<f32>().unwrap(), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
}

#[test]
fn fold_fails_if_onnx_runtime_is_missing() {
    let missing_executor =
        make_closure_executor(|_, _| Err(Error::new(ErrorKind::RuntimeMissing, "no library")));
    assert_fails(
        fold_with_executor(make_negate_weight_model(), &missing_executor),
        ErrorKind::RuntimeMissing,
        &["no library"],
    );
}

#[test]
fn progress_callback_interrupts_fold() {
    let options = FoldOptions::new().on_progress(|_, _, _| ControlFlow::Break(()));
    let interrupted = ErrorKind::Io(std::io::ErrorKind::Interrupted);
    assert_fails(
        fold(Model::new(make_negate_weight_model()), &make_ort_executor(), &options),
        interrupted,
        &["interrupted"],
    );
}

#[test]
fn fold_warns_about_unsupported_opset() {
    for (opset, fragment) in
        [(29, "too new for the runtime"), (99, "newest supported opset"), (6, "oldest")]
    {
        let mut model = make_negate_weight_model();
        model.opset_import[0].version = Some(opset);
        let (_, report) = fold_with_executor(model, &make_ort_executor()).unwrap();
        assert_eq!(report.nodes_after(), 2);
        assert!(matches!(report.warnings(), [warning] if warning.contains(fragment)), "{report:?}");
    }
}

#[test]
fn fold_evaluates_contrib_op_only_if_declared_pure() {
    let mut inverse = make_node("Inverse", &["w"], "c");
    inverse.domain = Some("com.microsoft".into());
    let mut model =
        make_add_model(inverse, &Tensor::from_vec(vec![2f32, 0.0, 0.0, 4.0], &[2, 2]).unwrap());
    model.opset_import.push(OperatorSetIdProto::new("com.microsoft", 1));
    assert_eq!(
        get_reasons(&fold_with_executor(model.clone(), &make_ort_executor()).unwrap().1),
        [Reason::Unsupported]
    );
    let (folded, _) =
        fold_with_executor(model, &make_ort_executor().pure("com.microsoft", "Inverse")).unwrap();
    let result = folded.tensor("c").unwrap().to_tensor(CopyPolicy::IfNeeded).unwrap();
    assert_eq!(result.as_slice::<f32>().unwrap(), [0.5, 0.0, 0.0, 0.25]);
}

#[test]
fn fold_applies_size_limits_before_execution() {
    let shape = Tensor::from_vec(vec![1024i64, 1024], &[2]).unwrap();
    let mut zeros = make_add_model(make_node("ConstantOfShape", &["w"], "c"), &shape);
    zeros.opset_import[0].version = Some(21);
    let fold_and_get_reasons = |executor: &dyn Executor, options: FoldOptions| {
        get_reasons(&fold(Model::new(zeros.clone()), executor, &options).unwrap().1)
    };
    let panicking_executor = make_closure_executor(|_, _| panic!("the result was allocated"));
    let make_growth_options = |text: &str| FoldOptions::new().max_growth(text.parse().unwrap());
    assert_eq!(fold_and_get_reasons(&panicking_executor, FoldOptions::new()), [Reason::Growth]);
    assert_eq!(
        fold_and_get_reasons(&panicking_executor, make_growth_options("4MiB")),
        [Reason::Growth]
    );
    assert_eq!(
        fold_and_get_reasons(
            &panicking_executor,
            make_growth_options("unlimited").memory_limit(1 << 20)
        ),
        [Reason::Memory]
    );
    assert_eq!(fold_and_get_reasons(&make_ort_executor(), make_growth_options("4.01 MiB")), []);
}

#[test]
fn max_growth_rejects_unknown_unit() {
    assert_fails("4 miles".parse::<MaxGrowth>(), ErrorKind::InvalidArgument, &["4 miles"]);
}

#[test]
fn fold_options_enable_nodes_skipped_by_default() {
    let nodes = vec![make_node("Transpose", &["w"], "t"), make_node("Sum", &["x", "w", "t"], "y")];
    let tied = make_model(nodes, &[("x", make_float_type(""))], &[("y", make_float_type("..."))]);
    let half = make_tensor_type(DType::FLOAT16, "...");
    let cast = make_node("Cast", &["w"], "h").with(AttributeProto::int("to", 10));
    let mixed = make_model(
        vec![cast, make_node("Mul", &["x", "h"], "y")],
        &[("x", half.clone())],
        &[("y", half)],
    );
    for (model, reason, options) in [
        (tied, Reason::StoredTwice, FoldOptions::new().max_growth(MaxGrowth::Unlimited)),
        (mixed, Reason::Precision, FoldOptions::new().round_float16(true)),
    ] {
        let model = with_weight(model, "w", &make_range_tensor(&[64, 64]));
        assert_eq!(
            get_reasons(&fold_with_executor(model.clone(), &make_ort_executor()).unwrap().1),
            [reason]
        );
        assert_eq!(
            fold(Model::new(model), &make_ort_executor(), &options).unwrap().1.nodes_after(),
            1
        );
    }
}

#[test]
fn check_handles_random_operators_and_index_inputs() {
    let nodes = vec![
        make_node("Neg", &["w"], "table"),
        make_node("Gather", &["table", "ids"], "rows"),
        make_node("RandomNormalLike", &["rows"], "noise"),
        make_node("Add", &["rows", "noise"], "y"),
    ];
    let model = make_model(
        nodes,
        &[("ids", make_tensor_type(DType::INT64, "n 16"))],
        &[("y", make_float_type("..."))],
    );
    let mut model = Model::new(with_weight(model, "w", &make_range_tensor(&[2, 4096])));
    model.proto_mut().opset_import[0].version = Some(21);
    let fold_and_check = |options: FoldOptions| {
        fold(model.clone(), &make_ort_executor(), &options).map(|(_, report)| report.checked())
    };
    assert_eq!(fold_and_check(FoldOptions::new().check(3)).unwrap(), 3);
    let out_of_range_ids = Tensor::from_vec(vec![7i64; 16], &[1, 16]).unwrap();
    let check_with_input =
        |name: &str| fold_and_check(FoldOptions::new().check_input(name, out_of_range_ids.clone()));
    assert_fails(check_with_input("ids"), ErrorKind::Runtime, &["could not run the original"]);
    assert_fails(check_with_input("idz"), ErrorKind::Name, &["idz"]);
}

/// Records whether a fold calls `load` or `check_shapes`.
#[derive(Default)]
struct LoadRecorder(RefCell<Vec<&'static str>>);

impl Executor for LoadRecorder {
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        make_ort_executor().run(model, inputs)
    }

    fn load(&self, model: &[u8]) -> Result<()> {
        self.0.borrow_mut().push("load");
        make_ort_executor().load(model)
    }

    fn check_shapes(&self, model: &[u8]) -> Result<()> {
        self.0.borrow_mut().push("check_shapes");
        make_ort_executor().check_shapes(model)
    }
}

#[test]
fn fold_loads_kernels_only_if_result_needs_new_kernel() {
    // The two Transposes cancel, so the output needs an Identity.
    let nodes = vec![make_node("Transpose", &["x"], "t"), make_node("Transpose", &["t"], "y")];
    let matrix = make_float_type("2 2");
    let transposes = make_model(nodes, &[("x", matrix.clone())], &[("y", matrix)]);
    for (model, expected) in [(make_negate_weight_model(), "check_shapes"), (transposes, "load")] {
        let recorder = LoadRecorder::default();
        fold_with_executor(model, &recorder).unwrap();
        assert_eq!(recorder.0.take(), [expected]);
    }
}
