use std::ptr;

use dlferry_bridge::{CopyPolicy::*, dlpack::*, *};
use dlpark::{DlpackFlags, ffi::DLDeviceType};

use crate::{get_copy_reason, get_error_kind, producer::Producer};

fn collect_ints(tensor: &Tensor) -> Vec<i32> {
    tensor.contiguous(IfNeeded).unwrap().as_slice().unwrap().to_vec()
}

#[test]
fn from_dlpack_runs_deleter_once_after_last_clone() {
    for import in [Producer::import_versioned, Producer::import_legacy] {
        let producer = Producer::from_range(6, &[2, 3]);
        let (address, deletions) = (producer.tensor.data, producer.deletions.clone());
        let tensor = import(producer, Never).unwrap();
        assert_eq!(tensor.data_ptr(), address);
        assert_eq!(tensor.strides(), [3, 1]);
        let flat = tensor.reshape(&[6], Never).unwrap();
        drop(tensor);
        assert_eq!((deletions.get_count(), collect_ints(&flat)), (0, vec![0, 1, 2, 3, 4, 5]));
        std::thread::spawn(move || drop(flat)).join().unwrap();
        assert_eq!(deletions.get_count(), 1);
    }
}

#[test]
fn from_dlpack_runs_deleter_once_on_error() {
    type Corruption = fn(&mut Producer);
    let cases: [(Corruption, ErrorKind); 14] = [
        (|p| p.major = 2, ErrorKind::Dlpack),
        (|p| p.tensor.ndim = -1, ErrorKind::Dlpack),
        (|p| p.tensor.ndim = 65, ErrorKind::Limit),
        (|p| p.tensor.shape = ptr::null_mut(), ErrorKind::Dlpack),
        (|p| p.tensor.data = ptr::null_mut(), ErrorKind::InvalidArgument),
        (|p| p.tensor.dtype.code.0 = 99, ErrorKind::DType),
        (|p| p.tensor.dtype.bits = 0, ErrorKind::DType),
        (|p| p.tensor.dtype.lanes = 0, ErrorKind::DType),
        (|p| p.tensor.device.device_type.0 = 0, ErrorKind::Device),
        (|p| p.tensor.byte_offset = u64::MAX - 3, ErrorKind::Shape),
        (|p| p.tensor.byte_offset = 1, ErrorKind::CopyRequired(CopyReason::Misaligned)),
        (|p| unsafe { *p.tensor.shape = -2 }, ErrorKind::Shape),
        (|p| unsafe { *p.tensor.shape = i64::MAX }, ErrorKind::Shape),
        (|p| unsafe { *p.tensor.strides = i64::MIN }, ErrorKind::Shape),
    ];
    for (index, (corrupt, expected)) in cases.into_iter().enumerate() {
        let producer = Producer::from_range(8, &[2, 3]).strides(&[3, 1]).with_changes(corrupt);
        let deletions = producer.deletions.clone();
        assert_eq!(
            (get_error_kind(producer.import_versioned(Never)), deletions.get_count()),
            (expected, 1),
            "case {index}"
        );
    }
}

#[test]
fn from_dlpack_raw_rejects_null_pointer() {
    let null = ptr::null_mut::<DLManagedTensor>();
    assert_eq!(get_error_kind(unsafe { Tensor::from_dlpack_raw(null, Never) }), ErrorKind::Dlpack);
}

#[test]
fn from_dlpack_accepts_null_deleter() {
    let producer = Producer::from_range(2, &[2]);
    let mut managed =
        DLManagedTensor { dl_tensor: producer.tensor, manager_ctx: ptr::null_mut(), deleter: None };
    assert_eq!(
        collect_ints(&unsafe { Tensor::from_dlpack_raw(&raw mut managed, Never) }.unwrap()),
        [0, 1]
    );
    assert_eq!(producer.deletions.get_count(), 0);
}

#[test]
fn from_dlpack_runs_deleter_immediately_after_copy() {
    let mut bytes = vec![0xEE];
    bytes.extend([7i32, -9].iter().flat_map(|value| value.to_ne_bytes()));
    let misaligned =
        Producer::new(&bytes, DType::INT32, &[2]).with_changes(|p| p.tensor.byte_offset = 1);
    let aligned = Producer::new(&bytes[1..], DType::INT32, &[2]);
    for (producer, copy) in [(misaligned, IfNeeded), (aligned, Always)] {
        let deletions = producer.deletions.clone();
        let tensor = producer.import_versioned(copy).unwrap();
        assert_eq!((deletions.get_count(), collect_ints(&tensor)), (1, vec![7, -9]));
    }
}

#[test]
fn from_dlpack_applies_byte_offset_and_strides() {
    type Case<'a> = (&'a [i64], &'a [i64], u64, &'a [i32]);
    let cases: [Case; 5] = [
        (&[2, 2], &[2, 1], 8, &[2, 3, 4, 5]),
        (&[3, 2], &[1, 3], 0, &[0, 3, 1, 4, 2, 5]),
        (&[2, 3], &[-3, -1], 20, &[5, 4, 3, 2, 1, 0]),
        (&[2, 3], &[0, 2], 4, &[1, 3, 5, 1, 3, 5]),
        (&[], &[], 12, &[3]),
    ];
    for (shape, strides, offset, expected) in cases {
        let producer = Producer::from_range(6, shape)
            .strides(strides)
            .with_changes(|p| p.tensor.byte_offset = offset);
        let expected_data = producer.tensor.data.wrapping_byte_add(offset as usize);
        let tensor = producer.import_versioned(Never).unwrap();
        assert_eq!((tensor.data_ptr(), tensor.strides()), (expected_data.cast_const(), strides));
        assert_eq!(collect_ints(&tensor), expected);
    }
}

#[test]
fn from_dlpack_ignores_stride_of_unit_dimension() {
    for stride in [0, -5, 999, i64::MAX, i64::MIN] {
        let tensor = Producer::from_range(6, &[2, 1, 3])
            .strides(&[3, stride, 1])
            .import_versioned(Never)
            .unwrap();
        assert_eq!(tensor.as_slice::<i32>().unwrap(), [0, 1, 2, 3, 4, 5]);
    }
}

#[test]
fn from_dlpack_accepts_empty_tensor_with_null_data_and_any_strides() {
    let producer = Producer::from_range(0, &[1, 8, 0, 4]).strides(&[i64::MAX, -7, 0, 3]);
    let tensor =
        producer.with_changes(|p| p.tensor.data = ptr::null_mut()).import_versioned(Never).unwrap();
    assert_eq!(tensor.contiguous(Never).unwrap().as_slice::<i32>().unwrap(), [0; 0]);
    assert_eq!(tensor.deep_copy().unwrap().shape(), [1, 8, 0, 4]);
}

fn import_padded_tensor() -> Tensor {
    Producer::new(&[0xFC, 1, 2, 3, 4, 5], DType::INT4, &[3])
        .with_changes(|p| p.flags = DlpackFlags::IS_SUBBYTE_TYPE_PADDED)
        .import_versioned(Never)
        .unwrap()
}

#[test]
fn contiguous_packs_padded_import() {
    let tensor = import_padded_tensor();
    assert_eq!((tensor.is_padded(), tensor.nbytes()), (true, 3));
    assert_eq!(get_copy_reason(tensor.contiguous(Never)), CopyReason::Packing);
    assert_eq!(tensor.contiguous(IfNeeded).unwrap().as_bytes().unwrap(), [0x1C, 0x02]);
}

#[test]
fn padded_export_requires_versioned_dlpack() {
    let tensor = import_padded_tensor();
    assert_eq!(
        tensor.clone().into_dlpack(Never).unwrap().flags(),
        DlpackFlags::IS_SUBBYTE_TYPE_PADDED
    );
    assert_eq!(get_copy_reason(tensor.clone().into_dlpack_legacy(Never)), CopyReason::Packing);
    assert_eq!(get_copy_reason(tensor.as_dl_tensor()), CopyReason::Packing);
}

#[test]
fn from_dlpack_doubles_last_dimension_of_paired_float4() {
    let paired = DType::from_dlpack(17, 4, 2).unwrap();
    let bytes = [0x10, 0x32, 0x54, 0x76];
    let producer = Producer::new(&bytes, paired, &[2, 2]);
    let address = producer.tensor.data.cast_const();
    let tensor = producer.import_versioned(Never).unwrap();
    assert_eq!(
        (tensor.dtype(), tensor.shape(), tensor.data_ptr()),
        (DType::FLOAT4_E2M1FN, &[2, 4][..], address)
    );
    assert_eq!(Producer::new(&bytes, paired, &[]).import_versioned(Never).unwrap().shape(), [2]);
}

#[test]
fn pair_float4_halves_last_dimension() {
    let paired = DType::from_dlpack(17, 4, 2).unwrap();
    let tensor = Tensor::zeros(DType::FLOAT4_E2M1FN, &[2, 4]).unwrap();
    let paired_view = tensor.pair_float4().unwrap();
    assert_eq!(
        (paired_view.dtype(), paired_view.shape(), paired_view.strides()),
        (paired, &[2, 2][..], &[2, 1][..])
    );
}

#[test]
fn pair_float4_rejects_odd_row_length() {
    let tensor = Tensor::zeros(DType::FLOAT4_E2M1FN, &[2, 4]).unwrap();
    assert_eq!(
        get_error_kind(tensor.reshape(&[8, 1], Never).unwrap().pair_float4()),
        ErrorKind::Shape
    );
}

#[test]
fn from_dlpack_copies_transposed_paired_float4() {
    let paired = DType::from_dlpack(17, 4, 2).unwrap();
    let bytes = [0x10, 0x32, 0x54, 0x76];
    let transposed = || Producer::new(&bytes, paired, &[2, 2]).strides(&[1, 2]);
    assert_eq!(get_copy_reason(transposed().import_versioned(Never)), CopyReason::Strided);
    assert_eq!(
        transposed().import_versioned(IfNeeded).unwrap().as_bytes().unwrap(),
        [0x10, 0x54, 0x32, 0x76]
    );
}

#[test]
fn dlpack_round_trip_never_reads_device_memory() {
    // The pointer is unmapped, so a read would crash. CUDA uses addresses, and OpenCL handles.
    for (device, data, offset) in [(2, 0x1010, 0), (4, 0x1000, 16), (77, 0x1000, 16)] {
        let producer = Producer::from_range(0, &[4]).with_changes(|p| {
            (p.tensor.data, p.tensor.byte_offset) = (ptr::without_provenance_mut(0x1000), 16);
            (p.tensor.device.device_type, p.tensor.device.device_id) = (DLDeviceType(device), 1);
        });
        let mut tensor = producer.import_versioned(IfNeeded).unwrap();
        assert_eq!(get_error_kind(tensor.as_bytes()), ErrorKind::Device);
        assert_eq!(get_error_kind(tensor.deep_copy()), ErrorKind::Device);
        assert_eq!(get_error_kind(tensor.scalars()), ErrorKind::Device);
        assert_eq!(get_error_kind(tensor.fill_zero()), ErrorKind::Device);
        let managed = tensor.into_dlpack(Never).unwrap();
        let exported = unsafe { managed.tensor() };
        assert_eq!((exported.data.addr(), exported.byte_offset), (data, offset));
        assert_eq!((exported.device.device_type.0, exported.device.device_id), (device, 1));
    }
}

#[test]
fn dl_tensor_round_trip_borrows_memory() {
    let producer = Producer::from_range(6, &[3, 2]).strides(&[1, 3]);
    let view = unsafe { TensorView::from_dl_tensor(&producer.tensor) }.unwrap();
    assert_eq!(collect_ints(&view.deep_copy().unwrap()), [0, 3, 1, 4, 2, 5]);
    let dl_tensor = view.as_dl_tensor().unwrap();
    assert_eq!((dl_tensor.data, unsafe { *dl_tensor.strides.add(1) }), (producer.tensor.data, 3));
    assert_eq!(producer.deletions.get_count(), 0);
}
