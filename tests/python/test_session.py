import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import dlferry
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch
from common import (
    EXAMPLE,
    create_negate_session,
    get_address,
    make_misaligned_array,
    make_serialized_model,
)
from onnx import TensorProto, helper

X = np.array([[1, 2, 3]], np.float32)
MODEL = EXAMPLE / "model.onnx"


@pytest.mark.parametrize(
    "model", [MODEL, str(MODEL), MODEL.read_bytes(), bytearray(MODEL.read_bytes())], ids=type
)
def test_run_accepts_same_arguments_as_onnxruntime(model):
    session = dlferry.Session(
        model, threads=1, optimize="none", providers=[("CPUExecutionProvider", {})]
    )
    reference_session = onnxruntime.InferenceSession(MODEL)
    for names in [None, [], ["y"]]:
        for x in [X, X.tolist()]:
            [expected] = reference_session.run(output_names=names, input_feed={"x": x})
            [y] = session.run(output_names=names, input_feed=MappingProxyType({"x": x}))
            np.testing.assert_array_equal(y.numpy(), expected, strict=True)


def test_inputs_describes_name_dtype_and_shape():
    session = dlferry.Session(MODEL)
    [value_info] = session.inputs
    assert (value_info.name, value_info.dtype, value_info.shape, value_info.type) == (
        "x",
        "float32",
        ("batch", 3),
        "float32[batch, 3]",
    )


@pytest.mark.parametrize(
    "x",
    [
        X.astype(">f4"),
        make_misaligned_array([1, 2, 3], "f4"),
        X.repeat(2)[::2],
        np.float32(4),
        np.zeros((0, 2), "f4"),
    ],
)
def test_run_accepts_input_that_needs_conversion(x):
    np.testing.assert_array_equal(
        create_negate_session().run(["y"], {"x": x})[0].numpy(), -np.asarray(x, "=f4"), strict=True
    )


def create_int4_cast_session():
    value_infos = [
        helper.make_tensor_value_info(*value_info, None)
        for value_info in [("x", TensorProto.INT4), ("y", TensorProto.BFLOAT16)]
    ]
    cast = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.BFLOAT16)
    return dlferry.Session(make_serialized_model([cast], value_infos[:1], value_infos[1:]))


def test_run_supports_non_numpy_dtypes():
    session = create_int4_cast_session()
    for x in [np.array([-8, 7, 1], ml_dtypes.int4), [-8, 7, 1]]:
        [y] = session.run(None, {"x": x})
        assert y.numpy().dtype == ml_dtypes.bfloat16 and torch.from_dlpack(y).tolist() == [-8, 7, 1]


def test_run_rejects_values_outside_int4_range():
    session = create_int4_cast_session()
    for invalid_values in [[8], [0.5]]:
        with pytest.raises(dlferry.Error, match=r'input "x".*do not fit int4'):
            session.run(None, {"x": invalid_values})


def test_run_outputs_are_shared_with_every_consumer():
    read_only = X.copy()
    read_only.flags.writeable = False
    outputs = create_negate_session().run(["y", "x", "y"], {"x": read_only})
    for output in outputs:
        assert (
            get_address(np.from_dlpack(output))
            == torch.from_dlpack(output).data_ptr()
            == output.data_ptr
        )
        assert onnxruntime.OrtValue.from_dlpack(output).data_ptr() == output.data_ptr


def test_run_outputs_are_independently_writable():
    read_only = X.copy()
    read_only.flags.writeable = False
    outputs = create_negate_session().run(["y", "x", "y"], {"x": read_only})
    outputs[1].numpy()[:] = 0
    outputs[0].numpy()[:] = 0
    assert read_only.tolist() == X.tolist() == (-outputs[2].numpy()).tolist()


@pytest.mark.parametrize("buffer", [np.zeros((1, 3), np.float32), torch.zeros(1, 3)], ids=type)
def test_run_writes_output_to_out_buffer(buffer):
    for names in [None, ["y", "x"]]:
        buffer[:] = 0
        y, x = create_negate_session().run(names, {"x": X}, out={"y": buffer})
        assert y.data_ptr == dlferry.from_dlpack(buffer).data_ptr and x.tolist() == X.tolist()
        assert buffer.tolist() == [[-1, -2, -3]]


def test_run_rejects_unsuitable_out_buffer():
    x = X.copy()
    cases = [
        (x, "overlaps"),
        (np.broadcast_to(np.float32(0), (1, 3)), "read-only"),
        (np.zeros((1, 6), "f4")[:, ::2], "strided"),
        (np.zeros((1, 3), ">f4"), "byte order"),
        (np.zeros((1, 3)), "float64"),
        (np.zeros(3, "f4"), "[Ss]hape"),
    ]
    for buffer, message in cases:
        with pytest.raises(dlferry.Error, match=message):
            create_negate_session().run(["y"], {"x": x}, out={"y": buffer})


def test_session_errors_state_expected_and_actual_values():
    session = dlferry.Session(MODEL)
    cases = [
        (
            lambda: session.run(None, {"x": X.astype("f8")}),
            TypeError,
            r"expected float32\[batch, 3\], but got float64",
        ),
        (lambda: session.run(None, {"x": X.T}), ValueError, r"got float32\[3, 1\]"),
        (lambda: session.run(None, {"z": X}), ValueError, 'no input named "z"'),
        (lambda: session.run(None, {"x": object()}), TypeError, 'input "x": expected an array'),
        (lambda: session.run(None, [X]), TypeError, "mapping"),
        (lambda: dlferry.Session(b"nonsense"), RuntimeError, "protobuf"),
        (lambda: dlferry.Session(MODEL, providers=["cuda"]), ValueError, "CPUExecutionProvider"),
    ]
    for call, builtin_type, message in cases:
        with pytest.raises(dlferry.Error, match=message) as caught:
            call()
        assert isinstance(caught.value, builtin_type)


def test_run_represents_maps_as_dicts():
    scalar = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    map_type = helper.make_map_type_proto(TensorProto.STRING, scalar)
    nodes = [
        helper.make_node(
            "DictVectorizer", ["x"], ["row"], domain="ai.onnx.ml", string_vocabulary=["a", "b"]
        ),
        helper.make_node(
            "ZipMap", ["row"], ["y"], domain="ai.onnx.ml", classlabels_strings=["p", "q"]
        ),
    ]
    y = helper.make_value_info("y", helper.make_sequence_type_proto(map_type))
    model = make_serialized_model(nodes, [helper.make_value_info("x", map_type)], [y])
    feed = {"x": {"b": 0.5}}
    assert dlferry.Session(model).run(None, feed) == onnxruntime.InferenceSession(model).run(
        None, feed
    )


def test_session_runs_concurrently_from_threads():
    session = create_negate_session()

    def run_session(number):
        return session.run(["y"], {"x": np.float32(number)})[0].numpy().item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_session, range(2000))) == [-number for number in range(2000)]


def test_long_operations_release_gil(tmp_path):
    large = np.ones((2000, 2000), np.float32)
    session, strided, path = (
        create_negate_session(),
        dlferry.from_dlpack(large.T),
        tmp_path / "t.pb",
    )
    operations = [
        lambda: session.run(None, {"x": large}),
        lambda: dlferry.save_tensor(large, path),
        lambda: dlferry.load_tensor(path, copy=True),
        lambda: dlferry.encode(large),
        strided.contiguous,
    ]
    interval = sys.getswitchinterval()
    # With this interval, the other thread runs only if this thread releases the GIL.
    sys.setswitchinterval(1000)
    try:
        for index, operation in enumerate(operations):
            start_event, wakeups = threading.Event(), []
            thread = threading.Thread(
                target=lambda start_event=start_event, wakeups=wakeups: wakeups.append(
                    start_event.wait()
                )
            )
            thread.start()
            start_event.set()
            assert any(operation() is NotImplemented or wakeups for _ in range(200)), index
            thread.join()
    finally:
        sys.setswitchinterval(interval)


def run_passthrough(code, values):
    value_info = helper.make_tensor_value_info("x", code, None)
    session = dlferry.Session(make_serialized_model([], [value_info], [value_info]))
    return session.run(None, {"x": values})[0].numpy().tolist()


def test_run_converts_python_values_exactly():
    cases = [
        (TensorProto.UINT64, [2**63 + 1, 2**64 - 1, 1]),
        (TensorProto.INT64, [[2**53 + 1], [-1.0]]),
        (TensorProto.INT64, []),
        (TensorProto.BOOL, True),
        (TensorProto.FLOAT, [float("inf"), 0.5, 2**70]),
    ]
    for code, values in cases:
        assert run_passthrough(code, values) == values


def test_run_rejects_python_values_outside_dtype_range():
    cases = [
        (TensorProto.UINT64, [-1]),
        (TensorProto.INT64, [2**64 + 1]),
        (TensorProto.INT64, [float("nan")]),
        (TensorProto.FLOAT, [1j]),
        (TensorProto.FLOAT16, [1e6]),
        (TensorProto.FLOAT8E4M3FN, [1000.0]),
    ]
    for code, values in cases:
        with pytest.raises(dlferry.Error, match='input "x"'):
            run_passthrough(code, values)


def test_duplicate_output_is_copied_unless_out_is_given():
    session = dlferry.Session(
        make_serialized_model([helper.make_node("Neg", ["x"], ["y"])], ["x"], ["y", "y"])
    )
    first, second = session.run(None, {"x": X})
    first.numpy()[:] = 0
    assert second.numpy().tolist() == (-X).tolist()
    buffer = np.zeros_like(X)
    results = session.run(None, {"x": X}, out={"y": buffer})
    assert [result.data_ptr for result in results] == [get_address(buffer)] * 2
    assert buffer.tolist() == (-X).tolist()


def test_run_op_treats_nonzero_bool_bytes_as_true():
    mask, x = np.array([255, 0, 255, 0], np.uint8).view(bool), np.arange(4, dtype=np.float32)
    assert dlferry.run_op("Compress", x, mask)[0].numpy().tolist() == x[mask].tolist()


def test_run_accepts_thousands_of_inputs_and_outputs_in_any_order():
    numbers = range(3000)
    nodes = [helper.make_node("Neg", [f"x{i}"], [f"y{i}"]) for i in numbers]
    session = dlferry.Session(
        make_serialized_model(nodes, [f"x{i}" for i in numbers], [f"y{i}" for i in numbers]),
        optimize="none",
    )
    values, buffers = np.arange(3000, dtype=np.float32), np.zeros(3000, np.float32)
    feed = {f"x{i}": values[i : i + 1] for i in reversed(numbers)}
    out = {f"y{i}": buffers[i : i + 1] for i in numbers[::2]}
    results = session.run([f"y{i}" for i in reversed(numbers)], feed, out=out)
    assert [float(result) for result in reversed(results)] == (-values).tolist()
    assert buffers[::2].tolist() == (-values[::2]).tolist()


def create_scatter_session():
    node = helper.make_node("TensorScatter", ["past", "update"], ["present"])
    return dlferry.Session(make_serialized_model([node], ["past", "update"], ["present"], opset=24))


@pytest.mark.parametrize("cache", [np.ones((1, 3, 1), np.float32), torch.ones(1, 3, 1)], ids=type)
def test_run_updates_input_only_if_in_place_is_given(cache):
    feed = {"past": cache, "update": [[[5]]]}
    with pytest.raises(dlferry.Error, match="overlaps"):
        create_scatter_session().run(None, feed, out={"present": cache})
    create_scatter_session().run(None, feed)
    assert cache.flatten().tolist() == [1, 1, 1]
    [present] = create_scatter_session().run(None, feed, in_place={"past": "present"})
    assert present.data_ptr == dlferry.from_dlpack(cache).data_ptr
    assert cache.flatten().tolist() == [5, 1, 1]


def test_in_place_rejects_unwritable_or_unknown_value():
    pairs = {"past": "present"}
    for cache, in_place, message in [
        (np.broadcast_to(np.float32(0), (1, 3, 1)), pairs, 'input "past": .* got a read-only one'),
        (np.zeros((1, 6, 1), "f4")[:, ::2], pairs, "strided"),
        ([[[0.0]]], pairs, "expected an array"),
        (np.zeros((1, 3, 1), "f4"), {"gone": "present"}, '"gone", which is not in input_feed'),
        (np.zeros((1, 3, 1), "f4"), {"past": "gone"}, 'no output named "gone"'),
    ]:
        with pytest.raises(dlferry.Error, match=message):
            create_scatter_session().run(
                None, {"past": cache, "update": [[[5]]]}, in_place=in_place
            )
