//! Decodes `float_data`, `int32_data` and the other typed fields.
//!
//! An *entry* is one number in such a field. Floats are stored as in `raw_data`, so they can be
//! shared. Integers are varints, which are decoded on several threads. That pass only records
//! whether any entry was invalid, and a slow second pass finds the entry for the error message.

use std::{
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering},
};

use bytemuck::Pod;
use dlferry_bridge::{
    Access, ByteOrder, CopyPolicy, CopyReason, DType, DTypeKind, Error, Result, Tensor, bail,
    error,
    internal::{self, Size},
};

use super::varints;
use crate::{
    io::{DataFiles, Payload},
    proto::{Packed, TensorProto},
};

/// Decodes the values of `proto` from the field of its dtype. Any other field is ignored.
pub(super) fn decode_field(
    proto: &TensorProto,
    dtype: DType,
    files: &DataFiles,
    copy: CopyPolicy,
) -> Result<Tensor> {
    let field = match dtype {
        DType::FLOAT32 | DType::COMPLEX64 => "float_data",
        DType::FLOAT64 | DType::COMPLEX128 => "double_data",
        DType::INT64 => "int64_data",
        DType::UINT32 | DType::UINT64 => "uint64_data",
        _ => "int32_data",
    };
    if proto.iter_typed_fields().all(|actual_field| actual_field != field) {
        let actual_field = proto.iter_typed_fields().next().unwrap_or_default();
        bail!(
            Malformed,
            "{dtype} values must be stored in {field} or raw_data, not in {actual_field}"
        );
    }
    let size = Size::from_shape(&proto.dims, dtype.bits())?;
    let decoder = FieldDecoder { dtype, shape: &proto.dims, size, field, files, copy };
    // An int32 entry is the low half of its varint, as in every protobuf reader.
    let to_low_half = |varint: u64| i64::from(varint as i32);
    let to_i64 = |varint: u64| varint as i64;
    match (field, dtype.bits()) {
        ("float_data", _) => decoder.decode_floats(&proto.float_data),
        ("double_data", _) => decoder.decode_floats(&proto.double_data),
        ("int64_data", _) => decoder.decode_integers(&proto.int64_data, to_i64, |entry| entry),
        ("uint64_data", 64) => decoder.decode_integers(&proto.uint64_data, to_i64, |entry| entry),
        ("uint64_data", _) => {
            decoder.decode_integers(&proto.uint64_data, to_i64, |entry| entry as u32)
        }
        (_, 32) => decoder.decode_integers(&proto.int32_data, to_low_half, |entry| entry as u32),
        (_, 16) => decoder.decode_integers(&proto.int32_data, to_low_half, |entry| entry as u16),
        _ => decoder.decode_integers(&proto.int32_data, to_low_half, |entry| entry as u8),
    }
}

/// Decodes one typed field into a tensor of `dtype` and `shape`.
struct FieldDecoder<'a> {
    dtype: DType,
    shape: &'a [i64],
    size: Size,
    field: &'static str,
    files: &'a DataFiles,
    copy: CopyPolicy,
}

impl FieldDecoder<'_> {
    /// Decodes packed floats, which are little-endian and fixed-width like `raw_data`.
    fn decode_floats<T>(&self, field: &Packed<T>) -> Result<Tensor> {
        let width = size_of::<T>();
        if let Some(len) = field.iter_runs().map(|run| run.len()).find(|len| len % width != 0) {
            bail!(
                Malformed,
                "{} ends in the middle of an entry: expected a multiple of {width} bytes, got \
                 {len}",
                self.field
            );
        }
        let actual_count = field.iter_runs().map(|run| run.len() / width).sum();
        self.check_entry_count(self.size.nbytes / width, actual_count)?;
        if let Some(run) = field.get_single_run() {
            let copy = self.files.get_inline_policy(run.len(), self.copy);
            let payload = Payload::from(run.clone());
            return payload.to_tensor(self.dtype, self.shape, ByteOrder::Little, copy);
        }
        self.copy.must_copy(Some(CopyReason::TypedField))?;
        let mut tensor = Tensor::zeros(self.dtype, self.shape)?;
        let bytes = tensor.as_bytes_mut()?;
        let mut offset = 0;
        for run in field.read()?.iter_runs() {
            bytes[offset..offset + run.len()].copy_from_slice(run);
            offset += run.len();
        }
        ByteOrder::Little.convert(ByteOrder::HOST, self.dtype, bytes)?;
        Ok(tensor)
    }

    /// Decodes varints. `to_entry` converts a varint to the number that it encodes, and `narrow`
    /// truncates that number to the element width.
    fn decode_integers<T, Slot: Pod + Send>(
        &self,
        field: &Packed<T>,
        to_entry: impl Fn(u64) -> i64 + Sync,
        narrow: impl Fn(i64) -> Slot + Sync,
    ) -> Result<Tensor> {
        let field = &field.read()?;
        // A 6-bit element has its own entry. Narrower elements are packed into one byte per entry.
        let is_unpacked = self.dtype.bits() == 6;
        let entry_count =
            if is_unpacked { self.size.len } else { self.size.nbytes / size_of::<Slot>() };
        let chunks: Vec<_> = field
            .iter_runs()
            .flat_map(varints::split_run)
            .map(|chunk| (chunk, varints::count_varints(chunk)))
            .collect();
        self.check_entry_count(entry_count, chunks.iter().map(|(_, count)| count).sum())?;
        self.copy.must_copy(Some(CopyReason::TypedField))?;

        let unpacked = if is_unpacked { DType::UINT8 } else { self.dtype };
        let mut tensor = Tensor::zeros(unpacked, self.shape)?;
        let mut slots: &mut [Slot] =
            bytemuck::try_cast_slice_mut(tensor.as_bytes_mut()?).unwrap_or_default();
        let (low, high) = self.get_entry_range().into_inner();
        let has_invalid_entry = AtomicBool::new(false);
        // Decoding an entry takes about as long as copying 16 bytes.
        let threads = internal::get_thread_count(entry_count.saturating_mul(16));
        let jobs = chunks
            .iter()
            .map(|&(chunk, count)| (chunk, slots.split_off_mut(..count).unwrap_or_default()));
        internal::for_each(threads, jobs, |(chunk, slots)| {
            let to_entry = &to_entry;
            let narrow = &narrow;
            let is_valid = varints::decode_run(chunk, slots, move |varint| {
                let entry = to_entry(varint);
                // This is `low <= entry && entry <= high` in one comparison.
                let in_range = entry.wrapping_sub(low) as u64 <= high.wrapping_sub(low) as u64;
                (narrow(entry), in_range)
            });
            has_invalid_entry.fetch_or(!is_valid, Ordering::Relaxed);
        });
        if has_invalid_entry.into_inner() {
            return Err(self.find_invalid_entry(field, to_entry));
        }
        if is_unpacked { pack_elements(tensor, self.dtype) } else { Ok(tensor) }
    }

    /// Decodes an invalid field again, one entry at a time, and reports the first invalid entry.
    #[cold]
    fn find_invalid_entry<T>(&self, field: &Packed<T>, to_entry: impl Fn(u64) -> i64) -> Error {
        let Self { field: name, dtype, .. } = self;
        let range = self.get_entry_range();
        let mut entry_count = field
            .iter_runs()
            .flat_map(varints::iter_varints)
            .map_while(|varint| varint.map(&to_entry))
            .enumerate();
        match entry_count.find(|(_, entry)| !range.contains(entry)) {
            Some((index, entry)) => {
                let (low, high) = range.into_inner();
                error!(
                    OutOfRange,
                    "{name}[{index}] is {entry}, but {dtype} entries must be in {low}..={high}"
                )
            }
            None => error!(
                Malformed,
                "{name} contains a varint that is truncated or too long: expected complete varints of at most 10 bytes"
            ),
        }
    }

    /// Returns the valid entries: any signed or unsigned number that fits the element width.
    fn get_entry_range(&self) -> RangeInclusive<i64> {
        match (self.dtype.kind(), self.dtype.bits()) {
            (DTypeKind::Bool, _) => 0..=1,
            (_, 64) => i64::MIN..=i64::MAX,
            (_, 6) => 0..=63,
            (_, ..8) => -128..=255,
            (_, bits) => -(1 << (bits - 1))..=(1 << bits) - 1,
        }
    }

    fn check_entry_count(&self, expected_count: usize, actual_count: usize) -> Result<()> {
        let Self { dtype, shape, field, .. } = self;
        if expected_count != actual_count {
            bail!(
                Length,
                "{dtype} of shape {shape:?} needs {expected_count} entries in {field}, got {actual_count}"
            );
        }
        Ok(())
    }
}

/// Packs a contiguous uint8 tensor in which each byte is one element of the sub-byte `dtype`.
#[allow(unsafe_code)]
pub(super) fn pack_elements(elements: Tensor, dtype: DType) -> Result<Tensor> {
    assert!(dtype.is_sub_byte() && elements.dtype() == DType::UINT8);
    assert!(elements.as_bytes().is_ok(), "the elements must be contiguous host memory");
    let chunks =
        dlferry_bridge::RawParts::new(elements.data_ptr(), dtype, elements.shape()).padded(true);
    // SAFETY: by the assertions, the padded elements are exactly the bytes of `elements`, which
    // outlives the copy.
    unsafe { Tensor::from_raw_parts(chunks, Access::ReadOnly, (), CopyPolicy::Always) }
}
