"""Benchmarks of checkpoint I/O against the safetensors package."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dlferry
import fold_models
import numpy as np
import onnx
import safetensors
import safetensors.numpy
from fold_rows import Command, make_peak_memory_row, measure_commands
from numpy.typing import NDArray
from timing import Row, compare_timings

Arrays = dict[str, NDArray[Any]]
PEER = "safetensors"
READ_EACH = """
import sys, dlferry, numpy as np
for weight in dlferry.load_weights(sys.argv[1]).values():
    np.from_dlpack(weight).view("u2").max()
"""


def make_language_model_weights() -> Arrays:
    """Returns random weights in the shapes of SmolLM2-135M: 272 tensors, 513 MiB in float32."""
    layer = [(576,), (576,), (576, 576), (576, 576), (192, 576), (192, 576), *[(1536, 576)] * 3]
    shapes = [(49152, 576), *layer * 30, (576,)]
    random = np.random.default_rng(0).random
    return {
        f"model.{index}.weight": random(shape, np.float32) for index, shape in enumerate(shapes)
    }


def make_checkpoints() -> Iterator[tuple[str, Arrays]]:
    """Yields the title and the arrays of a large checkpoint, and of one with many tiny tensors."""
    yield "513 MiB in 272 tensors", make_language_model_weights()
    tiny = {f"expert.{index}.scale": np.full(64, index, np.float32) for index in range(20_000)}
    yield "20,000 tiny tensors", tiny


def load_with_dlferry(path: Path, copy: bool | None = None) -> Arrays:
    return dict(dlferry.load_weights(path, copy=copy, arrays="numpy"))


def touch_arrays(arrays: Arrays) -> object:
    return [array.view(np.uint32).max() for array in arrays.values()]


def measure_checkpoints(directory: Path) -> Iterator[Row]:
    for title, arrays in make_checkpoints():
        dlferry_path, peer_path = directory / "dlferry.safetensors", directory / "peer.safetensors"
        save, peer_save = (
            partial(dlferry.save_weights, arrays),
            partial(safetensors.numpy.save_file, arrays),
        )
        peer_load = partial(safetensors.numpy.load_file, peer_path)
        save(dlferry_path)
        peer_save(peer_path)
        for loaded in [
            safetensors.numpy.load_file(dlferry_path),
            load_with_dlferry(peer_path),
            load_with_dlferry(peer_path, False),
        ]:
            assert all(np.array_equal(loaded[name], array) for name, array in arrays.items())
        del loaded

        yield from compare_timings(
            f"checkpoint of {title}: map it with `copy=False` and read every byte",
            lambda path=peer_path: touch_arrays(load_with_dlferry(path, False)),
            {PEER: lambda load=peer_load: touch_arrays(load())},
        )

        def remove_file(path: Path = dlferry_path) -> None:
            path.unlink(missing_ok=True)
            os.sync()

        writers = partial(save, dlferry_path), {PEER: partial(peer_save, dlferry_path)}
        yield from compare_timings(
            f"checkpoint of {title}: write a new file", *writers, prepare=remove_file
        )
        yield from compare_timings(
            f"checkpoint of {title}: write a new file from a generator",
            lambda arrays=arrays, path=dlferry_path: dlferry.save_weights(arrays.items(), path),
            {f"{PEER}, from a dict": partial(peer_save, dlferry_path)},
            rounds=3,
            prepare=remove_file,
        )
        yield from compare_timings(
            f"checkpoint of {title}: write over a file, with fsync",
            partial(save, dlferry_path),
            {PEER: partial(peer_save, dlferry_path)},
            rounds=3,
            prepare=os.sync,
        )
        remove_file()
        peer_path.unlink()


def measure_conversion(directory: Path) -> Iterator[Row]:
    source, output_directory = directory / "big.onnx", directory / "out"
    fold_models.write_large_model(source, 48)
    convert: Command = [os.environ["DLFERRY_BENCH_COMMAND"], "convert", source]
    commands: dict[str, Command] = {
        "convert big to `.safetensors`": [*convert, output_directory / "w.safetensors"],
        "convert big to `.npz`": [*convert, output_directory / "w.npz"],
        "read each weight of big in Python": [sys.executable, "-c", READ_EACH, source],
    }

    def check_output(_: str) -> None:
        for path in output_directory.iterdir():
            with (
                np.load(path)
                if path.suffix == ".npz"
                else safetensors.safe_open(path, "np") as file
            ):
                last = file["w47"] if path.suffix == ".npz" else file.get_tensor("w47")
            assert np.array_equal(last, fold_models.make_large_weight(47, 4096))

    for work, cost in measure_commands(commands, output_directory, 1, check_output).items():
        yield make_peak_memory_row(f"{work}: peak memory", cost.peak, source)


def measure_large_directory(directory: Path) -> Iterator[Row]:
    """Measures saves among many files. Only a save that replaces a data file reads them."""
    weight = onnx.numpy_helper.from_array(np.ones(512, np.float32), "w")
    graph = onnx.helper.make_graph([], "g", [], [onnx.ValueInfoProto(name="w")], [weight])
    model = dlferry.Model(onnx.helper.make_model(graph))
    paths = [directory / name / "model.onnx" for name in ["large", "empty"]]
    for path in paths:
        path.parent.mkdir()
    for index in range(3000):
        paths[0].with_name(f"other_{index}.onnx").write_bytes(model.to_bytes())

    def remove_saved_files() -> None:
        for path in paths:
            path.unlink(missing_ok=True)
            path.with_name("model.onnx.data").unlink(missing_ok=True)

    save, save_in_empty_directory = (
        partial(model.save, path, external_data="always") for path in paths
    )
    peers = {"the same in an empty directory": save_in_empty_directory}
    title = "save a small model with a data file beside 3,000 models"
    yield from compare_timings(f"{title}: new files", save, peers, prepare=remove_saved_files)
    yield from compare_timings(f"{title}: replace the data file", save, peers)
