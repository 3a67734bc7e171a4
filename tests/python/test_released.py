"""Tests that the files of each release still load with every tensor and all metadata."""

import pickle
import shutil
from pathlib import Path

import contents
import dlferry
import numpy as np
import pytest

RELEASED = Path(contents.__file__).parent


@pytest.fixture(params=["format-1", "format-2"])
def directory(request):
    return RELEASED / request.param


def assert_same_tensors(tensors, arrays):
    assert sorted(tensors) == sorted(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].numpy(), array, name, strict=True)


@pytest.mark.parametrize("name", [*contents.MODELS, *contents.ARCHIVES])
def test_load_weights_reads_every_tensor(directory, name):
    assert_same_tensors(dlferry.load_weights(directory / name), contents.WEIGHTS)


@pytest.mark.parametrize("name", [*contents.MODELS, *contents.ARCHIVES])
def test_load_weights_maps_large_tensor(directory, name):
    assert dlferry.load_weights(directory / name, copy=False)["w"].readonly


@pytest.mark.parametrize("name", contents.CHECKPOINTS)
def test_load_weights_reads_checkpoint_with_metadata(name):
    expected_weights, expected_metadata = contents.CHECKPOINTS[name]
    weights = dlferry.load_weights(RELEASED / "format-2" / name)
    assert_same_tensors(weights, expected_weights)
    assert weights.metadata == expected_metadata


@pytest.mark.parametrize("name", contents.CONVERTED)
def test_load_weights_reads_metadata_props(name):
    weights = dlferry.load_weights(RELEASED / "format-2" / name)
    assert_same_tensors(weights, contents.CONVERTED[name])
    assert weights.metadata == contents.METADATA


@pytest.mark.parametrize(("name", "data_file"), contents.MODELS.items())
def test_session_runs_released_model_across_in_place_fold(directory, name, data_file, tmp_path):
    for file in filter(None, [name, data_file]):
        shutil.copy(directory / file, tmp_path)
    x = np.array([[1, 2, 3]], np.float32)
    for _ in range(2):
        [y] = dlferry.Session(tmp_path / name).run(None, {"x": x})
        np.testing.assert_array_equal(y.numpy(), x @ contents.WEIGHTS["w"], strict=True)
        dlferry.fold(tmp_path / name, tmp_path / name)


@pytest.mark.parametrize(("file", "name"), contents.SINGLE_TENSOR_FILES.items())
def test_load_tensor_reads_single_tensor(directory, file, name):
    assert_same_tensors(
        {name: dlferry.load_tensor(directory / file)}, {name: contents.PICKLED[name]}
    )


@pytest.mark.parametrize("protocol", contents.PROTOCOLS)
def test_pickle_loads_tensors(directory, protocol):
    pickled = (directory / f"protocol-{protocol}.pickle").read_bytes()
    assert_same_tensors(pickle.loads(pickled), contents.PICKLED)


def test_pickle_loads_out_of_band_buffer(directory):
    frame = (directory / "out-of-band.pickle").read_bytes()
    buffer = (directory / "out-of-band.buffer").read_bytes()
    assert_same_tensors({"w": pickle.loads(frame, buffers=[buffer])}, {"w": contents.WEIGHTS["w"]})
