"""Tests that dlferry reads what onnx and ONNX Runtime read, and writes what ONNX Runtime loads."""

import dlferry
import numpy as np
import onnx
import onnxruntime
import pytest
from artifacts import load_operator_cases
from dlferry._native import _run_command
from onnx import TensorProto, helper, numpy_helper
from tensors import is_identical

onnxruntime.set_default_logger_severity(4)
VALUES = np.float32([1, 2])


def encode_varint(number):
    low_bits, high_bits = number & 0x7F, number >> 7
    return bytes([low_bits | 0x80]) + encode_varint(high_bits) if high_bits else bytes([low_bits])


def encode_field(tag, contents):
    return encode_varint(tag << 3 | 2) + encode_varint(len(contents)) + contents


def encode_weight(data_type=TensorProto.FLOAT, dims=(2,), **fields):
    return TensorProto(name="w", data_type=data_type, dims=dims, **fields).SerializeToString()


def encode_external_weight(*entries, **fields):
    entries = [onnx.StringStringEntryProto(key=key, value=value) for key, value in entries]
    return encode_weight(data_location=1, external_data=entries, **fields)


RAW, DATA = encode_weight(raw_data=VALUES.tobytes()), ("location", "data")
NONSTANDARD_WEIGHTS = {
    "raw and typed values": [encode_weight(raw_data=VALUES.tobytes(), float_data=[3, 4])],
    "extra typed field": [encode_weight(float_data=[1, 2], int64_data=[3])],
    "external and raw values": [encode_external_weight(DATA, raw_data=bytes(8))],
    "external and typed values": [encode_external_weight(DATA, float_data=[3, 4])],
    "unused location": [
        RAW + encode_field(13, encode_field(1, b"location") + encode_field(2, b"no"))
    ],
    "unknown data_location": [RAW + b"\x70\x07"],
    "zero-padded offset": [encode_external_weight(DATA, ("offset", "000"), ("length", "08"))],
    "non-normalized location": [encode_external_weight(("location", ".//data"))],
    "a location with dots": [encode_external_weight(("location", "da..ta"))],
    "a location with a colon": [encode_external_weight(("location", "w:0"))],
    "a location with a backslash": [encode_external_weight(("location", "a\\b"))],
    "an empty tensor at the file's end": [encode_external_weight(DATA, ("offset", "8"), dims=[0])],
    "varint for doc_string": [RAW + b"\x60\x01"],
    "bytes for data_type": [RAW + encode_field(2, b"\x07")],
    "fixed32 for dims": [RAW + b"\x0d\x07\x00\x00\x00"],
    "varint for float_data": [encode_weight(float_data=[1, 2]) + b"\x20\x07"],
    "varint for raw_data": [RAW + b"\x48\x07"],
    "a dtype with upper bits": [RAW + b"\x10" + encode_varint(1 + 2**32)],
    "overlong varint": [RAW + b"\x90\x00\x81" + b"\x80" * 8 + b"\x00"],
    "unsigned bytes given as signed": [encode_weight(TensorProto.UINT8, int32_data=[-1, 200])],
    "signed shorts given as unsigned": [encode_weight(TensorProto.INT16, int32_data=[40_000, 1])],
    "strings beside numbers": [
        encode_weight(TensorProto.STRING, string_data=[b"a", b"b"], int32_data=[1])
    ],
    "one name twice with one value": [RAW, RAW],
    "one name twice with two values": [encode_weight(raw_data=bytes(8)), RAW],
}


@pytest.mark.parametrize("encoding", NONSTANDARD_WEIGHTS)
def test_nonstandard_weight_encoding_matches_onnx_and_onnxruntime(encoding, tmp_path):
    for name in ["data", "da..ta", "w:0", "a\\b"]:
        VALUES.tofile(tmp_path / name)
    output = onnx.ValueInfoProto(name="y")
    graph = helper.make_graph([helper.make_node("Identity", ["w"], ["y"])], "g", [], [output])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    # Protobuf merges a repeated `graph` field into the first one.
    weights = encode_field(
        7, b"".join(encode_field(5, tensor) for tensor in NONSTANDARD_WEIGHTS[encoding])
    )
    path, output_path = tmp_path / "m.onnx", tmp_path / "copy.onnx"
    path.write_bytes(model.SerializeToString() + weights)

    expected = numpy_helper.to_array(onnx.load(path).graph.initializer[-1])
    assert is_identical(onnxruntime.InferenceSession(path).run(None, {})[0], expected)
    if encoding == "one name twice with two values":
        with pytest.raises(ValueError, match='tensor "w": the graph has a second tensor'):
            dlferry.load_weights(path)["w"]
    else:
        assert is_identical(dlferry.load_weights(path)["w"].numpy(), expected)
    assert is_identical(dlferry.Session(path).run(None, {})[0].numpy(), expected)
    for subcommand in (["convert", "--external-data=always"], ["fold"]):
        # For larger weights ONNX Runtime uses the first duplicate, so `fold` rejects the model.
        is_rejected = subcommand == ["fold"] and encoding == "one name twice with two values"
        assert _run_command([*subcommand, str(path), str(output_path)]) == int(is_rejected)
        assert is_identical(onnxruntime.InferenceSession(output_path).run(None, {})[0], expected)


def test_load_weights_ignores_field_with_mismatched_wire_type(tmp_path):
    path, tensor = tmp_path / "m.onnx", numpy_helper.from_array(VALUES, "w")
    path.write_bytes(make_model([], [tensor], "w").SerializeToString() + b"\x30\x01")
    assert is_identical(numpy_helper.to_array(onnx.load(path).graph.initializer[0]), VALUES)
    assert is_identical(onnxruntime.InferenceSession(path).run(None, {})[0], VALUES)
    assert is_identical(dlferry.load_weights(path)["w"].numpy(), VALUES)


def make_model(nodes, weights, output, **options):
    graph = helper.make_graph(nodes, "g", [], [onnx.ValueInfoProto(name=output)], weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets, **options)


def make_ones_tensor(name, dtype="i8", shape=300):
    return numpy_helper.from_array(np.ones(shape, dtype), name)


def make_if_nodes(output):
    """Returns an If node whose branches both output 300 ones, and the node of its condition."""
    result = helper.make_tensor_value_info("inner", TensorProto.INT64, [300])
    branch = helper.make_graph([], "branch", [], [result], [make_ones_tensor("inner")])
    return [
        helper.make_node("Constant", [], ["yes"], value=make_ones_tensor("yes", "?", ())),
        helper.make_node("If", ["yes"], [output], then_branch=branch, else_branch=branch),
    ]


def convert_to_external_data(model, directory):
    source, target = directory / "m.onnx", directory / "out.onnx"
    onnx.save(model, source)
    assert _run_command(["convert", str(source), str(target), "--external-data=always"]) == 0
    return target


@pytest.mark.parametrize(
    "nodes",
    [
        [helper.make_node("Cast", ["stored"], ["sizes"], to=TensorProto.INT64)],
        [helper.make_node("CastLike", ["stored", "one"], ["sizes"])],
        [helper.make_node("Mul", ["one", "stored"], ["sizes"])],
        make_if_nodes("sizes"),
    ],
)
def test_convert_keeps_shape_input_inline_upstream_of_removable_node(nodes, tmp_path):
    split = helper.make_node("Split", ["w", "sizes"], [f"part{i}" for i in range(300)])
    weights = [
        make_ones_tensor("stored"),
        make_ones_tensor("one", shape=()),
        make_ones_tensor("w", "f4"),
    ]
    path = convert_to_external_data(make_model([*nodes, split], weights, "part0"), tmp_path)
    assert onnxruntime.InferenceSession(path).run(None, {})[0] == 1
    assert onnx.load(path, load_external_data=False).graph.initializer[-1].external_data


def test_convert_keeps_tensor_inline_if_onnx_cannot_load_it_externally(tmp_path):
    opsets = [helper.make_opsetid("", 21)]
    function = helper.make_function("local", "F", [], ["y"], make_if_nodes("y"), opsets)
    call = helper.make_node("F", [], ["y"], domain="local")
    model = make_model([call], [make_ones_tensor("w")], "y", functions=[function])
    indices = numpy_helper.from_array(np.arange(300))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(make_ones_tensor("s"), indices, [400])
    )
    assert (
        b"out.onnx.data"
        not in onnx.load(convert_to_external_data(model, tmp_path)).SerializeToString()
    )
    assert (tmp_path / "out.onnx.data").stat().st_size == 2400


def write_case_with_external_inputs(case, directory):
    """Writes `case` with its inputs as external initializers. Returns the inline model."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value_info, value in zip(list(model.graph.input), case.data_sets[0][0], strict=True):
        if isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(
                numpy_helper.from_array(np.asarray(value), value_info.name)
            )
            model.graph.input.remove(value_info)
    model.ir_version = max(model.ir_version, 4)
    inline = model.SerializeToString()
    (directory / "all").write_bytes(b"")
    onnx.external_data_helper.convert_model_to_external_data(model, True, "all", 0, True)
    onnx.external_data_helper.write_external_data_tensors(model, str(directory))
    (directory / "m.onnx").write_bytes(model.SerializeToString())
    return inline


@pytest.mark.large
def test_convert_makes_fully_external_operator_cases_loadable(tmp_path):
    def is_loadable(model):
        try:
            return bool(onnxruntime.InferenceSession(model, options))
        except Exception:
            return False

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source, target = tmp_path / "m.onnx", tmp_path / "out.onnx"
    rejected_cases, repaired_count = [], 0
    for case in load_operator_cases():
        inline = write_case_with_external_inputs(case, tmp_path)
        target.unlink(missing_ok=True)
        assert _run_command(["convert", str(source), str(target)]) == 0
        if is_loadable(target):
            repaired_count += not is_loadable(source)
        elif is_loadable(inline):
            rejected_cases.append(case.name)
    assert rejected_cases == [] and repaired_count > 200


@pytest.mark.parametrize("external_data", ["auto", "always"])
def test_fold_keeps_computed_shape_input_inline(external_data, tmp_path):
    parts, one = [f"part{i}" for i in range(300)], numpy_helper.from_array(np.int64([1]))
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["t"]),
        helper.make_node("Constant", [], ["count"], value_ints=[300]),
        helper.make_node("ConstantOfShape", ["count"], ["sizes"], value=one),
        helper.make_node("Split", ["t", "sizes"], parts),
        helper.make_node("Sum", parts, ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [n]) for name, n in [("x", 4), ("y", 1)])
    w = numpy_helper.from_array(np.ones((4, 300), "f4"), "w")
    graph = helper.make_graph(nodes, "g", [x], [y], [w])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.bin")
    dlferry.fold(tmp_path / "m.onnx", tmp_path / "out.onnx", external_data=external_data)
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    assert session.run(None, {"x": np.ones(4, "f4")})[0] == 1200
    assert (tmp_path / "out.onnx.data").stat().st_size == 4800
