//! Fuses a two-dimensional matrix product and an Add into a Gemm, if the addend does not broadcast
//! the product to a larger shape.

use dlferry_graph::{graph::NewNode, ops::Kind, symbols::Sym};

use super::{Fusion, RewriteContext, floats};

pub fn find_fusion(context: &RewriteContext<'_>) -> Option<Fusion> {
    let context = context.match_editable(Kind::Add)?;
    [0, 1].into_iter().find_map(|input_index| fuse_with_product(&context, input_index))
}

fn fuse_with_product(context: &RewriteContext<'_>, input_index: usize) -> Option<Fusion> {
    let product =
        context.get_exclusive_producer(input_index).filter(RewriteContext::is_editable)?;
    let (lhs, rhs) = (product.input(0)?, product.input(1)?);
    let result = product.output()?;
    let addend = context.input(1 - input_index)?;
    let inputs = [lhs.into(), rhs.into(), addend.into()];
    let proto = &product.node().proto;
    let gemm = match product.kind() {
        Kind::MatMul if context.can_add_operator_for(result) => NewNode::new("Gemm", inputs),
        Kind::Gemm if product.input(2).is_none() => {
            NewNode::from_template(proto, inputs).without("beta")
        }
        _ => return None,
    };
    if context.get_dims(lhs)?.len() != 2 || context.get_dims(rhs)?.len() != 2 {
        return None;
    }
    let result_dims = context.get_dims(result)?;
    // An Add can broadcast the product, but a Gemm broadcasts only the addend.
    let fits = |(&addend_dim, &result_dim): (&Sym, &Sym)| {
        addend_dim == result_dim
            || addend_dim == Sym::Known(1)
            || context.symbols.is_at_least(result_dim, 2)
    };
    let dims = context.get_dims(addend).filter(|dims| dims.len() <= 2)?;
    if !dims.iter().rev().zip(result_dims.iter().rev()).all(fits)
        || !floats::is_fusable(context.get_fact(result).dtype)
    {
        return None;
    }
    Some(Fusion::new(context, Some(&product), vec![gemm.with_name_from(proto).into()]))
}
