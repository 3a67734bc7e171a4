"""`compare` and `diff` on checkpoints, and the summary of `inspect`."""

import json
import math

import dlferry
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from common import EXAMPLE, make_serialized_model
from dlferry._native import _run_command


@pytest.fixture
def run_command(capfd):
    def run(*arguments, exit_code=0):
        assert _run_command(list(map(str, arguments))) == exit_code
        return capfd.readouterr().out

    return run


def test_compare_measures_each_tensor_across_formats(tmp_path, run_command):
    a, b = np.random.default_rng(0).standard_normal((2, 5, 7), np.float32)
    first = {"same": a, "other": a, "half": a, "shape": a, "integer": a, "removed": a}
    second = {"same": a, "other": b, "half": a.astype("f2"), "shape": a.T, "added": a}
    second["integer"] = a.astype("i4")
    paths = tmp_path / "first.npz", tmp_path / "second.bin"
    np.savez(paths[0], **first)
    torch.save({name: torch.from_numpy(array).clone() for name, array in second.items()}, paths[1])

    comparison = dlferry.compare(*paths)
    assert not comparison.matches
    assert list(comparison.tensors) == [*first, "added"]
    assert {change.name for change in comparison.changes} == {*first, "added"} - {"same"}
    for name in ["same", "other", "half"]:
        x, y = (arrays[name].astype("f8").ravel() for arrays in [first, second])
        difference = comparison.tensors[name]
        assert difference.largest == np.abs(x - y).max()
        cosine = x @ y / np.linalg.norm(x) / np.linalg.norm(y)
        assert difference.cosine_similarity == pytest.approx(cosine, abs=1e-12)
    for name, mismatch in {
        "shape": "got float32[7, 5], expected float32[5, 7]",
        "integer": "got int32[5, 7], expected float32[5, 7]",
        "removed": "only in the first, float32[5, 7]",
        "added": "only in the second, float32[5, 7]",
    }.items():
        difference = comparison.tensors[name]
        assert (difference.largest, difference.cosine_similarity) == (math.inf, None)
        assert difference.mismatch == mismatch

    text = run_command("diff", *paths, exit_code=1)
    assert all(f'"{change.name}"' in text for change in comparison.changes)
    assert f"{comparison.tensors['other'].cosine_similarity:.6f}" in text
    report = json.loads(run_command("diff", *paths, "--json", exit_code=1))
    assert report["tensors"][1]["largest_difference"] == comparison.tensors["other"].largest


@pytest.mark.parametrize(
    "dtype", ["f8", "f4", "f2", "i1", "u4", "i8", ml_dtypes.int4, ml_dtypes.float6_e2m3fn]
)
@pytest.mark.parametrize("atol", [0, 1])
def test_compare_accumulates_across_chunks(dtype, atol):
    # The first chunk is equal, and the last one is not a whole number of vector lanes.
    x, y = np.random.default_rng(0).integers(0, 7, (2, 3 * 8192 + 3)).astype("f8")
    y[:9000], x[-1], y[-1] = x[:9000], 0, 7
    comparison = dlferry.compare({"w": x.astype(dtype)}, {"w": y.astype(dtype)}, atol=atol)
    difference = comparison.tensors["w"]
    indices = np.flatnonzero(np.abs(x - y) > (0 if "int" in np.dtype(dtype).name else atol))
    assert difference.mismatch.startswith(
        f"{indices.size} of {x.size} values differ; value {indices[0]} is"
    )
    assert difference.largest == 7
    cosine = x @ y / np.linalg.norm(x) / np.linalg.norm(y)
    assert difference.cosine_similarity == pytest.approx(cosine, abs=1e-12)


@pytest.mark.parametrize(
    ("first", "second", "largest"), [(0.0, -0.0, 0), (1, np.nan, np.inf), (np.inf, 1, np.inf)]
)
def test_compare_counts_special_value_after_first_mismatch(first, second, largest):
    x, y = np.zeros((2, 9000), "f4")
    y[0], x[-1], y[-1] = -0.0, first, second
    difference = dlferry.compare({"w": x}, {"w": y}).tensors["w"]
    assert difference.mismatch.startswith("2 of 9000 values differ; value 0 is")
    assert difference.largest == largest


def test_compare_accepts_other_dtype_only_with_tolerance():
    array = np.linspace(0, 1, 50, dtype="f4")
    first, second = {"w": array}, {"w": array.astype("f2")}
    assert not dlferry.compare(first, second)
    assert not dlferry.compare(first, second, atol=1e-6)
    comparison = dlferry.compare(first, second, atol=1e-3)
    assert comparison.matches
    assert comparison.largest_difference == np.abs(array - second["w"]).max()


def test_compare_accepts_any_source_of_weights(tmp_path):
    model = EXAMPLE / "model.onnx"
    weights = dlferry.load_weights(model)
    dlferry.save_weights(weights, tmp_path / "model.safetensors.index.json", shard_size=8)
    for source in [model, model.read_bytes(), dlferry.Model(model), weights, dict(weights)]:
        comparison = dlferry.compare(source, tmp_path)
        assert (comparison.matches, set(comparison.tensors)) == (True, set(weights))
    with pytest.raises(ValueError, match="two models"):
        dlferry.compare(model, tmp_path, check=2)


def test_diff_pairs_unnamed_tensor_with_only_tensor(tmp_path, run_command):
    np.save(tmp_path / "x.npy", dlferry.load_tensor(EXAMPLE / "input_0.pb").numpy())
    assert "the same" in run_command("diff", tmp_path / "x.npy", EXAMPLE / "input_0.pb")


def test_inspect_summarizes_long_list(tmp_path, run_command):
    path = tmp_path / "model.safetensors"
    arrays = {f"layer.{index}.w": np.ones((5, 5), "f4") for index in range(50)}
    safetensors.numpy.save_file(arrays | {"n" * n: np.ones(1, "i1") for n in range(1, 41)}, path)
    summary = run_command("inspect", path)
    assert all(text in summary for text in ["1,290 parameters", "layer.*.w (50)", "and 9 more"])
    assert all(name in run_command("inspect", path, "--all") for name in arrays)
    report = json.loads(run_command("inspect", path, "--json"))
    assert (report["parameters"], len(report["tensors"])) == (1290, 90)


def test_inspect_counts_tied_parameters_once(tmp_path, run_command):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
    model[1].weight = model[0].weight
    torch.save(model.state_dict(), tmp_path / "model.pth")
    report = json.loads(run_command("inspect", tmp_path / "model.pth", "--json"))
    assert report["parameters"] == sum(parameter.numel() for parameter in model.parameters())


def test_inspect_marks_weight_that_is_input(tmp_path, run_command):
    weights = [onnx.numpy_helper.from_array(np.ones(3, "f4"), name) for name in "ab"]
    node, path = onnx.helper.make_node("Add", ["a", "b"], ["y"]), tmp_path / "model.onnx"
    path.write_bytes(make_serialized_model([node], ["b"], ["y"], weights=weights))
    lines = run_command("inspect", path).splitlines()
    assert [line.split()[0] for line in lines if "also an input" in line] == ["b"]
    report = json.loads(run_command("inspect", path, "--json"))
    assert [tensor["is_input"] for tensor in report["tensors"]] == [False, True]
    assert report["parameters"] == 6
