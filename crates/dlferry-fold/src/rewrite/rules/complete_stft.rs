//! Adds the missing last axis to the signal input of an STFT.
//!
//! Exporters omit that axis for a real signal. ONNX Runtime assumes a dimension of 1, but onnx's
//! checker rejects the model once the rank is inferable, so an Unsqueeze makes the axis explicit.

use dlferry_graph::{
    graph::{Edit, NewNode},
    ops::Kind,
};

use super::{RewriteContext, context::make_int_list};

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !context.has_kind(Kind::Stft) {
        return None;
    }
    let signal = context.input(0)?;
    if context.get_dims(signal)?.len() != 2 {
        return None;
    }
    let unsqueeze = NewNode::new("Unsqueeze", [signal.into(), make_int_list(&[2])?]);
    Some(vec![Edit::SetInput(0, unsqueeze.into())])
}
