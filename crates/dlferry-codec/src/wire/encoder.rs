//! Collects an encoded message without copying its large payloads.

use bytes::Bytes;
use dlferry_bridge::{Result, error};
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::io::{LARGE_PAYLOAD, Payload};

/// Whether large tensors are padded so that their payloads are aligned to 64 bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Alignment {
    On,
    Off,
}

/// An encoded message whose large payloads are held by reference.
pub(crate) struct Encoder {
    pub align: Alignment,
    /// The encoded bytes, except for the large payloads.
    pub frame: Vec<u8>,
    /// Each large payload, with its insertion offset in `frame`.
    payloads: Vec<(usize, Bytes)>,
    payload_bytes: usize,
}

pub(crate) enum EncodedChunk<'a> {
    Frame(&'a [u8]),
    Payload(&'a Bytes),
}

impl EncodedChunk<'_> {
    /// Reads the bytes into memory. A payload that is already in memory is shared.
    pub fn read(&self) -> Result<Bytes> {
        match *self {
            Self::Frame(bytes) => Ok(Bytes::copy_from_slice(bytes)),
            Self::Payload(bytes) => Payload::from(bytes.clone()).read(),
        }
    }
}

impl Encoder {
    pub fn new(align: Alignment) -> Self {
        Self { align, frame: Vec::new(), payloads: Vec::new(), payload_bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.frame.len() + self.payload_bytes
    }

    /// Writes the key and length of a length-delimited field.
    pub fn write_header(&mut self, tag: u32, len: usize) {
        encode_key(tag, WireType::LengthDelimited, &mut self.frame);
        encode_varint(len as u64, &mut self.frame);
    }

    /// Appends `bytes`. A large payload is held by reference, since it may be a handle of a file.
    pub fn append_payload(&mut self, bytes: &Bytes) {
        if bytes.len() < LARGE_PAYLOAD {
            self.frame.extend_from_slice(bytes);
        } else {
            self.payloads.push((self.frame.len(), bytes.clone()));
            self.payload_bytes += bytes.len();
        }
    }

    /// Yields the whole message in order, as alternating slices of `frame` and payloads.
    pub fn iter_chunks(&self) -> impl Iterator<Item = EncodedChunk<'_>> {
        let last = self.payloads.last().map_or(0, |(end, _)| *end);
        let mut start = 0;
        let pairs = self.payloads.iter().flat_map(move |(end, payload)| {
            let before = &self.frame[start..*end];
            start = *end;
            [EncodedChunk::Frame(before), EncodedChunk::Payload(payload)]
        });
        pairs.chain([EncodedChunk::Frame(&self.frame[last..])])
    }

    pub fn into_vec(self) -> Result<Vec<u8>> {
        if self.payloads.is_empty() {
            return Ok(self.frame);
        }
        let len = self.len();
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| {
            error!(OutOfMemory, "could not allocate {len} bytes for the serialized message")
        })?;
        for chunk in self.iter_chunks() {
            match chunk {
                EncodedChunk::Frame(frame) => bytes.extend_from_slice(frame),
                EncodedChunk::Payload(payload) => {
                    Payload::from(payload.clone()).append_to(&mut bytes)?
                }
            }
        }
        Ok(bytes)
    }
}
