"""Passes an `onnx.ModelProto` of any size to the native module.

Protobuf can represent a message of more than 2 GiB, but cannot serialize it. A model that may be
that large is serialized without the values of its large initializers, which are passed separately.
"""

import math
from collections import Counter
from typing import Any

from ._errors import InvalidValueError
from ._model_weights import WeightErrorContext
from ._native import Tensor, _as_weight

# Computing a message's size would serialize it, so each element is assumed to be a complex128.
_MAX_ELEMENT_BYTES = 16
_PROTOBUF_LIMIT = 2 << 30
_MIN_LARGE_ELEMENTS = 1024
# This is `TensorProto.EXTERNAL`.
_EXTERNAL = 1


def may_exceed_limit(message: Any) -> bool:
    initializers = getattr(getattr(message, "graph", None), "initializer", ())
    element_count = sum(_count_inline_elements(tensor) for tensor in initializers)
    return element_count * _MAX_ELEMENT_BYTES >= _PROTOBUF_LIMIT


def serialize_message(message: Any) -> bytes:
    try:
        return bytes(message.SerializeToString())
    except Exception as error:
        raise InvalidValueError(f"the model cannot be serialized: {error}") from error


def split_off_weights(message: Any) -> tuple[bytes, dict[str, Tensor]]:
    """Return the serialized model, and the large initializers whose values were omitted from it."""
    if not may_exceed_limit(message):
        return serialize_message(message), {}
    stripped = type(message)()
    _copy_fields(message, stripped, skip="graph")
    _copy_fields(message.graph, stripped.graph, skip="initializer")
    weights: dict[str, Tensor] = {}
    name_counts = Counter(tensor.name for tensor in message.graph.initializer)
    name_counts.update(sparse.values.name for sparse in message.graph.sparse_initializer)
    for tensor in message.graph.initializer:
        # Assigning a weight would overwrite every initializer of that name, so duplicates stay.
        if name_counts[tensor.name] > 1 or _count_inline_elements(tensor) < _MIN_LARGE_ELEMENTS:
            stripped.graph.initializer.append(tensor)
            continue
        with WeightErrorContext(tensor.name):
            weights[tensor.name] = _as_weight(tensor)
        stub = stripped.graph.initializer.add(name=tensor.name, data_type=tensor.data_type)
        stub.dims.extend(tensor.dims)
        stub.metadata_props.extend(tensor.metadata_props)
        if tensor.doc_string:
            stub.doc_string = tensor.doc_string
    return serialize_message(stripped), weights


def _count_inline_elements(tensor: Any) -> int:
    return 0 if tensor.data_location == _EXTERNAL else int(math.prod(tensor.dims))


def _copy_fields(source: Any, target: Any, *, skip: str) -> None:
    fields = {field.name: value for field, value in source.ListFields() if field.name != skip}
    target.MergeFrom(type(source)(**fields))
