"""Tests `save_weights` and sharded checkpoints against safetensors and transformers."""

import json
import os
import struct
import weakref
import zipfile
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

import dlferry
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import onnx_ir
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from dlferry._native import _run_command
from tensors import is_identical

INDEX = "model.safetensors.index.json"


def test_save_weights_accepts_any_library_and_layout(tmp_path):
    matrix = torch.arange(6.0).reshape(2, 3)
    cases = {
        "parameter": (torch.nn.Parameter(matrix), matrix),
        "tied/transposed": (matrix.T, matrix.T),
        "conjugated": ((matrix * 1j).conj(), matrix * -1j),
        "numpy": (np.arange(3, dtype=">i2")[::-1], torch.tensor([2, 1, 0], dtype=torch.int16)),
        "ml_dtypes": (np.ones(1, ml_dtypes.bfloat16), torch.ones(1, dtype=torch.bfloat16)),
        "jax": (jnp.array([True, False]), torch.tensor([True, False])),
        "scalar": (np.float64(2), torch.tensor(2, dtype=torch.float64)),
        "dlferry é": (
            dlferry.as_tensor(np.zeros((0, 2), "u1")),
            torch.zeros(0, 2, dtype=torch.uint8),
        ),
    }
    path = tmp_path / "w.safetensors"
    dlferry.save_weights({k: v for k, (v, _) in cases.items()}, path, metadata={"format": "pt"})
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"} and set(file.keys()) == set(cases)
        for name, (_, expected) in cases.items():
            torch.testing.assert_close(file.get_tensor(name), expected, rtol=0, atol=0)


def test_save_weights_does_not_store_npz_metadata_as_array(tmp_path):
    arrays = {"w": np.eye(2, dtype="f2"), "words": np.array(["a", "bé"])}
    dlferry.save_weights(arrays, tmp_path / "w.npz", metadata={"step": "7"})
    archive = np.load(tmp_path / "w.npz")
    assert list(archive) == list(arrays) and all(
        np.array_equal(archive[k], arrays[k]) for k in arrays
    )
    assert dlferry.load_weights(tmp_path / "w.npz").metadata == {"step": "7"}


def test_save_weights_keeps_loaded_metadata_unless_overridden(tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.torch.save_file({"w": torch.ones(2)}, path, {"from": "them"})
    for metadata, expected in [(None, {"from": "them"}), ({"a": "b"}, {"a": "b"}), ({}, {})]:
        dlferry.save_weights(dlferry.load_weights(path), path, metadata=metadata)
        assert dlferry.load_weights(path).metadata == expected


@pytest.fixture(scope="module")
def tiny_gpt():
    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=32, vocab_size=64, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).to(torch.bfloat16).eval()


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_sharded_checkpoint_round_trips_with_transformers(tiny_gpt, variant, tmp_path):
    source_directory, output_directory = tmp_path / "source", tmp_path / "output"
    tiny_gpt.save_pretrained(source_directory, max_shard_size="20KB", variant=variant)
    [index] = source_directory.glob("*.index.*")
    loaded, state = dlferry.load_weights(index, copy=False), tiny_gpt.state_dict()
    assert set(loaded) == set(json.loads(index.read_text())["weight_map"])
    assert all(torch.equal(torch.from_dlpack(loaded[name]), state[name]) for name in loaded)
    assert loaded.metadata["format"] == "pt"

    tiny_gpt.config.save_pretrained(output_directory)
    dlferry.save_weights(loaded, output_directory / index.name, shard_size="30 kB")
    written_index = json.loads((output_directory / index.name).read_text())
    assert written_index["metadata"]["total_size"] == sum(
        tensor.nbytes for tensor in loaded.values()
    )
    assert written_index["metadata"] == json.loads(index.read_text())["metadata"] | {"format": "pt"}
    assert len(set(written_index["weight_map"].values())) > 2
    reloaded = transformers.GPT2LMHeadModel.from_pretrained(
        output_directory, variant=variant, dtype="auto"
    )
    assert all(torch.equal(tensor, state[name]) for name, tensor in reloaded.state_dict().items())


def test_sharded_checkpoint_supports_symlinked_shards(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    arrays = {name: np.full(4, ord(name)) for name in "abc"}
    dlferry.save_weights(arrays, snapshot / INDEX, shard_size=1)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    original_blobs = {blob: blob.read_bytes() for blob in blobs.iterdir()}
    loaded = dlferry.load_weights(snapshot / INDEX)
    assert all(is_identical(loaded[name].numpy(), array) for name, array in arrays.items())
    dlferry.save_weights({name: -array for name, array in arrays.items()}, snapshot / INDEX)
    assert original_blobs == {blob: blob.read_bytes() for blob in blobs.iterdir()}
    assert is_identical(dlferry.load_weights(snapshot / INDEX)["a"].numpy(), -arrays["a"])


@pytest.mark.parametrize(
    ("single_file", "index"),
    [("model.safetensors", INDEX), ("model.fp16.safetensors", "model.safetensors.index.fp16.json")],
)
def test_save_weights_rejects_single_file_that_shadows_shard_index(single_file, index, tmp_path):
    dlferry.save_weights({"w": b"old"}, tmp_path / single_file)
    with pytest.raises(ValueError, match=f"would load .*{single_file} instead"):
        dlferry.save_weights({"w": b"new"}, tmp_path / index, shard_size="5e9")
    assert os.listdir(tmp_path) == [single_file]


SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX_METADATA = {
    "total_parameters": 8,
    "step": "7",
    "tags": ["a", {"b": None}],
    "loss": 0.30000000000000004,
    "seed": 2**80 + 1,
    "final": True,
}


def write_checkpoint(directory, extra_tensors=None, headers=(None, None)):
    """Writes `a` and `b` to one shard each, and `extra_tensors` to both without indexing them."""
    for name, shard, header in zip("ab", SHARDS, headers, strict=True):
        tensors = {name: np.ones(4, np.float32)} | (extra_tensors or {})
        safetensors.numpy.save_file(tensors, directory / shard, header)
    index = {
        "metadata": INDEX_METADATA | {"total_size": 32},
        "quantization": {"bits": [4, 8]},
        "weight_map": dict(zip("ab", SHARDS, strict=True)),
    }
    (directory / INDEX).write_text(json.dumps(index))
    return directory / INDEX


def run_convert(source, target, *flags):
    assert _run_command(["convert", str(source), str(target), *flags]) == 0


def load_and_save_weights(source, target):
    dlferry.save_weights(dlferry.load_weights(source), target)


def save_as_dict(source, target):
    weights = dlferry.load_weights(source)
    dlferry.save_weights(dict(weights), target, metadata=weights.metadata)


def read_header(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


@pytest.mark.parametrize("copy_checkpoint", [run_convert, load_and_save_weights, save_as_dict])
@pytest.mark.parametrize("intermediate", [INDEX, "w.safetensors", "w.npz"])
def test_conversion_keeps_index_entries(copy_checkpoint, intermediate, tmp_path):
    index = write_checkpoint(tmp_path)
    expected = json.loads(index.read_text())
    copy_checkpoint(index, tmp_path / intermediate)
    copy_checkpoint(tmp_path / intermediate, index)
    assert json.loads(index.read_text()) | {"weight_map": expected["weight_map"]} == expected


def test_conversion_restores_metadata_of_each_shard(tmp_path):
    headers = [{"format": "pt", "part": "first"}, {"format": "pt", "part": "second"}]
    index = write_checkpoint(tmp_path, headers=headers)
    run_convert(index, tmp_path / "w.safetensors")
    for _ in range(2):
        run_convert(tmp_path / "w.safetensors", index, "--shard-size=16")
        actual = [read_header(tmp_path / shard) for shard in SHARDS]
        assert actual == [header | {"step": "7"} for header in headers]
        run_convert(index, tmp_path / "w.safetensors")


@pytest.mark.parametrize("shard_size", [16, 32])
def test_conversion_keeps_shard_metadata_whose_key_is_also_in_index(shard_size, tmp_path):
    header = {"step": "6", "final": "true", "tags": "none"}
    index = write_checkpoint(tmp_path, headers=[header, header])
    for _ in range(2):
        run_convert(index, index, f"--shard-size={shard_size}")
        actual = [read_header(shard) for shard in tmp_path.glob("*.safetensors")]
        assert actual == [header] * (32 // shard_size)
        assert json.loads(index.read_text())["metadata"].items() >= INDEX_METADATA.items()


@pytest.mark.parametrize("formats", [("np", "tf"), ("np", "pt"), ("pt", "np")])
def test_metadata_argument_overrides_metadata_of_each_shard(formats, tmp_path):
    index = write_checkpoint(tmp_path, headers=[{"format": value} for value in formats])
    run_convert(index, index, "--shard-size=16", "--metadata=format=pt")
    assert [read_header(tmp_path / shard)["format"] for shard in SHARDS] == ["pt", "pt"]


def test_tensor_selection_removes_total_parameters_from_index(tmp_path):
    run_convert(write_checkpoint(tmp_path), tmp_path / "w.safetensors", "--tensor=a")
    header = read_header(tmp_path / "w.safetensors")
    assert header["step"] == "7" and "total_parameters" not in header


@pytest.mark.parametrize("copy_checkpoint", [run_convert, load_and_save_weights, save_as_dict])
def test_conversion_keeps_unlisted_tensor(copy_checkpoint, tmp_path):
    index = write_checkpoint(tmp_path, {"unlisted": np.arange(3)})
    copy_checkpoint(index, index)
    [shard] = tmp_path.glob("*.safetensors")
    actual = safetensors.numpy.load_file(shard)
    assert set(actual) == {"a", "b", "unlisted"} and actual["unlisted"].tolist() == [0, 1, 2]


def test_conversion_keeps_unlisted_shard(tmp_path):
    index = tmp_path / INDEX
    safetensors.numpy.save_file({"a": np.ones(2), "b": np.ones(2)}, tmp_path / SHARDS[0])
    safetensors.numpy.save_file({"unlisted": np.ones(2)}, tmp_path / SHARDS[1])
    index.write_text(json.dumps({"weight_map": dict.fromkeys("ab", SHARDS[0])}))
    for _ in range(2):
        run_convert(index, index, "--shard-size=16")
        assert list(safetensors.numpy.load_file(tmp_path / SHARDS[1])) == ["unlisted"]
        assert list(dlferry.load_weights(index)) == ["a", "b"] and len(os.listdir(tmp_path)) == 4


def test_empty_sharded_save_deletes_replaced_shards(tmp_path):
    dlferry.save_weights({}, write_checkpoint(tmp_path))
    assert os.listdir(tmp_path) == [INDEX]


def test_save_rejects_safetensors_file_that_is_external_data(tmp_path):
    weight = onnx.numpy_helper.from_array(np.ones(512, np.float32), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
    onnx_ir.save_safetensors(onnx_ir.from_proto(model), tmp_path / "w.onnx")
    renamed = (tmp_path / "w.onnx").rename(tmp_path / "final.onnx")
    with pytest.raises(ValueError, match=r"cannot overwrite the weights of .*final\.onnx"):
        dlferry.save_weights({"other": np.zeros(512)}, tmp_path / "w.safetensors")
    assert onnx.load(renamed).graph.initializer[0].raw_data == weight.raw_data


def test_save_rejects_differing_duplicate_in_other_shard(tmp_path):
    index = write_checkpoint(tmp_path)
    tensors = {"a": np.ones(4, np.float32), "b": np.zeros(4, np.float32)}
    safetensors.numpy.save_file(tensors, tmp_path / SHARDS[0])
    assert dlferry.load_weights(index)["b"].numpy().tolist() == [1] * 4
    with pytest.raises(ValueError, match=f'tensor "b": shard "{SHARDS[0]}" has a second'):
        load_and_save_weights(index, index)
    assert sorted(os.listdir(tmp_path)) == [*SHARDS, INDEX]


def test_npz_stores_metadata_that_exceeds_zip_comment(tmp_path):
    path, metadata = tmp_path / "w.npz", {"vocabulary": "é" * 70_000}
    dlferry.save_weights({"__metadata__": np.arange(3)}, path, metadata=metadata)
    weights = dlferry.load_weights(path)
    assert weights.metadata == metadata and list(weights) == ["__metadata__"]
    assert np.load(path)["__metadata__"].tolist() == [0, 1, 2]


def test_npz_with_plain_text_comment_decodes_names(tmp_path):
    np.savez(tmp_path / "w.npz", **{"%2Fw": np.arange(3)})
    with zipfile.ZipFile(tmp_path / "w.npz", "a") as archive:
        archive.comment = b"dlferry: member names are percent-encoded"
    assert list(dlferry.load_weights(tmp_path / "w.npz")) == ["/w"]


def test_conversion_to_pb_keeps_metadata(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "w.safetensors", {"step": "7"})
    run_convert(tmp_path / "w.safetensors", tmp_path / "w.pb")
    [entry] = onnx.load_tensor(tmp_path / "w.pb").metadata_props
    assert (entry.key, entry.value) == ("step", "7")


def test_save_weights_consumes_capsule_once(tmp_path):
    array, path = np.arange(3), tmp_path / "w.npz"
    dlferry.save_weights({"": array.__dlpack__()}, path)
    assert is_identical(np.load(path)["arr_0"], array)


def test_save_weights_rejects_empty_name_that_collides_with_arr_0(tmp_path):
    array, path = np.arange(3), tmp_path / "w.npz"
    dlferry.save_weights({"": array}, path)
    with pytest.raises(dlferry.Error, match="arr_0"):
        dlferry.save_weights({"": -array, "arr_0": -array}, path)
    assert is_identical(np.load(path)["arr_0"], array)


def test_load_weights_reads_npz_with_non_array_member(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.arange(3))
    with zipfile.ZipFile(tmp_path / "w.npz", "a") as archive:
        archive.writestr("meta.pkl", b"N.")
    weights = dlferry.load_weights(tmp_path / "w.npz")
    assert list(weights) == list(np.load(tmp_path / "w.npz"))
    assert weights["w"].numpy().tolist() == [0, 1, 2]
    with pytest.raises(dlferry.Error, match=r"meta\.pkl"):
        weights["meta.pkl"]


@pytest.fixture
def tensor_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save_tensor(onnx.TensorProto(data_type=1, float_data=[2], doc_string="kept"), "x.pb")
    return "x.pb"


def test_convert_adds_metadata(tensor_file):
    run_convert(tensor_file, "y.pb", "--metadata", "n=1")
    assert onnx.load_tensor("y.pb").metadata_props[0].value == "1"


def test_convert_keeps_doc_string(tensor_file):
    run_convert(tensor_file, "y.pb", "--metadata", "n=1")
    assert onnx.load_tensor("y.pb").doc_string == "kept"


def test_convert_accepts_repeated_tensor_flag(tensor_file):
    run_convert(tensor_file, "y.npy", "--tensor=x", "--tensor=x")
    assert np.load("y.npy") == 2


def test_convert_writes_to_file_descriptor(tensor_file):
    run_convert(tensor_file, "y.npy")
    with open("stream", "wb") as stream:
        run_convert("y.npy", f"/dev/fd/{stream.fileno()}")
    assert np.load("stream") == 2


def test_save_weights_preserves_access_control_list(tmp_path):
    path, name = tmp_path / "w.safetensors", "system.posix_acl_access"
    dlferry.save_weights({"w": b"old"}, path)
    # The ACL lets the owner write and user 1234 read, and denies the group despite the mode bits.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, name, acl)
    dlferry.save_weights({"w": b"new"}, path)
    assert os.getxattr(path, name) == acl


@pytest.mark.parametrize("source", ["generator", "functions", "mapping of functions"])
@pytest.mark.parametrize("name", ["w.safetensors", "w.npz", INDEX, "w.npy", "w.pb"])
def test_save_weights_streams_same_files_as_from_dict(source, name, tmp_path):
    arrays = {"t": np.eye(3, 200_000, dtype="i1").T, "empty": np.ones((0, 2)), "x": np.float32(2)}
    options = {INDEX: {"shard_size": 100}, "w.npy": {"metadata": None}}.get(name, {})
    if name in ("w.npy", "w.pb"):
        arrays = {"t": arrays["t"]}
    elif name == "w.npz":
        arrays["words"] = np.array(["a", "bé"])
    references = []

    def make_array(key):
        assert all(reference() is None for reference in references)
        array = np.array(arrays[key])
        references.append(weakref.ref(array))
        return array

    functions = {key: partial(make_array, key) for key in arrays}
    weights = {
        "generator": ((key, make_array(key)) for key in arrays),
        "functions": functions,
        "mapping of functions": MappingProxyType(functions),
    }[source]
    contents = []
    for directory, values in (tmp_path / "actual", weights), (tmp_path / "expected", arrays):
        directory.mkdir()
        dlferry.save_weights(values, directory / name, **{"metadata": {"a": "b"}} | options)
        contents.append({path.name: path.read_bytes() for path in directory.iterdir()})
    assert contents[0] == contents[1] and len(references) == len(arrays)


def test_save_weights_allows_generator_to_reuse_its_array(tmp_path):
    def generate_pairs(array):
        for index in range(3):
            array[:] = index
            yield str(index), array

    dlferry.save_weights(generate_pairs(np.zeros(2)), tmp_path / "w.safetensors")
    actual = safetensors.numpy.load_file(tmp_path / "w.safetensors")
    np.testing.assert_equal(actual, {"0": [0, 0], "1": [1, 1], "2": [2, 2]})


def test_save_weights_accepts_empty_iterable(tmp_path):
    dlferry.save_weights(iter([]), tmp_path / "w.safetensors")
    assert safetensors.numpy.load_file(tmp_path / "w.safetensors") == {}


def test_save_weights_preserves_existing_file_on_generator_error(tmp_path):
    path = tmp_path / "w.safetensors"
    dlferry.save_weights({"w": b"old"}, path)
    with pytest.raises(ZeroDivisionError):
        dlferry.save_weights(((str(n), np.ones(1 // n)) for n in (1, 0)), path)
    assert list(dlferry.load_weights(path)) == ["w"] and os.listdir(tmp_path) == [path.name]


class ComputedMapping(Mapping):
    def __init__(self, compute_value):
        self.compute, self.calls = compute_value, 0

    def __iter__(self):
        return iter("abc")

    def __len__(self):
        return 3

    def __getitem__(self, name):
        self.calls += 1
        return self.compute(self.calls)


def test_save_weights_preserves_existing_file_on_mapping_error(tmp_path):
    def make_failing_compute(error):
        def compute_value(call):
            if call == 5:
                raise error
            return np.ones(2)

        return compute_value

    path = tmp_path / "w.safetensors"
    dlferry.save_weights(ComputedMapping(lambda _: np.ones(2)), path)
    original_bytes = path.read_bytes()
    with pytest.raises(dlferry.Error, match=r'tensor "b".*no more') as caught:
        dlferry.save_weights(ComputedMapping(make_failing_compute(OSError("no more"))), path)
    assert isinstance(caught.value.__cause__, OSError)
    with pytest.raises(KeyboardInterrupt):
        dlferry.save_weights(ComputedMapping(make_failing_compute(KeyboardInterrupt())), path)
    with pytest.raises(dlferry.Error, match=r'tensor "a".*float64\[1\]'):
        dlferry.save_weights(ComputedMapping(np.ones), path)
    assert path.read_bytes() == original_bytes and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("mapping", "name", "options", "builtin_type", "message"),
    [
        (5, "w.npz", {}, TypeError, "must be a mapping or an iterable of pairs, not int"),
        ([np.ones(2)], "w.npz", {}, TypeError, r"\(name, array\) pairs, got .*ndarray"),
        ([("w", np.ones(1))] * 2, "w.npz", {}, ValueError, 'several tensors are named "w"'),
        ({"w": lambda: None}, "w.npz", {}, TypeError, 'tensor "w".*None'),
        ([("w", pytest.fail)], "w.onnx", {}, ValueError, "w.onnx.*safetensors"),
        ({1: np.ones(1)}, "w.npz", {}, TypeError, "name must be a str, not int"),
        ({"lr": 0.1}, "w.npz", {}, TypeError, 'tensor "lr".*float'),
        ({"w": np.ones(1)}, "w.npz", {"metadata": {"step": 7}}, TypeError, '"step" must be a str'),
        ({"w": np.ones(1)}, "w.onnx", {}, ValueError, "w.onnx.*safetensors"),
        ({"w": np.ones(1, "c16")}, INDEX, {}, TypeError, '"w".*complex128'),
        ({"w": np.ones(1)}, INDEX, {"shard_size": "large"}, ValueError, "be a size.*got 'large'"),
        ({"w": np.ones(1)}, INDEX, {"shard_size": -1}, ValueError, "be a size.*got -1"),
        ({"w": np.ones(1)}, "w.safetensors", {"shard_size": 9}, ValueError, INDEX),
    ],
)
def test_save_weights_rejects_invalid_argument_without_writing(
    mapping, name, options, builtin_type, message, tmp_path
):
    with pytest.raises(dlferry.Error, match=message) as caught:
        dlferry.save_weights(mapping, tmp_path / name, **options)
    assert isinstance(caught.value, builtin_type) and not list(tmp_path.iterdir())
