//! Common subexpression elimination: replaces a pure node by an earlier node with the same
//! operator, attributes and inputs, in the same or an enclosing scope.
//!
//! An attribute or input with an explicit default value is treated as omitted.

use std::hash::BuildHasher;

use dlferry_codec::proto::AttributeProto;
use dlferry_graph::{
    graph::{Edit, NodeId, ValueId},
    ops::{count_explicit_inputs, is_default},
    protos::is_default_domain,
};
use foldhash::{HashMap, fast::RandomState};
use smallvec::SmallVec;

use super::{Rewrite, RewriteContext};

#[derive(Default)]
pub struct Cse {
    hasher: RandomState,
    /// The visited nodes, keyed by a hash of their operator, attributes and inputs.
    computations: HashMap<u64, NodeId>,
}

impl Rewrite for Cse {
    fn find_edits(&mut self, context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
        let node = context.node();
        let is_overwritten = || node.outputs().any(|output| context.graph[output].is_pinned);
        if !context.is_pure() || (context.evaluation.has_failed(context.id) && is_overwritten()) {
            return None;
        }
        let hash = self.hash_node(context);
        let earlier = self.computations.get(&hash).map(|&id| RewriteContext { id, ..*context });
        let is_visible =
            |earlier: &RewriteContext<'_>| context.graph.encloses(earlier.node().scope, node.scope);
        let Some(earlier) = earlier.filter(is_visible) else {
            self.computations.insert(hash, context.id);
            return None;
        };
        let is_same = has_same_operator(&earlier, context)
            && get_explicit_inputs(&earlier) == get_explicit_inputs(context);
        if !is_same || !node.outputs().all(|output| context.can_be_replaced(output)) {
            return None;
        }
        let pairs = node.outputs().zip(earlier.node().outputs());
        let replacements = pairs.map(|(old, new)| Edit::Replace { old, new: new.into() });
        Some(replacements.chain([Edit::Remove]).collect())
    }
}

impl Cse {
    fn hash_node(&self, context: &RewriteContext<'_>) -> u64 {
        // Summing makes the hash independent of the attribute order.
        let mut sum = 0u64;
        for attribute in iter_explicit_attributes(context) {
            let tensor = attribute.t.as_ref().map(|tensor| (&tensor.dims, &tensor.raw_data));
            let fields = (
                &attribute.name,
                attribute.i,
                &attribute.s,
                &attribute.ints,
                get_float_bits(attribute),
                tensor,
            );
            sum = sum.wrapping_add(self.hasher.hash_one(fields));
        }
        let node = context.node();
        self.hasher.hash_one((
            &node.proto.op_type,
            get_explicit_inputs(context),
            node.outputs.len(),
            sum,
        ))
    }
}

/// Iterates over the attributes whose values differ from the defaults.
fn iter_explicit_attributes<'a>(
    context: &RewriteContext<'a>,
) -> impl Iterator<Item = &'a AttributeProto> + use<'a> {
    let (proto, opset) = (&context.node().proto, context.graph.opset);
    proto.attribute.iter().filter(move |attribute| !is_default(proto, opset, attribute))
}

/// Returns the node's inputs without trailing defaults.
fn get_explicit_inputs<'a>(context: &RewriteContext<'a>) -> &'a [Option<ValueId>] {
    let node = context.node();
    let facts = context.analysis.get_input_facts(context.graph, context.id);
    &node.inputs[..count_explicit_inputs(&node.proto, &facts)]
}

fn get_float_bits(attribute: &AttributeProto) -> SmallVec<[u32; 2]> {
    attribute.f.iter().chain(&attribute.floats).map(|number| number.to_bits()).collect()
}

/// Returns whether two nodes have the same operator and attributes, and omit the same outputs.
pub fn has_same_operator(first: &RewriteContext<'_>, second: &RewriteContext<'_>) -> bool {
    let (a, b) = (first.node(), second.node());
    // `==` treats -0 and 0 as equal, so the bit patterns of the floats are compared too.
    let is_shared = |attribute| {
        iter_explicit_attributes(second)
            .any(|other| attribute == other && get_float_bits(attribute) == get_float_bits(other))
    };
    let has_same_domain = a.proto.domain == b.proto.domain
        || (is_default_domain(&a.proto.domain) && is_default_domain(&b.proto.domain));
    has_same_domain
        && (&a.proto.op_type, &a.proto.overload) == (&b.proto.op_type, &b.proto.overload)
        && a.outputs.iter().map(Option::is_some).eq(b.outputs.iter().map(Option::is_some))
        && iter_explicit_attributes(first).count() == iter_explicit_attributes(second).count()
        && iter_explicit_attributes(first).all(is_shared)
}
