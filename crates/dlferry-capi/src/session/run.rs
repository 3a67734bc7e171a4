//! Runs a session.
//!
//! The inputs are borrowed as views for the duration of the call. An output that is written to a
//! buffer or to an in-place input is not returned. `outputs` is written only after every result has
//! been converted, so the caller has nothing to free after a failure.

use std::{collections::HashSet, ffi::c_char, ptr};

use dlferry::{
    CopyPolicy, Error, Request, Result, Value, ValueInfo, bail, dlpack::DLManagedTensorVersioned,
};
use dlferry_ort::internal::include_buffered_outputs;

use super::{DlferrySession, run_options::DlferryRunOptions};
use crate::{
    arguments::{
        DlferryCopyPolicy, borrow_tensor, deref_pointer, read_slice, read_str_array,
        require_non_null, to_copy_policy,
    },
    status::{DlferryStatus, catch_errors},
};

/// Runs the model and fills `outputs` with `output_count` tensors, which the caller owns.
///
/// The inputs are borrowed: their deleters are not called, and no output points into them.
/// `input_names` or `output_names` may be NULL to select all of the model's, in graph order. `copy`
/// applies to the inputs. An absent optional output is NULL. Strings, sequences and maps are
/// errors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_run(
    session: *const DlferrySession,
    input_names: *const *const c_char,
    inputs: *const *mut DLManagedTensorVersioned,
    input_count: usize,
    output_names: *const *const c_char,
    outputs: *mut *mut DLManagedTensorVersioned,
    output_count: usize,
    copy: DlferryCopyPolicy,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        dlferry_session_run_with(
            session,
            input_names,
            inputs,
            input_count,
            output_names,
            outputs,
            output_count,
            copy,
            ptr::null(),
        )
    }
}

/// Like dlferry_session_run(), with `options` for a timeout, a cancel token, an output device,
/// output buffers and in-place inputs. `options` may be NULL. An output that is written to a buffer
/// or to an in-place input is NULL in `outputs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_run_with(
    session: *const DlferrySession,
    input_names: *const *const c_char,
    inputs: *const *mut DLManagedTensorVersioned,
    input_count: usize,
    output_names: *const *const c_char,
    outputs: *mut *mut DLManagedTensorVersioned,
    output_count: usize,
    copy: DlferryCopyPolicy,
    options: *const DlferryRunOptions,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    // The inputs are passed as views, so no output references them. `Session::run_with` rejects an
    // input that overlaps an in-place input.
    catch_errors(|| unsafe {
        let session = &deref_pointer(session, "session")?.session;
        let copy = to_copy_policy(copy)?;
        let defaults = DlferryRunOptions::default();
        let options = options.as_ref().unwrap_or(&defaults);
        let input_names = resolve_names(input_names, input_count, session.inputs(), "input")?;
        let output_names = resolve_names(output_names, output_count, session.outputs(), "output")?;
        if output_count > 0 {
            require_non_null(outputs, "outputs")?;
        }

        let mut tensors = Vec::new();
        for (&input, &name) in read_slice(inputs, input_count, "inputs")?.iter().zip(&input_names) {
            // With DLFERRY_COPY_ALWAYS the run makes the copy, so the import need not. An in-place
            // input is never copied, because the update would not reach the caller's memory.
            let may_copy = copy != CopyPolicy::Never && !options.in_place.contains_key(name);
            let import_policy = if may_copy { CopyPolicy::IfNeeded } else { CopyPolicy::Never };
            tensors.push(borrow_tensor(input, import_policy).map_err(add_context("input", name))?);
        }
        let mut request = options.configure_request(Request::new().copy(copy));
        let mut in_place_outputs = HashSet::new();
        for (tensor, &name) in tensors.iter().zip(&input_names) {
            request = match options.in_place.get(name) {
                Some(output) => {
                    in_place_outputs.insert(output);
                    let view = tensor.foreign_view_mut().map_err(add_context("input", name))?;
                    request.in_place(name, output, view)
                }
                None => request.input(name, tensor.view()),
            };
        }
        for (input, output) in &options.in_place {
            if !in_place_outputs.contains(output) {
                bail!(Name, "in-place input {input:?} is missing from `inputs`");
            }
        }
        for (name, buffer) in &options.buffers {
            let view = buffer.foreign_view_mut().map_err(add_context("output", name))?;
            request = request.output_into(name, view);
        }
        let request = include_buffered_outputs(request.outputs(output_names.iter().copied()));

        let values = session.run_with(request)?.into_values();
        let mut results = Vec::new();
        for (name, value) in output_names.iter().zip(values) {
            results.push(match value {
                Value::None => None,
                value => {
                    let tensor = value
                        .into_tensor()
                        .and_then(|tensor| tensor.into_dlpack(CopyPolicy::Never));
                    Some(tensor.map_err(add_context("output", name))?)
                }
            });
        }
        for (index, result) in results.into_iter().enumerate() {
            outputs.add(index).write(result.map_or(ptr::null_mut(), |tensor| tensor.into_raw()));
        }
        Ok(())
    })
}

fn add_context(role: &str, name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("{role} {name:?}"))
}

/// Borrows the `count` strings at `names`. If `names` is null, returns the names of `declarations`.
unsafe fn resolve_names<'a>(
    names: *const *const c_char,
    count: usize,
    declarations: &'a [ValueInfo],
    role: &str,
) -> Result<Vec<&'a str>> {
    if !names.is_null() {
        // SAFETY: the caller upholds the crate's pointer contract.
        return unsafe { read_str_array(names, count, format_args!("{role}_names")) };
    }
    let expected_count = declarations.len();
    if count != expected_count {
        bail!(
            InvalidArgument,
            "`{role}_count` must be {expected_count} if `{role}_names` is NULL, got {count}"
        );
    }
    Ok(declarations.iter().map(ValueInfo::name).collect())
}
