//! Writes payloads on a background thread while the next ones are computed.

use std::thread::{Builder, JoinHandle};

use bytes::Bytes;
use dlferry_bridge::{Error, Result, error};

use crate::ModelWriter;

/// Payloads that will be saved inline stay in memory up to this total size.
const MAX_BUFFERED_BYTES: u64 = 64 << 20;

/// A [`ModelWriter`] with at most one write in progress.
pub struct BackgroundWriter {
    /// `None` during a write, when the background thread owns the writer.
    writer: Option<ModelWriter>,
    write: Option<JoinHandle<(ModelWriter, Result<Vec<Bytes>>)>>,
    /// The number of further payload bytes that may stay in memory.
    remaining_bytes: u64,
}

fn make_thread_error() -> Error {
    error!(OutOfMemory, "the background writer thread failed to start or panicked")
}

impl BackgroundWriter {
    /// Wraps `writer`. No thread runs until [`start_write`](Self::start_write) is called.
    pub fn new(writer: ModelWriter) -> Self {
        let remaining_bytes = if writer.spill.is_external { 0 } else { MAX_BUFFERED_BYTES };
        Self { writer: Some(writer), write: None, remaining_bytes }
    }

    /// Returns true if the written payloads will be the data file. No write may be in progress.
    pub fn is_external(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| writer.spill.is_external)
    }

    /// Returns true if a payload of `len` bytes may stay in memory, and then deducts it from the
    /// budget. A payload of at most `max_small_len` bytes always may.
    pub fn try_keep_in_memory(&mut self, len: u64, max_small_len: u64) -> bool {
        let is_kept = len <= max_small_len.max(self.remaining_bytes);
        if is_kept {
            self.remaining_bytes = self.remaining_bytes.saturating_sub(len);
        }
        is_kept
    }

    /// Starts writing `payloads`. The previous write must be [finished](Self::finish_write).
    pub fn start_write(&mut self, mut payloads: Vec<Bytes>) -> Result<()> {
        let mut writer = self.writer.take().ok_or_else(make_thread_error)?;
        let write = move || {
            let result = writer.write_payloads(&mut payloads).map(|()| payloads);
            (writer, result)
        };
        self.write = Some(Builder::new().spawn(write).map_err(|_| make_thread_error())?);
        Ok(())
    }

    /// Waits for the write in progress, if any, and returns the mappings of its payloads.
    pub fn finish_write(&mut self) -> Result<Vec<Bytes>> {
        let Some(write) = self.write.take() else { return Ok(Vec::new()) };
        let (writer, result) = write.join().map_err(|_| make_thread_error())?;
        self.writer = Some(writer);
        result
    }

    /// Returns the writer. The last write must be finished.
    pub fn into_writer(mut self) -> Result<ModelWriter> {
        self.writer.take().ok_or_else(make_thread_error)
    }
}

impl Drop for BackgroundWriter {
    /// Waits for the write, so that the temporary file is removed before an error is reported.
    fn drop(&mut self) {
        if let Some(write) = self.write.take() {
            drop(write.join());
        }
    }
}
