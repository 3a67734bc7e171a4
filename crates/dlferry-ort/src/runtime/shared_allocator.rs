//! Registers dlferry's allocator with the environment, unless the program has registered its own.
#![allow(unsafe_code)]

use std::ffi::c_void;

use dlferry_bridge::Result;

use super::library;
use crate::{
    api::{get, get_code, sys},
    device::memory_info,
    runtime::allocator,
};

/// Returns whether dlferry's allocator was registered.
///
/// # Safety
/// `env` must be valid.
pub(super) unsafe fn register_default_allocator(env: *mut sys::OrtEnv) -> Result<bool> {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        if has_foreign_allocator(env)? {
            return Ok(false);
        }
        allocator::register_allocator(env)?;
    }
    Ok(true)
}

/// Returns `true` if the program has registered its own CPU allocator. Otherwise
/// `GetSharedAllocator` returns a non-arena allocator that ONNX Runtime itself implements.
///
/// # Safety
/// `env` must be valid.
unsafe fn has_foreign_allocator(env: *mut sys::OrtEnv) -> Result<bool> {
    // SAFETY: `env` owns the allocator and its memory info.
    unsafe {
        let shared = get!(GetSharedAllocator(env, memory_info::get_host_info()?))?;
        let Some(allocate) = shared.as_ref().and_then(|shared| shared.Alloc) else {
            return Ok(false);
        };
        let kind = get_code!(MemoryInfoGetType(get!(AllocatorGetInfo(shared))?))?;
        let is_arena = kind == sys::OrtAllocatorType::OrtArenaAllocator as i32;
        Ok(is_arena
            || library::find_containing_file(allocate as *const c_void)
                != library::get_loaded_path())
    }
}
