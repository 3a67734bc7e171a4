//! Input dimensions whose name is an expression over other input dimensions, such as
//! `past_sequence_length + sequence_length`.

use dlferry_bridge::Dim;
use dlferry_codec::proto::ValueInfoProto;
use foldhash::{HashMap, HashSet};

use crate::{
    protos::{decode_text, is_placeholder_dim},
    symbols::{InferenceMode, Sym, Symbols, is_name_character},
};

/// The name that many published decoders declare for the length of their attention mask.
const MASK_LENGTH_NAME: &str = "past_sequence_length + 1";
/// The actual length of that attention mask.
const MASK_LENGTH: &str = "past_sequence_length + sequence_length";

/// Iterates over the dimension names of `inputs`, including those inside an optional or a sequence.
/// Placeholders are omitted, and a name is listed once for each occurrence.
pub fn iter_dim_names(inputs: &[ValueInfoProto]) -> impl Iterator<Item = &str> {
    let layers = inputs.iter().flat_map(|input| {
        std::iter::successors(input.r#type.as_ref(), |declared| {
            let optional = declared.optional_type.as_ref().map(|optional| &optional.elem_type);
            let sequence = declared.sequence_type.as_ref().map(|sequence| &sequence.elem_type);
            optional.or(sequence)?.as_ref()
        })
    });
    let shapes = layers.filter_map(|declared| declared.tensor_type.as_ref()?.shape.as_ref());
    let names = shapes.flat_map(|shape| &shape.dim).map(|dim| decode_text(&dim.dim_param));
    names.filter(|name| !is_placeholder_dim(name))
}

/// Returns whether `name` can be an operand of an expression.
pub fn is_identifier(name: &str) -> bool {
    name.chars().all(is_name_character)
}

/// Names each dynamic dimension of the tensors in `inputs` that has no name or a placeholder, as in
/// `x.shape[2]`. The placeholders in `kept_names` are not replaced.
pub fn name_unnamed_dims(inputs: &mut [ValueInfoProto], kept_names: &[&str]) {
    for input in inputs {
        let name = decode_text(&input.name);
        let Some(declared) = input.r#type.as_mut().filter(|_| !name.is_empty()) else { continue };
        let inner = declared.optional_type.as_mut().and_then(|inner| inner.elem_type.as_mut());
        let tensor = inner.map_or(declared.tensor_type.as_mut(), |t| t.tensor_type.as_mut());
        let dims = tensor.and_then(|tensor| tensor.shape.as_mut()).map(|shape| &mut shape.dim);
        for (axis, dim) in dims.into_iter().flatten().enumerate() {
            let dim_name = decode_text(&dim.dim_param);
            if dim.dim_value.is_none_or(|value| value < 0)
                && is_placeholder_dim(dim_name)
                && !kept_names.contains(&dim_name)
            {
                dim.dim_value = None;
                dim.dim_param = Some(format!("{name}.shape[{axis}]").into());
            }
        }
    }
}

/// Parses the dimension name `name` as an expression. Returns `None` if it is not an expression
/// over names that `resolve_name` resolves, or if it is negative.
pub fn parse_dim_expression(
    name: &str,
    symbols: &Symbols,
    resolve_name: &dyn Fn(&str) -> Option<Sym>,
) -> Option<Sym> {
    let parse = |text| symbols.parse(text, resolve_name);
    let corrected = if name == MASK_LENGTH_NAME { parse(MASK_LENGTH) } else { None };
    let parsed = corrected.or_else(|| parse(name));
    parsed.filter(|&symbol| symbols.is_named(symbol) && !symbols.is_negative(symbol))
}

/// Evaluates each dimension name of `inputs` that is an expression over their other names, with the
/// operand values that `get_value` returns.
///
/// The result maps an expression to `Dim::Fixed` if its operands determine it, and otherwise to the
/// remaining expression as `Dim::Named`. An expression with a negative value is omitted.
pub fn evaluate_dim_expressions(
    inputs: &[ValueInfoProto],
    get_value: &dyn Fn(&str) -> Option<i64>,
) -> HashMap<String, Dim> {
    let symbols = &Symbols::new(InferenceMode::AssumeValid);
    let names: HashSet<&str> = iter_dim_names(inputs).collect();
    // The declaration order of the symbols determines the order of the formatted terms.
    for name in iter_dim_names(inputs) {
        symbols.get_named_dim(name);
    }
    let resolve_name = |name: &str| {
        let get_symbol = || get_value(name).map_or_else(|| symbols.get_named_dim(name), Sym::Known);
        names.contains(name).then(get_symbol)
    };
    let evaluate = |&name: &&str| {
        let dim = match parse_dim_expression(name, symbols, &resolve_name)? {
            Sym::Known(value) => Dim::Fixed(value),
            symbol => Dim::Named(symbols.format_expression(symbol)?),
        };
        Some((name.to_owned(), dim))
    };
    names.iter().filter(|name| !is_identifier(name)).filter_map(evaluate).collect()
}
