"""Writes the seed corpus of each fuzz target: `fuzz_seeds.py DIRECTORY`."""

import json
import sys
from itertools import product
from pathlib import Path

import fold_cases
import fold_operators
import fold_random
import models
import numpy as np
import tensors
import torch
from safetensors.numpy import save_file


def write_corpus(directory):
    targets = ["tensor", "model", "npy", "pytorch", "index", "dlpack", "fold"]
    corpus = {name: Path(directory, name) for name in targets}
    for path in corpus.values():
        path.mkdir(parents=True, exist_ok=True)
    tensors.write_tensors(corpus["tensor"])
    tensors.write_containers(corpus["tensor"])
    models.write_model_with_nested_tensors(corpus["model"] / "rich.onnx")
    fold_cases.write_cases(corpus["model"])
    for write_models in [
        fold_cases.write_cases,
        fold_operators.write_cases,
        lambda output_directory: fold_random.write_models(output_directory, 20),
    ]:
        write_models(corpus["fold"])
    for index, dtype in enumerate(["<f4", ">i8", "?", "<c8", "U3", "S2", "f2"]):
        array, stem = np.ones((2, 3), dtype, order="CF"[index % 2]), corpus["npy"] / str(index)
        np.save(stem, array)
        (np.savez_compressed if index % 2 else np.savez)(stem, a=array, b=array[0, 0])
    save_file({"a": np.ones((2, 3), "f4"), "b": np.ones(1, "i1")}, corpus["npy"] / "0.safetensors")
    (corpus["npy"] / "index").write_text('{"metadata": {"a": "b"}, "weight_map": {"a": "../c"}}')
    matrix = torch.ones(2, 3, dtype=torch.complex64)
    pairs = torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    state = {"views": [matrix.conj().T, matrix[1], pairs.T], "plain": (1.5, 2**70, {1}, b"a", None)}
    for protocol in [1, 2, 5]:
        checkpoint = state | {"model": torch.nn.Linear(2, 1).state_dict(keep_vars=True)}
        torch.save(checkpoint, corpus["pytorch"] / f"{protocol}.pt", pickle_protocol=protocol)
    shards = ["one.safetensors", "./sub/two.safetensors", "sub\\two.safetensors", "../secret"]
    for number, (shard, encoding) in enumerate(product(shards, ["utf-8", "utf-8-sig", "utf-16"])):
        weight_map = {"a": "one.safetensors", "c": shard}
        text = json.dumps({"metadata": {"total_size": 8, "format": "pt"}, "weight_map": weight_map})
        (corpus["index"] / str(number)).write_text(text, encoding)
    for index, (code, bits) in enumerate([(0, 4), (1, 8), (2, 32), (5, 128), (15, 6), (17, 4)]):
        axes = [1, 0, 0, 0, 0, 5, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 20, 0, 0, 0, 0, 5]
        (corpus["dlpack"] / str(index)).write_bytes(bytes([code, bits, 1, 1, 0, *[0] * 6, *axes]))
    for path in Path(directory).glob("*/*"):
        if path.is_file() and path.stat().st_size > 8192:
            path.unlink()


if __name__ == "__main__":
    write_corpus(sys.argv[1])
