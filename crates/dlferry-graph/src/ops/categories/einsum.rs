//! Einsum, whose equation names each axis by a letter.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    ops::framework::{Cost, InferenceContext, Operator, cost::compute_extent},
    symbols::Sym,
};

/// The single-byte replacement for `...` in a term.
const ELLIPSIS: u8 = b'.';

pub fn find_operator(name: &str) -> Option<Operator> {
    match name {
        "Einsum" => Some(Operator::pure(infer_einsum).cost(estimate_einsum_cost)),
        _ => None,
    }
}

struct Equation {
    /// The letters of each input.
    terms: Vec<Vec<u8>>,
    result: Vec<u8>,
    /// The dimensions of each letter: exactly one, or any number for the ellipsis.
    letter_dims: BTreeMap<u8, Vec<Sym>>,
}

impl Equation {
    fn from_context(context: &InferenceContext<'_>) -> Option<Self> {
        let text = std::str::from_utf8(context.get_string("equation")?).ok()?;
        let text = text.replace(' ', "").replace("...", ".");
        let (terms, result) = match text.split_once("->") {
            Some((terms, result)) => (terms, Some(result)),
            None => (&*text, None),
        };
        let terms: Vec<Vec<u8>> = terms.split(',').map(|term| term.into()).collect();
        let mut letter_dims = BTreeMap::from([(ELLIPSIS, Vec::new())]);
        for (index, term) in terms.iter().enumerate() {
            let mut dims = context.get_dims(index)?;
            let ellipsis_rank = (dims.len() + 1).checked_sub(term.len())?;
            for &letter in term {
                let axis_count = if letter == ELLIPSIS { ellipsis_rank } else { 1 };
                let (term_dims, rest) = dims.split_at_checked(axis_count)?;
                dims = rest;
                let merged_dims = letter_dims.entry(letter).or_default();
                *merged_dims = context.broadcast_shapes(merged_dims, term_dims)?;
            }
            if !dims.is_empty() {
                return None;
            }
        }
        let result = match result {
            Some(result) => result.into(),
            None => compute_implicit_result(&terms)?,
        };
        Some(Self { terms, result, letter_dims })
    }

    fn get_dims<'l>(&self, letters: impl IntoIterator<Item = &'l u8>) -> Option<Vec<Sym>> {
        let mut dims = Vec::new();
        for letter in letters {
            dims.extend(self.letter_dims.get(letter)?);
        }
        Some(dims)
    }
}

/// Returns the implicit output term: the ellipsis, then the letters that occur once, in
/// alphabetical order.
fn compute_implicit_result(terms: &[Vec<u8>]) -> Option<Vec<u8>> {
    let mut counts = BTreeMap::<u8, usize>::new();
    for &letter in terms.iter().flatten().filter(|&&letter| letter != ELLIPSIS) {
        *counts.entry(letter).or_default() += 1;
    }
    // Implementations differ on whether uppercase letters sort first.
    if !counts.keys().all(u8::is_ascii_lowercase) {
        return None;
    }
    counts.retain(|_, count| *count == 1);
    Some([ELLIPSIS].into_iter().chain(counts.into_keys()).collect())
}

fn infer_einsum(context: &mut InferenceContext<'_>) -> Option<()> {
    let equation = Equation::from_context(context)?;
    context.set_shape(equation.get_dims(&equation.result)?)
}

/// Estimates the cost of ONNX Runtime's contraction order: inputs are multiplied from left to
/// right, and a letter is summed out after its last use.
fn estimate_einsum_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let equation = Equation::from_context(context)?;
    let mut last_use = BTreeMap::new();
    for (term_index, term) in equation.terms.iter().chain([&equation.result]).enumerate() {
        last_use.extend(term.iter().map(|&letter| (letter, term_index)));
    }
    let mut live_letters = BTreeSet::new();
    let mut multiply_count = 0u64;
    let mut max_extent = 0;
    for (term_index, term) in equation.terms.iter().enumerate() {
        live_letters.extend(term.iter().copied());
        multiply_count =
            multiply_count.saturating_add(compute_extent(&equation.get_dims(&live_letters)?)?);
        live_letters.retain(|letter| last_use[letter] > term_index);
        let intermediate = compute_extent(&equation.get_dims(&live_letters)?)?;
        max_extent = intermediate.max(context.get_input_extent(term_index)?).max(max_extent);
    }
    let memory = max_extent.saturating_mul(3 * context.get_element_bytes());
    // Batches of small products vectorize less efficiently than one large product.
    let cost =
        Cost::from_multiply_adds(context, multiply_count.saturating_mul(4)).with_memory(memory);
    Some(Cost {
        may_crash: context
            .inputs
            .iter()
            .flatten()
            .any(|input| input.get_element_count() == Some(0)),
        ..cost
    })
}

#[cfg(test)]
mod tests {
    use dlferry_codec::proto::AttributeProto;

    use crate::ops::framework::testing::make_case;

    #[test]
    fn einsum_puts_ellipsis_first_in_implicit_output() {
        let equation = AttributeProto::string("equation", "j...k, ki");
        assert_eq!(
            make_case("Einsum", ["2, n, m, 3", "3, 4"]).with(equation).format_shapes(),
            "[n, m, 4, 2]"
        );
    }

    #[test]
    fn einsum_memory_includes_intermediate_products() {
        let estimate_memory = |equation| {
            let vectors = make_case("Einsum", ["1000"; 4]);
            vectors.with(AttributeProto::string("equation", equation)).estimate_cost().memory
        };
        assert!(estimate_memory("i,j,i,j->") >= 4_000_000 && estimate_memory("i,i,j,j->") < 40_000);
    }
}
