"""Loads a checkpoint as a lazy mapping, and saves a mapping as a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from ._errors import InvalidTypeError
from ._model import Model
from ._native import _save_weight_stream, _WeightReader, _Weights

# Importing `typing` would take longer than importing the whole package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import PathLike
    from typing import Any


class LoadOptions:
    """The arguments of `load_weights` that apply to each lookup."""

    def __init__(self, copy: bool | None, arrays: str, dtype: object, device: object) -> None:
        self.copy = copy
        self._arrays = arrays
        self._dtype = dtype
        self._device = device

    def apply_dtype(self, weights: _Weights) -> _Weights:
        return weights if self._dtype is None else weights.with_dtype(self._dtype)

    def make_reader(self, weights: _Weights) -> _WeightReader:
        return _WeightReader(weights, self.copy, self._arrays, self._device)


class Weights(Mapping[str, "Any"]):
    """The tensors of a file, each read when it is looked up."""

    def __init__(self, file: _Weights, origin: str, options: LoadOptions) -> None:
        self._origin = origin
        self._file = options.apply_dtype(file)
        self._options = options
        self._reader = options.make_reader(self._file)

    @property
    def metadata(self) -> dict[str, str]:
        """The strings that are stored with the tensors. For a model, its `metadata_props`."""
        return self._file.get_metadata()

    def __getitem__(self, name: str) -> Any:
        return self._reader.get(name)

    def __contains__(self, name: object) -> bool:
        return self._reader.contains(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.get_names())

    def __len__(self) -> int:
        return self._file.count_tensors()

    def __repr__(self) -> str:
        return f"<{len(self)} weights of {self._origin}>"

    def _to_native(self) -> _Weights:
        return self._file


class ModelWeightsSnapshot(Weights):
    """A snapshot of the weights of a `Model`."""

    def __init__(self, model: Model, options: LoadOptions) -> None:
        super().__init__(model._native.get_weights(), "a model", options)
        self._model = model

    @property
    def metadata(self) -> dict[str, str]:
        """The model's `metadata_props`."""
        return dict(self._model.metadata)

    def __getitem__(self, name: str) -> Any:
        if name not in self._model.weights._edits:
            return self._reader.get(name)
        # Unless the weight is shared, the reader makes the copy.
        is_shared = self._options.copy is False
        weight = self._model.weights._read_weight(name, False if is_shared else None)
        return self._options.make_reader(self._wrap_arrays({name: weight})).get(name)

    def __contains__(self, name: object) -> bool:
        return name in self._model.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.weights)

    def __len__(self) -> int:
        return len(self._model.weights)

    def _to_native(self) -> _Weights:
        edits = self._model._collect_edits()
        weight_edits, _ = edits
        weights = self._wrap_arrays(self._model.weights) if weight_edits else self._file
        return self._model._native.with_model_metadata(weights, edits)

    def _wrap_arrays(self, arrays: Mapping[str, object]) -> _Weights:
        weights = _Weights.from_mapping(arrays)
        assert weights is not None, "no value is a function"
        return self._options.apply_dtype(weights)


def load_weights(
    path: object,
    *,
    copy: bool | None = None,
    arrays: str = "tensor",
    dtype: object = None,
    device: object = None,
) -> Weights:
    """Open a checkpoint as a lazy mapping from names to tensors.

    The file stays open, and each lookup reads a writable tensor, or a `StringTensor`. A shard is
    opened by the first lookup of one of its tensors, or when the mapping is iterated over.

    Args:
        path: An ONNX model, an `.npz`, a `.safetensors`, a PyTorch checkpoint, the index of a
            sharded checkpoint, or a directory with one of these. Also a `Model`, or any source
            that `Model` accepts.
        copy: With False, a lookup returns a read-only mapping of the file, and raises
            `BufferError` if the data cannot be mapped.
        arrays: What a lookup returns: "tensor" for a `dlferry.Tensor`, "numpy" or "torch". With the
            latter two, strings are NumPy object arrays.
        dtype: A floating-point dtype, by name or from NumPy or PyTorch, to which floating-point
            tensors are cast. A lookup raises `ValueError` if a value would overflow.
        device: A CUDA device such as "cuda:0", to which a lookup reads the tensor.

    Returns:
        A mapping that also has the file's `metadata`.

    Raises:
        OSError: The file cannot be read. A lookup raises it if the file has been modified in place,
            or if its shard was replaced before it was opened.
        TypeError: `path` is neither a path nor a model, or `dtype` is not a floating-point dtype.
        ValueError: The file is malformed, the directory has no checkpoint or several, `arrays` is
            unknown, or `device` is not the CPU and `copy` is False or `arrays` is "numpy".
    """
    options = LoadOptions(copy, arrays, dtype, device)
    if isinstance(path, str) or hasattr(path, "__fspath__"):
        return Weights(_Weights(path), repr(str(path)), options)
    return ModelWeightsSnapshot(Model(path), options)


def save_weights(
    weights: Mapping[str, object] | Iterable[tuple[str, object]],
    path: str | PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    shard_size: float | str | None = None,
) -> None:
    """Write named arrays to a checkpoint, one at a time. Existing files are replaced atomically.

    Args:
        weights: A mapping from names to arrays of any library, or an iterable of (name, array),
            such as a generator. In place of an array, a function without arguments is called once.
            Pairs and functions are written through a temporary file. A mapping that is not a dict
            has each value looked up twice, the first time for its dtype and shape.
        path: A `.safetensors` or `.npz` file, or an index such as `model.safetensors.index.json`,
            beside which the shards are written.
        metadata: Strings to store with the tensors. By default, a mapping from `load_weights`
            keeps its own metadata.
        shard_size: The maximum size of a shard, in bytes or as a string such as "500MB". The
            default is 5 GB.

    Raises:
        OSError: A file cannot be written.
        TypeError: An argument has another type, or the format does not support a value's dtype.
        ValueError: `path` has an unsupported format, `shard_size` is invalid, a name repeats, or
            `weights` is an exhausted iterator and `path` exists.
    """
    if metadata is not None and not hasattr(metadata, "keys"):
        raise InvalidTypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    entries = None if metadata is None else dict(metadata)
    source: Any = weights
    if hasattr(source, "keys"):
        is_loaded = isinstance(source, Weights)
        if native := source._to_native() if is_loaded else _Weights.from_mapping(source):
            native.save(path, entries, shard_size)
        else:
            pairs = ((name, source[name]) for name in source.keys())  # noqa: SIM118
            _save_weight_stream(pairs, path, entries, shard_size)
    elif isinstance(source, Iterable) and not isinstance(source, (str, bytes)):
        _save_weight_stream(source, path, entries, shard_size)
    else:
        raise InvalidTypeError(
            f"`weights` must be a mapping or an iterable of pairs, not {type(source).__name__}"
        )
