"""Tests `Session(path)` on files that ONNX Runtime rejects when it opens them itself."""

import dlferry
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from common import make_serialized_model
from onnx import helper, numpy_helper

WEIGHT = np.arange(600, dtype=np.float32)


def make_add_model():
    nodes, weights = (
        [helper.make_node("Add", ["x", "w"], ["y"])],
        [numpy_helper.from_array(WEIGHT, "w")],
    )
    return onnx.load_from_string(make_serialized_model(nodes, ["x"], ["y"], weights=weights))


def test_session_path_loads_external_tensor_that_inference_reads(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        step (float[1, 1, 8] x, float[1, 1, 4, 8] past, int32[1] past_length)
          => (float[] y, float[] keys, float[] values) {
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
                x, x, x, past, past, past_length, length)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(np.array(4, np.int32), "length"))
    feed = {"x": WEIGHT[:8].reshape(1, 1, 8), "past": WEIGHT[:32].reshape(1, 1, 4, 8)}
    feed["past_length"] = np.array([3], np.int32)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    actual = dlferry.Session(tmp_path / "model.onnx").run(None, feed)
    assert [output.tolist() for output in actual] == [output.tolist() for output in expected]


@pytest.mark.parametrize("entry", [("basepath", "/data"), ("offset", "+0"), ("location", "w.bin")])
def test_session_path_loads_unusual_external_data_entry(tmp_path, entry):
    model = make_add_model()
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in [("location", "w.bin"), entry]:
        tensor.external_data.add(key=key, value=value)
    WEIGHT.tofile(tmp_path / "w.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    [y] = dlferry.Session(tmp_path / "model.onnx").run(None, {"x": [1]})
    assert y.tolist() == (WEIGHT + 1).tolist()


def test_session_path_loads_onnx_model_with_ort_extension(tmp_path):
    (tmp_path / "model.ort").write_bytes(make_add_model().SerializeToString())
    [y] = dlferry.Session(tmp_path / "model.ort").run(None, {"x": [1]})
    assert y.tolist() == (WEIGHT + 1).tolist()
