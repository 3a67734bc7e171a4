//! The members of a zip archive, which the `zip` crate locates and this module reads on request.

use std::{
    fmt::Display,
    io::{BufReader, Read},
};

use dlferry_bridge::{CopyPolicy, DType, Error, Result, Tensor, bail, error};
use flate2::read::DeflateDecoder;
use zip::{CompressionMethod, ZipArchive, read::ZipFile};

use crate::io::{Payload, PayloadReader, encode_payload};

/// Deflate's maximum compression ratio. A member that declares a higher ratio is rejected.
const MAX_EXPANSION: u64 = 1032;

pub(super) struct Archive {
    /// The name of each member that is not a directory, with the member or why it is unreadable.
    pub members: Vec<(String, Result<Member>)>,
    pub comment: Vec<u8>,
}

#[derive(Clone)]
pub(super) struct Member {
    /// The member's bytes in the archive, possibly compressed.
    pub stored: Payload,
    pub is_deflated: bool,
    /// The uncompressed size.
    pub len: u64,
    crc: u32,
}

fn make_corruption_error(cause: impl Display) -> Error {
    error!(Malformed, "the archive is corrupt or truncated: {cause}")
}

/// Unwraps a failed read of the file. Any other error of the inflater means a corrupt stream.
pub(super) fn to_inflate_error(cause: std::io::Error) -> Error {
    cause.downcast::<Error>().unwrap_or_else(make_corruption_error)
}

impl Archive {
    /// Locates the members of `file` without reading them.
    pub fn open(file: &Payload) -> Result<Self> {
        let reader = BufReader::with_capacity(1024, PayloadReader::new(file));
        let mut archive = ZipArchive::new(reader).map_err(make_corruption_error)?;
        let mut members = Vec::with_capacity(archive.len());
        let mut total_stored = 0;
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index).map_err(make_corruption_error)?;
            if entry.is_dir() {
                continue;
            }
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            let member = Member::locate(&name, &entry, file);
            total_stored += member.as_ref().map_or(0, |member| member.stored.len());
            if total_stored > file.len() {
                bail!(
                    Limit,
                    "the archive's members overlap, which allows unbounded expansion: the members \
                     up to {name:?} store {total_stored} bytes in a file of {} bytes",
                    file.len()
                );
            }
            members.push((name, member));
        }
        Ok(Self { members, comment: archive.comment().into() })
    }
}

impl Member {
    fn locate(name: &str, entry: &ZipFile<'_, impl Read>, file: &Payload) -> Result<Self> {
        let (method, len) = (entry.compression(), entry.size());
        let is_deflated = method == CompressionMethod::DEFLATE;
        if entry.encrypted() || !(is_deflated || method == CompressionMethod::STORE) {
            bail!(
                Unsupported,
                "member {name:?} is encrypted, or compressed other than by deflate: found \
                 encrypted={} and compression method {method:?}",
                entry.encrypted()
            );
        }
        let (start, stored_len) = (entry.data_start().unwrap_or(u64::MAX), entry.compressed_size());
        let Some(end) = start.checked_add(stored_len).filter(|end| *end <= file.len() as u64)
        else {
            return Err(make_corruption_error(format_args!(
                "member {name:?} extends past the end of the file: found {stored_len} bytes at \
                 offset {start} in a file of {} bytes",
                file.len()
            )));
        };
        if len > stored_len.saturating_mul(if is_deflated { MAX_EXPANSION } else { 1 }) {
            bail!(
                Limit,
                "member {name:?} declares {len} bytes, which {stored_len} stored bytes cannot \
                 expand to"
            );
        }
        let stored = file.slice(start as usize..end as usize);
        Ok(Self { stored, is_deflated, len, crc: entry.crc32() })
    }

    pub fn open_inflater(&self) -> impl Read {
        DeflateDecoder::new(PayloadReader::new(&self.stored))
    }

    /// Fails unless the concatenation of `parts` has the member's checksum.
    pub fn verify_checksum(&self, parts: &[&[u8]]) -> Result<()> {
        let mut checksum = crc32fast::Hasher::new();
        parts.iter().for_each(|part| checksum.update(part));
        match checksum.finalize() {
            actual_crc if actual_crc == self.crc => Ok(()),
            actual_crc => Err(make_corruption_error(format_args!(
                "checksum mismatch: expected CRC-32 {:#010x}, found {actual_crc:#010x}",
                self.crc
            ))),
        }
    }

    /// Returns the `len` uncompressed bytes. Only a compressed member is read and verified.
    pub fn to_payload(&self) -> Result<Payload> {
        if !self.is_deflated {
            return Ok(self.stored.slice(0..self.len as usize));
        }
        let mut buffer = Tensor::zeros(DType::UINT8, &[self.len.try_into().unwrap_or(i64::MAX)])?;
        self.open_inflater().read_exact(buffer.as_bytes_mut()?).map_err(to_inflate_error)?;
        self.verify_checksum(&[buffer.as_bytes()?])?;
        encode_payload(&buffer, CopyPolicy::Never).map(Payload::from)
    }
}
