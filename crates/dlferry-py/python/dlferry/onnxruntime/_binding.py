"""`IOBinding`, which collects the arguments of a `dlferry.Session.run`."""

from collections.abc import Sequence
from typing import Any, Self

from .._errors import Error
from .._native import Session, Tensor, _from_address, as_tensor
from ._memory import OrtDevice, format_device
from ._value import OrtValue, OrtValueVector, convert_to_numpy, get_dtype_name


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`.

    As in onnxruntime, a tensor that one run allocates is the buffer of the next run, until its
    output is bound again. A buffer that is bound as an input and an output is updated in place.
    """

    def __init__(self, session: Any) -> None:
        self._tensor_session: Session = session._tensor_session
        self._input_types: dict[str, str] = session._input_types
        self._output_types: dict[str, str] = session._output_types
        self._inputs: dict[str, object] = {}
        # Each output's device, and its buffer or latest value.
        self._outputs: dict[str, tuple[str, OrtValue]] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        """Bind an array, which each run reads."""
        if name not in self._input_types:
            raise RuntimeError(f"the model has no input named {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str | OrtDevice,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind the memory at `buffer_ptr`, which must be valid while it is bound."""
        device = format_device(device_type, device_id)
        self.bind_cpu_input(name, _wrap_buffer(name, device, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind a value on any device."""
        self.bind_cpu_input(name, ortvalue._value)

    def bind_output(
        self,
        name: str,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind an output to the memory at `buffer_ptr`, or else to a device that allocates it."""
        device, tensor = format_device(device_type, device_id), None
        if buffer_ptr is not None:
            if element_type is None or shape is None:
                raise ValueError(f"output {name!r}: buffer_ptr requires element_type and shape")
            tensor = _wrap_buffer(name, device, element_type, shape, buffer_ptr)
        self._outputs[name] = device, OrtValue(tensor)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an output to a tensor that receives it."""
        self._outputs[name] = ortvalue._get_tensor().device, ortvalue

    def synchronize_inputs(self) -> None:
        """Do nothing, because a run waits for the pending work on its inputs."""

    def synchronize_outputs(self) -> None:
        """Do nothing, because a run waits for its outputs."""

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs, in the order in which they were first bound."""
        return OrtValueVector(value for _, value in self._outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return a copy of each output, as `InferenceSession.run` would return it."""
        return [convert_to_numpy(value._value, copy=True) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbind every input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind every output."""
        self._outputs.clear()

    @property
    def _iobinding(self) -> Self:
        return self

    def _run_session(self, run_options: object) -> None:
        if not self._outputs:
            raise RuntimeError("Error in execution: expected a bound output, got none")
        buffers, devices = {}, set()
        for name, (device, value) in self._outputs.items():
            if isinstance(value._value, Tensor):
                buffers[name] = value._value
            elif device != "cpu":
                devices.add(device)
        if len(devices) > 1:
            raise RuntimeError(f"Error in execution: expected one output device, got {devices}")
        try:
            feed, out, in_place = _resolve_aliases(self._inputs, buffers)
            results = self._tensor_session.run(
                self._outputs,
                feed,
                run_options,
                out=out,
                in_place=in_place,
                device=next(iter(devices), None),
            )
            for (name, (device, _)), result in zip(
                list(self._outputs.items()), results, strict=True
            ):
                if name not in buffers:
                    if device == "cpu" and isinstance(result, Tensor):
                        result = result.to_host()
                    self._outputs[name] = device, OrtValue(result, _type=self._output_types[name])
        except Error as error:
            raise RuntimeError(f"Error in execution: {error}") from error


class SessionIOBinding(IOBinding):
    """onnxruntime's low-level binding, whose methods take an `OrtDevice` or an array."""

    def bind_input(self, name: str, source: Any, *buffer: Any) -> None:
        """Bind an array, or a device with an element type, a shape and an address."""
        if buffer:
            super().bind_input(name, source, 0, *buffer)
        else:
            self.bind_cpu_input(name, source)

    def bind_output(self, name: str, device: OrtDevice, *buffer: Any) -> None:  # type: ignore[override]
        """Bind a device, optionally with an element type, a shape and an address."""
        super().bind_output(name, device, 0, *buffer)


def _wrap_buffer(
    name: str, device: str, element_type: Any, shape: Sequence[int], address: int
) -> Tensor:
    try:
        return _from_address(address, get_dtype_name(element_type), tuple(shape), device, None)
    except Error as error:
        raise RuntimeError(f"cannot bind {name!r}: {error}") from error


def _resolve_aliases(
    inputs: dict[str, object], buffers: dict[str, Tensor]
) -> tuple[dict[str, object], dict[str, Tensor], dict[str, str]]:
    """Return a run's `input_feed`, `out` and `in_place`, for inputs that may be output buffers."""
    feed, out, in_place = dict(inputs), dict(buffers), {}
    outputs_by_address = {tensor.data_ptr: name for name, tensor in buffers.items() if tensor.size}
    for name, value in inputs.items() if buffers else ():
        tensor = as_tensor(value) if hasattr(value, "__dlpack__") else None
        if not isinstance(tensor, Tensor) or tensor.data_ptr not in outputs_by_address:
            continue
        output = outputs_by_address[tensor.data_ptr]
        buffer = out.get(output)
        is_same_type = buffer is not None and (buffer.dtype, buffer.shape, buffer.strides) == (
            tensor.dtype,
            tensor.shape,
            tensor.strides,
        )
        if is_same_type:
            feed[name], in_place[name] = out.pop(output), output
        else:
            feed[name] = as_tensor(tensor, copy=True)
    return feed, out, in_place
