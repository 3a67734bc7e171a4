//! Options for constant folding.

use std::{
    ffi::{c_char, c_void},
    ptr,
};

use dlferry::{
    CopyPolicy, Dim, OrtExecutor, Result, SessionOptions,
    dlpack::DLManagedTensorVersioned,
    fold::{Executor, FoldOptions, MaxGrowth},
};

use super::executor::{CallbackExecutor, DlferryExecutor};
use crate::{
    arguments::{
        borrow_tensor, deref_pointer_mut, free_handle, into_handle, read_optional_str, read_path,
        read_slice, read_str, update_options,
    },
    progress::{DlferryProgress, make_observer},
    status::{DlferryStatus, catch_errors},
};

/// Options for dlferry_fold() and dlferry_fold_bytes().
pub struct DlferryFoldOptions {
    options: FoldOptions,
    executor: CallbackExecutor,
    /// Options for ONNX Runtime, which is used if no callback is set.
    session: SessionOptions,
}

impl Default for DlferryFoldOptions {
    fn default() -> Self {
        let executor =
            CallbackExecutor { run: None, context: ptr::null_mut(), pure_ops: Vec::new() };
        Self { options: FoldOptions::new(), executor, session: SessionOptions::new() }
    }
}

impl AsMut<FoldOptions> for DlferryFoldOptions {
    fn as_mut(&mut self) -> &mut FoldOptions {
        &mut self.options
    }
}

impl DlferryFoldOptions {
    /// Calls `fold` with the executor callback if one is set, and otherwise with ONNX Runtime.
    pub(super) fn with_executor<T>(
        &self,
        fold: impl FnOnce(&dyn Executor, &FoldOptions) -> Result<T>,
    ) -> Result<T> {
        if self.executor.run.is_some() {
            return fold(&self.executor, &self.options);
        }
        let mut runtime = OrtExecutor::with_options(self.session.clone())?;
        for (domain, op_type) in &self.executor.pure_ops {
            runtime = runtime.pure(domain, op_type);
        }
        fold(&runtime, &self.options)
    }
}

/// Creates options that fix no dimension, allow 1 MiB or 1% of growth, run no check and use ONNX
/// Runtime. The caller owns the result, and frees it with dlferry_fold_options_free().
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_fold_options_new() -> *mut DlferryFoldOptions {
    into_handle(DlferryFoldOptions::default())
}

/// Fixes the shape of the input `name`. A dimension of -1 keeps its declared value. If a fixed
/// dimension is replaced, the result is checked against the original on each sample of a batch.
/// `name` and `shape` are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_input_shape(
    options: *mut DlferryFoldOptions,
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

/// Like dlferry_fold_options_input_shape(), but each axis whose entry of `dim_names` is not NULL
/// gets that name instead of a number. Both arrays have `rank` entries, and are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_input_dims(
    options: *mut DlferryFoldOptions,
    name: *const c_char,
    shape: *const i64,
    dim_names: *const *const c_char,
    rank: usize,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| {
            let mut dims = Vec::new();
            let dim_names = read_slice(dim_names, rank, "dim_names")?;
            for (&value, &dim_name) in read_slice(shape, rank, "shape")?.iter().zip(dim_names) {
                dims.push(match read_optional_str(dim_name, "dim_names")? {
                    Some(dim_name) => Dim::Named(dim_name.into()),
                    None if value == -1 => Dim::Unknown,
                    None => Dim::Fixed(value),
                });
            }
            Ok(options.input_dims(read_str(name, "name")?, &dims))
        })
    }
}

/// Replaces the input `name` by the constant `tensor`, cast to the input's dtype. A scalar fills
/// the input's shape. `name` and `tensor` are copied, and the caller keeps ownership of both.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_input_value(
    options: *mut DlferryFoldOptions,
    name: *const c_char,
    tensor: *const DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract, and the borrowed tensor is dropped
    // once it is copied.
    unsafe {
        update_options(options, |options| {
            let value = borrow_tensor(tensor, CopyPolicy::IfNeeded)?.deep_copy()?;
            Ok(options.input_value(read_str(name, "name")?, value))
        })
    }
}

/// Sets whether to remove each input that has an initializer, so that the initializer is folded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_freeze_initializers(
    options: *mut DlferryFoldOptions,
    freeze: bool,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.freeze_initializers(freeze))) }
}

/// Sets whether to replace each call of a model-local function by the function's body.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_inline_functions(
    options: *mut DlferryFoldOptions,
    inline_functions: bool,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.inline_functions(inline_functions))) }
}

/// Keeps every node of the operator `op_type`, which is copied. See
/// dlferry_fold_options_keep_node().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_keep_op(
    options: *mut DlferryFoldOptions,
    op_type: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.keep_op(read_str(op_type, "op_type")?))) }
}

/// Keeps the node `name`: it is not folded, rewritten, merged, fused or inlined. `name` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_keep_node(
    options: *mut DlferryFoldOptions,
    name: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.keep_node(read_str(name, "name")?))) }
}

/// Disables the rewrite that dlferry_fold_report_rewrite() calls `name`. `name` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_skip_rewrite(
    options: *mut DlferryFoldOptions,
    name: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.skip_rewrite(read_str(name, "name")?))) }
}

/// Fixes every input dimension called `name` to `size`. `name` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_dim(
    options: *mut DlferryFoldOptions,
    name: *const c_char,
    size: i64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.dim(read_str(name, "name")?, size))) }
}

/// Sets the input dimension `name` to `size` for the check only. `name` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_check_dim(
    options: *mut DlferryFoldOptions,
    name: *const c_char,
    size: i64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.check_dim(read_str(name, "name")?, size)))
    }
}

/// Sets the maximum increase in model size, in bytes. UINT64_MAX removes the limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_max_growth(
    options: *mut DlferryFoldOptions,
    bytes: u64,
) -> DlferryStatus {
    let growth = if bytes == u64::MAX { MaxGrowth::Unlimited } else { MaxGrowth::Bytes(bytes) };
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.max_growth(growth))) }
}

/// Sets the number of `runs` of the original and the folded model on random inputs. The fold fails
/// unless every output is bit-identical, or within the tolerance if one is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_check(
    options: *mut DlferryFoldOptions,
    runs: usize,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.check(runs))) }
}

/// Sets whether to also apply fusions that can change rounding, such as merging a
/// BatchNormalization into the weights of a Conv.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_fuse(
    options: *mut DlferryFoldOptions,
    fuse: bool,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.fuse(fuse))) }
}

/// Sets the relative tolerance of the check: a float may differ by `atol + rtol * |original|`. If
/// both tolerances are 0, floats must be bit-identical. The default is 0, or 1e-3 with fusion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_rtol(
    options: *mut DlferryFoldOptions,
    rtol: f64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| options.rtol(rtol).validate()) }
}

/// Sets the absolute tolerance of the check. See dlferry_fold_options_rtol(). The default is 0, or
/// 1e-4 with fusion. If neither is set, the check of a fold that may change rounding also accepts
/// the rounding error of a float16 or bfloat16 model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_atol(
    options: *mut DlferryFoldOptions,
    atol: f64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| options.atol(atol).validate()) }
}

/// Sets a `callback` that receives `context` and the progress. NULL removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_on_progress(
    options: *mut DlferryFoldOptions,
    callback: DlferryProgress,
    context: *mut c_void,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.on_progress(make_observer(callback, context))))
    }
}

/// Sets whether dlferry_fold() produces its report without writing the output file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_dry_run(
    options: *mut DlferryFoldOptions,
    dry_run: bool,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.dry_run(dry_run))) }
}

/// Sets the executor callback. NULL selects ONNX Runtime. The caller keeps ownership of `context`,
/// which may be NULL and must stay valid during each fold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_executor(
    options: *mut DlferryFoldOptions,
    executor: DlferryExecutor,
    context: *mut c_void,
) -> DlferryStatus {
    catch_errors(|| {
        // SAFETY: the caller upholds the crate's pointer contract.
        let callback = &mut unsafe { deref_pointer_mut(options, "options")? }.executor;
        callback.run = executor;
        callback.context = context;
        Ok(())
    })
}

/// Declares that a custom operator's outputs depend only on its inputs and attributes, so that its
/// nodes can be folded. `domain` and `op_type` are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_pure(
    options: *mut DlferryFoldOptions,
    domain: *const c_char,
    op_type: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let op = (read_str(domain, "domain")?.into(), read_str(op_type, "op_type")?.into());
        deref_pointer_mut(options, "options")?.executor.pure_ops.push(op);
        Ok(())
    })
}

/// Registers the custom operator library at `path` with ONNX Runtime for the fold. `path` is
/// copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_fold_options_op_library(
    options: *mut DlferryFoldOptions,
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
pub unsafe extern "C" fn dlferry_fold_options_free(options: *mut DlferryFoldOptions) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(options) }
}
