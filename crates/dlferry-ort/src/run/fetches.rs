//! The outputs of a run: their selection, their destinations, and their conversion to owned values.
//!
//! Each name is requested from ONNX Runtime once. For a duplicate name, ONNX Runtime would return
//! one buffer twice, or leave a caller's buffer unwritten.
#![allow(unsafe_code)]

use std::sync::Arc;

use dlferry_bridge::{
    CopyPolicy, CopyReason, Device, Result, Tensor, TensorViewMut, Value, ValueType, bail,
};
use smallvec::{SmallVec, smallvec};

use super::{
    binder::InputBinder,
    feeds::Feeds,
    invoke::{List, NamedValues},
};
use crate::{
    Outputs,
    api::{OwnedValue, get},
    device::{Capture, SessionDevices},
    run::request::OutputBuffer,
    session::signature::Signature,
    value::{borrow::borrow_as_value, borrowed_ranges, extract::Extractor, type_check},
};

/// An output that is written to a caller-provided buffer.
struct BufferedOutput {
    output_index: usize,
    device: Device,
    /// Whether ONNX Runtime writes the output to other memory, from which it is copied after the
    /// run.
    is_copied: bool,
    /// For one cache of a key-value pair that is updated in place, the other cache's output index.
    paired_output: Option<usize>,
}

pub(super) struct Fetches<'a> {
    signature: &'a Arc<Signature>,
    /// For each graph output, its index in `named` if it is requested. Buffered outputs come first.
    slots: SmallVec<[Option<u32>; 8]>,
    buffered: Vec<BufferedOutput>,
    /// The indices of the outputs to return, in the requested order.
    returned: List<usize>,
    pub named: NamedValues,
}

impl<'a> Fetches<'a> {
    #[inline]
    pub fn new(signature: &'a Arc<Signature>) -> Self {
        let slots = smallvec![None; signature.outputs.infos.len()];
        Self {
            signature,
            slots,
            buffered: Vec::new(),
            returned: List::new(),
            named: NamedValues::with_capacity(signature.outputs.infos.len()),
        }
    }

    /// Adds an output buffer. `in_place_input` is the index of the input that the buffer also
    /// feeds.
    pub fn add_buffer(
        &mut self,
        buffer: &OutputBuffer<'_>,
        in_place_input: Option<usize>,
        binder: &mut InputBinder<'_>,
    ) -> Result<()> {
        let io_list = &self.signature.outputs;
        let output_index = io_list.get_index(buffer.output)?;
        if self.slots[output_index].is_some() {
            bail!(Name, "output {:?} has two buffers; expected at most one", buffer.output);
        }
        let value = self.bind_buffer(&buffer.view, output_index, in_place_input, binder);
        let value = value.map_err(|error| io_list.add_error_context(output_index, error))?;
        self.buffered.push(BufferedOutput {
            output_index,
            device: buffer.view.device(),
            is_copied: value.is_none(),
            paired_output: in_place_input
                .and_then(|input| self.signature.in_place[input]?.paired_output),
        });
        self.push_value(output_index, value);
        Ok(())
    }

    /// Returns an `OrtValue` over `buffer`, or `None` if ONNX Runtime must not write to `buffer`
    /// directly.
    fn bind_buffer(
        &self,
        buffer: &TensorViewMut<'_>,
        output_index: usize,
        in_place_input: Option<usize>,
        binder: &mut InputBinder<'_>,
    ) -> Result<Option<OwnedValue>> {
        let declared = self.signature.outputs.infos[output_index].value_type();
        // A declared output shape is only a hint, so ONNX Runtime checks the buffer's shape.
        // `check_tensor` is called only to format the error for a mismatched type.
        let has_declared_dtype = match type_check::unwrap_optional(declared) {
            ValueType::Tensor(dtype, _) => *dtype == buffer.dtype(),
            _ => false,
        };
        if !has_declared_dtype {
            type_check::check_tensor(declared, buffer.dtype(), buffer.shape())?;
        }
        if buffer.is_padded() {
            bail!(
                DType,
                "the buffer is padded, but ONNX Runtime writes packed elements of {}",
                buffer.dtype()
            );
        }
        let extent = borrowed_ranges::get_extent(buffer.device(), buffer.nbytes());
        binder.borrowed_ranges.add_buffer(buffer.data_ptr(), extent, output_index);
        binder.check_device_supported(buffer.device())?;
        // The first run of a provider that captures a graph executes it several times, so it would
        // repeat an update in place.
        let is_captured = binder.session.devices.capture().is_some();
        let copy_cause = if in_place_input.is_some_and(|input| {
            is_captured
                || self.signature.in_place[input].is_none_or(|update| update.output != output_index)
        }) {
            "the graph cannot compute this output in place"
        } else if matches!(declared, ValueType::Optional(_)) && !buffer.device().is_host() {
            // ONNX Runtime crashes if an absent optional is bound to a device.
            "an optional output is computed on the host"
        } else {
            // SAFETY: `buffer` is borrowed for the whole run, and its value is never returned.
            return unsafe { borrow_as_value!(buffer) }.map(Some);
        };
        binder
            .copy
            .must_copy(Some(CopyReason::Shared))
            .map_err(|error| error.context(copy_cause))?;
        Ok(None)
    }

    /// Marks a buffered output as copied if it is also an input, since ONNX Runtime then returns the
    /// input itself, or if it is the only cache of a key-value pair that is updated in place.
    #[inline]
    pub fn mark_copied_outputs(&mut self, feeds: &Feeds<'_>, copy: CopyPolicy) -> Result<()> {
        let io_list = &self.signature.outputs;
        for (buffered, value) in self.buffered.iter_mut().zip(&mut self.named.values) {
            if feeds.is_provided(io_list.infos[buffered.output_index].name()) {
                copy.must_copy(Some(CopyReason::Borrowed))
                    .map_err(|error| io_list.add_error_context(buffered.output_index, error))?;
                buffered.is_copied = true;
                *value = None;
            }
        }
        for slot in 0..self.buffered.len() {
            if self.is_unpaired_cache(&self.buffered[slot]) {
                copy.must_copy(Some(CopyReason::Shared)).map_err(|error| {
                    let cause = "the key and value caches can only be updated in place together";
                    io_list
                        .add_error_context(self.buffered[slot].output_index, error.context(cause))
                })?;
                self.buffered[slot].is_copied = true;
                self.named.values[slot] = None;
            }
        }
        Ok(())
    }

    /// Returns `true` if `output` would be updated in place, and the other cache of its pair would
    /// not be, or is on another device.
    fn is_unpaired_cache(&self, output: &BufferedOutput) -> bool {
        let Some(paired_output) = output.paired_output else { return false };
        let other = self.slots[paired_output].and_then(|slot| self.buffered.get(slot as usize));
        !output.is_copied
            && other.is_none_or(|other| {
                other.is_copied
                    || other.paired_output != Some(output.output_index)
                    || other.device != output.device
            })
    }

    /// Binds each output that is copied into its buffer to memory that every run reuses, since a
    /// captured graph writes to the addresses of its first run.
    pub fn bind_scratch_buffers(
        &mut self,
        capture: &Capture,
        buffers: &[OutputBuffer<'_>],
        feeds: &Feeds<'_>,
        binder: &mut InputBinder<'_>,
        allocate: impl Fn(&TensorViewMut<'_>) -> Result<Tensor>,
    ) -> Result<()> {
        let needs_scratch = |slot: &usize| {
            self.buffered[*slot].is_copied && !feeds.is_provided(buffers[*slot].output)
        };
        let mut slots: Vec<usize> = (0..buffers.len()).filter(needs_scratch).collect();
        slots.sort_by_key(|&slot| self.buffered[slot].output_index);
        let scratch_buffers = capture.get_scratch_buffers(|| {
            slots.iter().map(|&slot| allocate(&buffers[slot].view)).collect()
        })?;
        for (slot, scratch) in slots.into_iter().zip(scratch_buffers) {
            // SAFETY: the session owns the memory, and its borrowed range identifies it after the
            // run.
            self.named.values[slot] = Some(unsafe { borrow_as_value!(scratch)? });
            binder.borrowed_ranges.add_tensor(scratch.clone());
        }
        Ok(())
    }

    /// Requests the outputs `names`, or by default all outputs without a buffer. With
    /// `includes_buffered`, an output with a buffer is also listed, as a [`Value::None`].
    #[inline]
    pub fn add_returned_outputs(
        &mut self,
        names: Option<&[&str]>,
        includes_buffered: bool,
    ) -> Result<()> {
        let io_list = &self.signature.outputs;
        self.returned = match names {
            Some(names) => names
                .iter()
                .enumerate()
                .map(|(index_hint, name)| io_list.get_index_with_hint(name, index_hint))
                .collect::<Result<_>>()?,
            None if includes_buffered => io_list.first.iter().copied().collect(),
            None => {
                io_list.first.iter().copied().filter(|&index| self.slots[index].is_none()).collect()
            }
        };
        for index in 0..self.returned.len() {
            let output_index = self.returned[index];
            match self.slots[output_index] {
                None => self.push_value(output_index, None),
                Some(_) if !includes_buffered && self.has_buffer(output_index) => {
                    let name = io_list.infos[output_index].name();
                    bail!(Name, "output {name:?} has a buffer, and cannot also be returned")
                }
                Some(_) => {}
            }
        }
        if self.named.values.is_empty() {
            bail!(InvalidArgument, "at least one output must be requested, got 0 outputs");
        }
        Ok(())
    }

    #[inline]
    fn push_value(&mut self, output_index: usize, value: Option<OwnedValue>) {
        let slot =
            self.named.push_entry(self.signature.outputs.c_names[output_index].as_ptr(), value);
        self.slots[output_index] = Some(slot as u32);
    }

    /// Returns `true` if the run needs an `IoBinding`: an output is allocated on a device, or has a
    /// buffer that may be left unwritten.
    #[inline]
    pub fn needs_binding(&self, device: Device) -> bool {
        let get_declared_type = |output: &BufferedOutput| {
            self.signature.outputs.infos[output.output_index].value_type()
        };
        device != Device::CPU
            || self.buffered.iter().any(|output| {
                matches!(get_declared_type(output), ValueType::Optional(_))
                    || (output.is_copied && !output.device.is_host())
            })
    }

    #[inline]
    fn has_buffer(&self, output_index: usize) -> bool {
        self.slots[output_index].is_some_and(|slot| (slot as usize) < self.buffered.len())
    }

    pub fn has_returned_outputs(&self) -> bool {
        self.named.values.len() > self.buffered.len()
    }

    /// Returns the device on which to allocate each entry of `named`, if tensors are returned on
    /// `device`.
    ///
    /// Strings exist only on the host, ONNX Runtime returns container items only from the host, and
    /// it crashes if an absent optional is bound to another device.
    pub fn get_output_devices(&self, device: Device) -> List<Device> {
        let mut devices: List<Device> = smallvec![Device::CPU; self.named.values.len()];
        let buffered = self.buffered.iter().filter(|output| !output.device.is_host());
        let buffered = buffered.map(|output| (output.output_index, output.device));
        let returned = self.returned.iter().filter(|&&output_index| !self.has_buffer(output_index));
        let returned = returned.map(|&output_index| (output_index, device));
        for (output_index, device) in buffered.chain(returned) {
            let declared = self.signature.outputs.infos[output_index].value_type();
            if let (ValueType::Tensor(..), Some(slot)) = (declared, self.slots[output_index]) {
                devices[slot as usize] = device;
            }
        }
        devices
    }

    /// Copies into `buffers` the outputs that ONNX Runtime did not write to them directly.
    ///
    /// # Safety
    /// The run must have succeeded, and `extractor` must have all of its borrowed ranges.
    #[inline]
    pub unsafe fn fill_buffers(
        &mut self,
        buffers: &mut [OutputBuffer<'_>],
        extractor: &Extractor<'_>,
    ) -> Result<()> {
        let io_list = &self.signature.outputs;
        let extractor = Extractor { copy: CopyPolicy::IfNeeded, shares_inputs: true, ..*extractor };
        // All values are extracted before any buffer is written, since a value may alias the
        // previous contents of another output's in-place buffer.
        let mut pending = Vec::new();
        for (slot, &BufferedOutput { output_index, is_copied, .. }) in
            self.buffered.iter().enumerate()
        {
            let value = self.named.values[slot].take();
            // SAFETY: the caller upholds this function's contract, and each value is taken once.
            let result = unsafe {
                match value {
                    Some(value) if is_copied => extractor.extract_value(value),
                    Some(value) if get!(HasValue(value.ptr()))? != 0 => continue,
                    _ => Ok(Value::None),
                }
            };
            pending.push((
                slot,
                output_index,
                result.map_err(|error| io_list.add_error_context(output_index, error))?,
            ));
        }
        for (slot, output_index, value) in pending {
            fill_buffer(&mut buffers[slot].view, &value, extractor.session.devices)
                .map_err(|error| io_list.add_error_context(output_index, error))?;
        }
        Ok(())
    }

    /// Takes ownership of the returned outputs. With `returns_scores`, no ZipMap is computed.
    ///
    /// # Safety
    /// As for [`fill_buffers`](Self::fill_buffers).
    #[inline]
    pub unsafe fn take_returned_outputs(
        &mut self,
        extractor: &Extractor<'_>,
        returns_scores: bool,
    ) -> Result<Outputs> {
        let io_list = &self.signature.outputs;
        let mut value_indices: SmallVec<[Option<u32>; 4]> = smallvec![None; self.slots.len()];
        let mut values: Vec<Value> = Vec::with_capacity(self.returned.len());
        for &output_index in &self.returned {
            // A duplicate shares the buffer of its first occurrence, so writing to either requires
            // a copy.
            if let Some(earlier) = value_indices[output_index] {
                values.push(values[earlier as usize].clone());
                continue;
            }
            value_indices[output_index] = Some(values.len() as u32);
            let slot = self.slots[output_index].filter(|_| !self.has_buffer(output_index));
            let ort_value = slot.and_then(|slot| self.named.values[slot as usize].take());
            // SAFETY: the caller upholds this function's contract, and each value is taken once.
            let value = unsafe {
                match (ort_value, self.signature.zip_maps.get(&output_index)) {
                    (Some(value), None) => extractor.extract_value(value),
                    (Some(value), Some(zip_map)) => {
                        // The scores may be an input, and are copied into maps under any policy.
                        let scores = Extractor { copy: CopyPolicy::IfNeeded, ..*extractor }
                            .extract_value(value);
                        if returns_scores {
                            scores
                        } else {
                            scores.and_then(|scores| zip_map.build_maps(scores.as_tensor()?))
                        }
                    }
                    (None, _) => Ok(Value::None),
                }
            };
            values.push(value.map_err(|error| io_list.add_error_context(output_index, error))?);
        }
        let output_indices = std::mem::take(&mut self.returned);
        Ok(Outputs { signature: self.signature.clone(), output_indices, value_indices, values })
    }
}

fn fill_buffer(
    buffer: &mut TensorViewMut<'_>,
    value: &Value,
    devices: &SessionDevices,
) -> Result<()> {
    let tensor = value.as_tensor()?;
    if (tensor.dtype(), tensor.shape()) != (buffer.dtype(), buffer.shape()) {
        bail!(
            Shape,
            "the output is {value}, but the buffer is {}{:?}",
            buffer.dtype(),
            buffer.shape()
        );
    }
    devices.copy_elements(tensor, buffer)
}
