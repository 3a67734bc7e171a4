"""Converts Python numbers through NumPy. The native module imports this lazily."""

from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidTypeError, InvalidValueError
from ._native import _get_numpy_dtype, as_tensor

_MAX_RANK = 64
_BUILTIN_TYPES = {bool, int, float, complex, str, bytes, np.ndarray}


def from_python_values(x: object, name: str) -> NDArray[Any]:
    """Convert Python numbers, or nested lists of numbers or arrays, to the dtype `name`."""
    _check_nested_arrays(x, _MAX_RANK)
    source = np.asarray(x)
    dtype = _get_numpy_dtype(name)
    if source.dtype == dtype:
        return source
    # NumPy's kinds: bool, signed and unsigned integer, float, complex and object.
    accepted_kinds = "biufcO" if "complex" in name else "biufO"
    if source.dtype.kind not in accepted_kinds:
        raise InvalidTypeError(f"expected {name} values, but got {source.dtype}")
    if source.dtype.kind == "O":
        _require_numbers(source, name)
    if "float" in name or "complex" in name:
        # Rounding is accepted, but overflow is an error.
        wide = source.astype(complex if "complex" in name else float)
        with np.errstate(over="ignore"):
            array = wide.astype(dtype)
        fits = np.array_equal(np.isfinite(array), np.isfinite(wide))
    elif source.dtype.kind in "fO":
        # NumPy may have converted through float64, which cannot represent large integers exactly.
        exact = np.array(x, object).ravel().tolist()
        wrapped = np.array([int(item) % 2**64 for item in exact], np.uint64)
        array = wrapped.astype(dtype).reshape(source.shape)
        fits = array.ravel().tolist() == exact
    else:
        array = source.astype(dtype)
        fits = np.array_equal(array, source)
    if not fits:
        raise InvalidValueError(
            f"the values do not fit {name}: a value is out of range or would be truncated, "
            f"got {np.array2string(source, threshold=8, separator=', ')}"
        )
    return array


def _check_nested_arrays(x: object, depth: int) -> None:
    """Raise if `as_tensor` would reject an array in the nested lists `x`.

    NumPy would read such an array anyway, even if it has a mask or no memory.
    """
    if not isinstance(x, list | tuple):
        if hasattr(x, "__array__") and not isinstance(x, np.generic):
            as_tensor(x)
    elif depth == 0:
        raise InvalidValueError(f"the lists are nested more than {_MAX_RANK} deep")
    elif not _BUILTIN_TYPES.issuperset(map(type, x)):
        for item in x:
            _check_nested_arrays(item, depth - 1)


def _require_numbers(items: NDArray[np.object_], name: str) -> None:
    """Reject non-numbers. NumPy would read None as NaN, parse strings and drop imaginary parts."""
    # NumPy's kinds: timedelta, datetime, bytes, str and complex.
    rejected_kinds = "mMSU" if "complex" in name else "mMSUc"
    for item in items.flat:
        if (
            not isinstance(item, Number | np.generic)
            or np.asarray(item).dtype.kind in rejected_kinds
        ):
            type_name = "None" if item is None else type(item).__name__
            raise InvalidTypeError(f"expected {name} values, but got {type_name}")
