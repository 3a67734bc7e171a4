//! Flags for running two models and comparing their outputs.

use std::ffi::OsString;

use super::{
    dims::{DimsArgument, parse_dims},
    parsers::parse_tolerance,
};

#[derive(clap::Args)]
pub(crate) struct CheckFlags {
    /// Run both models N times on identical inputs, and compare their outputs
    #[arg(long, value_name = "N")]
    pub check: Option<usize>,
    /// An input for --check to use instead of random data, in the syntax of `run --input`
    #[arg(short, long = "input", value_name = "NAME=FILE", requires = "check")]
    pub inputs: Vec<OsString>,
    /// Set a named input dimension for --check only, as in samples=16000
    #[arg(long = "check-dim", value_name = "NAME=N", value_parser = parse_dims, requires = "check")]
    pub check_dims: Vec<DimsArgument>,
    /// Relative tolerance for floating-point values [default: 0, or 1e-3 with --fuse]
    #[arg(long, value_name = "R", value_parser = parse_tolerance)]
    pub rtol: Option<f64>,
    /// Absolute tolerance for floating-point values [default: 0, or 1e-4 with --fuse]
    #[arg(long, value_name = "A", value_parser = parse_tolerance)]
    pub atol: Option<f64>,
}
