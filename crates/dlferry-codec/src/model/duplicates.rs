//! Detects initializers of one graph that have the same name.
//!
//! ONNX Runtime chooses among such initializers by their size and storage. An operation that drops
//! one, or moves one into or out of a data file, therefore requires their values to be equal.

use std::collections::hash_map::Entry;

use dlferry_bridge::Result;
use foldhash::HashMap;

use crate::{
    StoredTensor,
    io::DataFiles,
    proto::{ModelProto, TensorProto, walk},
};

/// Returns each initializer that repeats a name, with the first of that name as its duplicate.
pub(super) fn list_duplicates<'a>(
    model: &'a ModelProto,
    files: &'a DataFiles,
) -> Vec<StoredTensor<'a>> {
    let mut first_messages = HashMap::default();
    let mut repeated = Vec::new();
    walk::shared::visit_model(model, &mut |location, message| {
        if !location.is_initializer() {
            return;
        }
        // The stored name distinguishes non-UTF-8 names that decode to the same string.
        let stored_name = message.proto().map(|proto| &proto.name);
        match first_messages.entry((location.get_name(message), stored_name)) {
            Entry::Vacant(entry) => _ = entry.insert(message),
            Entry::Occupied(entry) => repeated.push(StoredTensor {
                duplicates: vec![*entry.get()],
                ..StoredTensor::new(location.get_name(message), message, files, None)
            }),
        }
    });
    repeated
}

/// Fails if the duplicate initializers of `original` differ, and one of them has moved into or out
/// of a data file in `arranged`.
pub(super) fn check_moved_duplicates(
    original: &ModelProto,
    arranged: &ModelProto,
    files: &DataFiles,
) -> Result<()> {
    let list_external_flags = |model| {
        let duplicates = list_duplicates(model, files);
        let messages = duplicates.iter().flat_map(|stored| [stored.message, stored.duplicates[0]]);
        Vec::from_iter(messages.map(|message| message.proto().map(TensorProto::is_external)))
    };
    if list_external_flags(original) == list_external_flags(arranged) {
        return Ok(());
    }
    list_duplicates(original, files).iter().try_for_each(StoredTensor::check_duplicates)
}
