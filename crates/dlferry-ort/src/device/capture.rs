//! Checks the runs of a provider that captures a graph, such as a CUDA graph.
//!
//! Such a provider records the kernels of the first run with their addresses, and replays them. A
//! later run on other memory would silently read the old inputs and leave its outputs unwritten.

use std::collections::BTreeMap;

use dlferry_bridge::{Device, Result, Tensor, bail};
use once_cell::race::OnceBox;

use crate::{Request, run::request::Source};

/// A tensor's device, address and shape.
type Location = (Device, usize, Vec<i64>);

/// The memory locations of the first run's inputs and output buffers, by name.
#[derive(Default)]
pub(crate) struct Capture {
    first_run: OnceBox<BTreeMap<String, Location>>,
    scratch_buffers: OnceBox<Vec<Tensor>>,
}

macro_rules! get_location {
    ($tensor:expr) => {
        ($tensor.device(), $tensor.data_ptr().addr(), $tensor.shape().to_vec())
    };
}

fn format_location(location: Option<&Location>) -> String {
    match location {
        Some((device, address, shape)) => format!("shape {shape:?} at {address:#x} on {device}"),
        None => "no tensor".to_owned(),
    }
}

impl Capture {
    /// Returns the scratch buffers that the graph writes instead of the caller's buffers. The first
    /// run creates them with `allocate`.
    pub fn get_scratch_buffers(
        &self,
        allocate: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<&[Tensor]> {
        Ok(self.scratch_buffers.get_or_try_init(|| allocate().map(Box::new))?)
    }

    pub fn check_request(&self, request: &Request<'_>, returns_outputs: bool) -> Result<()> {
        const REQUIREMENT: &str = "the provider captures a graph, so each run needs its inputs \
            and output buffers on the device, in the same memory and shapes as the first";
        if returns_outputs {
            bail!(InvalidArgument, "a requested output has no buffer: {REQUIREMENT}");
        }
        let inputs = request.inputs.iter().map(|(name, input)| {
            let location = match &input.0 {
                Source::Tensor(tensor) => Some(get_location!(tensor)),
                Source::View(view) => Some(get_location!(view)),
                Source::Value(value) => value.as_tensor().ok().map(|tensor| get_location!(tensor)),
            };
            (*name, location)
        });
        let buffers = request.buffers.iter().flat_map(|buffer| {
            let names = [Some(buffer.output), buffer.input].into_iter().flatten();
            names.map(|name| (name, Some(get_location!(buffer.view))))
        });
        let mut locations = BTreeMap::new();
        for (name, location) in inputs.chain(buffers) {
            match location {
                Some(location) if !location.0.is_host() => {
                    locations.insert(name.to_owned(), location)
                }
                Some((device, ..)) => bail!(
                    InvalidArgument,
                    "tensor {name:?} is not on the device, but on {device}: {REQUIREMENT}"
                ),
                None => {
                    bail!(InvalidArgument, "input {name:?} is not a numeric tensor: {REQUIREMENT}")
                }
            };
        }
        let first_run = self.first_run.get_or_init(|| Box::new(locations.clone()));
        for name in locations.keys().chain(first_run.keys()) {
            if locations.get(name) != first_run.get(name) {
                let [expected, actual] =
                    [first_run.get(name), locations.get(name)].map(format_location);
                bail!(
                    InvalidArgument,
                    "tensor {name:?} differs from the first run's: expected {expected}, got {actual}; \
                     {REQUIREMENT}"
                );
            }
        }
        Ok(())
    }
}
