//! A mock DLPack producer that counts the calls of its deleter.

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use dlferry_bridge::{CopyPolicy, DType, Result, Tensor, dlpack::*};
use dlpark::{DlpackFlags, ffi::*};

#[derive(Clone, Default)]
pub struct DeletionCounter(Arc<AtomicUsize>);

impl DeletionCounter {
    pub fn get_count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

pub struct Producer {
    memory: Vec<u64>,
    shape: Vec<i64>,
    strides: Vec<i64>,
    pub tensor: DLTensor,
    pub flags: DlpackFlags,
    pub major: u32,
    pub deletions: DeletionCounter,
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.memory.fill(u64::MAX);
        self.deletions.0.fetch_add(1, Ordering::SeqCst);
    }
}

unsafe extern "C" fn delete_managed_tensor<M: ManagedTensorBase>(managed: *mut M) {
    unsafe { drop(Box::from_raw(Box::from_raw(managed).manager_ctx().cast::<Producer>())) }
}

impl Producer {
    pub fn new(bytes: &[u8], dtype: DType, shape: &[i64]) -> Self {
        let mut memory = vec![0u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut memory)[..bytes.len()].copy_from_slice(bytes);
        let mut shape = shape.to_vec();
        let (code, bits, lanes) = dtype.to_dlpack();
        let tensor = DLTensor {
            data: memory.as_mut_ptr().cast(),
            device: DLDevice { device_type: DLDeviceType::CPU, device_id: 0 },
            ndim: shape.len() as i32,
            dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
            shape: if shape.is_empty() { ptr::null_mut() } else { shape.as_mut_ptr() },
            strides: ptr::null_mut(),
            byte_offset: 0,
        };
        let (flags, deletions) = (DlpackFlags::empty(), DeletionCounter::default());
        Self { memory, shape, strides: Vec::new(), tensor, flags, major: 1, deletions }
    }

    /// Creates an int32 tensor whose buffer contains `0..len`.
    pub fn from_range(len: i32, shape: &[i64]) -> Self {
        Self::new(bytemuck::cast_slice(&(0..len).collect::<Vec<_>>()), DType::INT32, shape)
    }

    pub fn strides(mut self, strides: &[i64]) -> Self {
        assert_eq!(strides.len(), self.shape.len());
        self.strides = strides.to_vec();
        self.tensor.strides = self.strides.as_mut_ptr();
        self
    }

    pub fn with_changes(mut self, modifier: impl FnOnce(&mut Self)) -> Self {
        modifier(&mut self);
        self
    }

    pub fn import_versioned(self, copy: CopyPolicy) -> Result<Tensor> {
        let managed = DLManagedTensorVersioned {
            version: DLPackVersion { major: self.major, minor: 4 },
            deleter: Some(delete_managed_tensor),
            flags: self.flags,
            dl_tensor: self.tensor,
            manager_ctx: Box::into_raw(Box::new(self)).cast(),
        };
        unsafe { Tensor::from_dlpack_raw(Box::into_raw(Box::new(managed)), copy) }
    }

    pub fn import_legacy(self, copy: CopyPolicy) -> Result<Tensor> {
        let managed = DLManagedTensor {
            dl_tensor: self.tensor,
            deleter: Some(delete_managed_tensor),
            manager_ctx: Box::into_raw(Box::new(self)).cast(),
        };
        unsafe { Tensor::from_dlpack_raw(Box::into_raw(Box::new(managed)), copy) }
    }
}
