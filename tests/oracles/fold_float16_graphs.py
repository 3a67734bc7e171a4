"""Generates random graphs of float16 arithmetic, Casts, branches and functions on 4x4 tensors."""

import random

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

DTYPES = {
    "float16": TensorProto.FLOAT16,
    "float": TensorProto.FLOAT,
    "double": TensorProto.DOUBLE,
    "int64": TensorProto.INT64,
}
UNARY = [
    "Sqrt",
    "Sin",
    "Tanh",
    "Softmax",
    "Relu",
    "Identity",
    "Identity",
    "Transpose",
    "Transpose",
    "Flatten",
    "Sum",
]
BINARY = ["Add", "Mul", "Div", "MatMul", "Max", "LayerNormalization"]


class GraphBuilder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.value_count = 0
        self.functions = []

    def make_name(self):
        self.value_count += 1
        return f"v{self.value_count}"

    def choose_value(self, values, dtype=None):
        names = [name for name, value_dtype in values.items() if dtype in (None, value_dtype)]
        return self.random.choice(names[-3:] if self.random.random() < 0.6 else names)

    def make_body(self, values, node_count, depth):
        """Returns the text of `node_count` nodes, and adds the dtype of each output to `values`."""
        lines, expressions = [], []
        for _ in range(node_count):
            if expressions and self.random.random() < 0.15:
                expression, dtype = self.random.choice(expressions)
            elif depth < 2 and self.random.random() < 0.1:
                make_node = self.random.choice([self.make_if, self.make_call][: 2 - depth])
                expression, dtype = make_node(values, depth), "float16"
            else:
                expression, dtype = self.make_expression(values, lines)
                expressions.append((expression, dtype))
            name = self.make_name()
            values[name] = dtype
            lines.append(f"{name} = {expression}")
        return "\n".join(lines)

    def make_expression(self, values, lines):
        a, b = (self.choose_value(values, "float16") for _ in range(2))
        source = self.choose_value(values)
        match self.random.randrange(11):
            case 0 | 1 | 2:
                return f"{self.random.choice(UNARY)}({a})", "float16"
            case 3 | 4 | 5:
                return f"{self.random.choice(BINARY)}({a}, {b})", "float16"
            case 6 | 7:
                dtype = self.random.choice(["float16", *DTYPES])
                return f"Cast<to = {DTYPES[dtype]}>({source})", dtype
            case 8:
                return f"CastLike({source}, {a})", "float16"
            case 9:
                return f"Identity({source})", values[source]
        shape = self.make_name()
        lines.append(f"{shape} = Shape({source})")
        return f"{self.random.choice(['Reshape', 'Expand'])}({a}, {shape})", "float16"

    def make_subgraph(self, values, depth):
        """Returns the text of a subgraph's nodes and the name of its float16 output."""
        values = dict(values)
        body = self.make_body(values, self.random.randint(0, 3), depth + 1)
        output, operator = self.make_name(), self.random.choice(UNARY)
        return f"{body} {output} = {operator}({self.choose_value(values, 'float16')})", output

    def make_if(self, values, depth):
        branches = []
        for name in "then_branch", "else_branch":
            body, output = self.make_subgraph(values, depth)
            branches.append(f"{name} = g () => (float16[4, 4] {output}) {{ {body} }}")
        return f"If({self.random.choice(['yes', 'condition'])}) <{', '.join(branches)}>"

    def make_call(self, values, _):
        name = f"F{len(self.functions)}"
        arguments = [self.choose_value(values, "float16"), self.choose_value(values)]
        body, output = self.make_subgraph({"p": "float16", "q": values[arguments[1]]}, depth=1)
        self.functions.append(
            f'<domain: "my", opset_import: ["": 21]> {name} (p, q) => ({output}) {{ {body} }}'
        )
        return f"my.{name}({', '.join(arguments)})"


def make_model(seed):
    """Returns the model of `seed` and a list of feeds for it."""
    builder = GraphBuilder(seed)
    generator = np.random.default_rng(seed)
    values = {"wide": "float", "weight": "float16", "x": "float16"}
    if builder.random.random() < 0.4:
        values = dict(reversed(values.items()))
    body = builder.make_body(values, builder.random.randint(3, 12), depth=0)
    *intermediates, last = list(values)[3:]
    names = [name for name in intermediates if builder.random.random() < 0.2] + [last]
    outputs = ", ".join(f"{values[name]}[?, ?] {name}" for name in names)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "my": 1]>
        main (float16[{builder.random.choice("4n")}, 4] x, bool condition) => ({outputs})
        <bool yes = {{1}}> {{ {body} }} {" ".join(builder.functions)}"""
    )
    for name, dtype in ("wide", np.float32), ("weight", np.float16):
        array = generator.uniform(0.5, 3, (4, 4)).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    x = generator.uniform(0.5, 3, (4, 4)).astype(np.float16)
    return model, [{"x": x, "condition": np.array(condition)} for condition in (True, False)]
