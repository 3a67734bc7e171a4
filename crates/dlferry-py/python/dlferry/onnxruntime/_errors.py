"""onnxruntime's exception classes, and the conversion of dlferry's errors to them."""

import sys
from functools import cache
from types import ModuleType

from .._errors import Error

EXTENSION_NAME = "onnxruntime.capi.onnxruntime_pybind11_state"
# The modules of an installed onnxruntime that `install` has removed from `sys.modules`.
replaced_modules: dict[str, ModuleType] = {}


class Fail(Error):
    """ONNX Runtime failed, and no other class applies."""


class InvalidArgument(Error):
    """An input, a name or an option is invalid."""


class NoSuchFile(Error):
    """The model file does not exist."""


class NoModel(Error):
    """The session has no model."""


class EngineError(Error):
    """A provider's engine failed."""


class RuntimeException(Error):
    """A kernel threw an exception."""


class InvalidProtobuf(Error):
    """The model cannot be parsed."""


class ModelLoaded(Error):
    """The session already has a model."""


class NotImplemented(Error):
    """No provider has a kernel for a node."""


class InvalidGraph(Error):
    """The model violates the ONNX specification."""


class EPFail(Error):
    """An execution provider failed."""


class ModelLoadCanceled(Error):
    """The load was cancelled."""


class ModelRequiresCompilation(Error):
    """A provider must compile the model, which the options forbid."""


class NotFound(Error):
    """A requested item does not exist."""


class DeviceReset(Error):
    """The device was reset."""


# The class and the name of each `OrtErrorCode`.
_STATUS_CODES: dict[int, tuple[type[Error], str]] = {
    1: (Fail, "FAIL"),
    2: (InvalidArgument, "INVALID_ARGUMENT"),
    3: (NoSuchFile, "NO_SUCHFILE"),
    4: (NoModel, "NO_MODEL"),
    5: (EngineError, "ENGINE_ERROR"),
    6: (RuntimeException, "RUNTIME_EXCEPTION"),
    7: (InvalidProtobuf, "INVALID_PROTOBUF"),
    8: (ModelLoaded, "MODEL_LOADED"),
    9: (NotImplemented, "NOT_IMPLEMENTED"),
    10: (InvalidGraph, "INVALID_GRAPH"),
    11: (EPFail, "EP_FAIL"),
    12: (ModelLoadCanceled, "MODEL_LOAD_CANCELED"),
    13: (ModelRequiresCompilation, "MODEL_REQUIRES_COMPILATION"),
    14: (NotFound, "NOT_FOUND"),
    15: (DeviceReset, "DEVICE_RESET"),
}


def convert_error(error: Error, model_path: str | None = None) -> Exception:
    """Return the exception that onnxruntime raises for `error`, from a run or from a load."""
    if error._kind == "ArgumentType":
        return TypeError(str(error))
    if error._runtime_code is not None:
        code = error._runtime_code if error._runtime_code in _STATUS_CODES else 1
    elif isinstance(error, FileNotFoundError) and str(error).startswith(f"{model_path}:"):
        code = 3
    elif error._kind in ("Malformed", "WrongFormat"):
        code = 7
    elif isinstance(error, TypeError | ValueError) and error._kind != "ExternalData":
        code = 2
    else:
        code = 1
    error_class, name = _STATUS_CODES[code]
    # The program may catch the class of an onnxruntime that it has imported.
    extension = replaced_modules.get(EXTENSION_NAME) or sys.modules.get(EXTENSION_NAME)
    if foreign_class := getattr(extension, error_class.__name__, None):
        error_class = _merge_classes(code, foreign_class)
    return error_class(f"[ONNXRuntimeError] : {code} : {name} : {error}")


@cache
def _merge_classes(code: int, foreign_class: type) -> type[Error]:
    """Return a subclass of the class of `code` and of `foreign_class`, pickled as the former."""
    own_class, _ = _STATUS_CODES[code]
    if own_class is foreign_class:
        return own_class
    members = {"__module__": __name__, "__reduce__": lambda self: (own_class, self.args)}
    return type(own_class.__name__, (own_class, foreign_class), members)
