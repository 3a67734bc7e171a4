//! The functions of the CUDA driver that dlferry calls, resolved at run time.
//!
//! The driver is one library for the whole process, whereas each framework may link its own CUDA
//! runtime. The `cudarc` crate is not used because it selects a CUDA version by a Cargo feature,
//! which would override the choice of any other crate in the user's build.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
};

use libloading::Library;

use crate::{Error, ErrorKind, Result, error};

pub(super) const LIBRARY_NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

const ERROR_OUT_OF_MEMORY: c_int = 2;

/// An opaque pointer: a context, stream, event, module or function.
pub(super) type Handle = usize;
/// A host or device address in CUDA's unified address space.
pub(super) type Address = u64;

/// Defines [`Driver`], with one method for each function that converts its status to a `Result`.
macro_rules! driver_functions {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        #[expect(non_snake_case, reason = "these are the driver's symbol names")]
        pub(super) struct Driver {
            $($name: unsafe extern "system" fn($($kind),*) -> c_int,)*
            get_error_string: unsafe extern "system" fn(c_int, *mut *const c_char) -> c_int,
            _library: Library,
        }

        #[expect(non_snake_case, clippy::too_many_arguments, reason = "these mirror the C API")]
        impl Driver {
            pub fn from_library(library: Library) -> Result<Self> {
                let make_error =
                    |cause| error!(Device, "{LIBRARY_NAME}: missing symbol: {cause}");
                // SAFETY: these are the functions' types since CUDA 11, and the library is kept.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(make_error)?,)*
                        get_error_string: *library.get("cuGetErrorString").map_err(make_error)?,
                        _library: library,
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $kind),*) -> Result<()> {
                // SAFETY: the caller meets the contract of the driver function of this name.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    status => Err(self.make_error(stringify!($name), status)),
                }
            })*
        }
    };
}

driver_functions! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, is_active: *mut c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxSynchronize();
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventDestroy_v2(event: Handle);
    cuMemAlloc_v2(address: *mut Address, nbytes: usize);
    cuMemAllocManaged(address: *mut Address, nbytes: usize, flags: c_uint);
    cuMemFree_v2(address: Address);
    cuMemHostAlloc(pointer: *mut *mut u8, nbytes: usize, flags: c_uint);
    cuMemcpyAsync(target: Address, source: Address, nbytes: usize, stream: Handle);
    cuPointerGetAttribute(value: *mut c_void, attribute: c_int, address: Address);
    cuModuleLoadData(module: *mut Handle, image: *const c_char);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(
        function: Handle,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint,
        stream: Handle,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );
}

impl Driver {
    #[cold]
    fn make_error(&self, function: &str, status: c_int) -> Error {
        let mut description = ptr::null();
        // SAFETY: the driver returns null or a static C string.
        let description = unsafe {
            (self.get_error_string)(status, &mut description);
            if description.is_null() { c"unknown" } else { CStr::from_ptr(description) }
        };
        let kind =
            if status == ERROR_OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        let description = description.to_string_lossy();
        Error::new(kind, format!("{function} failed with error {status}: {description}"))
    }
}

/// Calls a function that returns its result through an out-pointer.
pub(super) fn get_output<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut output = T::default();
    call(&mut output).map(|()| output)
}

/// Returns the shared library with the file name `name`, if the process has already loaded it.
#[cfg(unix)]
pub fn find_loaded_library(name: &str) -> Option<Library> {
    use libloading::os::unix;
    // SAFETY: `RTLD_NOLOAD` loads no library, so no initialization code runs.
    unsafe { unix::Library::open(Some(name), libc::RTLD_NOLOAD | unix::RTLD_LAZY) }
        .ok()
        .map(Library::from)
}

/// Returns the shared library with the file name `name`, if the process has already loaded it.
#[cfg(windows)]
pub fn find_loaded_library(name: &str) -> Option<Library> {
    libloading::os::windows::Library::open_already_loaded(name).ok().map(Library::from)
}
