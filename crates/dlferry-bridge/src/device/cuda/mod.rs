//! Synchronization, memory and copies on CUDA devices.
//!
//! Every call runs in the device's primary context, which PyTorch, CuPy, JAX and ONNX Runtime use
//! too, and restores the thread's current context afterwards.

mod context;
mod driver;
mod gather;
mod staging;

pub(crate) use context::DeviceMemory;
pub use context::{Cuda, CurrentDevice, Event};
pub use driver::find_loaded_library;
pub(crate) use gather::DeviceSource;
