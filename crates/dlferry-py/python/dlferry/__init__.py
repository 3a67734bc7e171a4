"""Exchange tensors between ONNX files, any DLPack library and ONNX Runtime, without copies.

For every `copy` argument, None copies only if required, True always copies, and False raises an
error that explains why a copy was required.
"""

# These are imported eagerly: a child that is forked while another thread imports one of them would
# inherit that module's import lock, and deadlock.
from . import _dtype, _operators, _run_options, _runtime  # noqa: F401
from ._errors import CancelledError, Error
from ._inference import Inference, infer
from ._model import Model
from ._native import (
    CancelToken,
    Change,
    Comparison,
    Difference,
    DifferingNode,
    FusedNode,
    LeftNode,
    Loss,
    ModelMetadata,
    NodeArg,
    Report,
    Session,
    StringTensor,
    Tensor,
    ValueInfo,
    __version__,
    as_tensor,
    available_providers,
    compare,
    decode,
    encode,
    fold,
    from_dlpack,
    load_tensor,
    register_provider,
    save_tensor,
)
from ._ops import CustomOp, custom_op, run_op
from ._weights import load_weights, save_weights

__all__ = [
    "CancelToken",
    "CancelledError",
    "Change",
    "Comparison",
    "CustomOp",
    "Difference",
    "DifferingNode",
    "Error",
    "FusedNode",
    "Inference",
    "LeftNode",
    "Loss",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "Report",
    "Session",
    "StringTensor",
    "Tensor",
    "ValueInfo",
    "__version__",
    "as_tensor",
    "available_providers",
    "compare",
    "custom_op",
    "decode",
    "encode",
    "fold",
    "from_dlpack",
    "infer",
    "load_tensor",
    "load_weights",
    "register_provider",
    "run_op",
    "save_tensor",
    "save_weights",
]

_operators.install_unsupported_operators()


def _import_submodule(name: str) -> object:
    """Import `dlferry.onnxruntime` on first access. It imports NumPy, which is slow."""
    if name != "onnxruntime":
        raise AttributeError(f"module 'dlferry' has no attribute {name!r}")
    __import__("dlferry.onnxruntime")
    return globals()[name]


# With a `def __getattr__`, type checkers would accept any misspelled name.
globals()["__getattr__"] = _import_submodule
