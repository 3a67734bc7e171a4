//! Conversions to and from the `TensorProto` of the `onnx-protobuf` crate (0.2).

use dlferry_bridge::{ByteOrder, CopyPolicy, CopyReason, Result, Tensor, error};
use onnx_protobuf::TensorProto as Foreign;
use protobuf::Message;

use crate::{Storage, proto::TensorProto, wire::Framing};

/// Converts `message` to a tensor, which reuses its `raw_data` if byte order and alignment allow.
///
/// # Errors
/// The errors of [`TensorProto::to_tensor`]. External data is an `ExternalData` error, since a
/// message has no directory.
pub fn to_tensor(mut message: Foreign, copy: CopyPolicy) -> Result<Tensor> {
    let raw_data = std::mem::take(&mut message.raw_data);
    let rest = message.write_to_bytes().map_err(|cause| {
        error!(Malformed, "tensor {:?}: cannot serialize `message`: {cause}", message.name)
    })?;
    let rest = TensorProto::parse(&rest.into()).map_err(|cause| {
        error!(Malformed, "tensor {:?}: expected a valid TensorProto: {cause}", message.name)
    })?;
    let has_values = rest.get_decoded_size().is_ok_and(|nbytes| nbytes > 0);
    if raw_data.is_empty() && has_values && rest.storage() == Storage::Typed {
        // Serializing the message has already copied the typed field.
        copy.must_copy(Some(CopyReason::TypedField))?;
    }
    TensorProto { raw_data: Some(raw_data.into()), ..rest }.to_tensor(copy)
}

/// Creates a message called `name` with a copy of `tensor` in `raw_data`.
///
/// # Errors
/// `DType` if ONNX has no equivalent of the dtype, `Device` if the memory is not readable from the
/// host, and `OutOfMemory`.
pub fn from_tensor(tensor: &Tensor, name: &str) -> Result<Foreign> {
    Ok(Foreign {
        name: name.to_owned(),
        data_type: tensor.dtype().to_onnx()?,
        dims: tensor.shape().to_vec(),
        raw_data: tensor.to_bytes(ByteOrder::Little, CopyPolicy::IfNeeded)?.as_bytes()?.to_vec(),
        ..Foreign::default()
    })
}
