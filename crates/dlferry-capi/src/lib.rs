//! The C API. `include/dlferry.h` is generated from the public items of this crate.
//!
//! A fallible function runs its body in `status::catch_errors`, which converts an error or a panic
//! to a status code, and validates its pointers with the helpers in `arguments`. The doc comments
//! of public items are copied into the header, so they are written for C programmers.
//!
//! # Safety
//!
//! All functions share one pointer contract, which the header states: each pointer is either null
//! or valid for the use that its type and documentation describe. A null pointer is an error unless
//! the documentation allows it.
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod arguments;
mod bytes;
mod compare;
mod extract;
mod fold;
mod infer;
mod progress;
mod runtime;
mod session;
mod status;
mod tensor_io;
mod tensors;
mod value_info;
mod weights;
