"""Tests that a Model, an onnx.ModelProto and an onnx-ir model are interchangeable."""

import dlferry
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import safetensors.numpy
from common import get_address, run_python_subprocess
from edit_helpers import (
    X,
    load_initializers,
    make_layered_model,
    make_matrix,
    make_model_with_nested_weights,
    parse_model,
    run_both_branches,
    run_onnxruntime,
    write_model,
)
from mock_dlpack import Producer
from tensors import DTYPE_CODES, is_identical, make_sample_array

KINDS = {
    "Model": dlferry.Model,
    "ModelProto": onnx.load,
    "onnx-ir": ir.load,
    "to_ir": lambda path: dlferry.Model(path).to_ir(),
}
TRANSPOSE_GRAPH = "g (float[N, 32] x) => (float[N, 32] y) { t = Transpose(w)\n y = MatMul(x, t) }"


@pytest.fixture(params=[False, True], ids=["inline", "external"])
def external(request):
    return request.param


@pytest.mark.parametrize("kind", KINDS)
def test_model_functions_accept_every_model_type(kind, external, tmp_path):
    original = parse_model(TRANSPOSE_GRAPH, w=make_matrix(0))
    onnx.helper.set_model_props(original, {"task": "none"})
    path = write_model(original, tmp_path / "in.onnx", external)
    model = KINDS[kind](path)

    session = dlferry.Session(model, optimize="none")
    assert [session.run(None, X)[0].tolist()] == run_onnxruntime(path)
    assert dlferry.infer(model)["t"].shape == (32, 32)
    assert dlferry.compare(model, path).matches and dlferry.compare(path, model).matches
    weights = dlferry.load_weights(model)
    assert is_identical(weights["w"].numpy(), make_matrix(0)) and weights.metadata == {
        "task": "none"
    }

    folded = dlferry.fold(model).model
    assert type(folded) is type(model)
    dlferry.Model(folded).save(tmp_path / "returned.onnx")
    dlferry.fold(model, tmp_path / "written.onnx")
    for name in "returned.onnx", "written.onnx":
        [weight] = load_initializers(tmp_path / name).values()
        assert is_identical(weight, make_matrix(0).T)
    assert list(dlferry.load_weights(model)) == ["w"]


def test_model_functions_apply_pending_edits(external, tmp_path):
    path = write_model(
        parse_model(TRANSPOSE_GRAPH, w=make_matrix(0)), tmp_path / "in.onnx", external
    )
    model = dlferry.Model(path)
    model.weights["w"] = lambda old: old.numpy() * 2
    model.metadata["step"] = "2"
    assert not dlferry.compare(model, path).matches
    assert dlferry.Session(model).metadata == {"step": "2"}
    dlferry.fold(model, tmp_path / "out.onnx", check=1)
    assert is_identical(*load_initializers(tmp_path / "out.onnx").values(), make_matrix(0).T * 2)
    assert (tmp_path / "out.onnx.data").exists() == external

    dlferry.save_weights(dlferry.load_weights(model), tmp_path / "w.safetensors")
    assert is_identical(
        safetensors.numpy.load_file(tmp_path / "w.safetensors")["w"], make_matrix(0) * 2
    )
    assert dlferry.load_weights(tmp_path / "w.safetensors").metadata == {"step": "2"}
    model.weights["w"] = make_matrix(0)[:5]
    assert dlferry.infer(model.extract(outputs="t"))["t"].shape == (32, 5)


def test_base_dir_locates_external_data_of_in_memory_model(tmp_path):
    path = write_model(make_layered_model(), tmp_path / "in.onnx", external=True)
    message = onnx.load(path, load_external_data=False)
    for source in message, path.read_bytes(), ir.from_proto(message):
        assert is_identical(
            dlferry.Model(source, base_dir=tmp_path).weights["a"].numpy(), make_matrix(0)
        )
        [y] = dlferry.Session(source, base_dir=tmp_path, optimize="none").run(None, X)
        assert [y.tolist()] == run_onnxruntime(path)
        with pytest.raises(dlferry.Error, match=r'"a"'):
            dlferry.Model(source).save(tmp_path / "out.onnx")


def test_to_ir_round_trip_shares_weights(tmp_path):
    model = dlferry.Model(write_model(make_layered_model(), tmp_path / "in.onnx", external=True))
    model.weights["b"] = b = make_matrix(2)
    mapped, ir_model = dlferry.load_weights(model, copy=False)["a"], model.to_ir()
    values = ir_model.graph.initializers
    assert np.from_dlpack(values["b"].const_value).ctypes.data == get_address(b)

    values["a"].name = "renamed"
    added = make_matrix(3)
    ir_model.graph.register_initializer(ir.val("added", const_value=ir.tensor(added)))
    weights = dlferry.load_weights(ir_model, copy=False)
    pointers = [weights[name].data_ptr for name in ("renamed", "b", "added")]
    assert pointers == [mapped.data_ptr, get_address(b), get_address(added)]
    assert is_identical(values["renamed"].const_value.numpy(), make_matrix(0))


@pytest.mark.parametrize("save", [lambda model, path: dlferry.Model(model).save(path), ir.save])
def test_to_ir_round_trip_preserves_nested_weights(save, external, tmp_path):
    model = dlferry.Model(
        write_model(make_model_with_nested_weights(), tmp_path / "in.onnx", external)
    )
    save(model.to_ir(), tmp_path / "same.onnx")
    assert run_both_branches(tmp_path / "same.onnx") == run_both_branches(
        make_model_with_nested_weights()
    )
    for name in model.weights:
        model.weights[name] = lambda old: old.numpy() * 2
    save(model.to_ir(), tmp_path / "doubled.onnx")
    assert run_both_branches(tmp_path / "doubled.onnx") == run_both_branches(
        make_model_with_nested_weights(2)
    )


@pytest.mark.parametrize("code", DTYPE_CODES)
def test_to_ir_round_trip_preserves_every_dtype(code, tmp_path):
    arrays = {f"w{size}": make_sample_array(code, (3, size)) for size in (0, 1, 3, 2001)}
    original = make_layered_model(**arrays)
    ir_model = dlferry.Model(original).to_ir()
    dlferry.Model(ir_model).save(tmp_path / "round_trip.onnx")
    dlferry.Model(ir.from_proto(original)).save(tmp_path / "from_ir.onnx")
    ir.save(ir_model, tmp_path / "inline.onnx")
    if code != onnx.TensorProto.STRING:
        ir.save(ir_model, tmp_path / "external.onnx", external_data="external.data")
    for path in tmp_path.glob("*.onnx"):
        saved = {w.name: onnx.numpy_helper.to_array(w) for w in onnx.load(path).graph.initializer}
        assert all(is_identical(saved[name], array) for name, array in arrays.items()), path.name


def test_to_ir_round_trip_preserves_graph_and_metadata(tmp_path):
    original = make_layered_model()
    original.graph.initializer[0].doc_string = "the first"
    original.graph.initializer[0].metadata_props.add(key="unit", value="m")
    dlferry.Model(dlferry.Model(original).to_ir()).save(tmp_path / "out.onnx")
    saved = onnx.load(tmp_path / "out.onnx")
    assert saved.graph.initializer == original.graph.initializer
    assert (saved.graph.input, saved.metadata_props) == (
        original.graph.input,
        original.metadata_props,
    )
    assert [node.name for node in saved.graph.node] == ["first", "second", "third"]


def test_save_rejects_ir_model_with_undefined_input(tmp_path):
    ir_model = dlferry.Model(make_layered_model()).to_ir()
    ir_model.graph.node("third").replace_input_with(1, ir.val("typo"))
    with pytest.raises(ValueError, match=r'"third".*"typo"'):
        dlferry.Model(ir_model).save(tmp_path / "out.onnx")
    assert list(tmp_path.iterdir()) == []


def test_save_of_ir_model_overwrites_source_files(tmp_path):
    path = write_model(make_layered_model(), tmp_path / "in.onnx", external=True)
    ir_model = dlferry.Model(path).to_ir()
    ir_model.graph.initializers["b"].const_value = ir.tensor(make_matrix(2))
    dlferry.Model(ir_model).save(path)
    assert run_onnxruntime(path) == run_onnxruntime(make_layered_model(b=make_matrix(2)))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.onnx", "in.onnx.data"]


def test_model_constructor_does_not_mutate_ir_model():
    ir_model, observed_tensors = dlferry.Model(make_layered_model()).to_ir(), []
    first, *_, last = ir_model.graph.initializers.values()

    def record_first_tensor():
        observed_tensors.append(first.const_value)
        return ir.tensor(np.ones(1, np.float32))

    # `Model` evaluates a small lazy tensor while it serializes the graph.
    last.const_value = ir.LazyTensor(record_first_tensor, ir.DataType.FLOAT, ir.Shape([1]))
    dlferry.Model(ir_model)
    assert observed_tensors and all(tensor is first.const_value for tensor in observed_tensors)


def test_to_ir_copies_device_weight_to_host():
    model = dlferry.Model(make_layered_model())
    model.weights["far"] = Producer(data=0x1000, device_type=2)
    ir_model = model.to_ir()
    assert ir_model.graph.initializers["far"].const_value.numpy().tolist() == list(range(8))
    assert dlferry.Model(ir_model).weights["far"].tolist() == list(range(8))


def test_onnx_ir_is_required_only_by_to_ir(tmp_path):
    code = """
        import sys, dlferry
        sys.modules["onnx_ir"] = sys.modules["onnx"] = None
        model = dlferry.Model(sys.argv[1])
        model.weights["a"] = lambda old: old[::-1]
        model.save(sys.argv[1])
        try:
            model.to_ir()
        except ImportError as error:
            print(error)
    """
    assert "pip install onnx-ir" in run_python_subprocess(
        code, write_model(make_layered_model(), tmp_path / "in.onnx")
    )
    assert is_identical(load_initializers(tmp_path / "in.onnx")["a"], make_matrix(0)[::-1])


def test_session_accepts_model_proto_above_2_gib():
    message = parse_model(
        "g (int64 i) => (uint8 y, uint8 z) { y = Gather(a, i)\n z = Gather(b, i) }"
    )
    size = (1 << 30) + 1
    for last, name in enumerate("ab", 7):
        weight = message.graph.initializer.add(
            name=name, data_type=onnx.TensorProto.UINT8, dims=[size]
        )
        weight.raw_data = bytes(size - 1) + bytes([last])
    assert [y.item() for y in dlferry.Session(message).run(None, {"i": -1})] == [7, 8]
