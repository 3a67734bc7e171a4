//! [`Tensor`]: construction, layout changes and mutable access.
//!
//! A method that may copy first determines the [`CopyReason`] that prevents sharing, if any. The
//! caller's [`CopyPolicy`] then decides whether to share, copy or fail.
//!
//! The other methods are in `accessors`, `indexing`, `into_vec`, `ndarray_interop`, `dlpack` and
//! `device::transfer`.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use super::{
    copy::{Packing, copy_to_allocation},
    descriptor::Descriptor,
    element,
    layout::{Dims, Size, check_element_count, check_nbytes},
    raw_parts::Strides,
    storage::{Owner, TensorInner},
};
use crate::{
    Access, ByteOrder, CopyPolicy, CopyReason, DType, Element, RawParts, Result, TensorView,
    TensorViewMut, bail, memory::allocation::Allocation,
};

/// An n-dimensional array: a dtype, a device, a validated layout and a reference-counted buffer.
///
/// Clones share the buffer. Host elements are aligned and in host byte order. Memory on another
/// device is never dereferenced.
///
/// ```
/// use dlferry::{CopyPolicy, Tensor};
///
/// let matrix = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[2, 3])?;
/// let transposed = matrix.permute(&[1, 0])?;
/// assert_eq!(transposed.data_ptr(), matrix.data_ptr());
/// assert!(transposed.contiguous(CopyPolicy::Never).is_err());
/// assert_eq!(transposed.contiguous(CopyPolicy::IfNeeded)?.as_slice::<i32>()?, [1, 4, 2, 5, 3, 6]);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) shared: Arc<TensorInner>,
}

/// Constructors.
impl Tensor {
    /// Takes ownership of `elements`, without a copy.
    ///
    /// # Errors
    /// `Length` if the number of elements does not match `shape`, `Shape` if `shape` has a negative
    /// dimension or overflows, and `Limit` if its rank exceeds 64.
    pub fn from_vec<T: Element>(mut elements: Vec<T>, shape: &[i64]) -> Result<Self> {
        check_element_count(elements.len(), shape)?;
        let parts = RawParts::new(elements.as_mut_ptr().cast(), T::DTYPE, shape);
        let owner = Owner::Boxed(Box::new(elements));
        // SAFETY: the length matches `shape`, and moving the `Vec` does not move its elements.
        unsafe { Self::from_owner(&parts, Access::Exclusive, owner, CopyPolicy::IfNeeded) }
    }

    /// Copies `elements` into a new tensor. [`TensorView::from_slice`] borrows them instead.
    ///
    /// # Errors
    /// `OutOfMemory`, and the errors of [`from_vec`](Self::from_vec).
    pub fn from_slice<T: Element>(elements: &[T], shape: &[i64]) -> Result<Self> {
        TensorView::from_slice(elements, shape)?.deep_copy()
    }

    /// Creates a tensor from contiguous, packed `bytes` in `order`. The tensor shares them,
    /// read-only, if they are aligned and in host byte order.
    ///
    /// # Errors
    /// `Length` if the length of `bytes` does not match `dtype` and `shape`, `Shape` or `Limit` if
    /// `shape` is invalid, `CopyRequired` if `copy` forbids a necessary copy, and `OutOfMemory`.
    pub fn from_bytes(
        bytes: impl AsRef<[u8]> + Send + 'static,
        dtype: DType,
        shape: &[i64],
        order: ByteOrder,
        copy: CopyPolicy,
    ) -> Result<Self> {
        // `bytes` may be an inline array, whose address changes on a move, so move it to the heap
        // before taking its address.
        let owner = Vec::from([bytes]);
        let data = owner[0].as_ref();
        check_nbytes(data.len(), dtype, shape)?;
        let parts = RawParts::new(data.as_ptr().cast(), dtype, shape).byte_order(order);
        // SAFETY: the length matches, and no other code can access `owner` to modify it.
        unsafe { Self::from_raw_parts(parts, Access::ReadOnly, owner, copy) }
    }

    /// Creates a CPU tensor whose bits are all zero.
    ///
    /// # Errors
    /// `Shape` or `Limit` if `shape` is invalid, and `OutOfMemory`.
    pub fn zeros(dtype: DType, shape: &[i64]) -> Result<Self> {
        let allocation = Allocation::new_zeroed(Size::from_shape(shape, dtype.bits())?.nbytes)?;
        // SAFETY: `allocation` is aligned, zeroed, and has the size of `shape`.
        unsafe { Self::from_allocation(allocation, 0, RawParts::new(ptr::null(), dtype, shape)) }
    }

    /// Like [`zeros`](Self::zeros), but faster for many tensors that are filled immediately.
    #[doc(hidden)]
    pub fn zeros_in_arena(dtype: DType, shape: &[i64]) -> Result<Self> {
        let nbytes = Size::from_shape(shape, dtype.bits())?.nbytes;
        let allocation = Allocation::new_zeroed_in_arena(nbytes)?;
        // SAFETY: `allocation` is aligned, zeroed, and has the size of `shape`.
        unsafe { Self::from_allocation(allocation, 0, RawParts::new(ptr::null(), dtype, shape)) }
    }

    /// Creates a tensor from foreign memory that `owner` keeps alive. `owner` is dropped exactly
    /// once: with the last clone, or before this function returns if it fails or copies.
    ///
    /// # Errors
    /// `Shape` or `Limit` if the shape or strides are invalid, `InvalidArgument` if the data
    /// pointer is null, and `CopyRequired` if `copy` forbids a necessary copy. A copy can also fail
    /// with `Device` or `OutOfMemory`.
    ///
    /// # Safety
    /// Every element that `parts` describes must be initialized, and stay valid until `owner` is
    /// dropped, which may happen on any thread. `access` must describe the memory correctly.
    pub unsafe fn from_raw_parts(
        parts: RawParts<'_>,
        access: Access,
        owner: impl Send + 'static,
        copy: CopyPolicy,
    ) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { Self::from_owner(&parts, access, Owner::from_foreign(owner), copy) }
    }

    /// Shares the memory that `owner` keeps alive, or copies it if `copy` and `parts` require that.
    ///
    /// # Safety
    /// As for [`Self::from_raw_parts`].
    #[inline]
    pub(crate) unsafe fn from_owner(
        parts: &RawParts<'_>,
        access: Access,
        owner: Owner,
        copy: CopyPolicy,
    ) -> Result<Self> {
        // SAFETY: `owner` keeps the memory alive, during the copy or as part of the tensor. A
        // descriptor with a copy reason never becomes a tensor.
        unsafe {
            let (descriptor, copy_reason) = Descriptor::from_parts(parts)?;
            if copy.must_copy(copy_reason)? {
                return Self::copy_from_parts(parts, ByteOrder::HOST, Packing::Packed);
            }
            Ok(Self::new_unchecked(descriptor, access, owner))
        }
    }

    /// Returns a contiguous CPU copy of `source`.
    pub(crate) fn copy_from_descriptor(source: &Descriptor, packing: Packing) -> Result<Self> {
        // SAFETY: `source` is validated, and its tensor or view keeps the memory alive.
        unsafe { Self::copy_from_parts(&source.to_raw_parts(), ByteOrder::HOST, packing) }
    }

    /// # Safety
    /// The elements of `parts` must be readable. Unless `order` is `HOST`, the result may be used
    /// only as bytes.
    unsafe fn copy_from_parts(
        parts: &RawParts<'_>,
        order: ByteOrder,
        packing: Packing,
    ) -> Result<Self> {
        let target =
            RawParts::new(ptr::null(), parts.dtype, parts.shape).padded(packing == Packing::Padded);
        // SAFETY: the elements are readable, and their copy has the layout of `target`.
        unsafe { Self::from_allocation(copy_to_allocation(parts, order, packing)?, 0, target) }
    }

    /// Creates a tensor with the layout of `parts`, starting `offset` bytes into `allocation`.
    ///
    /// # Safety
    /// Those elements must be aligned, initialized and inside `allocation`.
    pub(crate) unsafe fn from_allocation(
        allocation: Allocation,
        offset: isize,
        parts: RawParts<'_>,
    ) -> Result<Self> {
        let parts = RawParts { data: allocation.as_ptr().wrapping_offset(offset), ..parts };
        // SAFETY: the tensor is the sole owner of `allocation`, which contains the elements.
        unsafe {
            let (descriptor, _) = Descriptor::from_parts(&parts)?;
            Ok(Self::new_unchecked(descriptor, Access::Exclusive, Owner::Allocation(allocation)))
        }
    }

    /// # Safety
    /// `descriptor` must have been validated without a copy reason, `owner` must keep its elements
    /// alive, and `access` must describe them correctly.
    #[inline]
    pub(crate) unsafe fn new_unchecked(
        descriptor: Descriptor,
        access: Access,
        owner: Owner,
    ) -> Self {
        Self { shared: Arc::new(TensorInner { descriptor, access, owner }) }
    }

    #[inline]
    pub(crate) fn descriptor(&self) -> &Descriptor {
        &self.shared.descriptor
    }
}

/// Methods that change the shape, strides or packing.
impl Tensor {
    /// Returns the elements contiguous, and packed if they are sub-byte, as ONNX and ONNX Runtime
    /// require.
    ///
    /// # Errors
    /// `CopyRequired` if `copy` forbids a necessary copy, and the errors of
    /// [`deep_copy`](Self::deep_copy).
    #[inline]
    pub fn contiguous(&self, copy: CopyPolicy) -> Result<Self> {
        if copy.must_copy(self.descriptor().get_contiguous_copy_reason())? {
            return self.deep_copy();
        }
        if self.is_padded() {
            // SAFETY: a padded tensor that needs no copy has no elements.
            return unsafe { self.create_view(self.descriptor().to_raw_parts().padded(false)) };
        }
        Ok(self.clone())
    }

    /// Returns sub-byte elements padded to one byte each, in the low bits, as ml_dtypes stores
    /// them. [`contiguous`](Self::contiguous) packs them again.
    ///
    /// # Errors
    /// `CopyRequired` if `copy` forbids a necessary copy. A copy fails with `Device` if the memory
    /// is not on the host, or with `OutOfMemory`.
    pub fn unpack(&self, copy: CopyPolicy) -> Result<Self> {
        let is_packed = self.dtype().is_sub_byte() && !self.is_padded();
        let must_unpack = is_packed && !self.is_empty();
        if copy.must_copy(must_unpack.then_some(CopyReason::Packing))? {
            return Self::copy_from_descriptor(self.descriptor(), Packing::Padded);
        }
        if is_packed {
            // SAFETY: a packed tensor that needs no copy has no elements.
            unsafe { self.create_view(self.descriptor().to_raw_parts().padded(true)) }
        } else {
            Ok(self.clone())
        }
    }

    /// Returns the same elements, in row-major order, with a new `shape`. A strided tensor requires
    /// a copy.
    ///
    /// # Errors
    /// `Length` if `shape` has another element count, `Shape` or `Limit` if it is invalid,
    /// `CopyRequired` if `copy` forbids a necessary copy, and the errors of
    /// [`deep_copy`](Self::deep_copy).
    pub fn reshape(&self, shape: &[i64], copy: CopyPolicy) -> Result<Self> {
        check_element_count(self.len(), shape)?;
        if copy.must_copy((!self.is_contiguous()).then_some(CopyReason::Strided))? {
            return self.deep_copy()?.reshape(shape, CopyPolicy::Never);
        }
        let parts =
            RawParts { shape, strides: Strides::RowMajor, ..self.descriptor().to_raw_parts() };
        // SAFETY: the elements are contiguous, and `shape` has the same element count.
        unsafe { self.create_view(parts) }
    }

    /// Returns a view of the same memory with its axes in the order `axes`.
    ///
    /// # Errors
    /// `Shape` if `axes` is not a permutation of `0..rank`.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape().len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            bail!(Shape, "`axes` must be a permutation of 0..{rank}, got {axes:?}");
        }
        let permute_values =
            |values: &[i64]| axes.iter().map(|&axis| values[axis]).collect::<Dims>();
        let (shape, strides) = (permute_values(self.shape()), permute_values(self.strides()));
        let parts =
            RawParts { shape: &shape, ..self.descriptor().to_raw_parts() }.strides(&strides);
        // SAFETY: a permutation of the axes addresses the same elements.
        unsafe { self.create_view(parts) }
    }

    /// Returns the contiguous, packed bytes in `order` as a uint8 tensor of rank 1. Unused trailing
    /// bits are zero. This is the inverse of [`from_bytes`](Self::from_bytes).
    ///
    /// # Errors
    /// `Device` if the memory is not on the host, `CopyRequired` if `copy` forbids a necessary
    /// copy, and `OutOfMemory`.
    pub fn to_bytes(&self, order: ByteOrder, copy: CopyPolicy) -> Result<Self> {
        self.device().check_host()?;
        let copy_reason = self.get_bytes_copy_reason(order);
        let source = if copy.must_copy(copy_reason)? {
            // SAFETY: the descriptor is validated and its memory is alive. The copy may violate the
            // byte-order invariant, but is returned only as bytes.
            unsafe {
                Self::copy_from_parts(&self.descriptor().to_raw_parts(), order, Packing::Packed)?
            }
        } else {
            self.clone()
        };
        let shape = [source.nbytes() as i64];
        let parts = RawParts::new(source.data_ptr(), DType::UINT8, &shape).device(source.device());
        // SAFETY: `source` is contiguous, so `parts` covers exactly its bytes.
        unsafe { source.create_view(parts) }
    }

    /// Returns the reason why [`Self::to_bytes`] cannot share this tensor's memory, if any.
    fn get_bytes_copy_reason(&self, order: ByteOrder) -> Option<CopyReason> {
        if let Some(copy_reason) = self.descriptor().get_contiguous_copy_reason() {
            Some(copy_reason)
        } else if order.is_foreign_for(self.dtype()) && !self.is_empty() {
            Some(CopyReason::ByteOrder)
        } else if self.has_trailing_bits_set() {
            Some(CopyReason::Packing)
        } else {
            None
        }
    }

    /// Returns `true` if the last byte of packed elements has an unused trailing bit set.
    fn has_trailing_bits_set(&self) -> bool {
        let used_bits = self.len() % 8 * self.dtype().bits() % 8;
        used_bits > 0 && self.as_bytes().is_ok_and(|bytes| bytes[bytes.len() - 1] >> used_bits != 0)
    }

    /// Returns a tensor that shares this buffer and has the dtype and layout of `parts`.
    ///
    /// # Safety
    /// `parts` must describe aligned elements in host byte order, within this tensor's elements.
    pub(crate) unsafe fn create_view(&self, parts: RawParts<'_>) -> Result<Self> {
        // SAFETY: the elements belong to this tensor, so its base and access apply to them.
        unsafe {
            let (descriptor, _) = Descriptor::from_parts(&parts)?;
            let owner = Owner::Base(self.shared.get_base().clone());
            Ok(Self::new_unchecked(descriptor, self.shared.access, owner))
        }
    }
}

/// Methods that borrow or modify the elements.
impl Tensor {
    /// Returns a borrowed view of the elements.
    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        // SAFETY: the view borrows `self`, which keeps the memory alive.
        unsafe { TensorView::new(self.descriptor().clone()) }
    }

    /// Returns a mutable view. Unless the memory is contiguous and uniquely owned, the tensor is
    /// first replaced by a copy.
    ///
    /// # Errors
    /// `CopyRequired` if `copy` forbids a necessary copy. A copy fails with `Device` if the memory
    /// is not on the host, or with `OutOfMemory`.
    pub fn view_mut(&mut self, copy: CopyPolicy) -> Result<TensorViewMut<'_>> {
        self.make_exclusive(copy)?;
        // SAFETY: `self` is the sole owner of the memory, and the view borrows it mutably.
        Ok(unsafe { TensorViewMut::new(self.descriptor().clone()) })
    }

    /// Returns a mutable view of memory that foreign code also references, for language bindings.
    ///
    /// # Safety
    /// Nothing else may read or write the elements while the view lives.
    #[doc(hidden)]
    pub unsafe fn foreign_view_mut(&self) -> Result<TensorViewMut<'_>> {
        if self.is_readonly() {
            bail!(InvalidArgument, "expected a writable tensor, got a read-only one: {self:?}");
        }
        // WebGPU writes whole words, so a write could extend past the end of a partial view.
        if !self.device().has_addresses()
            && self.len() < self.shared.get_base().descriptor.layout.size.len
        {
            bail!(
                Device,
                "only a whole buffer on {} is writable, got a partial view of {} of {} elements",
                self.device(),
                self.len(),
                self.shared.get_base().descriptor.layout.size.len
            );
        }
        // SAFETY: the memory is writable, and the caller guarantees exclusive access.
        unsafe { TensorViewMut::from_raw_parts(self.descriptor().to_raw_parts()) }
    }

    /// Returns the bytes for writing, without copying. [`view_mut`](Self::view_mut) can copy.
    ///
    /// # Errors
    /// `CopyRequired` unless the memory is contiguous and uniquely owned, and `Device` if it is not
    /// on the host.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.make_exclusive(CopyPolicy::Never)?;
        // SAFETY: `self` is the sole owner of the memory, and the slice borrows it mutably.
        unsafe { self.descriptor().as_bytes_mut() }
    }

    /// Returns the elements for writing, without copying. [`view_mut`](Self::view_mut) can copy.
    ///
    /// # Errors
    /// `DType` if the dtype is not `T::DTYPE`, `OutOfRange` if a bool is neither 0 nor 1, and the
    /// errors of [`as_bytes_mut`](Self::as_bytes_mut).
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        element::check_dtype::<T>(self.dtype())?;
        element::cast_slice_mut(self.as_bytes_mut()?)
    }

    /// Sets every bit to zero. If the memory is shared or strided, this tensor is moved to a new
    /// allocation, so clones and other owners keep their values.
    ///
    /// # Errors
    /// `Device` if the memory is not on the host, and `OutOfMemory`.
    pub fn fill_zero(&mut self) -> Result<()> {
        self.device().check_host()?;
        match self.as_bytes_mut() {
            Ok(bytes) => bytes.fill(0),
            Err(_) => *self = Self::zeros(self.dtype(), self.shape())?,
        }
        Ok(())
    }

    /// Returns `true` if a DLPack export of this tensor would be flagged read-only. That applies to
    /// read-only memory, and to memory with [`Access::Exclusive`] while the tensor has a clone.
    #[inline]
    pub fn is_readonly(&self) -> bool {
        match self.shared.access {
            Access::ReadOnly | Access::Protected => true,
            Access::Writable => false,
            Access::Exclusive => !self.shared.is_unique(),
        }
    }

    /// Makes every later export writable regardless of clones, at the cost of Rust's `&mut` access.
    /// This is intended for a new result that is passed to another language.
    ///
    /// # Errors
    /// `CopyRequired` if the tensor [is read-only](Self::is_readonly) and `copy` forbids a copy,
    /// and the errors of [`deep_copy`](Self::deep_copy).
    #[inline]
    pub fn into_writable(mut self, copy: CopyPolicy) -> Result<Self> {
        if copy.must_copy(self.is_readonly().then_some(CopyReason::Shared))? {
            self = self.deep_copy()?;
        }
        // The base's access can stay `Exclusive`: views inherit their access from this tensor, and
        // no other tensor references the base.
        if self.shared.access == Access::Exclusive
            && let Some(shared) = Arc::get_mut(&mut self.shared)
        {
            shared.access = Access::Writable;
        }
        Ok(self)
    }

    /// Replaces this tensor by a copy, unless its memory is contiguous and uniquely owned.
    fn make_exclusive(&mut self, copy: CopyPolicy) -> Result<()> {
        let copy_reason = if self.shared.get_exclusive_owner().is_none() {
            Some(CopyReason::Shared)
        } else if !self.is_contiguous() {
            Some(CopyReason::Strided)
        } else {
            None
        };
        if copy.must_copy(copy_reason)? {
            let packing = if self.is_padded() { Packing::Padded } else { Packing::Packed };
            *self = Self::copy_from_descriptor(self.descriptor(), packing)?;
        }
        Ok(())
    }
}
