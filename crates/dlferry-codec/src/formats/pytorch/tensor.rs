//! A pickled tensor: a strided view of a storage, which is read on request.

use std::ops::Range;

use dlferry_bridge::{
    Access, ByteOrder, CopyPolicy, CopyReason, DType, DTypeKind, RawParts, Result, Tensor, Value,
    ValueType, bail, internal::Size,
};

use super::{
    Storages,
    globals::Global,
    pickle::{Object, ObjectId},
};
use crate::{
    formats::{archive::Member, contents::TensorSource},
    io::Payload,
};

/// The size limit of a view that repeats elements, since a few bytes can declare any size.
const MAX_EXPANDED_BYTES: u64 = 16 << 30;

pub(super) struct StorageView {
    storage: Member,
    order: ByteOrder,
    /// The bytes of the storage from the first element to the end of the last.
    span: Range<usize>,
    dtype: DType,
    /// The shape and strides count pairs if `dtype` is float4.
    shape: Vec<i64>,
    strides: Vec<i64>,
    is_conjugated: bool,
    is_negated: bool,
}

impl StorageView {
    /// Validates the `arguments` of `function`, which is one of the `RebuildTensor` functions.
    pub fn from_arguments(
        function: Global,
        arguments: &[ObjectId],
        objects: &[Object<'_>],
        storages: &Storages,
    ) -> Result<Self> {
        let get_argument = |index: usize| arguments.get(index).map(|id| &objects[*id]);
        let get_count = |id: &ObjectId| match objects[*id] {
            Object::Int(count @ 0..) => Some(count),
            _ => None,
        };
        let get_counts = |index| match get_argument(index) {
            Some(Object::List(items)) => items.iter().map(get_count).collect::<Option<Vec<_>>>(),
            _ => None,
        };
        let (Some(offset), Some(shape), Some(mut strides)) =
            (arguments.get(1).and_then(get_count), get_counts(2), get_counts(3))
        else {
            bail!(Malformed, "expected a non-negative storage offset, shape and strides");
        };
        let (storage, storage_dtype) = find_storage(arguments[0], objects, storages)?;
        let (dtype, flags) = match (function, get_argument(6)) {
            (Global::RebuildTensor, flags) => (storage_dtype, flags),
            (Global::RebuildTensorWithDType, Some(Object::Global(Global::DType(dtype), _))) => {
                (*dtype, get_argument(7))
            }
            _ => bail!(Malformed, "expected a function that rebuilds a tensor, and its dtype"),
        };
        let [is_conjugated, is_negated] = parse_flags(flags, objects)?;
        let span = compute_span(offset, &shape, &strides, dtype, storage.len)?;
        // The stride of an axis of length 1 is unused, so `compute_span` has not bounded it.
        strides.iter_mut().zip(&shape).for_each(|(stride, dim)| *stride *= i64::from(*dim > 1));
        let order = storages.order;
        Ok(Self { storage, order, span, dtype, shape, strides, is_conjugated, is_negated })
    }

    /// Returns the shape in elements of `dtype`.
    fn get_element_shape(&self) -> Vec<i64> {
        let mut shape = self.shape.clone();
        if self.dtype.is_sub_byte() {
            let pair_count = shape.pop().unwrap_or(1);
            shape.push(pair_count * 2);
        }
        shape
    }

    fn is_contiguous(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides);
        let check_axis =
            |len, (&dim, &stride)| (dim == 1 || stride == len).then(|| len * i64::max(dim, 1));
        self.span.is_empty() || axes.try_rfold(1, check_axis).is_some()
    }

    /// Returns the view of `data`, which is contiguous unless `copy` is `Never`.
    #[allow(unsafe_code)]
    fn read_strided(&self, data: &Payload, copy: CopyPolicy) -> Result<Tensor> {
        let is_paired = self.dtype.is_sub_byte();
        copy.must_copy(is_paired.then_some(CopyReason::Strided))?;
        let dtype = if is_paired { DType::UINT8 } else { self.dtype };
        let span_shape = [(data.len() / (dtype.bits() / 8)) as i64];
        let span = data.to_tensor(dtype, &span_shape, self.order, copy)?;
        let parts = RawParts::new(span.data_ptr(), dtype, &self.shape).strides(&self.strides);
        let copy = if copy == CopyPolicy::Never { copy } else { CopyPolicy::Always };
        // SAFETY: `compute_span` made `span` contain every element of the view, and `span` keeps
        // them alive.
        let view = unsafe { Tensor::from_raw_parts(parts, Access::ReadOnly, span, copy)? };
        if !is_paired {
            return Ok(view);
        }
        let mut tensor = Tensor::zeros(self.dtype, &self.get_element_shape())?;
        tensor.as_bytes_mut()?.copy_from_slice(view.as_bytes()?);
        Ok(tensor)
    }

    /// Applies the pending conjugation and negation to the contiguous elements in `bytes`.
    fn resolve_signs(&self, bytes: &mut [u8]) -> Result<()> {
        let (dtype, width) = (self.dtype, self.dtype.bits().div_ceil(8));
        ByteOrder::HOST.convert(ByteOrder::Little, dtype, bytes)?;
        for element in bytes.chunks_exact_mut(width) {
            match dtype.kind() {
                DTypeKind::Complex => {
                    element[width / 2 - 1] ^= u8::from(self.is_negated) << 7;
                    element[width - 1] ^= u8::from(self.is_negated != self.is_conjugated) << 7;
                }
                _ if !self.is_negated => break,
                DTypeKind::Float if width > 1 => element[width - 1] ^= 0x80,
                DTypeKind::Int | DTypeKind::UInt => {
                    let mut carry = true;
                    for byte in element {
                        (*byte, carry) = (!*byte).overflowing_add(carry.into());
                    }
                }
                _ => bail!(Unsupported, "the negative bit is not supported for {dtype}"),
            }
        }
        ByteOrder::Little.convert(ByteOrder::HOST, dtype, bytes)
    }
}

impl TensorSource for StorageView {
    fn value_type(&self) -> Result<ValueType> {
        Ok(ValueType::fixed(self.dtype, &self.get_element_shape()))
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        let is_lazy = self.is_conjugated || self.is_negated;
        let reason = is_lazy.then_some(CopyReason::Lazy);
        let reason = reason.or(self.storage.is_deflated.then_some(CopyReason::Compressed));
        let copy = if copy.must_copy(reason)? { CopyPolicy::Always } else { copy };
        let data = self.storage.to_payload()?.slice(self.span.clone());
        let mut tensor = if self.is_contiguous() {
            data.to_tensor(self.dtype, &self.get_element_shape(), self.order, copy)?
        } else {
            self.read_strided(&data, copy)?
        };
        if is_lazy {
            self.resolve_signs(tensor.as_bytes_mut()?)?;
        }
        Ok(tensor.into())
    }

    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        let is_encoded = self.storage.is_deflated || self.is_conjugated || self.is_negated;
        let is_raw = !is_encoded && self.order == ByteOrder::Little && self.is_contiguous();
        Ok(is_raw.then(|| self.storage.stored.slice(self.span.clone())))
    }
}

/// Resolves a persistent ID, `("storage", class, key, device, length)`, to a member and its dtype.
fn find_storage(
    id: ObjectId,
    objects: &[Object<'_>],
    storages: &Storages,
) -> Result<(Member, DType)> {
    if let Object::PersistentId(tuple) = objects[id]
        && let Object::List(fields) = &objects[tuple]
        && let [_, class, key, _, len] = fields[..]
        && let [Object::Global(Global::Storage(dtype), _), Object::Text(key), Object::Int(len)] =
            [class, key, len].map(|id| &objects[id])
    {
        let Some(member) = storages.members.get(&**key) else {
            bail!(Malformed, "the archive has no member for the storage {key:?}");
        };
        let nbytes = Size::from_shape(&[*len], dtype.bits())?.nbytes;
        if nbytes as u64 != member.len {
            bail!(Length, "storage {key:?} needs {nbytes} bytes, but there are {}", member.len);
        }
        return Ok((member.clone(), *dtype));
    }
    bail!(Malformed, "expected the persistent ID of a storage as the first argument")
}

/// Returns the conjugate and negative bits. As in PyTorch, the presence of a key sets its bit.
fn parse_flags(flags: Option<&Object<'_>>, objects: &[Object<'_>]) -> Result<[bool; 2]> {
    let mut bits = [false; 2];
    let Some(Object::Dict(entries)) = flags else { return Ok(bits) };
    for key in entries.iter().step_by(2) {
        match &objects[*key] {
            Object::Text(key) if key == "conj" && !bits[0] => bits[0] = true,
            Object::Text(key) if key == "neg" && !bits[1] => bits[1] = true,
            _ => bail!(Unsupported, "expected no tensor flags other than \"conj\" and \"neg\""),
        }
    }
    Ok(bits)
}

/// Returns the byte range of a storage of `storage_len` bytes that a view accesses. `offset`,
/// `shape` and `strides` must not be negative.
fn compute_span(
    offset: i64,
    shape: &[i64],
    strides: &[i64],
    dtype: DType,
    storage_len: u64,
) -> Result<Range<usize>> {
    let width = dtype.bits().div_ceil(8);
    let nbytes = Size::from_shape(shape, width * 8)?.nbytes;
    if strides.len() != shape.len() {
        bail!(Shape, "expected one stride for each axis of {shape:?}, found {}", strides.len());
    }
    if nbytes == 0 {
        return Ok(0..0);
    }
    // The dimensions sum to less than 2^61, so this cannot overflow.
    let get_extent = |(&dim, &stride): (&i64, &i64)| (dim as u128 - 1) * stride as u128;
    let end = offset as u128 + shape.iter().zip(strides).map(get_extent).sum::<u128>() + 1;
    let end = end.saturating_mul(width as u128);
    if end > u128::from(storage_len).min(usize::MAX as u128) {
        bail!(
            Length,
            "shape {shape:?} with strides {strides:?} at offset {offset} needs a storage of {end} \
             bytes, but there are {storage_len}"
        );
    }
    if nbytes as u64 > storage_len.max(MAX_EXPANDED_BYTES) {
        bail!(Limit, "an expanded view of {nbytes} bytes exceeds the limit of 16 GiB");
    }
    Ok(offset as usize * width..end as usize)
}
