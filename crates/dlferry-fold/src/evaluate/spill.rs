//! Writes large results to disk in the background while the next results are computed.
//!
//! A write starts only when the next batch does. The last results of a model without a data file
//! therefore stay in memory, where they already are, and are written once instead of twice.

use dlferry_bridge::Result;
use dlferry_codec::{Bytes, ModelWriter, internal::BackgroundWriter};
use dlferry_graph::{
    graph::{Graph, Origin, ValueId},
    weights::MAX_SMALL_BYTES,
};

pub struct Spill {
    writer: BackgroundWriter,
    /// The constants that are being written.
    values: Vec<ValueId>,
    /// The new constants that the next write will consider.
    queued: Vec<ValueId>,
}

fn get_payload_mut(graph: &mut Graph, value: ValueId) -> Option<&mut Bytes> {
    match &mut graph[value].origin {
        Origin::Constant(tensor) => tensor.raw_data.as_mut(),
        _ => None,
    }
}

impl Spill {
    pub fn new(writer: ModelWriter) -> Self {
        Self { writer: BackgroundWriter::new(writer), values: Vec::new(), queued: Vec::new() }
    }

    pub fn queue_constants(&mut self, constants: &[ValueId]) {
        self.queued.extend(constants);
    }

    /// Starts writing those of the queued constants that do not need to stay in memory.
    pub fn start_write(&mut self, graph: &mut Graph) -> Result<()> {
        let mut values = Vec::new();
        let mut payloads = Vec::new();
        for value in self.queued.drain(..) {
            let Some(payload) = get_payload_mut(graph, value) else { continue };
            if !self.writer.try_keep_in_memory(payload.len() as u64, MAX_SMALL_BYTES) {
                values.push(value);
                payloads.push(payload.clone());
            }
        }
        if values.is_empty() {
            return Ok(());
        }
        self.finish_write(graph)?;
        self.values = values;
        self.writer.start_write(payloads)
    }

    /// Waits for the current write, then replaces each written payload by its mapping of the file,
    /// which frees its memory.
    pub fn finish_write(&mut self, graph: &mut Graph) -> Result<()> {
        for (&value, mapped) in self.values.iter().zip(self.writer.finish_write()?) {
            if let Some(payload) = get_payload_mut(graph, value) {
                *payload = mapped;
            }
        }
        Ok(())
    }

    /// Writes the constants of `graph` that are still queued, unless it is the model's only graph
    /// and they will be saved inline.
    pub fn finish_graph(&mut self, graph: &mut Graph, is_only_graph: bool) -> Result<()> {
        if is_only_graph && !self.writer.is_external() {
            return Ok(());
        }
        self.start_write(graph)?;
        self.finish_write(graph)
    }

    pub fn into_writer(self) -> Result<ModelWriter> {
        self.writer.into_writer()
    }
}
