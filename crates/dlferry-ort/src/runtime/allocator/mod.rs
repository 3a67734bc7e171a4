//! The CPU allocator that sessions use instead of ONNX Runtime's arena.
//!
//! Without an arena, each large tensor faults in new pages, which can take eight times as long as
//! the run. With the arena, one small output keeps the whole arena allocated. This allocator takes
//! large blocks from the bridge's memory pool, which frees each block independently, and small
//! blocks from the system allocator.
#![allow(unsafe_code)]

mod heap;
mod trimming;

use std::{ffi::c_void, mem, ptr};

use dlferry_bridge::{Result, internal::Block};
use heap::HeapBlock;
use once_cell::race::OnceBox;
pub(crate) use trimming::TrimGuard;

use crate::{
    api::{call, get_default_allocator, sys},
    device::memory_info,
};

/// The alignment in bytes that ONNX Runtime's kernels require.
const ALIGNMENT: usize = 64;
/// The trailing padding for kernels that read past the end of a tensor. ONNX Runtime's allocator
/// also adds padding.
const OVERRUN_BYTES: usize = 64;

/// The owner of an allocation, stored immediately before the pointer that is returned.
#[expect(dead_code, reason = "a block is held only to be dropped")]
enum Header {
    Heap(HeapBlock),
    Pooled(Block),
}

/// The function table that ONNX Runtime calls, and its memory info. `table` is the first field, so
/// a pointer to `table` is also a pointer to the `Allocator`.
#[repr(C)]
struct Allocator {
    table: sys::OrtAllocator,
    memory: *const sys::OrtMemoryInfo,
}

type Allocate = unsafe extern "system-unwind" fn(*mut sys::OrtAllocator, usize) -> *mut c_void;

// SAFETY: the table and the memory info are never modified or released.
unsafe impl Send for Allocator {}
// SAFETY: see `Send` above.
unsafe impl Sync for Allocator {}

/// Returns the allocator. It is static, since a tensor may outlive every session.
#[inline]
pub(crate) fn get_allocator() -> Result<*mut sys::OrtAllocator> {
    static ALLOCATOR: OnceBox<Allocator> = OnceBox::new();
    let allocator = ALLOCATOR.get_or_try_init(|| {
        // SAFETY: the function types differ only in a `const` and in whether they may unwind.
        #[allow(clippy::missing_transmute_annotations, reason = "the fields determine the types")]
        let table = unsafe {
            sys::OrtAllocator {
                Alloc: Some(mem::transmute(allocate_memory as Allocate)),
                Reserve: Some(mem::transmute(allocate_memory as Allocate)),
                Free: Some(free_memory),
                Info: Some(get_memory_info),
                ..sys::OrtAllocator::default()
            }
        };
        memory_info::get_host_info().map(|memory| Box::new(Allocator { table, memory }))
    })?;
    // ONNX Runtime only reads the table.
    Ok(ptr::from_ref(allocator).cast_mut().cast())
}

/// Registers the allocator as the shared CPU allocator of `env`, replacing any other.
///
/// # Safety
/// `env` must be valid.
pub(crate) unsafe fn register_allocator(env: *mut sys::OrtEnv) -> Result<()> {
    // SAFETY: both arguments are valid.
    unsafe { call!(RegisterAllocator(env, get_allocator()?)) }
}

unsafe extern "system" fn get_memory_info(
    table: *const sys::OrtAllocator,
) -> *const sys::OrtMemoryInfo {
    // SAFETY: `table` is the registered table, which is the first field of an `Allocator`.
    unsafe { (*table.cast::<Allocator>()).memory }
}

unsafe extern "system-unwind" fn allocate_memory(
    _: *mut sys::OrtAllocator,
    len: usize,
) -> *mut c_void {
    if len == 0 {
        return ptr::null_mut();
    }
    match allocate_block(len) {
        Some(data) => data.cast(),
        // SAFETY: ONNX Runtime is the caller, and catches its own exceptions.
        None => unsafe { throw_bad_alloc() },
    }
}

fn allocate_block(len: usize) -> Option<*mut u8> {
    let padded_len = len.checked_add(size_of::<Header>() + ALIGNMENT + OVERRUN_BYTES)?;
    let (base, header) = match Block::new(padded_len) {
        Some(block) => {
            if block.is_fresh() {
                trimming::record_new_mapping(padded_len);
            }
            (block.as_ptr(), Header::Pooled(block))
        }
        None => {
            let block = HeapBlock::new(padded_len)?;
            (block.as_ptr(), Header::Heap(block))
        }
    };
    let data = base.map_addr(|base| (base + size_of::<Header>()).next_multiple_of(ALIGNMENT));
    // SAFETY: `padded_len` includes the header, and `ALIGNMENT` is a multiple of its alignment.
    unsafe { data.cast::<Header>().sub(1).write(header) };
    Some(data)
}

/// Throws `std::bad_alloc`, which ONNX Runtime expects instead of a null pointer. Rust cannot throw
/// a C++ exception, so this function requests `isize::MAX` bytes from the default allocator.
///
/// # Safety
/// The exception unwinds to ONNX Runtime, so the caller must have been called by ONNX Runtime, and
/// must have nothing to drop.
#[cold]
unsafe fn throw_bad_alloc() -> *mut c_void {
    let Ok(default) = get_default_allocator() else { return ptr::null_mut() };
    // SAFETY: the default allocator is static, and its `Alloc` function may unwind.
    unsafe {
        #[allow(clippy::missing_transmute_annotations, reason = "the field determines the type")]
        let allocate_memory: Option<Allocate> = mem::transmute((*default).Alloc);
        let Some(allocate_memory) = allocate_memory else { return ptr::null_mut() };
        allocate_memory(default, isize::MAX as usize)
    }
}

unsafe extern "system" fn free_memory(_: *mut sys::OrtAllocator, data: *mut c_void) {
    if data.is_null() {
        return;
    }
    // SAFETY: the pointer came from `allocate_block`, and this is its last use.
    drop(unsafe { data.cast::<Header>().sub(1).read() });
}
