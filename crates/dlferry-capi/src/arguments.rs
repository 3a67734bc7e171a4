//! Converts C arguments to Rust values, and Rust results to C values.
//!
//! # Safety
//!
//! Each pointer argument must be null or valid for `'a`. Unless a function documents otherwise, a
//! null pointer is an `InvalidArgument` error whose message contains the argument's `name`.

use std::{
    ffi::{CStr, CString, c_char},
    fmt::Display,
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    slice,
};

use dlferry::{
    CopyPolicy, ReadOptions, Result, Tensor, bail, dlpack::DLManagedTensorVersioned, error,
};

use crate::status::{DlferryStatus, catch_errors, to_c_message};

/// Controls whether a call may copy tensor elements. One of the DLFERRY_COPY_ constants.
pub type DlferryCopyPolicy = u32;
/// Share memory if possible, and copy otherwise. A file is read into memory that the tensor owns.
pub const DLFERRY_COPY_IF_NEEDED: DlferryCopyPolicy = 0;
/// Share the memory or map the file, or fail with DLFERRY_COPY_REQUIRED and the reason.
pub const DLFERRY_COPY_NEVER: DlferryCopyPolicy = 1;
/// Always copy, so that the result shares no memory with its source.
pub const DLFERRY_COPY_ALWAYS: DlferryCopyPolicy = 2;

pub(crate) fn to_copy_policy(copy: DlferryCopyPolicy) -> Result<CopyPolicy> {
    match copy {
        DLFERRY_COPY_IF_NEEDED => Ok(CopyPolicy::IfNeeded),
        DLFERRY_COPY_NEVER => Ok(CopyPolicy::Never),
        DLFERRY_COPY_ALWAYS => Ok(CopyPolicy::Always),
        _ => bail!(InvalidArgument, "`copy` must be a copy policy (0, 1 or 2), got {copy}"),
    }
}

pub(crate) fn require_non_null<T>(pointer: *const T, name: impl Display) -> Result<()> {
    if pointer.is_null() {
        bail!(InvalidArgument, "`{name}` must not be NULL");
    }
    Ok(())
}

pub(crate) unsafe fn deref_pointer<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    require_non_null(pointer, name)?;
    // SAFETY: the caller upholds the module's pointer contract.
    Ok(unsafe { &*pointer })
}

pub(crate) unsafe fn deref_pointer_mut<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    require_non_null(pointer, name)?;
    // SAFETY: the caller upholds the module's pointer contract.
    Ok(unsafe { &mut *pointer })
}

/// Dereferences a function's `out` parameter, whose target may be uninitialized.
pub(crate) unsafe fn deref_out_pointer<'a, T>(pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller upholds the module's pointer contract.
    unsafe { deref_pointer_mut(pointer.cast(), "out") }
}

/// Applies the builder method `update` to the options in `handle`, unless `update` fails.
pub(crate) unsafe fn update_options<T: Clone>(
    handle: *mut impl AsMut<T>,
    update: impl FnOnce(T) -> Result<T>,
) -> DlferryStatus {
    catch_errors(|| {
        // SAFETY: the caller upholds the module's pointer contract.
        let options = unsafe { deref_pointer_mut(handle, "options")? }.as_mut();
        *options = update(options.clone())?;
        Ok(())
    })
}

/// Borrows a C array as a slice. `pointer` may be null if `len` is 0.
pub(crate) unsafe fn read_slice<'a, T>(
    pointer: *const T,
    len: usize,
    name: impl Display,
) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    require_non_null(pointer, name)?;
    // SAFETY: the caller upholds the module's pointer contract.
    Ok(unsafe { slice::from_raw_parts(pointer, len) })
}

unsafe fn read_c_str<'a>(pointer: *const c_char, name: impl Display) -> Result<&'a CStr> {
    require_non_null(pointer, name)?;
    // SAFETY: the caller upholds the module's pointer contract.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

pub(crate) unsafe fn read_str<'a>(pointer: *const c_char, name: impl Display) -> Result<&'a str> {
    // SAFETY: the caller upholds the module's pointer contract.
    let string = unsafe { read_c_str(pointer, &name) }?;
    string.to_str().map_err(|_| error!(InvalidArgument, "`{name}` must be UTF-8, got {string:?}"))
}

/// Borrows a UTF-8 string, or returns `None` if `pointer` is null.
pub(crate) unsafe fn read_optional_str<'a>(
    pointer: *const c_char,
    name: &str,
) -> Result<Option<&'a str>> {
    // SAFETY: the caller upholds the module's pointer contract.
    (!pointer.is_null()).then(|| unsafe { read_str(pointer, name) }).transpose()
}

/// Borrows an array of `count` UTF-8 strings.
pub(crate) unsafe fn read_str_array<'a>(
    pointer: *const *const c_char,
    count: usize,
    name: impl Display,
) -> Result<Vec<&'a str>> {
    // SAFETY: the caller upholds the module's pointer contract.
    unsafe {
        let strings = read_slice(pointer, count, &name)?.iter().enumerate();
        strings.map(|(index, &string)| read_str(string, format_args!("{name}[{index}]"))).collect()
    }
}

/// Borrows two arrays of `count` strings as key-value pairs.
pub(crate) unsafe fn read_key_values<'a>(
    keys: *const *const c_char,
    values: *const *const c_char,
    count: usize,
) -> Result<Vec<(&'a str, &'a str)>> {
    // SAFETY: the caller upholds the module's pointer contract.
    unsafe {
        let keys = read_str_array(keys, count, "keys")?;
        Ok(keys.into_iter().zip(read_str_array(values, count, "values")?).collect())
    }
}

/// Borrows a path, which may contain any bytes on Unix and must be UTF-8 on other platforms.
pub(crate) unsafe fn read_path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    #[cfg(unix)]
    // SAFETY: the caller upholds the module's pointer contract.
    let path: &std::ffi::OsStr =
        std::os::unix::ffi::OsStrExt::from_bytes(unsafe { read_c_str(pointer, name) }?.to_bytes());
    #[cfg(not(unix))]
    // SAFETY: the caller upholds the module's pointer contract.
    let path = unsafe { read_str(pointer, name) }?;
    Ok(Path::new(path))
}

/// Returns options that resolve external data against `base_dir`, which may be null.
pub(crate) unsafe fn make_read_options(base_dir: *const c_char) -> Result<ReadOptions> {
    if base_dir.is_null() {
        return Ok(ReadOptions::new());
    }
    // SAFETY: the caller upholds the module's pointer contract.
    Ok(ReadOptions::new().base_dir(unsafe { read_path(base_dir, "base_dir")? }))
}

/// Imports the caller's tensor without taking ownership, so its deleter is never called. The result
/// must not outlive the caller's memory.
pub(crate) unsafe fn borrow_tensor(
    pointer: *const DLManagedTensorVersioned,
    copy: CopyPolicy,
) -> Result<Tensor> {
    unsafe extern "C" fn free_descriptor(descriptor: *mut DLManagedTensorVersioned) {
        // SAFETY: this deleter is set only on the boxed descriptor below.
        drop(unsafe { Box::from_raw(descriptor) });
    }
    // SAFETY: every DLPack version starts with its major number, and version 1 has this layout.
    unsafe {
        let major = *deref_pointer(pointer.cast::<u32>(), "tensor")?;
        if major != 1 {
            bail!(Dlpack, "`tensor` must have DLPack major version 1, got version {major}");
        }
        let descriptor =
            DLManagedTensorVersioned { deleter: Some(free_descriptor), ..pointer.read() };
        Tensor::from_dlpack_raw(into_handle(descriptor), copy)
    }
}

/// Transfers ownership of `tensor` to the caller, without a copy.
pub(crate) fn export_tensor(tensor: Tensor) -> Result<*mut DLManagedTensorVersioned> {
    Ok(tensor.into_dlpack(CopyPolicy::Never)?.into_raw())
}

pub(crate) fn to_c_string(name: &str) -> Result<CString> {
    CString::new(name).map_err(|_| {
        error!(Name, "name {name:?} contains a NUL character, which a C string cannot represent")
    })
}

pub(crate) fn to_c_strings(names: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<CString>> {
    names.into_iter().map(|name| to_c_string(name.as_ref())).collect()
}

/// Converts human-readable messages to C strings, escaping each NUL.
pub(crate) fn to_c_messages(messages: impl IntoIterator<Item: Display>) -> Vec<CString> {
    messages.into_iter().map(to_c_message).collect()
}

/// Returns a pointer to `strings[index]`, or null if `index` is out of range.
pub(crate) fn get_string_ptr(strings: &[CString], index: usize) -> *const c_char {
    strings.get(index).map_or(std::ptr::null(), |string| string.as_ptr())
}

/// Returns the address of `slice`, or null if it is empty. An empty Rust slice has a dangling
/// address, on which the Go runtime aborts.
pub(crate) fn as_ptr_or_null<T>(slice: &[T]) -> *const T {
    if slice.is_empty() { std::ptr::null() } else { slice.as_ptr() }
}

/// Moves `value` to the heap. The caller owns the handle until it is passed to [`free_handle`].
pub(crate) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Frees a `handle` that [`into_handle`] returned. `handle` may be null.
pub(crate) unsafe fn free_handle<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the caller upholds the module's pointer contract.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(handle) })));
    }
}
