//! Converts between DLPack devices and ONNX Runtime's `OrtMemoryInfo`.
#![allow(unsafe_code)]

use std::ffi::CStr;

use dlferry_bridge::{Device, Result, bail, error};
use once_cell::race::OnceBox;
use sys::{OrtAllocatorType::OrtDeviceAllocator, OrtMemType};

use crate::api::{Owned, create, get, sys};

/// DLPack device types and ONNX Runtime's names for their memory. Every version accepts the first
/// name of a type, and newer versions report the second.
const MEMORY_NAMES: [(u32, &CStr); 7] = [
    (CPU, c"Cpu"),
    (CUDA, c"Cuda"),
    (CUDA_HOST, c"CudaPinned"),
    (ROCM, c"Hip"),
    (ROCM_HOST, c"HipPinned"),
    (WEBGPU, c"WebGPU_Buffer"),
    (WEBGPU, c"WebGPU_Buf"),
];

// These are DLPack's device types.
const CPU: u32 = 1;
const CUDA: u32 = 2;
const CUDA_HOST: u32 = 3;
const ROCM: u32 = 10;
const ROCM_HOST: u32 = 11;
/// DLPack's `kDLExtDev`, for a device that has no type of its own.
const OTHER_DEVICE: u32 = 12;
const CUDA_MANAGED: u32 = 13;
const WEBGPU: u32 = 15;

/// NVIDIA's PCI vendor id.
const NVIDIA_VENDOR_ID: u32 = 0x10DE;

/// Returns the memory info of pageable host memory, which is never released.
#[inline]
pub(crate) fn get_host_info() -> Result<*const sys::OrtMemoryInfo> {
    static HOST: OnceBox<Owned<sys::OrtMemoryInfo>> = OnceBox::new();
    Ok(HOST.get_or_try_init(|| create_info(Device::CPU).map(Box::new))?.ptr())
}

pub(crate) fn create_info(device: Device) -> Result<Owned<sys::OrtMemoryInfo>> {
    let (kind, index) = device.to_dlpack();
    let kind = if kind == CUDA_MANAGED { CUDA } else { kind };
    let Some((_, name)) = MEMORY_NAMES.iter().find(|(candidate, _)| *candidate == kind) else {
        bail!(Device, "ONNX Runtime cannot use memory on {device}");
    };
    let is_pinned = device.is_host() && device != Device::CPU;
    let memory_type =
        if is_pinned { OrtMemType::OrtMemTypeCPUOutput } else { OrtMemType::OrtMemTypeDefault };
    // SAFETY: the name is a static C string.
    unsafe { create!(CreateMemoryInfo(name.as_ptr(), OrtDeviceAllocator, index, memory_type)) }
}

/// Creates a handle to the allocator of `session` for `device`. Fails if the session cannot use
/// `device`.
///
/// # Safety
/// `session` must be valid.
pub(crate) unsafe fn create_allocator(
    session: *const sys::OrtSession,
    device: Device,
) -> Result<Owned<sys::OrtAllocator>> {
    let info = create_info(device)?;
    // SAFETY: both arguments are valid.
    unsafe { create!(CreateAllocator(session, info.ptr())) }
        .map_err(|_| error!(Device, "the session has no execution provider for {device}"))
}

/// Returns the device of the tensor `value`.
///
/// # Safety
/// `value` must be a valid tensor.
#[inline]
pub(crate) unsafe fn get_value_device(value: *const sys::OrtValue) -> Result<Device> {
    // SAFETY: `value` owns the memory info and its name.
    unsafe {
        let info = get!(GetTensorMemoryInfo(value))?;
        let name = CStr::from_ptr(get!(MemoryInfoGetName(info))?);
        let kind = match MEMORY_NAMES.iter().find(|(_, candidate)| *candidate == name) {
            Some((CPU, _)) => return Ok(Device::CPU),
            Some((kind @ (CUDA_HOST | ROCM_HOST), _)) => return Device::from_dlpack(*kind, 0),
            Some((kind, _)) => *kind,
            None => {
                let mut class = 0i32;
                (ort::api().MemoryInfoGetDeviceType)(info, (&raw mut class).cast());
                if class == sys::OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU as i32 {
                    return Ok(Device::CPU);
                }
                // A plugin may use another name for CUDA memory.
                match (ort::api().MemoryInfoGetVendorId)(info) {
                    NVIDIA_VENDOR_ID => CUDA,
                    _ => OTHER_DEVICE,
                }
            }
        };
        Device::from_dlpack(kind, get!(MemoryInfoGetId(info))?)
    }
}
