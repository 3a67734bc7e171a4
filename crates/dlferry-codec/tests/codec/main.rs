//! Tests of the codec's public API. Messages are encoded by hand, so the tests are independent of
//! the host's byte order.

mod checkpoints;
mod editing;
mod external;
mod files;
mod inputs;
mod models;
mod overwrite;
mod reference_decoder;
mod sparse;
mod tensors;
mod wire;

use std::path::Path;

use dlferry_bridge::{ByteOrder, CopyPolicy, ErrorKind, Result, Tensor};
use dlferry_codec::{ExternalData, SaveOptions};

/// Zero-copy decoding of multi-byte elements requires a little-endian host.
const CAN_SHARE_MEMORY: bool = cfg!(target_endian = "little");

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, fragments: &[&str]) {
    let error = result.err().expect("expected an error, got `Ok`");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        fragments.iter().all(|fragment| error.to_string().contains(fragment)),
        "expected the message to contain all of {fragments:?}, got: {error}"
    );
}

fn to_little_endian(tensor: &Tensor) -> Vec<u8> {
    tensor.to_bytes(ByteOrder::Little, CopyPolicy::IfNeeded).unwrap().as_bytes().unwrap().to_vec()
}

fn format_values(tensor: &Tensor) -> String {
    tensor.scalars().unwrap().map(|value| value.to_string()).collect::<Vec<_>>().join(" ")
}

/// Returns the sorted file names in `directory`.
fn list_file_names(directory: &Path) -> Vec<String> {
    let entries = directory.read_dir().unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn make_external_options() -> SaveOptions {
    SaveOptions::new().external_data(ExternalData::Always)
}
