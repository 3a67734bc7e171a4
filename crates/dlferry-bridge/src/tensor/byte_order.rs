//! Byte orders, and conversion between them.

use crate::{DType, Result, bail, kernels::swap};

/// The order of the bytes in a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ByteOrder {
    /// Least significant byte first, as in ONNX and safetensors files.
    Little,
    /// Most significant byte first.
    Big,
}

impl ByteOrder {
    /// The native byte order, which every [`Tensor`](crate::Tensor) uses.
    pub const HOST: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Converts the `dtype` elements in `data` from this order to `target`, in place. The real and
    /// imaginary parts of a complex number are swapped separately.
    ///
    /// # Errors
    /// `Length` if the length of `data` is not a multiple of the element size.
    ///
    /// # Examples
    /// ```
    /// use dlferry::{ByteOrder, DType};
    ///
    /// let mut data = [1, 2, 3, 4];
    /// ByteOrder::Big.convert(ByteOrder::Little, DType::INT16, &mut data)?;
    /// assert_eq!(data, [2, 1, 4, 3]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn convert(self, target: Self, dtype: DType, data: &mut [u8]) -> Result<()> {
        if !dtype.is_sub_byte() && !data.len().is_multiple_of(dtype.bits() / 8) {
            bail!(
                Length,
                "`data` must contain a whole number of {dtype} elements, got {} bytes",
                data.len()
            );
        }
        if self != target {
            swap::swap_bytes_in_place(data, dtype.get_component_bytes());
        }
        Ok(())
    }

    /// Returns `true` if `dtype` elements in this order must be swapped for the host.
    pub(crate) fn is_foreign_for(self, dtype: DType) -> bool {
        self != Self::HOST && dtype.get_component_bytes() > 1
    }
}
