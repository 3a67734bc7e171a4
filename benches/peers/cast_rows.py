"""Benchmarks of casts and of a tensor's other calls. Results are checked before timing."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dlferry
import numpy as np
from tensor_rows import MI, RNG, assert_bit_identical
from timing import Row, compare_timings, measure_medians

ELEMENT_COUNT = 16 * MI
STRING_COUNT = 200_000
NARROW_DTYPES = ["float16", "bfloat16", "float8_e4m3fn"]
CASTS = [pair for name in NARROW_DTYPES for pair in [("float32", name), (name, "float32")]]
# PyTorch is only in the tests' environment, so a separate process times it.
PYTORCH_SCRIPT = """
import json, sys, torch
from functools import partial
from timing import measure_medians

count, casts = json.loads(sys.argv[1])
values = torch.randn(count)
calls = {
    f"{source} {target}": partial(values.to(getattr(torch, source)).to, getattr(torch, target))
    for source, target in casts
}
print(json.dumps(measure_medians(calls, 11, 1, None)))
"""


def measure_casts(_: Path) -> Iterator[Row]:
    command = [os.environ.get("DLFERRY_PYTHON", sys.executable), "-c", PYTORCH_SCRIPT]
    pytorch_times = json.loads(
        subprocess.check_output(
            [*command, json.dumps([ELEMENT_COUNT, CASTS])], cwd=Path(__file__).parent
        )
    )
    values = RNG.standard_normal(ELEMENT_COUNT, np.float32)
    for source, target in CASTS:
        array = values.astype(source)
        cast = partial(dlferry.as_tensor(array).astype, target)
        assert_bit_identical(cast(), array.astype(target))
        work = f"cast {ELEMENT_COUNT // MI} Mi {source} to {target}"
        copy = partial(dlferry.as_tensor, values, copy=True)
        times = measure_medians({"cast": cast, "copy": copy}, 21, 1, None)
        yield Row(work, times["cast"], "dlferry's copy of the float32", times["copy"])
        yield Row(work, times["cast"], "PyTorch", pytorch_times[f"{source} {target}"])


def measure_tensor_calls(directory: Path) -> Iterator[Row]:
    vector = RNG.random(100_000, np.float32)
    assert [item.item() for item in dlferry.as_tensor(vector)] == vector.tolist()
    yield from compare_timings(
        "iterate over 100,000 elements",
        partial(list, dlferry.as_tensor(vector)),
        {"NumPy": partial(list, vector)},
    )

    array = RNG.random(4 * MI, np.float32)
    dump, dump_peer = (partial(pickle.dumps, x, 4) for x in (dlferry.as_tensor(array), array))
    load, load_peer = partial(pickle.loads, dump()), partial(pickle.loads, dump_peer())
    assert_bit_identical(load(), array)
    yield from compare_timings("pickle 16 MiB under protocol 4", dump, {"NumPy": dump_peer})
    yield from compare_timings("unpickle them", load, {"NumPy": load_peer})

    strings = np.array([f"word number {index}" for index in range(STRING_COUNT)])
    path, output_path = directory / "strings.npy", directory / "output.npy"
    dlferry.save_tensor(strings, path)
    assert dlferry.load_tensor(path).tolist() == np.load(path).tolist() == strings.tolist()
    yield from compare_timings(
        f"save {STRING_COUNT:,} Unicode strings as `.npy`",
        partial(dlferry.save_tensor, strings, output_path),
        {"NumPy": partial(np.save, output_path, strings)},
        prepare=partial(output_path.unlink, missing_ok=True),
    )
    yield from compare_timings(
        "load them", partial(dlferry.load_tensor, path), {"NumPy": partial(np.load, path)}
    )
    yield from compare_timings(
        "load them as a list",
        lambda: dlferry.load_tensor(path).tolist(),
        {"NumPy": lambda: np.load(path).tolist()},
    )
