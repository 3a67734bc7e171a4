//! Device name parsing, and host copies through a `DeviceOwner`. The CUDA driver is not loaded.

use std::ptr;

use dlferry_bridge::{
    CopyPolicy::*,
    internal::{DeviceOwner, attach_device_owner},
    *,
};

use crate::get_error_kind;

#[test]
fn device_parse_round_trips_display() {
    for device_type in 1..=21 {
        let device = Device::from_dlpack(device_type, 3).unwrap();
        assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    }
}

#[test]
fn device_parse_ignores_case_and_whitespace() {
    for text in ["cuda", "CUDA:0", " cuda : 0\n"] {
        assert_eq!(text.parse::<Device>().unwrap(), Device::cuda(0));
    }
    assert_eq!("CPU:0".parse::<Device>().unwrap(), Device::CPU);
}

#[test]
fn device_parse_rejects_invalid_names() {
    for text in ["", "gpu", "cuda:", "cuda:-1", "cuda:0:1", "0"] {
        assert_eq!(get_error_kind(text.parse::<Device>()), ErrorKind::InvalidArgument);
    }
}

/// A device owner whose host copy is the stored tensor.
struct MockOwner(Tensor);

impl DeviceOwner for MockOwner {
    fn copy_to_host(&self, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

/// Creates a CUDA tensor at an unmapped address, so that any read would crash.
fn make_cuda_tensor() -> Tensor {
    let parts = RawParts::new(ptr::without_provenance(0x1000), DType::INT32, &[2, 2]);
    unsafe { Tensor::from_raw_parts(parts.device(Device::cuda(0)), Access::Writable, (), Never) }
        .unwrap()
}

#[test]
fn to_host_returns_host_tensor_unchanged() {
    let values = Tensor::from_vec(vec![1i32, 2, 3, 4], &[2, 2]).unwrap();
    assert_eq!(values.to_host().unwrap().data_ptr(), values.data_ptr());
}

#[test]
fn to_host_uses_device_owner_for_whole_tensor() {
    let values = Tensor::from_vec(vec![1i32, 2, 3, 4], &[2, 2]).unwrap();
    let owned = attach_device_owner(make_cuda_tensor(), MockOwner(values.clone()));
    let flat = owned.reshape(&[4], Never).unwrap().to_host().unwrap();
    assert_eq!((flat.shape(), flat.data_ptr()), (&[4][..], values.data_ptr()));
}

#[test]
fn to_host_accepts_empty_view() {
    let owned = attach_device_owner(make_cuda_tensor(), MockOwner(make_cuda_tensor()));
    assert!(owned.slice_axis(0, 1..1, Never).unwrap().to_host().unwrap().is_empty());
}

#[test]
fn to_host_fails_without_valid_owner_copy() {
    let values = Tensor::from_vec(vec![1i32, 2, 3, 4], &[2, 2]).unwrap();
    let flat = values.reshape(&[4], Never).unwrap();
    let owned = attach_device_owner(make_cuda_tensor(), MockOwner(values));
    let uncopyable = [
        make_cuda_tensor(),
        owned.permute(&[1, 0]).unwrap(),
        owned.slice_axis(0, ..1, Never).unwrap(),
        attach_device_owner(make_cuda_tensor(), MockOwner(flat)),
        attach_device_owner(make_cuda_tensor(), MockOwner(make_cuda_tensor())),
    ];
    for tensor in uncopyable {
        assert_eq!(get_error_kind(tensor.to_host()), ErrorKind::Device);
    }
}
