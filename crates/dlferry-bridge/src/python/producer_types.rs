//! A cache of each Python type's capabilities as a DLPack producer. Looking them up on every import
//! would take longer than the import.
//!
//! Libraries are recognized by the attributes of their types, so that none has to be imported.
#![allow(unsafe_code)]

use std::sync::{Mutex, PoisonError};

use dlpark::ffi::{DLPackExchangeAPI, DLPackExchangeAPIHeader};
use pyo3::{ffi, prelude::*, types::PyType};

use super::numpy_abi::NumpyApi;

/// Each entry keeps its type alive, so that the address cannot be reused by another type.
static CACHE: Mutex<Vec<(Py<PyType>, ProducerType)>> = Mutex::new(Vec::new());
const MAX_CACHED_TYPES: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct ProducerType {
    pub has_dlpack: bool,
    /// Whether the type is a PyTorch tensor, which may be lazily conjugated or negated, or fake.
    pub is_torch_tensor: bool,
    /// Whether the type uses PyTorch's `__dlpack__`, which rejects a tensor that requires a
    /// gradient or is not on the current device.
    pub has_torch_dlpack: bool,
    /// Whether the type is an onnx-ir tensor, whose `__dlpack__` exports the storage array, which
    /// may have a different dtype and shape than the tensor.
    pub is_onnx_ir_tensor: bool,
    /// Whether the type is a NumPy masked array, whose `__dlpack__` drops the mask.
    pub is_masked_array: bool,
    /// The type's function table for DLPack's C exchange API, if it has one.
    pub exchange_api: Option<&'static DLPackExchangeAPI>,
}

// SAFETY: an exchange table is constant, and lives as long as the process.
unsafe impl Send for ProducerType {}

impl ProducerType {
    #[inline]
    pub fn from_object(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, producer_type)) =
            cache.iter().find(|(class, _)| class.as_ptr() == object.get_type_ptr().cast())
        {
            return Ok(*producer_type);
        }
        // Inspecting a type runs Python code, and dropping one may too, so neither is done under
        // the lock.
        drop(cache);
        let class = object.get_type();
        let producer_type = Self::inspect_type(&class)?;
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        let evicted = if cache.len() == MAX_CACHED_TYPES { Some(cache.remove(0)) } else { None };
        cache.push((class.unbind(), producer_type));
        drop(cache);
        drop(evicted);
        Ok(producer_type)
    }

    #[cold]
    fn inspect_type(class: &Bound<'_, PyType>) -> PyResult<Self> {
        // Later arrays are then read directly, without DLPack.
        if class.name()? == "ndarray" && class.module().is_ok_and(|module| module == "numpy") {
            NumpyApi::get_or_load(class.py())?;
        }
        let exchange_api = find_exchange_api(class)?;
        let is_torch_tensor = class.hasattr("resolve_neg")? && class.hasattr("resolve_conj")?;
        let is_masked_array = class.hasattr("filled")? && class.hasattr("recordmask")?;
        let is_onnx_ir_tensor = class.hasattr("metadata_props")? && class.hasattr("tobytes")?;
        let dlpack = class.getattr_opt("__dlpack__")?;
        let module = dlpack.as_ref().and_then(|method| method.getattr("__module__").ok());
        let has_torch_dlpack =
            is_torch_tensor || module.map_or(Ok(false), |module| module.eq("torch._tensor"))?;
        Ok(Self {
            has_dlpack: dlpack.is_some(),
            is_torch_tensor,
            has_torch_dlpack,
            is_onnx_ir_tensor,
            is_masked_array,
            exchange_api,
        })
    }
}

/// Finds the exchange table of `class` or its nearest base class. A subclass that overrides
/// `__dlpack__` does not inherit a table, so that its override is called.
fn find_exchange_api(class: &Bound<'_, PyType>) -> PyResult<Option<&'static DLPackExchangeAPI>> {
    for base in class.mro() {
        let attributes = base.getattr("__dict__")?;
        if let Ok(capsule) = attributes.get_item("__dlpack_c_exchange_api__") {
            return Ok(get_exchange_table(&capsule));
        }
        if attributes.contains("__dlpack__")? {
            break;
        }
    }
    Ok(None)
}

/// Returns the table for DLPack major version 1, if the capsule's version chain has one.
fn get_exchange_table(capsule: &Bound<'_, PyAny>) -> Option<&'static DLPackExchangeAPI> {
    let name = c"dlpack_exchange_api".as_ptr();
    // SAFETY: a capsule with this name points to a header, followed by a table of that version.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), name) == 0 {
            return None;
        }
        let mut header =
            ffi::PyCapsule_GetPointer(capsule.as_ptr(), name).cast::<DLPackExchangeAPIHeader>();
        while header.as_ref()?.version.major != 1 {
            header = (*header).prev_api;
        }
        header.cast::<DLPackExchangeAPI>().as_ref()
    }
}
