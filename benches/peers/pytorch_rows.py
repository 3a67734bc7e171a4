"""Benchmarks of PyTorch's checkpoints against `torch.load`.

Only the tests' environment has PyTorch, so this file runs there as a script.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import dlferry
from checkpoint_rows import make_checkpoints
from timing import Row, compare_timings


def measure_pytorch_files(directory: Path) -> Iterator[Row]:
    # The link takes precedence over that environment's unoptimized build of dlferry.
    (directory / "dlferry").symlink_to(Path(dlferry.__file__).parent)
    search_path = [directory, Path(__file__).parents[2] / "tests/oracles"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_path))}
    command = [os.environ["DLFERRY_PYTHON"], __file__, str(directory / "pytorch_model.bin")]
    for line in subprocess.check_output(command, env=environment, text=True).splitlines():
        yield Row(**json.loads(line))


def measure_against_torch_load(path: Path) -> Iterator[Row]:
    import torch

    def load_all() -> object:
        return dict(dlferry.load_weights(path, arrays="torch"))

    peers = {"torch.load": partial(torch.load, path, weights_only=True)}
    for title, arrays in make_checkpoints():
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        torch.save(state, path)
        loaded = dlferry.load_weights(path, arrays="torch")
        assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
        work = f"PyTorch checkpoint of {title}: load it"
        yield from compare_timings(work, load_all, peers, rounds=3)


if __name__ == "__main__":
    for row in measure_against_torch_load(Path(sys.argv[1])):
        print(json.dumps(asdict(row)))
