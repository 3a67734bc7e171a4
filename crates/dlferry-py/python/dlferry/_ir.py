"""Converts a `Model` to and from onnx-ir.

Only the graph is serialized, so that no large weight is read or copied. Each weight is represented
by a placeholder: an external tensor whose location is an index into a list. After the conversion,
each placeholder is replaced by its weight.
"""

import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ._errors import InvalidValueError
from ._ir_tensors import MappedTensor
from ._model_weights import WeightErrorContext
from ._native import Tensor, _as_weight, _Model, _StoredTensor

if TYPE_CHECKING:
    from ._model_weights import Edit

# A smaller tensor is serialized with the graph, unless it is stored in a file.
_MIN_PLACEHOLDER_BYTES = 1024

Swap = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def to_ir(native: _Model, edits: "tuple[dict[str, Edit], dict[str, str | None]]") -> ir.Model:
    weight_edits, _ = edits
    message, weights = native.split_weights(edits)
    proto = onnx.ModelProto.FromString(message)
    if proto.training_info:
        raise InvalidValueError("the model has training_info, which onnx-ir cannot represent")

    def from_placeholder(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        name, stored = weights[int(str(tensor.location))]
        edit = weight_edits.get(name)
        if isinstance(edit, Tensor) and edit.device != "cpu":
            return MappedTensor(lambda: edit, tensor)
        return MappedTensor(edit if callable(edit) else stored, tensor)

    model: ir.Model = _call_onnx_ir("read", ir.serde.deserialize_model, proto)
    _swap_tensors(model, from_placeholder)
    return model


def from_ir(
    model: ir.Model, base_dir: str | os.PathLike[str] | None
) -> "tuple[_Model, dict[str, Edit]]":
    tensors: list[ir.TensorProtocol] = []

    def to_placeholder(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_mapped = isinstance(tensor, ir.ExternalTensor | MappedTensor)
        if not is_mapped and (
            tensor.dtype == ir.DataType.STRING or tensor.nbytes < _MIN_PLACEHOLDER_BYTES
        ):
            return tensor
        tensors.append(tensor)
        return _make_placeholder(tensor, len(tensors) - 1)

    proto = _call_onnx_ir("serialize", _make_serializer(to_placeholder), model)
    stored = _find_in_files(tensors, base_dir)
    native, names = _Model(proto.SerializeToString(), None).merge_weights(stored)
    # A tensor that is not stored in a file becomes an edit of the model.
    edits = {
        name: _make_edit(name, tensor)
        for name, tensor, stored_tensor in zip(names, tensors, stored, strict=True)
        if stored_tensor is None
    }
    return native, edits


def _make_serializer(swap: Swap) -> Any:
    """Return a variant of onnx-ir's `serialize_model` that writes `swap(tensor)` for each tensor.

    Other threads may be using both the model and onnx-ir, so neither is modified: the hook is set
    on a second instance of the module. Cloning the model is not an option, because onnx-ir cannot
    clone an unsorted graph.
    """
    spec: Any = ir.serde.__spec__
    serde: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(serde)

    def serialize_tensor_into(proto: onnx.TensorProto, from_: ir.TensorProtocol) -> None:
        ir.serde.serialize_tensor_into(proto, swap(from_))

    serde.serialize_tensor_into = serialize_tensor_into
    return serde.serialize_model


def _call_onnx_ir(verb: str, convert: Callable[[Any], Any], model: object) -> Any:
    """Call `convert` on `model`. onnx-ir nests its errors, so the innermost cause is reported."""
    try:
        return convert(model)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidValueError(f"onnx-ir cannot {verb} the model: {cause}") from error


def _make_placeholder(tensor: ir.TensorProtocol, index: int) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        str(index),
        None,
        None,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def _find_in_files(
    tensors: list[ir.TensorProtocol], base_dir: str | os.PathLike[str] | None
) -> list[_StoredTensor | None]:
    """Return each tensor's location in a file, or None. A save copies those file to file."""
    stored_tensors: list[_StoredTensor | None] = [None] * len(tensors)
    indices_by_directory: dict[str, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, MappedTensor) and isinstance(tensor.source, _StoredTensor):
            stored_tensors[index] = tensor.source
        elif isinstance(tensor, ir.ExternalTensor):
            if not tensor.valid():
                raise InvalidValueError(f'weight "{tensor.name}": its data file was overwritten')
            directory = os.fspath(base_dir or tensor.base_dir or ".")
            indices_by_directory.setdefault(directory, []).append(index)
    for directory, indices in indices_by_directory.items():
        listing = onnx.ModelProto(ir_version=onnx.IR_VERSION)
        listing.graph.initializer.extend(
            ir.serde.serialize_tensor(tensors[index]) for index in indices
        )
        mapped = _Model(listing.SerializeToString(), directory).get_initializers()
        for index, stored in zip(indices, mapped, strict=True):
            stored_tensors[index] = stored
    return stored_tensors


def _make_edit(name: str, tensor: ir.TensorProtocol) -> "Edit":
    if isinstance(tensor, MappedTensor):
        return tensor.source
    # Reading these tensors takes memory or time, so it is deferred until they are needed.
    if isinstance(tensor, ir.TensorProtoTensor):
        return lambda: _as_weight(tensor)
    if isinstance(tensor, ir.LazyTensor):
        return tensor.numpy
    with WeightErrorContext(name):
        weight: Edit = _as_weight(tensor)
    return weight


def _swap_tensors(model: ir.Model, swap: Swap) -> None:
    for graph in _iterate_graphs(model):
        for value in graph.initializers.values():
            if (old_value := value.const_value) is not None:
                value.const_value = swap(old_value)
    attribute_maps: list[Any] = [
        node.attributes for graph in _iterate_graphs(model) for node in graph
    ]
    for attributes in attribute_maps + [
        function.attributes for function in model.functions.values()
    ]:
        for key, attribute in list(attributes.items()):
            if attribute.value is None:
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                new_value: object = swap(attribute.value)
            elif attribute.type == ir.AttributeType.TENSORS:
                new_value = [swap(tensor) for tensor in attribute.value]
            else:
                continue
            attributes[key] = ir.Attr(
                attribute.name, attribute.type, new_value, doc_string=attribute.doc_string
            )


def _iterate_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()
        for attribute in function.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
                yield attribute.value
                yield from attribute.value.subgraphs()
