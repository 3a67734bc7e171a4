import dlferry
import models
import numpy as np
import onnx
import pytest
import torch
from common import EXAMPLE, get_address
from onnx import numpy_helper
from tensors import DTYPE_CODES, SHAPES, is_identical, make_sample_array, make_typed_message


@pytest.mark.parametrize("code", DTYPE_CODES)
def test_tensor_proto_round_trips_with_onnx_for_every_dtype(code, tmp_path):
    for shape in SHAPES:
        array = make_sample_array(code, shape)
        raw = numpy_helper.from_array(array, "t")
        for message in [raw, make_typed_message(array, code)]:
            onnx.save_tensor(message, tmp_path / "onnx.pb")
            assert is_identical(dlferry.decode(message).numpy(), array)
            assert is_identical(dlferry.decode(message.SerializeToString()).numpy(), array)
            assert is_identical(dlferry.load_tensor(tmp_path / "onnx.pb").numpy(), array)
        dlferry.save_tensor(array, str(tmp_path / "dlferry.pb"), name="t")
        assert onnx.load_tensor(tmp_path / "dlferry.pb") == raw
        assert onnx.load_tensor_from_string(dlferry.encode(array, name="t")) == raw


def test_decode_shares_aligned_bytes_from_encode():
    array = np.arange(100_000.0)
    message = dlferry.encode(array)
    tensor = dlferry.decode(message, copy=False)
    assert 0 < tensor.data_ptr - get_address(np.frombuffer(message, np.uint8)) <= 64
    assert tensor.readonly and not dlferry.decode(message, copy=True).readonly
    del message
    assert is_identical(tensor.numpy(), array)


def test_decode_rejects_tensor_proto_if_copy_is_false():
    array = np.arange(100_000.0)
    with pytest.raises(BufferError, match="TensorProto"):
        dlferry.decode(numpy_helper.from_array(array), copy=False)


def test_decode_requires_base_dir_for_external_data(tmp_path):
    message = numpy_helper.from_array(np.arange(3), "w")
    (tmp_path / "data").write_bytes(message.raw_data)
    onnx.external_data_helper.set_external_data(message, "data")
    message.ClearField("raw_data")
    assert dlferry.decode(message, base_dir=tmp_path, copy=False).numpy().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="base_dir"):
        dlferry.decode(message)


def test_file_errors_subclass_dlferry_error_and_builtin_type(tmp_path):
    cases = [
        (lambda: dlferry.load_tensor(tmp_path / "gone.pb"), FileNotFoundError, "gone.pb"),
        (lambda: dlferry.save_tensor(np.zeros(1), tmp_path / "no/t.pb"), OSError, "t.pb"),
        (lambda: dlferry.load_tensor(EXAMPLE / "model.onnx"), ValueError, "an ONNX model"),
        (lambda: dlferry.load_weights(tmp_path / "gone.onnx"), FileNotFoundError, "gone.onnx"),
        (lambda: dlferry.decode("text"), TypeError, "str"),
    ]
    for call, builtin_type, message in cases:
        with pytest.raises(dlferry.Error, match=message) as caught:
            call()
        assert isinstance(caught.value, builtin_type)


def test_load_weights_returns_lazy_mapping(tmp_path):
    models.write_model_with_nested_tensors(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    model.graph.initializer.add(name="broken", data_type=1, dims=[5])
    onnx.save(model, tmp_path / "m.onnx")
    weights = dlferry.load_weights(tmp_path / "m.onnx")
    assert {"w", "typed", "go", "broken", "c", "b@then_branch/yes"} <= weights.keys()
    assert "broken" in weights and weights.get("other") is None
    assert is_identical(weights["w"].numpy(), numpy_helper.to_array(model.graph.initializer[0]))
    with pytest.raises(dlferry.Error, match="broken"):
        weights["broken"]


def find_mapped_file(pointer):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= pointer < end:
                return line.split()[-1]


def test_pytorch_write_to_mapped_weight_does_not_modify_file(tmp_path):
    models.write_model_with_nested_tensors(tmp_path / "inline.onnx")
    models.save_with_external_data(tmp_path / "inline.onnx", tmp_path / "m.onnx")
    data = tmp_path / "weights.bin"
    original_bytes = data.read_bytes()
    weight = torch.from_dlpack(dlferry.load_weights(tmp_path / "m.onnx", copy=False)["w"])
    assert find_mapped_file(weight.data_ptr()) == str(data)
    weight.fill_(7)
    assert weight.sum() == 7 * 300
    del weight
    assert data.read_bytes() == original_bytes


@pytest.mark.parametrize("dtype", ["<U9", ">U9"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_unicode_npy_round_trips_with_numpy(dtype, order, tmp_path):
    array = np.array([["a", "", "数据"], ["b\0c", "é🙂", "ninechars"]], dtype, order=order)
    np.save(tmp_path / "numpy.npy", array)
    loaded = dlferry.load_tensor(tmp_path / "numpy.npy")
    for index, source in enumerate([array, loaded, loaded.numpy()]):
        dlferry.save_tensor(source, tmp_path / f"{index}.npy")
        assert np.load(tmp_path / f"{index}.npy").tolist() == array.tolist()


def test_save_tensor_encodes_lone_surrogate_as_byte(tmp_path):
    dlferry.save_tensor(np.array(["a\udcff"]), tmp_path / "bytes.npy")
    assert np.load(tmp_path / "bytes.npy").tolist() == [b"a\xff"]


def test_load_tensor_rejects_invalid_utf32(tmp_path):
    np.save(tmp_path / "invalid.npy", np.array([65, 0x110000], np.uint32).view("U1"))
    with pytest.raises(ValueError, match=r"string 1 is not Unicode.*0x110000"):
        dlferry.load_tensor(tmp_path / "invalid.npy")
