"""Tests that a default fold preserves every float16 rounding point."""

# ruff: noqa: E501

import re
from pathlib import Path

import dlferry
import fold_float16_graphs
import numpy as np
import onnx
import onnxruntime
import pytest
from fold_helpers import (
    fold_and_verify,
    fold_without_warnings,
    format_operators,
    get_skip_reasons,
    make_random_array,
    parse_graph,
)
from fold_verify import assert_bit_identical
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

X = {"x": make_random_array(4, 64, dtype=np.float16)}


@pytest.mark.parametrize("limit", [None, "200MiB", "20MiB"])
def test_fold_does_not_split_batch_between_float16_nodes(limit):
    text = "() => (float16[2048, 4096] y) { a = Sqrt(w) y = Sin(a) }"
    report = fold_and_verify(
        parse_graph(text, w=make_random_array(2048, 4096, dtype=np.float16)), {}, memory_limit=limit
    )
    assert format_operators(report) == ("Sin Sqrt" if limit == "20MiB" else "")


def test_fold_evaluates_float16_chain_longer_than_batch():
    chain = " ".join(
        f"v{index + 1} = {['Sin', 'Exp'][index % 2]}(v{index})" for index in range(600)
    )
    model = parse_graph(f"() => (float16[4, 64] v600) {{ {chain} }}", v0=X["x"])
    assert format_operators(fold_and_verify(model, {})) == ""


@pytest.mark.parametrize(("growth", "nodes"), [(None, "Cast Mul Sqrt"), ("unlimited", "Mul")])
def test_max_growth_does_not_move_rounding_point(growth, nodes):
    text = "(float s) => (float[1024, 1024] y) { a = Sqrt(w) b = Cast<to = 1>(a) y = Mul(s, b) }"
    model = parse_graph(text, w=make_random_array(1024, 1024, dtype=np.float16))
    report = fold_and_verify(model, {"s": np.ones((), np.float32)}, max_growth=growth)
    assert (format_operators(report), get_skip_reasons(report)) == (
        nodes,
        [] if growth else ["precision", "growth"],
    )


@pytest.mark.parametrize(
    "body",
    [
        "b = Sqrt(a) c = Identity(b) e = Identity(c) d = Sin(e)",
        "c = Identity(a) e = Identity(c) d = Sin(e)",
        "k = Constant<value_float = 0.1>() h = Cast<to = 10>(k) r = Sqrt(h) d = Mul(a, r)",
    ],
)
def test_fold_preserves_rounding_in_function_with_unknown_dtypes(body):
    text = "(float16[4, 64] x) => (float16[4, 64] y) { t = Tanh(x) y = my.F(t) }"
    fold_and_verify(parse_graph(text, f"F (a) => (d) {{ {body} }}"), X)


def test_fold_removes_no_op_from_function_if_model_has_no_float16():
    function = "F (a) => (d) { b = Sqrt(a) c = Identity(b) d = Sin(c) }"
    model = parse_graph("(float[2] x) => (float[2] y) { y = my.F(x) }", function)
    assert format_operators(fold_and_verify(model, {"x": make_random_array(2)})) == "F Sin Sqrt"


BRANCHES = """then_branch = t () => (float16[4, 64] p) { p = Transpose<perm = [0, 1]>(a) },
    else_branch = e () => (float16[4, 64] q) { q = Exp(a) }"""
EDITS = {
    "folded_producer": "k = ConstantOfShape<value = float16[1] {0}>(n) c = Max(k, a)",
    "folded_consumer": "c = Transpose(a) s = Shape(c) unused = Neg(s)",
    "unused_consumer": "c = Transpose(a) unused = Transpose(c)",
    "merged_nodes": "b = Max(a, x) d = Max(a, x) t = Flatten(d) c = Add(b, t)",
    "inlined_branch": f"c = If(yes) <{BRANCHES}>",
}


@pytest.mark.parametrize("name", EDITS)
def test_fold_reports_edit_that_may_change_rounding(name):
    text = (
        f"(float16[4, 64] x) => (float16[?, ?] y) {{ a = Mul(x, x) {EDITS[name]} y = Mul(c, c) }}"
    )
    model = parse_graph(text, n=[4, 64], yes=True)
    report = fold_and_verify(model, X)
    rounded = dlferry.fold(model, round_float16=True)
    assert "precision" in get_skip_reasons(report)
    assert rounded.nodes_after < report.nodes_after
    assert (rounded.left, rounded.warnings) == ([], [])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = Mul(x, x) c = Concat<axis = 0>(a, b)", "Concat Mul Mul"),
        ("s = Shape(a) z = ConstantOfShape<value = float16[1] {2}>(s) c = Add(a, z)", "Add Mul Mul"),
        ("t = Identity(x) u = Transpose(t) v = Transpose(u) c = Add(a, v)", "Add Mul Mul"),
        ("t = Transpose(a) unused = Shape(t) c = Concat<axis = 0>(t, t)", "Concat Mul Mul Transpose"),
        ("t = Transpose(w) c = MatMul(a, t)", "MatMul Mul Mul"),
    ],
    ids=["common_subexpression", "shape_of_promoted_node", "exact_values", "redundant_shape", "transposed_weight"],
)  # fmt: skip
def test_fold_applies_edit_that_preserves_rounding(body, expected):
    text = f"(float16[4, 64] x) => (float16[?, ?] y) {{ a = Mul(x, x) {body} y = Mul(c, c) }}"
    report = fold_and_verify(parse_graph(text, w=X["x"]), X)
    assert (format_operators(report), get_skip_reasons(report)) == (expected, [])


def test_fold_evaluates_constant_group_with_its_shape_anchor():
    text = """() => (float16[4, 64] y, int64[2] s) {
        a = Sqrt(w) t = Max(a, w) s = Shape(t) y = Sin(t) }"""
    assert format_operators(fold_and_verify(parse_graph(text, w=X["x"]), {})) == ""


def test_fold_retains_one_shape_after_layer_normalization():
    text = """(float16[n, 64] x) => (float16[?, 8, 8] y) {
        a = Add(x, bias) b = LayerNormalization(a, bias, bias) c = Mul(b, bias)
        s = Shape<end = 1>(b) unused = Shape(b) t = Concat<axis = 0>(s, heads) y = Reshape(c, t) }"""
    report = fold_and_verify(
        parse_graph(text, bias=make_random_array(64, dtype=np.float16), heads=[8, 8]), X
    )
    assert format_operators(report) == "Add LayerNormalization Mul Reshape Shape"
    assert [(node.op_type, node.reason) for node in report.left] == [("Shape", "precision")]


def assert_bit_identical_when_optimized(model, feeds):
    """Compares `model` and its fold at ONNX Runtime's default optimization level."""
    expected, actual = (
        onnxruntime.InferenceSession(variant.SerializeToString()).run(None, feeds)[0].tobytes()
        for variant in (model, fold_and_verify(model, feeds).model)
    )
    assert actual == expected


def test_fold_keeps_attention_scale_dependent_on_shape():
    text = """(float16[n, 7] x) => (float16[n, 7] y) {
        s = Shape(x) d = Gather(s, one) f = Cast<to = 1>(d) r = Sqrt(f) q = Reciprocal(r)
        h = Cast<to = 10>(q) scale = Sqrt(h) y = Mul(x, scale) }"""
    assert_bit_identical_when_optimized(
        parse_graph(text, one=1), {"x": make_random_array(64, 7, dtype=np.float16)}
    )


def test_fold_keeps_attention_scale_dependent_on_promoted_node():
    text = """(float16[64, 7] x) => (float16[64, 7] y) {
        r = Sqrt(d) f = Cast<to = 1>(r) q = Reciprocal(f)
        h = Cast<to = 10>(q) scale = Sqrt(h) y = Mul(x, scale) }"""
    model = parse_graph(text, d=np.float16(7))
    assert_bit_identical_when_optimized(model, {"x": make_random_array(64, 7, dtype=np.float16)})


def test_fold_keeps_normalization_scale_of_ones():
    text = """(float[n, 64] x) => (float[n, 64] y) {
        p = Pow(x, two) m = ReduceMean<axes = [-1]>(p) a = Add(m, epsilon) r = Sqrt(a)
        d = Div(x, r) scaled = Mul(d, ones) y = Neg(scaled) }"""
    weights = {"two": np.float32(2), "epsilon": np.float32(1e-5), "ones": np.ones(64, np.float32)}
    assert_bit_identical_when_optimized(
        parse_graph(text, opset=17, **weights), {"x": make_random_array(64, 64)}
    )


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_fold_preserves_bits_of_random_graphs(first_seed):
    for seed in range(first_seed, first_seed + 50):
        model, all_feeds = fold_float16_graphs.make_model(seed)
        fold_and_verify(model, *all_feeds)


def test_float16_kernel_lists_match_the_kernel_registry():
    path = Path(__file__).parents[2] / "crates/dlferry-graph/src/ops/float16_kernels.rs"
    native, promoted = (set(names.split()) for names in re.findall(r'"(.+)";', path.read_text()))
    registered = {
        kernel.op_name
        for kernel in get_all_opkernel_def()
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "")
        and any("tensor(float16)" in types for types in kernel.type_constraints.values())
    }
    assert native <= registered
    assert not promoted & registered
    for schema in onnx.defs.get_all_schemas_with_history():
        has_body = schema.has_function or schema.has_context_dependent_function
        assert not (schema.name in promoted and has_body), schema.name


def test_fold_edits_nodes_not_adjacent_to_float16_arithmetic():
    text = """(float16[4, 64] x, float[2] z) => (float16[4, 64] y, float[2] v, float[64, 4] u) {
        a = Sqrt(x) y = Sin(a) k = Neg(c) v = Add(z, k) t = Transpose(w) u = Cast<to = 1>(t) }"""
    model = parse_graph(text, c=make_random_array(2), w=X["x"])
    report = fold_and_verify(model, X | {"z": make_random_array(2)})
    assert format_operators(report) == "Add Sin Sqrt"


def test_fold_keeps_no_op_after_widening_cast():
    text = """(float16[4, 64] x) => (float[4, 64] y, float16[4, 64] b) {
        a = Tanh(x) b = Sin(a) c = Cast<to = 1>(b) y = Identity(c) }"""
    assert "Identity" in format_operators(fold_and_verify(parse_graph(text), X))


def test_fold_treats_consumer_of_widened_value_as_adjacent():
    text = """(float16[4, 64] x) => (float[4, 64] y, float[4, 64] c) {
        a = Sin(x) c = Cast<to = 1>(a) unused = Cast<to = 10>(c) y = Softmax(c) }"""
    assert get_skip_reasons(fold_and_verify(parse_graph(text), X)) == ["precision"]


def test_fold_keeps_no_op_before_casts_captured_by_branch():
    text = """(float16[4, 64] x, bool c) => (float16[4, 64] y) {
        d = Dropout(x) wide = Cast<to = 1>(d) v = Cast<to = 10>(wide) y = If(c) <
            then_branch = t () => (float16[4, 64] p) { p = Add(d, v) },
            else_branch = e () => (float16[4, 64] q) { q = Max(d, v) }> }"""
    fold_and_verify(parse_graph(text), X | {"c": np.array(True)})


@pytest.mark.parametrize("limit", [None, 3000])
def test_fold_rounds_value_captured_by_branch(limit):
    text = """(bool c) => (float16[4, 64] y) { v = Cast<to = 10>(w) y = If(c) <
        then_branch = t () => (float16[4, 64] p) { p = Sin(v) },
        else_branch = e () => (float16[4, 64] q) { q = Exp(v) }> }"""
    model = parse_graph(text, w=make_random_array(4, 64))
    folded = fold_without_warnings(model, memory_limit=limit).model
    assert_bit_identical(
        model.SerializeToString(), folded.SerializeToString(), [{"c": np.array(True)}]
    )


def test_fold_does_not_parse_integer_10_as_float16_dtype():
    function = "F (a) => (d) { k = Constant<value_int = 10>() b = Identity(a) d = Pow(b, k) }"
    model = parse_graph("(float[2] x) => (float[2] y) { y = my.F(x) }", function)
    assert format_operators(fold_and_verify(model, {"x": make_random_array(2)})) == "Constant F Pow"
