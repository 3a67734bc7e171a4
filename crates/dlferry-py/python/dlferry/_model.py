"""A model to edit, run and save.

A `Model` consists of an immutable native model and the edits that were made since it was opened.
The edits are a pair of dicts, for the weights and for the metadata. They are applied only when
their result is needed, such as for a run, a save or an extraction. They are Python objects, so that
the garbage collector can free a model whose weight function references the model itself.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping

from ._errors import InvalidTypeError, InvalidValueError
from ._model_weights import ModelWeights
from ._native import ValueInfo, _Model

# Importing `typing` would take longer than importing the whole package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import PathLike
    from typing import Any

    import onnx_ir

    from ._model_weights import Edit


class Model:
    """An ONNX model whose weights are read only when they are needed.

    Args:
        source: A path, a serialized model, an `onnx.ModelProto`, an onnx-ir model or another
            `Model`. Edits do not modify it.
        base_dir: The directory of the external data. By default, that of the model file.

    Raises:
        OSError: The file cannot be read.
        TypeError: `source` is not a model.
        ValueError: The model is malformed, or `base_dir` is given with a `Model`.
    """

    def __init__(self, source: object, *, base_dir: str | PathLike[str] | None = None) -> None:
        native, edits = _open_model(source, base_dir)
        self._native: _Model = native
        self._weights = ModelWeights(native, edits)
        self._metadata: dict[str, str] = (
            dict(source.metadata) if isinstance(source, Model) else native.get_metadata()
        )

    @property
    def inputs(self) -> list[ValueInfo]:
        """The required inputs, in the graph's order."""
        inputs, _ = self._native.get_inputs_and_outputs((self._weights._edits, {}))
        return inputs

    @property
    def outputs(self) -> list[ValueInfo]:
        """The outputs, in the graph's order."""
        edits = dict(self._weights._edits)
        _, outputs = self._native.get_inputs_and_outputs(({}, {}))
        # An output that is itself a weight has the type of that weight's new value.
        replaced = {
            output.name: edits[output.name]
            for output in outputs
            if edits.get(output.name) is not None
        }
        if replaced:
            _, outputs = self._native.apply_edits((replaced, {})).get_inputs_and_outputs(({}, {}))
        return outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The model's `metadata_props`, as a dict to edit or replace."""
        return self._metadata

    @metadata.setter
    def metadata(self, entries: Mapping[str, str]) -> None:
        self._metadata = dict(entries)

    @property
    def weights(self) -> ModelWeights:
        """The initializers, and the other tensors of 1 KiB or more, as a mutable mapping.

        Assign an array of any library, which is shared and not copied, or a function. The function
        receives a copy of the old tensor, or None for a new name, and is called each time the
        weight is needed. A lookup also returns a copy, so assign it back to change the model.
        """
        return self._weights

    def to_ir(self) -> onnx_ir.Model:
        """Convert the model to onnx-ir, to edit its graph.

        Returns:
            An `onnx_ir.Model` whose weights are read on demand.

        Raises:
            ImportError: onnx-ir is not installed.
            ValueError: onnx-ir cannot represent the model.
        """
        try:
            from . import _ir
        except ImportError as error:
            raise ImportError(f"to_ir() needs `pip install onnx-ir`: {error}") from error

        return _ir.to_ir(self._native, self._collect_edits())

    def extract(
        self, inputs: Iterable[str] | str | None = None, outputs: Iterable[str] | str | None = None
    ) -> Model:
        """Extract the subgraph that computes the values `outputs` from the values `inputs`.

        Args:
            inputs: The names of the new inputs. Any original input that is still needed is kept.
            outputs: The names of the new outputs. By default, this model's outputs.

        Returns:
            A `Model` that shares this model's weights. Its new inputs and outputs have inferred
            types.

        Raises:
            ValueError: A name is unknown, or the subgraph cannot be extracted.
        """
        return Model(self._apply_edits().extract(_to_name_list(inputs), _to_name_list(outputs)))

    def save(self, path: str | PathLike[str], *, external_data: str = "auto") -> None:
        """Write the model, one weight at a time. An existing file is replaced atomically.

        Args:
            path: The file to write, which may be the model's own.
            external_data: Which weights go to a data file beside `path`: "always" those of 1 KiB
                or more, "never" none, and "auto" those that were external, or all above 2 GiB.

        Raises:
            OSError: A file cannot be read or written.
            TypeError: A metadata entry is not a str, or a weight's function returns no array.
            ValueError: `external_data` or a new weight is invalid, the graph reads an undefined
                value, or the model is too large for one file.
        """
        self._native.save(self._collect_edits(), path, external_data)

    def to_bytes(self) -> bytes:
        """Serialize the model. Unlike `save`, this does not verify the graph.

        Returns:
            The serialized model, with all its weights inline.

        Raises:
            OSError: A weight cannot be read.
            TypeError: A metadata entry is not a str, or a weight's function returns no array.
            ValueError: The model exceeds 2 GiB, or a new weight is invalid.
        """
        return self._apply_edits().to_bytes()

    def _collect_edits(self) -> tuple[dict[str, Edit], dict[str, str | None]]:
        # Only changed entries are written, because a string that is not UTF-8 was decoded lossily.
        old = self._native.get_metadata()
        new = self._metadata
        for key, value in new.items():
            if not isinstance(value, str):
                type_name = type(value).__name__
                raise InvalidTypeError(f'the metadata "{key}" must be a str, not {type_name}')
        changed = {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
        return dict(self._weights._edits), changed

    def _apply_edits(self) -> _Model:
        return self._native.apply_edits(self._collect_edits())

    def __copy__(self) -> Model:
        return Model(self)

    def __deepcopy__(self, memo: object) -> Model:
        return Model(self)

    def __reduce__(self) -> str:
        raise InvalidTypeError(
            "a dlferry.Model cannot be pickled: save it, and pass its path instead"
        )

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{value.name}: {value.type}" for value in values)
            for values in (self.inputs, self.outputs)
        )
        return f"<dlferry.Model ({inputs}) -> ({outputs})>"


def _to_name_list(names: Iterable[str] | str | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _is_ir(source: object) -> bool:
    # If onnx_ir has not been imported, `source` cannot be one of its models.
    return (ir := sys.modules.get("onnx_ir")) is not None and isinstance(source, ir.Model)


def _is_message(source: object) -> bool:
    return hasattr(source, "SerializeToString")


def _open_model(
    source: Any, base_dir: str | PathLike[str] | None
) -> tuple[_Model, dict[str, Edit]]:
    if isinstance(source, _Model):
        return source, {}
    if isinstance(source, Model):
        if base_dir is not None:
            raise InvalidValueError(f"base_dir must be None if source is a Model, got {base_dir!r}")
        return source._native, dict(source._weights._edits)
    if _is_ir(source):
        from . import _ir

        return _ir.from_ir(source, base_dir)
    if _is_message(source):
        from . import _messages

        serialized, weights = _messages.split_off_weights(source)
        return _Model(serialized, base_dir), dict(weights)
    return _Model(source, base_dir), {}


def to_native(source: Any, base_dir: str | PathLike[str] | None) -> _Model | bytes:
    """Convert a Python model object to a form that the native module accepts."""
    if _is_message(source):
        from . import _messages

        if not _messages.may_exceed_limit(source):
            return _messages.serialize_message(source)
    model = source if isinstance(source, Model) else Model(source, base_dir=base_dir)
    return model._apply_edits()


def to_source_type(source: Any, result: _Model) -> object:
    """Convert `result` to the same type as `source`, or to bytes if `source` is a path."""
    if isinstance(source, Model):
        return Model(result)
    if _is_ir(source):
        return Model(result).to_ir()
    serialized = result.to_bytes()
    return type(source).FromString(serialized) if _is_message(source) else serialized
