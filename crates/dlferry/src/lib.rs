//! Tensors between ONNX files, any DLPack library and ONNX Runtime, without copies.
//!
//! One [`Tensor`] type holds every ONNX dtype. It is copied only when it has to be, and
//! [`CopyPolicy::Never`] turns a copy into an error that says why it was needed.
//!
//! ```
//! use dlferry::{CopyPolicy, Tensor};
//!
//! let tensor = Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[1, 3])?;
//! let message = dlferry::encode_tensor(&tensor, "x")?;
//! let decoded = dlferry::decode_tensor(message, CopyPolicy::IfNeeded)?;
//! assert_eq!(decoded.as_slice::<f32>()?, [1.0, 2.0, 3.0]);
//! let managed = decoded.into_dlpack(CopyPolicy::Never)?;
//! # drop(managed);
//! # Ok::<(), dlferry::Error>(())
//! ```
//!
//! | to | start at |
//! |---|---|
//! | exchange tensors with another library | [`dlpack`] |
//! | take and return Python's arrays in a PyO3 extension (feature `pyo3`) | `python` |
//! | read and write `.pb` and `.onnx` files | [`load_tensor`], [`Model`] |
//! | run a model (feature `ort`, on by default) | `Session` |
//! | fold a model's constants (feature `fold`, on by default) | `fold::fold_to_file` |
//! | infer the shape of every value (the same feature) | `fold::infer` |
//! | compare two models, or cut out a part of one (the same feature) | `fold::compare`, `fold::extract` |
//!
//! The example of an item imports it from the crate that defines it, such as `dlferry_codec`. Write
//! `dlferry` in place of that, or `dlferry::fold` for `dlferry_fold`.
//!
//! Official builds of ONNX Runtime report usage to their maker. dlferry turns that off by setting
//! `ORT_DISABLE_TELEMETRY=1` before `main`. To allow it, set that variable to `0`.

#[cfg(feature = "pyo3")]
pub use dlferry_bridge::python;
pub use dlferry_bridge::{
    Access, ByteOrder, CopyPolicy, CopyReason, DType, DTypeKind, Device, Dim, Element, Error,
    ErrorKind, MapKey, RawParts, Result, Scalar, StringTensor, Tensor, TensorView, TensorViewMut,
    Value, ValueInfo, ValueType, dlpack,
};
#[doc(hidden)]
pub use dlferry_bridge::{bail, error};
#[cfg(feature = "onnx-protobuf")]
pub use dlferry_codec::onnx_protobuf_interop;
pub use dlferry_codec::{
    ByteSize, Bytes, ConvertOptions, ExternalData, Format, Model, ModelEditor, ModelWriter,
    ReadOptions, SaveOptions, Saved, Storage, StoredTensor, ValueFile, Weights, WeightsWriter,
    convert, decode_tensor, encode_tensor, find_checkpoint, load_tensor, load_value, proto,
    save_tensor, save_value,
};
#[cfg(feature = "fold")]
#[doc(inline)]
pub use dlferry_fold as fold;
#[cfg(all(feature = "fold", feature = "ort"))]
pub use dlferry_ort::OrtExecutor;
#[cfg(feature = "ort")]
pub use dlferry_ort::{
    Attribute, Attributes, CancelToken, CustomOp, Input, KernelContext, LogLevel, ModelMetadata,
    Op, OptimizationLevel, Origin, Outputs, Port, Request, Runtime, Session, SessionOptions,
    inputs, interop, run_op,
};
