//! Shape and Size.

use crate::{
    facts::{Contents, data_type},
    ops::framework::{InferenceContext, Kind, Operator},
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let operator = match name {
        "Shape" => Operator::pure(infer_shape)
            .kind(Kind::Shape)
            .elements(|context, _, _| Some(get_selected_dims(context)?.into())),
        "Size" => Operator::pure(|context| context.set_shape([]))
            .elements(|context, _, _| Some(vec![context.symbols.product(context.get_dims(0)?)])),
        _ => return None,
    };
    Some(operator.dtype(data_type::INT64))
}

/// Returns the input dimensions that the `start` and `end` attributes of a Shape select.
fn get_selected_dims<'a>(context: &InferenceContext<'a>) -> Option<&'a [Sym]> {
    let dims = context.get_dims(0)?;
    let rank = dims.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamp(context.get_int("start").unwrap_or(0));
    let end = clamp(context.get_int("end").unwrap_or(rank));
    Some(&dims[start..end.max(start)])
}

fn infer_shape(context: &mut InferenceContext<'_>) -> Option<()> {
    if let Some(dims) = get_selected_dims(context) {
        return context.set_shape([Sym::Known(dims.len() as i64)]);
    }
    context.set_rank(1)?;
    if context.node.attribute.is_empty() {
        context.outputs[0].contents = Contents::ShapeOf(context.get_input(0)?.unranked?);
    }
    Some(())
}
