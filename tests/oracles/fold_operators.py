"""Converts ONNX's operator test cases into constant folding tests."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from artifacts import load_operator_cases
from fold_verify import run_checks
from onnx import TensorProto, helper, numpy_helper


def to_tensor_proto(value, name):
    if isinstance(value, np.ndarray | np.generic):
        value = numpy_helper.from_array(np.asarray(value))
    if not isinstance(value, TensorProto):
        return None
    tensor = TensorProto()
    tensor.CopyFrom(value)
    tensor.name = name
    return tensor


def copy_model(model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.ir_version = min(max(model.ir_version, 4), 14)
    return model


def replace_outputs_with_shapes(model, shapes, split):
    """Replaces each output by its shape, or by one output per dimension if `split` is true."""
    graph, expected = model.graph, {}
    for output, shape in zip(graph.output, shapes, strict=True):
        name = f"shape of {output.name}"
        graph.node.append(helper.make_node("Shape", [output.name], [name]))
        if not split:
            expected[name] = shape
        for axis, size in enumerate(shape if split else []):
            index = f"{name} at {axis}"
            graph.initializer.append(numpy_helper.from_array(np.array(axis, np.int64), index))
            graph.node.append(helper.make_node("Gather", [name, index], [f"{name}[{axis}]"]))
            expected[f"{name}[{axis}]"] = size
    del graph.output[:]
    graph.output.extend(helper.make_tensor_value_info(n, TensorProto.INT64, None) for n in expected)
    model.doc_string = json.dumps(expected)
    return model


def make_inputs_dynamic(model, tensors):
    """Makes small int64 inputs constant, and the first and last dimension of the others dynamic."""
    for info, tensor in list(zip(model.graph.input, tensors, strict=True)):
        if tensor and tensor.data_type == TensorProto.INT64 and np.prod(tensor.dims) <= 8:
            model.graph.initializer.append(tensor)
            model.graph.input.remove(info)
        elif tensor and info.type.tensor_type.shape.dim:
            dims = info.type.tensor_type.shape.dim
            dims[0].dim_param = dims[-1].dim_param = "any"
    return model


def write_cases(directory):
    """Writes each operator case to up to three subdirectories of `directory`.

    In `defaults`, each input has its test value as an initializer. In `static` and `dynamic`, the
    model returns the shapes of its original outputs.
    """
    for kind in ("defaults", "static", "dynamic"):
        Path(directory, kind).mkdir()
    for case in load_operator_cases():
        inputs, outputs = case.data_sets[0]
        pairs = zip(inputs, case.model.graph.input, strict=True)
        tensors = [to_tensor_proto(value, info.name) for value, info in pairs]
        results = [to_tensor_proto(value, "") for value in outputs]
        models = {}
        if all(tensors):
            models["defaults"] = copy_model(case.model)
            models["defaults"].graph.initializer.extend(tensors)
        imports_default_domain = any(opset.domain == "" for opset in case.model.opset_import)
        if all(results) and imports_default_domain:
            shapes = [list(result.dims) for result in results]
            models["static"] = replace_outputs_with_shapes(
                copy_model(case.model), shapes, split=False
            )
            if any(shapes):
                dynamic = make_inputs_dynamic(copy_model(case.model), tensors)
                models["dynamic"] = replace_outputs_with_shapes(dynamic, shapes, split=True)
        for kind, model in models.items():
            onnx.save(model, Path(directory, kind, f"{case.name}.onnx"))


def count_folded_outputs(directory):
    """Checks the folded shapes, and returns each case's counts of folded and total outputs."""
    counts = {}

    def check_model(path):
        model = onnx.load(path, format="protobuf")
        expected = json.loads(model.doc_string)
        folded = {t.name: t for t in model.graph.initializer if t.name in expected}
        for name, tensor in folded.items():
            actual = numpy_helper.to_array(tensor).tolist()
            assert actual == expected[name], f"{name}: expected {expected[name]}, got {actual}"
        counts[path.stem] = len(folded), len(expected)

    run_checks((path.stem, partial(check_model, path)) for path in Path(directory).glob("*.folded"))
    return counts


def list_static_results(directory):
    for name, (folded, shapes) in count_folded_outputs(directory).items():
        if folded < shapes:
            print(f"{name}: static, {folded} of {shapes} shapes known")


def list_dynamic_results(directory):
    """Prints the folded dimension count per case name prefix, which is usually the operator."""
    totals = Counter()
    for name, (folded, _) in count_folded_outputs(directory).items():
        totals[name.split("_")[1]] += folded
    for prefix, total in (+totals).items():
        print(f"test_{prefix}*: dynamic, {total} sizes known")


def check_folded_models(directory):
    paths = Path(directory).glob("*.folded")
    check_model = partial(onnx.checker.check_model, full_check=True)
    run_checks((path.stem, partial(check_model, path.read_bytes())) for path in paths)
