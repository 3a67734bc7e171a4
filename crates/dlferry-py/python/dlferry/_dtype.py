"""The `str` subclass that represents a dtype."""

import sys

# The dtype that NumPy assigns to each built-in type.
_PYTHON_TYPES: dict[type, str] = {
    bool: "bool",
    int: "int64",
    float: "float64",
    complex: "complex128",
}

# Maps the id of a dtype object to its name and to the object, which keeps the id in use. The key is
# an id because the operand of a comparison may be unhashable.
_NAME_CACHE: dict[int, tuple[str, object]] = {}
_MAX_CACHED_NAMES = 256
_compare_strings = str.__eq__


class DTypeName(str):
    """A string that also compares equal to the NumPy and PyTorch dtypes of that name."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if cached := _NAME_CACHE.get(id(other)):
            return _compare_strings(self, cached[0])
        return _compare_strings(self, _get_dtype_name(other) or other)

    def __ne__(self, other: object) -> bool:
        return str.__ne__(self, _get_dtype_name(other) or other)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        # Pickling as a plain str lets the pickle be loaded without this package.
        return str, (str(self),)


def _get_dtype_name(dtype: object) -> str | None:
    """Return the name of a NumPy or PyTorch dtype, or None. Neither library is imported."""
    if isinstance(dtype, str):
        return None
    if cached := _NAME_CACHE.get(id(dtype)):
        return cached[0]
    if name := _find_dtype_name(dtype):
        if len(_NAME_CACHE) >= _MAX_CACHED_NAMES:
            _NAME_CACHE.clear()
        _NAME_CACHE[id(dtype)] = name, dtype
    return name


def _find_dtype_name(dtype: object) -> str | None:
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    if (torch := sys.modules.get("torch")) and isinstance(dtype, torch.dtype):
        return str(dtype).removeprefix("torch.")
    if not (numpy := sys.modules.get("numpy")) or not isinstance(dtype, type | numpy.dtype):
        return None
    try:
        numpy_dtype = numpy.dtype(dtype)
    except (TypeError, ValueError):
        return None
    return str(numpy_dtype.name) if numpy_dtype.isnative else None
