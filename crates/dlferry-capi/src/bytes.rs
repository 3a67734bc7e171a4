//! Byte buffers that pass between the caller and the library, with their release callback.

use std::{ffi::c_void, mem, ptr, slice};

use crate::arguments::{free_handle, into_handle};

/// A byte buffer with a callback that frees it.
#[repr(C)]
pub struct DlferryBytes {
    /// Pointer to the first byte.
    pub data: *const u8,
    /// Number of bytes.
    pub len: usize,
    /// The argument that is passed to `release`.
    pub context: *mut c_void,
    /// Frees the buffer. Called once, on any thread. NULL means that the buffer is borrowed.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

impl From<Vec<u8>> for DlferryBytes {
    fn from(bytes: Vec<u8>) -> Self {
        unsafe extern "C" fn free_buffer(context: *mut c_void) {
            // SAFETY: `context` is the `Vec<u8>` handle that is created below.
            unsafe { free_handle(context.cast::<Vec<u8>>()) }
        }
        Self {
            data: bytes.as_ptr(),
            len: bytes.len(),
            context: into_handle(bytes).cast(),
            release: Some(free_buffer),
        }
    }
}

impl DlferryBytes {
    /// Converts `string` to bytes, followed by a NUL terminator that `len` does not include.
    pub(crate) fn from_string(string: String) -> Self {
        let len = string.len();
        Self { len, ..Self::from((string + "\0").into_bytes()) }
    }
}

/// Writes `warnings` to `out`, one per line. `out` must be null or valid for writes.
pub(crate) unsafe fn write_warnings(out: *mut DlferryBytes, warnings: &[String]) {
    if !out.is_null() {
        // SAFETY: the caller guarantees that a non-null `out` is valid for writes.
        unsafe { out.write(DlferryBytes::from_string(warnings.join("\n"))) }
    }
}

/// Calls `bytes->release` and resets `bytes` to an empty buffer. `bytes` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_bytes_free(bytes: *mut DlferryBytes) {
    // SAFETY: the caller upholds the crate's pointer contract.
    if let Some(bytes) = unsafe { bytes.as_mut() } {
        let empty =
            DlferryBytes { data: ptr::null(), len: 0, context: ptr::null_mut(), release: None };
        drop(CallerBytes(mem::replace(bytes, empty)));
    }
}

/// A buffer from the caller that is released on drop. The buffer must stay valid until then.
pub(crate) struct CallerBytes(pub DlferryBytes);

impl CallerBytes {
    /// Wraps `bytes` without a release callback. `bytes` must outlive every read of the result.
    pub unsafe fn from_borrowed(bytes: &[u8]) -> Self {
        let (data, len) = (bytes.as_ptr(), bytes.len());
        Self(DlferryBytes { data, len, context: ptr::null_mut(), release: None })
    }
}

// SAFETY: the header requires that `release` can be called on any thread.
unsafe impl Send for CallerBytes {}

impl AsRef<[u8]> for CallerBytes {
    fn as_ref(&self) -> &[u8] {
        if self.0.data.is_null() {
            return &[];
        }
        // SAFETY: the buffer stays valid until `self` is dropped.
        unsafe { slice::from_raw_parts(self.0.data, self.0.len) }
    }
}

impl Drop for CallerBytes {
    fn drop(&mut self) {
        if let Some(release) = self.0.release {
            // SAFETY: `drop` runs once, so this is the only call to `release`.
            unsafe { release(self.0.context) }
        }
    }
}
