//! Data files that are passed to ONNX Runtime in memory. ONNX Runtime would keep a file that it
//! opens mapped, and would then compute with any bytes that another program later writes to that
//! file.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, path::Path};

use dlferry_bridge::{DType, Device, Result};
use dlferry_codec::{
    Bytes, Model,
    internal::{
        MAX_MESSAGE, count_external_tensors, find_names_read_by_value, get_data_file, map_payload,
        release_pages_during,
    },
    proto::{ModelProto, TensorProto, Text},
};

use super::workarounds::collect_used_names;
use crate::{
    api::{call, sys, to_c_string, to_os_path},
    value::borrow::create_borrowed_value,
};

#[derive(Default)]
pub(super) struct MemoryFiles {
    /// The `location` by which tensors refer to each file.
    pub locations: Vec<String>,
    /// The contents of each file. Contents that come from a file on disk are mapped.
    pub contents: Vec<Bytes>,
    oversized_weights: Vec<OversizedWeight>,
}

/// A weight above 2 GiB, which is passed as an `OrtValue`. ONNX Runtime copies a weight from an
/// in-memory file into a protobuf message, which has a 2 GiB limit.
struct OversizedWeight {
    name: Text,
    dtype: DType,
    shape: Vec<i64>,
    payload: Bytes,
}

impl MemoryFiles {
    /// Maps the data files of `model`. Returns `None` unless ONNX Runtime would read all external
    /// tensors from them, which it does only for the main graph's initializers, after shape
    /// inference.
    pub fn from_model(model: &Model) -> Option<Self> {
        let read_by_value = find_names_read_by_value(model.proto());
        let mut files = Self::default();
        let mut by_location = BTreeMap::new();
        let mut remaining_count = count_external_tensors(model);
        for tensor in &model.proto().graph.as_ref()?.initializer {
            let Some((location, file)) = get_data_file(model, tensor) else { continue };
            let name = tensor.name.as_ref().filter(|name| !read_by_value.contains(*name))?;
            files.add_if_oversized(name, tensor, &map_payload(model, tensor).ok()??);
            // ONNX Runtime 1.30 and older do not find a file whose location starts with `./`.
            let location = str::from_utf8(location).ok().filter(|text| !text.starts_with('.'))?;
            by_location.insert(location, file);
            remaining_count -= 1;
        }
        files.remove_unused_weights(model.proto());
        files.locations.extend(by_location.keys().map(|&location| location.into()));
        files.contents.extend(by_location.values().map(|file| file.map_bytes()));
        (remaining_count == 0).then_some(files)
    }

    /// Records the weight `name`, whose `payload` is part of one of the files, if it exceeds 2 GiB.
    pub fn add_if_oversized(&mut self, name: &Text, tensor: &TensorProto, payload: &Bytes) {
        if payload.len() > MAX_MESSAGE
            && let Ok(Some(dtype)) = Model::new(ModelProto::default()).resolve(tensor).dtype()
        {
            let (name, shape, payload) = (name.clone(), tensor.dims.clone(), payload.clone());
            self.oversized_weights.push(OversizedWeight { name, dtype, shape, payload });
        }
    }

    /// Removes the oversized weights that nothing consumes. ONNX Runtime deletes such an
    /// initializer, and then rejects a value for it.
    pub fn remove_unused_weights(&mut self, model: &ModelProto) {
        self.oversized_weights.retain(|weight| collect_used_names(model).contains(&weight.name));
    }

    /// Registers the files with `options`, for a session that copies its weights, and calls `load`.
    ///
    /// # Safety
    /// `options` must be valid, and must not be used after this call.
    pub unsafe fn copy_weights_during_load<T>(
        &self,
        options: *mut sys::OrtSessionOptions,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        for OversizedWeight { name, dtype, shape, payload } in &self.oversized_weights {
            let name = to_c_string(&name.to_str_lossy())?;
            let (data, len) = (payload.as_ptr().cast(), payload.len());
            // SAFETY: each list has one entry. The options share the value, whose bytes outlive
            // `load`, and the session copies them.
            unsafe {
                let value = create_borrowed_value(data, 0, len, *dtype, shape, Device::CPU)?;
                call!(AddExternalInitializers(
                    options,
                    &name.as_ptr(),
                    &value.ptr().cast_const(),
                    1
                ))?;
            }
        }
        // SAFETY: the contents outlive `load`, and the session copies them.
        unsafe { self.register_files(options)? };
        release_pages_during(&self.contents, load)
    }

    /// Registers the files with `options`.
    ///
    /// # Safety
    /// `options` must be valid, and the contents must outlive every read by its sessions.
    pub unsafe fn register_files(&self, options: *mut sys::OrtSessionOptions) -> Result<()> {
        if self.contents.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = self.locations.iter().map(|name| to_os_path(Path::new(name))).collect();
        let names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let pointers: Vec<_> =
            self.contents.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        let lens: Vec<_> = self.contents.iter().map(Bytes::len).collect();
        // SAFETY: each list has an entry for each file. ONNX Runtime copies the names, and only
        // reads the contents: a weight that a kernel overwrites is never borrowed.
        unsafe {
            call!(AddExternalInitializersFromMemory(
                options,
                names.as_ptr(),
                pointers.as_ptr(),
                lens.as_ptr(),
                lens.len()
            ))
        }
    }
}
