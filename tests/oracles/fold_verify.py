"""Checks the invariants of a folded model with onnx and onnxruntime."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def create_session(model):
    """Creates an unoptimized onnxruntime session from a path or a serialized model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def get_bits(value):
    if isinstance(value, list):
        return [get_bits(item) for item in value]
    contents = value.tolist() if value.dtype == object else value.tobytes()
    return value.dtype, value.shape, contents


def assert_bit_identical(original, folded, all_feeds):
    original_session, folded_session = create_session(original), create_session(folded)
    for feeds in all_feeds:
        for info, expected, actual in zip(
            original_session.get_outputs(),
            original_session.run(None, feeds),
            folded_session.run(None, feeds),
            strict=True,
        ):
            assert get_bits(expected) == get_bits(actual), (
                f"{folded}: output {info.name}: expected {expected!r}, got {actual!r}"
            )


def walk_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from walk_nodes(attribute.g)


def count_operators(model):
    bodies = [model.graph, *model.functions]
    return Counter(node.op_type for body in bodies for node in walk_nodes(body))


def get_interface(model):
    """Returns the inputs, outputs, versions and metadata of `model`, which a fold must preserve."""
    initializer_names = (
        {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else ()
    )
    inputs = [info for info in model.graph.input if info.name not in initializer_names]
    metadata = (model.producer_name, model.doc_string, list(model.metadata_props))
    return inputs, list(model.graph.output), model.ir_version, list(model.opset_import), metadata


def load_fold_result(path):
    """Returns the original model, the folded model and the report of `path`.

    Asserts that the folded model is valid and has the original's interface.
    """
    folded_path = Path(path).with_suffix(".folded")
    original_model, folded_model = (
        onnx.load(file, format="protobuf") for file in (path, folded_path)
    )
    onnx.checker.check_model(folded_model, full_check=True)
    assert get_interface(original_model) == get_interface(folded_model), (
        f"{folded_path}: the interface changed"
    )
    return original_model, folded_model, json.loads(Path(path).with_suffix(".json").read_text())


def make_random_feeds(model, dims, seed=0):
    """Returns random inputs with the symbolic dimensions in `dims`. Integer elements are 0 or 1."""
    rng, feeds = np.random.default_rng(seed), {}
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        if info.name not in initializer_names:
            tensor = info.type.tensor_type
            shape = [dims[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
            feeds[info.name] = np.asarray(values).astype(dtype)
    return feeds


def run_checks(checks):
    """Runs each `(name, function)` pair in `checks`, then reports all failures in one assertion."""
    failures = []
    for name, check in checks:
        try:
            check()
        except Exception as error:
            failures.append(f"{name}: {type(error).__name__}: {str(error)[:400]}")
    assert not failures, f"{len(failures)} failed:\n" + "\n".join(failures[:40])
