"""Interoperability with PyTorch, CuPy and JAX on real kernels. These tests require a GPU."""

import pickle
import subprocess
import sys

import cupy
import dlferry
import jax.numpy as jnp
import numpy as np
import onnx.parser
import pytest
import torch

X = np.arange(1 << 20, dtype=np.float32)
DOUBLE_MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    doubling (float[n] x) => (float[n] y) { y = Add(x, x) }
""")
LIBRARIES = {
    "torch": (lambda: torch.from_numpy(X).cuda(), torch.from_dlpack, torch.Tensor.data_ptr),
    "cupy": (lambda: cupy.asarray(X), cupy.from_dlpack, lambda array: array.data.ptr),
    "jax": (lambda: jnp.asarray(X), jnp.from_dlpack, lambda array: array.unsafe_buffer_pointer()),
}


@pytest.mark.parametrize(
    ("make_array", "import_array", "get_address"), LIBRARIES.values(), ids=LIBRARIES
)
def test_run_exchanges_device_arrays_without_copy(make_array, import_array, get_address):
    x = make_array()
    tensor = dlferry.from_dlpack(x)
    assert (tensor.device, tensor.data_ptr) == ("cuda:0", get_address(x))
    [y] = dlferry.Session(DOUBLE_MODEL, providers=["cuda"]).run(None, {"x": x}, device="cuda")
    assert (
        get_address(import_array(y)) == y.data_ptr and import_array(y).tolist() == (2 * X).tolist()
    )
    copy = dlferry.from_dlpack(x, copy=True)
    assert copy.data_ptr != tensor.data_ptr
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(copy)), X)
    np.testing.assert_array_equal(tensor[::-3].to_host(), X[::-3])


@pytest.mark.parametrize("has_stream", [False, True])
def test_run_waits_for_pytorch_write_on_side_stream(has_stream):
    side_stream, session_stream = torch.cuda.Stream(), torch.cuda.Stream()
    options = {"user_compute_stream": session_stream.cuda_stream if has_stream else 0}
    session = dlferry.Session(DOUBLE_MODEL, providers=[("cuda", options)], arrays="torch")
    x = torch.zeros(4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(1 << 30)
        x.fill_(9)
        [y] = session.run(None, {"x": x}, device=x.device)
    assert y.is_cuda and y.tolist() == [18] * 4


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.complex128])
def test_strided_tensor_matches_pytorch_contiguous(dtype):
    base = torch.randint(0, 200, (33, 130, 258), device="cuda").to(dtype)
    for view in base.permute(2, 0, 1), base[:, -1], base[1:, ::3, 1:], base[:1].expand(5, -1, -1):
        tensor = dlferry.from_dlpack(view)
        assert torch.equal(torch.from_dlpack(tensor.contiguous()), view)
        assert torch.equal(torch.from_dlpack(tensor.to_host()), view.cpu())


def test_pytorch_import_copies_negative_strides():
    x = torch.arange(6, device="cuda")
    assert torch.from_dlpack(dlferry.from_dlpack(x)[::-1]).tolist() == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("convert", [torch.asarray, torch.as_tensor])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
def test_pytorch_constructors_share_a_device_tensor(convert, dtype):
    expected = torch.tensor([[1, 0, 3], [0, 5, 6]], device="cuda").to(dtype)
    actual = convert(dlferry.from_dlpack(expected))
    assert actual.data_ptr() == expected.data_ptr() and torch.equal(actual, expected)


def test_pytorch_imports_pinned_output():
    session = dlferry.Session(DOUBLE_MODEL, providers=["cuda"], arrays="torch")
    [y] = session.run(None, {"x": X}, device="cuda_host")
    assert y.is_pinned() and y.tolist() == (2 * X).tolist()


def test_captured_graph_accumulates_in_place_once_per_run():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        accumulate (float[4] past, float[4] x) => (float[4] present) { present = Add(past, x) }
    """)
    session = dlferry.Session(model, providers=[("cuda", {"enable_cuda_graph": 1})])
    total, x = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
    for step in range(1, 6):
        session.run(None, {"past": total, "x": x}, in_place={"past": "present"})
        assert total.tolist() == [step] * 4


def test_to_host_copies_view_if_only_cupy_is_imported():
    code = "import cupy, dlferry; print(dlferry.from_dlpack(cupy.arange(6))[::-2].tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[5, 3, 1]"
