//! Small allocations from the system allocator, with a thread-local free list.
//!
//! One run allocates hundreds of tiny tensors, such as shapes, and malloc's thread cache retains
//! only seven blocks per size class. Each thread therefore caches more blocks of the smallest size.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::RefCell,
    ptr::NonNull,
};

/// Smaller requests are rounded up to this size in bytes.
const MIN_BLOCK_BYTES: usize = 320;
const MAX_FREE_BLOCKS: usize = 256;

thread_local! {
    static FREE_LIST: RefCell<FreeList> = const { RefCell::new(FreeList(Vec::new())) };
}

/// Free blocks of `MIN_BLOCK_BYTES` bytes.
struct FreeList(Vec<NonNull<u8>>);

impl Drop for FreeList {
    fn drop(&mut self) {
        for start in self.0.drain(..) {
            // SAFETY: each block was allocated by `System` with this layout.
            unsafe { System.dealloc(start.as_ptr(), Layout::new::<[u8; MIN_BLOCK_BYTES]>()) }
        }
    }
}

/// An unaligned heap allocation. The caller aligns a pointer within the block, because `malloc` is
/// several times faster than `posix_memalign`.
pub(super) struct HeapBlock {
    start: NonNull<u8>,
    layout: Layout,
}

impl HeapBlock {
    #[inline]
    pub fn new(len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len.max(MIN_BLOCK_BYTES), 1).ok()?;
        if len <= MIN_BLOCK_BYTES
            && let Ok(Some(start)) = FREE_LIST.try_with(|free_list| free_list.borrow_mut().0.pop())
        {
            return Some(Self { start, layout });
        }
        // SAFETY: the size is not zero.
        NonNull::new(unsafe { System.alloc(layout) }).map(|start| Self { start, layout })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for HeapBlock {
    #[inline]
    fn drop(&mut self) {
        if self.layout.size() == MIN_BLOCK_BYTES && push_free_block(self.start) {
            return;
        }
        // SAFETY: the block came from the system's allocator with this layout.
        unsafe { System.dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// Pushes the block at `start` onto this thread's free list. Returns `false` if the list is full,
/// or was destroyed because the thread is exiting.
#[inline]
fn push_free_block(start: NonNull<u8>) -> bool {
    let is_pushed = FREE_LIST.try_with(|free_list| {
        let blocks = &mut free_list.borrow_mut().0;
        let has_capacity = blocks.len() < MAX_FREE_BLOCKS;
        if has_capacity {
            blocks.push(start);
        }
        has_capacity
    });
    is_pushed.unwrap_or(false)
}
