//! Finds the inputs, such as a decoder's key-value caches, that can share memory with an output.
//!
//! The kernel must support one buffer for both, and no other node may read the input's elements,
//! since it could read them after the update.

use std::collections::{HashMap, HashSet};

use dlferry_codec::{
    internal::{get_standard_op, iter_subgraphs},
    proto::{GraphProto, NodeProto, Text},
};

/// An update of a cache in place. `T` is the name or the index of a value.
#[derive(Clone, Copy)]
pub(crate) struct InPlaceUpdate<T> {
    /// The output that shares the cache's memory.
    pub output: T,
    /// The other output of a key-value pair, which must also be updated in place. If only one of
    /// the two is, GroupQueryAttention returns incorrect values in ONNX Runtime 1.25.
    pub paired_output: Option<T>,
}

impl<T> InPlaceUpdate<T> {
    /// Applies `convert` to both outputs. Returns `None` if it does for either output.
    pub fn try_map<U>(&self, convert: impl Fn(&T) -> Option<U>) -> Option<InPlaceUpdate<U>> {
        let paired_output = match &self.paired_output {
            Some(output) => Some(convert(output)?),
            None => None,
        };
        Some(InPlaceUpdate { output: convert(&self.output)?, paired_output })
    }
}

type Updates<'a> = HashMap<&'a Text, InPlaceUpdate<&'a Text>>;

/// Maps each value that a node of `graph` can update in place to its update.
pub(super) fn find_updates(graph: &GraphProto) -> Updates<'_> {
    let mut updates = Updates::new();
    for node in &graph.node {
        match get_standard_op(node) {
            b"If" => updates.extend(find_if_updates(node)),
            _ => updates.extend(find_kernel_updates(node)),
        }
    }
    let mut consumer_counts: HashMap<&Text, usize> =
        updates.keys().map(|&cache| (cache, 0)).collect();
    if !updates.is_empty() {
        for name in list_read_names(graph) {
            consumer_counts.entry(name).and_modify(|count| *count += 1);
        }
    }
    updates.retain(|cache, _| consumer_counts[cache] == 1);
    updates
}

/// Returns the indices of the caches among the inputs of `node`, and of their outputs, if its
/// kernel supports one buffer for each (input, output) pair.
fn get_cache_indices(node: &NodeProto) -> &'static [(usize, usize)] {
    if matches!(get_standard_op(node), b"TensorScatter" | b"Identity") {
        return &[(0, 0)];
    }
    if node.domain.as_ref().is_none_or(|domain| domain != "com.microsoft") {
        return &[];
    }
    let shares_buffer =
        node.attribute("past_present_share_buffer").is_some_and(|attribute| attribute.i == Some(1));
    match node.op_type.as_deref().unwrap_or_default() {
        b"GroupQueryAttention"
        | b"SparseAttention"
        | b"PagedAttention"
        | b"SparsePagedAttention" => &[(3, 1), (4, 2)],
        // Input 8 is `past_sequence_length`. Without it, the kernel appends to the whole cache.
        b"MultiHeadAttention" if get_name(&node.input, 8).is_some() => &[(6, 1), (7, 2)],
        b"DecoderMaskedMultiHeadAttention" if shares_buffer => &[(5, 1), (6, 2)],
        b"Attention" | b"DecoderMaskedSelfAttention" if shares_buffer => &[(4, 1)],
        b"GatedDeltaNet" => &[(6, 1)],
        b"VarlenCausalConvWithState" => &[(4, 1)],
        _ => &[],
    }
}

fn find_kernel_updates(node: &NodeProto) -> impl Iterator<Item = (&Text, InPlaceUpdate<&Text>)> {
    let indices = get_cache_indices(node);
    let caches = indices.iter().filter(|&&(input, _)| get_name(&node.input, input).is_some());
    caches.clone().filter_map(move |&(input, output)| {
        let paired_output = caches.clone().map(|&(_, other)| other).find(|&other| other != output);
        let update = InPlaceUpdate { output, paired_output };
        Some((&node.input[input], update.try_map(|&index| get_name(&node.output, index))?))
    })
}

/// Returns the updates of the If `node`, whose branches write directly into its outputs. Each
/// branch that reads a cache must update it in place, into the same output.
fn find_if_updates(node: &NodeProto) -> Updates<'_> {
    let mut updates = Updates::new();
    let mut rejected_caches = HashSet::new();
    for branch in iter_subgraphs(node) {
        // A value that the branch returns twice is copied, so it has no entry.
        let mut outer_names: HashMap<&Text, Option<&Text>> = HashMap::new();
        for (inner, outer) in branch.output.iter().zip(&node.output) {
            if let Some(inner) = &inner.name {
                outer_names.entry(inner).and_modify(|name| *name = None).or_insert(Some(outer));
            }
        }
        let branch_updates = find_updates(branch);
        for cache in list_read_names(branch) {
            let update = branch_updates.get(cache);
            let is_consistent = update
                .and_then(|update| update.try_map(|&name| *outer_names.get(name)?))
                .is_some_and(|update| {
                    let merged = updates.entry(cache).or_insert(update);
                    merged.paired_output = merged.paired_output.or(update.paired_output);
                    merged.output == update.output
                        && update
                            .paired_output
                            .is_none_or(|name| merged.paired_output == Some(name))
                });
            if !is_consistent {
                rejected_caches.insert(cache);
            }
        }
    }
    updates.retain(|cache, _| !rejected_caches.contains(cache));
    updates
}

/// Lists the names whose elements `graph` reads or returns, once for each use. All uses within the
/// subgraphs of one node count as one.
fn list_read_names(graph: &GraphProto) -> Vec<&Text> {
    let mut names: Vec<_> = graph.output.iter().filter_map(|output| output.name.as_ref()).collect();
    for node in &graph.node {
        if !matches!(get_standard_op(node), b"Shape" | b"Size") {
            names.extend(&node.input);
            names.extend(iter_subgraphs(node).flat_map(list_read_names).collect::<HashSet<_>>());
        }
    }
    names
}

/// Returns the name at `index`, unless that optional input or output is omitted.
fn get_name(names: &[Text], index: usize) -> Option<&Text> {
    names.get(index).filter(|name| !name.is_empty())
}
