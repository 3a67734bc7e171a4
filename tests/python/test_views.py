"""Tests indexing and reshaping a Tensor, with NumPy as the oracle for values and addresses."""

import gc
import operator
import pickle

import dlferry
import ml_dtypes
import numpy as np
import pytest
import torch
from common import get_address
from mock_dlpack import Producer
from tensors import DTYPE_CODES, get_bit_width, is_identical, make_sample_array

NUMERIC_ARRAYS = [
    make_sample_array(code, (4, 6, 8))
    for code in DTYPE_CODES
    if make_sample_array(code, ()).dtype != object
]
ADDRESSABLE = [array for array in NUMERIC_ARRAYS if get_bit_width(array.dtype) >= 8]
PACKED = [array for array in NUMERIC_ARRAYS if get_bit_width(array.dtype) < 8]
KEYS = [
    0,
    -1,
    np.int8(2),
    (),
    ...,
    None,
    np.s_[1:3],
    np.s_[::-1],
    np.s_[3:1],
    np.s_[-100:100:3],
    np.s_[1, 2, 3],
    np.s_[..., 5],
    np.s_[:, None, ::-2, 4:],
    np.s_[-2, ..., None, 6:1:-4],
    np.s_[:: 2**70],
]


def get_dtype_name(array):
    return array.dtype.name


def get_numpy_view(array, key):
    """Returns `array[key]` as a view. An ellipsis prevents NumPy from returning a scalar."""
    keys = key if isinstance(key, tuple) else (key,)
    return array[keys if any(entry is ... for entry in keys) else (*keys, ...)]


def make_random_key(rng, shape):
    def choose_bound(size):
        return None if rng.random() < 0.4 else int(rng.integers(-size - 2, size + 3))

    def choose_index(size):
        if size and rng.random() < 0.25:
            return int(rng.integers(-size, size))
        return slice(choose_bound(size), choose_bound(size), int(rng.choice([1, 1, 2, 3, -1, -2])))

    keys = [choose_index(size) for size in shape[: rng.integers(len(shape) + 1)]]
    if rng.random() < 0.3:
        keys.insert(rng.integers(len(keys) + 1), None)
    return tuple(keys)


@pytest.mark.parametrize("array", ADDRESSABLE, ids=get_dtype_name)
def test_getitem_matches_numpy_view(array):
    tensor = dlferry.as_tensor(array, copy=False)
    for key in KEYS:
        actual, expected = tensor[key], get_numpy_view(array, key)
        assert is_identical(actual.numpy(), expected), key
        assert actual.data_ptr == get_address(expected) or not expected.size, key


def test_chained_view_operations_match_numpy():
    rng, observed_is_view = np.random.default_rng(0), set()
    for _ in range(3000):
        array = np.arange(720, dtype=np.int16).reshape(2, 3, 4, 5, 6).transpose(rng.permutation(5))
        tensor = dlferry.from_dlpack(array)
        for _ in range(2):
            key = make_random_key(rng, array.shape)
            array, tensor = get_numpy_view(array, key), tensor[key]
        assert is_identical(tensor.numpy(), array)
        if array.size:
            first_dim = int(
                rng.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
            )
            expected, actual = array.reshape(first_dim, 1, -1), tensor.reshape(first_dim, 1, -1)
            assert is_identical(actual.numpy(), expected)
            is_view = get_address(expected) == get_address(array)
            assert (actual.data_ptr == tensor.data_ptr) == is_view
            observed_is_view.add(is_view)
    assert observed_is_view == {True, False}


@pytest.mark.parametrize("array", PACKED, ids=get_dtype_name)
def test_getitem_of_packed_tensor_requires_byte_aligned_start(array):
    tensor, bits = dlferry.as_tensor(array), get_bit_width(array.dtype)
    for key in KEYS:
        expected = get_numpy_view(array, key)
        bit_offset = (get_address(expected) - get_address(array)) * bits
        if bit_offset % 8 and expected.size:
            with pytest.raises(dlferry.Error, match=r"inside a byte: call \.numpy\(\)"):
                tensor[key]
            continue
        actual = tensor[key]
        assert is_identical(actual.numpy(), expected), key
        assert is_identical(pickle.loads(pickle.dumps(actual)).numpy(), expected), key
        assert is_identical(dlferry.decode(dlferry.encode(actual)).numpy(), expected), key
        assert actual.data_ptr == tensor.data_ptr + bit_offset // 8 or not expected.size, key


def test_packed_view_that_shares_byte_is_read_only():
    tensor = dlferry.as_tensor(np.arange(6).astype(ml_dtypes.int4))
    assert [tensor[key].readonly for key in np.s_[2:4, 2:5, ::2]] == [False, True, True]


@pytest.mark.parametrize(
    ("key", "error_type", "message"),
    [
        (2, IndexError, "index 2 is out of range for axis 0 of size 2"),
        (np.s_[0, -4], IndexError, "index -4 is out of range for axis 1"),
        (2**80, IndexError, "out of range for axis 0"),
        (np.s_[0, 0, 0], IndexError, "too many indices: the tensor has rank 2, got 3"),
        (np.s_[..., ...], IndexError, "one ellipsis"),
        ((None,) * 63, ValueError, "64"),
        *[
            (key, TypeError, r"call \.numpy\(\) first")
            for key in ([0], True, np.True_, 1.0, "a", np.array([1]), torch.tensor([1]))
        ],
    ],
)
def test_getitem_rejects_invalid_key(key, error_type, message):
    with pytest.raises(error_type, match=message) as raised:
        dlferry.from_dlpack(np.zeros((2, 3)))[key]
    assert isinstance(raised.value, dlferry.Error)


def test_view_shares_producer_memory():
    producer = Producer()
    view = dlferry.from_dlpack(producer)[2:][::3]
    view.numpy()[:] = -1
    assert producer.values.tolist() == [0, 1, -1, 3, 4, -1, 6, 7]


def test_view_retains_producer_until_dropped():
    producer = Producer()
    view = dlferry.from_dlpack(producer)[2:][::3]
    gc.collect()
    assert producer.deleted == 0
    del view
    assert producer.deleted == 1


def test_view_of_read_only_tensor_is_read_only():
    assert dlferry.as_tensor(b"abcd")[1:].reshape(3, 1).readonly


def test_encode_rejects_partial_view_of_device_tensor():
    tensor = dlferry.from_dlpack(Producer(data=0x1000, device_type=2))
    view = tensor[2:4]
    assert (view.data_ptr, view.shape, view.device) == (0x1008, (2,), "cuda:0")
    with pytest.raises(BufferError, match="a view of data on cuda:0 cannot be copied"):
        dlferry.encode(view)
    assert dlferry.decode(dlferry.encode(tensor[:])).tolist() == list(range(8))


def test_reshape_accepts_sequence_or_separate_dims():
    array = np.arange(6).reshape(2, 3)
    tensor = dlferry.from_dlpack(array)
    assert tensor.reshape([3, 2]).shape == tensor.reshape(-1, 2).shape == (3, 2)
    assert tensor[0, 1].reshape(1).reshape(()).item() == 1


def test_reshape_honors_copy():
    array = np.arange(6).reshape(2, 3)
    tensor = dlferry.from_dlpack(array)
    assert tensor.reshape(6, copy=True).data_ptr != tensor.data_ptr
    with pytest.raises(BufferError, match="a copy is needed"):
        dlferry.from_dlpack(array.T).reshape(6, copy=False)


def test_reshape_rejects_incompatible_shape():
    tensor = dlferry.from_dlpack(np.arange(6).reshape(2, 3))
    for shape in [(4,), (-1, 4), (-1, -1), (-2, -3), (0, -1), (2**62, 2**62, -1)]:
        with pytest.raises(ValueError):
            tensor.reshape(shape)


@pytest.mark.parametrize("code", DTYPE_CODES)
def test_size_counts_elements(code):
    array = make_sample_array(code, (2, 4))
    tensor = dlferry.as_tensor(array)
    assert (tensor.ndim, tensor.size) == (2, 8)


@pytest.mark.parametrize("code", DTYPE_CODES)
def test_tolist_matches_numpy(code):
    array = make_sample_array(code, (2, 4))
    tensor = dlferry.as_tensor(array)
    # Comparing `repr` strings makes NaN equal to NaN.
    assert repr(tensor.tolist()) == repr(array.tolist())


@pytest.mark.parametrize("code", DTYPE_CODES)
def test_item_matches_numpy(code):
    array = make_sample_array(code, (2, 4))
    assert repr(dlferry.as_tensor(array[1:, 3:]).item()) == repr(array[1:, 3:].item())


@pytest.mark.parametrize("code", DTYPE_CODES)
def test_item_rejects_multiple_elements(code):
    array = make_sample_array(code, (2, 4))
    tensor = dlferry.as_tensor(array)
    with pytest.raises(ValueError, match="one element, got 8"):
        tensor.item()


def test_tensor_iterates_over_rows():
    tensor = dlferry.from_dlpack(np.array([[1.5, 2], [3, 4]]))
    assert len(tensor) == 2 and [row.tolist() for row in tensor] == [[1.5, 2], [3, 4]]
    assert [row[0].item() for row in reversed(tensor)] == [3, 1.5]
    assert torch.tensor(list(tensor[0]), dtype=torch.float32).tolist() == [1.5, 2]
    assert 3 in tensor and 5 not in tensor and f"{tensor[0, 0]:.2f}" == "1.50"


def test_iteration_yields_views_that_outlive_parent():
    producer = Producer(shape=(2, 4))
    elements = [element for row in dlferry.from_dlpack(producer) for element in row]
    start = get_address(producer.values)
    assert [element.data_ptr for element in elements[:6]] == list(range(start, start + 24, 4))
    assert elements[7].item() == 7 and not elements[7].readonly and producer.deleted == 0
    del elements
    assert producer.deleted == 1


def test_iteration_rejects_row_inside_byte():
    rows = iter(dlferry.as_tensor(np.ones((2, 3), ml_dtypes.int4)))
    assert next(rows).tolist() == [1, 1, 1]
    with pytest.raises(dlferry.Error, match="byte boundary"):
        next(rows)


def test_item_matches_numpy_for_every_dtype():
    for array in NUMERIC_ARRAYS:
        for element in array[0, 0, :, None]:
            tensor = dlferry.as_tensor(element)
            assert (repr(tensor.item()), bool(tensor)) == (repr(element.item()), bool(element))


def test_permute_matches_numpy():
    for array in ADDRESSABLE[:3] + PACKED[:1]:
        tensor = dlferry.as_tensor(array)
        for view, expected in [
            (tensor.permute(2, 0, 1), array.transpose(2, 0, 1)),
            (tensor.permute([-2, np.int8(0), -1]), array.transpose(1, 0, 2)),
            (tensor.T, array.T),
            (tensor[0, 0, 0].permute().T, array[0, 0, 0, ...]),
        ]:
            assert view.data_ptr == tensor.data_ptr and is_identical(view.numpy(), expected)


def test_permute_rejects_invalid_axes():
    tensor = dlferry.from_dlpack(np.ones((2, 3)))
    for axes in [(), (0,), (0, 0), (1, -1), (0, 2), (0, -3), (0, 1, 2)]:
        with pytest.raises(ValueError, match=r"permutation|out of range"):
            tensor.permute(*axes)
    with pytest.raises(TypeError, match="axes must be ints"):
        tensor.permute(1.0, 0)


def test_sequence_protocol_rejects_rank_0():
    tensor = dlferry.from_dlpack(np.array([[1.5, 2], [3, 4]]))
    for function in len, iter:
        with pytest.raises(TypeError, match="rank 0"):
            function(tensor[0, 0])


def test_arithmetic_error_suggests_numpy():
    tensor = dlferry.from_dlpack(np.ones(2))
    pairs = [(tensor, 1), (2.0, tensor), (tensor, tensor), (tensor, [1]), (torch.ones(2), tensor)]
    calls = [
        (getattr(operator, name), pair)
        for name in ["add", "imul", "matmul", "lt"]
        for pair in pairs
    ]
    for function, arguments in [*calls, (abs, [tensor]), (operator.setitem, (tensor, 0, 1))]:
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            function(*arguments)


def test_arithmetic_with_numpy_array_delegates_to_numpy():
    tensor = dlferry.from_dlpack(np.ones(2))
    assert (np.ones(2) + tensor).tolist() == (tensor + np.ones(2)).tolist() == [2, 2]


def test_dtype_behaves_as_string():
    for array in NUMERIC_ARRAYS:
        dtype = dlferry.as_tensor(array).dtype
        assert isinstance(dtype, str) and {dtype: 1}[array.dtype.name] == 1
        assert type(pickle.loads(pickle.dumps(dtype))) is str


def test_dtype_equals_only_matching_types():
    for array in NUMERIC_ARRAYS:
        dtype = dlferry.as_tensor(array).dtype
        for other in NUMERIC_ARRAYS:
            for spelling in other.dtype, other.dtype.type, other.dtype.name:
                comparisons = dtype == spelling, spelling == dtype, dtype != spelling
                assert comparisons == (other is array, other is array, other is not array), spelling
    dtype = dlferry.from_dlpack(np.zeros(1)).dtype
    assert all(dtype == same_type for same_type in (torch.float64, float))
    assert all(dtype != other for other in (None, np.dtype(">f8"), torch.float32, object, 1))


def test_dtype_compares_temporary_objects_at_reused_addresses():
    dtype = dlferry.from_dlpack(np.zeros(1)).dtype
    for code in ["f8", "i8"] * 200:
        assert (dtype == np.dtype(code, copy=True)) == (code == "f8")
    assert dtype != ["unhashable"]
