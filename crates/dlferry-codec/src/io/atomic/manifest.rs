//! Reads the locations in a file that may be a manifest.
//!
//! Nothing records which models use a data file, so a save that replaces one scans the directory.
//! Most files there are unrelated, and may be huge or be truncated by another program. They are
//! therefore never mapped. Protobuf fields are traversed without a schema and payloads are skipped,
//! so one rule finds the locations in every message type, in constant memory.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use prost::encoding::{WireType, decode_key};

use crate::{
    formats::{Index, sharded::index},
    io::{get_parent_dir, location},
    proto::StringStringEntryProto,
    wire::{Framing, decode_body_len},
};

/// The field number of `TensorProto.raw_data`. No message has tensors under this number.
const RAW_DATA: u32 = 9;
/// The field number of `TensorProto.external_data`. No message has tensors under this number.
const EXTERNAL_DATA: u32 = 13;
/// The field number of `MapProto.keys`, the only long list of scalars that tensors can follow.
const MAP_KEYS: u32 = 3;
/// An array of one repeated value can be valid protobuf, so a scan stops after this many scalars.
const MAX_SCALARS: usize = 4096;
/// A field starts with at most two varints: its key, and then its length or its value.
const MAX_FIELD_HEADER: u64 = 20;
/// An entry of `external_data` contains at most a path.
const MAX_ENTRY: u64 = 1 << 17;
/// Protobuf parsers stop at a depth of 100.
const MAX_DEPTH: usize = 128;

/// Returns the paths that the file at `path` references as an ONNX message of any kind and, with
/// `include_index`, as a checkpoint index.
pub(super) fn read_references(path: &Path, include_index: bool) -> io::Result<Vec<PathBuf>> {
    let Some(mut scanner) = Scanner::open(path)? else { return Ok(Vec::new()) };
    if include_index {
        scanner.scan_index()?;
    }
    scanner.scan_message(0, scanner.file_len, MAX_DEPTH)?;
    let resolve =
        |location: &Vec<u8>| location::resolve_unchecked_location(get_parent_dir(path), location);
    Ok(scanner.locations.iter().map(resolve).collect())
}

/// Returns true if the file at `path` consists of valid protobuf fields.
pub(super) fn is_protobuf(path: &Path) -> bool {
    let Ok(Some(mut scanner)) = Scanner::open(path) else { return false };
    scanner.scan_message(0, scanner.file_len, 0).unwrap_or(false)
}

struct Scanner {
    reader: BufReader<File>,
    file_len: u64,
    /// The position of `reader`.
    offset: u64,
    buffer: Vec<u8>,
    locations: HashSet<Vec<u8>>,
}

impl Scanner {
    /// Returns `None` unless `path` is a regular file, since opening a pipe could block.
    fn open(path: &Path) -> io::Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        let file = File::open(path)?;
        let file_len = file.metadata()?.len();
        let reader = BufReader::with_capacity(index::PREFIX_LEN, file);
        Ok(Some(Self {
            reader,
            file_len,
            offset: 0,
            buffer: Vec::new(),
            locations: HashSet::new(),
        }))
    }

    /// Reads at most `len` bytes at `offset`.
    fn read_at(&mut self, offset: u64, len: u64) -> io::Result<&[u8]> {
        self.reader.seek_relative(offset as i64 - self.offset as i64)?;
        self.buffer.clear();
        self.offset = offset + self.reader.by_ref().take(len).read_to_end(&mut self.buffer)? as u64;
        Ok(&self.buffer)
    }

    fn scan_index(&mut self) -> io::Result<()> {
        if self.file_len <= index::MAX_LEN as u64 && Index::has_json_prefix(self.reader.fill_buf()?)
        {
            let shard_names = Index::find_shard_names(self.read_at(0, self.file_len)?);
            self.locations.extend(shard_names.into_iter().map(String::into_bytes));
        }
        Ok(())
    }

    /// Collects the locations in the bytes from `offset` to `end`, down to `depth` levels. Any
    /// length-delimited field is scanned as a message. Returns true if the bytes are a valid
    /// message.
    fn scan_message(&mut self, mut offset: u64, end: u64, depth: usize) -> io::Result<bool> {
        let mut scalar_count = 0;
        while offset < end && scalar_count < MAX_SCALARS {
            let header = self.read_at(offset, MAX_FIELD_HEADER.min(end - offset))?;
            let Some((tag, wire_type, header_len, len)) = parse_field_header(header) else { break };
            let start = offset + header_len;
            if len > end - start {
                break;
            }
            offset = start + len;
            if wire_type != WireType::LengthDelimited {
                scalar_count += usize::from(tag != MAP_KEYS);
            } else if tag == EXTERNAL_DATA && len <= MAX_ENTRY {
                let entry =
                    StringStringEntryProto::parse(&self.read_at(start, len)?.to_vec().into());
                if let Ok(StringStringEntryProto { key: Some(key), value: Some(value), .. }) = entry
                    && &key[..] == b"location"
                {
                    self.locations.insert(value.to_vec());
                }
            } else if tag != RAW_DATA && depth > 0 {
                self.scan_message(start, offset, depth - 1)?;
            }
        }
        Ok(offset == end)
    }
}

/// Returns a field's number, its wire type, and the lengths of its header and its body.
fn parse_field_header(header: &[u8]) -> Option<(u32, WireType, u64, u64)> {
    let mut rest = header;
    let (tag, wire_type) = decode_key(&mut rest).ok()?;
    let body_len = decode_body_len(wire_type, &mut rest)?;
    Some((tag, wire_type, (header.len() - rest.len()) as u64, body_len))
}
