//! Fuses a Mul by a scalar constant into the weight of its only consumer, if that is a Conv,
//! ConvTranspose, Gemm or MatMul.

use dlferry_graph::{
    graph::{Edit, NewNode, Operand},
    ops::Kind,
};

use super::{Fusion, RewriteContext, can_scale, estimate_scale_memory};

pub fn find_fusion(context: &RewriteContext<'_>) -> Option<Fusion> {
    if !matches!(context.kind(), Kind::Conv | Kind::ConvTranspose | Kind::Gemm | Kind::MatMul) {
        return None;
    }
    let mul = context.get_exclusive_producer(0)?.match_editable(Kind::Mul)?;
    let (input_index, factor) = mul.split_constant_operand()?;
    let (data, weight) = (mul.input(input_index)?, context.input(1)?);
    if !context.get_dims(factor)?.is_empty()
        || !context.is_editable()
        || !can_scale(context, weight, context.get_max_magnitude(factor)?)
    {
        return None;
    }
    let scaled = NewNode::new("Mul", [weight.into(), factor.into()]);
    let edits = vec![Edit::SetInput(0, data.into()), Edit::SetInput(1, Operand::from(scaled))];
    Some(Fusion {
        memory: estimate_scale_memory(context, weight)?,
        ..Fusion::new(&mul, Some(context), edits)
    })
}
