import json
import subprocess
import sys
import warnings

import dlferry
import fold_models
import models
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from common import EXAMPLE, make_matmul_chain, make_serialized_model
from onnx import helper, numpy_helper

MODEL = EXAMPLE / "model.onnx"
LEVELS = onnxruntime.GraphOptimizationLevel


def load_operator_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(
    ("level", "onnxruntime_level"),
    [
        ("none", LEVELS.ORT_DISABLE_ALL),
        ("basic", LEVELS.ORT_ENABLE_BASIC),
        ("extended", LEVELS.ORT_ENABLE_EXTENDED),
        ("all", LEVELS.ORT_ENABLE_ALL),
    ],
)
def test_save_optimized_matches_onnxruntime_at_each_level(level, onnxruntime_level, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime_level
    options.optimized_model_filepath = str(tmp_path / "expected.onnx")
    onnxruntime.InferenceSession(MODEL, options)
    dlferry.Session(MODEL, optimize=level, save_optimized=tmp_path / "actual.onnx")
    assert load_operator_types(tmp_path / "actual.onnx") == load_operator_types(
        tmp_path / "expected.onnx"
    )


def test_session_rejects_invalid_option_values():
    for options, message in [({"optimize": "most"}, "extended"), ({"log": "loud"}, "verbose")]:
        with pytest.raises(ValueError, match=message):
            dlferry.Session(MODEL, **options)
    with pytest.raises(TypeError, match="bool"):
        dlferry.Session(MODEL, optimize=False)


def test_optimized_model_preserves_float16_value_captured_by_branch(tmp_path):
    text = """
        <ir_version: 10, opset_import: ["": 21]>
        g (float16[256] x, bool go) => (float16[256] y) {
            a = Sin(x)
            b = If(go) <then_branch = t () => (float16[256] p) { p = Cos(a) },
                        else_branch = e () => (float16[256] q) { q = Sin(a) }>
            y = Mul(b, a)
        }
    """
    model = onnx.parser.parse_model(text).SerializeToString()
    feed = {"x": np.linspace(-3, 3, 256, dtype=np.float16), "go": np.array(True)}
    [expected] = onnxruntime.InferenceSession(model).run(None, feed)
    dlferry.Session(model, save_optimized=tmp_path / "saved.onnx")
    with warnings.catch_warnings(action="error"):
        cached = dlferry.Session(model, cache=tmp_path)
    for session in [cached, dlferry.Session(tmp_path / "saved.onnx", optimize="none")]:
        assert session.run(None, feed)[0].numpy().tobytes() == expected.tobytes()


def test_config_accepts_string_number_or_bool():
    # This key disables the CPU fallback, so loading fails if the value is parsed as true.
    for value in ["1", 1, True, "true"]:
        with pytest.raises(dlferry.Error, match="fallback"):
            dlferry.Session(MODEL, config={"session.disable_cpu_ep_fallback": value})
    dlferry.Session(MODEL, config={"session.disable_cpu_ep_fallback": False})


def test_get_modelmeta_matches_onnxruntime(tmp_path):
    models.write_model_with_metadata(tmp_path / "m.onnx")
    session = dlferry.Session(tmp_path / "m.onnx")
    actual = session.get_modelmeta()
    expected = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta()
    names = [name for name in dir(expected) if name[0] != "_"]
    assert len(names) == 7
    assert [getattr(actual, name) for name in names] == [getattr(expected, name) for name in names]
    assert session.metadata == expected.custom_metadata_map


def test_missing_provider_warns_at_caller_line():
    with pytest.warns(RuntimeWarning, match='"CUDAExecutionProvider"') as caught:
        session = dlferry.Session(
            MODEL, providers=["CUDAExecutionProvider", "CPUExecutionProvider"]
        )
    assert session.get_providers() == ["CPUExecutionProvider"] and caught[0].filename == __file__


def capture_log(capfd, level):
    unused = numpy_helper.from_array(np.ones(1, np.float32), "red\x1b[31m")
    node = helper.make_node("Neg", ["x"], ["y"], name="red\x1b[31m")
    model = make_serialized_model([node], ["x"], ["y"], weights=[unused])
    dlferry.Session(model, log=level).run(None, {"x": [1]})
    return capfd.readouterr().err


def test_log_filters_by_level(capfd):
    assert capture_log(capfd, None) == capture_log(capfd, "error") == ""
    log = capture_log(capfd, "warning")
    assert "onnxruntime warning: " in log and "info: " not in log


def test_log_escapes_control_characters(capfd):
    log = capture_log(capfd, "verbose")
    assert "red\\u{1b}[31m" in log and "\x1b" not in log


def test_session_registers_providers_in_order(capfd):
    def adds_default_cpu_provider(providers):
        dlferry.Session(MODEL, providers=providers, log="verbose")
        return "Adding default CPU execution provider" in capfd.readouterr().err

    assert adds_default_cpu_provider(["azure", "cpu"]) and not adds_default_cpu_provider(
        ["cpu", "azure"]
    )


def test_profile_is_written_to_requested_path(tmp_path):
    session = dlferry.Session(MODEL, profile=tmp_path / "p.json", optimize="none")
    session.run(None, {"x": [[1, 2, 3]]})
    assert session.end_profiling() == str(tmp_path / "p.json")
    events = json.loads((tmp_path / "p.json").read_text())
    executed_operators = [event["args"]["op_name"] for event in events if event["cat"] == "Node"]
    assert executed_operators == load_operator_types(MODEL)


def test_session_from_bytes_with_external_data_requires_base_dir(tmp_path, monkeypatch):
    for directory_name, value in [("own", 1), ("other", 7)]:
        weight = numpy_helper.from_array(np.full(512, value, np.float32), "w")
        model = make_serialized_model(
            [helper.make_node("Add", ["x", "w"], ["y"])], ["x"], ["y"], 21, [weight]
        )
        (tmp_path / directory_name).mkdir()
        path = tmp_path / directory_name / "m.onnx"
        onnx.save(onnx.load_from_string(model), path, save_as_external_data=True, location="w.bin")
    message = (tmp_path / "own/m.onnx").read_bytes()
    monkeypatch.chdir(tmp_path / "other")

    def run_first_element(**options):
        return dlferry.Session(message, **options).run(None, {"x": [0]})[0].numpy()[0]

    for options in [{}, {"cache": tmp_path / "cache"}]:
        with pytest.raises(dlferry.Error, match=r'"w".*base_dir'):
            run_first_element(**options)
        with warnings.catch_warnings(action="error"):
            assert run_first_element(base_dir="../own", **options) == 1
    (tmp_path / "other/w.bin").unlink()
    with pytest.raises(dlferry.Error, match=r'"w".*base_dir'):
        run_first_element()


def test_cache_size_accepts_unit(tmp_path):
    for level in ["none", "basic"]:
        dlferry.Session(MODEL, optimize=level, cache=tmp_path, cache_size="0.1kB")
    assert sum(path.is_dir() for path in tmp_path.iterdir()) == 1


@pytest.mark.parametrize("name", ["minilm", "minilm_quantized", "piper"])
def test_cached_published_model_is_bit_identical_to_onnxruntime(name, tmp_path):
    fold_models.link_published_model(tmp_path, name)
    path, feed = tmp_path / f"{name}.onnx", fold_models.make_feeds(name, 2, 9)
    [expected] = onnxruntime.InferenceSession(path).run(None, feed)
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            [actual] = dlferry.Session(path, cache=tmp_path / "cache").run(None, feed)
        assert actual.numpy().tobytes() == expected.tobytes()


def test_concurrent_workers_map_one_cache_entry(tmp_path):
    model = make_matmul_chain(4, 2048)
    (tmp_path / "m.onnx").write_bytes(model)
    x = np.ones((1, 2048), np.float32)
    [expected] = onnxruntime.InferenceSession(model).run(None, {"x": x})
    code = """
import re, dlferry, numpy as np
session = dlferry.Session("m.onnx", cache="cache")
print(session.run(None, {"x": np.ones((1, 2048), "f4")})[0].numpy().tobytes().hex())
print(*set(re.findall(r"/cache/.*", open("/proc/self/maps").read())))
print(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""

    def run_workers(count):
        command = [sys.executable, "-W", "error", "-c", code]
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
        workers = [subprocess.Popen(command, **options) for _ in range(count)]
        return [worker.communicate()[0].split() for worker in workers]

    reports = [*run_workers(4), *run_workers(1)]
    [(result, mapped)] = {(result, mapped) for result, mapped, _ in reports}
    assert result == expected.tobytes().hex() and mapped.endswith(".data")
    assert int(reports[-1][2]) << 10 < len(model) * 0.75
    assert sum(path.is_dir() for path in (tmp_path / "cache").iterdir()) == 1
