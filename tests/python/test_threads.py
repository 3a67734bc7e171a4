"""Tests that idle threads stop spinning, by their state and their CPU time in Linux."""

import os
import sys
import time
from pathlib import Path

import dlferry
import numpy as np
import onnxruntime
import pytest
from common import make_matmul_chain

MODEL = make_matmul_chain(1, 256)
FEED = {"x": np.random.default_rng(0).standard_normal((16, 256), np.float32)}


def is_blocked(thread_id):
    stat = Path(f"/proc/self/task/{thread_id}/stat").read_text()
    return stat.rpartition(")")[2].split()[0] == "S"


def create_session(**options):
    """Returns a session with one pool thread, and that thread's ID."""
    threads_before = set(os.listdir("/proc/self/task"))
    session = dlferry.Session(MODEL, threads=2, **options)
    [thread_id] = map(int, set(os.listdir("/proc/self/task")) - threads_before)
    return session, thread_id


def wait_until_blocked(thread_id):
    """Waits until the thread is blocked, and returns its total CPU time in seconds."""
    deadline = time.monotonic() + 60
    # Linux derives the ID of a thread's CPU clock from the thread's ID.
    clock_id, previous_time = ~thread_id << 3 | 6, None
    while time.monotonic() < deadline:
        cpu_time = time.clock_gettime(clock_id)
        if is_blocked(thread_id) and cpu_time == previous_time:
            return cpu_time
        previous_time = cpu_time
        time.sleep(0.005)
    raise TimeoutError(f"thread {thread_id} did not block within 60 seconds")


def measure_pool_thread(**options):
    """Returns the CPU time of a session's pool thread for the load, and for one short run."""
    session, thread_id = create_session(**options)
    load_time = wait_until_blocked(thread_id)
    session.run(None, FEED)
    return np.array([load_time, wait_until_blocked(thread_id) - load_time])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "config",
    [
        {"session.intra_op.allow_spinning": "1"},
        {"session.force_spinning_stop": "0"},
        {"session.intra_op.spin_duration_us": "20000"},
    ],
    ids=str,
)
def test_idle_thread_spins_only_if_configured(config):
    default_times = np.min([measure_pool_thread() for _ in range(3)], axis=0)
    assert (4 * default_times < measure_pool_thread(config=config)).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_fork_waits_until_pool_thread_blocks():
    session, thread_id = create_session(config={"session.intra_op.spin_duration_us": "40000"})
    session.run(None, FEED)
    if not (child := os.fork()):
        os._exit(0)
    was_blocked = is_blocked(thread_id)
    os.waitpid(child, 0)
    assert was_blocked


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_spin_limit_preserves_output_bits(threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    [expected] = onnxruntime.InferenceSession(MODEL, options).run(None, FEED)
    [actual] = dlferry.Session(MODEL, threads=threads).run(None, FEED)
    assert actual.numpy().tobytes() == expected.tobytes()
