//! The builder methods with which a category's `find_operator` describes an operator.
//!
//! An entry starts with `pure`, `not_run` or `shape_only`. Unset properties keep the values of
//! [`Operator::UNKNOWN`], except that the dtype defaults to that of the first input.

use super::{
    AppliedTwice, Arithmetic, Kind, NativeKernel, Operator, Purity, SignalingNans,
    elements::ElementRule,
    fractions::FractionRule,
    operator::{CostRule, DTypeRule, FirstIterationRule, Guard, NoOpRule, PurityRule, ShapeRule},
    partial_floats::FloatRule,
    string_bounds::Repetition,
};
use crate::facts::data_type;

impl Operator {
    /// Creates an operator whose nodes the constant folder may evaluate and deduplicate.
    pub(crate) fn pure(shape: ShapeRule) -> Self {
        Self { purity: |_, _| Purity::Pure, ..Self::shape_only(shape) }
    }

    /// Creates a pure operator whose nodes are deduplicated but not evaluated.
    pub(crate) fn not_run(shape: ShapeRule) -> Self {
        Self { purity: |_, _| Purity::NotRun, ..Self::shape_only(shape) }
    }

    /// Creates an operator that has a shape rule but is not assumed to be pure.
    pub(crate) fn shape_only(shape: ShapeRule) -> Self {
        Self { has_rule: true, dtype: DTypeRule::Input(0), shape, ..Self::UNKNOWN }
    }

    pub(crate) fn purity(self, purity: PurityRule) -> Self {
        Self { purity, ..self }
    }

    /// Sets the [`Kind`] that rewrites and constant evaluation match.
    pub(crate) fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Fixes the dtype of the first output to `dtype`.
    pub(crate) fn dtype(self, dtype: i32) -> Self {
        Self { dtype: DTypeRule::Always(dtype), ..self }
    }

    /// Copies the dtype of the first output from the input at index `input`.
    pub(crate) fn dtype_from_input(self, input: u8) -> Self {
        Self { dtype: DTypeRule::Input(input), ..self }
    }

    /// Declares that the shape rule also sets the dtype.
    pub(crate) fn dtype_by_rule(self) -> Self {
        self.dtype(data_type::UNDEFINED)
    }

    /// Tracks the elements of small integer outputs. For a data-movement operator, `rule` also
    /// applies to floats.
    pub(crate) fn elements(self, rule: ElementRule) -> Self {
        Self { elements: Some(rule), ..self }
    }

    /// Tracks small float outputs as exact fractions, in `InferenceMode::AssumeValid`.
    pub(crate) fn fractions(self, rule: FractionRule) -> Self {
        Self { fractions: Some(rule), ..self }
    }

    /// Tracks the known elements of small float outputs, in `InferenceMode::Conservative`.
    pub(crate) fn floats(self, rule: FloatRule) -> Self {
        Self { floats: Some(rule), ..self }
    }

    pub(crate) fn elementwise(self) -> Self {
        Self { is_elementwise: true, ..self }
    }

    /// Declares that the operator converts signaling NaNs to quiet NaNs.
    pub(crate) fn quiets_nans(self) -> Self {
        Self { nans: SignalingNans::Quiets, ..self }
    }

    /// Declares that the operator outputs a signaling NaN only if an input contains one. This is
    /// true of operators that return an operand, possibly negated or rounded to an integer.
    pub(crate) fn passes_nans(self) -> Self {
        Self { nans: SignalingNans::Passes, ..self }
    }

    pub(crate) fn twice(self, twice: AppliedTwice) -> Self {
        Self { twice, ..self }
    }

    pub(crate) fn no_op(self, rule: NoOpRule) -> Self {
        Self { no_op: Some(rule), ..self }
    }

    pub(crate) fn cost(self, rule: CostRule) -> Self {
        Self { cost: Some(rule), ..self }
    }

    pub(crate) fn first_iteration(self, rule: FirstIterationRule) -> Self {
        Self { first_iteration: Some(rule), ..self }
    }

    /// Sets the function that validates the inputs when the cost rule sets `needs_guard`.
    pub(crate) fn guard(self, guard: Guard) -> Self {
        Self { guard: Some(guard), ..self }
    }

    pub(crate) fn arithmetic(self, arithmetic: Arithmetic) -> Self {
        Self { arithmetic, ..self }
    }

    /// Declares that the operator only copies elements.
    pub(crate) fn moves_elements(self) -> Self {
        self.arithmetic(Arithmetic::None).passes_nans()
    }

    /// Declares that the operator only copies elements, each at most once.
    pub(crate) fn rearranges_elements(self) -> Self {
        Self { repetition: Repetition::Never, ..self.moves_elements() }
    }

    pub(crate) fn native(self, native: NativeKernel) -> Self {
        Self { native: Some(native), ..self }
    }

    /// Declares that the output size is known only at run time.
    pub(crate) fn sized_by_data(self) -> Self {
        Self { is_sized_by_data: true, ..self }
    }

    /// Declares that the output shape may depend on the value of a float input.
    pub(crate) fn shape_depends_on_floats(self) -> Self {
        Self { shape_depends_on_floats: true, ..self }
    }
}
