//! Converts sparse tensors to dense tensors.

use dlferry_bridge::{
    CopyPolicy, CopyReason, DType, Result, Scalar, StringTensor, Tensor, Value, bail, error,
    internal::Size,
};

use super::typed;
use crate::{io::DataFiles, proto::SparseTensorProto};

/// The size limit of the dense result, since a small message can declare any shape.
const MAX_DENSE_BYTES: u64 = 16 << 30;
/// The limit on the number of dense strings, each of which uses memory even if it is empty.
const MAX_DENSE_STRINGS: usize = 1 << 24;

pub(crate) fn to_dense(
    sparse: &SparseTensorProto,
    files: &DataFiles,
    copy: CopyPolicy,
) -> Result<Value> {
    copy.must_copy(Some(CopyReason::Compressed))?;
    let shape = &sparse.dims;
    let values = sparse.values.as_ref().ok_or_else(|| {
        error!(Malformed, "the sparse tensor has no values: expected a `values` field")
    })?;
    let dense_len = Size::from_shape(shape, 1)?.len;
    let values = match values.read(files, CopyPolicy::IfNeeded)? {
        Value::Strings(_) if dense_len > MAX_DENSE_STRINGS => {
            bail!(
                Limit,
                "dense length {dense_len} exceeds the limit of {MAX_DENSE_STRINGS} strings"
            )
        }
        Value::Strings(strings) => {
            let mut dense = vec![&[][..]; dense_len];
            let flat_indices = compute_flat_indices(sparse, files, strings.len())?;
            for (flat_index, string) in flat_indices.into_iter().zip(strings.iter()) {
                dense[flat_index] = string;
            }
            return Ok(StringTensor::new(dense, shape)?.into());
        }
        numbers => numbers.into_tensor()?.unpack(CopyPolicy::IfNeeded)?,
    };
    let dtype = values.dtype();
    // Sub-byte elements are scattered one per byte, and packed afterwards.
    let unpacked = if dtype.is_sub_byte() { DType::UINT8 } else { dtype };
    let nbytes = Size::from_shape(shape, unpacked.bits())?.nbytes;
    if nbytes as u64 > MAX_DENSE_BYTES {
        bail!(Limit, "dense size {nbytes} exceeds the limit of {MAX_DENSE_BYTES} bytes");
    }
    let flat_indices = compute_flat_indices(sparse, files, values.len())?;
    let mut dense = Tensor::zeros(unpacked, shape)?;
    let bytes = dense.as_bytes_mut()?;
    let width = unpacked.bits() / 8;
    for (flat_index, element) in flat_indices.into_iter().zip(values.as_bytes()?.chunks(width)) {
        bytes[flat_index * width..][..width].copy_from_slice(element);
    }
    if dtype.is_sub_byte() {
        dense = typed::pack_elements(dense, dtype)?;
    }
    Ok(dense.into())
}

/// Computes the row-major index of each of the `count` values.
fn compute_flat_indices(
    sparse: &SparseTensorProto,
    files: &DataFiles,
    count: usize,
) -> Result<Vec<usize>> {
    let indices = match &sparse.indices {
        Some(indices) => indices.read(files, CopyPolicy::IfNeeded)?.into_tensor()?,
        None => Tensor::zeros(DType::INT64, &[0])?,
    };
    let flat = [Size::from_shape(&sparse.dims, 1)?.len as i64];
    let rank = sparse.dims.len() as i64;
    // ONNX allows one linear index for each value, or one coordinate for each axis.
    let bounds: &[i64] = match *indices.shape() {
        [rows] if rows == count as i64 => &flat,
        [rows, columns] if rows == count as i64 && columns == rank => &sparse.dims,
        ref shape => bail!(
            Shape,
            "{count} sparse values of rank {rank} cannot have indices of shape {shape:?}"
        ),
    };
    let mut coordinates = indices.scalars()?;
    let mut compute_flat_index = |row| {
        bounds.iter().try_fold(0, |flat_index, &bound| match coordinates.next() {
            Some(Scalar::Int(index)) if (0..bound).contains(&index) => {
                Ok(flat_index * bound as usize + index as usize)
            }
            Some(Scalar::Int(index)) => {
                bail!(
                    OutOfRange,
                    "the index of sparse value {row} must be in 0..{bound}, got {index}"
                )
            }
            _ => bail!(DType, "sparse indices must be signed integers, not {}", indices.dtype()),
        })
    };
    let flat_indices = (0..count).map(&mut compute_flat_index).collect::<Result<Vec<usize>>>()?;
    let mut sorted = flat_indices.clone();
    sorted.sort_unstable();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        bail!(
            Malformed,
            "two sparse values have the same index {}: expected unique indices",
            pair[0]
        );
    }
    Ok(flat_indices)
}
