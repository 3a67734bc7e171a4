//! Finds folded inputs that must stay opaque to onnx's shape inference.
//!
//! For a few input values, such as an empty `axes` of a Squeeze, onnx infers a different shape than
//! ONNX Runtime's kernel produces. A model that computed such an input was valid, because inference
//! could not read it. If the input has become a constant, an Identity makes it opaque again.
//!
//! A zero divisor is treated in the same way, since ONNX Runtime rejects it at load time, even in a
//! branch that is never taken. So is an STFT frame length or step below 1, which onnx rejects.

use dlferry_bridge::Result;
use dlferry_graph::{
    graph::{Graph, NodeId, Table, ValueId},
    infer::Analysis,
    ops::{Diagnosis, Kind},
    symbols::Sym,
    weights::WeightReader,
};

/// Number of tracked inputs per node, one for each bit of the mask.
const TRACKED_INPUTS: usize = u8::BITS as usize;

/// For each node, a bit mask of the inputs that were node outputs when the graph was imported.
pub struct ComputedInputs(Table<NodeId, u8>);

impl ComputedInputs {
    pub fn from_graph(graph: &Graph) -> Self {
        let mut masks = Table::with_len(graph.node_count());
        for node in (0..graph.node_count()).map(NodeId) {
            for (index, input) in graph[node].inputs.iter().enumerate().take(TRACKED_INPUTS) {
                if input.is_some_and(|input| graph.producer(input).is_some()) {
                    masks[node] |= 1 << index;
                }
            }
        }
        Self(masks)
    }

    /// Returns `(node, input index, constant)` for each folded input that needs an Identity.
    pub fn find_misinferred_inputs(
        &self,
        graph: &Graph,
        analysis: &Analysis,
        weights: &WeightReader<'_>,
    ) -> Result<Vec<(NodeId, usize, ValueId)>> {
        let mut misinferred = Vec::new();
        for node in graph.list_ordered_nodes() {
            // Inference reads only the shape of an operator's first input.
            let first_index = if analysis[node].callee.is_some() { 0 } else { 1 };
            let indices =
                (first_index..TRACKED_INPUTS).filter(|index| self.0[node] & (1 << index) != 0);
            let inputs = indices.filter_map(|index| Some((node, index, graph[node].input(index)?)));
            let mut constant_inputs =
                inputs.filter(|&(.., input)| graph.constant(input).is_some()).peekable();
            if constant_inputs.peek().is_some()
                && (analysis[node].diagnosis == Diagnosis::Disputed
                    || has_invalid_frames(graph, analysis, node)
                    || has_rejected_inputs(graph, analysis, weights, node)?)
            {
                misinferred.extend(constant_inputs);
            }
        }
        Ok(misinferred)
    }
}

/// Returns whether `node` is an STFT whose frame length or step is a constant below 1.
fn has_invalid_frames(graph: &Graph, analysis: &Analysis, node: NodeId) -> bool {
    let is_invalid =
        |input: ValueId| matches!(analysis[input].integers(), Some([Sym::Known(..=0)]));
    analysis[node].operator.kind == Kind::Stft && graph[node].inputs().any(is_invalid)
}

/// Returns whether the kernel of `node` would reject its constant inputs, such as a zero divisor.
fn has_rejected_inputs(
    graph: &Graph,
    analysis: &Analysis,
    weights: &WeightReader<'_>,
    node: NodeId,
) -> Result<bool> {
    let Some(guard) = analysis[node].operator.guard else { return Ok(false) };
    let mut values = Vec::new();
    for input in &graph[node].inputs {
        let integers = input.filter(|&input| !analysis[input].is_float());
        let tensor = integers.and_then(|input| graph.constant(input));
        values.push(tensor.map(|tensor| weights.read_value(tensor)).transpose()?);
    }
    let inputs: Vec<_> = values.iter().map(Option::as_ref).collect();
    Ok(guard(&graph[node].proto, &inputs).is_err())
}
