"""Infers the dtype and shape of every value of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from ._errors import InvalidTypeError
from ._native import Loss, ValueInfo, _Inference

# Importing `typing` would take longer than importing the whole package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import PathLike
    from typing import Any


class Inference(Mapping[str, ValueInfo]):
    """The result of `infer`: a `ValueInfo` for each value of the main graph and its subgraphs."""

    def __init__(self, native: _Inference) -> None:
        self._native = native

    @property
    def losses(self) -> list[Loss]:
        """The nodes at which shape information is first lost, in topological order."""
        return self._native.get_losses()

    def save(self, path: str | PathLike[str], *, external_data: str = "auto") -> None:
        """Write the model with the inferred types as its `value_info`.

        Args:
            path: The file to write, which may be the model's own.
            external_data: Which weights go to a data file, as in `Model.save`.

        Raises:
            OSError: The file cannot be written.
            ValueError: `external_data` is invalid, or the model is too large for one file.
        """
        self._native.save(path, external_data)

    def to_bytes(self) -> bytes:
        """Serialize the model with the inferred types as its `value_info`.

        Returns:
            The serialized model, with all its weights inline.

        Raises:
            OSError: A weight cannot be read.
            ValueError: The model exceeds 2 GiB.
        """
        return self._native.to_bytes()

    def __getitem__(self, name: str) -> ValueInfo:
        value_info = self._native.get(name) if isinstance(name, str) else None
        if value_info is None:
            raise KeyError(name)
        return value_info

    def __iter__(self) -> Iterator[str]:
        return iter(self._native.get_names())

    def __len__(self) -> int:
        return len(self._native)

    def __repr__(self) -> str:
        return f"<the types of {len(self)} values>"


def infer(
    model: object,
    *,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    dims: Mapping[str, int] | None = None,
    rules: Mapping[tuple[str, str], Callable[..., object]] | None = None,
) -> Inference:
    """Infer the dtype and shape of every value of a model.

    ONNX Runtime is not needed, and no large weight is read.

    Args:
        model: A `Model`, or any source that `Model` accepts.
        input_shapes: Fixed shapes for dynamic inputs, as in `fold`.
        dims: Fixed values for named dimensions, as in `fold`.
        rules: A function for each custom operator, keyed by `(domain, name)`. It receives a
            `ValueInfo` for each input, and the attributes that its keyword-only parameters name.
            It returns the output's `(dtype, shape)` pair, or a list of such pairs.

    Returns:
        A mapping from each value's name to a `ValueInfo`. A dimension is an int, None, or a Python
        expression over the inputs' dimension names that uses `+ - * // % min max`.

    Raises:
        OSError: The model cannot be read.
        TypeError: An argument has an invalid type.
        ValueError: The model is malformed, or an argument has an invalid value.
    """
    native_rules = []
    for operator, rule in (rules or {}).items():
        if not (isinstance(operator, tuple) and len(operator) == 2 and callable(rule)):
            raise InvalidTypeError(
                f"rules must map (domain, name) to a function, got {operator!r}: {rule!r}"
            )
        native_rules.append((*operator, _adapt_rule(rule)))
    return Inference(_Inference(model, input_shapes, dims, native_rules))


def _adapt_rule(rule: Callable[..., object]) -> Callable[[list[ValueInfo], dict[str, Any]], object]:
    """Wrap a user's rule in the calling convention of the native module."""
    from ._attributes import Parameters

    parameters = Parameters(rule)

    def apply_rule(inputs: list[ValueInfo], attributes: dict[str, Any]) -> object:
        outputs = rule(*inputs, **parameters.bind_attributes(attributes))
        pairs = outputs if isinstance(outputs, list) else [outputs]
        for pair in pairs:
            if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str | None)):
                raise InvalidTypeError(
                    f'a rule must return a pair such as ("float32", (2, "n")), got {pair!r}'
                )
        return pairs

    return apply_rule
