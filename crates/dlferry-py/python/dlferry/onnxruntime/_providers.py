"""Execution providers, and ONNX Runtime's library."""

import warnings
from collections.abc import Sequence
from os import PathLike
from typing import Any

from .._errors import Error
from .._native import _describe_runtime, available_providers, register_provider
from ._errors import convert_error

Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions = Sequence[dict[Any, Any]] | None

CPU_PROVIDER = "CPUExecutionProvider"
_PROVIDER_PREFIXES = (
    "NvTensorRTRTX Tensorrt CUDA MIGraphX ROCM OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML "
    "ArmNN ACL Dml Rknpu WebNN WebGpu Xnnpack CANN Azure CPU"
)


def get_all_providers() -> list[str]:
    """List the providers that a build of ONNX Runtime may have, in order of preference."""
    return [f"{prefix}ExecutionProvider" for prefix in _PROVIDER_PREFIXES.split()]


def get_available_providers() -> list[str]:
    """List the providers that a session can use."""
    return available_providers()


def get_device() -> str:
    """Return "GPU" if ONNX Runtime has a provider for NVIDIA or AMD GPUs, and otherwise "CPU"."""
    has_gpu = any(name.startswith(("CUDA", "MIGraphX", "ROCM")) for name in available_providers())
    return "GPU" if has_gpu else "CPU"


def get_version_string() -> str:
    """Return the version of the ONNX Runtime library that dlferry has loaded."""
    return _describe_runtime()[0]


def get_build_info() -> str:
    """Return the commit and build type of the ONNX Runtime library."""
    return _describe_runtime()[1]


def register_execution_provider_library(name: str, path: str | PathLike[str], /) -> None:
    """Load a plugin library, as `dlferry.register_provider` does."""
    try:
        register_provider(name, path)
    except Error as error:
        raise convert_error(error) from error


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Do nothing, because a session loads the CUDA libraries that pip has installed.

    Raises:
        NotImplementedError: `directory` is set, and ONNX Runtime has a GPU provider.
    """
    if directory and get_device() == "GPU":
        raise NotImplementedError(f"add {directory!r} to the system's library path instead")


def disable_telemetry_events() -> None:
    """Do nothing. Telemetry is disabled unless `ORT_DISABLE_TELEMETRY` is 0."""


enable_telemetry_events = disable_telemetry_events


def set_seed(seed: int, /) -> None:
    """Raise NotImplementedError, because ONNX Runtime's C API cannot set the global seed."""
    raise NotImplementedError("dlferry has no global seed: set each random node's `seed` attribute")


def check_and_normalize_provider_args(
    providers: Providers, provider_options: ProviderOptions, available_provider_names: Sequence[str]
) -> tuple[list[str], list[dict[str, str]]]:
    """Return the names and the options of `providers`. Warn of unavailable and duplicate ones."""
    if providers is None:
        return [], []
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a sequence, got {providers!r}")
    entries: Sequence[Any] = [providers] if isinstance(providers, str) else providers
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(entries):
            raise ValueError(
                f"provider_options must have {len(entries)} dicts, got {provider_options!r}"
            )
        entries = list(zip(entries, provider_options, strict=True))
    options_by_name: dict[str, dict[str, str]] = {}
    for entry in entries:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), dict()) if name in options_by_name:
                warnings.warn(f"provider {name!r} is listed twice", stacklevel=4)
            case (str(name), dict(options)):
                options_by_name[name] = {str(key): str(value) for key, value in options.items()}
                if name not in available_provider_names:
                    warnings.warn(
                        f"Specified provider {name!r} is not in available provider names: "
                        f"{', '.join(available_provider_names)}",
                        stacklevel=4,
                    )
            case _:
                raise ValueError(f"a provider must be a name, or a name and a dict, got {entry!r}")
    return list(options_by_name), list(options_by_name.values())
