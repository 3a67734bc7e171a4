"""Generates seeded random graphs with control flow, dynamic dimensions and foldable nodes."""

import itertools
import random
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from fold_verify import (
    assert_bit_identical,
    load_fold_result,
    make_random_feeds,
    run_checks,
    walk_nodes,
)
from onnx import TensorProto, helper, numpy_helper

END = 2**63 - 1


class Builder:
    """Builds one graph. Each value in `pool` is float32[n, m, 4], and `flag` is a bool input."""

    def __init__(self, rng, counter, pool, depth):
        self.rng, self.counter, self.pool, self.depth = rng, counter, list(pool), depth
        self.nodes, self.initializers = [], []

    def make_name(self):
        return f"v{next(self.counter)}"

    def add_node(self, op_type, *inputs, is_foldable=False, **attributes):
        output = self.make_name()
        label = f"planted {output}" if is_foldable else None
        self.nodes.append(helper.make_node(op_type, inputs, [output], label, **attributes))
        return output

    def add_constant(self, values, dtype=np.int64):
        tensor = numpy_helper.from_array(np.array(values, dtype), self.make_name())
        if self.rng.random() < 0.5:
            return self.add_node("Constant", value=tensor, is_foldable=True)
        self.initializers.append(tensor)
        return tensor.name

    def add_constant_tree(self, shape, depth=2):
        """Adds a tree of constant nodes with at most `depth` levels, and returns its output."""
        if depth == 0 or self.rng.random() < 0.2:
            values = [self.rng.randint(-2, 2) / 3 for _ in range(int(np.prod(shape)))]
            return self.add_constant(np.reshape(values, shape), np.float32)
        op_type = self.rng.choice(["Add", "Mul", "Sin", "Softmax", "Transpose", "Identity"])
        inputs = [
            self.add_constant_tree(shape, depth - 1) for _ in range(1 + (op_type in ("Add", "Mul")))
        ]
        return self.add_node(op_type, *inputs, is_foldable=True)

    def choose_value(self):
        return self.rng.choice(self.pool)

    def add_dim_lookup(self, value, axis):
        """Adds one of the patterns that exporters use to get dimension `axis` of `value` as a
        vector.
        """
        match self.rng.randrange(3):
            case 0:
                return self.add_node("Shape", value, start=axis, end=axis + 1)
            case 1:
                bounds = self.add_constant([axis]), self.add_constant([axis + 1])
                return self.add_node("Slice", self.add_node("Shape", value), *bounds)
        size = self.add_node("Gather", self.add_node("Shape", value), self.add_constant(axis - 3))
        return self.add_node("Unsqueeze", size, self.add_constant([0]))

    def add_elementwise(self):
        other = self.choose_value() if self.rng.random() < 0.5 else self.add_constant_tree([4])
        return self.add_node(
            self.rng.choice(["Add", "Sub", "Mul", "Max"]), self.choose_value(), other
        )

    def add_dense_layer(self):
        return self.add_node(
            "Tanh", self.add_node("MatMul", self.choose_value(), self.add_constant_tree([4, 4]))
        )

    def add_reshape_pair(self):
        x, shape_source = self.choose_value(), self.choose_value()
        n, m, two = (
            self.add_dim_lookup(shape_source, 0),
            self.add_dim_lookup(shape_source, 1),
            self.add_constant([2]),
        )
        targets = [
            [n, m, two, two],
            [self.add_node("Mul", n, m), self.add_dim_lookup(x, 2)],
            [m, n, two, two],
        ]
        targets.append([n, self.add_node("Mul", m, two), two])
        target = self.add_node("Concat", *self.rng.choice(targets), axis=0)
        reshaped = self.add_node("Softmax", self.add_node("Reshape", x, target, allowzero=1))
        return self.add_node("Reshape", reshaped, self.add_node("Shape", shape_source), allowzero=1)

    def add_shape_dependency(self):
        """Adds a value that depends on a computed shape, so an incorrect dimension changes the
        output.
        """
        x, choose_bound = (
            self.choose_value(),
            lambda: self.rng.choice([-END, -3, -1, 0, 1, 2, 5, END - 1]),
        )
        for _ in range(self.rng.randint(1, 3)):
            axis = self.rng.randrange(3)
            match self.rng.randrange(6):
                case 0:
                    lists = (
                        [choose_bound()],
                        [choose_bound()],
                        [axis],
                        [self.rng.choice([1, 1, 2, -1])],
                    )
                    x = self.add_node("Slice", x, *map(self.add_constant, lists))
                case 1:
                    x = self.add_node("Concat", x, x, axis=axis)
                case 2:
                    x = self.add_node("Transpose", x, perm=self.rng.sample(range(3), 3))
                case 3:
                    x = self.add_node(
                        "Tile", x, self.add_constant([self.rng.randint(1, 2) for _ in "nmk"])
                    )
                case 4:
                    end = self.add_dim_lookup(self.choose_value(), self.rng.randrange(3))
                    x = self.add_node(
                        "Slice", x, self.add_constant([0]), end, self.add_constant([axis])
                    )
                case 5:
                    x = self.add_node("ReduceSum", x, self.add_constant([axis]))
        a, b = (
            self.add_dim_lookup(self.rng.choice([x, self.choose_value()]), self.rng.randrange(3))
            for _ in "ab"
        )
        combine = self.rng.choice(["Add", "Sub", "Mul", "Min", "Max", "Equal", "Less"])
        return self.add_node(
            "Add", self.choose_value(), self.add_node("Cast", self.add_node(combine, a, b), to=1)
        )

    def add_no_op(self):
        x = self.choose_value()
        match self.rng.randrange(4):
            case 0:
                return self.add_node("Cast", x, to=TensorProto.FLOAT)
            case 1:
                return self.add_node("Dropout", x, is_foldable=True)
            case 2:
                return self.add_node("Expand", x, self.add_node("Shape", self.choose_value()))
        return self.add_node("Transpose", x, perm=[0, 1, 2], is_foldable=True)

    def build_subgraph(self, pool):
        builder = Builder(self.rng, self.counter, pool, self.depth + 1)
        return builder, builder.add_node(
            "Identity", builder.add_random_steps(self.rng.randint(0, 3))
        )

    def add_if(self):
        is_constant = self.rng.random() < 0.5
        condition = "flag"
        if is_constant:
            number = self.add_node(
                "ReduceSum", self.add_constant_tree([4]), keepdims=0, is_foldable=True
            )
            condition = self.add_node(
                "Less", number, self.add_constant(0.1, np.float32), is_foldable=True
            )
        graphs = {}
        for key in ("then_branch", "else_branch"):
            builder, result = self.build_subgraph(self.pool)
            graphs[key] = builder.make_graph([], [make_float_value_info(result)])
        return self.add_node("If", condition, is_foldable=is_constant, **graphs)

    def add_loop(self):
        step, loop_condition, state = self.make_name(), self.make_name(), self.make_name()
        builder, result = self.build_subgraph([*self.pool, state, state])
        make_scalar_info = partial(helper.make_tensor_value_info, shape=[])
        inputs = [
            make_scalar_info(step, TensorProto.INT64),
            make_scalar_info(loop_condition, TensorProto.BOOL),
            make_float_value_info(state),
        ]
        outputs = [
            make_scalar_info(builder.add_node("Identity", loop_condition), TensorProto.BOOL),
            make_float_value_info(result),
        ]
        start = self.add_constant(2), self.add_constant(True, np.bool_), self.choose_value()
        return self.add_node("Loop", *start, body=builder.make_graph(inputs, outputs))

    def add_random_steps(self, steps):
        generators = [
            self.add_elementwise,
            self.add_dense_layer,
            self.add_reshape_pair,
            self.add_shape_dependency,
            self.add_shape_dependency,
            self.add_no_op,
        ]
        generators += [self.add_if, self.add_loop] if self.depth < 2 else []
        result = self.choose_value()
        for _ in range(steps):
            self.pool.append(self.rng.choice(generators)())
            keeps_all = self.rng.random() < 0.7
            result = self.add_node("Add", result, self.pool[-1]) if keeps_all else self.pool[-1]
        return result

    def make_graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, self.make_name(), inputs, outputs, self.initializers)


def make_float_value_info(name, dims=(None, None, 4)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)


def write_models(directory, count):
    for seed in range(int(count)):
        builder = Builder(random.Random(seed), itertools.count(), ["x", "y"], 0)
        results = [
            builder.add_node("Identity", value)
            for value in (builder.add_random_steps(8), builder.choose_value())
        ]
        inputs = [
            make_float_value_info(name, ["n", 3 if seed % 3 == 0 else "m", 4]) for name in "xy"
        ]
        inputs.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
        graph = builder.make_graph(inputs, [make_float_value_info(result) for result in results])
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        onnx.save(model, Path(directory, f"{seed}.onnx"))


def verify_models(directory):
    """Checks that every node marked as foldable was removed, and prints their count."""
    foldable_nodes = []

    def check_model(path):
        original, folded, _ = load_fold_result(path)
        foldable_nodes.extend(
            node for node in walk_nodes(original.graph) if node.name.startswith("planted")
        )
        remaining_names = [
            node.name for node in walk_nodes(folded.graph) if node.name.startswith("planted")
        ]
        assert not remaining_names, remaining_names
        sizes = [(2, 3, True), (5, 1, False), (1, 6, True), (4, 4, False)]
        feeds = [
            make_random_feeds(original, {"n": n, "m": m}) | {"flag": np.array(f)}
            for n, m, f in sizes
        ]
        assert_bit_identical(path, path.with_suffix(".folded"), feeds)

    run_checks((path.stem, partial(check_model, path)) for path in Path(directory).glob("*.onnx"))
    print(len(foldable_nodes))
