//! Accessors that `Tensor`, `TensorView` and `TensorViewMut` have in common.

use std::{ffi::c_void, fmt};

use super::{
    cast::{self, Overflow},
    element, scalar,
};
use crate::{DType, Device, Element, Result, Scalar, Tensor, TensorView, TensorViewMut};

macro_rules! impl_accessors {
    ($name:literal, $tensor_type:ty, $get_device_owner:expr) => {
        impl $tensor_type {
            /// Returns the element type.
            #[inline]
            pub fn dtype(&self) -> DType {
                self.descriptor().dtype
            }

            /// Returns the device that the memory is on.
            #[inline]
            pub fn device(&self) -> Device {
                self.descriptor().device
            }

            /// Returns the length of each axis. No length is negative.
            #[inline]
            pub fn shape(&self) -> &[i64] {
                self.descriptor().layout.shape()
            }

            /// Returns the stride of each axis, in elements.
            #[inline]
            pub fn strides(&self) -> &[i64] {
                self.descriptor().layout.strides()
            }

            /// Returns the number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.descriptor().layout.size.len
            }

            /// Returns `true` if there are no elements.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Returns the size of the elements in bytes, excluding gaps between strided elements.
            #[inline]
            pub fn nbytes(&self) -> usize {
                self.descriptor().layout.size.nbytes
            }

            /// Returns `true` if the elements are adjacent and in row-major order.
            #[inline]
            pub fn is_contiguous(&self) -> bool {
                self.descriptor().layout.contiguous
            }

            /// Returns `true` if each sub-byte element occupies a whole byte instead of being
            /// packed.
            #[inline]
            pub fn is_padded(&self) -> bool {
                self.descriptor().padded
            }

            /// Returns the address of the first element, or null if the tensor is empty. On a
            /// device that uses buffer handles instead of addresses, such as OpenCL, returns the
            /// handle.
            #[inline]
            pub fn data_ptr(&self) -> *const c_void {
                self.descriptor().data.cast()
            }

            /// Returns the first element's offset in a handle's buffer, or 0 for an address.
            #[doc(hidden)]
            #[inline]
            pub fn byte_offset(&self) -> u64 {
                self.descriptor().byte_offset
            }

            /// Returns the elements' bytes: in host byte order, and packed unless
            /// [`is_padded`](Self::is_padded).
            ///
            /// # Errors
            /// `Device` if the memory is not on the host, and `CopyRequired` if it is strided.
            #[inline]
            pub fn as_bytes(&self) -> Result<&[u8]> {
                self.descriptor().as_bytes()
            }

            /// Returns the elements as a slice. Each call validates the bytes of a bool tensor.
            ///
            /// # Errors
            /// `DType` if the dtype is not `T::DTYPE`, `OutOfRange` if a bool is neither 0 nor 1,
            /// and the errors of [`as_bytes`](Self::as_bytes).
            pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
                element::check_dtype::<T>(self.dtype())?;
                element::cast_slice(self.as_bytes()?)
            }

            /// Iterates over the values in row-major order, for any layout. This is intended for
            /// printing and comparing, and is much slower than a slice.
            ///
            /// # Errors
            /// `Device` if the memory is not on the host, and `DType` if the dtype is opaque, a
            /// vector or has components wider than 64 bits.
            pub fn scalars(&self) -> Result<impl ExactSizeIterator<Item = Scalar> + '_> {
                scalar::iterate_scalars(self.descriptor())
            }

            /// Returns a contiguous, packed copy in new memory. Host memory is copied to the CPU,
            /// and CUDA memory within its device.
            ///
            /// # Errors
            /// `Device` for any other device or a failed CUDA call, and `OutOfMemory`.
            pub fn deep_copy(&self) -> Result<Tensor> {
                Tensor::copy_on_same_device(self.descriptor(), $get_device_owner(self))
            }

            /// Returns the elements converted to `dtype`, with the values of NumPy and ml_dtypes.
            /// The result is contiguous, packed and in new memory, even if the dtype is unchanged.
            ///
            /// Floats round to nearest, with ties to even, and overflow to infinity. A dtype
            /// without infinity overflows to NaN, and one without NaN saturates. Integers wrap, and
            /// floats become integers by truncation. A complex number loses its imaginary part.
            ///
            /// # Errors
            /// `DType` if a dtype is opaque, a vector or has components wider than 64 bits,
            /// `Device` if the memory is not on the host, and `OutOfMemory`.
            pub fn astype(&self, dtype: DType) -> Result<Tensor> {
                cast::cast_tensor(self.descriptor(), dtype, Overflow::Allow)
            }

            /// Like [`astype`](Self::astype), but rejects an element outside the range of `dtype`:
            /// a finite value that would overflow, saturate or wrap, or an infinity or NaN that
            /// `dtype` lacks. Rounding and underflow are not errors.
            ///
            /// # Errors
            /// `OutOfRange`, with the row-major index and the value of the first such element, and
            /// the errors of [`astype`](Self::astype).
            pub fn astype_checked(&self, dtype: DType) -> Result<Tensor> {
                cast::cast_tensor(self.descriptor(), dtype, Overflow::Reject)
            }
        }

        impl fmt::Debug for $tensor_type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct($name)
                    .field("dtype", &self.dtype())
                    .field("shape", &self.shape())
                    .field("strides", &self.strides())
                    .field("device", &self.device())
                    .finish_non_exhaustive()
            }
        }
    };
}

impl_accessors!("Tensor", Tensor, Tensor::device_owner);
impl_accessors!("TensorView", TensorView<'_>, |_| None);
impl_accessors!("TensorViewMut", TensorViewMut<'_>, |_| None);
