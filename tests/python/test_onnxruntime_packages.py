"""Third-party packages and onnxruntime's own tools, unmodified, after `install()`."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from artifacts import get_or_create
from common import EXAMPLE, make_matmul_chain, run_python_subprocess

PACKAGES = Path(__file__).parents[1] / "packages"
MINILM_FILES = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json"


def install_packages():
    """Installs the locked packages, and returns the directory that contains them."""
    requirements = PACKAGES / "requirements.txt"

    def install_wheels(directory):
        options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", directory]
        command = [sys.executable, "-m", "pip", "install", *options, "-r", requirements]
        subprocess.run(command, check=True)

    digest = hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]
    return get_or_create(f"packages-{sys.implementation.cache_tag}-{digest}", install_wheels)


@pytest.mark.large
def test_install_keeps_package_outputs_bit_identical(tmp_path):
    from huggingface_hub import hf_hub_download

    for name in ["onnx/model_quantized.onnx", *MINILM_FILES.split()]:
        model_directory = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)).parent
    search_path = [str(install_packages()), *filter(None, [os.environ.get("PYTHONPATH")])]
    process = subprocess.run(
        [sys.executable, PACKAGES / "run_packages.py", model_directory],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "HF_HUB_OFFLINE": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    expected, actual = json.loads(process.stdout.splitlines()[-1])
    assert len(expected) == 5
    assert actual == expected


def test_install_keeps_tooling_and_library_paths(tmp_path):
    (tmp_path / "in.onnx").write_bytes(make_matmul_chain(1, 32))
    code = """
        import importlib.util, logging, pathlib, sys
        import dlferry.onnxruntime, numpy as np
        dlferry.onnxruntime.install()
        dlferry.onnxruntime.install()
        logging.disable()

        import onnxruntime
        from onnxruntime import quantization
        from onnxruntime.capi import build_and_package_info
        from onnxruntime.capi._pybind_state import Fail, quantize_matmul_4bits
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.quantization import quantize_static

        assert onnxruntime is dlferry.onnxruntime and quantization is onnxruntime.quantization
        assert InferenceSession is onnxruntime.InferenceSession and issubclass(Fail, dlferry.Error)
        assert onnxruntime.__version__ == build_and_package_info.__version__
        assert importlib.util.find_spec("onnxruntime").origin == onnxruntime.__file__
        assert list(pathlib.Path(onnxruntime.__file__).parent.glob("capi/*onnxruntime.*"))

        feed = {"x": np.ones((1, 32), np.float32)}
        class Reader(quantization.CalibrationDataReader):
            feeds = iter([feed])
            def get_next(self):
                return next(self.feeds, None)
        source, target = pathlib.Path(sys.argv[1], "in.onnx"), pathlib.Path(sys.argv[1], "out.onnx")
        quantize_static(source, target, Reader())
        [y] = InferenceSession(source).run(None, feed)
        assert np.isclose(dlferry.load_weights(target)["y_scale"].item(), np.ptp(y) / 255)
    """
    run_python_subprocess(code, tmp_path)


def test_install_warns_if_onnxruntime_is_imported():
    code = """
        import sys, warnings
        import dlferry.onnxruntime, onnxruntime as original
        from onnxruntime.capi._pybind_state import NoSuchFile, quantize_matmul_4bits as quantize
        with warnings.catch_warnings(record=True) as caught:
            dlferry.onnxruntime.install()
        assert "already imported" in str(caught[0].message)

        import onnxruntime
        assert onnxruntime is dlferry.onnxruntime
        assert onnxruntime.capi._pybind_state.quantize_matmul_4bits is quantize
        for module in (original, onnxruntime):
            print(module.InferenceSession(sys.argv[1]).run(None, {"x": [[1, 2, 3]]})[0].tolist())
        try:
            onnxruntime.InferenceSession("missing.onnx")
        except NoSuchFile:
            print("caught")
    """
    output = run_python_subprocess(code, EXAMPLE / "model.onnx")
    assert output.splitlines() == ["[[14.5, 0.0]]", "[[14.5, 0.0]]", "caught"]


def test_install_works_without_onnxruntime_package():
    code = """
        import importlib.machinery, importlib.util, sys
        import dlferry
        dlferry.available_providers()
        find_spec = importlib.machinery.PathFinder.find_spec
        importlib.machinery.PathFinder.find_spec = lambda name, *arguments: (
            None if name == "onnxruntime" else find_spec(name, *arguments)
        )
        dlferry.onnxruntime.install()

        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail
        assert importlib.util.find_spec("onnxruntime") and not hasattr(onnxruntime, "quantization")
        print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": [[1, 2, 3]]})[0].tolist())
    """
    assert run_python_subprocess(code, EXAMPLE / "model.onnx") == "[[14.5, 0.0]]"
