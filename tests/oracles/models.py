"""Writes and checks models with onnx and onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def load_array(path):
    return numpy_helper.to_array(onnx.load_tensor(path), base_dir=str(Path(path).parent))


def check_example(directory):
    onnx.checker.check_model(f"{directory}/model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
    [y] = session.run(None, {"x": load_array(f"{directory}/input_0.pb")})
    np.testing.assert_array_equal(y, load_array(f"{directory}/output_0.pb"), strict=True)


def write_minilm_test_data(directory):
    """Writes MiniLM's inputs and onnxruntime's output to `directory`. Prints the model path."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 128))
    feeds = {"input_ids": ids, "attention_mask": ids > 2000, "token_type_ids": ids % 2}
    feeds = {name: array.astype(np.int64) for name, array in feeds.items()}
    for name, array in feeds.items():
        onnx.save_tensor(numpy_helper.from_array(array, name), f"{directory}/{name}.pb")
    [output] = onnxruntime.InferenceSession(path).run(None, feeds)
    output.astype("<f4").tofile(f"{directory}/expected.bin")
    print(path)


def assert_same_bytes(tensor_file, raw_file):
    assert load_array(tensor_file).tobytes() == Path(raw_file).read_bytes()


def print_simple_model_directories():
    """Prints the directory of each of onnx's simple test models that onnxruntime can load."""
    for directory in sorted((Path(onnx.__file__).parent / "backend/test/data/simple").iterdir()):
        try:
            onnxruntime.InferenceSession(directory / "model.onnx")
        except Exception:
            continue
        print(directory)


def write_model_with_nested_tensors(path):
    """Writes a model with large tensors in initializers, a Constant, subgraphs and a function."""
    rng = np.random.default_rng(0)

    def make_weight(name):
        return numpy_helper.from_array(rng.standard_normal(300).astype(np.float32), name)

    def make_value_info(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [300])

    def make_branch(name):
        node = helper.make_node("Identity", [name], [f"{name}_out"])
        return helper.make_graph(
            [node], name, [], [make_value_info(f"{name}_out")], [make_weight(name)]
        )

    typed = helper.make_tensor("typed", TensorProto.FLOAT, [300], rng.standard_normal(300))
    typed.doc_string = "kept"
    typed.metadata_props.add(key="unit", value="metres")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    body = [helper.make_node("Constant", [], ["inner"], value=make_weight(""))]
    function = helper.make_function("local", "Make", [], ["inner"], body, opsets[:1])
    nodes = [
        helper.make_node("Constant", [], ["c"], value=make_weight("")),
        helper.make_node(
            "If", ["go"], ["b"], then_branch=make_branch("yes"), else_branch=make_branch("no")
        ),
        helper.make_node("Make", [], ["f"], domain="local"),
        helper.make_node("Sum", ["w", "typed", "c", "b", "f"], ["y"]),
    ]
    condition = numpy_helper.from_array(np.array(True), "go")
    graph = helper.make_graph(
        nodes, "rich", [], [make_value_info("y")], [make_weight("w"), typed, condition]
    )
    model = helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=10)
    helper.set_model_props(model, {"author": "nobody"})
    onnx.save(model, path)


def write_model_with_metadata(path):
    """Writes a model with every kind of metadata."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    model = helper.make_model(
        helper.make_graph([], "main", [x], [x], doc_string="of the graph"),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21)],
        producer_name="maker",
        domain="org.example",
        model_version=7,
        doc_string="of the model",
    )
    helper.set_model_props(model, {"größe": "XL", "empty": ""})
    onnx.save(model, path)


def assert_same_output(original, *paths):
    def run_model(path):
        onnx.checker.check_model(path)
        return onnxruntime.InferenceSession(path).run(None, {})[0].tobytes()

    assert paths
    assert all(run_model(other) == run_model(original) for other in paths)


def assert_same_message(original, *paths):
    assert paths
    assert all(onnx.load(other) == onnx.load(original) for other in paths)


def save_with_external_data(source, target):
    onnx.save(onnx.load(source), target, save_as_external_data=True, location="weights.bin")


def print_runtime_directory():
    print(Path(onnxruntime.__file__).parent)
