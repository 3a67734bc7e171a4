"""Tests the memory, mappings and locks that file operations use, including across a fork."""

import fold_models
import numpy as np
import onnx
import pytest
from common import run_python_subprocess
from onnx import TensorProto, helper

PEAK_MEMORY_CODE = """
        def get_peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
"""


def test_peak_memory_is_bounded_by_largest_tensor_in_every_format(tmp_path):
    fold_models.write_large_model(tmp_path / "m.onnx", 24, 2048)
    assert (tmp_path / "m.onnx.data").stat().st_size == 320 << 20
    code = """
        import sys, dlferry, numpy as np, os
        from dlferry._native import _run_command
        os.chdir(sys.argv[1])
        start, sums = get_peak_mib(), set()
        names = ["m.onnx", "w.safetensors", "w.npz", "s.safetensors.index.json"]
        for source, target in zip(names, names[1:]):
            assert _run_command(["convert", source, target]) == 0
        assert _run_command(["convert", "m.onnx", "inline.onnx", "--external-data=never"]) == 0
        for name in [*names, "inline.onnx"]:
            weights = dlferry.load_weights(name)
            sums.add(sum(int(np.from_dlpack(w).view("u2").sum()) for w in weights.values()))
        dlferry.save_weights(weights, "again.safetensors")
        print(len(sums), get_peak_mib() - start)
    """
    different_sums, growth = (
        run_python_subprocess(PEAK_MEMORY_CODE + code, tmp_path).splitlines()[-1].split()
    )
    assert different_sums == "1" and int(growth) < 64


def test_sharded_checkpoint_round_trip_bounds_peak_memory(tmp_path):
    code = """
        import sys, dlferry, numpy as np, os
        os.chdir(sys.argv[1])
        start, index = get_peak_mib(), "w.safetensors.index.json"
        for count, array in (100, np.ones(1 << 17, ">f8")), (3200, np.ones(1 << 13, "f4")):
            dlferry.save_weights({f"w{i}": array for i in range(count)}, index, shard_size="2MiB")
            total = sum(w.numpy().sum() for w in dlferry.load_weights(index).values())
            assert total == count * len(array)
        print(get_peak_mib() - start)
    """
    assert int(run_python_subprocess(PEAK_MEMORY_CODE + code, tmp_path)) < 64


def test_save_weights_from_generator_bounds_peak_memory(tmp_path):
    code = """
        import sys, dlferry, numpy as np
        start = get_peak_mib()
        for name in "w.npz", "w.safetensors.index.json":
            pairs = ((f"w{i}", np.full(1 << 20, i, "i4")) for i in range(24))
            dlferry.save_weights(pairs, f"{sys.argv[1]}/{name}")
        print(get_peak_mib() - start)
    """
    assert int(run_python_subprocess(PEAK_MEMORY_CODE + code, tmp_path)) < 48


def test_load_tensor_supports_100_000_live_tensors(tmp_path):
    np.save(tmp_path / "small.npy", np.arange(8.0))
    code = """
        import sys, dlferry
        tensors = [dlferry.load_tensor(sys.argv[1]) for _ in range(100_000)]
        print(sum(tensor.numpy()[7] for tensor in tensors))
    """
    assert run_python_subprocess(code, tmp_path / "small.npy") == "700000.0"


@pytest.mark.large
def test_load_weights_supports_100_000_data_files(tmp_path):
    weights = []
    for index in range(100_000):
        (tmp_path / str(index)).write_bytes(index.to_bytes(8, "little"))
        weights.append(TensorProto(name=f"w{index}", data_type=7, dims=[1], data_location=1))
        weights[-1].external_data.add(key="location", value=str(index))
    onnx.save(helper.make_model(helper.make_graph([], "g", [], [], weights)), tmp_path / "m.onnx")
    code = """
        import sys, dlferry
        tensors = list(dlferry.load_weights(sys.argv[1]).values())
        print([int(tensor.numpy()[0]) for tensor in tensors] == list(range(100_000)))
    """
    assert run_python_subprocess(code, tmp_path / "m.onnx") == "True"


def test_child_forked_during_file_operations_can_load_and_save(tmp_path):
    fold_models.write_large_model(tmp_path / "m.onnx", 3, 256)
    code = """
        import os, signal, sys, threading, dlferry
        os.chdir(sys.argv[1])
        shared, is_done = dlferry.load_weights("m.onnx"), False

        def load_and_save():
            for _ in range(20):
                shared["w1"], dlferry.load_weights("m.onnx")["w2"]
            dlferry.save_weights({"w": b"123"}, "w.safetensors.index.json")

        def load_and_save_until_done():
            while not is_done:
                load_and_save()

        threads = [threading.Thread(target=load_and_save_until_done) for _ in range(3)]
        [thread.start() for thread in threads]
        statuses = set()
        for _ in range(200):
            if not (child := os.fork()):
                signal.alarm(60)
                load_and_save()
                os._exit(0)
            statuses.add(os.waitpid(child, 0)[1])
            if statuses != {0}:
                break
        is_done = True
        print(statuses)
    """
    assert run_python_subprocess(code, tmp_path) == "{0}"


def test_child_forked_during_save_closes_lock_file(tmp_path):
    code = """
        import contextlib, os, sys, threading, dlferry
        os.chdir(sys.argv[1])
        is_done = False

        def save_until_done():
            while not is_done:
                dlferry.save_weights({"w": b"123"}, "w.safetensors.index.json")

        def has_lock_open():
            for descriptor in os.listdir("/proc/self/fd"):
                with contextlib.suppress(OSError):
                    if ".dlferry-lock" in os.readlink(f"/proc/self/fd/{descriptor}"):
                        return True
            return False

        threading.Thread(target=save_until_done).start()
        statuses = set()
        for _ in range(50):
            while not has_lock_open():
                pass
            if not (child := os.fork()):
                os._exit(has_lock_open())
            statuses.add(os.waitpid(child, 0)[1])
        is_done = True
        print(statuses)
    """
    assert run_python_subprocess(code, tmp_path) == "{0}"


@pytest.mark.parametrize("delay", [0, 0.002, 0.02])
def test_child_forked_during_runtime_load_does_not_deadlock(delay):
    code = """
        import os, signal, sys, threading, time, dlferry
        from common import EXAMPLE
        loading = threading.Thread(target=dlferry.Session, args=[EXAMPLE / "model.onnx"])
        loading.start()
        time.sleep(float(sys.argv[1]))
        if not (child := os.fork()):
            signal.alarm(60)
            try:
                dlferry.Session(EXAMPLE / "model.onnx", threads=1)
            except dlferry.Error as error:
                os._exit("forked while" not in str(error))
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python_subprocess(code, delay) == "0"
