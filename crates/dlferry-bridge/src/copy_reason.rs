//! The reasons why a conversion can require a copy.

use std::fmt;

/// The reason why memory cannot be shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CopyReason {
    /// An element does not start at a multiple of its width.
    Misaligned,
    /// The elements are not contiguous in row-major order.
    Strided,
    /// The bytes are not in the required byte order.
    ByteOrder,
    /// The values are encoded in one of TensorProto's typed fields.
    TypedField,
    /// Sub-byte elements must be packed or unpacked.
    Packing,
    /// The memory is read-only, and legacy DLPack has no read-only flag.
    ReadOnly,
    /// Write access or ownership was requested, and the tensor does not uniquely own the memory.
    Shared,
    /// The result would outlive the borrowed memory that it points to.
    Borrowed,
    /// The values are stored sparse or compressed.
    Compressed,
    /// The producer has a pending lazy conjugation or negation of the values.
    Lazy,
    /// A bool is a byte other than 0 or 1, which is invalid input for ONNX Runtime.
    BoolBytes,
    /// The elements must be cast to another dtype.
    Cast,
}

impl fmt::Display for CopyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Misaligned => "the data is misaligned",
            Self::Strided => "the data is strided, not contiguous",
            Self::ByteOrder => "the byte order must be swapped",
            Self::TypedField => "the values are encoded in a typed field",
            Self::Packing => "the packing of sub-byte elements must change",
            Self::ReadOnly => "the data is read-only, and legacy DLPack has no read-only flag",
            Self::Shared => "the data is shared or read-only",
            Self::Borrowed => "the data is only borrowed",
            Self::Lazy => "the producer must first conjugate or negate the values",
            Self::BoolBytes => "a bool is a byte other than 0 or 1",
            Self::Cast => "the values must be cast to another dtype",
            Self::Compressed => "the values are stored sparse or compressed",
        })
    }
}
