//! Reads a model's metadata from its session.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ptr};

use dlferry_bridge::Result;

use crate::api::{call, create, get, get_default_allocator, sys, take_c_string};

/// The metadata of a model. A missing string field is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelMetadata {
    /// The name of the tool that produced the model.
    pub producer_name: String,
    /// The model's namespace, such as `org.example`.
    pub domain: String,
    /// The model's version, if it declares one.
    pub version: Option<i64>,
    /// The model's doc string.
    pub description: String,
    /// The name of the main graph.
    pub graph_name: String,
    /// The doc string of the main graph.
    pub graph_description: String,
    /// The model's `metadata_props`.
    pub custom: BTreeMap<String, String>,
}

impl ModelMetadata {
    /// # Safety
    /// `session` must be valid.
    pub(crate) unsafe fn from_session(session: *const sys::OrtSession) -> Result<Self> {
        // SAFETY: `allocator` allocates each string and the key array, and each is freed once.
        unsafe {
            let metadata = create!(SessionGetModelMetadata(session))?;
            let allocator = get_default_allocator()?;
            let raw = metadata.ptr();
            let (mut keys, mut len) = (ptr::null_mut(), 0);
            call!(ModelMetadataGetCustomMetadataMapKeys(raw, allocator, &mut keys, &mut len))?;
            let mut custom = BTreeMap::new();
            for index in 0..len as usize {
                let key = *keys.add(index);
                let value = get!(ModelMetadataLookupCustomMetadataMap(raw, allocator, key))?;
                custom.insert(take_c_string(key)?, take_c_string(value)?);
            }
            call!(AllocatorFree(allocator, keys.cast()))?;
            Ok(Self {
                producer_name: take_c_string(get!(ModelMetadataGetProducerName(raw, allocator))?)?,
                domain: take_c_string(get!(ModelMetadataGetDomain(raw, allocator))?)?,
                // ONNX Runtime reports a missing version as `i64::MAX`.
                version: Some(get!(ModelMetadataGetVersion(raw))?).filter(|v| *v != i64::MAX),
                description: take_c_string(get!(ModelMetadataGetDescription(raw, allocator))?)?,
                graph_name: take_c_string(get!(ModelMetadataGetGraphName(raw, allocator))?)?,
                graph_description: take_c_string(get!(ModelMetadataGetGraphDescription(
                    raw, allocator
                ))?)?,
                custom,
            })
        }
    }
}
