from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, final, type_check_only

from numpy.typing import DTypeLike, NDArray
from typing_extensions import Buffer

from ._ops import CustomOp

__version__: str

@final
class Tensor:
    __dlpack_c_exchange_api__: ClassVar[object]
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def data_ptr(self) -> int: ...
    def contiguous(self, *, copy: bool | None = None) -> Tensor: ...
    def numpy(self) -> NDArray[Any]: ...
    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class StringTensor:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    def numpy(self) -> NDArray[Any]: ...
    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]: ...

@final
class ValueInfo:
    @property
    def name(self) -> str: ...
    @property
    def type(self) -> str: ...
    @property
    def dtype(self) -> str | None: ...
    @property
    def shape(self) -> tuple[int | str | None, ...] | None: ...

@final
class Session:
    def __new__(
        cls,
        model: str | PathLike[str] | Buffer,
        /,
        *,
        threads: int | None = None,
        optimize: bool = True,
        providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None,
        ops: Sequence[CustomOp | str | PathLike[str]] = (),
    ) -> Self: ...
    @property
    def inputs(self) -> list[ValueInfo]: ...
    @property
    def outputs(self) -> list[ValueInfo]: ...
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        *,
        out: Mapping[str, object] | None = None,
    ) -> list[Any]: ...

def from_dlpack(x: object, /, *, copy: bool | None = None) -> Tensor: ...

# These give a StringTensor for strings. `| Any` spares everyone else a check.
def as_tensor(x: object, /, *, copy: bool | None = None) -> Tensor | Any: ...
def decode(
    data: object, /, *, base_dir: str | PathLike[str] | None = None, copy: bool | None = None
) -> Tensor | Any: ...
def load_tensor(path: str | PathLike[str], /, *, copy: bool | None = None) -> Tensor | Any: ...
def encode(x: object, /, *, name: str | None = None) -> bytes: ...
def save_tensor(x: object, path: str | PathLike[str], /, *, name: str | None = None) -> None: ...

@final
class _Weights:
    def __new__(cls, path: str | PathLike[str]) -> Self: ...
    def names(self) -> list[str]: ...
    def get(self, name: str, copy: bool | None) -> Tensor: ...

@final
class _CustomOp:
    def __new__(
        cls,
        name: tuple[str, str],
        ports: tuple[list[str], list[str]],
        versions: tuple[int, int],
        pure: bool,
        borrow: bool,
        bind: tuple[Callable[..., Any], list[str]],
        infer: tuple[Callable[..., Any], list[str]] | None,
    ) -> Self: ...

def _from_buffer(
    object: object, copy: bool | None, dtype: str | None = None, swapped: bool = False
) -> Tensor: ...
def _rebuild_strings(items: list[bytes], shape: Sequence[int]) -> StringTensor: ...
def _rebuild_tensor(
    payload: Buffer, dtype: tuple[int, int, int], shape: Sequence[int]
) -> Tensor: ...
def _run_command(arguments: list[str]) -> int: ...
def _run_op(
    name: tuple[str, str],
    inputs: Sequence[object],
    attributes: list[tuple[str, object]],
    opset: int | None,
    outputs: int | None,
    ops: Sequence[CustomOp | str | PathLike[str]],
) -> list[Any]: ...

@final
class LeftNode:
    @property
    def name(self) -> str: ...
    @property
    def op_type(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def message(self) -> str: ...

@final
class Report:
    @property
    def model(self) -> Any: ...
    @property
    def operators(self) -> dict[str, tuple[int, int]]: ...
    @property
    def nodes_before(self) -> int: ...
    @property
    def nodes_after(self) -> int: ...
    @property
    def bytes_before(self) -> int: ...
    @property
    def bytes_after(self) -> int: ...
    @property
    def left(self) -> list[LeftNode]: ...
    @property
    def warnings(self) -> list[str]: ...
    @property
    def checked(self) -> int: ...
    @property
    def data_file(self) -> Path | None: ...

@type_check_only
class _Message(Protocol):
    def SerializeToString(self) -> bytes: ...

def fold(
    src: str | PathLike[str] | Buffer | _Message,
    dst: str | PathLike[str] | None = None,
    *,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    dims: Mapping[str, int] | None = None,
    max_growth: int | str | None = None,
    memory_limit: int | str | None = None,
    round_float16: bool = False,
    check: int = 0,
    check_inputs: Mapping[str, Any] | None = None,
    external_data: bool = False,
    executor: Callable[[bytes, dict[str, Any]], Sequence[Any]] | None = None,
    pure_ops: Sequence[tuple[str, str]] | None = None,
    ops: Sequence[CustomOp | str | PathLike[str]] | None = None,
) -> Report: ...
