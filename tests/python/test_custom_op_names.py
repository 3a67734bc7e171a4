"""Tests custom operators that have the name of a built-in ONNX Runtime operator."""

import warnings

import dlferry
import numpy as np
import onnx.parser
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

HEADER = '<ir_version: 10, opset_import: ["": 21, "demo": 1]>'
# Uses the operator after a MatMul that starts fusions, in a chain, and on a loop-carried value.
GRAPH = """
    g (float[2, 2] x) => (float[2, 2] y) <int64 once = {1}, bool yes = {1}> {
        a = MatMul(x, x)
        b = demo.NAME(a)
        c = demo.NAME(b)
        d = Neg(c)
        e = Loop(once, yes, d) <body = body (int64 i, bool go, float[2, 2] p)
            => (bool go_on, float[2, 2] q) { go_on = Identity(go)  q = demo.NAME(p) }>
        y = Add(e, d)
    }
"""
X = np.array([[1, 2], [3, 4]], np.float32)


def create_session(name, **options):
    decorator = dlferry.custom_op(domain="demo", name=name, inputs=["float32"], outputs=["float32"])
    model = onnx.parser.parse_model(HEADER + GRAPH.replace("NAME", name))
    operator = decorator(lambda x: np.asarray(x) + 100)
    return dlferry.Session(model, ops=[operator], threads=1, **options)


def test_custom_op_with_any_builtin_name_runs_or_is_rejected():
    rejected, optimized = set(), set()
    for name in sorted({schema.name for schema in get_all_operator_schema()}):
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                session = create_session(name)
        except dlferry.Error as error:
            assert f"demo.{name} has the name of a built-in" in str(error)
            rejected.add(name)
            continue
        if not any("not optimized" in str(warning.message) for warning in caught):
            optimized.add(name)
        assert session.run(None, {"x": X})[0].tolist() == (100 - 2 * (X @ X + 200)).tolist(), name
    assert optimized == {"Crop", "Scale"}
    assert len(rejected) == 20


def test_custom_op_with_builtin_name_is_silent_without_optimization():
    with warnings.catch_warnings(action="error"):
        create_session("Where", optimize="none")


def test_custom_op_with_builtin_name_overrides_optimization_level_key():
    with pytest.warns(RuntimeWarning, match="not optimized"):
        create_session("Where", config={"session.graph_optimization_level": "enable_all"})


def test_custom_op_with_builtin_name_is_rejected_on_other_provider():
    with pytest.raises(ValueError, match="rename the operator"):
        create_session("Where", providers=["azure"])
