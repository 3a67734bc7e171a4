//! A single test in its own process, because it measures resident memory and page faults.

use dlferry::{proto::*, *};
use dlferry_support::{count_page_faults, get_resident_bytes, models};

const MIB: usize = 1 << 20;

#[test]
fn memory_pool_bounds_memory_use_across_runs() {
    dlferry_support::load_runtime();
    check_later_runs_reuse_pages();
    check_outputs_do_not_retain_working_memory();
}

fn check_later_runs_reuse_pages() {
    let session = models::make_session(models::make_negate_model());
    let x = Tensor::from_vec(vec![1.0f32; 16 * MIB], &[16 << 20]).unwrap();
    let run_once =
        || session.run([("x", &x)]).unwrap().into_values().remove(0).into_tensor().unwrap();
    let (baseline_bytes, address) = (get_resident_bytes(), run_once().data_ptr());
    let before = count_page_faults();
    for _ in 0..10 {
        assert_eq!(run_once().data_ptr(), address);
    }
    // A new allocation for one output would cause 32 page faults, even with huge pages.
    assert!(count_page_faults() - before < 32);

    let retained = run_once();
    let second_output = run_once();
    assert!(retained.data_ptr() == address && second_output.data_ptr() != address);
    drop((second_output, session));
    assert!(
        get_resident_bytes() - baseline_bytes < 72 * MIB,
        "only the retained output should be resident"
    );
    assert_eq!(retained.as_slice::<f32>().unwrap().last(), Some(&-1.0));
    drop(retained);
    assert!(get_resident_bytes().saturating_sub(baseline_bytes) < 4 * MIB);
}

fn check_outputs_do_not_retain_working_memory() {
    let nodes = vec![
        NodeProto::new("Exp", ["x"], ["wide"]),
        NodeProto::new("ReduceMax", ["wide", "first"], ["y"]),
    ];
    let model = models::make_model(
        nodes,
        &[("x", models::make_float_type("m n"))],
        &[("y", models::make_float_type("1 n"))],
    );
    let model = models::with_weight(model, "first", &Tensor::from_vec(vec![0i64], &[1]).unwrap());
    // Each run needs 8 MiB. The smaller output is allocated on the heap, the larger in the pool.
    for columns in [1, 16 << 10] {
        let x = Tensor::zeros(DType::FLOAT32, &[(2 << 20) / columns, columns]).unwrap();
        let sessions: Vec<Session> =
            (0..100).map(|_| models::make_session(model.clone())).collect();
        let retained: Vec<Outputs> =
            sessions.iter().map(|session| session.run([("x", &x)]).unwrap()).collect();
        assert!(
            get_resident_bytes() < 128 * MIB,
            "{} bytes resident with live sessions",
            get_resident_bytes()
        );
        drop(sessions);
        assert!(
            get_resident_bytes() < 128 * MIB,
            "{} bytes resident after dropping the sessions",
            get_resident_bytes()
        );
        for outputs in retained {
            let y = outputs.tensor("y").unwrap().as_slice::<f32>().unwrap();
            assert_eq!(y, vec![1.0; columns as usize]);
        }
    }
}
