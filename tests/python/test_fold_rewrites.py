"""Tests which patterns the bit-exact rewrites simplify and which they preserve.

Each case lists the type of `x`, the nodes, and the operators expected after the fold. Inputs
contain -0, infinity, and quiet and signaling NaN. Symbolic dimensions are also tested at 0 and 1.
"""

# ruff: noqa: E501

import random

import dlferry
import exports
import fold_chains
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
from fold_verify import assert_bit_identical, count_operators, create_session
from onnx import helper

CONSTANTS = {
    "zero": 0, "one": 1, "two": 2, "last": -1,
    "at0": [0], "at1": [1], "at2": [2], "at3": [3], "back": [-1], "end": [2**63 - 1],
    "end32": [2**31 - 1], "start": [-(2**63)], "by6": [-1, 6], "copy23": [0, 2, 3], "to423": [4, 2, 3],
    "parts": [1, 2, 3], "true": True, "false": False, "trues": np.ones(100, bool), "mixed": [True, False],
    "f0": np.float32(0), "f1": np.float32(1), "f2": np.float32(2), "f3": np.float32(3), "swap": [1, 0], "minus0": np.float32(-0.0),
    "ones": np.ones(100, np.float32), "bytes1": np.ones(100, np.uint8), "first_index": [[1]],
    "scales": np.float32([1, 1, 2, 2]), "unit": np.ones(4, np.float32), "halves": np.float32([1, 0.5, 0.5]),
}  # fmt: skip
DIM_NODES = "s = Shape(x) b = Slice(s, at0, at1) h = Slice(s, at1, at2) l = Slice(s, at2, at3) d = Slice(s, at3, end)"

RESHAPES = {
    "two reshapes": ("float[n, 2, 3]", "a = Flatten<axis = 0>(x) y = Reshape(a, by6)", "Reshape"),
    "inverse reshapes": ("float[n, 6]", "a = Reshape(x, copy23) b = Flatten(a) y = Neg(b)", "Neg"),
    "dimension copied from intermediate shape": ("float[2, 2, 6]", "a = Reshape(x, by6) y = Reshape(a, copy23)", "Reshape"),
    "unknown copied dimension": ("float[n, m, 6]", "a = Reshape(x, by6) y = Reshape(a, copy23)", "Reshape"),
    "unsqueezes": ("float[n, m]", "a = Unsqueeze(x, at0) b = Unsqueeze(a, back) y = Unsqueeze(b, at2)", "Unsqueeze"),
    "squeezes": ("float[1, n, 1, m]", "a = Squeeze(x, at0) y = Squeeze(a, at1)", "Squeeze"),
    "no equivalent target shape": ("float[1, n, m]", "a = Squeeze(x, at0) y = Unsqueeze(a, back)", "Squeeze Unsqueeze"),
    "around elementwise nodes": ("float[n, 6]", "a = Reshape(x, copy23) b = Pow(a, f2) c = Tanh(b) d = Mul(a, c) y = Flatten(d)", "Mul Pow Tanh"),
    "around pow with unit last axis": ("float[n, m]", "a = Unsqueeze(x, back) b = Pow(a, f3) y = Squeeze(b, back)", "Pow Squeeze Unsqueeze"),
    "around clip bound": ("float[1]", "a = Squeeze(x) b = Clip(f2, a) y = Unsqueeze(b, at0)", "Clip Squeeze Unsqueeze"),
    "around broadcasting node": ("float[n, 6]", "a = Reshape(x, copy23) b = Mul(a, halves) y = Flatten(b)", "Flatten Mul Reshape"),
    "around node with two consumers": ("float[n, 6]", "a = Reshape(x, copy23) b = Tanh(a) c = Flatten(b) d = ReduceMax(b) y = Mul(c, d)", "Flatten Mul ReduceMax Reshape Tanh"),
    "transpose of unit axis": ("float[n, 1, 3]", "y = Transpose<perm = [1, 0, 2]>(x)", "Reshape"),
    "transpose of dynamic axes": ("float[n, m]", "y = Transpose(x)", "Transpose"),
    "target that adds unit axes": ("float[n, m]", "s = Shape(x) t = Concat<axis = 0>(at1, s) y = Reshape<allowzero = 1>(x, t)", "Unsqueeze"),
    "inferred dimension with allowzero": ("float[n, m, 6]", "s = Shape<end = 2>(x) t = Concat<axis = 0>(s, back, at3) y = Reshape<allowzero = 1>(x, t)", "Reshape"),
}  # fmt: skip
TRANSPOSES = {
    "two transposes": ("float[n, m, 3]", "a = Transpose<perm = [1, 0, 2]>(x) y = Transpose<perm = [0, 2, 1]>(a)", "Transpose"),
    "inverse transposes": ("float[n, m, 3]", "a = Transpose(x) b = Transpose(a) y = Neg(b)", "Neg"),
    "merged axes": ("float[n, 2, m, 3]", f"{DIM_NODES} t = Concat<axis = 0>(back, l, d) u = Concat<axis = 0>(b, h, d, l) a = Reshape(x, t) c = Transpose<perm = [0, 2, 1]>(a) y = Reshape(c, u)", "Transpose"),
    "axes split differently": ("float[4, 3, 2]", "a = Reshape(x, by6) b = Transpose(a) y = Reshape(b, to423)", "Reshape Reshape Transpose"),
}  # fmt: skip
SLICES = {
    "two axes": ("float[n, m]", "a = Slice(x, at1, end, at0) y = Slice(a, back, start, at1, back)", "Slice"),
    "one axis": ("float[n]", "a = Slice(x, at1, back) y = Slice(a, at1, back)", "Slice"),
    "negative step with static dimension": ("float[9]", "a = Slice(x, back, start, at0, back) y = Slice(a, at2, end, at0, at2)", "Slice"),
    "negative start with dynamic dimension": ("float[n]", "a = Slice(x, at0, back) y = Slice(a, back, end)", "Slice Slice"),
    "end at int32 max": ("float[n]", "a = Slice(x, at0, end32) y = Neg(a)", "Neg"),
}  # fmt: skip
CONCATS = {
    "nested": ("float[n, 2]", "a = Concat<axis = -1>(x, x) y = Concat<axis = 1>(x, a)", "Concat"),
    "along another axis": ("float[2, 2]", "a = Concat<axis = 0>(x, x) b = Neg(a) y = Concat<axis = 1>(a, b)", "Concat Concat Neg"),
    "an empty input": ("float[n, 2]", "e = Slice(x, at0, at0, at1) a = Concat<axis = 1>(e, x) y = Neg(a)", "Neg"),
    "concat of split": ("float[n, 6]", "a, b, c = Split<axis = 1>(x, parts) d = Concat<axis = -1>(a, b, c) y = Neg(d)", "Neg"),
    "concat of reordered split": ("float[n, 6]", "a, b, c = Split<axis = 1>(x, parts) y = Concat<axis = 1>(b, a, c)", "Concat Split"),
}  # fmt: skip
CASTS = {
    "widening round trip": ("int32[n]", "a = Cast<to = 7>(x) b = Cast<to = 6>(a) y = Neg(b)", "Neg"),
    "double round trip": ("float[n]", "a = Cast<to = 11>(x) b = Cast<to = 1>(a) y = Neg(b)", "Neg"),
    "double round trip through identity": ("float[n]", "a = Cast<to = 11>(x) b = Identity(a) c = Cast<to = 1>(b) y = Neg(c)", "Cast Cast Identity Neg"),
    "double round trip ending in branch": ("float[n]", "a = Cast<to = 11>(x) c = If(true) <then_branch = t () => (float[n] p) { p = Cast<to = 1>(a) }, else_branch = e () => (float[n] q) { q = Abs(x) }> y = Neg(c)", "Abs Cast Cast If Neg"),
    "double round trip starting in branch": ("float[n]", "a = If(true) <then_branch = t () => (double[n] p) { p = Cast<to = 11>(x) }, else_branch = e () => (double[n] q) { q = Cast<to = 11>(x) }> c = Cast<to = 1>(a) y = Neg(c)", "Cast Cast Cast If Neg"),
    "widening then converting": ("uint8[n]", "a = Cast<to = 6>(x) y = Cast<to = 1>(a)", "Cast"),
    "narrowing round trip": ("int32[n]", "a = Cast<to = 3>(x) y = Cast<to = 6>(a)", "Cast Cast"),
    "int32 rounded by float": ("int32[n]", "a = Cast<to = 1>(x) y = Cast<to = 11>(a)", "Cast Cast"),
    "integer through float to uint8": ("int8[n]", "a = Abs(x) b = Cast<to = 1>(a) y = Cast<to = 2>(b)", "Abs Cast Cast"),
    "shape through double": ("float[n]", "s = Shape(x) a = Cast<to = 11>(s) y = Cast<to = 7>(a)", "Shape"),
    "shape through float": ("float[n]", "s = Shape(x) a = Cast<to = 1>(s) y = Cast<to = 7>(a)", "Cast Cast Shape"),
    "cast like": ("int32[n]", "a = Cast<to = 1>(x) b = Exp(a) y = CastLike(x, b)", "Cast"),
}  # fmt: skip
REPEATED_OPERATORS = {
    **{op: ("float[n]", f"a = {op}(x) y = {op}(a)", op) for op in ["Relu", "Abs", "Floor", "Ceil", "Round", "Sign"]},
    "neg": ("float[n]", "a = Neg(x) b = Neg(a) y = Abs(b)", "Abs"),
    "not": ("bool[n]", "a = Not(x) b = Not(a) y = Not(b)", "Not"),
    "clip": ("float[n]", "a = Clip(x, f0, f2) y = Clip(a, f0, f2)", "Clip"),
    "other bounds": ("float[n]", "a = Clip(x, f0, f2) y = Clip(a, f0, f1)", "Clip Clip"),
    "tanh": ("float[n]", "a = Tanh(x) y = Tanh(a)", "Tanh Tanh"),
}  # fmt: skip
NEUTRAL = {
    "after arithmetic": ("float[n, 100]", "a = Sqrt(x) b = Transpose(a) c = Mul(f1, b) d = Div(c, f1) e = Sub(d, f0) y = Add(e, minus0)", "Sqrt Transpose"),
    "before arithmetic": ("float[n, 100]", "a = Mul(x, ones) y = Tanh(a)", "Tanh"),
    "signaling NaN is observable": ("float[n]", "a = Relu(x) b = Mul(a, f1) y = Relu(b)", "Mul Relu Relu"),
    "add zero": ("float[n]", "a = Sqrt(x) y = Add(a, f0)", "Add Sqrt"),
    "subtract negative zero": ("float[n]", "a = Sqrt(x) y = Sub(a, minus0)", "Sqrt Sub"),
    "subtract from zero": ("float[n]", "a = Sqrt(x) y = Sub(f0, a)", "Sqrt Sub"),
    "ones that broadcast": ("float[n, 1]", "a = Sqrt(x) y = Mul(a, ones)", "Mul Sqrt"),
    "uint8": ("uint8[n, 100]", "a = Mul(x, bytes1) y = Add(a, a)", "Add"),
}  # fmt: skip
WHERES = {
    "true": ("float[n]", "a = Abs(x) b = Exp(x) y = Where(true, a, b)", "Abs"),
    "false": ("float[n]", "a = Abs(x) b = Exp(x) y = Where(false, a, b)", "Exp"),
    "vector condition": ("int32[n, 100]", "a = Neg(x) b = Abs(x) y = Where(trues, a, b)", "Neg"),
    "broadcasting condition": ("int32[n, 1]", "a = Abs(x) y = Where(trues, x, a)", "Expand"),
    "an expanded condition": ("int32[n]", "s = Shape(x) c = Expand(true, s) a = Neg(x) y = Where(c, a, x)", "Neg"),
    "true with -0": ("float[n]", "a = Abs(x) y = Where(true, x, a)", "Abs Where"),
    "false with -0": ("float[n, 100]", "a = Abs(x) c = Not(trues) y = Where(c, a, x)", "Identity"),
    "false with a broadcast -0": ("float[n, 1]", "c = Not(trues) y = Where(c, ones, x)", "Where"),
    "mixed": ("int32[n, 2]", "a = Neg(x) y = Where(mixed, x, a)", "Neg Where"),
}  # fmt: skip
CONTAINERS = {
    "a split": ("float[n, 5]", "s = SplitToSequence<axis = 1>(x, two) a = SequenceAt(s, zero) b = SequenceAt(s, one) c = SequenceAt(s, last) y = Sum(a, b, c)", "Split Sum"),
    "with equivalent split": ("float[n, m]", "s = Shape(x) g = Gather(s, swap) p, q = Split<num_outputs = 2>(g) e = SplitToSequence(s, one) u = SequenceAt(e, zero) v = SequenceAt(e, one) y = Concat<axis = 0>(p, q, u, v)", "Concat Gather Shape Split"),
    "listed sizes": ("float[n, 6]", "s = SplitToSequence<axis = 1>(x, parts) a = SequenceAt(s, zero) b = SequenceAt(s, two) y = Add(a, b)", "Add Split"),
    "dynamic length": ("float[n, 2]", "s = SplitToSequence(x, two) y = SequenceAt(s, one)", "Slice"),
    "last element of dynamic length": ("float[n, 2]", "s = SplitToSequence(x, two) y = SequenceAt(s, last)", "SequenceAt SplitToSequence"),
    "split without keepdims": ("float[n, 2]", "s = SplitToSequence<keepdims = 0>(x) y = SequenceAt(s, last)", "Gather"),
    "split then concat": ("float[n, 2]", "s = SplitToSequence<keepdims = 0>(x) a = ConcatFromSequence<axis = 0, new_axis = 1>(s) y = Neg(a)", "Neg"),
    "construct, insert and erase": ("float[n]", "a = Neg(x) b = Abs(x) s = SequenceConstruct(x, a) t = SequenceInsert(s, b, zero) u = SequenceErase(t) y = SequenceAt(u, zero)", "Abs"),
    "insert then concat": ("float[n]", "a = Neg(x) e = SequenceEmpty() s = SequenceInsert(e, x) t = SequenceInsert(s, a) y = ConcatFromSequence<axis = 0>(t)", "Concat Neg"),
    "stacked": ("float[n]", "a = Neg(x) s = SequenceConstruct(x, a) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)", "ConcatFromSequence Neg SequenceConstruct"),
    "an optional": ("int32[n]", "o = Optional(x) h = OptionalHasElement(o) a = OptionalGetElement(o) b = Neg(a) y = Where(h, b, x)", "Neg"),
}  # fmt: skip
DUPLICATES = {
    "default axis": ("float[n, 3]", "a = Softmax(x) b = Softmax<axis = -1>(x) y = Sub(a, b)", "Softmax Sub"),
    "another axis": ("float[n, 3]", "a = Softmax(x) b = Softmax<axis = 0>(x) y = Sub(a, b)", "Softmax Softmax Sub"),
    "default perm": ("float[2, 3]", "a = Transpose(x) b = Transpose<perm = [1, 0]>(x) y = Sub(a, b)", "Sub Transpose"),
    "default pad value": ("float[n]", "a = Pad(x, swap) b = Pad(x, swap, f0) y = Sub(a, b)", "Pad Sub"),
    "default inputs": ("float[n]", "a = Slice(x, at1, end) b = Slice(x, at1, end, at0, at1) y = Sub(a, b)", "Slice Sub"),
    "default list attributes": ("float[1, 1, 4]", "a = MaxPool<kernel_shape = [2]>(x) b = MaxPool<kernel_shape = [2], strides = [1], pads = [0, 0]>(x) y = Sub(a, b)", "MaxPool Sub"),
    "contrib operators": ("float[n]", "a = com.microsoft.FastGelu(x) b = com.microsoft.FastGelu(x) c = com.microsoft.Gelu(ones) d = ReduceSum(c) y = Sum(a, b, d)", "FastGelu Sum"),
}  # fmt: skip
SHAPE_COMPUTATIONS = {
    "through floats": ("float[n, 8, 6]", "s = Shape(x) a = Cast<to = 1>(s) b = Mul(a, halves) c = Floor(b) d = Cast<to = 7>(c) y = Slice(d, at1, end)", ""),
    "as floats": ("float[n, 9]", "s = Shape(x) a = Cast<to = 1>(s) b = Gather(a, one) c = Sqrt(b) y = Div(x, c)", "Div"),
    "summed": ("float[n, 8, 6]", "s = Shape(x) a = Unsqueeze(s, at0) b = Concat<axis = 0>(a, a) c = ReduceSum<keepdims = 0>(b, at0) y = Gather(c, one)", ""),
    "scattered": ("float[n, 6]", "s = Shape(x) t = ScatterND(s, first_index, back) y = Reshape(x, t)", "Identity"),
    "a remainder": ("float[n, 8]", "s = Shape(x) t = Mod(s, at3) y = Gather(t, one)", ""),
    "resized by 1": ("float[n, 64, 32, 32]", "a = Resize(x, , scales) s = Shape(x) t = Shape(a) d = Sub(t, s) y = Gather(d, zero)", ""),
    "not resized": ("float[4, 2, 3, 2]", 'a = Resize<mode = "linear">(x, , unit) y = Neg(a)', "Neg"),
    "split": ("float[n, 8]", "s = Shape(x) a, y = Split<num_outputs = 2>(s)", ""),
}  # fmt: skip
CASES = [
    pytest.param(*case, id=name)
    for table in (RESHAPES, TRANSPOSES, SLICES, CONCATS, CASTS, REPEATED_OPERATORS, NEUTRAL, WHERES, CONTAINERS, DUPLICATES, SHAPE_COMPUTATIONS)
    for name, case in table.items()
]  # fmt: skip


def make_model(x_type, nodes, **options):
    model = parse_graph(f"({x_type} x) => (y) {{ {nodes} }}", **options, **CONSTANTS)
    [output] = create_session(model.SerializeToString()).get_outputs()
    dtype = onnx.TensorProto.DataType.Value(output.type[7:-1].upper())
    rank = create_session(model.SerializeToString()).run(None, make_feeds(model, 4, 3))[0].ndim
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", dtype, [None] * rank))
    return model


def make_feeds(model, n, m):
    declared = model.graph.input[0].type.tensor_type
    shape = [{"n": n, "m": m}.get(dim.dim_param, dim.dim_value) for dim in declared.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type).name
    return {"x": fold_chains.make_edge_case_array(random.Random(n), shape, dtype)}


def generate_valid_feeds(model):
    original = create_session(model.SerializeToString())
    for n, m in [(4, 3), (150, 2), (1, 1), (0, 2), (2, 0), (0, 0)]:
        try:
            original.run(None, feeds := make_feeds(model, n, m))
        except Exception:
            assert n * m < 2
            continue
        yield feeds


@pytest.mark.parametrize(("x_type", "nodes", "expected"), CASES)
def test_rewrite_produces_expected_operators(x_type, nodes, expected):
    model = make_model(x_type, nodes)
    assert format_operators(fold_and_verify(model, *generate_valid_feeds(model))) == expected


@pytest.mark.large
@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_rewrite_preserves_bits_of_random_chains(first_seed):
    assert (
        sum(
            fold_chains.check_chain(seed, dlferry.fold)
            for seed in range(first_seed, first_seed + 100)
        )
        > 100
    )


def test_rewrite_uses_attributes_in_old_opsets():
    slices = "a = Slice<starts = [1], ends = [9], axes = [0]>(x) b = Slice<starts = [1], ends = [-1], axes = [1]>(a)"
    model = make_model(
        "float[n, 4]",
        f"{slices} c = Unsqueeze<axes = [0]>(b) y = Unsqueeze<axes = [3]>(c)",
        opset=9,
    )
    assert (
        format_operators(fold_and_verify(model, *generate_valid_feeds(model))) == "Slice Unsqueeze"
    )


@pytest.mark.parametrize(("opset", "expected"), [(17, "Transpose"), (18, "Reshape")])
def test_rewrite_adds_operator_to_function_only_if_opsets_match(opset, expected):
    nodes = (
        "t = Constant<value_ints = [1, 2]>() m = Reshape(a, t) n = Cast<to = 1>(m) b = Transpose(n)"
    )
    function = f'<domain: "my", opset_import: ["": {opset}]> F (a) => (b) {{ {nodes} }}'
    model = parse_graph("(float[2] x) => (float[2, 1] y) { y = my.F(x) }", function, opset=18)
    nodes = fold_and_verify(model, {"x": make_random_array(2)}).model.functions[0].node
    assert nodes[-1].op_type == expected


def test_rewrite_respects_max_growth():
    steps = [
        f"s{i + 1} = SequenceInsert(s{i}, x) c{i} = ConcatFromSequence<axis = 0>(s{i + 1}) "
        f"u{i} = Unsqueeze(u, a{i}) l{i} = Slice(l, a{i}, end) t{i} = my.Keep(c{i}, u{i}, l{i})"
        for i in range(50)
    ]
    output_names = ", ".join(f"t{i}" for i in range(50))
    start = "s0 = SequenceEmpty() u = Unsqueeze(x, many) l = Slice(x, a1, end)"
    text = f"(float[n] x) => (float y) {{ {start} {' '.join(steps)} y = my.Keep({output_names}) }}"
    model = parse_graph(text, end=[99], many=np.arange(1, 50), **{f"a{i}": [i] for i in range(50)})
    report = dlferry.fold(model, max_growth=0)
    assert report.bytes_after <= report.bytes_before


def test_fold_skips_kernel_that_requires_omitted_optional_input():
    text = "() => (uint8[2] y) { y = com.microsoft.QLinearSigmoid(a, s, z, s) }"
    model = parse_graph(text, a=np.uint8([1, 2]), s=np.float32(0.5), z=np.uint8(0))
    assert get_skip_reasons(dlferry.fold(model)) == ["unsupported"]


def test_fuse_removes_where_that_may_select_negative_zero():
    model = make_model("float[n]", "a = Neg(x) y = Where(true, a, x)")
    assert format_operators(dlferry.fold(model, fuse=True)) == "Neg"


@pytest.mark.parametrize(("inputs", "expected"), [("empty, x", "Concat"), ("x, empty", "Identity")])
def test_concat_preserves_shape_of_empty_result(inputs, expected):
    text = f"(float[n, m] x) => (float[?, ?] y) {{ y = Concat<axis = 0>({inputs}) }}"
    model = parse_graph(text, empty=make_random_array(0, 5))
    assert (
        format_operators(
            fold_and_verify(model, {"x": make_random_array(0, 3)}, {"x": make_random_array(2, 5)})
        )
        == expected
    )


@pytest.mark.parametrize("other", ["s = Shape(a)", "b = Cast<to = 7>(x) s = Neg(b)"])
def test_fold_preserves_wraparound_of_float_cast_through_int64(other):
    text = f"""(float[2] x) => (int32[2] y, int64[?] s) {{
        a = Cast<to = 7>(x) y = Cast<to = 6>(a) {other} }}"""
    assert get_skip_reasons(
        fold_and_verify(parse_graph(text), {"x": np.float32([3e9, -7e10])})
    ) == ["precision"]


def test_resize_by_one_preserves_rounded_dimension():
    text = "(uint8[n] x) => (int64[1] y) { a = Resize(x, , scale) y = Shape(a) }"
    report = fold_and_verify(
        parse_graph(text, scale=np.float32([1])), {"x": np.zeros(2**24 + 1, np.uint8)}
    )
    assert format_operators(report) == "Resize Shape"


def test_fold_keeps_multiplication_by_one_if_two_nans_may_be_combined():
    model = make_model("float[n]", "a = Mul(x, f1) b = Neg(x) y = Add(a, b)")
    assert format_operators(fold_and_verify(model, *generate_valid_feeds(model))) == "Add Mul Neg"


def test_rewrite_of_float16_chain_requires_round_float16():
    model = make_model("float16[n, 3]", "a = Tanh(x) b = Transpose(a) c = Transpose(b) y = Tanh(c)")
    assert (
        format_operators(fold_and_verify(model, {"x": make_random_array(4, 3, dtype=np.float16)}))
        == "Tanh Tanh Transpose Transpose"
    )
    assert format_operators(fold_and_verify(model, round_float16=True)) == "Tanh Tanh"


ARITHMETIC = {
    **{op: f"{op}(X)" for op in ["Sqrt", "Cos", "Erf", "Exp", "Log", "Reciprocal", "Sigmoid", "Sin", "Tanh", "Softmax", "LogSoftmax"]},
    **{op: f"{op}(X, f2)" for op in ["Add", "Sub", "Mul", "Div"]},
    "GlobalAveragePool": "GlobalAveragePool(X)",
    **{op: f"{op}(X, w)" for op in ["MatMul", "Conv", "ConvTranspose"]},
    "AveragePool": "AveragePool<kernel_shape = [1]>(X)",
    "LayerNormalization": "LayerNormalization(X, v, v)",
    "InstanceNormalization": "InstanceNormalization(X, v, v)",
    "BatchNormalization": "BatchNormalization(X, v, v, v, v)",
}  # fmt: skip


@pytest.mark.parametrize("op", ARITHMETIC)
@pytest.mark.parametrize("count", [1, 37])
def test_fold_removes_multiplication_by_one_if_arithmetic_quiets_nan(op, count):
    nodes = f"a = Mul(x, f1) b = {ARITHMETIC[op].replace('X', 'a')} y = Mul(b, f1)"
    weights = {
        "w": make_random_array(1, 1, 1),
        "v": make_random_array(1),
        "f1": np.float32(1),
        "f2": np.float32(2),
    }
    model = parse_graph(f"(float[n, 1, 1] x) => (float[?, ?, ?] y) {{ {nodes} }}", **weights)
    x = np.full((count, 1, 1), fold_chains.SIGNALING_NAN["float32"]).view(np.float32)
    # Only an elementwise operator is guaranteed not to combine the signaling NaN with another NaN.
    is_elementwise = not any(word in op for word in ("oftmax", "Pool", "MatMul", "Conv", "Norm"))
    expected = [op] if is_elementwise else [op, "Mul"]
    assert format_operators(fold_and_verify(model, {"x": x})).split() == sorted(expected)


@pytest.mark.parametrize("opset", [11, 21, 25])
def test_fold_merges_omitted_attribute_only_with_schema_default(opset):
    def is_merged(schema, attribute):
        outputs = [
            [f"{side}{index}" for index in range(max(1, schema.min_output))] for side in "ab"
        ]
        inputs = ["x"] * schema.min_input
        nodes = [helper.make_node(schema.name, inputs, names) for names in outputs]
        nodes[1].attribute.append(attribute)
        nodes.append(helper.make_node("Both", ["a0", "b0"], ["y"], domain="my"))
        model = parse_graph("(float u) => (float y) { x = my.Unknown(u) }", opset=opset)
        model.graph.node.extend(nodes)
        return count_operators(dlferry.fold(model, executor=lambda *_: []).model)[schema.name] == 1

    merged_count = 0
    for name in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
        if (
            not onnx.defs.has(name, opset)
            or (schema := onnx.defs.get_schema(name, opset)).min_input == 0
        ):
            continue
        for key, declared in schema.attributes.items():
            default = (
                helper.get_attribute_value(declared.default_value)
                if declared.default_value.name
                else None
            )
            candidate_values = {
                "INT": [-1, 0, 1, 2],
                "FLOAT": [0.0, 0.5, 1.0],
                "STRING": [b"none", b"linear", b"nearest"],
            }
            for value in {*candidate_values.get(declared.type.name, [])} | (
                {default} if isinstance(default, int | float | bytes) else set()
            ):
                if name != "Dropout" and is_merged(schema, helper.make_attribute(key, value)):
                    assert value == default, (name, key, value)
                    merged_count += 1
    assert merged_count > 60


def format_loop(trip_count, body, state="float[3]", start="w", condition="", stacked=""):
    signature = f"(int64 i, bool c, {state} s) => (bool d, {state} t{stacked and ', ' + stacked})"
    outputs = "u, r" if stacked else "r"
    return f"{outputs} = Loop({trip_count}, {condition}, {start}) <body = body {signature} {{ {body} }}>"


CONTINUE_NODE = "d = Identity(c)"
LOOPS = {
    "counted": (format_loop("many", f"{CONTINUE_NODE} m = Mul(s, half) t = Add(m, w)"), []),
    "stacked": (format_loop("five", f"{CONTINUE_NODE} t = Tanh(s) o = Neg(s)", stacked="float[3] o"), []),
    "conditional exit": (format_loop("", "d = Less(i, five) t = Add(s, w)", condition="yes"), []),
    "growing": (format_loop("five", f"{CONTINUE_NODE} t = Concat<axis = 0>(s, s)", "float[?]"), []),
    "nested": (format_loop("five", f"{CONTINUE_NODE} t = Loop(five, , s) <body = inner (int64 j, bool e, float[3] p) => (bool f, float[3] q) {{ f = Identity(e) q = Add(p, w) }}>"), []),
    "a sequence": ("e = SequenceEmpty() " + format_loop("five", f"{CONTINUE_NODE} t = SequenceInsert(s, w)", "seq(float[3])", "e").replace("r =", "q =") + " r = ConcatFromSequence<axis = 0>(q)", []),
    "scan": ("u, r = Scan(half, w) <num_scan_inputs = 1, body = body (float s, float e) => (float t, float o) { t = Add(s, e) o = Sin(t) }>", []),
    "zero iterations": (format_loop("", f"{CONTINUE_NODE} t = Add(s, w)", condition="no"), []),
    "infinite": (format_loop("", f"{CONTINUE_NODE} t = Add(s, w)", condition="yes"), ["work"]),
    "trip count above limit": (format_loop("huge", f"{CONTINUE_NODE} t = Add(s, w)"), ["work"]),
    "doubling": (format_loop("forty", f"{CONTINUE_NODE} t = Concat<axis = 0>(s, s)", "float[?]"), ["memory"]),
    "random": (format_loop("five", f"{CONTINUE_NODE} t = RandomUniformLike(s)"), ["random"]),
    "dividing by zero": (format_loop("five", f"{CONTINUE_NODE} t = Div(s, i)", "int64", "five"), ["unsupported"]),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
def test_fold_evaluates_constant_loop_only_if_bounded(name):
    nodes, expected = LOOPS[name]
    model = parse_graph(
        f"(float x) => (float y) {{ {nodes} f = Cast<to = 1>(r) g = Mul(f, x) y = ReduceSum<keepdims = 0>(g) }}",
        w=make_random_array(3), half=np.float32(0.5), five=5, forty=40, many=100_000, huge=2**40, yes=True, no=False,
    )  # fmt: skip
    report = fold_and_verify(model, *([] if expected else [{"x": make_random_array()}]))
    assert get_skip_reasons(report)[:1] == expected
    assert expected or format_operators(report) == "Mul ReduceSum"


def test_fold_keeps_loop_that_depends_on_input():
    nodes = format_loop("five", f"{CONTINUE_NODE} t = Add(s, x)")
    model = parse_graph(
        f"(float[3] x) => (float[3] r) {{ {nodes} }}", w=make_random_array(3), five=5
    )
    assert (
        format_operators(fold_and_verify(model, {"x": make_random_array(3)})) == "Add Identity Loop"
    )


@pytest.mark.parametrize(
    ("name", "max_node_count"),
    [
        ("distilbert_dynamo", 61),
        ("distilgpt2", 75),
        ("distilgpt2_dynamo", 82),
        ("t5", 195),
        ("smollm2", 105),
    ],
)
def test_fold_bounds_node_count_of_pytorch_export(name, max_node_count, tmp_path):
    name = f"tiny_{name}"
    report = dlferry.fold(exports.get_export_path(name), tmp_path / "folded.onnx")
    assert report.nodes_after <= max_node_count
    sizes = [*exports.SIZES, {"batch": 1, "length": 1, "targets": 1}]
    feeds = [exports.make_feeds(name, dims) for dims in sizes]
    assert_bit_identical(exports.get_export_path(name), tmp_path / "folded.onnx", feeds)
