//! Large transfers between the host and a device, through a bounded pool of pinned buffers.
//!
//! A transfer is split into chunks, which several threads process. Each thread alternates between
//! two buffers, so that it fills or drains one while the device copies the other.
#![allow(unsafe_code)]

use std::{
    ffi::c_uint,
    iter,
    mem::MaybeUninit,
    ops::Range,
    ptr, slice,
    sync::{
        PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    context::{Cuda, DeviceMemory, StagingBuffer, to_address},
    driver::get_output,
    gather::DeviceSource,
};
use crate::{Device, Result, kernels::parallel};

// `BUFFER_BYTES` and `MAX_UNSTAGED_BYTES` have not been tuned on hardware.
/// The size of a staging buffer. Each thread of a transfer has two buffers.
const BUFFER_BYTES: usize = 1 << 20;
/// The maximum size of a transfer that uses the driver's own staging of pageable memory.
const MAX_UNSTAGED_BYTES: usize = 1 << 20;

const STREAM_NON_BLOCKING: c_uint = 1;

/// The byte ranges of a transfer, from which each thread takes the next unprocessed chunk.
type Chunks<'a> = &'a mut dyn Iterator<Item = Range<usize>>;

impl Cuda {
    /// Allocates `nbytes` on `device`, and uploads the bytes that `read_at(offset, buffer)` writes.
    /// The copy is complete when this returns.
    pub(crate) fn upload_from_reader(
        &'static self,
        device: Device,
        nbytes: usize,
        read_at: &(dyn Fn(usize, &mut [u8]) -> Result<()> + Sync),
    ) -> Result<DeviceMemory> {
        let memory = self.allocate_memory(device, nbytes)?;
        self.run_staged_transfer(device, nbytes, |buffers, chunks| {
            for (buffer, range) in buffers.iter().cycle().zip(chunks) {
                // SAFETY: the buffer's previous copy is complete before it is overwritten, and the
                // range fits in both the buffer and the allocation.
                unsafe {
                    self.driver.cuStreamSynchronize(buffer.stream)?;
                    read_at(range.start, slice::from_raw_parts_mut(buffer.data, range.len()))?;
                    let target = memory.address + range.start as u64;
                    let source = to_address(buffer.data);
                    self.driver.cuMemcpyAsync(target, source, range.len(), buffer.stream)?;
                }
            }
            Ok(())
        })?;
        Ok(memory)
    }

    /// Allocates memory on `device` and copies `bytes` to it. The copy is complete when this
    /// returns.
    pub(crate) fn upload_bytes(
        &'static self,
        device: Device,
        bytes: &[u8],
        is_pinned: bool,
    ) -> Result<DeviceMemory> {
        if !is_pinned && bytes.len() > MAX_UNSTAGED_BYTES {
            return self.upload_from_reader(device, bytes.len(), &|offset, buffer| {
                buffer.copy_from_slice(&bytes[offset..][..buffer.len()]);
                Ok(())
            });
        }
        let memory = self.allocate_memory(device, bytes.len())?;
        let (source, target) = (bytes.as_ptr().cast(), memory.as_ptr().cast());
        // SAFETY: both buffers have `bytes.len()` bytes, and the default stream always exists.
        unsafe { self.copy_bytes(device, source, target, bytes.len(), Self::DEFAULT_STREAM)? };
        Ok(memory)
    }

    /// Fills `target` with the contiguous form of `source`, after the default stream's pending
    /// work.
    ///
    /// # Safety
    /// The source's elements must be valid.
    pub(crate) unsafe fn download_elements(
        &self,
        source: &DeviceSource,
        target: &mut [MaybeUninit<u8>],
    ) -> Result<()> {
        assert_eq!(source.nbytes, target.len());
        if source.is_contiguous() && source.nbytes <= MAX_UNSTAGED_BYTES {
            // SAFETY: the lengths are equal, and the source is not strided.
            return unsafe { self.gather_elements(source, target.as_mut_ptr().cast()) };
        }
        self.wait_for_default_stream(source.device)?;
        let target = target.as_mut_ptr().expose_provenance();
        self.run_staged_transfer(source.device, source.nbytes, |buffers, chunks| {
            let mut pending: Option<(&StagingBuffer, Range<usize>)> = None;
            for buffer in buffers.iter().cycle() {
                let next = chunks.next().map(|range| (buffer, range));
                // SAFETY: each chunk goes to one thread, fits in a buffer, and starts at a multiple
                // of 16. A buffer is read only after its copy is complete.
                unsafe {
                    if let Some((_, range)) = &next {
                        self.enqueue_gather(source, range.clone(), buffer.data, buffer.stream)?;
                    }
                    if let Some((filled, range)) = pending {
                        self.driver.cuStreamSynchronize(filled.stream)?;
                        let target = ptr::with_exposed_provenance_mut(target + range.start);
                        ptr::copy_nonoverlapping(filled.data, target, range.len());
                    }
                }
                pending = next;
                if pending.is_none() {
                    break;
                }
            }
            Ok(())
        })
    }

    /// Runs `work` on each thread of a transfer of `nbytes`, in the context of `device`, and waits
    /// for the copies that it queued. Returns the first error.
    fn run_staged_transfer(
        &self,
        device: Device,
        nbytes: usize,
        work: impl Fn(&[StagingBuffer; 2], Chunks<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        // A transfer both reads and writes each byte.
        let thread_count = parallel::get_thread_count(nbytes.saturating_mul(2));
        let pool = self.with_context(device, || {
            let pool = &self.get_state(device)?.staging_buffers;
            let mut pool = pool.lock().unwrap_or_else(PoisonError::into_inner);
            while pool.len() < thread_count {
                pool.push([self.create_buffer()?, self.create_buffer()?]);
            }
            Ok(pool)
        });
        let next_offset = AtomicUsize::new(0);
        let take_chunk = || {
            let start = next_offset.fetch_add(BUFFER_BYTES, Relaxed);
            (start < nbytes).then(|| start..nbytes.min(start + BUFFER_BYTES))
        };
        parallel::try_for_each(thread_count, pool?.iter_mut().take(thread_count), |buffers| {
            self.with_context(device, || {
                let result = work(buffers, &mut iter::from_fn(take_chunk));
                // SAFETY: the streams are never destroyed.
                let wait = |buffer: &StagingBuffer| unsafe {
                    self.driver.cuStreamSynchronize(buffer.stream)
                };
                result.and(wait(&buffers[0])).and(wait(&buffers[1]))
            })
            // After an error, the other threads stop at their next chunk.
            .inspect_err(|_| next_offset.store(nbytes, Relaxed))
        })
    }

    fn create_buffer(&self) -> Result<StagingBuffer> {
        // SAFETY: the out-pointers are valid, and the allocation has `BUFFER_BYTES`.
        unsafe {
            let stream =
                get_output(|stream| self.driver.cuStreamCreate(stream, STREAM_NON_BLOCKING))?;
            let data: *mut u8 =
                get_output(|data| self.driver.cuMemHostAlloc(data, BUFFER_BYTES, 0))?;
            data.write_bytes(0, BUFFER_BYTES);
            Ok(StagingBuffer { data, stream })
        }
    }
}
