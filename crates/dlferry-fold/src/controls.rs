//! The nodes that a fold must keep, and the rewrites that it must skip.

use dlferry_bridge::{Result, bail};
use dlferry_codec::{
    internal::{iter_all_nodes, iter_nested_nodes},
    proto::{ModelProto, NodeProto, Text},
};
use dlferry_graph::{
    errors::format_suggestion,
    graph::{Graph, NodeId},
    infer::Functions,
    ops::Operator,
    protos::{NodeExt, get_label, is_constant_node},
};
use foldhash::HashSet;

use crate::rewrite::{fuse::FUSIONS, passes::dedupe_constants, rules::REWRITES};

#[derive(Clone, Debug, Default)]
pub struct Controls {
    pub keep_ops: Vec<String>,
    pub keep_nodes: Vec<String>,
    pub skip_rewrites: Vec<String>,
}

impl Controls {
    /// Returns an error if a name matches nothing in `model`, and no known operator or rewrite.
    pub fn check_names(&self, model: &ModelProto) -> Result<()> {
        if let Some(op) = self.keep_ops.iter().find(|op| !is_known_op(model, op)) {
            let hint = format_suggestion(op, iter_all_nodes(model).map(NodeExt::op));
            bail!(Name, "there is no operator named {op:?} to keep{hint}");
        }
        if self.has_kept_nodes() {
            let labels: Vec<String> =
                iter_all_nodes(model).map(|node| get_label(node).to_string()).collect();
            if let Some(name) = self.keep_nodes.iter().find(|name| !labels.contains(name)) {
                let hint = format_suggestion(name, labels.iter().map(String::as_str));
                bail!(Name, "there is no node named {name:?} to keep{hint}");
            }
            let mut constants = iter_all_nodes(model).filter(|node| is_constant_node(node));
            if let Some(node) = constants.find(|node| self.keeps_node(node, &get_label(node))) {
                bail!(
                    Unsupported,
                    "Constant node {:?} cannot be kept: it becomes an initializer. Keep its consumer instead",
                    get_label(node)
                );
            }
        }
        let rewrites = REWRITES.iter().map(|rewrite| rewrite.0);
        let names = rewrites.chain(FUSIONS.iter().map(|fusion| fusion.0));
        let names = names.chain([dedupe_constants::NAME]);
        for name in &self.skip_rewrites {
            // The report also counts fusions by their pattern, such as `Add into MatMul`.
            let pattern = name.split_once(" into ").map(|(removed, target)| [removed, target]);
            let pattern = pattern.or(name.strip_suffix(" of a neutral number").map(|op| [op; 2]));
            let is_pattern = pattern.is_some_and(|ops| ops.iter().all(|op| is_known_op(model, op)));
            if !is_pattern && !names.clone().any(|known| known == name) {
                let hint = format_suggestion(name, names);
                bail!(Name, "there is no rewrite named {name:?}{hint}");
            }
        }
        Ok(())
    }

    pub fn skips_rewrite(&self, name: &str) -> bool {
        self.skip_rewrites.iter().any(|skipped| skipped == name)
    }

    pub fn has_kept_nodes(&self) -> bool {
        !self.keep_ops.is_empty() || !self.keep_nodes.is_empty()
    }

    pub fn keeps_name(&self, label: &Text) -> bool {
        self.keep_nodes.iter().any(|name| name.as_bytes() == &label[..])
    }

    pub fn keeps_node(&self, node: &NodeProto, label: &Text) -> bool {
        self.keeps_name(label) || self.keep_ops.iter().any(|op| has_op(node, op))
    }

    /// Returns the nodes of `graph` that are kept, and the calls and loops that contain a kept
    /// node. An If is not included, since inlining a branch keeps its nodes.
    pub fn find_kept_nodes(&self, graph: &Graph, functions: &Functions<'_>) -> HashSet<NodeId> {
        let mut kept_nodes = HashSet::default();
        if !self.has_kept_nodes() {
            return kept_nodes;
        }
        let mut has_kept_node = vec![false; functions.protos.len()];
        let is_kept = |node: &NodeProto, label: &Text, has_kept_node: &[bool]| {
            self.keeps_node(node, label)
                || functions.classify_node(node, 0, 0).callee.is_some_and(|i| has_kept_node[i])
        };
        // Each pass propagates through at least one level of calls.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (index, function) in functions.protos.iter().enumerate() {
                let mut nodes = iter_nested_nodes(&function.node);
                if !has_kept_node[index]
                    && nodes.any(|node| is_kept(node, &get_label(node), &has_kept_node))
                {
                    (has_kept_node[index], has_changed) = (true, true);
                }
            }
        }
        let mut kept_scopes = HashSet::default();
        for id in graph.list_ordered_nodes().into_iter().rev() {
            let node = &graph[id];
            let contains_kept = node.subgraphs.iter().any(|scope| kept_scopes.contains(scope));
            if is_kept(&node.proto, &graph.get_label(id), &has_kept_node)
                || (contains_kept && node.proto.op() != "If")
            {
                kept_nodes.insert(id);
            }
            if contains_kept || kept_nodes.contains(&id) {
                kept_scopes.insert(node.scope);
            }
        }
        kept_nodes
    }
}

/// Returns whether `op` is the operator of `node`, with or without its domain.
fn has_op(node: &NodeProto, op: &str) -> bool {
    op.ends_with(node.op()) && (node.op() == op || node.format_qualified_op() == op)
}

/// Returns whether `op` is a standard operator, or that of a node of `model`.
fn is_known_op(model: &ModelProto, op: &str) -> bool {
    Operator::from_node(&NodeProto::new::<&str>(op, [], [])).is_some()
        || iter_all_nodes(model).any(|node| has_op(node, op))
}
