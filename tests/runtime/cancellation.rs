//! Timeouts and cancellation. A run with `n` = `i64::MAX` hangs its test unless it is stopped.

use std::{
    pin::pin,
    task::{Context, Waker},
    thread,
    time::Duration,
};

use dlferry::*;
use dlferry_support::{assert_fails, models::*};
use futures_executor::block_on;

const SHORT_DELAY: Duration = Duration::from_millis(20);

fn make_count_request<'a>(n: i64) -> Request<'a> {
    Request::new().input("n", Tensor::from_vec(vec![n], &[]).unwrap())
}

fn get_count(result: Result<Outputs>) -> i64 {
    result.unwrap().tensor("y").unwrap().as_slice().unwrap()[0]
}

#[test]
fn timeout_stops_only_its_own_run() {
    let session = make_session(make_counter_model());
    let long_timeout = Duration::from_secs(3600);
    // This makes the timer thread wait for a distant deadline, so the next timeout must wake it.
    assert_eq!(get_count(session.run_with(make_count_request(3).timeout(long_timeout))), 3);
    for request in
        [make_count_request(i64::MAX), make_count_request(i64::MAX).output_device(Device::CPU)]
    {
        assert_fails(
            session.run_with(request.timeout(SHORT_DELAY)),
            ErrorKind::TimedOut,
            &["timed out"],
        );
        assert_eq!(get_count(session.run_with(make_count_request(3))), 3);
    }
    assert_fails(
        session.run_with(make_count_request(0).timeout(Duration::ZERO)),
        ErrorKind::TimedOut,
        &[],
    );
    assert_eq!(get_count(session.run_with(make_count_request(3).timeout(Duration::MAX))), 3);
}

#[test]
fn timeout_racing_with_completion_does_not_affect_next_run() {
    let session = make_session(make_counter_model());
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for micros in 0..400 {
                    match session
                        .run_with(make_count_request(50).timeout(Duration::from_micros(micros)))
                    {
                        Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
                        finished => assert_eq!(get_count(finished), 50),
                    }
                    assert_eq!(get_count(session.run_with(make_count_request(50))), 50);
                }
            });
        }
    });
}

#[test]
fn cancel_token_stops_only_its_own_runs() {
    let session = make_session(make_counter_model());
    let (token, other) = (CancelToken::new(), CancelToken::new());
    let run_forever = |token| session.run_with(make_count_request(i64::MAX).cancel(token));
    thread::scope(|scope| {
        let runs = [&token, &token, &other].map(|token| scope.spawn(move || run_forever(token)));
        let [first, second, unrelated_run] = runs;
        thread::sleep(SHORT_DELAY);
        token.clone().cancel();
        for run in [first, second] {
            assert_fails(run.join().unwrap(), ErrorKind::Cancelled, &["cancelled"]);
        }
        assert!(!unrelated_run.is_finished() && token.is_cancelled() && !other.is_cancelled());
        other.cancel();
    });
    let unused = CancelToken::new();
    let result = session.run_with(make_count_request(0).cancel(&unused).cancel(&token));
    assert_fails(result, ErrorKind::Cancelled, &[]);
    unused.cancel();
    assert_eq!(get_count(session.run_with(make_count_request(3))), 3);
}

#[test]
fn run_async_future_outlives_borrowed_input() {
    let session = make_session(make_counter_model());
    let future = {
        let n = [4i64];
        session.run_async(Request::new().input("n", TensorView::from_slice(&n, &[]).unwrap()))
    };
    assert_eq!(get_count(thread::spawn(|| block_on(future)).join().unwrap()), 4);
}

#[test]
fn run_async_reports_timeout() {
    let session = make_session(make_counter_model());
    let timed = session.run_async(make_count_request(i64::MAX).timeout(SHORT_DELAY));
    assert_fails(block_on(timed), ErrorKind::TimedOut, &[]);
}

#[test]
fn run_async_rejects_borrowed_output_buffer() {
    let session = make_session(make_counter_model());
    let mut y = [0i64];
    let request =
        make_count_request(1).output_into("y", TensorViewMut::from_slice(&mut y, &[]).unwrap());
    assert_fails(block_on(session.run_async(request)), ErrorKind::InvalidArgument, &["\"y\""]);
}

#[test]
fn dropping_future_cancels_run() {
    let mut n = Tensor::from_vec(vec![i64::MAX], &[]).unwrap();
    {
        let future =
            pin!(make_session(make_counter_model()).run_async(Request::new().input("n", &n)));
        assert!(future.poll(&mut Context::from_waker(Waker::noop())).is_pending());
        thread::sleep(SHORT_DELAY);
        assert!(n.as_bytes_mut().is_err(), "the pending run must keep a reference to `n`");
    }
    while n.as_bytes_mut().is_err() {
        thread::sleep(Duration::from_millis(1));
    }
}
