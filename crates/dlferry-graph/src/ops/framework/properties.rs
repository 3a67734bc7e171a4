//! The operator properties that rewrites and constant evaluation depend on.

/// Whether the constant folder may evaluate and deduplicate an operator's nodes.
///
/// The variants are ordered from least to most restrictive. A function has the most restrictive
/// purity among its nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purity {
    /// Deterministic and free of side effects.
    Pure,
    /// Pure, but not evaluated, so that weights stay quantized.
    Dequantizes,
    /// Pure, but not evaluated, because an executor cannot accept its value types or its cost is
    /// unknown.
    NotRun,
    /// Executes subgraphs.
    ControlFlow,
    #[default]
    Unknown,
    Random,
    /// Mutates its inputs from this index onward.
    Overwrites(u8),
}

impl Purity {
    /// Returns whether two nodes with identical inputs are interchangeable.
    pub fn is_repeatable(self) -> bool {
        matches!(self, Self::Pure | Self::Dequantizes | Self::NotRun)
    }
}

/// The operators that rewrites or constant evaluation match by kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Add,
    BatchNormalization,
    Cast,
    CastLike,
    Concat,
    ConcatFromSequence,
    Constant,
    Conv,
    ConvTranspose,
    Div,
    Expand,
    Flatten,
    Gemm,
    Identity,
    If,
    Loop,
    MatMul,
    Mul,
    Optional,
    OptionalGetElement,
    Pad,
    Reshape,
    Scan,
    SequenceAt,
    SequenceConstruct,
    SequenceEmpty,
    SequenceErase,
    SequenceInsert,
    Shape,
    Slice,
    Split,
    SplitToSequence,
    Squeeze,
    Stft,
    Sub,
    Transpose,
    Unsqueeze,
    Where,
    Other,
}

/// The kind of arithmetic that an operator performs, which determines how floats may be rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Every output element is a copy of an input element or an attribute value.
    None,
    /// Converts each element to another dtype.
    Cast,
    /// Each output element is the result of one correctly rounded operation.
    Pointwise,
    /// May accumulate, in an order that depends on the memory alignment of the input.
    Any,
}

/// How an operator handles a signaling NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalingNans {
    /// Treats a signaling NaN as a quiet NaN and never outputs one, like IEEE 754 arithmetic.
    Quiets,
    /// Outputs a signaling NaN only if an input contains one.
    Passes,
    Unknown,
}

/// The effect of applying an operator twice, with the same attributes and remaining inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppliedTwice {
    /// The operator is idempotent: `f(f(x))` is `f(x)`.
    Idempotent,
    /// The operator is its own inverse: `f(f(x))` is `x`.
    SelfInverse,
    Unknown,
}
