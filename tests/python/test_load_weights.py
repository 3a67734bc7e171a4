"""Tests `load_weights`: directories, array types, casts, lazy shards and the fast read paths."""

import json
import os
import re
import time

import dlferry
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from dlferry._native import _run_command
from tensors import is_identical

INDEX = "model.safetensors.index.json"


def make_model(arrays):
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in arrays]
    return onnx.helper.make_model(onnx.helper.make_graph([], "g", [], outputs, weights))


def write_checkpoints(directory, file_names):
    """Writes checkpoints whose only tensor is named after its file."""
    for name in file_names:
        path, arrays = directory / name, {name: np.ones(1, np.float32)}
        if name.endswith(".onnx"):
            onnx.save(make_model(arrays), path)
        elif name.endswith((".bin", ".pt", ".pth")):
            torch.save({name: torch.ones(1)}, path)
        elif name.endswith("index.json"):
            shard = f"shard-of-{name}.safetensors"
            safetensors.numpy.save_file(arrays, directory / shard)
            path.write_text(json.dumps({"weight_map": {name: shard}}))
        else:
            safetensors.numpy.save_file(arrays, path)


@pytest.mark.parametrize(
    "file_names",
    [
        ["model.safetensors", "pytorch_model.bin", "training_args.bin", "model.onnx"],
        ["model.safetensors", "model.fp16.safetensors"],
        [INDEX, "consolidated.safetensors", "pytorch_model.bin"],
        ["pytorch_model.bin", "model.onnx", "optimizer.pt"],
        ["adapter_model.safetensors", "adapter_model.bin", "training_args.bin"],
        ["best.pt", "optimizer.pt", "rng_state_0.pth", "training_args.bin", "._best.pt"],
        ["custom.safetensors.index.json"],
        ["encoder.onnx"],
    ],
    ids=" ".join,
)
def test_load_weights_finds_checkpoint_in_directory(file_names, tmp_path):
    write_checkpoints(tmp_path, file_names)
    (tmp_path / "config.json").write_text("{}")
    assert list(dlferry.load_weights(tmp_path)) == file_names[:1]


def test_load_weights_prefers_index_that_lists_the_single_file(tmp_path):
    write_checkpoints(tmp_path, ["model.safetensors"])
    index = {"metadata": {"a": "b"}, "weight_map": {"model.safetensors": "model.safetensors"}}
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert dlferry.load_weights(tmp_path).metadata == {"a": "b"}


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        (["a.safetensors", "b.pt"], "ambiguous.*a.safetensors.*b.pt"),
        (["decoder.onnx", "encoder.onnx"], "ambiguous.*decoder.onnx.*encoder.onnx"),
        (["model.safetensors", INDEX], "ambiguous"),
        (["model.safetensors", "adapter_model.safetensors"], "ambiguous"),
        (["model-00001-of-00002.safetensors"], "shards but no index"),
        (["training_args.bin"], "no checkpoint"),
    ],
)
def test_load_weights_rejects_directory_without_one_checkpoint(file_names, message, tmp_path):
    write_checkpoints(tmp_path, file_names)
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))}: .*{message}"):
        dlferry.load_weights(tmp_path)


def test_inspect_and_convert_accept_directory(tmp_path, capfd):
    write_checkpoints(tmp_path, ["model.safetensors", "pytorch_model.bin"])
    assert _run_command(["inspect", str(tmp_path)]) == 0
    assert "model.safetensors: 1 tensor" in capfd.readouterr().out
    assert _run_command(["convert", str(tmp_path), str(tmp_path / "w.npz")]) == 0
    assert list(np.load(tmp_path / "w.npz")) == ["model.safetensors"]


TORCH_DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32
    float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2"""


@pytest.mark.parametrize("copy", [None, False])
def test_load_weights_as_torch_feeds_load_state_dict_in_every_dtype(copy, tmp_path):
    def make_module(byte):
        module = torch.nn.Module()
        for name in TORCH_DTYPES.split():
            values = torch.full((2, 8), byte, dtype=torch.uint8).view(getattr(torch, name))
            module.register_buffer(f"w_{name}", values)
        module.register_buffer("scalar", torch.tensor(byte))
        module.register_buffer("empty", torch.zeros(0, 3))
        return module

    expected, module = make_module(1).state_dict(), make_module(0)
    safetensors.torch.save_file(expected, tmp_path / "model.safetensors")
    weights = dlferry.load_weights(tmp_path, arrays="torch", copy=copy)
    module.load_state_dict(weights)
    for name, actual in module.state_dict().items():
        assert weights[name].dtype == actual.dtype
        assert actual.flatten().view(torch.uint8).equal(expected[name].flatten().view(torch.uint8))


ARRAYS = {
    "float32": np.array([1.00390625, -2.7, np.inf, 1e-30], np.float32),
    "float64": np.array([[0.1, 3]]),
    "bfloat16": np.array([1.5], ml_dtypes.bfloat16),
    "int64": np.array([1 << 40]),
    "complex64": np.array([1j], np.complex64),
}
CAST_ARRAYS = {
    name: array.astype(np.float16) if "float" in name else array for name, array in ARRAYS.items()
}


def assert_identical_arrays(actual, expected):
    assert set(actual) == set(expected)
    for name, array in expected.items():
        assert type(actual[name]) is np.ndarray and is_identical(actual[name], array), name


def test_load_weights_as_numpy_returns_writable_arrays_and_strings():
    arrays = ARRAYS | {"words": np.array(["a", "é"], object)}
    weights = dlferry.load_weights(make_model(arrays), arrays="numpy")
    assert weights["words"].tolist() == ["a", "é"]
    assert all(is_identical(weights[name], array) for name, array in ARRAYS.items())
    assert all(array.flags.writeable for array in weights.values())


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("f2"), torch.float16])
@pytest.mark.parametrize("name", ["w.safetensors", INDEX])
def test_load_weights_casts_only_floats(dtype, name, tmp_path):
    dlferry.save_weights(ARRAYS, tmp_path / name)
    weights = dlferry.load_weights(tmp_path / name, arrays="numpy", dtype=dtype)
    assert is_identical(weights["float64"], CAST_ARRAYS["float64"])
    assert_identical_arrays(weights, CAST_ARRAYS)
    dlferry.save_weights(weights, tmp_path / "cast.safetensors")
    assert_identical_arrays(safetensors.numpy.load_file(tmp_path / "cast.safetensors"), CAST_ARRAYS)


def test_load_weights_casts_edited_weights_of_model(tmp_path):
    model = dlferry.Model(make_model(ARRAYS))
    model.weights["float64"] = lambda old: old.numpy() * 2
    expected = CAST_ARRAYS | {"float64": (ARRAYS["float64"] * 2).astype(np.float16)}
    weights = dlferry.load_weights(model, arrays="numpy", dtype="float16")
    assert_identical_arrays(weights, expected)
    dlferry.save_weights(weights, tmp_path / "w.npz")
    assert_identical_arrays(np.load(tmp_path / "w.npz"), expected)


def test_convert_casts_floats(tmp_path):
    onnx.save(make_model(ARRAYS), tmp_path / "m.onnx")
    command = ["convert", str(tmp_path / "m.onnx"), "--dtype=float16"]
    assert _run_command([*command, str(tmp_path / "w.safetensors")]) == 0
    assert_identical_arrays(safetensors.numpy.load_file(tmp_path / "w.safetensors"), CAST_ARRAYS)
    assert _run_command([*command, str(tmp_path / "cast.onnx")]) != 0
    assert not (tmp_path / "cast.onnx").exists()


def test_cast_error_names_weight_that_overflows(tmp_path, capfd):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"a": np.ones(2), "huge": np.array([1, 70000.0])}, path)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=r'w\.safetensors: tensor "huge".*70000'):
        dlferry.load_weights(path, dtype="float16")["huge"]
    assert _run_command(["convert", str(path), str(path), "--dtype", "float16"]) != 0
    assert 'tensor "huge"' in capfd.readouterr().err
    assert path.read_bytes() == original_bytes and os.listdir(tmp_path) == [path.name]


def test_load_weights_without_copy_rejects_only_weights_that_need_cast(tmp_path):
    dlferry.save_weights(ARRAYS, tmp_path / "w.safetensors")
    weights = dlferry.load_weights(tmp_path, copy=False, dtype="bfloat16")
    assert weights["bfloat16"].readonly
    with pytest.raises(BufferError, match=r'"float32".*cast'):
        weights["float32"]


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"dtype": "int8"}, TypeError, "floating-point.*int8"),
        ({"dtype": "float17"}, TypeError, "float17"),
        ({"arrays": "jax"}, ValueError, "arrays must be.*jax"),
        ({"arrays": "numpy", "device": "cuda:0"}, ValueError, "numpy.*cuda:0"),
    ],
)
def test_load_weights_rejects_invalid_option(options, error_type, message):
    with pytest.raises(error_type, match=message):
        dlferry.load_weights(make_model(ARRAYS), **options)


@pytest.mark.parametrize("key", ["missing", 0, ("a", "b"), "\ud800"])
def test_lookup_raises_key_error_for_unknown_key(key, tmp_path):
    dlferry.save_weights(ARRAYS, tmp_path / INDEX)
    weights = dlferry.load_weights(tmp_path)
    with pytest.raises(KeyError) as caught:
        weights[key]
    assert caught.value.args == (key,) and key not in weights


def save_shards(directory, value):
    arrays = {name: np.full(4, value) for name in "abc"}
    dlferry.save_weights(arrays, directory / INDEX, shard_size=1)
    return sorted(directory.glob("*.safetensors"))


def list_open_shards(directory):
    paths = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sorted(path for path in paths if path.startswith(f"{directory}/model-"))


def test_lookup_opens_only_its_shard(tmp_path):
    shards = save_shards(tmp_path, 1)
    weights = dlferry.load_weights(tmp_path, dtype="float16")
    assert "b" in weights and not list_open_shards(tmp_path)
    assert weights["b"][0].item() == 1 and list_open_shards(tmp_path) == [str(shards[1])]


@pytest.mark.parametrize("change", ["save", "overwrite", "overwrite and restore time", "delete"])
def test_lookup_rejects_shard_that_changed_before_it_was_opened(change, tmp_path):
    shard = save_shards(tmp_path, 1)[1]
    weights, status = dlferry.load_weights(tmp_path), shard.stat()
    assert weights["a"][0].item() == 1
    if change == "save":
        save_shards(tmp_path, 2)
    elif change == "delete":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x02")
    if change == "overwrite and restore time":
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    for read in (lambda: weights["b"], lambda: list(weights), lambda: weights.metadata):
        with pytest.raises(OSError, match=f"{shard.name}.*open it again"):
            read()
    assert weights["a"][0].item() == 1


def test_lookup_reads_original_shard_after_directory_is_restored(tmp_path):
    current, original, other = (tmp_path / name for name in ["current", "original", "other"])
    for value, directory in enumerate([current, other]):
        directory.mkdir()
        save_shards(directory, value)
    weights = dlferry.load_weights(current)
    current.rename(original)
    other.rename(current)
    with pytest.raises(OSError, match="open it again"):
        weights["a"]
    current.rename(other)
    original.rename(current)
    assert weights["a"][0].item() == 0


def test_save_weights_rejects_exhausted_iterator(tmp_path):
    pairs = iter(ARRAYS.items())
    dlferry.save_weights(pairs, tmp_path / INDEX)
    with pytest.raises(ValueError, match="exhausted iterator"):
        dlferry.save_weights(pairs, tmp_path / INDEX)
    assert_identical_arrays(dlferry.load_weights(tmp_path, arrays="numpy"), ARRAYS)


def test_save_weights_rejects_dtype_before_requesting_next_pair(tmp_path):
    pairs = iter([("a", np.ones(1, np.complex128)), ("b", np.ones(1))])
    with pytest.raises(TypeError, match=r'"a".*complex128'):
        dlferry.save_weights(pairs, tmp_path / INDEX)
    assert next(pairs)[0] == "b" and not os.listdir(tmp_path)


def test_save_weights_resolves_path_before_generator_changes_directory(tmp_path, monkeypatch):
    def generate_pairs():
        os.mkdir("other")
        os.chdir("other")
        yield "a", np.ones(1)

    monkeypatch.chdir(tmp_path)
    dlferry.save_weights(generate_pairs(), "w.npz")
    assert list(np.load(tmp_path / "w.npz")) == ["a"] and not os.listdir(tmp_path / "other")


def test_len_opens_every_shard(tmp_path):
    save_shards(tmp_path, 1)
    weights = dlferry.load_weights(tmp_path)
    assert len(weights) == 3
    save_shards(tmp_path, 2)
    assert [weights[name][0].item() for name in "abc"] == [1, 1, 1]


@pytest.fixture(scope="module")
def mixed_arrays():
    """Arrays around each size threshold of the reader: 22 MiB in all, with runs of tiny ones."""
    lengths = [*[25] * 700, 0, 2048, 2049, *[8192, 3, 32769, 300_001, 700_000] * 3, 2_200_000, 1]
    random = np.random.default_rng(0)
    return {f"w{index:04}": random.random(n, np.float32) for index, n in enumerate(lengths)}


@pytest.mark.parametrize("order", ["forward", "backward", "shuffled", "repeated"])
def test_lookups_in_any_order_return_independent_arrays(order, mixed_arrays, tmp_path):
    safetensors.numpy.save_file(mixed_arrays, tmp_path / "w.safetensors")
    weights, names = dlferry.load_weights(tmp_path, arrays="numpy"), list(mixed_arrays)
    names = {
        "forward": names,
        "backward": names[::-1],
        "shuffled": np.random.default_rng(0).permutation(names).tolist(),
        "repeated": names[:-8] + names[-12:],
    }[order]
    retained = []
    for index, name in enumerate(names):
        array = weights[name]
        assert np.array_equal(array, mixed_arrays[name]), name
        array[:] = index
        if index % 2:
            retained.append((index, array))
    del weights
    assert all((array == index).all() for index, array in retained)


@pytest.mark.parametrize("read_count", [100, 712], ids=["coalesced", "read ahead"])
def test_lookup_detects_overwrite_after_sequential_reads(read_count, mixed_arrays, tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file(mixed_arrays, path)
    weights, names = dlferry.load_weights(path), list(mixed_arrays)
    for name in names[:read_count]:
        weights[name]
    with path.open("r+b") as file:
        file.write(b"\0")
    # Coalesced bytes expire after a millisecond.
    time.sleep(0.002)
    for name in names[read_count : read_count + 6]:
        with pytest.raises(OSError, match="overwritten in place"):
            weights[name]


def test_dropped_weight_releases_memory_beside_retained_weights(tmp_path):
    def get_resident_mib():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    array = np.ones(1 << 19, np.uint8)
    dlferry.save_weights({f"w{index}": array for index in range(64)}, tmp_path / "w.safetensors")
    tensors = list(dlferry.load_weights(tmp_path).values())
    before = get_resident_mib()
    del tensors[::2]
    assert before - get_resident_mib() > 14


def test_model_weights_length_follows_edits():
    weights = dlferry.Model(make_model(ARRAYS)).weights
    lengths = [len(weights)]
    for edit in [
        lambda: weights.update(new=np.ones(1), int64=np.ones(1)),
        lambda: weights.pop("float32"),
        lambda: weights.pop("new"),
        lambda: weights.update(float32=np.ones(1)),
        weights.clear,
    ]:
        edit()
        lengths.append(len(weights))
    assert lengths == [5, 6, 5, 4, 5, 0]
