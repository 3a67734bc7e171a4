//! Interoperability with programs that use the [`ort`] crate directly.
//!
//! **This module follows ort's versions.** ort is a release candidate and is pinned exactly, so a
//! new dlferry release may require a new ort. ort's types appear nowhere else in dlferry's API.
//!
//! ```
//! use dlferry::{Request, Tensor, interop};
//!
//! # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
//! let mut session = interop::ort::session::Session::builder(interop::environment()?)?.commit_from_file(model)?;
//! let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[1, 3])?;
//! let outputs = interop::run(&mut session, Request::new().input("x", &x))?;
//! assert_eq!(outputs.tensor("y")?.as_slice::<f32>()?, [14.5, 0.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    mem::ManuallyDrop,
    sync::{Arc, Mutex},
};

use dlferry_bridge::{CopyPolicy, Result, Tensor, TensorView, bail};
pub use ort;
use ort::{AsPointer, environment::Environment, memory::Allocator, value::DynValue};

use crate::{
    Outputs, Request, Runtime, Session,
    api::{Owned, OwnedValue, get, sys},
    device::{KeepAlive, SessionDevices, allocate::SessionRef},
    run,
    session::{Handle, signature::Signature},
    value::{
        bools,
        borrow::{borrow_as_value, get_layout_copy_reason},
        raw_tensor::RawTensor,
    },
};

/// Makes dlferry use the program's own `environment`. ort allows one environment per process, so
/// call this before dlferry first uses ONNX Runtime.
///
/// # Errors
/// `Runtime` if dlferry cannot disable telemetry or register its allocator.
pub fn use_environment(environment: &Environment) -> Result<&'static Runtime> {
    Runtime::adopt_environment(environment)
}

/// Returns dlferry's environment, for building ort sessions. Loads ONNX Runtime if necessary.
///
/// # Errors
/// As for [`Runtime::get`].
pub fn environment() -> Result<&'static Environment> {
    Ok(Runtime::get()?.environment())
}

/// Runs `request` on an ort session, as [`Session::run_with`] does. For repeated runs, [`adopt`] is
/// faster.
///
/// # Errors
/// As for [`Session::run_with`].
pub fn run(session: &mut ort::session::Session, mut request: Request<'_>) -> Result<Outputs> {
    let pointer = session.ptr().cast_mut();
    // SAFETY: `session` is valid, and is borrowed exclusively.
    unsafe {
        let signature = &Arc::new(Signature::from_session(pointer)?);
        let keep_alive = &|| session.inner() as KeepAlive;
        let devices = &SessionDevices::default();
        let session = SessionRef { ptr: pointer, devices, keep_alive };
        run::run_request(session, signature, None, &mut request)
    }
}

/// Converts an ort session into a [`Session`]. Its runs are serialized by a lock, as ort requires.
///
/// # Errors
/// `Runtime` if the session's inputs and outputs cannot be read.
pub fn adopt(session: ort::session::Session) -> Result<Session> {
    Session::from_handle(Handle::Adopted(session, Mutex::new(())))
}

/// Wraps a session that was created through the C API in a [`Session`]. The caller retains
/// ownership.
///
/// # Safety
/// `session` must be a valid session of the loaded [`Runtime`]. It must outlive the result and its
/// clones, and any output that was left on a device.
///
/// # Errors
/// As for [`Runtime::get`], and `Runtime` if `session` is null or its signature cannot be read.
pub unsafe fn borrow_session(session: *mut sys::OrtSession) -> Result<Session> {
    Runtime::get()?;
    // SAFETY: the `Owned` is never dropped, so the caller retains ownership of `session`.
    Session::from_handle(Handle::Borrowed(ManuallyDrop::new(unsafe { Owned::new(session)? })))
}

/// An `OrtValue` that borrows a tensor's memory, and cannot outlive the tensor.
///
/// ```compile_fail,E0505
/// let tensor = dlferry::Tensor::from_vec(vec![1.0f32], &[1]).unwrap();
/// let value = dlferry::interop::BorrowedValue::new(&tensor.view()).unwrap();
/// drop(tensor);
/// value.as_ptr();
/// ```
pub struct BorrowedValue<'a>(OwnedValue, PhantomData<TensorView<'a>>);

impl<'a> BorrowedValue<'a> {
    /// Borrows the contiguous, packed `view`, which may have any dtype that ONNX Runtime supports.
    ///
    /// # Errors
    /// As for [`Runtime::get`]; `DType` or `Device` if ONNX Runtime does not support the dtype or
    /// device; and `CopyRequired` if `view` is strided or padded, or has a bool byte above 1.
    #[inline]
    pub fn new(view: &TensorView<'a>) -> Result<Self> {
        Runtime::get()?;
        let copy_reason = get_layout_copy_reason!(view).or_else(|| bools::get_copy_reason(view));
        CopyPolicy::Never.must_copy(copy_reason)?;
        // SAFETY: `'a` ties the value to the memory, and deriving another value requires `unsafe`.
        Ok(Self(unsafe { borrow_as_value!(view)? }, PhantomData))
    }

    /// Returns the pointer for the C API. The caller must not write through it.
    pub fn as_ptr(&self) -> *const sys::OrtValue {
        self.0.ptr()
    }

    /// Returns the pointer, which the caller must release through the C API. The safety
    /// requirements of [`into_ort`](Self::into_ort) apply to each use of the pointer.
    pub fn into_raw(self) -> *mut sys::OrtValue {
        self.0.into_raw().as_ptr()
    }

    /// Converts the value to ort's type, which has no lifetime.
    ///
    /// # Safety
    /// The result must not be written to, or used after `'a`. The same applies to the outputs of a
    /// run that it feeds, since an output may alias it.
    pub unsafe fn into_ort(self) -> DynValue {
        // SAFETY: `self` owns the value, and transfers that ownership.
        unsafe { DynValue::from_ptr(self.0.into_raw(), Some(&Allocator::default())) }
    }
}

impl std::fmt::Debug for BorrowedValue<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("BorrowedValue").field(&self.as_ptr()).finish()
    }
}

/// Converts an ort value into a tensor on the same device, without a copy.
///
/// # Safety
/// `value` must own its memory, and nothing else may use that memory afterwards. An output that
/// aliases a borrowed input does not own its memory: use [`run`] for such a model.
///
/// # Errors
/// `DType` if `value` is not a numeric tensor.
pub unsafe fn into_tensor(value: DynValue) -> Result<Tensor> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { tensor_from_value(value.ptr(), value) }
}

/// Converts a value of the C API as [`into_tensor`] does. `value` is released with the tensor, or
/// immediately if the conversion fails.
///
/// # Safety
/// As for [`into_tensor`], and `value` must be a valid value of the loaded [`Runtime`], whose
/// ownership the caller transfers.
///
/// # Errors
/// As for [`Runtime::get`], `Runtime` if `value` is null, and `DType` if it is not a numeric
/// tensor.
pub unsafe fn raw_into_tensor(value: *mut sys::OrtValue) -> Result<Tensor> {
    Runtime::get()?;
    // SAFETY: the caller upholds this function's contract.
    unsafe { tensor_from_value(value, OwnedValue::new(value)?) }
}

/// # Safety
/// As for [`into_tensor`], and `owner` must keep `value` alive.
unsafe fn tensor_from_value(
    value: *const sys::OrtValue,
    owner: impl Send + 'static,
) -> Result<Tensor> {
    // SAFETY: `value` is valid, and `owner` keeps its memory alive.
    unsafe {
        if get!(HasValue(value))? == 0 {
            bail!(DType, "expected a tensor of numbers, but got an absent optional");
        }
        if get!(IsTensor(value))? == 0 {
            bail!(
                DType,
                "expected a tensor of numbers, but got a sequence, a map or a sparse tensor"
            );
        }
        let raw = RawTensor::from_value(value)?;
        SessionDevices::default().create_owning_tensor(raw, owner, Arc::new(()))
    }
}
