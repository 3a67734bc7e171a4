//! Accesses and measures a model's payloads without making them resident.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use dlferry_bridge::Result;

use super::layout::PAGE;
use crate::{
    Model,
    io::{LARGE_PAYLOAD, Payload, get_external_data_value},
    proto::{
        ModelProto, TensorProto, Text,
        walk::{self, AnyTensor},
    },
    wire::{Alignment, Framing},
};

/// Returns the mapped bytes of a numeric tensor, or `None` if its values are in a typed field. The
/// pages are released when the bytes are dropped. The caller must call [`check_unchanged`] before
/// it returns or commits anything that it has derived from them.
pub fn map_payload(model: &Model, tensor: &TensorProto) -> Result<Option<Bytes>> {
    let map_bytes = || {
        let Some(payload) = tensor.get_payload(&model.files)? else { return Ok(None) };
        if payload.len() < LARGE_PAYLOAD {
            return payload.read().map(Some);
        }
        payload.check_unchanged().map(|()| Some(payload.map_bytes()))
    };
    map_bytes().map_err(|error| error.context(tensor.format_label()))
}

/// Fails if the model's file, or a file that contains one of its tensors, was modified in place.
pub fn check_unchanged(model: &Model) -> Result<()> {
    model.files.check_owner_unchanged()?;
    list_dense_tensors(model).iter().try_for_each(|tensor| tensor.check_unchanged(&model.files))
}

/// Counts the tensors, and the parts of sparse ones, that are in a data file.
pub fn count_external_tensors(model: &Model) -> usize {
    list_dense_tensors(model).iter().filter(|tensor| tensor.is_external()).count()
}

/// Returns the location and the whole contents of the data file of `tensor`, if it has one that
/// can be opened.
pub fn get_data_file<'a>(model: &Model, tensor: &'a TensorProto) -> Option<(&'a Text, Payload)> {
    let location = get_external_data_value(tensor, "location").filter(|_| tensor.is_external())?;
    Some((location, model.files.open_data_file(location).ok()?))
}

/// Calls `copy`, which reads the mapped `payloads` in foreign code, while a thread repeatedly
/// releases their pages. Otherwise the pages would stay resident in addition to their copies.
pub fn release_pages_during<T>(payloads: &[Bytes], copy: impl FnOnce() -> T) -> T {
    const MIN_TOTAL_LEN: usize = 16 << 20;
    const MIN_INTERVAL: Duration = Duration::from_millis(5);
    let payloads = payloads.iter().cloned().map(Payload::from);
    let payloads = Vec::from_iter(payloads.filter(Payload::is_from_file));
    if payloads.iter().map(Payload::len).sum::<usize>() < MIN_TOTAL_LEN {
        return copy();
    }
    thread::scope(|scope| {
        // Dropping the sender stops the thread.
        let (_sender, receiver) = mpsc::channel::<()>();
        let release_until_stopped = move || {
            let mut interval = MIN_INTERVAL;
            while receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let start = Instant::now();
                payloads.iter().for_each(Payload::release_pages);
                // The thread is busy for at most a third of the time.
                interval = MIN_INTERVAL.max(2 * start.elapsed());
            }
        };
        // If the thread cannot be spawned, the only effect is a larger resident size.
        let _ = thread::Builder::new().spawn_scoped(scope, release_until_stopped);
        copy()
    })
}

fn list_dense_tensors(model: &Model) -> Vec<&TensorProto> {
    let mut tensors = Vec::new();
    walk::shared::visit_model(model.proto(), &mut |_, message| match message {
        AnyTensor::Dense(tensor) => tensors.push(tensor),
        AnyTensor::Sparse(sparse) => {
            tensors.extend(sparse.values.as_deref().into_iter().chain(sparse.indices.as_deref()));
        }
    });
    tensors
}

/// Returns the size of `tensor` in a model and its data file, without alignment padding.
pub fn get_stored_len(tensor: &TensorProto) -> u64 {
    (tensor.compute_framed_len(Alignment::Off) as u64).saturating_add(get_external_len(tensor))
}

/// Returns the length of the serialized `model`, without alignment padding.
pub fn get_encoded_len(model: &ModelProto) -> usize {
    model.compute_framed_len(Alignment::Off)
}

/// Returns the length of the file that `model` was opened from, or `None` if it has been edited.
pub fn get_file_len(model: &Model) -> Option<u64> {
    if model.is_edited {
        return None;
    }
    let file = model.path()?.metadata().ok()?;
    if file.is_file() { Some(file.len()) } else { None }
}

/// Returns true if `model` has a data file, or had one before an edit replaced its contents.
pub(super) fn has_data_file(model: &Model) -> bool {
    model.files.prefers_data_file || get_external_data_len(model) > 0
}

/// Returns the total size of the model's tensors in data files.
pub fn get_external_data_len(model: &Model) -> u64 {
    list_dense_tensors(model).into_iter().map(get_external_len).fold(0, u64::saturating_add)
}

/// Estimates the number of bytes that aligning the model's tensors adds to a save.
pub fn estimate_padding_len(model: &Model) -> u64 {
    let get_padding = |tensor: &TensorProto| match get_external_len(tensor) {
        _ if !tensor.is_external() => {
            (tensor.compute_framed_len(Alignment::On) - tensor.compute_framed_len(Alignment::Off))
                as u64
        }
        // This is the distance from the end of the payload to the next page.
        len if len >= LARGE_PAYLOAD as u64 => len.wrapping_neg() % PAGE,
        _ => 0,
    };
    list_dense_tensors(model).into_iter().map(get_padding).sum()
}

fn get_external_len(tensor: &TensorProto) -> u64 {
    if tensor.is_external() { tensor.get_decoded_size().unwrap_or(0) as u64 } else { 0 }
}
