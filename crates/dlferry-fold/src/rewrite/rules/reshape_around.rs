//! Removes two reshapes that cancel each other, if only elementwise nodes are between them.
//!
//! GPT-2 restores the batch axis of a Gemm's result, applies an activation, and removes the axis
//! again for the next Gemm. The intermediate nodes are rebuilt on the original shape. Their other
//! inputs must be single-element constants, and their outputs must have no other consumers.

use dlferry_graph::{
    facts::Contents,
    graph::{Edit, NewNode, Operand, ValueId},
    ops::Kind,
};

use super::{
    RewriteContext,
    reshape_chain::{has_output_shape, is_reshaping},
};

/// Maximum number of nodes between the two reshapes.
const MAX_NODES: usize = 16;

/// Follows the elementwise nodes backwards from the second reshape, and rebuilds each.
struct Rebuilder<'a> {
    /// The second reshape, which is the visited node.
    last: RewriteContext<'a>,
    /// The output of the first reshape, and its use count among the intermediate nodes.
    reshaped: Option<(ValueId, usize)>,
    node_count: usize,
}

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !is_reshaping(context) {
        return None;
    }
    let mut rebuilder = Rebuilder { last: *context, reshaped: None, node_count: 0 };
    let result = rebuilder.rebuild_node(context.get_exclusive_producer(0)?)?;
    let (reshaped, use_count) = rebuilder.reshaped?;
    if context.graph[reshaped].uses == use_count { context.replace_output(result) } else { None }
}

impl Rebuilder<'_> {
    /// Returns a copy of the node that operates on the original shape.
    fn rebuild_node(&mut self, context: RewriteContext<'_>) -> Option<NewNode> {
        self.node_count += 1;
        let node = context.node();
        if !context.operator().is_elementwise
            || self.node_count > MAX_NODES
            || !context.is_editable()
        {
            return None;
        }
        // If the last dimension is 1, ONNX Runtime uses another broadcast path, which rounds
        // differently.
        let has_rows = |context: &RewriteContext<'_>| {
            Some(context.symbols.is_at_least(*context.get_output_dims()?.last()?, 2))
        };
        if node.inputs.len() > 1 && !(has_rows(&context)? && has_rows(&self.last)?) {
            return None;
        }
        let inputs = (0..node.inputs.len()).map(|index| self.rebuild_operand(&context, index));
        Some(
            NewNode::from_template(&node.proto, inputs.collect::<Option<Vec<_>>>()?)
                .with_name_from(&node.proto),
        )
    }

    /// Returns input `index` for the copy of `consumer`: a single-element constant, the input of
    /// the first reshape, or the copy of another node.
    fn rebuild_operand(&mut self, consumer: &RewriteContext<'_>, index: usize) -> Option<Operand> {
        let input = consumer.input(index)?;
        let output_dims = self.last.get_output_dims()?;
        let first =
            consumer.get_producer(index).filter(is_reshaping).and_then(|first| first.input(0));
        if consumer.get_fact(input).get_element_count() == Some(1) && consumer.is_computable(input)
        {
            let is_number = match &consumer.get_fact(input).contents {
                Contents::Numbers(numbers) => !numbers[0].is_nan(),
                contents => matches!(contents, Contents::Integers(_)),
            };
            if !is_number || consumer.get_dims(input)?.len() > output_dims.len() {
                return None;
            }
            return Some(input.into());
        }
        // Other operators may not broadcast their remaining inputs, such as the bounds of a Clip.
        if index > 0 && !matches!(consumer.kind(), Kind::Add | Kind::Sub | Kind::Mul | Kind::Div) {
            return None;
        }
        if let Some(source) = first.filter(|&source| has_output_shape(&self.last, source)) {
            let (reshaped, use_count) = self.reshaped.get_or_insert((input, 0));
            *use_count += 1;
            return if *reshaped == input { Some(source.into()) } else { None };
        }
        Some(self.rebuild_node(consumer.get_exclusive_producer(index)?)?.into())
    }
}
