//! Anonymous page mappings. Only Unix can unmap part of a mapping, so on other systems these
//! functions return `None` and the global allocator serves every request.
#![allow(unsafe_code)]

use std::ops::Range;

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Advises Linux to back the range with huge pages. Faulting in small pages would cost several
/// times the copy that fills them.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn enable_huge_pages(start: *mut u8, len: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: `MADV_HUGEPAGE` does not modify memory contents, for any range.
    unsafe {
        libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE)
    };
}

/// Returns the page size in bytes.
#[cfg(unix)]
#[inline]
pub(super) fn get_page_size() -> Option<usize> {
    // SAFETY: the call has no precondition.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()
}

/// Maps `len` bytes rounded up to whole huge pages, and exposes their provenance.
#[cfg(unix)]
pub(super) fn map_pages(len: usize) -> Option<Range<usize>> {
    let len = len.checked_next_multiple_of(HUGE_PAGE)?;
    let padded_len = len.checked_add(HUGE_PAGE)?;
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: with a null address, the kernel selects an unused range.
    let mapping = unsafe { libc::mmap(std::ptr::null_mut(), padded_len, protection, flags, -1, 0) };
    if mapping == libc::MAP_FAILED {
        return None;
    }
    let mapping_start = mapping.expose_provenance();
    // Linux maps downwards, so keep the highest aligned part, which may adjoin the previous
    // mapping.
    let end = (mapping_start + padded_len) / HUGE_PAGE * HUGE_PAGE;
    let start = end - len;
    for padding in [mapping_start..start, end..mapping_start + padded_len] {
        if !padding.is_empty() {
            // SAFETY: `padding` is part of the new mapping, and nothing references it.
            unsafe { unmap_pages(&padding) };
        }
    }
    enable_huge_pages(mapping.with_addr(start).cast(), len);
    Some(start..end)
}

/// Unmaps `range`, and returns `true` on success. It fails if the process has too many mappings.
///
/// # Safety
/// `range` must consist of whole pages from [`map_pages`] that are no longer in use.
#[cfg(unix)]
pub(super) unsafe fn unmap_pages(range: &Range<usize>) -> bool {
    // SAFETY: the caller upholds this function's contract.
    unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(range.start), range.len()) == 0 }
}

#[cfg(not(unix))]
pub(super) fn get_page_size() -> Option<usize> {
    None
}

#[cfg(not(unix))]
pub(super) fn map_pages(_: usize) -> Option<Range<usize>> {
    None
}

#[cfg(not(unix))]
pub(super) unsafe fn unmap_pages(_: &Range<usize>) -> bool {
    false
}
