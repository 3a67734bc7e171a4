"""Implements examples/merge_lora.py with only onnx-ir: `edit_peer.py MODEL ADAPTER OUT`."""

import functools
import sys
from pathlib import Path

import onnx_ir as ir
import safetensors.numpy
from numpy.typing import NDArray


def main(source: str, adapter_path: str, target: str) -> None:
    # Both implementations share the merge arithmetic.
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    from merge_lora import merge_weight

    def make_merged_tensor(old: ir.ExternalTensor, a: NDArray, b: NDArray) -> ir.Tensor:
        new = merge_weight(old.numpy(), a=a, b=b)
        old.release()
        return ir.Tensor(new)

    model, adapter = ir.load(source), safetensors.numpy.load_file(adapter_path)
    for name, value in model.graph.initializers.items():
        old, a, b = value.const_value, adapter[f"{name}.lora_A"], adapter[f"{name}.lora_B"]
        load_tensor = functools.partial(make_merged_tensor, old, a, b)
        value.const_value = ir.LazyTensor(load_tensor, old.dtype, old.shape, name=name)
    ir.save(model, target, external_data=f"{Path(target).name}.data")


if __name__ == "__main__":
    main(*sys.argv[1:])
