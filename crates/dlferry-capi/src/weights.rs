//! Reads and writes files of named tensors.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{CString, c_char},
};

use dlferry::{
    CopyPolicy, SaveOptions, ValueType, Weights, bail, dlpack::DLManagedTensorVersioned,
};
use dlferry_ort::internal::copy_imported_to_host;

use crate::{
    arguments::{
        DlferryCopyPolicy, borrow_tensor, deref_out_pointer, deref_pointer, export_tensor,
        free_handle, get_string_ptr, into_handle, read_key_values, read_path, read_slice, read_str,
        read_str_array, to_c_messages, to_c_strings, to_copy_policy,
    },
    bytes::{DlferryBytes, write_warnings},
    status::{DlferryStatus, catch_errors},
};

/// An open file of named tensors. Each tensor is read on demand.
pub struct DlferryWeights {
    weights: Weights,
    names: Vec<CString>,
    metadata_keys: Vec<CString>,
    metadata_values: Vec<CString>,
}

/// Opens an ONNX model, a .pb, .npy, .npz or .safetensors file, a PyTorch checkpoint, the index of
/// a sharded checkpoint, or a checkpoint's directory. The caller owns `*out`, and frees it with
/// dlferry_weights_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_open(
    path: *const c_char,
    out: *mut *mut DlferryWeights,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let path = read_path(path, "path")?;
        let weights = Weights::open(path)?;
        weights.open_shards()?;
        out.write(into_handle(DlferryWeights {
            names: to_c_strings(weights.names()).map_err(|error| error.context(path.display()))?,
            metadata_keys: to_c_messages(weights.metadata().keys()),
            metadata_values: to_c_messages(weights.metadata().values()),
            weights,
        }));
        Ok(())
    })
}

/// Makes later reads cast each floating-point tensor to `dtype`, a name such as "bfloat16". A read
/// fails if a value would overflow. No other thread may use `weights` during this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_set_dtype(
    weights: *mut DlferryWeights,
    dtype: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let uncast = deref_pointer(weights, "weights")?.weights.clone();
        (*weights).weights = uncast.with_dtype(read_str(dtype, "dtype")?.parse()?)?;
        Ok(())
    })
}

/// Returns the number of tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_count(weights: *const DlferryWeights) -> usize {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { weights.as_ref() }.map_or(0, |weights| weights.names.len())
}

/// Returns the name of the tensor at `index`, or NULL if `index` is out of range. `weights` owns
/// the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_name(
    weights: *const DlferryWeights,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { weights.as_ref() }.map_or(&[], |weights| &weights.names), index)
}

/// Returns the metadata key at `index`, in sorted order, or NULL if `index` is out of range.
/// `weights` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_metadata_key(
    weights: *const DlferryWeights,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { weights.as_ref() }.map_or(&[], |weights| &weights.metadata_keys), index)
}

/// Returns the metadata value at `index`, in key order, or NULL if `index` is out of range.
/// `weights` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_metadata_value(
    weights: *const DlferryWeights,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(
        unsafe { weights.as_ref() }.map_or(&[], |weights| &weights.metadata_values),
        index,
    )
}

/// Reads the tensor `name` into `*out`, which the caller owns. The tensor is writable, except that
/// DLFERRY_COPY_NEVER returns a read-only mapping of the file. Fails if the file has been modified
/// in place since it was opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_tensor(
    weights: *const DlferryWeights,
    name: *const c_char,
    copy: DlferryCopyPolicy,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let weights = &deref_pointer(weights, "weights")?.weights;
        let out = deref_out_pointer(out)?;
        let tensor = weights.tensor(read_str(name, "name")?, to_copy_policy(copy)?)?;
        out.write(export_tensor(tensor)?);
        Ok(())
    })
}

/// Reads the tensor `name` to `device`, which is "cpu" or a CUDA device such as "cuda:0". The
/// caller owns `*out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_get_on_device(
    weights: *const DlferryWeights,
    name: *const c_char,
    device: *const c_char,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let weights = &deref_pointer(weights, "weights")?.weights;
        let out = deref_out_pointer(out)?;
        let value =
            weights.get_on_device(read_str(name, "name")?, read_str(device, "device")?.parse()?)?;
        out.write(export_tensor(value.into_tensor()?)?);
        Ok(())
    })
}

/// Frees `weights`, which may be NULL. Its tensors stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_weights_free(weights: *mut DlferryWeights) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(weights) }
}

/// Writes `count` borrowed tensors to a .safetensors or .npz file, one at a time, with
/// `metadata_count` metadata keys and values.
///
/// An index `path` such as "model.safetensors.index.json" writes shards to the same directory. Each
/// shard contains at most `shard_size` bytes of tensors, or one larger tensor. A `shard_size` of 0
/// selects 5 GB, and is required for any other path. See dlferry_extract() for `warnings`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_save_weights(
    names: *const *const c_char,
    tensors: *const *mut DLManagedTensorVersioned,
    count: usize,
    path: *const c_char,
    metadata_keys: *const *const c_char,
    metadata_values: *const *const c_char,
    metadata_count: usize,
    shard_size: u64,
    warnings: *mut DlferryBytes,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // The borrowed tensors are dropped before returning.
    catch_errors(|| unsafe {
        let mut types = Vec::new();
        let mut tensors_by_name = HashMap::new();
        let names = read_str_array(names, count, "names")?;
        for (name, &tensor) in names.into_iter().zip(read_slice(tensors, count, "tensors")?) {
            let tensor = borrow_tensor(tensor, CopyPolicy::IfNeeded)
                .map_err(|error| error.context(format_args!("tensor {name:?}")))?;
            types.push((name, ValueType::fixed(tensor.dtype(), tensor.shape())));
            tensors_by_name.insert(name.to_owned(), tensor);
        }
        let mut metadata = BTreeMap::new();
        let pairs = read_key_values(metadata_keys, metadata_values, metadata_count);
        for (key, value) in pairs.map_err(|error| error.context("metadata"))? {
            if metadata.insert(key, value).is_some() {
                bail!(Name, "`metadata_keys` must be unique, got {key:?} twice");
            }
        }
        let mut options = SaveOptions::new();
        if shard_size > 0 {
            options = options.shard_size(shard_size);
        }
        // Copy each device tensor to the host lazily, so that only one host copy exists at a time.
        let weights = Weights::lazy(types, move |name| {
            Ok(copy_imported_to_host(&tensors_by_name[name])?.into())
        })?;
        let saved = weights.with_metadata(metadata).save_with(read_path(path, "path")?, options)?;
        write_warnings(warnings, saved.warnings());
        Ok(())
    })
}
