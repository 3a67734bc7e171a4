"""Tests PyTorch's `__dlpack__` for CUDA tensors on a machine without CUDA.

The tensors are CPU tensors that report a CUDA device, and a mock `torch.cuda` records the calls.
"""

import pickle
from contextlib import contextmanager
from types import SimpleNamespace

import dlferry
import mock_dlpack as mock
import numpy as np
import pytest
import torch


class Stream(int):
    def wait_event(self, event):
        torch.cuda.waits.append((int(self), event.stream, torch.cuda.index))


class Event:
    def record(self, stream):
        self.stream = int(stream)


DEFAULT_STREAM, SIDE_STREAM, CONSUMER_STREAM = Stream(1), Stream(20), 30


@contextmanager
def switch_device(index):
    previous_index, torch.cuda.index = torch.cuda.index, index
    yield
    torch.cuda.index = previous_index


class SecondGpuTensor(torch.Tensor):
    device = torch.device("cuda:1")
    __dlpack__ = torch.Tensor.__dlpack__


@pytest.fixture
def cuda(monkeypatch):
    cuda = SimpleNamespace(
        index=0, stream=DEFAULT_STREAM, waits=[], Event=Event, ExternalStream=Stream
    )
    cuda.current_device, cuda.current_stream = lambda: cuda.index, lambda: cuda.stream
    cuda.default_stream, cuda.device = lambda: DEFAULT_STREAM, switch_device
    export = torch._C._to_dlpack_versioned

    def export_as_cuda(tensor, dl_device, **options):
        capsule = export(tensor, **options)
        if dl_device != (1, 0):
            dl_tensor = mock.peek_capsule(capsule).tensor
            dl_tensor.device_type, dl_tensor.device_id = 2, 1
        return capsule

    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_to_dlpack_versioned", export_as_cuda)
    return cuda


def make_cuda_tensor():
    return torch.arange(6.0).reshape(2, 3).as_subclass(SecondGpuTensor)


def test_import_synchronizes_default_stream_of_tensor_device(cuda):
    x, cuda.stream = make_cuda_tensor().requires_grad_(), SIDE_STREAM
    tensor = dlferry.from_dlpack(x)
    assert (tensor.device, tensor.data_ptr) == ("cuda:1", x.data_ptr())
    assert (cuda.waits, cuda.index) == ([(DEFAULT_STREAM, SIDE_STREAM, 1)], 0)


def test_export_of_view_or_copy_synchronizes_consumer_stream(cuda):
    x = make_cuda_tensor()
    copy = dlferry.from_dlpack(x, copy=True)
    assert copy.data_ptr != x.data_ptr()
    for tensor in [dlferry.from_dlpack(x)[1], copy]:
        cuda.waits.clear()
        tensor.__dlpack__(stream=CONSUMER_STREAM, max_version=(1, 0))
        assert cuda.waits == [(CONSUMER_STREAM, DEFAULT_STREAM, 1)]
    exported = mock.peek_capsule(
        copy.__dlpack__(stream=CONSUMER_STREAM, max_version=(1, 0), copy=True)
    )
    assert exported.flags == mock.IS_COPIED and exported.tensor.data != copy.data_ptr


def test_host_copy_uses_layout_at_import(cuda):
    x = make_cuda_tensor()
    tensor, copy = dlferry.from_dlpack(x), dlferry.from_dlpack(x, copy=True)
    x.t_()
    assert pickle.loads(pickle.dumps(tensor)).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tensor.reshape(6).tolist() == [0, 1, 2, 3, 4, 5]
    x.zero_()
    assert np.from_dlpack(copy, device="cpu").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_tensor_rejects_use_after_storage_reallocation(cuda):
    x = make_cuda_tensor()
    tensor = dlferry.from_dlpack(x)
    x.resize_(1000)
    for operation in [
        tensor.to_host,
        lambda: dlferry.as_tensor(tensor[1]),
        lambda: tensor.__dlpack__(stream=-1, max_version=(1, 0)),
        lambda: tensor[1].__dlpack__(stream=CONSUMER_STREAM, max_version=(1, 0)),
    ]:
        with pytest.raises(BufferError, match="moved or freed"):
            operation()


def test_from_dlpack_accepts_class_that_reuses_pytorch_export(cuda):
    class PytorchLikeProducer(mock.Producer):
        def __dlpack__(self, **arguments):
            return super().__dlpack__(**arguments)

        __dlpack__.__module__ = torch.Tensor.__dlpack__.__module__

        def __dlpack_device__(self):
            return (2, 0)

        def detach(self):
            return self

    tensor = dlferry.from_dlpack(PytorchLikeProducer(data=0x1000, device_type=2))
    assert (tensor.device, tensor.tolist()) == ("cuda:0", list(range(8)))


def test_copy_rejects_producer_whose_data_pointer_changed():
    producer = mock.Producer(data=0x1000, device_type=2)
    tensor = dlferry.from_dlpack(producer)
    producer.fields["data"] = 0x2000
    for copy in [tensor.to_host, lambda: dlferry.from_dlpack(tensor, copy=True)]:
        with pytest.raises(BufferError, match="its producer"):
            copy()
