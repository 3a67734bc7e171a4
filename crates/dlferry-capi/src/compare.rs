//! Model comparison.

use std::{
    ffi::{CString, c_char, c_void},
    ptr,
};

use dlferry::{
    Model, OrtExecutor, SessionOptions, Weights,
    fold::{
        CompareOptions, Comparison, Difference, Executor, compare, compare_weights, is_checkpoint,
    },
};

use crate::{
    arguments::{
        deref_out_pointer, deref_pointer_mut, free_handle, get_string_ptr, into_handle, read_path,
        read_str, update_options,
    },
    progress::{DlferryProgress, make_observer},
    status::{DlferryStatus, catch_errors, to_c_message},
};

/// The result of comparing two models.
pub struct DlferryComparison {
    comparison: Comparison,
    report: CString,
    first_differing_node: Option<CString>,
    tensor_names: Vec<CString>,
    tensor_differences: Vec<Difference>,
}

impl DlferryComparison {
    fn new(comparison: Comparison) -> Self {
        let mut report = comparison.to_string();
        for warning in comparison.warnings() {
            report += &format!("\nwarning: {warning}");
        }
        let first_differing_node =
            comparison.first_differing_node().map(|node| to_c_message(node.name()));
        let (tensor_names, tensor_differences) = comparison
            .tensors()
            .map(|(name, difference)| (to_c_message(name), difference.clone()))
            .unzip();
        let report = to_c_message(report);
        Self { comparison, report, first_differing_node, tensor_names, tensor_differences }
    }
}

/// Options for dlferry_compare().
#[derive(Default)]
pub struct DlferryCompareOptions {
    options: CompareOptions,
    session: SessionOptions,
}

impl AsMut<CompareOptions> for DlferryCompareOptions {
    fn as_mut(&mut self) -> &mut CompareOptions {
        &mut self.options
    }
}

/// Creates options that run neither model and have the default tolerance. The caller owns the
/// result, and frees it with dlferry_compare_options_free().
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_compare_options_new() -> *mut DlferryCompareOptions {
    into_handle(DlferryCompareOptions::default())
}

/// Sets the number of `runs` of both models on random inputs, using ONNX Runtime.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare_options_check(
    options: *mut DlferryCompareOptions,
    runs: usize,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.check(runs))) }
}

/// Sets the input dimension `name` to `size` for the check, which then makes at least one run.
/// `name` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare_options_check_dim(
    options: *mut DlferryCompareOptions,
    name: *const c_char,
    size: i64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.check_dim(read_str(name, "name")?, size)))
    }
}

/// Sets the relative tolerance: a float may differ by `atol + rtol * |first|`. If both tolerances
/// are 0, floats must be bit-identical. That is also the default, except between two
/// precisions, where the rounding error of the less precise dtype is accepted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare_options_rtol(
    options: *mut DlferryCompareOptions,
    rtol: f64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| options.rtol(rtol).validate()) }
}

/// Sets the absolute tolerance. See dlferry_compare_options_rtol().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare_options_atol(
    options: *mut DlferryCompareOptions,
    atol: f64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| options.atol(atol).validate()) }
}

/// Sets a `callback` that receives `context` and the progress. NULL removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare_options_on_progress(
    options: *mut DlferryCompareOptions,
    callback: DlferryProgress,
    context: *mut c_void,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.on_progress(make_observer(callback, context))))
    }
}

/// Registers the custom operator library at `path` for the check. `path` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare_options_op_library(
    options: *mut DlferryCompareOptions,
    path: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let options = deref_pointer_mut(options, "options")?;
        options.session = options.session.clone().op_library(read_path(path, "path")?);
        Ok(())
    })
}

/// Frees `options`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare_options_free(options: *mut DlferryCompareOptions) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(options) }
}

/// Compares the interfaces, nodes and weights of the models at `first` and `second`, and their
/// outputs if `options` requests a check. `options` may be NULL. If either path is a checkpoint,
/// as for dlferry_weights_open(), only the tensors are compared, and a check is an error.
///
/// A difference is not an error. The caller owns `*out`, and frees it with
/// dlferry_comparison_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_compare(
    first: *const c_char,
    second: *const c_char,
    options: *const DlferryCompareOptions,
    out: *mut *mut DlferryComparison,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let (first, second) = (read_path(first, "first")?, read_path(second, "second")?);
        let defaults = DlferryCompareOptions::default();
        let DlferryCompareOptions { options, session } = options.as_ref().unwrap_or(&defaults);
        let comparison = if is_checkpoint(first) || is_checkpoint(second) {
            compare_weights(&Weights::open(first)?, &Weights::open(second)?, options)?
        } else {
            let (first, second) = (Model::open(first)?, Model::open(second)?);
            let create_executor = || OrtExecutor::with_options(session.clone());
            let executor = options.has_check().then(create_executor).transpose()?;
            compare(&first, &second, executor.as_ref().map(|e| e as &dyn Executor), options)?
        };
        out.write(into_handle(DlferryComparison::new(comparison)));
        Ok(())
    })
}

/// Returns whether the models match. With a check, every output must be within the tolerance.
/// Without a check, the interfaces, nodes and weights must be equal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_matches(comparison: *const DlferryComparison) -> bool {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { comparison.as_ref() }.is_some_and(|handle| handle.comparison.matches())
}

/// Returns the largest absolute difference in any output or in any tensor of two checkpoints, or
/// 0 if there is none. The result is infinite if the difference has no magnitude, as for
/// mismatched shapes or a NaN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_largest_difference(
    comparison: *const DlferryComparison,
) -> f64 {
    // SAFETY: the caller upholds the crate's pointer contract.
    let handle = unsafe { comparison.as_ref() };
    handle.and_then(|handle| handle.comparison.largest_difference()).unwrap_or(0.0)
}

/// Returns the lowest cosine similarity of any output, or of any tensor of two checkpoints. The
/// result is NaN if there is none, or if one cannot be compared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_cosine_similarity(
    comparison: *const DlferryComparison,
) -> f64 {
    // SAFETY: the caller upholds the crate's pointer contract.
    let handle = unsafe { comparison.as_ref() };
    handle.and_then(|handle| handle.comparison.cosine_similarity()).unwrap_or(f64::NAN)
}

/// Returns the name of the tensor at `index` of two checkpoints, or NULL past the last one.
/// `comparison` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_tensor_name(
    comparison: *const DlferryComparison,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { comparison.as_ref() }.map_or(&[], |handle| &handle.tensor_names), index)
}

/// Returns the largest absolute difference in the tensor at `index`, or NaN past the last one. The
/// result is infinite if the tensor is missing or has an incomparable type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_tensor_largest_difference(
    comparison: *const DlferryComparison,
    index: usize,
) -> f64 {
    // SAFETY: the caller upholds the crate's pointer contract.
    let handle = unsafe { comparison.as_ref() };
    let difference = handle.and_then(|handle| handle.tensor_differences.get(index));
    difference.map_or(f64::NAN, Difference::largest)
}

/// Returns the cosine similarity of the tensor at `index`, or NaN if it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_tensor_cosine_similarity(
    comparison: *const DlferryComparison,
    index: usize,
) -> f64 {
    // SAFETY: the caller upholds the crate's pointer contract.
    let handle = unsafe { comparison.as_ref() };
    let difference = handle.and_then(|handle| handle.tensor_differences.get(index));
    difference.and_then(Difference::cosine_similarity).unwrap_or(f64::NAN)
}

/// Returns the name of the first node whose result differs in a run, or NULL if there is none. An
/// unnamed node is identified by its output. `comparison` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_first_differing_node(
    comparison: *const DlferryComparison,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    let handle = unsafe { comparison.as_ref() };
    handle
        .and_then(|handle| handle.first_differing_node.as_ref())
        .map_or(ptr::null(), |name| name.as_ptr())
}

/// Returns the human-readable report. `comparison` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_text(
    comparison: *const DlferryComparison,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { comparison.as_ref() }.map_or(ptr::null(), |handle| handle.report.as_ptr())
}

/// Frees `comparison`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_comparison_free(comparison: *mut DlferryComparison) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(comparison) }
}
