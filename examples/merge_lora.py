"""Merges a LoRA adapter into a model of any size, one weight at a time.

    python merge_lora.py model.onnx adapter.safetensors merged.onnx

For a weight NAME, the adapter has NAME.lora_A and NAME.lora_B, whose product `B @ A` has its shape.
"""

import argparse
import functools
from typing import Any

import dlferry
import numpy as np
from numpy.typing import ArrayLike, NDArray


def merge_weight(weight: ArrayLike, *, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    old = np.asarray(weight)
    total: NDArray[Any] = b @ a
    total += old
    return total.astype(old.dtype, copy=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "adapter", "output":
        parser.add_argument(name)
    parser.add_argument("--scale", type=float, default=1.0, help="the adapter's alpha / rank")
    arguments = parser.parse_args()

    model, adapter = dlferry.Model(arguments.model), dlferry.load_weights(arguments.adapter)
    names = [key.removesuffix(".lora_A") for key in adapter if key.endswith(".lora_A")]
    if not names:
        parser.error("the adapter has no tensor named NAME.lora_A")
    for name in names:
        if name not in model.weights:
            parser.error(f"the model has no weight {name}")
        a, b = (np.asarray(adapter[f"{name}.lora_{factor}"], np.float32) for factor in "AB")
        # `save` calls this function when it writes the weight, and then frees the result.
        model.weights[name] = functools.partial(merge_weight, a=a, b=b * arguments.scale)
    model.metadata["lora_scale"] = str(arguments.scale)
    model.save(arguments.output)


if __name__ == "__main__":
    main()
