//! Subgraph extraction.

use std::ffi::c_char;

use dlferry::{Model, SaveOptions, fold::extract};

use crate::{
    arguments::{read_path, read_str_array},
    bytes::{DlferryBytes, write_warnings},
    status::{DlferryStatus, catch_errors},
};

/// Extracts the subgraph of the model at `input` that computes the values `to` from the values
/// `from`, and saves it to `output` with inferred types. If `to_count` is 0, the subgraph has the
/// model's outputs. Any model input that the subgraph requires is kept.
///
/// `warnings` may be NULL. It receives a NUL-terminated string with one line per warning, whose
/// `len` excludes the NUL. The caller frees it with dlferry_bytes_free(), even if it is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_extract(
    input: *const c_char,
    output: *const c_char,
    from: *const *const c_char,
    from_count: usize,
    to: *const *const c_char,
    to_count: usize,
    warnings: *mut DlferryBytes,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let from = read_str_array(from, from_count, "from")?;
        let to = read_str_array(to, to_count, "to")?;
        let extraction = extract(&Model::open(read_path(input, "input")?)?, &from, &to)?;
        let saved = extraction.model.save(read_path(output, "output")?, SaveOptions::new())?;
        write_warnings(warnings, &[&extraction.warnings, saved.warnings()].concat());
        Ok(())
    })
}
