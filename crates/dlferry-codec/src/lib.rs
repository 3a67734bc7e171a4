//! ONNX tensors and models, read lazily and written by streaming.
//!
//! ```
//! use dlferry::{CopyPolicy, Tensor, load_tensor, save_tensor};
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("weight.pb");
//! save_tensor(&Tensor::from_vec(vec![7u8; 4096], &[64, 64])?, &path, "weight")?;
//! let loaded = load_tensor(&path, CopyPolicy::IfNeeded)?;
//! assert_eq!(loaded.as_slice::<u8>()?, [7; 4096]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Files that change
//!
//! A loaded tensor owns its memory. [`Model`], [`Weights`] and [`ValueFile`] keep their files open
//! and read each tensor on request. The read fails if another program has modified the file in
//! place. Replacing or deleting the file, as dlferry's saves do, does not affect them.
//!
//! A tensor that is loaded with `CopyPolicy::Never` is a mapping of the file, and so is a
//! `raw_data` of 1 KiB or more that is accessed directly in a message. Their contents change with
//! the file, and accessing them raises SIGBUS if it is truncated. [`ReadOptions::map`] disables
//! mappings.

mod byte_size;
mod context;
mod formats;
#[doc(hidden)]
pub mod internal;
mod io;
mod model;
#[cfg(feature = "onnx-protobuf")]
pub mod onnx_protobuf_interop;
mod options;
pub mod proto;
mod saved;
mod suggest;
mod tensor;
mod wire;

pub use byte_size::ByteSize;
pub use bytes::Bytes;
pub use formats::{
    convert::{ConvertOptions, convert},
    directory::find_checkpoint,
    format::Format,
    single_value::{load_tensor, load_value, save_tensor, save_value},
    weights::Weights,
    writer::WeightsWriter,
};
pub use model::{
    editor::model_editor::ModelEditor,
    onnx_model::Model,
    value_file::{ValueFile, decode_tensor, encode_tensor},
    writer::ModelWriter,
};
pub use options::{ExternalData, ReadOptions, SaveOptions};
pub use saved::Saved;
pub use tensor::{storage::Storage, stored::StoredTensor};
