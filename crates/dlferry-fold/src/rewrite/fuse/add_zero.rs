//! Removes `x + 0`, `x - 0`, `x * 1` and `x / 1`, regardless of the producer of `x`.
//!
//! The result may not be bit-identical: `x + 0` turns -0 into 0, and each operation quiets a
//! signaling NaN.

use super::{Fusion, RewriteContext};
use crate::rewrite::rules::neutral_operand::get_passthrough_operand;

pub fn find_fusion(context: &RewriteContext<'_>) -> Option<Fusion> {
    let operand =
        get_passthrough_operand(context, 0.0).or_else(|| get_passthrough_operand(context, -0.0))?;
    Some(Fusion::new(context, None, context.replace_output(operand)?))
}
