//! Allocates consecutive blocks contiguously on huge pages.
//!
//! Most weights are smaller than a few huge pages, so with a mapping each they would be mostly on
//! small pages, whose faults take longer than the read that fills them. Each thread instead takes
//! blocks from the start of one mapping. A block is unmapped on drop and never reused, so it keeps
//! no other memory alive, and a thread retains less than one huge page.
#![allow(unsafe_code)]

use std::{cell::RefCell, ops::Range, ptr};

use super::pages;

/// As with malloc, a smaller block would waste part of a page and could exhaust the mapping count.
const MIN_BLOCK_BYTES: usize = 128 << 10;
/// The minimum length of a mapping. It uses no physical memory until it is accessed.
const MAPPING_BYTES: usize = 64 << 20;

thread_local! {
    static UNUSED: RefCell<ArenaBlock> = const { RefCell::new(ArenaBlock(0..0)) };
}

/// Whole pages that are initially zero.
pub(super) struct ArenaBlock(Range<usize>);

impl ArenaBlock {
    /// Allocates at least `len` bytes. Returns `None` if `len` is small, the system is not Linux,
    /// or mapping fails.
    pub fn new(len: usize) -> Option<Self> {
        if len < MIN_BLOCK_BYTES || !cfg!(target_os = "linux") {
            return None;
        }
        let len = len.checked_next_multiple_of(pages::get_page_size()?)?;
        let take_block = |unused: &RefCell<Self>| {
            let mut unused = unused.borrow_mut();
            if unused.0.len() < len {
                *unused = Self(pages::map_pages(len.max(MAPPING_BYTES))?);
            }
            let start = unused.0.start;
            unused.0.start += len;
            Some(Self(start..start + len))
        };
        UNUSED.try_with(take_block).ok()?
    }

    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.start)
    }
}

impl Drop for ArenaBlock {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the block is the only owner of these pages, which `map_pages` returned.
            unsafe { pages::unmap_pages(&self.0) };
        }
    }
}
