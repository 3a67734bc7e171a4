//! Run options and cancel tokens.

use std::{collections::BTreeMap, ffi::c_char, time::Duration};

use dlferry::{CancelToken, CopyPolicy, Device, Request, Tensor, dlpack::DLManagedTensorVersioned};
use dlferry_ort::internal::convert_timeout;

use crate::{
    arguments::{
        borrow_tensor, deref_pointer, deref_pointer_mut, free_handle, into_handle,
        read_optional_str, read_str,
    },
    status::{DlferryStatus, catch_errors},
};

/// A token that cancels runs from any thread.
pub struct DlferryCancelToken(CancelToken);

/// Options for dlferry_session_run_with(). One object can be reused for any number of runs.
#[derive(Default)]
pub struct DlferryRunOptions {
    timeout: Option<Duration>,
    token: Option<CancelToken>,
    device: Option<Device>,
    config: BTreeMap<String, String>,
    /// Maps an output's name to the buffer that receives the output.
    pub(crate) buffers: BTreeMap<String, Tensor>,
    /// Maps an in-place input's name to the name of the output that overwrites the input.
    pub(crate) in_place: BTreeMap<String, String>,
}

impl DlferryRunOptions {
    pub(crate) fn configure_request<'a>(&self, mut request: Request<'a>) -> Request<'a> {
        if let Some(timeout) = self.timeout {
            request = request.timeout(timeout);
        }
        if let Some(token) = &self.token {
            request = request.cancel(token);
        }
        if let Some(device) = self.device {
            request = request.output_device(device);
        }
        self.config.iter().fold(request, |request, (key, value)| request.config(key, value))
    }
}

/// Creates a token that is not cancelled. The caller owns the result, and frees it with
/// dlferry_cancel_token_free().
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_cancel_token_new() -> *mut DlferryCancelToken {
    into_handle(DlferryCancelToken(CancelToken::new()))
}

/// Cancels every run that uses `token`: a current run before its next node, and a later run before
/// it starts. Those runs return DLFERRY_CANCELLED. This function does not wait for them. It takes a
/// lock, so it must not be called from a signal handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_cancel_token_cancel(
    token: *const DlferryCancelToken,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe { deref_pointer(token, "token") }.map(|token| token.0.cancel()))
}

/// Frees `token`, which may be NULL. Run options that use `token` keep their own reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_cancel_token_free(token: *mut DlferryCancelToken) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(token) }
}

/// Creates default run options. The caller owns the result, and frees it with
/// dlferry_run_options_free().
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_run_options_new() -> *mut DlferryRunOptions {
    into_handle(DlferryRunOptions::default())
}

/// Sets the timeout of each run, which then stops before its next node with DLFERRY_TIMED_OUT.
/// INFINITY disables the timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_run_options_timeout(
    options: *mut DlferryRunOptions,
    seconds: f64,
) -> DlferryStatus {
    catch_errors(|| {
        let timeout = convert_timeout(seconds)?;
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe { deref_pointer_mut(options, "options")? }.timeout = timeout;
        Ok(())
    })
}

/// Sets an ONNX Runtime run configuration entry. `key` and `value` are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_run_options_config(
    options: *mut DlferryRunOptions,
    key: *const c_char,
    value: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let (key, value) = (read_str(key, "key")?, read_str(value, "value")?);
        deref_pointer_mut(options, "options")?.config.insert(key.into(), value.into());
        Ok(())
    })
}

/// Stops each run when `token` is cancelled. NULL removes the token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_run_options_cancel(
    options: *mut DlferryRunOptions,
    token: *const DlferryCancelToken,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        deref_pointer_mut(options, "options")?.token = token.as_ref().map(|token| token.0.clone());
        Ok(())
    })
}

/// Writes `output` into the tensor that is passed as `input`, which must be contiguous and
/// writable. No copy is made if TensorScatter, or an attention kernel that shares its cache
/// buffers, computes `output` from `input`. Both names are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_run_options_in_place(
    options: *mut DlferryRunOptions,
    input: *const c_char,
    output: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let (input, output) = (read_str(input, "input")?, read_str(output, "output")?);
        deref_pointer_mut(options, "options")?.in_place.insert(input.into(), output.into());
        Ok(())
    })
}

/// Writes `output` into `buffer`, which must be contiguous and writable, and have the output's
/// dtype and exact shape. NULL removes the buffer.
///
/// `output` and the descriptor of `buffer` are copied. The caller keeps ownership of the memory,
/// which must be valid during each run with these options. Such runs must not be concurrent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_run_options_output_into(
    options: *mut DlferryRunOptions,
    output: *const c_char,
    buffer: *const DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let buffers = &mut deref_pointer_mut(options, "options")?.buffers;
        let output = read_str(output, "output")?;
        if buffer.is_null() {
            buffers.remove(output);
        } else {
            // Never copy `buffer`, because the output would not reach the caller's memory.
            buffers.insert(output.into(), borrow_tensor(buffer, CopyPolicy::Never)?);
        }
        Ok(())
    })
}

/// Allocates the outputs on `device`, such as "cuda:0", so that the next run can use them without a
/// copy. NULL selects the CPU, which is the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_run_options_output_device(
    options: *mut DlferryRunOptions,
    device: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let device = read_optional_str(device, "device")?.map(str::parse).transpose()?;
        deref_pointer_mut(options, "options")?.device = device;
        Ok(())
    })
}

/// Frees `options`, which may be NULL and must not be in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_run_options_free(options: *mut DlferryRunOptions) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(options) }
}
