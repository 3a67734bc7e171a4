"""Translates the `run_options` argument of a run into its inputs, token and configuration."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ._errors import CancelledError, InvalidTypeError, InvalidValueError
from ._native import CancelToken, Session

# The run configuration keys that affect a run on each provider, where they are known.
_PROVIDER_KEYS = {
    "CPUExecutionProvider": (),
    "AzureExecutionProvider": (),
    "CoreMLExecutionProvider": (),
    "CUDAExecutionProvider": ("gpu_graph_id",),
    "TensorrtExecutionProvider": ("gpu_graph_id",),
}


def apply_run_options(
    session: Session,
    options: Any,
    input_feed: Mapping[str, object],
    cancel: CancelToken | None,
    config: Mapping[str, object] | None,
) -> tuple[Mapping[str, object], CancelToken | None, dict[str, object]]:
    """Return `input_feed`, `cancel` and `config`, each combined with its part of `options`."""
    if not hasattr(options, "terminate"):
        type_name = type(options).__name__
        raise InvalidTypeError(f"run_options must be a RunOptions or None, not {type_name}")
    if options.terminate:
        raise CancelledError("run_options.terminate is set")
    if not hasattr(options, "_adapters"):
        return input_feed, cancel, {**_read_foreign_config(session, options), **(config or {})}
    for adapter in options._adapters:
        if duplicates := sorted(adapter._parameters.keys() & input_feed.keys()):
            raise InvalidValueError(
                f"a LoRA adapter sets {duplicates}, as does input_feed or another adapter: "
                "expected one value for each input"
            )
        input_feed = {**input_feed, **adapter._parameters}
    token = options._token if cancel is None else options._token._create_child(cancel)
    return input_feed, token, {**options._config, **config} if config else options._config


def _read_foreign_config(session: Session, options: Any) -> dict[str, str]:
    """Read the entries of onnxruntime's own `RunOptions`, which cannot list its keys or adapters.

    Raises:
        ValueError: An adapter or an unknown key could affect a run of `session`.
    """
    hint = "run_options must be a dlferry.onnxruntime.RunOptions, because"
    if initializers := session.get_overridable_initializers():
        raise InvalidValueError(
            f'{hint} initializer "{initializers[0].name}" is overridable, and the LoRA adapters '
            "of onnxruntime's RunOptions cannot be read"
        )
    keys = {"memory.enable_memory_arena_shrinkage"}
    for provider in session.get_providers():
        if provider not in _PROVIDER_KEYS:
            raise InvalidValueError(
                f"{hint} {provider} may read any configuration entry, and the entries of "
                "onnxruntime's RunOptions cannot be listed"
            )
        keys.update(_PROVIDER_KEYS[provider])
    config = {}
    for key in keys:
        with contextlib.suppress(RuntimeError):
            config[key] = options.get_run_config_entry(key)
    return config
