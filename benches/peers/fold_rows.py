"""Benchmarks of constant folding, timed as whole processes."""

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import dlferry
import exports
import fold_models
import numpy as np
import onnx
from fold_peer import MODULES
from fold_verify import assert_bit_identical, count_operators, create_session
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from run_rows import export_model
from timing import DLFERRY, Row, measure_medians

# A child inherits its parent's peak RSS, so a small launcher process spawns the command.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss << 10)
sys.exit(status != 0)
"""
# Maps each row title to the export's name and its `dlferry fold` flags.
EXPORTS = {
    "DistilBERT by dynamo": ["distilbert_dynamo"],
    "distilgpt2 by dynamo": ["distilgpt2_dynamo"],
    "distilgpt2": ["distilgpt2"],
    "t5-small": ["t5"],
    "ResNet-50 with `--fuse`": ["resnet50", "--fuse"],
}
Command = list[str | Path]


@dataclass
class Cost:
    seconds: float
    peak: float
    import_seconds: float


def make_fold_command(source: Path, target: Path, *flags: str) -> Command:
    return [os.environ["DLFERRY_BENCH_COMMAND"], "fold", source, target, *flags]


def make_copy_command(source: Path | str, target: Path) -> Command:
    return ["cp", "--reflink=never", source, target]


def measure_commands(
    commands: dict[str, Command],
    output_directory: Path,
    rounds: int,
    check_output: Callable[[str], None],
) -> dict[str, Cost]:
    """Runs `commands` in alternating rounds and returns the median cost of each.

    `output_directory` is emptied before each run, and `check_output` is called in the last round.
    """
    runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in commands}
    for round_index in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(output_directory, ignore_errors=True)
            output_directory.mkdir()
            os.sync()
            process = subprocess.run(
                [sys.executable, "-S", "-c", LAUNCHER, *command], capture_output=True, text=True
            )
            assert process.returncode == 0, f"{name}: {process.stderr}"
            *before, last = process.stdout.splitlines()
            runs[name].append(
                (*map(float, last.split()), float(before[-1]) if name in MODULES else 0)
            )
            if round_index == rounds - 1:
                check_output(name)
    shutil.rmtree(output_directory)
    return {
        name: Cost(*map(statistics.median, zip(*series, strict=True)))
        for name, series in runs.items()
    }


def make_peer_commands(names: list[str], source: Path, target: Path) -> dict[str, Command]:
    return {
        name: [sys.executable, Path(__file__).with_name("fold_peer.py"), name, source, target]
        for name in names
    }


def count_nodes(path: Path) -> int:
    operator_counts = count_operators(onnx.load(path, load_external_data=False))
    return int(operator_counts.total() - operator_counts["Constant"])


def describe_result(path: Path, feeds: dict[str, np.ndarray], expected: np.ndarray) -> str:
    [actual, *_] = create_session(path).run(None, feeds)
    is_close = actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4)
    return f"{count_nodes(path)} nodes left{'' if is_close else ', other output'}"


def format_peer_label(name: str, cost: Cost, notes: dict[str, str]) -> str:
    return (
        f"{name} ({notes[name]}; {cost.import_seconds:.2f} s is import)"
        if name in MODULES
        else f"`{name}`"
    )


def make_peak_memory_row(work: str, peak: float, model: Path) -> Row:
    """Returns a row that compares `peak` memory with the size of the model's data file."""
    return Row(work, peak, "the size of the weights", Path(f"{model}.data").stat().st_size, "B")


def measure_published(directory: Path) -> Iterator[Row]:
    target = directory / "out/folded.onnx"
    for model in ["minilm", "piper", "kokoro"]:
        source, feeds, notes = directory / f"{model}.onnx", fold_models.make_feeds(model, 1, 6), {}
        fold_models.link_published_model(directory, model)
        [expected, *_] = create_session(source).run(None, feeds)

        def check_output(
            name: str, source=source, feeds=feeds, expected=expected, notes=notes
        ) -> None:
            if name == DLFERRY:
                assert_bit_identical(source, target, [feeds])
            if name != "cp":
                notes[name] = describe_result(target, feeds, expected)

        fast_commands = {DLFERRY: make_fold_command(source, target)} | make_peer_commands(
            ["ORT", "onnxsim"], source, target
        )
        cost = measure_commands(
            fast_commands | {"cp": make_copy_command(source, target)},
            target.parent,
            5,
            check_output,
        )
        cost |= measure_commands(
            make_peer_commands(["onnxslim", "onnxscript", "graphsurgeon"], source, target),
            target.parent,
            1,
            check_output,
        )
        dlferry_cost = cost.pop(DLFERRY)
        for name, peer_cost in cost.items():
            yield Row(
                f"fold {model} ({notes[DLFERRY]})",
                dlferry_cost.seconds,
                format_peer_label(name, peer_cost, notes),
                peer_cost.seconds,
            )
        yield Row(f"fold {model}: peak memory", dlferry_cost.peak, "ORT", cost["ORT"].peak, "B")


def measure_raw_exports(directory: Path) -> Iterator[Row]:
    target, peer = directory / "out/folded.onnx", "onnxscript's optimize"
    for title, (name, *flags) in EXPORTS.items():
        source, feeds, notes = export_model(name), exports.make_feeds(name, exports.SIZES[1]), {}
        [expected] = create_session(source).run(None, feeds)

        def check_output(tool: str, case=(source, feeds, expected, flags), notes=notes) -> None:
            source, feeds, expected, flags = case
            if tool == DLFERRY and not flags:
                assert_bit_identical(source, target, [feeds])
            try:
                notes[tool] = describe_result(target, feeds, expected)
            except InvalidArgument:
                if tool == DLFERRY:
                    raise
                notes[tool] = f"{count_nodes(target)} nodes left, which do not load"

        commands = {DLFERRY: make_fold_command(source, target, *flags)} | make_peer_commands(
            [peer], source, target
        )
        dlferry_cost, peer_cost = measure_commands(
            commands, target.parent, 3, check_output
        ).values()
        work = f"fold {title}, {count_nodes(source)} nodes ({notes[DLFERRY]})"
        yield Row(
            work, dlferry_cost.seconds, format_peer_label(peer, peer_cost, notes), peer_cost.seconds
        )


def measure_large_model(directory: Path) -> Iterator[Row]:
    source, target, notes = directory / "big.onnx", directory / "out/folded.onnx", {}
    fold_models.write_large_model(source, 48)

    def check_output(name: str) -> None:
        if name != "cp":
            notes[name] = f"{count_nodes(target)} nodes left"
        if name == DLFERRY:
            fold_models.verify_large_model(target, 48)

    cost = measure_commands(
        {
            DLFERRY: make_fold_command(source, target, "--max-growth", "unlimited"),
            "cp": make_copy_command(f"{source}.data", target),
        },
        target.parent,
        3,
        check_output,
    )
    # The other peers take a minute or more each, and up to 12 GiB.
    cost |= measure_commands(
        make_peer_commands(["onnxscript", "ORT"], source, target), target.parent, 1, check_output
    )
    dlferry_cost = cost.pop(DLFERRY)
    for name, peer_cost in cost.items():
        yield Row(
            f"fold big, 2.5 GiB ({notes[DLFERRY]})",
            dlferry_cost.seconds,
            format_peer_label(name, peer_cost, notes),
            peer_cost.seconds,
        )
    yield make_peak_memory_row("fold big: peak memory", dlferry_cost.peak, source)


def make_chain_graph(count: int) -> tuple[onnx.GraphProto, int]:
    """Builds a graph in which half the nodes are a foldable chain and half depend on the input."""
    nodes = [
        helper.make_node("Sin", [f"{kind}{i}"], [f"{kind}{i + 1}"])
        for i in range(count // 2)
        for kind in "cx"
    ]
    nodes.append(helper.make_node("Add", [f"c{count // 2}", f"x{count // 2}"], ["y"]))
    return make_graph(
        nodes, [numpy_helper.from_array(np.ones(2, np.float32), "c0")]
    ), count // 2 + 1


def make_many_initializers_graph(count: int) -> tuple[onnx.GraphProto, int]:
    weights = [
        numpy_helper.from_array(np.full(2, i + 1, np.float32), f"w{i}") for i in range(count)
    ]
    nodes = [helper.make_node("Add", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(count)]
    nodes[-1].output[0] = "y"
    return make_graph(nodes, weights), count


def make_large_weight_graph(count: int) -> tuple[onnx.GraphProto, int]:
    """Builds a Transpose of a weight with `count` rows of 4 KiB."""
    weight = numpy_helper.from_array(
        np.arange(count * 1024, dtype=np.float32).reshape(count, 1024), "w"
    )
    nodes = [
        helper.make_node("Transpose", ["w"], ["t"]),
        helper.make_node("Gather", ["t", "i"], ["y"]),
    ]
    graph = make_graph(nodes, [weight])
    graph.input.append(helper.make_tensor_value_info("i", TensorProto.INT64, []))
    graph.output[0].type.tensor_type.shape.dim[0].dim_value = count
    return graph, 1


def make_graph(nodes: list[onnx.NodeProto], weights: list[TensorProto]) -> onnx.GraphProto:
    value_infos = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])] for name in ["x0", "y"]
    ]
    return helper.make_graph(nodes, "growth", *value_infos, weights)


def measure_scaling(directory: Path) -> Iterator[Row]:
    cases = {
        "a chain of 100,000 nodes": make_chain_graph,
        "100,000 small initializers": make_many_initializers_graph,
        "a weight of 400 MB": make_large_weight_graph,
    }
    target = directory / "folded.onnx"
    for name, build_graph in cases.items():
        functions = {}
        for count in [10_000, 100_000]:
            (graph, expected_node_count), source = build_graph(count), directory / f"{count}.onnx"
            onnx.save(
                helper.make_model(
                    graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]
                ),
                source,
            )
            # Folding in this process keeps the startup time out of the ratio.
            functions[str(count)] = lambda source=source: dlferry.fold(source, target)
            functions[str(count)]()
            assert count_nodes(target) == expected_node_count
        small, large = measure_medians(
            functions, 5, 1, lambda: target.unlink(missing_ok=True)
        ).values()
        yield Row(f"growth: fold {name}", large, "ten times a tenth of it", 10 * small)
