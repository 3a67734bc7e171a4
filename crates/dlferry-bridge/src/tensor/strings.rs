//! Tensors of strings.
//!
//! The strings are concatenated in one shared buffer. A tensor is a strided view of that buffer, so
//! slicing copies no text. Strings in NumPy's fixed-width UTF-32 are transcoded on first use.

use std::{fmt, ops::RangeBounds, sync::Arc};

use once_cell::race::OnceBox;

use super::{
    indexing::resolve_range,
    layout::{Dims, Layout, check_element_count},
};
use crate::{Result, Tensor, bail, kernels::utf32};

/// A tensor of strings, which DLPack cannot represent.
///
/// ONNX specifies UTF-8, but arbitrary bytes are preserved. Clones share the strings.
#[derive(Clone)]
pub struct StringTensor(Arc<StringView>);

/// A strided view of a `StringStorage`. `start_index` and the strides are measured in strings.
struct StringView {
    buffer: Arc<StringStorage>,
    start_index: i64,
    layout: Layout,
}

enum StringStorage {
    Concatenated(StringBuffer),
    /// A contiguous uint32 tensor of shape `[count, width]`, with one NUL-padded string per row.
    Utf32(Tensor, OnceBox<StringBuffer>),
}

impl StringStorage {
    #[inline]
    fn get_concatenated(&self) -> &StringBuffer {
        match self {
            Self::Concatenated(buffer) => buffer,
            Self::Utf32(cells, buffer) => buffer.get_or_init(|| {
                let units = cells.as_slice().expect("`from_utf32` has read the cells");
                let rows = units.chunks(cells.shape()[1] as usize);
                let mut buffer = StringBuffer::with_capacity(rows.len());
                for row in rows {
                    buffer.push_utf32(row);
                }
                Box::new(buffer)
            }),
        }
    }

    fn into_tensor(self, shape: &[i64]) -> Result<StringTensor> {
        let layout = Layout::new(shape, None, 1)?;
        Ok(StringTensor(Arc::new(StringView { buffer: Arc::new(self), start_index: 0, layout })))
    }
}

/// Concatenated strings, from which a [`StringTensor`] is created without another copy.
pub struct StringBuffer {
    /// The bytes of all strings.
    pub text: Vec<u8>,
    /// The offset of each string in `text`, followed by the end offset of the last string.
    pub offsets: Vec<usize>,
}

impl StringBuffer {
    /// Creates an empty buffer with capacity for `string_count` short strings.
    pub fn with_capacity(string_count: usize) -> Self {
        let mut offsets = Vec::with_capacity(string_count + 1);
        offsets.push(0);
        Self { text: Vec::with_capacity(string_count.saturating_mul(8)), offsets }
    }

    /// Appends `string`.
    #[inline]
    pub fn push_string(&mut self, string: &[u8]) {
        self.text.extend_from_slice(string);
        self.offsets.push(self.text.len());
    }

    /// Appends NUL-padded UTF-32 `units`. Returns `false` if an invalid unit ended the string.
    #[inline]
    pub(crate) fn push_utf32(&mut self, units: &[u32]) -> bool {
        let is_valid = utf32::append_utf8(units, &mut self.text);
        self.offsets.push(self.text.len());
        is_valid
    }

    /// Creates a tensor of `shape`, with the errors of [`StringTensor::new`].
    pub fn into_tensor(self, shape: &[i64]) -> Result<StringTensor> {
        check_element_count(self.offsets.len() - 1, shape)?;
        StringStorage::Concatenated(self).into_tensor(shape)
    }
}

impl StringTensor {
    /// Creates a tensor of `shape` by copying `strings`, which are in row-major order.
    ///
    /// # Errors
    /// `Length` if the number of strings does not match `shape`, `Shape` if `shape` is invalid, and
    /// `Limit` if its rank exceeds 64.
    pub fn new(strings: impl IntoIterator<Item: AsRef<[u8]>>, shape: &[i64]) -> Result<Self> {
        let mut buffer = StringBuffer::with_capacity(0);
        strings.into_iter().for_each(|string| buffer.push_string(string.as_ref()));
        buffer.into_tensor(shape)
    }

    /// Creates a tensor of `shape` that shares `cells`: contiguous UTF-32 code units of shape
    /// `[count, width]`, with one NUL-padded string per row.
    #[doc(hidden)]
    pub fn from_utf32(cells: Tensor, shape: &[i64]) -> Result<Self> {
        let &[count, width @ (1..)] = cells.shape() else {
            bail!(Shape, "expected `cells` of shape [count, width], got {:?}", cells.shape());
        };
        check_element_count(count as usize, shape)?;
        let units = cells.as_slice()?;
        if let Some(index) = utf32::find_invalid_unit(units) {
            bail!(
                OutOfRange,
                "string {} is not Unicode: expected UTF-32, found code unit {:#x}",
                index / width as usize,
                units[index]
            );
        }
        StringStorage::Utf32(cells, OnceBox::new()).into_tensor(shape)
    }

    /// Returns the argument of [`from_utf32`](Self::from_utf32), if it has exactly these strings.
    #[doc(hidden)]
    pub fn as_utf32(&self) -> Option<&Tensor> {
        let StringStorage::Utf32(cells, _) = &*self.0.buffer else { return None };
        (self.0.layout.contiguous && cells.shape()[0] == self.len() as i64).then_some(cells)
    }

    /// Returns a view with the axes in reverse order.
    #[doc(hidden)]
    pub fn reverse_axes(&self) -> Result<Self> {
        let StringView { buffer, start_index, layout } = &*self.0;
        let reverse = |values: &[i64]| values.iter().copied().rev().collect::<Dims>();
        let layout = Layout::new(&reverse(layout.shape()), Some(&reverse(layout.strides())), 1)?;
        Ok(Self(Arc::new(StringView { buffer: buffer.clone(), start_index: *start_index, layout })))
    }

    /// Returns the length of each axis.
    pub fn shape(&self) -> &[i64] {
        self.0.layout.shape()
    }

    /// Returns the number of strings.
    pub fn len(&self) -> usize {
        self.0.layout.size.len
    }

    /// Returns `true` if there are no strings.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Iterates over the strings in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let StringView { buffer, start_index, layout } = &*self.0;
        let buffer = buffer.get_concatenated();
        (0..self.len()).map(move |index| {
            let string_index = (start_index + layout.get_element_offset(index)) as usize;
            &buffer.text[buffer.offsets[string_index]..buffer.offsets[string_index + 1]]
        })
    }

    /// Selects the indices in `range` along `axis`. The result shares this tensor's strings and
    /// keeps them alive.
    ///
    /// # Errors
    /// `Shape` if `axis` or `range` is out of bounds.
    ///
    /// # Examples
    /// ```
    /// let words = dlferry::StringTensor::new(["a", "b", "c", "d"], &[2, 2])?;
    /// let column = words.slice_axis(1, 1..)?;
    /// assert_eq!(column.iter().collect::<Vec<_>>(), [b"b", b"d"]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn slice_axis(&self, axis: usize, range: impl RangeBounds<i64>) -> Result<Self> {
        let StringView { buffer, start_index, layout } = &*self.0;
        let range = resolve_range(self.shape(), axis, range)?;
        let mut shape = Dims::from(self.shape());
        shape[axis] = range.end - range.start;
        Ok(Self(Arc::new(StringView {
            buffer: buffer.clone(),
            start_index: start_index + range.start * layout.strides()[axis],
            layout: Layout::new(&shape, Some(layout.strides()), 1)?,
        })))
    }
}

impl PartialEq for StringTensor {
    fn eq(&self, other: &Self) -> bool {
        self.shape() == other.shape() && self.iter().eq(other.iter())
    }
}

impl Eq for StringTensor {}

impl fmt::Debug for StringTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StringTensor").field("shape", &self.shape()).finish_non_exhaustive()
    }
}
