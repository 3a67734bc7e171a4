"""The operators that a `Tensor` does not support, with errors that name the alternative."""

from collections.abc import Callable

from ._errors import InvalidTypeError
from ._native import Tensor

_BINARY = [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "divmod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]
_COMPARISONS = ["lt", "le", "gt", "ge"]
_UNARY = ["neg", "pos", "abs", "invert", "round"]


def _reject_arithmetic(*_: object) -> object:
    raise InvalidTypeError(
        "dlferry.Tensor does not support arithmetic operators: call .numpy() first"
    )


def _reject_or_defer_operand(tensor: Tensor, other: object, *_: object) -> object:
    # NumPy arrays and bytes accept a tensor as an operand, so `NotImplemented` defers to them.
    # PyTorch tensors and built-in values do not.
    is_foreign = hasattr(other, "__dlpack__") and not hasattr(other, "__array_interface__")
    is_builtin = type(other) in (bool, int, float, complex, list, tuple)
    return _reject_arithmetic() if is_foreign or is_builtin else NotImplemented


def _reject_assignment(*_: object) -> object:
    raise InvalidTypeError(
        "a dlferry.Tensor does not support item assignment: write to its .numpy()"
    )


UNSUPPORTED_OPERATORS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(
        [*_BINARY, *(f"r{name}" for name in _BINARY), *_COMPARISONS], _reject_or_defer_operand
    ),
    **dict.fromkeys(_UNARY, _reject_arithmetic),
    "setitem": _reject_assignment,
}


def install_unsupported_operators() -> None:
    for name, method in UNSUPPORTED_OPERATORS.items():
        setattr(Tensor, f"__{name}__", method)
