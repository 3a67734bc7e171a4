//! Checks that any descriptor is rejected or imported with exactly one deleter call. An in-bounds
//! tensor is also read through every accessor under AddressSanitizer.
#![no_main]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dlferry::{CopyPolicy::*, *};
use dlpark::{DlpackFlags, ffi::*};

#[derive(Debug, arbitrary::Arbitrary)]
enum Number {
    Small(i8),
    Any(i64),
}

#[derive(Debug, arbitrary::Arbitrary)]
struct Descriptor {
    dtype: (u8, u8, u8),
    device: u8,
    flags: u8,
    byte_offset: Number,
    null_strides: bool,
    axes: Vec<(Number, Number)>,
}

impl Number {
    fn to_i64(&self) -> i64 {
        match *self {
            Self::Small(number) => number.into(),
            Self::Any(number) => number,
        }
    }
}

static DELETIONS: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" fn count_deletion(_: *mut DLManagedTensorVersioned) {
    DELETIONS.fetch_add(1, Relaxed);
}

/// Returns how many bits the tensor spans before and after its data pointer, or `None` if the
/// tensor is empty or too large to allocate.
fn compute_extent(shape: &[i64], strides: Option<&[i64]>, bits: i64) -> Option<(i64, i64)> {
    let (mut before, mut after, mut len) = (0i64, bits, 1i64);
    for (axis, &dim) in shape.iter().enumerate().rev() {
        let span = strides
            .map_or(len, |strides| strides[axis])
            .checked_mul(dim.checked_sub(1)?)?
            .checked_mul(bits)?;
        before = before.checked_sub(span.min(0))?;
        after = after.checked_add(span.max(0))?;
        len = len.checked_mul(dim).filter(|len| (1..20_000).contains(len))?;
    }
    (before.max(after) < 1 << 23).then_some((before, after))
}

libfuzzer_sys::fuzz_target!(|descriptor: Descriptor| {
    let (mut shape, mut strides): (Vec<_>, Vec<_>) =
        descriptor.axes.iter().map(|(dim, stride)| (dim.to_i64(), stride.to_i64())).unzip();
    let (code, bits, lanes) =
        (descriptor.dtype.0 % 20, descriptor.dtype.1, u16::from(descriptor.dtype.2 % 5));
    let flags = DlpackFlags::from_bits_retain(descriptor.flags.into());
    let element_bits = i64::from(bits) * i64::from(lanes);
    let width = if flags.contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED) {
        element_bits.max(8)
    } else {
        element_bits
    };
    let extent = compute_extent(&shape, (!descriptor.null_strides).then_some(&strides), width);
    let (before, after) = extent.map_or((0, 1), |(before, after)| {
        ((before as usize).div_ceil(8), (after as usize).div_ceil(8))
    });
    let mut memory = vec![0x5Au8; before + after];
    let (offset, device) =
        (descriptor.byte_offset.to_i64() as u64, u32::from(descriptor.device % 16));
    let mut managed = DLManagedTensorVersioned {
        version: DLPackVersion::CURRENT,
        manager_ctx: std::ptr::null_mut(),
        deleter: Some(count_deletion),
        flags,
        dl_tensor: DLTensor {
            data: memory.as_mut_ptr().wrapping_add(before).wrapping_sub(offset as usize).cast(),
            device: DLDevice { device_type: DLDeviceType(device), device_id: 0 },
            ndim: shape.len() as i32,
            dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
            shape: shape.as_mut_ptr(),
            strides: if descriptor.null_strides {
                std::ptr::null_mut()
            } else {
                strides.as_mut_ptr()
            },
            byte_offset: offset,
        },
    };
    let deletions = DELETIONS.load(Relaxed);
    // Without an extent the buffer is not allocated, so `Never` prevents a copy from reading it.
    if let Ok(tensor) = unsafe {
        Tensor::from_dlpack_raw(&raw mut managed, if extent.is_some() { IfNeeded } else { Never })
    } {
        drop((
            tensor.pair_float4(),
            tensor.reshape(&[tensor.len() as i64], Never),
            tensor.clone().into_dlpack_legacy(Never),
        ));
        if extent.is_some() && tensor.device().is_host() {
            let copy = tensor.deep_copy().unwrap();
            let format_values = |tensor: &Tensor| {
                Some(format!("{:?}", tensor.scalars().ok()?.take(50).collect::<Vec<_>>()))
            };
            assert_eq!(format_values(&copy), format_values(&tensor));
            assert_eq!(format_values(&tensor.unpack(Always).unwrap()), format_values(&tensor));
            assert_eq!(tensor.to_bytes(ByteOrder::Big, IfNeeded).unwrap().len(), copy.nbytes());
        }
        let exported = tensor.clone().into_dlpack(Never).unwrap();
        assert_eq!(unsafe { exported.tensor() }.ndim as usize, tensor.shape().len());
    }
    assert_eq!(DELETIONS.load(Relaxed), deletions + 1);
});
