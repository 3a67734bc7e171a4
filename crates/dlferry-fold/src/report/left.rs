//! The constant nodes that a fold did not remove.

use std::fmt;

use dlferry_graph::protos::escape_control_chars;

/// The reason why a node with only constant inputs was not folded. It is displayed in snake case,
/// such as `stored_twice`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The result would grow the model beyond the budget.
    Growth,
    /// The result would duplicate a weight that stays in use.
    StoredTwice,
    /// The evaluation would exceed the memory limit.
    Memory,
    /// The result's size cannot be determined before it is allocated.
    UnknownSize,
    /// The node generates random numbers.
    Random,
    /// The node dequantizes a weight.
    Quantized,
    /// Folding, rewriting or removing the node may change where ONNX Runtime rounds to float16.
    /// This is the only reason that is also reported for non-constant nodes. See
    /// [`round_float16`](crate::FoldOptions::round_float16).
    Precision,
    /// Folding does not support the operator, an input or the result.
    Unsupported,
    /// The executor failed to run the node, or returned a result of an unexpected type.
    Failed,
    /// The node consumes the output of a node that was not folded for another reason.
    Upstream,
    /// The evaluation would take more than 10^10 operations.
    Work,
    /// The node, or a node inside it, is to be [kept](crate::FoldOptions::keep_node).
    Kept,
    /// The node consumes an initializer that is also an input. See
    /// [`freeze_initializers`](crate::FoldOptions::freeze_initializers).
    Overridable,
}

impl Reason {
    /// Returns the machine-readable name and the human-readable summary.
    fn get_name_and_summary(self) -> (&'static str, &'static str) {
        match self {
            Self::Growth => ("growth", "the result would grow the model past the budget"),
            Self::StoredTwice => {
                ("stored_twice", "the result would duplicate a weight that stays in use")
            }
            Self::Memory => ("memory", "the evaluation would exceed the memory limit"),
            Self::UnknownSize => ("unknown_size", "the size of the result cannot be inferred"),
            Self::Random => ("random", "the node generates random numbers"),
            Self::Quantized => ("quantized", "the node dequantizes a weight"),
            Self::Precision => ("precision", "an edit may move a float16 rounding point"),
            Self::Unsupported => ("unsupported", "folding does not support the node"),
            Self::Failed => ("failed", "the executor could not run the node"),
            Self::Upstream => ("upstream", "an input comes from a node that was not folded"),
            Self::Kept => ("kept", "the node is to be kept"),
            Self::Overridable => ("overridable", "an initializer is also an input of the model"),
            Self::Work => ("work", "the evaluation would exceed the operation limit for one node"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _) = self.get_name_and_summary();
        f.pad(name)
    }
}

/// A node with only constant inputs that was not folded, or a node retained for
/// [`Reason::Precision`]. It is displayed as one line, with control characters escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeftNode {
    name: String,
    op_type: String,
    reason: Reason,
    message: String,
    /// The length of the prefix of `message` that [`cause`](Self::cause) returns.
    cause_len: usize,
}

impl LeftNode {
    pub(crate) fn new(name: String, op_type: String, reason: Reason, detail: &str) -> Self {
        let (_, summary) = reason.get_name_and_summary();
        let message = match reason {
            _ if detail.is_empty() => summary.into(),
            Reason::Unsupported => detail.into(),
            _ => format!("{summary}: {}", escape_control_chars(detail)),
        };
        let cause_len = if reason == Reason::Unsupported { message.len() } else { summary.len() };
        Self { name, op_type, reason, message, cause_len }
    }

    /// Returns the node's name, or that of its first output if it is unnamed.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the node's operator, prefixed with the domain unless that is the default domain.
    pub fn op_type(&self) -> &str {
        &self.op_type
    }

    /// Returns the machine-readable reason why the node was not folded.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// Returns the human-readable reason why the node was not folded.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns the prefix of the message that all nodes with the same cause share.
    #[doc(hidden)]
    pub fn cause(&self) -> &str {
        &self.message[..self.cause_len]
    }

    /// Returns the remainder of the message, such as the size of the result. It may be empty.
    #[doc(hidden)]
    pub fn detail(&self) -> &str {
        self.message[self.cause_len..].trim_start_matches(": ")
    }
}

impl fmt::Display for LeftNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}: {}", escape_control_chars(&self.op_type), self.name, self.message)
    }
}
