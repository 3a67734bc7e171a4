"""Tests inputs that are imported without DLPack, and inputs that must be rejected."""

import dlferry
import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from common import create_negate_session, get_address, make_serialized_model, run_python_subprocess
from onnx import TensorProto, helper, numpy_helper
from tensors import DTYPE_CODES, is_identical, make_sample_array


class ArrayWithFailingDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **_):
        raise NotImplementedError("not this one")

    def __array__(self, dtype=None, copy=None):
        return self.array()


def test_as_tensor_falls_back_to_array_protocol():
    array = np.arange(3, dtype=np.float32)
    assert dlferry.as_tensor(
        ArrayWithFailingDlpack(lambda: array), copy=False
    ).data_ptr == get_address(array)
    assert create_negate_session().run(["y"], {"x": ArrayWithFailingDlpack(array.copy)})[
        0
    ].tolist() == [0, -1, -2]
    with pytest.raises(BufferError):
        dlferry.as_tensor(ArrayWithFailingDlpack(array.copy), copy=False)
    with pytest.raises(BufferError, match="not this one"):
        dlferry.as_tensor(ArrayWithFailingDlpack(lambda: 1 / 0))


def test_from_dlpack_does_not_fall_back_to_array_protocol():
    array = np.arange(3, dtype=np.float32)
    with pytest.raises(BufferError, match="not this one"):
        dlferry.from_dlpack(ArrayWithFailingDlpack(lambda: array))


@pytest.mark.parametrize("code", DTYPE_CODES)
def test_as_tensor_accepts_tensor_proto_and_onnx_ir_tensors(code, tmp_path):
    array = make_sample_array(code, (3, 5))
    message = numpy_helper.from_array(array, "w")
    tensors = [message, ir.from_proto(message), ir.tensor(array)]
    if code != TensorProto.STRING:
        (tmp_path / "w").write_bytes(message.raw_data)
        dtype, shape = ir.DataType(code), ir.Shape(array.shape)
        options = {"shape": shape, "name": "w", "base_dir": tmp_path}
        tensors.append(ir.ExternalTensor("w", 0, len(message.raw_data), dtype, **options))
        tensors.append(ir.LazyTensor(lambda: ir.tensor(array), dtype, shape))
        if dtype.bitwidth in (2, 4):
            tensors.append(
                ir.PackedTensor(np.frombuffer(message.raw_data, "u1"), dtype, shape=shape)
            )
    for tensor in tensors:
        assert is_identical(dlferry.as_tensor(tensor).numpy(), array), type(tensor)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_as_tensor_shares_onnx_ir_array(dtype):
    array = np.ones(4, dtype)
    assert dlferry.as_tensor(ir.tensor(array), copy=False).data_ptr == get_address(array)


@pytest.mark.parametrize("code", [TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL, 16])
@pytest.mark.parametrize("values", [[1, None], [[None], [1]], (None,), [2**70, "1"], [1, {}]])
def test_run_rejects_list_with_non_numeric_element(code, values):
    value_infos = [[helper.make_tensor_value_info(name, code, None)] for name in "xy"]
    session = dlferry.Session(
        make_serialized_model([helper.make_node("Identity", ["x"], ["y"])], *value_infos)
    )
    with pytest.raises(TypeError, match=r'input "x": expected \w+ values, but got (None|str|dict)'):
        session.run(None, {"x": values})


class ArrayWithNulls(ArrayWithFailingDlpack):
    """Reports null elements through `null_count`, as an Arrow array does."""

    null_count = 1


MASKED = np.ma.array([1, 2], np.float32, mask=[0, 1])


@pytest.mark.parametrize(
    "x",
    [
        [MASKED],
        [[1, np.ma.masked]],
        ArrayWithFailingDlpack(lambda: MASKED),
        ArrayWithNulls(lambda: np.array([1, np.nan], np.float32)),
        [ArrayWithNulls(lambda: np.array([1, np.nan], np.float32))],
        [np.timedelta64("NaT", "s"), 1.5],
        [2**70, np.complex64(1j)],
    ],
)
def test_run_rejects_missing_values(x):
    with pytest.raises(dlferry.Error, match=r'input "x": .*(mask|not this one|but got)'):
        create_negate_session().run(None, {"x": x})


def test_run_rejects_cyclic_list():
    cyclic_list = []
    cyclic_list += [cyclic_list, cyclic_list]
    with pytest.raises(ValueError, match="nested more than 64"):
        create_negate_session().run(None, {"x": cyclic_list})


def test_as_tensor_maps_packed_external_ir_tensor(tmp_path):
    (tmp_path / "w").write_bytes(b"\x21\x43")
    options = {"shape": ir.Shape([4]), "name": "w", "base_dir": tmp_path}
    packed = ir.ExternalTensor("w", 0, 2, ir.DataType.INT4, **options)
    assert dlferry.as_tensor(packed, copy=False).tolist() == [1, 2, 3, 4]


def test_as_tensor_rejects_truncated_external_ir_tensor(tmp_path):
    (tmp_path / "w").write_bytes(b"\x21\x43")
    options = {"shape": ir.Shape([4]), "name": "w", "base_dir": tmp_path}
    with pytest.raises(ValueError, match='tensor "w" in '):
        dlferry.as_tensor(ir.ExternalTensor("w", 0, 16, ir.DataType.FLOAT, **options))


def test_import_rejects_pytorch_view_without_storage():
    code = """
        import os, warnings, dlferry, torch
        from common import create_negate_session
        from torch._subclasses.fake_tensor import FakeTensorMode

        def make_freed_view(view, dtype=torch.float32):
            base = torch.ones(10, 10, dtype=dtype)
            result = view(base)
            base.untyped_storage().resize_(0)
            return result

        with FakeTensorMode():
            fake = torch.ones(100)[10:]
        views = [fake, torch._efficientzerotensor(100)[10:],
                 make_freed_view(lambda t: t[3:, 1]),
                 make_freed_view(lambda t: t[1].requires_grad_()),
                 make_freed_view(lambda t: t[1], torch.bfloat16),
                 make_freed_view(lambda t: t[1].conj(), torch.complex64),
                 make_freed_view(torch.conj, torch.complex64)]
        session = create_negate_session()
        importers = [dlferry.from_dlpack, dlferry.as_tensor, dlferry.encode,
                lambda x: session.run(None, {"x": x}), lambda x: session.run(None, {"x": [[x]]})]
        # PyTorch prints a warning when `data_ptr` is called on a fake tensor.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for view in views:
            for import_view in importers:
                try:
                    import_view(view)
                except BufferError as error:
                    print("no memory" in str(error))
        import onnx_ir
        row = make_freed_view(lambda t: t[1])
        for wrapper in onnx_ir.tensor(row), torch.utils.dlpack.to_dlpack(row):
            try:
                dlferry.encode(wrapper)
            except BufferError as error:
                print("no memory" in str(error))
    """
    assert run_python_subprocess(code).split() == ["True"] * 37


def test_from_dlpack_shares_pytorch_view_with_offset():
    base = torch.arange(10.0)
    assert dlferry.from_dlpack(base[4:]).data_ptr == base.data_ptr() + 16


def test_run_op_converts_int_attributes_to_float():
    x = np.array([[-1, 2]], np.float32)
    assert dlferry.run_op("LeakyRelu", x, alpha=2)[0].tolist() == [[-2, 2]]
    [y] = dlferry.run_op("Gemm", x, x, np.ones(1, "f"), alpha=2, beta=np.int64(3), transB=1)
    assert y.tolist() == [[13]]
    [y] = dlferry.run_op("Scaler", x, domain="ai.onnx.ml", offset=[1, 1], scale=[2, 0.5])
    assert y.tolist() == [[-4, 0.5]]
    for name, numbers in ("value_float", 2), ("value_floats", [1, 2]):
        assert is_identical(
            dlferry.run_op("Constant", **{name: numbers})[0].numpy(), np.array(numbers, "f")
        )


def test_run_op_accepts_tensor_proto_attribute():
    value = onnx.helper.make_tensor("v", TensorProto.INT8, [1], [7])
    [y] = dlferry.run_op("ConstantOfShape", np.array([2]), value=value)
    assert is_identical(y.numpy(), np.full(2, 7, np.int8))


def test_run_op_rejects_float_for_int_attribute():
    x = np.array([[-1, 2]], np.float32)
    with pytest.raises(dlferry.Error, match="axis"):
        dlferry.run_op("Softmax", x, axis=0.5)
