//! One NumPy array, as a file or as a member of an archive.

pub(super) mod header;
mod literal;
mod strings;

use bytes::Bytes;
use dlferry_bridge::{
    ByteOrder, CopyPolicy, CopyReason, DType, Result, Tensor, Value, ValueType, bail,
};
use header::{Element, Header, MAX_HEADER};

use super::contents::{Contents, Item, Metadata, TensorSource};
use crate::{
    SaveOptions, Saved,
    io::{DataFiles, Payload, StagedFile, Target, encode_payload},
};

struct Array {
    header: Header,
    data: Payload,
}

impl TensorSource for Array {
    fn value_type(&self) -> Result<ValueType> {
        Ok(self.header.value_type())
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        decode_array(&self.header, copy, |dtype, shape| {
            self.data.to_tensor(dtype, shape, self.header.order, copy)
        })
    }

    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        let is_raw = self.header.order == ByteOrder::Little && !self.header.fortran;
        Ok(is_raw.then(|| self.data.clone()))
    }
}

pub(super) fn read_file(file: Payload, _: &DataFiles) -> Result<Contents> {
    let (header, start) = parse_header(&file.read_prefix(MAX_HEADER)?, file.len() as u64)?;
    let array = Array { header, data: file.slice(start..file.len()) };
    Ok(Contents::new(vec![Item::new("", array)], Metadata::new()))
}

pub(super) fn write_file(contents: &Contents, target: &Target, _: &SaveOptions) -> Result<Saved> {
    let path = target.path();
    if contents.needs_metadata {
        bail!(InvalidArgument, "{}: .npy cannot store metadata: use .npz", path.display());
    }
    let item = contents.get_only_item(Some(path))?;
    let value = contents.read_to_host(item)?;
    let (header, data) =
        encode_array(&value).map_err(|error| item.add_context(Some(path), error))?;
    let mut file = StagedFile::create(target)?;
    file.append(&header)?;
    file.append(&data)?;
    let mut saved = Saved::new(file.commit()?, 1);
    if !contents.metadata.is_empty() {
        saved.warnings.push(format!("{}: .npy cannot store the input's metadata", path.display()));
    }
    Ok(saved)
}

/// Parses the header in `prefix`, and checks it against the total length `len`. Returns the header
/// and the offset of the data.
pub(super) fn parse_header(prefix: &[u8], len: u64) -> Result<(Header, usize)> {
    let (header, start) = Header::parse(prefix)?;
    let expected_len = header.nbytes()?;
    let actual_len = len.saturating_sub(start as u64);
    if expected_len as u64 != actual_len {
        bail!(
            Length,
            "{} needs {expected_len} bytes, but there are {actual_len}",
            header.value_type()
        );
    }
    Ok((header, start))
}

/// Builds the value from the stored elements, which `read_elements` returns as a row-major tensor
/// of the given dtype and shape. Fortran order is expressed by strides, without a copy.
pub(super) fn decode_array(
    header: &Header,
    copy: CopyPolicy,
    read_elements: impl FnOnce(DType, &[i64]) -> Result<Tensor>,
) -> Result<Value> {
    let Element::Number(dtype) = header.element else {
        copy.must_copy(Some(CopyReason::TypedField))?;
        return strings::decode_strings(header, read_elements).map(Value::Strings);
    };
    if !header.fortran {
        return read_elements(dtype, &header.shape).map(Into::into);
    }
    // A column-major array is the transpose of a row-major one with the reversed shape.
    let shape: Vec<i64> = header.shape.iter().copied().rev().collect();
    let axes: Vec<usize> = (0..shape.len()).rev().collect();
    read_elements(dtype, &shape)?.permute(&axes).map(Into::into)
}

/// Encodes `value` as the header and the data of an `.npy` file.
pub(super) fn encode_array(value: &Value) -> Result<(Vec<u8>, Bytes)> {
    let (element, shape, data) = match value {
        Value::Tensor(tensor) => (Element::Number(tensor.dtype()), tensor.shape(), tensor.clone()),
        Value::Strings(texts) => {
            let (element, data) = strings::encode_strings(texts)?;
            (element, texts.shape(), data)
        }
        other => {
            bail!(DType, "NumPy files cannot store {other}: expected a numeric or string tensor")
        }
    };
    Ok((Header::encode(element, shape)?, encode_payload(&data, CopyPolicy::IfNeeded)?))
}
