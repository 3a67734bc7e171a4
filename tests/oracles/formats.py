"""Writes and checks tensor files with NumPy, safetensors and onnx."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from onnx import numpy_helper

NUMERIC_DTYPES = [
    "?",
    "i1",
    "i2",
    "i4",
    "i8",
    "u1",
    "u2",
    "u4",
    "u8",
    "f2",
    "f4",
    "f8",
    "c8",
    "c16",
]
TORCH_ONLY = [
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]


def make_arrays():
    base = np.random.default_rng(0).integers(0, 100, (2, 3, 4))
    arrays = {"scalar": np.array(1.5), "empty": np.zeros((0, 3), "f4")}
    for code in NUMERIC_DTYPES:
        array = (base + 1j * base[::-1] if code[0] == "c" else base).astype(code)
        arrays[array.dtype.name] = array
        arrays[f"{array.dtype.name}_big"] = array.astype(array.dtype.newbyteorder(">"))
        arrays[f"{array.dtype.name}_fortran"] = np.asfortranarray(array)
    arrays["text"] = np.asfortranarray(np.array([["a", "größe", ""], ["b\0c", "😀", "e"]], ">U5"))
    arrays["bytes"] = np.array([b"\xff", b"ab"])
    return arrays


def make_safetensors_arrays():
    supported = {
        n: a for n, a in make_arrays().items() if a.dtype.kind not in "SU" and a.itemsize < 16
    }
    return {n: a.astype(a.dtype.newbyteorder("="), order="C") for n, a in supported.items()}


def write_files(directory):
    for name, array in make_arrays().items():
        np.save(f"{directory}/{name}.npy", array)
    np.savez(f"{directory}/stored.npz", **make_arrays())
    np.savez_compressed(f"{directory}/deflated.npz", **make_arrays())
    np.savez(f"{directory}/plain.npz", **make_safetensors_arrays())
    safetensors.numpy.save_file(
        make_safetensors_arrays(), f"{directory}/plain.safetensors", {"format": "np"}
    )
    np.save(f"{directory}/pickled.npy", np.array([{}], object))
    np.save(f"{directory}/x.npy", np.asfortranarray([[1, 2, 3], [0, 0, -2]], ">f4"))
    print(*make_arrays())


def assert_same_arrays(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        native = array.astype(array.dtype.newbyteorder("="))
        np.testing.assert_array_equal(actual[name], native, name, strict=True)


def check_files(directory):
    output_directory = Path(directory, "out")
    assert_same_arrays(
        {name: np.load(output_directory / f"{name}.npy") for name in make_arrays()}, make_arrays()
    )
    numbers = {name: array for name, array in make_arrays().items() if array.dtype.kind not in "SU"}
    protos = [onnx.load_tensor(output_directory / f"{name}.pb") for name in numbers]
    assert_same_arrays({proto.name: numpy_helper.to_array(proto) for proto in protos}, numbers)
    assert_same_arrays(np.load(output_directory / "stored.npz"), make_arrays())
    assert_same_arrays(np.load(output_directory / "deflated.npz"), make_arrays())
    assert_same_arrays(np.load(output_directory / "plain.npz"), make_safetensors_arrays())
    assert_same_arrays(
        safetensors.numpy.load_file(output_directory / "plain.safetensors"),
        make_safetensors_arrays(),
    )
    assert_same_arrays(
        safetensors.numpy.load_file(f"{directory}/plain.safetensors"), make_safetensors_arrays()
    )
    with safetensors.safe_open(f"{directory}/plain.safetensors", "np") as file:
        assert file.metadata() == {"format": "np"}


def make_torch_tensors():
    import torch

    return {name: torch.tensor([0.5, 1.0, 4.0]).to(getattr(torch, name)) for name in TORCH_ONLY}


def write_torch_tensors(path):
    from safetensors.torch import save_file

    save_file(make_torch_tensors(), path)
    print(*TORCH_ONLY)


def check_torch_tensors(directory):
    from safetensors.torch import load_file

    for name, expected in make_torch_tensors().items():
        array = numpy_helper.to_array(onnx.load_tensor(f"{directory}/{name}.pb"))
        assert (array.dtype.name, array.astype("f4").tolist()) == (name, [0.5, 1.0, 4.0])
        round_tripped = load_file(f"{directory}/{name}.safetensors")[name]
        assert (round_tripped.dtype, round_tripped.float().tolist()) == (
            expected.dtype,
            [0.5, 1.0, 4.0],
        )


def write_float4(path):
    import torch
    from safetensors.torch import save_file

    pairs = torch.tensor([[0x21, 0xF4]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"w": pairs}, path)


def check_float4(directory):
    array = numpy_helper.to_array(onnx.load_tensor(f"{directory}/w.pb"))
    assert (array.dtype.name, array.astype("f4").tolist()) == ("float4_e2m1fn", [[0.5, 1, 2, -6]])
    actual, expected = (
        Path(directory, name).read_bytes() for name in ["back.safetensors", "w.safetensors"]
    )
    assert safetensors.deserialize(actual) == safetensors.deserialize(expected)


def write_compressed_zeros(path):
    np.savez_compressed(path, zeros=np.zeros(300 << 20, "u1"))


def print_minilm_path():
    from huggingface_hub import hf_hub_download

    print(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def check_minilm(source, directory):
    model = onnx.load(source)
    assert onnx.load(f"{directory}/out.onnx") == model
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    candidates = [
        np.load(f"{directory}/out.npz"),
        safetensors.numpy.load_file(f"{directory}/out.safetensors"),
    ]
    for name in ["external", "inline"]:
        initializers = onnx.load(f"{directory}/{name}.onnx").graph.initializer
        candidates.append({tensor.name: numpy_helper.to_array(tensor) for tensor in initializers})
    for arrays in candidates:
        assert_same_arrays({name: arrays[name] for name in weights}, weights)
    members = zipfile.ZipFile(f"{directory}/out.npz").namelist()
    assert not any(member.startswith("/") for member in members)


def write_npz_with_pickled_member(path):
    np.savez(path, a=np.ones(2, "i1"), config=np.array({"lr": 0.1}), z=np.ones(3))
