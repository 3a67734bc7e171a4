//! Releases the pages of a mapped file that are not in use.
//!
//! References are counted per block of 2 MiB, the most that the kernel maps around one page fault.
//! The pages of an unreferenced block are released, and the next access reads them from the file.

use std::ops::Range;

use dlferry_bridge::internal::ForkSafeMutex;
use memmap2::MmapMut;

const BLOCK_LEN: usize = 2 << 20;
/// The number of unreferenced blocks that stay resident, which avoids a system call per small
/// tensor.
const MAX_IDLE_BLOCKS: usize = 2;
const SMALL_TENSOR_LEN: usize = 64 << 10;

/// The reference counts of one mapping. All ranges are offsets into that mapping.
pub(super) struct PageRefCounts {
    /// The offset of the mapping's start within its first block.
    offset_in_block: usize,
    state: ForkSafeMutex<State>,
}

struct State {
    /// The number of references to each block.
    counts: Vec<u32>,
    /// The unreferenced blocks that are still resident.
    idle: Vec<usize>,
}

impl PageRefCounts {
    pub fn new(map: &MmapMut) -> Self {
        let offset_in_block = map.as_ptr().addr() % BLOCK_LEN;
        let counts = vec![0; (offset_in_block + map.len()).div_ceil(BLOCK_LEN)];
        Self { offset_in_block, state: ForkSafeMutex::new(State { counts, idle: Vec::new() }) }
    }

    pub fn acquire_range(&self, range: &Range<usize>) {
        let mut state = self.state.lock();
        let blocks = self.get_blocks(range);
        state.idle.retain(|block| !blocks.contains(block));
        state.counts[blocks].iter_mut().for_each(|count| *count += 1);
    }

    /// Drops a reference to `range`, and releases the pages of unreferenced blocks.
    ///
    /// # Safety
    ///
    /// `map` must be the mapping that was passed to [`new`](Self::new). Each call must match one
    /// [`acquire_range`](Self::acquire_range) of the same `range`, whose bytes are no longer in
    /// use.
    #[allow(unsafe_code)]
    pub unsafe fn release_range(&self, range: &Range<usize>, map: &MmapMut) {
        let mut state = self.state.lock();
        for block in self.get_blocks(range) {
            state.counts[block] -= 1;
            if state.counts[block] == 0 {
                state.idle.push(block);
            }
        }
        // A file that was read to its end keeps no idle blocks. Otherwise many small files would
        // add up to a lot of resident memory.
        let expects_more_reads = range.len() < SMALL_TENSOR_LEN && range.end < map.len();
        if expects_more_reads && state.idle.len() <= MAX_IDLE_BLOCKS {
            return;
        }
        for run in state.idle.chunk_by(|block, next| block + 1 == *next) {
            let start = (run[0] * BLOCK_LEN).saturating_sub(self.offset_in_block);
            let end = ((run[0] + run.len()) * BLOCK_LEN - self.offset_in_block).min(map.len());
            // SAFETY: idle blocks have no references, and none can be acquired while the lock is
            // held.
            unsafe { discard_pages(map, start..end) };
        }
        state.idle.clear();
    }

    fn get_blocks(&self, range: &Range<usize>) -> Range<usize> {
        let start = self.offset_in_block + range.start;
        let end = self.offset_in_block + range.end;
        start / BLOCK_LEN..end.div_ceil(BLOCK_LEN)
    }
}

/// Discards the resident pages of `range`, including any writes to them.
///
/// # Safety
///
/// The pages must be unreferenced during the call, unless nothing ever writes to them.
#[cfg(unix)]
#[allow(unsafe_code)]
pub(super) unsafe fn discard_pages(map: &MmapMut, range: Range<usize>) {
    let advice = memmap2::UncheckedAdvice::DontNeed;
    // SAFETY: Rust never writes to the mapping, so the next access reads the same bytes from the
    // file. Foreign code writes only while it holds a reference, which the caller excludes.
    let _ = unsafe { map.unchecked_advise_range(advice, range.start, range.len()) };
}

#[cfg(not(unix))]
#[allow(unsafe_code)]
pub(super) unsafe fn discard_pages(_: &MmapMut, _: Range<usize>) {}
