//! Reads weights from a file to a device.

use dlferry_bridge::{CopyPolicy, Device, Result, Value, internal::read_to_device};

use super::contents::RawWeight;
use crate::Weights;

impl Weights {
    /// Reads the weight `name` to `device`, which is the CPU or a CUDA device. Strings stay on the
    /// host.
    ///
    /// Several threads read the file into pinned buffers while the device copies them, so a weight
    /// that is stored as raw bytes is never entirely in host memory.
    ///
    /// # Errors
    /// The errors of [`get`](Self::get) and
    /// [`Tensor::to_device`](dlferry_bridge::Tensor::to_device).
    pub fn get_on_device(&self, name: &str, device: Device) -> Result<Value> {
        let raw_weight = match device {
            Device::CPU => None,
            _ => self.contents.get_raw_weight(self.get_item(name)?)?,
        };
        let tensor = match raw_weight {
            Some(RawWeight { dtype, shape, payload }) => {
                read_to_device(dtype, &shape, device, &|offset, buffer| {
                    payload.read_at(offset, buffer)
                })
            }
            None => match self.get(name, CopyPolicy::IfNeeded)? {
                Value::Tensor(tensor) => tensor.to_device(device),
                strings => return Ok(strings),
            },
        };
        tensor.map(Value::Tensor).map_err(|error| error.context(format_args!("tensor {name:?}")))
    }
}
