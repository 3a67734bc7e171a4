//! Views that borrow their elements, unlike a reference-counted [`Tensor`](crate::Tensor).
#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::{
    descriptor::Descriptor,
    element,
    layout::{check_element_count, check_nbytes},
};
use crate::{CopyPolicy, DType, Element, RawParts, Result};

/// An immutable borrow of a tensor's elements. A view can be a session input, and can be copied.
///
/// A view cannot outlive the memory that it borrows:
///
/// ```compile_fail,E0505
/// let elements = vec![1.0f32];
/// let view = dlferry::TensorView::from_slice(&elements, &[1]).unwrap();
/// drop(elements);
/// view.as_bytes();
/// ```
///
/// A view cannot be exported as a managed DLPack tensor, whose lifetime the consumer controls:
///
/// ```compile_fail,E0599
/// let view = dlferry::TensorView::from_slice(&[1.0f32], &[1]).unwrap();
/// view.into_dlpack(dlferry::CopyPolicy::Never);
/// ```
#[derive(Clone)]
pub struct TensorView<'a> {
    descriptor: Descriptor,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> TensorView<'a> {
    /// Borrows `elements` as a tensor of `shape`.
    ///
    /// # Errors
    /// `Length` if the number of elements does not match `shape`, and `Shape` or `Limit` if `shape`
    /// is invalid.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[i64]) -> Result<Self> {
        check_element_count(elements.len(), shape)?;
        Self::from_bytes(bytemuck::cast_slice(elements), T::DTYPE, shape)
    }

    /// Borrows contiguous, packed elements of any dtype, in host byte order.
    ///
    /// # Errors
    /// `Length` if the length of `bytes` does not match `dtype` and `shape`, `Shape` or `Limit` if
    /// `shape` is invalid, and `CopyRequired` if `bytes` is misaligned.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: &[i64]) -> Result<Self> {
        check_nbytes(bytes.len(), dtype, shape)?;
        // SAFETY: the length matches, and `bytes` stays borrowed during `'a`.
        unsafe { Self::from_raw_parts(RawParts::new(bytes.as_ptr().cast(), dtype, shape)) }
    }

    /// Borrows foreign memory.
    ///
    /// # Errors
    /// `Shape` or `Limit` if the shape or strides are invalid, `InvalidArgument` if the data
    /// pointer is null, and `CopyRequired` if the elements are misaligned or not in host byte
    /// order.
    ///
    /// # Safety
    /// Every element that `parts` describes must be initialized, valid and unchanged during `'a`.
    #[inline]
    pub unsafe fn from_raw_parts(parts: RawParts<'_>) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        let (descriptor, copy_reason) = unsafe { Descriptor::from_parts(&parts)? };
        CopyPolicy::Never.must_copy(copy_reason)?;
        Ok(Self { descriptor, borrow: PhantomData })
    }

    /// # Safety
    /// The elements must stay valid and unchanged during `'a`.
    #[inline]
    pub(crate) unsafe fn new(descriptor: Descriptor) -> Self {
        Self { descriptor, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }
}

/// A mutable borrow of contiguous elements, such as an output buffer for a session.
///
/// ```compile_fail,E0502
/// let mut tensor = dlferry::Tensor::from_vec(vec![1u8], &[1]).unwrap();
/// let mut view = tensor.view_mut(dlferry::CopyPolicy::Never).unwrap();
/// let clone = tensor.clone();
/// view.as_bytes_mut();
/// ```
pub struct TensorViewMut<'a> {
    descriptor: Descriptor,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> TensorViewMut<'a> {
    /// Mutably borrows `elements` as a tensor of `shape`. `T` cannot be `bool`, since any byte
    /// could be written through the view: use [`from_bytes`](Self::from_bytes) instead.
    ///
    /// # Errors
    /// The errors of [`TensorView::from_slice`].
    pub fn from_slice<T: Element + bytemuck::Pod>(
        elements: &'a mut [T],
        shape: &[i64],
    ) -> Result<Self> {
        check_element_count(elements.len(), shape)?;
        Self::from_bytes(bytemuck::cast_slice_mut(elements), T::DTYPE, shape)
    }

    /// Mutably borrows contiguous, packed elements of any dtype.
    ///
    /// # Errors
    /// The errors of [`TensorView::from_bytes`].
    pub fn from_bytes(bytes: &'a mut [u8], dtype: DType, shape: &[i64]) -> Result<Self> {
        check_nbytes(bytes.len(), dtype, shape)?;
        // SAFETY: the length matches, and `bytes` stays mutably borrowed during `'a`.
        unsafe { Self::from_raw_parts(RawParts::new(bytes.as_mut_ptr().cast(), dtype, shape)) }
    }

    /// Mutably borrows foreign memory.
    ///
    /// # Errors
    /// `CopyRequired` if the elements are strided, and the errors of
    /// [`TensorView::from_raw_parts`].
    ///
    /// # Safety
    /// Every element that `parts` describes must be initialized, valid and writable during `'a`,
    /// and nothing else may access it.
    pub unsafe fn from_raw_parts(parts: RawParts<'_>) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        let TensorView { descriptor, .. } = unsafe { TensorView::from_raw_parts(parts)? };
        descriptor.check_contiguous()?;
        Ok(Self { descriptor, borrow: PhantomData })
    }

    /// # Safety
    /// The elements must stay valid and writable during `'a`, and nothing else may access them.
    pub(crate) unsafe fn new(descriptor: Descriptor) -> Self {
        Self { descriptor, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Returns the bytes for writing.
    ///
    /// # Errors
    /// `Device` if the memory is not on the host.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the view has exclusive access, and the slice borrows it mutably.
        unsafe { self.descriptor.as_bytes_mut() }
    }

    /// Returns the elements for writing.
    ///
    /// # Errors
    /// `DType` if the dtype is not `T::DTYPE`, `Device` if the memory is not on the host, and
    /// `OutOfRange` if a bool is neither 0 nor 1.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        element::check_dtype::<T>(self.dtype())?;
        element::cast_slice_mut(self.as_bytes_mut()?)
    }
}
