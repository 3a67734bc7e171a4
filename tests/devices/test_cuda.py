"""ONNX Runtime's real CUDA provider, on a GPU or on the mock driver.

The mock runs no provider kernels, so these models only copy on the device or compute on the CPU.
"""

import asyncio
import pickle
import subprocess
import sys
from types import SimpleNamespace

import dlferry
import gpu
import mock_dlpack as mock
import numpy as np
import onnx.parser
import pytest
from gpu import Array
from onnx import numpy_helper

OLD, NEW = [1, 2, 3, 4], [5, 6, 7, 8]
ON_GPU = "(float[4] x) => (float[4] y) { y = Identity(x) }"
ON_CPU = "(float[4] x) => (float[4] y) { y = ai.onnx.ml.Scaler<scale=[1.0], offset=[0.0]>(x) }"
PASS_THROUGH = "(float[4] x) => (float[4] x) {}"
PASS_THROUGH_AND_ON_GPU = "(float[4] x) => (float[4] x, float[4] y) { y = Identity(x) }"
GRAPHS = pytest.mark.parametrize(
    "graph", [ON_GPU, ON_CPU, PASS_THROUGH], ids=["gpu", "cpu", "through"]
)


def serialize_model(graph):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "demo": 1]> g '
    return onnx.parser.parse_model(header + graph).SerializeToString()


def make_session(graph, arrays="tensor", **options):
    session = dlferry.Session(serialize_model(graph), providers=[("cuda", options)], arrays=arrays)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    return session


def test_unsynchronized_read_is_stale():
    x = Array(OLD).enqueue_write(NEW)
    assert gpu.read_floats(x.address, 4) == OLD
    assert gpu.read_floats(x.address, 4, x.stream) == NEW


def test_dlpack_exchange_synchronizes_consumer_streams():
    x = Array(OLD).enqueue_write(NEW)
    tensor = dlferry.from_dlpack(x)
    assert tensor.data_ptr == x.address and gpu.read_floats(tensor.data_ptr, 4) == NEW
    x.enqueue_write(OLD)
    stream = gpu.create_stream()
    exported = mock.peek_capsule(tensor[1:].__dlpack__(stream=stream, max_version=(1, 0)))
    assert gpu.read_floats(exported.tensor.data, 3, stream) == OLD[1:]


@GRAPHS
@pytest.mark.parametrize("has_stream", [False, True])
@pytest.mark.parametrize("is_imported_before", [False, True])
@pytest.mark.parametrize("device", [None, "cuda:0"])
def test_run_waits_for_pending_write(graph, has_stream, is_imported_before, device):
    session = make_session(graph, user_compute_stream=gpu.create_stream() if has_stream else 0)
    x = Array(OLD)
    feed = dlferry.from_dlpack(x) if is_imported_before else x
    x.enqueue_write(NEW)
    [y] = session.run(None, {"x": feed}, device=device)
    assert (y.device, y.tolist()) == (device or "cpu", NEW)


@GRAPHS
def test_run_synchronizes_device_of_input(graph):
    index = gpu.get_last_device()
    gpu.call_cuda("cudaSetDevice", 0)
    session, x = make_session(graph, device_id=index), Array(OLD, index).enqueue_write(NEW)
    [y] = session.run(None, {"x": x}, device=f"cuda:{index}")
    assert (y.device, y.tolist()) == (f"cuda:{index}", NEW)


@GRAPHS
def test_run_preserves_current_device(graph):
    index = gpu.get_last_device()
    gpu.call_cuda("cudaSetDevice", 0)
    session, x = make_session(graph, device_id=index), Array(OLD, index).enqueue_write(NEW)
    assert gpu.call_cuda_for_result("cudaGetDevice") == 0
    [y] = session.run(None, {"x": x}, device=f"cuda:{index}")
    assert (y.device, gpu.call_cuda_for_result("cudaGetDevice")) == (f"cuda:{index}", 0)


@GRAPHS
@pytest.mark.parametrize("format_stream", [int, str, hex])
def test_run_on_user_stream_does_not_wait_for_other_streams(graph, format_stream):
    stream = gpu.create_stream()
    session, x = make_session(graph, user_compute_stream=format_stream(stream)), Array(NEW)
    session.run(None, {"x": x}, device="cuda")
    other = Array(OLD).enqueue_write(NEW)
    x.requested_streams.clear()
    [y] = session.run(None, {"x": x}, device="cuda")
    assert x.requested_streams == [stream]
    assert session.run(None, {"x": y})[0].tolist() == y.tolist() == NEW
    assert gpu.is_busy(other.stream)
    make_session(graph).run(None, {"x": x})
    assert not gpu.is_busy(other.stream)


def test_run_on_user_stream_fills_buffer_without_default_stream():
    x, buffer, other = Array(NEW), Array(OLD), Array(OLD)
    session = make_session(PASS_THROUGH_AND_ON_GPU, user_compute_stream=gpu.create_stream())
    other.stream = gpu.DEFAULT_STREAM
    other.enqueue_write(NEW)
    session.run(None, {"x": x}, out={"x": buffer})
    assert gpu.is_busy(gpu.DEFAULT_STREAM)
    assert gpu.read_floats(buffer.address, 4) == NEW


def test_provider_runs_on_user_stream():
    x = Array(OLD)
    session = make_session(ON_GPU, user_compute_stream=x.stream)
    x.enqueue_write(NEW)
    session.run(None, {"x": np.float32(OLD)})
    assert not gpu.is_busy(x.stream)


def test_session_rejects_invalid_user_stream():
    with pytest.raises(ValueError, match=r"user_compute_stream.*Stream"):
        make_session(ON_GPU, user_compute_stream="<Stream 7>")


def test_run_async_synchronizes_inputs_on_calling_thread():
    stream, x = gpu.create_stream(), Array(OLD).enqueue_write(NEW)
    run = make_session(ON_GPU, user_compute_stream=stream).run_async(None, {"x": x}, device="cuda")
    assert x.requested_streams == [stream]
    [y] = asyncio.run(run)
    assert (y.device, y.tolist()) == ("cuda:0", NEW)


@GRAPHS
def test_run_allocates_output_on_requested_device(graph):
    [y] = make_session(graph).run(None, {"x": np.float32(NEW)}, device="cuda")
    assert (y.device, gpu.read_floats(y.data_ptr, 4)) == ("cuda:0", NEW)


def test_device_output_feeds_next_run_without_host_copy():
    session, y = make_session(ON_GPU), Array(NEW)
    with gpu.without_copies_to_host():
        for _ in range(3):
            [y] = session.run(None, {"x": y}, device="cuda:0")
    assert gpu.read_floats(y.data_ptr, 4) == NEW


def test_pass_through_output_shares_device_input_only_if_copy_is_false():
    pass_through_session = make_session(PASS_THROUGH_AND_ON_GPU)
    [y] = make_session(ON_GPU).run(None, {"x": Array(NEW)}, device="cuda:0")
    with gpu.without_copies_to_host():
        assert (
            pass_through_session.run(None, {"x": y}, device="cuda:0", copy=False)[0].data_ptr
            == y.data_ptr
        )
        assert pass_through_session.run(None, {"x": y}, device="cuda:0")[0].data_ptr != y.data_ptr
    assert gpu.read_floats(y.data_ptr, 4) == NEW


def test_device_output_outlives_session():
    session = make_session(ON_GPU)
    [y] = session.run(None, {"x": Array(NEW)}, device="cuda:0")
    del session
    assert gpu.read_floats(y.data_ptr, 4) == NEW


def test_torch_outputs_do_not_alias_inputs_or_each_other(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(from_dlpack=dlferry.from_dlpack))
    session, x = (
        make_session(PASS_THROUGH_AND_ON_GPU, arrays="torch"),
        Array(OLD).enqueue_write(NEW),
    )
    with gpu.without_copies_to_host():
        outputs = session.run(["x", "y", "y"], {"x": x}, device="cuda")
    assert len({x.address, *(output.data_ptr for output in outputs)}) == 4
    assert [(output.device, output.tolist()) for output in outputs] == [("cuda:0", NEW)] * 3
    pinned = session.run(["y", "y"], {"x": x}, device="cuda_host")
    assert [(output.device, output.tolist()) for output in pinned] == [("cuda_host:0", NEW)] * 2


def test_cpu_session_accepts_pinned_input():
    [pinned] = make_session(ON_GPU).run(None, {"x": Array(NEW)}, device="cuda_host")
    [y] = dlferry.Session(serialize_model(PASS_THROUGH), arrays="numpy").run(None, {"x": pinned})
    assert y.tolist() == NEW and y.ctypes.data != pinned.data_ptr


def test_dropped_output_is_not_reused_while_consumer_reads_it():
    session, consumer = make_session(ON_GPU), Array([0] * 4)
    [y] = session.run(None, {"x": np.float32(OLD)}, device="cuda")
    consumer.enqueue_copy(y.data_ptr)
    del y
    session.run(None, {"x": np.float32(NEW)})
    assert gpu.read_floats(consumer.address, 4, consumer.stream) == OLD


def test_output_dropped_during_run_is_not_reused_by_that_run():
    live_outputs, consumer = [], Array([0] * 4)

    @dlferry.custom_op(domain="demo", inputs=["float32"], outputs=["float32"])
    def drop_live_output(x):
        if live_outputs:
            consumer.enqueue_copy(live_outputs.pop().data_ptr)
        return x

    graph = "(float[4] x) => (float[4] y) { t = demo.drop_live_output(x) y = Identity(t) }"
    session = dlferry.Session(serialize_model(graph), providers=["cuda"], ops=[drop_live_output])
    live_outputs.extend(session.run(None, {"x": np.float32(OLD)}, device="cuda"))
    session.run(None, {"x": np.float32(NEW)}, device="cuda")
    assert gpu.read_floats(consumer.address, 4, consumer.stream) == OLD


def test_dropped_output_is_not_reused_while_foreign_stream_reads_it():
    session, consumer = (
        make_session(ON_GPU, user_compute_stream=gpu.create_stream()),
        Array([0] * 4),
    )
    [y] = session.run(None, {"x": np.float32(OLD)}, device="cuda")
    consumer.enqueue_copy(y.data_ptr)
    del y
    for _ in range(3):
        session.run(None, {"x": np.float32(NEW)}, device="cuda")
    assert gpu.read_floats(consumer.address, 4, consumer.stream) == OLD


def test_session_on_callers_stream_bounds_memory_of_dropped_outputs():
    graph = "(float[n] x) => (float[n] y) { y = Identity(x) }"
    session = make_session(graph, user_compute_stream=gpu.create_stream())
    x = dlferry.as_tensor(np.zeros(4 << 20, np.float32)).to_device("cuda")
    addresses = {session.run(None, {"x": x}, device="cuda")[0].data_ptr for _ in range(20)}
    assert len(addresses) * x.nbytes <= 2 * (64 << 20)


@pytest.mark.parametrize("has_stream", [False, True])
def test_run_accepts_strided_input_after_its_pending_write(has_stream):
    session = make_session(ON_GPU, user_compute_stream=gpu.create_stream() if has_stream else 0)
    x = Array([0] * 8)
    view = dlferry.from_dlpack(x)[6::-2]
    x.enqueue_write([8, 0, 7, 0, 6, 0, 5, 0])
    with gpu.without_copies_to_host():
        [y] = session.run(None, {"x": view}, device="cuda")
    assert y.tolist() == NEW


def test_pinned_output_has_device_id_zero_on_any_gpu():
    session = make_session(ON_GPU, device_id=gpu.get_last_device())
    [y] = session.run(None, {"x": np.float32(NEW)}, device="cuda_host")
    assert (y.device, y.tolist()) == ("cuda_host:0", NEW)
    assert mock.peek_capsule(y.__dlpack__(max_version=(1, 0))).tensor.device_type == 1


def test_captured_graph_updates_in_place_buffer_once_per_run():
    graph = """(float[4] past, float[4] x) => (float[4] present, float[4] before) {
        present = Identity(x)
        before = Identity(past)
    }"""
    session = make_session(graph, enable_cuda_graph=1)
    cache, x, before = Array([0] * 4), Array([0] * 4), Array([0] * 4)
    for step in range(1, 6):
        feed = {"past": cache, "x": x.enqueue_write([step] * 4)}
        session.run(None, feed, in_place={"past": "present"}, out={"before": before})
        assert gpu.read_floats(cache.address, 4) == [step] * 4
        assert gpu.read_floats(before.address, 4) == [step - 1] * 4


def test_captured_graph_rejects_strided_input():
    session, x = make_session(ON_GPU, enable_cuda_graph=1), dlferry.from_dlpack(Array(OLD + NEW))
    with pytest.raises(BufferError, match=r'captures a graph.*input "x".*strided'):
        session.run(None, {"x": x[::2]}, out={"y": Array(OLD)})


def test_captured_graph_reads_current_input_if_copy_is_true():
    session, x, y = make_session(ON_GPU, enable_cuda_graph=1), Array(OLD), Array(OLD)
    for step in range(1, 4):
        session.run(None, {"x": x.enqueue_write([step] * 4)}, out={"y": y}, copy=True)
        assert gpu.read_floats(y.address, 4) == [step] * 4


@pytest.mark.parametrize("is_captured", [False, True])
def test_session_uses_env_allocators_only_without_graph_capture(capfd, is_captured):
    providers = [("cuda", {"enable_cuda_graph": int(is_captured)})]
    dlferry.Session(serialize_model(ON_GPU), providers=providers, log="info")
    log = capfd.readouterr().err
    assert "Session Options" in log
    assert ("session.use_env_allocators" in log) != is_captured


def test_dropped_pinned_output_is_not_reused_while_a_stream_reads_it():
    session, consumer = make_session(ON_GPU), Array([0] * 4, gpu.get_last_device())
    [y] = session.run(None, {"x": np.float32(OLD)}, device="cuda_host")
    consumer.enqueue_copy(y.data_ptr)
    del y
    session.run(None, {"x": np.float32(NEW)}, device="cuda_host")
    assert gpu.read_floats(consumer.address, 4, consumer.stream) == OLD


def test_dropped_outputs_are_reused_by_later_runs():
    session, x = make_session(ON_GPU), Array(OLD)
    addresses = {session.run(None, {"x": x}, device="cuda")[0].data_ptr for _ in range(20)}
    assert len(addresses) <= 2


@pytest.mark.parametrize("has_stream", [False, True])
def test_host_copy_of_output_waits_for_consumer_write(has_stream):
    consumer = Array(OLD)
    session = make_session(ON_GPU, user_compute_stream=consumer.stream if has_stream else 0)
    [y] = session.run(None, {"x": np.float32(OLD)}, device="cuda")
    consumer.address = y.data_ptr
    consumer.enqueue_write(NEW)
    assert y.tolist() == NEW


@pytest.mark.parametrize("is_capsule", [False, True])
def test_import_stays_synchronized_after_producer_changes_stream(is_capsule):
    def import_tensor():
        x = Array(OLD).enqueue_write(NEW)
        tensor = dlferry.from_dlpack(x.__dlpack__(stream=None) if is_capsule else x)
        x.stream = gpu.create_stream()
        return tensor

    stream = gpu.create_stream()
    session = make_session(ON_GPU, user_compute_stream=stream)
    assert session.run(None, {"x": import_tensor()})[0].tolist() == NEW
    exported = mock.peek_capsule(import_tensor().__dlpack__(stream=stream, max_version=(1, 0)))
    assert gpu.read_floats(exported.tensor.data, 4, stream) == NEW


def test_optional_output_is_copied_to_host_if_present():
    session = make_session("(optional(float[4]) x) => (optional(float[4]) y) { y = Identity(x) }")
    assert session.run(None, {"x": None}, device="cuda") == [None]
    [y] = session.run(None, {"x": Array(NEW)}, device="cuda")
    assert (y.device, y.tolist()) == ("cpu", NEW)
    assert session.run(None, {"x": Array(NEW)}, out={"y": Array(OLD)})[0].tolist() == NEW
    with pytest.raises(TypeError, match=r'output "y".*none'):
        session.run(None, {"x": None}, out={"y": Array(OLD)})


def generate_device_tensors():
    session, buffer = make_session(ON_GPU), Array(OLD)
    yield Array(OLD).enqueue_write(NEW)
    yield dlferry.from_dlpack(Array(OLD).enqueue_write(NEW).__dlpack__())
    yield dlferry.from_dlpack(Array([0] * 8).enqueue_write([8, 0, 7, 0, 6, 0, 5, 0]))[6::-2]
    yield session.run(None, {"x": np.float32(NEW)}, device="cuda")[0]
    yield session.run(None, {"x": np.float32(NEW)}, out={"y": buffer})[0]


def test_host_conversions_preserve_device_tensor_values(tmp_path):
    def save_and_load(tensor):
        dlferry.save_tensor(tensor, tmp_path / "t.npy")
        return np.load(tmp_path / "t.npy")

    round_trips = [
        save_and_load,
        lambda tensor: numpy_helper.to_array(onnx.load_tensor_from_string(dlferry.encode(tensor))),
        lambda tensor: pickle.loads(pickle.dumps(dlferry.as_tensor(tensor))).numpy(),
        lambda tensor: np.from_dlpack(dlferry.as_tensor(tensor), device="cpu"),
        lambda tensor: dlferry.as_tensor(tensor).to_host().numpy(),
    ]
    for round_trip in round_trips:
        assert [round_trip(tensor).tolist() for tensor in generate_device_tensors()] == [NEW] * 5


def test_host_copy_uses_descriptor_from_import():
    x = Array(NEW)
    tensor = dlferry.from_dlpack(x)
    x.address, x.shape = Array(OLD).address, (2, 2)
    assert tensor.tolist() == NEW
    # Further exports now fail, as they do for a deleted JAX array.
    x.shape = None
    assert tensor.tolist() == NEW


class StreamRejectingArray(Array):
    """An array whose `__dlpack__` accepts only `stream=-1`, which skips synchronization."""

    def __dlpack__(self, *, stream=-1, **arguments):
        if stream != -1:
            raise TypeError("no event could be recorded")
        return super().__dlpack__(stream=stream, **arguments)


def test_device_is_synchronized_if_producer_rejects_stream():
    x = StreamRejectingArray(OLD).enqueue_write(NEW)
    tensor = dlferry.from_dlpack(x)
    assert gpu.read_floats(tensor.data_ptr, 4) == NEW
    x.enqueue_write(OLD)
    assert tensor.tolist() == OLD
    x.enqueue_write(NEW)
    assert make_session(ON_CPU).run(None, {"x": tensor})[0].tolist() == NEW
    x.enqueue_write(OLD)
    assert (
        gpu.read_floats(mock.peek_capsule(tensor.__dlpack__(max_version=(1, 0))).tensor.data, 4)
        == OLD
    )
    with pytest.raises(BufferError, match="no event could be recorded"):
        tensor.__dlpack__(stream=gpu.create_stream(), max_version=(1, 0))


class MockTorchTensor(Array):
    """An array with the methods that identify a PyTorch tensor. A real one requires a GPU."""

    detach = resolve_neg = resolve_conj = lambda self: self
    is_neg = is_conj = storage_offset = lambda self: 0

    def numel(self):
        return self.nbytes // 4

    def data_ptr(self):
        return self.address


@pytest.mark.parametrize("has_stream", [False, True])
def test_reading_freed_pytorch_storage_raises(monkeypatch, has_stream):
    torch = SimpleNamespace(cuda=SimpleNamespace(current_device=lambda: 0))
    monkeypatch.setitem(sys.modules, "torch", torch)
    session = make_session(ON_GPU, user_compute_stream=gpu.create_stream() if has_stream else 0)
    x = MockTorchTensor(NEW)
    tensor = dlferry.from_dlpack(x)
    assert tensor[1:].tolist() == NEW[1:]
    x.address = Array(OLD).address
    for read in [tensor[1:].tolist, lambda: session.run(None, {"x": tensor})]:
        with pytest.raises(BufferError, match="moved or freed"):
            read()


@GRAPHS
@pytest.mark.parametrize("feed", [np.float32, Array])
def test_device_output_buffer_is_written_after_pending_work(graph, feed):
    session, buffer = make_session(graph), Array(OLD).enqueue_write([0] * 4)
    [y] = session.run(None, {"x": feed(NEW)}, out={session.outputs[0].name: buffer})
    assert y.data_ptr == buffer.address and gpu.read_floats(buffer.address, 4, buffer.stream) == NEW


@GRAPHS
def test_host_output_buffer_is_filled_from_device(graph):
    session, buffer = make_session(graph), np.float32(OLD)
    session.run(None, {"x": Array(NEW)}, out={session.outputs[0].name: buffer}, device="cuda")
    assert buffer.tolist() == NEW


def test_in_place_cache_is_updated_on_device():
    graph = """(float[4] past, float[4] x) => (float[4] present, float[4] before) {
        present = Identity(x)
        before = Identity(past)
    }"""
    session, cache = make_session(graph), Array(OLD)
    feed, in_place = {"past": cache, "x": Array(NEW)}, {"past": "present"}
    with gpu.without_copies_to_host():
        [before] = session.run(["before"], feed, in_place=in_place, device="cuda")
    assert (before.tolist(), gpu.read_floats(cache.address, 4, cache.stream)) == (OLD, NEW)


SEQUENCES = {
    "identity": "(seq(float[4]) s) => (seq(float[4]) t) { t = Identity(s) }",
    "through": "(seq(float[4]) s) => (seq(float[4]) s) {}",
    "optional": "(optional(seq(float[4])) s) => (seq(float[4]) t) { t = OptionalGetElement(s) }",
    "items": """(seq(float[4]) s) => (float[4] a, float[4] b) <int64 i = {0}, int64 j = {1}> {
        a = SequenceAt(s, i)
        b = SequenceAt(s, j)
    }""",
}


@pytest.mark.parametrize("graph", SEQUENCES.values(), ids=SEQUENCES)
@pytest.mark.parametrize("device", [None, "cuda"])
def test_sequence_input_requires_single_device(graph, device):
    session = make_session(graph)
    results = session.run(None, {"s": [Array(OLD), Array(OLD).enqueue_write(NEW)]}, device=device)
    items = results[0] if isinstance(results[0], list) else results
    assert [item.tolist() for item in items] == [OLD, NEW]
    for items in [[Array(OLD), np.float32(NEW)], [np.float32(OLD), Array(NEW)]]:
        with pytest.raises(BufferError, match=r'input "s".*one device'):
            session.run(None, {"s": items}, device=device)


def test_run_copies_host_only_output_types_to_host():
    graph = """(float[4] x, string[1] word) => (float[4] y, seq(float[4]) s, string[1] same) {
        y = Identity(x)
        s = SequenceConstruct(x, y)
        same = Identity(word)
    }"""
    y, items, same = make_session(graph).run(None, {"x": Array(NEW), "word": ["a"]}, device="cuda")
    assert (y.device, same.tolist()) == ("cuda:0", ["a"])
    assert [(item.device, item.tolist()) for item in items] == [("cpu", NEW)] * 2


def test_run_rejects_strided_device_input_if_copy_is_false():
    session = make_session(ON_GPU)
    with pytest.raises(BufferError, match=r'input "x".*strided'):
        session.run(None, {"x": dlferry.from_dlpack(Array(OLD + NEW))[::2]}, copy=False)


def test_run_rejects_device_without_provider():
    session = make_session(ON_GPU)
    with pytest.raises(BufferError, match="no execution provider for cuda:5"):
        session.run(None, {"x": Array(OLD)}, device="cuda:5")


def test_run_rejects_numpy_outputs_on_device():
    with pytest.raises(ValueError, match=r"device must be the CPU.*got cuda:0"):
        make_session(ON_GPU, arrays="numpy").run(None, {"x": Array(OLD)}, device="cuda")


@pytest.mark.parametrize("front_end", ["python", "command"])
def test_session_loads_pip_installed_cuda_libraries(tmp_path, front_end):
    (tmp_path / "m.onnx").write_bytes(serialize_model(ON_GPU))
    np.save(tmp_path / "x.npy", np.float32(NEW))
    code = "import dlferry; print(dlferry.Session('m.onnx', providers=['cuda']).get_providers())"
    command = ["-m", "dlferry", "run", "m.onnx", "-i", "x=x.npy", "--provider", "cuda", "--json"]
    arguments = ["-c", code] if front_end == "python" else command
    printed = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
    assert "CUDAExecutionProvider" in printed
