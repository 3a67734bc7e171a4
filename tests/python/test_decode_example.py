"""Tests examples/decode against onnxruntime and transformers."""

import json
import subprocess
import sys

import build_model
import decode
import numpy as np
import onnxruntime
import pytest
import torch
import transformers

QUESTION = "Name three rivers."
TOKEN_COUNT = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("decode") / "model.onnx"
    subprocess.run([sys.executable, build_model.__file__, path, "--max-length", "64"], check=True)
    return path


def run_decode(model, *flags):
    command = [
        sys.executable,
        decode.__file__,
        model,
        QUESTION,
        "--tokens",
        str(TOKEN_COUNT),
        *flags,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def generate_with_onnxruntime(model, prompt):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options)
    caches = {
        value_info.name: np.zeros(value_info.shape, np.float32)
        for value_info in session.get_inputs()[2:]
    }
    tokens, position = list(prompt), 0
    for _ in range(TOKEN_COUNT):
        feed = {"tokens": [tokens[position:]], "position": [position]}
        logits, *presents = session.run(None, feed | caches)
        caches, position = dict(zip(caches, presents, strict=True)), len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens


@pytest.mark.large
def test_decode_example_generates_same_tokens_as_onnxruntime(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(build_model.REPOSITORY)
    prompt = tokenizer.encode(decode.CHAT.format(QUESTION))
    expected = generate_with_onnxruntime(model, prompt)
    original = transformers.AutoModelForCausalLM.from_pretrained(
        build_model.REPOSITORY, dtype=torch.float32
    )
    assert original.generate(torch.tensor([prompt]), max_new_tokens=TOKEN_COUNT).tolist() == [
        expected
    ]
    text = tokenizer.decode(expected[len(prompt) :])

    cache, profile = model.with_name("cache"), model.with_name("profile.json")
    cold = run_decode(model, "--cache", cache, "--providers", "cuda", "cpu")
    assert cold.stdout == f"{text}\n" and "skipped" in cold.stderr
    # ONNX Runtime logs a warning whenever TensorScatter has to copy the key-value cache.
    warm = run_decode(model, "--cache", cache, "--profile", profile, "--log", "warning")
    assert warm.stdout == cold.stdout and "arning" not in warm.stderr
    events = json.loads(profile.read_text())
    assert sum(event["name"] == "model_run" for event in events) == TOKEN_COUNT
    assert run_decode(model, "--cache", cache, "--seconds", "0").stdout == "[timed out]\n"
