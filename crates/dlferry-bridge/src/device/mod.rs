//! Devices: their identifiers, synchronization, and copies between them.

pub(crate) mod cuda;
pub(crate) mod id;
pub(crate) mod owner;
pub(crate) mod transfer;
