"""Tests tensor exchange with NumPy, PyTorch, JAX and onnxruntime for every supported dtype."""

import dlferry
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch
from common import create_negate_session, get_address
from dlferry._native import _as_weight
from onnx import helper, numpy_helper
from tensors import is_identical, make_sample_array
from torch.multiprocessing.reductions import StorageWeakRef

jax.config.update("jax_enable_x64", True)

STANDARD_DTYPES = [f"{kind}{bits}" for kind in ["int", "uint"] for bits in [8, 16, 32, 64]]
STANDARD_DTYPES += ["bool", "float16", "float32", "float64"]
COMPLEX_DTYPES = ["complex64", "complex128"]
ML_FLOAT_DTYPES = [
    "bfloat16",
    *(f"float8_{suffix}" for suffix in ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]),
]
NON_ONNX_DTYPES = ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
SUB_BYTE_DTYPES = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"]


def make_array(name, shape=(4, 6)):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if name in NON_ONNX_DTYPES:
        return make_sample_array(2, shape).view(dtype)
    return make_sample_array(helper.np_dtype_to_tensor_dtype(dtype), shape)


@pytest.mark.parametrize("name", STANDARD_DTYPES + COMPLEX_DTYPES)
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, ::2], np.s_[1, 2, ...]])
def test_numpy_exchange_shares_memory(name, view):
    array = make_array(name)[view].T
    tensor = dlferry.from_dlpack(array, copy=False)
    assert (tensor.dtype, tensor.shape, tensor.data_ptr) == (name, array.shape, get_address(array))
    for round_tripped in [np.from_dlpack(tensor, copy=False), tensor.numpy(), np.asarray(tensor)]:
        assert (
            is_identical(round_tripped, array) and round_tripped.dtype.type is np.dtype(name).type
        )
        assert get_address(round_tripped) == get_address(array) and round_tripped.flags.writeable
    assert is_identical(tensor.contiguous().numpy(), array)


@pytest.mark.parametrize("name", STANDARD_DTYPES + COMPLEX_DTYPES + ML_FLOAT_DTYPES)
def test_pytorch_exchange_shares_memory(name):
    array = make_array(name)
    torch_tensor = (
        torch.frombuffer(bytearray(array.tobytes()), dtype=getattr(torch, name)).reshape(4, 6).T
    )
    tensor = dlferry.from_dlpack(torch_tensor, copy=False)
    assert (tensor.dtype, tensor.strides, tensor.data_ptr) == (
        name,
        (1, 6),
        torch_tensor.data_ptr(),
    )
    assert is_identical(tensor.numpy(), array.T)
    round_tripped = torch.from_dlpack(dlferry.as_tensor(array))
    assert (round_tripped.dtype, round_tripped.data_ptr(), round_tripped.shape) == (
        torch_tensor.dtype,
        get_address(array),
        (4, 6),
    )


@pytest.mark.parametrize("name", ["int64", "float32", "bfloat16", "bool"])
def test_torch_asarray_keeps_dtype_shape_and_memory(name):
    tensor = dlferry.as_tensor(make_array(name).T)
    actual = torch.asarray(tensor)
    assert (actual.dtype, actual.shape) == (getattr(torch, name), (6, 4))
    assert (actual.data_ptr(), actual.stride()) == (tensor.data_ptr, (1, 6))


@pytest.mark.parametrize("convert", [torch.from_dlpack, torch.asarray, torch.as_tensor])
@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (2, 0)])
def test_pytorch_imports_reversed_view(convert, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    assert convert(dlferry.as_tensor(array)[::-1, ::-1]).tolist() == array[::-1, ::-1].tolist()


@pytest.mark.parametrize("convert", [dlferry.from_dlpack, dlferry.as_tensor])
@pytest.mark.parametrize("replace", [torch.nn.Module.half, lambda layer: layer.weight.set_()])
def test_import_holds_pytorch_storage_until_dropped(convert, replace):
    layer = torch.nn.Linear(4, 4).requires_grad_(False)
    expected, storage = layer.weight.tolist(), StorageWeakRef(layer.weight.untyped_storage())
    tensor = convert(layer.weight)
    replace(layer)
    assert not storage.expired() and tensor.tolist() == expected
    del tensor
    assert storage.expired()


@pytest.mark.parametrize("convert", [dlferry.from_dlpack, dlferry.as_tensor, _as_weight])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("index", [(slice(None), 1), (1, 1)])
def test_pytorch_resize_cannot_free_imported_memory(convert, dtype, index):
    source = torch.ones(4, 4, dtype=dtype)
    tensor = convert(source[index])
    with pytest.raises(RuntimeError, match="not resizable"):
        source.untyped_storage().resize_(1 << 20)
    assert tensor.data_ptr == source[index].data_ptr()


def test_pytorch_storage_stays_resizable_unless_an_import_retains_it():
    source = torch.ones(4)
    dlferry.as_tensor(source, copy=True)
    dlferry.encode(source)
    dlferry.run_op("Neg", source)
    assert source.untyped_storage().resizable()


@pytest.mark.parametrize("convert", [torch.from_dlpack, torch.asarray, torch.as_tensor])
@pytest.mark.parametrize("wrap", [memoryview, lambda data: np.frombuffer(data, np.uint8)])
def test_pytorch_write_does_not_modify_read_only_array(convert, wrap):
    data = bytes(range(4))
    assert convert(dlferry.as_tensor(wrap(data))[1:]).mul_(2).tolist() == [2, 4, 6]
    assert list(data) == [0, 1, 2, 3]


def test_numpy_shares_read_only_tensor():
    tensor = dlferry.as_tensor(bytes(range(4)))
    assert get_address(np.from_dlpack(tensor)) == tensor.data_ptr


def test_pytorch_shares_read_only_tensor_if_copy_is_false():
    tensor = dlferry.as_tensor(bytes(range(4)))
    assert torch.from_dlpack(tensor, copy=False).data_ptr() == tensor.data_ptr


def test_mapped_tensor_is_shared_with_pytorch(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(1024))
    tensor = dlferry.load_tensor(tmp_path / "x.npy", copy=False)
    assert torch.from_dlpack(tensor).data_ptr() == tensor.data_ptr


def test_pytorch_write_to_kernel_attribute_does_not_affect_later_runs():
    @dlferry.custom_op(domain="demo", inputs=["float32"], outputs=["float32"])
    def Accumulate(x, *, start):
        return torch.from_dlpack(start).add_(torch.from_dlpack(x))

    one = np.ones(1, np.float32)
    assert [dlferry.run_op(Accumulate, one, start=one)[0].item() for _ in range(2)] == [2, 2]


def test_pytorch_exchange_packs_float4_in_pairs():
    array = make_array("float4_e2m1fn")
    tensor = dlferry.as_tensor(array)
    torch_tensor = torch.from_dlpack(tensor)
    assert (torch_tensor.dtype, torch_tensor.shape, torch_tensor.data_ptr()) == (
        torch.float4_e2m1fn_x2,
        (4, 3),
        tensor.data_ptr,
    )
    assert (
        torch_tensor.view(torch.uint8).numpy().tobytes() == numpy_helper.from_array(array).raw_data
    )
    round_tripped = dlferry.from_dlpack(torch_tensor, copy=False)
    assert round_tripped.data_ptr == tensor.data_ptr and is_identical(round_tripped.numpy(), array)


@pytest.fixture(scope="module")
def complex32_tensor():
    with pytest.warns(UserWarning, match="experimental"):
        return torch.tensor([1 + 2j]).to(torch.complex32)


def test_pytorch_exchange_shares_complex32(complex32_tensor):
    tensor = dlferry.from_dlpack(complex32_tensor)
    assert torch.from_dlpack(tensor).data_ptr() == complex32_tensor.data_ptr()


def test_repr_shows_complex32_values(complex32_tensor):
    assert "1.0+2.0j" in repr(dlferry.from_dlpack(complex32_tensor))


def test_encode_rejects_complex32(complex32_tensor):
    tensor = dlferry.from_dlpack(complex32_tensor)
    with pytest.raises(dlferry.Error, match="ONNX has no data type for complex32"):
        dlferry.encode(tensor)


def test_from_dlpack_resolves_lazy_conjugate_and_negation():
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    for lazy, expected in [(conjugate, [1 - 2j, 3 + 4j]), (conjugate.imag, [-2, 4])]:
        assert dlferry.from_dlpack(lazy).numpy().tolist() == expected
        with pytest.raises(BufferError, match="conjugate or negate"):
            dlferry.from_dlpack(lazy, copy=False)


def test_from_dlpack_rejects_sparse_and_meta_tensors():
    for tensor in [torch.eye(2).to_sparse(), torch.empty(2, device="meta")]:
        with pytest.raises(dlferry.Error):
            dlferry.from_dlpack(tensor)


@pytest.mark.parametrize(
    "name", STANDARD_DTYPES + COMPLEX_DTYPES + ML_FLOAT_DTYPES + NON_ONNX_DTYPES
)
def test_jax_exchange_shares_memory(name):
    array = make_array(name)
    jax_array = jnp.array(array)
    tensor = dlferry.from_dlpack(jax_array)
    assert tensor.data_ptr == jax_array.unsafe_buffer_pointer() and is_identical(
        tensor.numpy(), array
    )
    # JAX shares only 64-byte-aligned memory, and `copy=True` allocates with that alignment.
    aligned_tensor = dlferry.as_tensor(array, copy=True)
    round_tripped = jnp.from_dlpack(aligned_tensor)
    assert round_tripped.unsafe_buffer_pointer() == aligned_tensor.data_ptr and is_identical(
        np.asarray(round_tripped), array
    )


def test_jax_float4_supports_import_only():
    array = make_array("float4_e2m1fn")
    assert is_identical(dlferry.from_dlpack(jnp.array(array)).numpy(), array)
    for source in [jnp.array(array), dlferry.as_tensor(array)]:
        with pytest.raises(RuntimeError, match="UNIMPLEMENTED"):
            jnp.from_dlpack(source)


def test_jax_imports_copy_of_read_only_tensor():
    tensor = dlferry.as_tensor(b"\x01\x02")
    assert tensor.readonly and jnp.from_dlpack(tensor).tolist() == [1, 2]


@pytest.mark.parametrize("name", STANDARD_DTYPES + ML_FLOAT_DTYPES + SUB_BYTE_DTYPES)
def test_onnxruntime_exchange_shares_memory(name):
    array = make_array(name)
    tensor = dlferry.as_tensor(array)
    ort_value = onnxruntime.OrtValue.from_dlpack(tensor)
    assert (ort_value.data_ptr(), ort_value.shape()) == (tensor.data_ptr, [4, 6])
    assert ort_value.element_type() == helper.np_dtype_to_tensor_dtype(array.dtype)
    round_tripped = dlferry.from_dlpack(ort_value)
    assert round_tripped.data_ptr == ort_value.data_ptr() and is_identical(
        round_tripped.numpy(), array
    )


@pytest.mark.parametrize(
    "make_input", [np.array, torch.tensor, jnp.array, onnxruntime.OrtValue.ortvalue_from_numpy]
)
def test_run_borrows_input_from_every_library(make_input):
    x = make_input(np.array([1, 2], np.float32))
    y, passed_through = create_negate_session().run(None, {"x": x}, copy=False)
    assert passed_through.data_ptr == dlferry.from_dlpack(x).data_ptr
    assert torch.from_dlpack(y).tolist() == [-1, -2]
