"""`InferenceSession`, a wrapper around a `dlferry.Session`."""

import copy
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from .._errors import Error, InvalidTypeError, InvalidValueError
from .._native import NodeArg, available_providers
from ._binding import IOBinding
from ._enums import OrtAllocatorType, OrtMemType
from ._errors import convert_error
from ._load import load_session
from ._memory import OrtMemoryInfo
from ._options import RunOptions, SessionOptions
from ._providers import (
    CPU_PROVIDER,
    ProviderOptions,
    Providers,
    check_and_normalize_provider_args,
    get_all_providers,
)
from ._value import OrtValue, OrtValueVector, convert_to_numpy


@dataclass
class ModelMetadata:
    """A model's metadata. A missing `version` is the largest int64."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model that dlferry has loaded, with the interface of onnxruntime's class.

    Args:
        path_or_bytes: The path of a model, or a serialized model.
        sess_options: A `SessionOptions` of this module.
        providers: Execution providers in order of preference, each a name or a name and a dict of
            options. One that is unavailable is skipped with a warning.
        provider_options: A dict of options for each name in `providers`.
        **kwargs: `disabled_optimizers` names graph optimizers to skip. `enable_fallback=False`
            raises if the listed providers fail, instead of using the CPU.

    Raises:
        NoSuchFile, InvalidProtobuf, InvalidGraph, InvalidArgument, Fail: As in onnxruntime.
        NotImplementedError: `read_config_from_model` is set.
        TypeError: `path_or_bytes` or `sess_options` has another type.
        ValueError: `providers` or `provider_options` is malformed, and fallback is disabled.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(
                "sess_options must be a dlferry.onnxruntime.SessionOptions, because the settings "
                f"of {type(sess_options)} cannot be listed"
            )
        if int(kwargs.get("read_config_from_model", 0)):
            raise NotImplementedError("read_config_from_model is not supported: use sess_options")
        self._model_source = os.fspath(path_or_bytes)
        self._model_path = self._model_source if isinstance(self._model_source, str) else None
        self._model_bytes = self._model_source if self._model_path is None else None
        self._sess_options = copy.copy(sess_options or SessionOptions())
        for field in fields(SessionOptions):
            setattr(
                self._sess_options, field.name, copy.copy(getattr(self._sess_options, field.name))
            )
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", 1)))
        self._disabled_optimizers = list(kwargs.get("disabled_optimizers") or ())
        self._load_native_session(providers, provider_options, not self._enable_fallback)

    def _load_native_session(
        self, providers: Providers, provider_options: ProviderOptions, is_strict: bool
    ) -> None:
        available = available_providers()
        if not providers:
            providers, provider_options = self._sess_options._providers, None
        try:
            names, options = check_and_normalize_provider_args(
                providers, provider_options, available
            )
        except ValueError as error:
            if is_strict:
                raise
            warnings.warn(f"the session uses only the CPU: {error}", stacklevel=3)
            names, options = [], []
        unknown = [name for name in names if name not in available + get_all_providers()]
        if unknown and is_strict:
            raise RuntimeError(f"Unknown Provider Type: {unknown[0]}")
        selected = {
            name: entry for name, entry in zip(names, options, strict=True) if name in available
        }
        if self._enable_fallback:
            selected.setdefault(CPU_PROVIDER, {})
        try:
            session, self._profile_path = load_session(
                self._model_source,
                self._sess_options,
                [*selected.items()],
                self._disabled_optimizers,
            )
        except Error as error:
            raise convert_error(error, self._model_path) from error
        self._tensor_session = session._with_arrays("tensor")
        self._inputs_meta = session.get_inputs()
        self._outputs_meta = session.get_outputs()
        self._overridable_initializers = session.get_overridable_initializers()
        self._input_types = {
            item.name: item.type for item in self._inputs_meta + self._overridable_initializers
        }
        self._output_types = {output.name: output.type for output in self._outputs_meta}
        self._providers = session.get_providers()
        self._provider_options = {name: selected.get(name, {}) for name in self._providers}
        self._run_numpy: Callable[..., list[Any]] = session.run
        if any("float8e4m3fn)" in value_type for value_type in self._output_types.values()):
            self._run_numpy = lambda *arguments: convert_to_numpy(session.run(*arguments))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Run the model.

        Args:
            output_names: The outputs to compute. None or an empty list selects all.
            input_feed: A mapping from input names to arrays, lists, dicts or `OrtValue`s.
            run_options: The run's configuration, adapters and `terminate` flag.

        Returns:
            A NumPy array, a list, a dict or None for each output.

        Raises:
            InvalidArgument: A name is unknown, or an input has an unexpected dtype or shape.
            Fail: A node fails, or `run_options.terminate` is set.
            ValueError: A required input is missing.
        """
        try:
            return self._run_numpy(output_names, input_feed, run_options)
        except Error as error:
            return self._retry_run(error, output_names, input_feed, run_options)

    def _retry_run(
        self,
        error: Error,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
    ) -> list[Any]:
        """Run again if `error` may come from an input that needs conversion, and otherwise raise.

        Converting only after a failure keeps the common case free of a loop over the inputs.
        """
        if isinstance(error, InvalidTypeError | InvalidValueError) and hasattr(input_feed, "items"):
            feed = self._convert_feed(input_feed)
            if any(name not in feed or feed[name] is not input_feed[name] for name in input_feed):
                return InferenceSession.run(self, output_names, feed, run_options)
        raise convert_error(error) from error

    def _convert_feed(self, input_feed: Mapping[str, Any]) -> dict[str, object]:
        """Convert each input, and omit each None that is not the value of a graph input."""
        self._check_required_inputs(input_feed)
        input_names = {item.name for item in self._inputs_meta}
        return {
            name: _convert_input(value, self._input_types.get(name))
            for name, value in input_feed.items()
            if value is not None or name in input_names
        }

    def _check_required_inputs(self, input_feed: Mapping[str, Any]) -> None:
        required = (item.name for item in self._inputs_meta if not item.type.startswith("optional"))
        if missing := [name for name in required if name not in input_feed]:
            raise ValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(input_feed)})."
            )

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Run the model as `run` does, and return an `OrtValue` for each output."""
        if isinstance(output_names, Mapping):
            # The method of onnxruntime's `_sess` takes the inputs first.
            return self.run_with_ort_values(list(input_dict_ort_values), output_names, run_options)
        feed = self._convert_feed(input_dict_ort_values)
        try:
            results = self._tensor_session.run(output_names, feed, run_options)
        except Error as error:
            raise convert_error(error) from error
        names = output_names or [output.name for output in self._outputs_meta]
        return OrtValueVector(
            OrtValue(result, _type=self._output_types[name])
            for name, result in zip(names, results, strict=True)
        )

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Start `run` on a new thread, which then calls `callback(outputs, user_data, error)`.

        `error` is the message of a failed run, which has no outputs, and is otherwise empty.
        """
        self._check_required_inputs(input_feed)
        names, feed = copy.copy(output_names), dict(input_feed)

        def run_and_call_back() -> None:
            try:
                outputs, message = InferenceSession.run(self, names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=run_and_call_back).start()

    def io_binding(self) -> IOBinding:
        """Create an empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run the model on bound inputs and outputs. A failure raises RuntimeError."""
        if iobinding._tensor_session is not self._tensor_session:
            raise ValueError("iobinding must belong to this session, since its last set_providers")
        iobinding._run_session(run_options)

    def get_inputs(self) -> list[NodeArg]:
        """Describe the inputs."""
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        """Describe the outputs."""
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Describe the initializers that a run may override."""
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        """Read the model's metadata."""
        metadata = self._tensor_session.get_modelmeta()
        values = {field.name: getattr(metadata, field.name) for field in fields(ModelMetadata)}
        if metadata.version is None:
            values["version"] = 2**63 - 1
        return ModelMetadata(**values)

    def get_session_options(self) -> SessionOptions:
        """Return the session's copy of its options."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """List the providers in use, in order of preference."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options that were passed for each provider in use, without its defaults."""
        return self._provider_options

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        """Load the model again, with other providers."""
        self._load_native_session(providers, provider_options, True)

    def enable_fallback(self) -> None:
        """Let `set_providers` use the CPU if its providers fail. A failed run is never retried."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        """Make `set_providers` raise if its providers fail."""
        self._enable_fallback = False

    def end_profiling(self) -> str:
        """Write the profile and return its path, or return "" if the session is not profiling."""
        path, self._profile_path = self._profile_path, None
        if path is None:
            return ""
        absolute_path = self._tensor_session.end_profiling()
        return path if os.path.abspath(path) == absolute_path else absolute_path

    def get_profiling_start_time_ns(self) -> int:
        """Return the time at which profiling started, or 0."""
        return self._tensor_session._get_profiling_start_time()

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return the location of each input. Raises NotImplementedError for a device session."""
        return [self._get_host_memory_info()] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return the location of each output. Raises NotImplementedError for a device session."""
        return [self._get_host_memory_info()] * len(self._outputs_meta)

    def get_input_epdevices(self) -> list[None]:
        """Return None for each input, because dlferry selects providers by name."""
        return [None] * len(self._inputs_meta)

    def _get_host_memory_info(self) -> OrtMemoryInfo:
        if devices := set(self._providers) - {CPU_PROVIDER, "AzureExecutionProvider"}:
            raise NotImplementedError(f"dlferry cannot report the memory locations of {devices}")
        return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, OrtMemType.DEFAULT)

    @property
    def _sess(self) -> Self:
        """onnxruntime wraps a low-level session, which packages access by this name."""
        return self


def _convert_input(value: object, input_type: str | None) -> object:
    """Convert an input that onnxruntime accepts and `dlferry.Session` may not."""
    if isinstance(value, OrtValue):
        return value._value
    if isinstance(value, np.ndarray) and value.dtype.type is np.void and not value.dtype.names:
        return np.array(value.tolist(), object)
    if isinstance(value, np.ma.MaskedArray):
        return value.data
    if (
        input_type == "tensor(string)"
        and isinstance(value, np.ndarray)
        and value.dtype == object
        and not all(isinstance(item, str | bytes) for item in value.flat)
    ):
        # A column from pandas has NaN or None for a missing string, which onnxruntime formats.
        strings = [item if isinstance(item, bytes) else str(item) for item in value.flat]
        return np.array(strings, object).reshape(value.shape)
    return value
