"""Benchmarks of `load_weights` and `Model.weights` against safetensors and onnx."""

import json
import os
import random
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import dlferry
import numpy as np
import onnx
import safetensors
import safetensors.numpy
from checkpoint_rows import Arrays, make_checkpoints, make_language_model_weights
from timing import Row, compare_timings

CHUNK_BYTES = 2 << 20


def load_all(path: Path) -> Arrays:
    return dict(dlferry.load_weights(path, arrays="numpy"))


def look_up_each(path: Path, names: list[str]) -> object:
    weights = dlferry.load_weights(path, arrays="numpy")
    return [weights[name] for name in names]


def look_up_each_with_peer(path: Path, names: list[str], backend: str) -> object:
    with safetensors.safe_open(path, "np", backend=backend) as file:
        return [file.get_tensor(name) for name in names]


def compare_with_faster_backend(work: str, load: Any, peer_load: Any, rounds: int = 5) -> Row:
    peers = {
        f"safetensors ({name})": partial(peer_load, backend=name) for name in ["mmap", "pread"]
    }
    return min(compare_timings(work, load, peers, rounds=rounds), key=lambda row: row.peer_value)


def measure_loading(directory: Path) -> Iterator[Row]:
    path = directory / "weights.safetensors"
    for title, arrays in make_checkpoints():
        safetensors.numpy.save_file(arrays, path)
        np.testing.assert_equal(load_all(path), arrays)
        yield compare_with_faster_backend(
            f"checkpoint of {title}: load it",
            partial(load_all, path),
            partial(safetensors.numpy.load_file, path),
        )
        names = list(dlferry.load_weights(path))
        shuffled = random.Random(0).sample(names, len(names))
        for order, ordered_names in [("file", names), ("random", shuffled)]:
            yield compare_with_faster_backend(
                f"checkpoint of {title}: look up each tensor in {order} order",
                partial(look_up_each, path, ordered_names),
                partial(look_up_each_with_peer, path, ordered_names),
            )

    index = directory / "model.safetensors.index.json"
    pairs = ((f"w{number}", np.full(1 << 18, number, np.float32)) for number in range(200))
    dlferry.save_weights(pairs, index, shard_size=1)

    def load_from_shard(backend: str) -> object:
        shard = json.loads(index.read_bytes())["weight_map"]["w100"]
        return look_up_each_with_peer(directory / shard, ["w100"], backend)

    load_one = partial(look_up_each, index, ["w100"])
    np.testing.assert_equal(load_one(), load_from_shard("mmap"))
    work = "load one tensor of 1 MiB out of 200 shards"
    yield compare_with_faster_backend(work, load_one, load_from_shard, rounds=51)


def evict_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_in_parallel(path: Path) -> object:
    """Reads the whole file into one array, which NumPy allocates on huge pages."""
    buffer = np.empty(path.stat().st_size, np.uint8)
    with path.open("rb") as file, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:

        def read_chunk(offset: int) -> int:
            return os.preadv(file.fileno(), [buffer[offset : offset + CHUNK_BYTES].data], offset)

        assert sum(pool.map(read_chunk, range(0, len(buffer), CHUNK_BYTES))) == len(buffer)
    return buffer


def measure_cold_loading(directory: Path) -> Iterator[Row]:
    path = directory / "weights.safetensors"
    safetensors.numpy.save_file(make_language_model_weights(), path)
    yield from compare_timings(
        "checkpoint of 513 MiB in 272 tensors: load it from a cold page cache",
        partial(load_all, path),
        {"a plain parallel read": partial(read_in_parallel, path)},
        rounds=7,
        prepare=partial(evict_from_page_cache, path),
    )


def measure_rust_loading(_: Path) -> Iterator[Row]:
    command = ["cargo", "bench", "--quiet", "--bench", "checkpoints"]
    for line in subprocess.check_output(command, cwd=Path(__file__).parent, text=True).splitlines():
        yield Row(**json.loads(line))


def measure_tiny_weights(directory: Path) -> Iterator[Row]:
    path, array = directory / "tiny.onnx", np.ones(4, np.float32)
    names = [f"w{index}" for index in range(5000)]
    initializers = [onnx.numpy_helper.from_array(array * 0, name) for name in names]
    node, output = onnx.helper.make_node("Sum", names, ["y"]), onnx.ValueInfoProto(name="y")
    graph = onnx.helper.make_graph([node], "g", [], [output], initializers)
    onnx.save(onnx.helper.make_model(graph), path)

    def replace_weights() -> bytes:
        model = dlferry.Model(path)
        for name in model.weights:
            model.weights[name] = array
        return model.to_bytes()

    def replace_with_onnx() -> object:
        model = onnx.load(path)
        for tensor in model.graph.initializer:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        return model.SerializeToString()

    assert onnx.load_from_string(replace_weights()) == onnx.load_from_string(replace_with_onnx())
    for work, call, peer_call in [
        ("replace each", replace_weights, replace_with_onnx),
        (
            "read each",
            lambda: [weight.numpy() for weight in dlferry.Model(path).weights.values()],
            lambda: list(map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)),
        ),
    ]:
        yield from compare_timings(
            f"model of 5,000 tiny weights: {work}", call, {"onnx": peer_call}
        )
