"""Translates onnxruntime's session options into a `dlferry.Session`."""

import contextlib
import operator
import os
import tempfile
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from .._errors import InvalidValueError
from .._model import Model
from .._native import Session
from ._enums import ExecutionMode, GraphOptimizationLevel
from ._options import LOG_LEVELS, SessionOptions, process_defaults

_DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
_DISABLED_OPTIMIZERS_KEY = "optimization.disable_specified_optimizers"


def load_session(
    source: str | bytes,
    options: SessionOptions,
    providers: list[tuple[str, dict[str, str]]],
    disabled_optimizers: Iterable[str],
) -> tuple[Session, str | None]:
    """Return a session that returns NumPy arrays, and the path of its profile."""
    severity = options.log_severity_level
    severity = process_defaults["log_severity_level"] if severity == -1 else severity
    if severity not in LOG_LEVELS:
        raise RuntimeError(f"log_severity_level must be from -1 to 4, got {severity!r}")
    thread_count = operator.index(options.intra_op_num_threads)
    if not options.use_per_session_threads:
        thread_count = process_defaults["intra_op_num_threads"]
    profile = None
    if options.enable_profiling:
        timestamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        profile = f"{options.profile_file_prefix}_{timestamp}.json"
    config = _build_config(options, disabled_optimizers)
    base_dir = config.pop(_DATA_DIRECTORY_KEY, None) or ("." if isinstance(source, bytes) else None)
    log: Any = LOG_LEVELS[severity]
    with contextlib.ExitStack() as stack:
        if options._data_files:
            base_dir = stack.enter_context(tempfile.TemporaryDirectory())
            _write_data_files(options._data_files, base_dir)
        model: str | bytes | Model = source
        if options._initializers or options._external_initializers:
            model, base_dir = _replace_initializers(Model(source, base_dir=base_dir), options), None
        session = Session(
            model,
            threads=thread_count if thread_count > 0 else None,
            providers=providers,
            ops=options._libraries,
            base_dir=base_dir,
            config=config,
            dims=options._dims,
            log=log,
            profile=profile,
            save_optimized=options.optimized_model_filepath or None,
            arrays="numpy",
        )
    return session, profile


def _build_config(options: SessionOptions, disabled_optimizers: Iterable[str]) -> dict[str, str]:
    level = GraphOptimizationLevel(operator.index(options.graph_optimization_level))
    config = {"session.graph_optimization_level": level.name}
    if operator.index(options.execution_mode) == ExecutionMode.ORT_PARALLEL:
        config["session.execution_mode"] = "parallel"
        config["session.inter_op_num_threads"] = str(max(options.inter_op_num_threads, 0))
    if options.use_deterministic_compute:
        config["session.use_deterministic_compute"] = "1"
    if not options.enable_mem_pattern:
        config["session.enable_mem_pattern"] = "0"
    config |= options._config
    if names := [*filter(None, [config.get(_DISABLED_OPTIMIZERS_KEY)]), *disabled_optimizers]:
        config[_DISABLED_OPTIMIZERS_KEY] = ";".join(names)
    return config


def _write_data_files(contents: dict[str, memoryview], directory: str) -> None:
    for location, content in contents.items():
        path = Path(os.path.normpath(os.path.join(directory, location)))
        if not path.is_relative_to(directory):
            raise InvalidValueError(f"a data file's location must be relative, got {location!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _replace_initializers(model: Model, options: SessionOptions) -> Model:
    for name, value in (options._external_initializers | options._initializers).items():
        if name in model.weights:
            model.weights[name] = value
        elif name in options._external_initializers:
            raise InvalidValueError(f"the model has no initializer named {name!r}")
    return model
