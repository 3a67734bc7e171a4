//! The caller's choice of whether a conversion may copy.

use crate::{CopyReason, Error, ErrorKind, Result};

/// Controls whether a conversion may copy the elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CopyPolicy {
    /// Share the memory or map the file, or fail with the [`CopyReason`].
    Never,
    /// Share memory where possible. A file is read into memory that the tensor owns.
    #[default]
    IfNeeded,
    /// Return a result that shares no memory with its source.
    Always,
}

impl CopyPolicy {
    /// Returns whether to copy, given the `reason` that prevents sharing, if any. Fails with
    /// `CopyRequired` if there is a reason and the policy is `Never`.
    #[doc(hidden)]
    #[inline]
    pub fn must_copy(self, reason: Option<CopyReason>) -> Result<bool> {
        match (self, reason) {
            (Self::Never, Some(reason)) => Err(make_copy_error(reason)),
            _ => Ok(self == Self::Always || reason.is_some()),
        }
    }
}

#[cold]
fn make_copy_error(reason: CopyReason) -> Error {
    let message = format!("a copy is needed but not allowed: {reason}");
    Error::new(ErrorKind::CopyRequired(reason), message)
}
