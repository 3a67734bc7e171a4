"""The contents of the files that each release wrote. The files are never regenerated.

Commit cf11b69 wrote `format-1`, and 85d2d68 wrote `format-2`. To add the directory of a later
release, install that release and run `python contents.py DIRECTORY`.
"""

import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import dlferry
import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WEIGHTS = {
    # `w` is large enough for a save to align it and to move it to a data file.
    "w": (np.arange(300, dtype=np.float32) - 7).reshape(3, 100),
    "steps": np.arange(-80, 80, dtype=np.int64) * 2**33,
    "half": np.array([0.5, -np.inf, 65504], np.float16),
    "mask": np.array([[True, False, True]]),
    "empty": np.zeros((0, 2), np.uint8),
}
PICKLED = WEIGHTS | {
    "bfloat16": np.array([1.5, -3], ml_dtypes.bfloat16),
    "int4": np.array([-8, 7, 1], ml_dtypes.int4),
    "complex": np.array(1 - 2j, np.complex64),
    "strings": np.array([["a", ""], ["größe", "b c"]], object),
}
MODELS = {
    "aligned.onnx": None,
    "external.onnx": "external.onnx.data",
    "saved-twice.onnx": "saved-twice.onnx.1.data",
}
ARCHIVES = ["weights.npz", "weights.safetensors"]
SINGLE_TENSOR_FILES = {"w.pb": "w", "w.npy": "w", "int4.pb": "int4", "strings.npy": "strings"}
PROTOCOLS = [2, 4, 5]

# The constants below describe files that exist only in format-2 and later.
METADATA = {"format": "pt", "größe": 'a "quoted"\nvalue', "empty": ""}
# The leading slash of the first name makes the .npz writer percent-encode both names.
ESCAPED_WEIGHTS = {"/encoder/w": WEIGHTS["w"], "100%25": WEIGHTS["half"]}
# If no name needs escaping, the .npz writer stores a percent sign verbatim.
VERBATIM_WEIGHTS = {"100%25": WEIGHTS["half"]}
# Maps each file name to its tensors and metadata.
CHECKPOINTS = {
    "metadata.safetensors": (WEIGHTS, METADATA),
    "plain.safetensors.index.json": (WEIGHTS, {}),
    "model.safetensors.index.json": (WEIGHTS, METADATA),
    "model.safetensors.index.fp16.json": (WEIGHTS, METADATA),
    "verbatim.npz": (VERBATIM_WEIGHTS, {}),
    "verbatim-metadata.npz": (VERBATIM_WEIGHTS, METADATA),
    "escaped.npz": (ESCAPED_WEIGHTS, {}),
    "escaped-metadata.npz": (ESCAPED_WEIGHTS, METADATA),
}
# Maps each file that `dlferry convert` wrote with `METADATA` to its tensors.
CONVERTED = {"metadata.onnx": WEIGHTS, "metadata.pb": {"w": WEIGHTS["w"]}}


def make_model():
    """Returns a model that computes `y = x @ w` and leaves the other `WEIGHTS` unused."""
    x = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3])]
    y = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 100])]
    weights = [numpy_helper.from_array(array, name) for name, array in WEIGHTS.items()]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", x, y, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def write_files(directory):
    directory.mkdir()
    with tempfile.TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory, "source.onnx")
        onnx.save(make_model(), source)

        def run_convert(name, *flags):
            arguments = ["convert", source, directory / name, *flags]
            subprocess.run([sys.executable, "-m", "dlferry", *arguments], check=True)

        for name in ["aligned.onnx", *ARCHIVES]:
            run_convert(name)
        for name in ["external.onnx", "saved-twice.onnx"]:
            run_convert(name, "--external-data", "always")
        # While backup.onnx references the data file, a second save must use a numbered data file.
        backup = shutil.copy(directory / "saved-twice.onnx", directory / "backup.onnx")
        run_convert("saved-twice.onnx", "--external-data", "always")
        backup.unlink()
        (directory / "saved-twice.onnx.data").unlink()
        flags = [f"--metadata={key}={value}" for key, value in METADATA.items()]
        run_convert("metadata.onnx", *flags)
        run_convert("metadata.pb", "--tensor", "w", *flags)
    for name, (weights, metadata) in CHECKPOINTS.items():
        shard_size = "1300B" if name.endswith(".json") else None
        dlferry.save_weights(weights, directory / name, metadata=metadata, shard_size=shard_size)
    for file, name in SINGLE_TENSOR_FILES.items():
        dlferry.save_tensor(PICKLED[name], directory / file)
    tensors = {name: dlferry.as_tensor(array) for name, array in PICKLED.items()}
    for protocol in PROTOCOLS:
        (directory / f"protocol-{protocol}.pickle").write_bytes(pickle.dumps(tensors, protocol))
    buffers = []
    frame = pickle.dumps(tensors["w"], 5, buffer_callback=buffers.append)
    (directory / "out-of-band.pickle").write_bytes(frame)
    (directory / "out-of-band.buffer").write_bytes(buffers[0].raw())


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
