//! Interoperation with the ndarray, half, num-complex and dlpark crates.
#![cfg(all(feature = "ndarray", feature = "half", feature = "complex"))]
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

use dlferry_bridge::{
    ByteOrder, CopyPolicy::*, CopyReason, DType, ErrorKind, Scalar, Tensor, TensorView,
    TensorViewMut,
};
use dlpark::{
    Managed, TryFromDlpack, allocation::dynamic::Initialized, ffi::DLManagedTensorVersioned,
};
use half::{bf16, f16};
use ndarray::{Array, Array3, ArrayViewD, array, s};
use num_complex::Complex;

fn make_arrays() -> [Array3<i32>; 5] {
    let make_cube = || Array::from_iter(0..24).into_shape_with_order((2, 3, 4)).unwrap();
    [
        make_cube(),
        make_cube().permuted_axes([2, 0, 1]),
        make_cube().slice_move(s![.., ..;-1, 1..;2]),
        make_cube().slice_move(s![1.., 1..2, ..;-3]),
        make_cube().slice_move(s![.., 0..0, ..]),
    ]
}

#[test]
fn ndarray_round_trip_shares_memory_in_any_layout() {
    for array in make_arrays() {
        let (expected, address) = (array.clone().into_dyn(), array.as_ptr());
        let row_major: Vec<_> = array.iter().copied().collect();
        let view = TensorView::from_ndarray(array.view()).unwrap();
        assert_eq!(view.deep_copy().unwrap().as_slice::<i32>().unwrap(), row_major);
        let borrowed = (view.data_ptr().cast(), view.as_ndarray::<i32>().unwrap().as_ptr());
        drop(view);
        let tensor = Tensor::from_ndarray(array).unwrap();
        assert_eq!(tensor.as_ndarray::<i32>().unwrap(), expected);
        assert_eq!(tensor.clone().into_ndarray::<i32>(IfNeeded).unwrap(), expected);
        let recovered = tensor.into_ndarray::<i32>(Never).unwrap();
        assert_eq!(recovered, expected);
        assert!(
            recovered.is_empty() || [borrowed.0, borrowed.1, recovered.as_ptr()] == [address; 3]
        );
    }
}

#[test]
fn view_from_ndarray_accepts_broadcast() {
    let row = array![1u8, 2];
    let broadcast = TensorView::from_ndarray(row.broadcast((2, 2)).unwrap()).unwrap();
    assert_eq!(broadcast.as_ndarray::<u8>().unwrap(), array![[1, 2], [1, 2]].into_dyn());
}

#[test]
fn into_ndarray_reuses_only_uniquely_owned_vec() {
    let shared = ErrorKind::CopyRequired(CopyReason::Shared);
    let tensor = Tensor::from_vec(vec![1u16, 2, 3, 4, 5, 6], &[2, 3]).unwrap();
    let (address, transposed) = (tensor.data_ptr(), tensor.permute(&[1, 0]).unwrap());
    assert_eq!(tensor.deep_copy().unwrap().into_ndarray::<u16>(Never).unwrap_err().kind(), shared);
    assert_eq!(tensor.into_ndarray::<u16>(Never).unwrap_err().kind(), shared);
    let array = transposed.into_ndarray::<u16>(Never).unwrap();
    assert_eq!(
        (array.as_ptr().cast(), &array),
        (address, &array![[1, 4], [2, 5], [3, 6]].into_dyn())
    );
    let copied = Tensor::from_ndarray(array).unwrap().into_ndarray::<u16>(Always).unwrap();
    assert_ne!(copied.as_ptr().cast(), address);
}

#[test]
fn into_ndarray_applies_permutation_of_square_array() {
    let square = Tensor::from_ndarray(array![[1u8, 2], [3, 4]]).unwrap().permute(&[1, 0]).unwrap();
    assert_eq!(square.into_ndarray::<u8>(IfNeeded).unwrap(), array![[1, 3], [2, 4]].into_dyn());
}

#[test]
fn as_ndarray_mut_writes_to_shared_memory() {
    let mut array = array![[1.0f32, 2.0], [3.0, 4.0]];
    let mut view = TensorViewMut::from_ndarray(array.view_mut()).unwrap();
    view.as_ndarray_mut::<f32>().unwrap()[[1, 0]] = 9.0;
    drop(view);
    let mut tensor = Tensor::from_ndarray(array).unwrap();
    tensor.as_ndarray_mut::<f32>().unwrap()[[0, 1]] = 8.0;
    assert_eq!(tensor.as_slice::<f32>().unwrap(), [1.0, 8.0, 9.0, 4.0]);
}

#[test]
fn as_ndarray_rejects_mismatched_dtype() {
    let tensor = Tensor::from_ndarray(array![[1.0f32, 2.0], [3.0, 4.0]]).unwrap();
    assert_eq!(tensor.as_ndarray::<i32>().unwrap_err().kind(), ErrorKind::DType);
}

#[test]
fn ndarray_conversion_rejects_invalid_bool_bytes() {
    let mut flags = Tensor::from_vec(vec![true; 4], &[2, 2]).unwrap();
    flags.as_bytes_mut().unwrap()[2] = 2;
    assert_eq!(
        flags.permute(&[1, 0]).unwrap().as_ndarray::<bool>().unwrap_err().kind(),
        ErrorKind::OutOfRange
    );
    assert_eq!(flags.into_ndarray::<bool>(Never).unwrap_err().kind(), ErrorKind::OutOfRange);
}

#[test]
fn view_mut_from_ndarray_rejects_non_standard_layout() {
    let mut array = array![[1.0f32, 2.0], [3.0, 4.0]];
    assert!(TensorViewMut::from_ndarray(array.view_mut().reversed_axes()).is_err());
}

#[test]
fn from_vec_supports_half_and_complex_elements() {
    let expected_float = Scalar::Float(1.5);
    let cases = [
        (Tensor::from_vec(vec![f16::from_f32(1.5)], &[]), DType::FLOAT16, expected_float, 0x3E),
        (Tensor::from_vec(vec![bf16::from_f32(1.5)], &[]), DType::BFLOAT16, expected_float, 0x3F),
        (
            Tensor::from_vec(vec![Complex::new(1f32, -2.0)], &[]),
            DType::COMPLEX64,
            Scalar::Complex(1.0, -2.0),
            0xC0,
        ),
        (
            Tensor::from_vec(vec![Complex::new(1f64, -2.0)], &[]),
            DType::COMPLEX128,
            Scalar::Complex(1.0, -2.0),
            0xC0,
        ),
    ];
    for (tensor, dtype, value, last_byte) in cases {
        let tensor = tensor.unwrap();
        assert_eq!((tensor.dtype(), tensor.scalars().unwrap().next()), (dtype, Some(value)));
        assert_eq!(
            tensor.to_bytes(ByteOrder::Little, IfNeeded).unwrap().as_bytes().unwrap().last(),
            Some(&last_byte)
        );
    }
}

#[test]
fn dlpark_round_trip_shares_memory() {
    let array = array![[1i32, 2, 3], [4, 5, 6]].reversed_axes();
    let address = array.as_ptr();
    let foreign: Initialized<DLManagedTensorVersioned> = Box::new(array).try_into().unwrap();
    let foreign: Managed<_> = unsafe { foreign.finish() };
    let tensor = unsafe { Tensor::from_dlpack(foreign, Never) }.unwrap();
    assert_eq!((tensor.data_ptr().cast(), tensor.strides()), (address, &[1, 3][..]));
    let exported = tensor.into_dlpack(Never).unwrap();
    let view = unsafe { ArrayViewD::<i32>::try_from_dlpack(&exported, ()) }.unwrap();
    assert_eq!((view.as_ptr(), view), (address, array![[1, 4], [2, 5], [3, 6]].into_dyn().view()));
}
