//! Device identifiers, equivalent to DLPack's `DLDevice`.

use std::{fmt, str::FromStr};

use crate::{Error, Result, bail, error};

// DLPack's device types.
const CPU: u32 = 1;
const CUDA: u32 = 2;
const CUDA_HOST: u32 = 3;
const ROCM: u32 = 10;
const ROCM_HOST: u32 = 11;
const CUDA_MANAGED: u32 = 13;
const ONEAPI: u32 = 14;

const NAMES: &[(u32, &str)] = &[
    (CUDA, "cuda"),
    (CUDA_HOST, "cuda_host"),
    (4, "opencl"),
    (7, "vulkan"),
    (8, "metal"),
    (9, "vpi"),
    (ROCM, "rocm"),
    (ROCM_HOST, "rocm_host"),
    (12, "ext_dev"),
    (CUDA_MANAGED, "cuda_managed"),
    (ONEAPI, "oneapi"),
    (15, "webgpu"),
    (16, "hexagon"),
    (17, "maia"),
    (18, "trn"),
    (19, "tpu"),
    (20, "tpu_host"),
    (21, "ascend"),
];

/// The device that a tensor's memory is on. `Display` and `FromStr` use names such as `cpu` and
/// `cuda:0`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    kind: u32,
    index: i32,
}

impl Device {
    /// Pageable host memory.
    pub const CPU: Self = Self { kind: CPU, index: 0 };
    /// Host memory that is pinned for CUDA.
    pub const CUDA_HOST: Self = Self { kind: CUDA_HOST, index: 0 };

    /// Returns the CUDA device with the ordinal `index`.
    pub const fn cuda(index: u16) -> Self {
        Self { kind: CUDA, index: index as i32 }
    }

    /// Returns the device for the fields of a `DLDevice`. An unknown `device_type` is accepted,
    /// since its memory is only passed through.
    ///
    /// # Errors
    /// `Device` if `device_type` is 0 or above `i32::MAX`, or a non-CPU `device_id` is negative.
    #[inline]
    pub fn from_dlpack(device_type: u32, device_id: i32) -> Result<Self> {
        match device_type {
            CPU => Ok(Self::CPU),
            2..0x8000_0000 if device_id >= 0 => Ok(Self { kind: device_type, index: device_id }),
            _ => bail!(
                Device,
                "expected a valid DLPack device, got type {device_type}, id {device_id}"
            ),
        }
    }

    /// Returns the type and id of the `DLDevice`.
    pub const fn to_dlpack(self) -> (u32, i32) {
        (self.kind, self.index)
    }

    /// Returns `true` for host memory, pinned or not. dlferry dereferences no other memory.
    pub const fn is_host(self) -> bool {
        matches!(self.kind, CPU | CUDA_HOST | ROCM_HOST)
    }

    /// Returns `true` for CUDA device memory, managed or not.
    #[doc(hidden)]
    pub const fn is_cuda(self) -> bool {
        matches!(self.kind, CUDA | CUDA_MANAGED)
    }

    /// Returns the `stream` argument of `__dlpack__` that selects the device's default stream.
    #[cfg(feature = "pyo3")]
    pub(crate) const fn default_stream(self) -> Option<usize> {
        match self.kind {
            CUDA | CUDA_MANAGED => Some(1),
            ROCM => Some(0),
            _ => None,
        }
    }

    /// Returns `true` if a data pointer on this device is an address. Otherwise it is an opaque
    /// handle, to which no offset can be added.
    #[doc(hidden)]
    pub const fn has_addresses(self) -> bool {
        self.is_host() || matches!(self.kind, CUDA | ROCM | CUDA_MANAGED | ONEAPI)
    }

    #[inline]
    pub(crate) fn check_host(self) -> Result<()> {
        if !self.is_host() {
            bail!(Device, "expected a tensor in host memory, got a tensor on {self}");
        }
        Ok(())
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Parses a device name case-insensitively. The index defaults to 0.
    fn from_str(text: &str) -> Result<Self> {
        let make_error = || {
            error!(InvalidArgument, r#"expected a device such as "cpu" or "cuda:0", got {text:?}"#)
        };
        let lowercase = text.to_ascii_lowercase();
        let (name, index) = lowercase.split_once(':').unwrap_or((&lowercase, "0"));
        let index: u16 = index.trim().parse().map_err(|_| make_error())?;
        let entry =
            NAMES.iter().chain(&[(CPU, "cpu")]).find(|(_, known_name)| *known_name == name.trim());
        let kind = match entry {
            Some(&(kind, _)) => kind,
            // An unnamed device type is printed as its number, such as `device99:0`.
            None => {
                let number = name.strip_prefix("device").ok_or_else(make_error)?;
                number.parse().map_err(|_| make_error())?
            }
        };
        Self::from_dlpack(kind, index.into())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::CPU {
            return f.write_str("cpu");
        }
        match NAMES.iter().find(|(kind, _)| *kind == self.kind) {
            Some((_, name)) => write!(f, "{name}:{}", self.index),
            None => write!(f, "device{}:{}", self.kind, self.index),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
