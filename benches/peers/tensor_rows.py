"""In-process benchmarks of files, conversions and calls. Results are checked before timing."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dlferry
import fold_models
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from timing import Row, compare_timings

MI = 1 << 20
RNG = np.random.default_rng(0)


def assert_bit_identical(result: Any, expected: NDArray[Any]) -> None:
    actual = np.asarray(result)
    assert (actual.dtype, actual.shape, actual.tobytes()) == (
        expected.dtype,
        expected.shape,
        expected.tobytes(),
    )


def load_with_onnx(path: Path) -> NDArray[Any]:
    return numpy_helper.to_array(onnx.load_tensor(path))


def measure_files(directory: Path) -> Iterator[Row]:
    array = RNG.random(64 * MI, np.float32)
    aligned, misaligned, raw, output_path = (
        directory / name for name in ["a.pb", "m.pb", "raw", "out.pb"]
    )
    dlferry.save_tensor(array, aligned)
    onnx.save_tensor(numpy_helper.from_array(array, "name"), misaligned)
    array.tofile(raw)

    def load_with_dlferry(path: Path, copy: bool | None = None) -> NDArray[Any]:
        return np.from_dlpack(dlferry.load_tensor(path, copy=copy))

    def touch_array(values: NDArray[Any]) -> object:
        return values.view(np.uint32).max()

    assert (
        load_with_dlferry(aligned).flags.writeable
        and not load_with_dlferry(aligned, False).flags.writeable
    )
    for values in [
        load_with_dlferry(aligned),
        load_with_dlferry(aligned, False),
        load_with_dlferry(misaligned),
        load_with_onnx(aligned),
    ]:
        assert_bit_identical(values, array)
    fromfile = partial(np.fromfile, raw, np.float32)
    for work, path in [("load a 256 MiB `.pb`", aligned), ("load a misaligned one", misaligned)]:
        readers = {"onnx": partial(load_with_onnx, path), "`np.fromfile`": fromfile}
        yield from compare_timings(work, partial(load_with_dlferry, path), readers, rounds=7)
    yield from compare_timings(
        "map an aligned one with `copy=False`",
        partial(load_with_dlferry, aligned, False),
        {"onnx": partial(load_with_onnx, aligned)},
        rounds=5,
    )
    peers = {
        "onnx": lambda: touch_array(load_with_onnx(aligned)),
        "`np.fromfile`": lambda: touch_array(fromfile()),
    }
    yield from compare_timings(
        "map it and read every byte",
        lambda: touch_array(load_with_dlferry(aligned, False)),
        peers,
        rounds=5,
    )

    write, tofile = (
        partial(dlferry.save_tensor, array, output_path),
        partial(array.tofile, output_path),
    )
    writers = {
        "onnx": lambda: onnx.save_tensor(numpy_helper.from_array(array), output_path),
        "`tofile`": tofile,
    }
    yield from compare_timings(
        "write it to a new file",
        write,
        writers,
        rounds=7,
        prepare=partial(output_path.unlink, missing_ok=True),
    )
    yield from compare_timings(
        "write it over a file, with fsync", write, {"`tofile`": tofile}, rounds=3
    )


def measure_typed_fields(_: Path) -> Iterator[Row]:
    floats = RNG.standard_normal(4 * MI, np.float32)
    halves = floats.astype(np.float16)
    messages = {
        "`float_data`": TensorProto(data_type=1, float_data=floats.tolist()),
        "`int64_data`": TensorProto(data_type=7, int64_data=RNG.integers(-MI, MI, 4 * MI).tolist()),
        "float16 in `int32_data`": TensorProto(
            data_type=10, int32_data=halves.view(np.uint16).tolist()
        ),
    }
    for field, message in messages.items():
        message.dims.append(4 * MI)
        data = message.SerializeToString()

        def call_peer(data: bytes = data) -> NDArray[Any]:
            return numpy_helper.to_array(onnx.load_tensor_from_string(data))

        call_dlferry = partial(dlferry.decode, data)
        assert_bit_identical(call_dlferry(), call_peer())
        yield from compare_timings(f"read 4 Mi {field}", call_dlferry, {"onnx": call_peer})


def measure_packing(_: Path) -> Iterator[Row]:
    array = RNG.integers(0, 16, 64 * MI, np.uint8).view(ml_dtypes.int4)
    message, packed = numpy_helper.from_array(array), dlferry.as_tensor(array)
    assert onnx.load_tensor_from_string(dlferry.encode(packed)) == message
    assert_bit_identical(packed.numpy(), numpy_helper.to_array(message))
    # These are onnx's packing routines alone, without protobuf serialization.
    raw = np.frombuffer(message.raw_data, np.uint8)
    yield from compare_timings(
        "pack 64 Mi int4",
        partial(dlferry.as_tensor, array),
        {"onnx": partial(numpy_helper._pack_4bitx2, array)},
    )
    yield from compare_timings(
        "unpack them",
        packed.numpy,
        {"onnx": partial(numpy_helper._unpack_4bit, raw, array.shape)},
    )


def measure_byte_swap(_: Path) -> Iterator[Row]:
    for width in [2, 4, 8]:
        native = RNG.integers(0, 256, 64 * MI, np.uint8).view(f"u{width}")
        foreign = native.view(native.dtype.newbyteorder())
        call_dlferry, call_peer = (
            partial(dlferry.as_tensor, foreign),
            partial(foreign.astype, native.dtype),
        )
        assert_bit_identical(call_dlferry(), call_peer())
        peers = {
            "dlferry's plain copy": partial(dlferry.as_tensor, native, copy=True),
            "NumPy": call_peer,
        }
        yield from compare_timings(
            f"byte-swap 64 MiB, width {width}", call_dlferry, peers, rounds=31
        )


def measure_gather(_: Path) -> Iterator[Row]:
    matrix = RNG.random((4096, 4096), np.float32)
    views = {
        "transposed 4096x4096 float32": matrix.T,
        "transposed 4096x4096 float16": matrix.astype(np.float16).T,
        "transposed 4096x4096 uint8": (matrix * 255).astype(np.uint8).T,
        "NCHW to NHWC, 16x64x128x128": matrix.reshape(16, 64, 128, 128).transpose(0, 2, 3, 1),
        "NCHW to NHWC, 16x3x512x512 uint8": matrix.view(np.uint8)
        .reshape(-1, 512, 512)[:48]
        .reshape(16, 3, 512, 512)
        .transpose(0, 2, 3, 1),
        "every other column": matrix[:, ::2],
        "reversed": matrix[::-1, ::-1],
        "a broadcast row": np.broadcast_to(matrix[0], matrix.shape),
        "a broadcast column": np.broadcast_to(matrix[:, :1], matrix.shape),
    }
    for name, view in views.items():
        call_dlferry, call_peer = (
            dlferry.from_dlpack(view).contiguous,
            partial(np.ascontiguousarray, view),
        )
        assert_bit_identical(call_dlferry(), call_peer())
        yield from compare_timings(f"contiguous from {name}", call_dlferry, {"NumPy": call_peer})


def measure_calls(directory: Path) -> Iterator[Row]:
    array = np.ones((2, 3), np.float32)
    tensor, value = dlferry.from_dlpack(array), onnxruntime.OrtValue.from_dlpack(array)
    assert tensor.data_ptr == value.data_ptr() == np.from_dlpack(tensor).ctypes.data
    compare_fast_calls = partial(compare_timings, rounds=41, calls=5000)
    peer = {"`OrtValue.from_dlpack`": partial(onnxruntime.OrtValue.from_dlpack, array)}
    yield from compare_fast_calls(
        "`from_dlpack(ndarray)`", partial(dlferry.from_dlpack, array), peer
    )
    peer = {"`np.from_dlpack(ndarray)`": partial(np.from_dlpack, array)}
    yield from compare_fast_calls("`np.from_dlpack(tensor)`", partial(np.from_dlpack, tensor), peer)

    value_infos = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 3])] for name in "xy"
    ]
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "tiny", *value_infos)
    tiny = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    fold_models.link_published_model(directory, "minilm")
    # A thread pool that spins after its run would take a core from the other library.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runs = [
        ("one tiny node", tiny.SerializeToString(), {"x": array}, compare_fast_calls),
        (
            "minilm, 128 tokens",
            directory / "minilm.onnx",
            fold_models.make_feeds("minilm", 1, 128),
            partial(compare_timings, rounds=101),
        ),
    ]
    for name, model, feeds, compare in runs:
        call_dlferry = partial(dlferry.Session(model, threads=1).run, None, feeds)
        call_peer = partial(onnxruntime.InferenceSession(model, options).run, None, feeds)
        assert_bit_identical(call_dlferry()[0], call_peer()[0])
        yield from compare(f"`Session.run` on {name}", call_dlferry, {"onnxruntime": call_peer})
