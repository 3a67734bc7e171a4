"""Tests timeouts, cancellation and SIGINT. A run on `ENDLESS_FEED` hangs until canceled."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dlferry
import numpy as np
import pytest
from common import (
    ENDLESS_FEED,
    EXAMPLE,
    create_counter_session,
    make_counter_model,
    make_matmul_chain,
    run_python_subprocess,
)


def get_count(results):
    return int(results[0])


def test_run_raises_timeout_error():
    session = create_counter_session()
    for timeout in [0, 0.02]:
        with pytest.raises(TimeoutError, match="timed out") as caught:
            session.run(None, ENDLESS_FEED, timeout=timeout)
        assert isinstance(caught.value, dlferry.Error)


def test_run_accepts_long_timeout():
    session = create_counter_session()
    for timeout in [3600, 1e300, float("inf")]:
        assert get_count(session.run(None, {"n": 3}, timeout=timeout)) == 3


def test_run_rejects_negative_or_nan_timeout():
    session = create_counter_session()
    for timeout in [-1, float("nan")]:
        for run in [session.run, session.run_async]:
            with pytest.raises(ValueError, match="non-negative number"):
                run(None, {"n": 3}, timeout=timeout)


def test_cancel_token_cancels_run_from_another_thread():
    session, token = create_counter_session(), dlferry.CancelToken()
    assert get_count(session.run(None, {"n": 3}, cancel=token)) == 3 and not token.cancelled
    threading.Timer(0.02, token.cancel).start()
    for feed in [ENDLESS_FEED, {"n": 3}]:
        with pytest.raises(dlferry.CancelledError):
            session.run(None, feed, cancel=token)
    assert token.cancelled and get_count(session.run(None, {"n": 3})) == 3


def test_run_async_runs_concurrently():
    async def run_scenario():
        session, token = create_counter_session(), dlferry.CancelToken()
        endless_task = asyncio.create_task(session.run_async(None, ENDLESS_FEED, cancel=token))
        feed, runs = {}, []
        for feed["n"] in range(4):
            runs.append(session.run_async(None, feed))
        assert [get_count(results) for results in await asyncio.gather(*runs)] == [0, 1, 2, 3]
        endless_task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await endless_task

    # `asyncio.run` returns only after every executor thread has finished.
    asyncio.run(run_scenario())


def test_task_cancellation_does_not_cancel_token_of_run_async():
    async def run_scenario():
        session, token = create_counter_session(), dlferry.CancelToken()
        endless_task = asyncio.create_task(session.run_async(None, ENDLESS_FEED, cancel=token))
        assert get_count(await session.run_async(None, {"n": 1})) == 1
        endless_task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await endless_task
        assert not token.cancelled

    asyncio.run(run_scenario())


def test_run_async_times_out():
    async def run_scenario():
        session = create_counter_session()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.run_async(None, ENDLESS_FEED), 0.02)
        with pytest.raises(TimeoutError):
            await session.run_async(None, ENDLESS_FEED, timeout=0.02)

    asyncio.run(run_scenario())


def test_cancel_token_cancels_run_async():
    async def run_scenario():
        session, token = create_counter_session(), dlferry.CancelToken()
        asyncio.get_running_loop().call_later(0.02, token.cancel)
        with pytest.raises(dlferry.CancelledError):
            await session.run_async(None, ENDLESS_FEED, cancel=token)

    asyncio.run(run_scenario())


def test_run_async_rejects_unknown_input():
    async def run_scenario():
        with pytest.raises(dlferry.Error, match='no input named "m"'):
            await create_counter_session().run_async(None, {"m": np.int64(1)})

    asyncio.run(run_scenario())


def test_run_async_does_not_execute_if_aborted_while_queued():
    async def run_scenario():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        session, buffer = create_counter_session(), np.zeros((), np.int64)
        endless_task = asyncio.create_task(session.run_async(None, ENDLESS_FEED))
        queued_task = asyncio.create_task(session.run_async(None, {"n": 3}, out={"y": buffer}))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):
            await session.run_async(None, {"n": 3}, out={"y": buffer}, timeout=0.02)
        for task in [queued_task, endless_task]:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert get_count(await session.run_async(None, {"n": 2})) == 2 and buffer == 0

    asyncio.run(run_scenario())


def test_canceled_task_waits_for_run_to_finish():
    started, events = threading.Event(), []

    @dlferry.custom_op(domain="demo", inputs=["int64"], outputs=["int64"])
    def sleep_in_kernel(n):
        started.set()
        time.sleep(0.1)
        events.append("kernel ended")
        return n

    async def run_scenario():
        task = asyncio.create_task(
            create_counter_session(first_op=sleep_in_kernel).run_async(None, ENDLESS_FEED)
        )
        await asyncio.to_thread(started.wait)
        while task.cancel():
            await asyncio.sleep(0.01)
        events.append("task ended")

    asyncio.run(run_scenario())
    assert events == ["kernel ended", "task ended"]


SIGINT_PRELUDE = """
    import os, signal, sys, threading, numpy as np, dlferry
    from common import ENDLESS_FEED, create_counter_session
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session = create_counter_session()
    def run_with_sigint(run):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            print(int(run()[0]))
        except BaseException as error:
            print(type(error).__name__)
"""


def test_sigint_cancels_run_after_signal_handler_is_reset():
    code = f"""{SIGINT_PRELUDE}
    @dlferry.custom_op(domain="demo", inputs=["int64"], outputs=["int64"])
    def return_input(n):
        return n
    for current in [session, session, create_counter_session(first_op=return_input)]:
        run_with_sigint(lambda: current.run(None, ENDLESS_FEED))
        signal.signal(signal.SIGINT, signal.default_int_handler)
    print(int(session.run(None, {{"n": 3}})[0]), flush=True)
    if not os.fork():
        run_with_sigint(lambda: session.run(None, ENDLESS_FEED))
    else:
        os.wait()
    """
    assert run_python_subprocess(code).split() == ["KeyboardInterrupt"] * 3 + [
        "3",
        "KeyboardInterrupt",
    ]


def test_custom_sigint_handler_determines_whether_run_continues():
    code = f"""{SIGINT_PRELUDE}
    signal.signal(signal.SIGINT, lambda *_: sys.exit())
    run_with_sigint(lambda: session.run(None, ENDLESS_FEED))
    signal.signal(signal.SIGINT, lambda *_: print("noted"))
    run_with_sigint(lambda: session.run(None, ENDLESS_FEED, timeout=0.5))
    run_with_sigint(lambda: session.run(None, {{"n": 500_000}}))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run_with_sigint(lambda: session.run(None, ENDLESS_FEED, timeout=0.3))
    """
    expected = ["SystemExit", "noted", "TimedOutError", "noted", "500000", "TimedOutError"]
    assert run_python_subprocess(code).split() == expected


def test_sigint_does_not_restart_run_with_side_effects():
    code = f"""{SIGINT_PRELUDE}
    @dlferry.custom_op(domain="demo", inputs=["int64"], outputs=["int64"])
    def ignore_interrupt(n):
        print("called")
        try:
            threading.Event().wait(20)
        except KeyboardInterrupt:
            return n
    session = create_counter_session(first_op=ignore_interrupt)
    run_with_sigint(lambda: session.run(None, ENDLESS_FEED))

    # A restart of this run would read its input from memory that the run has overwritten.
    import onnx.parser
    model = onnx.parser.parse_model(sys.argv[1])
    signal.signal(signal.SIGINT, lambda *_: None)
    buffer, session = np.ones((2, 2), np.int64), dlferry.Session(model.SerializeToString())
    feed = {{"x": buffer.T, "n": 500_000}}
    run_with_sigint(lambda: session.run(["z"], feed, out={{"y": buffer}}))
    print(buffer.sum())
    """
    negate_then_loop = """
        <ir_version: 10, opset_import: ["": 21]>
        g (int64[2, 2] x, int64 n) => (int64[2, 2] y, int64 z) {
            y = Neg(x)
            most = ReduceMax<keepdims = 0>(y)
            z = Loop(n, "", most) <body = g (int64 i, bool go, int64 a) => (bool on, int64 b) {
                on = Identity(go)
                b = Abs(a)
            }>
        }
    """
    assert run_python_subprocess(code, negate_then_loop).split() == [
        "called",
        "CancelledError",
        "1",
        "-4",
    ]


def test_sigint_cancels_run_when_chained_through_faulthandler():
    code = f"""{SIGINT_PRELUDE}
    import faulthandler
    session.run(None, {{"n": 1}})
    # Python 3.14 can crash when faulthandler prints the stack of another thread that is exiting.
    faulthandler.register(signal.SIGINT, file=open(os.devnull, "w"), all_threads=False, chain=True)
    for _ in range(2):
        run_with_sigint(lambda: session.run(None, ENDLESS_FEED, timeout=0.5))
        faulthandler.unregister(signal.SIGINT)
    """
    assert run_python_subprocess(code).split() == ["KeyboardInterrupt"] * 2


def test_sigint_interrupts_wait_for_cache_lock(tmp_path):
    code = f"""{SIGINT_PRELUDE}
    import fcntl, glob, shutil
    from common import make_counter_model
    dlferry.Session(make_counter_model(), cache=sys.argv[1])
    [lock] = glob.glob(sys.argv[1] + "/*.lock")
    shutil.rmtree(lock.removesuffix(".lock"))
    with open(lock) as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        run_with_sigint(lambda: dlferry.Session(make_counter_model(), cache=sys.argv[1]))
    """
    assert run_python_subprocess(code, tmp_path) == "KeyboardInterrupt"


def test_sigint_does_not_cancel_runs_of_other_threads():
    code = f"""{SIGINT_PRELUDE}
    from concurrent.futures import ThreadPoolExecutor
    session.run(None, {{"n": 1}})
    other = ThreadPoolExecutor().submit(session.run, None, ENDLESS_FEED, timeout=0.5)
    run_with_sigint(other.result)
    print(type(other.exception()).__name__)
    """
    assert run_python_subprocess(code).split() == ["KeyboardInterrupt", "TimedOutError"]


@pytest.mark.parametrize(
    "statement",
    [
        'dlferry.Session("heavy.onnx")',
        'dlferry.Session("counter.onnx").run(None, {"n": 2**62})',
        'dlferry.run_op(sleep_briefly, b"x")[0].numpy()',
        'dlferry.fold("model.onnx", check=1)',
    ],
)
def test_interpreter_exits_while_daemon_threads_run(statement, tmp_path):
    (tmp_path / "heavy.onnx").write_bytes(make_matmul_chain(8, 512))
    shutil.copy(EXAMPLE / "model.onnx", tmp_path)
    (tmp_path / "counter.onnx").write_bytes(make_counter_model())
    code = f"""
        import os, sys, threading, time, dlferry
        os.chdir(sys.argv[1])
        @dlferry.custom_op(domain="demo", inputs=["uint8"], outputs=["uint8"])
        def sleep_briefly(x):
            time.sleep(0.001)
            return x
        def repeat_statement():
            while True:
                {statement}
        for _ in range(3):
            threading.Thread(target=repeat_statement, daemon=True).start()
        time.sleep(float(sys.argv[2]))
        print("done")
    """
    for index in range(8):
        assert run_python_subprocess(code, tmp_path, 0.02 + index * 0.03) == "done"


def test_atexit_handler_can_use_running_threads():
    code = """
        import atexit, queue, threading
        jobs, results = queue.Queue(), queue.Queue()
        atexit.register(lambda: (jobs.put(3), print(int(results.get()[0]))))
        from common import create_counter_session
        def serve_job():
            results.put(create_counter_session().run(None, {"n": jobs.get()}))
        threading.Thread(target=serve_job, daemon=True).start()
    """
    assert run_python_subprocess(code) == "3"


def test_inherited_sessions_stay_valid_in_forked_child(tmp_path):
    code = """
        import os, signal, sys, numpy as np, dlferry
        from common import ENDLESS_FEED, make_matmul_chain, create_counter_session
        session = dlferry.Session(make_matmul_chain(2, 256), threads=4, profile=sys.argv[1])
        x, endless = {"x": np.ones((256, 256), "f4")}, create_counter_session()
        expected = session.run(None, x, timeout=60)[0].numpy()
        for _ in range(3):
            if not (child := os.fork()):
                signal.alarm(20)
                assert (session.run(None, x)[0].numpy() == expected).all()
                try:
                    endless.run(None, ENDLESS_FEED, timeout=0.01)
                except TimeoutError:
                    del session
                    sys.exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        print(os.path.exists(sys.argv[1]), os.path.getsize(session.end_profiling()) > 0)
    """
    assert run_python_subprocess(code, tmp_path / "profile").split() == ["7"] * 3 + [
        "False",
        "True",
    ]
