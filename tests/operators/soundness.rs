//! Safe kernels that misuse the kernel API.

use dlferry_support::assert_fails;

use super::*;

#[test]
fn unset_kernel_output_fails_the_run() {
    type Kernel = fn(&mut KernelContext<'_>) -> bool;
    let strings: Kernel =
        |context| context.set_output(0, &StringTensor::new(["a"], &[1]).unwrap().into()).is_err();
    let floats: Kernel =
        |context| context.set_output(0, &make_vector(&[1.0f32; 64]).into()).is_err();
    let alias: Kernel = |context| context.output_alias(0, &[64]).is_err();
    let in_place: Kernel = |context| context.output_in_place(0).is_err();
    let unhinted: fn(CustomOp) -> CustomOp = |op| op;
    let cases = [
        (strings, unhinted),
        (floats, unhinted),
        (alias, |op| op.alias(0, 0)),
        (in_place, |op| op.in_place(0, 0)),
    ];
    for (has_failed, hint) in cases {
        let op = CustomOp::new("demo", "Test", move |context| {
            assert!(has_failed(context));
            Ok(())
        });
        let op = hint(op.input(DType::FLOAT32).output(DType::INT64));
        let result = run_op(&make_standalone_op(&op), [make_vector(&[1.0f32; 64])]);
        assert_fails(result, ErrorKind::InvalidArgument, &["did not set output 0"]);
    }
}

#[test]
fn set_output_can_be_retried_after_failure() {
    let op = with_unary_ports(CustomOp::new("demo", "Test", |context| {
        (context.set_output(0, &make_vector(&[1i32]).into()))
            .or_else(|_| context.set_output(0, &make_vector(&[2.0f32]).into()))
    }));
    assert_eq!(
        get_elements::<f32>(
            &run_op(&make_standalone_op(&op), [make_vector(&[0.0f32])]).unwrap()[0]
        ),
        [2.0]
    );
}

#[test]
fn bool_kernel_output_treats_nonzero_bytes_as_true() {
    const NONCANONICAL_BOOLS: [u8; 4] = [255, 0, 2, 0];
    let written = CustomOp::new("demo", "Test", |context| {
        context.output(0, &[4])?.as_bytes_mut()?.copy_from_slice(&NONCANONICAL_BOOLS);
        Ok(())
    });
    let copied = CustomOp::new("demo", "Test", |context| {
        let mask = Tensor::from_bytes(
            NONCANONICAL_BOOLS,
            DType::BOOL,
            &[4],
            ByteOrder::HOST,
            CopyPolicy::Never,
        )?;
        context.set_output(0, &mask.into())
    });
    for op in [written, copied] {
        let nodes = vec![
            make_demo_node("Test", &["x"], &["mask"]),
            NodeProto::new("Compress", ["x", "mask"], ["y"]),
        ];
        let op = op.input(DType::FLOAT32).output(DType::BOOL);
        let session = open_session(make_demo_model(nodes, "4", 1), &[&op]).unwrap();
        assert_eq!(compute_y(&session, &[1.0, 2.0, 3.0, 4.0]), [1.0, 3.0]);
    }
}

#[test]
fn nested_timeout_does_not_stop_outer_run() {
    let inner = models::make_session(models::make_counter_model());
    let op = with_unary_ports(CustomOp::new("demo", "Test", move |context| {
        let request = Request::new().input("n", Tensor::from_vec(vec![i64::MAX], &[])?);
        let result = inner.run_with(request.timeout(std::time::Duration::from_millis(5)));
        assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
        context.set_output(0, &make_vector(&[3.0f32]).into())
    }));
    let nodes = vec![make_demo_node("Test", &["x"], &["t"]), NodeProto::new("Neg", ["t"], ["y"])];
    assert_eq!(
        compute_y(&open_session(make_demo_model(nodes, "1", 1), &[&op]).unwrap(), &[0.0]),
        [-3.0]
    );
}

#[test]
fn concurrent_loads_register_the_same_new_domain() {
    let barrier = std::sync::Barrier::new(4);
    let load_all_domains = || {
        let load_domain = |round: usize| {
            let domain = format!("new{round}");
            let op = with_unary_ports(CustomOp::new(&domain, "Test", |_| Ok(())));
            let (model, options) =
                (Model::new(models::make_negate_model()).to_bytes()?, make_options(&[&op]));
            barrier.wait();
            Session::from_bytes(&model, &options)
        };
        (0..200).filter_map(|round| load_domain(round).err()).collect::<Vec<Error>>()
    };
    std::thread::scope(|scope| {
        for thread in [(); 4].map(|()| scope.spawn(load_all_domains)) {
            assert_eq!(format!("{:?}", thread.join().unwrap()), "[]");
        }
    });
}
