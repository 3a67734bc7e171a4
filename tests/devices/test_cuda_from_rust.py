"""Tests the Rust API on the CUDA provider, through the extension in `extension/`."""

import os
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader

import gpu
import numpy as np
import onnx.parser
from gpu import Array

LOADER = ExtensionFileLoader("cuda_test_extension", os.environ["DLFERRY_TEST_EXTENSION"])
EXTENSION = module_from_spec(spec_from_loader(LOADER.name, LOADER))
LOADER.exec_module(EXTENSION)
MODEL = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) { y = Identity(x) }'
).SerializeToString()


def make_runner(x):
    return EXTENSION.Runner(MODEL, str(gpu.create_stream()), x)


def test_repeated_run_waits_for_pending_write():
    x = Array([0] * 4)
    runner = make_runner(x)
    for value in [1, 2, 3]:
        x.enqueue_write([value] * 4)
        assert runner.run() == [value] * 4


def test_run_waits_for_write_queued_before_capsule_export():
    x = Array([0] * 4)
    runner = make_runner(x.__dlpack__(stream=None))
    # Loading the session may wait for the device, so the write is queued afterwards.
    x.enqueue_write([1] * 4).__dlpack__(stream=None)
    assert runner.run() == [1] * 4


def test_interop_run_does_not_reuse_dropped_output_that_a_stream_reads():
    runner, consumer = EXTENSION.OrtRunner(MODEL), Array([0] * 4)
    y = runner.run(np.float32([1] * 4))
    consumer.enqueue_copy(y.__cuda_array_interface__["data"][0])
    del y
    runner.run(np.float32([2] * 4))
    assert gpu.read_floats(consumer.address, 4, consumer.stream) == [1] * 4
