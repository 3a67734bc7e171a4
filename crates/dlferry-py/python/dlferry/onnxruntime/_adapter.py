"""LoRA adapters. An adapter's parameters are inputs that a run adds to its feed.

An `.onnx_adapter` file is a FlatBuffer. Its root table has the fields `format_version`,
`adapter_version`, `model_version` and `parameters`. Each parameter is a table with the fields
`name`, `dims`, `data_type` and `raw_data`.
"""

import struct
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from .._native import Tensor, _from_bytes, _to_bytes
from ._value import OrtValue, get_dtype_name

_FILE_IDENTIFIER = b"TORT"
_FORMAT_VERSION = 1


class _Table:
    """The FlatBuffer table that the offset at `reference` points to."""

    def __init__(self, data: memoryview, reference: int) -> None:
        self._data = data
        self._start = reference + self._unpack_integer("<I", reference)
        self._vtable = self._start - self._unpack_integer("<i", self._start)

    def _unpack_integer(self, format: str, offset: int) -> int:
        if offset < 0:
            raise ValueError(f"expected an offset inside the file, got {offset}")
        return int(struct.unpack_from(format, self._data, offset)[0])

    def _find_field(self, index: int) -> int | None:
        entry = 4 + 2 * index
        if entry >= self._unpack_integer("<H", self._vtable):
            return None
        offset = self._unpack_integer("<H", self._vtable + entry)
        return self._start + offset if offset else None

    def read_integer(self, index: int) -> int:
        field = self._find_field(index)
        return 0 if field is None else self._unpack_integer("<i", field)

    def find_vector(self, index: int, item_size: int) -> range:
        """Return the offsets of the items of a vector field."""
        if (field := self._find_field(index)) is None:
            return range(0)
        start = field + self._unpack_integer("<I", field) + 4
        end = start + item_size * self._unpack_integer("<I", start - 4)
        if end > len(self._data):
            raise ValueError(f"expected {end} bytes, got {len(self._data)}")
        return range(start, end, item_size)

    def read_bytes(self, index: int, item_size: int = 1) -> memoryview:
        offsets = self.find_vector(index, item_size)
        return self._data[offsets.start : offsets.stop]


class AdapterFormat:
    """The contents of an `.onnx_adapter` file."""

    def __init__(self) -> None:
        self._adapter_version = self._model_version = 0
        self._parameters: dict[str, Tensor] = {}

    @staticmethod
    def read_adapter(file_path: str | PathLike[str]) -> "AdapterFormat":
        """Read the file at `file_path`. Raises RuntimeError if it is missing or invalid."""
        adapter = AdapterFormat()
        try:
            data = memoryview(bytearray(Path(file_path).read_bytes()))
            if data[4:8] != _FILE_IDENTIFIER:
                raise ValueError(
                    f"expected identifier {_FILE_IDENTIFIER!r}, got {bytes(data[4:8])!r}"
                )
            root = _Table(data, 0)
            version, adapter._adapter_version, adapter._model_version = map(
                root.read_integer, range(3)
            )
            if version != _FORMAT_VERSION:
                raise ValueError(f"expected format version {_FORMAT_VERSION}, got {version}")
            for reference in root.find_vector(3, 4):
                table = _Table(data, reference)
                shape = [dim for (dim,) in struct.iter_unpack("<q", table.read_bytes(1, 8))]
                dtype = get_dtype_name(table.read_integer(2))
                tensor = _from_bytes(table.read_bytes(3), dtype, shape, None)
                adapter._parameters[str(table.read_bytes(0), "utf-8")] = tensor
        except (OSError, ValueError, RuntimeError, struct.error) as error:
            raise RuntimeError(f"{file_path}: cannot read the LoRA adapter: {error}") from error
        return adapter

    def export_adapter(self, file_path: str | PathLike[str]) -> None:
        """Write the file at `file_path`. This needs the `flatbuffers` package."""
        import flatbuffers  # type: ignore[import-untyped]

        builder = flatbuffers.Builder()
        tables = []
        for name, tensor in self._parameters.items():
            payload = bytes(_to_bytes(tensor))
            builder.Prep(8, len(payload))
            raw_data = builder.CreateByteVector(payload)
            builder.StartVector(8, tensor.ndim, 8)
            for dim in reversed(tensor.shape):
                builder.PrependInt64(dim)
            offsets = {1: builder.EndVector(), 0: builder.CreateString(name), 3: raw_data}
            builder.StartObject(4)
            for index, offset in offsets.items():
                builder.PrependUOffsetTRelativeSlot(index, offset, 0)
            builder.PrependInt32Slot(2, OrtValue(tensor).element_type(), 0)
            tables.append(builder.EndObject())
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        parameters = builder.EndVector()
        builder.StartObject(4)
        builder.PrependUOffsetTRelativeSlot(3, parameters, 0)
        for index, version in enumerate(
            [_FORMAT_VERSION, self._adapter_version, self._model_version]
        ):
            builder.PrependInt32Slot(index, version, 0)
        builder.Finish(builder.EndObject(), _FILE_IDENTIFIER)
        Path(file_path).write_bytes(builder.Output())

    def get_format_version(self) -> int:
        """Return the version of the file format."""
        return _FORMAT_VERSION

    def get_adapter_version(self) -> int:
        """Return the adapter's version."""
        return self._adapter_version

    def set_adapter_version(self, adapter_version: int) -> None:
        """Set the adapter's version."""
        self._adapter_version = adapter_version

    def get_model_version(self) -> int:
        """Return the version of the model that the adapter is for."""
        return self._model_version

    def set_model_version(self, model_version: int) -> None:
        """Set the version of the model that the adapter is for."""
        self._model_version = model_version

    def get_parameters(self) -> dict[str, OrtValue]:
        """Return the parameters, by input name."""
        return {name: OrtValue(tensor) for name, tensor in self._parameters.items()}

    def set_parameters(self, params: Mapping[str, OrtValue]) -> None:
        """Replace the parameters."""
        self._parameters = {name: value._get_tensor() for name, value in params.items()}


class LoraAdapter:
    """An adapter for `RunOptions.add_active_adapter`."""

    def __init__(self) -> None:
        self._parameters: dict[str, Tensor] = {}

    def Load(self, file_path: str | PathLike[str], /) -> None:
        """Read the file at `file_path`. Raises RuntimeError if it is missing or invalid."""
        self._parameters = AdapterFormat.read_adapter(file_path)._parameters
