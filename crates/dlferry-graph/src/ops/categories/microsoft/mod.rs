//! The `com.microsoft` domain, which ONNX Runtime's optimizer and quantizer emit. These shape rules
//! let inference continue past such nodes.
//!
//! Pure operators are deduplicated. Simple ones that have a CPU kernel are also evaluated.

mod attention;
mod layers;
mod quantized;

use crate::ops::framework::Operator;

pub fn find_operator(name: &str) -> Option<Operator> {
    layers::find_operator(name)
        .or_else(|| attention::find_operator(name))
        .or_else(|| quantized::find_operator(name))
}
