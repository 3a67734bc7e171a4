"""Tests the options that change a folded model's interface, and those that restrict a fold."""

import json
import subprocess
import sys

import dlferry
import numpy as np
import onnx
import pytest
from fold_helpers import (
    fold_and_verify,
    format_operators,
    get_skip_reasons,
    make_random_array,
    parse_graph,
)
from fold_verify import create_session

X = {"x": make_random_array(2, 3)}
BRANCH = """(float[2, 3] x, bool[1] flag) => (float[2, 3] y) {
    y = If<then_branch = a () => (float[2, 3] p) { p = Neg(x) },
           else_branch = b () => (float[2, 3] q) { q = Abs(x) }>(flag) }"""


def run_model(model, feeds):
    onnx.checker.check_model(model, full_check=True)
    return create_session(model.SerializeToString()).run(None, feeds)


def get_input_names(model):
    return [info.name for info in model.graph.input]


def get_shapes(infos):
    dims = (info.type.tensor_type.shape.dim for info in infos)
    return [[dim.dim_param or dim.dim_value for dim in shape] for shape in dims]


def make_listed_weight_model(ir=6):
    text = "(float[2, 3] x, float[4, 3] w) => (float[2, 4] y) { t = Transpose(w) y = MatMul(x, t) }"
    return parse_graph(text, opset=11, ir=ir, w=make_random_array(4, 3))


def test_fold_reports_initializers_that_are_inputs():
    report = fold_and_verify(make_listed_weight_model(), X)
    assert (report.overridable_initializers, get_skip_reasons(report)) == (1, ["overridable"])
    assert "skipped 1 initializer" in str(report)
    assert "--freeze-initializers" in str(report)


@pytest.mark.parametrize("ir", [3, 6])
def test_freeze_initializers_folds_weight_and_removes_input(ir):
    report = fold_and_verify(make_listed_weight_model(ir), X, freeze_initializers=True, check=1)
    assert (format_operators(report), get_input_names(report.model)) == ("MatMul", ["x"])
    assert report.overridable_initializers == 0


def test_freeze_initializers_rejects_check_input_for_frozen_weight():
    options = {"freeze_initializers": True, "check_inputs": {"w": make_random_array(4, 3)}}
    with pytest.raises(ValueError, match='check input "w" is a constant'):
        dlferry.fold(make_listed_weight_model(), **options)


@pytest.mark.parametrize(
    ("value", "operator"), [(True, "Neg"), (0, "Abs"), ([1], "Neg"), (np.array([False]), "Abs")]
)
def test_input_values_removes_input_and_branch(tmp_path, value, operator):
    path = tmp_path / "out.onnx"
    assert dlferry.fold(parse_graph(BRANCH), path, input_values={"flag": value}, check=2).checked
    folded = onnx.load(path)
    assert [node.op_type for node in folded.graph.node] == [operator]
    assert get_input_names(folded) == ["x"]


@pytest.mark.parametrize("ir", [3, 10])
def test_input_values_fills_fixed_shape_with_scalar(ir):
    model = parse_graph(
        "(float[n, 3] x, float[n, 3] s) => (float[n, 3] y) { y = Mul(x, s) }", ir=ir
    )
    folded = dlferry.fold(model, input_values={"s": 0.1}, dims={"n": 2}, check=1).model
    assert get_input_names(folded) == ["x"]
    np.testing.assert_array_equal(run_model(folded, X)[0], X["x"] * np.float32(0.1))


def test_input_values_copies_array():
    model = parse_graph("(float[n] x, float[n] s) => (float[n] y) { y = Mul(x, s) }")
    scale = np.full(2000, 2, np.float32)
    folded = dlferry.fold(dlferry.Model(model), input_values={"s": scale}, check=1).model
    scale[:] = 0
    assert folded.weights["s"].numpy().min() == 2


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        ("int32", 0.5, "can represent, got 0.5"),
        ("bool", 2, "2"),
        ("uint8", 300, "300"),
        ("float[2]", [1, 2, 3], r"expected float32\[2\], got the shape \[3\]"),
        ("float[n]", 1, "a scalar cannot fill"),
        ("float", "one", "expected float32"),
    ],
)
def test_input_values_rejects_value_that_does_not_fit(declared, value, message):
    model = parse_graph(f"({declared} v) => ({declared} y) {{ y = Identity(v) }}")
    with pytest.raises(dlferry.Error, match=f'input "v".*{message}'):
        dlferry.fold(model, input_values={"v": value})


@pytest.mark.parametrize(
    ("declared", "options", "expected"),
    [
        ("past + new", {"dims": {"past": 7, "new": 2}}, 9),
        ("past + new", {"input_shapes": {"a": [7], "b": [2]}}, 9),
        ("past + new", {"dims": {"new": 2}}, "past + 2"),
        ("new+past", {"input_shapes": {"a": [None]}}, "new+past"),
    ],
)
def test_fold_evaluates_dimension_expression(declared, options, expected):
    text = "(float[past] a, float[new] b, float[t] m) => (float[t] y) { y = Neg(m) }"
    model = parse_graph(text)
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = declared
    assert get_shapes(dlferry.fold(model, check=1, **options).model.graph.input)[2] == [expected]


def test_input_shapes_names_and_renames_dynamic_dimensions():
    model = parse_graph("(float[?, old] x) => (float[?, old] y) { y = Neg(x) }")
    report = dlferry.fold(model, input_shapes={"x": ["n", "new"]}, check_dims={"n": 4})
    assert get_shapes(report.model.graph.input) == [["n", "new"]]
    assert get_shapes(report.model.graph.output)[0][1] == "new"
    assert (report.checked, report.checked_samples) == (1, 0)


def make_quantized_model():
    text = """(float[2, 3] x) => (float[2, 2] y) {
        t = Transpose(w) [quantize] q = QuantizeLinear(t, s) d = DequantizeLinear(q, s)
        y = MatMul(x, d) }"""
    return parse_graph(text, w=make_random_array(2, 3), s=np.float32(0.1))


@pytest.mark.parametrize(
    "options", [{"keep_ops": ["QuantizeLinear", "Conv"]}, {"keep_nodes": ["quantize"]}]
)
def test_keep_options_retain_node_and_fold_its_inputs(options):
    assert "QuantizeLinear" not in format_operators(dlferry.fold(make_quantized_model())).split()
    report = fold_and_verify(make_quantized_model(), X, check=1, **options)
    assert format_operators(report) == "DequantizeLinear MatMul QuantizeLinear"
    assert get_skip_reasons(report) == ["kept", "quantized"]


@pytest.mark.parametrize(
    "body",
    [
        "k = Identity(x) y = Neg(k)",
        "k = Transpose(x) y = Transpose(k)",
        "t = Transpose(x) k = Transpose(t) y = Neg(k)",
        "a = Neg(x) k = Neg(x) y = Add(a, k)",
        "k = Shape(x) n = Neg(x) e = Expand(w, k) y = Add(n, e)",
        "k = MatMul(x, m) y = Add(k, w)",
        "p = MatMul(x, m) k = Add(p, w) y = Neg(k)",
    ],
)
def test_keep_nodes_prevents_rewrite_and_fusion(body):
    weights = {"w": make_random_array(3), "m": make_random_array(3, 3)}
    model = parse_graph(f"(float[2, 3] x) => (float[2, 3] y) {{ {body} }}", **weights)
    assert dlferry.fold(model, fuse=True).nodes_after < len(model.graph.node)
    report = fold_and_verify(model, X, keep_nodes=["k"], fuse=True, check=1)
    assert list(report.model.graph.node) == list(model.graph.node)


def test_keep_ops_retains_node_inside_constant_call():
    text = "(float[2, 3] x) => (float[2, 3] y) { c = my.Outer(w) y = Add(x, c) }"
    functions = "Outer (a) => (b) { b = my.Inner(a) }", "Inner (a) => (b) { b = Exp(a) }"
    model = parse_graph(text, *functions, w=make_random_array(3))
    assert format_operators(dlferry.fold(model)) == "Add"
    assert "Exp" in format_operators(fold_and_verify(model, X, keep_ops=["Exp"]))


def test_skip_rewrites_accepts_every_name_in_report():
    text = """(float[2, 3] x) => (float[2, 3] y) {
        i = Identity(x) a = Relu(i) b = Relu(a) p = MatMul(b, m) s = Add(p, v) y = Sub(w, s) }"""
    addend = make_random_array(2, 3)
    model = parse_graph(text, m=make_random_array(3, 3), v=addend, w=addend)
    report = dlferry.fold(model, fuse=True)
    assert {"no_op", "idempotent", "dedupe_constants", "fuse_matmul_add"} == set(report.rewrites)
    for name in report.rewrites:
        assert f"applied 1 {name}" in str(report)
        skipped = dlferry.fold(model, fuse=True, skip_rewrites=[name], check=1)
        assert name not in skipped.rewrites
        assert skipped.model != report.model
    assert "fused 1 Add into MatMul" in str(report)
    assert not dlferry.fold(model, fuse=True, skip_rewrites=["Add into MatMul"]).fused


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"keep_ops": ["QuantiseLinear"]}, "QuantizeLinear"),
        ({"keep_nodes": ["quantise"]}, "quantize"),
        ({"skip_rewrites": ["noop"]}, "no_op"),
        ({"input_values": {"X": 1}}, "x"),
        ({"input_shapes": {"X": [1, 3]}}, "x"),
    ],
)
def test_fold_suggests_nearest_name(options, nearest):
    with pytest.raises(dlferry.Error, match=f'the nearest is "{nearest}"'):
        dlferry.fold(make_quantized_model(), **options)


def test_inline_functions_exposes_fusion():
    text = "(float[2, 3] x) => (float[2, 3] y) { p = my.Product(x, m) y = Add(p, w) }"
    weights = {"w": make_random_array(3), "m": make_random_array(3, 3)}
    model = parse_graph(text, "Product (a, b) => (c) { c = MatMul(a, b) }", **weights)
    assert not dlferry.fold(model, fuse=True).fused
    report = dlferry.fold(model, inline_functions=True, fuse=True, check=1)
    assert (format_operators(report), len(report.model.functions)) == ("Gemm", 0)


FUNCTIONS = (
    """Leaky <alpha: float = 0.5> (x, high) => (y, unused) {
        t = LeakyRelu<alpha: float = @alpha>(x) y = Clip(t, , high) unused = Neg(t) }""",
    """Select <slope> (x, flag) => (y) {
        t = Neg(x)
        y = If<then_branch = a () => (float[2, 3] p) { p, u = my.Leaky<alpha: float = @slope>(t) },
               else_branch = b () => (float[2, 3] p) { p = Exp(t) }>(flag) }""",
)
CALLS = """(float[2, 3] x, bool flag) => (float[2, 3] y) {
    t = my.Select<slope = 0.25>(x, flag) p, u = my.Leaky(t, high) [last] y = my.Select(p, flag) }"""


def test_inline_functions_binds_attributes_and_renames_values():
    model = parse_graph(CALLS, *FUNCTIONS, high=np.float32(-0.5))
    feeds = [X | {"flag": np.array(flag)} for flag in (False, True)]
    report = fold_and_verify(model, *feeds, inline_functions=True, check=1)
    assert not report.model.functions
    assert "my" not in [opset.domain for opset in report.model.opset_import]


def test_inline_functions_skips_kept_call():
    model = parse_graph(CALLS, *FUNCTIONS, high=np.float32(-0.5))
    feeds = X | {"flag": np.array(True)}
    report = fold_and_verify(model, feeds, inline_functions=True, keep_nodes=["last"])
    assert [node.name for node in report.model.graph.node if node.domain] == ["last"]


def test_fold_command_accepts_interface_flags(tmp_path):
    text = """(float[1, 3] x, float[3] w, bool[1] flag, float[2] pair, int64 rate, string name)
        => (float[1, 3] y, float[2] z, string s) {
        n = Neg(w) e = Exp(n) c = my.Call(x, e) i = Identity(c) y = Where(flag, i, x)
        f = Cast<to = 1>(rate) z = Mul(pair, f) s = Identity(name) }"""
    function = "Call (a, b) => (c) { c = Add(a, b) }"
    onnx.save(parse_graph(text, function, w=np.zeros(3, np.float32)), tmp_path / "m.onnx")
    np.save(tmp_path / "rate.npy", np.int64(4))
    flags = """--freeze-initializers --inline-functions --keep-op Exp,Where --keep-node f
        --skip-rewrite no_op --input-shape x:batch,3 --input-value flag=True --check 1 --json
        --input-value pair=0.5,2 --input-value rate=rate.npy --input-value name=a=1"""
    command = [sys.executable, "-m", "dlferry", "fold", "m.onnx", "out.onnx", *flags.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["checked_samples"] == 3
    folded = onnx.load(tmp_path / "out.onnx")
    assert get_shapes(folded.graph.input) == [["batch", 3]]
    assert {"Exp", "Add", "Identity", "Where", "Cast"} <= {n.op_type for n in folded.graph.node}
    y, z, s = run_model(folded, X)
    np.testing.assert_array_equal(y, X["x"] + 1)
    assert (z.tolist(), s.item()) == ([2, 8], "a=1")
