//! Reads input files on request.
//!
//! Every read is positional and goes through one function in `input`, which then checks that the
//! file is unchanged. A file that another program has modified causes an error, never wrong values.

pub(crate) mod cursor;
pub(crate) mod external;
pub(crate) mod file_id;
pub(super) mod input;
pub(crate) mod payload;
mod window;
