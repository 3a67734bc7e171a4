import subprocess
import sys
import textwrap
from pathlib import Path

import dlferry
import numpy as np
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

EXAMPLE = Path(__file__).parents[2] / "docs/example"
ENDLESS_FEED = {"n": 2**62}


def get_address(array):
    return array.__array_interface__["data"][0]


def make_serialized_model(nodes, inputs, outputs, opset=21, weights=()):
    """Returns a serialized model.

    Each input and output is a ValueInfoProto, or the name of a float32 tensor of any shape.
    """

    def to_value_info(value):
        if isinstance(value, str):
            return helper.make_tensor_value_info(value, TensorProto.FLOAT, None)
        return value

    graph = helper.make_graph(
        nodes, "test", map(to_value_info, inputs), map(to_value_info, outputs), weights
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def create_negate_session():
    """Creates a session whose outputs are `-x` and `x`."""
    return dlferry.Session(
        make_serialized_model([helper.make_node("Neg", ["x"], ["y"])], ["x"], ["y", "x"])
    )


def make_counter_model(first_op="Identity"):
    """Returns a model that applies `first_op` to its input `n` and counts to `n` in a Loop."""
    text = f"""
        <ir_version: 10, opset_import: ["": 21, "demo": 1]>
        counter (int64 n) => (int64 y) <int64 zero = {{0}}, int64 one = {{1}}> {{
            steps = {first_op}(n)
            y = Loop(steps, "", zero) <body = g (int64 i, bool go, int64 a) => (bool on, int64 b) {{
                on = Identity(go)
                b = Add(a, one)
            }}>
        }}
    """
    return onnx.parser.parse_model(text).SerializeToString()


def create_counter_session(first_op=None):
    if first_op is None:
        return dlferry.Session(make_counter_model(), threads=1)
    model = make_counter_model(f"demo.{first_op.__wrapped__.__name__}")
    return dlferry.Session(model, threads=1, ops=[first_op])


def make_matmul_chain(count, side):
    """Returns a model that multiplies `x` by `count` square weights that can be prepacked."""
    matrices = np.random.default_rng(0).standard_normal((count, side, side), np.float32)
    weights = [numpy_helper.from_array(matrix, f"w{i}") for i, matrix in enumerate(matrices)]
    names = ["x", *(f"product{i}" for i in range(1, count)), "y"]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(count)]
    return make_serialized_model(nodes, ["x"], ["y"], weights=weights)


def make_misaligned_array(values, dtype):
    array = np.frombuffer(bytearray(len(values) * np.dtype(dtype).itemsize + 1), dtype, offset=1)
    array[:] = values
    assert not array.flags.aligned
    return array


def run_python_subprocess(code, *arguments, env=None):
    """Runs `code` in a new interpreter, asserts exit code 0 and no stderr, and returns stdout."""
    # Python 3.12 and later warn about a fork in a multithreaded process, which some tests need.
    command = [
        sys.executable,
        "-Wignore:This process:DeprecationWarning",
        "-c",
        textwrap.dedent(code),
        *map(str, arguments),
    ]
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parent, env=env
    )
    assert (process.returncode, process.stderr) == (0, ""), (process.returncode, process.stderr)
    return process.stdout.strip()
