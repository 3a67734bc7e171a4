//! Splits a model into a small message and a list of payloads, so that ONNX Runtime can borrow or
//! copy weights of any total size.
//!
//! In the message, each large tensor of the main graph is external data in an in-memory file that
//! is named by its index in the list. ONNX Runtime supports such files only for the main graph, so
//! the tensors of subgraphs and functions stay inline.

use std::collections::HashSet;

use dlferry_bridge::{CopyPolicy, Result, bail};
use dlferry_codec::{
    Bytes, Model, Storage,
    internal::{
        self, LARGE_PAYLOAD, MAX_MESSAGE, Payload, check_unchanged, get_stored_len, map_payload,
    },
    proto::{
        GraphProto, ModelProto, NodeProto, StringStringEntryProto, TensorProto, Text, data_location,
    },
};

use super::{memory_files::MemoryFiles, workarounds};
use crate::session::aliasing::Aliasing;

pub(super) struct StrippedModel {
    pub message: Vec<u8>,
    /// One in-memory file for each payload.
    pub files: MemoryFiles,
}

impl StrippedModel {
    pub fn from_model(model: &Model, aliasing: &Aliasing) -> Result<Self> {
        check_unchanged(model)?;
        let mut proto = model.proto().clone();
        workarounds::remove_unused_missing_weights(&mut proto, model);
        internal::edit_tensors(&mut proto, |tensor| {
            inline_external_data(tensor, model)?;
            workarounds::normalize_bools(tensor);
            Ok(())
        })?;
        workarounds::add_output_identities(&mut proto);

        let mut inline_names = internal::find_names_read_by_value(&proto);
        inline_names.extend(aliasing.overwritten.iter().cloned());
        // ONNX Runtime binds a borrowed weight by name, which fails for a duplicate name.
        let mut weight_names = HashSet::new();
        if let Some(graph) = &mut proto.graph {
            for (name, _) in iter_weights_mut(graph) {
                if !weight_names.insert(name.clone()) {
                    inline_names.insert(name);
                }
            }
        }
        let mut files = MemoryFiles::default();
        take_payloads(&mut proto, &inline_names, &mut files)?;
        // Hoisting is a fallback, because ONNX Runtime applies fewer optimizations to a subgraph
        // whose weights are in an outer scope, which can change rounding.
        if internal::get_encoded_len(&proto) > MAX_MESSAGE {
            hoist_subgraph_weights(&mut proto, &inline_names);
            take_payloads(&mut proto, &inline_names, &mut files)?;
        }
        let len = internal::get_encoded_len(&proto);
        if len > MAX_MESSAGE {
            bail!(
                Limit,
                "the model's strings, sparse tensors, attributes and functions take {len} bytes, \
                 which exceeds ONNX Runtime's limit of 2 GiB for inline data"
            );
        }
        Ok(Self { message: internal::encode_unaligned(&proto)?, files })
    }

    /// Reads each mapped payload into memory, so that a session can borrow it.
    pub fn read_payloads(mut self) -> Result<Self> {
        for payload in &mut self.files.contents {
            *payload = Payload::from(payload.clone()).read()?;
        }
        Ok(self)
    }

    /// Returns `true` if at least half of the payload bytes are in memory instead of in files. A
    /// session borrows all of its weights or none, and retains each borrowed weight beside its
    /// prepacked copy.
    pub fn is_mostly_in_memory(&self) -> bool {
        let payloads = &self.files.contents;
        let in_memory =
            payloads.iter().filter(|&bytes| !Payload::from(bytes.clone()).is_from_file());
        2 * in_memory.map(Bytes::len).sum::<usize>() >= payloads.iter().map(Bytes::len).sum()
    }
}

/// Converts an external `tensor` to an inline tensor, whose `raw_data` is mapped from the data
/// file.
pub(super) fn inline_external_data(tensor: &mut TensorProto, model: &Model) -> Result<()> {
    if tensor.is_external() {
        tensor.raw_data = map_payload(model, tensor)?;
        tensor.external_data.clear();
        tensor.data_location = None;
    }
    Ok(())
}

/// Returns the initializers of `graph` and the tensors of its Constant nodes, with their value
/// names.
pub(super) fn iter_weights_mut(
    graph: &mut GraphProto,
) -> impl Iterator<Item = (Text, &mut TensorProto)> {
    let initializers = graph
        .initializer
        .iter_mut()
        .map(|tensor| (tensor.name.clone().unwrap_or_default(), tensor));
    initializers.chain(graph.node.iter_mut().filter_map(get_constant_tensor))
}

fn get_constant_tensor(node: &mut NodeProto) -> Option<(Text, &mut TensorProto)> {
    if internal::get_standard_op(node) != b"Constant" {
        return None;
    }
    let name = node.output.first()?.clone();
    let tensor = node.attribute.first_mut()?.t.as_deref_mut()?;
    Some((name, tensor))
}

fn is_large(tensor: &TensorProto) -> bool {
    get_stored_len(tensor) >= LARGE_PAYLOAD as u64 && !tensor.is_external()
}

/// Moves the bytes of the main graph's large tensors to `files`, and marks them as external.
fn take_payloads(
    model: &mut ModelProto,
    inline_names: &HashSet<Text>,
    files: &mut MemoryFiles,
) -> Result<()> {
    let empty_model = Model::new(ModelProto::default());
    let Some(graph) = &mut model.graph else { return Ok(()) };
    for (name, tensor) in iter_weights_mut(graph) {
        if !is_large(tensor) || inline_names.contains(&name) {
            continue;
        }
        // String tensors, corrupt tensors and tensors of unknown dtypes stay inline, for ONNX
        // Runtime to accept or reject.
        let stored = empty_model.resolve(tensor);
        let (Ok(Some(_)), Ok(nbytes)) = (stored.dtype(), stored.nbytes()) else { continue };
        if stored.storage() == Storage::Typed {
            let Ok(value) = stored.to_value(CopyPolicy::IfNeeded) else { continue };
            tensor.set_value(&value, CopyPolicy::IfNeeded)?;
        }
        let Some(payload) = tensor.raw_data.take_if(|raw| raw.len() == nbytes) else { continue };
        let location = format!("memory-{}", files.contents.len());
        tensor.data_location = Some(data_location::EXTERNAL);
        tensor.external_data = vec![
            StringStringEntryProto::new("location", location.clone()),
            StringStringEntryProto::new("length", nbytes.to_string()),
        ];
        files.add_if_oversized(&name, tensor, &payload);
        files.locations.push(location);
        files.contents.push(Payload::from(payload).map_bytes());
    }
    files.remove_unused_weights(model);
    Ok(())
}

/// Moves the large tensors of subgraphs to the main graph, and replaces each with an Identity
/// node.
fn hoist_subgraph_weights(model: &mut ModelProto, inline_names: &HashSet<Text>) {
    let Some(main) = model.graph.as_deref_mut() else { return };
    let mut hoist_weight = |name: Text, tensor: &mut TensorProto| {
        if !is_large(tensor) || inline_names.contains(&name) {
            return None;
        }
        let outer_name = Text::from(format!("dlferry.moved_weight.{}", main.initializer.len()));
        let mut moved_tensor = std::mem::take(tensor);
        moved_tensor.name = Some(outer_name.clone());
        main.initializer.push(moved_tensor);
        Some(NodeProto::new("Identity", [outer_name], [name]))
    };
    internal::edit_nested_nodes(&mut main.node, &mut |node| {
        for graph in internal::iter_subgraphs_mut(node) {
            for inner in &mut graph.node {
                if let Some((name, tensor)) = get_constant_tensor(inner)
                    && let Some(identity) = hoist_weight(name, tensor)
                {
                    *inner = identity;
                }
            }
            let inputs: HashSet<_> = graph.input.iter().map(|input| &input.name).collect();
            let mut identities = Vec::new();
            graph.initializer.retain_mut(|tensor| {
                // An initializer that is also an input is only that input's default value.
                if inputs.contains(&tensor.name) {
                    return true;
                }
                let name = tensor.name.clone().unwrap_or_default();
                let Some(identity) = hoist_weight(name, tensor) else { return true };
                identities.push(identity);
                false
            });
            graph.node.splice(0..0, identities);
        }
    });
}
