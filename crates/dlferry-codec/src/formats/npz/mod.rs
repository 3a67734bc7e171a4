//! A zip archive of NumPy arrays.
//!
//! Each member is inflated and verified when it is read. If a tensor's name would be an unsafe
//! path, the writer percent-encodes the names and records that in the archive's comment.

mod comment;

use std::io::{Read, Write};

use comment::{Comment, NameEncoding};
use dlferry_bridge::{
    ByteOrder, CopyPolicy, CopyReason, Error, Result, Tensor, Value, ValueType, bail,
};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::{
    archive::{Archive, Member, to_inflate_error},
    contents::{Contents, Item, TensorSource},
};
use crate::{
    SaveOptions, Saved,
    formats::{
        detect,
        npy::{
            self,
            header::{Header, MAX_HEADER},
        },
    },
    io::{DataFiles, Payload, StagedFile, Target},
};

/// NumPy's default name for an unnamed array.
const UNNAMED: &str = "arr_0";
const ESCAPED_CHARACTERS: &AsciiSet = &CONTROLS.add(b'%').add(b'/').add(b'\\').add(b':');

/// A member that is not an `.npy` file. NumPy also lists such members.
struct OtherMember;

impl TensorSource for OtherMember {
    fn value_type(&self) -> Result<ValueType> {
        bail!(Unsupported, "the member is not a NumPy array: expected a name ending in .npy")
    }

    fn read(&self, _: CopyPolicy) -> Result<Value> {
        bail!(Unsupported, "the member is not a NumPy array: expected a name ending in .npy")
    }
}

pub(super) fn read_file(archive_bytes: Payload, _: &DataFiles) -> Result<Contents> {
    let prefix = archive_bytes.read_prefix(detect::SIGNATURE_LEN)?;
    if !prefix.starts_with(b"PK") {
        return Err(detect::detect_foreign_format(&prefix, "a NumPy .npz file")
            .unwrap_or_else(|| detect::make_signature_error("a NumPy .npz file", b"PK", &prefix)));
    }
    let archive = Archive::open(&archive_bytes)?;
    let comment = Comment::parse(&archive.comment);
    let mut items = Vec::new();
    let mut other_members = Vec::new();
    for (full_name, member) in archive.members {
        let Some(name) = full_name.strip_suffix(".npy") else {
            other_members.push(Item::new(full_name, OtherMember));
            continue;
        };
        let name = match comment.names {
            NameEncoding::Percent => percent_decode_str(name).decode_utf8_lossy(),
            NameEncoding::Verbatim => name.into(),
        };
        items.push(Item::new(name, member?));
    }
    if items.is_empty()
        && let Some(Item { name, .. }) = other_members.first()
    {
        bail!(WrongFormat, "the zip archive is not a NumPy .npz file: found member {name:?}");
    }
    items.append(&mut other_members);
    comment.build_contents(items)
}

impl Member {
    /// Returns the array's header, and the bytes that encode it.
    fn read_header(&self) -> Result<(Header, Vec<u8>)> {
        let (mut prefix, len) = if self.is_deflated {
            let mut prefix = Vec::new();
            let inflated = self.open_inflater().take(MAX_HEADER as u64).read_to_end(&mut prefix);
            inflated.map_err(to_inflate_error)?;
            (prefix, self.len)
        } else {
            (self.stored.read_prefix(MAX_HEADER)?.to_vec(), self.stored.len() as u64)
        };
        let (header, start) = npy::parse_header(&prefix, len)?;
        prefix.truncate(start);
        Ok((header, prefix))
    }
}

impl TensorSource for Member {
    fn value_type(&self) -> Result<ValueType> {
        self.read_header().map(|(header, _)| header.value_type())
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        let (header, mut encoded_header) = self.read_header()?;
        copy.must_copy(self.is_deflated.then_some(CopyReason::Compressed))?;
        npy::decode_array(&header, copy, |dtype, shape| {
            // The checksum covers the stored bytes, so they are byte-swapped only after the check.
            let mut tensor = if self.is_deflated {
                let mut tensor = Tensor::zeros(dtype, shape)?;
                let mut inflater = self.open_inflater();
                for buffer in [&mut encoded_header, tensor.as_bytes_mut()?] {
                    inflater.read_exact(buffer).map_err(to_inflate_error)?;
                }
                tensor
            } else {
                let data = self.stored.slice(encoded_header.len()..self.stored.len());
                data.to_tensor(dtype, shape, ByteOrder::HOST, copy)?
            };
            self.verify_checksum(&[&encoded_header, tensor.as_bytes()?])?;
            if header.order != ByteOrder::HOST && dtype.bits() > 8 && !tensor.is_empty() {
                copy.must_copy(Some(CopyReason::ByteOrder))?;
                let mut view = tensor.view_mut(CopyPolicy::IfNeeded)?;
                header.order.convert(ByteOrder::HOST, dtype, view.as_bytes_mut()?)?;
            }
            Ok(tensor)
        })
    }
}

/// Writes the members uncompressed and aligned, so that they load without a copy.
pub(super) fn write_file(contents: &Contents, target: &Target, _: &SaveOptions) -> Result<Saved> {
    let path = target.path();
    let to_error = |cause| Error::io(path, cause);
    let has_unsafe_name = contents.items.iter().any(|item| is_unsafe_path(&item.name));
    let names = if has_unsafe_name { NameEncoding::Percent } else { NameEncoding::Verbatim };
    let has_tensor = |name: &str| contents.items.iter().any(|item| item.name == name);
    if has_tensor("") && has_tensor(UNNAMED) {
        bail!(
            Name,
            "{}: the unnamed tensor would be saved as {UNNAMED:?}, which another tensor is named",
            path.display()
        );
    }
    let (comment, metadata_member) = comment::encode_comment(contents, names)?;
    let mut file = StagedFile::create(target)?;
    let mut archive = ZipWriter::new_stream(&mut file);
    archive.set_comment(comment).map_err(|cause| to_error(cause.into()))?;
    for item in contents.items.iter().chain(&metadata_member) {
        let value = contents.read_to_host(item)?;
        let (header, data) =
            npy::encode_array(&value).map_err(|error| item.add_context(Some(path), error))?;
        let member = format_member_name(&item.name, names);
        if member.len() > u16::MAX.into() {
            let len = item.name.len();
            bail!(
                Limit,
                "{}: a name of {len} bytes is too long for zip: expected a member name of at most \
                 65535 bytes, got {}",
                path.display(),
                member.len()
            );
        }
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::STORE)
            .with_alignment(64)
            .large_file(data.len() >= 1 << 31);
        archive.start_file(member, options).map_err(|cause| to_error(cause.into()))?;
        archive.write_all(&header).and_then(|()| archive.write_all(&data)).map_err(to_error)?;
    }
    archive.finish().map_err(|cause| to_error(cause.into()))?;
    Ok(Saved::new(file.commit()?, contents.items.len()))
}

fn format_member_name(name: &str, encoding: NameEncoding) -> String {
    if name.is_empty() {
        format!("{UNNAMED}.npy")
    } else if encoding == NameEncoding::Percent && (is_unsafe_path(name) || name.contains('%')) {
        format!("{}.npy", utf8_percent_encode(name, ESCAPED_CHARACTERS))
    } else {
        format!("{name}.npy")
    }
}

/// Returns true if extracting a member called `name` could write outside the target directory.
fn is_unsafe_path(name: &str) -> bool {
    name.starts_with('/')
        || name.as_bytes().get(1) == Some(&b':')
        || name.contains(|c: char| c == '\\' || c.is_ascii_control())
        || name.split('/').any(|component| component == "..")
}
