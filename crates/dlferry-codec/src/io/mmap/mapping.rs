//! A memory-mapped range of a file.

use std::{
    fs::File,
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use memmap2::{MmapMut, MmapOptions};

use super::ref_counts::{PageRefCounts, discard_pages};

/// Linux limits a process to 65,530 mappings, and the allocator aborts when none remain. Files
/// therefore use at most half of them, and further files are read into memory.
const MAX_MAPPINGS: usize = 32_768;
/// Small files have a lower limit, since they are cheap to read. The rest is reserved for large
/// files.
const MAX_MAPPINGS_FOR_SMALL_FILES: usize = 4096;
pub(crate) const SMALL_FILE_LEN: usize = 64 << 10;

static LIVE_MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// A file mapping without a descriptor. It is copy-on-write, since PyTorch ignores the read-only
/// flag.
pub(crate) struct Mapping {
    map: MmapMut,
    ref_counts: PageRefCounts,
}

impl Mapping {
    /// Maps `len` bytes of `file`, starting at `offset`.
    #[allow(unsafe_code)]
    pub fn new(file: &File, offset: u64, len: usize) -> io::Result<Arc<Self>> {
        let limit = if len < SMALL_FILE_LEN { MAX_MAPPINGS_FOR_SMALL_FILES } else { MAX_MAPPINGS };
        if LIVE_MAPPINGS.load(Ordering::Relaxed) >= limit {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        // SAFETY: this is sound unless the file is modified in place while the mapping is being
        // accessed. The crate's docs list the accesses for which callers must rule that out.
        let map =
            unsafe { MmapOptions::new().offset(offset).len(len).no_reserve_swap().map_copy(file) }?;
        LIVE_MAPPINGS.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Self { ref_counts: PageRefCounts::new(&map), map }))
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.map
    }

    /// Returns the bytes of `range`, whose pages are released after the last clone is dropped.
    pub fn map_range(self: &Arc<Self>, range: Range<usize>) -> Bytes {
        self.ref_counts.acquire_range(&range);
        Bytes::from_owner(PageGuard { mapping: self.clone(), range })
    }

    /// Releases the resident pages of `range`. The next access maps them again.
    ///
    /// # Safety
    /// Nothing may ever write to the mapping.
    #[allow(unsafe_code)]
    pub unsafe fn release_pages(&self, range: Range<usize>) {
        // SAFETY: the caller guarantees that nothing writes to the mapping.
        unsafe { discard_pages(&self.map, range) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        LIVE_MAPPINGS.fetch_sub(1, Ordering::Relaxed);
    }
}

struct PageGuard {
    mapping: Arc<Mapping>,
    range: Range<usize>,
}

impl AsRef<[u8]> for PageGuard {
    fn as_ref(&self) -> &[u8] {
        &self.mapping.map[self.range.clone()]
    }
}

impl Drop for PageGuard {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: `Mapping::map_range` acquired this range of this mapping, and the bytes were
        // borrowed only through `self`.
        unsafe { self.mapping.ref_counts.release_range(&self.range, &self.mapping.map) };
    }
}
