//! Adapts a C callback to the `Executor` trait.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
};

use dlferry::{
    CopyPolicy, Model, Result, Tensor, bail,
    dlpack::{DLManagedTensorVersioned, Managed},
    error,
    fold::Executor,
};

use crate::arguments::{as_ptr_or_null, to_c_strings};

/// Evaluates constant subgraphs for dlferry_fold(), on the thread that called dlferry_fold().
///
/// `model` is a small serialized ONNX model whose weights are all passed in `inputs`. The model and
/// the inputs are borrowed and read-only. If `input_count` is 0, `input_names` and `inputs` are
/// NULL.
///
/// On success, fill `outputs` in graph order and return NULL. The fold takes ownership of the
/// outputs, which must not point into the inputs. On failure, return an error message, which is
/// copied immediately. The nodes then stay in the model, and any filled outputs are freed.
pub type DlferryExecutor = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        model: *const u8,
        model_len: usize,
        input_names: *const *const c_char,
        inputs: *const *mut DLManagedTensorVersioned,
        input_count: usize,
        outputs: *mut *mut DLManagedTensorVersioned,
        output_count: usize,
    ) -> *const c_char,
>;

pub(super) struct CallbackExecutor {
    pub run: DlferryExecutor,
    pub context: *mut c_void,
    pub pure_ops: Vec<(String, String)>,
}

impl Executor for CallbackExecutor {
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        let Some(run) = self.run else { bail!(InvalidArgument, "`executor` must not be NULL") };
        let names = to_c_strings(inputs.iter().map(|(name, _)| name))?;
        let name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let exports =
            inputs.iter().map(|(_, tensor)| tensor.clone().into_dlpack(CopyPolicy::Never));
        let managed_inputs: Vec<Managed<_>> = exports.collect::<Result<_>>()?;
        let input_pointers: Vec<_> = managed_inputs.iter().map(|tensor| tensor.as_ptr()).collect();
        let output_count = Model::from_bytes(model.to_vec(), Default::default())?.outputs().len();
        let mut outputs = vec![ptr::null_mut(); output_count];
        // SAFETY: every argument lives until the call returns.
        let message = unsafe {
            run(
                self.context,
                model.as_ptr(),
                model.len(),
                as_ptr_or_null(&name_pointers),
                as_ptr_or_null(&input_pointers),
                managed_inputs.len(),
                outputs.as_mut_ptr(),
                output_count,
            )
        };
        let failure = if message.is_null() {
            None
        } else {
            // SAFETY: the header requires a NUL-terminated string, and it is copied immediately.
            let message = unsafe { CStr::from_ptr(message) };
            Some(error!(Runtime, "{}", message.to_string_lossy()))
        };
        let import_output = |(index, output): (usize, *mut DLManagedTensorVersioned)| {
            if output.is_null() {
                bail!(Runtime, "executor returned NULL as output {index}; expected a tensor");
            }
            if input_pointers.contains(&output) {
                bail!(
                    Runtime,
                    "executor returned a borrowed input as output {index}; expected an owned tensor"
                );
            }
            // SAFETY: the header transfers ownership of each output to the fold.
            unsafe { Tensor::from_dlpack_raw(output, CopyPolicy::IfNeeded) }
        };
        // Import every output before returning any error, so that all outputs are freed.
        let outputs: Vec<_> = outputs.into_iter().enumerate().map(import_output).collect();
        match failure {
            Some(error) => Err(error),
            None => outputs.into_iter().collect(),
        }
    }

    fn is_pure(&self, domain: &str, op_type: &str) -> bool {
        self.pure_ops.iter().any(|op| op.0 == domain && op.1 == op_type)
    }
}
