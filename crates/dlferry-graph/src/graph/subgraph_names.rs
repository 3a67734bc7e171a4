//! Restores the names of each subgraph's inputs and outputs, which operators such as BeamSearch
//! require.
//!
//! During editing, names are unique across scopes, and an output may be replaced by another value.
//! A declared name therefore often belongs to a different value, which is renamed if that is
//! necessary and possible.

use std::mem::replace;

use dlferry_codec::proto::{NodeProto, Text};
use foldhash::{HashMap, HashSet};

use super::{Graph, NodeId, Origin, ROOT, ScopeId, Table, ValueId, make_unique_name};

struct Renamer<'a> {
    graph: &'a mut Graph,
    can_copy: &'a dyn Fn(ValueId) -> bool,
    /// The value that has each name in each scope.
    scope_values: HashMap<(ScopeId, Text), ValueId>,
    /// The value that had each name while all names were unique.
    unique_values: HashMap<Text, ValueId>,
    /// Whether each value must keep its current name.
    is_final: Table<ValueId, bool>,
    /// The index of each node in file order.
    node_indices: Table<NodeId, usize>,
}

impl Graph {
    /// Renames the inputs and [bound](Self::bind_outputs) outputs of each subgraph to their
    /// declared names. The graph can then only be exported. `can_copy` returns whether an Identity
    /// accepts a value.
    pub fn restore_subgraph_names(&mut self, can_copy: impl Fn(ValueId) -> bool) {
        let scopes = self.list_live_scopes();
        if scopes.len() == 1 {
            return;
        }
        let nodes = self.list_ordered_nodes();
        let mut is_final = Table::default();
        let annotated = scopes.iter().flat_map(|&scope| &self[scope].annotated);
        for &value in annotated.chain(&self[ROOT].inputs).chain(&self[ROOT].outputs) {
            is_final[value] = true;
        }
        let interfaces = scopes.iter().flat_map(|&s| self[s].inputs.iter().chain(&self[s].outputs));
        let operands = nodes.iter().flat_map(|&id| self[id].inputs().chain(self[id].outputs()));
        let unique_values: HashMap<_, _> =
            interfaces.copied().chain(operands).map(|v| (self[v].name.clone(), v)).collect();
        let scope_values =
            unique_values.iter().map(|(name, &v)| ((self[v].scope, name.clone()), v)).collect();
        let mut node_indices = Table::default();
        nodes.iter().enumerate().for_each(|(index, &node)| node_indices[node] = index);
        let can_copy = &can_copy;
        let mut renamer =
            Renamer { graph: self, can_copy, scope_values, unique_values, is_final, node_indices };
        for owner in nodes {
            for scope in renamer.graph[owner].subgraphs.clone() {
                renamer.restore_scope_names(owner, scope);
            }
        }
    }

    /// Appends the nodes of `scope` and of its nested scopes to `nodes`.
    fn collect_nested_nodes(&self, scope: ScopeId, nodes: &mut Vec<NodeId>) {
        for node in self.iter_nodes(scope) {
            nodes.push(node);
            self[node].subgraphs.iter().for_each(|&inner| self.collect_nested_nodes(inner, nodes));
        }
    }
}

impl Renamer<'_> {
    /// Restores the names of `scope`, a subgraph of `owner`, after those of its ancestors.
    fn restore_scope_names(&mut self, owner: NodeId, scope: ScopeId) {
        let mut nodes = Vec::new();
        self.graph.collect_nested_nodes(scope, &mut nodes);
        let used: HashSet<ValueId> = nodes.iter().flat_map(|&id| self.graph[id].inputs()).collect();
        let mut copies = HashMap::default();
        let info = &self.graph[scope];
        let declarations = info.proto.input.iter().zip(&info.inputs);
        let declarations = declarations.chain(info.proto.output.iter().zip(&info.outputs));
        let declarations: Vec<(Text, ValueId)> =
            declarations.filter_map(|(info, &value)| Some((info.name.clone()?, value))).collect();
        for (name, value) in declarations {
            if replace(&mut self.is_final[value], true) {
                continue;
            }
            let graph = &*self.graph;
            let visible = graph.iter_enclosing_scopes(scope);
            let visible = visible.filter_map(|outer| self.scope_values.get(&(outer, name.clone())));
            let nested = self.unique_values.get(&name).filter(|&&other| {
                graph[other].name == name && graph.encloses(scope, graph[other].scope)
            });
            // An input may shadow an outer value that the subgraph does not use. A result may only
            // have the name of an outer value that is defined later.
            let is_input = matches!(graph[value].origin, Origin::Input);
            let is_conflict = |&other: &ValueId| {
                let is_later = |node| self.node_indices[node] >= self.node_indices[owner];
                let is_ancestor = |node: NodeId| {
                    graph[node].subgraphs.iter().any(|&inner| graph.encloses(inner, scope))
                };
                graph.encloses(scope, graph[other].scope)
                    || used.contains(&other)
                    || (graph.constant(other).is_some() && !self.is_final[other])
                    || !(is_input
                        || graph.producer(other).is_some_and(|n| is_later(n) || is_ancestor(n)))
            };
            let others = visible.chain(nested).copied().filter(|&other| other != value);
            let mut conflicts: Vec<ValueId> = others.filter(is_conflict).collect();
            conflicts.dedup();
            let is_resolvable = |&other: &ValueId| {
                let is_outer = !graph.encloses(scope, graph[other].scope);
                !self.is_final[other] || (is_input && is_outer && (self.can_copy)(other))
            };
            if !conflicts.iter().all(is_resolvable) {
                continue;
            }
            for other in conflicts {
                let graph = &mut *self.graph;
                let unique_name = make_unique_name(&mut graph.names, &mut graph.suffix, &name);
                if !self.is_final[other] {
                    self.rename_value(other, unique_name);
                    continue;
                }
                // The subgraph reads the shadowed value through a copy.
                let copy = graph.define_named_value(unique_name, graph[owner].scope, Origin::Input);
                let identity = NodeProto::new::<&str>("Identity", [], []);
                graph.add_node(identity, &[other], &[copy], Some(owner));
                copies.insert(other, copy);
            }
            self.rename_value(value, name);
        }
        for node in nodes {
            for input in self.graph[node].inputs.iter_mut().flatten() {
                *input = copies.get(input).copied().unwrap_or(*input);
            }
        }
    }

    fn rename_value(&mut self, value: ValueId, name: Text) {
        let scope = self.graph[value].scope;
        let old_name = replace(&mut self.graph[value].name, name.clone());
        self.scope_values.remove(&(scope, old_name.clone()));
        self.scope_values.insert((scope, name.clone()), value);
        // An input or output has its own declaration, and export drops the entry of its old name.
        if !self.is_final[value] {
            let infos = self.graph[scope].proto.value_info.iter_mut();
            for info in infos.filter(|info| info.name.as_ref() == Some(&old_name)) {
                info.name = Some(name.clone());
            }
        }
    }
}
