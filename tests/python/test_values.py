"""Tests the conversion of NumPy arrays, strings, lists, sequences and ZipMap outputs in a run."""

import gc
import sys
import weakref

import dlferry
import numpy as np
import onnx.parser
import onnxruntime
import pytest
from common import get_address

NUMPY_TYPES = "?bBhHiIlLqQefdFD"
STRINGS = ["", "a", "a\0b", "é", "日本語", "\U0001f600", "longer than a short string"]


def parse_model(text):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(f"{header} {text}").SerializeToString()


def run_identity(value_type, x, **options):
    model = parse_model(f"g ({value_type} x) => ({value_type} y) {{ y = Identity(x) }}")
    return dlferry.Session(model, threads=1, arrays="numpy").run(None, {"x": x}, **options)[0]


def make_zip_map_model(
    labels, scores="float[] x", nodes="y = {zip_map}(x)", outputs="", score="float"
):
    key, name = ("string", "strings") if isinstance(labels[0], str) else ("int64", "int64s")
    zip_map = f"ai.onnx.ml.ZipMap<classlabels_{name} = {labels}>".replace("'", '"')
    body = nodes.format(zip_map=zip_map)
    return parse_model(f"g ({scores}) => (seq(map({key}, {score})) y{outputs}) {{ {body} }}")


def list_entries(rows):
    return [list(row.items()) for row in rows]


@pytest.fixture(autouse=True)
def load_numpy_abi():
    """The first array of a process is imported through DLPack, and later ones directly."""
    dlferry.as_tensor(np.zeros(1))


@pytest.mark.parametrize("code", NUMPY_TYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (1,) * 7])
def test_as_tensor_and_numpy_round_trip_without_copy(code, shape):
    array = np.ones(shape, code)
    tensor, expected = dlferry.as_tensor(array), dlferry.from_dlpack(array)
    assert (tensor.dtype, tensor.shape) == (expected.dtype, shape)
    result = tensor.numpy()
    assert result.dtype.type is np.dtype(array.dtype.name).type
    assert result.flags.writeable
    assert result.flags.c_contiguous
    assert np.array_equal(result, array)
    assert array.size == 0 or get_address(result) == get_address(array)


def test_as_tensor_retains_one_reference_to_array():
    array = np.arange(3.0)
    reference_count, weak_array = sys.getrefcount(array), weakref.ref(array)
    result = dlferry.as_tensor(array).numpy()
    assert sys.getrefcount(array) == reference_count + 1
    del array
    assert result.tolist() == [0, 1, 2]
    del result
    gc.collect()
    assert weak_array() is None


@pytest.mark.parametrize("dtype", ["bool", "float16", "int64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (4, 8), (3, 11), (257,)])
def test_run_returns_small_arrays_that_are_distinct_and_writable(dtype, shape):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    items = run_identity(f"seq({dtype}[])", [x, x])
    for y in [run_identity(f"{dtype}[]", x), *items]:
        assert (y.dtype, y.shape, y.tolist()) == (x.dtype, shape, x.tolist())
        assert y.flags.writeable
        assert not np.shares_memory(x, y)
    assert not np.shares_memory(*items)


def test_numpy_allows_setflags_only_on_writable_memory():
    array = np.arange(3.0)
    writable = dlferry.as_tensor(array).numpy()
    writable.setflags(write=False)
    writable.setflags(write=True)
    array.setflags(write=False)
    read_only = dlferry.as_tensor(array).numpy()
    assert (writable.flags.writeable, read_only.flags.writeable) == (True, False)
    with pytest.raises(ValueError, match="WRITEABLE"):
        read_only.setflags(write=True)


@pytest.mark.parametrize(
    "x",
    [
        np.array([STRINGS, STRINGS[::-1]], object),
        np.array([STRINGS, STRINGS[::-1]], object).T,
        np.array([STRINGS] * 3, object),
        np.array([["", "a", "é", "\udcff"] * 5] * 2, object).T,
        np.array([""] * 20, object),
        np.array(["a" * 100] * 20, object),
        np.array(STRINGS),
        np.array(STRINGS)[::-2],
        np.array(STRINGS).astype(">U30"),
        np.array(STRINGS, "T"),
        np.array([np.str_("a"), "b"], object),
        np.array("a", object),
        np.array(["a", "\udcff"]),
        np.array(["a", "\udcff"], object),
        np.empty((0, 2), object),
        STRINGS,
        (STRINGS, tuple(STRINGS)),
        [np.array(STRINGS)],
        [[], []],
        "a",
    ],
)
def test_run_returns_strings_unchanged(x):
    y, expected = run_identity("string[]", x), np.array(x, object)
    assert (y.dtype, y.shape, y.tolist()) == (object, expected.shape, expected.tolist())


@pytest.mark.parametrize("x", [[b"a", b"\xff"], np.array([b"a", b"\xff"])])
def test_run_decodes_bytes_with_surrogates(x):
    assert run_identity("string[]", x).tolist() == ["a", "\udcff"]


@pytest.mark.parametrize(
    "x", [["a", 1], ["a", ["b"]], [["a"], "b"], np.array(["a", None], object), np.empty(1, object)]
)
def test_run_rejects_non_string_element(x):
    with pytest.raises(TypeError, match='input "x": expected strings, but got'):
        run_identity("string[]", x)


@pytest.mark.parametrize(
    ("name", "dtype", "x"),
    [
        ("float", np.float32, [[0.1, 2], (True, -np.inf)]),
        ("float", np.float32, [2**24 + 1, 2**70, np.float64(0.1)]),
        ("float", np.float32, [np.arange(2, dtype=np.float32)]),
        ("float", np.float32, [[], []]),
        ("float16", np.float16, [0.1, 2]),
        ("double", np.float64, 0.1),
        ("int8", np.int8, [-128, 127, True]),
        ("int64", np.int64, [-(2**63), 2**63 - 1, 2.0]),
        ("uint64", np.uint64, [0, 2**64 - 1]),
        ("bool", np.bool_, [True, 0, 1]),
    ],
)
def test_run_converts_list_as_numpy_does(name, dtype, x):
    y, expected = run_identity(f"{name}[]", x), np.array(x, dtype)
    assert (y.dtype, y.shape, y.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    ("name", "x"),
    [("float", [1e39]), ("int8", [128]), ("uint32", [-1]), ("int64", [0.5]), ("bool", [2])],
)
def test_run_rejects_list_value_that_does_not_fit(name, x):
    with pytest.raises(ValueError, match="do not fit"):
        run_identity(f"{name}[]", x)


@pytest.mark.parametrize("x", [[[1, 2], [3]], [[1], [2, 3]], [1, [2]], [[1], 2], [[], [1]]])
def test_run_rejects_ragged_list(x):
    with pytest.raises(ValueError, match="inhomogeneous"):
        run_identity("float[]", x)


@pytest.mark.parametrize("lengths", [[], [0, 3], [20_000, 1]])
def test_run_returns_sequence_of_independent_arrays(lengths):
    x = [np.arange(length, dtype=np.float32) for length in lengths]
    for _ in range(2):
        y = run_identity("seq(float[n])", x)
        assert [item.tolist() for item in y] == [item.tolist() for item in x]
        assert all(item.flags.writeable for item in y)
        assert not any(map(np.shares_memory, x, y))


@pytest.mark.parametrize("labels", [[7, -1, 3], ["é", "b", "B"], [5, 5, 1], ["a", "b", "a"]])
@pytest.mark.parametrize("shape", [(3,), (0, 3), (4, 3)])
@pytest.mark.parametrize("nodes", ["y = {zip_map}(x)", "s = Softmax(x) y = {zip_map}(s)"])
def test_zip_map_output_matches_onnxruntime(labels, shape, nodes):
    model = make_zip_map_model(labels, nodes=nodes)
    feeds = {"x": np.random.default_rng(0).random(shape, np.float32)}
    [expected] = onnxruntime.InferenceSession(model).run(None, feeds)
    for copy in None, False:
        [actual] = dlferry.Session(model, threads=1).run(None, feeds, copy=copy)
        assert list_entries(actual) == list_entries(expected)


@pytest.mark.parametrize("score", ["float", "float[]"])
def test_zip_map_output_is_independent_of_load_options(score, tmp_path):
    model = make_zip_map_model(
        [2, 1], "float[n, 2] x", "s = Neg(x) y = {zip_map}(s)", ", float[n, 2] s", score
    )
    path, optimized = tmp_path / "model.onnx", tmp_path / "optimized.onnx"
    path.write_bytes(model)
    sessions = [
        dlferry.Session(model, save_optimized=optimized),
        dlferry.Session(path),
        dlferry.Session(dlferry.Model(path)),
        dlferry.Session(path, cache=tmp_path / "cache"),
        dlferry.Session(path, cache=tmp_path / "cache"),
    ]
    assert "ZipMap" in [node.op_type for node in onnx.load(optimized).graph.node]
    for session in sessions:
        assert repr(session) == repr(sessions[0])
        y, s, second_y = session.run(["y", "s", "y"], {"x": [[1, 2]]})
        assert y == second_y == [{1: -2, 2: -1}]
        assert y[0] is not second_y[0]
        assert s.tolist() == [[-1, -2]]


@pytest.mark.parametrize("shape", [(), (2,), (3, 2), (1, 1, 3)])
def test_zip_map_rejects_scores_that_do_not_match_labels(shape):
    session = dlferry.Session(make_zip_map_model([1, 2, 3]))
    with pytest.raises(RuntimeError, match='output "y": ZipMap has 3 labels'):
        session.run(None, {"x": np.ones(shape, np.float32)})
