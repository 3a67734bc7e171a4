//! The interface between a rule and a node: input facts, attributes, and the output facts to set.
//!
//! Most accessors return `None` for a missing or unknown value, so that a rule can return early
//! with `?`. The shape setters return `Option<()>`, so that they can be a rule's final expression.

use std::cell::Cell;

use dlferry_codec::proto::{AttributeProto, NodeProto};

use super::Body;
use crate::{
    facts::{Contents, Fact, MAX_ELEMENTS, data_type},
    protos::attribute_type,
    symbols::{InferenceMode, Sym, Symbols},
};

/// A problem that a rule detected in a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Diagnosis {
    /// The rule detected no problem.
    #[default]
    None,
    /// The node fails in every run. The string describes the mismatch in its input shapes.
    Impossible(&'static str),
    /// For these constant inputs, onnx's shape inference and ONNX Runtime's kernel give different
    /// shapes.
    Disputed,
    /// An invalid attribute crashes ONNX Runtime when the input shape is statically known.
    /// The fields are the violated requirement and the attribute's value.
    Malformed(&'static str, i64),
}

/// An integer list that is an attribute in older opsets and an input in newer ones, such as `axes`.
#[derive(Debug, PartialEq)]
pub enum IntList {
    Absent,
    Unknown,
    Known(Vec<i64>),
}

pub struct InferenceContext<'a> {
    /// The node, which supplies the attributes. Its `input` and `output` lists are not populated.
    pub node: &'a NodeProto,
    pub opset: i64,
    /// The facts of the inputs, with `None` for an omitted input.
    pub inputs: &'a [Option<&'a Fact>],
    /// The facts of the subgraphs, in attribute order.
    pub bodies: &'a [Body],
    pub symbols: &'a Symbols,
    pub outputs: Vec<Fact>,
    diagnosis: Cell<Diagnosis>,
    is_mistyped: Cell<bool>,
}

impl<'a> InferenceContext<'a> {
    pub fn new(
        node: &'a NodeProto,
        opset: i64,
        inputs: &'a [Option<&'a Fact>],
        outputs: Vec<Fact>,
        symbols: &'a Symbols,
    ) -> Self {
        let diagnosis = Cell::new(Diagnosis::None);
        let is_mistyped = Cell::new(false);
        Self { node, opset, inputs, bodies: &[], symbols, outputs, diagnosis, is_mistyped }
    }

    /// Returns a context for the same node with `inputs` substituted and a copy of the outputs.
    pub(crate) fn with_inputs<'b>(&self, inputs: &'b [Option<&'b Fact>]) -> InferenceContext<'b>
    where
        'a: 'b,
    {
        InferenceContext::new(self.node, self.opset, inputs, self.outputs.clone(), self.symbols)
    }

    pub fn diagnosis(&self) -> Diagnosis {
        self.diagnosis.get()
    }

    /// Records that the node must fail, and returns `None`. `reason` is a predicate whose subject
    /// is the node's inputs, such as "do not broadcast".
    pub(crate) fn report_impossible<T>(&self, reason: &'static str) -> Option<T> {
        self.diagnosis.set(Diagnosis::Impossible(reason));
        None
    }

    /// Records an invalid attribute `value`, and returns `None`. `reason` is a complete clause.
    pub(crate) fn report_malformed<T>(&self, reason: &'static str, value: i64) -> Option<T> {
        self.diagnosis.set(Diagnosis::Malformed(reason, value));
        None
    }

    /// Records that onnx and ONNX Runtime disagree on the output shape, and returns `None`.
    pub(crate) fn report_disputed<T>(&self) -> Option<T> {
        self.diagnosis.set(Diagnosis::Disputed);
        None
    }
}

/// Input accessors.
impl<'a> InferenceContext<'a> {
    pub fn get_input(&self, index: usize) -> Option<&'a Fact> {
        *self.inputs.get(index)?
    }

    pub(crate) fn has_input(&self, index: usize) -> bool {
        self.get_input(index).is_some()
    }

    /// Returns the dimension at `axis` of the input at `index`, whose rank may be unknown.
    pub(crate) fn get_dim(&self, index: usize, axis: usize) -> Option<Sym> {
        self.get_input(index)?.get_dim(axis, self.symbols)
    }

    pub(crate) fn get_dtype(&self, index: usize) -> i32 {
        self.get_input(index).map_or(data_type::UNDEFINED, |fact| fact.dtype)
    }

    pub fn get_dims(&self, index: usize) -> Option<&'a [Sym]> {
        self.get_input(index)?.dims.as_deref()
    }

    pub(crate) fn get_dims_with_rank<const RANK: usize>(
        &self,
        index: usize,
    ) -> Option<[Sym; RANK]> {
        self.get_dims(index)?.try_into().ok()
    }

    pub(crate) fn get_integers(&self, index: usize) -> Option<&'a [Sym]> {
        self.get_input(index)?.integers()
    }

    /// Returns the element of the single-element integer input at `index`.
    pub fn get_integer(&self, index: usize) -> Option<Sym> {
        let &[element] = self.get_integers(index)? else { return None };
        Some(element)
    }

    /// Returns the scalar input at `index` as a dimension, or a new symbolic dimension if it is
    /// unknown.
    pub(crate) fn get_dim_from_input(&self, index: usize) -> Sym {
        self.get_integer(index).unwrap_or_else(|| self.symbols.make_dim())
    }

    /// Returns the elements of the 1-D input at `index` as dimensions. Unknown elements become new
    /// symbolic dimensions.
    pub(crate) fn get_dims_from_input(&self, index: usize) -> Option<Vec<Sym>> {
        let [len] = self.get_dims_with_rank(index)?;
        let len = len.known().filter(|&len| len <= MAX_ELEMENTS as i64)?;
        Some(
            self.get_integers(index)
                .map_or_else(|| self.make_unknown_dims(len as usize), <[Sym]>::to_vec),
        )
    }

    pub(crate) fn get_numbers(&self, index: usize) -> Option<&'a [f64]> {
        match &self.get_input(index)?.contents {
            Contents::Numbers(numbers) => Some(numbers),
            _ => None,
        }
    }

    /// Returns the input at `index` or, in older opsets, the attribute `name`.
    pub(crate) fn get_int_list(&self, name: &str, index: usize) -> IntList {
        match self.get_input(index) {
            Some(fact) => fact.to_known_integers().map_or(IntList::Unknown, IntList::Known),
            None => self
                .get_ints(name)
                .map_or(IntList::Absent, |values| IntList::Known(values.to_vec())),
        }
    }

    /// Returns the number of axes in the input at `index`, whose elements are unknown. ONNX Runtime
    /// ignores a repeated axis, so a fold only relies on a count of 1.
    pub(crate) fn count_unknown_axes(&self, index: usize) -> Option<usize> {
        let max_count =
            if self.symbols.mode == InferenceMode::AssumeValid { MAX_ELEMENTS } else { 1 };
        self.get_input(index)?.get_element_count().filter(|&count| count <= max_count)
    }

    /// Returns whether the first output is known to have the shape of the input at `index`.
    pub fn has_input_shape(&self, index: usize) -> bool {
        let dims = self.outputs.first().and_then(|output| output.dims.as_deref());
        dims.is_some() && dims == self.get_dims(index)
    }
}

/// Attribute accessors. If a rule reads an attribute of an unexpected type, its results are
/// discarded.
impl<'a> InferenceContext<'a> {
    pub fn has_mistyped_attribute(&self) -> bool {
        self.is_mistyped.get()
    }

    /// Copies the diagnosis and the mistyped-attribute flag from `other`, a context for the same
    /// node.
    pub(crate) fn copy_diagnosis(&self, other: &InferenceContext<'_>) {
        self.diagnosis.set(other.diagnosis.get());
        self.is_mistyped.set(self.is_mistyped.get() || other.is_mistyped.get());
    }

    pub(crate) fn get_attribute(&self, name: &str, expected: i32) -> Option<&'a AttributeProto> {
        let attribute = self.node.attribute(name)?;
        if attribute.r#type.is_some_and(|actual| actual != expected) {
            self.is_mistyped.set(true);
        }
        Some(attribute)
    }

    pub fn get_int(&self, name: &str) -> Option<i64> {
        Some(self.get_attribute(name, attribute_type::INT)?.i.unwrap_or(0))
    }

    pub fn get_flag(&self, name: &str) -> bool {
        self.get_int(name).is_some_and(|value| value != 0)
    }

    pub fn get_ints(&self, name: &str) -> Option<&'a [i64]> {
        Some(&self.get_attribute(name, attribute_type::INTS)?.ints)
    }

    pub fn get_float(&self, name: &str) -> Option<f32> {
        Some(self.get_attribute(name, attribute_type::FLOAT)?.f.unwrap_or(0.0))
    }

    pub(crate) fn get_floats(&self, name: &str) -> Option<&'a [f32]> {
        Some(&self.get_attribute(name, attribute_type::FLOATS)?.floats)
    }

    pub fn get_string(&self, name: &str) -> Option<&'a [u8]> {
        self.get_attribute(name, attribute_type::STRING)?.s.as_deref()
    }

    /// Returns the attribute `name` as a dtype code.
    pub(crate) fn get_dtype_attribute(&self, name: &str) -> Option<i32> {
        Some(self.get_int(name)?.try_into().unwrap_or(data_type::UNDEFINED))
    }

    /// Returns the `axis` attribute, or `default`, normalized to `0..rank`.
    pub fn get_axis(&self, default: i64, rank: usize) -> Option<usize> {
        normalize_axis(self.get_int("axis").unwrap_or(default), rank)
    }
}

/// Output setters.
impl InferenceContext<'_> {
    /// Sets the first output's shape.
    pub(crate) fn set_shape(&mut self, dims: impl AsRef<[Sym]>) -> Option<()> {
        self.outputs.first_mut()?.dims = Some(dims.as_ref().into());
        Some(())
    }

    /// Sets the first output's shape to `rank` new symbolic dimensions.
    pub(crate) fn set_rank(&mut self, rank: usize) -> Option<()> {
        self.set_shape(self.make_unknown_dims(rank))
    }

    /// Sets the first output's dtype.
    pub(crate) fn set_dtype(&mut self, dtype: i32) {
        self.set_output_dtype(0, dtype);
    }

    /// Sets the dtype of the output at `index`, if that output exists.
    pub(crate) fn set_output_dtype(&mut self, index: usize, dtype: i32) {
        if let Some(output) = self.outputs.get_mut(index) {
            output.dtype = dtype;
        }
    }

    /// Sets the dtype and shape of the output at `index`, if that output exists.
    pub(crate) fn set_output(&mut self, index: usize, dtype: i32, dims: impl AsRef<[Sym]>) {
        self.set_fact(index, Fact::from_dims(dtype, dims.as_ref()));
    }

    /// Replaces the fact of the output at `index`, if that output exists.
    pub(crate) fn set_fact(&mut self, index: usize, fact: Fact) {
        if let Some(output) = self.outputs.get_mut(index) {
            *output = fact;
        }
    }

    pub(crate) fn make_unknown_dims(&self, rank: usize) -> Vec<Sym> {
        (0..rank).map(|_| self.symbols.make_dim()).collect()
    }

    /// Returns the broadcast of the shapes `a` and `b`.
    pub(crate) fn broadcast_shapes(&self, a: &[Sym], b: &[Sym]) -> Option<Vec<Sym>> {
        let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut dims = longer.to_vec();
        for (dim, &other) in dims.iter_mut().rev().zip(shorter.iter().rev()) {
            match self.symbols.broadcast(*dim, other) {
                Some(broadcast_dim) => *dim = broadcast_dim,
                None => return self.report_impossible("do not broadcast"),
            }
        }
        Some(dims)
    }
}

/// Converts integer constants to symbols.
pub fn to_symbols(values: &[i64]) -> Vec<Sym> {
    values.iter().copied().map(Sym::Known).collect()
}

/// Normalizes a possibly negative `axis` to `0..rank`. Returns `None` if it is out of range.
pub fn normalize_axis(axis: i64, rank: usize) -> Option<usize> {
    let axis = if axis < 0 { axis + rank as i64 } else { axis };
    usize::try_from(axis).ok().filter(|&axis| axis < rank)
}

/// Normalizes `axes` to `0..rank`. Returns `None` if an axis is repeated or out of range.
pub fn normalize_axes(axes: &[i64], rank: usize) -> Option<Vec<usize>> {
    if axes.len() > rank {
        return None;
    }
    let axes: Vec<usize> =
        axes.iter().map(|&axis| normalize_axis(axis, rank)).collect::<Option<_>>()?;
    let has_repeat = (0..axes.len()).any(|index| axes[..index].contains(&axes[index]));
    if has_repeat { None } else { Some(axes) }
}

/// Normalizes `axes`, or returns every axis if `axes` is `None`. Returns `None` for an empty list,
/// which implementations interpret as either all axes or no axes.
pub fn normalize_axes_or_all(axes: Option<&[i64]>, rank: usize) -> Option<Vec<usize>> {
    match axes {
        None => Some((0..rank).collect()),
        Some([]) => None,
        Some(axes) => normalize_axes(axes, rank),
    }
}
