//! Creates facts from a model's stored tensors.

use dlferry_bridge::Result;
use dlferry_codec::proto::TensorProto;

use crate::{
    facts::{Fact, data_type},
    weights::WeightReader,
};

impl Fact {
    /// Creates a fact from the dtype and shape of `tensor`, without reading its data.
    pub fn from_header(tensor: &TensorProto) -> Self {
        Self::from_shape(tensor.data_type.unwrap_or(data_type::UNDEFINED), &tensor.dims)
    }

    /// Creates the fact of a constant. The data is read only for small tensors and strings;
    /// otherwise only its length is checked.
    pub fn from_constant(tensor: &TensorProto, weights: &WeightReader<'_>) -> Result<Self> {
        let fact = Self::from_header(tensor);
        if fact.is_trackable() || fact.dtype == data_type::STRING {
            return Ok(Self::from_value(&weights.read_value(tensor)?));
        }
        weights.check_len(tensor)?;
        Ok(fact)
    }
}
