"""Converts tensors to and from onnx-ir."""

from collections.abc import Callable
from typing import IO, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ._errors import add_context
from ._native import (
    StringTensor,
    Tensor,
    _compute_weight,
    _from_bytes,
    _to_bytes,
    as_tensor,
    decode,
)


class MappedTensor(ir.LazyTensor):
    """A weight of a `dlferry.Model`, which is read on every access and is not cached."""

    def __init__(self, source: Callable[[], object], template: ir.TensorProtocol) -> None:
        super().__init__(
            lambda: ir.Tensor(_compute_weight(source).numpy()),
            template.dtype,
            ir.Shape(template.shape.numpy(), frozen=True),
            name=template.name,
            doc_string=template.doc_string,
            metadata_props=dict(template.metadata_props),
        )
        self.source = source

    def read_tensor(self) -> Tensor:
        tensor: Tensor = _compute_weight(self.source)
        return tensor

    def numpy(self) -> NDArray[Any]:
        return self.read_tensor().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.read_tensor().__array__(dtype, copy)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.read_tensor().__dlpack__(**kwargs)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.read_tensor().__dlpack_device__()

    def tobytes(self) -> bytes:
        return bytes(_to_bytes(self.read_tensor()))

    def tofile(self, file: IO[bytes]) -> None:
        file.write(_to_bytes(self.read_tensor()))

    def __repr__(self) -> str:
        return f"MappedTensor<{self.dtype},{self.shape}>(name={self.name!r})"


def from_ir_tensor(x: Any, copy: bool | None) -> Tensor | StringTensor:
    """Import an onnx-ir tensor. Its `__dlpack__` is not used: that exports the storage array."""
    if isinstance(x, MappedTensor):
        return as_tensor(x.read_tensor(), copy=copy)
    if isinstance(x, ir.LazyTensor):
        return as_tensor(x.numpy() if x.cache else x.raw(), copy=copy)
    if isinstance(x, ir.TensorProtoTensor):
        return as_tensor(x.raw, copy=copy)
    if isinstance(x, ir.PackedTensor):
        packed = np.ascontiguousarray(x.numpy_packed())
        return _from_bytes(packed, x.dtype.numpy().name, x.shape.numpy(), copy)
    if isinstance(x, ir.Tensor) and not isinstance(x.raw, np.ndarray):
        # Another library's array may be on a device, and is not copied to the host.
        tensor = as_tensor(x.raw, copy=copy)
        if tensor.dtype == x.dtype.numpy() and tensor.shape == x.shape.numpy():
            return tensor
    if isinstance(x, ir.ExternalTensor):
        return _from_file(x, copy)
    return as_tensor(x.numpy().reshape(x.shape.numpy()), copy=copy)


def _from_file(x: ir.ExternalTensor, copy: bool | None) -> Tensor | StringTensor:
    if x.dtype.bitwidth < 8 and x.valid():
        # onnx-ir would unpack elements that are already in dlferry's packed layout.
        return decode(ir.serde.serialize_tensor(x), base_dir=x.base_dir or ".", copy=copy)
    try:
        array = x.numpy()
    except (OSError, ValueError) as error:
        raise add_context(error, f'tensor "{x.name}" in {x.path}') from error
    # onnx-ir's array is a mapping of the file.
    return as_tensor(array, copy=copy is not False)
