"""Checks inferred types against the values that onnxruntime computes."""

import numpy as np
import onnx
from fold_verify import create_session


def list_node_outputs(model):
    """Returns the output names of the main graph's nodes, except Constant nodes."""
    nodes = (node for node in model.graph.node if node.op_type != "Constant")
    return [name for node in nodes for name in node.output if name]


def has_complete_shape(info):
    return info.shape is not None and None not in info.shape


def get_dim_values(model, feeds):
    """Returns the value that each symbolic input dimension has in `feeds`, and each input."""
    # An unnamed dimension is written as `x.shape[0]`.
    dim_values = {}
    for info in model.graph.input:
        shape = np.shape(feeds[info.name]) if info.type.HasField("tensor_type") else ()
        for dim, size in zip(info.type.tensor_type.shape.dim, shape, strict=False):
            assert not dim.dim_param or dim_values.setdefault(dim.dim_param, size) == size
    return feeds | dim_values


def evaluate_dim(size, dim_values):
    if not isinstance(size, str):
        return size
    return (
        dim_values[size] if size in dim_values else eval(size, {"min": min, "max": max}, dim_values)
    )


def create_session_with_all_outputs(model):
    """Creates a session that returns every node output of the main graph."""
    model_copy = onnx.ModelProto()
    model_copy.CopyFrom(model)
    del model_copy.graph.output[:]
    del model_copy.graph.value_info[:]
    model_copy.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in list_node_outputs(model)
    )
    return create_session(model_copy.SerializeToString())


def assert_inference_matches_runs(inference, model, all_feeds):
    """Asserts that each dtype and shape inferred for the main graph matches a run on each feed."""
    names, session = list_node_outputs(model), create_session_with_all_outputs(model)
    for feeds in all_feeds:
        dim_values = get_dim_values(model, feeds)
        shapes = {name: getattr(value, "shape", None) for name, value in feeds.items()}
        for name, actual in zip(names, session.run(None, feeds), strict=True):
            info = inference[name]
            message = f"{name}: inferred {info.type} with input shapes {shapes}"
            if not isinstance(actual, np.ndarray):
                assert info.dtype is None, message
                continue
            message += f", got {actual.dtype}{list(actual.shape)}"
            assert info.dtype in (None, "string" if actual.dtype == object else actual.dtype), (
                message
            )
            if info.shape is not None:
                assert len(info.shape) == actual.ndim, message
                for size, actual_size in zip(info.shape, actual.shape, strict=True):
                    assert evaluate_dim(size, dim_values) in (None, actual_size), message
