"""`SessionOptions` and `RunOptions`, and the process-wide defaults of sessions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._native import CancelToken
from ._adapter import LoraAdapter
from ._enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from ._value import OrtValue

# The `log` argument of `dlferry.Session` for each severity.
LOG_LEVELS = {0: "verbose", 1: "info", 2: "warning", 3: "error", 4: None}
process_defaults = {"log_severity_level": 4, "intra_op_num_threads": 0}


def set_default_logger_severity(severity: int, /) -> None:
    """Set the log severity of later sessions that set none, from 0 (verbose) to 4 (fatal)."""
    if severity not in LOG_LEVELS:
        raise RuntimeError(f"severity must be from 0 to 4, got {severity!r}")
    process_defaults["log_severity_level"] = severity


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Do nothing. The verbosity applies only to debug builds of ONNX Runtime."""


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Set the thread count of later sessions whose `use_per_session_threads` is False."""
    process_defaults["intra_op_num_threads"] = intra_op_num_threads


def _check_entry(key: str, value: str) -> None:
    if not isinstance(key, str) or not isinstance(value, str):
        raise TypeError(f"a configuration key and value must be str, got {key!r} and {value!r}")


@dataclass(slots=True, eq=False, kw_only=True, weakref_slot=True)
class SessionOptions:
    """The options of an `InferenceSession`, which validates them.

    `enable_cpu_mem_arena`, `enable_mem_reuse` and `execution_order` have no effect, and would not
    change any result.
    """

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _config: dict[str, str] = field(default_factory=dict, repr=False)
    _dims: dict[str, int] = field(default_factory=dict, repr=False)
    _libraries: list[str] = field(default_factory=list, repr=False)
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)
    _external_initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)
    _data_files: dict[str, memoryview] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        """Set a session configuration entry."""
        _check_entry(key, value)
        self._config[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        """Return a session configuration entry. Raises RuntimeError if `key` is not set."""
        if key not in self._config:
            raise RuntimeError(f"SessionOptions does not have configuration with key: {key}")
        return self._config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Fix each dynamic input dimension with the name or denotation `name` to `size`."""
        self._dims[name] = size

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replace the initializer `name`, in each model that has one."""
        self._initializers[name] = value

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        """Provide the values of initializers whose data is external, so that no file is read."""
        self._external_initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Provide the contents of all of the model's data files, by their locations."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._data_files[name] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str | os.PathLike[str], /) -> None:
        """Add the operators of a shared library, which the session loads."""
        self._libraries.append(os.path.abspath(path))

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        """Add a provider, for a session that is created without `providers`."""
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        """Return whether `add_provider` has been called."""
        return bool(self._providers)


@dataclass(slots=True, eq=False, kw_only=True, weakref_slot=True)
class RunOptions:
    """The options of any number of runs, of an `InferenceSession` or a `dlferry.Session`.

    The logging attributes and `only_execute_path_to_fetches` have no effect, and would not change
    any result.
    """

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _token: CancelToken = field(default_factory=CancelToken, repr=False)
    _config: dict[str, str] = field(default_factory=dict, repr=False)
    _adapters: list[LoraAdapter] = field(default_factory=list, repr=False)

    @property
    def terminate(self) -> bool:
        """While True, each current run stops before its next node, and each later run fails."""
        return self._token.cancelled

    @terminate.setter
    def terminate(self, terminate: bool) -> None:
        if terminate:
            self._token.cancel()
        elif self._token.cancelled:
            self._token = CancelToken()

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        """Set a run configuration entry."""
        _check_entry(key, value)
        self._config[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        """Return a run configuration entry. Raises RuntimeError if `key` is not set."""
        if key not in self._config:
            raise RuntimeError(f"RunOptions does not have configuration with key: {key}")
        return self._config[key]

    def add_active_adapter(self, adapter: LoraAdapter, /) -> None:
        """Feed the parameters of `adapter` to each run."""
        if not isinstance(adapter, LoraAdapter):
            raise TypeError(f"adapter must be a dlferry.onnxruntime.LoraAdapter, got {adapter!r}")
        self._adapters.append(adapter)
