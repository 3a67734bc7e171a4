"""Exports PyTorch models to ONNX without optimization, and caches the files in target/.

An export's name is a key of `SOURCES`, such as `t5`. The suffix `_eager` selects the eager
attention implementation, and a final `_dynamo` selects the dynamo exporter. The prefix `tiny_`
selects the same architecture with one narrow layer and random weights, which exports in seconds
instead of minutes. The suffix `_fixed` exports fixed shapes with a batch size of 1.
"""

import warnings
from dataclasses import dataclass, field

import numpy as np
from artifacts import get_or_create

TOKENS = {"input_ids": ("batch", "length"), "attention_mask": ("batch", "length")}
TARGETS = {"decoder_input_ids": ("batch", "targets")}
NO_CACHE = {"use_cache": False}


@dataclass
class Source:
    repository: str
    auto_class: str
    inputs: dict
    arguments: dict = field(default_factory=dict)
    tiny_config: dict = field(default_factory=dict)


SOURCES = {
    "resnet50": Source(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        {"pixel_values": ("batch", 3, 224, 224)},
        tiny_config={"depths": [1, 1], "embedding_size": 4, "hidden_sizes": [8, 16]},
    ),
    "bert": Source(
        "google-bert/bert-base-uncased",
        "AutoModel",
        TOKENS,
        tiny_config={
            "num_hidden_layers": 1,
            "hidden_size": 24,
            "intermediate_size": 8,
            "vocab_size": 128,
        },
    ),
    "distilbert": Source(
        "distilbert/distilbert-base-uncased",
        "AutoModel",
        TOKENS,
        tiny_config={"n_layers": 1, "dim": 24, "hidden_dim": 8, "n_heads": 2, "vocab_size": 128},
    ),
    "distilgpt2": Source(
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        TOKENS,
        NO_CACHE,
        {"n_layer": 1, "n_embd": 24, "n_head": 2, "vocab_size": 128},
    ),
    "smollm2": Source(
        "HuggingFaceTB/SmolLM2-135M",
        "AutoModelForCausalLM",
        TOKENS,
        NO_CACHE,
        {"num_hidden_layers": 1, "hidden_size": 36, "intermediate_size": 8, "vocab_size": 128},
    ),
    "t5": Source(
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        TOKENS | TARGETS,
        NO_CACHE,
        {"num_layers": 1, "num_decoder_layers": 1, "d_model": 16, "d_ff": 8, "vocab_size": 128},
    ),
    "wav2vec2": Source(
        "facebook/wav2vec2-base-960h",
        "AutoModelForCTC",
        {"input_values": ("batch", "samples")},
        tiny_config={
            "num_hidden_layers": 1,
            "hidden_size": 48,
            "intermediate_size": 8,
            "conv_dim": [4] * 7,
        },
    ),
    "whisper": Source(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        {"input_features": ("batch", 80, 3000)} | TARGETS,
        NO_CACHE,
        {"encoder_layers": 1, "decoder_layers": 1, "d_model": 12},
    ),
}
SIZES = (
    {"batch": 2, "length": 5, "targets": 3, "samples": 4000},
    {"batch": 3, "length": 11, "targets": 7, "samples": 7777},
)


def get_source(name):
    name = name.removeprefix("tiny_").removesuffix("_fixed")
    return SOURCES[name.removesuffix("_dynamo").removesuffix("_eager")]


def make_feeds(name, sizes):
    def make_input(input_name, dims):
        shape = [sizes.get(dim, dim) for dim in dims]
        return np.ones(shape, np.int64 if input_name.endswith(("_ids", "_mask")) else np.float32)

    return {
        input_name: make_input(input_name, dims)
        for input_name, dims in get_source(name).inputs.items()
    }


def get_export_path(name):
    """Returns the path of the export `name`, which is not folded."""
    return get_or_create(f"{name}.onnx", lambda path: write_export(name, path))


def print_export_path(name):
    print(get_export_path(name))


def load_model(name):
    import torch
    import transformers

    source = get_source(name)
    auto_class, options = getattr(transformers, source.auto_class), {"dtype": torch.float32}
    if "_eager" in name:
        options["attn_implementation"] = "eager"
    if not name.startswith("tiny_"):
        return auto_class.from_pretrained(source.repository, **options)
    config = transformers.AutoConfig.from_pretrained(source.repository, **source.tiny_config)
    return auto_class.from_config(config, **options)


def write_export(name, path):
    import torch

    source, model = get_source(name), load_model(name)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *values):
            inputs = dict(zip(source.inputs, values, strict=True))
            return self.model(**inputs, **source.arguments)[0]

    axes = {
        input_name: {axis: dim for axis, dim in enumerate(dims) if isinstance(dim, str)}
        for input_name, dims in source.inputs.items()
    }
    sizes = SIZES[0]
    if name.endswith("_fixed"):
        sizes, options = sizes | {"batch": 1}, {"opset_version": 17}
    elif name.endswith("_dynamo"):
        shapes = (tuple(axes.values()),)
        options = {"dynamic_shapes": shapes, "optimize": False, "external_data": False}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            FirstOutput().eval(),
            tuple(map(torch.from_numpy, make_feeds(name, sizes).values())),
            str(path),
            input_names=list(source.inputs),
            output_names=["logits"],
            dynamo=name.endswith("_dynamo"),
            verbose=False,
            **options,
        )
