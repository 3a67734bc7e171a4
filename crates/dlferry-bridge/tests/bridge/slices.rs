//! Tests of `slice_axis` and `into_vec`.

use std::ops::Bound;

use dlferry_bridge::{CopyPolicy::*, *};
use fastrand::Rng;

use crate::{get_copy_reason, get_error_kind};

/// Returns the row-major indices of the elements that `range` selects along `axis`.
fn compute_flat_indices(shape: &[i64], axis: usize, range: std::ops::Range<i64>) -> Vec<usize> {
    let inner: i64 = shape[axis + 1..].iter().product();
    let indices = 0..shape.iter().product();
    indices
        .filter(|index| range.contains(&(index / inner % shape[axis])))
        .map(|index| index as usize)
        .collect()
}

/// Returns the bytes of each element, with sub-byte elements padded to one byte.
fn collect_elements(tensor: &Tensor) -> Vec<Vec<u8>> {
    let unpacked = tensor.deep_copy().unwrap().unpack(IfNeeded).unwrap();
    let width = tensor.dtype().bits().div_ceil(8);
    unpacked.as_bytes().unwrap().chunks(width).map(<[u8]>::to_vec).collect()
}

#[test]
fn slice_axis_matches_reference_for_every_dtype_and_range() {
    let shape = [3, 11, 5];
    for dtype in DType::all() {
        let mut base = Tensor::zeros(dtype, &shape).unwrap();
        Rng::with_seed(7).fill(base.as_bytes_mut().unwrap());
        let base_elements = collect_elements(&base);
        for (axis, &size) in shape.iter().enumerate() {
            for (start, end) in (0..=size).flat_map(|end| (0..=end).map(move |start| (start, end)))
            {
                let expected = compute_flat_indices(&shape, axis, start..end);
                let first_bit = expected.first().map_or(0, |index| index * dtype.bits());
                let shared = base.slice_axis(axis, start..end, Never);
                if !first_bit.is_multiple_of(8) {
                    assert_eq!(get_copy_reason(shared), CopyReason::Packing);
                } else if start < end {
                    let address = base.data_ptr().wrapping_byte_add(first_bit / 8);
                    assert_eq!(shared.unwrap().data_ptr(), address);
                }
                let slice = base.slice_axis(axis, start..end, IfNeeded).unwrap();
                assert_eq!((slice.dtype(), slice.shape()[axis]), (dtype, end - start));
                let expected: Vec<_> =
                    expected.iter().map(|&index| base_elements[index].clone()).collect();
                assert_eq!(
                    collect_elements(&slice),
                    expected,
                    "{dtype}, {start}..{end} of axis {axis}"
                );
            }
        }
    }
}

#[test]
fn slice_axis_view_outlives_its_base() {
    let base = Tensor::from_vec((0..12).collect::<Vec<i32>>(), &[3, 4]).unwrap();
    let slice = base.permute(&[1, 0]).unwrap().slice_axis(0, 1..=2, Never).unwrap();
    let slice = slice.slice_axis(1, (Bound::Excluded(0), Bound::Unbounded), Never).unwrap();
    drop(base);
    assert_eq!(slice.into_vec::<i32>(IfNeeded).unwrap(), [5, 9, 6, 10]);
}

#[test]
fn slice_axis_copies_under_always_policy() {
    let base = Tensor::from_vec((0..12).collect::<Vec<i32>>(), &[3, 4]).unwrap();
    assert_ne!(base.slice_axis(0, .., Always).unwrap().data_ptr(), base.data_ptr());
}

#[test]
#[allow(clippy::reversed_empty_ranges, reason = "a reversed range is one of the invalid inputs")]
fn slice_axis_rejects_out_of_bounds_range() {
    let numbers = Tensor::zeros(DType::INT4, &[2, 3]).unwrap();
    let strings = StringTensor::new([""; 6], &[2, 3]).unwrap();
    for (axis, range) in [(2, 0..=0), (0, -1..=0), (1, 0..=3), (1, 2..=0), (1, 0..=i64::MAX)] {
        assert_eq!(
            get_error_kind(numbers.slice_axis(axis, range.clone(), IfNeeded)),
            ErrorKind::Shape
        );
        assert_eq!(get_error_kind(strings.slice_axis(axis, range)), ErrorKind::Shape);
    }
}

#[test]
fn string_slice_axis_shares_strings() {
    let shape = [2, 3, 4];
    let words: Vec<_> = (0..24).map(|number| format!("word {number}")).collect();
    let base = StringTensor::new(&words, &shape).unwrap();
    let addresses: Vec<_> = base.iter().map(<[u8]>::as_ptr).collect();
    for (axis, range) in [(0, 1..2), (1, 1..3), (2, 1..3), (1, 3..3)] {
        let (slice, expected) = (
            base.slice_axis(axis, range.clone()).unwrap(),
            compute_flat_indices(&shape, axis, range),
        );
        assert!(
            slice.iter().map(<[u8]>::as_ptr).eq(expected.iter().map(|&index| addresses[index]))
        );
        assert_eq!(
            slice,
            StringTensor::new(expected.iter().map(|&index| &words[index]), slice.shape()).unwrap()
        );
    }
    let nested =
        base.slice_axis(2, 1..).unwrap().slice_axis(0, 1..).unwrap().slice_axis(1, 2..).unwrap();
    assert_eq!(nested.iter().collect::<Vec<_>>(), [b"word 21", b"word 22", b"word 23"]);
}

fn make_tensor() -> Tensor {
    Tensor::from_vec((0..6).collect::<Vec<u16>>(), &[3, 2]).unwrap()
}

#[test]
fn into_vec_reuses_uniquely_owned_vec() {
    let prefix = make_tensor().slice_axis(0, ..2, Never).unwrap().reshape(&[4], Never).unwrap();
    let address = prefix.data_ptr();
    let elements = prefix.into_vec::<u16>(Never).unwrap();
    assert_eq!((elements.as_ptr().cast(), &elements[..]), (address, &[0, 1, 2, 3][..]));
}

#[test]
fn into_vec_copies_shared_offset_or_strided_tensor() {
    let original = make_tensor();
    let cases = [
        (original.clone(), CopyReason::Shared, vec![0, 1, 2, 3, 4, 5]),
        (make_tensor().deep_copy().unwrap(), CopyReason::Shared, vec![0, 1, 2, 3, 4, 5]),
        (make_tensor().slice_axis(0, 2.., Never).unwrap(), CopyReason::Shared, vec![4, 5]),
        (make_tensor().permute(&[1, 0]).unwrap(), CopyReason::Strided, vec![0, 2, 4, 1, 3, 5]),
    ];
    for (tensor, expected_reason, values) in cases {
        assert_eq!(get_copy_reason(tensor.clone().into_vec::<u16>(Never)), expected_reason);
        assert_eq!(tensor.into_vec::<u16>(IfNeeded).unwrap(), values);
    }
    assert_eq!(original.as_slice::<u16>().unwrap(), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn into_vec_copies_under_always_policy() {
    let original = make_tensor();
    let address = original.data_ptr();
    let copy = original.into_vec::<u16>(Always).unwrap();
    assert_ne!(copy.as_ptr().cast(), address);
}

#[test]
fn into_vec_rejects_mismatched_dtype() {
    assert_eq!(get_error_kind(make_tensor().into_vec::<i16>(IfNeeded)), ErrorKind::DType);
}

#[test]
fn into_vec_accepts_empty_tensor_under_never_policy() {
    assert!(Tensor::zeros(DType::UINT16, &[0]).unwrap().into_vec::<u16>(Never).unwrap().is_empty());
}

#[test]
fn into_vec_rejects_invalid_bool_bytes() {
    let mut flags = Tensor::from_vec(vec![true, false], &[2]).unwrap();
    flags.as_bytes_mut().unwrap()[0] = 2;
    assert_eq!(get_error_kind(flags.into_vec::<bool>(Never)), ErrorKind::OutOfRange);
    let flags = Tensor::from_bytes([0, 1, 2, 0], DType::BOOL, &[2, 2], ByteOrder::HOST, Never);
    let strided = flags.unwrap().permute(&[1, 0]).unwrap();
    assert_eq!(get_error_kind(strided.into_vec::<bool>(IfNeeded)), ErrorKind::OutOfRange);
}

#[cfg(feature = "ndarray")]
#[test]
fn into_vec_reuses_array_buffer_unless_offset() {
    let array = ndarray::array![[1i8, 2], [3, 4]];
    let (address, tail) = (array.as_ptr(), array.clone().slice_move(ndarray::s![1.., ..]));
    let elements = Tensor::from_ndarray(array).unwrap().into_vec::<i8>(Never).unwrap();
    assert_eq!((elements.as_ptr(), elements), (address, vec![1, 2, 3, 4]));
    assert_eq!(Tensor::from_ndarray(tail).unwrap().into_vec::<i8>(IfNeeded).unwrap(), [3, 4]);
}
