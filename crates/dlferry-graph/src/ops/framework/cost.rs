//! Estimates the time and memory of running a node from its facts, before any allocation.
//!
//! The estimates model ONNX Runtime's CPU kernels, and aim to be accurate within a factor of two.

use std::slice::SliceIndex;

use super::{Arithmetic, InferenceContext};
use crate::{
    facts::{Fact, data_type},
    symbols::Sym,
};

/// The maximum number of scalar operations for one node: a few seconds on one core.
pub const MAX_STEPS: u64 = 10_000_000_000;
/// The number of vectorized float32 multiply-adds that take as long as one scalar operation.
const FLOAT32_PER_STEP: u64 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// The bytes of scratch memory, plus those of outputs whose size cannot be inferred.
    pub memory: u64,
    /// The number of scalar operations, if it can far exceed the byte size of the inputs and
    /// outputs.
    pub steps: u64,
    /// Whether the operator's guard must validate the inputs first.
    pub needs_guard: bool,
    /// Whether the kernel may crash on these inputs, and must not run.
    pub may_crash: bool,
}

impl Cost {
    pub(crate) fn from_memory(memory: u64) -> Self {
        Self { memory, ..Self::default() }
    }

    pub(crate) fn from_steps(steps: u64) -> Self {
        Self { steps, ..Self::default() }
    }

    pub(crate) fn with_memory(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    /// Returns the cost of `count` multiply-adds in the dtype of the first input.
    pub(crate) fn from_multiply_adds(context: &InferenceContext<'_>, count: u64) -> Self {
        Self::from_steps(match context.get_dtype(0) {
            data_type::FLOAT | data_type::FLOAT16 | data_type::INT8 | data_type::UINT8 => {
                count / FLOAT32_PER_STEP
            }
            data_type::DOUBLE => count / (FLOAT32_PER_STEP / 4),
            _ => count,
        })
    }
}

pub fn compute_product(factors: impl IntoIterator<Item = u64>) -> u64 {
    factors.into_iter().fold(1, u64::saturating_mul)
}

/// Returns the maximum iteration count of a nested loop over `dims`. A dimension of 0 counts as 1,
/// because a kernel still iterates over the other axes.
pub fn compute_extent(dims: &[Sym]) -> Option<u64> {
    let mut total = 1u64;
    for dim in dims {
        total = total.saturating_mul(dim.known()?.max(1).unsigned_abs());
    }
    Some(total)
}

impl InferenceContext<'_> {
    pub(crate) fn get_input_extent(&self, index: usize) -> Option<u64> {
        compute_extent(self.get_dims(index)?)
    }

    /// Returns the extent of the range `axes` of the input at `index`.
    pub(crate) fn get_axes_extent(
        &self,
        index: usize,
        axes: impl SliceIndex<[Sym], Output = [Sym]>,
    ) -> Option<u64> {
        compute_extent(self.get_dims(index)?.get(axes)?)
    }

    pub(crate) fn get_output_dims(&self) -> Option<&[Sym]> {
        self.outputs.first()?.dims.as_deref()
    }

    pub(crate) fn get_output_extent(&self) -> Option<u64> {
        compute_extent(self.get_output_dims()?)
    }

    /// Returns the element size of the first input inside the kernel, which is at least 4 bytes.
    pub(crate) fn get_element_bytes(&self) -> u64 {
        Fact::from_dims(self.get_dtype(0), &[]).nbytes().unwrap_or(8).max(4)
    }
}

/// Estimates the cost of a kernel that needs no scratch memory.
pub fn estimate_zero_cost(_: &InferenceContext<'_>) -> Option<Cost> {
    Some(Cost::default())
}

/// Estimates the cost of a kernel whose scratch memory equals the total size of its inputs.
pub fn estimate_input_copy_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let mut memory = 0u64;
    for input in context.inputs.iter().flatten() {
        memory = memory.saturating_add(input.nbytes()?);
    }
    Some(Cost::from_memory(memory))
}

/// Estimates the cost of a kernel or function body that allocates `COUNT` temporaries, each the
/// size of the node's largest input or output.
pub fn estimate_temporaries_cost<const COUNT: u64>(context: &InferenceContext<'_>) -> Option<Cost> {
    let facts = context.inputs.iter().flatten().copied().chain(&context.outputs);
    Some(Cost::from_memory(facts.filter_map(Fact::nbytes).max()?.saturating_mul(COUNT)))
}

/// Returns the bytes of the float32 copies that ONNX Runtime makes for float16 arithmetic.
pub fn estimate_promotion_bytes(context: &InferenceContext<'_>, arithmetic: Arithmetic) -> u64 {
    if matches!(arithmetic, Arithmetic::None | Arithmetic::Cast) {
        return 0;
    }
    let facts = context.inputs.iter().flatten().copied().chain(&context.outputs);
    let float16_bytes =
        facts.filter(|fact| fact.dtype == data_type::FLOAT16).filter_map(Fact::nbytes);
    float16_bytes.fold(0, u64::saturating_add).saturating_mul(2)
}

/// Returns the bytes of a tensor whose dimensions are the per-axis maximum of the first input's and
/// the first output's.
pub fn compute_envelope_bytes(context: &InferenceContext<'_>) -> Option<u64> {
    let mut bytes = context.get_element_bytes();
    for (&input_dim, &output_dim) in context.get_dims(0)?.iter().zip(context.get_output_dims()?) {
        bytes =
            bytes.saturating_mul(compute_extent(&[input_dim])?.max(compute_extent(&[output_dim])?));
    }
    Some(bytes)
}
