"""Tests the DLPack protocol against a mock producer and consumer that record every call."""

import ctypes as c
import datetime
import pickle
import sys

import dlferry
import mock_dlpack as mock
import numpy as np
import onnx
import pytest
from common import create_negate_session, get_address, make_misaligned_array
from onnx import numpy_helper

V1 = {"max_version": (1, 3)}


@pytest.mark.parametrize(
    "producer_type", [mock.Producer, mock.LegacyProducer, mock.VersionedOnlyProducer]
)
@pytest.mark.parametrize("copy", [None, False])
def test_from_dlpack_shares_memory_of_every_producer_version(producer_type, copy):
    producer = producer_type()
    tensor = dlferry.from_dlpack(producer, copy=copy)
    assert (tensor.data_ptr, tensor.numpy().tolist()) == (get_address(producer.values), [*range(8)])


@pytest.mark.parametrize(
    "producer_type", [mock.Producer, mock.LegacyProducer, mock.VersionedOnlyProducer]
)
@pytest.mark.parametrize("copy", [None, False])
def test_from_dlpack_calls_deleter_once_for_every_producer_version(producer_type, copy):
    producer = producer_type()
    tensor = dlferry.from_dlpack(producer, copy=copy)
    assert producer.deleted == 0
    del tensor
    assert producer.deleted == 1


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"major": 2},
        {"code": 99},
        {"ndim": -1},
        {"shape": (-1,)},
        {"data": None},
        {"strides": (1 << 62,)},
    ],
)
def test_from_dlpack_deletes_rejected_capsule_once(invalid_fields):
    producer = mock.Producer(**invalid_fields)
    with pytest.raises(dlferry.Error) as caught:
        dlferry.from_dlpack(producer)
    assert isinstance(caught.value, BufferError)
    assert producer.deleted == 1


def test_from_dlpack_rejects_non_tensor():
    producer = mock.Producer()
    consumed_capsule = producer.make_capsule()
    dlferry.from_dlpack(consumed_capsule)

    class NonCapsuleProducer:
        def __dlpack__(self, **_):
            return 5

    for value, message in [
        ([1], "list"),
        (datetime.datetime_CAPI, "datetime"),
        (consumed_capsule, "used"),
        (NonCapsuleProducer(), "5"),
    ]:
        with pytest.raises(dlferry.Error, match=message):
            dlferry.from_dlpack(value)
    assert producer.deleted == 1


@pytest.mark.parametrize("arguments", [{}, V1])
@pytest.mark.parametrize("consume", [lambda capsule: None, dlferry.from_dlpack])
def test_exported_capsule_releases_memory_once(arguments, consume):
    producer = mock.Producer()
    capsule = dlferry.from_dlpack(producer).__dlpack__(**arguments)
    assert mock.get_capsule_name(capsule) == (b"dltensor_versioned" if arguments else b"dltensor")
    consumer = consume(capsule)
    assert producer.deleted == 0
    del capsule, consumer
    assert producer.deleted == 1


def test_exported_capsule_is_released_if_consumer_rejects_it():
    producer = mock.Producer(bits=8, lanes=4)
    with pytest.raises((RuntimeError, BufferError)):
        np.from_dlpack(dlferry.from_dlpack(producer))
    assert producer.deleted == 1


def test_from_dlpack_applies_byte_offset():
    producer = mock.Producer(shape=(2,), byte_offset=12)
    tensor = dlferry.from_dlpack(producer)
    assert tensor.numpy().tolist() == [3, 4]


def test_export_adds_byte_offset_to_data_pointer():
    producer = mock.Producer(shape=(2,), byte_offset=12)
    tensor = dlferry.from_dlpack(producer)
    exported = mock.peek_capsule(tensor.__dlpack__(**V1)).tensor
    assert (exported.data, exported.byte_offset) == (get_address(producer.values) + 12, 0)


@pytest.mark.parametrize("stride", [0, -3, 1 << 60])
def test_contiguous_ignores_stride_of_unit_dimension(stride):
    producer = mock.Producer(shape=(2, 1, 4), strides=(4, stride, 1))
    assert dlferry.from_dlpack(producer).contiguous(copy=False).data_ptr == get_address(
        producer.values
    )


def test_export_preserves_read_only_flag():
    array = np.arange(3.0)
    array.flags.writeable = False
    tensor = dlferry.from_dlpack(array, copy=False)
    assert (tensor.readonly, tensor.data_ptr) == (True, get_address(array))
    assert mock.peek_capsule(tensor.__dlpack__(**V1)).flags == mock.READ_ONLY
    assert not np.from_dlpack(tensor).flags.writeable and not tensor.numpy().flags.writeable
    assert mock.peek_capsule(tensor.__dlpack__()).tensor.data != get_address(array)
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(copy=False)


def test_from_dlpack_copies_if_copy_is_true():
    array = np.arange(3.0)
    tensor = dlferry.from_dlpack(array)
    for source in [array, tensor, array.__dlpack__()]:
        copy = dlferry.from_dlpack(source, copy=True)
        assert copy.data_ptr != get_address(array) and not copy.readonly
        assert copy.numpy().tolist() == [0, 1, 2]


def test_export_copies_if_copy_is_true():
    array = np.arange(3.0)
    tensor = dlferry.from_dlpack(array)
    exported = mock.peek_capsule(tensor.__dlpack__(copy=True, **V1))
    assert exported.flags == mock.IS_COPIED and exported.tensor.data != get_address(array)


def test_from_dlpack_copies_misaligned_array_unless_copy_is_false():
    assert dlferry.from_dlpack(make_misaligned_array([1, 2], "i4")).numpy().tolist() == [1, 2]
    with pytest.raises(BufferError, match="misaligned"):
        dlferry.from_dlpack(make_misaligned_array([1, 2], "i4"), copy=False)


def test_from_dlpack_rejects_producer_copy_if_copy_is_false():
    with pytest.raises(BufferError, match="made a copy"):
        dlferry.from_dlpack(mock.Producer(flags=mock.IS_COPIED), copy=False)


def test_export_packs_padded_elements_for_legacy_consumer():
    producer = mock.Producer(bits=4, shape=(2,), strides=(4,), byte_offset=4, flags=mock.PADDED)
    tensor = dlferry.from_dlpack(producer)
    assert tensor.numpy().tolist() == [1, 2]
    assert mock.peek_capsule(tensor.__dlpack__(**V1)).flags == mock.PADDED
    for arguments in [{}, {"max_version": (1, 0)}]:
        exported = mock.peek_capsule(tensor.__dlpack__(**arguments))
        assert c.string_at(exported.tensor.data, 1) == b"\x21"
    del tensor


def test_cpu_export_accepts_cpu_device():
    tensor = dlferry.from_dlpack(np.zeros(1))
    assert tensor.__dlpack_device__() == (1, 0)
    assert (
        mock.peek_capsule(tensor.__dlpack__(dl_device=(1, 0), stream=None)).tensor.data
        == tensor.data_ptr
    )


def test_cpu_export_rejects_non_cpu_arguments():
    tensor = dlferry.from_dlpack(np.zeros(1))
    for arguments in [{"stream": 5}, {"dl_device": (2, 0)}, {"dl_device": (0, 0)}]:
        with pytest.raises(BufferError):
            tensor.__dlpack__(**arguments)


def make_cuda_producer():
    """Returns a CUDA producer whose data pointer is unmapped, so any read of it crashes."""
    return mock.Producer(data=0x1000, device_type=2, device_id=1)


def test_cuda_export_forwards_stream_to_producer():
    producer = make_cuda_producer()
    tensor = dlferry.from_dlpack(producer)
    assert (tensor.device, tensor.__dlpack_device__(), tensor.data_ptr) == (
        "cuda:1",
        (2, 1),
        0x1000,
    )
    assert producer.calls.pop().get("stream") is None and "cuda:1" in repr(tensor)
    for stream, expected_streams in [(0xBEEF, [0xBEEF]), (2, [2]), (None, [None]), (-1, [])]:
        producer.calls.clear()
        exported = mock.peek_capsule(tensor.__dlpack__(stream=stream, **V1)).tensor
        assert (exported.data, exported.device_type, exported.device_id) == (0x1000, 2, 1)
        assert [call["stream"] for call in producer.calls] == expected_streams


def test_cuda_export_rejects_stream_zero():
    tensor = dlferry.from_dlpack(make_cuda_producer())
    with pytest.raises(BufferError):
        tensor.__dlpack__(stream=0)


def test_cuda_tensor_rejects_host_access():
    tensor = dlferry.from_dlpack(make_cuda_producer())
    invalid_calls = [
        lambda: tensor.__dlpack__(dl_device=(1, 0), copy=False),
        lambda: create_negate_session().run(
            None, {"x": mock.Producer(data=0x1000, device_type=2, code=2)}
        ),
        tensor.numpy,
    ]
    for invalid_call in invalid_calls:
        with pytest.raises(BufferError):
            invalid_call()


def test_cuda_host_copy_is_requested_from_producer(tmp_path):
    producer = make_cuda_producer()
    tensor = dlferry.from_dlpack(producer)
    dlferry.save_tensor(producer, tmp_path / "t.pb")
    assert producer.calls[-1]["dl_device"] == (1, 0) and producer.calls[-1]["copy"] is True
    copies = [
        numpy_helper.to_array(onnx.load_tensor(tmp_path / "t.pb")),
        numpy_helper.to_array(onnx.load_tensor_from_string(dlferry.encode(tensor))),
        np.from_dlpack(tensor, device="cpu"),
        pickle.loads(pickle.dumps(tensor)).numpy(),
    ]
    assert [copy.tolist() for copy in copies] == [[*range(8)]] * 4
    with pytest.raises(BufferError, match="no producer"):
        dlferry.encode(producer.make_capsule())


def test_c_exchange_api_exports_tensor():
    import tvm_ffi

    class Table(c.Structure):
        _fields_ = (
            ("major", c.c_uint32),
            ("minor", c.c_uint32),
            ("older", c.c_void_p),
            ("allocate", c.PYFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p, c.c_void_p, c.c_void_p)),
            ("export", c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)),
            ("wrap", c.PYFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)),
            ("view", c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)),
        )

    capsule = dlferry.Tensor.__dlpack_c_exchange_api__
    table = Table.from_address(mock.get_capsule_pointer(capsule, b"dlpack_exchange_api"))
    array = np.arange(6.0).reshape(2, 3)
    tensor, view, managed, wrapped = (
        dlferry.from_dlpack(array),
        mock.DLTensor(),
        c.c_void_p(),
        c.py_object(),
    )
    assert table.major == 1 and table.view(tensor, c.byref(view)) == 0
    assert (view.data, view.shape[:2], view.strides[:2]) == (get_address(array), [2, 3], [3, 1])
    for table_function, source, expected in [
        (table.export, (tensor,), array),
        (table.allocate, (c.byref(view),), array * 0),
    ]:
        assert (
            table_function(
                *source, c.byref(managed), *[None, None][: len(table_function.argtypes) - 2]
            )
            == 0
        )
        assert table.wrap(managed, c.byref(wrapped)) == 0
        np.testing.assert_array_equal(wrapped.value.numpy(), expected, strict=True)
    assert tvm_ffi.from_dlpack(tensor).data_ptr() == get_address(array)


def test_from_dlpack_uses_c_exchange_api():
    import torch

    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
    try:
        source = torch.arange(3)
        tensor = dlferry.from_dlpack(source)
    finally:
        sys.setprofile(None)
    assert tensor.data_ptr == source.data_ptr() and "__dlpack__" not in calls


def test_from_dlpack_prefers_overridden_dlpack_method():
    import torch

    source = torch.arange(3)

    class Overriding(torch.Tensor):
        def __dlpack__(self, **arguments):
            return np.arange(2).__dlpack__(**arguments)

    assert dlferry.from_dlpack(source.as_subclass(Overriding)).shape == (2,)


@pytest.mark.parametrize("failure", [RuntimeError, ValueError, AssertionError])
def test_from_dlpack_does_not_retry_after_non_type_error(failure):
    class Failing(mock.Producer):
        def __dlpack__(self, **arguments):
            self.calls.append(arguments)
            raise failure("no event could be recorded")

    producer = Failing()
    with pytest.raises(BufferError, match="no event could be recorded"):
        dlferry.from_dlpack(producer)
    assert len(producer.calls) == 1


@pytest.mark.parametrize("arguments", [{}, V1, V1 | {"dl_device": (1, 0)}])
def test_dlpack_copies_negative_strides_unless_copy_is_false(arguments):
    tensor = dlferry.from_dlpack(np.arange(4)[::-1])
    copy = dlferry.from_dlpack(tensor.__dlpack__(**arguments))
    assert (copy.strides, copy.tolist()) == ((1,), [3, 2, 1, 0])
    shared = dlferry.from_dlpack(tensor.__dlpack__(copy=False, **arguments))
    assert (shared.strides, shared.data_ptr) == ((-1,), tensor.data_ptr)


def test_dlpack_rejects_reversed_view_on_device_unless_copy_is_false():
    view = dlferry.from_dlpack(make_cuda_producer())[::-1]
    with pytest.raises(BufferError, match="view of data on cuda:1"):
        view.__dlpack__(**V1)
    assert mock.peek_capsule(view.__dlpack__(copy=False, **V1)).tensor.strides[0] == -1


class ProducerWithoutStream(mock.Producer):
    def __dlpack__(self, *, max_version=None, dl_device=None, copy=None):
        return super().__dlpack__(dl_device=dl_device)


def test_to_host_accepts_streamless_producer_on_streamless_device():
    metal = 8
    tensor = dlferry.from_dlpack(ProducerWithoutStream(data=0x1000, device_type=metal))
    assert tensor.tolist() == list(range(8))


def test_from_dlpack_rejects_streamless_producer_if_device_sync_is_unavailable():
    rocm = 10
    with pytest.raises(BufferError, match=r"takes no stream.*rocm:0"):
        dlferry.from_dlpack(ProducerWithoutStream(data=0x1000, device_type=rocm))


def test_from_dlpack_passes_copy_false_to_producer_without_stream():
    class WithoutStream:
        def __dlpack__(self, *, max_version=None, copy=None):
            if copy is False:
                raise BufferError("export requires a copy")
            return np.arange(3).__dlpack__(max_version=max_version)

    assert dlferry.from_dlpack(WithoutStream()).tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="export requires a copy"):
        dlferry.from_dlpack(WithoutStream(), copy=False)
