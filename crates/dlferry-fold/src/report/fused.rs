//! The nodes that a fold has fused.

use std::fmt;

use dlferry_graph::protos::escape_control_chars;

/// A node that a [fusion](crate::FoldOptions::fuse) removed. It is displayed as one line, with
/// control characters escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FusedNode {
    name: String,
    op_type: String,
    target: Option<(String, String)>,
}

impl FusedNode {
    /// Creates a record from the name and operator of the removed node and of its `target`.
    pub(crate) fn new((name, op_type): (String, String), target: Option<(String, String)>) -> Self {
        Self { name, op_type, target }
    }

    /// Returns the node's name, or that of its first output if it is unnamed.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the node's operator.
    pub fn op_type(&self) -> &str {
        &self.op_type
    }

    /// Returns the name of the node into which this node was fused, or `None` for an identity such
    /// as `x + 0`.
    pub fn target_name(&self) -> Option<&str> {
        self.target.as_ref().map(|(name, _)| &**name)
    }

    /// Returns the original operator of the node into which this node was fused.
    pub fn target_op_type(&self) -> Option<&str> {
        self.target.as_ref().map(|(_, op_type)| &**op_type)
    }

    /// Returns the label under which the report counts this fusion, such as `Add into MatMul`.
    pub(crate) fn format_pattern(&self) -> String {
        match self.target_op_type() {
            Some(target) => format!("{} into {target}", self.op_type),
            None => format!("{} of a neutral number", self.op_type),
        }
    }
}

impl fmt::Display for FusedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", escape_control_chars(&self.op_type), self.name)?;
        match &self.target {
            Some((name, op_type)) => write!(f, " into {} {name:?}", escape_control_chars(op_type)),
            None => f.write_str(", whose other operand is neutral"),
        }
    }
}
