"""A minimal array library on the pip-installed CUDA runtime, either NVIDIA's or the mock."""

import ctypes as c
from contextlib import contextmanager
from pathlib import Path

import mock_dlpack as mock
import numpy as np
import nvidia

[LIBRARY] = [path for root in nvidia.__path__ for path in Path(root).glob("*/lib/libcudart.so.13")]
RUNTIME = c.CDLL(str(LIBRARY))
IS_MOCK = hasattr(RUNTIME, "mock_set_available")
DEFAULT_STREAM, NON_BLOCKING, ANY_DIRECTION = 1, 1, 4
# The mock defers work until it is synchronized, whereas a real GPU needs an explicit delay.
DELAY_IN_MICROSECONDS = 0 if IS_MOCK else 1_000_000


def call_cuda(function, *arguments):
    """Calls a CUDA runtime function, passing each int as a pointer-sized value."""
    c_arguments = [
        c.c_void_p(argument) if isinstance(argument, int) else argument for argument in arguments
    ]
    status = getattr(RUNTIME, function)(*c_arguments)
    assert status == 0, f"{function} returned status {status}"


def call_cuda_for_result(function, *arguments):
    result = c.c_void_p()
    call_cuda(function, c.byref(result), *arguments)
    return result.value or 0


def get_last_device():
    return call_cuda_for_result("cudaGetDeviceCount") - 1


@contextmanager
def on_device(index):
    previous = call_cuda_for_result("cudaGetDevice")
    call_cuda("cudaSetDevice", index)
    yield
    call_cuda("cudaSetDevice", previous)


def create_stream():
    return call_cuda_for_result("cudaStreamCreateWithFlags", NON_BLOCKING)


def is_busy(stream):
    return RUNTIME.cudaStreamQuery(c.c_void_p(stream)) != 0


def get_mock_counter(name):
    """Returns a statistic of the mock driver. On a GPU it is always 0."""
    if not IS_MOCK:
        return 0
    function = getattr(RUNTIME, f"mock_get_{name}")
    function.restype = c.c_size_t
    return function()


@contextmanager
def without_copies_to_host():
    previous = get_mock_counter("downloaded_bytes")
    yield
    assert get_mock_counter("downloaded_bytes") == previous


def read_floats(address, count, stream=DEFAULT_STREAM):
    """Returns `count` floats at a device `address`, read in order on `stream`."""
    values = np.empty(count, np.float32)
    call_cuda("cudaMemcpyAsync", values.ctypes.data, address, values.nbytes, ANY_DIRECTION, stream)
    call_cuda("cudaStreamSynchronize", stream)
    return values.tolist()


class Array:
    """A float32 device array with its own stream.

    Like a PyTorch tensor, it synchronizes only if `__dlpack__` receives a stream. Like older
    libraries, it cannot copy.
    """

    def __init__(self, values, device=0):
        values = np.array(values, np.float32)
        self.shape, self.device, self.requested_streams = values.shape, device, []
        with on_device(device):
            self.address, self.stream = (
                call_cuda_for_result("cudaMalloc", values.nbytes),
                create_stream(),
            )
            call_cuda("cudaMemcpy", self.address, values.ctypes.data, values.nbytes, ANY_DIRECTION)
            call_cuda("cudaStreamSynchronize", DEFAULT_STREAM)
        self.nbytes = values.nbytes

    def enqueue_write(self, values):
        """Queues a write that is still pending when this returns."""
        self.enqueue_copy(Array(values, self.device).address)
        return self

    def enqueue_copy(self, source):
        with on_device(self.device):
            call_cuda("cudaLaunchHostFunc", self.stream, c.CDLL(None).usleep, DELAY_IN_MICROSECONDS)
            call_cuda(
                "cudaMemcpyAsync", self.address, source, self.nbytes, ANY_DIRECTION, self.stream
            )
        assert is_busy(self.stream)

    def __dlpack_device__(self):
        return (2, self.device)

    def __dlpack__(self, *, stream=-1, max_version=None, dl_device=None, copy=None):
        if copy or dl_device not in (None, (2, self.device)):
            raise BufferError("this library cannot copy")
        self.requested_streams.append(stream)
        if stream != -1:
            with on_device(self.device):
                event = call_cuda_for_result("cudaEventCreate")
                call_cuda("cudaEventRecord", event, self.stream)
                call_cuda("cudaStreamWaitEvent", stream or DEFAULT_STREAM, event, 0)
        fields = {"data": self.address, "device_type": 2, "device_id": self.device, "code": 2}
        return mock.Producer(self.shape, **fields).make_capsule()
