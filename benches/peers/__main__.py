"""Benchmarks dlferry against its peers. `cargo xtask bench` sets up and runs this package."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests/oracles"))

import cast_rows
import checkpoint_rows
import edit_rows
import fold_rows
import infer_rows
import load_rows
import onnxruntime
import program_rows
import pytorch_rows
import report
import run_rows
import tensor_rows
import value_rows
from timing import Row, compare_timings

RESULTS_DIRECTORY = ROOT / "target/bench-results"


def measure_rust(_: Path) -> Iterator[Row]:
    command = ["cargo", "bench", "--quiet", "--bench", "calls"]
    for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines():
        yield Row(**json.loads(line))


def measure_import(_: Path) -> Iterator[Row]:
    def run_python(code: str) -> object:
        return subprocess.run([sys.executable, "-c", code], check=True)

    peers = {
        name: lambda name=name: run_python(f"import {name}") for name in ["onnx", "onnxruntime"]
    }
    yield from compare_timings(
        "start Python and import",
        lambda: run_python("import dlferry"),
        {"Python alone": lambda: run_python("")} | peers,
    )


def get_group_name(group: Callable[[Path], Iterator[Row]]) -> str:
    return group.__name__.removeprefix("measure_")


# The benchmark groups of each table in docs/performance.md, in document order.
TABLES = [
    [
        program_rows.measure_programs,
        program_rows.measure_caches,
        run_rows.measure_models,
        run_rows.measure_large_tensors,
        run_rows.measure_many_inputs,
        run_rows.measure_decoding,
    ],
    [run_rows.measure_startup],
    [
        tensor_rows.measure_files,
        load_rows.measure_loading,
        load_rows.measure_cold_loading,
        load_rows.measure_rust_loading,
        pytorch_rows.measure_pytorch_files,
        checkpoint_rows.measure_checkpoints,
        load_rows.measure_tiny_weights,
        checkpoint_rows.measure_conversion,
        checkpoint_rows.measure_large_directory,
        tensor_rows.measure_typed_fields,
        tensor_rows.measure_packing,
        tensor_rows.measure_byte_swap,
        tensor_rows.measure_gather,
        cast_rows.measure_casts,
        cast_rows.measure_tensor_calls,
        tensor_rows.measure_calls,
        value_rows.measure_values,
        measure_rust,
        measure_import,
    ],
    [
        fold_rows.measure_published,
        fold_rows.measure_raw_exports,
        fold_rows.measure_large_model,
        fold_rows.measure_scaling,
    ],
    [infer_rows.measure_inference],
    [edit_rows.measure_editing],
]
# The index in `TABLES` of the table that the chart shows.
CHART_TABLE_INDEX = 2
GROUPS = {get_group_name(group): group for table in TABLES for group in table}


def write_docs() -> None:
    """Rewrites each table whose groups all have results, and the chart if its table is one."""
    page = ROOT / "docs/performance.md"
    parts = re.split(r"(?m)(^\| work \|.*\n(?:\|.*\n)*)", page.read_text())
    for index, groups in enumerate(TABLES):
        files = [RESULTS_DIRECTORY / f"{get_group_name(group)}.json" for group in groups]
        if all(file.exists() for file in files):
            rows = [Row(**row) for file in files for row in json.loads(file.read_text())]
            parts[2 * index + 1] = report.format_table(rows) + "\n"
            if index == CHART_TABLE_INDEX:
                page.with_suffix(".svg").write_text(report.render_chart(rows))
    page.write_text("".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument(
        "--write-docs", action="store_true", help="write each group's latest results to docs/"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"unknown groups: {', '.join(unknown)}")
    # dlferry and its peers use the same ONNX Runtime, and no timing includes searching for it.
    os.environ["ORT_DYLIB_PATH"] = str(Path(onnxruntime.__file__).parent)
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    for name in arguments.groups or GROUPS:
        rows = []
        with tempfile.TemporaryDirectory(dir=RESULTS_DIRECTORY) as directory:
            for row in GROUPS[name](Path(directory)):
                if not rows:
                    print(f"\n{report.format_header(row)}")
                print(report.format_row(row), flush=True)
                rows.append(asdict(row))
        (RESULTS_DIRECTORY / f"{name}.json").write_text(json.dumps(rows))
    if arguments.write_docs:
        write_docs()


main()
