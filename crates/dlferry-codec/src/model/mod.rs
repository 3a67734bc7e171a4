//! ONNX files: opening, editing and saving a model or a single value.
//!
//! In a save, `layout` assigns tensors to the data file, `save` writes the files, and
//! `io::atomic::commit` renames them. `writer` writes new payloads ahead of the save, so that they
//! need not all be in memory.

pub(crate) mod background_writer;
mod containers;
mod duplicates;
pub(crate) mod editor;
pub(crate) mod layout;
pub(crate) mod onnx_model;
pub(crate) mod payloads;
mod save;
pub(crate) mod strip;
pub(crate) mod tensor_container;
pub(crate) mod value_file;
pub(crate) mod writer;
