//! Tensor memory whose allocation returns an error on failure instead of aborting the process.
//!
//! Large allocations use huge pages on Linux. Large uninitialized ones come from the pool while a
//! session or fold exists, a checkpoint's tensors from the arena, and all others from the global
//! allocator.
#![allow(unsafe_code)]

use std::{alloc, mem::MaybeUninit, ptr::NonNull, slice};

use super::{
    arena::ArenaBlock,
    pages::{self, HUGE_PAGE},
    pool::Block,
};
use crate::{Result, error};

/// The cache line size, which is also the alignment that JAX requires to share memory.
const ALIGNMENT: usize = 64;
const MIN_LARGE_BYTES: usize = 2 * HUGE_PAGE;

/// An owned, aligned memory range.
pub(crate) struct Allocation {
    start: *mut u8,
    len: usize,
    source: Source,
}

enum Source {
    /// The pointer that the global allocator returned, and its layout.
    Heap(NonNull<u8>, alloc::Layout),
    Pool(#[expect(dead_code, reason = "the block is stored only to be dropped")] Block),
    Arena(#[expect(dead_code, reason = "the block is stored only to be dropped")] ArenaBlock),
}

// SAFETY: the memory contains plain bytes and has a single owner.
unsafe impl Send for Allocation {}
// SAFETY: `&self` exposes only a raw pointer.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn new_uninit(len: usize) -> Result<Self> {
        if len >= MIN_LARGE_BYTES
            && let Some(block) = Block::new(len)
        {
            return Ok(Self { start: block.as_ptr(), len, source: Source::Pool(block) });
        }
        Self::allocate_on_heap(len, alloc::alloc)
    }

    /// Allocates zeroed memory. The pool is bypassed, since new pages are zero without a write.
    pub fn new_zeroed(len: usize) -> Result<Self> {
        Self::allocate_on_heap(len, alloc::alloc_zeroed)
    }

    /// Allocates zeroed memory that shares huge pages with this thread's previous allocation.
    pub fn new_zeroed_in_arena(len: usize) -> Result<Self> {
        match ArenaBlock::new(len) {
            Some(block) => Ok(Self { start: block.as_ptr(), len, source: Source::Arena(block) }),
            None => Self::new_zeroed(len),
        }
    }

    fn allocate_on_heap(len: usize, allocate: unsafe fn(alloc::Layout) -> *mut u8) -> Result<Self> {
        let make_error =
            || error!(OutOfMemory, "could not allocate {len} bytes: out of host memory");
        let alignment = if len >= MIN_LARGE_BYTES { HUGE_PAGE } else { ALIGNMENT };
        // Align the pointer manually: for a large alignment, the allocator would zero the memory by
        // writing to every page.
        let layout = alloc::Layout::from_size_align(len.saturating_add(alignment), 1)
            .map_err(|_| make_error())?;
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { allocate(layout) }).ok_or_else(make_error)?;
        let padding = base.addr().get().wrapping_neg() % alignment;
        let start = base.as_ptr().wrapping_add(padding);
        if len >= MIN_LARGE_BYTES {
            pages::enable_huge_pages(start, len);
        }
        Ok(Self { start, len, source: Source::Heap(base, layout) })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub fn as_uninit(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: `start` points to `len` bytes, and `&mut self` guarantees exclusive access.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Source::Heap(base, layout) = self.source {
            // SAFETY: the memory came from the global allocator with this layout.
            unsafe { alloc::dealloc(base.as_ptr(), layout) }
        }
    }
}

/// Allocates an empty `Vec` with capacity for exactly `len` elements.
pub(crate) fn allocate_vec<T>(len: usize) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements.try_reserve_exact(len).map_err(|_| {
        error!(
            OutOfMemory,
            "could not allocate {} bytes: out of host memory",
            len.saturating_mul(size_of::<T>())
        )
    })?;
    Ok(elements)
}
