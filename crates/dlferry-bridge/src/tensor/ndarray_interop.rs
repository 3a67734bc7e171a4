//! Conversions to and from the `ndarray` crate's arrays and views.
#![allow(unsafe_code)]

use std::{any::Any, mem};

use ndarray::{
    Array, ArrayD, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Axis, Dimension, IxDyn,
    ShapeBuilder,
};

use super::{descriptor::Descriptor, element, layout::Dims, storage::Owner};
use crate::{
    Access, CopyPolicy, CopyReason, DType, Element, RawParts, Result, Tensor, TensorView,
    TensorViewMut, error, memory::allocation::allocate_vec,
};

/// Converts an array's `shape` and `strides` to the `i64` values that a tensor uses.
fn to_tensor_dims(shape: &[usize], strides: &[isize]) -> (Dims, Dims) {
    (
        shape.iter().map(|&dim| dim as i64).collect(),
        strides.iter().map(|&stride| stride as i64).collect(),
    )
}

fn to_ix_dyn(shape: &[i64]) -> IxDyn {
    IxDyn(&shape.iter().map(|&dim| dim as usize).collect::<Vec<_>>())
}

fn make_shape_error(cause: ndarray::ShapeError) -> crate::Error {
    error!(Shape, "the tensor's shape is not valid for an ndarray array: {cause}")
}

/// Returns an array view of the elements of `descriptor`, without checking their dtype or device.
///
/// # Safety
/// The elements must be host values of type `T` that stay valid and unmodified during `'a`.
unsafe fn make_view_unchecked<'a, T>(descriptor: &Descriptor) -> Result<ArrayViewD<'a, T>> {
    let (shape, strides) = (descriptor.layout.shape(), descriptor.layout.strides());
    if descriptor.layout.size.len == 0 {
        return ArrayView::from_shape(to_ix_dyn(shape), &[]).map_err(make_shape_error);
    }
    // ndarray requires the lowest address and positive strides, so negative axes are inverted
    // later.
    let lowest_offset: i64 =
        shape.iter().zip(strides).map(|(dim, stride)| (dim - 1) * stride.min(&0)).sum();
    let positive_strides = to_ix_dyn(&strides.iter().map(|stride| stride.abs()).collect::<Dims>());
    // SAFETY: the layout is checked, so the lowest element is aligned and in the same buffer.
    let mut view = unsafe {
        ArrayView::from_shape_ptr(
            to_ix_dyn(shape).strides(positive_strides),
            descriptor.data.cast::<T>().offset(lowest_offset as isize),
        )
    };
    for (axis, &stride) in strides.iter().enumerate() {
        if stride < 0 {
            view.invert_axis(Axis(axis));
        }
    }
    Ok(view)
}

/// Returns an array view of the elements of `descriptor`, after checking their dtype and device.
fn make_view<T: Element>(descriptor: &Descriptor) -> Result<ArrayViewD<'_, T>> {
    element::check_dtype::<T>(descriptor.dtype)?;
    descriptor.device.check_host()?;
    // SAFETY: the dtype and device are checked, and the borrow of `descriptor` keeps the memory
    // alive. Every bit pattern is a valid `T` except for bool, whose bytes are checked.
    unsafe {
        if T::DTYPE == DType::BOOL {
            // Every byte is 0 or 1 if and only if the bitwise OR of all bytes is.
            let combined_bits =
                make_view_unchecked::<u8>(descriptor)?.fold(0, |bits, byte| bits | byte);
            element::cast_slice::<bool>(&[combined_bits])?;
        }
        make_view_unchecked(descriptor)
    }
}

/// Replaces `owner` by its underlying `Vec` if it is an array. The elements do not move.
pub(crate) fn unwrap_array<T: Element>(owner: &mut Box<dyn Any + Send + Sync>) {
    if let Some(array) = owner.downcast_mut::<ArrayD<T>>() {
        let array = mem::replace(array, Array::from_vec(Vec::new()).into_dyn());
        *owner = Box::new(array.into_raw_vec_and_offset().0);
    }
}

macro_rules! impl_as_ndarray {
    ($($tensor_type:ty),*) => {$(
        impl $tensor_type {
            /// Returns an ndarray view of the elements, in any layout. Requires the `ndarray`
            /// feature.
            ///
            /// # Errors
            /// `DType` if the dtype is not `T::DTYPE`, `Device` if the memory is not on the host,
            /// and `OutOfRange` if a bool is neither 0 nor 1.
            pub fn as_ndarray<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
                make_view(self.descriptor())
            }
        }
    )*};
}

impl_as_ndarray!(Tensor, TensorView<'_>, TensorViewMut<'_>);

/// Conversions that require the `ndarray` feature.
impl Tensor {
    /// Takes ownership of `array`, in any layout, without a copy.
    ///
    /// # Errors
    /// `Limit` if the rank exceeds 64, and `Shape` if the size in bits overflows.
    ///
    /// # Examples
    /// ```
    /// use dlferry::{CopyPolicy, Tensor};
    ///
    /// let array = ndarray::array![[1.0f32, 2.0], [3.0, 4.0]];
    /// let address = array.as_ptr();
    /// let tensor = Tensor::from_ndarray(array)?;
    /// assert_eq!(tensor.as_ndarray::<f32>()?.sum(), 10.0);
    /// assert_eq!(tensor.into_ndarray::<f32>(CopyPolicy::Never)?.as_ptr(), address);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn from_ndarray<T: Element, D: Dimension>(array: Array<T, D>) -> Result<Self> {
        let mut array = Box::new(array.into_dyn());
        let (shape, strides) = to_tensor_dims(array.shape(), array.strides());
        let parts = RawParts::new(array.as_mut_ptr().cast(), T::DTYPE, &shape).strides(&strides);
        // SAFETY: `array` is the sole owner of the elements, which do not move when it is moved.
        unsafe {
            Self::from_owner(&parts, Access::Exclusive, Owner::Boxed(array), CopyPolicy::Never)
        }
    }

    /// Converts the tensor to an owned array.
    ///
    /// An array must own a `Vec`, so a copy is avoided only if the tensor was created from an array
    /// or a `Vec` and has no clone. [`as_ndarray`](Self::as_ndarray) never copies.
    ///
    /// # Errors
    /// `CopyRequired` if `copy` forbids a necessary copy, `OutOfMemory`, and the errors of
    /// [`as_ndarray`](Self::as_ndarray).
    pub fn into_ndarray<T: Element>(mut self, copy: CopyPolicy) -> Result<ArrayD<T>> {
        let view = make_view::<T>(self.descriptor())?;
        let data = view.as_ptr();
        let shape = view.raw_dim();
        if copy != CopyPolicy::Always {
            // SAFETY: if the elements are taken, the tensor is dropped without being read.
            if let Some(array) = unsafe { self.take_array(data, shape.clone()) } {
                return Ok(array);
            }
        }
        copy.must_copy((!self.is_empty()).then_some(CopyReason::Shared))?;
        let mut elements = allocate_vec(self.len())?;
        match self.as_slice() {
            Ok(contiguous) => elements.extend_from_slice(contiguous),
            Err(_) => elements.extend(self.as_ndarray::<T>()?),
        }
        Array::from_shape_vec(shape, elements).map_err(make_shape_error)
    }

    /// Moves out the array or `Vec` that owns the elements, if it can represent the tensor's
    /// layout.
    ///
    /// # Safety
    /// After this returns an array, the tensor must not be read.
    unsafe fn take_array<T: Element>(&mut self, data: *const T, shape: IxDyn) -> Option<ArrayD<T>> {
        let layout = self.descriptor().layout.clone();
        let Owner::Boxed(owner) = self.shared.get_exclusive_owner()? else { return None };
        let strides = layout.strides();
        if let Some(array) = owner.downcast_mut::<ArrayD<T>>() {
            let mut axes = array.shape().iter().zip(array.strides()).zip(strides);
            let same_strides = axes.all(|((&dim, &array_stride), &tensor_stride)| {
                dim == 1 || array_stride as i64 == tensor_stride
            });
            if array.as_ptr() != data || array.raw_dim() != shape || !same_strides {
                return None;
            }
            return Some(mem::replace(array, Array::from_vec(Vec::new()).into_dyn()));
        }
        let elements = owner.downcast_mut::<Vec<T>>()?;
        // A reshape or permutation preserves the `Vec`'s start address and element count.
        if elements.as_ptr() != data || elements.len() != layout.size.len || elements.is_empty() {
            return None;
        }
        let shape = || shape.clone().strides(to_ix_dyn(strides));
        // Validate the layout with a view first, because `from_shape_vec` drops the `Vec` on
        // failure.
        ArrayViewMut::from_shape(shape(), elements).ok()?;
        Array::from_shape_vec(shape(), mem::take(elements)).ok()
    }

    /// Returns a mutable ndarray view of the elements, without copying.
    ///
    /// # Errors
    /// The errors of [`as_mut_slice`](Self::as_mut_slice).
    pub fn as_ndarray_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        ArrayViewMut::from_shape(to_ix_dyn(self.shape()), self.as_mut_slice()?)
            .map_err(make_shape_error)
    }
}

/// Conversions that require the `ndarray` feature.
impl<'a> TensorView<'a> {
    /// Borrows the elements of `view`, in any layout.
    ///
    /// # Errors
    /// `Limit` if the rank exceeds 64, and `Shape` if the size in bits overflows.
    pub fn from_ndarray<T: Element, D: Dimension>(view: ArrayView<'a, T, D>) -> Result<Self> {
        let (shape, strides) = to_tensor_dims(view.shape(), view.strides());
        // SAFETY: the elements stay borrowed during `'a`.
        unsafe {
            Self::from_raw_parts(
                RawParts::new(view.as_ptr().cast(), T::DTYPE, &shape).strides(&strides),
            )
        }
    }
}

/// Conversions that require the `ndarray` feature.
impl<'a> TensorViewMut<'a> {
    /// Mutably borrows the elements of `view`.
    ///
    /// # Errors
    /// `CopyRequired` if `view` is not in standard layout, and `Limit` if its rank exceeds 64.
    pub fn from_ndarray<T: Element + bytemuck::Pod, D: Dimension>(
        view: ArrayViewMut<'a, T, D>,
    ) -> Result<Self> {
        let (shape, _) = to_tensor_dims(view.shape(), view.strides());
        CopyPolicy::Never.must_copy((!view.is_standard_layout()).then_some(CopyReason::Strided))?;
        Self::from_slice(view.into_slice().unwrap_or_default(), &shape)
    }

    /// Returns a mutable ndarray view of the elements.
    ///
    /// # Errors
    /// The errors of [`as_mut_slice`](Self::as_mut_slice).
    pub fn as_ndarray_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        ArrayViewMut::from_shape(to_ix_dyn(self.shape()), self.as_mut_slice()?)
            .map_err(make_shape_error)
    }
}
