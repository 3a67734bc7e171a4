"""Test inputs that are slow to create. They are cached in target/, for all test processes."""

import pickle
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from filelock import FileLock

DIRECTORY = Path(__file__).parents[2] / "target/test-artifacts"


def get_or_create(name, create):
    """Returns the path of the artifact `name`, after calling `create(path)` if it is missing."""
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    path, temporary_path = DIRECTORY / name, DIRECTORY / f"{name}.tmp"
    with FileLock(DIRECTORY / f"{name}.lock"):
        if not path.exists():
            create(temporary_path)
            temporary_path.rename(path)
    return path


@cache
def load_operator_cases():
    """Returns ONNX's operator test cases. onnx takes over ten seconds to compute their outputs."""

    def write_cases(path):
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            path.write_bytes(pickle.dumps(collect_testcases()))

    name = f"operator-cases-onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    return pickle.loads(get_or_create(name, write_cases).read_bytes())
