"""Builds small models to edit, and checks saved models with onnx and onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

SIDE = 32
X = {"x": np.linspace(-1, 1, SIDE, dtype=np.float32)[None]}


def make_matrix(seed, side=SIDE):
    return np.random.default_rng(seed).standard_normal((side, side), np.float32)


def parse_model(text, ir_version=10, opset=21, **weights):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def make_layered_model(**weights):
    """Returns a model that computes `x @ a @ b + bias`, with value_info and metadata."""
    text = """layers (float[N, 32] x) => (float[N, ?] y) {
        [first] h = MatMul(x, a)
        [second] p = MatMul(h, b)
        [third] y = Add(p, bias)
    }"""
    weights = {"a": make_matrix(0), "b": make_matrix(1), "bias": np.ones(1, np.float32)} | weights
    model = onnx.shape_inference.infer_shapes(parse_model(text, **weights))
    model.graph.output[0].type.tensor_type.shape.dim[1].Clear()
    onnx.helper.set_model_props(model, {"licence": "MIT", "task": "none"})
    return model


def make_model_consuming(*names):
    """Returns the layered model plus one consumer node for each undefined value in `names`."""
    model = make_layered_model()
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Sink", [name], [f"{name}_"], domain="local"))
    return model


def make_model_with_nested_weights(factor=1):
    """Returns a model with weights in a Constant, both branches, a function and a sparse tensor."""
    model = parse_model(
        """everywhere (float[N, 32] x, bool go) => (float[N, 32] y) {
            held = Constant <value = float {0}> ()
            h = MatMul(x, held)
            picked = If(go) <
                then_branch = yes () => (float[N, 32] t) { t = MatMul(h, w) },
                else_branch = no () => (float[N, 32] e) { e = MatMul(h, w) }>
            called = local.Project(picked)
            y = Add(called, few)
        }
        <domain: "local", opset_import: ["": 21]>
        Project (u) => (v) { own = Constant <value = float {0}> ()\n v = MatMul(u, own) }"""
    )

    def make_weight(seed, name=None):
        return numpy_helper.from_array(make_matrix(seed) * factor, name)

    model.graph.node[0].attribute[0].t.CopyFrom(make_weight(0))
    model.functions[0].node[0].attribute[0].t.CopyFrom(make_weight(1))
    for seed, branch in enumerate(model.graph.node[2].attribute, 2):
        branch.g.initializer.append(make_weight(seed, "w"))
    values = numpy_helper.from_array(np.array([3, 4], np.float32) * factor, "few")
    indices = numpy_helper.from_array(np.array([1, 30]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [SIDE]))
    return model


def write_model(model, path, external=False):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    options = {"location": f"{path.name}.data", "convert_attribute": True}
    onnx.save(copy, path, save_as_external_data=external, **options)
    return path


def run_onnxruntime(model, feed=X):
    """Runs a ModelProto or a model file in onnxruntime without optimization, and returns lists."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return [y.tolist() for y in onnxruntime.InferenceSession(source, options).run(None, feed)]


def run_both_branches(model):
    return [run_onnxruntime(model, X | {"go": np.array(condition)}) for condition in (True, False)]


def load_initializers(path):
    """Validates the model at `path` with onnx's checker, and returns its initializers by name."""
    onnx.checker.check_model(path, full_check=True)
    return {
        tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer
    }


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())
