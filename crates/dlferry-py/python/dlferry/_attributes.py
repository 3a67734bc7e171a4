"""Binds a node's attributes to a function's keyword-only parameters."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

from ._errors import InvalidTypeError, InvalidValueError
from ._native import StringTensor, Tensor

# Maps each annotation to the type in which the native module passes such an attribute.
_NATIVE_TYPES: dict[object, type] = {
    float: float,
    int: int,
    bool: int,
    str: bytes,
    bytes: bytes,
    Tensor: Tensor,
    StringTensor: StringTensor,
}


class Parameters:
    """The keyword-only parameters of a function or class."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._parameters = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind is parameter.KEYWORD_ONLY
        ]
        owner = (
            inspect.getattr_static(function, "__init__") if isinstance(function, type) else function
        )
        self._scope = getattr(inspect.unwrap(owner), "__globals__", {})
        self.names = [parameter.name for parameter in self._parameters]

    def bind_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for a node that has the attributes `attributes`."""
        arguments = {}
        for parameter in self._parameters:
            name = parameter.name
            if name in attributes:
                arguments[name] = _convert_attribute(
                    attributes[name], self._resolve_annotation(parameter), name
                )
            elif parameter.default is parameter.empty:
                raise InvalidValueError(f'attribute "{name}" is missing')
        return arguments

    def _resolve_annotation(self, parameter: inspect.Parameter) -> object:
        expected_type = parameter.annotation
        if isinstance(expected_type, str):
            # Each annotation is resolved separately, because another one may use a name that is
            # imported only for type checkers.
            namespace = types.SimpleNamespace(__annotations__={"value": expected_type})
            try:
                expected_type = typing.get_type_hints(namespace, self._scope)["value"]
            except NameError:
                return Any
        if typing.get_origin(expected_type) in (types.UnionType, typing.Union):
            options = [
                option for option in typing.get_args(expected_type) if option is not type(None)
            ]
            return options[0] if len(options) == 1 else Any
        return expected_type


def _convert_attribute(value: Any, expected_type: Any, name: str) -> Any:
    """Convert the `value` of the attribute `name` to the annotated type `expected_type`."""
    container = typing.get_origin(expected_type) or expected_type
    if container in (list, tuple, Sequence):
        if not isinstance(value, list):
            raise _make_type_error(value, "a list", name)
        type_arguments = typing.get_args(expected_type)
        item_type = type_arguments[0] if type_arguments else Any
        items = [_convert_attribute(item, item_type, name) for item in value]
        return items if container is list else tuple(items)
    if expected_type not in _NATIVE_TYPES:
        if isinstance(value, list):
            return [_convert_attribute(item, Any, name) for item in value]
        expected_type = str if isinstance(value, bytes) else type(value)
    if expected_type is float and isinstance(value, int):
        return float(value)
    if not isinstance(value, _NATIVE_TYPES[expected_type]):
        raise _make_type_error(value, expected_type.__name__, name)
    if expected_type is str:
        return typing.cast(bytes, value).decode(errors="surrogateescape")
    return bool(value) if expected_type is bool else value


def _make_type_error(value: object, expected: str, name: str) -> InvalidTypeError:
    actual = "str" if isinstance(value, bytes) else type(value).__name__
    return InvalidTypeError(f'attribute "{name}": expected {expected}, but got {actual}')
