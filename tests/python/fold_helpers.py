"""Parses models from ONNX text, folds them, and checks the result with onnx and onnxruntime."""

import warnings

import dlferry
import numpy as np
import onnx
from fold_verify import assert_bit_identical, count_operators
from onnx import numpy_helper


def parse_graph(text, *functions, opset=21, ir=10, **weights):
    """Parses `text`, a graph without a name. A function without a header gets the domain `my`."""
    imports = f'["": {opset}, "my": 1, "com.microsoft": 1, "ai.onnx.ml": 3]'
    header = f'<domain: "my", opset_import: {imports}> '
    bodies = (body if body.startswith("<") else header + body for body in functions)
    model = onnx.parser.parse_model(
        f"<ir_version: {ir}, opset_import: {imports}> main {text} {' '.join(bodies)}"
    )
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def fold_without_warnings(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return dlferry.fold(model, **options)


def fold_and_verify(model, *all_feeds, warns=(), **options):
    """Folds `model` and returns the report.

    Asserts that the folded model is valid, that its outputs are bit-identical on `all_feeds`, and
    that the report has one warning for each substring in `warns`.
    """
    report = fold_without_warnings(model, **options)
    assert len(report.warnings) == len(warns), report.warnings
    assert all(
        substring in warning for substring, warning in zip(warns, report.warnings, strict=True)
    )
    onnx.checker.check_model(report.model, full_check=True)
    assert_bit_identical(model.SerializeToString(), report.model.SerializeToString(), all_feeds)
    return report


def format_operators(report):
    return " ".join(sorted(count_operators(report.model).elements()))


def get_skip_reasons(report):
    return [node.reason for node in report.left]


def make_random_array(*shape, dtype=np.float32):
    return np.random.default_rng(0).uniform(1, 9, shape).astype(dtype)
