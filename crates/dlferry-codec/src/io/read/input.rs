//! An open input file: positional reads, each followed by a check that the file is unchanged.

use std::{
    fs::{File, Metadata},
    io::{self, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use dlferry_bridge::{
    Error, Result,
    internal::{ForkSafeMutex, get_thread_count, try_for_each},
};

use super::{file_id::FileId, window::read_coalesced};
use crate::io::Mapping;

/// The size of a huge page, so that no two threads of a parallel read wait on the same page fault.
const CHUNK_LEN: usize = 2 << 20;
/// Inputs keep at most this many descriptors open, and at most a quarter of the process's limit.
const MAX_DESCRIPTORS: usize = 4096;
/// Hashing a file of up to this length takes much less time than a tick of the timestamp clock.
const MAX_CHECKSUM_LEN: u64 = 1 << 20;

static OPEN_DESCRIPTORS: AtomicUsize = AtomicUsize::new(0);
static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(1);

/// The state of a file that is opened later, if at all.
pub(crate) struct FileSnapshot {
    path: PathBuf,
    metadata: Metadata,
}

impl FileSnapshot {
    pub(super) fn new(path: PathBuf) -> Result<Self> {
        let metadata = path.metadata().map_err(|cause| Error::io(&path, cause))?;
        wait_for_next_tick(&metadata);
        Ok(Self { path, metadata })
    }

    /// Fails unless the path still names the same file, with the same contents.
    pub fn check_unchanged(&self) -> Result<()> {
        match self.path.metadata() {
            Ok(current) if !is_modified(&self.path, &self.metadata, &current) => Ok(()),
            _ => Err(Error::io(&self.path, make_replaced_error())),
        }
    }
}

/// A regular file that another program may modify while it is open.
pub(super) struct InputFile {
    /// Distinguishes this from every other input of the process.
    serial: usize,
    path: PathBuf,
    /// The metadata at the time of opening.
    metadata: Metadata,
    /// `None` if too many descriptors were open. Each read then opens `path` again.
    descriptor: Option<File>,
    /// The checksum of a file that was opened within the clock tick of its last write.
    checksum: Option<u32>,
    /// True once `checksum` has been verified after that tick, so that timestamps are sufficient.
    is_checksum_final: AtomicBool,
    /// The mapping that tensors share under `CopyPolicy::Never`, created on first use.
    shared_mapping: ForkSafeMutex<Option<Arc<Mapping>>>,
}

impl InputFile {
    pub fn new(file: File, path: &Path, metadata: Metadata) -> Self {
        let descriptor = (OPEN_DESCRIPTORS.load(Ordering::Relaxed) < get_descriptor_limit())
            .then_some(file)
            .inspect(|_| _ = OPEN_DESCRIPTORS.fetch_add(1, Ordering::Relaxed));
        let path = std::path::absolute(path).unwrap_or(path.into());
        let (checksum, is_checksum_final, shared_mapping) = Default::default();
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        Self { serial, path, metadata, descriptor, checksum, is_checksum_final, shared_mapping }
    }

    /// Ensures that a write within the clock tick of the previous one is detected, although it may
    /// leave the timestamps unchanged. A small file is hashed, and a large one waits for the next
    /// tick.
    pub fn track_same_tick_writes(&mut self) -> Result<()> {
        if self.metadata.len() <= MAX_CHECKSUM_LEN && is_from_current_tick(&self.metadata) {
            self.checksum = Some(self.access_unchanged_file(|file| self.compute_checksum(file))?);
            return Ok(());
        }
        wait_for_next_tick(&self.metadata);
        Ok(())
    }

    fn compute_checksum(&self, file: &File) -> io::Result<u32> {
        let mut contents = vec![0; self.metadata.len() as usize];
        read_exact_at(file, &mut contents, 0).map(|()| crc32fast::hash(&contents))
    }

    fn has_checksum_changed(&self, file: &File) -> io::Result<bool> {
        if self.checksum.is_none() || self.is_checksum_final.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let has_tick_ended = !is_from_current_tick(&self.metadata);
        let has_changed = Some(self.compute_checksum(file)?) != self.checksum;
        self.is_checksum_final.fetch_or(has_tick_ended && !has_changed, Ordering::Relaxed);
        Ok(has_changed)
    }

    /// Returns true if half of the descriptors are in use. The rest are reserved for large files.
    pub fn is_near_descriptor_limit() -> bool {
        OPEN_DESCRIPTORS.load(Ordering::Relaxed) >= get_descriptor_limit() / 2
    }

    /// Calls `access`, and then fails if the file has changed since it was opened. Every read goes
    /// through this function. Replacing or deleting the path does not change the open file.
    fn access_unchanged_file<T>(&self, access: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        let access_and_check = || {
            let reopened;
            let file = match &self.descriptor {
                Some(file) => file,
                None => {
                    reopened = self.reopen_file()?;
                    &reopened
                }
            };
            let result = access(file);
            if is_modified(&self.path, &self.metadata, &file.metadata()?)
                || self.has_checksum_changed(file)?
            {
                return Err(io::Error::other(
                    "file was overwritten in place after it was opened, or its timestamps were \
                     updated: open it again",
                ));
            }
            result
        };
        access_and_check().map_err(|cause| Error::io(&self.path, cause))
    }

    fn reopen_file(&self) -> io::Result<File> {
        // The file ID is checked first, because opening a pipe at the same path would block.
        if FileId::from_path(&self.path) != FileId::from_metadata(&self.metadata) {
            return Err(make_replaced_error());
        }
        File::open(&self.path)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.access_unchanged_file(|_| Ok(()))
    }

    /// Fills `buffer` with the bytes at `offset`, which must be within the file.
    pub fn read_at(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let file_len = self.metadata.len() as usize;
        read_coalesced(self.serial, file_len, offset, buffer, |offset, buffer| {
            self.access_unchanged_file(|file| read_in_parallel(file, offset, buffer))
        })
    }

    /// Appends `range` to `output`, in the kernel if possible. The outer error concerns this file,
    /// and the inner error concerns the copy.
    pub fn copy_to(&self, range: Range<usize>, output: &mut File) -> Result<io::Result<()>> {
        let mut copy = |file: &File| {
            let mut offset = range.start as u64;
            let end = range.end as u64;
            #[cfg(target_os = "linux")]
            while offset < end {
                let len = (end - offset) as usize;
                // After a failure the buffered loop below continues, and reports a persistent
                // error.
                let Ok(1..) =
                    rustix::fs::copy_file_range(file, Some(&mut offset), &*output, None, len)
                else {
                    break;
                };
            }
            let mut buffer = vec![0; CHUNK_LEN.min((end - offset) as usize)];
            while offset < end {
                let chunk = &mut buffer[..CHUNK_LEN.min((end - offset) as usize)];
                read_exact_at(file, chunk, offset)?;
                output.write_all(chunk)?;
                offset += chunk.len() as u64;
            }
            Ok(())
        };
        self.access_unchanged_file(|file| Ok(copy(file)))
    }

    /// Returns the mapping for tensors that share the file, or `None` if it cannot be mapped.
    pub fn get_shared_mapping(&self) -> Result<Option<Arc<Mapping>>> {
        self.access_unchanged_file(|file| {
            let existing = self.shared_mapping.lock().clone();
            Ok(existing.or_else(|| {
                let mapping = Mapping::new(file, 0, self.metadata.len() as usize).ok()?;
                Some(self.shared_mapping.lock().get_or_insert(mapping).clone())
            }))
        })
    }
}

impl Drop for InputFile {
    fn drop(&mut self) {
        if self.descriptor.is_some() {
            OPEN_DESCRIPTORS.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

fn read_in_parallel(file: &File, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
    // A read into new pages takes twice as long as a copy, since the kernel zeroes them first.
    let thread_count = get_thread_count(buffer.len().saturating_mul(2));
    if thread_count == 1 {
        return read_exact_at(file, buffer, offset as u64);
    }
    let head_len = (buffer.as_ptr().addr().wrapping_neg() % CHUNK_LEN).min(buffer.len());
    let (head, rest) = buffer.split_at_mut(head_len);
    let chunks = rest.chunks_mut(CHUNK_LEN).zip(((offset + head_len) as u64..).step_by(CHUNK_LEN));
    let chunks = std::iter::once((head, offset as u64)).chain(chunks);
    try_for_each(thread_count, chunks, |(chunk, offset)| read_exact_at(file, chunk, offset))
}

/// Returns true if the file that was at `path` with the `original` metadata has other contents.
#[cfg_attr(not(unix), expect(unused_variables))]
fn is_modified(path: &Path, original: &Metadata, current: &Metadata) -> bool {
    // A writer can restore the modification time, as `cp -p` does, but not the change time. The
    // change time is also updated by a rename, a link, `chmod` and `chown`, which keep the data.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let get_change_time = |file: &Metadata| (file.ctime(), file.ctime_nsec());
        let get_attributes = |file: &Metadata| {
            (file.dev(), file.ino(), file.nlink(), file.mode(), file.uid(), file.gid())
        };
        let has_same_attributes =
            |at_path: Metadata| get_attributes(&at_path) == get_attributes(original);
        if get_change_time(current) != get_change_time(original)
            && path.metadata().is_ok_and(has_same_attributes)
        {
            return true;
        }
    }
    FileId::from_metadata(current) != FileId::from_metadata(original)
}

fn make_replaced_error() -> io::Error {
    io::Error::other("file was modified, replaced or deleted after it was opened: open it again")
}

/// Waits until any further write to the file would change the timestamps in `metadata`.
fn wait_for_next_tick(metadata: &Metadata) {
    while is_from_current_tick(metadata) {
        std::thread::sleep(std::time::Duration::from_micros(250));
    }
}

fn get_descriptor_limit() -> usize {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        #[allow(unsafe_code)]
        // SAFETY: `limit` is valid for writes.
        if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0 {
            return (limit.rlim_cur / 4).min(MAX_DESCRIPTORS as libc::rlim_t) as usize;
        }
    }
    MAX_DESCRIPTORS
}

/// Returns true if a write to the file could still get the timestamp in `metadata`. Linux takes
/// timestamps from a clock that ticks every 1 to 10 ms.
#[cfg(target_os = "linux")]
fn is_from_current_tick(metadata: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    const MAX_TICK_NANOS: i128 = 20_000_000;
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    #[allow(unsafe_code)]
    // SAFETY: `now` is valid for writes.
    let _ = unsafe { libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &mut now) };
    let nanos_ahead = (i128::from(metadata.ctime()) - i128::from(now.tv_sec)) * 1_000_000_000
        + (i128::from(metadata.ctime_nsec()) - i128::from(now.tv_nsec));
    // A timestamp further in the future comes from another machine's clock.
    (0..MAX_TICK_NANOS).contains(&nanos_ahead)
}

#[cfg(not(target_os = "linux"))]
fn is_from_current_tick(_: &Metadata) -> bool {
    false
}

#[cfg(unix)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        let count = std::os::windows::fs::FileExt::seek_read(file, buffer, offset)?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        buffer = &mut buffer[count..];
        offset += count as u64;
    }
    Ok(())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn read_at_detects_a_write_that_keeps_the_timestamps() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write_and_open = || {
            std::fs::write(&file, "old").unwrap();
            let metadata = file.as_file().metadata().unwrap();
            let mut input = InputFile::new(file.reopen().unwrap(), file.path(), metadata);
            input.track_same_tick_writes().unwrap();
            input.checksum.is_some().then_some(input)
        };
        // The tick can end between the write and the open.
        let mut input = (0..100).find_map(|_| write_and_open()).unwrap();
        std::fs::write(&file, "new").unwrap();
        input.metadata = file.as_file().metadata().unwrap();
        let error = input.read_at(0, &mut [0; 3]).unwrap_err();
        assert!(error.to_string().contains("overwritten in place"), "{error}");
    }
}
