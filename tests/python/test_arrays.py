"""Tests arrays that DLPack cannot represent, the buffer protocol, and pickling."""

import array as stdlib_array
import copy
import ctypes
import hashlib
import multiprocessing
import pickle

import dlferry
import ml_dtypes
import numpy as np
import pytest
from common import get_address, make_misaligned_array
from tensors import DTYPE_CODES, is_identical, make_sample_array

RECORDS = np.array([(1, 2.5), (3, -4.5)], [("a", "u1"), ("b", "f4")])


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.array([1.5, -2], ">f4"), "byte order"),
        (np.array([[1 + 2j, 3j]], ">c8").T, "byte order"),
        (np.arange(6, dtype=">i8")[::-2], "byte order"),
        (make_misaligned_array([1, 2], "f8"), "misaligned"),
        (RECORDS["b"], "misaligned"),
        (np.array([-8, 7, -1], ml_dtypes.int4), "packing"),
        (np.array([[1, -2], [0, -1]], ml_dtypes.int2).T, "packing"),
    ],
)
def test_as_tensor_copies_array_with_unsupported_layout(array, reason):
    tensor = dlferry.as_tensor(array)
    assert (tensor.dtype, tensor.numpy().tolist()) == (array.dtype.name, array.tolist())
    assert dlferry.decode(dlferry.encode(array)).numpy().tolist() == array.tolist()
    with pytest.raises(BufferError, match=reason):
        dlferry.as_tensor(array, copy=False)


def test_as_tensor_packs_int4():
    tensor = dlferry.as_tensor(np.array([-8, 7, -1], ml_dtypes.int4))
    assert (tensor.nbytes, ctypes.string_at(tensor.data_ptr, 2)) == (2, b"\x78\x0f")


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e3m4]
)
def test_ml_dtypes_array_round_trips_without_copy(dtype):
    array = np.arange(12).astype(dtype).reshape(3, 4)[::-1, ::2]
    restored = dlferry.as_tensor(array, copy=False).numpy()
    assert is_identical(restored, array) and (get_address(restored), restored.strides) == (
        get_address(array),
        array.strides,
    )
    assert is_identical(np.asarray(dlferry.as_tensor(array)), array)


@pytest.mark.parametrize(
    "scalar",
    [np.float32(1.5), np.bool_(True), np.int64(-3), ml_dtypes.bfloat16(2), ml_dtypes.int4(-2)],
)
def test_as_tensor_converts_numpy_scalar_to_rank_0(scalar):
    assert is_identical(dlferry.as_tensor(scalar).numpy(), np.asarray(scalar))


@pytest.mark.parametrize("dtype", [object, "U", np.dtypes.StringDType()])
def test_string_tensor_round_trips(dtype):
    strings = dlferry.as_tensor(np.array([["a", "数据"], ["", "b\0c"]], dtype).T)
    assert (strings.dtype, strings.shape) == ("string", (2, 2))
    for restored in [
        strings,
        pickle.loads(pickle.dumps(strings)),
        dlferry.decode(dlferry.encode(strings)),
    ]:
        assert restored.numpy().tolist() == [["a", ""], ["数据", "b\0c"]]
    assert repr(strings) == "dlferry.StringTensor(['a', '', '数据', 'b\\x00c'], shape=(2, 2))"


def test_encode_preserves_non_utf8_strings():
    message = dlferry.encode(np.array([b"\xff"]))
    assert (
        message.endswith(b"\x01\xff") and dlferry.encode(dlferry.decode(message).numpy()) == message
    )


@pytest.mark.parametrize(
    "value",
    [
        [1.0],
        "text",
        3,
        None,
        RECORDS,
        np.array([1], "M8[s]"),
        np.array([1, "a"], object),
        np.zeros(1, ml_dtypes.int1),
        # ml_dtypes 0.7 adds float8_e5m3fnu, which has no DLPack type code.
        np.zeros(1, getattr(ml_dtypes, "float8_e5m3fnu", ml_dtypes.uint1)),
    ],
)
def test_as_tensor_rejects_unsupported_value(value):
    with pytest.raises(dlferry.Error) as caught:
        dlferry.as_tensor(value)
    assert isinstance(caught.value, TypeError)


def test_as_tensor_retains_buffer_until_dropped():
    numbers = stdlib_array.array("h", [1, 2, 3])
    tensor = dlferry.as_tensor(numbers, copy=False)
    assert (tensor.dtype, tensor.data_ptr, tensor.readonly) == (
        "int16",
        numbers.buffer_info()[0],
        False,
    )
    with pytest.raises(BufferError):
        numbers.append(4)
    del tensor
    numbers.append(4)


def test_as_tensor_accepts_strided_buffer():
    numbers = stdlib_array.array("h", [1, 2, 3, 4])
    assert dlferry.as_tensor(memoryview(numbers)[::-2]).numpy().tolist() == [4, 2]


def test_as_tensor_accepts_big_endian_buffer():
    assert dlferry.as_tensor((ctypes.c_int32.__ctype_be__ * 2)(1, 258)).numpy().tolist() == [1, 258]


def test_numpy_shares_strided_memory():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    view = memoryview(dlferry.from_dlpack(array.T).numpy())
    assert (view.shape, view.strides, view.tolist()) == ((3, 2), (4, 12), array.T.tolist())
    view[2, 1] = 50
    assert array[1, 2] == 50


def test_buffer_exporter_rejects_request_without_strides():
    exporter = dlferry.from_dlpack(np.arange(6)[::-2]).numpy().base
    with pytest.raises(BufferError, match="PyBUF_FULL_RO"):
        hashlib.sha256(exporter)


def test_array_protocol_converts_to_requested_dtype():
    array = np.arange(3).astype(ml_dtypes.bfloat16)
    tensor = dlferry.as_tensor(array)
    assert is_identical(np.asarray(tensor, np.float64), np.arange(3.0))


def test_array_protocol_honors_copy():
    array = np.arange(3).astype(ml_dtypes.bfloat16)
    tensor = dlferry.as_tensor(array)
    assert (
        get_address(np.array(tensor))
        != get_address(array)
        == get_address(np.asarray(tensor, copy=False))
    )
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tensor, np.float64, copy=False)


def test_repr_shows_values_and_layout():
    array = np.arange(8, dtype=np.float32).reshape(2, 4).T
    array.flags.writeable = False
    assert repr(dlferry.from_dlpack(array)) == (
        "dlferry.Tensor([0.0, 4.0, 1.0, 5.0, 2.0, 6.0, ...], shape=(4, 2), dtype='float32', "
        "strides=(1, 4), readonly=True)"
    )


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 3)])
def test_pickle_round_trips_every_dtype(protocol, shape):
    for code in DTYPE_CODES:
        array = make_sample_array(code, shape).T
        restored = pickle.loads(pickle.dumps(dlferry.as_tensor(array), protocol))
        assert is_identical(restored.numpy(), array) and restored.numpy().flags.writeable


def test_pickle_protocol_5_shares_memory_out_of_band():
    array, buffers = np.arange(1000).astype(ml_dtypes.bfloat16), []
    data = pickle.dumps(dlferry.as_tensor(array), 5, buffer_callback=buffers.append)
    restored = pickle.loads(data, buffers=buffers)
    assert len(data) < 200 and (restored.data_ptr, restored.readonly) == (get_address(array), False)
    assert copy.copy(restored).data_ptr != restored.data_ptr


@pytest.mark.parametrize("size", [1, 2000])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x, 4))]
)
def test_copies_have_separate_writable_memory(duplicate, size):
    array = np.ones(size, np.uint8)
    array.flags.writeable = False
    tensor = dlferry.as_tensor(array)
    first, second = duplicate(tensor), duplicate(tensor)
    first.numpy()[:] = 2
    assert second.tolist() == array.tolist() == list(bytes([1]) * size)


def test_pickle_loads_stored_bytes():
    pickled = (
        b"cdlferry._native\n_rebuild_tensor\n(C\x04\x01\x00\x02\x01(K\x00K\x10K\x01t(K\x02ttR."
    )
    assert is_identical(pickle.loads(pickled).numpy(), np.array([1, 258], np.int16))


@pytest.fixture(scope="module")
def process_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


def test_multiprocessing_transfers_tensor(process_pool):
    tensor = dlferry.as_tensor(np.array([1, -2, 3], ml_dtypes.int4))
    assert process_pool.apply(dlferry.from_dlpack, [tensor]).numpy().tolist() == [1, -2, 3]


def test_multiprocessing_transfers_error(process_pool):
    with pytest.raises(dlferry.Error, match="empty"):
        process_pool.apply(dlferry.decode, [b""])


def test_scalar_conversions_use_element_value():
    false, digit = dlferry.as_tensor(np.False_), dlferry.as_tensor(np.array([ord("1")], np.uint8))
    assert not false and digit and (int(digit), float(digit)) == (49, 49.0)


def test_comparison_is_elementwise():
    pair = dlferry.as_tensor(np.array([1, 2]))
    assert (pair == 1).tolist() == (pair != 2).tolist() == [True, False] and pair in {pair}
    with pytest.raises(ValueError, match="ambiguous"):
        bool(pair)


def test_as_tensor_rejects_masked_array():
    with pytest.raises(TypeError, match="mask"):
        dlferry.as_tensor(np.ma.array([1, 2], mask=[0, 1]))
