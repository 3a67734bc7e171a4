//! The unvalidated description of memory that every tensor and view is created from.

use std::ffi::c_void;

use crate::{ByteOrder, DType, Device};

/// A description of memory that dlferry did not allocate, for
/// [`Tensor::from_raw_parts`](crate::Tensor::from_raw_parts) and the views' `from_raw_parts`. Only
/// those functions validate it or read the memory.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RawParts<'a> {
    pub(crate) data: *mut u8,
    pub(crate) byte_offset: u64,
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [i64],
    pub(crate) strides: Strides<'a>,
    pub(crate) device: Device,
    pub(crate) order: ByteOrder,
    pub(crate) padded: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Strides<'a> {
    RowMajor,
    Elements(&'a [i64]),
    Bytes(&'a [i64]),
}

impl<'a> RawParts<'a> {
    /// Describes contiguous, packed elements at `data`, on the CPU and in host byte order.
    #[inline]
    pub fn new(data: *const c_void, dtype: DType, shape: &'a [i64]) -> Self {
        Self {
            data: data.cast_mut().cast(),
            byte_offset: 0,
            dtype,
            shape,
            strides: Strides::RowMajor,
            device: Device::CPU,
            order: ByteOrder::HOST,
            padded: false,
        }
    }

    /// Sets the strides in elements, as in DLPack. They may be negative or zero.
    pub fn strides(self, strides: &'a [i64]) -> Self {
        Self { strides: Strides::Elements(strides), ..self }
    }

    /// Sets the strides in bytes, as in NumPy. They need not be multiples of the element size.
    pub fn byte_strides(self, strides: &'a [i64]) -> Self {
        Self { strides: Strides::Bytes(strides), ..self }
    }

    /// Sets the device that the memory is on.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets the byte order of the elements.
    pub fn byte_order(self, order: ByteOrder) -> Self {
        Self { order, ..self }
    }

    /// Sets whether each sub-byte element occupies the low bits of its own byte. This has no effect
    /// on wider dtypes.
    #[inline]
    pub fn padded(self, padded: bool) -> Self {
        Self { padded: padded && self.dtype.is_sub_byte(), ..self }
    }

    /// Returns the number of bits that one element occupies in memory.
    #[inline]
    pub(crate) fn get_storage_bits(&self) -> usize {
        if self.padded { 8 } else { self.dtype.bits() }
    }
}
