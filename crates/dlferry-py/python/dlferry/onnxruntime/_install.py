"""Substitutes this package for onnxruntime in `sys.modules`."""

import importlib.machinery
import importlib.util
import sys
import warnings
from functools import cache
from types import ModuleType

from .._runtime import find_package
from ._errors import EXTENSION_NAME, replaced_modules

_MODULE_NAMES = (
    "onnxruntime",
    "onnxruntime.capi",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_inference_collection",
    EXTENSION_NAME,
)


def install() -> None:
    """Make `import onnxruntime` return this module, in this process and its forks.

    Call it before importing the packages that use onnxruntime. If onnxruntime is already imported,
    the modules that imported it keep it, and this emits a RuntimeWarning. Later calls are no-ops.

    Submodules such as `onnxruntime.quantization` are still imported from an installed onnxruntime,
    and `onnxruntime.__file__` is still in its directory.
    """
    package = sys.modules["dlferry.onnxruntime"]
    if sys.modules.get("onnxruntime") is package:
        return
    if sys.modules.get("onnxruntime") is not None:
        message = "onnxruntime is already imported: the modules that imported it do not use dlferry"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    spec = find_package("onnxruntime")
    if spec and spec.origin and spec.submodule_search_locations:
        # Programs locate ONNX Runtime's library and headers through these attributes.
        package.__spec__, package.__file__ = spec, spec.origin
        package.__path__ = list(spec.submodule_search_locations)
        if capi := importlib.machinery.PathFinder.find_spec("onnxruntime.capi", package.__path__):
            package.capi.__spec__, package.capi.__file__ = capi, capi.origin
            package.capi.__path__ = list(capi.submodule_search_locations or ())
    for name in _MODULE_NAMES:
        if (module := sys.modules.get(name)) is not None:
            replaced_modules[name] = module
        sys.modules[name] = sys.modules[f"dlferry.{name}"]


def import_tooling_module(name: str) -> ModuleType | None:
    """Import a submodule of the installed onnxruntime, if `install` was called and it exists."""
    if sys.modules.get("onnxruntime") is not sys.modules["dlferry.onnxruntime"]:
        return None
    full_name = f"onnxruntime.{name}"
    return importlib.import_module(full_name) if find_package(full_name) else None


@cache
def load_installed_extension() -> ModuleType | None:
    """Return the native module of the installed onnxruntime, which its quantizers call."""
    if EXTENSION_NAME in replaced_modules:
        return replaced_modules[EXTENSION_NAME]
    # The name must end as the file's does, and must not replace the entry in `sys.modules`.
    name = EXTENSION_NAME.replace("capi", "_installed")
    search_path = sys.modules["dlferry.onnxruntime.capi"].__path__
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    if spec is None or not isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        return None
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension
