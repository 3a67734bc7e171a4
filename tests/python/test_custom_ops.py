import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import dlferry
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

X = np.array([[1, -2, 3], [4, 5, -6]], np.float32)


def make_model(body, version=1, output="float[] y"):
    header = f'<ir_version: 10, opset_import: ["" : 21, "demo" : {version}]>'
    return parser.parse_model(
        f"{header} g (float[n, 3] x) => ({output}) {{ {body} }}"
    ).SerializeToString()


def make_unary_op(function, **options):
    return dlferry.custom_op(
        domain="demo", name="Test", inputs=["float32"], outputs=["float32"], **options
    )(function)


@dlferry.custom_op(domain="demo", name="Scale", inputs=["float32"], outputs=["float32"])
def scale_tensor(x, *, alpha: float = 1.0):
    return alpha * np.asarray(x)


def test_custom_op_with_numpy_or_pytorch_kernel_matches_onnxruntime():
    import torch

    leaky_relu = make_unary_op(
        lambda x: torch.nn.functional.leaky_relu(torch.from_dlpack(x), 0.25).T
    )
    custom_model = make_model("t = demo.Scale <alpha = 0.3> (x) y = demo.Test(t)")
    reference_model = make_model(
        "a = Constant <value_float = 0.3> () t = Mul(x, a) "
        "u = LeakyRelu <alpha = 0.25> (t) y = Transpose(u)"
    )
    [y] = dlferry.Session(custom_model, ops=[scale_tensor, leaky_relu]).run(None, {"x": X})
    [expected] = onnxruntime.InferenceSession(reference_model).run(None, {"x": X})
    np.testing.assert_array_equal(y, expected, strict=True)


def test_custom_op_is_callable_as_function():
    np.testing.assert_array_equal(scale_tensor(X, alpha=2), 2 * X)


def test_kernel_may_retain_copied_input():
    retained_inputs = []
    session = dlferry.Session(
        make_model("t = Neg(x) y = demo.Test(t)"),
        ops=[make_unary_op(lambda x: retained_inputs.append(x) or x)],
    )
    for step in range(20):
        session.run(None, {"x": X + step})
    del session
    np.testing.assert_array_equal(retained_inputs, [-(X + step) for step in range(20)])


def test_borrowed_input_shares_caller_memory():
    observed = []
    inspecting_op = make_unary_op(
        lambda x: observed.append((x.data_ptr, x.readonly)) or x, borrow=True
    )
    np.testing.assert_array_equal(dlferry.run_op(inspecting_op, X)[0], X)
    assert observed == [(X.ctypes.data, True)]


def test_run_fails_if_kernel_retains_borrowed_input():
    observed = []
    retaining_op = make_unary_op(lambda x: observed.append(np.asarray(x)) or x, borrow=True)
    with pytest.raises(dlferry.Error, match="kept a borrowed input"):
        dlferry.run_op(retaining_op, X)


def test_borrowing_kernel_error_has_no_cause():
    with pytest.raises(dlferry.Error, match="ZeroDivisionError") as raised:
        dlferry.run_op(make_unary_op(lambda x: 1 / 0, borrow=True), X)
    assert raised.value.__cause__ is None


def test_kernel_exception_becomes_run_error_with_traceback():
    def raise_key_error(x):
        raise KeyError("no such thing")

    session = dlferry.Session(
        make_model("[the_node] y = demo.Test(x)"), ops=[make_unary_op(raise_key_error)]
    )
    with pytest.raises(
        dlferry.Error, match=r"(?s)the_node.*demo\.Test.*no such thing.*in raise_key_error"
    ) as raised:
        session.run(None, {"x": X})
    assert isinstance(raised.value.__cause__, KeyError)


def test_kernel_keyboard_interrupt_propagates():
    def raise_interrupt(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dlferry.run_op(make_unary_op(raise_interrupt), X)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (X.astype(float), "expected float32, but got float64"),
        (None, "did not set output 0"),
        ("text", "expected an array"),
    ],
)
def test_run_op_rejects_invalid_kernel_result(result, message):
    with pytest.raises(dlferry.Error, match=message):
        dlferry.run_op(make_unary_op(lambda x: result), X)


def test_kernel_attributes_are_converted_to_annotated_types():
    observed = []

    def record_attributes(
        x,
        *,
        f: float,
        flag: bool,
        s: "str | None" = None,
        raw: bytes,
        ints: Sequence[int],
        floats: list[float],
        words,
        w: dlferry.Tensor,
        absent=7,
    ):
        observed.append(
            (f, flag, s, raw, ints, floats, words, w.numpy().tolist(), w.readonly, absent)
        )
        return x

    attributes = {
        "f": 0.5,
        "flag": True,
        "s": "größe",
        "raw": b"\xff",
        "ints": [1, 2],
        "floats": [1, 2.5],
        "words": ["a", ""],
    }
    w = np.array([[3]], np.int8)
    node = helper.make_node(
        "Test", ["x"], ["y"], domain="demo", w=numpy_helper.from_array(w), **attributes
    )
    proto = onnx.load_from_string(make_model("y = demo.Test(x)"))
    proto.graph.node[0].CopyFrom(node)
    dlferry.Session(proto.SerializeToString(), ops=[make_unary_op(record_attributes)]).run(
        None, {"x": X}
    )
    dlferry.run_op(make_unary_op(record_attributes), X, w=w, attributes=attributes)
    assert (
        observed
        == [(0.5, True, "größe", b"\xff", (1, 2), [1.0, 2.5], ["a", ""], [[3]], True, 7)] * 2
    )


def test_run_op_rejects_missing_attribute():
    with pytest.raises(ValueError, match=r'demo\.Test: attribute "alpha" is missing'):
        dlferry.run_op(make_unary_op(lambda x, *, alpha: x), X)


def test_run_op_rejects_attribute_of_other_type():
    with pytest.raises(TypeError, match='attribute "alpha": expected float, but got str'):
        dlferry.run_op(scale_tensor, X, alpha="2")
    with pytest.raises(TypeError, match='attribute "alpha": expected all numbers or all strings'):
        dlferry.run_op(scale_tensor, X, alpha=[1, "2"])


def test_class_kernel_is_constructed_once_per_node():
    constructor_arguments = []

    class Shift:
        def __init__(self, *, by: float):
            constructor_arguments.append(by)
            self.by = by

        def __call__(self, x):
            return np.asarray(x) + self.by

    session = dlferry.Session(
        make_model("t = demo.Test <by = 1.0> (x) y = demo.Test <by = 2.0> (t)"),
        ops=[make_unary_op(Shift)],
    )

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: session.run(None, {"x": X}), range(80)))
    assert sorted(constructor_arguments) == [1, 2]


def test_class_kernel_runs_concurrently():
    barrier, results = threading.Barrier(4, timeout=60), {}

    class Shift:
        def __init__(self, *, by: float):
            self.by = by

        def __call__(self, x):
            barrier.wait()
            return np.asarray(x) + self.by

    session = dlferry.Session(
        make_model("t = demo.Test <by = 1.0> (x) y = demo.Test <by = 2.0> (t)"),
        ops=[make_unary_op(Shift)],
    )

    def run_session(index):
        results[index] = [session.run(None, {"x": X * index})[0] for _ in range(20)]

    threads = [threading.Thread(target=run_session, args=[index]) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index in range(4):
        np.testing.assert_array_equal(results[index], [X * index + 3] * 20)


@dlferry.custom_op(domain="demo", inputs=["any", "string?", "mixed*"], outputs=["string", "int64*"])
def describe_inputs(first, label, *rest):
    text = np.array([first.dtype, "none" if label is None else label.numpy().item()])
    return text, *[np.array(tensor.nbytes) for tensor in rest]


def test_custom_op_accepts_variadic_inputs_of_any_dtype():
    half = X.astype(ml_dtypes.bfloat16)
    text, *sizes = dlferry.run_op(describe_inputs, half, None, X, half, outputs=3)
    assert (text.numpy().tolist(), [size.numpy().item() for size in sizes]) == (
        ["bfloat16", "none"],
        [24, 12],
    )


def test_custom_op_receives_optional_input():
    assert dlferry.run_op(describe_inputs, X, np.array("hi"))[0].numpy().tolist() == [
        "float32",
        "hi",
    ]


def test_run_op_rejects_wrong_variadic_result_count():
    with pytest.raises(dlferry.Error, match="expected 1 results, but got 2"):
        dlferry.run_op(describe_inputs, X, None, X)


def test_session_selects_custom_op_by_opset_version():
    old_op = make_unary_op(lambda x: np.zeros(1, "f4"), versions=range(1, 3))
    new_op = make_unary_op(
        lambda x: np.ones((2, 5, 1), "f4"),
        versions=range(3, 9),
        infer=lambda x, *, k=0: (x[0], k, None),
    )
    sessions = [
        dlferry.Session(make_model("y = demo.Test <k = 5> (x)", version), ops=[old_op, new_op])
        for version in (2, 3)
    ]
    assert [session.outputs[0].shape for session in sessions] == [None, ("n", 5, None)]
    assert [session.run(None, {"x": X})[0].numpy().sum() for session in sessions] == [0, 10]


def test_session_reports_shape_rule_exception():
    with pytest.raises(dlferry.Error, match="ZeroDivisionError"):
        dlferry.Session(
            make_model("y = demo.Test(x)"), ops=[make_unary_op(lambda x: x, infer=lambda x: 1 / 0)]
        )


def test_custom_op_rejects_unknown_dtype():
    with pytest.raises(TypeError, match="floot"):
        dlferry.custom_op(domain="demo", inputs=["floot"], outputs=["any"])(lambda x: x)


def test_session_rejects_undecorated_function():
    with pytest.raises(
        TypeError, match="expected a CustomOp or a library's path, but got function"
    ):
        dlferry.Session(make_model("y = Neg(x)"), ops=[lambda x: x])


def test_session_rejects_missing_operator_library():
    with pytest.raises(FileNotFoundError, match="libnone"):
        dlferry.Session(make_model("y = Neg(x)"), ops=["libnone.so"])


def test_run_op_matches_numpy():
    cases = [
        (dlferry.run_op("Transpose", X, perm=[1, 0]), [X.T]),
        (dlferry.run_op("Clip", X.T, None, np.float32(2)), [np.minimum(X.T, 2)]),
        (dlferry.run_op("Clip", X, opset=10, max=np.float32(2), min=None), [np.minimum(X, 2)]),
        (
            dlferry.run_op("TopK", X, np.array([1])),
            [X.max(1, keepdims=True), X.argmax(1, keepdims=True)],
        ),
        (
            dlferry.run_op("Split", X, np.array([1, 2]), axis=np.int64(1), outputs=2),
            np.split(X, [1], 1),
        ),
        (dlferry.run_op("ConcatFromSequence", [X, X], axis=0), [np.concatenate([X, X])]),
        (dlferry.run_op("Einsum", X, X, equation="ij,kj"), [X @ X.T]),
        (
            dlferry.run_op("Binarizer", X, domain="ai.onnx.ml", threshold=2.0),
            [(X > 2).astype("f4")],
        ),
    ]
    for outputs, expected in cases:
        for actual_output, expected_output in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual_output.numpy(), expected_output, strict=True)


def test_kernel_may_call_run_op():
    nested = make_unary_op(lambda x: dlferry.run_op(scale_tensor, x, alpha=2.0)[0])
    np.testing.assert_array_equal(dlferry.run_op(nested, X)[0], 2 * X)


@pytest.mark.parametrize(
    ("pure", "expected_operators"), [(True, ["Add"]), (False, ["Test", "Add"])]
)
def test_fold_evaluates_custom_op_only_if_pure(pure, expected_operators):
    square = make_unary_op(lambda x: np.square(x), pure=pure)
    source = make_model(
        "w = Constant <value_floats = [1.0, -2.0, 3.0]> () t = demo.Test(w) y = Add(x, t)"
    )
    folded = dlferry.fold(source, ops=[square]).model
    nodes = onnx.load_from_string(folded).graph.node
    assert [node.op_type for node in nodes if node.op_type != "Constant"] == expected_operators
    session = (
        onnxruntime.InferenceSession(folded) if pure else dlferry.Session(folded, ops=[square])
    )
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + np.array([1, 4, 9]))


@dlferry.custom_op(domain="demo", inputs=["int64"], outputs=["int64", "int64"])
def compute_divmod(x, *, by: int = 2):
    return divmod(np.asarray(x), by)


def test_run_op_returns_every_required_output():
    outputs = dlferry.run_op(compute_divmod, np.array([7]), by=4)
    assert [y.numpy().tolist() for y in outputs] == [[1], [3]]


def test_run_op_rejects_unknown_attribute():
    with pytest.raises(ValueError, match='no attribute "bye"'):
        dlferry.run_op(compute_divmod, np.array([7]), bye=4)
