"""Finds the Python packages that may contain ONNX Runtime or its dependencies."""

import os
from importlib.machinery import ModuleSpec
from importlib.util import find_spec


def find_library_directories() -> tuple[str | None, str, list[str]]:
    """Return the directories of onnxruntime, of dlferry, and of NVIDIA's packages."""
    onnxruntime = find_package("onnxruntime")
    nvidia = find_package("nvidia")
    onnxruntime_directory = None
    # Uninstalling onnxruntime can leave its directory, as a namespace package without an origin.
    if onnxruntime and onnxruntime.origin:
        onnxruntime_directory = os.path.dirname(onnxruntime.origin)
    nvidia_directories = list(nvidia.submodule_search_locations or []) if nvidia else []
    return onnxruntime_directory, os.path.dirname(__file__), nvidia_directories


def find_package(package: str) -> ModuleSpec | None:
    """Find a package without importing it. A mock in `sys.modules` may have no spec."""
    try:
        return find_spec(package)
    except ValueError:
        return None
