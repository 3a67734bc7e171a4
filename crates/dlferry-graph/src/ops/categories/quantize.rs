//! Operators that convert between floats and their quantized or packed forms.

use crate::{
    facts::data_type,
    ops::framework::{
        Arithmetic, InferenceContext, Operator, Purity, context::to_symbols, infer_same_shape,
    },
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let make_dequantize = |shape| Operator::pure(shape).purity(|_, _| Purity::Dequantizes);
    let operator = match name {
        "QuantizeLinear" => Operator::pure(infer_quantize).arithmetic(Arithmetic::Pointwise),
        "DynamicQuantizeLinear" => Operator::pure(infer_dynamic_quantize),
        "DequantizeLinear" => make_dequantize(infer_dequantize),
        "DequantizePacked" => make_dequantize(infer_dequantize_packed),
        "Pack" => Operator::pure(infer_pack).sized_by_data(),
        "Unpack" => Operator::pure(infer_unpack),
        _ => return None,
    };
    Some(operator.dtype_by_rule())
}

fn get_output_dtype(context: &InferenceContext<'_>) -> Option<i32> {
    context.get_dtype_attribute("output_dtype").filter(|&dtype| dtype != data_type::UNDEFINED)
}

pub fn infer_quantize(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(match context.get_input(2) {
        Some(zero_point) => zero_point.dtype,
        None => get_output_dtype(context).unwrap_or(data_type::UINT8),
    });
    infer_same_shape(context)
}

pub fn infer_dequantize(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(get_output_dtype(context).unwrap_or(context.get_dtype(1)));
    infer_same_shape(context)
}

fn infer_dynamic_quantize(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(data_type::UINT8);
    context.set_output(1, data_type::FLOAT, []);
    context.set_output(2, data_type::UINT8, []);
    infer_same_shape(context)
}

fn infer_dequantize_packed(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(get_output_dtype(context).unwrap_or(data_type::FLOAT));
    context.set_shape(to_symbols(context.get_ints("shape")?))
}

/// Sets the output shape to the input shape, with `dim` along the packed axis.
fn set_packed_shape(context: &mut InferenceContext<'_>, dim: Sym) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    let axis = context.get_axis(-1, dims.len())?;
    dims[axis] = dim;
    context.set_shape(dims)
}

fn infer_pack(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(context.get_dtype_attribute("output_type").unwrap_or(data_type::UINT8));
    set_packed_shape(context, context.symbols.make_dim())
}

fn infer_unpack(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(data_type::UINT8);
    set_packed_shape(context, context.get_dim_from_input(1))
}
