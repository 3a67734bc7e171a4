//! Shape inference.

use std::{
    ffi::{CString, c_char},
    ptr,
};

use dlferry::{
    Model, Result, SaveOptions,
    fold::{InferOptions, infer},
};

use crate::{
    arguments::{
        free_handle, get_string_ptr, into_handle, read_path, read_slice, read_str, to_c_messages,
        update_options,
    },
    status::{DlferryStatus, catch_errors},
    value_info::{DlferryValueInfo, OwnedValueInfo},
};

/// Options for dlferry_infer(), which fix input dimensions.
pub struct DlferryInferOptions(InferOptions);

impl AsMut<InferOptions> for DlferryInferOptions {
    fn as_mut(&mut self) -> &mut InferOptions {
        &mut self.0
    }
}

/// The inferred types of a model's values.
pub struct DlferryInference {
    values: Vec<OwnedValueInfo>,
    losses: Vec<CString>,
    warnings: Vec<CString>,
}

/// Creates options that fix no dimension. The caller owns the result, and frees it with
/// dlferry_infer_options_free().
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_infer_options_new() -> *mut DlferryInferOptions {
    into_handle(DlferryInferOptions(InferOptions::new()))
}

/// Fixes the shape of the input `name`. A dimension of -1 keeps its declared value. `name` and
/// `shape` are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_infer_options_input_shape(
    options: *mut DlferryInferOptions,
    name: *const c_char,
    shape: *const i64,
    rank: usize,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| {
            Ok(options.input_shape(read_str(name, "name")?, read_slice(shape, rank, "shape")?))
        })
    }
}

/// Fixes every input dimension called `name` to `size`. `name` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_infer_options_dim(
    options: *mut DlferryInferOptions,
    name: *const c_char,
    size: i64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.dim(read_str(name, "name")?, size))) }
}

/// Frees `options`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_infer_options_free(options: *mut DlferryInferOptions) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(options) }
}

/// Infers the dtype and shape of every value in the model at `input`, without ONNX Runtime.
///
/// Unless `output` is NULL, saves the model there with the inferred types as its value_info and the
/// fixed dimensions in its inputs. `output` may be the same file as `input`. A node that cannot run
/// is reported by dlferry_inference_loss(), or fails the call if `options` fixes any dimension.
///
/// `options` and `out` may be NULL too. The caller owns `*out`, and frees it with
/// dlferry_inference_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_infer(
    input: *const c_char,
    output: *const c_char,
    options: *const DlferryInferOptions,
    out: *mut *mut DlferryInference,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let input = read_path(input, "input")?;
        let mut model = Model::open(input)?;
        let defaults = InferOptions::new();
        let inference = infer(&model, options.as_ref().map_or(&defaults, |options| &options.0))?;
        // Convert the names first, so that a name with a NUL fails before `output` is written.
        let infos = if out.is_null() { &[] } else { inference.values() };
        let values = infos.iter().map(OwnedValueInfo::new).collect::<Result<_>>();
        let values = values.map_err(|error| error.context(input.display()))?;
        let mut warnings = Vec::new();
        if !output.is_null() {
            warnings = inference.annotate(&mut model)?;
            let saved = model.save(read_path(output, "output")?, SaveOptions::new())?;
            warnings.extend_from_slice(saved.warnings());
        }
        if !out.is_null() {
            let (losses, warnings) = (to_c_messages(inference.losses()), to_c_messages(warnings));
            out.write(into_handle(DlferryInference { values, losses, warnings }));
        }
        Ok(())
    })
}

/// Returns the name, dtype and shape of the value at `index`, or NULL if `index` is out of range.
/// `inference` owns the result. A dimension's name is an expression over the named input
/// dimensions, such as "2 * batch".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_inference_value(
    inference: *const DlferryInference,
    index: usize,
) -> *const DlferryValueInfo {
    // SAFETY: the caller upholds the crate's pointer contract.
    let value = unsafe { inference.as_ref() }.and_then(|inference| inference.values.get(index));
    value.map_or(ptr::null(), |value| &value.view)
}

/// Returns a line that names a node at which shape information is lost and gives the reason, or
/// NULL if `index` is out of range. `inference` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_inference_loss(
    inference: *const DlferryInference,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { inference.as_ref() }.map_or(&[], |inference| &inference.losses), index)
}

/// Returns a warning about the saved model, or NULL if `index` is out of range. `inference` owns
/// the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_inference_warning(
    inference: *const DlferryInference,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(
        unsafe { inference.as_ref() }.map_or(&[], |inference| &inference.warnings),
        index,
    )
}

/// Frees `inference`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_inference_free(inference: *mut DlferryInference) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(inference) }
}
