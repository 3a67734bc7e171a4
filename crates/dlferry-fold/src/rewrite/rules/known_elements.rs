//! Replaces a small, non-constant tensor by using its inferred elements.
//!
//! If all elements are known numbers, as in the Shape of a static tensor, the tensor becomes a
//! constant. If an earlier value has the same symbolic elements, that value replaces it.

use dlferry_bridge::Tensor;
use dlferry_graph::{
    facts::{Contents, Fact, data_type},
    graph::{Edit, Operand, ValueId},
    symbols::Sym,
};
use foldhash::HashMap;

use super::{Rewrite, RewriteContext, context::encode_constant};

#[derive(Default)]
pub struct UseKnownElements {
    /// The visited values with symbolic elements, keyed by shape and elements.
    expressions: HashMap<(Vec<i64>, Vec<Sym>), ValueId>,
}

impl Rewrite for UseKnownElements {
    fn find_edits(&mut self, context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
        let mut edits = Vec::new();
        let evaluation = context.evaluation;
        if !context.is_pure()
            || evaluation.is_constant(context.id)
            || evaluation.has_failed(context.id)
        {
            return None;
        }
        let graph = context.graph;
        for output in context.node().outputs().filter(|&output| graph[output].uses > 0) {
            let fact = context.get_fact(output);
            if let Some(tensor) = to_known_tensor(fact).and_then(encode_constant) {
                edits.push(Edit::Store(output, tensor.into()));
            } else if fact.dtype == data_type::INT64
                && let Some(elements) = fact.integers()
            {
                let key = (fact.shape().unwrap_or_default(), elements.to_vec());
                let earlier = self.expressions.entry(key).or_insert(output);
                if !graph.encloses(graph[*earlier].scope, graph[output].scope) {
                    *earlier = output;
                } else if *earlier != output && !graph[output].is_pinned {
                    edits.push(Edit::Replace { old: output, new: Operand::Value(*earlier) });
                }
            }
        }
        if edits.is_empty() { None } else { Some(edits) }
    }
}

fn to_known_tensor(fact: &Fact) -> Option<Tensor> {
    match (&fact.contents, fact.dtype) {
        (Contents::Integers(_), _) => fact.to_tensor(),
        // A `Fact` does not preserve the payload of a NaN.
        (Contents::Numbers(numbers), _) if numbers.iter().any(|number| number.is_nan()) => None,
        (Contents::Numbers(numbers), data_type::DOUBLE) => {
            Tensor::from_slice(numbers, &fact.shape()?).ok()
        }
        (Contents::Numbers(numbers), data_type::FLOAT) => {
            Tensor::from_vec(numbers.iter().map(|&n| n as f32).collect(), &fact.shape()?).ok()
        }
        _ => None,
    }
}
