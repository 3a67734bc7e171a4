//! The validated description of memory that every tensor and view contains.
//!
//! [`Descriptor::from_parts`] validates [`RawParts`], and returns an error if they are invalid. If
//! they are valid but cannot be used in place, it also returns a [`CopyReason`], which the caller
//! passes to its [`CopyPolicy`].
#![allow(unsafe_code)]

use std::{ptr, slice};

use byteorder::{ByteOrder, NativeEndian};

use super::{
    layout::{self, Dims, Layout},
    raw_parts::Strides,
};
use crate::{CopyPolicy, CopyReason, DType, Device, RawParts, Result, bail, kernels::pack};

/// A validated, non-owning description of a tensor's elements. Host elements are aligned and in
/// host byte order.
///
/// The methods read the memory, so a descriptor must be stored together with an owner or a
/// lifetime that keeps the memory alive.
#[derive(Clone)]
pub(crate) struct Descriptor {
    pub data: *mut u8,
    /// Zero unless `data` is a device's handle rather than an address.
    pub byte_offset: u64,
    pub dtype: DType,
    pub device: Device,
    pub padded: bool,
    pub layout: Layout,
}

// SAFETY: `&self` only reads the memory. Writes require `&mut` of a unique tensor or view.
unsafe impl Send for Descriptor {}
// SAFETY: as for `Send`.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    /// Validates `parts`. Also returns the reason why their memory cannot be shared, if any.
    ///
    /// # Safety
    /// The result may read the elements only while they are initialized and valid. If a reason is
    /// returned, the result violates the type's invariants and may be used only to make a copy.
    #[inline(always)]
    pub unsafe fn from_parts(parts: &RawParts<'_>) -> Result<(Self, Option<CopyReason>)> {
        let RawParts { dtype, device, shape, padded, .. } = *parts;
        let bits = parts.get_storage_bits();
        let (layout, has_aligned_strides) = match parts.strides {
            Strides::RowMajor => (Layout::new(shape, None, bits)?, true),
            Strides::Elements(strides) => (Layout::new(shape, Some(strides), bits)?, true),
            Strides::Bytes(strides) => convert_byte_strides(shape, strides, bits)?,
        };
        let mut descriptor =
            Self { data: ptr::null_mut(), byte_offset: 0, dtype, device, padded, layout };
        if descriptor.layout.size.len == 0 {
            return Ok((descriptor, None));
        }
        if device.has_addresses() {
            descriptor.data = get_first_element(parts, &descriptor.layout)?;
        } else {
            descriptor.data = parts.data;
            descriptor.byte_offset = parts.byte_offset;
        }
        let is_misaligned =
            device.is_host() && descriptor.data.addr() & (dtype.get_component_bytes() - 1) != 0;
        let copy_reason = if parts.order.is_foreign_for(dtype) {
            Some(CopyReason::ByteOrder)
        } else if is_misaligned || !has_aligned_strides {
            Some(CopyReason::Misaligned)
        } else {
            None
        };
        Ok((descriptor, copy_reason))
    }

    #[inline]
    pub fn to_raw_parts(&self) -> RawParts<'_> {
        let parts = RawParts::new(self.data.cast(), self.dtype, self.layout.shape());
        RawParts { byte_offset: self.byte_offset, ..parts }
            .strides(self.layout.strides())
            .device(self.device)
            .padded(self.padded)
    }

    /// Returns the reason why a contiguous, packed form requires a copy, if it does.
    #[inline]
    pub fn get_contiguous_copy_reason(&self) -> Option<CopyReason> {
        if self.padded && self.layout.size.len > 0 {
            Some(CopyReason::Packing)
        } else if !self.layout.contiguous {
            Some(CopyReason::Strided)
        } else {
            None
        }
    }

    #[inline]
    pub fn check_contiguous(&self) -> Result<()> {
        if !self.layout.contiguous {
            CopyPolicy::Never.must_copy(Some(CopyReason::Strided))?;
        }
        Ok(())
    }

    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        let nbytes = self.get_contiguous_host_nbytes()?;
        // SAFETY: `data` points to `nbytes` bytes, which the tensor or view keeps alive.
        Ok(if nbytes == 0 { &[] } else { unsafe { slice::from_raw_parts(self.data, nbytes) } })
    }

    /// # Safety
    /// The memory must be writable, and nothing else may access it during `'a`.
    pub unsafe fn as_bytes_mut<'a>(&self) -> Result<&'a mut [u8]> {
        Ok(match self.get_contiguous_host_nbytes()? {
            0 => &mut [],
            // SAFETY: `data` points to `nbytes` bytes, and the caller guarantees exclusive access.
            nbytes => unsafe { slice::from_raw_parts_mut(self.data, nbytes) },
        })
    }

    #[inline]
    fn get_contiguous_host_nbytes(&self) -> Result<usize> {
        self.device.check_host()?;
        self.check_contiguous()?;
        Ok(self.layout.size.nbytes)
    }

    /// Returns the bits of the element at row-major `index`, with a complex number's real part in
    /// the low bits. The element must exist, be on the host, and be at most 128 bits wide.
    pub fn read_element_bits(&self, index: usize) -> u128 {
        assert!(self.device.is_host() && index < self.layout.size.len);
        let offset = self.layout.get_element_offset(index);
        let bits = self.dtype.bits();
        if self.dtype.is_sub_byte() {
            let storage_bits = if self.padded { 8 } else { bits as i64 };
            // SAFETY: `index` is in bounds, so the element's bits are inside the validated span.
            return unsafe { pack::read_bits(self.data, offset * storage_bits, bits) }.into();
        }
        // SAFETY: `index` is in bounds, so the element's bytes are inside the validated span.
        let bytes = unsafe {
            slice::from_raw_parts(self.data.offset(offset as isize * (bits / 8) as isize), bits / 8)
        };
        let width = self.dtype.get_component_bytes();
        let mut element = 0;
        for (component_index, component) in bytes.chunks(width).enumerate() {
            element |=
                NativeEndian::read_uint128(component, width) << (component_index * width * 8);
        }
        element
    }
}

/// Returns the layout for `strides` in bytes, and whether each stride of an axis longer than 1 is a
/// multiple of the element size.
fn convert_byte_strides(shape: &[i64], strides: &[i64], bits: usize) -> Result<(Layout, bool)> {
    if !bits.is_multiple_of(8) {
        bail!(
            Shape,
            "byte strides require elements of whole bytes, got packed {bits}-bit elements"
        );
    }
    let width = bits as i64 / 8;
    let element_strides: Dims = strides.iter().map(|stride| stride / width).collect();
    let has_aligned_strides =
        shape.iter().zip(strides).all(|(&dim, stride)| dim <= 1 || stride % width == 0);
    Ok((Layout::new(shape, Some(&element_strides), bits)?, has_aligned_strides))
}

/// Returns the address of the first element, after checking that no element's address overflows.
#[inline]
fn get_first_element(parts: &RawParts<'_>, layout: &Layout) -> Result<*mut u8> {
    // The first page is never mapped, but a view of a freed PyTorch tensor can point into it.
    if parts.data.is_null() || (parts.data.addr() < 4096 && parts.device.is_host()) {
        bail!(
            InvalidArgument,
            "tensor of shape {:?} has no memory: expected a mapped address, got data pointer {:p}",
            parts.shape,
            parts.data
        );
    }
    let bits = parts.get_storage_bits();
    let span = match parts.strides {
        Strides::Bytes(strides) => layout::get_byte_span(parts.shape, strides, 8, bits)?,
        _ if layout.contiguous => 0..layout.size.nbytes as isize,
        _ => layout::get_byte_span(parts.shape, layout.strides(), bits, bits)?,
    };
    if let Ok(offset) = usize::try_from(parts.byte_offset)
        && let Some(first) = parts.data.addr().checked_add(offset)
        && first.checked_add_signed(span.start).is_some_and(|lowest| lowest > 0)
        && first.checked_add_signed(span.end).is_some()
    {
        return Ok(parts.data.with_addr(first));
    }
    bail!(
        Shape,
        "strides {:?} with byte offset {} overflow the address space",
        layout.strides(),
        parts.byte_offset
    )
}
