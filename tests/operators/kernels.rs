use std::sync::{
    Arc, Barrier, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use dlferry_support::assert_fails;

use super::*;

fn make_test_model() -> ModelProto {
    make_demo_model(vec![make_demo_node("Test", &["x"], &["y"])], "...", 1)
}

#[test]
fn kernel_accesses_inputs_and_outputs_without_copy() {
    let observed_addresses = Arc::new(Mutex::new((0, 0)));
    let recorder = observed_addresses.clone();
    let op = with_unary_ports(CustomOp::new("demo", "Test", move |context| {
        let (x, y) = (context.input(0)?, context.output(0, &[3])?);
        *recorder.lock().unwrap() = (x.data_ptr().addr(), y.data_ptr().addr());
        assert!(context.stream()?.is_null());
        Ok(())
    }));
    let x = make_vector(&[1.0f32; 64]);
    let outputs = open_session(make_test_model(), &[&op]).unwrap().run([("x", &x)]).unwrap();
    let y = outputs.tensor("y").unwrap();
    assert_eq!(*observed_addresses.lock().unwrap(), (x.data_ptr().addr(), y.data_ptr().addr()));
    assert_eq!(y.as_slice::<f32>().unwrap(), [0.0; 3]);
}

#[test]
fn custom_kernel_matches_builtin_operator() {
    let nodes =
        vec![make_demo_node("Scale", &["x"], &["y"]).with(AttributeProto::float("alpha", 0.3))];
    let session =
        open_session(make_demo_model(nodes, "n", 1), &[&make_scale_op().provider("cpu")]).unwrap();
    for x in [&[1.5f32, -7.1, 1e-40][..], &[]] {
        let expected = run_op(&Op::new("Mul"), [make_vector(x), make_vector(&[0.3f32])]).unwrap();
        assert_eq!(compute_y(&session, x), get_elements::<f32>(&expected[0]));
    }
}

#[test]
fn session_owns_one_kernel_state_per_node() {
    let (build_count, state_token, barrier) =
        (Arc::new(AtomicUsize::new(0)), Arc::new(()), Barrier::new(4));
    let (count, token) = (build_count.clone(), Arc::downgrade(&state_token));
    let op = with_unary_ports(CustomOp::with_state(
        "demo",
        "Test",
        move |_| Ok((count.fetch_add(1, SeqCst), token.upgrade())),
        move |_, context| {
            // The barrier releases only if four runs execute the kernel concurrently.
            barrier.wait();
            context.set_output(0, &context.input_copy(0)?)
        },
    ));
    let nodes =
        vec![make_demo_node("Test", &["x"], &["t"]), make_demo_node("Test", &["t"], &["y"])];
    let session = open_session(make_demo_model(nodes, "n", 1), &[&op]).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (session, x) = (&session, [thread as f32; 5]);
            scope.spawn(move || (0..50).for_each(|_| assert_eq!(compute_y(session, &x), x)));
        }
    });
    assert_eq!((build_count.load(SeqCst), Arc::strong_count(&state_token)), (2, 3));
    drop(session);
    assert_eq!(Arc::strong_count(&state_token), 1);
}

#[test]
fn kernel_failure_propagates_to_run() {
    type Kernel = fn(&mut KernelContext<'_>) -> Result<()>;
    let cases: [(Kernel, &str); 11] = [
        (|_| Err(Error::new(ErrorKind::Shape, "invalid\0shape")), "invalid\0shape"),
        (|_| panic!("kernel bug {}", 1), "the callback panicked: kernel bug 1"),
        (|_| Ok(()), "did not set output 0"),
        (|context| context.input(1).map(drop), "has no input 1"),
        (|context| context.output(1, &[]).map(drop), "has no output 1"),
        (|context| context.output(0, &[-1]).map(drop), "negative"),
        (|context| context.output(0, &[1 << 50]).map(drop), "output 0"),
        (|context| context.output(0, &[]).and(context.output(0, &[])).map(drop), "already set"),
        (
            |context| context.set_output(0, &make_vector(&[1i8]).into()),
            "expected float32, but got int8",
        ),
        (|context| context.set_output(0, &StringTensor::new(["a"], &[])?.into()), "got strings"),
        (|context| context.output_in_place(0).map(drop), "not declared in-place"),
    ];
    for (kernel, fragment) in cases {
        let session = open_session(
            make_test_model(),
            &[&with_unary_ports(CustomOp::new("demo", "Test", kernel))],
        )
        .unwrap();
        let result = session.run([("x", &make_vector(&[1.0f32]))]);
        let message = result.unwrap_err().to_string();
        assert!(
            message.starts_with("operator demo.Test: ") && message.contains(fragment),
            "{message}"
        );
    }
}

#[test]
fn kernel_error_propagates_with_node_name() {
    let op = with_unary_ports(CustomOp::new("demo", "Test", |_| {
        Err(Error::new(ErrorKind::Shape, "invalid\0shape"))
    }));
    let mut named = make_demo_node("Test", &["x"], &["y"]);
    named.name = Some("first".into());
    let session = open_session(make_demo_model(vec![named], "n", 1), &[&op]);
    let result = session.unwrap().run([("x", &make_vector(&[1.0f32]))]);
    assert_fails(result, ErrorKind::Shape, &["node \"first\""]);
}

#[test]
fn invalid_custom_op_declaration_is_rejected() {
    let make_op = || CustomOp::new("demo", "Test", |_| Ok(()));
    let cases = [
        (make_op(), ErrorKind::InvalidArgument, "at least one output"),
        (
            with_unary_ports(make_op().input(Port::any().variadic(1))),
            ErrorKind::InvalidArgument,
            "last input",
        ),
        (
            with_unary_ports(make_op()).in_place(0, 1),
            ErrorKind::InvalidArgument,
            "cannot share memory",
        ),
        (with_unary_ports(make_op()).versions(0..1), ErrorKind::InvalidArgument, "versions"),
        (with_unary_ports(make_op()).input(DType::COMPLEX64), ErrorKind::DType, "complex64"),
        (with_unary_ports(make_op()).provider("abacus"), ErrorKind::Unsupported, "abacus"),
    ];
    for (op, kind, fragment) in cases {
        assert_fails(
            open_session(make_test_model(), &[&op]),
            kind,
            &["operator demo.Test", fragment],
        );
    }
}

#[test]
fn ports_accept_every_supported_dtype() {
    let make_copy_op =
        || CustomOp::new("demo", "Test", |context| context.set_output(0, &context.input_copy(0)?));
    let any = make_copy_op().input(Port::any()).output(Port::any());
    let is_supported = |dtype: &DType| {
        dtype.to_onnx().is_ok() && dtype.kind() != DTypeKind::Complex && dtype.bits() != 6
    };
    for dtype in DType::all().filter(is_supported) {
        let x = Tensor::from_bytes(
            vec![1; dtype.bits()],
            dtype,
            &[8],
            ByteOrder::HOST,
            CopyPolicy::Always,
        )
        .unwrap();
        if dtype == DType::FLOAT8_E8M0FNU && load_runtime().version().starts_with("1.25.") {
            // ONNX Runtime 1.25 does not support float8_e8m0fnu tensors.
            assert_fails(
                run_op(&make_standalone_op(&make_copy_op().output(dtype)), [&x]),
                ErrorKind::DType,
                &["e8m0"],
            );
            continue;
        }
        let fixed = make_copy_op().input(dtype).output(dtype);
        let is_accepted_by_any = !dtype.is_sub_byte() && dtype != DType::FLOAT8_E8M0FNU;
        for op in [fixed].iter().chain(is_accepted_by_any.then_some(&any)) {
            let outputs = run_op(&make_standalone_op(op), [&x])
                .unwrap_or_else(|error| panic!("{dtype}: {error}"));
            let y = outputs[0].as_tensor().unwrap();
            assert_eq!((y.dtype(), y.as_bytes().unwrap()), (dtype, x.as_bytes().unwrap()));
        }
    }
    let strings = StringTensor::new(["a\0b", "", "größe"], &[3]).unwrap();
    for op in [any, make_copy_op().input(Port::strings()).output(Port::strings())] {
        let outputs = run_op(&make_standalone_op(&op), [&strings]).unwrap();
        assert!(matches!(&outputs[0], Value::Strings(output) if *output == strings));
    }
}

/// Creates an operator with optional and variadic ports. Each output lists the byte size of each
/// input, or -1 for an omitted one.
fn make_input_sizes_op() -> CustomOp {
    let op = CustomOp::new("demo", "Test", |context| {
        let sizes = (0..context.input_count()).map(|index| match context.has_input(index) {
            true => context.input(index).map(|input| input.nbytes() as i64),
            false => Ok(-1),
        });
        let sizes = Value::from(make_vector(&sizes.collect::<Result<Vec<_>>>()?));
        let output_indices: Vec<_> =
            (0..context.output_count()).filter(|&index| context.has_output(index)).collect();
        output_indices.into_iter().try_for_each(|index| context.set_output(index, &sizes))
    });
    let int64 = Port::new(DType::INT64);
    (op.input(Port::any().optional().on_host()).input(Port::any().variadic(2).mixed()))
        .output(int64.optional())
        .output(int64.variadic(1))
        .infer(|_, _| Ok(Vec::new()))
}

#[test]
fn kernel_detects_omitted_input() {
    let op = make_input_sizes_op();
    let inputs = [Value::None, make_vector(&[1u8]).into(), make_vector(&[1f64]).into()];
    let outputs = run_op(&make_standalone_op(&op).outputs(3), &inputs).unwrap();
    assert_eq!(outputs.iter().map(get_elements::<i64>).collect::<Vec<_>>(), [[-1, 1, 8]; 3]);
}

#[test]
fn variadic_port_rejects_too_few_inputs() {
    let op = make_input_sizes_op();
    let inputs = [Value::None, make_vector(&[1u8]).into()];
    assert_fails(
        run_op(&make_standalone_op(&op).outputs(2), &inputs),
        ErrorKind::Runtime,
        &["input size 2"],
    );
}

#[test]
fn kernel_detects_omitted_output() {
    let op = make_input_sizes_op();
    let cast = NodeProto::new("Cast", ["t"], ["y"]).with(AttributeProto::int("to", 1));
    let omitted_output_model =
        make_demo_model(vec![make_demo_node("Test", &["x", "x", "x"], &["", "t"]), cast], "n", 1);
    assert_eq!(compute_y(&open_session(omitted_output_model, &[&op]).unwrap(), &[0.0]), [4.0; 3]);
}

#[test]
fn custom_op_is_selected_by_version_and_dtype() {
    let make_constant_op = |value: f32| {
        CustomOp::new("demo", "Test", move |context| {
            context.set_output(0, &make_vector(&[value]).into())
        })
    };
    let (old, new) = (
        with_unary_ports(make_constant_op(1.0)).versions(..3),
        with_unary_ports(make_constant_op(2.0)).versions(3..=4),
    );
    let open_version = |version| {
        open_session(
            make_demo_model(vec![make_demo_node("Test", &["x"], &["y"])], "n", version),
            &[&old, &new],
        )
    };
    assert_eq!(
        [1, 2, 3, 4].map(|version| compute_y(&open_version(version).unwrap(), &[])[0]),
        [1.0, 1.0, 2.0, 2.0]
    );
    assert_fails(open_version(5), ErrorKind::Unsupported, &["demo.Test", "version 5"]);

    let uint8_op = make_constant_op(3.0).input(DType::UINT8).output(DType::FLOAT32);
    let overloaded_op = make_standalone_op(&old)
        .options(make_options(&[&with_unary_ports(make_constant_op(1.0)), &uint8_op]));
    let results = [make_vector(&[0f32]), make_vector(&[0u8])]
        .map(|x| get_elements::<f32>(&run_op(&overloaded_op, [x]).unwrap()[0]));
    assert_eq!(results, [[1.0], [3.0]]);
}

#[test]
fn custom_op_inference_derives_output_type_from_attribute() {
    let op = make_scale_op().infer(|inputs, attributes| {
        let Some(dims) = inputs[0].shape() else { return Ok(vec![inputs[0].clone()]) };
        let extra = [Dim::Fixed(attributes.get("extra")?), Dim::Unknown];
        Ok(vec![ValueType::Tensor(DType::FLOAT32, Some([dims, &extra].concat()))])
    });
    let open_with = |shape, attribute| {
        open_session(
            make_demo_model(
                vec![make_demo_node("Scale", &["x"], &["y"]).with(attribute)],
                shape,
                1,
            ),
            &[&op],
        )
    };
    let infer_output_type = |shape| {
        open_with(shape, AttributeProto::int("extra", 7)).unwrap().outputs()[0]
            .value_type()
            .to_string()
    };
    assert_eq!(infer_output_type("batch 3 ?"), "float32[batch, 3, ?, 7, ?]");
    assert_eq!(infer_output_type("..."), "float32[...]");
    assert_fails(
        open_with("3", AttributeProto::int("other", 7)),
        ErrorKind::Name,
        &["demo.Scale", "\"extra\""],
    );
}

#[test]
fn custom_op_inference_panic_fails_load() {
    let panicking_op = make_scale_op().infer(|_, _| panic!("no shape"));
    let model = make_demo_model(vec![make_demo_node("Scale", &["x"], &["y"])], "3", 1);
    assert_fails(
        open_session(model, &[&panicking_op]),
        ErrorKind::Runtime,
        &["panicked: no shape"],
    );
}

#[test]
fn in_place_and_alias_outputs_share_only_intermediate_memory() {
    let addresses = Arc::new(Mutex::new(Vec::new()));
    let recorder = addresses.clone();
    let infer_same_shape = |inputs: &[ValueType], _: &Attributes<'_>| Ok(inputs.to_vec());
    let add_one = CustomOp::new("demo", "AddOne", move |context| {
        assert!(context.output(0, &[2]).is_err());
        let mut y = context.output_in_place(0)?;
        assert!(context.input(0).is_err() && context.input_copy(0).is_err());
        recorder.lock().unwrap().push(y.data_ptr().addr());
        y.as_mut_slice::<f32>()?.iter_mut().for_each(|y| *y += 1.0);
        Ok(())
    });
    let add_one = with_unary_ports(add_one).in_place(0, 0).infer(infer_same_shape);
    let observed_addresses = Arc::new(Mutex::new(Vec::new()));
    let recorder = observed_addresses.clone();
    let flatten = CustomOp::new("demo", "Flatten", move |context| {
        recorder.lock().unwrap().push(context.input(0)?.data_ptr().addr());
        assert!(context.output_alias(0, &[3]).is_err());
        context.output_alias(0, &[2])
    });
    let flatten = with_unary_ports(flatten).alias(0, 0).infer(infer_same_shape);
    let steps =
        [("AddOne", "x", "a"), ("AddOne", "a", "b"), ("Flatten", "b", "c"), ("Flatten", "c", "y")];
    let nodes = steps.map(|(name, input, output)| make_demo_node(name, &[input], &[output])).into();
    let session = open_session(make_demo_model(nodes, "2", 1), &[&add_one, &flatten]).unwrap();
    let x = make_vector(&[1.0f32, 2.0]);
    let outputs = session.run([("x", &x)]).unwrap();
    assert_eq!(get_elements::<f32>(outputs.get("y").unwrap()), [3.0, 4.0]);
    assert_eq!(x.as_slice::<f32>().unwrap(), [1.0, 2.0]);
    let (addresses, observed_addresses) =
        (addresses.lock().unwrap(), observed_addresses.lock().unwrap());
    assert_eq!([addresses[1], observed_addresses[0], observed_addresses[1]], [addresses[0]; 3]);
}
