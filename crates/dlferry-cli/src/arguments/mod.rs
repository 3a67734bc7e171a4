//! Flags and value parsers that several subcommands share.

pub(crate) mod check;
pub(crate) mod dims;
pub(crate) mod input_value;
pub(crate) mod inputs;
pub(crate) mod multi_value;
pub(crate) mod parsers;
