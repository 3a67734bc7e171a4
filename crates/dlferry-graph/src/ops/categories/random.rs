//! Operators that generate random numbers.

use dlferry_codec::proto::{AttributeProto, NodeProto};

use super::generate::infer_like_input;
use crate::{
    facts::{Fact, data_type},
    ops::framework::{InferenceContext, Operator, Purity, context::to_symbols, infer_same_shape},
    protos::{NodeExt, is_default_domain},
    symbols::Sym,
};

/// The input index of Dropout's `training_mode`.
const TRAINING_MODE: usize = 2;

pub fn find_operator(name: &str) -> Option<Operator> {
    let make_random = |shape| Operator::shape_only(shape).purity(|_, _| Purity::Random);
    Some(match name {
        "Bernoulli" | "RandomNormalLike" | "RandomUniformLike" => make_random(infer_like_input),
        "RandomNormal" | "RandomUniform" => make_random(infer_from_attributes),
        "Multinomial" => make_random(infer_multinomial),
        // The no-op rule is applied only to pure nodes, which excludes training mode.
        "Dropout" => Operator::pure(infer_dropout).purity(get_dropout_purity).no_op(|_| Some(0)),
        _ => return None,
    })
}

/// Returns a `seed` attribute that makes `node` deterministic across sessions, or `None` if `node`
/// already has a seed or is not random.
pub fn make_seed_attribute(node: &NodeProto) -> Option<AttributeProto> {
    if !is_default_domain(&node.domain) || node.attribute("seed").is_some() {
        return None;
    }
    match node.op() {
        "Dropout" => (node.input.len() > TRAINING_MODE).then(|| AttributeProto::int("seed", 1)),
        name => find_operator(name).map(|_| AttributeProto::float("seed", 1.0)),
    }
}

fn infer_from_attributes(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(context.get_dtype_attribute("dtype").unwrap_or(data_type::FLOAT));
    context.set_shape(to_symbols(context.get_ints("shape")?))
}

fn infer_multinomial(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(context.get_dtype_attribute("dtype").unwrap_or(data_type::INT32));
    let [batch, _] = context.get_dims_with_rank(0)?;
    context.set_shape([batch, context.get_int("sample_size").unwrap_or(1).into()])
}

fn infer_dropout(context: &mut InferenceContext<'_>) -> Option<()> {
    // Before opset 12, ONNX Runtime may leave the mask empty.
    if context.opset >= 12
        && let Some(dims) = context.get_dims(0)
    {
        context.set_output(1, data_type::BOOL, dims);
    }
    infer_same_shape(context)
}

fn get_dropout_purity(inputs: &[Option<&Fact>], _: usize) -> Purity {
    match inputs.get(TRAINING_MODE) {
        Some(Some(mode)) if mode.integers() != Some(&[Sym::Known(0)]) => Purity::Random,
        _ => Purity::Pure,
    }
}
