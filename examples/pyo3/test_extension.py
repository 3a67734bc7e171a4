"""Tests the extension with NumPy, PyTorch and JAX arrays, without dlferry's Python package."""

import subprocess
import sys

import jax.numpy as jnp
import ml_dtypes
import mock_dlpack as mock
import numpy as np
import pytest
import torch
from pyo3_example import convert_like, double_values, get_first_rows

VALUES = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.mark.parametrize(
    "x",
    [
        VALUES,
        VALUES.astype(">f4"),
        np.asfortranarray(VALUES),
        memoryview(VALUES),
        torch.tensor(VALUES, requires_grad=True),
        torch.tensor(-1j * VALUES).conj().imag,
        jnp.asarray(VALUES),
    ],
)
def test_extension_exchanges_arrays_with_every_library(x):
    result = double_values(x)
    assert (result.shape, result.dtype, result.device) == ((3, 2), "float32", "cpu")
    for import_array in [
        np.asarray,
        np.from_dlpack,
        torch.from_dlpack,
        torch.asarray,
        jnp.from_dlpack,
    ]:
        assert import_array(result).tolist() == (2 * VALUES).tolist()
    assert torch.from_dlpack(result).data_ptr() == np.asarray(result).ctypes.data
    assert "dlferry" not in sys.modules


def test_get_first_rows_returns_view_of_same_library():
    for x in [VALUES, VALUES.astype(ml_dtypes.bfloat16)]:
        rows = get_first_rows(x, 2)
        assert (rows.dtype, rows.shape, rows.ctypes.data) == (x.dtype, (2, 2), x.ctypes.data)
    x = torch.nn.Parameter(torch.tensor(VALUES, dtype=torch.bfloat16))
    assert get_first_rows(x, 2).data_ptr() == x.data_ptr()
    x = jnp.asarray(VALUES)
    assert (
        isinstance(get_first_rows(x, 2), type(x))
        and get_first_rows(x, 2).tolist() == x[:2].tolist()
    )
    assert get_first_rows(VALUES.astype(ml_dtypes.int4), 1).tolist() == [[0, 1]]


@pytest.mark.parametrize("example", [VALUES, torch.zeros(1), jnp.zeros(1)])
@pytest.mark.parametrize("x", [VALUES[::-1], VALUES[:, ::-1], VALUES[:, 1:], VALUES[::2], VALUES.T])
def test_convert_like_accepts_any_strides(x, example):
    result = convert_like(x, example)
    assert isinstance(result, type(example)) and result.tolist() == x.tolist()


def test_convert_like_does_not_copy_supported_strides():
    assert convert_like(VALUES[::2], torch.zeros(1)).data_ptr() == VALUES.ctypes.data
    assert convert_like(VALUES[::-1], VALUES).ctypes.data == VALUES[::-1].ctypes.data


def test_dlpack_requests_copy_of_negative_stride_on_device():
    producer = mock.Producer(data=0x1000, device_type=2, strides=[-1])
    convert_like(producer, object()).__dlpack__(max_version=(1, 0))
    assert any(call.get("copy") for call in producer.calls)


def test_producer_deleter_runs_once_after_last_view():
    producer = mock.Producer()
    rows = np.from_dlpack(get_first_rows(producer, 3))
    assert (rows.tolist(), producer.deleted) == ([0, 1, 2], 0)
    del rows
    assert producer.deleted == 1


def test_device_tensor_export_forwards_stream_to_producer():
    producer = mock.Producer(data=0x1000, device_type=2)
    exported = mock.peek_capsule(
        get_first_rows(producer, 3).__dlpack__(stream=7, max_version=(1, 0))
    )
    assert (exported.tensor.data, exported.tensor.device_type) == (0x1000, 2)
    assert [call["stream"] for call in producer.calls] == [None, 7]


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: double_values(VALUES.astype(np.int8)), TypeError, "float32.*int8"),
        (lambda: double_values(np.ma.masked_array(VALUES)), TypeError, "mask"),
        (lambda: double_values(np.array(["a"])), TypeError, "strings"),
        (lambda: double_values(object()), TypeError, "expected an array"),
        (lambda: double_values(torch.empty(2, device="meta")), BufferError, "Tensor"),
        (lambda: get_first_rows(VALUES, 4), ValueError, "axis 0"),
    ],
)
def test_errors_use_builtin_exception_types(call, error, pattern):
    with pytest.raises(error, match=pattern) as raised:
        call()
    assert type(raised.value) is error


def test_interpreter_exits_while_daemon_threads_call_producer():
    code = """if True:
        import threading, time, numpy as np
        from pyo3_example import double_values
        class SlowProducer:
            def __dlpack__(self, **arguments):
                time.sleep(0.001)
                return np.ones(4, "f4").__dlpack__(**arguments)
        def run_forever():
            while True:
                double_values(SlowProducer())
        for _ in range(3):
            threading.Thread(target=run_forever, daemon=True).start()
        time.sleep(0.1)
    """
    for _ in range(3):
        subprocess.run([sys.executable, "-c", code], check=True)
