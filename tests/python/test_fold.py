import signal

import dlferry
import fold_cases
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

WEIGHT = np.arange(64 * 512, dtype=np.float32).reshape(64, 512)


def make_linear_model():
    text = "(float[n, 512] x) => (float[n, 64] y) { t = Transpose(w) y = MatMul(x, t) }"
    return fold_cases.Case(text, "", weights={"w": WEIGHT}).make_model()


def run_reference_evaluator(model, feeds):
    return ReferenceEvaluator(model).run(None, {k: v.numpy() for k, v in feeds.items()})


def assert_weight_transposed(model):
    onnx.checker.check_model(model, full_check=True)
    [weight] = model.graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(weight), WEIGHT.T, strict=True)


def test_fold_returns_new_model_proto_for_model_proto():
    model = make_linear_model()
    report = dlferry.fold(model)
    assert_weight_transposed(report.model)
    assert model == make_linear_model()


def test_fold_report_counts_nodes_and_bytes():
    model = make_linear_model()
    report = dlferry.fold(model)
    assert report.operators == {"MatMul": (1, 1), "Transpose": (1, 0)}
    assert (report.nodes_before, report.nodes_after, report.left) == (2, 1, [])
    assert (report.bytes_before, report.bytes_after) == (model.ByteSize(), report.model.ByteSize())
    assert "Transpose" in str(report)


def test_fold_returns_bytes_for_bytes():
    model = make_linear_model()
    report = dlferry.fold(model)
    assert onnx.load_from_string(dlferry.fold(model.SerializeToString()).model) == report.model


@pytest.mark.parametrize("from_file", [False, True])
def test_fold_applies_options_to_output_file(tmp_path, from_file):
    path = tmp_path / "model.onnx"
    onnx.save(make_linear_model(), path)
    shape_options = {"dims": {"n": 3}} if from_file else {"input_shapes": {"x": (3, None)}}
    feeds = {"x": np.ones((3, 512), np.float32)}
    source = path if from_file else make_linear_model()
    report = dlferry.fold(
        source, path, external_data="always", check=2, check_inputs=feeds, **shape_options
    )
    assert (report.model, report.checked) == (None, 2)
    assert report.data_file == tmp_path / "model.onnx.data"
    folded = onnx.load(path)
    assert_weight_transposed(folded)
    assert folded.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 3


def test_fold_inlines_external_weights(tmp_path):
    onnx.save(
        make_linear_model(), tmp_path / "in.onnx", save_as_external_data=True, location="weights"
    )
    report = dlferry.fold(tmp_path / "in.onnx", tmp_path / "out.onnx", external_data="never")
    assert report.data_file is None and len(list(tmp_path.iterdir())) == 3
    assert_weight_transposed(onnx.load(tmp_path / "out.onnx", load_external_data=False))


def test_fold_reports_node_that_exceeds_growth_or_memory_limit():
    model = fold_cases.CASES["outer_sum_exceeds_max_growth"].make_model()
    [skipped_node] = dlferry.fold(model).left
    assert (skipped_node.name, skipped_node.op_type, skipped_node.reason) == ("s", "Add", "growth")
    assert "1.4 MiB" in skipped_node.message
    assert [
        dlferry.fold(model, max_growth=max_growth).left for max_growth in (2**21, "unlimited")
    ] == [[], []]
    assert dlferry.fold(model, max_growth="2MiB", memory_limit="1MiB").left[0].reason == "memory"


def test_fold_accepts_reference_evaluator_as_executor():
    observed_inputs = []

    def record_and_run(model, feeds):
        observed_inputs.extend((len(model), tensor.readonly) for tensor in feeds.values())
        return run_reference_evaluator(model, feeds)

    assert_weight_transposed(dlferry.fold(make_linear_model(), executor=record_and_run).model)
    [(size, readonly)] = observed_inputs
    assert size < 200 and readonly


def test_executor_folds_custom_op_only_if_declared_pure():
    model = fold_cases.Case("() => (float y) <float w = {2}> { y = my.Triple(w) }", "").make_model()

    def triple_inputs(_, feeds):
        return [3 * tensor.numpy() for tensor in feeds.values()]

    assert dlferry.fold(model, executor=triple_inputs).nodes_after == 1
    folded = dlferry.fold(model, executor=triple_inputs, pure_ops=[("my", "Triple")]).model
    assert numpy_helper.to_array(folded.graph.initializer[0]) == 6


@pytest.mark.parametrize(
    ("executor", "message"),
    [
        (lambda model, feeds: 1 / 0, "ZeroDivisionError"),
        (lambda model, feeds: WEIGHT.T, "must return a list"),
        (lambda model, feeds: [WEIGHT], r"expected float32\[512, 64\], got"),
        (lambda model, feeds: ["text"], "expected an array"),
    ],
)
def test_fold_reports_executor_failure(executor, message):
    with pytest.warns(RuntimeWarning, match=message):
        report = dlferry.fold(make_linear_model(), executor=executor)
    assert [node.reason for node in report.left] == ["failed"]


def test_fold_writes_nothing_after_sigint(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        dlferry.fold(
            make_linear_model(),
            tmp_path / "out.onnx",
            executor=lambda *_: signal.raise_signal(signal.SIGINT),
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_growth": "lots"}, "not a size"),
        ({"dims": {"batch": 1}}, "batch"),
        ({"executor": 3}, "callable"),
        ({"external_data": "always"}, "dst"),
        ({"external_data": "yes"}, "auto, always or never"),
    ],
)
def test_fold_rejects_invalid_options(options, message):
    with pytest.raises(dlferry.Error, match=message):
        dlferry.fold(make_linear_model(), **options)
