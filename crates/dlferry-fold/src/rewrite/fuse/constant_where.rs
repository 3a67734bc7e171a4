//! Removes a Where with a uniform condition, even if the selected input may contain -0.
//!
//! The result may not be bit-identical: ONNX Runtime's kernel may turn a selected -0 into 0.

use super::{Fusion, RewriteContext};
use crate::rewrite::rules::constant_where::select_input;

pub fn find_fusion(context: &RewriteContext<'_>) -> Option<Fusion> {
    Some(Fusion::new(context, None, select_input(context, |_, _| true)?))
}
