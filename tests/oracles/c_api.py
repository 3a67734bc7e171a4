"""Writes the inputs of the C and C++ test programs, and checks their outputs."""

import json
from importlib.util import find_spec
from pathlib import Path

import models
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import safetensors
from onnx import numpy_helper


def print_dlpack_include_directory():
    print(Path(find_spec("tvm_ffi").origin).parent / "include")


def write_models(directory):
    models.write_model_with_metadata(f"{directory}/described.onnx")
    scatter_text = """
        <ir_version: 11, opset_import: ["": 24]>
        scatter (float[1, 3] past, float[1, 1] update) => (float[1, 3] present) {
            present = TensorScatter<axis = 1>(past, update)
        }
    """
    onnx.save(onnx.parser.parse_model(scatter_text), f"{directory}/scatter.onnx")
    containers_text = """
        <ir_version: 10, opset_import: ["": 21]>
        kinds (int64[batch, 3, ?] ids, optional(string[1]) label) => (seq(int64) items, bool has) {
            items = SequenceConstruct(ids)
            has = OptionalHasElement(label)
        }
    """
    onnx.save(onnx.parser.parse_model(containers_text), f"{directory}/kinds.onnx")
    shapes_text = """
        <ir_version: 10, opset_import: ["": 21]>
        shapes (float[n, 3] x, bool[m] mask) => (float[?, 3] y, int64[1, ?] indices) {
            doubled = Concat<axis = 0>(x, x)
            y = Neg(doubled)
            indices = NonZero(mask)
        }
    """
    model = onnx.parser.parse_model(shapes_text)
    onnx.save(model, f"{directory}/shapes.onnx")
    model.opset_import[0].version = 99
    onnx.save(model, f"{directory}/future.onnx")
    external_tensor = numpy_helper.from_array(np.arange(4, dtype=np.float32), "layer/w")
    Path(directory, "weights").mkdir()
    Path(directory, "weights/w.bin").write_bytes(external_tensor.raw_data)
    onnx.external_data_helper.set_external_data(external_tensor, "w.bin")
    external_tensor.ClearField("raw_data")
    onnx.save_tensor(external_tensor, f"{directory}/external.pb")
    onnx.save_tensor(numpy_helper.from_array(np.zeros(1), "a\0b"), f"{directory}/nul_in_name.pb")
    onnx.save(
        onnx.load(f"{directory}/model.onnx"),
        f"{directory}/weights/outside.onnx",
        save_as_external_data=True,
        location="outside.bin",
        size_threshold=0,
    )
    filled_text = """
        <ir_version: 10, opset_import: ["": 21]>
        filled (float[2, 3] x) => (float[2, 3] y) <int64[2] shape = {2, 3}> {
            zeros = ConstantOfShape(shape)
            ones = Cos(zeros)
            y = Add(x, ones)
        }
    """
    onnx.save(onnx.parser.parse_model(filled_text), f"{directory}/filled.onnx")


def check_outputs(directory):
    optimized = onnx.load(f"{directory}/optimized.onnx").graph.node
    assert [node.op_type for node in optimized] == ["Gemm", "Relu"]
    assert json.loads(Path(directory, "profile.json").read_text())
    assert len(list(Path(directory).glob("cache/*/model.onnx"))) == 1
    x = np.load(f"{directory}/x.npy")
    assert x.tolist() == [[1, 2, 3], [0, 0, -2]]
    [y] = onnxruntime.InferenceSession(f"{directory}/model.onnx").run(None, {"x": x})
    for name in ["y", "folded_y"]:
        actual = numpy_helper.to_array(onnx.load_tensor(f"{directory}/{name}.pb"))
        np.testing.assert_array_equal(actual, y, strict=True)
    for name in ["folded", "folded_by_default", "folded_in_memory", "folded_from_outside"]:
        onnx.checker.check_model(f"{directory}/{name}.onnx", full_check=True)
        nodes = onnx.load(f"{directory}/{name}.onnx").graph.node
        assert [node.op_type for node in nodes] == ["MatMul", "Add", "Relu"]
    check_inference(directory)
    check_checkpoints(directory)


def check_inference(directory):
    inferred = onnx.load(f"{directory}/inferred.onnx")
    onnx.checker.check_model(inferred, full_check=True)
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in [*inferred.graph.input, *inferred.graph.value_info]
    }
    assert shapes == {"x": [4, 3], "mask": [5], "doubled": [8, 3]}


def check_checkpoints(directory):
    expected = {"rows": [[1, 2, 3], [4, 5, 6]], "columns": [[1, 3, 5], [2, 4, 6]]}
    with safetensors.safe_open(f"{directory}/whole.safetensors", "np") as unsharded_file:
        assert unsharded_file.metadata() == {"format": "pt"}
        assert {name: unsharded_file.get_tensor(name).tolist() for name in expected} == expected
    shards = json.loads(Path(directory, "cut.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) == 2
    for name, values in expected.items():
        with safetensors.safe_open(f"{directory}/{shards[name]}", "np") as shard:
            assert shard.get_tensor(name).tolist() == values


ROUND_TRIP_INPUT = np.arange(-500, 524, dtype=np.float32).reshape(4, 256)


def write_round_trip(directory):
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[4, 256] data) => (float[256, 4] y)'
    onnx.save(onnx.parser.parse_model(header + "{ y = Transpose(data) }"), f"{directory}/node.onnx")
    # The length of the tensor name determines whether `raw_data` is aligned in the file.
    for file, name in [("aligned", "data"), ("misaligned", "x")]:
        onnx.save_tensor(numpy_helper.from_array(ROUND_TRIP_INPUT, name), f"{directory}/{file}.pb")


def check_round_trip(directory):
    for name in ["own", "borrowed"]:
        message = onnx.load_tensor(f"{directory}/{name}.pb")
        assert message.name == "y"
        np.testing.assert_array_equal(
            numpy_helper.to_array(message), ROUND_TRIP_INPUT.T, strict=True
        )
