//! Wrappers for ONNX Runtime's C functions that return `Result`s and release objects on drop.
//!
//! The `ort` crate loads the library and owns the environment. Sessions and values use the C API
//! directly, because ort's wrappers have no lifetime for borrowed memory of any dtype, take `&mut
//! self` for a run, and panic on newer types. ort's types are public only in `interop`.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char},
    path::Path,
    ptr::NonNull,
};

use dlferry_bridge::{Error, ErrorKind, Result, error};
pub(crate) use ort::sys;

/// Calls a C function that returns a status. The call is unsafe, and requires a loaded library.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::api::check_status((ort::api().$function)($($argument),*))
    };
}

/// Calls a C function as [`call!`] does, and returns the value of its last, out-pointer argument.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut out = std::mem::MaybeUninit::zeroed();
        $crate::api::call!($function($($argument,)* out.as_mut_ptr())).map(|()| out.assume_init())
    }};
}

/// Calls [`get!`] for an enum, and returns an `i32`, since a newer ONNX Runtime has more variants.
macro_rules! get_code {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut code = 0i32;
        $crate::api::call!($function($($argument,)* (&raw mut code).cast())).map(|()| code)
    }};
}

/// Calls [`get!`] for an object that the caller must release, and wraps the result in [`Owned`].
macro_rules! create {
    ($($call:tt)*) => { $crate::api::get!($($call)*).and_then(|pointer| $crate::api::Owned::new(pointer)) };
}
pub(crate) use {call, create, get, get_code};

/// Converts `status` into a `Result`, and releases `status`.
///
/// # Safety
/// `status` must be null, or a status that the caller owns.
#[inline]
pub(crate) unsafe fn check_status(status: sys::OrtStatusPtr) -> Result<()> {
    type GetCode = unsafe extern "system" fn(*const sys::OrtStatus) -> i32;
    #[cold]
    unsafe fn take_error(status: *mut sys::OrtStatus) -> Error {
        // SAFETY: the message lives until the status is released.
        unsafe {
            let message = read_c_string((ort::api().GetErrorMessage)(status));
            // The code is read as an integer, since a newer ONNX Runtime has more variants.
            let get_code: GetCode = std::mem::transmute(ort::api().GetErrorCode);
            let code = get_code(status);
            (ort::api().ReleaseStatus)(status);
            Error::new(ErrorKind::Runtime, message.trim()).with_runtime_code(code)
        }
    }
    // SAFETY: the caller upholds this function's contract.
    if status.0.is_null() { Ok(()) } else { Err(unsafe { take_error(status.0) }) }
}

/// Copies the C string at `pointer`, replacing invalid UTF-8. Returns an empty string for null.
///
/// # Safety
/// `pointer` must be null or a C string.
pub(crate) unsafe fn read_c_string(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller upholds this function's contract.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// Copies a C string that the [default allocator](get_default_allocator) allocated, and frees it.
///
/// # Safety
/// `pointer` must be null, or a string from that allocator that the caller owns.
pub(crate) unsafe fn take_c_string(pointer: *mut c_char) -> Result<String> {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        let string = read_c_string(pointer);
        call!(AllocatorFree(get_default_allocator()?, pointer.cast()))?;
        Ok(string)
    }
}

pub(crate) fn to_c_string(string: &str) -> Result<CString> {
    CString::new(string)
        .map_err(|_| error!(InvalidArgument, "{string:?} must not contain a NUL character"))
}

/// Key-value pairs, stored as the two parallel arrays of C strings that ONNX Runtime takes.
pub(crate) struct KeyValueArrays {
    keys: Vec<*const c_char>,
    values: Vec<*const c_char>,
    _strings: Vec<(CString, CString)>,
}

impl KeyValueArrays {
    pub fn new<'a>(entries: impl IntoIterator<Item = &'a (String, String)>) -> Result<Self> {
        let strings =
            entries.into_iter().map(|(key, value)| Ok((to_c_string(key)?, to_c_string(value)?)));
        let strings: Vec<_> = strings.collect::<Result<_>>()?;
        let (keys, values) =
            strings.iter().map(|(key, value)| (key.as_ptr(), value.as_ptr())).unzip();
        Ok(Self { keys, values, _strings: strings })
    }

    /// Returns the key array, the value array and their length.
    pub fn as_raw_parts(&self) -> (*const *const c_char, *const *const c_char, usize) {
        (self.keys.as_ptr(), self.values.as_ptr(), self.keys.len())
    }
}

/// Encodes `path` as a NUL-terminated string of the platform's code units.
pub(crate) fn to_os_path(path: &Path) -> Vec<sys::os_char> {
    #[cfg(windows)]
    let units = std::os::windows::ffi::OsStrExt::encode_wide(path.as_os_str());
    #[cfg(not(windows))]
    let units = path.as_os_str().as_encoded_bytes().iter().map(|&byte| byte as sys::os_char);
    units.chain([0]).collect()
}

/// Returns ONNX Runtime's default allocator, which is static and allocates names and small arrays.
pub(crate) fn get_default_allocator() -> Result<*mut sys::OrtAllocator> {
    // SAFETY: the only argument is the out-pointer.
    unsafe { get!(GetAllocatorWithDefaultOptions()) }
}

/// An ONNX Runtime object type that has a release function in the C API.
pub(crate) trait Release {
    /// # Safety
    /// The caller must own the object, and must not use it afterwards.
    unsafe fn release(pointer: *mut Self);
}

macro_rules! impl_release {
    ($($object:ident => $function:ident),* $(,)?) => {$(
        impl Release for sys::$object {
            unsafe fn release(pointer: *mut Self) {
                // SAFETY: the caller owns the object.
                unsafe { (ort::api().$function)(pointer) }
            }
        }
    )*};
}

impl_release! {
    OrtAllocator => ReleaseAllocator,
    OrtCUDAProviderOptionsV2 => ReleaseCUDAProviderOptions,
    OrtCustomOpDomain => ReleaseCustomOpDomain,
    OrtIoBinding => ReleaseIoBinding,
    OrtTensorTypeAndShapeInfo => ReleaseTensorTypeAndShapeInfo,
    OrtMemoryInfo => ReleaseMemoryInfo,
    OrtModelMetadata => ReleaseModelMetadata,
    OrtRunOptions => ReleaseRunOptions,
    OrtSession => ReleaseSession,
    OrtSessionOptions => ReleaseSessionOptions,
    OrtTensorRTProviderOptionsV2 => ReleaseTensorRTProviderOptions,
    OrtTypeInfo => ReleaseTypeInfo,
    OrtValue => ReleaseValue,
}

/// An owning pointer to an ONNX Runtime object, which is released on drop.
pub(crate) struct Owned<T: Release>(NonNull<T>);

// SAFETY: these objects have no thread affinity. Shared objects are only read, except sessions,
// allocators and the terminate flag of run options, which are thread-safe.
unsafe impl<T: Release> Send for Owned<T> {}
// SAFETY: see `Send` above.
unsafe impl<T: Release> Sync for Owned<T> {}

impl<T: Release> Owned<T> {
    /// # Safety
    /// `pointer` must be null, or an object whose ownership the caller transfers.
    #[inline]
    pub unsafe fn new(pointer: *mut T) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| {
            error!(Runtime, "ONNX Runtime returned a null pointer, expected an object")
        })
    }

    #[inline]
    pub fn ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn into_raw(self) -> NonNull<T> {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl<T: Release> Drop for Owned<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self` owns the object.
        unsafe { T::release(self.ptr()) }
    }
}

pub(crate) type OwnedValue = Owned<sys::OrtValue>;
