"""Stores the float32 weights of a model's MatMuls as int4, each behind a DequantizeLinear.

    python quantize_int4.py model.onnx int4.onnx

The graph is edited with onnx-ir. The float32 weights stay on disk, and only the int4 results are
kept in memory.
"""

import argparse
from typing import Any

import dlferry
import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

BLOCK_SIZE = 32


def quantize_array(weight: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the int4 values in -7..7, and one scale per column and block of `BLOCK_SIZE` rows."""
    starts = np.arange(0, len(weight), BLOCK_SIZE)
    scales = np.maximum.reduceat(np.abs(weight), starts) / np.float32(7)
    scales[scales == 0] = 1
    steps = np.rint(weight / scales.repeat(BLOCK_SIZE, axis=0)[: len(weight)])
    return steps.astype(np.int8).astype(ml_dtypes.int4), scales


def quantize_initializer(graph: ir.Graph, weight: ir.Value, values: ir.TensorProtocol) -> None:
    inputs = []
    for role, array in zip(["steps", "scales"], quantize_array(values.numpy()), strict=True):
        inputs.append(ir.val(f"{weight.name}.{role}", const_value=ir.tensor(array)))
        graph.register_initializer(inputs[-1])
    node = ir.node("DequantizeLinear", inputs, {"axis": 0, "block_size": BLOCK_SIZE})
    graph.insert_before(graph[0], node)
    weight.replace_all_uses_with(node.outputs[0])
    node.outputs[0].name = graph.initializers.pop(str(weight.name)).name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "output":
        parser.add_argument(name)
    arguments = parser.parse_args()

    model = dlferry.Model(arguments.model).to_ir()
    if model.opset_imports[""] < 21:
        parser.error("int4 needs a model of opset 21 or later")
    model.ir_version = max(model.ir_version, 10)
    for weight in list(model.graph.initializers.values()):
        values, uses = (
            weight.const_value,
            {(node.op_type, input_index) for node, input_index in weight.uses()},
        )
        is_matrix = (
            values is not None and values.dtype == ir.DataType.FLOAT and len(values.shape) == 2
        )
        is_graph_io = weight.is_graph_input() or weight.is_graph_output()
        if values is not None and is_matrix and uses == {("MatMul", 1)} and not is_graph_io:
            quantize_initializer(model.graph, weight, values)
    dlferry.Model(model).save(arguments.output)


if __name__ == "__main__":
    main()
