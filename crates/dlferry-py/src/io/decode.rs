//! `dlferry.decode`, which converts a serialized or parsed TensorProto to a tensor.

use std::path::PathBuf;

use dlferry::{Bytes, CopyPolicy, CopyReason, ValueFile, ValueType, proto::TensorProto};
use dlferry_bridge::internal::python::{Buffer, LARGE_COPY_BYTES, detach_if_large};
use pyo3::prelude::*;

use crate::{
    arguments::make_read_options,
    errors::{get_type_name, raise},
    tensor::to_python::to_python,
};

/// Decode a TensorProto.
///
/// Args:
///     data: A serialized TensorProto in any buffer, or an `onnx.TensorProto`.
///     base_dir: The directory of any external data.
///     copy: With False, the tensor is read-only, and shares `data` or maps its external data.
///         Otherwise it is a writable copy.
///
/// Returns:
///     A `Tensor`, or a `StringTensor` for strings.
///
/// Raises:
///     BufferError: `copy` is False, and the data cannot be shared.
///     OSError: The external data cannot be read.
///     TypeError: `data` is neither a buffer nor a protobuf message.
///     ValueError: The message is malformed.
#[pyfunction]
#[pyo3(signature = (data, *, base_dir=None, copy=None))]
pub(crate) fn decode<'py>(
    data: &Bound<'py, PyAny>,
    base_dir: Option<PathBuf>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = data.py();
    let copy = get_decode_policy(copy);
    let bytes = if Buffer::is_supported_by(data) {
        borrow_bytes(data)?
    } else if !data.hasattr("SerializeToString")? {
        raise!(
            ArgumentType,
            "expected bytes or an onnx.TensorProto, but got {}",
            get_type_name(data)
        );
    } else if let Some(message) = read_raw_data_message(data, copy)? {
        let nbytes = message.raw_data.as_ref().map_or(0, Bytes::len);
        return to_python(py, detach_if_large(py, nbytes, || message.to_value(copy))?);
    } else {
        borrow_bytes(&data.call_method0("SerializeToString")?)?
    };
    let is_small = base_dir.is_none() && bytes.len() < LARGE_COPY_BYTES;
    let options = make_read_options(base_dir);
    let decode_value =
        || ValueFile::from_bytes(bytes, &ValueType::Unknown, options)?.to_value(copy);
    let value = if is_small { decode_value() } else { py.detach(decode_value) }?;
    to_python(py, value)
}

/// Returns the policy for a stored tensor, which shares its message only with `copy=False`. PyTorch
/// ignores the read-only flag, and would otherwise write to an immutable `bytes` object.
pub(crate) fn get_decode_policy(copy: Option<bool>) -> CopyPolicy {
    if copy == Some(false) { CopyPolicy::Never } else { CopyPolicy::Always }
}

fn borrow_bytes(buffer: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    Buffer::new_contiguous(buffer).map(Bytes::from_owner)
}

pub(crate) fn is_tensor_message(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(get_type_name(object) == "TensorProto" && object.hasattr("SerializeToString")?)
}

/// The fields in which a TensorProto can store values outside `raw_data`.
const OTHER_DATA_FIELDS: [&str; 7] = [
    "data_location",
    "float_data",
    "int32_data",
    "string_data",
    "int64_data",
    "double_data",
    "uint64_data",
];

/// Reads an `onnx.TensorProto` field by field, if all its values are in `raw_data`. That copies
/// them once, to aligned memory; serializing the message would make two more copies.
fn read_raw_data_message(
    message: &Bound<'_, PyAny>,
    copy: CopyPolicy,
) -> PyResult<Option<TensorProto>> {
    if !is_tensor_message(message)? {
        return Ok(None);
    }
    let has_field = |field: &str| message.call_method1("HasField", (field,))?.is_truthy();
    let is_unset = |field: &&str| {
        matches!(message.getattr(*field).and_then(|value| value.is_truthy()), Ok(false))
    };
    let has_only_raw_data = OTHER_DATA_FIELDS.iter().all(is_unset);
    // Protobuf does not expose a message's memory, so only external data can be shared.
    if !message.getattr("data_location")?.is_truthy()? {
        copy.must_copy(Some(CopyReason::Borrowed))
            .map_err(|error| error.context("an onnx.TensorProto"))?;
    }
    if !has_only_raw_data || has_field("segment")? || !has_field("raw_data")? {
        return Ok(None);
    }
    let mut proto = TensorProto::default();
    proto.name = message.getattr("name")?.extract::<String>().ok().map(Into::into);
    proto.data_type = message.getattr("data_type")?.extract()?;
    proto.dims =
        message.getattr("dims")?.try_iter()?.map(|dim| dim?.extract()).collect::<PyResult<_>>()?;
    proto.raw_data = Some(borrow_bytes(&message.getattr("raw_data")?)?);
    Ok(Some(proto))
}
