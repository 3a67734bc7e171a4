//! A byte range of an input file or of memory, which is read only on request.
//!
//! A message's fields are public and contain plain `Bytes`. The parser copies names, attributes and
//! small tensors out of the file, and represents a larger payload by a *handle*: a slice of a
//! mapping of that file. [`Payload::from`] finds the file and the offset from the handle's address,
//! so reading it never accesses the mapping. Only a fold and a session load do, through
//! [`Payload::map_bytes`].

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use dlferry_bridge::{
    ByteOrder, CopyPolicy, DType, Error, Result, Tensor, bail,
    internal::{Size, StaticLock},
};

use super::{file_id::FileId, input::InputFile};
use crate::io::{Mapping, SMALL_FILE_LEN};

/// The minimum size of a payload that stays in its file, is aligned, or is moved to a data file.
pub const LARGE_PAYLOAD: usize = 1024;
/// The size limit of a stream such as a pipe, which is read into memory and may be infinite.
const MAX_STREAM_LEN: u64 = 2 << 30;
/// The number of bytes of a mapped temporary file that are resident at a time during a copy.
const COPY_CHUNK_LEN: usize = 4 << 20;

/// The minimum size of a file whose tensors share huge pages. The tensors of a smaller file are
/// likely to fit in memory that the allocator reuses.
const MIN_ARENA_FILE_LEN: usize = 16 << 20;

/// All live sources, keyed by the address of their contents.
static SOURCES: StaticLock<BTreeMap<usize, Weak<Source>>> = StaticLock::new(BTreeMap::new());

/// Determines when the contents of a file are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ReadMode {
    /// On request, at any later time.
    #[default]
    Lazy,
    /// On request, before the call that opened the file returns.
    Transient,
    /// Completely, when the file is opened.
    Eager,
}

/// The contents of a file.
#[allow(
    clippy::large_enum_variant,
    reason = "a source is always in an `Arc`, and usually an input"
)]
enum Source {
    /// An input, with the mapping that its handles point into.
    Input(InputFile, Arc<Mapping>),
    /// A temporary file that no other program modifies.
    Temporary(Arc<Mapping>),
    /// A file that has been read into memory.
    Buffered(Bytes),
}

impl Source {
    fn as_slice(&self) -> &[u8] {
        match self {
            Self::Input(_, mapping) | Self::Temporary(mapping) => mapping.as_slice(),
            Self::Buffered(bytes) => bytes,
        }
    }

    fn into_payload(self) -> Payload {
        struct Owner(Arc<Source>);

        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.as_slice()
            }
        }

        let source = Arc::new(self);
        let bytes = Bytes::from_owner(Owner(source.clone()));
        SOURCES.lock().insert(bytes.as_ptr().addr(), Arc::downgrade(&source));
        Payload { bytes, source: Some((source, 0)) }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        SOURCES.lock().remove(&self.as_slice().as_ptr().addr());
    }
}

/// The contents of a file, a range of them, or any other bytes.
#[derive(Clone, Default)]
pub struct Payload {
    bytes: Bytes,
    /// The file that the bytes belong to, and their offset in it.
    source: Option<(Arc<Source>, usize)>,
}

impl Payload {
    /// Opens the whole file. A file that cannot be mapped, such as a pipe, is read into memory.
    /// Only a regular file has a file ID.
    pub(crate) fn open(path: &Path, mode: ReadMode) -> Result<(Self, Option<FileId>)> {
        let to_error = |cause| Error::io(path, cause);
        let file = File::open(path).map_err(to_error)?;
        let metadata = file.metadata().map_err(to_error)?;
        let file_id = FileId::from_metadata(&metadata);
        if !metadata.is_file() || metadata.len() == 0 {
            return Ok((Source::Buffered(read_stream(file, path)?).into_payload(), file_id));
        }
        let len = usize::try_from(metadata.len()).unwrap_or(usize::MAX);
        let is_eager = mode == ReadMode::Eager
            || (len < SMALL_FILE_LEN && InputFile::is_near_descriptor_limit());
        let mapping = if is_eager { None } else { Mapping::new(&file, 0, len).ok() };
        let mut input = InputFile::new(file, path, metadata);
        if mapping.is_some() && mode == ReadMode::Lazy {
            input.track_same_tick_writes()?;
        }
        let source = match mapping {
            Some(mapping) => Source::Input(input, mapping),
            None => Source::Buffered(fill_buffer(len, |buffer| input.read_at(0, buffer))?),
        };
        Ok((source.into_payload(), file_id))
    }

    /// Maps `range` of a temporary file that this process is writing.
    pub(crate) fn map_temporary(file: &mut File, path: &Path, range: Range<u64>) -> Result<Self> {
        let len = (range.end - range.start) as usize;
        let source = match Mapping::new(file, range.start, len) {
            Ok(mapping) => Source::Temporary(mapping),
            Err(_) => Source::Buffered(fill_buffer(len, |buffer| {
                let seek = file.seek(SeekFrom::Start(range.start));
                seek.and_then(|_| file.read_exact(buffer)).map_err(|cause| Error::io(path, cause))
            })?),
        };
        Ok(source.into_payload())
    }

    /// Returns the length in bytes.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Returns true if the length is 0.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Returns true if the bytes come from a file instead of the caller's memory.
    pub fn is_from_file(&self) -> bool {
        self.source.is_some()
    }

    /// Returns the handle, for storing in a message or for parsing. It must not be dereferenced.
    pub(crate) fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        let source = self.source.clone().map(|(source, offset)| (source, offset + range.start));
        Self { bytes: self.bytes.slice(range), source }
    }

    /// Returns the input file that contains the bytes, and their offset in it.
    fn get_input(&self) -> Option<(&InputFile, usize)> {
        let (source, offset) = self.source.as_ref()?;
        if let Source::Input(input, _) = &**source { Some((input, *offset)) } else { None }
    }

    /// Fails if the file has been modified since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.get_input().map_or(Ok(()), |(input, _)| input.check_unchanged())
    }

    /// Fills `buffer` with the bytes at `offset`, in parallel if it is large. Fails if the range is
    /// out of bounds, or if the file has been modified since it was opened.
    pub fn read_at(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let (count, len) = (buffer.len(), self.len());
        if offset > len || count > len - offset {
            bail!(OutOfRange, "cannot read {count} bytes at offset {offset} of {len} bytes");
        }
        match self.get_input() {
            Some((input, start)) => input.read_at(start + offset, buffer)?,
            // Copying in chunks keeps few pages of a temporary file resident.
            None => {
                let offsets = (offset..).step_by(COPY_CHUNK_LEN);
                for (chunk, start) in buffer.chunks_mut(COPY_CHUNK_LEN).zip(offsets) {
                    chunk.copy_from_slice(&self.slice(start..start + chunk.len()).map_bytes());
                }
            }
        }
        Ok(())
    }

    /// Returns the bytes in memory that does not depend on any input file.
    pub fn read(&self) -> Result<Bytes> {
        match self.get_input() {
            Some(_) => fill_buffer(self.len(), |buffer| self.read_at(0, buffer)),
            None => Ok(self.map_bytes()),
        }
    }

    pub(crate) fn append_to(&self, output: &mut Vec<u8>) -> Result<()> {
        if !self.is_from_file() {
            output.extend_from_slice(&self.bytes);
            return Ok(());
        }
        let start = output.len();
        output.resize(start + self.len(), 0);
        self.read_at(0, &mut output[start..])
    }

    /// Reads the first `max_len` bytes, or all if there are fewer.
    pub(crate) fn read_prefix(&self, max_len: usize) -> Result<Bytes> {
        self.slice(0..max_len.min(self.len())).read()
    }

    /// Returns the mapped bytes without reading them. Their pages are released when the result is
    /// dropped. The caller must [check the file](Self::check_unchanged) before and after using
    /// them.
    pub fn map_bytes(&self) -> Bytes {
        match self.get_mapping() {
            Some((mapping, range)) => mapping.map_range(range),
            None => self.bytes.clone(),
        }
    }

    /// Returns the mapping that contains the bytes, and their range in it.
    fn get_mapping(&self) -> Option<(&Arc<Mapping>, Range<usize>)> {
        let (source, offset) = self.source.as_ref()?;
        let (Source::Input(_, mapping) | Source::Temporary(mapping)) = &**source else {
            return None;
        };
        Some((mapping, *offset..offset + self.len()))
    }

    /// Releases the resident pages of mapped bytes, even if they are still referenced.
    #[allow(unsafe_code)]
    pub(crate) fn release_pages(&self) {
        if let Some((mapping, range)) = self.get_mapping() {
            // SAFETY: nothing writes to a source's mapping. A tensor that shares the file, which
            // foreign code may write to, is in a separate mapping.
            unsafe { mapping.release_pages(range) };
        }
    }

    /// Returns these bytes as a tensor of contiguous, packed elements in `order`.
    pub(crate) fn to_tensor(
        &self,
        dtype: DType,
        shape: &[i64],
        order: ByteOrder,
        copy: CopyPolicy,
    ) -> Result<Tensor> {
        // `from_bytes` reports a length mismatch before it accesses any byte.
        if !self.is_from_file() || Size::from_shape(shape, dtype.bits())?.nbytes != self.len() {
            return Tensor::from_bytes(self.bytes.clone(), dtype, shape, order, copy);
        }
        if copy == CopyPolicy::Never {
            return Tensor::from_bytes(self.map_shared_bytes()?, dtype, shape, order, copy);
        }
        let file_len = self.source.as_ref().map_or(0, |(source, _)| source.as_slice().len());
        let mut tensor = if file_len >= MIN_ARENA_FILE_LEN {
            Tensor::zeros_in_arena(dtype, shape)?
        } else {
            Tensor::zeros(dtype, shape)?
        };
        let buffer = tensor.as_bytes_mut()?;
        self.read_at(0, buffer)?;
        order.convert(ByteOrder::HOST, dtype, buffer)?;
        Ok(tensor)
    }

    /// Returns the bytes for a tensor that shares the file. They are in a second mapping, so they
    /// are not a handle, keep no descriptor open, and a foreign write to them affects no later
    /// read.
    fn map_shared_bytes(&self) -> Result<Bytes> {
        if let Some((input, offset)) = self.get_input()
            && let Some(mapping) = input.get_shared_mapping()?
        {
            return Ok(mapping.map_range(offset..offset + self.len()));
        }
        self.read()
    }

    /// Appends the bytes to `output` without making them all resident. The outer error concerns the
    /// input file, and the inner error concerns the copy.
    pub(crate) fn copy_to(&self, output: &mut File) -> Result<io::Result<()>> {
        if let Some((input, offset)) = self.get_input() {
            return input.copy_to(offset..offset + self.len(), output);
        }
        Ok((0..self.len()).step_by(COPY_CHUNK_LEN).try_for_each(|start| {
            output.write_all(&self.slice(start..self.len().min(start + COPY_CHUNK_LEN)).map_bytes())
        }))
    }
}

impl From<Bytes> for Payload {
    /// Finds the file that `bytes` belong to, if they are a handle.
    fn from(bytes: Bytes) -> Self {
        let address = bytes.as_ptr().addr();
        // Dropping a source takes the lock, so the entry is upgraded only after it is released.
        let preceding = SOURCES.lock().range(..=address).next_back().map(|(_, weak)| weak.clone());
        let source = preceding.and_then(|weak| weak.upgrade()).and_then(|source| {
            let offset = address - source.as_slice().as_ptr().addr();
            (offset < source.as_slice().len()).then_some((source, offset))
        });
        Self { bytes, source }
    }
}

/// Returns the contiguous, packed, little-endian bytes of `tensor`.
pub(crate) fn encode_payload(tensor: &Tensor, copy: CopyPolicy) -> Result<Bytes> {
    struct HostBytes(Tensor);

    impl AsRef<[u8]> for HostBytes {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes().expect("`to_bytes` returns contiguous host memory")
        }
    }

    Ok(Bytes::from_owner(HostBytes(tensor.to_bytes(ByteOrder::Little, copy)?)))
}

/// Allocates `len` aligned bytes and calls `fill` to initialize them. Allocation failure is an
/// error.
fn fill_buffer(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Bytes> {
    let mut buffer = Tensor::zeros(DType::UINT8, &[len.try_into().unwrap_or(i64::MAX)])?;
    fill(buffer.as_bytes_mut()?)?;
    encode_payload(&buffer, CopyPolicy::Never)
}

fn read_stream(stream: File, path: &Path) -> Result<Bytes> {
    let mut contents = Vec::new();
    let mut stream = stream.take(MAX_STREAM_LEN);
    let mut read = || {
        stream.read_to_end(&mut contents)?;
        // The extra byte goes to another buffer, or `contents` would double its capacity for it.
        stream.get_mut().take(1).read_to_end(&mut Vec::new())
    };
    if read().map_err(|cause| Error::io(path, cause))? > 0 {
        let path = path.display();
        bail!(Limit, "{path}: stream exceeds the limit of 2 GiB; pass a regular file instead");
    }
    Ok(contents.into())
}
