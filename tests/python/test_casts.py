"""Tests `Tensor.astype`, with NumPy and ml_dtypes as the oracles."""

import dlferry
import ml_dtypes
import numpy as np
import pytest
import torch
from mock_dlpack import Producer
from tensors import is_identical

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [f"{sign}int{bits}" for bits in (2, 4, 8, 16, 32, 64) for sign in ("", "u")]
SMALL_FLOATS = [name for name in dir(ml_dtypes) if name.startswith("float")]
# DLPack has no code for this dtype.
SMALL_FLOATS = [name for name in SMALL_FLOATS if name != "float8_e5m3fnu"]
NARROW_FLOATS = [*SMALL_FLOATS, "float16", "bfloat16"]
COMPONENTS = {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
}
DTYPES = ["bool", *INTEGERS, *NARROW_FLOATS, "float32", "float64", *COMPONENTS]


def get_bit_count(name):
    return (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(name).bits


def make_every_value(name):
    return np.arange(2 ** get_bit_count(name)).astype(f"u{np.dtype(name).itemsize}").view(name)


def make_ties(name, dtype):
    """Return the midpoints between the values of `name`, and their neighbors in `dtype`."""
    values = make_every_value(name).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    values = np.concatenate([[0], values, [2 * values[-1] - values[-2]]])
    ties = ((values[1:] + values[:-1]) / 2).astype(dtype)
    return np.concatenate([ties, -ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


def make_source(name):
    """Return every value of a dtype of at most 16 bits, and edge cases of any other dtype."""
    if name == "bool":
        return np.array([False, True])
    if name in COMPONENTS:
        parts = np.resize(make_source("float64")[::5].astype(COMPONENTS[name]), 1000)
        parts[:6] = [0, 1, -0.0, -0.0, 0, np.nan]
        return parts.view(name)
    if get_bit_count(name) <= 16:
        return make_every_value(name)
    random_bits = np.random.default_rng(0).integers(0, 2**64, 500, np.uint64)
    if name in INTEGERS:
        # Rounding these to float64 first would produce a different float32.
        near_ties = [2**62 + 2**38 + 1, 2**63 + 2**39 + 1, 2**24 + 2**16 + 1]
        edges = [2**bits + offset for bits in range(64) for offset in (-1, 0, 1)]
        values = np.concatenate([np.array(edges + near_ties, np.uint64), random_bits])
        return np.concatenate([values, -values]).astype(name)
    powers = 2.0 ** np.arange(-160, 130)
    values = np.concatenate([[0, np.inf, np.nan], powers, powers * 1.5, powers - 1, powers - 0.5])
    return np.concatenate([values.astype(name), -values.astype(name), random_bits.view(name)])


def round_to_odd(array):
    """Return `array` as float32 values that round to a narrower float as the originals do."""
    nearest = array.astype(np.float32)
    # Python compares integers with floats exactly.
    exact, rounded = abs(array.astype(object)), abs(nearest.astype(object))
    bits = nearest.view(np.uint32) - (rounded > exact)
    return (bits | (rounded > exact) | (rounded < exact)).view(np.float32)


def correct_old_ml_dtypes(array, name):
    """Return an input for which ml_dtypes 0.6 gives the result of 0.7, which rounds correctly."""
    if name == "bcomplex32" and array.dtype == np.complex128:
        return round_to_odd(array.view(np.float64)).view(np.complex64)
    if name == "bcomplex32" and array.dtype.kind == "c":
        return array
    if name in [*SMALL_FLOATS, "bfloat16", "bcomplex32"]:
        array = round_to_odd(array.real) if array.itemsize >= 4 else array
    if name == "float8_e8m0fnu":
        array = array.astype(np.float32)
        array[(array > 2.0**-127) & (array < 1.5 * 2.0**-127)] = 2.0**-127
    return array


def compute_expected(array, name):
    if array.dtype.name in ("complex32", "bcomplex32"):
        # ml_dtypes drops the imaginary part in a cast to bool, and between these two.
        array = array.astype(np.complex64)
    if ml_dtypes.__version__.startswith("0.6."):
        array = correct_old_ml_dtypes(array, name)
    if np.can_cast(array.dtype, name, "unsafe"):
        return array.astype(name)
    # ml_dtypes lacks the casts between some of its own dtypes.
    return array.astype(np.int8 if array.dtype.name in INTEGERS else np.float32).astype(name)


def assert_cast_matches(array, name):
    actual, expected = dlferry.as_tensor(array).astype(name).numpy(), compute_expected(array, name)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if name in COMPONENTS:
        actual, expected = actual.view(COMPONENTS[name]), expected.view(COMPONENTS[name])
        array = array.repeat(2)
    bits = f"u{actual.itemsize}"
    is_equal = actual.view(bits) == expected.view(bits)
    if name not in INTEGERS:
        is_equal |= np.isnan(actual.astype(np.float64)) & np.isnan(expected.astype(np.float64))
    elif array.dtype.name not in INTEGERS:
        # NumPy's result depends on the processor if a float is out of range.
        values, limits = array.astype(np.complex128).real, ml_dtypes.iinfo(name)
        is_equal |= ~((values > limits.min - 1) & (values < float(limits.max + 1)))
    index = np.argmin(is_equal)
    assert is_equal.all(), f"{array[index]!r} to {name}: {actual[index]} != {expected[index]}"


@pytest.mark.parametrize("source", DTYPES)
def test_astype_matches_numpy_for_every_pair(source):
    array = make_source(source)
    for name in DTYPES:
        assert_cast_matches(array, name)


@pytest.mark.parametrize("name", NARROW_FLOATS)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_astype_rounds_at_every_tie(source, name):
    assert_cast_matches(make_ties(name, source), name)


def test_astype_returns_same_integer_for_out_of_range_float_on_every_platform():
    tensor = dlferry.as_tensor(np.array([300.5, -1.5, np.nan, np.inf, -1e30], np.float32))
    assert tensor.astype("uint8").tolist() == [44, 255, 0, 0, 0]
    assert tensor.astype("int32").tolist() == [300, -1, *[-(2**31)] * 3]


def test_astype_reads_any_nonzero_bool_as_one():
    tensor = dlferry.as_tensor(np.array([0, 2, 255], np.uint8).view(bool))
    assert tensor.astype("float32").tolist() == [0, 1, 1]


@pytest.mark.parametrize("source", [">f4", "float16", "int4", "float6_e2m3fn", "complex64"])
def test_astype_accepts_any_layout(source):
    array = (np.arange(96).reshape(4, 3, 8) % 7).astype(source)
    tensor = dlferry.as_tensor(array)
    for key in np.s_[:, ::2], np.s_[::-1, 1, ::4], np.s_[0, 0, 4, ...], np.s_[:0], np.s_[0, 0, :3]:
        for name in "bfloat16", "uint4":
            expected = array[key].T.astype(np.complex64).real.astype(name)
            assert is_identical(tensor[key].T.astype(name).numpy(), expected), key


def test_astype_matches_numpy_across_threads():
    assert_cast_matches(np.random.default_rng(0).random((1 << 20) + 3, np.float32), "bfloat16")


def test_astype_copies_unchanged_dtype():
    array = np.ones(3, np.float32)
    array.flags.writeable = False
    result = dlferry.as_tensor(array).astype("float32")
    assert result.data_ptr != array.ctypes.data and not result.readonly


def test_astype_accepts_dtype_objects():
    tensor = dlferry.as_tensor(np.ones(3, np.float32))
    for dtype in "BFLOAT16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), torch.bfloat16:
        assert tensor.astype(dtype).dtype == "bfloat16"
    assert tensor.astype(float).dtype == "float64"


@pytest.mark.parametrize("dtype", ["f2", None, 1, np.dtype(">f4"), object, np.str_])
def test_astype_rejects_invalid_dtype(dtype):
    with pytest.raises(TypeError, match="dtype"):
        dlferry.as_tensor(np.ones(3)).astype(dtype)


def test_astype_rejects_device_tensor():
    with pytest.raises(BufferError, match="cuda"):
        dlferry.from_dlpack(Producer(data=0x1000, device_type=2)).astype("float32")


def test_astype_rejects_vector_dtype():
    with pytest.raises(TypeError, match="cannot cast int32_x2"):
        dlferry.from_dlpack(Producer(shape=(4,), lanes=2)).astype("float32")


@pytest.mark.parametrize("name", [*SMALL_FLOATS, "bfloat16"])
def test_ml_dtypes_array_round_trips_after_its_type_number_is_cached(name):
    array = make_every_value(name).reshape(4, -1)
    for is_writable in (True, True, False):
        array.setflags(write=is_writable)
        tensor = dlferry.as_tensor(array)
        assert tensor.dtype == name
        assert is_identical(tensor.numpy(), array)
        assert is_identical(tensor.T.numpy(), array.T)
        if get_bit_count(name) >= 8:
            assert tensor.numpy().ctypes.data == array.ctypes.data
            assert tensor.numpy().flags.writeable == is_writable
