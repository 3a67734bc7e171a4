//! Replaces files atomically: `staged` replaces one file, and `commit` a manifest with its data
//! files.

pub(crate) mod commit;
mod directory_lock;
mod manifest;
pub(crate) mod names;
pub(crate) mod references;
mod rename;
pub(crate) mod staged;
pub(crate) mod target;
