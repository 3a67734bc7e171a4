"""The weights of a `Model`: the stored weights, overlaid by the pending edits."""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable, Iterator, MutableMapping

from ._errors import InvalidTypeError, InvalidValueError, add_context
from ._native import Tensor, _as_weight, _compute_weight, _Model, _Weights, as_tensor

# Importing `typing` would take longer than importing the whole package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # A tensor, a function without arguments that creates one, or None for a deleted weight.
    Edit = Tensor | Callable[[], object] | None


class DeferredWeight:
    """The chain of functions that were assigned to a weight, and a reader for its original value.

    Each function receives its own copy of the tensor, so writing to it affects no later call.
    """

    def __init__(self, function: Callable[[Any], object], read_old: Callable[[], object]) -> None:
        self._functions: tuple[Callable[[Any], object], ...] = (function,)
        self._read_first: Callable[[], object] = read_old
        if isinstance(read_old, DeferredWeight):
            # The chain is flattened, so that a long one does not recurse.
            self._functions = (*read_old._functions, function)
            self._read_first = read_old._read_first
        # The threads that are computing the weight. A reentrant call indicates a cycle.
        self._threads: set[int] = set()

    def __call__(self) -> object:
        if (thread := get_ident()) in self._threads:
            raise InvalidValueError(
                "the function reads the weight that it computes: use its argument instead"
            )
        self._threads.add(thread)
        try:
            value = self._read_first()
            for function in self._functions[:-1]:
                value = _copy_result(function, value)
            return self._functions[-1](value)
        finally:
            self._threads.remove(thread)


class WeightErrorContext:
    """A context manager that prefixes the message of any error with a weight's name."""

    def __init__(self, name: str | None) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            raise add_context(error, f'weight "{self._name}"')


def _evaluate_edit(edit: Edit) -> Any:
    return _compute_weight(edit) if callable(edit) else edit


def _copy_value(edit: Edit) -> object:
    return None if edit is None else as_tensor(_evaluate_edit(edit), copy=True)


def _copy_result(function: Callable[[Any], object], old: object) -> object:
    return _copy_value(lambda: function(old))


class ModelWeights(MutableMapping[str, Tensor]):
    """A model's weights by name. Each lookup returns a copy: assign it back to change the model.

    Assign an array of any library, which is shared and not copied, or a function. The function
    receives a copy of the old tensor, or None for a new name, and is called each time the weight
    is needed.
    """

    def __init__(self, native: _Model, edits: dict[str, Edit]) -> None:
        self._native = native
        self._edits = edits
        self._stored_weights: _Weights | None = None
        self._stored_names: dict[str, None] | None = None
        self._tensor_names: set[str] | None = None
        # The current names, which `len` collects and each later edit updates.
        self._names: set[str] | None = None

    def _list_stored_names(self) -> dict[str, None]:
        if self._stored_names is None:
            self._stored_names = dict.fromkeys(self._native.get_weight_names())
        return self._stored_names

    def _get_stored_weights(self) -> _Weights:
        if self._stored_weights is None:
            self._stored_weights = self._native.get_weights()
        return self._stored_weights

    def _read_weight(self, name: str, copy: bool | None) -> Tensor:
        if name not in self._edits and name in self._list_stored_names():
            return self._get_stored_weights().get(name, copy)
        if (edit := self._edits.get(name)) is None:
            raise KeyError(name)
        with WeightErrorContext(name):
            return as_tensor(_evaluate_edit(edit), copy=copy)

    def _get_reader(self, name: str) -> Callable[[], object]:
        """Return a function that produces the weight's current value, in new memory each time."""
        if name in self._edits:
            edit = self._edits[name]
            return edit if isinstance(edit, DeferredWeight) else lambda: _copy_value(edit)
        native = self._native
        if name in self._list_stored_names():
            stored = self._get_stored_weights()
            return lambda: stored.get(name, None)
        # `name` may refer to a tensor that is too small to be listed as a weight.
        if self._tensor_names is None:
            self._tensor_names = set(native.get_tensor_names())
        if name in self._tensor_names:
            return lambda: native.read_tensor(name)
        return lambda: None

    def __getitem__(self, name: str) -> Tensor:
        return self._read_weight(name, None)

    def __setitem__(self, name: str, value: object) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"a weight's name must be a str, not {type(name).__name__}")
        if not name:
            raise InvalidValueError("a weight's name cannot be empty, got ''")
        # A context manager would take longer than the assignment of a small weight.
        try:
            edit = (
                DeferredWeight(value, self._get_reader(name))
                if callable(value)
                else _as_weight(value)
            )
        except Exception as error:
            raise add_context(error, f'weight "{name}"')  # noqa: B904
        self._edits[name] = edit
        if self._names is not None:
            self._names.add(name)

    def __delitem__(self, name: str) -> None:
        # The first condition is the common case, and avoids the call of `__contains__`.
        if (name in self._edits or name not in (self._stored_names or ())) and name not in self:
            raise KeyError(name)
        self._edits[name] = None
        if self._names is not None:
            self._names.discard(name)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and name in self._edits:
            return self._edits[name] is not None
        return name in self._list_stored_names()

    def __iter__(self) -> Iterator[str]:
        # Iterates over a snapshot of the names, so that a loop may add and delete weights.
        if not self._edits:
            return iter(self._list_stored_names())
        edits = dict(self._edits)
        names = self._list_stored_names() | edits
        deleted = {name for name, edit in edits.items() if edit is None}
        return iter([name for name in names if name not in deleted] if deleted else names)

    def __len__(self) -> int:
        if self._names is None:
            self._names = set(iter(self))
        return len(self._names)

    def clear(self) -> None:
        """Delete every weight, without reading any."""
        self._edits.update(dict.fromkeys(self))
        self._names = None

    def __copy__(self) -> ModelWeights:
        return ModelWeights(self._native, dict(self._edits))

    def __repr__(self) -> str:
        return f"<{len(self)} weights of a dlferry.Model>"
