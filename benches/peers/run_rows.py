"""Benchmarks of sustained runs and startup against onnxruntime, with one process per session."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import dlferry
import fold_models
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from timing import DLFERRY, Row

ROOT = Path(__file__).parents[2]
PEER = "onnxruntime"
Metrics = dict[str, float]


class Worker:
    """A session process. It is stopped between rounds, so its spinning threads use no CPU."""

    def __init__(self, arguments: Sequence[object]) -> None:
        command = [sys.executable, Path(__file__).with_name("run_worker.py"), *map(str, arguments)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def read_metrics(self) -> dict[str, Any]:
        assert self.process.stdout
        metrics: dict[str, Any] = json.loads(self.process.stdout.readline())
        self.process.send_signal(signal.SIGSTOP)
        return metrics

    def time_calls(self, calls: int) -> dict[str, Any]:
        self.process.send_signal(signal.SIGCONT)
        print(calls, file=self.process.stdin, flush=True)
        return self.read_metrics()

    def finish(self) -> dict[str, Any]:
        self.process.send_signal(signal.SIGCONT)
        metrics: dict[str, Any] = json.loads(self.process.communicate()[0])
        return metrics


def measure_workers(
    implementations: Mapping[str, Sequence[object]], calls: int, rounds: int = 6, processes: int = 3
) -> dict[str, Metrics]:
    """Returns each implementation's median metrics, and asserts that outputs are bit-identical."""
    series: dict[str, dict[str, list[Any]]] = {name: defaultdict(list) for name in implementations}

    def record_metrics(name: str, metrics: dict[str, Any]) -> None:
        for key, value in metrics.items():
            series[name][key].append(value)

    for _ in range(processes):
        with contextlib.ExitStack() as exit_stack:
            workers = {}
            for name, arguments in implementations.items():
                workers[name] = Worker([name, *arguments])
                exit_stack.callback(workers[name].process.kill)
                record_metrics(name, workers[name].read_metrics())
            # ONNX Runtime replans its memory in the second run, so the first round is a warm-up.
            for is_counted in [False] + [True] * rounds:
                for name, worker in workers.items():
                    metrics = worker.time_calls(calls)
                    record_metrics(name, metrics if is_counted else {})
            for name, worker in workers.items():
                record_metrics(name, worker.finish())
    digests = {digest for metrics in series.values() for digest in metrics.pop("digest")}
    assert len(digests) == 1, "the implementations' output digests differ"
    return {
        name: {key: statistics.median(values) for key, values in metrics.items()}
        for name, metrics in series.items()
    }


def make_run_row(work: str, peer: str, dlferry_metrics: Metrics, peer_metrics: Metrics) -> Row:
    first_run, peak = ((dlferry_metrics[key], peer_metrics[key]) for key in ["first", "peak"])
    return Row(
        work, dlferry_metrics["seconds"], peer, peer_metrics["seconds"], "s", first_run, peak
    )


def measure_sustained_runs(label: str, work: str, model: Path, calls: int) -> Iterator[Row]:
    for threads, description in [(1, "one thread"), (2, "two threads")]:
        metrics = measure_workers(dict.fromkeys([DLFERRY, PEER], (work, model, threads)), calls)
        yield make_run_row(f"{label}, {description}", PEER, metrics[DLFERRY], metrics[PEER])


def export_model(name: str) -> Path:
    """Exports the model `name` in the test environment, which has PyTorch, and returns its path."""
    command = [
        os.environ["DLFERRY_PYTHON"],
        "-c",
        f"import exports; exports.print_export_path({name!r})",
    ]
    return Path(subprocess.check_output(command, cwd=ROOT / "tests/oracles", text=True).strip())


def save_model(
    path: Path,
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, int],
    outputs: Sequence[str],
    weights: Sequence[TensorProto] = (),
) -> Path:
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info(name, dtype, None) for name, dtype in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        weights,
    )
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path


def measure_models(directory: Path) -> Iterator[Row]:
    for name in ["minilm", "piper"]:
        fold_models.link_published_model(directory, name)
    yield from measure_sustained_runs(
        "minilm, 32x128 tokens", "minilm 32", directory / "minilm.onnx", 1
    )
    yield from measure_sustained_runs("ResNet-50, batch 8", "resnet50", export_model("resnet50"), 1)
    yield from measure_sustained_runs(
        "distilgpt2, 256 tokens", "tokens 256", export_model("distilgpt2"), 1
    )
    yield from measure_sustained_runs("piper, 60 phonemes", "piper", directory / "piper.onnx", 3)


def measure_large_tensors(directory: Path) -> Iterator[Row]:
    node, floats = helper.make_node, TensorProto.FLOAT
    nodes = [
        node("Cast", ["x"], ["cast"], to=floats),
        node("Div", ["cast", "scale"], ["scaled"]),
        node("Transpose", ["scaled"], ["y"], perm=[2, 0, 1]),
    ]
    scale = numpy_helper.from_array(np.float32(255), "scale")
    model = save_model(directory / "frame.onnx", nodes, {"x": TensorProto.UINT8}, ["y"], [scale])
    yield from measure_sustained_runs(
        "a 1080p frame through Cast, Div and Transpose", "frame", model, 20
    )
    model = save_model(directory / "neg.onnx", [node("Neg", ["x"], ["y"])], {"x": floats}, ["y"])
    yield from measure_sustained_runs("Neg of 64 MiB", "neg", model, 20)
    nodes = [node("Concat", ["past", "row"], ["y"], axis=0)]
    model = save_model(directory / "concat.onnx", nodes, {"past": floats, "row": floats}, ["y"])
    yield from measure_sustained_runs("Concat onto a growing 32 MiB cache", "concat", model, 50)


def measure_many_inputs(directory: Path) -> Iterator[Row]:
    def save_neg_model(count: int) -> Path:
        nodes = [helper.make_node("Neg", [f"x{i}"], [f"y{i}"]) for i in range(count)]
        inputs = {node.input[0]: TensorProto.FLOAT for node in nodes}
        return save_model(
            directory / f"{count}.onnx", nodes, inputs, [node.output[0] for node in nodes]
        )

    yield from measure_sustained_runs(
        "60 tiny inputs and 60 outputs", "inputs 60", save_neg_model(60), 2000
    )
    metrics = measure_workers(
        dict.fromkeys([DLFERRY, PEER], ("inputs 60 numpy", save_neg_model(60), 1)), 2000
    )
    work = "the same with each output as a NumPy array, one thread"
    yield make_run_row(work, PEER, metrics[DLFERRY], metrics[PEER])
    for count in [1000, 10_000]:
        arguments = (f"inputs {count}", save_neg_model(count), 1)
        metrics = measure_workers(
            dict.fromkeys([DLFERRY, PEER], arguments), 20_000 // count, processes=1
        )
        yield make_run_row(f"{count:,} of each, one thread", PEER, metrics[DLFERRY], metrics[PEER])


def build_decoder(directory: Path) -> Path:
    model = directory / "decoder.onnx"
    subprocess.run([sys.executable, ROOT / "examples/decode/build_model.py", model], check=True)
    return model


def measure_decoding(directory: Path) -> Iterator[Row]:
    model = build_decoder(directory)
    for threads, description in [(1, "one thread"), (2, "two threads")]:
        implementations = dict.fromkeys([DLFERRY, PEER], ("decode 64", model, threads))
        metrics = measure_workers(implementations, 1, rounds=2, processes=2)
        work = f"SmolLM2-135M decodes 64 tokens, {description}"
        yield make_run_row(work, f"{PEER}, caches fed back", metrics[DLFERRY], metrics[PEER])


def measure_startup(directory: Path) -> Iterator[Row]:
    fold_models.link_published_model(directory, "minilm")
    dlferry.fold(export_model("smollm2"), directory / "smollm2.onnx")
    cases = [("minilm", "minilm 1", "minilm"), ("SmolLM2-135M", "tokens 32", "smollm2")]
    for label, work, name in cases:
        model, cache = directory / f"{name}.onnx", directory / "cache"
        cold_worker = Worker([DLFERRY, work, model, 1, cache])
        cold_seconds = cold_worker.read_metrics()["start"]
        cold_worker.finish()
        os.sync()
        implementations = {DLFERRY: (work, model, 1, cache), PEER: (work, model, 1)}
        dlferry_metrics, peer_metrics = measure_workers(
            implementations, 3, rounds=3, processes=7
        ).values()
        for description, key, unit in [
            ("from a warm cache", "start", "s"),
            ("its processor time", "start_cpu", "s"),
            ("its private memory", "private", "B"),
            ("a run afterwards", "seconds", "s"),
        ]:
            yield Row(
                f"start {label}: {description}", dlferry_metrics[key], PEER, peer_metrics[key], unit
            )
        yield Row(f"start {label}: filling the cache", cold_seconds, PEER, peer_metrics["start"])
