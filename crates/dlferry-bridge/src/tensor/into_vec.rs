//! Conversion of a tensor to a `Vec`.
#![allow(unsafe_code)]

use std::{any::Any, mem, slice};

use super::{element, storage::Owner};
use crate::{CopyPolicy, CopyReason, Element, Result, Tensor, memory::allocation::allocate_vec};

/// Conversion to a `Vec`.
impl Tensor {
    /// Converts the tensor to a `Vec` of its elements in row-major order.
    ///
    /// A `Vec` can only take ownership of memory that a `Vec` allocated. A copy is therefore
    /// avoided only if the tensor comes from [`from_vec`](Self::from_vec) or `from_ndarray`, has no
    /// clone, and is contiguous from the start of that memory. [`as_slice`](Self::as_slice) never
    /// copies.
    ///
    /// # Errors
    /// `DType` if the dtype is not `T::DTYPE`, `Device` if the memory is not on the host,
    /// `OutOfRange` if a bool is neither 0 nor 1, `CopyRequired` if `copy` forbids a necessary
    /// copy, and `OutOfMemory`.
    ///
    /// # Examples
    /// ```
    /// use dlferry::{CopyPolicy, Tensor};
    ///
    /// let elements = vec![1.0f32, 2.0, 3.0, 4.0];
    /// let address = elements.as_ptr();
    /// let matrix = Tensor::from_vec(elements, &[2, 2])?;
    /// assert_eq!(matrix.into_vec::<f32>(CopyPolicy::Never)?.as_ptr(), address);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn into_vec<T: Element>(mut self, copy: CopyPolicy) -> Result<Vec<T>> {
        element::check_dtype::<T>(self.dtype())?;
        self.device().check_host()?;
        if !self.is_contiguous() {
            copy.must_copy(Some(CopyReason::Strided))?;
            return self.copy_to_vec();
        }
        let data = self.as_slice::<T>()?.as_ptr();
        let len = self.len();
        if copy != CopyPolicy::Always
            && let Some(Owner::Boxed(owner)) = self.shared.get_exclusive_owner()
            && let Some(mut elements) = take_vec(owner, data)
        {
            elements.truncate(len);
            return Ok(elements);
        }
        copy.must_copy((len > 0).then_some(CopyReason::Shared)).map_err(|error| {
            error.context("the tensor does not start at the beginning of a uniquely owned `Vec`")
        })?;
        self.copy_to_vec()
    }

    /// Copies the elements to a new `Vec`. Panics unless they are host values of type `T`.
    fn copy_to_vec<T: Element>(&self) -> Result<Vec<T>> {
        assert!(self.dtype() == T::DTYPE);
        let mut elements = allocate_vec::<T>(self.len())?;
        if self.is_empty() {
            return Ok(elements);
        }
        let start = elements.as_mut_ptr();
        // SAFETY: the capacity is `nbytes` bytes, all of which are written. `set_len` runs only
        // after the cast has validated them, which can fail for a bool tensor.
        unsafe {
            self.descriptor().copy_elements(slice::from_raw_parts_mut(start.cast(), self.nbytes()));
            element::cast_slice::<T>(slice::from_raw_parts(start.cast(), self.nbytes()))?;
            elements.set_len(self.len());
        }
        Ok(elements)
    }
}

/// Moves the `Vec` out of `owner`, if its elements start at `data`.
fn take_vec<T: Element>(owner: &mut Box<dyn Any + Send + Sync>, data: *const T) -> Option<Vec<T>> {
    #[cfg(feature = "ndarray")]
    super::ndarray_interop::unwrap_array::<T>(owner);
    let elements = owner.downcast_mut::<Vec<T>>()?;
    if elements.as_ptr() != data {
        return None;
    }
    Some(mem::take(elements))
}
