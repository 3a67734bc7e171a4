//! Converts a model's metadata to C strings.

use std::ffi::{CString, c_char};

use dlferry::{ModelMetadata, Result};

use crate::arguments::{as_ptr_or_null, to_c_strings};

/// The metadata of a model. An absent string field is an empty string.
///
/// Only the library allocates this struct, and a later version may append fields.
#[repr(C)]
pub struct DlferryModelMetadata {
    /// The name of the tool that wrote the model.
    pub producer_name: *const c_char,
    /// The model's namespace, such as "org.example".
    pub domain: *const c_char,
    /// The model's version, or 0 if it is not set.
    pub version: i64,
    /// The model's doc string.
    pub description: *const c_char,
    /// The name of the main graph.
    pub graph_name: *const c_char,
    /// The doc string of the main graph.
    pub graph_description: *const c_char,
    /// The number of `metadata_props` entries.
    pub custom_count: usize,
    /// The sorted keys of `metadata_props`, or NULL if `custom_count` is 0.
    pub custom_keys: *const *const c_char,
    /// The values in the order of `custom_keys`, or NULL if `custom_count` is 0.
    pub custom_values: *const *const c_char,
}

/// A [`DlferryModelMetadata`] that owns the strings and arrays behind its pointers.
pub(crate) struct OwnedMetadata {
    pub view: DlferryModelMetadata,
    _strings: [Vec<CString>; 3],
    _arrays: [Vec<*const c_char>; 2],
}

impl OwnedMetadata {
    pub fn new(metadata: &ModelMetadata) -> Result<Self> {
        let ModelMetadata {
            producer_name, domain, description, graph_name, graph_description, ..
        } = metadata;
        let fields =
            to_c_strings([producer_name, domain, description, graph_name, graph_description])?;
        let keys = to_c_strings(metadata.custom.keys())?;
        let values = to_c_strings(metadata.custom.values())?;
        let arrays = [&keys, &values]
            .map(|strings| Vec::from_iter(strings.iter().map(|string| string.as_ptr())));
        let view = DlferryModelMetadata {
            producer_name: fields[0].as_ptr(),
            domain: fields[1].as_ptr(),
            version: metadata.version.unwrap_or(0),
            description: fields[2].as_ptr(),
            graph_name: fields[3].as_ptr(),
            graph_description: fields[4].as_ptr(),
            custom_count: keys.len(),
            custom_keys: as_ptr_or_null(&arrays[0]),
            custom_values: as_ptr_or_null(&arrays[1]),
        };
        Ok(Self { view, _strings: [fields, keys, values], _arrays: arrays })
    }
}
