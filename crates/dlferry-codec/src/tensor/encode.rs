//! Encodes a value as a `TensorProto`. Numbers are always stored in `raw_data`.

use bytes::Bytes;
use dlferry_bridge::{CopyPolicy, Result, Tensor, Value, bail};

use crate::{
    io::encode_payload,
    proto::{TensorProto, Text, data_type},
};

impl TensorProto {
    /// Creates a message for `tensor`, and shares its memory if it is contiguous and little-endian.
    /// An empty `name` is omitted.
    ///
    /// # Errors
    /// The errors of [`set_value`](Self::set_value).
    pub fn from_tensor(name: impl Into<Text>, tensor: &Tensor, copy: CopyPolicy) -> Result<Self> {
        Self::from_value(name, &tensor.clone().into(), copy)
    }

    /// Creates a message for a numeric or string tensor, like [`from_tensor`](Self::from_tensor).
    ///
    /// # Errors
    /// The errors of [`set_value`](Self::set_value).
    pub fn from_value(name: impl Into<Text>, value: &Value, copy: CopyPolicy) -> Result<Self> {
        let name = Some(name.into()).filter(|name| !name.is_empty());
        let mut proto = Self { name, ..Self::default() };
        proto.set_value(value, copy)?;
        Ok(proto)
    }

    /// Replaces the dtype, shape and values, and keeps the name, doc string, metadata and unknown
    /// fields.
    ///
    /// # Errors
    /// `DType` if `value` is a container or ONNX has no equivalent of its dtype, `Device` if its
    /// memory is not readable from the host, and `CopyRequired` if `copy` forbids a necessary copy.
    pub fn set_value(&mut self, value: &Value, copy: CopyPolicy) -> Result<()> {
        let values =
            encode_value(value, copy).map_err(|error| error.context(self.format_label()))?;
        *self = std::mem::take(self).with_values(values);
        Ok(())
    }

    /// Returns `values` with the name, doc string, metadata and unknown fields of `self`.
    pub(crate) fn with_values(self, values: Self) -> Self {
        let Self { name, doc_string, metadata_props, unknown_fields, .. } = self;
        Self { name, doc_string, metadata_props, unknown_fields, ..values }
    }
}

fn encode_value(value: &Value, copy: CopyPolicy) -> Result<TensorProto> {
    Ok(match value {
        Value::Tensor(tensor) => TensorProto {
            data_type: Some(tensor.dtype().to_onnx()?),
            dims: tensor.shape().to_vec(),
            raw_data: Some(encode_payload(tensor, copy)?),
            ..TensorProto::default()
        },
        Value::Strings(strings) => TensorProto {
            data_type: Some(data_type::STRING),
            dims: strings.shape().to_vec(),
            string_data: strings.iter().map(Bytes::copy_from_slice).collect(),
            ..TensorProto::default()
        },
        other => {
            bail!(DType, "a TensorProto cannot store {other}: expected a numeric or string tensor")
        }
    })
}
