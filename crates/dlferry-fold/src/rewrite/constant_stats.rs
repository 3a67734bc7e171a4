//! Statistics that require a scan of all elements of a constant: uniformity and maximum magnitude.
//!
//! Each result is cached for the duration of one graph traversal.

use dlferry_bridge::{ByteOrder, CopyPolicy, DType, TensorView};
use dlferry_graph::{
    facts::{Contents, data_type},
    graph::ValueId,
    ops::Kind,
};
use half::f16;

use super::context::{ElementBytes, RewriteContext};

/// Maximum length of a chain of Mul nodes that is followed to bound the magnitude of their product.
const MAX_DEPTH: usize = 64;

impl RewriteContext<'_> {
    /// Returns the repeated element of `value`, if it is a numeric constant whose elements are all
    /// equal.
    pub(super) fn get_uniform_element(&self, value: ValueId) -> Option<ElementBytes> {
        let tensor = self.graph.constant(value)?;
        if !self.get_fact(value).has_basic_dtype() {
            return None;
        }
        let scan = || {
            let width = DType::from_onnx(self.get_fact(value).dtype).ok()?.bits() / 8;
            let bytes = self.weights.read_bytes(tensor).ok()?;
            let first = bytes.get(..width)?;
            // All elements are equal if a shift by one element leaves the bytes unchanged.
            let is_uniform = bytes[width..] == bytes[..bytes.len() - width];
            if is_uniform { Some(first.into()) } else { None }
        };
        self.stats.fills.borrow_mut().entry(value).or_insert_with(scan).clone()
    }

    /// Returns whether every element of the constant `value` equals `number`, including its sign.
    pub(super) fn is_filled_with(&self, value: ValueId, number: f64) -> bool {
        let fact = self.get_fact(value);
        match &fact.contents {
            Contents::Numbers(numbers) if numbers.iter().any(|&element| element != number) => false,
            // No exporter writes a large tensor of -0, so biases are not scanned for that value.
            Contents::Unknown if fact.is_float() && number.is_sign_negative() => false,
            _ => self.get_uniform_element(value).is_some_and(|fill| {
                encode_number(fact.dtype, number).is_some_and(|expected| fill == expected)
            }),
        }
    }

    /// Returns the maximum magnitude in a float constant, or an upper bound for a product of
    /// constants that a fusion added. Returns `None` if an element is not finite.
    pub(super) fn get_max_magnitude(&self, value: ValueId) -> Option<f64> {
        self.compute_magnitude_bound(value, MAX_DEPTH)
    }

    fn compute_magnitude_bound(&self, value: ValueId, depth: usize) -> Option<f64> {
        if let Some(&cached) = self.stats.magnitudes.borrow().get(&value) {
            return cached;
        }
        let magnitude = match self.graph.constant(value) {
            Some(tensor) => find_max_magnitude(
                self.get_fact(value).dtype,
                &self.weights.read_bytes(tensor).ok()?,
            ),
            None => {
                let mul = self
                    .get_value_producer(value)
                    .filter(|mul| mul.has_kind(Kind::Mul) && mul.node().is_added)?;
                let get_factor_bound =
                    |index| self.compute_magnitude_bound(mul.input(index)?, depth.checked_sub(1)?);
                Some(get_factor_bound(0)? * get_factor_bound(1)?)
            }
        };
        self.stats.magnitudes.borrow_mut().insert(value, magnitude);
        magnitude
    }
}

/// Returns the maximum magnitude of the floats in `bytes`, if it is finite. With the sign bit
/// cleared, floats have the same order as their bit patterns.
fn find_max_magnitude(dtype: i32, bytes: &[u8]) -> Option<f64> {
    let max_magnitude = match dtype {
        data_type::FLOAT16 => {
            let magnitudes = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&element| u16::from_le_bytes(element) & (u16::MAX >> 1));
            f16::from_bits(magnitudes.max()?).to_f64()
        }
        data_type::FLOAT => {
            let magnitudes = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&element| u32::from_le_bytes(element) & (u32::MAX >> 1));
            f32::from_bits(magnitudes.max()?).into()
        }
        data_type::DOUBLE => {
            let magnitudes = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&element| u64::from_le_bytes(element) & (u64::MAX >> 1));
            f64::from_bits(magnitudes.max()?)
        }
        _ => return None,
    };
    max_magnitude.is_finite().then_some(max_magnitude)
}

/// Returns the little-endian bytes of `number` as an element of `dtype`.
fn encode_number(dtype: i32, number: f64) -> Option<ElementBytes> {
    let element =
        TensorView::from_slice(&[number], &[]).ok()?.astype(DType::from_onnx(dtype).ok()?).ok()?;
    Some(element.to_bytes(ByteOrder::Little, CopyPolicy::IfNeeded).ok()?.as_bytes().ok()?.into())
}
