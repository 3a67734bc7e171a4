"""Benchmarks of runs whose time is the conversion of their values, against onnxruntime."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dlferry
import numpy as np
import onnx.parser
import onnxruntime
from timing import Row, compare_timings

RNG = np.random.default_rng(0)
NEG = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"
STRINGS = "(string[n] x) => (string[n] y) { y = Identity(x) }"
SEQUENCE = "(seq(float[n]) x) => (seq(float[n]) y) { y = Identity(x) }"
ZIP_MAP = """(float[n, 3] x) => (seq(map(string, float)) y) {
    y = ai.onnx.ml.ZipMap<classlabels_strings = ["setosa", "versicolor", "virginica"]>(x)
}"""


def compare_runs(work: str, graph: str, x: Any, calls: int) -> Iterator[Row]:
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{header} g {graph}").SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    call_dlferry = partial(dlferry.Session(model, threads=1, arrays="numpy").run, None, {"x": x})
    call_peer = partial(onnxruntime.InferenceSession(model, options).run, None, {"x": x})
    assert np.array_equal(call_dlferry()[0], call_peer()[0]), work
    yield from compare_timings(
        f"`Session.run` on {work}", call_dlferry, {"onnxruntime": call_peer}, calls=calls
    )


def measure_values(_: Path) -> Iterator[Row]:
    yield from compare_runs(
        "one tiny node, returning NumPy", NEG, np.ones((2, 3), np.float32), 5000
    )
    for count, calls in [(2, 5000), (20_000, 2)]:
        words = [f"word{index}" for index in range(count)]
        rows = RNG.random((count, 3), np.float32)
        for work, graph, x in [
            ("an object array of {} strings", STRINGS, np.array(words, object)),
            ("a Unicode array of {} strings", STRINGS, np.array(words)),
            ("a ZipMap of {} rows", ZIP_MAP, rows),
            ("a sequence of {} tiny arrays", SEQUENCE, list(rows)),
            ("a list of {} rows of 3 floats", NEG, rows.tolist()),
        ]:
            yield from compare_runs(work.format(f"{count:,}"), graph, x, calls)
    arrays = list(RNG.random((8, 1 << 18), np.float32))
    yield from compare_runs("a sequence of 8 arrays of 1 MiB", SEQUENCE, arrays, 10)
