"""Reads files of `torch.save`, with PyTorch as the oracle, and `.npy` headers, with NumPy."""

import argparse
import collections
import io
import json
import math
import pickle
import struct
import zipfile

import dlferry
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from common import EXAMPLE
from dlferry._native import _run_command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DTYPES = [
    getattr(torch, name)
    for name in """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32
    float64 complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2
    float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2""".split()  # noqa: SIM905
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def to_bytes(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same_tensors(weights, expected):
    assert list(weights) == list(expected)
    for name, tensor in expected.items():
        actual = torch.from_dlpack(weights[name])
        assert (actual.dtype, actual.shape) == (tensor.dtype, tensor.shape), name
        assert to_bytes(actual) == to_bytes(tensor), name


def rewrite_archive(path, edit=lambda _, data: data, compression=zipfile.ZIP_STORED, zip64=False):
    """Rewrites each member with `edit(name, data)`, where `name` omits the root directory."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(edit(name.partition("/")[2], data))


def make_views():
    base = torch.arange(1.0, 121.0).reshape(4, 5, 6)
    numbers = torch.complex(base[0], base[1])
    return {
        "base": base,
        "tied": base,
        "row": base[2],
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 3:],
        "expanded": base[1, :, 2:3].expand(3, 5, 4),
        "overlapping": base.flatten().unfold(0, 7, 3),
        "scalar": base[3, 4, 5],
        "empty": base[4:, :2],
        "conjugated": numbers.conj().T,
        "negated": torch._neg_view(base[1]),
        "negated_conjugate": torch._neg_view(numbers.conj()),
        "negated_integers": torch._neg_view(torch.tensor([0, 256, -5, 2**40])),
        "parameter": torch.nn.Parameter(base[0].clone()),
    }


def test_load_weights_reads_every_pytorch_dtype(path):
    data = torch.arange(96, dtype=torch.uint8).reshape(3, 32)
    state = {str(d): (data % 2 if d == torch.bool else data).clone().view(d) for d in DTYPES}
    state |= {f"{name}.strided": tensor[1:, ::2] for name, tensor in state.items()}
    torch.save(state, path)
    assert_same_tensors(dlferry.load_weights(path), state)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_load_weights_reads_pytorch_views(path, protocol):
    state = make_views()
    torch.save(state, path, pickle_protocol=protocol)
    assert_same_tensors(dlferry.load_weights(path), state)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_load_weights_reads_rezipped_checkpoint(path, compression, monkeypatch):
    state = make_views()
    torch.save(state, path)
    # The low limit makes zipfile write the zip64 records of a file above 4 GiB.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    rewrite_archive(path, compression=compression, zip64=True)
    assert b"PK\x06\x06" in path.read_bytes()
    assert_same_tensors(dlferry.load_weights(path), state)


def test_load_weights_reads_big_endian_checkpoint(path):
    state = {name: view for name, view in make_views().items() if name != "negated_integers"}
    torch.save(state, path)

    def swap_bytes(name, data):
        if name.startswith("data/"):
            return np.frombuffer(data, "u4").byteswap().tobytes()
        return b"big" if name == "byteorder" else data

    rewrite_archive(path, swap_bytes)
    assert torch.equal(torch.load(path)["stepped"], state["stepped"])
    assert_same_tensors(dlferry.load_weights(path), state)


def test_load_weights_shares_pytorch_storage_only_without_copy(path):
    state = make_views()
    torch.save(state, path)
    mapped = dlferry.load_weights(path, copy=False)
    base, stepped = (np.from_dlpack(mapped[name]) for name in ["base", "stepped"])
    assert stepped.__array_interface__ == base[1:, ::2, 3:].__array_interface__
    with pytest.raises(BufferError, match="conjugate"):
        mapped["conjugated"]
    owned = dlferry.load_weights(path)
    for name in state:
        np.from_dlpack(owned[name])[...] = 0
    assert_same_tensors(owned, state)


@pytest.mark.parametrize("protocol", [2, 5])
def test_load_weights_flattens_training_checkpoint(path, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9])
    model(torch.ones(4, 2)).sum().backward()
    optimizer.step()
    scaled = torch.nn.Parameter(torch.ones(2))
    scaled.scale, scaled.note = torch.full([1], 0.5), "é"
    plain = {
        "epoch": 3,
        "best": [math.inf, -math.inf, 1e-8, None, True],
        "seeds": [-1, 70000, -(2**63), 2**63, 2**128 - 1, -(2**100)],
        "config": {"name": 'a "b"', "layers": {}},
    }
    extras = [torch.float16, torch.device("cuda:1"), torch.Size([2]), {7}, b"\xff", 1 + 2j]
    checkpoint = plain | {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "mixed": (scaled, "text"),
        "extras": extras,
    }
    torch.save(checkpoint, path, pickle_protocol=protocol)

    weights = dlferry.load_weights(path)
    expected = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        expected |= {f"optimizer.state.{index}.{name}": tensor for name, tensor in state.items()}
    assert_same_tensors(weights, expected | {"mixed.0": scaled, "mixed.0.scale": scaled.scale})
    metadata = weights.metadata
    assert (metadata.pop("mixed.1"), metadata.pop("mixed.0.note")) == ("text", "é")
    plain |= {
        "optimizer.param_groups": optimizer.state_dict()["param_groups"],
        "scheduler": scheduler.state_dict(),
        "extras": ["torch.float16", "cuda:1", [2], [7], "\xff", [1, 2]],
    }
    assert {key: json.loads(text) for key, text in metadata.items()} == json.loads(
        json.dumps(plain)
    )


@pytest.mark.parametrize("protocol", [1, 2])
def test_load_weights_reads_large_integers(path, protocol):
    integers = [2**40, 2**128 - 1, -(2**127)]
    torch.save({"seeds": integers}, path, pickle_protocol=protocol)
    assert json.loads(dlferry.load_weights(path).metadata["seeds"]) == integers


def test_load_tensor_reads_single_pytorch_tensor(path):
    tensor = torch.arange(3)
    torch.save(tensor, path)
    assert dlferry.load_tensor(path).tolist() == [0, 1, 2]
    tensor.unit = "m"
    torch.save({"t": tensor}, path)
    weights = dlferry.load_weights(path)
    assert (weights["t"].tolist(), weights.metadata) == ([0, 1, 2], {"t.unit": "m"})


def test_convert_reads_pytorch_shards_that_transformers_loads(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=16, n_positions=8)
    state = transformers.GPT2LMHeadModel(config).state_dict()
    weight_map = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(weight_map.values()):
        torch.save({n: t for n, t in state.items() if weight_map[n] == shard}, tmp_path / shard)
    index, target = tmp_path / "pytorch_model.bin.index.json", tmp_path / "out.safetensors"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config.save_pretrained(tmp_path)
    expected = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
    assert _run_command(["convert", str(index), str(target)]) == 0
    torch.testing.assert_close(safetensors.torch.load_file(target), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "weights.bin", "last.ckpt", "net.PTH"])
def test_load_weights_finds_pytorch_file_in_directory(tmp_path, name):
    torch.save({"w": torch.ones(1)}, tmp_path / name)
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    (tmp_path / "vocabulary.bin").write_bytes(b"text")
    assert dlferry.load_weights(tmp_path)["w"].tolist() == [1]


def test_load_weights_reads_onnx_model_with_pytorch_extension(path):
    dlferry.Model(EXAMPLE / "model.onnx").save(path)
    assert dlferry.load_weights(path)["bias"].tolist() == [0.5, 1.0]


def test_load_weights_does_not_call_pickled_function(path):
    marker = path.with_name("marker")

    class FileCreator:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"w": torch.ones(1), "hook": FileCreator()}, path)
    with pytest.raises(dlferry.Error, match=r"checkpoint\.pt.*io\.open"):
        dlferry.load_weights(path)
    assert not marker.exists()


def make_nested_list(depth, width):
    value = [torch.ones(1)]
    for _ in range(depth):
        value = [value] * width
    return value


def make_cycle():
    value = collections.OrderedDict()
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("make_value", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), r"torch\.nn\.modules\.linear\.Linear"),
        (lambda: {"args": argparse.Namespace()}, r"argparse\.Namespace"),
        (lambda: torch.eye(2).to_sparse(), "sparse tensor"),
        (lambda: torch.empty(1, device="meta"), "meta device"),
        (lambda: torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8), "quantized tensor"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, 'named "a.b"'),
        (lambda: {1: 0, "1": 0}, 'named "1"'),
        (lambda: torch.ones(1).expand(2**40), "16 GiB"),
        (lambda: make_nested_list(70, 1), "more than 64 deep"),
        (lambda: make_nested_list(40, 2), "64 times"),
        (make_cycle, "cyclic"),
    ],
)
def test_load_weights_rejects_pytorch_contents(path, make_value, message):
    torch.save(make_value(), path)
    with pytest.raises(dlferry.Error, match=message):
        dlferry.load_weights(path)


@pytest.mark.parametrize(
    ("member", "edit", "message"),
    [
        ("data/0", lambda data: data[:-1], "needs 28 bytes, but there are 27"),
        ("data.pkl", lambda data: data.replace(b"K\x07\x85", b"K\x08\x85"), "storage of 32 bytes"),
        ("data.pkl", lambda data: data[:-1], "truncated"),
        ("byteorder", lambda _: b"middle", "middle"),
    ],
)
def test_load_weights_rejects_corrupt_pytorch_member(path, member, edit, message):
    torch.save({"w": torch.ones(7)}, path)
    rewrite_archive(path, lambda name, data: edit(data) if name == member else data)
    with pytest.raises(dlferry.Error, match=message):
        dlferry.load_weights(path)


def test_load_weights_fails_safely_on_mutated_pickle(path):
    torch.save({"w": torch.ones(2, 3).T, "epoch": [1.5]}, path)
    with zipfile.ZipFile(path) as archive:
        encoded = archive.read("checkpoint/data.pkl")
    original, random, failure_count = path.read_bytes(), np.random.default_rng(0), 0
    for index in range(len(encoded)):
        mutated = bytearray(original)
        mutated[original.index(encoded) + index] = random.choice(list(encoded))
        mutated_path = path.with_name(f"{index}.pt")
        mutated_path.write_bytes(mutated)
        try:
            assert all(
                set(w.numpy().flat) <= {1} for w in dlferry.load_weights(mutated_path).values()
            )
        except dlferry.Error:
            failure_count += 1
    assert 0 < failure_count < len(encoded)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: torch.save({}, p, _use_new_zipfile_serialization=False), "pre-zip"),
        (lambda p: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(p), "TorchScript"),
        (lambda p: p.write_bytes(pickle.dumps({"a": 1})), "Python pickle"),
        (lambda p: p.write_bytes(b"GGUF\3\0\0\0" + bytes(16)), "GGUF"),
        (lambda p: p.write_bytes(b"\x89HDF\r\n\x1a\n"), "HDF5"),
        (lambda p: p.write_bytes(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda p: p.write_bytes(b"PK\3\4" + bytes(99)), "truncated"),
    ],
)
def test_load_weights_names_unsupported_format(path, write, message):
    write(path)
    with pytest.raises(dlferry.Error, match=message):
        dlferry.load_weights(path)


def assert_npy_matches_numpy(path, header, data):
    encoded = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data
    expected = np.load(io.BytesIO(encoded))
    path.write_bytes(encoded)
    actual = dlferry.load_tensor(path).numpy()
    assert (actual.dtype.name, actual.tolist()) == (expected.dtype.name, expected.tolist()), header


@pytest.mark.parametrize(
    "header",
    [
        "{u'descr': u'<i2', u'fortran_order': False, u'shape': (2L, 3L), }\n",
        """({'''descr''': r">" "i2", 'fortran_order': (True), 'shape': (+0x2, (0b1_1))})""",
        "{'shape': 0,#\n'descr': '\\x3c\\151\\u0032',\\\n'fortran_order':False,'shape':(6,)}#",
        "{'descr': ('<i2', ()), 'fortran_order': False, 'shape': (0o6,)}",
    ],
)
def test_load_tensor_reads_npy_header_syntax(tmp_path, header):
    assert_npy_matches_numpy(tmp_path / "a.npy", header, bytes(range(12)))


def test_load_tensor_reads_every_npy_dtype_name(tmp_path):
    codes = [order + code for code in "?bhilqnpBHILQNPefdFD" for order in ["", ">"]]
    for code in [*codes, *np.sctypeDict]:
        dtype = np.dtype(code)
        # ml_dtypes registers its names too, as user-defined dtypes.
        if dtype.kind in "biufc" and dtype.char not in "gG" and dtype.isbuiltin != 2:
            header = f"{{'descr': '{code}', 'fortran_order': False, 'shape': (2,)}}"
            assert_npy_matches_numpy(
                tmp_path / "a.npy", header, np.arange(2).astype(dtype).tobytes()
            )
