"""Tests `dlferry.compare` and the options that it shares with `fold`."""

import dlferry
import numpy as np
import onnx
import pytest
from fold_helpers import make_random_array, parse_graph
from fold_verify import create_session

LAYERS = (
    '["product"] a = MatMul(x, w) ["slope"] b = LeakyRelu<alpha = 0.1>(a) y = Add(b, v) z = Neg(x)'
)


def make_layered_model(
    nodes=LAYERS, signature="(float[n, 4] x) => (float[n, 3] y, float[n, 4] z)", **weights
):
    return parse_graph(
        f"{signature} {{ {nodes} }}",
        **{"w": make_random_array(4, 3) - 5, "v": make_random_array(3)} | weights,
    )


def list_changes(comparison):
    return [(change.part, change.name) for change in comparison.changes]


def test_compare_ignores_weight_storage(tmp_path):
    onnx.save(
        make_layered_model(), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0
    )
    typed_model = make_layered_model()
    typed_model.graph.initializer[1].CopyFrom(
        onnx.helper.make_tensor("v", 1, [3], make_random_array(3))
    )
    comparison = dlferry.compare(tmp_path / "a.onnx", typed_model, check=3)
    assert comparison
    assert (comparison.changes, comparison.checked, comparison.largest_difference) == ([], 3, 0)
    assert comparison.operators["MatMul"] == (1, 1)


def test_compare_reports_changed_weight_and_first_consumer():
    shifted = make_random_array(3) + np.float32([0, 0.25, 0])
    x = make_random_array(2, 4)
    comparison = dlferry.compare(
        make_layered_model(), make_layered_model(v=shifted), check=3, check_inputs={"x": x}
    )
    assert not comparison.matches
    assert list_changes(comparison) == [("weight", "v")]
    assert comparison.changes[0].difference.largest == 0.25
    [original_output, _], [modified_output, _] = (
        create_session(m.SerializeToString()).run(None, {"x": x})
        for m in (make_layered_model(), make_layered_model(v=shifted))
    )
    assert (
        comparison.outputs["y"].largest
        == np.abs(original_output.astype(float) - modified_output).max()
    )
    assert comparison.outputs["z"].mismatch is None
    node = comparison.first_differing_node
    assert (node.name, node.op_type, node.output, comparison.checked) == ("y", "Add", "y", 1)


def test_compare_applies_tolerances_to_changed_weight():
    shifted = make_random_array(3) + np.float32([0, 0.25, 0])
    assert dlferry.compare(make_layered_model(), make_layered_model(v=shifted), atol=0.3)
    assert not dlferry.compare(make_layered_model(), make_layered_model(v=shifted), rtol=1e-4)


def test_compare_reports_changed_attribute_with_and_without_runs():
    modified = make_layered_model(LAYERS.replace("0.1", "0.2"))
    assert dlferry.compare(make_layered_model(), modified).first_differing_node.name == "slope"
    static_comparison = dlferry.compare(make_layered_model(), modified, check=0)
    assert (
        bool(static_comparison),
        static_comparison.largest_difference,
        list_changes(static_comparison),
    ) == (False, None, [("node", "b")])
    assert "LeakyRelu(a, alpha=0.1) -> LeakyRelu(a, alpha=0.2)" in str(static_comparison)


def test_compare_reports_ancestor_of_mismatched_output_as_first_difference():
    def make_chain(unused_op, chain_op):
        steps = [f"x{i + 1} = {chain_op if i == 70 else 'Neg'}(x{i})" for i in range(100)]
        text = f"aside = {unused_op}(x0) z = Sub(aside, aside) {' '.join(steps)}"
        return parse_graph(f"(float[9] x0) => (float[9] z, float[9] x100) {{ {text} }}")

    assert (
        dlferry.compare(
            make_chain("Abs", "Neg"), make_chain("Neg", "Abs")
        ).first_differing_node.output
        == "x71"
    )


def test_compare_matches_fold_with_fixed_dims_in_either_order():
    model = make_layered_model(LAYERS.replace("y = Add(b, v)", "t = Neg(v) y = Sub(b, t)"))
    folded = dlferry.fold(model, dims={"n": 7}).model
    for pair in [(model, folded), (folded, model)]:
        comparison = dlferry.compare(*pair)
        assert comparison.matches
        assert {("input", "x"), ("node", "t"), ("weight", "t")} <= {*list_changes(comparison)}


@pytest.mark.parametrize(
    ("signature", "nodes", "message"),
    [
        ("(float[n, 4] x) => (float[n, 3] y)", LAYERS, "only the first model has this output"),
        (
            "(float[n, 4] u) => (float[n, 3] y, float[n, 4] z)",
            f"x = Neg(u) {LAYERS}",
            "the same inputs",
        ),
        (
            "(int32[n, 4] x) => (int32[n, 4] y, int32[n, 4] z)",
            "y = Neg(x) z = Neg(x)",
            "the second model fails",
        ),
        (
            "(float[n, 4] x) => (float[n, 4] y, float[n, 4] z)",
            "y = Abs(x) z = Neg(x)",
            "expected float32[3, 3]",
        ),
    ],
)
def test_compare_reports_interface_mismatch(signature, nodes, message):
    comparison = dlferry.compare(make_layered_model(), make_layered_model(nodes, signature))
    assert not comparison
    assert message in str(comparison)


def test_compare_distinguishes_signed_zeros_without_tolerance():
    zero, minus_zero = (
        parse_graph("(float x) => (float y) { y = Identity(c) }", c=np.float32(c))
        for c in (0.0, -0.0)
    )
    assert not dlferry.compare(zero, minus_zero)
    assert dlferry.compare(zero, minus_zero, atol=1e-30)


def test_compare_rejects_nan_at_any_tolerance():
    comparison = dlferry.compare(
        make_layered_model(), make_layered_model(v=np.float32([1, np.nan, 1])), atol=1e30
    )
    assert (bool(comparison), comparison.largest_difference) == (False, np.inf)


def test_compare_seeds_random_operators_identically():
    model = parse_graph("(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }")
    assert dlferry.compare(model, model, check=2)


def test_compare_rejects_invalid_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.onnx"):
        dlferry.compare(make_layered_model(), tmp_path / "none.onnx")
    with pytest.raises(dlferry.Error, match="atol must be"):
        dlferry.compare(make_layered_model(), make_layered_model(), atol=float("nan"))
    with pytest.raises(dlferry.Error, match='"q"'):
        dlferry.compare(
            make_layered_model(), make_layered_model(), check_inputs={"q": make_random_array(1)}
        )


def make_if_model(*pairs):
    attributes = ", ".join(
        f"{name}_branch = g () => (float[2] r) {{ r = {op}(x) }}" for name, op in pairs
    )
    return parse_graph(f"(float[2] x, bool c) => (float[2] y) {{ y = If(c) <{attributes}> }}")


def test_compare_pairs_nodes_within_each_branch():
    model = make_if_model(("then", "Abs"), ("else", "Neg"))
    assert dlferry.compare(model, make_if_model(("else", "Neg"), ("then", "Abs")), check=0)
    swapped = dlferry.compare(model, make_if_model(("else", "Abs"), ("then", "Neg")), check=0)
    assert list_changes(swapped) == [("node", "y.then_branch > r"), ("node", "y.else_branch > r")]


def test_compare_detects_reordered_function_inputs():
    call = "(float x) => (float y) { y = my.F(x, x) }"
    a, b = (
        parse_graph(call, f"F ({signature}) => (r) {{ r = Sub(p, q) }}")
        for signature in ["p, q", "q, p"]
    )
    assert list_changes(dlferry.compare(a, b, check=0)) == [("function", "my.F")]


def test_compare_distinguishes_non_utf8_names():
    a, b = (
        parse_graph(
            f"(float AAA, float BBB) => (float y) {{ y = Sub({order}) }}"
        ).SerializeToString()
        for order in ["AAA, BBB", "BBB, AAA"]
    )
    a, b = (model.replace(b"AAA", b"x\xffx").replace(b"BBB", b"x\xfex") for model in (a, b))
    assert not dlferry.compare(a, b, check=0)


def test_compare_detects_changed_attribute_without_type():
    a, b = make_layered_model(), make_layered_model(LAYERS.replace("0.1", "0.2"))
    for model in (a, b):
        model.graph.node[1].attribute[0].ClearField("type")
    assert not dlferry.compare(a, b, check=0)


def test_compare_warns_about_all_nan_output():
    model = parse_graph("(float[9] x) => (float y) { l = Log(x) y = ReduceSum<keepdims = 0>(l) }")
    with pytest.warns(RuntimeWarning, match='"y" was empty or all NaN'):
        assert dlferry.compare(model, model)


def test_check_dims_accepts_dimension_name_of_second_model():
    a, b = (
        parse_graph(f"(float[{n}] x) => (float[{n}] y) {{ y = {op}(x) }}")
        for n, op in [("n", "Abs"), ("k", "Exp")]
    )
    assert "of 7 values" in dlferry.compare(a, b, check_dims={"k": 7}).outputs["y"].mismatch


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: dlferry.fold(model, max_growth=-1), "max_growth must be.*got -1"),
        (lambda model: dlferry.fold(model, max_growth=0.05), "max_growth must be.*got 0.05"),
        (lambda model: dlferry.run_op("Relu", ops="lib.so"), r"such as \['lib.so'\]"),
        (lambda model: dlferry.fold(model, rtol=0.1), "need a check"),
        (lambda model: dlferry.fold(model, check_dims={"n": [1, 4]}), '"n" must be an int'),
        (lambda model: dlferry.infer(model, dims={"n": "4"}), '"n" must be an int'),
        (lambda model: dlferry.compare(model, model, check_inputs={"x": [[1]]}), 'input "x"'),
        (lambda model: dlferry.compare(model, model, ops="lib.so"), r"such as \['lib.so'\]"),
        (lambda model: dlferry.Session(model, providers="cpu"), r"such as \['cpu'\]"),
    ],
)
def test_option_validation_reports_invalid_value(call, message):
    with pytest.raises(dlferry.Error, match=message):
        call(make_layered_model())


class UnreadableArray:
    def __array__(self, *_, **__):
        raise KeyError("gone")


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"max_growth": -1}, TypeError, "max_growth"),
        ({"memory_limit": [1]}, TypeError, "memory_limit"),
        ({"dims": {"n": 2**70}}, OverflowError, 'dimension "n"'),
        ({"check_inputs": {"x": UnreadableArray()}}, KeyError, 'input "x"'),
    ],
)
def test_fold_raises_builtin_error_type_for_invalid_option(options, error_type, message):
    with pytest.raises(error_type, match=message):
        dlferry.fold(make_layered_model(), **options)


def test_max_growth_accepts_float():
    model = parse_graph(
        "() => (float[600, 600] y) { y = ConstantOfShape(s) }", s=np.array([600, 600])
    )
    skipped_counts = [
        len(dlferry.fold(model, max_growth=size).left) for size in [1e3, 1e9, float("inf")]
    ]
    assert skipped_counts == [1, 0, 0]


EMBEDDING = "(int64[n] ids) => (float[?, ?, 4] y) { i = Unsqueeze(ids, axes) y = Gather(NAME, i) }"


def make_embedding(table, name="table"):
    return parse_graph(EMBEDDING.replace("NAME", name), axes=[0], **{name: table})


def zero_rows(table, rows):
    table = table.copy()
    table[rows] = 0
    return table


@pytest.mark.parametrize("rows", [0, 999, slice(10, 990)], ids=["first", "last", "middle"])
def test_compare_generates_indices_across_whole_table(rows):
    table = make_random_array(1000, 4)
    comparison = dlferry.compare(make_embedding(table), make_embedding(zero_rows(table, rows)))
    assert comparison.outputs["y"].mismatch


def test_compare_generates_indices_within_bounds():
    text = """(int8[50] a, int64[50] b) => (float[50] y) { i = Cast<to = 7>(a)
        p = Gather(large, i) q = Gather(large, b) r = Gather(small, b) y = Sum(p, q, r) }"""
    model = parse_graph(text, large=make_random_array(1000), small=make_random_array(20))
    feeds = []

    def record_feeds(model_bytes, inputs):
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        feeds.append(arrays)
        return create_session(model_bytes).run(None, arrays)

    dlferry.fold(model, executor=record_feeds, check=1)
    assert [(feeds[0][name].min(), feeds[0][name].max()) for name in "ab"] == [(0, 127), (0, 19)]


@pytest.mark.parametrize("name", ["table", "renamed"])
def test_compare_rejects_changed_row_that_no_run_reads(name):
    table = make_random_array(1000, 4)
    first, second = make_embedding(table), make_embedding(zero_rows(table, 500), name)
    comparison = dlferry.compare(first, second, check_inputs={"ids": np.array([1, 2])})
    assert (comparison.matches, comparison.outputs["y"].mismatch) == (False, None)
    assert comparison.changes[-1].difference.mismatch.startswith("not exercised by the check")
    assert f'did not exercise every change to the weight "{name}"' in str(comparison)


def test_compare_matches_renamed_table():
    table = make_random_array(1000, 4)
    assert dlferry.compare(make_embedding(table), make_embedding(table, "renamed"))


@pytest.mark.parametrize(("rows", "expected"), [([], True), ([500], False)])
def test_compare_checks_every_row_of_converted_table(rows, expected):
    text = "(int64[n] ids) => (float[n] y) { e = Gather(table, ids) y = Cast<to = 1>(e) }"
    first = parse_graph(text, table=make_random_array(1000))
    second = parse_graph(text, table=zero_rows(make_random_array(1000, dtype=np.float16), rows))
    feeds = {"ids": np.array([1, 2])}
    assert dlferry.compare(first, second, check_inputs=feeds, atol=0.01).matches == expected


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Min(x, w)",
        """y = If(no) <then_branch = t () => (float[4] p) { p = Add(x, w) },
            else_branch = e () => (float[4] q) { q = Neg(x) }>""",
    ],
    ids=["unreached_bound", "untaken_branch"],
)
def test_compare_rejects_changed_weight_that_affects_no_output(nodes):
    text = f"(float[4] x) => (float[4] y) {{ {nodes} }}"
    first, second = (parse_graph(text, w=np.float32(w), no=False) for w in (6, 7))
    comparison = dlferry.compare(first, second, check=2)
    assert (comparison.matches, comparison.largest_difference) == (False, 0)


def test_compare_ignores_exercised_changes_within_the_tolerance():
    text = "(float[2] x) => (float[2] y) { y = Min(x, w) }"
    first, second = (parse_graph(text, w=np.float32(w)) for w in ([-5, 6], [-5.01, 7]))
    assert not dlferry.compare(first, second, atol=0.1)


def test_compare_matches_exercised_changes_that_cancel():
    text = "(float[n, 4] x) => (float[n, 3] y) { a = MatMul(x, w) y = Mul(a, scale) }"
    first, second = (
        parse_graph(text, w=make_random_array(4, 3) * k, scale=np.float32(1 / k)) for k in (1, 2)
    )
    comparison = dlferry.compare(first, second)
    assert (comparison.matches, len(comparison.changes)) == (True, 2)


UNTAKEN_BRANCH = """(float[4] x) => (float[4] y) { y = If(no) <
    then_branch = t () => (float[4] p) { NODES },
    else_branch = e () => (float[4] q) { q = Neg(x) }> }"""


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        UNTAKEN_BRANCH.replace("NODES", "p = Add(x, NAME)"),
        "(float[4] x) => (float[4] y) { a = Sub(x, NAME) y = Relu(a) }",
        """(float[n] x) => (float[n] y) { length = Shape(x) start = Sub(length, length)
            positions = Slice(NAME, start, length) y = Add(x, positions) }""",
    ],
    ids=["untaken_branch", "dead_relu", "position_table"],
)
def test_compare_pairs_renamed_weight(text, is_changed):
    first = parse_graph(text.replace("NAME", "old"), old=np.float32([5, 6, 7, 8]), no=False)
    second = parse_graph(
        text.replace("NAME", "new"), new=np.float32([5, 6, 7, 8 + is_changed]), no=False
    )
    comparison = dlferry.compare(first, second)
    assert (comparison.matches, comparison.largest_difference) == (not is_changed, 0)


@pytest.mark.parametrize(("last", "expected"), [(4.0001, True), (9.0, False)])
def test_compare_treats_constant_attribute_as_weight(last, expected):
    nodes = "c = Constant<value_floats = [1.0, 2.0, 3.0, {}]>() p = Add(x, c)"
    first, second = (
        parse_graph(UNTAKEN_BRANCH.replace("NODES", nodes.format(value)), no=False)
        for value in (4.0, last)
    )
    assert dlferry.compare(first, second, atol=0.01).matches == expected


@pytest.mark.parametrize(("rows", "expected"), [([], True), ([500], False)])
def test_compare_checks_every_row_of_folded_table(rows, expected):
    text = "(int64[n] ids) => (float[n, 4] y) { table = Transpose(w) y = Gather(table, ids) }"
    first = parse_graph(text, w=make_random_array(4, 1000))
    second = parse_graph(
        text.replace("table = Transpose(w)", ""),
        table=zero_rows(make_random_array(4, 1000).T, rows),
    )
    assert dlferry.compare(first, second).matches == expected


@pytest.mark.parametrize(("rows", "expected"), [([], True), ([500], False)])
@pytest.mark.parametrize(
    "nodes",
    [
        "e = Gather(quantized, ids) y = DequantizeLinear(e, scale)",
        "e = DequantizeLinear(quantized, scale) y = Gather(e, ids)",
    ],
    ids=["gather_first", "dequantize_first"],
)
def test_compare_checks_every_row_of_quantized_table(nodes, rows, expected):
    signature, table = "(int64[n] ids) => (float[n, 4] y)", make_random_array(1000, 4)
    first = parse_graph(f"{signature} {{ y = Gather(table, ids) }}", table=table)
    quantized = zero_rows(np.round(table * 10).astype(np.int8), rows)
    second = parse_graph(f"{signature} {{ {nodes} }}", quantized=quantized, scale=np.float32(0.1))
    assert dlferry.compare(first, second, atol=0.1).matches == expected


def test_compare_rejects_resized_table():
    first, second = (
        make_embedding(make_random_array(1000, 4)),
        make_embedding(zero_rows(make_random_array(1001, 4), 500)),
    )
    assert not dlferry.compare(first, second)


@pytest.mark.parametrize(("last", "expected"), [(8.1, True), (9, False)])
def test_compare_pairs_converted_weight(last, expected):
    text = "(float[4] x) => (float[4] y) { b = Cast<to = 1>(w) a = Sub(x, b) y = Relu(a) }"
    first = parse_graph(text, w=np.float32([5, 6, 7, 8.1]))
    assert (
        dlferry.compare(first, parse_graph(text, w=np.float16([5, 6, 7, last]))).matches == expected
    )


def test_compare_matches_exercised_change_to_statically_sliced_weight():
    text = """(float[n, 2] x) => (float[n, 2] y) {
        part = Slice(w, start, end) a = Mul(x, part) y = Mul(a, scale) }"""
    first, second = (
        parse_graph(text, w=make_random_array(4) * k, scale=np.float32(1 / k), start=[0], end=[2])
        for k in (1, 2)
    )
    assert dlferry.compare(first, second)
