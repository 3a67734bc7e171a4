"""Writes a Llama-style model from the Hugging Face hub as an ONNX decoder with a fixed-size cache.

    python build_model.py model.onnx

Each run takes the new tokens and their first position, and returns the next token's logits.
TensorScatter nodes write each layer's keys and values into its cache, so a run can update the
cache in place.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import dlferry
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder:
    def __init__(self, repository: str, max_length: int) -> None:
        self.config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
        self.checkpoint = dlferry.load_weights(hf_hub_download(repository, "model.safetensors"))
        self.max_length = max_length
        self.head_size = self.config["hidden_size"] // self.config["num_attention_heads"]
        self.graph = helper.make_graph([], "decoder", [], [])

    def add_constant(self, values: ArrayLike) -> str:
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add_weight(self, name: str, transposed: bool = False) -> str:
        array = self.checkpoint[f"model.{name}.weight"].numpy().astype(np.float32)
        return self.add_constant(array.T if transposed else array)

    def add_node(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{op}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def add_linear(self, x: str, name: str) -> str:
        return self.add_node("MatMul", x, self.add_weight(name, transposed=True))

    def add_norm(self, x: str, name: str) -> str:
        epsilon = self.config["rms_norm_eps"]
        return self.add_node("RMSNormalization", x, self.add_weight(name), epsilon=epsilon)

    def add_cache(self, name: str, update: str) -> str:
        shape = [1, self.config["num_key_value_heads"], self.max_length, self.head_size]
        for value_infos, role in [(self.graph.input, "past"), (self.graph.output, "present")]:
            value_infos.append(
                helper.make_tensor_value_info(f"{role}.{name}", TensorProto.FLOAT, shape)
            )
        inputs = f"past.{name}", update, "position"
        return self.add_node("TensorScatter", *inputs, output=f"present.{name}")

    def add_attention(self, x: str, layer: int, rotation: list[str], length: str) -> str:
        def project_heads(projection: str) -> str:
            flat = self.add_linear(x, f"layers.{layer}.self_attn.{projection}_proj")
            split = self.add_node("Reshape", flat, self.add_constant([1, 0, -1, self.head_size]))
            return self.add_node("Transpose", split, perm=[0, 2, 1, 3])

        query = self.add_node("RotaryEmbedding", project_heads("q"), *rotation)
        keys = self.add_cache(
            f"{layer}.key", self.add_node("RotaryEmbedding", project_heads("k"), *rotation)
        )
        values = self.add_cache(f"{layer}.value", project_heads("v"))
        attended = self.add_node("Attention", query, keys, values, "", "", "", length, is_causal=1)
        merged = self.add_node("Transpose", attended, perm=[0, 2, 1, 3])
        flat = self.add_node("Reshape", merged, self.add_constant([1, 0, -1]))
        return self.add_linear(flat, f"layers.{layer}.self_attn.o_proj")

    def add_feed_forward(self, x: str, layer: int) -> str:
        gate, up = (
            self.add_linear(x, f"layers.{layer}.mlp.{part}_proj") for part in ["gate", "up"]
        )
        activated = self.add_node("Mul", gate, self.add_node("Sigmoid", gate))
        return self.add_linear(self.add_node("Mul", activated, up), f"layers.{layer}.mlp.down_proj")

    def add_rotation(self, length: str) -> list[str]:
        """Adds the inputs of RotaryEmbedding: the cosine and sine tables, and the positions."""
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        angles = np.outer(np.arange(self.max_length), self.config["rope_theta"] ** -exponents)
        tables = [self.add_constant(table(angles).astype(np.float32)) for table in [np.cos, np.sin]]
        bounds = self.add_node("Squeeze", "position"), self.add_node("Squeeze", length)
        positions = self.add_node("Range", *bounds, self.add_constant(1))
        return [*tables, self.add_node("Unsqueeze", positions, self.add_constant([0]))]

    def build_graph(self) -> onnx.GraphProto:
        make_value_info, vocabulary = helper.make_tensor_value_info, self.config["vocab_size"]
        self.graph.input.append(make_value_info("tokens", TensorProto.INT64, [1, "count"]))
        self.graph.input.append(make_value_info("position", TensorProto.INT64, [1]))
        self.graph.output.append(make_value_info("logits", TensorProto.FLOAT, [1, vocabulary]))
        length = self.add_node("Add", "position", self.add_node("Shape", "tokens", start=1))
        rotation, embeddings = self.add_rotation(length), self.add_weight("embed_tokens")
        x = self.add_node("Gather", embeddings, "tokens")
        for layer in range(self.config["num_hidden_layers"]):
            normed = self.add_norm(x, f"layers.{layer}.input_layernorm")
            x = self.add_node("Add", x, self.add_attention(normed, layer, rotation, length))
            normed = self.add_norm(x, f"layers.{layer}.post_attention_layernorm")
            x = self.add_node("Add", x, self.add_feed_forward(normed, layer))
        last = self.add_norm(self.add_node("Gather", x, self.add_constant(-1), axis=1), "norm")
        self.add_node("Gemm", last, embeddings, transB=1, output="logits")
        return self.graph


def write_model(path: str | Path, max_length: int = 1024) -> None:
    decoder = Decoder(REPOSITORY, max_length)
    opsets = [helper.make_opsetid("", 24)]
    model = helper.make_model(decoder.build_graph(), ir_version=11, opset_imports=opsets)
    end_token = str(decoder.config["eos_token_id"])
    helper.set_model_props(model, {"tokenizer": REPOSITORY, "end_token": end_token})
    onnx.save(model, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--max-length", type=int, default=1024, help="cache length in tokens")
    arguments = parser.parse_args()
    write_model(arguments.path, arguments.max_length)
