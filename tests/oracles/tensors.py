"""Writes and checks tensors of every ONNX dtype with onnx and ml_dtypes."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx import TensorProto, helper, numpy_helper

SHAPES = [(), (0,), (2, 0, 3), (1,), (3, 3), (7,), (2, 3, 173)]
DTYPE_CODES = sorted(code for code in TensorProto.DataType.values() if code)


def get_bit_width(dtype):
    if dtype.kind in "biufc" and dtype.type.__module__ == "numpy":
        return dtype.itemsize * 8
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits


def make_sample_array(code, shape):
    """Returns a random array. It may contain any bit pattern, except NaN in floats over 16 bits."""
    rng = np.random.default_rng([code, *shape])
    count = int(np.prod(shape))
    if code == TensorProto.STRING:
        strings = ["", "a\0b", "näive", "数据"]
        return np.array([strings[i % 4] + str(i) for i in range(count)], object).reshape(shape)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    if dtype.kind in "fc" and dtype.itemsize > 2:
        parts = rng.standard_normal(count * (2 if dtype.kind == "c" else 1))
        return parts.view(complex if dtype.kind == "c" else float).astype(dtype).reshape(shape)
    limit = 2 if dtype.kind == "b" else 1 << min(8, get_bit_width(dtype))
    return rng.integers(0, limit, count * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def make_typed_message(array, code):
    """Returns a TensorProto with `array` in its typed field. onnx's writer rounds some values."""
    flat, bits = array.ravel(), 0 if code == TensorProto.STRING else get_bit_width(array.dtype)
    if code == TensorProto.STRING or (array.dtype.kind in "biufc" and bits > 16):
        return helper.make_tensor("t", code, array.shape, flat)
    message = TensorProto(name="t", data_type=code, dims=array.shape)
    if bits in (2, 4):
        flat = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    elif array.dtype.kind not in "biu":
        flat = flat.view(f"u{array.itemsize}")
    message.int32_data.extend(int(entry) for entry in flat)
    assert is_identical(numpy_helper.to_array(message), array)
    return message


def is_identical(a, b):
    if a.dtype == object or b.dtype == object:
        return a.shape == b.shape and a.tolist() == b.tolist()
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def generate_cases():
    for code in DTYPE_CODES:
        for index, shape in enumerate(SHAPES):
            yield f"{code}-{index}", code, make_sample_array(code, shape)


def write_tensors(directory):
    for name, code, array in generate_cases():
        onnx.save_tensor(numpy_helper.from_array(array, "t"), f"{directory}/{name}.raw.pb")
        onnx.save_tensor(make_typed_message(array, code), f"{directory}/{name}.typed.pb")
    print(len(DTYPE_CODES))


def check_tensors(directory):
    for name, _, array in generate_cases():
        for form in ["raw", "typed"]:
            actual = onnx.load_tensor(f"{directory}/{name}.{form}.pb")
            assert is_identical(numpy_helper.to_array(actual), array), (name, form)
            expected = numpy_helper.from_array(array, "t")
            assert actual.raw_data == expected.raw_data, (name, form)


def print_dtype_tables():
    """Prints each dtype's names, and the value of each bit pattern of floats of up to 8 bits."""
    table = {}
    for code in DTYPE_CODES:
        if code != TensorProto.STRING:
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
            table[dtype.name] = [code, TensorProto.DataType.Name(code), get_bit_width(dtype)]
    values = {}
    for name in dir(ml_dtypes):
        # Neither ONNX nor DLPack has a code for float8_e5m3fnu.
        if name.startswith(("float8", "float6", "float4")) and name != "float8_e5m3fnu":
            dtype = np.dtype(getattr(ml_dtypes, name))
            patterns = np.arange(1 << get_bit_width(dtype), dtype=np.uint8)
            values[name] = [repr(float(value)) for value in patterns.view(dtype)]
    print(json.dumps({"table": table, "values": values}))


def write_containers(directory):
    arrays = [np.arange(3, dtype=np.float32), np.ones((2, 2), np.float32)]
    messages = {
        "sequence": numpy_helper.from_list(arrays, "s"),
        "empty": numpy_helper.from_list([], "s", dtype=onnx.SequenceProto.TENSOR),
        "present": numpy_helper.from_optional(arrays[0], "s"),
        "absent": numpy_helper.from_optional(None, "s", dtype=onnx.OptionalProto.TENSOR),
        "nested": numpy_helper.from_optional(arrays, "s"),
        "map": numpy_helper.from_dict({np.int64(4): arrays[0], np.int64(-1): arrays[0]}, "s"),
    }
    for name, message in messages.items():
        Path(f"{directory}/{name}.pb").write_bytes(message.SerializeToString())


def check_schema(path):
    """Compares each enum and field of the .proto file at `path` with onnx's descriptors."""
    import re

    text = re.sub(r"//.*", "", Path(path).read_text())
    enum_pattern = r"enum \w+ \{([^}]*)\}"
    enums = [
        {name: int(number) for name, number in re.findall(r"(\w+) = (\d+)", body)}
        for body in re.findall(enum_pattern, text)
    ]
    onnx_enums = [
        onnx.AttributeProto.AttributeType,
        onnx.TensorProto.DataType,
        onnx.TensorProto.DataLocation,
        onnx.SequenceProto.DataType,
    ]
    assert enums == [dict(enum.items()) for enum in onnx_enums]
    text = re.sub(enum_pattern, "", text)
    actual, stack = {}, []
    pattern = r"(message|oneof) (\w+) \{|(\})|(repeated |optional )?(\w+) (\w+) = (\d+)( \[packed)?"
    for block, title, close, label, kind, name, number, packed in re.findall(pattern, text):
        if block:
            stack.append((block, title))
        elif close:
            stack.pop()
        else:
            message = ".".join(title for block, title in stack if block == "message")
            in_oneof = stack[-1][0] == "oneof"
            actual[message, name] = (
                int(number),
                kind,
                label == "repeated ",
                bool(packed),
                in_oneof,
            )

    kinds = {
        getattr(FieldDescriptor, k): k[5:].lower()
        for k in dir(FieldDescriptor)
        if k.startswith("TYPE_")
    }
    expected = {}
    pending = [
        m
        for top in (onnx.ModelProto, onnx.SequenceProto)
        for m in top.DESCRIPTOR.file.message_types_by_name.values()
    ]
    while pending:
        message = pending.pop()
        pending.extend(message.nested_types)
        for field in message.fields:
            kind = field.message_type.name if field.message_type else kinds[field.type]
            expected[message.full_name.removeprefix("onnx."), field.name] = (
                field.number,
                "int32" if kind == "enum" else kind,
                field.is_repeated,
                field.GetOptions().packed,
                field.containing_oneof is not None,
            )
    assert actual == expected, set(actual.items()) ^ set(expected.items())
    print(len(actual))
