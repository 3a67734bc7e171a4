"""Benchmarks of shape inference from a file, excluding import time."""

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import dlferry
import exports
import fold_models
import onnx
import onnx_ir
import shape_checks
from onnx_shape_inference import infer_symbolic_shapes
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from run_rows import export_model
from timing import DLFERRY, Row, measure_medians

EXPORTS = {
    "distilgpt2": "distilgpt2",
    "distilgpt2 by dynamo": "distilgpt2_dynamo",
    "t5-small": "t5",
    "SmolLM2-135M": "smollm2",
    "wav2vec2": "wav2vec2",
    "Whisper by dynamo": "whisper_dynamo",
}
# Function names that may appear in a peer's symbolic dimensions, besides the input dimension names.
FUNCTIONS = {"min", "max", "Min", "Max", "floor", "ceiling", "Mod", "Abs", "sign"}
Shapes = dict[str, list[int | str | None] | None]


def get_proto_shapes(model: onnx.ModelProto) -> Shapes:
    def get_shape(info: onnx.ValueInfoProto) -> list[int | str | None] | None:
        tensor = info.type.tensor_type
        dims = tensor.shape.dim
        sizes = [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims]
        return sizes if tensor.HasField("shape") else None

    return {info.name: get_shape(info) for info in [*model.graph.value_info, *model.graph.output]}


def get_ir_shapes(model: onnx_ir.Model) -> Shapes:
    def get_shape(value: onnx_ir.Value) -> list[int | str | None] | None:
        if value.shape is None or not isinstance(value.type, onnx_ir.TensorType):
            return None
        return [size if isinstance(size, int) else size.value for size in value.shape]

    return {str(value.name): get_shape(value) for node in model.graph for value in node.outputs}


def make_implementations(
    path: Path,
) -> dict[str, tuple[Callable[[], object], Callable[..., Shapes]]]:
    """Returns each library's inference function, and a function that extracts its shapes."""
    return {
        DLFERRY: (
            lambda: dlferry.infer(path),
            lambda inferred: {n: v.shape for n, v in inferred.items()},
        ),
        "onnx": (
            lambda: onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True),
            get_proto_shapes,
        ),
        "onnxruntime's symbolic tool": (
            lambda: SymbolicShapeInference.infer_shapes(onnx.load(path), auto_merge=True),
            get_proto_shapes,
        ),
        "onnx-shape-inference": (lambda: infer_symbolic_shapes(onnx_ir.load(path)), get_ir_shapes),
    }


def count_complete_shapes(model: onnx.ModelProto, shapes: Shapes) -> int:
    """Counts the outputs whose dimensions are all constants or expressions of input dimensions."""
    dims = (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim)
    known = FUNCTIONS | {dim.dim_param for dim in dims}

    def is_resolved(size: int | str | None) -> bool:
        return size is not None and set(re.findall(r"[A-Za-z_]\w*", str(size))) <= known

    output_shapes = (shapes.get(name) for name in shape_checks.list_node_outputs(model))
    return sum(shape is not None and all(map(is_resolved, shape)) for shape in output_shapes)


def compare_inference(
    label: str, source: Path, all_feeds: list[dict], directory: Path
) -> Iterator[Row]:
    # An exporter's own annotations would be counted as the peers' work.
    model, path = onnx.load(source), directory / "bare.onnx"
    del model.graph.value_info[:]
    onnx.save(model, path)
    shape_checks.assert_inference_matches_runs(dlferry.infer(path), model, all_feeds)
    functions, counts = {}, {}
    for name, (work, get_shapes) in make_implementations(path).items():
        try:
            counts[name] = count_complete_shapes(model, get_shapes(work()))
            functions[name] = work
        except Exception as error:
            assert name != DLFERRY, error
            print(f"{name} fails on {label}: {type(error).__name__}")
    times = measure_medians(functions, rounds=3, calls=1, prepare=None)
    work = (
        f"infer {label} ({counts[DLFERRY]} of {len(shape_checks.list_node_outputs(model))} shapes)"
    )
    for name in sorted(functions.keys() - {DLFERRY}, key=lambda name: (-counts[name], times[name])):
        yield Row(work, times[DLFERRY], f"{name} ({counts[name]})", times[name])


def measure_inference(directory: Path) -> Iterator[Row]:
    logging.disable(logging.WARNING)
    fold_models.link_published_model(directory, "minilm")
    feeds = [fold_models.make_feeds("minilm", 1, 3), fold_models.make_feeds("minilm", 2, 6)]
    yield from compare_inference("minilm", directory / "minilm.onnx", feeds, directory)
    for label, name in EXPORTS.items():
        feeds = [exports.make_feeds(name, sizes) for sizes in exports.SIZES]
        yield from compare_inference(label, export_model(name), feeds, directory)
