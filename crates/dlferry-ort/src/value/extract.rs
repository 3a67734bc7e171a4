//! Converts the `OrtValue`s that a run returns into owned values.
//!
//! A tensor normally takes ownership of its `OrtValue`, without a copy. ONNX Runtime may return an
//! input's memory as an output, so each output is first looked up in the run's [`BorrowedRanges`].
//! An overlapping output is copied, unless it is a whole input tensor and `shares_inputs` is set.
#![allow(unsafe_code)]

use dlferry_bridge::{
    Access, ByteOrder, CopyPolicy, CopyReason, Device, MapKey, Result, StringTensor, Tensor,
    TensorView, Value, bail, internal::Size,
};

use crate::{
    api::{OwnedValue, create, get, get_code},
    device::allocate::SessionRef,
    runtime::allocator::get_allocator,
    value::{
        borrowed_ranges::{self, BorrowedRanges},
        elements,
        raw_tensor::RawTensor,
        strings, types,
    },
};

/// Takes ownership of the outputs of one run.
pub(crate) struct Extractor<'a> {
    pub borrowed_ranges: &'a BorrowedRanges,
    pub copy: CopyPolicy,
    /// Whether an output that is a whole input tensor shares that tensor.
    pub shares_inputs: bool,
    pub session: SessionRef<'a>,
}

impl Extractor<'_> {
    /// # Safety
    /// Any memory that `value` does not own must be in `borrowed_ranges`, and `value` must be the
    /// only reference to the memory that it owns. `session` must be valid for allocating tensors.
    #[inline]
    pub unsafe fn extract_value(&self, value: OwnedValue) -> Result<Value> {
        // SAFETY: `value` is valid, and each accessor matches its reported type.
        unsafe {
            if get!(HasValue(value.ptr()))? == 0 {
                return Ok(Value::None);
            }
            let extract_item = |index: usize| {
                self.extract_value(create!(GetValue(value.ptr(), index as i32, get_allocator()?))?)
            };
            match get_code!(GetValueType(value.ptr()))? {
                types::TENSOR => self.extract_tensor(value),
                types::SEQUENCE => {
                    let len = get!(GetValueCount(value.ptr()))?;
                    let mut items = Vec::with_capacity(len);
                    for index in 0..len {
                        items.push(compact_item(extract_item(index)?)?);
                    }
                    Ok(Value::Sequence(items))
                }
                types::MAP => build_map(&extract_item(0)?, &extract_item(1)?),
                _ => bail!(
                    Unsupported,
                    "expected a tensor, sequence or map, got a sparse tensor or an opaque value"
                ),
            }
        }
    }

    /// # Safety
    /// As for [`extract_value`](Self::extract_value), and `value` must be a tensor.
    #[inline]
    unsafe fn extract_tensor(&self, value: OwnedValue) -> Result<Value> {
        // SAFETY: `value` owns the shape, and either owns the data or borrows a recorded range. The
        // shape is copied before `value` can be dropped.
        unsafe {
            let (code, shape) = elements::get_type_and_shape(value.ptr())?;
            if code == elements::STRING as i32 {
                return strings::read_elements(value.ptr(), shape).map(Value::Strings);
            }
            let raw = RawTensor::from_typed_value(value.ptr(), code, shape)?;
            let extent = borrowed_ranges::get_extent(raw.device, raw.nbytes);
            let tensor = if self
                .borrowed_ranges
                .find_overlapping_ranges(raw.data, extent)
                .next()
                .is_some()
            {
                self.extract_borrowed_tensor(raw, extent)
            } else if raw.device == Device::CPU {
                Tensor::from_raw_parts(
                    raw.to_parts(),
                    Access::Exclusive,
                    value,
                    CopyPolicy::IfNeeded,
                )
            } else {
                self.session.devices.create_owning_tensor(raw, value, (self.session.keep_alive)())
            };
            tensor.map(Value::Tensor)
        }
    }

    /// Shares or copies the output `raw`, whose `extent` bytes overlap a borrowed range.
    ///
    /// # Safety
    /// The memory of `raw` and `self.session` must be valid.
    unsafe fn extract_borrowed_tensor(&self, raw: RawTensor<'_>, extent: usize) -> Result<Tensor> {
        let len = Size::from_shape(raw.shape, raw.dtype.bits())?.len;
        let whole_input = (raw.data.cast_const(), raw.dtype, len);
        let overlaps = self.borrowed_ranges.find_overlapping_ranges(raw.data, extent);
        let mut inputs = overlaps.filter_map(|range| range.tensor());
        let input =
            inputs.find(|input| (input.data_ptr(), input.dtype(), input.len()) == whole_input);
        if let Some(input) = input.filter(|_| self.shares_inputs) {
            return input.reshape(raw.shape, CopyPolicy::Never);
        }
        self.copy.must_copy(Some(CopyReason::Borrowed))?;
        let parts = raw.to_parts();
        // SAFETY: the memory is only read, and only during this call.
        unsafe {
            if raw.device.is_host() {
                return TensorView::from_raw_parts(parts)?.deep_copy();
            }
            let borrowed = Tensor::from_raw_parts(parts, Access::ReadOnly, (), CopyPolicy::Never)?;
            self.session.copy_tensor(&borrowed)
        }
    }
}

/// Copies a small item of a sequence, so that the next item reuses the heap blocks of its
/// `OrtValue`, which are several times as large as the elements.
fn compact_item(item: Value) -> Result<Value> {
    const MAX_BYTES: usize = 256;
    match &item {
        Value::Tensor(tensor) if tensor.nbytes() <= MAX_BYTES && tensor.device() == Device::CPU => {
            tensor.deep_copy().map(Value::Tensor)
        }
        _ => Ok(item),
    }
}

/// Builds a map from the tensors `keys` and `values`.
fn build_map(keys: &Value, values: &Value) -> Result<Value> {
    let keys: Vec<MapKey> = match keys {
        Value::Strings(keys) => keys.iter().map(|key| MapKey::String(key.to_vec())).collect(),
        keys => keys.as_tensor()?.as_slice::<i64>()?.iter().copied().map(MapKey::Int).collect(),
    };
    let values: Result<Vec<Value>> = match values {
        Value::Strings(values) => {
            values.iter().map(|value| Ok(StringTensor::new([value], &[])?.into())).collect()
        }
        values => {
            let values = values.as_tensor()?;
            let make_scalar = |bytes: &[u8]| {
                Tensor::from_bytes(
                    bytes.to_vec(),
                    values.dtype(),
                    &[],
                    ByteOrder::HOST,
                    CopyPolicy::Always,
                )
            };
            values
                .as_bytes()?
                .chunks(values.dtype().bits() / 8)
                .map(|bytes| make_scalar(bytes).map(Value::Tensor))
                .collect()
        }
    };
    Ok(Value::Map(keys.into_iter().zip(values?).collect()))
}
