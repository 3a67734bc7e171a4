//! Constant folding with ONNX Runtime or with an executor callback.

mod executor;
mod options;
mod report;

use std::ffi::c_char;

use dlferry::{
    Bytes, Model,
    fold::{fold, fold_to_file},
};
use options::DlferryFoldOptions;
use report::DlferryFoldReport;

use crate::{
    arguments::{deref_out_pointer, into_handle, make_read_options, read_path, read_slice},
    bytes::{CallerBytes, DlferryBytes},
    status::{DlferryStatus, catch_errors},
};

/// Folds the model at `input` and writes the result to `output`, which may be the same file and is
/// unchanged on failure. `options` and `report` may be NULL. The caller owns `*report`, and frees
/// it with dlferry_fold_report_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold(
    input: *const c_char,
    output: *const c_char,
    options: *const DlferryFoldOptions,
    report: *mut *mut DlferryFoldReport,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let model = Model::open(read_path(input, "input")?)?;
        let output = read_path(output, "output")?;
        let defaults = DlferryFoldOptions::default();
        let options = options.as_ref().unwrap_or(&defaults);
        let fold_report = options
            .with_executor(|executor, options| fold_to_file(model, output, executor, options))?;
        if !report.is_null() {
            report.write(into_handle(DlferryFoldReport::new(fold_report)));
        }
        Ok(())
    })
}

/// Like dlferry_fold(), but reads the borrowed bytes `model` and writes a serialized model to
/// `*out`. `base_dir` is the directory of the model's external data, or NULL if there is none. The
/// result stores all weights inline, so it must be smaller than 2 GiB. The caller owns `*out`, and
/// frees it with dlferry_bytes_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_bytes(
    model: *const u8,
    len: usize,
    base_dir: *const c_char,
    options: *const DlferryFoldOptions,
    out: *mut DlferryBytes,
    report: *mut *mut DlferryFoldReport,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // Both models are dropped before returning, and the report does not reference `model`.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let bytes = CallerBytes::from_borrowed(read_slice(model, len, "model")?);
        let model = Model::from_bytes(Bytes::from_owner(bytes), make_read_options(base_dir)?)?;
        let defaults = DlferryFoldOptions::default();
        let options = options.as_ref().unwrap_or(&defaults);
        let (folded, fold_report) =
            options.with_executor(|executor, options| fold(model, executor, options))?;
        let bytes = folded.to_bytes()?;
        if !report.is_null() {
            report.write(into_handle(DlferryFoldReport::new(fold_report)));
        }
        out.write(bytes.into());
        Ok(())
    })
}
