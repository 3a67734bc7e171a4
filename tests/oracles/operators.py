"""Checks the outputs of single operators against NumPy."""

import numpy as np


def check_operator_outputs(path):
    actual = np.load(path)
    x = actual["x"]
    expected = {
        "x": x,
        "transpose_0": x.T,
        "clip_0": np.minimum(x, 2),
        "old_clip_0": np.minimum(x, 2),
        "top_0": -np.sort(-x)[:, :2],
        "top_1": np.argsort(-x)[:, :2],
        "split_0": x[:1],
        "split_1": x[1:],
        "full_0": np.full(2, 7, "u1"),
        "binary_0": (x > 2).astype("f4"),
    }
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)
