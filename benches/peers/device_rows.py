"""Benchmarks dlferry against its peers on an NVIDIA GPU, and prints a Markdown table.

The arguments select groups: checkpoint, copies, runs. All weights are random.
"""

import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import dlferry
import numpy as np
import onnx.parser
import safetensors.torch
import torch
import transformers
from report import format_table
from timing import Row, Work, compare_timings

Weights = dict[str, torch.Tensor]


def compare_on_device(
    label: str, dlferry_call: Work, peers: dict[str, Work], calls: int = 1
) -> Iterator[Row]:
    """Times each call until the device is idle. A single call's result is freed between rounds."""
    results: list[object] = []

    def synchronize_after(work: Work) -> Work:
        def run_and_synchronize() -> None:
            results[:] = [work()]
            torch.cuda.synchronize()

        return run_and_synchronize

    def free_results() -> None:
        results.clear()
        torch.cuda.empty_cache()

    peers = {name: synchronize_after(work) for name, work in peers.items()}
    return compare_timings(
        label, synchronize_after(dlferry_call), peers, rounds=5, calls=calls, prepare=free_results
    )


def make_checkpoints() -> Iterator[tuple[str, Weights]]:
    """Yields the tensors of two Llama models, with the sizes of TinyLlama and SmolLM2-135M."""
    for hidden, intermediate, layers, heads, key_heads in (
        (2048, 5632, 22, 32, 4),
        (576, 1536, 30, 9, 3),
    ):
        config = transformers.LlamaConfig(
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
        )
        with torch.device("cuda"):
            weights = transformers.LlamaForCausalLM(config).bfloat16().state_dict()
        mebibytes = sum(weight.nbytes for weight in weights.values()) >> 20
        yield f"{len(weights)} tensors, {mebibytes} MiB", weights


def load_checkpoint(path: Path) -> Weights:
    weights = dlferry.load_weights(path, device="cuda")
    return {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}


def load_with_prefetch(path: Path) -> Weights:
    with safetensors.safe_open(path, "pt") as file, file.prefetch(device="cuda:0") as loader:
        return dict(loader)


def load_with_fastsafetensors(path: Path) -> object:
    import fastsafetensors

    loader = fastsafetensors.SafeTensorsFileLoader(None, "cuda:0", nogds=True)
    loader.add_filenames({0: [str(path)]})
    buffers = loader.copy_files_to_device()
    weights = {name: buffers.get_tensor(name) for name in loader.get_keys()}
    return weights, buffers, loader


def measure_checkpoint(directory: Path, label: str, weights: Weights) -> Iterator[Row]:
    path = directory / "model.safetensors"

    def save_new_file(save: Callable[[Weights, Path], object]) -> None:
        path.unlink(missing_ok=True)
        save(weights, path)

    yield from compare_on_device(
        f"save from the device: {label}",
        lambda: save_new_file(dlferry.save_weights),
        {"safetensors": lambda: save_new_file(safetensors.torch.save_file)},
    )
    torch.testing.assert_close(load_checkpoint(path), dict(weights), rtol=0, atol=0)
    loaders: dict[str, Work] = {
        "safetensors": lambda: safetensors.torch.load_file(path, "cuda"),
        "safetensors, pread": lambda: safetensors.torch.load_file(path, "cuda", backend="pread"),
    }
    if hasattr(safetensors.safe_open, "prefetch"):
        loaders["safetensors, prefetch"] = lambda: load_with_prefetch(path)
    if importlib.util.find_spec("fastsafetensors"):
        loaders["fastsafetensors"] = lambda: load_with_fastsafetensors(path)
    yield from compare_on_device(
        f"load to the device: {label}", lambda: load_checkpoint(path), loaders
    )


def measure_checkpoints(directory: Path) -> Iterator[Row]:
    for label, weights in make_checkpoints():
        yield from measure_checkpoint(directory, label, weights)


def measure_copies(_directory: Path) -> Iterator[Row]:
    matrix = torch.randn(8192, 8192, device="cuda")
    host, logits = matrix.cpu(), torch.randn(8, 1024, 32000, device="cuda")
    cases: dict[str, tuple[Work, Work]] = {
        "256 MiB to the device": (lambda: dlferry.from_dlpack(host).to_device("cuda"), host.cuda),
        "256 MiB to the host": (dlferry.from_dlpack(matrix).to_host, matrix.cpu),
        "`logits[:, -1]` to the host, 1 MB of 1 GB": (
            dlferry.from_dlpack(logits[:, -1]).to_host,
            logits[:, -1].cpu,
        ),
        "transpose 256 MiB": (dlferry.from_dlpack(matrix.T).contiguous, matrix.T.contiguous),
    }
    for label, (dlferry_call, peer) in cases.items():
        yield from compare_on_device(label, dlferry_call, {"PyTorch": peer}, calls=3)


class Encoder(torch.nn.Module):
    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes))

    def forward(self, x: torch.Tensor) -> object:
        return self.bert(x)[0]


def export_minilm(path: Path) -> None:
    encoder = Encoder(hidden_size=384, num_hidden_layers=6, intermediate_size=1536).eval()
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": [0, 1]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            encoder, (torch.ones(2, 9, dtype=torch.int64),), path, dynamo=False, **names
        )


def measure_run(label: str, path: Path, x: torch.Tensor, call_count: int) -> Iterator[Row]:
    import onnxruntime

    session = dlferry.Session(path, providers=["cuda"], arrays="torch")
    peer = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
    [actual] = session.run(None, {"x": x}, device="cuda")
    input_type = np.int64 if x.dtype == torch.int64 else np.float32

    def run_with_binding() -> torch.Tensor:
        y, binding = torch.empty_like(actual), peer.io_binding()
        binding.bind_input("x", "cuda", 0, input_type, tuple(x.shape), x.data_ptr())
        binding.bind_output("y", "cuda", 0, np.float32, tuple(y.shape), y.data_ptr())
        binding.synchronize_inputs()
        peer.run_with_iobinding(binding)
        return y

    assert torch.equal(actual, run_with_binding())
    yield from compare_on_device(
        f"run on device tensors: {label}",
        lambda: session.run(None, {"x": x}, device="cuda"),
        {"onnxruntime, IOBinding": run_with_binding},
        call_count,
    )


def measure_runs(directory: Path) -> Iterator[Row]:
    path = directory / "model.onnx"
    graph = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'), path)
    yield from measure_run("one node", path, torch.ones(4, device="cuda"), 2000)
    export_minilm(path)
    for batch in 1, 64:
        tokens = torch.randint(5, 1000, (batch, 128), device="cuda")
        yield from measure_run(f"MiniLM, {batch}x128", path, tokens, 100)


GROUPS = {"checkpoint": measure_checkpoints, "copies": measure_copies, "runs": measure_runs}

if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"{torch.cuda.get_device_name()}, safetensors {safetensors.__version__}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for group in sys.argv[1:] or GROUPS:
            print(f"\n{format_table(list(GROUPS[group](Path(temporary_directory))))}", flush=True)
