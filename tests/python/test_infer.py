"""Tests `dlferry.infer` and the `dlferry infer` command."""

# Long lines keep the ONNX text of each model readable.
# ruff: noqa: E501
import json
import os
import subprocess
import sys
from collections.abc import Mapping

import dlferry
import exports
import fold_models
import numpy as np
import onnx
import pytest
from fold_helpers import make_random_array, parse_graph
from fold_verify import assert_bit_identical, make_random_feeds
from shape_checks import assert_inference_matches_runs, has_complete_shape, list_node_outputs

DIM_VALUES = {"n": 2, "m": 9}, {"n": 5, "m": 14}


def infer_verified_types(model, names, **options):
    """Checks the inference of `model` against actual runs, and returns the types of `names`."""
    inference = dlferry.infer(model, **options)
    assert_inference_matches_runs(
        inference, model, [make_random_feeds(model, dims) for dims in DIM_VALUES]
    )
    return [inference[name].type for name in names.split()]


def test_infer_returns_mapping_of_every_value():
    model = parse_graph("(float[n, 6] x) => (y) { y = Reshape(x, t) }", t=[-1, 2])
    inference = dlferry.infer(model)
    assert isinstance(inference, Mapping)
    assert (list(inference), "z" in inference, 3 in inference) == (["x", "t", "y"], False, False)
    y = inference["y"]
    assert (y.name, y.dtype, y.shape) == ("y", "float32", ("3 * n", 2))
    assert dlferry.infer(model.SerializeToString(), dims={"n": 4})["y"].shape == (12, 2)


def test_infer_unifies_dims_of_same_name():
    model = parse_graph("(float[n, m] a, float[n, m] b) => (y) { y = Add(a, b) }")
    assert infer_verified_types(model, "y") == ["float32[n, m]"]


def test_input_shapes_binds_dim_name_in_every_input():
    model = parse_graph("(float[n, m] a, float[n, m] b) => (y) { y = Add(a, b) }")
    assert dlferry.infer(model, input_shapes={"a": [3, None]})["b"].shape == (3, "m")
    with pytest.raises(dlferry.Error, match='"n" to both 3 and 4'):
        dlferry.infer(model, input_shapes={"a": [3, 1], "b": [4, 1]})


def test_infer_accepts_expression_or_non_identifier_as_dim_name():
    model = parse_graph(
        "(float[n] a, float[m] b, float[k] c, float[j] d) => (y) { y = Concat<axis = 0>(a, c) z = Concat<axis = 0>(d, d) }"
    )
    for index, name in (2, "m + n"), (3, "batch size"):
        model.graph.input[index].type.tensor_type.shape.dim[0].dim_param = name
    inference = dlferry.infer(model)
    assert [inference[name].shape for name in "ydz"] == [
        ("2 * n + m",),
        ("batch size",),
        ("2 * (batch size)",),
    ]
    assert not inference.losses


@pytest.mark.parametrize(
    ("dim_name", "expected"),
    [("DynamicDimension.1", "DynamicDimension.1"), ("", "x.shape[1]"), ("?", "x.shape[1]")],
)
def test_infer_follows_unnamed_and_dotted_dims(dim_name, expected):
    model = parse_graph(
        "(float[?, ?] x) => (y) { a = Concat<axis = 1>(x, x) y = my.Pad(a) }",
    )
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = dim_name
    rules = {("my", "Pad"): lambda a: (a.dtype, (a.shape[0], f"{a.shape[1]} + 1"))}
    assert dlferry.infer(model, rules=rules)["y"].shape == ("x.shape[0]", f"2 * {expected} + 1")


@pytest.mark.parametrize("node", ["Unsqueeze", "Squeeze", "ReduceSum<keepdims = 0>"])
def test_infer_keeps_rank_with_run_time_axes(node):
    model = parse_graph(f"(float[1, 1, 3] x, int64[2] axes) => (y) {{ y = {node}(x, axes) }}")
    inference = dlferry.infer(model)
    assert inference["y"].shape is not None
    feeds = {"x": make_random_array(1, 1, 3), "axes": np.array([0, 1])}
    assert_inference_matches_runs(inference, model, [feeds])


def test_infer_and_extract_accept_ml_model_at_opset_1(tmp_path):
    text = """(float[n, 2] x) => (y) { scaled = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x)
        copy = Identity(scaled) y = ai.onnx.ml.Normalizer<norm = "L1">(copy) }"""
    model = parse_graph(text, opset=1)
    assert infer_verified_types(model, "copy y") == ["float32[n, 2]"] * 2
    onnx.save(model, tmp_path / "model.onnx")
    command = ["extract", tmp_path / "model.onnx", tmp_path / "part.onnx", "--from", "copy"]
    subprocess.run([sys.executable, "-m", "dlferry", *command], check=True, capture_output=True)
    assert dlferry.infer(tmp_path / "part.onnx")["copy"].type == "float32[n, 2]"
    with pytest.raises(dlferry.Error, match=r'opset 1, .* for the operator "Add"'):
        dlferry.infer(parse_graph("(float[n] x) => (y) { y = Add(x, x) }", opset=1))


def test_infer_tracks_dims_through_float_arithmetic():
    text = """(float[1, 1, n, m] x) => (y) { s = Shape<start = 2>(x) f = Cast<to = 1>(s)
        h = Mul(f, half) c = Ceil(h) i = Cast<to = 7>(c) sizes = Concat<axis = 0>(ones, i)
        y = Resize(x, "", "", sizes) scales = Concat<axis = 0>(same, more) z = Resize(x, "", scales) }"""
    floats = {"half": 0.5, "same": [1, 1], "more": [2, 1.5]}
    model = parse_graph(
        text, ones=[1, 1], **{name: np.float32(value) for name, value in floats.items()}
    )
    assert infer_verified_types(model, "y z") == [
        "float32[1, 1, (n + 1) // 2, (m + 1) // 2]",
        "float32[1, 1, 2 * n, 3 * m // 2]",
    ]


def test_infer_supports_sequences_and_optionals():
    text = """(float[n, m] x) => (y) { rows = SplitToSequence<keepdims = 0>(x)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(rows) t = Transpose(x)
        both = SequenceConstruct(x, t) last = SequenceAt(both, back) one = SequenceErase(both)
        z = ConcatFromSequence<axis = 0>(one) o = Optional(x) inner = OptionalGetElement(o)
        mapped = SequenceMap(rows) <body = b (float[?] r) => (float[?] d) { d = Concat<axis = 0>(r, r) }> }"""
    inference = dlferry.infer(parse_graph(text, back=-1))
    assert inference["o"].type == "optional<float32[n, m]>"
    assert inference["inner"].shape == ("n", "m")
    model_without_optional = parse_graph(
        text.replace("o = Optional(x) inner = OptionalGetElement(o)", ""), back=-1
    )
    assert infer_verified_types(model_without_optional, "y last z both mapped") == [
        "float32[m, n]",
        "float32[m, n]",
        "float32[n, m]",
        "sequence<float32[?, ?]>",
        "sequence<float32[2 * m]>",
    ]


def test_infer_keeps_invariant_dims_of_loop_state():
    text = """(float[n, m] x) => (kept) { count = Size(x) none = SequenceEmpty()
        kept, grown, doubled, all, rows = Loop(count, "", x, x, x, none) <body = b (
            int64 i, bool c, float[?, ?] k, float[?, ?] g, float[?, ?] d, seq(float[?]) s
        ) => (bool go, float[?, ?] k2, float[?, ?] g2, float[?, ?] d2, seq(float[?]) s2, float[?] row) {
            go = Identity(c) k2 = Neg(k) g2 = Concat<axis = 0>(g, k) row = Gather(k, zero)
            d2 = Slice(d, one, far, one) s2 = SequenceInsert(s, row) }>
        joined = ConcatFromSequence<axis = 0>(all) }"""
    assert infer_verified_types(
        parse_graph(text, zero=0, one=[1], far=[99]), "kept grown doubled rows joined g row"
    ) == [
        "float32[n, m]",
        "float32[n * n * m + n, m]",
        "float32[n, ?]",
        "float32[n * m, m]",
        "float32[n * m * m]",
        "float32[?, m]",
        "float32[m]",
    ]


def test_infer_applies_scan_input_and_output_axes():
    text = """(float[n, m] x) => (y) { start = ReduceMax<keepdims = 0>(x, one)
        total, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [0],
            body = b (float[?] s, float[?] column) => (float[?] t, float[?] u) { t = Add(s, column) u = Neg(t) }> }"""
    assert infer_verified_types(parse_graph(text, one=[1]), "total y column") == [
        "float32[n]",
        "float32[m, n]",
        "float32[n]",
    ]


def test_infer_joins_types_of_name_defined_in_both_branches():
    text = """(float[n, m] x, bool c) => (y) { y = If(c) <
        then_branch = t () => (float[?, ?] p) { p = Neg(x) },
        else_branch = e () => (float[?, ?] p) { p = Concat<axis = 1>(x, x) }> }"""
    inference = dlferry.infer(parse_graph(text))
    assert inference["p"].shape == inference["y"].shape == ("n", None)
    assert [loss.op_type for loss in inference.losses] == ["If"]
    branches = onnx.load_from_string(inference.to_bytes()).graph.node[0].attribute
    dim_params = [branch.g.output[0].type.tensor_type.shape.dim[1].dim_param for branch in branches]
    assert dim_params == ["m", "2 * m"]


def test_losses_lists_only_first_node_with_unknown_shape():
    text = """(float[n] x) => (y) { [found] i = NonZero(x) s = Shape(i) z = ConstantOfShape(s)
        y = Neg(z) u = my.Unknown(x) v = Abs(u) }"""
    losses = dlferry.infer(parse_graph(text)).losses
    assert [(loss.name, loss.op_type, loss.output) for loss in losses] == [
        ("found", "NonZero", "i"),
        ("u", "my.Unknown", "u"),
    ]
    assert "data" in losses[0].message
    assert "no rule" in losses[1].message


def infer_repeat(x, *, times: int):
    return x.dtype, (f"({x.shape[0]}) * {times}",)


def make_repeat_model():
    function = "F <k> (a) => (b) { b = my.Repeat<times: int = @k>(a) }"
    return parse_graph(
        "(float[n] x) => (y) { t = my.F<k = 2>(x) y = my.Repeat<times = 3>(t) }", function
    )


def test_infer_applies_custom_rule_inside_function():
    model = make_repeat_model()
    assert dlferry.infer(model, rules={("my", "Repeat"): infer_repeat})["y"].shape == ("6 * n",)


def test_infer_reports_custom_rule_exception():
    model = make_repeat_model()
    with pytest.raises(dlferry.Error, match=r"my\.Repeat.*ZeroDivisionError"):
        dlferry.infer(model, rules={("my", "Repeat"): lambda x: 1 // 0})


def test_infer_rejects_invalid_custom_rule():
    model = make_repeat_model()
    with pytest.raises(dlferry.Error, match="must return a pair"):
        dlferry.infer(model, rules={("my", "Repeat"): lambda x: x})
    with pytest.raises(TypeError, match=r"must map \(domain, name\)"):
        dlferry.infer(model, rules={"Repeat": infer_repeat})


def run_infer_command(*arguments):
    # An invalid ORT_DYLIB_PATH shows that the command does not load ONNX Runtime.
    environment = os.environ | {"ORT_DYLIB_PATH": "missing"}
    command = [sys.executable, "-m", "dlferry", "infer", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=environment
    ).stdout


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "m.onnx"
    text = "(float[n, 512] x) => (float[?, ?] y) { t = MatMul(x, w) y = Concat<axis = 0>(t, t) }"
    onnx.save(
        parse_graph(text, w=make_random_array(512, 3)),
        source,
        save_as_external_data=True,
        location="data",
    )
    return source


def test_infer_command_prints_shapes(source):
    assert "  y  float32[2 * n, 3]\n" in run_infer_command(source)
    assert json.loads(run_infer_command(source, "--json", "--dim", "n=4"))["values"][-1][
        "shape"
    ] == [8, 3]


def test_infer_command_saves_shapes(source, tmp_path):
    target = tmp_path / "out.onnx"
    assert "4 of 4 values" in run_infer_command(source, target)
    onnx.checker.check_model(target, full_check=True)
    assert_bit_identical(source, target, [{"x": make_random_array(2, 512)}])
    graph = onnx.load(target).graph
    assert [info.name for info in graph.value_info] == ["t"]
    assert graph.output[0].type.tensor_type.shape.dim[0].dim_param == "2 * n"


def test_infer_save_is_idempotent(source, tmp_path):
    target = tmp_path / "out.onnx"
    run_infer_command(source, target)
    original_bytes = target.read_bytes()
    dlferry.infer(target).save(target)
    assert target.read_bytes() == original_bytes


def test_infer_does_not_read_large_weight(tmp_path):
    model = parse_graph("(float[n, 65536] x) => (y) { y = MatMul(x, w) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[65536] * 2, data_location=1)
    weight.external_data.add(key="location", value="missing.data")
    onnx.save(model, tmp_path / "m.onnx")
    assert dlferry.infer(tmp_path / "m.onnx")["y"].shape == ("n", 65536)


def assert_shapes_complete_and_correct(path, all_feeds):
    model, inference = onnx.load(path), dlferry.infer(path)
    tensors = [
        name for name in list_node_outputs(model) if "sequence" not in inference[name].type[:8]
    ]
    assert [name for name in tensors if not has_complete_shape(inference[name])] == []
    assert_inference_matches_runs(inference, model, all_feeds)
    annotated = inference.to_bytes()
    onnx.checker.check_model(annotated, full_check=True)
    assert_bit_identical(path, annotated, all_feeds)


@pytest.mark.parametrize("name", ["minilm", "minilm_quantized"])
def test_infer_resolves_every_shape_of_published_model(tmp_path, name):
    fold_models.link_published_model(tmp_path, name)
    feeds = [fold_models.make_feeds(name, 1, 3), fold_models.make_feeds(name, 2, 6)]
    assert_shapes_complete_and_correct(tmp_path / f"{name}.onnx", feeds)


@pytest.mark.parametrize(
    "name", ["distilgpt2", "distilgpt2_dynamo", "t5", "smollm2", "wav2vec2", "whisper_dynamo"]
)
def test_infer_resolves_every_shape_of_pytorch_export(name):
    name = f"tiny_{name}"
    assert_shapes_complete_and_correct(
        exports.get_export_path(name), [exports.make_feeds(name, s) for s in exports.SIZES]
    )


def test_to_bytes_omits_shape_that_invalidates_untaken_branch():
    text = """(float[n, 12] x) => (float[?, ?, ?] y) { u = Abs(t) v = Reshape(x, u) [choice] y = If(no) <
        then_branch = a () => (float[?, ?] p) { p = Squeeze(v, one) },
        else_branch = b () => (float[?, ?, ?] q) { q = Neg(v) }> }"""
    model = parse_graph(text, t=[0, 3, 4], one=[1], no=False)
    inference = dlferry.infer(model)
    assert inference["v"].shape == ("n", 3, 4)
    with pytest.warns(RuntimeWarning, match='"choice"'):
        annotated = inference.to_bytes()
    assert_bit_identical(model.SerializeToString(), annotated, [{"x": make_random_array(2, 12)}])


def test_infer_resolves_decoder_mask_dim_to_total_sequence_length():
    model = parse_graph(
        "(float[past_sequence_length] a, float[sequence_length] b, float[k] mask) => (y) { y = Neg(mask) }"
    )
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past_sequence_length + 1"
    dims = {"past_sequence_length": 4, "sequence_length": 3}
    assert dlferry.infer(model, dims=dims)["y"].shape == (7,)


def test_infer_simplifies_dims_of_padded_windows():
    text = """(float[n, m] x) => (y) { m = Shape<start = 1>(x) over = Mod(m, four) lack = Sub(four, over)
        pad = Mod(lack, four) pads = Concat<axis = 0>(zeros, pad) padded = Pad(x, pads)
        wide = Add(m, pad) count = Div(wide, four) n = Shape<end = 1>(x)
        t = Concat<axis = 0>(count, n, four) y = Reshape(padded, t) }"""
    model = parse_graph(text, four=[4], zeros=[0, 0, 0])
    assert infer_verified_types(model, "y") == ["float32[(m + 3) // 4, n, 4]"]


def test_infer_reports_nested_container_element_as_unknown():
    chain = " ".join(
        f"v{index + 1} = SequenceConstruct(v{index}, v{index})" for index in range(100)
    )
    inference = dlferry.infer(parse_graph(f"(seq(float[n]) v0) => (v100) {{ {chain} }}"))
    assert [inference[name].type for name in ("v0", "v100")] == [
        "sequence<float32[n]>",
        "sequence<unknown>",
    ]
