use dlferry_bridge::{CopyPolicy::*, *};

use crate::{get_copy_reason, get_error_kind};

/// Returns a copy of `bytes` that starts `offset` bytes after an aligned address.
fn make_offset_bytes(bytes: &[u8], offset: usize) -> impl AsRef<[u8]> + Send + 'static {
    struct OffsetBytes(Tensor, usize);
    impl AsRef<[u8]> for OffsetBytes {
        fn as_ref(&self) -> &[u8] {
            &self.0.as_bytes().unwrap()[self.1..]
        }
    }
    let padded = [&vec![0; offset], bytes].concat();
    OffsetBytes(Tensor::from_slice(&padded, &[padded.len() as i64]).unwrap(), offset)
}

#[test]
fn tensor_from_slice_copies_elements() {
    let elements = vec![1.5f32, -2.0];
    let address = elements.as_ptr().cast();
    assert_ne!(Tensor::from_slice(&elements, &[2]).unwrap().data_ptr(), address);
}

#[test]
fn view_from_slice_borrows_elements() {
    let elements = vec![1.5f32, -2.0];
    let address = elements.as_ptr().cast();
    assert_eq!(TensorView::from_slice(&elements, &[2]).unwrap().data_ptr(), address);
}

#[test]
fn from_vec_takes_ownership_without_copy() {
    let elements = vec![1.5f32, -2.0];
    let address = elements.as_ptr().cast();
    let tensor = Tensor::from_vec(elements, &[2, 1]).unwrap();
    assert_eq!((tensor.data_ptr(), tensor.as_slice().unwrap()), (address, &[1.5f32, -2.0][..]));
}

#[test]
fn as_slice_rejects_mismatched_dtype() {
    let tensor = Tensor::from_vec(vec![1.5f32, -2.0], &[2, 1]).unwrap();
    assert_eq!(get_error_kind(tensor.as_slice::<i32>()), ErrorKind::DType);
}

#[test]
fn length_error_reports_expected_and_actual_size() {
    let error = Tensor::from_vec(vec![0u8; 5], &[2, 3]).unwrap_err();
    assert_eq!(error.to_string(), "shape [2, 3] requires 6 elements, got 5");
    let error = TensorView::from_bytes(&[0; 4], DType::INT4, &[3, 3]).unwrap_err();
    assert_eq!(error.to_string(), "int4 of shape [3, 3] requires 5 bytes, got 4");
}

#[test]
fn zeros_rejects_invalid_and_oversized_shapes() {
    assert_eq!(get_error_kind(Tensor::zeros(DType::INT8, &[-1])), ErrorKind::Shape);
    assert_eq!(get_error_kind(Tensor::zeros(DType::INT8, &[1 << 32, 1 << 32])), ErrorKind::Shape);
    assert_eq!(get_error_kind(Tensor::zeros(DType::INT8, &[1; 65])), ErrorKind::Limit);
    assert_eq!(get_error_kind(Tensor::zeros(DType::INT8, &[1 << 59])), ErrorKind::OutOfMemory);
}

#[test]
fn string_tensor_new_rejects_mismatched_length() {
    assert_eq!(get_error_kind(StringTensor::new(["a"], &[2])), ErrorKind::Length);
}

#[test]
fn byte_conversion_supports_both_byte_orders() {
    for (order, bytes) in [(ByteOrder::Little, [4, 3, 2, 1]), (ByteOrder::Big, [1, 2, 3, 4])] {
        let make_tensor = |offset, copy| {
            Tensor::from_bytes(make_offset_bytes(&bytes, offset), DType::UINT32, &[], order, copy)
        };
        for offset in 0..4 {
            assert_eq!(
                make_tensor(offset, IfNeeded).unwrap().as_slice::<u32>().unwrap(),
                [0x0102_0304]
            );
        }
        let tensor = make_tensor(0, IfNeeded).unwrap();
        assert_eq!(tensor.to_bytes(order, IfNeeded).unwrap().as_bytes().unwrap(), bytes);
        if order == ByteOrder::HOST {
            assert!(make_tensor(0, Never).is_ok());
            assert_eq!(get_copy_reason(make_tensor(1, Never)), CopyReason::Misaligned);
            assert_eq!(tensor.to_bytes(order, Never).unwrap().data_ptr(), tensor.data_ptr());
        } else {
            assert_eq!(get_copy_reason(make_tensor(0, Never)), CopyReason::ByteOrder);
            assert_eq!(get_copy_reason(tensor.to_bytes(order, Never)), CopyReason::ByteOrder);
        }
        assert!(Tensor::from_bytes(bytes, DType::FLOAT8_E5M2, &[4], order, Never).is_ok());
    }
}

#[test]
fn byte_swap_treats_complex_components_separately() {
    let mut bytes = [0x3F, 0x80, 0, 0, 0xC0, 0, 0, 0];
    let little = [0, 0, 0x80, 0x3F, 0, 0, 0, 0xC0];
    let tensor =
        Tensor::from_bytes(bytes, DType::COMPLEX64, &[1], ByteOrder::Big, IfNeeded).unwrap();
    assert_eq!(tensor.scalars().unwrap().collect::<Vec<_>>(), [Scalar::Complex(1.0, -2.0)]);
    assert_eq!(tensor.to_bytes(ByteOrder::Little, IfNeeded).unwrap().as_bytes().unwrap(), little);
    ByteOrder::Big.convert(ByteOrder::Little, DType::COMPLEX64, &mut bytes).unwrap();
    assert_eq!(bytes, little);
}

#[test]
fn byte_order_convert_rejects_partial_element() {
    let mut bytes = [0; 8];
    let result = ByteOrder::Big.convert(ByteOrder::Little, DType::COMPLEX64, &mut bytes[..4]);
    assert_eq!(get_error_kind(result), ErrorKind::Length);
}

#[test]
fn view_mut_leaves_clone_unchanged() {
    let mut tensor = Tensor::from_vec(vec![1i16, 2], &[2]).unwrap();
    let address = tensor.data_ptr();
    tensor.as_mut_slice::<i16>().unwrap()[0] = 5;
    let clone = tensor.clone();
    assert_eq!(get_copy_reason(tensor.view_mut(Never)), CopyReason::Shared);
    tensor.view_mut(IfNeeded).unwrap().as_mut_slice::<i16>().unwrap()[1] = 6;
    assert_eq!(tensor.as_slice::<i16>().unwrap(), [5, 6]);
    assert_eq!((clone.as_slice::<i16>().unwrap(), clone.data_ptr()), (&[5, 2][..], address));
}

#[test]
fn fill_zero_leaves_clone_unchanged() {
    let clone = Tensor::from_vec(vec![5i16, 2], &[2]).unwrap();
    let mut shared = clone.clone();
    shared.fill_zero().unwrap();
    assert_eq!(
        (shared.as_bytes().unwrap(), clone.as_slice::<i16>().unwrap()),
        (&[0; 4][..], &[5, 2][..])
    );
}

#[test]
fn fill_zero_writes_unique_tensor_in_place() {
    let mut tensor = Tensor::from_vec(vec![5i16, 6], &[2]).unwrap();
    let address = tensor.data_ptr();
    tensor.fill_zero().unwrap();
    assert_eq!((tensor.as_bytes().unwrap(), tensor.data_ptr()), (&[0; 4][..], address));
}

#[test]
fn reshaped_view_blocks_writes_until_dropped() {
    let mut base = Tensor::zeros(DType::UINT8, &[2, 2]).unwrap();
    let mut flat = base.reshape(&[4], Never).unwrap();
    let mut column = flat.reshape(&[4, 1], Never).unwrap();
    for tensor in [&mut base, &mut flat, &mut column] {
        assert!(tensor.is_readonly() && tensor.as_bytes_mut().is_err());
    }
    drop((base, flat));
    assert!(!column.is_readonly() && column.as_bytes_mut().is_ok());
}

#[test]
fn into_writable_permits_only_foreign_writes() {
    let column = Tensor::zeros(DType::UINT8, &[2, 2]).unwrap().reshape(&[4, 1], Never).unwrap();
    let mut writable = column.into_writable(Never).unwrap().reshape(&[4], Never).unwrap();
    assert!(!writable.clone().is_readonly() && writable.as_bytes_mut().is_err());
}

#[test]
fn as_slice_validates_bool_bytes() {
    let tensor = TensorView::from_bytes(&[0, 1, 2], DType::BOOL, &[3]).unwrap();
    assert_eq!(get_error_kind(tensor.as_slice::<bool>()), ErrorKind::OutOfRange);
    assert_eq!(
        Tensor::from_vec(vec![true, false], &[2]).unwrap().as_slice::<bool>().unwrap(),
        [true, false]
    );
}

#[test]
fn reshape_shares_memory_unless_strided() {
    let tensor = Tensor::from_vec((0..6u8).collect(), &[2, 3]).unwrap();
    assert_eq!(tensor.reshape(&[3, 2], Never).unwrap().data_ptr(), tensor.data_ptr());
    let transposed = tensor.permute(&[1, 0]).unwrap();
    assert_eq!(get_copy_reason(transposed.reshape(&[6], Never)), CopyReason::Strided);
    assert_eq!(transposed.reshape(&[6], IfNeeded).unwrap().as_bytes().unwrap(), [0, 3, 1, 4, 2, 5]);
}

#[test]
fn as_bytes_rejects_strided_tensor() {
    let transposed = Tensor::zeros(DType::UINT8, &[2, 3]).unwrap().permute(&[1, 0]).unwrap();
    assert_eq!(get_copy_reason(transposed.as_bytes()), CopyReason::Strided);
}

#[test]
fn reshape_rejects_mismatched_element_count() {
    let tensor = Tensor::zeros(DType::UINT8, &[2, 3]).unwrap();
    assert_eq!(get_error_kind(tensor.reshape(&[4], Never)), ErrorKind::Length);
}

#[test]
fn permute_rejects_repeated_axis() {
    let tensor = Tensor::zeros(DType::UINT8, &[2, 3]).unwrap();
    assert_eq!(get_error_kind(tensor.permute(&[0, 0])), ErrorKind::Shape);
}

#[test]
fn sub_byte_packing_spans_rows_low_bits_first() {
    let cases: [(DType, &[u8], &[u8]); 3] = [
        (DType::INT4, &[1, 2, 3, 4, 5, 6, 7, 8, 15], &[0x21, 0x43, 0x65, 0x87, 0x0F]),
        (DType::INT2, &[0, 1, 2, 3, 3, 2, 1, 0, 1], &[0xE4, 0x1B, 0x01]),
        (
            DType::FLOAT6_E2M3FN,
            &[1, 2, 3, 4, 63, 0, 63, 0, 33],
            &[0x81, 0x30, 0x10, 0x3F, 0xF0, 0x03, 0x21],
        ),
    ];
    for (dtype, elements, packed) in cases {
        let mut dirty = packed.to_vec();
        *dirty.last_mut().unwrap() |= 0xC0;
        let tensor = Tensor::from_bytes(dirty, dtype, &[3, 3], ByteOrder::Little, Never).unwrap();
        let unpacked = tensor.unpack(IfNeeded).unwrap();
        assert_eq!(unpacked.as_bytes().unwrap(), elements);
        assert_eq!(unpacked.contiguous(IfNeeded).unwrap().as_bytes().unwrap(), packed);
        assert_eq!(
            tensor.to_bytes(ByteOrder::Little, IfNeeded).unwrap().as_bytes().unwrap(),
            packed
        );
        assert_eq!(get_copy_reason(tensor.unpack(Never)), CopyReason::Packing);
    }
}

#[test]
fn thread_safe_handle_types_are_pointer_sized() {
    fn get_shareable_size<T: Send + Sync + 'static>() -> usize {
        size_of::<T>()
    }
    assert!(
        [get_shareable_size::<Tensor>(), get_shareable_size::<Error>()] == [size_of::<usize>(); 2]
    );
}
