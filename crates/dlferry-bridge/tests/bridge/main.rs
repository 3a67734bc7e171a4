//! Tests of the bridge's public API. They pass on hosts of either byte order.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod casts;
mod devices;
mod dtypes;
mod export;
mod import;
mod layouts;
mod producer;
mod slices;
mod tensors;

use dlferry_bridge::{CopyReason, ErrorKind, Result};

#[track_caller]
fn get_error_kind<T>(result: Result<T>) -> ErrorKind {
    result.err().expect("expected an error, got `Ok`").kind()
}

#[track_caller]
fn get_copy_reason<T>(result: Result<T>) -> CopyReason {
    match get_error_kind(result) {
        ErrorKind::CopyRequired(reason) => reason,
        other => panic!("expected `CopyRequired`, got {other:?}"),
    }
}
