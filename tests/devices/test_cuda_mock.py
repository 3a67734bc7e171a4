"""Tests that need the mock CUDA driver: injected failures and its statistics."""

from contextlib import contextmanager

import dlferry
import gpu
import numpy as np
import pytest
from test_cuda import NEW, OLD, ON_GPU, make_session, serialize_model


@contextmanager
def make_cuda_unavailable():
    gpu.RUNTIME.mock_set_available(False)
    try:
        yield
    finally:
        gpu.RUNTIME.mock_set_available(True)


# dlferry caches an initialized driver, so the uninitialized case must run first.
@pytest.mark.parametrize("has_initialized", [False, True])
def test_session_falls_back_to_next_provider_if_cuda_fails(has_initialized):
    if has_initialized:
        make_session(ON_GPU)
    with make_cuda_unavailable():
        with pytest.raises(RuntimeError, match="mock CUDA error"):
            make_session(ON_GPU)
        with pytest.warns(RuntimeWarning, match="skipped: CUDA.*mock CUDA error"):
            session = dlferry.Session(serialize_model(ON_GPU), providers=["cuda", "cpu"])
        assert session.get_providers() == ["CPUExecutionProvider"]
        [y] = session.run(None, {"x": np.float32(NEW)})
    assert y.tolist() == NEW


def test_to_host_fails_if_wait_for_pending_write_fails():
    tensor = dlferry.from_dlpack(gpu.Array(OLD).enqueue_write(NEW))
    with make_cuda_unavailable(), pytest.raises(BufferError, match=r"cuda:0.*mock CUDA error"):
        tensor.tolist()
    assert tensor.tolist() == NEW


def test_to_host_of_view_downloads_only_its_elements():
    logits = dlferry.as_tensor(np.ones((4, 256, 100), np.float32)).to_device("cuda")
    before = gpu.get_mock_counter("downloaded_bytes")
    logits[:, -1].to_host()
    assert gpu.get_mock_counter("downloaded_bytes") - before == 4 * 100 * 4


def test_device_copy_is_freed_with_its_last_view():
    before = gpu.get_mock_counter("allocation_count")
    view = dlferry.as_tensor(np.float32(OLD)).to_device("cuda")[1:]
    assert gpu.get_mock_counter("allocation_count") == before + 1
    del view
    assert gpu.get_mock_counter("allocation_count") == before


def test_load_weights_bounds_pinned_memory(tmp_path):
    dlferry.save_weights({"w": np.zeros(48 << 20, np.uint8)}, tmp_path / "w.safetensors")
    before = gpu.get_mock_counter("pinned_bytes")
    assert dlferry.load_weights(tmp_path / "w.safetensors", device="cuda")["w"].nbytes == 48 << 20
    assert gpu.get_mock_counter("pinned_bytes") - before <= 17 << 20
