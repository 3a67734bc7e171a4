"""Benchmarks of editing every weight of a large model, timed as whole processes."""

import sys
from collections.abc import Iterator
from pathlib import Path

import fold_models
import numpy as np
import onnx
import safetensors.numpy
from fold_rows import make_copy_command, measure_commands
from timing import DLFERRY, Row

EXAMPLE = Path(__file__).parents[2] / "examples/merge_lora.py"
LAYERS, SIDE, RANK = 48, 4096, 8


def measure_editing(directory: Path) -> Iterator[Row]:
    source, adapter = directory / "big.onnx", directory / "adapter.safetensors"
    target, rng = directory / "out/merged.onnx", np.random.default_rng(0)
    fold_models.write_large_model(source, LAYERS, SIDE)
    factors = {
        f"w{layer}.lora_{factor}": rng.standard_normal(shape, np.float32)
        for layer in range(LAYERS)
        for factor, shape in [("A", (RANK, SIDE)), ("B", (SIDE, RANK))]
    }
    safetensors.numpy.save_file(factors, adapter)

    def check_output(name: str) -> None:
        if name == "cp":
            return
        weights = onnx.load(target, load_external_data=False).graph.initializer
        assert len(weights) == LAYERS
        for layer in range(LAYERS):
            old = fold_models.make_large_weight(layer, SIDE)
            expected = old + factors[f"w{layer}.lora_B"] @ factors[f"w{layer}.lora_A"]
            message = onnx.TensorProto.FromString(weights[layer].SerializeToString())
            actual = onnx.numpy_helper.to_array(message, base_dir=str(target.parent))
            # The rounding of a matrix product depends on the thread count.
            is_close = np.allclose(actual, expected, rtol=np.finfo(old.dtype).eps, atol=1e-5)
            assert is_close and actual.dtype == old.dtype, (name, layer)

    peer = Path(__file__).with_name("edit_peer.py")
    commands = {
        DLFERRY: [sys.executable, EXAMPLE, source, adapter, target],
        "onnx-ir": [sys.executable, peer, source, adapter, target],
    }
    # NumPy's BLAS spins one thread per core, which starves the writer thread.
    single_thread_commands = {
        name: ["env", "OPENBLAS_NUM_THREADS=1", *command] for name, command in commands.items()
    }
    commands["cp"] = make_copy_command(f"{source}.data", target)
    dlferry_cost, peer_cost, copy_cost = measure_commands(
        commands, target.parent, 7, check_output
    ).values()
    work = "merge a LoRA adapter into big, 2.5 GiB"
    yield Row(work, dlferry_cost.seconds, "onnx-ir", peer_cost.seconds)
    yield Row(work, dlferry_cost.seconds, "`cp`", copy_cost.seconds)
    first, second = measure_commands(
        single_thread_commands, target.parent, 7, check_output
    ).values()
    yield Row("the same, with one thread for NumPy", first.seconds, "onnx-ir", second.seconds)
    yield Row("merge: peak memory", dlferry_cost.peak, "onnx-ir", peer_cost.peak, "B")
