"""Runs ONNX's operator test cases through `dlferry.Session`."""

import warnings
from collections import Counter

import dlferry
import numpy as np
import onnx
import onnxruntime
import pytest
from artifacts import load_operator_cases
from onnx import numpy_helper

# The number of onnx 1.24's cases that ONNX Runtime 1.32 passes.
SUPPORTED_CASE_COUNT = 1747


def to_numpy(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    return None if value is None else np.asarray(value)


def is_expected_output(actual, expected, case):
    if expected is None or actual is None:
        return actual is expected
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            is_expected_output(*pair, case) for pair in zip(actual, expected, strict=True)
        )
    if expected.dtype.kind in "OU":
        return actual.tolist() == expected.tolist()
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if "float" not in actual.dtype.name:
        return np.array_equal(actual, expected)
    rtol = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol
    return np.allclose(
        actual.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True
    )


def run_case(make_session, case):
    try:
        session = make_session(case.model.SerializeToString())
    except Exception:
        return "not loaded"
    names = [value_info.name for value_info in case.model.graph.input]
    for inputs, expected in case.data_sets:
        try:
            actual = session.run(None, dict(zip(names, map(to_numpy, inputs), strict=True)))
        except Exception as error:
            return "run failed" if isinstance(error, RuntimeError) else f"failed: {error}"
        if not is_expected_output(to_numpy(actual), to_numpy(list(expected)), case):
            return "output mismatch"
    return "passed"


def test_session_passes_every_case_that_onnxruntime_passes():
    onnxruntime.set_default_logger_severity(4)
    with warnings.catch_warnings(action="ignore"):
        cases = load_operator_cases()
        statuses = {
            case.name: run_case(lambda model: dlferry.Session(model, threads=1), case)
            for case in cases
        }
        failing_cases = [case for case in cases if statuses[case.name] != "passed"]
        passing_only_in_onnxruntime = [
            case.name
            for case in failing_cases
            if run_case(onnxruntime.InferenceSession, case) == "passed"
        ]
    status_counts = Counter(statuses.values())
    print(status_counts)
    assert passing_only_in_onnxruntime == []
    assert status_counts.keys() <= {"passed", "not loaded", "run failed", "output mismatch"}
    assert status_counts["passed"] >= SUPPORTED_CASE_COUNT


@pytest.mark.large
def test_cached_session_is_bit_identical_on_every_case(tmp_path):
    def run_and_get_bits(session, case):
        def get_bits(value):
            if isinstance(value, list):
                return [get_bits(item) for item in value]
            if value is None or value.dtype.kind in "OU":
                return None if value is None else value.tolist()
            return value.dtype, value.shape, value.tobytes()

        names = [value_info.name for value_info in case.model.graph.input]
        feed = dict(zip(names, map(to_numpy, case.data_sets[0][0]), strict=True))
        return get_bits(to_numpy(session.run(None, feed)))

    compared_count = 0
    for case in load_operator_cases():
        model = case.model.SerializeToString()
        try:
            expected, repeated = (
                run_and_get_bits(dlferry.Session(model, threads=1), case) for _ in range(2)
            )
        except dlferry.Error:
            continue
        if expected == repeated:
            # Adding an entry lists the others, so only adjacent, similar cases share a cache.
            cache = tmp_path / str(compared_count // 32)
            with warnings.catch_warnings(action="error"):
                cached = dlferry.Session(model, threads=1, cache=cache)
            assert run_and_get_bits(cached, case) == expected, case.name
            compared_count += 1
    assert compared_count > SUPPORTED_CASE_COUNT - 20
