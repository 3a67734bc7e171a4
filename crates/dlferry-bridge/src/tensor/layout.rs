//! Shapes and strides, and the checked arithmetic on them.
//!
//! A tensor's element count and byte span are checked for overflow here, so that the rest of the
//! crate can index without further checks.

use smallvec::SmallVec;

use crate::{DType, Result, bail, error};

/// The maximum rank of a tensor, as in NumPy.
pub const MAX_RANK: usize = 64;

/// An upper bound on any address space. Strides that span more bytes are invalid.
const MAX_SPAN_BYTES: i128 = if usize::BITS < 64 { isize::MAX as i128 } else { 1 << 56 };

pub(crate) type Dims = SmallVec<[i64; 5]>;

/// The element count and byte size of a shape, checked for overflow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    /// The number of elements.
    pub len: usize,
    /// The size of the elements in bytes, when contiguous.
    pub nbytes: usize,
}

impl Size {
    /// Computes the size of `shape` for elements that are `bits` wide.
    #[inline(always)]
    pub fn from_shape(shape: &[i64], bits: usize) -> Result<Self> {
        check_rank(shape.len())?;
        let make_overflow_error =
            || error!(Shape, "the size of shape {shape:?} overflows the address space");
        // Zeros are excluded from the product, so that an empty tensor's strides cannot overflow.
        let mut nonzero_product = 1i64;
        let mut is_empty = false;
        for &dim in shape {
            if dim < 0 {
                bail!(Shape, "shape {shape:?} must have no negative dimension, got {dim}");
            }
            is_empty |= dim == 0;
            nonzero_product =
                nonzero_product.checked_mul(dim.max(1)).ok_or_else(make_overflow_error)?;
        }
        let total_bits =
            nonzero_product.checked_mul(bits as i64).ok_or_else(make_overflow_error)?;
        if is_empty {
            return Ok(Self { len: 0, nbytes: 0 });
        }
        let nbytes =
            isize::try_from((total_bits as u64).div_ceil(8)).map_err(|_| make_overflow_error())?;
        let len = isize::try_from(nonzero_product).map_err(|_| make_overflow_error())?;
        Ok(Self { len: len as usize, nbytes: nbytes as usize })
    }
}

/// A shape and its strides, in elements. The strides of an empty tensor, and of an axis of length
/// 1, are normalized to the row-major values.
#[derive(Clone)]
pub(crate) struct Layout {
    /// The shape, then the strides.
    dims: SmallVec<[i64; 10]>,
    pub size: Size,
    pub contiguous: bool,
}

impl Layout {
    #[inline(always)]
    pub fn new(shape: &[i64], strides: Option<&[i64]>, bits: usize) -> Result<Self> {
        let size = Size::from_shape(shape, bits)?;
        let rank = shape.len();
        if let Some(strides) = strides
            && strides.len() != rank
        {
            bail!(Shape, "expected {rank} strides for shape {shape:?}, got {strides:?}");
        }
        let strides = if size.len > 0 { strides } else { None };
        let mut dims = if rank <= 5 {
            SmallVec::from_buf_and_len([0; 10], 2 * rank)
        } else {
            allocate_heap_dims(rank)
        };
        let (own_shape, own_strides) = dims.split_at_mut(rank);
        let mut row_major_stride = 1;
        let mut contiguous = true;
        for axis in (0..rank).rev() {
            let stride = match strides {
                Some(strides) if shape[axis] > 1 => strides[axis],
                _ => row_major_stride,
            };
            contiguous &= stride == row_major_stride;
            own_shape[axis] = shape[axis];
            own_strides[axis] = stride;
            row_major_stride *= shape[axis].max(1);
        }
        Ok(Self { dims, size, contiguous })
    }

    #[inline]
    pub fn shape(&self) -> &[i64] {
        &self.dims[..self.dims.len() / 2]
    }

    #[inline]
    pub fn strides(&self) -> &[i64] {
        &self.dims[self.dims.len() / 2..]
    }

    /// Returns the strides in bytes, for elements that are `width` bytes wide.
    pub fn get_byte_strides(&self, width: usize) -> Dims {
        self.strides().iter().map(|stride| stride * width as i64).collect()
    }

    /// Returns the offset, in elements, from the first element to the one at row-major `index`.
    #[inline]
    pub fn get_element_offset(&self, index: usize) -> i64 {
        if self.contiguous {
            return index as i64;
        }
        let mut remaining_index = index as i64;
        let mut offset = 0;
        for (dim, stride) in self.shape().iter().zip(self.strides()).rev() {
            offset += remaining_index % dim * stride;
            remaining_index /= dim;
        }
        offset
    }
}

#[cold]
fn allocate_heap_dims(rank: usize) -> SmallVec<[i64; 10]> {
    SmallVec::from_elem(0, 2 * rank)
}

/// Returns the byte range that a non-empty strided tensor accesses, relative to its first element.
/// A stride of 1 is `stride_bits` bits.
pub(crate) fn get_byte_span(
    shape: &[i64],
    strides: &[i64],
    stride_bits: usize,
    element_bits: usize,
) -> Result<std::ops::Range<isize>> {
    let (mut low, mut high) = (0i128, element_bits as i128);
    for (&dim, &stride) in shape.iter().zip(strides) {
        let extent_bits =
            (i128::from(dim - 1) * i128::from(stride)).saturating_mul(stride_bits as i128);
        let end = if extent_bits < 0 { &mut low } else { &mut high };
        *end = end.saturating_add(extent_bits);
    }
    if high.saturating_sub(low) / 8 >= MAX_SPAN_BYTES {
        bail!(
            Shape,
            "strides {strides:?} of shape {shape:?} span more than {MAX_SPAN_BYTES} bytes"
        );
    }
    Ok(low.div_euclid(8) as isize..((high + 7) / 8) as isize)
}

#[inline(always)]
pub(crate) fn check_rank(rank: usize) -> Result<()> {
    if rank > MAX_RANK {
        bail!(Limit, "rank must be at most {MAX_RANK}, got {rank}");
    }
    Ok(())
}

pub(crate) fn check_element_count(len: usize, shape: &[i64]) -> Result<()> {
    let expected = Size::from_shape(shape, 1)?.len;
    if len != expected {
        bail!(Length, "shape {shape:?} requires {expected} elements, got {len}");
    }
    Ok(())
}

pub(crate) fn check_nbytes(nbytes: usize, dtype: DType, shape: &[i64]) -> Result<()> {
    let expected = Size::from_shape(shape, dtype.bits())?.nbytes;
    if nbytes != expected {
        bail!(Length, "{dtype} of shape {shape:?} requires {expected} bytes, got {nbytes}");
    }
    Ok(())
}
