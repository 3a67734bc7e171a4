//! Copies the elements of a device tensor, at any strides, to contiguous memory.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    ops::Range,
    ptr,
};

use super::{
    context::{Cuda, get_or_create_handle, to_address},
    driver::{Address, Handle, get_output},
};
use crate::{
    Device, Result,
    kernels::gather::Plan,
    tensor::{descriptor::Descriptor, layout::MAX_RANK},
};

const KERNEL_SOURCE: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("gather.ptx"), "\0").as_bytes()) {
        Ok(source) => source,
        Err(_) => panic!("gather.ptx contains a NUL character"),
    };
const MAX_UNIT_BYTES: u64 = 16;
const THREADS_PER_BLOCK: u32 = 256;
const MAX_BLOCK_COUNT: u64 = 1 << 16;

/// The parameter of the kernel in `gather.ptx`.
#[derive(Clone, Copy)]
#[repr(C)]
struct GatherParameters {
    source: Address,
    target: Address,
    first_unit: u64,
    unit_count: u64,
    unit_bytes: u32,
    rank: u32,
    /// The length and the byte stride of each axis, innermost first. Every axis but the first has
    /// two or more elements, so an addressable tensor has fewer than `MAX_RANK` of those.
    axes: [[i64; 2]; MAX_RANK],
}

const _: () = assert!(size_of::<GatherParameters>() == 1064);

/// The elements of a device tensor, addressed as the bytes of its contiguous form.
pub(crate) struct DeviceSource {
    pub(super) device: Device,
    pub(super) nbytes: usize,
    address: Address,
    /// `None` if the elements are contiguous.
    strided: Option<Box<GatherParameters>>,
}

impl DeviceSource {
    /// Describes `nbytes` contiguous bytes at `data`.
    pub fn from_bytes(device: Device, data: *const u8, nbytes: usize) -> Self {
        Self { device, nbytes, address: to_address(data), strided: None }
    }

    /// Describes a tensor's elements. Returns `None` for strided packed sub-byte elements, which
    /// are not byte-addressable.
    pub fn from_descriptor(descriptor: &Descriptor) -> Option<Self> {
        let layout = &descriptor.layout;
        let source = Self::from_bytes(descriptor.device, descriptor.data, layout.size.nbytes);
        if layout.contiguous {
            return Some(source);
        }
        let bits = descriptor.to_raw_parts().get_storage_bits();
        if !bits.is_multiple_of(8) {
            return None;
        }
        let plan = Plan::new(layout.shape(), &layout.get_byte_strides(bits / 8), bits / 8);
        // The unit is the largest power of two that divides every address and length.
        let combined_bits = plan
            .axes()
            .fold(source.address | plan.width() as u64 | MAX_UNIT_BYTES, |bits, (_, stride)| {
                bits | stride as u64
            });
        let unit_bytes = 1 << combined_bits.trailing_zeros();
        let mut parameters = Box::new(GatherParameters {
            source: source.address,
            target: 0,
            first_unit: 0,
            unit_count: 0,
            unit_bytes: unit_bytes as u32,
            rank: 1 + plan.axes().len() as u32,
            axes: [[0; 2]; MAX_RANK],
        });
        parameters.axes[0] = [plan.width() as i64 / unit_bytes, unit_bytes];
        for (axis, (len, stride)) in parameters.axes[1..].iter_mut().zip(plan.axes().rev()) {
            *axis = [len as i64, stride as i64];
        }
        Some(Self { strided: Some(parameters), ..source })
    }

    pub fn is_contiguous(&self) -> bool {
        self.strided.is_none()
    }
}

impl Cuda {
    /// Copies all of `source` to `target` on the default stream, and waits for the copy.
    ///
    /// # Safety
    /// As for [`Self::enqueue_gather`].
    pub(crate) unsafe fn gather_elements(
        &self,
        source: &DeviceSource,
        target: *mut u8,
    ) -> Result<()> {
        if source.nbytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller upholds this function's contract.
        self.with_context(source.device, || unsafe {
            self.enqueue_gather(source, 0..source.nbytes, target, Self::DEFAULT_STREAM)?;
            self.driver.cuStreamSynchronize(Self::DEFAULT_STREAM)
        })
    }

    /// Queues a copy of the bytes `range` of `source` to `target`, in the current context.
    ///
    /// # Safety
    /// The source and `range.len()` bytes at `target` must stay valid until the copy is complete.
    /// For a strided source, `target` must be pinned or on the same device, and both `target` and
    /// `range.start` must be multiples of 16.
    pub(super) unsafe fn enqueue_gather(
        &self,
        source: &DeviceSource,
        range: Range<usize>,
        target: *mut u8,
        stream: Handle,
    ) -> Result<()> {
        let (target, start) = (to_address(target), range.start as u64);
        let Some(parameters) = &source.strided else {
            // SAFETY: the caller upholds this function's contract.
            return unsafe {
                self.driver.cuMemcpyAsync(target, source.address + start, range.len(), stream)
            };
        };
        let unit_bytes = u64::from(parameters.unit_bytes);
        let (first_unit, unit_count) = (start / unit_bytes, range.len() as u64 / unit_bytes);
        let mut parameters = GatherParameters { target, first_unit, unit_count, ..**parameters };
        let block_count = unit_count.div_ceil(THREADS_PER_BLOCK.into()).min(MAX_BLOCK_COUNT) as u32;
        // SAFETY: the kernel takes this one parameter, which the launch copies. It reads only the
        // source's elements, and writes only the target.
        unsafe {
            let kernel =
                get_or_create_handle(&self.get_state(source.device)?.gather_kernel, |kernel| {
                    let image = KERNEL_SOURCE.as_ptr();
                    let module = get_output(|module| self.driver.cuModuleLoadData(module, image))?;
                    self.driver.cuModuleGetFunction(kernel, module, c"gather".as_ptr())
                })?;
            let mut pointers = [(&raw mut parameters).cast::<c_void>()];
            let (pointers, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
            #[rustfmt::skip]
            let result = self.driver.cuLaunchKernel(
                kernel, block_count, 1, 1, THREADS_PER_BLOCK, 1, 1, 0, stream, pointers, extra,
            );
            result
        }
    }
}
