//! Operators that reorder elements.

use dlferry_bridge::{DType, Result, Value, bail};
use dlferry_codec::proto::NodeProto;

use crate::{
    facts::{Fact, MAX_ELEMENTS},
    ops::framework::{
        InferenceContext, Kind, NativeInputs, NativeKernel, Operator,
        context::normalize_axes,
        elements::{TrackedInput, generate_elements},
        infer_same_shape,
    },
    symbols::Sym,
};

/// The minimum output size at which the native kernel is several times faster than ONNX Runtime's.
const MIN_NATIVE_BYTES: u64 = 4 << 20;

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "Transpose" => Operator::pure(infer_transpose)
            .kind(Kind::Transpose)
            .elements(infer_transpose_elements)
            .no_op(match_identity_permutation)
            .native(NativeKernel { is_worthwhile: is_large, run: run_transpose })
            .rearranges_elements(),
        "DepthToSpace" => Operator::pure(infer_depth_to_space),
        "SpaceToDepth" => Operator::pure(infer_space_to_depth),
        "ReverseSequence" => Operator::pure(infer_same_shape),
        _ => return None,
    })
}

/// Returns the input axis that corresponds to each output axis of a Transpose.
pub fn get_permutation(context: &InferenceContext<'_>) -> Option<Vec<usize>> {
    let rank = context.get_dims(0).map(<[Sym]>::len);
    let Some(perm) = context.get_ints("perm") else { return Some((0..rank?).rev().collect()) };
    // An empty `perm` may also mean the default permutation, unless the input is a scalar.
    let has_valid_len = rank.map_or(!perm.is_empty(), |rank| rank == perm.len());
    if !has_valid_len || perm.len() > MAX_ELEMENTS || perm.iter().any(|&axis| axis < 0) {
        return None;
    }
    normalize_axes(perm, perm.len())
}

fn infer_transpose(context: &mut InferenceContext<'_>) -> Option<()> {
    let input = context.get_input(0)?;
    if !context.symbols.is_in_subgraph()
        && let Some((perm, dims)) = context.get_ints("perm").zip(context.get_dims(0))
        && !perm.is_empty()
        && perm.len() != dims.len()
    {
        return context.report_impossible("have a rank other than the length of `perm`");
    }
    let dims =
        get_permutation(context)?.into_iter().map(|axis| input.get_dim(axis, context.symbols));
    context.set_shape(dims.collect::<Option<Vec<_>>>()?)
}

fn infer_transpose_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let source = TrackedInput::from_input(context, 0)?;
    let perm = get_permutation(context)?;
    generate_elements(shape, |index| {
        let mut source_index = index.to_vec();
        for (&axis, &coordinate) in perm.iter().zip(index) {
            source_index[axis] = coordinate;
        }
        source.get_element(source_index)
    })
}

fn match_identity_permutation(context: &InferenceContext<'_>) -> Option<usize> {
    get_permutation(context)?.is_sorted().then_some(0)
}

fn is_large(result: &Fact) -> bool {
    DType::from_onnx(result.dtype).is_ok_and(|dtype| !dtype.is_sub_byte())
        && result.nbytes().is_some_and(|bytes| bytes >= MIN_NATIVE_BYTES)
}

fn run_transpose(node: &NodeProto, inputs: NativeInputs) -> Result<Value> {
    let [Some(input)] = &inputs[..] else {
        bail!(Malformed, "Transpose requires 1 input, got {}", inputs.iter().flatten().count())
    };
    let tensor = input.as_tensor()?;
    let axes: Vec<usize> = match node.attribute("perm") {
        Some(perm) => perm.ints.iter().map(|&axis| axis as usize).collect(),
        None => (0..tensor.shape().len()).rev().collect(),
    };
    Ok(tensor.permute(&axes)?.into())
}

fn infer_depth_to_space(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, depth, height, width] = context.get_dims_with_rank(0)?;
    let symbols = context.symbols;
    let block = context.get_int("blocksize")?;
    let depth = symbols.div(depth, block.checked_mul(block)?);
    context.set_shape([batch, depth, symbols.mul(height, block), symbols.mul(width, block)])
}

fn infer_space_to_depth(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, depth, height, width] = context.get_dims_with_rank(0)?;
    let symbols = context.symbols;
    let block = context.get_int("blocksize")?;
    let depth = symbols.mul(depth, block.checked_mul(block)?);
    context.set_shape([batch, depth, symbols.div(height, block), symbols.div(width, block)])
}
