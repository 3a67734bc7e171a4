"""Tests `dlferry bench`, and how `dlferry run` reports and saves sequences and maps."""

import json
from pathlib import Path

import dlferry
import numpy as np
import onnx.parser
import pytest
from common import EXAMPLE, make_counter_model
from dlferry import _native

CLASSIFIER = """
    <ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
    g (float[n, 2] x) => (float[n, 2] y, seq(map(string, float)) scores, seq(float[2]) rows) {
        y = Neg(x)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["virginica", "setosa"]>(x)
        rows = SplitToSequence<keepdims = 0>(x)
    }
"""


@pytest.fixture
def run_command(capfd, tmp_path, monkeypatch):
    """Returns a function that runs the command beside `classifier.onnx` and its input `x.npy`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(CLASSIFIER), "classifier.onnx")
    np.save("x.npy", np.array([[0.75, 0.25], [0.5, 1]], np.float32))

    def run_line(line, expected_code=0):
        code = _native._run_command(line.split())
        output = capfd.readouterr()
        assert code == expected_code, output
        return json.loads(output.out) if "--json" in line else output.out + output.err

    return run_line


def test_bench_reports_ordered_percentiles(run_command):
    report = run_command("bench classifier.onnx --dim n=5 --runs 20 --threads 1 --json")
    assert [(item["name"], item["shape"]) for item in report["inputs"]] == [("x", [5, 2])]
    assert report["runs"] == 20
    latency = report["latency_seconds"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"]
    assert latency["min"] <= latency["mean"] <= latency["max"] == latency["p99"]
    assert min(report["startup_seconds"], report["first_run_seconds"]) > 0
    assert report["peak_memory_bytes"] > 1 << 20


def test_bench_defaults_to_one_sample_and_five_runs(run_command):
    text = run_command("bench classifier.onnx --duration 0")
    for expected in "float32[1, 2]", "start-up: ", "latency of 5 runs", "p99", "peak memory: ":
        assert expected in text


def test_bench_uses_supplied_input(run_command):
    [x] = run_command("bench classifier.onnx -i x.npy --runs 1 --json")["inputs"]
    assert x["first_values"] == [0.75, 0.25, 0.5, 1]


def test_bench_generates_inputs_for_ort_format(run_command):
    dlferry.Session(EXAMPLE / "model.onnx", save_optimized="model.ort")
    [x] = run_command("bench model.ort --dim batch=4 --runs 1 --json")["inputs"]
    assert x["shape"] == [4, 3]


def test_bench_rejects_unknown_dimension(run_command):
    message = run_command("bench classifier.onnx --dim m=5", 1)
    assert "classifier.onnx" in message
    assert 'no input has a dimension named "m"' in message


def test_bench_fails_after_timeout(run_command):
    Path("counter.onnx").write_bytes(make_counter_model())
    np.save("n.npy", np.int64(2**62))
    assert "timed out" in run_command("bench counter.onnx -i n.npy --timeout 10ms", 1)


def test_run_prints_values_of_maps_and_sequences(run_command):
    text = run_command("run classifier.onnx -i x.npy")
    assert '[{"setosa": 0.25, "virginica": 0.75}, {"setosa": 1.0, "virginica": 0.5}]' in text
    assert "[float32[2] [0.75, 0.25], float32[2] [0.5, 1.0]]" in text
    _, scores, _ = run_command("run classifier.onnx -i x.npy --json")["outputs"]
    assert scores["first_values"][0]["first_keys"] == ["setosa", "virginica"]
    assert scores["first_values"][0]["first_values"] == [0.25, 0.75]


def test_run_writes_archive(run_command):
    report = run_command("run classifier.onnx -i x.npy -o out.npz --json")
    assert {output["file"] for output in report["outputs"]} == {"out.npz"}
    with np.load("out.npz") as archive:
        assert {name: array.tolist() for name, array in archive.items()} == {
            "y": [[-0.75, -0.25], [-0.5, -1]],
            "scores.keys": ["setosa", "virginica"],
            "scores.values": [[0.25, 0.75], [1, 0.5]],
            "rows.0": [0.75, 0.25],
            "rows.1": [0.5, 1],
        }


def test_run_writes_to_directory_named_like_archive(run_command):
    run_command("run classifier.onnx -i x.npy -o out.npz/")
    assert Path("out.npz/output_2.pb").is_file()
