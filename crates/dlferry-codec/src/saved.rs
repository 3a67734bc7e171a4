//! The result of a save.

use std::path::{Path, PathBuf};

/// A report of the files and tensors that a save wrote.
#[derive(Clone, Debug)]
pub struct Saved {
    pub(crate) bytes: u64,
    pub(crate) tensors: usize,
    pub(crate) data_file: Option<PathBuf>,
    pub(crate) shards: Vec<PathBuf>,
    pub(crate) warnings: Vec<String>,
}

impl Saved {
    pub(crate) fn new(bytes: u64, tensors: usize) -> Self {
        Self { bytes, tensors, data_file: None, shards: Vec::new(), warnings: Vec::new() }
    }

    /// Returns the total size of the file and its data file or shards.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns the number of tensors written. A sequence or a map in a `.pb` file counts as one.
    pub fn tensor_count(&self) -> usize {
        self.tensors
    }

    /// Returns the path of the external data file, if one was written.
    pub fn data_file(&self) -> Option<&Path> {
        self.data_file.as_deref()
    }

    /// Returns the paths of a checkpoint's shards, in order.
    pub fn shards(&self) -> &[PathBuf] {
        &self.shards
    }

    /// Returns the warnings, such as for an unrequested data file or one with a non-default name.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
