//! Assigns tensors to the data file, and computes their offsets.
//!
//! Every tensor is first inlined, which only points its `raw_data` at its bytes. Tensors are then
//! made external in up to three rounds:
//!
//! 1. The tensors that [`ExternalData`] selects.
//! 2. If the message still exceeds 2 GiB, the other large tensors that readers accept as external.
//! 3. If it still exceeds 2 GiB, the large tensors that readers accept only inline.
//!
//! ONNX Runtime and onnx either read the tensors of round 3 correctly or report an error.
//! Round 2 applies only to [`ExternalData::Auto`], and [`ExternalData::Never`] skips all rounds.

use std::collections::{HashMap, HashSet};

use dlferry_bridge::{CopyPolicy, Result, bail};

use super::{
    duplicates::{check_moved_duplicates, list_duplicates},
    tensor_container::{Readable, TensorContainer},
};
use crate::{
    ExternalData, SaveOptions, Storage,
    io::{DataFiles, LARGE_PAYLOAD, Payload, StagedFile},
    proto::{ModelProto, StringStringEntryProto, TensorProto, Text},
};

/// The longest message that other protobuf readers accept. The C++ limit is slightly under 2 GiB.
pub const MAX_MESSAGE: usize = (2 << 30) - 64;
pub(crate) const PAGE: u64 = 4096;
/// The alignment of external payloads that are not page-aligned.
pub(super) const CACHE_LINE: u64 = 64;
/// The size reserved for each location, since the data file's name is chosen only at the commit.
const LOCATION_ALLOWANCE: usize = 300;

/// Payloads that were written to a temporary file before the save.
#[derive(Default)]
pub(super) struct SpillFile {
    pub file: Option<StagedFile>,
    /// The offset of each payload, keyed by its address. Retaining the payload keeps the key
    /// unique.
    pub offsets: HashMap<usize, (u64, Payload)>,
    /// Whether [`ExternalData::Auto`] writes these payloads to the data file.
    pub is_external: bool,
}

impl SpillFile {
    fn get_offset(&self, tensor: &TensorProto) -> Option<u64> {
        let address = tensor.raw_data.as_ref()?.as_ptr().addr();
        self.offsets.get(&address).map(|(offset, _)| *offset)
    }

    /// Returns true if every payload in the file belongs in the data file.
    fn can_become_data_file(
        &self,
        message: &mut impl TensorContainer,
        readable: &[Readable],
    ) -> bool {
        if !self.is_external || self.file.is_none() {
            return false;
        }
        let mut used = HashSet::new();
        let mut readable = readable.iter();
        message.for_each_tensor(&mut |tensor| {
            if readable.next() == Some(&Readable::Anywhere) {
                used.extend(self.get_offset(tensor));
            }
        });
        used.len() == self.offsets.len()
    }
}

/// The layout of the data file.
#[derive(Default)]
pub(super) struct Layout {
    /// True if the spill file becomes the start of the data file.
    pub starts_with_spill_file: bool,
    /// The payloads that remain to be written, with their offsets.
    pub pending: Vec<(u64, Payload)>,
    /// True if round 2 moved tensors to stay under 2 GiB.
    pub has_moved_large: bool,
    /// True if round 3 moved tensors that ONNX Runtime can only read inline.
    pub has_moved_inline_only: bool,
    external_count: usize,
    /// The alignment of large payloads.
    alignment_bytes: u64,
    /// The length of the data file.
    pub end: u64,
    /// The offsets of previously external payloads, keyed by address and length. Tensors that
    /// shared bytes in the old data file share them in the new one.
    shared_offsets: HashMap<(usize, usize), u64>,
}

impl Layout {
    /// Makes each tensor of `message` either inline, or external with an offset and an empty
    /// location.
    pub fn arrange_tensors(
        message: &mut impl TensorContainer,
        files: &DataFiles,
        options: &SaveOptions,
        spill: &SpillFile,
    ) -> Result<Self> {
        let has_duplicates = |model: &&ModelProto| !list_duplicates(model, files).is_empty();
        let original = message.as_model().filter(has_duplicates).cloned();
        let alignment_bytes = if options.align { PAGE } else { CACHE_LINE };
        let mut layout = Self { alignment_bytes, ..Self::default() };
        let may_move = options.external != ExternalData::Never;
        let readable = if may_move { message.list_readability() } else { Vec::new() };
        if may_move && spill.can_become_data_file(message, &readable) {
            layout.starts_with_spill_file = true;
            layout.end = spill.file.as_ref().map_or(0, StagedFile::len);
        }
        layout.move_requested_tensors(message, files, options, spill, &readable)?;

        if options.external == ExternalData::Auto && layout.exceeds_limit(message, options) {
            layout.has_moved_large = true;
            layout.move_large_tensors(message, files, &readable, Readable::Anywhere)?;
        }
        if may_move && layout.exceeds_limit(message, options) {
            layout.has_moved_inline_only = true;
            layout.move_large_tensors(message, files, &readable, Readable::OnlyInline)?;
        }
        if layout.exceeds_limit(message, options) {
            let len = message.compute_framed_len(options.alignment());
            let hint = match options.external {
                ExternalData::Never => ": save it to a file with external data",
                _ => "",
            };
            bail!(
                Limit,
                "the message of {len} bytes would exceed the protobuf limit of 2 GiB{hint}"
            );
        }
        if let Some((original, arranged)) = original.zip(message.as_model()) {
            check_moved_duplicates(&original, arranged, files)?;
        }
        Ok(layout)
    }

    pub fn has_data_file(&self) -> bool {
        self.external_count > 0
    }

    fn exceeds_limit(&self, message: &impl TensorContainer, options: &SaveOptions) -> bool {
        message.compute_framed_len(options.alignment()) + self.external_count * LOCATION_ALLOWANCE
            > MAX_MESSAGE
    }

    /// Inlines every tensor, and then makes external the tensors that `options` select.
    fn move_requested_tensors(
        &mut self,
        message: &mut impl TensorContainer,
        files: &DataFiles,
        options: &SaveOptions,
        spill: &SpillFile,
        readable: &[Readable],
    ) -> Result<()> {
        let mut readable = readable.iter();
        message.try_for_each_tensor(|tensor| {
            let was_external = tensor.is_external();
            if was_external {
                tensor.inline_external_data(files)?;
            }
            let is_requested = match options.external {
                ExternalData::Auto => {
                    was_external
                        || (files.prefers_data_file && is_large(tensor))
                        || (spill.is_external && spill.get_offset(tensor).is_some())
                }
                ExternalData::Always => is_large(tensor),
                ExternalData::Never => false,
            };
            if readable.next() != Some(&Readable::Anywhere) || !is_requested {
                return Ok(());
            }
            if self.starts_with_spill_file
                && let Some(offset) = spill.get_offset(tensor)
            {
                self.make_external(tensor, offset);
            } else if was_external {
                self.append_or_share_payload(tensor, files)?;
            } else {
                self.append_payload(tensor, files)?;
            }
            Ok(())
        })
    }

    /// Makes every large inline tensor external whose entry in `readable` equals `selected`.
    fn move_large_tensors(
        &mut self,
        message: &mut impl TensorContainer,
        files: &DataFiles,
        readable: &[Readable],
        selected: Readable,
    ) -> Result<()> {
        let mut readable = readable.iter();
        message.try_for_each_tensor(|tensor| {
            if readable.next() == Some(&selected) && is_large(tensor) {
                self.append_payload(tensor, files)?;
            }
            Ok(())
        })
    }

    /// Appends the payload of `tensor`, or reuses the offset of the same bytes in the data file.
    fn append_or_share_payload(
        &mut self,
        tensor: &mut TensorProto,
        files: &DataFiles,
    ) -> Result<()> {
        let bytes = tensor.raw_data.as_deref().unwrap_or_default();
        let key = (bytes.as_ptr().addr(), bytes.len());
        if let Some(&offset) = self.shared_offsets.get(&key) {
            self.make_external(tensor, offset);
        } else {
            let offset = self.append_payload(tensor, files)?;
            self.shared_offsets.insert(key, offset);
        }
        Ok(())
    }

    /// Assigns the payload of `tensor` an offset at the end of the data file, and returns it.
    fn append_payload(&mut self, tensor: &mut TensorProto, files: &DataFiles) -> Result<u64> {
        if tensor.storage() == Storage::Typed {
            let value = tensor.read(files, CopyPolicy::IfNeeded)?;
            tensor.set_value(&value, CopyPolicy::IfNeeded)?;
        }
        let payload = Payload::from(tensor.raw_data.clone().unwrap_or_default());
        // Page alignment would make a file of many small tensors mostly padding.
        let alignment_bytes =
            if payload.len() < LARGE_PAYLOAD { CACHE_LINE } else { self.alignment_bytes };
        let offset = self.end.next_multiple_of(alignment_bytes);
        self.end = offset + payload.len() as u64;
        self.pending.push((offset, payload));
        self.make_external(tensor, offset);
        Ok(offset)
    }

    fn make_external(&mut self, tensor: &mut TensorProto, offset: u64) {
        let len = tensor.raw_data.take().unwrap_or_default().len();
        tensor.set_external_data(vec![
            StringStringEntryProto::new("location", ""),
            StringStringEntryProto::new("offset", offset.to_string()),
            StringStringEntryProto::new("length", len.to_string()),
        ]);
        self.external_count += 1;
    }
}

/// Sets the location of every external tensor after [`Layout::arrange_tensors`].
pub(super) fn set_location(message: &mut impl TensorContainer, location: Text) {
    message.for_each_tensor(&mut |tensor| {
        if tensor.is_external() {
            tensor.external_data[0].value = Some(location.clone());
        }
    });
}

fn is_large(tensor: &TensorProto) -> bool {
    let is_numeric = tensor.dtype().is_ok() && tensor.segment.is_none();
    match tensor.storage() {
        Storage::Raw => tensor.raw_data.as_ref().is_some_and(|raw| raw.len() >= LARGE_PAYLOAD),
        Storage::Typed => {
            is_numeric && tensor.get_decoded_size().is_ok_and(|nbytes| nbytes >= LARGE_PAYLOAD)
        }
        _ => false,
    }
}
