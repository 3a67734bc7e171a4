"""Tests that a tensor owns its memory by default, and that no object reads a modified file."""

import sys

import dlferry
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import safetensors.numpy
import torch
from common import get_address, run_python_subprocess
from edit_helpers import (
    X,
    load_initializers,
    make_layered_model,
    make_matrix,
    parse_model,
    run_onnxruntime,
    write_model,
)

OVERWRITTEN = "overwritten in place"


def double_in_place(tensor):
    return torch.from_dlpack(tensor).mul_(2)


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("length", [10, 100_000])
def test_load_tensor_result_stays_valid_while_numpy_overwrites_source_file(tmp_path, length):
    path, expected = tmp_path / "a.npy", np.arange(length, dtype=np.float32)
    np.save(path, expected)
    np.save(path, dlferry.load_tensor(path))
    assert np.array_equal(np.load(path), expected)


def test_load_weights_returns_a_new_writable_tensor_for_each_lookup(tmp_path):
    safetensors.numpy.save_file({"w": make_matrix(0)}, tmp_path / "w.safetensors")
    weights = dlferry.load_weights(tmp_path / "w.safetensors")
    weights["w"].numpy()[:] = 0
    assert np.array_equal(weights["w"].numpy(), make_matrix(0))


def test_write_to_mapped_weight_does_not_modify_model(tmp_path):
    model = dlferry.Model(write_model(make_layered_model(), tmp_path / "m.onnx", external=True))
    mapped = double_in_place(dlferry.load_weights(model, copy=False)["a"])
    assert np.array_equal(mapped, 2 * make_matrix(0))
    assert np.array_equal(model.weights["a"].numpy(), make_matrix(0))


def test_load_weights_rejects_an_overwritten_shard(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    dlferry.save_weights({"a": make_matrix(0), "b": make_matrix(1)}, index, shard_size=1)
    weights = dlferry.load_weights(index)
    assert list(weights) == ["a", "b"]
    zero_file(tmp_path / "model-00002-of-00002.safetensors")
    assert np.array_equal(weights["a"].numpy(), make_matrix(0))
    with pytest.raises(OSError, match=OVERWRITTEN):
        weights["b"]


def test_load_weights_opens_more_shards_than_the_descriptor_limit(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    arrays = {f"w{number}": np.full(70_000, number, np.uint8) for number in range(50)}
    dlferry.save_weights(arrays, index, shard_size=1)
    code = """
        import pathlib, resource, sys, dlferry
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        weights = dlferry.load_weights(sys.argv[1])
        print([tensor[-1].item() for tensor in weights.values()] == list(range(50)))
        pathlib.Path(sys.argv[1]).with_name("model-00050-of-00050.safetensors").write_bytes(b"")
        try:
            weights["w49"]
        except OSError as error:
            print("open it again" in str(error))
    """
    assert run_python_subprocess(code, index).split() == ["True", "True"]


def test_decode_copies_by_default():
    message = dlferry.encode(make_matrix(0))
    expected = bytearray(message)
    double_in_place(dlferry.decode(message))
    assert message == expected


def test_decode_shares_with_copy_false():
    buffer = np.frombuffer(dlferry.encode(np.ones(2000, np.uint8)), np.uint8)
    tensor = dlferry.decode(buffer, copy=False)
    assert tensor.readonly and 0 < tensor.data_ptr - get_address(buffer) < buffer.nbytes


def test_model_weights_do_not_share_a_serialized_model(tmp_path):
    message = dlferry.Model(make_layered_model()).to_bytes()
    expected = bytearray(message)
    model = dlferry.Model(message)
    double_in_place(model.weights["a"])
    double_in_place(model.to_ir().graph.initializers["b"].const_value)
    assert message == expected


@pytest.mark.parametrize("origin", ["file", "bytes", "array", "function"])
def test_weight_function_receives_unmodified_tensor_on_each_save(tmp_path, origin):
    path, array = tmp_path / "m.onnx", make_matrix(0)
    dlferry.Model(make_layered_model()).save(path)
    model = dlferry.Model(path.read_bytes() if origin == "bytes" else path)
    if origin == "array":
        model.weights["a"] = array
    elif origin == "function":
        model.weights["b"] = array
        model.weights["a"] = lambda _: model.weights["b"]
    model.weights["a"] = double_in_place
    for _ in range(2):
        model.save(tmp_path / "out.onnx")
        assert np.array_equal(load_initializers(tmp_path / "out.onnx")["a"], 2 * make_matrix(0))


def test_as_tensor_does_not_map_the_file_of_an_external_ir_tensor(tmp_path):
    path = write_model(make_layered_model(), tmp_path / "m.onnx", external=True)
    tensor = dlferry.as_tensor(ir.load(path).graph.initializers["a"].const_value)
    zero_file(tmp_path / "m.onnx.data")
    assert np.array_equal(tensor.numpy(), make_matrix(0))


@pytest.mark.parametrize(
    "operation",
    [
        lambda model, _: model.weights["a"],
        lambda model, _: model.to_bytes(),
        lambda model, _: model.to_ir().graph.initializers["a"].const_value.numpy(),
        lambda model, output: model.save(output),
        lambda model, output: dlferry.fold(model, output),
        lambda model, _: dlferry.Session(model),
    ],
)
def test_model_rejects_a_truncated_data_file(tmp_path, operation):
    model = dlferry.Model(write_model(make_layered_model(), tmp_path / "m.onnx", external=True))
    (tmp_path / "m.onnx.data").write_bytes(b"")
    with pytest.raises(OSError, match=rf"m\.onnx\.data: file was {OVERWRITTEN}"):
        operation(model, tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_infer_result_rejects_overwritten_source_file(tmp_path):
    path = write_model(make_layered_model(), tmp_path / "m.onnx")
    inference = dlferry.infer(path)
    onnx.save(make_layered_model(a=make_matrix(2)), path)
    with pytest.raises(OSError, match=OVERWRITTEN):
        inference.to_bytes()


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("source_kind", ["path", "bytes", "model", "edited model"])
def test_session_retains_weights_after_file_overwrite(tmp_path, source_kind, external):
    path = tmp_path / "m.onnx"
    dlferry.Model(make_layered_model()).save(path, external_data="always" if external else "never")
    expected = run_onnxruntime(path)
    source = {"path": path, "bytes": path.read_bytes()}.get(source_kind) or dlferry.Model(path)
    if source_kind == "edited model":
        source.weights["b"] = make_matrix(1)
    options = {"base_dir": tmp_path} if source_kind == "bytes" else {}
    # Prepacking copies the weights, which would hide a dependency on the file.
    config = {"session.disable_prepacking": "1"}
    session = dlferry.Session(source, optimize="none", config=config, **options)
    for file in tmp_path.iterdir():
        zero_file(file)
    np.testing.assert_allclose(session.run(None, X)[0].numpy(), expected[0], rtol=1e-4)


@pytest.mark.parametrize("open_model", [dlferry.Model, dlferry.infer])
@pytest.mark.parametrize(
    "make_view", [lambda data: data, lambda data: memoryview(data).toreadonly()]
)
def test_model_is_unaffected_by_write_to_source_buffer(open_model, make_view):
    buffer = bytearray(make_layered_model().SerializeToString())
    model = open_model(make_view(buffer))
    expected = model.to_bytes()
    buffer[:] = bytes(len(buffer))
    assert model.to_bytes() == expected


def test_session_with_external_data_passes_model_path_to_onnxruntime(tmp_path):
    path = write_model(make_layered_model(), tmp_path / "m.onnx", external=True)
    # ONNX Runtime derives the context file's name from the model path, and fails without a path.
    session = dlferry.Session(path, config={"ep.context_enable": "1"})
    np.testing.assert_allclose(session.run(None, X)[0].numpy(), run_onnxruntime(path)[0], rtol=1e-4)


def test_session_accepts_a_location_that_starts_with_a_dot(tmp_path):
    onnx.save(
        make_layered_model(), tmp_path / "m.onnx", save_as_external_data=True, location="./m.data"
    )
    actual = dlferry.Session(tmp_path / "m.onnx").run(None, X)[0].numpy()
    np.testing.assert_allclose(actual, run_onnxruntime(make_layered_model())[0], rtol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("source_kind", ["path", "edited model"])
def test_session_load_does_not_duplicate_weights_in_memory(tmp_path, source_kind):
    weights = {f"w{index}": np.full((512, 512), index, np.float32) for index in range(128)}
    nodes = "\n".join(f"x{index + 1} = MatMul(x{index}, w{index})" for index in range(128))
    model = parse_model(f"g (float[1, 512] x0) => (float[1, 512] x128) {{ {nodes} }}", **weights)
    dlferry.Model(model).save(tmp_path / "m.onnx", external_data="always")
    code = """
        import sys, dlferry, numpy as np
        def get_peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        dlferry.Session("../../docs/example/model.onnx")
        source, start = sys.argv[1], get_peak_mib()
        if sys.argv[2] == "edited model":
            source = dlferry.Model(source)
            source.weights["w0"] = np.zeros((512, 512), np.float32)
        dlferry.Session(source)
        print(get_peak_mib() - start)
    """
    assert int(run_python_subprocess(code, tmp_path / "m.onnx", source_kind)) < 1.7 * 128


@pytest.mark.parametrize("open_source", [str, dlferry.Model])
def test_session_copies_a_weight_above_2_gib(tmp_path, open_source):
    length = 2**31 + 1
    with open(tmp_path / "sparse.data", "wb") as file:
        file.seek(length - 1)
        file.write(b"\7")
    model = parse_model("g (int64 index) => (uint8 y) { y = Gather(w, index) }")
    for name in ["w", "unused"]:
        weight = model.graph.initializer.add(name=name, dims=[length])
        weight.data_type, weight.data_location = weight.UINT8, weight.EXTERNAL
        weight.external_data.add(key="location", value="sparse.data")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    session = dlferry.Session(open_source(tmp_path / "m.onnx"))
    (tmp_path / "sparse.data").write_bytes(b"")
    assert session.run(None, {"index": np.array(length - 1)})[0].item() == 7


def test_load_weights_rejects_a_stream_above_2_gib():
    with pytest.raises(dlferry.Error, match="/dev/zero: stream exceeds the limit of 2 GiB"):
        dlferry.load_weights("/dev/zero")
