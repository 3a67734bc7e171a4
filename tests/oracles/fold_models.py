"""Provides published models, and a generated model whose weights exceed a fold's memory limit."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from artifacts import get_or_create
from fold_verify import assert_bit_identical, count_operators, load_fold_result
from onnx import TensorProto, helper, numpy_helper

VOICES = "rhasspy/piper-voices", "en/en_US/{0}/medium/en_US-{0}-medium.onnx"
PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": (VOICES[0], VOICES[1].format("ljspeech")),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def make_feeds(name, batch, length):
    rng = np.random.default_rng(length)
    ids = rng.integers(1, 100, (batch, length))
    if name.startswith("minilm"):
        return {"input_ids": ids, "attention_mask": ids // 50, "token_type_ids": ids % 2}
    if name.startswith("piper"):
        # Noise scales of 0 make the output deterministic.
        scales = np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": np.full(batch, length), "scales": scales}
    style = rng.normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": ids[:1], "style": style, "speed": np.array([2], np.float32)}


def link_published_model(directory, name):
    from huggingface_hub import hf_hub_download

    Path(directory, f"{name}.onnx").symlink_to(hf_hub_download(*PUBLISHED[name]))


def get_silero_vad_path():
    """Returns the path of the Silero VAD model, which is installed from the silero-vad wheel."""

    def install_wheel(directory):
        options = ["--quiet", "--no-deps", "--upgrade", "--target", directory]
        command = [sys.executable, "-m", "pip", "install", *options, "silero-vad==6.2.0"]
        subprocess.run(command, check=True)

    return get_or_create("silero-vad", install_wheel) / "silero_vad/data/silero_vad.onnx"


def verify_published_model(directory, name):
    """Checks the folded model `name`, and prints its node count without Constant nodes."""
    path = Path(directory, f"{name}.onnx")
    operator_counts = count_operators(load_fold_result(path)[1])
    assert_bit_identical(
        path, path.with_suffix(".folded"), [make_feeds(name, 1, 3), make_feeds(name, 2, 6)]
    )
    print(operator_counts.total() - operator_counts["Constant"])


def make_large_weight(layer, side):
    values = np.arange(side * side, dtype=np.int32).reshape(side, side)
    values %= 2039 - layer
    return values.astype(np.float16 if layer % 3 == 2 else np.float32)


def write_large_model(path, layers, side=4096):
    """Writes a chain of MatMuls with transposed external weights. Every third also has a Cast."""
    nodes, weights, x, side = [], [], "x", int(side)
    with open(f"{path}.data", "wb") as data:
        for layer in range(int(layers)):
            weight, name = make_large_weight(layer, side), f"w{layer}"
            dtype = helper.np_dtype_to_tensor_dtype(weight.dtype)
            tensor = TensorProto(name=name, data_type=dtype, dims=weight.shape, data_location=1)
            external_data = {
                "location": Path(data.name).name,
                "offset": data.tell(),
                "length": weight.nbytes,
            }
            for key, value in external_data.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(weight.data)
            weights.append(tensor)
            nodes.append(helper.make_node("Transpose", [name], [name := f"t{layer}"]))
            if dtype == TensorProto.FLOAT16:
                nodes.append(helper.make_node("Cast", [name], [name := f"c{layer}"], to=1))
            nodes.append(helper.make_node("MatMul", [x, name], [x := f"y{layer}"]))
    value_infos = [[helper.make_tensor_value_info(name, 1, [1, side])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "big", *value_infos, weights)
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path
    )


def verify_large_model(path, layers, side=4096):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    assert count_operators(model) == {"MatMul": int(layers)}
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    assert len(weights) == int(layers)
    for layer, node in enumerate(model.graph.node):
        tensor = TensorProto.FromString(weights[node.input[1]].SerializeToString())
        assert tensor.data_location == TensorProto.EXTERNAL
        actual = numpy_helper.to_array(tensor, base_dir=str(Path(path).parent))
        assert actual.dtype == np.float32
        assert np.array_equal(actual, make_large_weight(layer, int(side)).T), layer


def print_fold_peak_mib(program, runtime, source, target):
    """Runs `dlferry fold` and prints its peak resident memory in MiB."""
    command = [program, "fold", source, target, "--max-growth", "unlimited"]
    environment = os.environ | {"ORT_DYLIB_PATH": runtime}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
