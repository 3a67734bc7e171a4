"""Copies to, from and within a CUDA device without a session, on a GPU or on the mock driver."""

import ctypes as c

import dlferry
import gpu
import ml_dtypes
import mock_dlpack as mock
import numpy as np
import onnx
import pytest
import safetensors.numpy
from gpu import Array

OLD, NEW = [1, 2, 3, 4], [5, 6, 7, 8]
# Several staging buffers for each thread, and a partial last one.
LARGE_SIZE = (10 << 20) + 3


def make_random_array(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


def read_device_bytes(tensor):
    """Reads a contiguous tensor through the CUDA runtime, without dlferry."""
    data = np.empty(tensor.nbytes, np.uint8)
    gpu.call_cuda("cudaMemcpy", data.ctypes.data, tensor.data_ptr, data.nbytes, gpu.ANY_DIRECTION)
    return data.tobytes()


@pytest.mark.parametrize("size", [0, 5, LARGE_SIZE])
def test_to_device_round_trips(size):
    expected = make_random_array(size)
    tensor = dlferry.as_tensor(expected).to_device("cuda")
    assert (tensor.device, tensor.shape) == ("cuda:0", (size,))
    assert read_device_bytes(tensor) == expected.tobytes()
    assert tensor.to_device("cpu").numpy().tobytes() == expected.tobytes()


def test_to_device_shares_tensor_that_is_on_the_device():
    x = Array(OLD)
    assert dlferry.from_dlpack(x).to_device("cuda:0").data_ptr == x.address


def test_to_device_copies_between_devices_after_pending_write():
    ordinal = gpu.get_last_device()
    x = Array(OLD)
    tensor = dlferry.from_dlpack(x)
    x.enqueue_write(NEW)
    copy = tensor[::-1].to_device(f"cuda:{ordinal}")
    assert (copy.device, copy.tolist()) == (f"cuda:{ordinal}", NEW[::-1])
    assert gpu.call_cuda_for_result("cudaGetDevice") == 0


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "cuda:99.*ordinal"), ("webgpu", "got webgpu:0")]
)
def test_to_device_rejects_unavailable_device(device, message):
    with pytest.raises(BufferError, match=message):
        dlferry.as_tensor(np.float32(OLD)).to_device(device)


def test_dlpack_export_uploads_to_dl_device():
    capsule = dlferry.as_tensor(np.float32(NEW)).__dlpack__(dl_device=(2, 0), max_version=(1, 0))
    exported = mock.peek_capsule(capsule).tensor
    assert (
        exported.device_type == 2 and gpu.read_floats(exported.data, 4, gpu.create_stream()) == NEW
    )


def test_device_copy_is_not_freed_while_a_stream_reads_it():
    tensor, consumer = dlferry.as_tensor(np.float32(NEW)).to_device("cuda"), Array(OLD)
    consumer.enqueue_copy(tensor.data_ptr)
    del tensor
    dlferry.as_tensor(np.float32(OLD)).to_device("cuda")
    assert gpu.read_floats(consumer.address, 4, consumer.stream) == NEW


VIEWS = [np.s_[:, -1], np.s_[::-1, 1:, ::2], np.s_[..., 1:], np.s_[..., 3], np.s_[1:, :, ::-1]]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, np.complex128])
@pytest.mark.parametrize("index", VIEWS, ids=str)
def test_strided_copies_match_numpy(dtype, index):
    base = make_random_array((5, 6, 32), dtype)
    view, expected = dlferry.as_tensor(base).to_device("cuda")[index], base[index].tobytes()
    with gpu.without_copies_to_host():
        contiguous = view.contiguous()
    assert contiguous.device == "cuda:0" and read_device_bytes(contiguous) == expected
    assert view.to_host().numpy().tobytes() == expected


def test_to_host_of_large_view_matches_numpy():
    base = make_random_array((1501, 2048))
    view = dlferry.as_tensor(base).to_device("cuda")[::-1, 4:]
    np.testing.assert_array_equal(view.to_host(), base[::-1, 4:])


def test_strided_copies_of_packed_elements_match_numpy():
    base = (make_random_array((4, 8), np.int8) % 8).astype(ml_dtypes.int4)
    view = dlferry.as_tensor(base).to_device("cuda")[:, ::2]
    assert view.tolist() == view.contiguous().tolist() == base[:, ::2].tolist()


def test_device_copy_waits_for_pending_write():
    x = Array(OLD)
    tensor = dlferry.from_dlpack(x)
    x.enqueue_write(NEW)
    copy = dlferry.from_dlpack(tensor, copy=True)
    assert (
        copy.data_ptr != x.address and gpu.read_floats(copy.data_ptr, 4, gpu.create_stream()) == NEW
    )


def test_copy_of_managed_memory_is_readable_on_the_host():
    attach_global, managed_type = 1, 13
    address = gpu.call_cuda_for_result("cudaMallocManaged", 16, attach_global)
    (c.c_float * 4).from_address(address)[:] = NEW
    producer = mock.Producer((4,), data=address, device_type=managed_type, code=2)
    copy = dlferry.from_dlpack(producer.make_capsule())[::2].contiguous()
    assert np.from_dlpack(copy).tolist() == NEW[::2]


WEIGHTS = {
    "large": make_random_array(LARGE_SIZE, np.float16),
    "odd": make_random_array(3, np.uint8),
    "matrix": make_random_array((300, 70), np.int64),
    "empty": make_random_array((0, 2)),
}


def write_onnx_weights(path):
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initializers)), path)


WRITERS = {
    "w.safetensors": lambda path: safetensors.numpy.save_file(WEIGHTS, path),
    "w.npz": lambda path: np.savez(path, **WEIGHTS),
    "w.onnx": write_onnx_weights,
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_load_weights_reads_to_device(tmp_path, file_name):
    WRITERS[file_name](tmp_path / file_name)
    weights = dlferry.load_weights(tmp_path / file_name, device="cuda")
    for name, expected in WEIGHTS.items():
        tensor = weights[name]
        assert (tensor.device, tensor.shape) == ("cuda:0", expected.shape)
        assert tensor.dtype == expected.dtype and read_device_bytes(tensor) == expected.tobytes()


def test_load_weights_to_device_rejects_truncated_file(tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file(WEIGHTS, path)
    weights = dlferry.load_weights(path, device="cuda")
    path.write_bytes(b"")
    with pytest.raises(dlferry.Error, match=r'"large".*w\.safetensors'):
        weights["large"]


def test_load_weights_casts_before_copying_to_device(tmp_path):
    array, path = np.array([0.1, 2, -3], np.float32), tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"w": array, "huge": array * 1e6}, path)
    weights = dlferry.load_weights(path, dtype="float16", device="cuda")
    assert (weights["w"].device, weights["w"].dtype) == ("cuda:0", "float16")
    assert read_device_bytes(weights["w"]) == array.astype(np.float16).tobytes()
    with pytest.raises(ValueError, match='tensor "huge"'):
        weights["huge"]


def test_save_weights_streams_from_device(tmp_path):
    pairs = ((name, dlferry.as_tensor(array).to_device("cuda")) for name, array in WEIGHTS.items())
    dlferry.save_weights(pairs, tmp_path / "w.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors"), WEIGHTS)


def test_save_weights_reads_from_device(tmp_path):
    weights = {name: dlferry.as_tensor(array).to_device("cuda") for name, array in WEIGHTS.items()}
    dlferry.save_weights(weights, tmp_path / "w.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors"), WEIGHTS)


class InterfaceOnlyArray:
    def __init__(self, array, **entries):
        self.array = array
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": array.shape,
            "typestr": "<f4",
            "data": (array.address, False),
            **entries,
        }


def test_as_tensor_imports_cuda_array_interface_on_its_device():
    x = Array(OLD, gpu.get_last_device())
    tensor = dlferry.as_tensor(InterfaceOnlyArray(x, shape=(2,), strides=(8,)))
    assert (tensor.device, tensor.data_ptr) == (f"cuda:{x.device}", x.address)
    assert tensor.tolist() == OLD[::2]


def test_cuda_array_interface_import_synchronizes_pending_write_on_export():
    x, stream = Array(OLD), gpu.create_stream()
    tensor = dlferry.as_tensor(InterfaceOnlyArray(x))
    x.enqueue_write(NEW)
    tensor.__dlpack__(stream=stream, max_version=(1, 0))
    assert gpu.read_floats(x.address, 4, stream) == NEW


def test_cuda_array_interface_describes_view_after_pending_write():
    x = Array(OLD)
    view = dlferry.from_dlpack(x)[1::2]
    x.enqueue_write(NEW)
    assert view.__cuda_array_interface__ == {
        "version": 3,
        "shape": (2,),
        "strides": (8,),
        "typestr": "<f4",
        "data": (x.address + 4, False),
        "stream": None,
    }
    assert gpu.read_floats(x.address, 4, gpu.create_stream()) == NEW


def test_host_tensor_has_no_cuda_array_interface():
    assert not hasattr(dlferry.as_tensor(np.float32(OLD)), "__cuda_array_interface__")


def test_exchange_api_export_orders_default_stream():
    # `managed_tensor_from_py_object_no_sync` is the fourth word of `DLPackExchangeAPI`.
    get_pointer = c.PYFUNCTYPE(c.POINTER(c.c_void_p), c.py_object, c.c_char_p)(
        ("PyCapsule_GetPointer", c.pythonapi)
    )
    table = get_pointer(dlferry.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    export = c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)(table[3])
    x, managed = Array(OLD), c.c_void_p()
    tensor = dlferry.from_dlpack(x)
    x.enqueue_write(NEW)
    assert export(tensor, c.addressof(managed)) == 0
    assert gpu.read_floats(mock.Versioned.from_address(managed.value).tensor.data, 4) == NEW
