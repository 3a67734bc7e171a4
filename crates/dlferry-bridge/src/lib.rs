//! The tensor type of dlferry, with zero-copy DLPack import and export.
//!
//! A [`Tensor`] has a dtype, a device, a validated layout and a reference-counted buffer. A
//! [`TensorView`] borrows its memory instead. Every call that may copy takes a [`CopyPolicy`].
//!
//! ```
//! use dlferry::{CopyPolicy, Tensor};
//!
//! let tensor = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! let address = tensor.data_ptr();
//! let managed = tensor.into_dlpack(CopyPolicy::Never)?;
//! // SAFETY: the export keeps its memory alive.
//! let imported = unsafe { Tensor::from_dlpack(managed, CopyPolicy::Never)? };
//! assert_eq!(imported.data_ptr(), address);
//! assert_eq!(imported.as_slice::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), dlferry::Error>(())
//! ```
//!
//! # Memory safety
//!
//! Safe Rust cannot access freed, misaligned or concurrently written memory through this crate.
//! Foreign code that shares a buffer must not write to it while a Rust slice of it exists.

mod copy_policy;
mod copy_reason;
mod device;
pub mod dlpack;
mod error;
mod kernels;
mod memory;
mod process;
#[cfg(feature = "pyo3")]
pub mod python;
mod tensor;
mod value;

pub use copy_policy::CopyPolicy;
pub use copy_reason::CopyReason;
pub use device::id::Device;
pub use error::{Error, ErrorKind, Result};
pub use tensor::{
    byte_order::ByteOrder,
    dtype::{DType, DTypeKind},
    element::Element,
    owned::Tensor,
    raw_parts::RawParts,
    scalar::Scalar,
    storage::Access,
    strings::StringTensor,
    view::{TensorView, TensorViewMut},
};
pub use value::{
    MapKey, Value,
    value_type::{Dim, ValueInfo, ValueType},
};

/// Unstable items for the other dlferry crates.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        device::{
            cuda::{Cuda, CurrentDevice, Event, find_loaded_library},
            owner::{DeviceOwner, attach_device_owner, get_device_owner},
            transfer::read_to_device,
        },
        kernels::parallel::{for_each, get_thread_count, try_for_each},
        memory::pool::{Block, PoolHandle},
        process::fork::{
            ForkSafeMutex, Process, StaticLock, UninheritedFile, install_fork_handlers,
        },
        tensor::{
            indexing::{Index, index_tensor, reshape_view, to_read_only},
            layout::{MAX_RANK, Size},
            strings::StringBuffer,
        },
    };

    /// Items that dlferry's Python package uses in addition to the public `python` module.
    #[cfg(feature = "pyo3")]
    pub mod python {
        pub use crate::python::{
            buffer_export::{TensorBuffer, copy_to_array_if_small, get_buffer_format},
            buffer_import::Buffer,
            cuda_array::get_cuda_array_interface,
            dispatch::import_array,
            errors::{OrBufferError, from_exception, get_type_name, set_exception_module},
            export::{order_default_stream, to_versioned_dlpack},
            gil::{LARGE_COPY_BYTES, detach_if_large},
            import::{ImportOptions, from_dlpack, get_declared_device, reimport_tensor},
            import_result::ImportResult,
            numpy::{as_array, get_numpy_dtype},
            once::{Interned, LazyModule},
            ownership::{make_writable_if_unshared, release_tensor},
            producer::{detach_if_on_device, to_host},
            pytorch::forbid_resize,
            shutdown::{CallGuard, is_exit_waiting_for_this_call, register_exit_hook},
            strings::{
                append_string, decode_string, from_string_array, share_unicode_array,
                to_string_array,
            },
        };
    }
}
