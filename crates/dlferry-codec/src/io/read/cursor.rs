//! Sequential access to a payload, for parsers. Both types read the file instead of its mapping.

use std::io::{self, Read, Seek, SeekFrom};

use bytes::{Buf, Bytes, BytesMut};
use dlferry_bridge::{Error, Result};

use super::payload::{LARGE_PAYLOAD, Payload};

const WINDOW_LEN: usize = 16 << 10;
/// The minimum length of a chunk before the end of the payload, which is enough for any varint.
const MIN_CHUNK_LEN: usize = 16;
const ARENA_LEN: usize = 16 << 10;
/// The size in bytes of the widest dtype.
const MAX_ALIGNMENT: usize = 16;

/// The protobuf decoder's input for a file. A field under 1 KiB is copied out of the file, and a
/// larger field is skipped and returned as a handle.
pub(crate) struct MessageCursor<'a> {
    payload: &'a Payload,
    position: usize,
    window: Vec<u8>,
    window_start: usize,
    /// The block that small fields are copied into.
    arena: BytesMut,
    /// The first read error. `Buf` cannot fail, so the cursor yields zeros from then on.
    error: Option<Error>,
}

impl<'a> MessageCursor<'a> {
    pub fn new(payload: &'a Payload) -> Self {
        let (window, arena) = Default::default();
        let mut cursor = Self { payload, position: 0, window, window_start: 0, arena, error: None };
        cursor.advance(0);
        cursor
    }

    /// Returns the first read error, if there was one.
    pub fn finish(self) -> Result<()> {
        self.error.map_or(Ok(()), Err)
    }
}

impl Buf for MessageCursor<'_> {
    fn remaining(&self) -> usize {
        self.payload.len() - self.position
    }

    fn chunk(&self) -> &[u8] {
        &self.window[self.position - self.window_start..]
    }

    fn advance(&mut self, count: usize) {
        self.position += count;
        let required_end = self.position + MIN_CHUNK_LEN.min(self.remaining());
        if required_end <= self.window_start + self.window.len() {
            return;
        }
        self.window_start = self.position;
        self.window.resize(WINDOW_LEN.min(self.remaining()), 0);
        if self.error.is_none() {
            self.error = self.payload.read_at(self.position, &mut self.window).err();
        }
        if self.error.is_some() {
            self.window.fill(0);
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        if len >= LARGE_PAYLOAD {
            let handle = self.payload.bytes().slice(self.position..self.position + len);
            self.advance(len);
            return handle;
        }
        if self.arena.capacity() < len + MAX_ALIGNMENT {
            self.arena = BytesMut::with_capacity(ARENA_LEN);
        }
        // The copy keeps the alignment that the field has in the file, so that only the file
        // determines whether a tensor can be shared.
        let padding = self.position.wrapping_sub(self.arena.as_ptr().addr()) % MAX_ALIGNMENT;
        self.arena.resize(padding + len, 0);
        self.arena.advance(padding);
        let mut field = self.arena.split();
        self.copy_to_slice(&mut field);
        field.freeze()
    }
}

/// An adapter that implements `Read` and `Seek` for a payload.
pub(crate) struct PayloadReader<'a> {
    payload: &'a Payload,
    position: u64,
}

impl<'a> PayloadReader<'a> {
    pub fn new(payload: &'a Payload) -> Self {
        Self { payload, position: 0 }
    }
}

impl Read for PayloadReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let offset = self.position.min(self.payload.len() as u64) as usize;
        let count = buffer.len().min(self.payload.len() - offset);
        self.payload.read_at(offset, &mut buffer[..count]).map_err(io::Error::other)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for PayloadReader<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(delta) => (self.payload.len() as u64).checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
