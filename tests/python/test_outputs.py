"""Tests session outputs as NumPy and PyTorch arrays, and compatibility with onnxruntime's API."""

import asyncio

import dlferry
import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch
from common import get_address, make_misaligned_array, make_serialized_model
from onnx import TensorProto, helper
from tensors import DTYPE_CODES, get_bit_width, is_identical, make_sample_array

ARRAY_TYPES = {"numpy": (np.ndarray, get_address), "torch": (torch.Tensor, torch.Tensor.data_ptr)}


def serialize_graph(graph):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "demo": 1]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


@pytest.mark.parametrize("arrays", ARRAY_TYPES)
def test_run_output_shares_runtime_buffer(arrays):
    observed_addresses = []

    @dlferry.custom_op(domain="demo", inputs=["float32"], outputs=["float32"], borrow=True)
    def Locate(x):
        observed_addresses.append(x.data_ptr)
        return np.zeros(1, np.float32)

    model = serialize_graph(
        "g (float[N] x) => (float[N] y, float[1] z) { y = Neg(x)\n z = demo.Locate(y) }"
    )
    session = dlferry.Session(model, ops=[Locate], arrays=arrays)
    array_type, get_pointer = ARRAY_TYPES[arrays]
    feed = {"x": np.arange(1000, dtype=np.float32)}
    for y, _ in session.run(None, feed), asyncio.run(session.run_async(None, feed)):
        assert type(y) is array_type and get_pointer(y) == observed_addresses.pop(0)
        y += 1
        assert y.tolist() == (1 - feed["x"]).tolist()


@pytest.mark.parametrize("arrays", ["tensor", *ARRAY_TYPES])
@pytest.mark.parametrize("copy", [None, True, False])
def test_run_output_shares_input_only_if_copy_is_false(arrays, copy):
    session = dlferry.Session(serialize_graph("g (float[2] x) => (float[2] x) {}"), arrays=arrays)
    x = np.array([1, 2], np.float32)
    outputs = session.run(None, {"x": x}, copy=copy)
    outputs += asyncio.run(session.run_async(None, {"x": x}, copy=copy))
    x[:] = 0
    assert [output.tolist() for output in outputs] == [[0, 0] if copy is False else [1, 2]] * 2


@pytest.mark.parametrize("x", [np.zeros(4, np.float32)[::2], make_misaligned_array([1, 2], "f4")])
def test_run_with_copy_false_rejects_input_that_needs_copy(x):
    session = dlferry.Session(serialize_graph("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    with pytest.raises(BufferError, match=r'input "x".*a copy is needed'):
        session.run(None, {"x": x}, copy=False)


@pytest.mark.parametrize("arrays", ARRAY_TYPES)
def test_run_output_does_not_alias_input_weight_or_other_output(arrays):
    graph = """g (float[2] x) => (float[2] x, float[2] same, float[2] w, float[2] y, float[2] y)
        <float[2] w = {5, 6}> { same = Identity(x)\n y = Neg(x) }"""
    session, x = (
        dlferry.Session(serialize_graph(graph), arrays=arrays),
        np.array([1, 2], np.float32),
    )
    for _ in range(2):
        outputs = session.run(None, {"x": x})
        assert len({get_address(x), *map(ARRAY_TYPES[arrays][1], outputs)}) == 6
        assert [output[0] for output in outputs] == [1, 1, 5, -1, -1]
        for output in outputs:
            output[0] = 9


@pytest.mark.parametrize("arrays", ARRAY_TYPES)
def test_run_returns_out_buffer(arrays):
    model = make_serialized_model([helper.make_node("Neg", ["x"], ["y"])], ["x"], ["y"])
    buffer = np.zeros(2, np.float32)
    [y] = dlferry.Session(model, arrays=arrays).run(None, {"x": [1, 2]}, out={"y": buffer})
    assert ARRAY_TYPES[arrays][1](y) == get_address(buffer) and y.tolist() == [-1, -2]


def make_passthrough_model(code):
    value_info = helper.make_tensor_value_info("x", code, ["N", 3, None])
    return make_serialized_model([], [value_info], [value_info], opset=25)


RUNNABLE_DTYPES = [code for code in DTYPE_CODES if "FLOAT6" not in TensorProto.DataType.Name(code)]
RUNNABLE_DTYPES = [
    code for code in RUNNABLE_DTYPES if "COMPLEX" not in TensorProto.DataType.Name(code)
]


@pytest.mark.parametrize("code", RUNNABLE_DTYPES)
@pytest.mark.parametrize("shape", [(2, 3, 1), (0, 3, 1)])
def test_numpy_output_supports_every_dtype(code, shape):
    array = make_sample_array(code, shape)
    [y] = dlferry.Session(make_passthrough_model(code), arrays="numpy").run(None, {"x": array})
    assert type(y) is np.ndarray and y.flags.writeable and is_identical(y, array)


@pytest.mark.parametrize(
    "code", sorted(set(RUNNABLE_DTYPES) - {TensorProto.STRING, TensorProto.FLOAT4E2M1})
)
def test_torch_output_supports_every_pytorch_dtype(code):
    session, array = (
        dlferry.Session(make_passthrough_model(code), arrays="torch"),
        make_sample_array(code, (2, 3, 2)),
    )
    if get_bit_width(array.dtype) < 8:
        with pytest.raises(TypeError, match=f'output "x": PyTorch rejected dtype {array.dtype}'):
            session.run(None, {"x": array})
    else:
        [y] = session.run(None, {"x": array})
        assert (y.dtype, y.shape) == (getattr(torch, array.dtype.name), array.shape)
        assert y.view(torch.uint8).numpy().tobytes() == array.tobytes()


def test_torch_output_packs_float4_in_pairs():
    session = dlferry.Session(make_passthrough_model(TensorProto.FLOAT4E2M1), arrays="torch")
    [pairs] = session.run(None, {"x": make_sample_array(TensorProto.FLOAT4E2M1, (2, 3, 4))})
    assert (pairs.dtype, pairs.shape) == (torch.float4_e2m1fn_x2, (2, 3, 2))


def test_torch_output_falls_back_to_numpy_for_strings():
    session = dlferry.Session(make_passthrough_model(TensorProto.STRING), arrays="torch")
    [strings] = session.run(None, {"x": make_sample_array(TensorProto.STRING, (2, 3, 4))})
    assert is_identical(strings, make_sample_array(TensorProto.STRING, (2, 3, 4)))


CONTAINERS = """
    g (float[N, 2] x, optional(float[2]) maybe, float scalar, float[] any)
        => (seq(float[1, 2]) rows, seq(map(int64, float)) maps, optional(float[2]) same,
            float minus) {
        rows = SplitToSequence(x)
        maps = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4]> (x)
        same = Identity(maybe)
        minus = Neg(scalar)
    }
"""


def test_numpy_output_types_match_onnxruntime():
    one = np.array(1, np.float32)
    feed = {"x": np.eye(2, dtype=np.float32), "maybe": None, "scalar": one, "any": one}
    actual = dlferry.Session(serialize_graph(CONTAINERS), arrays="numpy").run(None, feed)
    assert repr(actual) == repr(
        onnxruntime.InferenceSession(serialize_graph(CONTAINERS)).run(None, feed)
    )


@pytest.mark.parametrize(
    "model", [serialize_graph(CONTAINERS), *map(make_passthrough_model, RUNNABLE_DTYPES)], ids=len
)
def test_session_signature_matches_onnxruntime(model):
    def describe_interface(session):
        value_infos = session.get_inputs() + session.get_outputs()
        return [(value_info.name, value_info.type, value_info.shape) for value_info in value_infos]

    assert describe_interface(dlferry.Session(model)) == describe_interface(
        onnxruntime.InferenceSession(model)
    )


def test_run_accepts_onnxruntime_argument_types():
    text = """g (map(string, float) m) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (m)
    }"""
    arguments = {"y": None}.keys(), {"m": {"b": np.float64(2)}}
    expected = onnxruntime.InferenceSession(serialize_graph(text)).run(*arguments)
    assert repr(dlferry.Session(serialize_graph(text), arrays="numpy").run(*arguments)) == repr(
        expected
    )


def test_run_keeps_map_keys_that_are_not_utf8_distinct():
    text = """g (float[1, 2] x) => (seq(map(string, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (x)
    }"""
    model = onnx.load_from_string(serialize_graph(text))
    model.graph.node[0].attribute[0].strings[:] = [b"\xfe", b"\xff"]
    [[scores]] = dlferry.Session(model).run(None, {"x": [[1, 2]]})
    assert sorted(scores.items()) == [("\udcfe", 1), ("\udcff", 2)]


@pytest.mark.parametrize("method", ["run", "run_async"])
def test_run_options_is_rejected_if_an_adapter_could_override_an_initializer(method):
    graph = "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {0}> {y = Add(x, w)}"
    session, one = dlferry.Session(serialize_graph(graph)), np.ones(1, np.float32)
    with pytest.raises(ValueError, match='initializer "w" is overridable'):
        getattr(session, method)(None, {"x": one}, onnxruntime.RunOptions())
    assert session.run(None, {"x": one, "w": one})[0].tolist() == [2]


def test_run_honors_onnxruntime_run_options():
    session, options = dlferry.Session(make_passthrough_model(1)), onnxruntime.RunOptions()
    feed = {"x": np.ones((1, 3, 1), np.float32)}
    assert session.run(None, feed, options)[0].shape == (1, 3, 1)
    options.terminate = True
    with pytest.raises(dlferry.CancelledError):
        session.run(None, feed, run_options=options)
    with pytest.raises(TypeError, match="RunOptions or None, not dict"):
        session.run(None, feed, {})


def test_session_rejects_unknown_arrays_option():
    with pytest.raises(ValueError, match='"tensor", "numpy" or "torch", got "jax"'):
        dlferry.Session(make_passthrough_model(1), arrays="jax")
