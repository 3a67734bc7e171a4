//! The ways in which a message stores a tensor's values.

use std::fmt;

/// The storage of a tensor's values. It is displayed in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// As bytes in the file itself.
    Raw,
    /// In the field for its type, such as `int64_data`.
    Typed,
    /// As bytes in another file.
    External,
    /// As a list of indices and values.
    Sparse,
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
