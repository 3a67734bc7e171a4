"""Checks folding and shape inference of a random single-node model against an actual run."""

import random
import warnings

import dlferry
import numpy as np
import onnx
import shape_checks
from fold_verify import create_session, get_bits
from onnx import AttributeProto, helper, numpy_helper
from single_nodes import GENERATORS, InputSpec, Sampler

OPSETS = range(7, 28)


def is_in_opset(operator, opset):
    return onnx.defs.has(operator, opset) and not onnx.defs.get_schema(operator, opset).deprecated


def make_attribute(schema, name, value):
    kind = schema.attributes[name].type.value
    if kind == AttributeProto.TENSOR:
        value = numpy_helper.from_array(value)
    elif kind == AttributeProto.FLOATS:
        value = [float(number) for number in value]
    return helper.make_attribute(name, value, attr_type=kind)


class Case:
    """One node whose inputs are dynamic, static, constant or computed from constants."""

    def __init__(self, operator, seed):
        self.rng = rng = random.Random(f"{operator} {seed}")
        self.opset = rng.choice([opset for opset in OPSETS if is_in_opset(operator, opset)])
        self.nodes, self.initializers, self.inputs, self.data = [], [], [], {}
        self.is_constant = rng.random() < 0.25
        self.symbolic_sizes, self.keeps_sizes_equal = rng.sample(range(10), 6), rng.random() < 0.6
        sampler = Sampler(rng)
        leading_inputs, values = GENERATORS[operator](sampler)
        self.is_defined = sampler.is_defined
        self.add_node(onnx.defs.get_schema(operator, self.opset), leading_inputs, values)

    def add_node(self, schema, leading_inputs, values):
        input_values = leading_inputs + [
            values.get(parameter.name) for parameter in schema.inputs[len(leading_inputs) :]
        ]
        inputs = [self.add_input(f"in{index}", value) for index, value in enumerate(input_values)]
        while inputs and not inputs[-1]:
            inputs.pop()
        count = values.get("#") or self.rng.randint(schema.min_output, schema.max_output)
        self.results = [f"out{index}" for index in range(count)]
        node = helper.make_node(schema.name, inputs, self.results)
        for name, definition in schema.attributes.items():
            # An integer attribute that the generator does not set is treated as a boolean flag.
            is_flag = definition.type.value == AttributeProto.INT and self.rng.random() < 0.5
            value = values.get(name, self.rng.randint(0, 1) if is_flag else None)
            if value is not None:
                node.attribute.append(make_attribute(schema, name, value))
        self.nodes.append(node)

    def add_input(self, name, value):
        if value is None:
            return ""
        if isinstance(value, InputSpec) and not self.is_constant:
            dims = [self.choose_dim(size) for size in value.shape]
            dtype = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
            self.inputs.append(helper.make_tensor_value_info(name, dtype, dims))
            self.data[name] = value, dims
            return name
        if isinstance(value, InputSpec):
            value = self.make_array(value, value.shape)
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        self.initializers.append(numpy_helper.from_array(array, name))
        if self.rng.random() < 0.3:
            self.nodes.append(helper.make_node("Identity", [name], [name := f"{name}_computed"]))
        return name

    def choose_dim(self, size):
        is_symbolic = (
            size in self.symbolic_sizes if self.keeps_sizes_equal else self.rng.random() < 0.5
        )
        return f"n{size}" if is_symbolic else size

    def make_array(self, data, shape):
        rng = np.random.default_rng(self.rng.randrange(1000))
        is_float = np.dtype(data.dtype).kind == "f"
        values = rng.uniform(0.5, 3, shape) if is_float else rng.integers(0, data.high, shape)
        return np.asarray(values).astype(data.dtype)

    def make_feeds(self, growth):
        """Returns inputs in which each symbolic dimension above 1 is increased by `growth`."""

        def grow_dim(sampled_size, dim):
            return (
                sampled_size + growth * (sampled_size > 1) if isinstance(dim, str) else sampled_size
            )

        return {
            name: self.make_array(data, list(map(grow_dim, data.shape, dims)))
            for name, (data, dims) in self.data.items()
        }

    def make_model(self, nodes=(), outputs=None):
        outputs = outputs or [onnx.ValueInfoProto(name=name) for name in self.results]
        graph = helper.make_graph(
            [*self.nodes, *nodes], "single", self.inputs, outputs, self.initializers
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def make_shape_model(self, results):
        """Returns a model that also outputs each dimension of `results`, and a consumer of each
        shape.
        """
        nodes, outputs = [], []

        def add_output_node(op_type, inputs, output, example=None, **attributes):
            nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
            if example is not None:
                dtype = helper.np_dtype_to_tensor_dtype(example.dtype)
                outputs.append(helper.make_tensor_value_info(output, dtype, [None] * example.ndim))
            return output

        for name, result in zip(self.results, results, strict=True):
            add_output_node("Identity", [name], f"{name}_itself", result)
            shape = add_output_node("Shape", [name], f"{name}_shape", np.int64([0]))
            for axis in range(result.ndim if self.opset >= 9 else 0):
                value = numpy_helper.from_array(np.array(axis))
                index = add_output_node("Constant", [], f"{name}_axis{axis}", value=value)
                add_output_node("Gather", [shape, index], f"{name}_size{axis}", np.int64(0))
            if self.opset >= 9:
                floats = add_output_node("Cast", [name], f"{name}_floats", to=1)
                zeros = add_output_node("ConstantOfShape", [shape], f"{name}_zeros")
                add_output_node("Add", [floats, zeros], f"{name}_sum", result.astype(np.float32))
        return self.make_model(nodes, outputs)


def try_call(function, *arguments):
    """Returns the result of `function`, True if that is falsy, or None if the call raises."""
    try:
        return function(*arguments) or True
    except Exception:
        return None


def is_valid(model):
    return try_call(onnx.checker.check_model, model, True)


def check_operator(operator, seed):
    """Checks folding and inference of one case. Returns False if ONNX Runtime cannot run it."""
    case = Case(operator, seed)
    node_session = try_call(create_session, case.make_model().SerializeToString())
    results = node_session and try_call(node_session.run, None, case.make_feeds(0))
    if not results:
        return False
    model = case.make_shape_model(results)
    original_session = try_call(create_session, model.SerializeToString())
    if not original_session:
        return False
    with warnings.catch_warnings(action="ignore"):
        report = dlferry.fold(model)
    assert is_valid(report.model) or not is_valid(model), "the folded model is invalid"
    assert not any(node.reason == "failed" for node in report.left), report.left
    folded_session, inference = (
        create_session(report.model.SerializeToString()),
        dlferry.infer(case.make_model()),
    )
    constants = [numpy_helper.to_array(tensor) for tensor in case.initializers]
    for growth in 0, 1, 4:
        feeds = case.make_feeds(growth)
        expected = try_call(original_session.run, None, feeds)
        if not expected:
            continue
        has_empty_data = any(array.size == 0 for array in feeds.values()) or (
            case.is_constant and any(array.size == 0 for array in constants)
        )
        for a, b in zip(expected, folded_session.run(None, feeds), strict=True):
            # Some kernels return uninitialized memory when an operand is empty.
            is_compared = not has_empty_data or (a.dtype == np.int64 and a.ndim < 2)
            field_count = 2 + is_compared
            assert get_bits(a)[:field_count] == get_bits(b)[:field_count], (
                f"expected {a!r}, got {b!r}"
            )
        # ONNX Runtime accepts some mismatched dimensions for which ONNX defines no result.
        if case.is_defined and (case.keeps_sizes_equal or not growth):
            shape_checks.assert_inference_matches_runs(inference, case.make_model(), [feeds])
    return True
