//! Reads constants without keeping their data in memory.

use dlferry_bridge::{CopyPolicy, DType, Result, Value, bail};
use dlferry_codec::{
    Bytes, Model,
    internal::map_payload,
    proto::{TensorProto, Text, data_type::STRING},
};

/// The size above which a tensor counts as a weight, which must not be duplicated.
pub const MAX_SMALL_BYTES: u64 = 1024;

/// Reads constants through their source model, which resolves external data.
#[derive(Clone, Copy)]
pub struct WeightReader<'a>(pub &'a Model);

impl WeightReader<'_> {
    /// Checks that the byte length of a numeric tensor matches its shape, without reading the data.
    pub fn check_len(&self, tensor: &TensorProto) -> Result<()> {
        let expected_len = self.0.resolve(tensor).nbytes()?;
        if let Some(payload) =
            map_payload(self.0, tensor)?.filter(|payload| payload.len() != expected_len)
        {
            let name = tensor.name.clone().unwrap_or_default();
            let len = payload.len();
            let shape = &tensor.dims;
            bail!(
                Length,
                "tensor {name:?}: expected {expected_len} bytes for shape {shape:?}, found {len} bytes"
            );
        }
        Ok(())
    }

    /// Returns the tensor's value, read from its file or sharing its memory.
    pub fn read_value(&self, tensor: &TensorProto) -> Result<Value> {
        self.0.resolve(tensor).to_value(CopyPolicy::IfNeeded)
    }

    /// Returns the little-endian bytes of a numeric tensor. A large tensor is memory-mapped from
    /// its file.
    pub fn read_bytes(&self, tensor: &TensorProto) -> Result<Bytes> {
        match map_payload(self.0, tensor)? {
            Some(payload) => Ok(payload),
            None => Ok(encode_value(&self.read_value(tensor)?)?.raw_data.unwrap_or_default()),
        }
    }
}

/// Returns whether `tensor` has a known dtype and is not a segment of a larger tensor.
pub fn is_readable(tensor: &TensorProto) -> bool {
    let dtype = tensor.data_type.unwrap_or(0);
    (dtype == STRING || DType::from_onnx(dtype).is_ok()) && tensor.segment.is_none()
}

/// Encodes `value` as an unnamed `TensorProto` that shares its memory.
pub fn encode_value(value: &Value) -> Result<TensorProto> {
    TensorProto::from_value(Text::default(), value, CopyPolicy::IfNeeded)
}

/// Estimates the serialized size of `value` in bytes.
pub fn estimate_stored_bytes(value: &Value) -> u64 {
    match value {
        Value::Tensor(tensor) => tensor.nbytes() as u64,
        Value::Strings(strings) => strings.iter().map(|string| string.len() as u64 + 6).sum(),
        Value::Sequence(items) => items.iter().map(estimate_stored_bytes).sum(),
        _ => 0,
    }
}
