"""Generates random chains of the operators that the rewrites simplify.

Dimensions may be 0 or 1. A step is added only if ONNX Runtime runs it on the sample input.
"""

import random

import numpy as np
import onnx
from fold_verify import create_session, get_bits
from onnx import TensorProto, helper, numpy_helper

OPSETS = [11, 12, 13, 17, 18, 21]
DTYPES = ["float32"] * 5 + ["float64", "int32", "int64", "uint8", "int8", "bool", "uint16"]
EXTREME_SLICE_ENDS = [2**63 - 1, 2**31 - 1, -(2**63)]
SIGNALING_NAN = {"float32": np.uint32(0x7FA00001), "float64": np.uint64(0x7FF4000000000001)}


def get_onnx_dtype(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_edge_case_array(rng, shape, dtype):
    """Returns random values. Floats include +0, -0, infinity, and quiet and signaling NaN."""
    generator = np.random.default_rng(rng.getrandbits(32))
    array = np.array(generator.normal(0, 90, shape))
    if dtype not in SIGNALING_NAN:
        return array.astype(np.int64).astype(dtype)
    array = array.astype(dtype)
    for special in [0.0, -0.0, np.inf, np.nan, SIGNALING_NAN[dtype].view(dtype)]:
        array[generator.random(shape) < 0.05] = special
    return array


class Chain:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.opset, self.dtype = rng.choice(OPSETS), rng.choice(DTYPES)
        self.dims = [rng.choice([1, 1, 2, 3, 4, 6, *"nmk"]) for _ in range(rng.randint(1, 4))]
        self.nodes, self.constants, self.name_count = [], [], 0
        self.sample_feeds = self.make_feeds({"n": 2, "m": 3, "k": 4})
        self.sample_values = {"x": self.sample_feeds["x"]}
        steps = [getattr(self, name) for name in dir(self) if name.startswith("append_")]
        selected_steps = rng.sample(steps, rng.randint(1, 4))
        last = "x"
        for _ in range(rng.randint(2, 7)):
            source = last if rng.random() < 0.85 else rng.choice(list(self.sample_values))
            last = self.try_step(rng.choice(selected_steps), source) or last
        extra_outputs = [
            name for name in list(self.sample_values)[1:] if name != last and rng.random() < 0.1
        ]
        self.outputs = [last, *extra_outputs]

    def make_feeds(self, dims):
        return {
            "x": make_edge_case_array(
                self.rng, [dims.get(dim, dim) for dim in self.dims], self.dtype
            )
        }

    def serialize_model(self, outputs):
        x = helper.make_tensor_value_info("x", get_onnx_dtype(self.dtype), self.dims)
        value_infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "chain", [x], value_infos, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()

    def try_step(self, step, source):
        node_count = len(self.nodes)
        try:
            name = step(source, self.sample_values[source])
            [self.sample_values[name]] = create_session(self.serialize_model([name])).run(
                None, self.sample_feeds
            )
        except Exception:
            del self.nodes[node_count:]
            return None
        return name

    def make_name(self):
        self.name_count += 1
        return f"v{self.name_count}"

    def add_constant(self, value, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), self.make_name()))
        return self.constants[-1].name

    def add_node(self, op_type, *inputs, count=1, **attributes):
        names = [self.make_name() for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if count == 1 else names

    def add_node_with_list(self, op_type, x, key, entries, **attributes):
        if self.opset < 13:
            return self.add_node(op_type, x, **{key: entries}, **attributes)
        return self.add_node(op_type, x, self.add_constant(entries), **attributes)

    def choose_axis(self, rank):
        return self.rng.randrange(-rank, rank)

    def add_dim_lookup(self, x, axis):
        return self.add_node("Gather", self.add_node("Shape", x), self.add_constant([axis]))

    def add_reshape(self, x, entries):
        parts = [
            entry if isinstance(entry, str) else self.add_constant([entry]) for entry in entries
        ]
        flags = {"allowzero": 1} if self.opset >= 14 and self.rng.random() < 0.4 else {}
        return self.add_node("Reshape", x, self.add_node("Concat", *parts, axis=0), **flags)

    def append_reshape(self, x, array):
        rng = self.rng
        shape_source = rng.choice(
            [name for name, other in self.sample_values.items() if other.size == array.size]
        )
        shape = self.sample_values[shape_source].shape
        entries = [
            rng.choice(
                [self.add_dim_lookup(shape_source, axis)] * 4
                + [size, 0 if shape_source == x else size]
            )
            for axis, size in enumerate(shape)
        ]
        if rng.random() < 0.3:
            rng.shuffle(entries)
        if rng.random() < 0.6:
            start = rng.randrange(len(entries))
            entries[start : start + rng.randint(1, 2)] = rng.choice([[-1], [-1], [-1, 2], [2, -1]])
        if rng.random() < 0.3:
            entries.insert(rng.randint(0, len(entries)), 1)
        return self.add_reshape(x, entries)

    def append_merged_axes(self, x, array):
        dims = [self.add_dim_lookup(x, axis) for axis in range(array.ndim)]
        merged = self.add_node("Transpose", self.add_reshape(x, [-1, *dims[-2:]]), perm=[0, 2, 1])
        last = dims[-2:] if self.rng.random() < 0.2 else dims[:-3:-1]
        return self.add_reshape(merged, dims[:-2] + last)

    def append_flatten(self, x, array):
        return self.add_node("Flatten", x, axis=self.rng.randint(-array.ndim, array.ndim))

    def append_unsqueeze(self, x, array):
        return self.add_node_with_list("Unsqueeze", x, "axes", [self.choose_axis(array.ndim + 1)])

    def append_squeeze(self, x, array):
        unit_axes = [axis for axis, size in enumerate(array.shape) if size == 1]
        return self.add_node_with_list("Squeeze", x, "axes", [self.rng.choice(unit_axes)])

    def append_transpose(self, x, array):
        return self.add_node("Transpose", x, perm=self.rng.sample(range(array.ndim), array.ndim))

    def append_slice(self, x, array):
        rng = self.rng
        start, end = (
            rng.choice([0, 0, 1, 2, -1, -3]),
            rng.choice([1, 2, 3, 5, -1, -1, -2, *EXTREME_SLICE_ENDS]),
        )
        bounds = [
            start,
            end,
            rng.choice([0, -1, self.choose_axis(array.ndim)]),
            rng.choice([1, 1, 1, 2, -1]),
        ]
        return self.add_node("Slice", x, *(self.add_constant([bound]) for bound in bounds))

    def append_concat(self, x, array):
        axis = self.rng.choice([0, -1])
        empty = self.add_node("Slice", x, *(self.add_constant([bound]) for bound in [0, 0, axis]))
        parts = [x, self.rng.choice([x, empty, *self.sample_values])]
        return self.add_node("Concat", *self.rng.sample(parts, 2), axis=axis)

    def append_split(self, x, array):
        axis = self.choose_axis(array.ndim)
        parts = self.add_node_with_list(
            "Split", x, "split", [1, array.shape[axis] - 1], axis=axis, count=2
        )
        return self.add_node("Concat", *self.rng.sample(parts, 2), axis=axis)

    def append_cast(self, x, array):
        to = self.rng.choice([self.dtype, self.dtype, *DTYPES, "uint32", "uint64", "int16"])
        if array.dtype.kind == "f" and np.dtype(to).kind in "iu":
            # Casting an out-of-range float to an integer is undefined, so `try_step` drops the
            # step.
            assert (
                all(other.dtype.kind != "f" for other in [self.sample_values["x"]])
                and to == "int64"
            )
        if self.opset >= 15 and self.rng.random() < 0.2:
            return self.add_node("CastLike", x, self.add_node("Cast", "x", to=get_onnx_dtype(to)))
        return self.add_node("Cast", x, to=get_onnx_dtype(to))

    def append_neutral(self, x, array):
        op_type, number = self.rng.choice(
            [
                ("Mul", 1),
                ("Div", 1),
                ("Sub", 0),
                ("Sub", -0.0),
                ("Add", 0),
                ("Add", -0.0),
                ("Mul", 2),
            ]
        )
        shape = self.rng.choice([(), (1,), array.shape[-1:], (1,) * (array.ndim + 1)])
        operands = [x, self.add_constant(np.full(shape, number), array.dtype)]
        return self.add_node(
            op_type, *(operands if op_type == "Div" else self.rng.sample(operands, 2))
        )

    def append_unary(self, x, array):
        ops = ["Relu", "Neg", "Abs", "Floor", "Ceil", "Round", "Sign", "Not", "Sqrt", "Tanh", "Exp"]
        op_type = self.rng.choice(ops)
        first_output = self.add_node(op_type, x)
        return self.add_node(op_type, first_output) if self.rng.random() < 0.6 else first_output

    def append_around(self, x, array):
        reshaped = self.append_reshape(x, array)
        intermediate = self.add_node(
            "Add", self.append_unary(reshaped, array), self.add_constant([3], array.dtype)
        )
        intermediate = self.add_node("Mul", intermediate, self.rng.choice([reshaped, intermediate]))
        return self.add_reshape(
            intermediate, [self.add_dim_lookup(x, axis) for axis in range(array.ndim)]
        )

    def append_bound(self, x, array):
        op_type, bound = self.rng.choice(["Clip", "Max", "Min"]), self.add_constant(0, array.dtype)
        other = self.rng.choice([bound, self.add_constant(5, array.dtype)])
        return self.add_node(op_type, self.add_node(op_type, x, bound), other)

    def append_where(self, x, array):
        is_true = self.rng.random() < 0.5
        # ONNX Runtime's Where does not preserve the sign of -0.
        x = self.add_node("Abs", x) if array.dtype.kind == "f" else x
        shapes = [(), (1,), array.shape[-1:], (2,) + (1,) * array.ndim]
        condition = self.add_constant(np.full(self.rng.choice(shapes), is_true), bool)
        other = self.add_constant(np.full(self.rng.choice(shapes), 7), array.dtype)
        return self.add_node("Where", condition, *([x, other] if is_true else [other, x]))

    def append_sequence(self, x, array):
        rng, axis = self.rng, self.choose_axis(array.ndim)
        split = rng.choice([[], [], [2], [1], [[1, array.shape[axis] - 1]]])
        keepdims = 1 if split else rng.randint(0, 1)
        if rng.random() < 0.6:
            split = map(self.add_constant, split)
            items = self.add_node("SplitToSequence", x, *split, axis=axis, keepdims=keepdims)
        else:
            items = self.add_node("SequenceConstruct", x, self.add_node("Add", x, x))
        if rng.random() < 0.3:
            items = self.add_node(
                "SequenceInsert",
                items,
                x,
                *[self.add_constant(rng.randint(-1, 1))][: rng.randint(0, 1)],
            )
        if rng.random() < 0.2:
            items = self.add_node(
                "SequenceErase",
                items,
                *[self.add_constant(rng.randint(-1, 1))][: rng.randint(0, 1)],
            )
        if rng.random() < 0.3:
            return self.add_node("ConcatFromSequence", items, axis=axis, new_axis=1 - keepdims)
        elements = [
            self.add_node("SequenceAt", items, self.add_constant(rng.randint(-2, 1))) for _ in "ab"
        ]
        return self.add_node("Concat", *elements, axis=axis) if rng.random() < 0.5 else elements[0]

    def append_optional(self, x, array):
        return self.add_node("OptionalGetElement", self.add_node("Optional", x))

    def append_expand(self, x, array):
        """Expands `x` by a dimension that is computed through float casts or ScatterND, and a
        reduction.
        """
        rng, shape = self.rng, self.add_node("Shape", x)
        if rng.random() < 0.5:
            dims = self.add_node(
                "Cast", shape, to=rng.choice([TensorProto.FLOAT, TensorProto.DOUBLE])
            )
            if rng.random() < 0.7:
                dims = self.add_node("Cast", dims, to=TensorProto.FLOAT)
                scale = self.add_constant(rng.choice([1, 0.5, 1.3]), np.float32)
                dims = self.add_node(
                    rng.choice(["Floor", "Ceil"]),
                    self.add_node(rng.choice(["Mul", "Div"]), dims, scale),
                )
            shape = self.add_node("Cast", dims, to=TensorProto.INT64)
        else:
            update = self.add_constant([[self.choose_axis(array.ndim)]]), self.add_constant([2])
            shape = self.add_node("ScatterND", shape, *update)
        part = self.add_node(
            "Gather", shape, self.add_constant([self.choose_axis(array.ndim) for _ in "ab"])
        )
        size = self.add_node(
            rng.choice(["ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"]), part
        )
        column = self.add_node_with_list("Unsqueeze", x, "axes", [-1])
        return self.add_node("Expand", column, size)


def format_model(serialized):
    return onnx.printer.to_text(onnx.load_from_string(serialized))


def check_chain(seed, fold):
    """Folds the chain of `seed`, checks that its outputs are bit-identical, and returns the number
    of removed nodes.
    """
    chain = Chain(seed)
    if not chain.nodes:
        return 0
    model = chain.serialize_model(chain.outputs)
    report = fold(model)
    assert not report.warnings, report.warnings
    assert fold(report.model).nodes_after == report.nodes_after, "fold is not idempotent"
    original_session, folded_session = create_session(model), create_session(report.model)
    all_dims = [
        {name: chain.rng.choice([0, 0, 1, 1, 2, 3, 4, 6]) for name in "nmk"} for _ in range(12)
    ]
    for feeds in [chain.sample_feeds, *map(chain.make_feeds, all_dims)]:
        try:
            expected = original_session.run(None, feeds)
        except Exception:
            continue
        actual = folded_session.run(None, feeds)
        assert get_bits(actual) == get_bits(expected), (
            f"outputs differ for input shape {feeds['x'].shape}:\n"
            f"{format_model(model)}\n{format_model(report.model)}"
        )
    return report.nodes_before - report.nodes_after
