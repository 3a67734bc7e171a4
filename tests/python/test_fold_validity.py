"""Tests that a folded model is valid and loads in ONNX Runtime."""

# Long lines keep the ONNX text of each model readable.
# ruff: noqa: E501
import subprocess
import sys

import dlferry
import fold_models
import numpy as np
import onnx
import onnxruntime
import pytest
from fold_helpers import (
    fold_and_verify,
    fold_without_warnings,
    format_operators,
    make_random_array,
    parse_graph,
)
from fold_verify import assert_bit_identical
from onnx import helper, numpy_helper

X = {"x": make_random_array(2)}


def test_fold_assigns_unique_names_to_inlined_branch_nodes():
    branch = "b () => (float[2] p) { [n] p = Abs(a) }"
    model = parse_graph(f"""(float[2] x) => (float[2] y) <bool c = {{1}}> {{
        [n] a = Neg(x) [n_1] b = If(c) <then_branch = {branch}, else_branch = {branch}>
        [n_2] y = Add(a, b) }}""")
    names = [node.name for node in fold_and_verify(model, X).model.graph.node]
    assert (names[0], names[2], len(set(names))) == ("n", "n_2", 3)


@pytest.mark.parametrize(("opset", "nodes"), [(18, "F Less Less"), (21, "F Identity Less")])
def test_fold_adds_operator_to_function_only_if_opset_versions_match(opset, nodes):
    function = f"""<domain: "my", opset_import: ["": {opset}]>
        F (p) => (r, s) {{ r = Less(p, p) s = Less(p, p) }}"""
    model = parse_graph("(float[2] x) => (bool[2] a, bool[2] b) { a, b = my.F(x) }", function)
    assert format_operators(fold_and_verify(model, X)) == nodes


def test_fold_keeps_duplicate_outputs_if_identity_lacks_their_type():
    text = """(float[2] x) => (seq(float[2]) a, seq(float[2]) b) {
        a = SequenceConstruct(x) b = SequenceConstruct(x) }"""
    assert (
        format_operators(fold_and_verify(parse_graph(text, opset=13), X))
        == "SequenceConstruct SequenceConstruct"
    )


def test_fold_declares_type_of_constant_branch_output():
    model = parse_graph("""(bool c) => (float[2] y) <float[2] w = {1, 2}> {
        y = If(c) <then_branch = t () => (p) { p = Neg(w) }, else_branch = e () => (q) { q = Exp(w) }> }""")
    assert (
        format_operators(fold_and_verify(model, {"c": np.array(True)}, {"c": np.array(False)}))
        == "If"
    )


def test_fold_keeps_identity_between_sparse_constant_and_output():
    model = parse_graph("() => (float[4] y) { y = Identity(s) }")
    parts = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.int64([3]))
    sparse = helper.make_sparse_tensor(*parts, [4])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    assert format_operators(fold_and_verify(model, {})) == "Constant Identity"


def test_fold_corrects_misdeclared_output_type():
    model = parse_graph("""(float[2] x, float[2, 1] z) => (float y) <bool c = {1}> { y = If(c) <
        then_branch = t () => (float[2] p) { p = Neg(x) },
        else_branch = e () => (float[2, 1] q) { q = Neg(z) }> }""")
    report = fold_and_verify(
        model, X | {"z": make_random_array(2, 1)}, warns=['"y" was declared float32[], but is']
    )
    assert report.model.graph.output[0].type == model.graph.input[0].type


def test_input_shapes_overrides_dimension_declared_as_minus_one():
    model = parse_graph("(float[1] x) => (float[1] y) <float[1] t> { t = Neg(x) y = Abs(t) }")
    for info in *model.graph.input, *model.graph.output, *model.graph.value_info:
        info.type.tensor_type.shape.dim[0].dim_value = -1
    fold_and_verify(model, X, input_shapes={"x": [2]}, warns=["declared"])


MISINFERRED_GRAPHS = {
    "pool": """(float[1, 1, 5] x) => (float[?, ?, ?] y) {
        p = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)
        s = Shape(p) z = ConstantOfShape(s) y = Add(p, z) }""",
    "slice": """(float[1, 1, 5] x) => (float[?, ?, ?] y)
        <int64[1] at = {2}, int64[1] back = {-1}, int64[1] most = {9223372036854775807}> {
        end = Abs(most) p = Slice(x, at, end, at, back) y = Add(p, w) }""",
    "squeeze": """(float[1, 1, 5] x) => (float[5] y) <int64[0] none = {}> {
        axes = Abs(none) y = Squeeze(x, axes) }""",
    "reshape": """(float[1, 1, 5] x) => (float[?, ?] y) <int64[1] z = {0}, int64[2] t = {0, 1}> {
        e = Slice(x, z, z) target = Neg(t) y = Reshape<allowzero = 1>(e, target) }""",
    "call": """(float[1, 1, 5] x) => (float[?, ?, ?] y) <int64[1] z = {0}> {
        k = Abs(z) y = my.Best(k, x) }
        <domain: "my", opset_import: ["": 17]> Best (k, a) => (b) { b, i = TopK(a, k) }""",
    "top_k": """(float[1, 1, 5] x) => (float[?, ?, ?] y) <int64[1] z = {0}> {
        k = Abs(z) y, i = TopK(x, k) }""",
}


@pytest.mark.parametrize("name", MISINFERRED_GRAPHS)
def test_fold_inserts_barrier_for_constants_that_onnx_misinfers(name):
    folded = fold_and_verify(
        parse_graph(MISINFERRED_GRAPHS[name], opset=17, w=make_random_array(3)),
        {"x": make_random_array(1, 1, 5)},
    ).model
    assert format_operators(fold_without_warnings(folded)) == format_operators(
        fold_without_warnings(fold_without_warnings(folded).model)
    )


def make_model_with_size_specific_branch():
    return parse_graph(
        """(float[n] x, bool short) => (float[?] y) <int64[2] square = {2, 2}> { y = If(short) <
            then_branch = t () => (float[?] p) { p = Add(x, three) },
            else_branch = e () => (float[?] q) { v = Neg(w) q = Concat<axis = 0>(x, v) }> }""",
        three=make_random_array(3),
        w=make_random_array(4096),
    )


@pytest.mark.parametrize("external_data", ["always", "never"])
def test_fold_output_loads_if_branch_is_invalid_at_fixed_dim(tmp_path, external_data):
    source, target = tmp_path / "m.onnx", tmp_path / "out.onnx"
    onnx.save(
        make_model_with_size_specific_branch(), source, save_as_external_data=True, location="data"
    )
    with pytest.warns(RuntimeWarning, match='rejects Add "p"'):
        report = dlferry.fold(source, target, dims={"n": 2}, external_data=external_data)
    assert report.operators["Loop"] == (0, 1)
    onnx.checker.check_model(target, full_check=True)
    assert_bit_identical(source, target, [X | {"short": np.array(False)}])
    assert len(list(tmp_path.iterdir())) == (4 if external_data == "always" else 3)


def test_folded_silero_vad_loads_with_fixed_shape(tmp_path):
    source, target = fold_models.get_silero_vad_path(), tmp_path / "out.onnx"
    with pytest.warns(RuntimeWarning, match="LSTM"):
        dlferry.fold(source, target, input_shapes={"input": [1, 576]})
    feeds = {
        "input": make_random_array(1, 576),
        "state": make_random_array(2, 1, 128),
        "sr": np.array(16000),
    }
    assert_bit_identical(source, target, [feeds])
    onnxruntime.InferenceSession(target).run(None, feeds)


# dlferry's inference detects the first conflict, and only ONNX Runtime's detects the second.
@pytest.mark.parametrize(
    ("node", "message"),
    [("Add(a, b)", "do not broadcast"), ("Det(a)", "fixed dimensions are invalid")],
)
def test_fold_rejects_conflicting_input_shapes(tmp_path, node, message):
    model = parse_graph(f"(float[] a, float[] b) => (float[] y) {{ y = {node} }}")
    shapes = {"a": [1, 128], "b": [1, 64]}
    with pytest.raises(dlferry.Error, match=message):
        dlferry.fold(model, tmp_path / "out.onnx", input_shapes=shapes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("i = Constant<value_int = 2>() y = Gather(x, i)", "Gather.*out of range"),
        ("i = Constant<value_ints = [0, -3]>() y = Gather(x, i)", "Gather.*out of range"),
        ("y = Transpose<perm = [1, 0, 2]>(x)", "Transpose.*length of `perm`"),
    ],
)
def test_fold_rejects_index_or_permutation_that_is_invalid_for_input_shape(body, message):
    with pytest.raises(dlferry.Error, match=message):
        dlferry.fold(parse_graph(f"(float[2, n] x) => (float[] y) {{ {body} }}"))


def test_fold_accepts_gather_indices_at_both_ends_of_axis():
    body = "i = Constant<value_ints = [-2, 1]>() y = Gather(x, i)"
    model = parse_graph(f"(float[2, n] x) => (float[2, n] y) {{ {body} }}")
    assert dlferry.fold(model, check=1).checked == 1


def run_fold_command(directory, *arguments):
    command = [sys.executable, "-m", "dlferry", "fold", "m.onnx", "out.onnx", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


def test_check_flag_uses_specified_inputs(tmp_path):
    text = "(float[n] a, float[n] b) => (float[?, ?] y) { s = Add(a, b) y = Reshape(s, t) }"
    onnx.save(parse_graph(text, t=[-1, 77]), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", a=make_random_array(77), b=make_random_array(77))
    assert "Reshape" in run_fold_command(tmp_path, "--check", "1").stderr
    for flags in ["-i", "in.npz"], ["--check-dim", "n=77"], ["--input-shape", "a:77"]:
        assert "bit-identical in 1 run" in run_fold_command(tmp_path, "--check", "1", *flags).stdout
        shapes = [
            str(value_info.shape) for value_info in dlferry.Session(tmp_path / "out.onnx").inputs
        ]
        assert shapes[1] == "('n',)"
    assert (
        'no input has a dimension named "m"'
        in run_fold_command(tmp_path, "--check=1", "--check-dim=m=1").stderr
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "m.onnx", "out.onnx"]


def test_check_generates_valid_gather_indices():
    text = """(int64[n] ids) => (float[?, ?] y) { e = Gather(w, ids) y = Reshape(e, t) }"""
    with pytest.raises(dlferry.Error, match="Reshape") as caught:
        dlferry.fold(parse_graph(text, w=make_random_array(2), t=[-1, 77]), check=1)
    assert "Gather" not in str(caught.value)


def test_check_limits_total_input_size_to_memory_limit():
    model = parse_graph("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    options = {"check_dims": {"n": 200_000}}
    assert dlferry.fold(model, memory_limit="2MiB", **options).checked == 1
    with pytest.raises(dlferry.Error, match=r'"b".*memory limit'):
        dlferry.fold(model, memory_limit="1MiB", **options)


def make_model_with_untaken_branch(body, *functions, **options):
    text = f"""(float[n] x, bool c) => (float[?] y) {{ y = If(c) <
        then_branch = t () => (float[?] p) {{ {body} }}, else_branch = e () => (float[?] q) {{ q = Neg(x) }}> }}"""
    return parse_graph(text, *functions, **options)


ELSE_BRANCH_FEED = X | {"c": np.array(False)}


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("p = Add(x, three)", 8),
        ("p = my.F(x, three)", 21),
        (
            "u = Unsqueeze(x, axes) r = NegativeLogLikelihoodLoss(u, labels) p = Mul(x, r)",
            21,
        ),
        (" ".join(f"v{index} = Add(x, w{index})" for index in range(70)) + f" p = Sum({', '.join(f'v{index}' for index in range(70))})", 21),
    ],
    ids=["old_opset", "function", "expanded_operator", "many_nodes"],
)  # fmt: skip
def test_fold_inserts_valid_barrier_for_node_that_runtime_rejects(body, opset):
    function = '<domain: "my", opset_import: ["": 18]> F (a, b) => (r) { r = Add(a, b) }'
    weights = {f"w{index}": make_random_array(3) + index for index in range(70)}
    weights |= {"three": make_random_array(3), "axes": [0], "labels": [[0]]}
    model = make_model_with_untaken_branch(
        body, *[function] * ("my.F" in body), opset=opset, **weights
    )
    if "Loss" in body:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    fold_and_verify(model, ELSE_BRANCH_FEED, input_shapes={"x": [2]}, warns=["Loop"])


@pytest.mark.parametrize("size", [2, 3000])
def test_fold_inserts_barrier_for_zero_divisor(size):
    body = "z = Abs(zeros) i = Cast<to = 7>(x) d = Div(i, z) p = Cast<to = 1>(d)"
    assert "Identity" in format_operators(
        fold_and_verify(make_model_with_untaken_branch(body, zeros=[0] * size), ELSE_BRANCH_FEED)
    )


def test_fold_keeps_dimension_dynamic_if_onnx_misinfers_it():
    text = """(float[1, 1, n] x) => (float[1, 1, 3] y) {
        y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x) }"""
    fold_and_verify(
        parse_graph(text, opset=17),
        {"x": make_random_array(1, 1, 5)},
        dims={"n": 5},
        warns=["onnx would now reject"],
    )


def test_fold_corrects_misdeclared_sequence_element_shape():
    text = "(float[2] x) => (seq(float[7, 7]) y) { t = Abs(k) r = Reshape(x, t) y = SequenceConstruct(r) }"
    fold_and_verify(parse_graph(text, k=[1, 2]), X, warns=["sequence<float32[1, 2]>"])


@pytest.mark.parametrize(
    "node", ["my.F(a, b)", "Gemm<transB = 1>(a, a, b)", "LayerNormalization(a, b)"]
)
def test_fold_detects_dim_conflict_in_function_or_trailing_input(node):
    text = f"(float[n, m] a, float[k] b) => (float[?, ?] y) {{ y = {node} }}"
    model = parse_graph(text, "F (a, b) => (r) { r = Add(a, b) }")
    with pytest.raises(dlferry.Error, match="fixed dimensions are invalid"):
        dlferry.fold(model, dims={"n": 2, "m": 128, "k": 64})


def test_fold_rejects_node_that_would_crash_runtime_inference():
    model = make_model_with_untaken_branch("p, a, b = Split<num_outputs = 2>(x)")
    with pytest.raises(dlferry.Error, match=r'node "p".*num_outputs'):
        dlferry.fold(model, dims={"n": 6})


# dlferry's inference detects the first invalid node, and only ONNX Runtime's detects the others.
@pytest.mark.parametrize("node", ["MatMul(flat, w)", "Det(flat)", "my.F(flat, w)"])
def test_fold_rejects_invalid_node_outside_branches(node):
    text = f"""(float[2, 4, 8] x) => (float[?, ?] y) {{
        t = Abs(target) flat = Reshape(x, t) [faulty] a = {node} y = Mul(flat, a) }}"""
    model = parse_graph(
        text, "F (a, b) => (r) { r = MatMul(a, b) }", target=[2, 32], w=make_random_array(16, 32)
    )
    with pytest.raises(dlferry.Error, match='node "faulty" cannot run'):
        dlferry.fold(model)


def test_fold_inserts_barrier_for_valid_node_that_runtime_misinfers():
    text = """(float[5] x) => (float[?, ?, ?] y) { t = Abs(target) r = Reshape(x, t)
        p = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(r) y = Add(p, w) }"""
    fold_and_verify(
        parse_graph(text, opset=17, target=[1, 1, 5], w=make_random_array(3)),
        {"x": make_random_array(5)},
        warns=["Loop"],
    )


def test_barrier_in_float16_model_requires_round_float16():
    model = make_model_with_untaken_branch(
        "h = Cast<to = 10>(x) s = Add(h, three) p = Cast<to = 1>(s)",
        three=make_random_array(3, dtype=np.float16),
    )
    with pytest.raises(dlferry.Error, match=r'Add "s".*round_float16'):
        dlferry.fold(model, dims={"n": 2})
    fold_and_verify(model, ELSE_BRANCH_FEED, dims={"n": 2}, round_float16=True, warns=["Loop"])


def make_model_with_duplicate_initializer(second_value):
    model = parse_graph(
        "(float[512] x) => (float[512] y) { y = Add(x, w) }", w=np.ones(512, np.float32)
    )
    duplicate = numpy_helper.from_array(np.full(512, second_value, np.float32), "w")
    model.graph.initializer.append(duplicate)
    return model


@pytest.mark.parametrize(
    "call",
    [
        dlferry.fold,
        dlferry.infer,
        lambda model: dlferry.compare(model, model, check=0),
    ],
    ids=["fold", "infer", "compare"],
)
def test_graph_functions_reject_different_initializers_of_one_name(call):
    with pytest.raises(dlferry.Error, match='two different initializers named "w"'):
        call(make_model_with_duplicate_initializer(2))


def test_fold_merges_identical_initializers_of_one_name():
    report = fold_and_verify(
        make_model_with_duplicate_initializer(1), {"x": make_random_array(512)}, check=1
    )
    assert len(report.model.graph.initializer) == 1


def make_model_with_shadowing_initializer(outer_value, else_node):
    text = f"""(float[2] x, bool c) => (float[2] y) {{ y = If(c) <
        then_branch = t () => (float[2] p) {{ p = Add(x, w) }},
        else_branch = e () => (float[2] q) {{ q = {else_node} }}> }}"""
    model = parse_graph(text, w=np.float32(outer_value))
    then_branch = model.graph.node[0].attribute[0].g
    then_branch.initializer.append(numpy_helper.from_array(np.float32([1, 2]), "w"))
    return model


def test_fold_rejects_initializer_that_shadows_captured_value():
    with pytest.raises(dlferry.Error, match='initializer "w" of a branch shadows'):
        dlferry.fold(make_model_with_shadowing_initializer([5, 6], "Sub(x, w)"))


@pytest.mark.parametrize(("outer_value", "node"), [([5, 6], "Neg(x)"), ([1, 2], "Sub(x, w)")])
def test_fold_accepts_unambiguous_shadowing(outer_value, node):
    model = make_model_with_shadowing_initializer(outer_value, node)
    fold_and_verify(model, *({"x": make_random_array(2), "c": np.array(c)} for c in (True, False)))


PLACEHOLDERS = ["?", "None", "-1", "*", "<unknown>", "N/A", "unknown_dim"]


def make_model_with_placeholder_dims(placeholder):
    text = """(float[a, 4] x, float[b, 4] prefix) => (float[?, 4] y) {
        start = Shape<end = 1>(prefix) y = Slice(x, start, end) }"""
    model = parse_graph(text, end=[2**63 - 1])
    for graph_input in model.graph.input:
        graph_input.type.tensor_type.shape.dim[0].dim_param = placeholder
    return model


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_infer_treats_placeholder_dims_as_unnamed(placeholder):
    shape = dlferry.infer(make_model_with_placeholder_dims(placeholder))["y"].shape
    assert shape == ("x.shape[0] - min(prefix.shape[0], x.shape[0])", 4)


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_input_shapes_may_differ_along_placeholder_dims(placeholder):
    model = make_model_with_placeholder_dims(placeholder)
    shapes = {"x": [7, 4], "prefix": [2, 4]}
    assert dlferry.infer(model, input_shapes=shapes)["y"].shape == (5, 4)
    assert dlferry.fold(model, input_shapes=shapes, check=1).checked == 1


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_check_input_does_not_set_other_placeholder_dims(placeholder):
    model = make_model_with_placeholder_dims(placeholder)
    # The output is not empty, so `compare` must not warn about an empty output.
    assert (
        dlferry.compare(model, model, check_inputs={"prefix": make_random_array(1, 4)}).warnings
        == []
    )
