//! The parameter count and the size of a model's or a checkpoint's tensors.

use std::collections::{BTreeMap, HashSet};

use dlferry_bridge::{Result, ValueType, internal::Size};

use super::contents::get_fixed_size;
use crate::{Model, Weights};

/// Sums that need no tensor values. They saturate, since a file can declare any shape.
#[derive(Debug, Default)]
pub struct WeightTotals {
    /// The number of elements in the numeric weights.
    pub parameter_count: u64,
    /// The decoded size of all tensors.
    pub bytes: u64,
    /// The tensor count and the byte count of each dtype.
    pub by_dtype: BTreeMap<String, (usize, u64)>,
}

impl WeightTotals {
    /// Sums the tensors of `model`. Only its [weights](Model::weights) are parameters.
    pub fn from_model(model: &Model) -> Self {
        let mut totals = Self::default();
        for tensor in model.tensors() {
            let value_type = tensor.message.get_value_type().unwrap_or(ValueType::Unknown);
            totals.add_tensor(&value_type, tensor.nbytes().unwrap_or(0));
        }
        for weight in model.weights() {
            totals.add_parameters(&weight.message.get_value_type().unwrap_or(ValueType::Unknown));
        }
        totals
    }

    /// Sums the tensors of `weights`. Tied weights, which have the same bytes of a file, count as
    /// parameters once. Strings have the size 0. Fails if a shard cannot be opened.
    pub fn from_weights(weights: &Weights) -> Result<Self> {
        let mut totals = Self::default();
        let mut ranges = HashSet::new();
        for item in &weights.get_complete()?.contents.items {
            let value_type = item.source.value_type().unwrap_or(ValueType::Unknown);
            totals.add_tensor(&value_type, get_size(&value_type).map_or(0, |size| size.nbytes));
            let payload = item.source.get_raw_payload().ok().flatten();
            if payload.is_none_or(|data| ranges.insert((data.bytes().as_ptr(), data.len()))) {
                totals.add_parameters(&value_type);
            }
        }
        Ok(totals)
    }

    fn add_tensor(&mut self, value_type: &ValueType, nbytes: usize) {
        let dtype = match value_type {
            ValueType::Tensor(dtype, _) => dtype.to_string(),
            ValueType::Strings(_) => "string".into(),
            _ => "unknown".into(),
        };
        let (count, bytes) = self.by_dtype.entry(dtype).or_default();
        *count += 1;
        *bytes = bytes.saturating_add(nbytes as u64);
        self.bytes = self.bytes.saturating_add(nbytes as u64);
    }

    fn add_parameters(&mut self, value_type: &ValueType) {
        let len = get_size(value_type).map_or(0, |size| size.len as u64);
        self.parameter_count = self.parameter_count.saturating_add(len);
    }
}

/// Returns the size of a numeric tensor with a valid shape.
fn get_size(value_type: &ValueType) -> Option<Size> {
    let ValueType::Tensor(dtype, Some(dims)) = value_type else { return None };
    Size::from_shape(&Vec::from_iter(dims.iter().map(get_fixed_size)), dtype.bits()).ok()
}
