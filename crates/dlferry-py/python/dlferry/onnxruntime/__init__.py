"""onnxruntime's Python inference API, implemented on dlferry.

Write `import dlferry.onnxruntime as ort` in your own program, or call `install()` before importing
third-party packages. Each name has the meaning that onnxruntime documents. An option is honored,
raises, or is documented to have no effect on results.
"""

from typing import Any

from .._native import NodeArg
from . import capi
from ._adapter import AdapterFormat, LoraAdapter
from ._binding import IOBinding, SessionIOBinding
from ._enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemType,
)
from ._install import import_tooling_module, install
from ._memory import OrtArenaCfg, OrtDevice, OrtMemoryInfo, create_and_register_allocator
from ._options import (
    RunOptions,
    SessionOptions,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
)
from ._providers import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    register_execution_provider_library,
    set_seed,
)
from ._session import InferenceSession, ModelMetadata
from ._value import OrtValue, copy_tensors

__all__ = [
    "AdapterFormat",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "LoraAdapter",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "capi",
    "copy_tensors",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "register_execution_provider_library",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


def __getattr__(name: str) -> Any:
    # The version is computed on demand, because that loads ONNX Runtime.
    if name == "__version__":
        return get_version_string()
    if module := import_tooling_module(name):
        return module
    raise AttributeError(f"module 'dlferry.onnxruntime' has no attribute {name!r}")
