"""`dlferry.onnxruntime`. A test with the `ort` fixture also runs on onnxruntime, as the oracle."""

import asyncio
import json
import pickle
import queue
import threading
import warnings
from pathlib import Path
from unittest import mock

import dlferry
import dlferry.onnxruntime as compat
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from common import ENDLESS_FEED, get_address, make_counter_model, make_matmul_chain
from dlferry._run_options import apply_run_options
from onnxruntime.capi import onnxruntime_pybind11_state as errors

SHRINK_KEY = "memory.enable_memory_arena_shrinkage"


def make_model(graph):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


NEGATE = make_model("g (float[N, 2] x) => (float[N, 2] y) {y = Neg(x)}")
ADD = make_model("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {y = Add(x, w)}")
X = np.array([[1, 2]], np.float32)


@pytest.fixture(params=[onnxruntime, compat], ids=["onnxruntime", "dlferry"])
def ort(request):
    return request.param


def test_session_describes_model(ort):
    session = ort.InferenceSession(ADD)
    described = session.get_inputs() + session.get_overridable_initializers()
    assert [(item.name, item.type, item.shape) for item in described] == [
        ("x", "tensor(float)", [2]),
        ("w", "tensor(float)", [2]),
    ]
    assert (session.get_modelmeta().graph_name, session.get_modelmeta().version) == ("g", 2**63 - 1)
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert (session._model_path, session._model_bytes) == (None, ADD)
    assert (session.end_profiling(), session.get_profiling_start_time_ns()) == ("", 0)


def test_module_describes_runtime():
    assert compat.__version__ == onnxruntime.__version__
    for name in ["get_available_providers", "get_device", "get_build_info"]:
        assert getattr(compat, name)() == getattr(onnxruntime, name)()
    assert set(compat.get_all_providers()) >= set(onnxruntime.get_all_providers())


def test_module_has_defaults_and_enums_of_onnxruntime():
    for name in compat.__all__:
        for key, member in getattr(getattr(onnxruntime, name, None), "__members__", {}).items():
            assert getattr(compat, name)[key] == int(member)
    for name in ["SessionOptions", "RunOptions"]:
        expected, actual = getattr(onnxruntime, name)(), getattr(compat, name)()
        for key, member in vars(type(expected)).items():
            if isinstance(member, property):
                assert str(getattr(actual, key)) == str(getattr(expected, key))


@pytest.mark.parametrize(
    ("content", "error_class"),
    [
        (None, errors.NoSuchFile),
        (b"not a model", errors.InvalidProtobuf),
        (make_model("g (float x) => (float y) {y = Unknown(x)}"), errors.InvalidGraph),
        (make_model("g (bfloat16 x) => (bfloat16 y) {y = Neg(x)}"), errors.NotImplemented),
    ],
    ids=["missing", "corrupt", "invalid", "no_kernel"],
)
def test_load_raises_class_of_onnxruntime(ort, content, error_class, tmp_path):
    path = tmp_path / "model.onnx"
    if content:
        path.write_bytes(content)
    for source in [path, content] if content else [path]:
        with pytest.raises(error_class, match=r"^\[ONNXRuntimeError\] : \d+ : ") as caught:
            ort.InferenceSession(source)
        assert isinstance(caught.value, getattr(ort.capi._pybind_state, error_class.__name__))
        assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


@pytest.mark.parametrize(
    ("names", "feed", "error_class"),
    [
        (None, {}, ValueError),
        (None, {"x": X, "unknown": X}, errors.InvalidArgument),
        (["unknown"], {"x": X}, errors.InvalidArgument),
        (None, {"x": X.astype(np.float64)}, errors.InvalidArgument),
        (None, {"x": X[0]}, errors.InvalidArgument),
        ("y", {"x": X}, TypeError),
    ],
)
def test_run_raises_class_of_onnxruntime(ort, names, feed, error_class):
    with pytest.raises(error_class):
        ort.InferenceSession(NEGATE).run(names, feed)


def test_run_converts_inputs_and_outputs(ort):
    session = ort.InferenceSession(NEGATE)
    for value in [X, X.tolist(), ort.OrtValue.ortvalue_from_numpy(X)]:
        [y] = session.run([], {"x": value})
        assert (type(y), y.dtype, y.tolist()) == (np.ndarray, np.float32, [[-1, -2]])
    cast = make_model("g (float[1] x) => (float8e4m3fn[1] y) {y = Cast<to = 17>(x)}")
    assert ort.InferenceSession(cast).run(None, {"x": [1]})[0].tolist() == [56]
    strings = ort.InferenceSession(make_model("g (string[1] x) => (string[1] y) {y = Identity(x)}"))
    assert strings.run(None, {"x": np.array([b"abcd"], np.void)})[0].tolist() == ["abcd"]


def test_run_omits_none_and_ignores_mask(ort):
    feed = {"x": np.ma.array(X[0], mask=[True, False]), "w": None, "unknown": None}
    assert ort.InferenceSession(ADD).run(None, feed)[0].tolist() == [2, 4]


def test_run_formats_objects_of_string_input(ort):
    session = ort.InferenceSession(make_model("g (string[N] x) => (string[N] y) {y = Identity(x)}"))
    [strings] = session.run(None, {"x": np.array(["a", None, np.nan, 1], object)})
    assert strings.tolist() == ["a", "None", "nan", "1"]


def test_run_with_ort_values_of_low_level_session_takes_inputs_first(ort):
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X)._get_c_value()}
    outputs = ort.InferenceSession(NEGATE)._sess.run_with_ort_values(feed, ["y"], ort.RunOptions())
    assert outputs[0].numpy().tolist() == [[-1, -2]]


def test_run_with_ort_values_passes_sequences(ort):
    split = make_model("g (float[1, 2] x) => (seq(float[1, 2]) s) {s = SequenceConstruct(x, x)}")
    count = make_model("g (seq(float[1, 2]) s) => (int64 n) {n = SequenceLength(s)}")
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    [sequence] = ort.InferenceSession(split).run_with_ort_values(None, feed)
    assert sequence.is_tensor_sequence() and sequence.data_type() == "seq(tensor(float))"
    session = ort.InferenceSession(count)
    assert session.run_with_ort_values(["n"], {"s": sequence})[0].numpy() == 2
    assert session.run(None, {"s": sequence}) == [2]


def test_run_async_calls_back(ort):
    options, results = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(NEGATE, options)
    session.run_async(None, {"x": X}, lambda *arguments: results.put(arguments), "data")
    [y], user_data, message = results.get(timeout=60)
    assert (y.tolist(), user_data, message) == ([[-1, -2]], "data", "")
    session.run_async(None, {"x": X[0]}, lambda *arguments: results.put(arguments), "data")
    outputs, _, message = results.get(timeout=60)
    assert outputs == [] and "x" in message


def test_terminate_stops_running_model(ort):
    session, options = ort.InferenceSession(make_counter_model()), ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Fail):
        session.run(None, {"n": np.array(ENDLESS_FEED["n"])}, options)
    options.terminate = False
    assert session.run(None, {"n": np.array(3)}, options) == [3]


@pytest.mark.parametrize("stops_through_token", [False, True])
def test_session_run_async_combines_run_options_and_token(stops_through_token):
    options, token = compat.RunOptions(), dlferry.CancelToken()
    stop = token.cancel if stops_through_token else lambda: setattr(options, "terminate", True)
    run = dlferry.Session(make_counter_model()).run_async(None, ENDLESS_FEED, options, cancel=token)
    threading.Timer(0.05, stop).start()
    with pytest.raises(dlferry.CancelledError):
        asyncio.run(run)
    assert token.cancelled != options.terminate


def test_run_config_entry_reaches_only_its_run(ort):
    options = ort.RunOptions()
    for session in [ort.InferenceSession(NEGATE), dlferry.Session(NEGATE)]:
        options.add_run_config_entry(SHRINK_KEY, "cpu:0")
        assert session.run(None, {"x": X}, options)[0].tolist() == [[-1, -2]]
        options.add_run_config_entry(SHRINK_KEY, "unknown:0")
        with pytest.raises((errors.InvalidArgument, dlferry.Error), match="unknown"):
            session.run(None, {"x": X}, options)
        assert session.run(None, {"x": X})[0].tolist() == [[-1, -2]]


def test_run_options_of_onnxruntime_require_provider_with_known_keys():
    options, session = onnxruntime.RunOptions(), mock.Mock(get_overridable_initializers=list)
    options.add_run_config_entry("gpu_graph_id", "2")
    session.get_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert apply_run_options(session, options, {}, None, None) == ({}, None, {"gpu_graph_id": "2"})
    session.get_providers = lambda: ["QNNExecutionProvider"]
    with pytest.raises(ValueError, match="QNNExecutionProvider may read any"):
        apply_run_options(session, options, {}, None, None)


def test_session_run_takes_config():
    session = dlferry.Session(NEGATE, config={"session.enable_cpu_mem_arena": 1})
    assert session.run(None, {"x": X}, config={SHRINK_KEY: "cpu:0"})[0].tolist() == [[-1, -2]]
    with pytest.raises(RuntimeError, match="unknown"):
        asyncio.run(session.run_async(None, {"x": X}, config={SHRINK_KEY: "unknown:0"}))


@pytest.mark.parametrize("writer", [onnxruntime, compat], ids=["onnxruntime", "dlferry"])
def test_lora_adapter_overrides_initializer(ort, writer, tmp_path):
    path, weight = str(tmp_path / "a.onnx_adapter"), np.array([10, 20], np.float32)
    contents = writer.AdapterFormat()
    contents.set_model_version(7)
    contents.set_parameters({"w": writer.OrtValue.ortvalue_from_numpy(weight)})
    contents.export_adapter(path)
    assert ort.AdapterFormat.read_adapter(path).get_model_version() == 7
    adapter, options = ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(path)
    options.add_active_adapter(adapter)
    assert ort.InferenceSession(ADD).run(None, {"x": X[0]}, options)[0].tolist() == [11, 22]
    if ort is compat:
        assert dlferry.Session(ADD).run(None, {"x": X[0]}, options)[0].tolist() == [11, 22]
        with pytest.raises(errors.InvalidArgument, match="LoRA adapter sets"):
            ort.InferenceSession(ADD).run(None, {"x": X[0], "w": X[0]}, options)
        complete = Path(path).read_bytes()
        for length in range(0, len(complete) - 8, 4):
            Path(path).write_bytes(complete[:length])
            with pytest.raises(RuntimeError, match=r"a\.onnx_adapter: cannot read"):
                adapter.Load(path)


def test_ort_value_shares_and_updates_memory(ort):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 2], "tensor(float)", 1)
    assert value.data_ptr() == get_address(array) == get_address(np.asarray(value))
    assert ort.OrtValue.from_dlpack(value).data_ptr() == value.data_ptr()
    value.update_inplace(np.array([[3, 0, 4]], np.float32)[:, ::2])
    assert array.tolist() == [[3, 4]]
    with pytest.raises(RuntimeError):
        value.update_inplace(np.zeros(3, np.float32))
    packed = ort.OrtValue.ortvalue_from_shape_and_type([3], onnx.TensorProto.INT4)
    assert (packed.shape(), packed.tensor_size_in_bytes(), packed.device_name()) == ([3], 2, "cpu")
    bits = np.array([0x3F80], np.uint16)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    session = ort.InferenceSession(
        make_model("g (bfloat16[1] x) => (float[1] y) {y = Cast<to=1>(x)}")
    )
    assert session.run(None, {"x": value}) == [1]


def test_update_inplace_rejects_other_dtype_or_element_count(ort):
    value = ort.OrtValue.ortvalue_from_numpy(X.copy())
    for data in [ort.OrtValue.ortvalue_from_numpy(X.astype(np.int32)), np.ones(1, np.float64)]:
        with pytest.raises(RuntimeError, match=r"same data type|size"):
            value.update_inplace(data)
    assert value.numpy().tolist() == X.tolist()


def test_io_binding_uses_bound_memory(ort):
    session, x, y = ort.InferenceSession(NEGATE), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, get_address(x))
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, get_address(y))
    x *= 2
    session.run_with_iobinding(binding)
    [copy] = binding.copy_outputs_to_cpu()
    assert y.tolist() == copy.tolist() == [[-2, -4]] and not np.shares_memory(copy, y)
    assert binding.get_outputs()[0].data_ptr() == get_address(y)
    binding.bind_cpu_input("x", y)
    session.run_with_iobinding(binding)
    assert y.tolist() == [[2, 4]]


def test_io_binding_reuses_output_until_rebound(ort):
    session = ort.InferenceSession(NEGATE)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError, match="Error in execution"):
        session.run_with_iobinding(binding)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    first = binding.get_outputs()[0]
    binding.bind_cpu_input("x", X * 2)
    session.run_with_iobinding(binding)
    assert first.numpy().tolist() == [[-2, -4]]
    binding.bind_ortvalue_input("x", first)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert (first.numpy().tolist(), binding.copy_outputs_to_cpu()[0].tolist()) == (
        [[-2, -4]],
        [[2, 4]],
    )


def test_providers_fall_back_to_cpu(ort):
    with pytest.warns(UserWarning, match="not in available provider names"):
        session = ort.InferenceSession(NEGATE, None, ["CUDAExecutionProvider"], [{"device_id": 0}])
    assert session.get_providers() == ["CPUExecutionProvider"]
    session.set_providers(["AzureExecutionProvider"])
    assert session.get_providers() == ["AzureExecutionProvider", "CPUExecutionProvider"]
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="Unknown Provider Type: A"):
        session.set_providers(["A"])
    with pytest.raises(ValueError):
        session.set_providers(["CPUExecutionProvider"], [{}, {}])
    with warnings.catch_warnings(action="ignore"):
        assert ort.InferenceSession(NEGATE, providers=[3]).get_providers() == [
            "CPUExecutionProvider"
        ]


def test_session_options_override_dimensions(ort):
    model = onnx.load_from_string(make_model("g (float[N, M] x) => (float[N, M] y) {y = Neg(x)}"))
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 5)
    assert ort.InferenceSession(model.SerializeToString(), options).get_inputs()[0].shape == [3, 5]


def test_session_dims_are_validated_and_part_of_cache_key(tmp_path):
    for size in [3, 4]:
        assert dlferry.Session(NEGATE, dims={"N": size}, cache=tmp_path).inputs[0].shape == (
            size,
            2,
        )
    with pytest.raises(ValueError, match='"N" must be at least 0, got -1'):
        dlferry.Session(NEGATE, dims={"N": -1})


@pytest.mark.parametrize("method", ["initializer", "external_initializer", "file"])
def test_session_options_provide_weights(ort, method, tmp_path):
    path, weight = tmp_path / "model.onnx", np.eye(32, dtype=np.float32)
    model = onnx.load_from_string(make_matmul_chain(1, 32))
    onnx.save(model, path, save_as_external_data=True, location="w.bin")
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(weight)
    if method == "initializer":
        options.add_initializer("w0", value)
    else:
        (tmp_path / "w.bin").unlink()
        if method == "file":
            options.add_external_initializers_from_files_in_memory(["w.bin"], [weight], [4096])
        else:
            options.add_external_initializers(["w0"], [value])
    x = np.arange(32, dtype=np.float32)[None]
    assert ort.InferenceSession(path, options).run(None, {"x": x})[0].tolist() == x.tolist()


def test_session_options_save_optimized_model_with_named_data_file(ort, tmp_path):
    options, model, feed = (
        ort.SessionOptions(),
        make_matmul_chain(1, 32),
        {"x": np.ones((1, 32), "f")},
    )
    options.optimized_model_filepath = str(tmp_path / "out.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "w")
    [expected] = ort.InferenceSession(model, options).run(None, feed)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.onnx", "w"]
    [actual] = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, feed)
    assert actual.tobytes() == expected.tobytes()
    (tmp_path / "other").mkdir()
    options.optimized_model_filepath = str(tmp_path / "other" / "out.onnx")
    ort.InferenceSession(tmp_path / "out.onnx", options)
    assert (tmp_path / "other" / "w").read_bytes() == (tmp_path / "w").read_bytes()


def test_session_options_cannot_overwrite_model_or_its_data(tmp_path):
    path = tmp_path / "m.onnx"
    model = onnx.load_from_string(make_matmul_chain(1, 32))
    onnx.save(model, path, save_as_external_data=True, location="w")
    contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for target, key, value in [
        ("m.onnx", "session.save_model_format", "ORT"),
        ("a.onnx", "session.optimized_model_external_initializers_file_name", "w"),
        ("a.onnx", "session.optimized_model_external_initializers_file_name", "m.onnx"),
    ]:
        options = compat.SessionOptions(optimized_model_filepath=str(tmp_path / target))
        options.add_session_config_entry(key, value)
        with pytest.raises(errors.InvalidArgument, match=r"replace the model|model's weights"):
            compat.InferenceSession(path, options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == contents


@pytest.mark.parametrize(
    ("level", "disabled", "operators"),
    [
        ("ORT_ENABLE_ALL", [], {"Add"}),
        ("ORT_DISABLE_ALL", [], {"Add", "Neg"}),
        ("ORT_ENABLE_ALL", ["CastElimination", "ConstantFolding"], {"Add", "Neg"}),
    ],
)
def test_session_options_select_optimizations(ort, level, disabled, operators, tmp_path):
    model = make_model("g (float x) => (float y) <float w = {1}> {v = Neg(w) y = Add(x, v)}")
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.use_deterministic_compute, options.enable_mem_pattern = True, False
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(model, options, disabled_optimizers=disabled)
    assert session.run(None, {"x": np.array(3, np.float32)}) == [2]
    assert session.get_profiling_start_time_ns() > 0
    path = session.end_profiling()
    assert path.startswith(options.profile_file_prefix)
    events = json.loads(Path(path).read_text())
    assert {event["args"]["op_name"] for event in events if event["cat"] == "Node"} == operators


def test_unsupported_options_raise():
    with pytest.raises(TypeError, match="cannot be listed"):
        compat.InferenceSession(NEGATE, onnxruntime.SessionOptions())
    with pytest.raises(NotImplementedError):
        compat.InferenceSession(NEGATE, read_config_from_model=1)
    with pytest.raises(NotImplementedError):
        compat.set_seed(1)
    with pytest.raises(AttributeError):
        compat.SessionOptions().intra_op_threads = 1
    with pytest.raises(AttributeError):
        compat.RunOptions().terminated = True
