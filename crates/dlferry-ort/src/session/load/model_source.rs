//! The forms in which a model is passed to ONNX Runtime.
#![allow(unsafe_code)]

use std::path::Path;

use dlferry_bridge::{Result, bail};
use dlferry_codec::{Bytes, Model, ReadOptions};

use super::{memory_files::MemoryFiles, stripped_model::StrippedModel};

/// A model in one of the forms that ONNX Runtime accepts.
#[derive(Clone, Copy)]
pub(super) enum ModelSource<'a> {
    File(&'a Path),
    /// A model's path, and its data files, from which ONNX Runtime copies the weights.
    FileWithData(&'a Path, &'a MemoryFiles),
    /// A message, and the directory of its external data if it has any.
    Bytes(&'a [u8], Option<&'a Path>),
    /// A stripped model whose payloads ONNX Runtime copies.
    Copied(&'a StrippedModel),
    /// A stripped model whose payloads ONNX Runtime reads in place. The session keeps them alive.
    Borrowed(&'a StrippedModel),
}

impl ModelSource<'_> {
    /// Parses the model of a `File` or `Bytes`, for dlferry's own analysis.
    ///
    /// # Safety
    /// Nothing that shares the model's memory may outlive the source.
    pub unsafe fn parse_model(self) -> Result<Model> {
        match self {
            Self::File(path) => Model::open(path),
            Self::Bytes(bytes, directory) => {
                // SAFETY: the caller guarantees that the model does not outlive `bytes`. A copy
                // would take as long as ONNX Runtime's own copy.
                let bytes: &'static [u8] = unsafe { &*std::ptr::from_ref(bytes) };
                let options =
                    directory.map_or(ReadOptions::new(), |path| ReadOptions::new().base_dir(path));
                Model::from_bytes(Bytes::from_static(bytes), options)
            }
            _ => bail!(Unsupported, "expected a file or a message, got a parsed model"),
        }
    }
}
