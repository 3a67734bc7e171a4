"""Tests for data races that need a free-threaded Python. `cargo xtask free-threaded` runs them."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dlferry
import numpy as np
import pytest

THREAD_COUNT = 4


def test_import_keeps_gil_disabled():
    assert not sys._is_gil_enabled()


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_from_dlpack_consumes_each_capsule_in_one_thread(version):
    array, barrier = np.arange(4), threading.Barrier(THREAD_COUNT)
    reference_count = sys.getrefcount(array)

    def import_capsules(capsules):
        barrier.wait()
        tensors = []
        for capsule in capsules:
            try:
                tensors.append(dlferry.from_dlpack(capsule))
            except BufferError as error:
                assert "used already" in str(error)
        return tensors

    # A failed import is slower than a successful one, so the threads contend for the same capsule
    # only at the start of a round.
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for _ in range(300):
            capsules = [array.__dlpack__(max_version=version) for _ in range(200)]
            assert sum(map(len, pool.map(import_capsules, [capsules] * THREAD_COUNT))) == len(
                capsules
            )
    # Each export retains a reference to `array` until its deleter is called.
    assert sys.getrefcount(array) == reference_count
