//! The report of a fold.

use std::ffi::{CString, c_char};

use dlferry::fold::Report;

use crate::arguments::{free_handle, get_string_ptr, to_c_messages};

/// The statistics and diagnostics of a fold.
pub struct DlferryFoldReport {
    report: Report,
    skipped_nodes: Vec<CString>,
    fused_nodes: Vec<CString>,
    rewrites: Vec<CString>,
    warnings: Vec<CString>,
}

impl DlferryFoldReport {
    pub(super) fn new(report: Report) -> Self {
        let skipped_nodes = report
            .left()
            .iter()
            .map(|node| format!("{} {:?}: {}", node.op_type(), node.name(), node.message()));
        Self {
            skipped_nodes: to_c_messages(skipped_nodes),
            fused_nodes: to_c_messages(report.fused()),
            rewrites: to_c_messages(report.rewrites().map(|(name, _)| name)),
            warnings: to_c_messages(report.warnings()),
            report,
        }
    }
}

/// Returns the number of nodes in the original model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_nodes_before(
    report: *const DlferryFoldReport,
) -> usize {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { report.as_ref() }.map_or(0, |report| report.report.nodes_before())
}

/// Returns the number of nodes in the folded model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_nodes_after(
    report: *const DlferryFoldReport,
) -> usize {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { report.as_ref() }.map_or(0, |report| report.report.nodes_after())
}

/// Returns a line that names a constant node that was not folded and gives the reason, or NULL if
/// `index` is out of range. `report` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_left(
    report: *const DlferryFoldReport,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { report.as_ref() }.map_or(&[], |report| &report.skipped_nodes), index)
}

/// Returns a line that names a fused node and the node that it was merged into, or NULL if `index`
/// is out of range. `report` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_fused(
    report: *const DlferryFoldReport,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { report.as_ref() }.map_or(&[], |report| &report.fused_nodes), index)
}

/// Returns the name of a rewrite that was applied, or NULL if `index` is out of range. `report`
/// owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_rewrite(
    report: *const DlferryFoldReport,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { report.as_ref() }.map_or(&[], |report| &report.rewrites), index)
}

/// Returns the number of initializers that were not folded because they are also inputs. See
/// dlferry_fold_options_freeze_initializers().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_overridable_initializers(
    report: *const DlferryFoldReport,
) -> usize {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { report.as_ref() }.map_or(0, |report| report.report.overridable_initializers())
}

/// Returns the number of samples that matched the original after a fixed dimension was replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_checked_samples(
    report: *const DlferryFoldReport,
) -> usize {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { report.as_ref() }.map_or(0, |report| report.report.checked_samples())
}

/// Returns the warning at `index`, or NULL if `index` is out of range. `report` owns the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_warning(
    report: *const DlferryFoldReport,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { report.as_ref() }.map_or(&[], |report| &report.warnings), index)
}

/// Returns the largest absolute difference in any output of the check, or 0 without a check.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_largest_difference(
    report: *const DlferryFoldReport,
) -> f64 {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { report.as_ref() }.and_then(|report| report.report.largest_difference()).unwrap_or(0.0)
}

/// Frees `report`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_report_free(report: *mut DlferryFoldReport) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(report) }
}
