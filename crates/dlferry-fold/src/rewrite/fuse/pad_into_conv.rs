//! Fuses a Pad that adds zeros along only the spatial axes into the `pads` of the following Conv.

use dlferry_codec::proto::AttributeProto;
use dlferry_graph::{
    graph::{NewNode, Operand},
    ops::{Kind, get_pads_per_axis},
    symbols::Sym,
};

use super::{Fusion, RewriteContext};

pub fn find_fusion(context: &RewriteContext<'_>) -> Option<Fusion> {
    let conv = context.match_editable(Kind::Conv)?;
    let pad = conv.get_producer(0)?.match_editable(Kind::Pad)?;
    let rank = conv.get_dims(conv.input(1)?)?.len();
    let added = get_zero_pads(&pad, rank)?;
    let (before, after) = added.split_at(rank);
    // A Conv cannot pad its batch axis or its channel axis.
    if *before.get(..2)? != [0, 0] || after[..2] != [0, 0] {
        return None;
    }
    let mut pads = [&before[2..], &after[2..]].concat();
    let conv_pads = conv.read_node(|inference| match inference.get_string("auto_pad") {
        None | Some(b"NOTSET") => {
            Some(inference.get_ints("pads").map_or(vec![0; pads.len()], <[i64]>::to_vec))
        }
        Some(b"VALID") => Some(vec![0; pads.len()]),
        Some(_) => None,
    })?;
    if conv_pads.len() != pads.len()
        || pads.iter().chain(&conv_pads).any(|&count| !(0..1 << 30).contains(&count))
    {
        return None;
    }
    for (count, conv_count) in pads.iter_mut().zip(conv_pads) {
        *count += conv_count;
    }
    let inputs = [pad.input(0)?].into_iter().chain(conv.node().inputs().skip(1));
    let fused_conv = NewNode::from_template(&conv.node().proto, inputs.map(Operand::from))
        .without("auto_pad")
        .with(AttributeProto::ints("pads", pads));
    Some(Fusion::new(&pad, Some(&conv), vec![fused_conv.into()]))
}

/// Returns the leading pad count of each axis, then the trailing counts, if `pad` adds only zeros.
fn get_zero_pads(pad: &RewriteContext<'_>, rank: usize) -> Option<Vec<i64>> {
    if pad.input(2).is_some_and(|fill| !pad.is_filled_with(fill, 0.0)) {
        return None;
    }
    pad.read_node(|inference| {
        let is_constant = inference.get_string("mode").is_none_or(|mode| mode == b"constant");
        if !is_constant || inference.get_float("value").is_some_and(|fill| fill != 0.0) {
            return None;
        }
        get_pads_per_axis(inference, rank)?.into_iter().map(Sym::known).collect()
    })
}
