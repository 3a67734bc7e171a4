//! A kernel's inputs and outputs during one call.
//!
//! A kernel obtains several views through `&self`, so the borrow checker cannot prevent aliasing.
//! The context checks for aliasing at run time: each output is returned once, and an input cannot
//! be both borrowed and overwritten in place.
#![allow(unsafe_code)]

use std::{cell::Cell, ffi::c_void, fmt};

use dlferry_bridge::{
    CopyPolicy, Result, StringTensor, TensorView, TensorViewMut, Value, bail, error, internal::Size,
};
use smallvec::SmallVec;

use crate::{
    api::{get, sys},
    value::{bools, elements, raw_tensor::RawTensor, strings},
};

/// The (input, output) index pairs that may share memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct MemorySharing {
    pub in_place: Vec<(usize, usize)>,
    pub aliases: Vec<(usize, usize)>,
}

/// The inputs and outputs of one kernel call. The kernel must set each output of its node exactly
/// once.
///
/// A view cannot outlive the call:
///
/// ```compile_fail,E0521
/// let escaped = std::sync::Mutex::new(None::<dlferry::TensorView<'static>>);
/// dlferry::CustomOp::new("demo", "Keep", move |context| {
///     *escaped.lock().unwrap() = Some(context.input(0)?);
///     Ok(())
/// });
/// ```
pub struct KernelContext<'a> {
    raw: *mut sys::OrtKernelContext,
    op_name: &'a str,
    sharing: &'a MemorySharing,
    inputs: SmallVec<[(*const sys::OrtValue, Cell<InputState>); 4]>,
    outputs: SmallVec<[Cell<OutputState>; 8]>,
}

/// The kernel's access to an input so far.
#[derive(Clone, Copy, PartialEq)]
enum InputState {
    /// The kernel has no view of the input. Copying an input does not change its state.
    Unused,
    /// The kernel may have a view of the input.
    Borrowed,
    /// An in-place output may alias the input's memory.
    Overwritten,
}

#[derive(Clone, Copy, PartialEq)]
enum OutputState {
    /// The node omits this output.
    Absent,
    /// The output is not set, or an attempt to set it failed.
    Pending,
    /// The kernel has written the output, or has received a zeroed view of it.
    Set(*mut sys::OrtValue),
}

impl<'a> KernelContext<'a> {
    /// # Safety
    /// `raw` must be valid during `'a`, and must belong to a node that matches `sharing` and
    /// `outputs`.
    pub(super) unsafe fn new(
        raw: *mut sys::OrtKernelContext,
        op_name: &'a str,
        sharing: &'a MemorySharing,
        outputs: &[bool],
    ) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        let inputs = unsafe {
            (0..get!(KernelContext_GetInputCount(raw))?)
                .map(|index| {
                    Ok((get!(KernelContext_GetInput(raw, index))?, Cell::new(InputState::Unused)))
                })
                .collect::<Result<_>>()?
        };
        let make_state = |&is_present| {
            Cell::new(if is_present { OutputState::Pending } else { OutputState::Absent })
        };
        Ok(Self {
            raw,
            op_name,
            sharing,
            inputs,
            outputs: outputs.iter().map(make_state).collect(),
        })
    }

    /// Checks that every output is set, and normalizes bool outputs. No view exists at this point.
    pub(super) fn finalize_outputs(&mut self) -> Result<()> {
        for (index, state) in self.outputs.iter().enumerate() {
            match state.get() {
                OutputState::Pending => {
                    bail!(
                        InvalidArgument,
                        "the kernel did not set output {index}; expected every output of the node to be set"
                    )
                }
                // An alias is an input's memory, which is already normalized and is read-only.
                OutputState::Set(value) if !self.is_alias(index) => {
                    // SAFETY: the output is valid and initialized, and nothing else refers to it.
                    unsafe { normalize_output_bools(value)? }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns the number of inputs that the node lists, including omitted inputs.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// Returns the number of outputs that the node lists, including omitted outputs.
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// Returns `true` if the node provides the input at `index`.
    pub fn has_input(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(|(value, _)| !value.is_null())
    }

    /// Returns `true` if the node requests the output at `index`.
    pub fn has_output(&self, index: usize) -> bool {
        self.outputs.get(index).is_some_and(|state| state.get() != OutputState::Absent)
    }

    /// Borrows the numeric input at `index`. The view is contiguous, and on the operator's device.
    ///
    /// # Errors
    /// `Name` if the input is absent, `DType` for strings, and `InvalidArgument` if it was modified
    /// in place.
    pub fn input(&self, index: usize) -> Result<TensorView<'_>> {
        // SAFETY: an input is valid and unchanged during the call, unless it is overwritten in
        // place, which `acquire_input` excludes.
        unsafe { view_value(self.acquire_input(index, InputState::Borrowed)?) }
            .map_err(|error| error.context(format_args!("input {index}")))
    }

    /// Returns an owned copy of the numeric or string input at `index`, or `Value::None` if it is
    /// absent.
    ///
    /// # Errors
    /// `InvalidArgument` if the input was modified in place, `Device` if its device cannot copy,
    /// and `OutOfMemory`.
    pub fn input_copy(&self, index: usize) -> Result<Value> {
        if !self.has_input(index) {
            return Ok(Value::None);
        }
        let value = self.acquire_input(index, InputState::Unused)?;
        // SAFETY: the input is a valid tensor, and is not being written.
        unsafe {
            match elements::get_type_and_shape(value)? {
                (code, shape) if code == elements::STRING as i32 => {
                    strings::read_elements(value, shape).map(Value::Strings)
                }
                _ => view_value(value)?.deep_copy().map(Value::Tensor),
            }
        }
    }

    /// Allocates the numeric output at `index` with `shape`, and returns a view. Host memory is
    /// zeroed.
    ///
    /// # Errors
    /// `Name` if the output is absent, `Shape` for an invalid `shape`, and `InvalidArgument` if the
    /// output is already set or is declared in-place or as an alias.
    pub fn output(&self, index: usize, shape: &[i64]) -> Result<TensorViewMut<'_>> {
        if self.sharing.in_place.iter().chain(&self.sharing.aliases).any(|pair| pair.1 == index) {
            bail!(
                InvalidArgument,
                "output {index} may share an input's memory: use output_in_place or output_alias"
            );
        }
        // SAFETY: the output is returned only once, and overlaps no input.
        unsafe {
            self.create_output(index, shape, |value| {
                let target = RawTensor::from_value(value)?;
                if target.device.is_host() && target.nbytes > 0 {
                    target.data.cast::<u8>().write_bytes(0, target.nbytes);
                }
                TensorViewMut::from_raw_parts(target.to_parts())
            })
        }
    }

    /// Returns the [in-place](crate::CustomOp::in_place) output at `index`, initialized with its
    /// input's shape and elements.
    ///
    /// # Errors
    /// `Name` if the input or output is absent, and `InvalidArgument` if the output is already set
    /// or is not declared in-place, or if its input is borrowed.
    pub fn output_in_place(&self, index: usize) -> Result<TensorViewMut<'_>> {
        let input = find_paired_input(&self.sharing.in_place, index, "in-place")?;
        // SAFETY: `acquire_input` prevents any other view of the input, and the output is returned
        // once.
        unsafe {
            let source =
                RawTensor::from_value(self.acquire_input(input, InputState::Overwritten)?)?;
            self.create_output(index, source.shape, |value| {
                let target = RawTensor::from_value(value)?;
                copy_elements(source, target)?;
                TensorViewMut::from_raw_parts(target.to_parts())
            })
        }
    }

    /// Sets the [alias](crate::CustomOp::alias) output at `index` to its input's elements, with
    /// `shape`.
    ///
    /// # Errors
    /// `Name` if the input or output is absent, `Shape` if `shape` has another element count, and
    /// `InvalidArgument` if the output is already set or is not declared as an alias.
    pub fn output_alias(&self, index: usize, shape: &[i64]) -> Result<()> {
        let input = find_paired_input(&self.sharing.aliases, index, "alias")?;
        // SAFETY: nothing is written if both have the same address, and otherwise the output is
        // exclusive.
        unsafe {
            let source = RawTensor::from_value(self.acquire_input(input, InputState::Unused)?)?;
            if Size::from_shape(shape, 1)?.len != Size::from_shape(source.shape, 1)?.len {
                bail!(Shape, "output {index}: {:?} cannot be reshaped to {shape:?}", source.shape);
            }
            self.create_output(index, shape, |value| {
                copy_elements(source, RawTensor::from_value(value)?)
            })
        }
    }

    /// Copies `value`, a string tensor or a numeric tensor in any layout, into the output at
    /// `index`.
    ///
    /// # Errors
    /// `Name` if the output is absent, `DType` for a type mismatch, `Device` for device memory, and
    /// `InvalidArgument` if the output is already set or is an alias.
    pub fn set_output(&mut self, index: usize, value: &Value) -> Result<()> {
        if self.is_alias(index) {
            bail!(InvalidArgument, "output {index} is an alias: use output_alias");
        }
        if let Value::Strings(strings) = value {
            // SAFETY: the output is valid, and has the shape of `strings`.
            return self.create_output(index, strings.shape(), |value| unsafe {
                fill_strings(value, strings)
            });
        }
        let tensor = value.as_tensor().and_then(|tensor| tensor.contiguous(CopyPolicy::IfNeeded));
        let tensor = tensor.map_err(|error| error.context(format_args!("output {index}")))?;
        if let Some(&(input, _)) = self.sharing.in_place.iter().find(|pair| pair.1 == index)
            && let Some((_, state)) = self.inputs.get(input)
        {
            state.set(InputState::Overwritten);
        }
        // SAFETY: `&mut self` means that no view is alive, even of an in-place input.
        self.create_output(index, tensor.shape(), |value| unsafe {
            let target = RawTensor::from_value(value)?;
            let (data, dtype) = (tensor.data_ptr().cast_mut(), tensor.dtype());
            let source = RawTensor { data, dtype, device: tensor.device(), ..target };
            copy_elements(source, target)
        })
    }

    /// Returns the stream on which a device kernel must enqueue its work, such as a `cudaStream_t`,
    /// or null on the CPU.
    ///
    /// # Errors
    /// `Runtime` if ONNX Runtime cannot return the stream.
    pub fn stream(&self) -> Result<*mut c_void> {
        // SAFETY: the context is valid.
        unsafe { get!(KernelContext_GetGPUComputeStream(self.raw)) }
    }

    /// Returns the input at `index` and records `access`. Fails if `access` conflicts with an
    /// earlier access.
    fn acquire_input(&self, index: usize, access: InputState) -> Result<*const sys::OrtValue> {
        if !self.has_input(index) {
            bail!(
                Name,
                "the node has no input {index}; expected the index of a connected input in 0..{}",
                self.inputs.len()
            );
        }
        let (value, state) = &self.inputs[index];
        match (state.get(), access) {
            (InputState::Overwritten, _) | (InputState::Borrowed, InputState::Overwritten) => {
                bail!(
                    InvalidArgument,
                    "input {index} cannot be both borrowed and modified in place"
                )
            }
            (_, InputState::Unused) => {}
            _ => state.set(access),
        }
        Ok(*value)
    }

    fn is_alias(&self, output: usize) -> bool {
        self.sharing.aliases.iter().any(|pair| pair.1 == output)
    }

    /// Allocates the output at `index` and calls `fill` to initialize it. The output is marked as
    /// set only on success, so a kernel that ignores the error cannot return uninitialized memory.
    fn create_output<T>(
        &self,
        index: usize,
        shape: &[i64],
        fill: impl FnOnce(*mut sys::OrtValue) -> Result<T>,
    ) -> Result<T> {
        let add_output_context =
            |error: dlferry_bridge::Error| error.context(format_args!("output {index}"));
        match self.outputs.get(index).map(Cell::get) {
            Some(OutputState::Pending) => {}
            Some(OutputState::Set(_)) => {
                bail!(
                    InvalidArgument,
                    "output {index} is already set; expected each output to be set once"
                )
            }
            _ => bail!(
                Name,
                "the node has no output {index}; expected the index of a connected output in 0..{}",
                self.outputs.len()
            ),
        }
        // The shape must be valid, and must not overflow even with elements of 64 bits.
        Size::from_shape(shape, 64).map_err(add_output_context)?;
        // SAFETY: the context is valid, and the index is in range.
        let value =
            unsafe { get!(KernelContext_GetOutput(self.raw, index, shape.as_ptr(), shape.len())) };
        let value = value.map_err(add_output_context)?;
        if value.is_null() {
            bail!(
                Runtime,
                "ONNX Runtime did not allocate output {index}; expected a value, got a null pointer"
            );
        }
        let result = fill(value).map_err(add_output_context)?;
        self.outputs[index].set(OutputState::Set(value));
        Ok(result)
    }
}

fn find_paired_input(pairs: &[(usize, usize)], output: usize, kind: &str) -> Result<usize> {
    let input = pairs.iter().find(|pair| pair.1 == output).map(|pair| pair.0);
    input.ok_or_else(|| error!(InvalidArgument, "output {output} was not declared {kind}"))
}

/// Copies the elements of `source` into `target`, unless both have the same address.
///
/// # Safety
/// `source` must have the same element count, and `target` must be writable unless it aliases
/// `source`.
unsafe fn copy_elements(source: RawTensor<'_>, target: RawTensor<'_>) -> Result<()> {
    if target.dtype != source.dtype {
        bail!(DType, "expected {}, but got {}", target.dtype, source.dtype);
    }
    if target.data == source.data || target.nbytes == 0 {
        return Ok(());
    }
    if !(target.device.is_host() && source.device.is_host()) {
        bail!(
            Device,
            "the value and the output must both be in host memory to be copied, got {} and {}",
            source.device,
            target.device
        );
    }
    // SAFETY: the caller upholds this function's contract.
    unsafe { target.data.copy_from(source.data, target.nbytes) };
    Ok(())
}

/// # Safety
/// `value` must be a tensor that is valid and unchanged during `'a`.
unsafe fn view_value<'a>(value: *const sys::OrtValue) -> Result<TensorView<'a>> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { TensorView::from_raw_parts(RawTensor::from_value(value)?.to_parts()) }
}

/// # Safety
/// `value` must be a valid tensor of the shape of `strings`.
unsafe fn fill_strings(value: *mut sys::OrtValue, strings: &StringTensor) -> Result<()> {
    // SAFETY: the caller upholds this function's contract, and the type is checked first.
    unsafe {
        let (code, _) = elements::get_type_and_shape(value)?;
        if code != elements::STRING as i32 {
            bail!(DType, "expected {}, but got strings", elements::decode_dtype(code)?);
        }
        strings::write_elements(value, strings)
    }
}

/// # Safety
/// `value` must be a valid, initialized tensor that nothing else reads or writes.
unsafe fn normalize_output_bools(value: *mut sys::OrtValue) -> Result<()> {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        if elements::get_type_and_shape(value)?.0 != elements::BOOL as i32 {
            return Ok(());
        }
        let buffer = RawTensor::from_value(value)?;
        if buffer.device.is_host() && buffer.nbytes > 0 {
            bools::normalize_bools(std::slice::from_raw_parts_mut(
                buffer.data.cast(),
                buffer.nbytes,
            ));
        }
    }
    Ok(())
}

impl fmt::Debug for KernelContext<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelContext").field("op", &self.op_name).finish_non_exhaustive()
    }
}
