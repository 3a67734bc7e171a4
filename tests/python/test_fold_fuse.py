"""Tests operator fusion against onnxruntime's outputs for the original model."""

# ruff: noqa: E501

import dlferry
import numpy as np
import onnx
import pytest
from fold_helpers import format_operators, parse_graph
from fold_verify import create_session, make_random_feeds

RNG = np.random.default_rng(0)
SHAPES = {
    "w": (6, 4, 3, 3), "grouped": (6, 2, 3, 3), "up": (4, 6, 3, 3), "up_grouped": (4, 3, 3, 3),
    "k": (4, 6), "kt": (6, 4), "b": (6,), "gain": (6,), "bias": (6,), "mean": (6,), "variance": (6,),
    "each": (6, 1, 1), "other": (1, 6, 1, 1), "scalar": (), "second": (), "row": (4,), "column": (2, 1),
    "wide": (3,), "deep": (2, 1, 6),
}  # fmt: skip
IMAGE, MATRIX = "float[2, 4, 5, 5]", "float[n, 4]"
NORM = "y = BatchNormalization<epsilon = 0.01>(a, gain, bias, mean, variance)"
CASES = {
    "conv": (IMAGE, f"a = Conv(x, w) {NORM}", "Conv"),
    "conv with bias and groups": (IMAGE, f"a = Conv<group = 2>(x, grouped, b) {NORM}", "Conv"),
    "conv transpose": (IMAGE, f"a = ConvTranspose<strides = [2, 2]>(x, up, b) {NORM}", "ConvTranspose"),
    "conv transpose with groups": (IMAGE, f"a = ConvTranspose<group = 2>(x, up_grouped) {NORM}", "ConvTranspose"),
    "gemm": (MATRIX, f"a = Gemm<alpha = 0.5, beta = 2.0>(x, k, b) {NORM}", "Gemm"),
    "gemm with transposed weight": (MATRIX, f"a = Gemm<transB = 1>(x, kt) {NORM}", "Gemm"),
    "computed weight": (MATRIX, f"t = Transpose(kt) a = MatMul(x, t) {NORM}", "Gemm"),
    "elementwise chain": (IMAGE, "c = Conv(x, w) d = Mul(each, c) e = Add(d, other) f = Div(e, scalar) a = Sub(second, f) " + NORM, "Conv"),
    "scale along non-channel axis": (IMAGE, "a = Conv(x, w) y = Mul(a, wide)", "Conv Mul"),
    "output with two consumers": (IMAGE, "a = Conv(x, w) c = Mul(a, each) y = Add(a, c)", "Add Conv Mul"),
    "output as divisor": (IMAGE, "a = Conv(x, w) y = Div(each, a)", "Conv Div"),
    "shared weight": (IMAGE, f"a = Conv(x, w) {NORM.replace('y =', 'c =')} d = Conv(x, w, b) y = Add(c, d)", "Add BatchNormalization Conv Conv"),
    "bias with shared weight": (IMAGE, "a = Conv(x, w) c = Add(a, each) d = Conv(x, w, b) y = Mul(c, d)", "Conv Conv Mul"),
    "overflowing scale": (IMAGE, "a = Conv(x, w) y = Div(a, zero)", "Conv Div"),
    "scale before conv": (IMAGE, "a = Mul(x, scalar) y = Conv<pads = [1, 1, 1, 1]>(a, w, b)", "Conv"),
    "addend before conv": (IMAGE, "a = Add(x, scalar) y = Conv<pads = [1, 1, 1, 1]>(a, w, b)", "Add Conv"),
    "matmul": (MATRIX, "a = MatMul(x, k) y = Add(b, a)", "Gemm"),
    "matmul with non-constant addend": ("float[4, 4]", "a = MatMul(x, x) y = Add(a, x)", "Gemm"),
    "matmul of rank 3": ("float[n, 2, 4]", "a = MatMul(x, k) y = Add(a, b)", "Add MatMul"),
    "matmul with rank-3 addend": ("float[1, 4]", "a = MatMul(x, k) y = Add(a, deep)", "Add MatMul"),
    "matmul with addend that broadcasts rows": (MATRIX, "a = MatMul(x, k) y = Add(a, column)", "Add MatMul"),
    "integer matmul": ("int32[4, 4]", "a = MatMul(x, x) y = Add(a, x)", "Add MatMul"),
    "pad": (IMAGE, "a = Pad(x, spatial) y = Conv<pads = [1, 0, 0, 1]>(a, w)", "Conv"),
    "pad along axes": (IMAGE, 'a = Pad(x, pair, zero, last) y = Conv<auto_pad = "VALID">(a, w)', "Conv"),
    "pad with nonzero value": (IMAGE, "a = Pad(x, spatial, scalar) y = Conv(a, w)", "Conv Pad"),
    "reflect pad": (IMAGE, 'a = Pad<mode = "reflect">(x, spatial) y = Conv(a, w)', "Conv Pad"),
    "pad before SAME_UPPER conv": (IMAGE, 'a = Pad(x, spatial) y = Conv<auto_pad = "SAME_UPPER">(a, w)', "Conv Pad"),
    "pad of batch axis": (IMAGE, "a = Pad(x, pair, zero, first) y = Conv(a, w)", "Conv Pad"),
    "mul chain": (MATRIX, "a = Mul(x, scalar) c = Mul(row, a) y = Mul(c, second)", "Mul"),
    "mul chain with growing constant": ("float[2, 4]", "a = Mul(x, row) y = Mul(a, column)", "Mul Mul"),
    "mul chain with overflowing constant": (MATRIX, "t = Mul(x, tiny) u = Tanh(t) a = Mul(u, huge) y = Mul(a, huge)", "Mul Mul Mul Tanh"),
    "add zero": (MATRIX, "a = Add(zero, x) y = Relu(a)", "Relu"),
}  # fmt: skip


def make_model(x_type, nodes, dtype=np.float32):
    floats = {name: RNG.uniform(0.5, 1.5, shape) for name, shape in SHAPES.items()}
    floats |= {"zero": 0} | ({"tiny": 1e-30, "huge": 1e20} if dtype == np.float32 else {})
    weights = {name: np.asarray(value, dtype) for name, value in floats.items()}
    integers = {"spatial": [0, 0, 1, 2, 0, 0, 2, 1], "pair": [1, 2], "first": [0], "last": [-1]}
    model = parse_graph(f"({x_type} x) => (y) {{ {nodes} }}", **weights, **integers)
    return onnx.shape_inference.infer_shapes(model)


def assert_outputs_close(model, report, tolerance):
    onnx.checker.check_model(report.model, full_check=True)
    feeds = make_random_feeds(model, {"n": 1})
    [expected], [actual] = (
        create_session(m.SerializeToString()).run(None, feeds) for m in (model, report.model)
    )
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_fuse_produces_expected_operators(name):
    x_type, nodes, expected = CASES[name]
    model = make_model(x_type, nodes)
    report = dlferry.fold(model, fuse=True)
    assert format_operators(report) == expected
    assert_outputs_close(model, report, 1e-5)
    unfused = dlferry.fold(model)
    assert (unfused.fused, unfused.nodes_after) == ([], report.nodes_after + len(report.fused))


def test_fuse_supports_float16():
    model = make_model(IMAGE.replace("float", "float16"), CASES["conv"][1], np.float16)
    report = dlferry.fold(model, fuse=True)
    assert (format_operators(report), report.warnings) == ("Conv", [])
    assert_outputs_close(model, report, 2e-2)


def test_fuse_report_lists_fused_nodes():
    model = make_model(IMAGE, f'["layer"] a = Conv(x, w) ["norm"] {NORM}')
    report = dlferry.fold(model, fuse=True, check=2)
    [node] = report.fused
    assert (node.name, node.op_type) == ("norm", "BatchNormalization")
    assert (node.target_name, node.target_op_type) == ("layer", "Conv")
    assert report.model.graph.node[0].name == "layer"
    assert "fused 1 BatchNormalization into Conv" in str(report)


def test_fuse_check_reports_largest_difference():
    model = make_model(IMAGE, CASES["conv"][1])
    report = dlferry.fold(model, fuse=True, check=2)
    assert report.checked == 2
    assert 0 < report.largest_difference < 1e-5
    with pytest.raises(dlferry.Error, match=r'output "y" differs by up to \d\.\d\de-\d'):
        dlferry.fold(model, fuse=True, check=1, rtol=0, atol=1e-12)
    assert dlferry.fold(model, check=1, dry_run=True).largest_difference == 0
    assert dlferry.fold(model).largest_difference is None


def test_fuse_check_rejects_negative_tolerance():
    model = make_model(IMAGE, CASES["conv"][1])
    with pytest.raises(dlferry.Error, match="rtol must be"):
        dlferry.fold(model, fuse=True, check=1, rtol=-1)


def test_fuse_skips_weight_above_memory_limit():
    model = make_model(IMAGE, CASES["conv"][1])
    assert (
        format_operators(dlferry.fold(model, fuse=True, memory_limit=1000))
        == "BatchNormalization Conv"
    )


def test_fuse_limits_new_biases_to_max_growth():
    steps = " ".join(f"a{i} = Gemm(x{i}, k) x{i + 1} = Add(a{i}, one)" for i in range(20))
    weight = RNG.normal(size=(256, 256)).astype(np.float32)
    model = parse_graph(
        f"(float[1, 256] x0) => (float[1, 256] x20) {{ {steps} }}", k=weight, one=np.float32(1)
    )
    report = dlferry.fold(model, fuse=True, max_growth=0)
    assert report.bytes_after <= report.bytes_before


def test_fuse_skips_batch_normalization_in_training_mode():
    nodes = "a = Conv(x, w) y, m, v = BatchNormalization<training_mode = 1>(a, gain, bias, mean, variance)"
    assert dlferry.fold(make_model(IMAGE, nodes), fuse=True).fused == []


@pytest.mark.parametrize(("weight", "factor"), [(300, 300), (2e-4, 1e-4)])
@pytest.mark.parametrize(
    "nodes", ["a = MatMul(x, w) y = Mul(a, s)", "a = Mul(x, s) y = MatMul(a, w)"]
)
def test_fuse_skips_scale_that_overflows_or_underflows_weight(weight, factor, nodes):
    weights = {"w": np.full((2, 2), weight, np.float16), "s": np.float16(factor)}
    model = parse_graph(f"(float16[1, 2] x) => (float16[1, 2] y) {{ {nodes} }}", **weights)
    assert format_operators(dlferry.fold(model, fuse=True)) == "MatMul Mul"


@pytest.mark.parametrize(("bias", "fused"), [(RNG.normal(size=512), 0), (np.zeros(512), 2)])
def test_fuse_does_not_duplicate_shared_bias(bias, fused):
    nodes = "a = Gemm(x, k, b) c = Mul(a, s) d = Gemm(x, l, b) e = Mul(d, t) y = Sub(c, e)"
    weights = {
        "k": RNG.normal(size=(2, 512)),
        "l": RNG.normal(size=(2, 512)),
        "b": bias,
        "s": 2.0,
        "t": 3.0,
    }
    model = parse_graph(f"(double[1, 2] x) => (double[1, 512] y) {{ {nodes} }}", **weights)
    assert len(dlferry.fold(model, fuse=True).fused) == fused


def test_fuse_keeps_weight_names_short_in_long_chain():
    steps = " ".join(f"m{i} = Mul(a{i}, half) a{i + 1} = Add(m{i}, b)" for i in range(60))
    model = make_model(
        MATRIX, f"half = Constant<value_float = 0.9>() a0 = MatMul(x, k) {steps} y = Relu(a60)"
    )
    report = dlferry.fold(model, fuse=True)
    assert format_operators(report) == "Gemm Relu"
    assert max(len(weight.name) for weight in report.model.graph.initializer) < 10
    assert_outputs_close(model, report, 1e-5)


def test_fuse_takes_channel_count_from_weight_if_input_is_unknown():
    model = make_model(IMAGE, f"u = my.Unknown(x) a = Conv(u, w) {NORM}")
    assert format_operators(dlferry.fold(model, fuse=True)) == "Conv Unknown"
