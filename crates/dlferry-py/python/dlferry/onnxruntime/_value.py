"""`OrtValue`, a wrapper around a value that a dlferry session accepts or returns."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._errors import Error
from .._native import (
    StringTensor,
    Tensor,
    _from_address,
    _get_numpy_dtype,
    _list_onnx_dtypes,
    _overwrite_tensor,
    as_tensor,
    from_dlpack,
)
from ._memory import OrtDevice, format_device

_DTYPE_NAMES = {code: name for code, name, _ in _list_onnx_dtypes()}
_DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()} | {"string": 8}
_SCHEMA_NAMES = {name: schema for _, name, schema in _list_onnx_dtypes()} | {"string": "string"}


@cache
def get_dtype_name(element_type: Any) -> str:
    """Return dlferry's name for a NumPy dtype or an ONNX element type."""
    if isinstance(element_type, int):
        name = _DTYPE_NAMES.get(element_type)
    else:
        name = np.dtype(element_type).name
    if name is None or name not in _DTYPE_CODES:
        raise RuntimeError(f"element_type must be a numeric ONNX type, got {element_type!r}")
    return name


def convert_to_numpy(value: Any, *, copy: bool = False) -> Any:
    """Convert `value` to the form in which onnxruntime returns it. `copy` unshares its memory."""
    if isinstance(value, list):
        return [convert_to_numpy(item, copy=copy) for item in value]
    if isinstance(value, StringTensor):
        return value.numpy()
    if isinstance(value, Tensor):
        array = value.to_host().numpy()
        value = array.copy() if copy and value.device == "cpu" else array
    if isinstance(value, np.ndarray) and value.dtype.name == "float8_e4m3fn":
        return value.view(np.uint8)
    return value


class OrtValue:
    """A tensor on any device, a sequence, a map, or an absent optional."""

    def __init__(self, ortvalue: object, *, _type: str | None = None) -> None:
        if isinstance(ortvalue, OrtValue):
            ortvalue, _type = ortvalue._value, ortvalue._declared_type
        self._value: Any = ortvalue
        self._declared_type: str | None = _type

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        /,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """Share the memory of a contiguous array, or copy the array to another device."""
        device = format_device(device_type, device_id, vendor_id)
        try:
            tensor = as_tensor(numpy_obj)
            return cls(
                tensor.contiguous().to_device(device) if tensor.dtype != "string" else tensor
            )
        except Error as error:
            raise RuntimeError(f"cannot create an OrtValue on {device}: {error}") from error

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], /, onnx_element_type: int
    ) -> Self:
        """Reinterpret the bytes of `data` as packed elements of another type, in the same shape."""
        dtype = get_dtype_name(onnx_element_type)
        if data.itemsize != (item_size := _get_numpy_dtype(dtype).itemsize):
            raise RuntimeError(f"{dtype} needs items of {item_size} bytes, got {data.dtype}")
        data = np.require(data, requirements=["C", "A", "W"])
        return cls(_from_address(data.ctypes.data, dtype, data.shape, "cpu", data))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """Allocate a zeroed tensor of a NumPy dtype or an ONNX element type."""
        dtype = get_dtype_name(element_type)
        zeros = np.zeros(shape, _get_numpy_dtype(dtype))
        tensor: Any = cls.ortvalue_from_numpy_with_onnx_type(zeros, _DTYPE_CODES[dtype])._value
        return cls.ortvalue_from_numpy(tensor, device_type, device_id, vendor_id)

    @classmethod
    def from_dlpack(cls, data: object, /) -> Self:
        """Share the memory of an object with `__dlpack__`, or of a DLPack capsule."""
        return cls(from_dlpack(data))

    def data_ptr(self) -> int:
        """Return the address of the tensor's first element."""
        return self._get_tensor().data_ptr

    def device_name(self) -> str:
        """Return the device type, such as "cpu" or "cuda"."""
        return self._value.device.partition(":")[0] if isinstance(self._value, Tensor) else "cpu"

    def shape(self) -> list[int]:
        """Return the tensor's dimensions."""
        return list(self._get_tensor(StringTensor).shape)

    def data_type(self) -> str:
        """Return the type, such as "tensor(float)"."""
        if self._declared_type is None or self.is_tensor():
            return f"tensor({_SCHEMA_NAMES[self._get_tensor(StringTensor).dtype]})"
        return self._declared_type

    def element_type(self) -> int:
        """Return the tensor's ONNX element type."""
        return _DTYPE_CODES[self._get_tensor(StringTensor).dtype]

    def tensor_size_in_bytes(self) -> int:
        """Return the size of the tensor's elements."""
        return self._get_tensor().nbytes

    def has_value(self) -> bool:
        """Return False for an absent optional, or for an output that is not yet computed."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """Return whether the value is a tensor of numbers or strings."""
        return isinstance(self._value, Tensor | StringTensor)

    def is_sparse_tensor(self) -> bool:
        """Return False, because dlferry has no sparse values."""
        return False

    def is_tensor_sequence(self) -> bool:
        """Return whether the value is a sequence of tensors."""
        return isinstance(self._value, list) and "seq(tensor" in self.data_type()

    def numpy(self) -> Any:
        """Return an array that shares the memory of a host tensor, or a copy of a device tensor."""
        return convert_to_numpy(self._value)

    def update_inplace(self, data: "NDArray[Any] | OrtValue") -> None:
        """Overwrite the tensor with the bytes of `data`, which must have as many elements."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"data must be a NumPy array or an OrtValue, not {type(data).__name__}")
        source = data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        target, tensor = self._get_tensor(), source._get_tensor()
        # An array may store the bits of a dtype that NumPy lacks, so its dtype is not compared.
        if tensor.size != target.size or (source is data and tensor.dtype != target.dtype):
            raise RuntimeError(
                f"data must have the same data type and size as the OrtValue: expected "
                f"{target.dtype}{list(target.shape)}, got {tensor.dtype}{list(tensor.shape)}"
            )
        try:
            _overwrite_tensor(target, tensor.contiguous())
        except Error as error:
            raise RuntimeError(f"cannot update the OrtValue: {error}") from error

    def to_dlpack(self) -> Any:
        """Return a DLPack capsule that shares the tensor's memory."""
        return self.__dlpack__()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        return np.asarray(array, dtype) if copy is None else np.array(array, dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self._get_tensor().__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._get_tensor().__dlpack_device__()

    def _get_tensor(self, other_class: type = Tensor) -> Tensor:
        if not isinstance(self._value, Tensor | other_class):
            type_name = type(self._value).__name__
            raise RuntimeError(f"expected an OrtValue with a numeric tensor, got {type_name}")
        return self._value  # type: ignore[return-value]

    # onnxruntime wraps a low-level object, which packages access by these names.
    def _get_c_value(self) -> Self:
        return self

    _ortvalue = property(_get_c_value)


class OrtValueVector(list[OrtValue]):
    """A list of `OrtValue`s."""

    push_back = list.append


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copy each tensor of `src` into the tensor of `dst` at the same index, and wait for it."""
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)
