//! Writes new values to a temporary file as they are computed.
//!
//! A background thread writes one batch of payloads while the next values are computed.
//! [Borrowed](Ownership::Borrowed) memory may be overwritten by then, so a small borrowed payload
//! is copied, and a large one is written synchronously.

use std::mem::take;

use bytes::Bytes;
use dlferry_bridge::{CopyPolicy, Result, Value};

use crate::{
    ModelWriter, io::LARGE_PAYLOAD, model::background_writer::BackgroundWriter, proto::TensorProto,
};

/// The minimum size of a batch in bytes. Each write requires a thread and a mapping.
const MIN_BATCH_LEN: usize = 4 << 20;

/// The ownership of a new value's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ownership {
    /// The caller keeps the memory alive and does not write to it.
    Shared,
    /// The memory is not written to again, and is freed when the value is dropped.
    Owned,
    /// The caller may overwrite the memory with the next value.
    Borrowed,
}

struct Stream {
    writer: BackgroundWriter,
    tensors: Vec<TensorProto>,
    /// The indices in `tensors` of the next batch.
    queued: Vec<usize>,
    /// The indices in `tensors` of the batch that is being written.
    writing: Vec<usize>,
    /// The total length of the queued payloads.
    queued_len: usize,
}

/// Encodes `values` as tensors, most of whose payloads are mappings of the writer's temporary file.
pub(super) fn write_values<'a>(
    values: impl Iterator<Item = Result<(&'a str, Value, Ownership)>>,
    writer: ModelWriter,
) -> Result<(Vec<TensorProto>, ModelWriter)> {
    let (tensors, queued, writing) = Default::default();
    let mut stream =
        Stream { writer: BackgroundWriter::new(writer), tensors, queued, writing, queued_len: 0 };
    for result in values {
        let (name, value, ownership) = result?;
        let (tensor, ownership) = match TensorProto::from_value(name, &value, CopyPolicy::Never) {
            Ok(shared) => (shared, ownership),
            // Encoding requires a copy, which the caller cannot write to.
            Err(_) => {
                (TensorProto::from_value(name, &value, CopyPolicy::IfNeeded)?, Ownership::Owned)
            }
        };
        drop(value);
        stream.push_tensor(tensor, ownership)?;
    }
    stream.finish_write()?;
    Ok((stream.tensors, stream.writer.into_writer()?))
}

impl Stream {
    fn push_tensor(&mut self, mut tensor: TensorProto, ownership: Ownership) -> Result<()> {
        let len = tensor.raw_data.as_ref().map_or(0, Bytes::len);
        let stays_in_memory = ownership == Ownership::Shared
            || self.writer.try_keep_in_memory(len as u64, LARGE_PAYLOAD as u64);
        let is_synchronous =
            ownership == Ownership::Borrowed && !stays_in_memory && len >= MIN_BATCH_LEN;
        if ownership == Ownership::Borrowed && !is_synchronous {
            tensor.raw_data = tensor.raw_data.map(|borrowed| Bytes::copy_from_slice(&borrowed));
        }
        if !stays_in_memory {
            self.queued.push(self.tensors.len());
            self.queued_len += len;
        }
        self.tensors.push(tensor);
        if self.queued_len >= MIN_BATCH_LEN {
            self.start_write()?;
        }
        if is_synchronous { self.finish_write() } else { Ok(()) }
    }

    fn start_write(&mut self) -> Result<()> {
        self.finish_write()?;
        self.writing = take(&mut self.queued);
        self.queued_len = 0;
        // Moving the payloads lets the writer free each one as soon as it is written.
        let take_payload = |&index: &usize| self.tensors[index].raw_data.take().unwrap_or_default();
        let payloads = self.writing.iter().map(take_payload).collect();
        self.writer.start_write(payloads)
    }

    fn finish_write(&mut self) -> Result<()> {
        for (&index, mapped) in self.writing.iter().zip(self.writer.finish_write()?) {
            self.tensors[index].raw_data = Some(mapped);
        }
        Ok(())
    }
}
