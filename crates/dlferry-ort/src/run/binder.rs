//! Converts the inputs of one run into `OrtValue`s.
//!
//! A tensor is borrowed if its layout allows, and is otherwise copied first. In both cases its
//! memory is recorded in [`BorrowedRanges`], so that an output that aliases it is detected after
//! the run.
#![allow(unsafe_code)]

use dlferry_bridge::{
    CopyPolicy, CopyReason, Device, Result, Tensor, TensorView, Value, ValueType, bail,
    internal::{DeviceOwner, get_device_owner},
};

use super::containers::{self, create_empty_sequence};
use crate::{
    api::{OwnedValue, sys},
    device::{allocate::SessionRef, memory_info},
    value::{
        bools,
        borrow::{borrow_as_value, get_layout_copy_reason},
        borrowed_ranges::{self, BorrowedRanges},
        strings, type_check,
    },
};

/// Creates the `OrtValue`s of one run, and keeps the tensors that they borrow alive.
pub(crate) struct InputBinder<'a> {
    pub borrowed_ranges: BorrowedRanges,
    pub copy: CopyPolicy,
    /// The non-host devices of the inputs and output buffers.
    pub used_devices: Vec<Device>,
    pub session: SessionRef<'a>,
}

impl<'a> InputBinder<'a> {
    /// # Safety
    /// `session` must outlive the binder. The values that the binder creates must outlive neither
    /// the binder nor the views that they borrow.
    pub unsafe fn new(session: SessionRef<'a>, copy: CopyPolicy) -> Self {
        Self { borrowed_ranges: BorrowedRanges::default(), copy, used_devices: Vec::new(), session }
    }

    #[inline]
    pub fn bind_tensor(&mut self, tensor: &Tensor) -> Result<OwnedValue> {
        if !tensor.device().is_host() {
            let device_owner = get_device_owner(tensor).map(|(device_owner, _)| device_owner);
            self.prepare_device_input(
                tensor.device(),
                get_layout_copy_reason!(tensor),
                device_owner,
            )?;
        }
        let tensor = tensor.contiguous(self.copy)?;
        // SAFETY: `contiguous` returns contiguous, packed elements.
        unsafe { self.bind_contiguous_tensor(tensor) }
    }

    pub fn bind_view(&mut self, view: &TensorView<'_>) -> Result<OwnedValue> {
        if !view.device().is_host() {
            self.prepare_device_input(view.device(), get_layout_copy_reason!(view), None)?;
        }
        let copy_reason = get_layout_copy_reason!(view).or_else(|| bools::get_copy_reason(view));
        if self.copy.must_copy(copy_reason)? {
            let copy = view.deep_copy()?;
            // SAFETY: a deep copy is contiguous and packed.
            return unsafe { self.bind_contiguous_tensor(copy) };
        }
        self.borrowed_ranges
            .add_view(view.data_ptr(), borrowed_ranges::get_extent(view.device(), view.nbytes()));
        // SAFETY: `view` outlives the run, and an output that overlaps its range is copied.
        unsafe { borrow_as_value!(view) }
    }

    pub fn bind_value(&mut self, value: &Value, declared: &ValueType) -> Result<OwnedValue> {
        match (value, type_check::unwrap_optional(declared)) {
            (Value::Tensor(tensor), _) => self.bind_tensor(tensor),
            (Value::Strings(strings), _) => strings::create_value(strings),
            (Value::Sequence(items), ValueType::Sequence(item_type)) if items.is_empty() => {
                create_empty_sequence(item_type)
            }
            (Value::Sequence(items), ValueType::Sequence(item_type)) => {
                check_single_device(items)?;
                self.borrowed_ranges.reserve_ranges(items.len());
                let mut values = Vec::with_capacity(items.len());
                for item in items {
                    values.push(self.bind_value(item, item_type)?);
                }
                containers::create_container(&values, sys::ONNXType::ONNX_TYPE_SEQUENCE)
            }
            (Value::Map(entries), ValueType::Map(key_type, value_type)) => {
                let keys = match key_type {
                    Some(_) => containers::collect_integer_keys(entries)?,
                    None => containers::collect_string_keys(entries)?,
                };
                let values = containers::collect_map_values(entries, value_type)?;
                let mut bind_column = |column| match column {
                    // SAFETY: the keys and the values are each a new, contiguous tensor.
                    Value::Tensor(numbers) => unsafe { self.bind_contiguous_tensor(numbers) },
                    strings => self.bind_value(&strings, &ValueType::Unknown),
                };
                containers::create_container(
                    &[bind_column(keys)?, bind_column(values)?],
                    sys::ONNXType::ONNX_TYPE_MAP,
                )
            }
            _ => bail!(Unsupported, "expected {declared}, got {value}"),
        }
    }

    /// Checks that the session can read an input on `device`, and orders the run after its writes.
    fn prepare_device_input(
        &mut self,
        device: Device,
        copy_reason: Option<CopyReason>,
        device_owner: Option<&dyn DeviceOwner>,
    ) -> Result<()> {
        self.check_device_supported(device)?;
        match copy_reason {
            None => self.session.devices.make_stream_wait_for_input(device, device_owner),
            // The contiguous copy is made after the writes, and is complete before the run.
            Some(_) if device.is_cuda() => Ok(()),
            Some(reason) => bail!(
                Device,
                "{reason}, and dlferry does not rearrange data on {device}: \
                 make the tensor contiguous in the library that created it"
            ),
        }
    }

    /// Fails unless the session has a provider for `device`. A CPU-only session does not check an
    /// input's device, and would dereference a device pointer on the host.
    #[inline]
    pub fn check_device_supported(&mut self, device: Device) -> Result<()> {
        if device.is_host() || self.used_devices.contains(&device) {
            return Ok(());
        }
        // SAFETY: the session outlives `self`.
        unsafe { memory_info::create_allocator(self.session.ptr, device)? };
        self.used_devices.push(device);
        Ok(())
    }

    /// # Safety
    /// The elements of `tensor` must be contiguous and packed.
    #[inline]
    unsafe fn bind_contiguous_tensor(&mut self, tensor: Tensor) -> Result<OwnedValue> {
        let tensor = bools::normalize_bool_tensor(tensor, self.copy)?;
        // SAFETY: the recorded range keeps `tensor` alive, and so does an output that shares it.
        let value = unsafe { borrow_as_value!(tensor) };
        self.borrowed_ranges.add_tensor(tensor);
        value
    }
}

/// Checks that all `items` are on one device, since ONNX Runtime assumes the first item's device.
fn check_single_device(items: &[Value]) -> Result<()> {
    let mut devices = items.iter().filter_map(|item| match item {
        Value::Tensor(tensor) if tensor.device().is_host() => Some(Device::CPU),
        Value::Tensor(tensor) => Some(tensor.device()),
        _ => None,
    });
    if let Some(first) = devices.next()
        && let Some(other) = devices.find(|&device| device != first)
    {
        bail!(Device, "a sequence's items must be on one device, got {first} and {other}");
    }
    Ok(())
}
