//! Tracks the elements of small integer tensors, which models use for shape arithmetic.
//!
//! Most element rules call [`generate_elements`] with a function from an output index to its
//! element, and read their inputs through a [`TrackedInput`].

use smallvec::SmallVec;

use super::InferenceContext;
use crate::{
    facts::data_type,
    symbols::{InferenceMode, Sym},
};

/// Returns the elements of an output, given the output's index and shape.
pub type ElementRule = fn(&InferenceContext<'_>, usize, &[i64]) -> Option<Vec<Sym>>;

/// Returns the elements of the output at `index`, if it is small enough to track and `rule`
/// succeeds.
pub fn infer_output_elements(
    context: &InferenceContext<'_>,
    index: usize,
    rule: ElementRule,
) -> Option<Vec<Sym>> {
    let output = &context.outputs[index];
    if !output.is_integer() || !output.is_trackable() {
        return None;
    }
    let mut elements = rule(context, index, &output.shape()?)?;
    if Some(elements.len()) != output.get_element_count() {
        return None;
    }
    if output.dtype != data_type::INT64 {
        for element in &mut elements {
            match *element {
                Sym::Known(value) if i32::try_from(value).is_err() => return None,
                _ if context.symbols.mode == InferenceMode::AssumeValid => {}
                _ if context.symbols.is_between(*element, i32::MIN.into(), i32::MAX.into()) => {}
                // Expressions wrap at 64 bits, so they do not model an int32 overflow.
                _ => *element = context.symbols.make_integer(),
            }
        }
    }
    Some(elements)
}

/// Returns the elements of the first input in their original order.
pub fn copy_elements(context: &InferenceContext<'_>, _: usize, _: &[i64]) -> Option<Vec<Sym>> {
    Some(context.get_integers(0)?.into())
}

/// Applies `operation` to the inputs' elements, which are broadcast to `shape`.
pub fn map_elements(
    context: &InferenceContext<'_>,
    shape: &[i64],
    operation: impl Fn(&[Sym]) -> Option<Sym>,
) -> Option<Vec<Sym>> {
    // Skip an empty output: it has no elements to infer, and folding it could remove a node that
    // rejects its inputs.
    if shape.contains(&0) {
        return None;
    }
    let sources = TrackedInput::from_all_inputs(context)?;
    generate_elements(shape, |index| {
        let operands = sources.iter().map(|source| source.get_broadcast_element(index));
        operation(&operands.collect::<Option<SmallVec<[Sym; 3]>>>()?)
    })
}

/// An input whose elements are tracked.
pub struct TrackedInput<'a> {
    pub shape: Vec<i64>,
    elements: &'a [Sym],
}

impl<'a> TrackedInput<'a> {
    pub fn from_input(context: &InferenceContext<'a>, index: usize) -> Option<Self> {
        Some(Self {
            elements: context.get_integers(index)?,
            shape: context.get_input(index)?.shape()?,
        })
    }

    pub fn from_all_inputs(context: &InferenceContext<'a>) -> Option<Vec<Self>> {
        (0..context.inputs.len()).map(|index| Self::from_input(context, index)).collect()
    }

    /// Returns the element at `index`, or `None` if `index` is out of bounds.
    pub fn get_element(&self, index: impl IntoIterator<Item = i64>) -> Option<Sym> {
        if self.elements.is_empty() {
            return None;
        }
        let mut offset = 0;
        for (coordinate, &dim) in index.into_iter().zip(&self.shape) {
            if !(0..dim).contains(&coordinate) {
                return None;
            }
            offset = offset * dim + coordinate;
        }
        self.elements.get(offset as usize).copied()
    }

    /// Returns the element at `index` after broadcasting to a larger shape.
    pub fn get_broadcast_element(&self, index: &[i64]) -> Option<Sym> {
        let trailing_index = &index[index.len().checked_sub(self.shape.len())?..];
        self.get_element(
            trailing_index.iter().zip(&self.shape).map(|(&i, &dim)| if dim == 1 { 0 } else { i }),
        )
    }
}

/// Calls `compute_element` with each index of a small `shape`, in row-major order.
pub fn generate_elements(
    shape: &[i64],
    compute_element: impl Fn(&[i64]) -> Option<Sym>,
) -> Option<Vec<Sym>> {
    let len = if shape.contains(&0) { 0 } else { shape.iter().product() };
    let mut index = vec![0; shape.len()];
    let mut elements = Vec::with_capacity(len as usize);
    for mut offset in 0..len {
        for (coordinate, dim) in index.iter_mut().zip(shape).rev() {
            *coordinate = offset % dim;
            offset /= dim;
        }
        elements.push(compute_element(&index)?);
    }
    Some(elements)
}
