//! Execution providers in plugin libraries.
//!
//! A plugin is registered with the environment, which then lists the devices (`OrtEpDevice`) that
//! its providers have found. Appending one of those devices to a session's options selects its
//! provider.
#![allow(unsafe_code)]

use std::{
    path::{Path, PathBuf},
    ptr,
};

use dlferry_bridge::{Error, Result, bail, internal::ForkSafeMutex};
use ort::{AsPointer, environment::Environment};

use super::load_lock::LoadLock;
use crate::api::{KeyValueArrays, Owned, call, read_c_string, sys, to_c_string, to_os_path};

/// The option that selects a provider's device: by its CUDA ordinal if it has one, and otherwise by
/// its index among that provider's devices.
const DEVICE_KEY: &str = "device_id";

static REGISTRY: ForkSafeMutex<Registry> =
    ForkSafeMutex::new(Registry { plugins: Vec::new(), devices_before_load: None });

struct Registry {
    /// The name and path of each registered plugin.
    plugins: Vec<(String, PathBuf)>,
    /// A snapshot that is set while a plugin loads, which reallocates the environment's device
    /// list. The lock is not held during the load, since a plugin may fork, and a fork waits for
    /// the lock.
    devices_before_load: Option<Vec<ProviderDevice>>,
}

/// A device that a provider has found.
#[derive(Clone)]
struct ProviderDevice {
    provider: String,
    cuda_ordinal: Option<usize>,
    device: *const sys::OrtEpDevice,
}

// SAFETY: an `OrtEpDevice` is immutable, and none is ever removed.
unsafe impl Send for ProviderDevice {}

pub(super) fn register_plugin(environment: &Environment, name: &str, path: &Path) -> Result<()> {
    // ONNX Runtime would resolve a relative path against its own directory.
    let file = std::path::absolute(path).map_err(|cause| Error::io(path, cause))?;
    file.metadata().map_err(|cause| Error::io(path, cause))?;
    let (env, c_name) = (environment.ptr().cast_mut(), to_c_string(name)?);
    let _load_lock = LoadLock::acquire()?;
    let mut registry = REGISTRY.lock();
    match registry.plugins.iter().find(|(registered, _)| registered == name) {
        Some((_, registered)) if *registered == file => return Ok(()),
        Some((_, registered)) => {
            bail!(Name, "plugin name {name:?} is already registered for {}", registered.display())
        }
        None => {}
    }
    registry.devices_before_load = Some(registry.list_devices(environment)?);
    drop(registry);
    // SAFETY: the environment is valid, and ONNX Runtime copies both strings.
    let result = unsafe {
        call!(RegisterExecutionProviderLibrary(env, c_name.as_ptr(), to_os_path(&file).as_ptr()))
    };
    let mut registry = REGISTRY.lock();
    registry.devices_before_load = None;
    result.map_err(|error| error.context(path.display()))?;
    registry.plugins.push((name.into(), file));
    Ok(())
}

pub(crate) fn has_registered_plugin() -> bool {
    !REGISTRY.lock().plugins.is_empty()
}

impl Registry {
    fn list_devices(&self, environment: &Environment) -> Result<Vec<ProviderDevice>> {
        if let Some(devices) = &self.devices_before_load {
            return Ok(devices.clone());
        }
        let (api, mut list, mut len) = (ort::api(), ptr::null(), 0);
        // SAFETY: the list has `len` devices, and belongs to the environment. A missing key is
        // null.
        unsafe {
            call!(GetEpDevices(environment.ptr(), &mut list, &mut len))?;
            let describe_device = |device| {
                let metadata = (api.EpDevice_EpMetadata)(device);
                let ordinal = (api.GetKeyValue)(metadata, c"cuda_device_id".as_ptr());
                ProviderDevice {
                    provider: read_c_string((api.EpDevice_EpName)(device)),
                    cuda_ordinal: read_c_string(ordinal).parse().ok(),
                    device,
                }
            };
            Ok((0..len).map(|index| describe_device(*list.add(index))).collect())
        }
    }
}

/// Returns the provider name of each device, so a name may repeat.
pub(super) fn list_providers(environment: &Environment) -> Result<impl Iterator<Item = String>> {
    Ok(REGISTRY.lock().list_devices(environment)?.into_iter().map(|device| device.provider))
}

/// Returns the value of the option `device_id`.
pub(crate) fn get_device_id(settings: &[(String, String)]) -> &str {
    settings.iter().rfind(|(key, _)| key == DEVICE_KEY).map_or("0", |(_, id)| id)
}

/// Returns the device among one provider's `devices` that `device_id` selects.
fn select_device<'a>(devices: &'a [ProviderDevice], device_id: &str) -> Result<&'a ProviderDevice> {
    let iter_ids =
        || devices.iter().enumerate().map(|(index, device)| device.cuda_ordinal.unwrap_or(index));
    match iter_ids().position(|id| device_id.trim().parse() == Ok(id)) {
        Some(index) => Ok(&devices[index]),
        None => {
            let ids: Vec<_> = iter_ids().collect();
            bail!(Device, "{DEVICE_KEY} must be one of {ids:?}, got {device_id:?}")
        }
    }
}

/// Appends the plugin provider `name` to `options`.
pub(crate) fn append_plugin_provider(
    environment: &Environment,
    options: &Owned<sys::OrtSessionOptions>,
    name: &str,
    settings: &[(String, String)],
) -> Result<()> {
    let mut devices = REGISTRY.lock().list_devices(environment)?;
    devices.retain(|device| device.provider == name);
    let device = &select_device(&devices, get_device_id(settings))?.device;
    let settings = KeyValueArrays::new(settings.iter().filter(|(key, _)| key != DEVICE_KEY))?;
    let (keys, values, len) = settings.as_raw_parts();
    let env = environment.ptr().cast_mut();
    // SAFETY: every argument is valid, and `keys` and `values` each contain `len` C strings.
    unsafe {
        call!(SessionOptionsAppendExecutionProvider_V2(
            options.ptr(),
            env,
            device,
            1,
            keys,
            values,
            len
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn select_device_uses_cuda_ordinal_regardless_of_list_order() {
        let devices = [2, 0].map(|ordinal| ProviderDevice {
            provider: "CUDAExecutionProvider".into(),
            cuda_ordinal: Some(ordinal),
            device: ptr::null(),
        });
        assert_eq!(select_device(&devices, "0").unwrap().cuda_ordinal, Some(0));
        assert_eq!(select_device(&devices, "2").unwrap().cuda_ordinal, Some(2));
        assert!(select_device(&devices, "1").is_err());
    }
}
