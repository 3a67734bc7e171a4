"""Tests reading, editing and saving a `dlferry.Model`."""

import copy
import gc
import weakref

import dlferry
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from common import get_address, run_python_subprocess
from edit_helpers import (
    X,
    list_file_names,
    load_initializers,
    make_layered_model,
    make_matrix,
    make_model_consuming,
    make_model_with_nested_weights,
    parse_model,
    run_both_branches,
    run_onnxruntime,
    write_model,
)
from fold_models import make_large_weight, write_large_model
from mock_dlpack import Producer
from tensors import DTYPE_CODES, is_identical, make_sample_array


@pytest.fixture(params=[False, True], ids=["inline", "external"])
def path(request, tmp_path):
    return write_model(make_layered_model(), tmp_path / "in.onnx", request.param)


@pytest.fixture
def output_path(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/out.onnx"


def run_model(model, feed=X):
    return [y.tolist() for y in dlferry.Session(model, optimize="none").run(None, feed)]


def test_model_repr_shows_signature(path):
    model = dlferry.Model(path)
    assert repr(model) == "<dlferry.Model (x: float32[N, 32]) -> (y: float32[N, ?])>"


def test_model_exposes_value_infos(path):
    model = dlferry.Model(path)
    assert (model.inputs[0].shape, model.outputs[0].dtype) == (("N", 32), np.float32)


def test_model_exposes_metadata(path):
    model = dlferry.Model(path)
    assert model.metadata == {"licence": "MIT", "task": "none"}


def test_model_exposes_weights(path):
    model = dlferry.Model(path)
    assert list(model.weights) == ["a", "b", "bias"] and "x" not in model.weights
    assert is_identical(model.weights["b"].numpy(), make_matrix(1))


def test_weights_raises_key_error_for_unknown_name(path):
    model = dlferry.Model(path)
    for method in model.weights.__getitem__, model.weights.__delitem__:
        with pytest.raises(KeyError, match="other"):
            method("other")


def test_save_preserves_unedited_model(path, output_path):
    dlferry.Model(path).save(output_path)
    assert onnx.load(output_path) == onnx.load(path)


def edit_model(path):
    """Returns the edited model from `path` and an equivalent `ModelProto`."""
    model = dlferry.Model(path)
    model.weights["a"] = torch.from_numpy(make_matrix(2)).T
    model.weights["b"] = lambda old: old.numpy() * 2
    model.weights["b"] = lambda old: old.numpy() + 1
    model.metadata["task"] = "näive"
    del model.metadata["licence"]
    expected = make_layered_model(a=make_matrix(2).T, b=make_matrix(1) * 2 + 1)
    return model, expected


def test_session_applies_model_edits(path):
    model, expected = edit_model(path)
    assert run_model(model) == run_onnxruntime(expected)


def test_save_applies_model_edits(path, output_path):
    model, expected = edit_model(path)
    model.save(output_path)
    assert run_onnxruntime(output_path) == run_onnxruntime(expected)
    assert [(entry.key, entry.value) for entry in onnx.load(output_path).metadata_props] == [
        ("task", "näive")
    ]
    assert len(list_file_names(output_path.parent)) == len(list(path.parent.glob("in.*")))


def test_model_edits_do_not_modify_source_file(path, output_path):
    original_bytes = path.read_bytes()
    model, _ = edit_model(path)
    run_model(model)
    model.save(output_path)
    assert path.read_bytes() == original_bytes


def test_save_overwrites_source_repeatedly(path):
    for factor in 2, 4:
        model = dlferry.Model(path)
        model.weights["a"] = lambda old: old.numpy() * 2
        model.save(path)
        model.save(path)
        assert is_identical(load_initializers(path)["a"], make_matrix(0) * factor)
        assert run_model(model) == run_onnxruntime(path)
    assert set(list_file_names(path.parent)) <= {"in.onnx", "in.onnx.data"}


@pytest.mark.parametrize(("external_data", "file_count"), [("always", 2), ("never", 1)])
def test_save_honors_external_data_option(path, output_path, external_data, file_count):
    model = dlferry.Model(path)
    model.weights["a"] = lambda old: -old.numpy()
    model.save(output_path, external_data=external_data)
    assert len(list_file_names(output_path.parent)) == file_count and run_onnxruntime(
        output_path
    ) == run_onnxruntime(make_layered_model(a=-make_matrix(0)))


@pytest.mark.parametrize("code", DTYPE_CODES)
@pytest.mark.parametrize("external_data", ["always", "never"])
def test_save_writes_assigned_weight_of_every_dtype(code, external_data, output_path):
    arrays = {
        str(shape): make_sample_array(code, shape) for shape in [(), (0, 2), (3, 3), (3, 2001)]
    }
    arrays["strided"] = make_sample_array(code, (70, 99)).T
    model = dlferry.Model(make_model_consuming(*arrays, *(f"late {name}" for name in arrays)))
    for name, array in arrays.items():
        model.weights[name] = array
        model.weights[f"late {name}"] = lambda _, array=array: array
    model.save(output_path, external_data=external_data)
    saved = {
        w.name: onnx.numpy_helper.to_array(w) for w in onnx.load(output_path).graph.initializer
    }
    for name, array in arrays.items():
        assert is_identical(saved[name], array) and is_identical(saved[f"late {name}"], array), name
        assert is_identical(model.weights[name].numpy(), array)


@pytest.mark.parametrize("external", [False, True])
def test_save_applies_edits_to_nested_weights(external, tmp_path, output_path):
    model = dlferry.Model(
        write_model(make_model_with_nested_weights(), tmp_path / "in.onnx", external)
    )
    assert len(model.weights) == 5
    for name in model.weights:
        model.weights[name] = lambda old: old.numpy() * 2
    model.save(output_path)
    onnx.checker.check_model(output_path, full_check=True)
    assert run_both_branches(output_path) == run_both_branches(make_model_with_nested_weights(2))


def test_session_borrows_assigned_array():
    observed_addresses = []

    @dlferry.custom_op(domain="local", inputs=["float32"], outputs=["float32"], borrow=True)
    def Locate(w):
        observed_addresses.append(w.data_ptr)
        return np.zeros(1, np.float32)

    model = dlferry.Model(
        parse_model("g () => (float[1] y) { y = local.Locate(w) }", w=make_matrix(0))
    )
    model.weights["w"] = array = make_matrix(1)
    assert model.weights["w"].data_ptr == get_address(array) and model.weights["w"].readonly
    session, array_reference, expected_address = (
        dlferry.Session(model, ops=[Locate]),
        weakref.ref(array),
        get_address(array),
    )
    del model, array
    session.run(None, {})
    assert observed_addresses == [expected_address] and array_reference() is not None
    del session
    assert array_reference() is None


def test_save_writes_assigned_device_weight(output_path):
    host, device = Producer(), Producer(data=0x1000, device_type=2)
    model = dlferry.Model(make_model_consuming("host", "device"))
    model.weights.update(host=host, device=device)
    model.save(output_path)
    assert load_initializers(output_path)["device"].tolist() == list(range(8))


def test_model_deletes_assigned_dlpack_weight_once(output_path):
    host, device = Producer(), Producer(data=0x1000, device_type=2)
    model = dlferry.Model(make_model_consuming("host", "device"))
    model.weights.update(host=host, device=device)
    model.save(output_path)
    assert host.deleted == 0
    del model
    assert (host.deleted, device.deleted) == (1, len(device.exports))


def test_weight_function_is_called_lazily(output_path):
    calls, model = [], dlferry.Model(make_model_consuming("new"))

    def record_call(old):
        calls.append(old)
        return np.ones(1, np.float32)

    model.weights["new"] = record_call
    assert "new" in model.weights and len(model.weights) == 4 and repr(model) and calls == []
    model.save(output_path)
    assert calls == [None]


@pytest.mark.parametrize("side", [32, 1100])
@pytest.mark.parametrize(
    "wrap_array", [lambda a: a, lambda a: a[:], torch.from_numpy, dlferry.as_tensor]
)
def test_weight_functions_may_reuse_output_buffer(side, wrap_array, output_path):
    scratch = np.empty((side, side), np.float32)
    model = dlferry.Model(make_model_consuming(*(f"w{number}" for number in range(6))))
    for number in range(6):
        model.weights[f"w{number}"] = lambda _, n=number: wrap_array(
            np.add(0 * make_matrix(0, side), n, out=scratch)
        )
    model.save(output_path, external_data="always")
    dlferry.save_weights(dlferry.load_weights(model), output_path.with_suffix(".safetensors"))
    model.extract().save(output_path.with_name("unstreamed.onnx"))
    for saved in (
        load_initializers(output_path),
        safetensors.numpy.load_file(output_path.with_suffix(".safetensors")),
    ):
        assert [np.unique(saved[f"w{n}"]).tolist() for n in range(6)] == [[n] for n in range(6)]


@pytest.mark.parametrize("external", ["auto", "never"])
def test_model_edit_bounds_peak_memory(external, tmp_path, output_path):
    write_large_model(tmp_path / "big.onnx", 40, 2048)
    code = """
        import sys, dlferry, numpy
        def get_peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        start = get_peak_mib()
        model = dlferry.Model(sys.argv[1])
        for name in model.weights:
            model.weights[name] = lambda old: old.numpy() + 1
        print(get_peak_mib() - start)
        model.save(sys.argv[2], external_data=sys.argv[3])
        print(get_peak_mib() - start)
    """
    open_peak_mib, saved = map(
        int, run_python_subprocess(code, tmp_path / "big.onnx", output_path, external).split()
    )
    # The weights total 536 MiB, and the largest is 16 MiB.
    assert open_peak_mib < 8 and saved < 160
    weights = load_initializers(output_path)
    assert all(is_identical(weights[f"w{n}"], make_large_weight(n, 2048) + 1) for n in range(40))


def test_save_accepts_weight_with_changed_shape(path, output_path):
    model, a, b = dlferry.Model(path), make_matrix(2)[:, :7], make_matrix(3)[:7, :5]
    model.weights.update(a=a, b=lambda _: b)
    model.save(output_path)
    assert load_initializers(output_path)["b"].shape == (7, 5)
    assert (
        run_model(model)
        == run_onnxruntime(output_path)
        == run_onnxruntime(make_layered_model(a=a, b=b))
    )


@pytest.mark.parametrize("ir_version", [3, 10])
def test_save_updates_graph_input_of_edited_initializer(ir_version, output_path):
    text = """g (float[N, 32] x, float[32, 32] a, float[1] spare) => (float[N, ?] y) {
        h = MatMul(x, a)
        y = Add(h, added)
    }"""
    spare = np.ones(1, np.float32)
    model = dlferry.Model(parse_model(text, ir_version, 8, a=make_matrix(0), spare=spare))
    model.weights.update(a=make_matrix(0)[:, :3], added=spare)
    del model.weights["spare"]
    assert [value_info.name for value_info in model.inputs] == ["x"]
    model.save(output_path)
    assert list(load_initializers(output_path)) == ["a", "added"] and np.shape(
        run_onnxruntime(output_path)
    ) == (1, 1, 3)


def test_assigning_weight_removes_required_input():
    model = dlferry.Model(make_layered_model())
    model.weights["x"] = X["x"]
    assert model.inputs == [] and run_model(model, {}) == run_onnxruntime(make_layered_model())


def test_save_rejects_undefined_value_before_writing(path):
    original_bytes, model = (
        {file: file.read_bytes() for file in path.parent.iterdir()},
        dlferry.Model(path),
    )
    model.weights["a"] = lambda _: pytest.fail("weight function was called before graph validation")
    del model.weights["b"]
    with pytest.raises(ValueError, match=r'in\.onnx was not saved: .*"second".*"b"'):
        model.save(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == original_bytes


def test_save_rejects_deletion_of_consumed_weight(output_path):
    for name in dlferry.Model(make_model_with_nested_weights()).weights:
        model = dlferry.Model(make_model_with_nested_weights())
        del model.weights[name]
        expected = r'was not saved: .*node "\w+": the value "[^"]+" is not defined'
        with pytest.raises(ValueError, match=expected):
            model.save(output_path)
    assert list_file_names(output_path.parent) == []


def test_save_rejects_weight_that_redefines_node_output(output_path):
    model = dlferry.Model(make_layered_model())
    model.weights["h"] = make_matrix(0)
    with pytest.raises(ValueError, match=r'was not saved: .*"h"'):
        model.save(output_path)
    assert list_file_names(output_path.parent) == []


def test_unused_new_weight_error_suggests_closest_name(output_path):
    model = dlferry.Model(make_layered_model())
    model.weights["layer.bias"] = lambda _: pytest.fail(
        "weight function was called before name validation"
    )
    for operation in model.save, lambda _: model.to_bytes(), lambda _: dlferry.Session(model):
        with pytest.raises(ValueError, match=r'"layer\.bias" is new.*existing weight is "bias"'):
            operation(output_path)
    assert list_file_names(output_path.parent) == []


@pytest.mark.parametrize("name", ["w", "u"])
def test_new_weight_with_name_of_local_value_is_rejected(name):
    model = dlferry.Model(make_model_with_nested_weights())
    model.weights[name] = make_matrix(0)
    with pytest.raises(ValueError, match=f'"{name}" is new, and no node reads it'):
        model.to_bytes()


def test_new_weight_may_be_read_by_subgraph_only(output_path):
    text = """g (bool go) => (float[32, 32] y) { y = If(go) <
        then_branch = yes () => (float[32, 32] t) { t = Neg(w) },
        else_branch = no () => (float[32, 32] e) { e = Abs(w) }> }"""
    model = dlferry.Model(parse_model(text))
    model.weights["w"] = make_matrix(0)
    model.save(output_path)
    assert run_onnxruntime(output_path, {"go": np.array(True)}) == [(-make_matrix(0)).tolist()]


def test_save_warns_about_unsorted_nodes(output_path):
    unsorted = parse_model("g (float[N, 32] x) => (float[N, 32] y) { y = Neg(h)\n h = Neg(x) }")
    with pytest.warns(RuntimeWarning, match='"h" is read before it is computed'):
        dlferry.Model(unsorted).save(output_path)
    assert run_onnxruntime(output_path) == [X["x"].tolist()]


@pytest.mark.parametrize("failure", [ZeroDivisionError("no way"), KeyboardInterrupt("no way")])
def test_weight_function_failure_preserves_existing_files(path, failure):
    def raise_failure(_):
        raise failure

    original_bytes, model = (
        {file: file.read_bytes() for file in path.parent.iterdir()},
        dlferry.Model(path),
    )
    model.weights.update(a=lambda _: make_matrix(0, 1200), b=raise_failure)
    for operation in (
        lambda: model.save(path),
        lambda: dlferry.Session(model),
        lambda: model.weights["b"],
    ):
        with pytest.raises((dlferry.Error, KeyboardInterrupt), match="no way") as raised:
            operation()
        if isinstance(failure, Exception):
            assert 'weight "b"' in str(raised.value) and raised.value.__cause__ is failure
        else:
            assert raised.value is failure
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == original_bytes


@pytest.mark.parametrize("value", [None, [1.0], 2, "text", np.zeros(2, ml_dtypes.float8_e3m4)])
def test_weights_rejects_unsupported_value(value, output_path):
    model = dlferry.Model(make_layered_model())
    with pytest.raises(TypeError, match='weight "a"'):
        model.weights["a"] = value
    model.weights["b"] = lambda _: value
    with pytest.raises(TypeError, match='weight "b"'):
        model.save(output_path)


def test_model_rejects_invalid_source(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.onnx"):
        dlferry.Model(tmp_path / "missing.onnx")
    with pytest.raises(TypeError, match=r"a model must be a path, .* not int"):
        dlferry.Model(3)


def test_save_rejects_invalid_external_data_option(output_path):
    model = dlferry.Model(make_layered_model())
    with pytest.raises(ValueError, match="sometimes"):
        model.save(output_path, external_data="sometimes")


def test_weights_rejects_non_string_name():
    model = dlferry.Model(make_layered_model())
    with pytest.raises(TypeError, match="name must be a str"):
        model.weights[0] = make_matrix(0)


def test_save_rejects_non_string_metadata(output_path):
    model = dlferry.Model(make_layered_model())
    model.metadata["version"] = 2
    with pytest.raises(TypeError, match='"version" must be a str, not int'):
        model.save(output_path)


def test_model_copy_has_independent_edits():
    model = dlferry.Model(make_layered_model())
    model.weights["a"] = make_matrix(2)
    for other in copy.copy(model), copy.deepcopy(model), dlferry.Model(model):
        other.weights["b"] = make_matrix(3)
        other.metadata.clear()
        assert run_model(other) == run_onnxruntime(
            make_layered_model(a=make_matrix(2), b=make_matrix(3))
        )
    assert (
        run_model(model) == run_onnxruntime(make_layered_model(a=make_matrix(2))) and model.metadata
    )


def test_model_in_reference_cycle_is_collected():
    model = dlferry.Model(make_layered_model())
    model.weights["a"] = lambda _, model=model: model.weights["b"]
    assert run_model(model) == run_onnxruntime(make_layered_model(a=make_matrix(1)))
    model_reference = weakref.ref(model)
    del model
    gc.collect()
    assert model_reference() is None


def test_pytorch_write_to_weight_does_not_modify_file(tmp_path):
    path = write_model(make_layered_model(), tmp_path / "in.onnx", external=True)
    torch.from_dlpack(dlferry.Model(path).weights["a"]).zero_()
    assert is_identical(load_initializers(path)["a"], make_matrix(0))


def test_extract_returns_model_with_edits(path, output_path):
    model = dlferry.Model(path)
    model.weights["b"] = b = make_matrix(2)
    extracted = model.extract("h", ["p"])
    assert list(extracted.weights) == ["b"]
    assert dlferry.load_weights(extracted, copy=False)["b"].data_ptr == get_address(b)
    extracted.save(output_path)
    expected = parse_model("g (float[N, 32] h) => (float[N, 32] p) { p = MatMul(h, b) }", b=b)
    assert run_onnxruntime(output_path, {"h": X["x"]}) == run_onnxruntime(expected, {"h": X["x"]})


def test_extract_rejects_unknown_output(path):
    model = dlferry.Model(path)
    with pytest.raises(ValueError, match="nowhere"):
        model.extract(outputs="nowhere")


@pytest.mark.parametrize("second_function", [lambda old: old, lambda old: old.numpy()[:]])
def test_chained_weight_functions_support_reused_buffer(second_function, output_path):
    scratch, names = make_matrix(0), [f"w{number}" for number in range(4)]
    model, other = (
        dlferry.Model(make_model_consuming(*names)),
        dlferry.Model(make_model_consuming(*names)),
    )
    for number, name in enumerate(names):
        model.weights[name] = lambda _, n=number: np.add(0 * make_matrix(0), n, out=scratch)
        other.weights[name] = lambda _, name=name: model.weights[name]
    assert [w[0, 0].item() for w in [model.weights[name] for name in names]] == [0, 1, 2, 3]
    model.weights.update(dict.fromkeys(names, second_function))
    for variant in model, other, dlferry.Model(model.to_ir()):
        variant.save(output_path)
        assert [load_initializers(output_path)[name][0, 0] for name in names] == [0, 1, 2, 3]


def test_weight_functions_chain_without_depth_limit():
    model = dlferry.Model(make_layered_model())
    for _ in range(2000):
        model.weights["bias"] = lambda old: old.numpy() + 1
    assert model.weights["bias"].item() == 2001


def test_save_rejects_cyclic_weight_functions(output_path):
    model = dlferry.Model(make_layered_model())
    model.weights.update(a=lambda _: model.weights["b"], b=lambda _: model.weights["a"])
    with pytest.raises(ValueError, match=r'^(weight "[ab]": ){3}the function reads the weight'):
        model.save(output_path)


def test_model_rejects_each_weight_read_after_onnx_overwrites_its_file(path, output_path):
    model = dlferry.Model(path)
    model.weights["a"] = lambda old: old
    ir_model = model.to_ir()
    onnx.save(parse_model("g (float x) => (float x) {}"), path)
    operations = [
        lambda: model.weights["a"],
        lambda: model.weights["b"],
        lambda: model.save(output_path),
        lambda: dlferry.Session(model),
        lambda: dlferry.Session(ir_model),
        ir_model.graph.initializers["b"].const_value.numpy,
    ]
    for operation in operations:
        with pytest.raises(OSError, match=r"in\.onnx: file was overwritten in place"):
            operation()


def test_save_drops_value_info_that_depends_on_edited_weight(output_path):
    text = """g (float[1, 32] x) => (float[?, ?] y, float[?, ?] z) <int64[2] sizes = {4, 8}> {
            r = Reshape(x, sizes)\n y = Neg(r)\n c = local.Outer(x)\n z = Neg(c)
        }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer (u) => (v) { v = local.Inner(u) }
        <domain: "local", opset_import: ["": 21]>
        Inner (u) => (v) { own = Constant <value = float {0}> ()\n v = MatMul(u, own) }"""
    original = parse_model(text)
    original.functions[1].node[0].attribute[0].t.CopyFrom(
        onnx.numpy_helper.from_array(make_matrix(0))
    )
    inferred = onnx.shape_inference.infer_shapes(original)
    original.graph.value_info.extend(inferred.graph.value_info)
    assert len(original.graph.value_info) == 2
    model = dlferry.Model(original)
    sizes, function_weight = sorted(model.weights, key="sizes".__ne__)
    model.weights.update({sizes: np.array([2, 16]), function_weight: make_matrix(0)[:, :5]})
    model.save(output_path)
    onnx.checker.check_model(output_path, full_check=True)
    assert [np.shape(y) for y in run_onnxruntime(output_path)] == [(2, 16), (1, 5)]


def test_weight_assignment_updates_graph_interface_type(output_path):
    model = dlferry.Model(parse_model("g (float[N] x) => (float[32, 32] w) {}", w=make_matrix(0)))
    model.weights.update(w=lambda old: old[:, :5], x=np.zeros((2, 7), np.int64))
    assert model.outputs[0].shape == (32, 5)
    model.save(output_path)
    assert load_initializers(output_path)["x"].shape == (2, 7)


def test_session_rejects_weight_named_like_node_output():
    model = dlferry.Model(parse_model("g () => (float y) { y = Constant <value_float = 1.0> () }"))
    model.weights["y"] = np.float32(2)
    with pytest.raises(ValueError, match='weight "y" conflicts with a node output'):
        dlferry.Session(model)


def test_save_rejects_edit_of_ambiguous_non_utf8_names(output_path):
    text = "g () => (float[32, 32] y) { y = Sub(QQQa, QQQb) }"
    data = parse_model(text, QQQa=make_matrix(0), QQQb=make_matrix(1)).SerializeToString()
    model = dlferry.Model(data.replace(b"QQQa", b"QQQ\xfe").replace(b"QQQb", b"QQQ\xff"))
    model.weights.update(dict.fromkeys(model.weights, lambda old: old))
    with pytest.raises(ValueError, match="names are not UTF-8"):
        model.save(output_path)


def test_session_resolves_duplicate_initializer_like_onnxruntime():
    original = make_layered_model()
    original.graph.initializer.append(onnx.numpy_helper.from_array(make_matrix(2), "a"))
    assert run_model(dlferry.Model(original)) == run_onnxruntime(original)


def make_model_with_duplicate_initializer():
    model = make_layered_model()
    model.graph.initializer.append(onnx.numpy_helper.from_array(make_matrix(2), "a"))
    return model


@pytest.mark.parametrize(
    "load_weights",
    [dlferry.load_weights, lambda model: dlferry.Model(model).weights],
    ids=["load_weights", "Model.weights"],
)
def test_save_weights_rejects_differing_initializers_of_one_name(load_weights, tmp_path):
    original = make_model_with_duplicate_initializer()
    with pytest.raises(ValueError, match='tensor "a": the graph has a second tensor'):
        dlferry.save_weights(load_weights(original), tmp_path / "w.safetensors")


def test_to_ir_rejects_differing_initializers_of_one_name():
    with pytest.raises(ValueError, match='tensor "a": the graph has a second tensor'):
        dlferry.Model(make_model_with_duplicate_initializer()).to_ir()


def test_model_keeps_duplicate_initializers_of_large_message(monkeypatch):
    monkeypatch.setattr("dlferry._messages._PROTOBUF_LIMIT", 0)
    monkeypatch.setattr("dlferry._messages._MIN_LARGE_ELEMENTS", 1)
    original = make_model_with_duplicate_initializer()
    saved = onnx.load_from_string(dlferry.Model(original).to_bytes())
    expected_values = [tensor.raw_data for tensor in original.graph.initializer]
    assert [tensor.raw_data for tensor in saved.graph.initializer] == expected_values


def test_to_ir_rejects_training_info():
    original = make_layered_model()
    original.training_info.add()
    with pytest.raises(ValueError, match="training_info"):
        dlferry.Model(original).to_ir()


def test_to_bytes_includes_edits():
    model = dlferry.Model(make_layered_model())
    model.weights["bias"] = lambda old: old.numpy() + 1
    model.metadata["task"] = "sum"
    message = onnx.load_from_string(model.to_bytes())
    [bias] = [tensor for tensor in message.graph.initializer if tensor.name == "bias"]
    assert onnx.numpy_helper.to_array(bias).tolist() == [2]
    assert {entry.key: entry.value for entry in message.metadata_props}["task"] == "sum"


def test_to_bytes_reports_weight_function_error():
    model = dlferry.Model(make_layered_model())
    model.weights["bias"] = lambda old: {}["scale"]
    with pytest.raises(dlferry.Error, match="weight \"bias\": KeyError: 'scale'"):
        model.to_bytes()
