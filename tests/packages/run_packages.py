"""Runs third-party packages on onnxruntime and on dlferry, and prints their outputs' digests.

The argument is a directory with MiniLM. Each side runs in a forked child, so that PyTorch and
transformers are imported only once.
"""

import hashlib
import json
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import torch
import transformers.modeling_utils

MODEL_DIRECTORY = sys.argv[1]
SENTENCES = ["The ferry leaves at noon.", "Tensors cross the river without a single copy."]


def run_fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source, model_file = ModelSource(hf="Xenova/all-MiniLM-L6-v2"), "onnx/model_quantized.onnx"
    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, source, 384, model_file)
    model = TextEmbedding("minilm", specific_model_path=MODEL_DIRECTORY, cache_dir=".")
    return list(model.embed(SENTENCES))


def run_magika():
    from magika import Magika

    results = Magika().identify_paths([Path(__file__), Path(MODEL_DIRECTORY, "config.json")])
    assert [result.output.label for result in results] == ["python", "json"]
    return [[result.score for result in results]]


def run_rapidocr():
    import cv2
    from rapidocr import RapidOCR

    image = np.full((96, 320, 3), 255, np.uint8)
    cv2.putText(image, "Ferry 42", (20, 60), cv2.FONT_HERSHEY_SIMPLEX, 1.5, (0, 0, 0), 3)
    # By default the detector would enlarge the image to a height of 736.
    result = RapidOCR(params={"Det.limit_side_len": 96})(image)
    assert result.txts == ("Ferry 42",), result.txts
    return [result.boxes, result.scores]


def run_silero_vad():
    from silero_vad import load_silero_vad

    seconds = torch.arange(16_000) / 16_000
    audio = torch.sin(900 * seconds**2 + 800 * seconds) * torch.sin(20 * seconds)
    return [load_silero_vad(onnx=True).audio_forward(audio, 16_000)]


def run_optimum():
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL_DIRECTORY)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    model = ORTModelForFeatureExtraction.from_pretrained(
        MODEL_DIRECTORY, subfolder="onnx", file_name="model_quantized.onnx"
    )
    outputs = []
    for model.use_io_binding in (False, True):
        outputs.append(model(**inputs).last_hidden_state)
    return outputs


def compute_digests(uses_dlferry):
    if uses_dlferry:
        import dlferry.onnxruntime

        dlferry.onnxruntime.install()
    digests = {}
    for run_package in (run_fastembed, run_magika, run_rapidocr, run_silero_vad, run_optimum):
        arrays = [np.asarray(output) for output in run_package()]
        assert all(np.isfinite(array).all() and array.any() for array in arrays)
        digests[run_package.__name__] = [
            f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
            for array in arrays
        ]
    native_modules = [getattr(module, "__file__", None) or "" for module in [*sys.modules.values()]]
    has_extension = any("onnxruntime_pybind11_state.cp" in path for path in native_modules)
    assert has_extension != uses_dlferry
    return digests


with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(pool.map(compute_digests, [False, True], chunksize=1)))
