"""Tests the inputs that a check generates, and comparisons across float dtypes."""

# Long lines keep the ONNX text of each model readable.
# ruff: noqa: E501
import dlferry
import numpy as np
import onnx
import pytest
from fold_helpers import parse_graph
from fold_verify import create_session


def record_check_feeds(model, **options):
    """Compares `model` with itself, and returns the feeds of each attempt to run it."""
    all_feeds = []

    def run_model(model_bytes, inputs):
        all_feeds.append({name: tensor.numpy() for name, tensor in inputs.items()})
        return create_session(model_bytes).run(None, all_feeds[-1])

    comparison = dlferry.compare(model, model, executor=run_model, **options)
    assert comparison.matches
    assert len(all_feeds) == 2 * comparison.checked, "the first inputs were rejected"
    return all_feeds[::2]


def make_decoder(mask_dim, past_dim="past", length_dim="length"):
    model = parse_graph(
        """(float[batch, ?] x, float[batch, ?] cache, int64[batch, ?] mask) => (y) {
        present = Concat<axis = 1>(cache, x) scale = Cast<to = 1>(mask) y = Mul(present, scale) }"""
    )
    for info, name in zip(model.graph.input, [length_dim, past_dim, mask_dim], strict=True):
        info.type.tensor_type.shape.dim[1].dim_param = name
    return model


def get_lengths(feeds):
    return [feeds[name].shape[1] for name in ("x", "cache", "mask")]


@pytest.mark.parametrize(
    "dim_names",
    [
        ("past + length",),
        ("past_sequence_length + 1", "past_sequence_length", "sequence_length"),
        ("total",),
        ("Max(1, s0 + s1)", "s0", "s1"),
        ("", "", ""),
        ("?", "?", "?"),
    ],
)
def test_check_generates_mask_as_long_as_cache_and_tokens(dim_names):
    for feeds in record_check_feeds(make_decoder(*dim_names), check=2):
        length, past, total = get_lengths(feeds)
        assert (length > 1, past > 1, total) == (True, True, length + past)


def test_check_pads_attention_mask_at_end():
    model = parse_graph("(int64[batch, n] attention_mask) => (y) { y = Neg(attention_mask) }")
    [feeds] = record_check_feeds(model)
    assert feeds["attention_mask"].ravel().tolist() == [1] * 8 + [0]


@pytest.mark.parametrize(
    "text",
    [
        """(float[n, s, s] x, bool[n, s] key_padding_mask) => (y) { scores = OP(x)
        excluded = Unsqueeze(key_padding_mask, axes) masked = Where(excluded, low, scores) y = Softmax(masked) }""",
        "(float[n, 1] x, bool[n, 1] mask) => (y) { other = OP(x) y = Where(mask, x, other) }",
        """(float[n] x, bool use_cache_branch) => (y) { y = If(use_cache_branch) <
        then_branch = t () => (float[n] p) { p = Abs(x) }, else_branch = e () => (float[n] q) { q = OP(x) }> }""",
    ],
    ids=["inverted_mask", "column_mask", "else_branch"],
)
def test_compare_finds_difference_that_boolean_input_selects(text):
    first, second = (
        parse_graph(text.replace("OP", op), axes=[1], low=np.float32(-1e9)) for op in ("Exp", "Neg")
    )
    assert not dlferry.compare(first, second)


@pytest.mark.parametrize(
    ("mask_dim", "options", "expected"),
    [
        ("past + length", {"check_dims": {"length": 2, "past": 127}}, [2, 127, 129]),
        ("total", {"check_dims": {"length": 2, "total": 500}}, [2, 498, 500]),
        ("total", {"check_dims": {"length": 4, "total": 4}}, [4, 0, 4]),
        ("", {"check_dims": {"past": 2, "mask.shape[1]": 9}}, [7, 2, 9]),
        (
            "past + length",
            {"check_inputs": {"x": np.ones((1, 2), "f"), "mask": np.ones((1, 9), np.int64)}},
            [2, 7, 9],
        ),
    ],
)
def test_check_derives_dims_from_requested_ones(mask_dim, options, expected):
    [feeds] = record_check_feeds(make_decoder(mask_dim), **options)
    assert get_lengths(feeds) == expected


def test_check_extends_gathered_mask_to_cache_length():
    text = """(float[1, 2, length, 4] x, float[1, 2, past, 4] cache, int64[total] attention_mask)
        => (present, y) { present = Concat<axis = 2>(cache, x) shape = Shape(present)
        end = Gather(shape, two) indices = Range(zero, end, one) y = Gather(attention_mask, indices) }"""
    [feeds] = record_check_feeds(parse_graph(text, zero=0, one=1, two=2))
    assert len(feeds["attention_mask"]) == feeds["x"].shape[2] + feeds["cache"].shape[2]


def test_check_runs_both_branches_of_merged_decoder():
    text = """(float[length] x, float[past] cache, float[total] bias, bool[1] use_cache_branch) => (y) {
        y = If(use_cache_branch) <
            then_branch = t () => (float[?] p) { all = Concat<axis = 0>(cache, x) p = Add(all, bias) },
            else_branch = e () => (float[?] q) { q = Add(x, bias) }> }"""
    all_feeds = record_check_feeds(parse_graph(text), check=2)
    assert [feeds["use_cache_branch"].item() for feeds in all_feeds] == [True, False]
    assert [len(feeds["bias"]) // len(feeds["x"]) for feeds in all_feeds] == [2, 1]


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("int32[batch] lengths, int32 total", ""),
        (
            "int64[batch, total_length] tokens",
            """sum = ReduceSum(tokens, axes) last = Sub(sum, one) lengths = Cast<to = 6>(last)
            shape = Shape(tokens) width = Gather(shape, one) total = Cast<to = 6>(width)""",
        ),
    ],
    ids=["lengths", "mask"],
)
def test_check_generates_lengths_of_group_query_attention(inputs, nodes):
    text = f"""(float[batch, length, 32] x, float[batch, 1, past, d] k, float[batch, 1, past, d] v,
        {inputs}) => (y, keys, values) {{ {nodes} y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1>(x, "", "", k, v, lengths, total) }}"""
    [feeds] = record_check_feeds(parse_graph(text, axes=[1], one=1))
    total = feeds["x"].shape[1] + feeds["k"].shape[2]
    if "tokens" in feeds:
        assert feeds["tokens"].tolist() == [[1] * total] * len(feeds["x"])
    else:
        assert ({*feeds["lengths"]}, feeds["total"]) == ({total - 1}, total)


@pytest.mark.parametrize(
    ("dim", "message"), [("n", r'\["n"\] with --check-dim.*--input'), ("2", "; pass inputs with")]
)
def test_check_names_options_if_no_input_is_accepted(dim, message):
    model = parse_graph(f"(float[{dim}] x) => (y) {{ y = my.Missing(x) }}")
    with pytest.raises(dlferry.Error, match=message):
        dlferry.fold(model, check=1)


def make_perceptron(dtype, activation="Tanh(sum)", scale=1.0, shift=0.0, interface=None):
    generator = np.random.default_rng(0)
    weights = {
        "w": generator.normal(0, 0.2, (16, 32)),
        "b": generator.normal(0, 0.2, 32) + shift,
        "v": generator.normal(0, 0.2, (32, 8)) * scale,
    }
    inner, outer = (
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in (dtype, interface or dtype)
    )
    name = onnx.TensorProto.DataType.Name(outer).lower()
    text = f"""({name}[n, 16] x) => ({name}[n, 8] y) {{ cast = Cast<to = {inner}>(x)
        product = MatMul(cast, w) sum = Add(product, b) hidden = {activation}
        result = MatMul(hidden, v) y = Cast<to = {outer}>(result) }}"""
    return parse_graph(text, **{name: array.astype(dtype) for name, array in weights.items()})


@pytest.mark.parametrize(
    ("dtype", "interface"), [("float16", None), ("float16", "float32"), ("float64", None)]
)
def test_compare_matches_conversion_with_default_tolerance(dtype, interface):
    models = make_perceptron("float32"), make_perceptron(dtype, interface=interface)
    for first, second in models, models[::-1]:
        comparison = dlferry.compare(first, second, check=3)
        assert comparison.matches, comparison
        assert 0 < comparison.largest_difference < 2e-3
    assert not dlferry.compare(*models, rtol=0, atol=0)
    static_comparison = dlferry.compare(*models, check=0)
    weights = [change.difference for change in static_comparison.changes if change.part == "weight"]
    assert (static_comparison.matches, [weight.mismatch for weight in weights]) == (
        False,
        [None] * 3,
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"activation": "Softsign(sum)"}),
        ({"scale": 1e-4}, {"scale": 1e-4, "activation": "Softsign(sum)"}),
        ({"scale": 1e-9}, {"scale": 1e-9}),
        ({"activation": "Relu(sum)"}, {"activation": "LeakyRelu(sum)"}),
        ({}, {"scale": 1.01}),
        ({}, {"shift": 5e-4}),
    ],
    ids=["operator", "small_outputs", "underflow", "slope", "factor", "small_weight_change"],
)
def test_compare_rejects_different_float16_model_with_default_tolerance(first, second):
    assert not dlferry.compare(
        make_perceptron("float32", **first), make_perceptron("float16", **second)
    )


def test_compare_is_exact_between_models_of_one_precision():
    first, second = (make_perceptron("float16", scale=scale) for scale in (1, 1.001))
    assert not dlferry.compare(first, second)


def test_compare_detects_score_errors_beside_large_values():
    first, second = (
        parse_graph(
            f"""({name}[n, 1] x) => (y) {{ score = {op}(x) scale = CastLike(boxes, x)
            corners = Mul(x, scale) y = Concat<axis = 1>(corners, score) }}""",
            boxes=np.float32([[600, 500, 400, 300]]),
        )
        for name, op in [("float", "Sigmoid"), ("float16", "HardSigmoid")]
    )
    assert not dlferry.compare(first, second, check_dims={"n": 50})


@pytest.mark.parametrize("activation", ["Sigmoid", "Softmax"])
@pytest.mark.parametrize("op", ["Identity", "Neg"])
def test_compare_measures_error_against_variation_of_nearly_uniform_output(activation, op):
    first, second = (
        parse_graph(
            f"""({name}[n, 64] x) => (y) {{ scale = CastLike(gain, x) signed = {sign}(x)
            logits = Mul(signed, scale) y = {activation}(logits) }}""",
            gain=np.float32(0.004),
        )
        for name, sign in [("float", "Identity"), ("float16", op)]
    )
    assert dlferry.compare(first, second).matches == (op == "Identity")


def test_compare_accepts_rounding_beside_dead_channels():
    gains = np.where(np.arange(8) == 0, 1e-30, 1)
    first, second = (make_perceptron(dtype, scale=gains) for dtype in ("float32", "float16"))
    assert dlferry.compare(first, second, check_dims={"n": 400})


def test_compare_reports_cosine_similarity_of_outputs():
    x = np.random.default_rng(1).normal(size=(5, 16)).astype(np.float32)
    models = make_perceptron("float32"), make_perceptron("float16", "Relu(sum)")
    a, b = (
        create_session(model.SerializeToString()).run(None, {"x": x.astype(dtype)})[0].astype(float)
        for model, dtype in zip(models, ["float32", "float16"], strict=True)
    )
    comparison = dlferry.compare(*models, check_inputs={"x": x})
    expected = pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))
    assert comparison.cosine_similarity == comparison.outputs["y"].cosine_similarity == expected
    assert comparison.largest_difference == np.abs(a - b).max()
    assert f"cosine similarity {comparison.cosine_similarity:.6f}" in str(comparison)


def test_compare_has_no_cosine_similarity_after_nan():
    first, second = (
        parse_graph(f"(float[9] x) => (y, z) {{ y = Neg(x) z = {op}(x) }}") for op in ("Abs", "Log")
    )
    comparison = dlferry.compare(first, second)
    assert (comparison.outputs["y"].cosine_similarity, comparison.cosine_similarity) == (1, None)


def test_fold_check_accepts_float16_rounding_of_fusion():
    generator = np.random.default_rng(1)
    text = """(float16[n, 8, 8, 8] x) => (float16[n, 8, 6, 6] y) {
        features = Conv(x, kernel) y = BatchNormalization(features, scale, bias, bias, scale) }"""
    model = parse_graph(
        text,
        kernel=generator.normal(0, 0.1, (8, 8, 3, 3)).astype(np.float16),
        scale=generator.uniform(0.5, 1.5, 8).astype(np.float16),
        bias=generator.normal(0, 0.5, 8).astype(np.float16),
    )
    assert 1e-4 < dlferry.fold(model, fuse=True, check=2).largest_difference < 1e-2
    with pytest.raises(dlferry.Error, match="check 1 failed"):
        dlferry.fold(model, fuse=True, check=1, rtol=0, atol=0)


def test_on_progress_reports_each_model_of_each_run():
    model, steps = make_perceptron("float32"), []
    dlferry.fold(model, check=2, on_progress=lambda *step: steps.append(step))
    assert [step[1:] for step in steps if step[0] == "checking"] == [(i, 4) for i in range(4)]


def test_on_progress_propagates_exception():
    model = make_perceptron("float32")
    with pytest.raises(ZeroDivisionError):
        dlferry.compare(model, model, on_progress=lambda *_: 1 / 0)
