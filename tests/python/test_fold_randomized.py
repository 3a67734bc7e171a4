"""Tests that shape rules are sound, and that folding respects limits and avoids crashing nodes."""

# Long lines keep the ONNX text of each model readable.
# ruff: noqa: E501
import os

import numpy as np
import pytest
import single_node_models
from fold_helpers import (
    fold_and_verify,
    format_operators,
    get_skip_reasons,
    make_random_array,
    parse_graph,
)
from onnx import helper
from single_nodes import GENERATORS

# Set DLFERRY_SINGLE_NODES to test more seeds per operator.
SEEDS = range(int(os.environ.get("DLFERRY_SINGLE_NODES", "30")))


@pytest.mark.parametrize("operator", GENERATORS)
def test_static_evaluation_matches_runtime_on_random_nodes(operator):
    assert sum(single_node_models.check_operator(operator, seed) for seed in SEEDS) > 0


@pytest.mark.parametrize(
    "body",
    ["b = Mul(a, k) y = Abs(b)", "b = Mul(a, k) y = Div(b, k)", "b = Add(a, k) y = Max(a, b)"],
)
def test_fold_preserves_overflow_of_runtime_integer(body):
    model = parse_graph(
        f"(int64 x) => (int64 y) {{ a = Max(x, zero) {body} }}", zero=0, k=1_000_003
    )
    fold_and_verify(model, *({"x": np.array(x)} for x in (5, 10**13, 2**63 - 1)))


def test_fold_preserves_overflow_of_dimension_power():
    text = "(bool[n] x) => (int64 y) { n = Size(x) a = Mul(n, n) b = Mul(a, a) y = Abs(b) }"
    fold_and_verify(parse_graph(text), {"x": np.zeros(60_000, bool)})


def test_fold_preserves_double_precision_of_reduce_prod():
    text = """(int64[2] v) => (int64 all, int64 pair) { all = ReduceProd<keepdims = 0>(v)
        a = Gather(v, zero) b = Gather(v, one) pair = Mul(a, b) }"""
    fold_and_verify(parse_graph(text, zero=0, one=1), {"v": np.full(2, 2**31 + 1)})


def test_fold_does_not_bound_dimensions_of_empty_tensor():
    text = """(int64[1] n) => (float[?, ?] e, bool[1] y) {
        s = Concat<axis = 0>(zero, n) e = ConstantOfShape(s) y = Less(n, large) }"""
    fold_and_verify(parse_graph(text, zero=[0], large=[2**41]), {"n": np.array([2**42])})


def test_fold_ignores_declared_shape_of_sequence_elements():
    text = "(seq(float[2]) s) => (int64[1] y) { item = SequenceAt(s, zero) y = Shape(item) }"
    fold_and_verify(parse_graph(text, zero=0), {"s": [make_random_array(3)]})


def test_fold_evaluates_split_whose_outputs_are_requested_separately():
    parts = [f"p{index}" for index in range(40)]
    rows = " ".join(f"r{part} = Gather(x, {part})" for part in parts)
    text = f"""(float[n] x) => (float[?] y) {{ {", ".join(parts)} = Split<num_outputs = 40>(table)
        {rows} y = Sum({", ".join(f"r{part}" for part in parts)}) }}"""
    assert "Split" not in format_operators(
        fold_and_verify(parse_graph(text, table=np.arange(160)), {"x": make_random_array(160)})
    )


def test_fold_keeps_attention_dims_dynamic_if_batch_dims_may_differ():
    text = """(float[a, 3, 3, 1] q, float[b, 3, 2, 1] k, float[b, 3, 2, 7] v) => (int64[1] m, int64[1] n) {
        y, keys, values = Attention(q, k, v) m = Shape<end = 1>(y) n = Shape<end = 1>(keys) }"""
    feeds = {
        "q": make_random_array(2, 3, 3, 1),
        "k": make_random_array(1, 3, 2, 1),
        "v": make_random_array(1, 3, 2, 7),
    }
    fold_and_verify(parse_graph(text, opset=27), feeds)


def test_fold_preserves_attention_key_dim_derived_from_element_count():
    text = """(float[1, a, b] q, float[c, d, 1] k, float[e, 3, f] v) => (int64[1] n) {
        y, keys, values = Attention<q_num_heads = 1, kv_num_heads = 1>(q, k, v) n = Shape<start = 3>(keys) }"""
    fold_and_verify(
        parse_graph(text, opset=27),
        {
            "q": make_random_array(1, 2, 6),
            "k": make_random_array(6, 1, 1),
            "v": make_random_array(6, 3, 2),
        },
    )


def test_fold_preserves_resize_of_empty_image_with_aspect_ratio_policy():
    text = """() => (float[?, ?, ?, ?] y) {
        y = Resize<keep_aspect_ratio_policy = "not_smaller">(w, "", "", sizes) }"""
    fold_and_verify(parse_graph(text, w=make_random_array(0, 5, 1, 4), sizes=[0, 0, 0, 2]), {})


def test_fold_scopes_dimension_constraint_to_its_branch():
    model = parse_graph(
        """(float[n] x, bool c) => (float[?] y, bool[1] short) { y = If(c) <
            then_branch = t () => (float[?] p) { p = Pad(x, cut) },
            else_branch = e () => (float[?] q) { q = Neg(x) }>
            n = Shape(x) short = Less(n, three) }""",
        cut=[0, -3],
        three=[3],
    )
    fold_and_verify(
        model,
        {"x": make_random_array(2), "c": np.array(False)},
        {"x": make_random_array(5), "c": np.array(True)},
    )


def test_fold_keeps_reshape_with_allowzero_and_inferred_dim():
    text = """(float[n, m] x) => (float[?, ?] y) {
        m = Shape<start = 1>(x) t = Concat<axis = 0>(rest, m) y = Reshape<allowzero = 1>(x, t) }"""
    fold_and_verify(
        parse_graph(text, rest=[-1]),
        *({"x": make_random_array(*shape)} for shape in [(2, 3), (2, 0), (0, 0)]),
    )


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_fold_evaluates_resize_with_empty_scales(opset):
    text = "() => (float[1, 1, 3, 3] y) { y = Resize(w, none, none, sizes) }"
    model = parse_graph(
        text,
        opset=opset,
        w=make_random_array(1, 1, 2, 2),
        none=make_random_array(0),
        sizes=[1, 1, 3, 3],
    )
    assert format_operators(fold_and_verify(model, {})) == ""


@pytest.mark.parametrize("attributes", [{"value_float": 3}, {"value_int": 3.5}, {"value_int": [3]}])
def test_fold_takes_constant_dtype_from_attribute_type(attributes):
    model = parse_graph("(float[2] x) => (float[2] y) { c = Cast<to = 1>(k) y = Add(x, c) }")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], **attributes))
    assert format_operators(fold_and_verify(model, {"x": make_random_array(2)})) == "Add"


TRAINING_NODE = "y, m, v = BatchNormalization<training_mode = 1>(x, one, zero, {}, var)"


@pytest.mark.parametrize(
    "body",
    [
        TRAINING_NODE.format("mean"),
        "view = Reshape(mean, two) " + TRAINING_NODE.format("view"),
        "fresh = Abs(zero) same = Abs(zero) y0, m, v = my.Train(x, one, zero, fresh, var) "
        "y = Add(y0, same)",
    ],
)
def test_fold_does_not_treat_training_statistics_as_constants(body):
    model = parse_graph(
        f"(float[2, 2] x) => (float[2, 2] y, float[2] m) {{ {body} }}",
        "Train (x, one, zero, mean, var) => (y, m, v) { " + TRAINING_NODE.format("mean") + " }",
        **dict.fromkeys(["one", "var"], np.ones(2, np.float32)),
        **dict.fromkeys(["zero", "mean"], np.zeros(2, np.float32)),
        two=[2],
    )
    fold_and_verify(model, *[{"x": make_random_array(2, 2)}] * 3)


def test_fold_prefers_builtin_operator_to_function_of_same_name():
    function = """<domain: "com.microsoft", opset_import: ["": 21]>
        Gelu (p) => (r) { r = Concat<axis = 0>(p, p) }"""
    text = "(float[2] x) => (int64[1] y) { r = com.microsoft.Gelu(x) y = Shape(r) }"
    fold_and_verify(parse_graph(text, function), {"x": make_random_array(2)})


@pytest.mark.parametrize(
    "body",
    [
        "r = my.Divide(least, back)",
        'r = Einsum<equation = "ab->a">(empty)',
        "u, r = Unique<axis = 0>(empty)",
        'none = Abs(zero) r = STFT(signal, one, "", none)',
        'unit = Abs(one) none = Sub(unit, one) r = STFT(signal, unit, "", none)',
    ],
)
def test_fold_skips_branch_node_that_would_crash_runtime(body):
    model = parse_graph(
        f"""(bool c) => (float[?] y) {{ y = If(c) <
            then_branch = t () => (float[] p) {{ {body} p = Cast<to = 1>(r) }},
            else_branch = e () => (float[?] q) {{ q = Cast<to = 1>(back) }}> }}""",
        "Divide (p, q) => (r) { r = Div(p, q) }",
        least=np.int32([-(2**31)]),
        back=np.int32([-1]),
        empty=make_random_array(2, 0),
        signal=make_random_array(1, 8, 1),
        zero=0,
        one=1,
    )
    assert get_skip_reasons(fold_and_verify(model, {"c": np.array(False)}))[0] == "unsupported"


def format_constant_of_shape(name, dtype, *shape):
    dims = ", ".join(map(str, shape))
    return f"""{name}_shape = Constant<value_ints = [{dims}]>()
        {name} = ConstantOfShape<value = {dtype}[1] {{1}}>({name}_shape)"""


EXPENSIVE_NODES = {
    "non_zero": ("memory", format_constant_of_shape("a", "bool", 10, 100, 100, 100), "r = NonZero(a)"),
    "unique": ("memory", format_constant_of_shape("a", "float", 10**6), "r = Unique(a)"),
    "strings": ("memory", "", "t = Tile(long, many) r = RegexFullMatch<pattern = \"x\">(t)"),
    "split": ("memory", format_constant_of_shape("a", "float", 300_000), "s = SplitToSequence(a) r = ConcatFromSequence<axis = 0, new_axis = 1>(s)"),
    "einsum": ("memory", format_constant_of_shape("a", "float", 12_000), 'r = Einsum<equation = "i,j,i,j->">(a, a, a, a)'),
    "columns": ("memory", format_constant_of_shape("a", "uint8", 1, 1, 400, 400) + format_constant_of_shape("k", "uint8", 1, 1, 80, 80), "r = ConvInteger(a, k)"),
    "batch": ("memory", format_constant_of_shape("a", "float", 1000, 1, 1, 1) + format_constant_of_shape("b", "float", 1, 1000, 1, 1), "r = MatMul(a, b)"),
    "powers": ("work", format_constant_of_shape("a", "float", 1, 1, 600, 600), "r = LpPool<kernel_shape = [230, 230], p = 3>(a)"),
    "function": ("memory", format_constant_of_shape("a", "float", 4000), "r = my.Outer(a)"),
    "pool": ("work", format_constant_of_shape("a", "float", 1, 1, 2000, 2000), "r = MaxPool<kernel_shape = [1000, 1000]>(a)"),
    "call": ("work", format_constant_of_shape("a", "float", 100, 1, 400, 800), "r = my.Slow(a)"),
}  # fmt: skip


@pytest.mark.parametrize("name", EXPENSIVE_NODES)
def test_fold_reports_node_that_exceeds_memory_or_work_limit(name):
    reason, setup, body = EXPENSIVE_NODES[name]
    model = parse_graph(
        f"""() => (float y) {{ {setup} {body} f = Cast<to = 1>(r) y = ReduceMax<keepdims = 0>(f) }}""",
        """Outer (a) => (r) { m = Einsum<equation = "i,j->ij">(a, a) r = ReduceSum(m) }""",
        """Slow (a) => (r) { r = MaxPool<kernel_shape = [100, 400]>(a) }""",
        long=np.array(["x" * 10_000], object),
        many=[50_000],
        zero=0,
    )
    limit = "32MiB" if reason == "memory" else None
    assert reason in get_skip_reasons(fold_and_verify(model, memory_limit=limit))
