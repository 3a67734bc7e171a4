"""Tests the Python examples, and programs ported from onnxruntime, against onnxruntime."""

import re
import subprocess
import sys
from pathlib import Path

import dlferry
import fold_models
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from common import get_address
from distributed.protocol import deserialize, serialize
from edit_helpers import (
    X,
    load_initializers,
    make_layered_model,
    make_matrix,
    parse_model,
    run_onnxruntime,
    write_model,
)
from tensors import is_identical

ROOT = Path(__file__).parents[2]


def run_program(program, *arguments):
    process = subprocess.run([sys.executable, program, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_example(name, *arguments):
    return run_program(ROOT / "examples" / name, *arguments)


def test_merge_lora_matches_unmerged_adapter(tmp_path):
    down, up = make_matrix(2)[:4], make_matrix(3)[:, :4].copy()
    safetensors.numpy.save_file({"a.lora_A": down, "a.lora_B": up}, tmp_path / "lora.safetensors")
    source, target = (
        write_model(make_layered_model(), tmp_path / "in.onnx", external=True),
        tmp_path / "out.onnx",
    )
    run_example("merge_lora.py", source, tmp_path / "lora.safetensors", target, "--scale", "0.5")
    text = """g (float[N, 32] x) => (float[N, 32] y) <float half = {0.5}, float one = {1}> {
        base = MatMul(x, a)\n low = MatMul(x, up)\n delta = MatMul(low, down)
        scaled = Mul(delta, half)\n h = Add(base, scaled)\n p = MatMul(h, b)\n y = Add(p, one)
    }"""
    unmerged = parse_model(text, a=make_matrix(0), b=make_matrix(1), up=up, down=down)
    np.testing.assert_allclose(run_onnxruntime(target), run_onnxruntime(unmerged), atol=1e-4)
    assert not np.allclose(run_onnxruntime(target), run_onnxruntime(source), atol=1)


def test_quantize_int4_rounds_to_nearest_step(tmp_path):
    a, b = (
        np.tile(make_matrix(0), 3)[:, :75].copy(),
        np.tile(make_matrix(1), (3, 1))[:75, :31].copy(),
    )
    source, target = (
        write_model(make_layered_model(a=a, b=b), tmp_path / "in.onnx"),
        tmp_path / "out.onnx",
    )
    run_example("quantize_int4.py", source, target)
    saved, restored = load_initializers(target), {}
    assert set(saved) == {"a.steps", "a.scales", "b.steps", "b.scales", "bias"}
    for name, weight in ("a", a), ("b", b):
        assert saved[f"{name}.steps"].dtype == ml_dtypes.int4
        step = saved[f"{name}.scales"].repeat(32, axis=0)[: len(weight)]
        restored[name] = saved[f"{name}.steps"].astype(np.float32) * step
        assert np.all(np.abs(restored[name] - weight) <= step * 0.5001)
    np.testing.assert_allclose(
        run_onnxruntime(target), run_onnxruntime(make_layered_model(**restored)), atol=1e-4
    )
    assert target.stat().st_size < source.stat().st_size / 4


def test_onnxsim_executor_folds_constants(tmp_path):
    text = """g (float[N, 32] x) => (float[N, 32] y) {
        s = Sin(a)\n w = MatMul(s, b)\n y = MatMul(x, w)
    }"""
    source = write_model(
        parse_model(text, a=make_matrix(0), b=make_matrix(1)), tmp_path / "in.onnx"
    )
    stdout = run_example("onnxsim_executor.py", source, tmp_path / "out.onnx")
    assert int(stdout.split()[0]) > 0 and len(onnx.load(tmp_path / "out.onnx").graph.node) == 1
    np.testing.assert_allclose(
        run_onnxruntime(tmp_path / "out.onnx"), run_onnxruntime(source), atol=1e-4
    )


def test_dask_cluster_matches_onnxruntime(tmp_path):
    x, source = (
        make_matrix(4, 200)[:, :32].copy(),
        write_model(make_layered_model(), tmp_path / "in.onnx"),
    )
    np.save(tmp_path / "x.npy", x)
    run_example("dask_cluster.py", source, tmp_path / "x.npy", tmp_path / "y.npy")
    expected = [
        run_onnxruntime(source, {"x": x[start : start + 64]})[0] for start in range(0, 200, 64)
    ]
    assert is_identical(np.load(tmp_path / "y.npy"), np.concatenate(expected).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_dask_serialization_shares_tensor_memory(dtype):
    array = np.tile(X["x"], (10_000, 1)).astype(dtype)
    header, frames = serialize(dlferry.as_tensor(array)[100:])
    assert get_address(np.frombuffer(frames[-1], np.uint8)) == get_address(array[100:])
    received = [bytearray(frame) for frame in frames]
    tensor = deserialize(header, received)
    assert tensor.data_ptr == get_address(np.frombuffer(received[-1], np.uint8))
    assert is_identical(tensor.numpy(), array[100:])


@pytest.mark.parametrize("program", ["similarity.py", "voice.py"])
def test_session_is_drop_in_replacement_for_inference_session(program, tmp_path):
    fold_models.link_published_model(tmp_path, "minilm")
    model = fold_models.get_silero_vad_path() if program == "voice.py" else tmp_path / "minilm.onnx"
    original = ROOT / "tests/programs" / program
    replacement = r'__import__("dlferry").Session(\1, arrays="numpy")'
    modified_source, count = re.subn(
        r"\w+\.InferenceSession\((.*)\)", replacement, original.read_text()
    )
    assert count == 1
    (tmp_path / program).write_text(modified_source)
    assert run_program(tmp_path / program, model) == run_program(original, model) != ""
