//! The [`Operator`] type, and the application of its rules to a node.

use std::rc::Rc;

use dlferry_bridge::{Result, Value};
use dlferry_codec::proto::NodeProto;

use super::{
    AppliedTwice, Arithmetic, Cost, FirstIteration, InferenceContext, Kind, Purity, SignalingNans,
    cost,
    elements::{self, ElementRule},
    fractions::{self, FractionRule},
    partial_floats::{self, FloatRule},
    string_bounds::{self, Repetition},
};
use crate::{
    facts::{Contents, Fact, data_type},
    symbols::InferenceMode,
};

/// Returns the purity of a node, given its inputs and its output count.
pub type PurityRule = fn(&[Option<&Fact>], usize) -> Purity;
/// Sets the facts of a node's outputs. Returns `None` if inference stopped early.
pub type ShapeRule = fn(&mut InferenceContext<'_>) -> Option<()>;
/// Returns the index of the input that is bit-identical to the first output.
pub type NoOpRule = fn(&InferenceContext<'_>) -> Option<usize>;
/// Estimates the cost of running a node, excluding its inputs and its outputs of known size.
pub type CostRule = fn(&InferenceContext<'_>) -> Option<Cost>;
/// Returns the inputs of a loop body in its first iteration.
pub type FirstIterationRule = fn(&InferenceContext<'_>) -> Option<FirstIteration>;
/// Returns an error for inputs on which the ONNX Runtime kernel would crash or not terminate. An
/// input whose value is unavailable is `None`.
pub type Guard = fn(&NodeProto, &[Option<&Value>]) -> Result<()>;

/// A Rust kernel that runs a data-movement node without the executor.
#[derive(Clone, Copy)]
pub struct NativeKernel {
    /// Returns whether to prefer this kernel to the executor, given the fact of the output.
    pub is_worthwhile: fn(&Fact) -> bool,
    pub run: fn(&NodeProto, NativeInputs) -> Result<Value>,
}

/// The input values of a node. A kernel may move the contents out of a uniquely owned `Rc`.
pub type NativeInputs = Vec<Option<Rc<Value>>>;

/// The source of the first output's dtype.
#[derive(Clone, Copy)]
pub(crate) enum DTypeRule {
    Input(u8),
    Always(i32),
}

/// The rules and properties of one operator. The methods in `builder.rs` set them.
#[derive(Clone, Copy)]
pub struct Operator {
    pub kind: Kind,
    /// Whether the operator has a shape rule.
    pub has_rule: bool,
    pub arithmetic: Arithmetic,
    /// Whether each output element depends on exactly one element of each input, for any shape.
    pub is_elementwise: bool,
    pub nans: SignalingNans,
    pub twice: AppliedTwice,
    /// Whether the output size depends on the input values, and is known only at run time.
    pub is_sized_by_data: bool,
    /// Whether an output shape may depend on the value of a non-integer input.
    pub shape_depends_on_floats: bool,
    pub guard: Option<Guard>,
    pub native: Option<NativeKernel>,
    pub(crate) repetition: Repetition,
    pub(crate) purity: PurityRule,
    pub(crate) dtype: DTypeRule,
    pub(crate) shape: ShapeRule,
    pub(crate) elements: Option<ElementRule>,
    pub(crate) fractions: Option<FractionRule>,
    pub(crate) floats: Option<FloatRule>,
    pub(crate) no_op: Option<NoOpRule>,
    pub(crate) cost: Option<CostRule>,
    pub first_iteration: Option<FirstIterationRule>,
}

impl Default for Operator {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

impl Operator {
    /// An operator without rules. Its nodes are neither evaluated nor deduplicated.
    pub const UNKNOWN: Self = Self {
        kind: Kind::Other,
        has_rule: false,
        arithmetic: Arithmetic::Any,
        is_elementwise: false,
        nans: SignalingNans::Unknown,
        twice: AppliedTwice::Unknown,
        is_sized_by_data: false,
        shape_depends_on_floats: false,
        guard: None,
        native: None,
        repetition: Repetition::Possible,
        purity: |_, _| Purity::Unknown,
        dtype: DTypeRule::Always(data_type::UNDEFINED),
        shape: |_| None,
        elements: None,
        fractions: None,
        floats: None,
        no_op: None,
        cost: None,
        first_iteration: None,
    };

    /// Returns this operator marked as pure at the user's request. Without a cost rule, its output
    /// size is assumed to be proportional to its input size.
    pub fn with_declared_purity(self) -> Self {
        Self { is_sized_by_data: true, purity: |_, _| Purity::Pure, ..self }
    }

    /// Applies the operator's rules and sets the facts in `context.outputs`.
    pub fn infer(&self, context: &mut InferenceContext<'_>) {
        context.set_dtype(match self.dtype {
            DTypeRule::Input(index) => context.get_dtype(index.into()),
            DTypeRule::Always(dtype) => dtype,
        });
        let has_shape = (self.shape)(context).is_some();
        if has_shape {
            self.infer_integers(context);
            match context.symbols.mode {
                InferenceMode::AssumeValid => self.infer_fractions(context),
                InferenceMode::Conservative => partial_floats::infer_contents(
                    context,
                    self.arithmetic,
                    self.floats,
                    self.elements,
                ),
            }
        }
        string_bounds::infer_string_bounds(context, self.repetition);
        if context.has_mistyped_attribute() {
            context.outputs.fill_with(Default::default);
        }
    }

    fn infer_integers(&self, context: &mut InferenceContext<'_>) {
        let Some(rule) = self.elements else { return };
        for index in 0..context.outputs.len() {
            if let Some(elements) = elements::infer_output_elements(context, index, rule) {
                context.outputs[index].contents = Contents::Integers(elements.into());
            }
        }
    }

    fn infer_fractions(&self, context: &mut InferenceContext<'_>) {
        let contents = match (self.fractions, self.elements, self.arithmetic) {
            (Some(rule), _, arithmetic) => fractions::infer_arithmetic(context, rule, arithmetic),
            (None, Some(rule), Arithmetic::None) => fractions::infer_data_movement(context, rule),
            _ => None,
        };
        if let Some(contents) = contents {
            context.outputs[0].contents = contents;
        }
    }

    /// Returns the purity of a node with `inputs` and `output_count` outputs.
    pub fn get_purity(&self, inputs: &[Option<&Fact>], output_count: usize) -> Purity {
        (self.purity)(inputs, output_count)
    }

    pub fn can_be_no_op(&self) -> bool {
        self.no_op.is_some()
    }

    /// Returns the index of the input that is bit-identical to the first output. `context.outputs`
    /// must already be inferred.
    pub fn find_no_op_input(&self, context: &InferenceContext<'_>) -> Option<usize> {
        let rule = self.no_op?;
        let input = rule(context)?;
        if context.has_mistyped_attribute() { None } else { Some(input) }
    }

    /// Estimates the cost of running the node. Returns `None` if the cost has no known bound.
    pub fn estimate_cost(&self, context: &InferenceContext<'_>) -> Option<Cost> {
        let rule = self.cost.unwrap_or(if self.is_sized_by_data {
            cost::estimate_input_copy_cost
        } else {
            cost::estimate_zero_cost
        });
        let mut cost = rule(context)?;
        cost.memory =
            cost.memory.saturating_add(cost::estimate_promotion_bytes(context, self.arithmetic));
        // Multi-pass kernels are rarely tested on empty inputs: some divide by zero, and some
        // return uninitialized memory.
        let has_several_passes = self.cost.is_some() && self.arithmetic == Arithmetic::Any;
        cost.may_crash |= has_several_passes
            && context.get_input(0).is_some_and(|data| data.get_element_count() == Some(0));
        Some(cost)
    }
}
