//! Matrix products.

use crate::{
    facts::{Fact, data_type},
    ops::framework::{
        Cost, InferenceContext, Kind, Operator,
        cost::{compute_extent, compute_product},
    },
    symbols::Sym,
};

/// ONNX Runtime's memory overhead for each matrix product in a batch.
const BYTES_PER_PRODUCT: u64 = 128;

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "MatMul" => Operator::pure(infer_matmul::<1>)
            .kind(Kind::MatMul)
            .quiets_nans()
            .cost(estimate_matmul_cost),
        "MatMulInteger" => {
            Operator::pure(infer_matmul::<1>).dtype(data_type::INT32).cost(estimate_matmul_cost)
        }
        "QLinearMatMul" => {
            Operator::pure(infer_matmul::<3>).dtype_from_input(7).cost(estimate_matmul_cost)
        }
        "GroupedMatMul" => Operator::pure(infer_grouped_matmul).cost(estimate_matmul_cost),
        "Gemm" => {
            Operator::pure(infer_gemm).kind(Kind::Gemm).quiets_nans().cost(estimate_gemm_cost)
        }
        "Det" => Operator::pure(infer_determinant).cost(estimate_determinant_cost),
        _ => return None,
    })
}

/// Infers the matrix product of the first input and the input at index `RIGHT`.
pub fn infer_matmul<const RIGHT: usize>(context: &mut InferenceContext<'_>) -> Option<()> {
    set_matmul_shape(context, context.get_dims(0)?, context.get_dims(RIGHT)?)
}

/// Sets the output shape to the matrix product of the shapes `left` and `right`.
pub fn set_matmul_shape(
    context: &mut InferenceContext<'_>,
    left: &[Sym],
    right: &[Sym],
) -> Option<()> {
    let get_batch_rank = |dims: &[Sym]| dims.len().saturating_sub(2);
    let (left_inner, right_inner) = (*left.last()?, *right.get(get_batch_rank(right))?);
    context.symbols.require_equal(left_inner, right_inner);
    if left_inner.differs_from(right_inner) {
        return context.report_impossible("differ in their inner dimension");
    }
    let mut dims =
        context.broadcast_shapes(&left[..get_batch_rank(left)], &right[..get_batch_rank(right)])?;
    if let [.., rows, _] = left {
        dims.push(*rows);
    }
    if let [.., _, columns] = right {
        dims.push(*columns);
    }
    context.set_shape(dims)
}

fn estimate_matmul_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let inner_dim = compute_extent(&[*context.get_dims(0)?.last()?])?;
    let cost =
        Cost::from_multiply_adds(context, context.get_output_extent()?.saturating_mul(inner_dim));
    // If the right operand is a single matrix, the kernel flattens the batch into rows. Otherwise
    // it allocates an entry for each product.
    let has_batch_axes = |input: &&Fact| input.dims.as_ref().is_some_and(|dims| dims.len() > 2);
    let is_batched = context.inputs.iter().skip(1).flatten().any(has_batch_axes);
    let product_count = match context.get_output_dims()? {
        [batch @ .., _, _] if is_batched => compute_extent(batch)?,
        _ => 1,
    };
    Some(cost.with_memory(product_count.saturating_mul(BYTES_PER_PRODUCT)))
}

fn infer_grouped_matmul(context: &mut InferenceContext<'_>) -> Option<()> {
    let [rows, selections] = context.get_dims_with_rank(2)?;
    let [_, first, second] = context.get_dims_with_rank(1)?;
    context.set_shape([rows, selections, if context.get_flag("transB") { first } else { second }])
}

/// Returns the shape of the Gemm operand at `index`, transposed if `transpose_attribute` is set. An
/// operand of unknown rank is assumed to be a matrix, as required before opset 29.
pub fn get_gemm_operand_dims(
    context: &InferenceContext<'_>,
    index: usize,
    transpose_attribute: &str,
) -> Vec<Sym> {
    let mut dims =
        context.get_dims(index).map_or_else(|| context.make_unknown_dims(2), <[Sym]>::to_vec);
    if let Some(last_two) = dims.last_chunk_mut::<2>()
        && context.get_flag(transpose_attribute)
    {
        last_two.reverse();
    }
    dims
}

pub fn infer_gemm(context: &mut InferenceContext<'_>) -> Option<()> {
    if context.opset >= 29 && context.get_dims(0).is_none() {
        return None;
    }
    set_matmul_shape(
        context,
        &get_gemm_operand_dims(context, 0, "transA"),
        &get_gemm_operand_dims(context, 1, "transB"),
    )?;
    if let Some(bias) = context.get_dims(2) {
        context.broadcast_shapes(context.get_output_dims()?, bias)?;
    }
    Some(())
}

pub fn estimate_gemm_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let inner_dim = get_gemm_operand_dims(context, 0, "transA").pop()?;
    Some(Cost::from_multiply_adds(
        context,
        context.get_output_extent()?.saturating_mul(compute_extent(&[inner_dim])?),
    ))
}

fn infer_determinant(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch @ .., _, _] = context.get_dims(0)? else { return None };
    context.set_shape(batch)
}

fn estimate_determinant_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let matrix_order = compute_extent(&[*context.get_dims(0)?.last()?])?;
    let steps = context.get_input_extent(0)?.saturating_mul(matrix_order) / 8;
    Some(Cost::from_steps(steps).with_memory(compute_product([
        matrix_order,
        matrix_order,
        context.get_element_bytes(),
    ])))
}

#[cfg(test)]
mod tests {
    use crate::ops::framework::testing::make_case;

    #[test]
    fn matmul_removes_axis_of_vector_operand() {
        assert_eq!(make_case("MatMul", ["k", "b, k, n"]).format_shapes(), "[b, n]");
    }

    #[test]
    fn gemm_supports_batch_axes_from_opset_29() {
        let batched = make_case("Gemm", ["b, m, k", "n, k"]).int("transB", 1).opset(29);
        assert_eq!(batched.format_shapes(), "[b, m, n]");
    }

    #[test]
    fn matmul_flags_empty_operand_as_crash_risk() {
        assert!(make_case("MatMul", ["2, 0", "0, 2"]).estimate_cost().may_crash);
        assert!(!make_case("MatMul", ["2, 1", "1, 2"]).estimate_cost().may_crash);
    }
}
