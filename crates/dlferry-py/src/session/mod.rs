//! `dlferry.Session`, the classes that its methods use, and loading ONNX Runtime.

pub(crate) mod arrays;
pub(crate) mod cancel_token;
pub(crate) mod class;
pub(crate) mod metadata;
pub(crate) mod node_arg;
mod run;
pub(crate) mod runtime;
