"""Tests `input_shapes` where it replaces a fixed dimension."""

import dlferry
import exports
import numpy as np
import onnx
import pytest
from fold_helpers import make_random_array, parse_graph
from fold_verify import create_session

# Each case is a body that computes `y` from `x`, of shape [B, 4, 6], as exported for a batch size.
PER_SAMPLE_BODIES = {
    "reshape": "t = Constant<value_ints = [B, -1]>() y = Reshape(x, t)",
    "shared_target": """t = Constant<value_ints = [B, 24]>() a = Reshape(x, t)
        c = Expand(w, s) b = Reshape(c, t) y = Add(a, b)""",
    "merged_heads": """t = Constant<value_ints = [2B, 2, 6]>() a = Reshape(x, t) m = Softmax(a)
        u = Constant<value_ints = [B, 4, 6]>() y = Reshape(m, u)""",
    "length_first": """p = Transpose<perm = [1, 0, 2]>(x) t = Constant<value_ints = [4B, 6]>()
        a = Reshape(p, t) m = Softmax(a) u = Constant<value_ints = [4, 2B, 3]>() b = Reshape(m, u)
        n = Softmax(b) v = Constant<value_ints = [4, B, 6]>() c = Reshape(n, v)
        y = Transpose<perm = [1, 0, 2]>(c)""",
    "flatten": """f = Flatten<axis = 2>(x) t = Constant<value_ints = [B, 2, 12]>()
        y = Reshape<allowzero = 1>(f, t)""",
    "expand_data": "m = ReduceMax(x, one) y = Expand(m, s)",
    "expand_constant": """c = Expand(w, s) t = Shape(x) e = Expand(c, t)
        y = Concat<axis = 2>(e, x)""",
    "class_token": """t = Constant<value_ints = [B, 1, 6]>() c = Expand(w, t)
        y = Concat<axis = 1>(c, x)""",
    "head_bias": """t = Constant<value_ints = [2B, 2, 6]>() a = Reshape(x, t) c = Expand(w, t)
        b = Mul(a, c) y = Reshape(b, s)""",
    "resize": "t = Constant<value_ints = [B, 4, 12]>() y = Resize(x, , , t)",
    "initial_state": """p = Transpose<perm = [1, 0, 2]>(x) t = Constant<value_ints = [1, B, 6]>()
        h = Expand(w, t) u = Constant<value_ints = [1, 6, 6]>() m = Expand(w, u)
        all, last = RNN<hidden_size = 6>(p, m, m, , , h) y = Transpose<perm = [1, 0, 2]>(last)""",
    "gather_nd": "y = GatherND(x, coordinates)",
    "flat_gather": "f = Flatten<axis = 2>(x) y = Gather(f, rows)",
    "branch": """m = ReduceMax<keepdims = 0>(w) c = Cast<to = 9>(m)
        t = Constant<value_ints = [B, 24]>()
        y = If<then_branch = a () => (float[B, 24] p) { p = Reshape(x, t) },
               else_branch = b () => (float[B, 24] q) { q = Flatten(x) }>(c)""",
}
THRESHOLD = "k = Constant<value_float = 1e9>() g = Greater(m, k)"


def make_model(body, batch_size):
    """Returns the model that an exporter would write for `body` with a fixed `batch_size`."""
    text = f"(float[B, 4, 6] x) => (float y) {{ {body} }}"
    for factor, symbol in (4, "4B"), (2, "2B"), (1, "B"):
        text = text.replace(symbol, str(factor * batch_size))
    samples = np.arange(batch_size)
    model = parse_graph(
        text,
        w=make_random_array(6) / 50,
        s=[batch_size, 4, 6],
        one=[1],
        zero=[0],
        coordinates=np.stack([samples, np.full(batch_size, 3)], axis=1),
        rows=4 * samples[:, None] + [2, 0],
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def run_model(model, feeds):
    return create_session(model.SerializeToString()).run(None, feeds)[0]


@pytest.mark.parametrize("name", PER_SAMPLE_BODIES)
@pytest.mark.parametrize(("old", "new"), [(1, 5), (1, "batch"), (2, 1), (2, "batch")])
def test_input_shapes_matches_export_with_new_batch_size(name, old, new):
    body = PER_SAMPLE_BODIES[name]
    report = dlferry.fold(make_model(body, old), input_shapes={"x": [new, 4, 6]}, check=1)
    assert report.checked_samples >= 3 * old
    onnx.checker.check_model(report.model, full_check=True)
    assert dlferry.Model(report.model).outputs[0].shape[0] == new
    for batch_size in [1, 7] if new == "batch" else [new]:
        feeds = {"x": make_random_array(batch_size, 4, 6)}
        expected = run_model(make_model(body, batch_size), feeds)
        np.testing.assert_array_equal(run_model(report.model, feeds), expected, strict=True)


@pytest.mark.parametrize(
    ("old", "body"),
    [
        (1, "[cause] m = ReduceMean(n, zero) y = Add(m, x)"),
        (1, "[cause] m = Softmax<axis = 0>(n) y = Neg(m)"),
        (1, "[cause] m = Slice(n, zero, one) y = Add(m, x)"),
        (1, "[cause] m = Squeeze(n, zero) y = Neg(m)"),
        (2, "t = Constant<value_ints = [3, 16]>() [cause] y = Reshape(n, t)"),
        (2, "t = Constant<value = float[2, 1, 1] {1, 2}>() [cause] m = Mul(n, t) y = Neg(m)"),
        (2, "t = Constant<value_ints = [1, 0]>() [cause] m = Gather(n, t) y = Neg(m)"),
        (1, "t = Constant<value_ints = [10]>() [cause] y = Slice(n, zero, t)"),
        # For random inputs, these outputs are empty or constant.
        (1, f"[cause] m = ReduceMax(n, zero) {THRESHOLD} i = NonZero(g) y = Cast<to = 1>(i)"),
        (1, f"[cause] m = Softmax<axis = 0>(n) {THRESHOLD} y = Cast<to = 1>(g)"),
    ],
)
def test_input_shapes_names_node_that_combines_samples(tmp_path, old, body):
    model = make_model(f"n = Neg(x) {body}", old)
    with pytest.raises(dlferry.Error, match="cause"):
        dlferry.fold(model, tmp_path / "out.onnx", input_shapes={"x": [4, 4, 6]})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "body",
    [
        "t = Constant<value_ints = [4]>() [cause] y = Slice(x, one, t, one)",
        "t = Constant<value_int = 3>() [cause] y = Gather<axis = 1>(x, t)",
        "m = ReduceSum(x, one) t = Constant<value_float = 4.0>() [cause] y = Div(m, t)",
        "m = ReduceSum(x, one) t = Constant<value_float = 0.25>() [cause] y = Mul(t, m)",
        "m = MaxPool<kernel_shape = [2], strides = [2]>(x) [cause] y = Resize(m, , , s)",
        "[cause] y = AveragePool<kernel_shape = [6]>(x)",
        """t = Constant<value_ints = [1, 24]>() a = Reshape(x, t) p = Transpose(x) b = Reshape(p, t)
            m = Add(a, b) [cause] y = Reshape(m, s)""",
    ],
)
def test_input_shapes_names_node_whose_constant_may_be_old_length(body):
    with pytest.raises(dlferry.Error, match=r'"cause".*is unknown'):
        dlferry.fold(make_model(body, 1), input_shapes={"x": [1, 8, 12]})


def test_input_shapes_accepts_constant_output_of_independent_samples():
    body = PER_SAMPLE_BODIES["length_first"].replace("y =", "r =")
    model = make_model(f"{body} e = Constant<value_float = 0.0>() y = Mul(r, e)", 1)
    assert dlferry.fold(model, input_shapes={"x": [4, 4, 6]}).checked_samples == 4


def test_input_shapes_rejects_check_whose_outputs_are_nan():
    model = make_model("a = Exp(x) n = Neg(a) y = Sqrt(n)", 1)
    with pytest.raises(dlferry.Error, match=r'"y" of the original is NaN.*check_inputs'):
        dlferry.fold(model, input_shapes={"x": [4, 4, 6]})


@pytest.mark.parametrize("opset", [11, 18])
def test_input_shapes_keeps_batch_axis_of_squeeze_without_axes(opset):
    text = "(float[2, 1, 3] x) => (float[2, 3] y) { s = Squeeze(x) y = Squeeze(s) }"
    folded = dlferry.fold(parse_graph(text, opset=opset), input_shapes={"x": [1, 1, 3]}).model
    assert run_model(folded, {"x": make_random_array(1, 1, 3)}).shape == (1, 3)


def test_input_shapes_accepts_rounding_error_despite_zero_tolerance():
    text = "(float[1, 640] x) => (float[1, 8] y) { y = MatMul(x, w) }"
    model = parse_graph(text, w=make_random_array(640, 8))
    assert dlferry.fold(model, input_shapes={"x": [4, 640]}, check=1, rtol=0, atol=0).checked


def test_input_shapes_suggests_freeze_initializers():
    text = "(float[1, 2, 3] x, int64[2] s) => (float[1, 6] y) { y = Reshape(x, s) }"
    with pytest.raises(dlferry.Error, match=r"--freeze-initializers.*Reshape"):
        dlferry.fold(parse_graph(text, s=[1, 6]), input_shapes={"x": [4, 2, 3]})


def test_input_shapes_names_unnamed_node_that_cannot_run():
    model = make_model("y = MatMul(x, w)", 1)
    with pytest.raises(dlferry.Error, match=r"6 on axis 2.*MatMul node. Name:'y'"):
        dlferry.fold(model, input_shapes={"x": [1, 4, 7]})


def test_input_shapes_checks_both_branches():
    text = """(float[1, 3] x, bool flag) => (float[1, 3] y) {
        y = If<then_branch = a () => (float[1, 3] p) { p = Neg(x) },
               else_branch = b () => (float[1, 3] q) { q = Softmax<axis = 0>(x) }>(flag) }"""
    with pytest.raises(dlferry.Error, match='If node "y"'):
        dlferry.fold(parse_graph(text), input_shapes={"x": [2, 3]})


def test_input_shapes_resizes_function_only_if_inlined():
    function = "Flat (a) => (b) { t = Constant<value_ints = [1, -1]>() b = Reshape(a, t) }"
    model = parse_graph("(float[1, 2, 3] x) => (float[1, 6] y) { y = my.Flat(x) }", function)
    with pytest.raises(dlferry.Error, match=r"--inline-functions.*my.Flat node"):
        dlferry.fold(model, input_shapes={"x": [2, 2, 3]})
    folded = dlferry.fold(model, input_shapes={"x": [2, 2, 3]}, inline_functions=True).model
    assert run_model(folded, {"x": make_random_array(2, 2, 3)}).shape == (2, 6)


def test_input_shapes_keeps_other_dynamic_dimension():
    text = """(float[1, length, 6] x) => (float[1, length, 2, 3] y) {
        p = Transpose<perm = [1, 0, 2]>(x) t = Constant<value_ints = [-1, 6]>() f = Reshape(p, t)
        m = Softmax(f) u = Constant<value_ints = [-1, 1, 2, 3]>() r = Reshape(m, u)
        y = Transpose<perm = [1, 0, 2, 3]>(r) }"""
    model = parse_graph(text)
    folded = dlferry.fold(model, input_shapes={"x": ["batch", None, 6]}, check=2).model
    x = make_random_array(3, 5, 6)
    expected = np.concatenate([run_model(model, {"x": sample[None]}) for sample in x])
    np.testing.assert_array_equal(run_model(folded, {"x": x}), expected, strict=True)


def test_input_shapes_uses_check_inputs_of_new_batch_size():
    model = make_model(PER_SAMPLE_BODIES["reshape"], 2)
    feeds = {"x": make_random_array(5, 4, 6)}
    report = dlferry.fold(model, input_shapes={"x": ["n", 4, 6]}, dims={"n": 5}, check_inputs=feeds)
    np.testing.assert_array_equal(run_model(report.model, feeds), feeds["x"].reshape(5, 24))


def test_input_shapes_warns_if_replaced_dimension_is_not_a_batch_size():
    body = "t = Constant<value_ints = [1, 24]>() f = Reshape(x, t) y = Softmax(f)"
    with pytest.warns(RuntimeWarning, match="not a batch size.*Softmax"):
        folded = dlferry.fold(make_model(body, 1), input_shapes={"x": [2, 5, 6]}, check=1).model
    x = make_random_array(2, 5, 6)
    expected = np.exp(x).reshape(2, 30) / np.exp(x).sum(axis=(1, 2))[:, None]
    np.testing.assert_allclose(run_model(folded, {"x": x}), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["tiny_resnet50_fixed", "tiny_bert_fixed"])
@pytest.mark.parametrize("batch", [4, "batch"])
def test_input_shapes_changes_batch_size_of_export(tmp_path, name, batch):
    source, target = exports.get_export_path(name), tmp_path / "folded.onnx"
    original = create_session(source)
    shapes = {info.name: info.shape[1:] for info in original.get_inputs()}
    dlferry.fold(source, target, input_shapes={k: [batch, *v] for k, v in shapes.items()}, check=1)
    if "bert" in name:
        # Each sample has other tokens, and a mask of another length.
        mask = np.arange(5) < np.arange(1, 5)[:, None]
        feeds = {"input_ids": np.arange(20).reshape(4, 5), "attention_mask": mask.astype(np.int64)}
    else:
        feeds = {"pixel_values": make_random_array(4, *shapes["pixel_values"])}
    samples = ({k: v[index : index + 1] for k, v in feeds.items()} for index in range(4))
    expected = np.concatenate([original.run(None, sample)[0] for sample in samples])
    [actual] = create_session(target).run(None, feeds)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
