"""Edge cases for constant folding, each with the operators that must remain in the folded model."""

# Long lines keep the ONNX text of each model readable.
# ruff: noqa: E501
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from fold_verify import (
    assert_bit_identical,
    count_operators,
    load_fold_result,
    make_random_feeds,
    run_checks,
)
from onnx import TensorProto, helper, numpy_helper


@dataclass
class Case:
    text: str
    expected_operators: str
    reasons: str = ""
    weights: dict = field(default_factory=dict)
    opset: int = 21
    ir_version: int = 10
    dim_values: tuple = ({"n": 2, "m": 3}, {"n": 5, "m": 1}, {"n": 0, "m": 2})
    is_runnable: bool = True
    edit_model: object = None
    postcondition: object = None

    def make_model(self):
        header = f'<ir_version: {self.ir_version}, opset_import: ["": {self.opset}, "my": 1], doc_string: "kept">'
        model = onnx.parser.parse_model(f"{header} main {self.text}")
        weights = (numpy_helper.from_array(array, name) for name, array in self.weights.items())
        model.graph.initializer.extend(weights)
        if self.edit_model:
            self.edit_model(model)
        return model


def make_random_array(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(0, 20, shape).astype(dtype)


def get_initializer_shapes(model):
    return sorted(numpy_helper.to_array(t).shape for t in model.graph.initializer)


def expect_initializer_shapes(*shapes):
    return lambda model: get_initializer_shapes(model) == sorted(shapes)


def expect_target_shape(*entries):
    return lambda model: (
        numpy_helper.to_array(model.graph.initializer[-1]).tolist() == list(entries)
    )


def add_sparse_constant(model):
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([0, 3])), [4])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse))


def add_every_dtype(model):
    for code in range(1, 27):
        dtype = helper.tensor_dtype_to_np_dtype(code)
        array = np.array(["a", "b", "c"], object) if code == 8 else np.ones(3).astype(dtype)
        name = f"c{code}"
        model.graph.node.append(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        )
        model.graph.output.append(helper.make_tensor_value_info(name, code, [3]))


def reverse_nodes(model):
    nodes = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def add_quantization_annotation(model):
    annotation = model.graph.quantization_annotation.add(tensor_name="t")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")


def format_function(text, opset=21):
    return f' <domain: "my", opset_import: ["": {opset}, "my": 1]> {text}'


def format_reshape_graph(target, attributes="", x="n, m, 4", y="?, ?, ?"):
    return f"""(float[{x}] x, float[n, m] z) => (float[{y}] y) <int64[1] two = {{2}}, int64[1] rest = {{-1}}> {{
        a = Shape<end = 1>(x) b = Shape<start = 1, end = 2>(x) other = Shape<end = 1>(z)
        ab = Mul(a, b) wide = Mul(b, two) target = Concat<axis = 0>({target})
        y = Reshape{attributes}(x, target) }}"""


NONZERO_DIMS = ({"n": 2, "m": 3}, {"n": 5, "m": 1})
SQUARE = {"w": make_random_array(64, 64)}
HUGE = "<int64[2] huge = {4096, 4096}, float[1, 1] one = {1}>"
RANDOM_NODE = "RandomUniform<shape = [4], seed = 1.0>()"

WEIGHTS = {
    "float8_stays_float8": Case(
        "(float s) => (float[2] y) <float[2] w = {1, 3}> { q = Cast<to = 17>(w) y = DequantizeLinear(q, s) }",
        "DequantizeLinear",
        postcondition=lambda model: model.graph.initializer[0].data_type == TensorProto.FLOAT8E4M3FN,
    ),
    "int8_stays_quantized": Case(
        """(float[n, 8] x) => (float[n, 8] y) <float s = {0.5}> {
            d = DequantizeLinear(w, s) t = Transpose(d) y = MatMul(x, t) }""",
        "DequantizeLinear Transpose MatMul", "quantized upstream", {"w": make_random_array(8, 8, dtype=np.int8)},
    ),
    "expansion_exceeds_max_growth": Case(
        f"""(float x) => (float[4096, 4096] y) {HUGE} {{
            a = Tile(one, huge) b = Expand(one, huge) c = ConstantOfShape(huge) y = Sum(x, a, b, c) }}""",
        "Tile Expand ConstantOfShape Sum", "growth growth growth", is_runnable=False,
    ),
    "outer_sum_exceeds_max_growth": Case(
        "(float x) => (float[600, 600] y) { a = Neg(u) s = Add(a, v) y = Mul(x, s) }",
        "Add Mul", "growth", {"u": make_random_array(600, 1), "v": make_random_array(1, 600)},
    ),
    "large_intermediate_with_small_result": Case(
        f"() => (float y) {HUGE} {{ a = Expand(one, huge) y = ReduceMax<keepdims = 0>(a) }}", "",
    ),
    "intermediate_exceeds_memory_limit": Case(
        """() => (float y) <int64[2] huge = {1048576, 1048576}> {
            a = ConstantOfShape(huge) y = ReduceMax<keepdims = 0>(a) }""",
        "ConstantOfShape ReduceMax", "memory upstream", is_runnable=False,
    ),
    "tied_weight_is_not_stored_twice": Case(
        "(int64[n] i) => (float[n, 64] y) { e = Gather(w, i) t = Transpose(w) y = MatMul(e, t) }",
        "Gather Transpose MatMul", "stored_twice", SQUARE, postcondition=expect_initializer_shapes((64, 64)),
    ),
    "folded_weight_is_not_stored_twice": Case(
        "(int64[n] i) => (float[n, 64] y) { v = Neg(w) t = Transpose(v) e = Gather(v, i) y = MatMul(e, t) }",
        "Gather Transpose MatMul", "stored_twice", SQUARE, postcondition=expect_initializer_shapes((64, 64)),
    ),
    "large_weight_is_permuted": Case(
        "(float x) => (float[257, 33, 130] y) { t = Transpose<perm = [2, 0, 1]>(w) y = Mul(x, t) }",
        "Mul", weights={"w": make_random_array(33, 130, 257)}, dim_values=({},),
    ),
    "transposed_weight_replaces_its_source": Case(
        "(float[n, 1024] x) => (float[n, 512] y) { t = Transpose(w) y = MatMul(x, t) }",
        "MatMul", weights={"w": make_random_array(512, 1024)}, postcondition=expect_initializer_shapes((1024, 512)),
    ),
    "split_outputs_replace_their_source": Case(
        """(float[n, 1024] x) => (float[n, 512] y) {
            a, b = Split<axis = 1, num_outputs = 2>(w) p = MatMul(x, a) q = MatMul(x, b) y = Add(p, q) }""",
        "MatMul MatMul Add", weights={"w": make_random_array(1024, 1024)}, postcondition=expect_initializer_shapes((1024, 512), (1024, 512)),
    ),
    "removed_weights_offset_growth": Case(
        """(float x) => (float16[1024, 1024] a, float[600, 600] y) {
            a = Cast<to = 10>(w) s = Add(u, v) y = Mul(x, s) }""",
        "Mul", weights={"w": make_random_array(1024, 1024), "u": make_random_array(600, 1), "v": make_random_array(1, 600)},
    ),
    "duplicate_and_unused_weights": Case(
        "(float[64, 64] x) => (float[64, 64] y) { y = Sum(x, w, same, near) }", "Sum",
        weights=SQUARE | {
            "same": make_random_array(64, 64), "unused": make_random_array(9),
            "near": np.where(np.arange(4096).reshape(64, 64) != 2000, make_random_array(64, 64), 0),
        },
        postcondition=expect_initializer_shapes((64, 64), (64, 64)),
    ),
    "zeros_differ_by_sign": Case(
        """(float[n] x) => (float[n] a, float[n] b, float[n] c) <float p = {0.0}, float q = {-0.0}> {
            a = Mul(x, p) b = Mul(x, q) c = Add(b, p) }""",
        "Mul Mul Add",
    ),
    "float16_preserves_runtime_rounding": Case(
        """(float16[n, 64] x) => (float16[n, 64] y) {
            a = Sqrt(w) y = Div(x, a) }""",
        "Sqrt Div", "precision", {"w": np.abs(make_random_array(64, dtype=np.float16)) + 1},
    ),
    "overridable_initializer_is_not_constant": Case(
        "(float[2] w, float[2] idle) => (float[2] y) { y = Neg(w) }",
        "Neg", "overridable", weights={"w": make_random_array(2), "idle": make_random_array(2)}, postcondition=expect_initializer_shapes((2,), (2,)),
    ),
    "ir3_lists_its_initializers": Case(
        """(float[n, 2] x, float[3, 2] w, bool c) => (float[n, 3] y) { t = Transpose(w)
            y = If(c) <then_branch = a () => (float[n, 3] p) { u = Neg(t) p = MatMul(x, u) },
                       else_branch = b () => (float[n, 3] q) { q = MatMul(x, t) }> }""",
        "If MatMul MatMul", weights={"w": make_random_array(3, 2)}, opset=7, ir_version=3, dim_values=NONZERO_DIMS, postcondition=expect_initializer_shapes((2, 3), (2, 3)),
    ),
    "annotated_values_stay": Case(
        "(float[n] x) => (float[n] y) <float scale = {2}> { t = Identity(x) y = Neg(t) }",
        "Identity Neg", edit_model=add_quantization_annotation, postcondition=expect_initializer_shapes(()),
    ),
}  # fmt: skip

NODES = {
    "random_is_neither_folded_nor_merged": Case(
        f"""() => (float[4] y, int32[1, 1] k) <float[4] p = {{0.5, 0.5, 0.5, 0.5}}, float[1, 2] l = {{1, 1}},
                float r = {{0.5}}, bool on = {{1}}> {{
            a = {RANDOM_NODE} b = {RANDOM_NODE} c = Bernoulli<seed = 2.0>(p) k = Multinomial<seed = 3.0>(l)
            d = Dropout<seed = 4>(p, r, on) e = Dropout<seed = 4>(p, r, on) y = Sum(a, b, c, d, e) }}""",
        "RandomUniform RandomUniform Bernoulli Multinomial Dropout Dropout Sum", "random " * 6,
    ),
    "random_in_a_branch_or_function": Case(
        f"""() => (float[4] y) <bool c = {{1}}> {{ a = my.Draw() b = my.Draw()
            d = If(c) <then_branch = t () => (float[4] p) {{ p = {RANDOM_NODE} }},
                       else_branch = e () => (float[4] q) {{ q = {RANDOM_NODE} }}> y = Sum(a, b, d) }}"""
        + format_function(f"Draw () => (r) {{ r = {RANDOM_NODE} }}"),
        "Draw Draw RandomUniform RandomUniform Sum", "random " * 4,
    ),
    "constants_of_every_dtype": Case(
        """() => (int64 i, float[2] f, string[1] s) { i = Constant<value_int = 3>()
            f = Constant<value_floats = [1.0, 2.0]>() s = Constant<value_strings = ["a"]>() }""",
        "", opset=25, ir_version=13, is_runnable=False, edit_model=add_every_dtype,
    ),
    "no_ops": Case(
        """(float[n, 3] x) => (float[n, 3] y) <int64[1] zero = {0}, int64[1] end = {9223372036854775807},
                int64[4] pads = {0, 0, 0, 0}, int64[2] ones = {1, 1}> {
            a = Identity(x) b = Cast<to = 1>(a) c, mask = Dropout(b) d = Slice(c, zero, end) e = Pad(d, pads)
            f = Expand(e, ones) g = Tile(f, ones) h = Concat<axis = 1>(g) i = Flatten(h) dead = Abs(i) y = Neg(i) }""",
        "Neg", dim_values=NONZERO_DIMS,
    ),
    "reversing_slice_is_kept": Case(
        """(float[n] x) => (float[n] y) <int64[1] back = {-1}, int64[1] end = {-9223372036854775807}, int64[1] zero = {0}> {
            y = Slice(x, back, end, zero, back) }""",
        "Slice",
    ),
    "outputs_keep_their_names": Case(
        """(float[n] x) => (float[n] a, float[n] b, float[n] c, float d, float e) <float k = {2}> {
            a = Identity(x) b = Neg(x) c = Neg(x) d = Identity(k) e = Abs(k) }""",
        "Identity Neg Identity",
    ),
    "several_outputs": Case(
        """(float[n, 3] x) => (float[2] v, int64[2] i, int64[1] a, int64[1] b, float[?] u) <float[3] w = {3, 1, 3}, int64[1] k = {2}> {
            v, i = TopK(w, k) s = Shape(x) a, b = Split<num_outputs = 2>(s) u = Unique(w) }""",
        "Shape Split",
    ),
    "sequences": Case(
        """(int64 i) => (float[2] a, float[2] b) <float[2] w = {1, 2}, int64 one = {1}> {
            v = Neg(w) s = SequenceConstruct(w, v) a = SequenceAt(s, one) b = SequenceAt(s, i) }""",
        "SequenceConstruct SequenceAt", "unsupported",
    ),
    "strings": Case(
        '() => (string[2] y) <string[2] a = {"a", "b"}, string[1] b = {"c"}> { y = StringConcat(a, b) }', "",
    ),
    "sparse_stays_sparse": Case(
        "(float[4] x) => (float[4] y) { t = Neg(s) y = Add(x, t) }", "Constant Neg Add", edit_model=add_sparse_constant,
    ),
    "only_unknown_node_is_skipped": Case(
        "() => (float y, float z) <float w = {2}> { a = Neg(w) y = my.Unknown(a) z = Exp(a) }",
        "Unknown", "unsupported", is_runnable=False,
    ),
    "only_failing_node_is_skipped": Case(
        """() => (float[1] y, float[2] z, float[2] v) <float[2] w = {1, 2}, int64[1] far = {9}> {
            a = Neg(w) z = Exp(a) y = GatherElements(a, far) v = Sin(z) }""",
        "GatherElements", "failed", is_runnable=False,
    ),
    "division_that_would_trap": Case(
        """() => (int32 y, int64 z) <int32 least = {-2147483648}, int32 back = {-1}, int64 one = {1}, int64 zero = {0}> {
            y = Div(least, back) z = Mod(one, zero) }""",
        "Div Mod", "failed failed", is_runnable=False,
    ),
    "nodes_out_of_order": Case(
        "(float[n] x) => (float[n] y) <float w = {2}> { a = Neg(w) b = Mul(x, a) y = Abs(b) }",
        "Mul Abs", edit_model=reverse_nodes,
    ),
}  # fmt: skip

SHAPES = {
    "shape_with_start_and_end": Case(
        """(float[n, 3, 4] x) => (int64[2] a, int64[1] b, int64[0] c, int64[2] d, int64[3] e) {
            a = Shape<start = 1>(x) b = Shape<start = -2, end = -1>(x) c = Shape<start = 2, end = 1>(x)
            d = Shape<start = -2, end = 99>(x) e = Shape<start = -99>(x) }""",
        "Shape",
    ),
    "declared_value_info_is_ignored": Case(
        "(float[n, m] x) => (int64[2] s, int64 k) <float[7, 7] t> { t = Neg(x) s = Shape(t) k = Size(t) }",
        "Neg Shape Size", dim_values=({"n": 7, "m": 7},),
    ),
    "dims_of_same_name_may_differ": Case(
        "(float[n] a, float[n] b) => (bool[1] y) { p = Shape(a) q = Shape(b) y = Equal(p, q) }",
        "Shape Shape Equal",
    ),
    "static_shape_is_folded": Case(
        "(float[2, 3] x) => (int64[2] s, int64 k) { t = Transpose(x) s = Shape(t) k = Size(t) }", "",
    ),
    "shapes_propagate_through_contrib_operators": Case(
        """(float[2, 32, 3] x) => (int64[3] a, int64[3] b, int64[4] c) <float s = {1}, float[2] t = {1, 1}, uint8[2] z = {0, 0}> {
            p = com.microsoft.FusedMatMul<transA = 1>(x, w) g = com.microsoft.FastGelu(p) a = Shape(g)
            q = com.microsoft.MatMulNBits<K = 32, N = 5, bits = 4, block_size = 32>(g, packed, scales)
            r = com.microsoft.DynamicQuantizeMatMul(q, narrow, s) b = Shape(r)
            y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 1, direction = "bidirectional">(r, gates, state, "", "", "", "", "", t, z, t, z)
            c = Shape(y) }""",
        "", edit_model=lambda model: model.opset_import.add(domain="com.microsoft", version=1),
        weights={"w": make_random_array(32, 32), "scales": make_random_array(5)} | {
            name: np.ones(shape, np.uint8)
            for name, shape in {"packed": (5, 1, 16), "narrow": (5, 7), "gates": (2, 7, 4), "state": (2, 1, 4)}.items()
        },
    ),
    "reshape_target_copies_dims": Case(format_reshape_graph("a, b, two, two", y="?, ?, ?, ?"), "Reshape", postcondition=expect_target_shape(0, 0, 2, 2)),
    "reshape_target_copies_dims_with_allowzero": Case(
        format_reshape_graph("a, b, two, two", "<allowzero = 1>", y="?, ?, ?, ?"), "Reshape", postcondition=expect_target_shape(0, 0, 2, 2),
    ),
    "reshape_target_keeps_allowzero_with_inferred_dim": Case(
        format_reshape_graph("a, rest", "<allowzero = 1>", y="?, ?"), "Shape Concat Reshape",
    ),
    "reshape_target_gains_inferred_dim": Case(format_reshape_graph("ab, two, two"), "Reshape", postcondition=expect_target_shape(-1, 2, 2)),
    "reshape_target_keeps_inferred_dim": Case(format_reshape_graph("a, rest, two"), "Reshape", dim_values=NONZERO_DIMS, postcondition=expect_target_shape(0, -1, 2)),
    "reshape_target_is_kept_if_dim_may_be_zero": Case(format_reshape_graph("a, wide, two"), "Shape Shape Mul Concat Reshape"),
    "reshape_target_is_kept_with_two_dynamic_dims": Case(format_reshape_graph("other, wide, two"), "Shape Shape Mul Concat Reshape"),
    "zero_in_reshape_target_copies_dim": Case(
        """(float[n, 3] x, float[m] z) => (int64[1] y) <int64[1] rest = {-1}> {
            k = Shape(z) t = Concat<axis = 0>(k, rest) r = Reshape(x, t) a = Shape<end = 1>(r) y = Sub(a, k) }""",
        "Shape Concat Reshape Shape Sub", dim_values=({"n": 2, "m": 0}, {"n": 2, "m": 3}),
    ),
}  # fmt: skip

SCOPES = {
    "constant_if_is_inlined": Case(
        """(float[n, 3] x) => (float[n, 3] y) <int64[1] three = {3}> { s = Shape<start = 1>(x) c = Equal(s, three)
            u = If(c) <then_branch = t () => (float[n, 3] p) <float k = {2}> { v = Neg(k) p = Mul(x, v) },
                       else_branch = e () => (float[n, 3] p) { p = Abs(x) }>
            y = If(c) <then_branch = t () => (float[n, 3] p) <float k = {5}> { v = Sin(u) p = Add(k, v) },
                       else_branch = e () => (float[n, 3] p) { p = Abs(u) }> }""",
        "Mul Sin Add",
    ),
    "weight_read_only_in_a_branch": Case(
        """(bool c, float[64, 64] x) => (float[64, 64] y) {
            y = If(c) <then_branch = t () => (float[64, 64] p) { p = Add(x, w) },
                       else_branch = e () => (float[64, 64] q) { q = Identity(w) }> }""",
        "If Add Identity", weights=SQUARE, postcondition=expect_initializer_shapes((64, 64)),
    ),
    "loop_state_may_change_shape": Case(
        """(float[1] x) => (float[?] y, int64[?, 1] lens) <int64 trips = {3}, bool go = {1}, float[1] k = {2}> {
            y, lens = Loop(trips, go, x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t, int64[1] len) {
                d = Identity(c) e = Exp(k) t = Concat<axis = 0>(s, e) len = Shape(s) }> }""",
        "Loop Identity Concat Shape",
    ),
    "constants_in_a_scan": Case(
        """(float[2] s, float[n, 2] x) => (float[2] y) <float k = {2}> {
            y = Scan(s, x) <num_scan_inputs = 1, body = b (float[2] k, float[2] row) => (float[2] t) {
                one = Constant<value_float = 1.0>() e = Exp(one) u = Mul(row, e) t = Add(k, u) }> }""",
        "Scan Mul Add", dim_values=NONZERO_DIMS,
    ),
    "function_gets_constant_nodes": Case(
        "(float[n, 3] x) => (float[n, 3] y, int64[1] s) { y = my.Scale<by = 3.0>(x) s = Shape<start = 1>(y) }"
        + format_function("""Scale <by> (a) => (b) { one = Constant<value_float = 1.0>() e = Exp(one)
            k = Constant<value_float: float = @by>() f = Mul(e, k) b = Mul(a, f) }"""),
        "Scale Constant Constant Mul Mul",
    ),
    "constant_call_is_folded": Case(
        "() => (float[2] y) <float[2] w = {1, -2}> { y = my.Outer<slope = 0.25>(w) }"
        + format_function("Outer <slope> (a) => (b) { t = my.Inner<s: float = @slope>(a) b = Exp(t) }")
        + format_function("Inner <s> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }"),
        "", postcondition=lambda model: not model.functions,
    ),
}  # fmt: skip

CASES = WEIGHTS | NODES | SHAPES | SCOPES


def write_cases(directory):
    for name, case in CASES.items():
        onnx.save(case.make_model(), Path(directory, f"{name}.onnx"))


def check_case(case, path):
    original, folded, report = load_fold_result(path)
    assert count_operators(folded) == Counter(case.expected_operators.split()), count_operators(
        folded
    )
    assert sorted(report["reasons"]) == sorted(case.reasons.split()), report
    assert folded.ByteSize() <= original.ByteSize() + 2**20
    assert not case.postcondition or case.postcondition(folded), get_initializer_shapes(folded)
    if case.is_runnable:
        feeds = [
            make_random_feeds(original, dims, seed) for seed in range(3) for dims in case.dim_values
        ]
        assert_bit_identical(path, path.with_suffix(".folded"), feeds)


def verify_cases(directory):
    run_checks(
        (name, partial(check_case, case, Path(directory, f"{name}.onnx")))
        for name, case in CASES.items()
    )
