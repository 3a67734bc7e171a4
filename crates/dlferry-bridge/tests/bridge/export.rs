use dlferry_bridge::{CopyPolicy::*, *};
use dlpark::DlpackFlags;

use crate::{get_copy_reason, producer::Producer};

fn make_owned_tensor() -> Tensor {
    Tensor::from_vec(vec![1u8, 2, 3], &[3]).unwrap()
}

#[test]
fn dlpack_export_writability_matches_access() {
    let original = make_owned_tensor();
    let writable = make_owned_tensor().into_writable(Never).unwrap();
    let import_with_flags = |flags| {
        Producer::from_range(3, &[3])
            .with_changes(|p| p.flags = flags)
            .import_versioned(Never)
            .unwrap()
    };
    let make_read_only =
        || Tensor::from_bytes([1, 2, 3], DType::UINT8, &[3], ByteOrder::Little, Never).unwrap();
    // Each case has a constructor, whether Rust can write, and whether a DLPack consumer can.
    let cases: [(&dyn Fn() -> Tensor, bool, bool); 6] = [
        (&make_owned_tensor, true, true),
        (&|| import_with_flags(DlpackFlags::empty()), false, true),
        (&|| writable.clone(), false, true),
        (&|| original.clone(), false, false),
        (&make_read_only, false, false),
        (&|| import_with_flags(DlpackFlags::READ_ONLY), false, false),
    ];
    for (case_index, (make_tensor, is_rust_writable, is_consumer_writable)) in
        cases.into_iter().enumerate()
    {
        assert_eq!(make_tensor().as_bytes_mut().is_ok(), is_rust_writable, "case {case_index}");

        let tensor = make_tensor();
        let address = tensor.data_ptr();
        let versioned = tensor.into_dlpack(Never).unwrap();
        assert_eq!(unsafe { versioned.tensor() }.data.cast_const(), address);
        assert_eq!(
            !versioned.flags().contains(DlpackFlags::READ_ONLY),
            is_consumer_writable,
            "case {case_index}"
        );

        let tensor = make_tensor();
        let address = tensor.data_ptr();
        let legacy = tensor.into_dlpack_legacy(IfNeeded).unwrap();
        assert_eq!(
            unsafe { legacy.tensor() }.data.cast_const() == address,
            is_consumer_writable,
            "case {case_index}"
        );
        if !is_consumer_writable {
            assert_eq!(
                get_copy_reason(make_tensor().into_dlpack_legacy(Never)),
                CopyReason::ReadOnly
            );
        }
    }
}

#[test]
fn into_dlpack_describes_layout_with_zero_byte_offset() {
    let producer = Producer::from_range(6, &[2, 2])
        .strides(&[1, 2])
        .with_changes(|p| p.tensor.byte_offset = 4);
    let expected_data = producer.tensor.data.wrapping_byte_add(4);
    let raw = producer.import_versioned(Never).unwrap().into_dlpack(Never).unwrap().into_raw();
    let managed = unsafe { *raw };
    let tensor = managed.dl_tensor;
    assert_eq!(
        (managed.version.major, tensor.data, tensor.byte_offset, tensor.ndim),
        (1, expected_data, 0, 2)
    );
    assert_eq!(unsafe { [*tensor.shape, *tensor.strides, *tensor.strides.add(1)] }, [2, 1, 2]);
    assert_eq!((tensor.device.device_type.0, tensor.dtype.code.0, tensor.dtype.bits), (1, 0, 32));
    unsafe { managed.deleter.unwrap()(raw) };
}

#[test]
fn into_dlpack_keeps_producer_alive_until_deleter_runs() {
    let producer = Producer::from_range(6, &[2, 2]);
    let deletions = producer.deletions.clone();
    let raw = producer.import_versioned(Never).unwrap().into_dlpack(Never).unwrap().into_raw();
    let managed = unsafe { *raw };
    assert_eq!(deletions.get_count(), 0);
    unsafe { managed.deleter.unwrap()(raw) };
    assert_eq!(deletions.get_count(), 1);
}

#[test]
fn into_dlpack_flags_forced_copy_as_copied_and_writable() {
    let tensor = make_owned_tensor();
    let managed = tensor.clone().into_dlpack(Always).unwrap();
    assert_eq!(managed.flags(), DlpackFlags::IS_COPIED);
    let copy = unsafe { Tensor::from_dlpack(managed, Never) }.unwrap();
    assert_ne!(copy.data_ptr(), tensor.data_ptr());
    assert_eq!(copy.as_bytes().unwrap(), [1, 2, 3]);
}

#[test]
fn as_bytes_mut_fails_while_export_exists() {
    let mut tensor = make_owned_tensor();
    let managed = tensor.clone().into_dlpack(Never).unwrap();
    assert_eq!(get_copy_reason(tensor.as_bytes_mut()), CopyReason::Shared);
    drop(managed);
    assert!(tensor.as_bytes_mut().is_ok());
}

#[test]
fn dlpack_round_trip_shares_memory_for_every_dtype_and_rank() {
    let unnamed_dtypes = [(2, 32, 4), (2, 128, 1), (0, 1, 1), (3, 64, 1)];
    let unnamed_dtypes =
        unnamed_dtypes.map(|(code, bits, lanes)| DType::from_dlpack(code, bits, lanes).unwrap());
    for dtype in DType::all().chain(unnamed_dtypes) {
        for shape in [&[][..], &[0, 3], &[3, 3], &[1, 2, 1, 2, 1, 2, 3]] {
            let tensor = Tensor::zeros(dtype, shape).unwrap();
            let address = tensor.data_ptr();
            let tensor =
                unsafe { Tensor::from_dlpack(tensor.into_dlpack_legacy(Never).unwrap(), Never) }
                    .unwrap();
            let tensor =
                unsafe { Tensor::from_dlpack(tensor.into_dlpack(Never).unwrap(), Never) }.unwrap();
            assert_eq!(
                (tensor.dtype(), tensor.shape(), tensor.data_ptr()),
                (dtype, shape, address)
            );
        }
    }
}

#[test]
fn deleter_catches_panic_in_owner_drop() {
    struct PanickingOwner(std::sync::mpsc::Sender<()>);
    impl Drop for PanickingOwner {
        fn drop(&mut self) {
            self.0.send(()).unwrap();
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let (sender, receiver) = std::sync::mpsc::channel();
    let parts = RawParts::new(c"x".as_ptr().cast(), DType::UINT8, &[1]);
    let tensor =
        unsafe { Tensor::from_raw_parts(parts, Access::ReadOnly, PanickingOwner(sender), Never) };
    drop(tensor.unwrap().into_dlpack(Never).unwrap());
    assert_eq!(receiver.iter().count(), 1);
}
