//! A single test in its own process, because it measures resident memory.
#![allow(unsafe_code)]

use std::time::Duration;

use dlferry::{CopyPolicy::Never, proto::*, *};
use dlferry_support::{get_resident_bytes, models::*};

const THREAD_COUNT: usize = 8;

#[test]
fn concurrent_runs_do_not_leak_or_corrupt_memory() {
    check_shared_runs_do_not_leak();
    check_outputs_outlive_sessions();
}

/// Creates, cancels and drops sessions concurrently. Output sizes range from the smallest heap
/// block to several huge pages.
fn check_outputs_outlive_sessions() {
    let run_worker = |seed: u64| {
        let (mut rng, mut retained_outputs) = (fastrand::Rng::with_seed(seed), Vec::new());
        for round in 0..40 {
            let (negate_session, token) = (make_session(make_negate_model()), CancelToken::new());
            for step in 0..10 {
                let (len, value) = (rng.usize(1..16) << rng.u32(0..17), (round + step) as f32);
                let x = Tensor::from_vec(vec![value; len], &[len as i64]).unwrap();
                let request = Request::new().input("x", x).cancel(&token);
                match negate_session
                    .run_with(request.timeout(Duration::from_micros(rng.u64(..4000))))
                {
                    Ok(outputs) => retained_outputs.push((outputs, -value)),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
                }
            }
            token.cancel();
            drop(negate_session);
            while retained_outputs.len() > 8 {
                let (outputs, expected) =
                    retained_outputs.swap_remove(rng.usize(..retained_outputs.len()));
                let y = outputs.tensor("y").unwrap().as_slice::<f32>().unwrap();
                assert!(y.iter().step_by(61).chain(y.last()).all(|&value| value == expected));
            }
        }
        assert_eq!(retained_outputs.len(), 8);
    };
    std::thread::scope(|scope| {
        for seed in 0..THREAD_COUNT {
            scope.spawn(move || run_worker(seed as u64));
        }
    });
}

fn check_shared_runs_do_not_leak() {
    let declarations = [("shared", make_float_type("256")), ("addend", make_float_type(""))];
    let sessions = [("Add", 1.0), ("Sub", -1.0)].map(|(op, sign)| {
        let outputs = [("y", make_float_type("256")), declarations[0].clone()];
        (
            make_session(make_model(
                vec![NodeProto::new(op, ["shared", "addend"], ["y"])],
                &declarations,
                &outputs,
            )),
            sign,
        )
    });
    let shared = Tensor::from_vec((0..256).map(|value| value as f32).collect(), &[256]).unwrap();
    let run_once = |run_index: usize| {
        let (session, sign) = &sessions[run_index / THREAD_COUNT % 2];
        let addend = Tensor::from_vec(vec![run_index as f32], &[]).unwrap();
        let request = Request::new().inputs([("shared", &shared), ("addend", &addend)]);
        let outputs = session.run_with(request.copy(Never)).unwrap();
        assert_eq!(outputs.tensor("shared").unwrap().data_ptr(), shared.data_ptr());
        let exported =
            outputs.into_values().remove(0).into_tensor().unwrap().into_dlpack(Never).unwrap();
        // SAFETY: the export keeps its memory alive.
        let y = unsafe { Tensor::from_dlpack(exported, Never) }.unwrap();
        assert_eq!(
            y.as_slice::<f32>().unwrap()[run_index % 256],
            (run_index % 256) as f32 + sign * run_index as f32
        );
    };
    let run_all = |run_count: usize| {
        std::thread::scope(|scope| {
            for first in 0..THREAD_COUNT {
                scope.spawn(move || (first..run_count).step_by(THREAD_COUNT).for_each(run_once));
            }
        });
    };
    run_all(4000);
    let baseline_bytes = get_resident_bytes();
    run_all(100_000);
    // Leaking malloc's smallest block in each run would add 3 MiB. AddressSanitizer quarantines
    // freed memory and detects leaks itself, so the bound does not apply there.
    assert!(
        std::env::var_os("ASAN_OPTIONS").is_some()
            || get_resident_bytes().saturating_sub(baseline_bytes) < 2 << 20,
        "resident memory grew from {baseline_bytes} to {} bytes",
        get_resident_bytes()
    );
    let mut shared = shared;
    assert!(shared.as_bytes_mut().is_ok(), "a run leaked a reference to `shared`");
}
