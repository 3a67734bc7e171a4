"""Tests the C library on the CUDA provider, in a process without the Python package."""

import ctypes as c
import os

import gpu
import mock_dlpack as mock
import numpy as np
import onnx.parser
import pytest
from gpu import Array

LIBRARY = c.CDLL(os.environ["DLFERRY_C_LIBRARY"])
LIBRARY.dlferry_last_error.restype = LIBRARY.dlferry_runtime_path.restype = c.c_char_p
LIBRARY.dlferry_session_options_new.restype = LIBRARY.dlferry_run_options_new.restype = c.c_void_p
MODEL, PASS_THROUGH = (
    onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> '
        f"g (float[4] x) => ({outputs}) {{ y = Identity(x) }}"
    ).SerializeToString()
    for outputs in ["float[4] y", "float[4] x, float[4] y"]
)
COPY_IF_NEEDED, NEVER_COPY = 0, 1


def call_dlferry(function, *arguments):
    c_arguments = [
        c.c_void_p(argument) if isinstance(argument, int) else argument for argument in arguments
    ]
    assert getattr(LIBRARY, f"dlferry_{function}")(*c_arguments) == 0, LIBRARY.dlferry_last_error()


def call_dlferry_for_result(function, *arguments):
    result = c.c_void_p()
    call_dlferry(function, *arguments, c.byref(result))
    return result.value


def make_c_array(c_type, value):
    return (c_type * 1)(value)


@pytest.mark.parametrize("has_stream", [False, True])
def test_device_outputs_feed_next_run(has_stream):
    x, other = Array([1, 2, 3, 4]), Array([0] * 4)
    session_options, options = (
        LIBRARY.dlferry_session_options_new(),
        LIBRARY.dlferry_run_options_new(),
    )
    key, value = (
        make_c_array(c.c_char_p, b"user_compute_stream"),
        make_c_array(c.c_char_p, b"%d" % x.stream),
    )
    call_dlferry(
        "session_options_provider_with", session_options, b"cuda", key, value, int(has_stream)
    )
    session = call_dlferry_for_result("session_from_bytes", MODEL, len(MODEL), session_options)
    call_dlferry("run_options_output_device", options, b"cuda:0")
    tensor = call_dlferry_for_result(
        "tensor_wrap", x.address, 16, b"float32", make_c_array(c.c_int64, 4), 1, b"cuda:0"
    )

    x.enqueue_write([5, 6, 7, 8])
    with gpu.without_copies_to_host():
        for _ in range(2):
            other.enqueue_write([1] * 4)
            inputs, outputs = make_c_array(c.c_void_p, tensor), make_c_array(c.c_void_p, None)
            call_dlferry(
                "session_run_with", session, None, inputs, 1, None, outputs, 1, NEVER_COPY, options
            )
            LIBRARY.dlferry_tensor_free(c.c_void_p(tensor))
            tensor = outputs[0]
    assert gpu.is_busy(other.stream) == has_stream
    assert mock.Versioned.from_address(tensor).tensor.device_type == 2
    copy = mock.Versioned.from_address(call_dlferry_for_result("tensor_to_host", tensor)).tensor
    assert list((c.c_float * 4).from_address(copy.data)) == [5, 6, 7, 8]


def test_session_run_with_copies_pass_through_output_on_device(tmp_path):
    x = Array([1, 2, 3, 4]).enqueue_write([5, 6, 7, 8])
    session_options, options = (
        LIBRARY.dlferry_session_options_new(),
        LIBRARY.dlferry_run_options_new(),
    )
    call_dlferry("session_options_provider", session_options, b"cuda")
    session = call_dlferry_for_result(
        "session_from_bytes", PASS_THROUGH, len(PASS_THROUGH), session_options
    )
    call_dlferry("run_options_output_device", options, b"cuda:0")
    tensor = call_dlferry_for_result(
        "tensor_wrap", x.address, 16, b"float32", make_c_array(c.c_int64, 4), 1, b"cuda:0"
    )
    inputs, outputs = make_c_array(c.c_void_p, tensor), (c.c_void_p * 2)()
    with gpu.without_copies_to_host():
        call_dlferry(
            "session_run_with", session, None, inputs, 1, None, outputs, 2, COPY_IF_NEEDED, options
        )
    y = mock.Versioned.from_address(outputs[0]).tensor
    assert y.device_type == 2 and y.data != x.address
    call_dlferry("save_tensor", outputs[0], bytes(tmp_path / "y.npy"), None)
    assert np.load(tmp_path / "y.npy").tolist() == [5, 6, 7, 8]


def test_tensor_to_device_uploads_host_tensor():
    values = np.float32([1, 2, 3, 4])
    tensor = call_dlferry_for_result(
        "tensor_wrap", values.ctypes.data, 16, b"float32", make_c_array(c.c_int64, 4), 1, None
    )
    copy = mock.Versioned.from_address(
        call_dlferry_for_result("tensor_to_device", tensor, b"cuda:0")
    ).tensor
    assert copy.device_type == 2 and gpu.read_floats(copy.data, 4) == [1, 2, 3, 4]


def test_weights_get_on_device_reads_file_to_device(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.float32([1, 2, 3, 4]))
    weights = call_dlferry_for_result("weights_open", bytes(tmp_path / "w.npz"))
    tensor = mock.Versioned.from_address(
        call_dlferry_for_result("weights_get_on_device", weights, b"w", b"cuda")
    ).tensor
    assert tensor.device_type == 2 and gpu.read_floats(tensor.data, 4) == [1, 2, 3, 4]


def wrap_floats(address, device=b"cuda:0"):
    return call_dlferry_for_result(
        "tensor_wrap", address, 16, b"float32", make_c_array(c.c_int64, 4), 1, device
    )


def load_cuda_session(model, stream=0):
    session_options = LIBRARY.dlferry_session_options_new()
    key, value = (
        make_c_array(c.c_char_p, b"user_compute_stream"),
        make_c_array(c.c_char_p, b"%d" % stream),
    )
    call_dlferry("session_options_provider_with", session_options, b"cuda", key, value, 1)
    return call_dlferry_for_result("session_from_bytes", model, len(model), session_options)


def run_session(session, x, options):
    inputs, outputs = make_c_array(c.c_void_p, x), make_c_array(c.c_void_p, None)
    call_dlferry(
        "session_run_with", session, None, inputs, 1, None, outputs, 1, COPY_IF_NEEDED, options
    )
    return outputs[0]


def test_run_on_callers_stream_reads_in_place_buffer_after_default_stream():
    session, x, buffer = (
        load_cuda_session(MODEL, gpu.create_stream()),
        Array([5] * 4),
        Array([0] * 4),
    )
    options = LIBRARY.dlferry_run_options_new()
    call_dlferry("run_options_in_place", options, b"x", b"y")
    buffer.stream = gpu.DEFAULT_STREAM
    buffer.enqueue_copy(x.address)
    run_session(session, wrap_floats(buffer.address), options)
    assert not gpu.is_busy(gpu.DEFAULT_STREAM)
    assert gpu.read_floats(buffer.address, 4) == [5] * 4


def create_ort_session():
    """Creates an `OrtSession` on the CUDA provider through ONNX Runtime's own C API."""
    # This loads the CUDA libraries that pip installed.
    load_cuda_session(MODEL)
    runtime = c.CDLL(LIBRARY.dlferry_runtime_path().decode())
    runtime.OrtGetApiBase.restype = c.POINTER(c.CFUNCTYPE(c.POINTER(c.c_void_p), c.c_uint32))
    api = runtime.OrtGetApiBase()[0](1)

    def create_object(function_index, *arguments):
        result = c.c_void_p()
        function = c.CFUNCTYPE(c.c_void_p, *[c.c_void_p] * (len(arguments) + 1))
        assert function(api[function_index])(*arguments, c.byref(result)) is None
        return result

    create_env, create_session_from_array, create_session_options, log_errors = 3, 8, 10, 3
    env, options = (
        create_object(create_env, log_errors, b"test"),
        create_object(create_session_options),
    )
    assert runtime.OrtSessionOptionsAppendExecutionProvider_CUDA(options, 0) == 0
    return create_object(create_session_from_array, env, MODEL, len(MODEL), options)


@pytest.mark.parametrize("is_borrowed_again", [False, True])
def test_session_borrow_does_not_reuse_dropped_output_that_a_stream_reads(is_borrowed_again):
    ort_session, consumer = create_ort_session(), Array([0] * 4)
    session, options = (
        call_dlferry_for_result("session_borrow", ort_session),
        LIBRARY.dlferry_run_options_new(),
    )
    call_dlferry("run_options_output_device", options, b"cuda:0")
    # The inputs are on the host, because a run would synchronize the device of a device input.
    first, second = np.float32([1] * 4), np.float32([2] * 4)
    y = run_session(session, wrap_floats(first.ctypes.data, b"cpu"), options)
    consumer.enqueue_copy(mock.Versioned.from_address(y).tensor.data)
    LIBRARY.dlferry_tensor_free(c.c_void_p(y))
    if is_borrowed_again:
        LIBRARY.dlferry_session_free(c.c_void_p(session))
        session = call_dlferry_for_result("session_borrow", ort_session)
    run_session(session, wrap_floats(second.ctypes.data, b"cpu"), options)
    assert gpu.read_floats(consumer.address, 4, consumer.stream) == [1] * 4


def test_from_ort_value_releases_value_after_pending_read():
    x, consumer = Array([1] * 4), Array([0] * 4)
    tensor = call_dlferry_for_result(
        "from_ort_value", call_dlferry_for_result("to_ort_value", wrap_floats(x.address))
    )
    consumer.enqueue_copy(x.address)
    LIBRARY.dlferry_tensor_free(c.c_void_p(tensor))
    assert not gpu.is_busy(consumer.stream)
