"""Tests the WebGPU plugin provider on a software Vulkan driver."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dlferry
import numpy as np
import onnx.parser
import onnxruntime_ep_webgpu
import pytest

LIBRARY = onnxruntime_ep_webgpu.get_library_path()
NAME = onnxruntime_ep_webgpu.get_ep_name()
DOUBLE_MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    doubling (float[n] x) => (float[n] y) { y = Add(x, x) }
""")
# Large enough that a buffer's handle plus its size overlaps the handles of other buffers.
X = np.arange(1 << 18, dtype=np.float32)


@pytest.fixture(scope="module")
def session():
    assert NAME not in dlferry.available_providers()
    dlferry.register_provider("webgpu", LIBRARY)
    return dlferry.Session(DOUBLE_MODEL, providers=[("webgpu", {"device_id": 0})])


def test_registered_plugin_runs_model(session):
    assert NAME in dlferry.available_providers() and session.get_providers()[0] == NAME
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)


def test_plugin_device_output_feeds_next_run(session):
    y = X
    for _ in range(3):
        [y] = session.run(None, {"x": y}, device="webgpu")
    assert y.device == "webgpu:0"
    np.testing.assert_array_equal(session.run(None, {"x": y})[0], 16 * X)


def test_pickle_round_trips_plugin_device_output(session):
    y = X
    for _ in range(3):
        [y] = session.run(None, {"x": y}, device="webgpu")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(y)), 8 * X)


def test_run_writes_to_plugin_device_buffer(session):
    y = X
    for _ in range(3):
        [y] = session.run(None, {"x": y}, device="webgpu")
    [buffer] = session.run(None, {"x": X}, device="webgpu")
    session.run(None, {"x": y}, out={"y": buffer})
    np.testing.assert_array_equal(buffer.to_host(), 16 * X)


def test_view_of_buffer_handle_is_accepted_only_at_offset_zero(session):
    [y] = session.run(None, {"x": X}, device="webgpu")
    np.testing.assert_array_equal(session.run(None, {"x": y[:4]})[0], 4 * X[:4])
    with pytest.raises(
        BufferError, match=r'input "x".*requires byte offset 0 for a buffer on webgpu:0'
    ):
        session.run(None, {"x": y[4:8]})
    with pytest.raises(BufferError, match="a view of data on webgpu:0"):
        y[4:8].to_host()
    with pytest.raises(BufferError, match="only a whole buffer on webgpu:0"):
        session.run(None, {"x": X[:3]}, out={"y": y[:3]})


def test_plugin_device_access_is_thread_safe(session):
    def run_task(task_index):
        x = np.full(1000, task_index, np.float32)
        [y] = session.run(None, {"x": x}, device="webgpu" if task_index % 2 else None)
        return y.tolist() == [2 * task_index] * 1000

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(run_task, range(600)))


def test_plugin_session_lifecycle_is_thread_safe(session):
    add_model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        adding (float[n] x) => (float[n] y) { y = Add(x, w) }
    """)
    add_model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))

    def run_task(task_index):
        loaded = session if task_index % 2 else dlferry.Session(add_model, providers=["webgpu"])
        return all(np.array_equal(loaded.run(None, {"x": X})[0], 2 * X) for _ in range(3))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(run_task, range(120)))


def test_captured_graph_requires_buffers_of_first_run(session):
    capture_session = dlferry.Session(
        DOUBLE_MODEL, providers=[("webgpu", {"enableGraphCapture": 1})]
    )
    x, y, other = (session.run(None, {"x": X}, device="webgpu")[0] for _ in range(3))
    for factor in [1, 2, 3]:
        session.run(None, {"x": factor * X}, out={"y": x})
        capture_session.run(None, {"x": x}, out={"y": y})
        np.testing.assert_array_equal(y.to_host(), 4 * factor * X)
    for feed, out, pattern in [
        (x, {}, "no buffer"),
        (X, {"y": y}, "not on"),
        (other, {"y": y}, "differs"),
    ]:
        with pytest.raises(ValueError, match=f"{pattern}.*captures a graph"):
            capture_session.run(None, {"x": feed}, out=out)


def test_register_provider_accepts_only_same_library_for_registered_name(session, tmp_path):
    dlferry.register_provider("webgpu", LIBRARY)
    (tmp_path / "text.so").write_text("no library")
    with pytest.raises(ValueError, match=r'"webgpu" is already registered for '):
        dlferry.register_provider("webgpu", tmp_path / "text.so")


def test_register_provider_rejects_invalid_library(session, tmp_path):
    (tmp_path / "text.so").write_text("no library")
    with pytest.raises(RuntimeError, match=r"text\.so"):
        dlferry.register_provider("text", tmp_path / "text.so")
    with pytest.raises(FileNotFoundError, match=r"none\.so"):
        dlferry.register_provider("none", tmp_path / "none.so")


def test_session_rejects_unknown_plugin_device_id(session):
    with pytest.raises(BufferError, match="device_id"):
        dlferry.Session(DOUBLE_MODEL, providers=[(NAME, {"device_id": 7})])


def test_cli_run_accepts_plugin(tmp_path):
    onnx.save(DOUBLE_MODEL, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X[:3])
    arguments = ["run", "m.onnx", "-i", "x=x.npy", "--plugin", LIBRARY, "--provider", "webgpu"]
    command = [sys.executable, "-m", "dlferry", *arguments]
    assert "[0.0, 2.0, 4.0]" in subprocess.check_output(command, cwd=tmp_path, text=True)
