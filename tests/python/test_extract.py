"""Tests `dlferry extract` and `dlferry run --output` against onnx and onnxruntime."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from fold_helpers import make_random_array, parse_graph
from fold_verify import count_operators, create_session
from onnx import numpy_helper

GRAPH = """(float[n, 4] x, float[n, 6] mask, bool flag) => (float[n, 6] y, float[?, 3] z) {
    ["product"] a = MatMul(x, w)
    b = my.Twice(a)
    left, right = Split<axis = 1, num_outputs = 2>(b)
    z = Concat<axis = 0>(left, right)
    m = Mul(b, mask)
    y = If(flag) <then_branch = t () => (float[n, 6] p) { p = Add(m, v) },
                  else_branch = e () => (float[n, 6] q) { q = Neg(m) }>
    odd = my.Unknown(x)
}"""
FEEDS = {"x": make_random_array(2, 4), "mask": make_random_array(2, 6), "flag": np.array(True)}


@pytest.fixture
def model_directory(tmp_path):
    model = parse_graph(
        GRAPH,
        "Twice (a) => (b) { b = Add(a, a) }",
        w=make_random_array(4, 6),
        v=make_random_array(6),
    )
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    return tmp_path


def run_command(model_directory, command_line, code=0):
    arguments = [sys.executable, "-m", "dlferry", *command_line.split()]
    process = subprocess.run(arguments, cwd=model_directory, capture_output=True, text=True)
    assert process.returncode == code, process.stderr
    return process


def extract_model(model_directory, flags):
    process = run_command(model_directory, f"extract model.onnx part.onnx {flags}")
    onnx.checker.check_model(model_directory / "part.onnx", full_check=True)
    model = onnx.load(model_directory / "part.onnx")
    return model, process.stderr


def format_value_infos(values):
    return [
        f"{value_info.name}: {onnx.helper.printable_type(value_info.type)}" for value_info in values
    ]


def compute_expected_values():
    b = 2 * (FEEDS["x"] @ make_random_array(4, 6))
    return {
        "b": b,
        "y": b * FEEDS["mask"] + make_random_array(6),
        "z": np.concatenate(np.split(b, 2, axis=1)),
    }


def test_extract_subgraphs_compose_to_original_model(model_directory):
    first_half, warnings = extract_model(model_directory, "--to b")
    assert (
        format_value_infos(first_half.graph.input),
        format_value_infos(first_half.graph.output),
    ) == (
        ["x: FLOAT, nx4"],
        ["b: FLOAT, nx6"],
    )
    assert (
        [w.name for w in first_half.graph.initializer],
        len(first_half.functions),
        warnings,
    ) == (
        ["w"],
        1,
        "",
    )
    [b] = create_session(first_half.SerializeToString()).run(None, {"x": FEEDS["x"]})

    second_half, warnings = extract_model(model_directory, "--from b --from mask,flag")
    assert (
        [w.name for w in second_half.graph.initializer],
        len(second_half.functions),
        warnings,
    ) == (
        ["v"],
        0,
        "",
    )
    y, z = create_session(second_half.SerializeToString()).run(
        None, {"b": b, "mask": FEEDS["mask"], "flag": FEEDS["flag"]}
    )
    np.testing.assert_allclose(y, compute_expected_values()["y"], 1e-6)
    np.testing.assert_allclose(z, compute_expected_values()["z"], 1e-6)


def test_extract_keeps_required_input_with_warning(model_directory):
    model, warnings = extract_model(model_directory, "--from b --to m")
    assert [value_info.name for value_info in model.graph.input] == ["b", "mask"]
    assert '"mask"' in warnings


def test_extract_converts_node_output_and_weight_to_inputs(model_directory):
    model, _ = extract_model(model_directory, "--from left --from x --from w --to z")
    assert (count_operators(model)["Split"], len(model.graph.initializer)) == (1, 0)
    feeds = {"left": np.zeros((2, 3), np.float32), "x": FEEDS["x"], "w": make_random_array(4, 6)}
    [z] = create_session(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(
        z, np.concatenate([feeds["left"], compute_expected_values()["z"][2:]]), 1e-6
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to lefft", 'the nearest is "left"'),
        ("--to product", 'names a node, not a value; its outputs are ["a"]'),
        ("--from p", "inside a subgraph"),
        ("--from odd --to odd", 'the type of "odd" cannot be inferred'),
    ],
)
def test_extract_rejects_invalid_boundary_name(model_directory, flags, message):
    error = run_command(model_directory, f"extract model.onnx part.onnx {flags}", 1).stderr
    assert message in error
    assert "model.onnx" in error
    assert not (model_directory / "part.onnx").exists()


@pytest.mark.parametrize("input_names", [["x"], list(FEEDS)])
def test_run_output_flag_requires_only_inputs_of_selected_values(model_directory, input_names):
    np.savez(model_directory / "inputs.npz", **{name: FEEDS[name] for name in input_names})
    report = json.loads(
        run_command(
            model_directory, "run model.onnx -i inputs.npz --output b --output z -o out --json"
        ).stdout
    )
    assert [output["name"] for output in report["outputs"]] == ["b", "z"]
    b = numpy_helper.to_array(onnx.load_tensor(model_directory / "out/output_0.pb"))
    np.testing.assert_allclose(b, compute_expected_values()["b"], 1e-6)


def test_extract_drops_shapes_that_depend_on_new_input(tmp_path):
    text = "(float[6] x) => (int64[2] y) <float[2, 3] r> { r = Reshape(x, s) y = Shape(r) }"
    onnx.save(parse_graph(text, s=[2, 3]), tmp_path / "model.onnx")
    for outputs in ["y", "y,r"]:
        model, _ = extract_model(tmp_path, f"--from s,x --to {outputs}")
        optimized_session = onnxruntime.InferenceSession(model.SerializeToString())
        assert optimized_session.run(["y"], {"x": make_random_array(6), "s": np.array([3, 2])})[
            0
        ].tolist() == [3, 2]


def test_extract_renames_unused_output_uniquely_across_subgraphs(model_directory):
    model = parse_graph(
        GRAPH.replace(" p) { p", " left_1) { left_1"),
        "Twice (a) => (b) { b = Add(a, a) }",
        w=make_random_array(4, 6),
        v=make_random_array(6),
    )
    onnx.save(model, model_directory / "model.onnx")
    assert count_operators(extract_model(model_directory, "--from left")[0])["Split"] == 1


def test_extract_rejects_different_initializers_of_one_name(tmp_path):
    model = parse_graph("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=make_random_array(2))
    model.graph.initializer.append(numpy_helper.from_array(make_random_array(2) + 1, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    result = run_command(tmp_path, "extract model.onnx part.onnx --to y", code=1)
    assert 'two different initializers named "w"' in result.stderr
