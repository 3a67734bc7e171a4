//! The producer side of DLPack's Python protocol.
//!
//! A CPU tensor that is requested without `stream` or `dl_device` is wrapped in a capsule directly.
//! Every other request takes the slow path, which synchronizes streams and may copy between
//! devices.
#![allow(unsafe_code)]

use dlpark::DlpackFlags;
use pyo3::prelude::*;

use super::{
    capsules::{make_legacy_capsule, make_versioned_capsule},
    errors::{OrBufferError, to_buffer_error},
    gil::detach_if_large,
    import::copy_on_device,
    producer::{self, Producer},
    pytorch,
    shutdown::CallGuard,
};
use crate::{
    Access, CopyPolicy, CopyReason, DType, Device, Result, Tensor, bail,
    device::cuda::Cuda,
    dlpack::{DLManagedTensorVersioned, Managed},
    error,
};

/// The `stream` value that disables synchronization.
const NO_STREAM: i64 = -1;

/// The arguments of `__dlpack__`, as the array API standard defines them.
#[derive(Debug, Default)]
pub struct ExportOptions<'py> {
    /// The consumer's stream.
    stream: Option<Bound<'py, PyAny>>,
    /// The newest DLPack version that the consumer supports. `None` selects a legacy capsule.
    max_version: Option<(u32, u32)>,
    /// The type and id of the requested device.
    dl_device: Option<(u32, i32)>,
    /// `true` forces a copy, and `false` forbids one.
    copy: Option<bool>,
}

impl<'py> ExportOptions<'py> {
    /// Creates the options from the arguments of `__dlpack__`, in the standard's order.
    ///
    /// Pass `stream` unchanged. The protocol makes the consumer responsible for its validity,
    /// because no library can validate a stream handle.
    #[inline]
    pub fn new(
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> Self {
        Self { stream, max_version, dl_device, copy }
    }
}

/// Exports `tensor` as a DLPack capsule. Use it to implement `__dlpack__` for your own class, and
/// implement `__dlpack_device__` as `tensor.device().to_dlpack()`.
///
/// Unless `copy` is false, a tensor with a negative stride is copied, because PyTorch aborts the
/// process when it imports one. An imported read-only array is copied for PyTorch, which ignores
/// the read-only flag.
///
/// # Errors
/// Raises `BufferError` if `stream` or `dl_device` is invalid, a required copy is forbidden, or a
/// device operation fails, and `MemoryError` if a copy cannot be allocated.
#[inline]
pub fn to_capsule<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    options: &ExportOptions<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let copy = options.copy.or_else(|| is_copied_by_default(py, tensor).then_some(true));
    if tensor.device() == Device::CPU && options.stream.is_none() && options.dl_device.is_none() {
        return export_tensor(py, tensor.clone(), options.max_version, copy.into());
    }
    export_across_devices(py, tensor, options, copy)
}

#[inline]
fn is_copied_by_default(py: Python<'_>, tensor: &Tensor) -> bool {
    let is_protected = tensor.is_readonly() && tensor.shared.access != Access::ReadOnly;
    tensor.strides().iter().any(|&stride| stride < 0)
        || (is_protected && tensor.device().is_host() && pytorch::is_caller(py))
}

/// Exports `tensor` for the `stream` and `dl_device` of `options`. `copy` overrides `options.copy`.
#[cold]
fn export_across_devices<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    options: &ExportOptions<'py>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    let _guard = CallGuard::start(py);
    let ExportOptions { max_version, dl_device, .. } = *options;
    let device = tensor.device();
    let stream = &options.stream.as_ref().into_pyobject(py)?;
    let target = match dl_device {
        Some((device_type, device_id)) => {
            Device::from_dlpack(device_type, device_id).or_buffer_error()?
        }
        None => device,
    };
    check_stream(stream, target).or_buffer_error()?;
    // PyTorch rejects the pinned-memory device types, and exports its pinned tensors as CPU memory.
    if device.is_host() && (target == Device::CPU || dl_device.is_none()) {
        return export_tensor(py, tensor.as_cpu_tensor()?, max_version, copy.into());
    }
    if target == device && (copy != Some(true) || device.is_host()) {
        order_stream(tensor, stream)?;
        return export_tensor(py, tensor.clone(), max_version, copy.into());
    }
    if copy == Some(false) {
        return Err(to_buffer_error(error!(
            Device,
            "moving from {device} to {target} needs a copy, which is not allowed with `copy=False`"
        )));
    }
    let has_cuda_path = device.is_host() || Cuda::for_device(device).is_some();
    let copy = if target == device {
        let copy = copy_on_device(py, tensor, None)?;
        order_stream(&copy, stream)?;
        copy
    } else if target == Device::CPU || has_cuda_path {
        py.detach(|| tensor.to_device(target)).or_buffer_error()?
    } else {
        return Producer::get_unchanged_producer(py, tensor)?.export_copy(
            stream,
            max_version,
            Some(target),
        );
    };
    export_copied_tensor(py, copy, max_version)
}

fn check_stream(stream: &Bound<'_, PyAny>, device: Device) -> Result<()> {
    let stream_id = stream.extract::<i64>().ok();
    if device == Device::CPU && !stream.is_none() && stream_id != Some(NO_STREAM) {
        bail!(InvalidArgument, "`stream` must be None for a tensor on the CPU, got {stream}");
    }
    if device.is_cuda()
        && stream_id.is_some_and(|stream_id| stream_id == 0 || stream_id < NO_STREAM)
    {
        bail!(
            InvalidArgument,
            "a CUDA `stream` must be None, -1, 1, 2 or a handle (0 is ambiguous), got {stream}"
        );
    }
    Ok(())
}

/// Makes the consumer's `stream` wait for pending writes to `tensor`, unless it is [`NO_STREAM`].
fn order_stream(tensor: &Tensor, stream: &Bound<'_, PyAny>) -> PyResult<()> {
    if stream.extract::<i64>().ok() == Some(NO_STREAM) {
        return Producer::from_tensor(tensor)
            .map_or(Ok(()), |producer| producer.require_memory(stream.py()));
    }
    producer::make_stream_wait(tensor, stream)
}

/// Makes the default stream wait for pending writes to a device tensor.
pub fn order_default_stream(py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
    if tensor.device().is_host() {
        return Ok(());
    }
    let _guard = CallGuard::start(py);
    producer::make_stream_wait(tensor, &py.None().into_bound(py))
}

#[inline]
fn export_tensor(
    py: Python<'_>,
    tensor: Tensor,
    max_version: Option<(u32, u32)>,
    copy: CopyPolicy,
) -> PyResult<Bound<'_, PyAny>> {
    let version = max_version.unwrap_or((0, 0));
    let is_legacy = version.0 == 0;
    let may_copy =
        copy == CopyPolicy::Always || tensor.is_padded() || (is_legacy && tensor.is_readonly());
    let nbytes = if may_copy { tensor.nbytes() } else { 0 };
    if is_legacy {
        let managed =
            detach_if_large(py, nbytes, || tensor.into_dlpack_legacy(copy)).or_buffer_error()?;
        return make_legacy_capsule(py, managed);
    }
    let managed = detach_if_large(py, nbytes, || to_versioned_dlpack(tensor, version, copy))
        .or_buffer_error()?;
    make_versioned_capsule(py, managed)
}

/// Exports `copy` with the `IS_COPIED` flag, which tells the consumer that it is the only owner.
fn export_copied_tensor(
    py: Python<'_>,
    copy: Tensor,
    max_version: Option<(u32, u32)>,
) -> PyResult<Bound<'_, PyAny>> {
    if max_version.is_none_or(|version| version.0 == 0) {
        return export_tensor(py, copy, None, CopyPolicy::IfNeeded);
    }
    if copy.device().is_host() && (copy.is_padded() || copy.is_readonly()) {
        return export_tensor(py, copy, max_version, CopyPolicy::Always);
    }
    let managed =
        pair_float4_elements(copy).export_versioned(DlpackFlags::IS_COPIED).or_buffer_error()?;
    make_versioned_capsule(py, managed)
}

/// Converts `tensor` to a managed tensor for a consumer that supports DLPack `version`.
#[inline]
pub fn to_versioned_dlpack(
    tensor: Tensor,
    version: (u32, u32),
    mut copy: CopyPolicy,
) -> Result<Managed<DLManagedTensorVersioned>> {
    // The flag for padded elements was added in DLPack 1.1.
    if tensor.is_padded() && version < (1, 1) {
        copy.must_copy(Some(CopyReason::Packing))?;
        copy = CopyPolicy::Always;
    }
    pair_float4_elements(tensor).into_dlpack(copy)
}

/// Pairs float4 elements, as PyTorch requires. A consumer that supports one lane can split them.
#[inline]
fn pair_float4_elements(tensor: Tensor) -> Tensor {
    if tensor.dtype() == DType::FLOAT4_E2M1FN {
        tensor.pair_float4().unwrap_or(tensor)
    } else {
        tensor
    }
}
