"""The exception classes. Those without a docstring only add a built-in base, and are private."""


class Error(Exception):
    """The base class of dlferry's errors.

    Each error also subclasses the corresponding built-in exception: `BufferError` for a forbidden
    copy or a failed DLPack exchange, and otherwise `TypeError`, `ValueError`, `IndexError`,
    `OSError`, `MemoryError`, `TimeoutError` or `RuntimeError`.
    """

    __module__ = "dlferry"
    # The native error's `ErrorKind` and ONNX Runtime's status code, if the error has them.
    _kind: str | None = None
    _runtime_code: int | None = None


class ExchangeError(Error, BufferError, ValueError):
    # NumPy expects a ValueError where DLPack expects a BufferError.
    pass


class CopyRequiredError(ExchangeError):
    pass


class InvalidTypeError(Error, TypeError):
    pass


class InvalidValueError(Error, ValueError):
    pass


class IndexOutOfRangeError(Error, IndexError):
    pass


class FileError(Error, OSError):
    pass


class PathNotFoundError(FileError, FileNotFoundError):
    pass


class OutOfMemoryError(Error, MemoryError):
    pass


class RunError(Error, RuntimeError):
    pass


class TimedOutError(Error, TimeoutError):
    pass


class CancelledError(RunError):
    """A run was cancelled through its `CancelToken`."""

    __module__ = "dlferry"


def add_context(error: Exception, context: str) -> Error:
    """Convert `error` to an `Error` whose message starts with `context`."""
    if isinstance(error, Error):
        wrapped = type(error)(f"{context}: {error}")
        wrapped.__cause__ = error.__cause__
    else:
        # Some messages, such as a KeyError's, are meaningless without the class name.
        is_descriptive = isinstance(error, ValueError | TypeError)
        cause = error if is_descriptive else f"{type(error).__name__}: {error}"
        wrapped = InvalidValueError(f"{context}: {cause}")
        wrapped.__cause__ = error
    return wrapped


def add_context_or_note(error: Exception, context: str) -> Exception:
    """Add `context` to the message of an `Error`, or as a note to any other exception."""
    if isinstance(error, Error):
        return add_context(error, context)
    error.add_note(f"while reading {context}")
    return error
