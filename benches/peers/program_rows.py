"""Benchmarks of whole programs against onnxruntime, with default options and one process each."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import fold_models
import numpy as np
import onnx
import onnx.parser
from run_rows import PEER, ROOT, build_decoder, make_run_row, measure_workers
from timing import DLFERRY, Row

BOUND_PEER = "onnxruntime, caches bound"
ATTENTION_LAYER = """
    <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    step (int64[1, count] tokens, int64[1] position,
          float[1, 8, 4096, 128] "past.key", float[1, 8, 4096, 128] "past.value")
      => (float[1, 1024] logits,
          float[1, 8, 4096, 128] "present.key", float[1, 8, 4096, 128] "present.value")
      <int64 row_count = {1024}, int64 last = {-1}, int32 one = {1}> {
        rows = Mod(tokens, row_count)
        x = Gather(embeddings, rows)
        token_count = Shape<start = 1>(tokens)
        end = Add(position, token_count)
        length = Cast<to = 6>(end)
        last_index = Sub(length, one)
        y, "present.key", "present.value" =
            com.microsoft.GroupQueryAttention<num_heads = 8, kv_num_heads = 8>(
                x, x, x, "past.key", "past.value", last_index, length)
        logits = Gather<axis = 1>(y, last)
    }"""


def measure_program(
    label: str, work: str, model: Path, calls: int, rounds: int = 7, processes: int = 2
) -> Row:
    """Compares the two libraries on `work`, which `run_worker.py` defines."""
    implementations = dict.fromkeys([DLFERRY, PEER], (work, model, 0))
    metrics = measure_workers(implementations, calls, rounds, processes)
    return make_run_row(label, PEER, metrics[DLFERRY], metrics[PEER])


def find_torch_packages() -> str:
    """Returns the package directory of the test environment, which has PyTorch."""
    code = "import sysconfig; print(sysconfig.get_path('platlib'))"
    return subprocess.check_output([os.environ["DLFERRY_PYTHON"], "-c", code], text=True).strip()


def measure_programs(directory: Path) -> Iterator[Row]:
    fold_models.link_published_model(directory, "minilm")
    model = directory / "minilm.onnx"
    yield measure_program("three minilm sessions in turn", "sessions 3", model, 5)
    yield measure_program("two minilm sessions in turn", "sessions 2", model, 7)
    example = ROOT / "docs/example/model.onnx"
    yield measure_program("rapidocr reads an image", "rapidocr", example, 1, processes=1)
    yield measure_program("one minilm session", "sessions 1", model, 20)
    yield measure_program("minilm alternating with NumPy", "alternate numpy", model, 10)
    work = f"alternate torch {find_torch_packages()}"
    yield measure_program("minilm alternating with PyTorch", work, model, 10, processes=1)


def measure_caches(directory: Path) -> Iterator[Row]:
    layer = onnx.parser.parse_model(ATTENTION_LAYER)
    embeddings = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    layer.graph.initializer.append(onnx.numpy_helper.from_array(embeddings, "embeddings"))
    onnx.save(layer, directory / "attention.onnx")
    for label, work, model, calls in [
        ("SmolLM2-135M decodes 8 tokens", "decode 8", build_decoder(directory), 1),
        (
            "GroupQueryAttention with 4,096 slots, 256 steps",
            "decode 256",
            directory / "attention.onnx",
            3,
        ),
    ]:
        implementations = dict.fromkeys([DLFERRY, "binding"], (work, model, 0))
        metrics = measure_workers(implementations, calls, rounds=5, processes=3)
        yield make_run_row(label, BOUND_PEER, metrics[DLFERRY], metrics["binding"])
