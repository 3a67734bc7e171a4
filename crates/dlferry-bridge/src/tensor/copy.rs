//! Copies host elements to contiguous memory, selecting the kernels that their layout requires.
//!
//! A single copy may gather strided elements, swap their bytes, and pack or unpack them.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, slice};

use super::{
    descriptor::Descriptor,
    layout::{Dims, Size},
    raw_parts::Strides,
};
use crate::{
    ByteOrder, RawParts, Result,
    kernels::{self, gather, pack, swap},
    memory::allocation::Allocation,
};

/// The storage of sub-byte elements in a copy. It has no effect on wider dtypes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packing {
    /// The elements form one bit stream.
    Packed,
    /// Each element occupies one byte.
    Padded,
}

/// The swap width that leaves the byte order unchanged.
const NO_SWAP: usize = 1;

/// Copies the elements of `parts` to a new contiguous allocation with the given `order` and
/// `packing`. Unused trailing bits are zero.
///
/// # Safety
/// The elements of `parts` must be readable.
pub(super) unsafe fn copy_to_allocation(
    parts: &RawParts<'_>,
    order: ByteOrder,
    packing: Packing,
) -> Result<Allocation> {
    parts.device.check_host()?;
    // SAFETY: the elements are readable, and the descriptor is used only to copy them.
    let (source, _) = unsafe { Descriptor::from_parts(parts)? };
    let bits = parts.padded(packing == Packing::Padded).get_storage_bits();
    let mut allocation = Allocation::new_uninit(Size::from_shape(parts.shape, bits)?.nbytes)?;
    if source.layout.size.len > 0 {
        let swap_width =
            if parts.order == order { NO_SWAP } else { parts.dtype.get_component_bytes() };
        // SAFETY: the elements are readable, and `allocation` has the size of their copy.
        unsafe {
            source.write_elements(allocation.as_uninit(), parts.strides, swap_width, packing)?
        };
    }
    Ok(allocation)
}

impl Descriptor {
    /// Fills `target` with the elements, contiguous and packed. Panics if the tensor is empty,
    /// padded or not on the host.
    pub fn copy_elements(&self, target: &mut [MaybeUninit<u8>]) {
        assert!(self.device.is_host() && self.layout.size.len > 0 && !self.padded);
        assert_eq!(target.len(), self.layout.size.nbytes);
        // SAFETY: the descriptor is validated, and its tensor or view keeps the memory alive.
        unsafe { self.write_elements(target, Strides::RowMajor, NO_SWAP, Packing::Packed) }
            .expect("only a change of packing allocates");
    }

    /// Fills `target` with the elements, reversing each group of `swap_width` bytes.
    ///
    /// Byte strides in `source_strides` override the layout's strides, which cannot represent a
    /// fraction of an element.
    ///
    /// # Safety
    /// The tensor must be non-empty, and its elements readable on the host at those strides.
    unsafe fn write_elements(
        &self,
        target: &mut [MaybeUninit<u8>],
        source_strides: Strides<'_>,
        swap_width: usize,
        packing: Packing,
    ) -> Result<()> {
        if self.dtype.is_sub_byte() && !self.padded {
            return self.write_packed_elements(target, packing);
        }
        let bits = self.dtype.bits();
        let len = self.layout.size.len;
        let width = bits.div_ceil(8);
        let byte_strides: Dims = match source_strides {
            Strides::Bytes(strides) => strides.into(),
            _ => self.layout.get_byte_strides(width),
        };
        let plan = gather::Plan::new(self.layout.shape(), &byte_strides, width);
        let must_pack = self.padded && packing == Packing::Packed;
        if plan.is_contiguous() {
            // SAFETY: the elements are one contiguous range of readable bytes.
            let source = unsafe { slice::from_raw_parts(self.data, len * width) };
            if must_pack {
                pack::pack_elements(source, target, bits);
            } else if swap_width != NO_SWAP {
                swap::copy_swapped_bytes(source, target, swap_width);
            } else {
                kernels::copy_bytes(source, target);
            }
        } else if must_pack {
            let mut staging = Allocation::new_uninit(len)?;
            // SAFETY: `plan` reads only the validated span, and `staging` has `len` bytes.
            let gathered = unsafe { plan.gather_elements(self.data, staging.as_uninit()) };
            pack::pack_elements(gathered, target, bits);
        } else {
            // SAFETY: `plan` reads only the validated span.
            let gathered = unsafe { plan.gather_elements(self.data, target) };
            swap::swap_bytes_in_place(gathered, swap_width);
        }
        Ok(())
    }

    /// Fills `target` from packed sub-byte elements. Strided ones are read one at a time, since
    /// they are not byte-addressable.
    fn write_packed_elements(
        &self,
        target: &mut [MaybeUninit<u8>],
        packing: Packing,
    ) -> Result<()> {
        let bits = self.dtype.bits();
        let len = self.layout.size.len;
        if self.layout.contiguous {
            match packing {
                Packing::Padded => pack::unpack_elements(self.as_bytes()?, target, bits),
                Packing::Packed => pack::copy_packed_bits(self.as_bytes()?, target, len * bits),
            }
        } else {
            let elements = (0..len).map(|index| self.read_element_bits(index) as u8);
            let target_bits = if packing == Packing::Padded { 8 } else { bits };
            pack::write_bits(elements, target, target_bits);
        }
        Ok(())
    }
}
