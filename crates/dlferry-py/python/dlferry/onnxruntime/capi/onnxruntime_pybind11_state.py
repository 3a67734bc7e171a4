"""The names of onnxruntime's native module, including its exception classes."""
# ruff: noqa: F401, F403

from typing import Any

from ..._native import NodeArg
from .._adapter import LoraAdapter
from .._binding import SessionIOBinding
from .._enums import *
from .._errors import *
from .._install import load_installed_extension
from .._memory import OrtArenaCfg, OrtDevice, OrtMemoryInfo, create_and_register_allocator
from .._options import (
    RunOptions,
    SessionOptions,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from .._providers import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    set_seed,
)
from .._session import InferenceSession, ModelMetadata
from .._value import OrtValue, OrtValueVector

# These functions and modules serve onnxruntime's tools, and involve no session.
_TOOLING_PREFIXES = ("quantize_", "pack_", "get_all_op", "get_shape_inf", "schemadef", "opkernel")


def __getattr__(name: str) -> Any:
    if name.startswith(_TOOLING_PREFIXES) and (extension := load_installed_extension()):
        return getattr(extension, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
