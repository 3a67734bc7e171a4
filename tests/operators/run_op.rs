use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use dlferry_support::{assert_fails, run_oracle};

use super::*;

#[test]
fn run_op_matches_numpy() {
    load_runtime();
    let directory = tempfile::tempdir().unwrap();
    let x = Value::from(Tensor::from_vec(vec![3f32, -1.0, 4.0, 1.5, -5.0, 9.0], &[2, 3]).unwrap());
    let two = Value::from(Tensor::from_vec(vec![2f32], &[]).unwrap());
    let count = Value::from(make_vector(&[2i64]));
    let calls = [
        ("transpose", Op::new("Transpose").attribute("perm", [1, 0]), vec![&x]),
        ("clip", Op::new("Clip"), vec![&x, &Value::None, &two]),
        ("old_clip", Op::new("Clip").opset(10).attribute("max", 2), vec![&x]),
        ("top", Op::new("TopK"), vec![&x, &count]),
        ("split", Op::new("Split").attribute("num_outputs", 2), vec![&x, &Value::None]),
        ("full", Op::new("ConstantOfShape").attribute("value", make_vector(&[7u8])), vec![&count]),
        ("binary", Op::new("Binarizer").domain("ai.onnx.ml").attribute("threshold", 2.0), vec![&x]),
    ];
    let mut results = vec![("x".to_owned(), x.clone())];
    for (name, op, inputs) in calls {
        let outputs = run_op(&op, inputs).unwrap().into_iter().enumerate();
        results.extend(outputs.map(|(index, output)| (format!("{name}_{index}"), output)));
    }
    let path = directory.path().join("results.npz");
    Weights::new(results).unwrap().save(&path).unwrap();
    run_oracle("operators", "check_operator_outputs", &[&path]);
}

#[test]
fn run_op_accepts_and_returns_sequences() {
    load_runtime();
    let x = make_vector(&[1i64, 2]);
    let sequence = run_op(&Op::new("SequenceConstruct"), [&x, &x]).unwrap();
    let joined = run_op(&Op::new("ConcatFromSequence").attribute("axis", 0), sequence).unwrap();
    assert_eq!(get_elements::<i64>(&joined[0]), [1, 2, 1, 2]);
}

#[test]
fn run_op_borrows_inputs() {
    let x = make_vector(&[1i64, 2]);
    let address = CustomOp::new("demo", "Test", |context| {
        let address = context.input(0)?.data_ptr().addr() as u64;
        context.set_output(0, &make_vector(&[address]).into())
    });
    let outputs =
        run_op(&make_standalone_op(&address.input(Port::any()).output(DType::UINT64)), [x.view()])
            .unwrap();
    assert_eq!(get_elements::<u64>(&outputs[0]), [x.data_ptr().addr() as u64]);
}

#[test]
fn run_op_error_names_the_operator() {
    load_runtime();
    let x = make_vector(&[1f32]);
    assert_fails(run_op(&Op::new("Transmute"), [&x]), ErrorKind::Runtime, &["Transmute"]);
    assert_fails(
        run_op(&Op::new("Neg").attribute("alpha", 1), [&x]),
        ErrorKind::Runtime,
        &["Neg", "alpha"],
    );
    assert_fails(
        run_op(&Op::new("Neg").outputs(0), [&x]),
        ErrorKind::InvalidArgument,
        &["Neg", "output count"],
    );
}

#[test]
fn run_op_reuses_sessions_from_bounded_cache() {
    let (build_count, state_token) = (Arc::new(AtomicUsize::new(0)), Arc::new(()));
    let (count, token) = (build_count.clone(), Arc::downgrade(&state_token));
    let op = with_unary_ports(CustomOp::with_state(
        "demo",
        "Test",
        move |_| Ok((count.fetch_add(1, SeqCst), token.upgrade())),
        |_, context| context.set_output(0, &context.input_copy(0)?),
    ));
    for x in [&[1f32][..], &[2.0, 3.0], &[]] {
        assert_eq!(
            get_elements::<f32>(&run_op(&make_standalone_op(&op), [make_vector(x)]).unwrap()[0]),
            x
        );
    }
    assert_eq!(build_count.load(SeqCst), 1);
    for number in 0..200 {
        run_op(&make_standalone_op(&op).attribute("number", number), [make_vector(&[1f32])])
            .unwrap();
    }
    assert_eq!(build_count.load(SeqCst), 201);
    assert!(Arc::strong_count(&state_token) <= 1 + 128);
}
