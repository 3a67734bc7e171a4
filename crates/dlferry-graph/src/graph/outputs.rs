//! Assigns the final output and node names, after the last value has been replaced.
//!
//! During editing, an output may become an alias of an input, another output, or an outer-scope
//! value. ONNX requires each output to be defined in its own graph, and the main graph's outputs
//! must keep their names. The aliased value is therefore renamed if possible, and copied otherwise.

use dlferry_codec::proto::{NodeProto, Text};
use foldhash::HashSet;

use super::{Graph, GraphKind, NodeId, Origin, ROOT, ScopeId, ValueId, make_unique_name};
use crate::weights::MAX_SMALL_BYTES;

impl Graph {
    /// Binds each output of each scope to a distinct value of that scope. Root outputs keep their
    /// original names. Returns each added copy with its source value.
    ///
    /// `may_be_output` returns whether a node's result can become an output without a copy.
    pub fn bind_outputs(
        &mut self,
        may_be_output: impl Fn(NodeId) -> bool,
    ) -> Vec<(ValueId, ValueId)> {
        for value in self.value_ids() {
            // Before IR version 4 an initializer must also be an input, which only the main graph
            // allows.
            let is_hoisted = self.kind == GraphKind::ModelWithListedInitializers
                && self.constant(value).is_some();
            self[value].scope =
                if is_hoisted { ROOT } else { self.get_host_scope(self[value].scope) };
        }
        let mut copies = Vec::new();
        for scope in self.list_live_scopes() {
            self.bind_scope_outputs(scope, &may_be_output, &mut copies);
        }
        copies
    }

    fn bind_scope_outputs(
        &mut self,
        scope: ScopeId,
        may_be_output: &impl Fn(NodeId) -> bool,
        copies: &mut Vec<(ValueId, ValueId)>,
    ) {
        let outputs = self[scope].outputs.clone();
        let mut reserved: HashSet<ValueId> = self[scope].inputs.iter().copied().collect();
        reserved.extend(outputs.iter().filter(|&&output| self[output].alias.is_none()));
        let mut bound = foldhash::HashMap::default();
        for (output_index, output) in outputs.into_iter().enumerate() {
            let value = self.resolve_alias(output);
            let is_local = self[value].scope == scope;
            let can_be_renamed = !self[value].is_pinned
                && !matches!(self[value].origin, Origin::Sparse(_))
                && self.producer(value).is_none_or(may_be_output);
            let previous_binding = bound.get(&output).copied();
            let bound_value = match previous_binding {
                Some(previous_binding) if scope == ROOT => previous_binding,
                _ if is_local && value == output => value,
                _ if is_local && can_be_renamed && reserved.insert(value) => {
                    // Subgraph outputs are matched by index, so their values need no renaming.
                    if scope == ROOT {
                        self[value].name = self[output].name.clone();
                    }
                    value
                }
                _ => {
                    let mut name = self[output].name.clone();
                    if previous_binding.is_some() || self[output].scope != scope {
                        name = make_unique_name(&mut self.names, &mut self.suffix, &name);
                    }
                    let copy = self.copy_value(value, name, scope);
                    copies.push((copy, value));
                    copy
                }
            };
            bound.insert(output, bound_value);
            self[scope].outputs[output_index] = bound_value;
        }
    }

    /// Copies `source` at the end of `scope`: a small constant is duplicated, and any other value
    /// gets an Identity node.
    fn copy_value(&mut self, source: ValueId, name: Text, scope: ScopeId) -> ValueId {
        let copy = self.define_named_value(name, scope, Origin::Input);
        self[copy].uses = 1;
        let allows_initializers =
            scope == ROOT || self.kind != GraphKind::ModelWithListedInitializers;
        match self.constant(source) {
            Some(tensor)
                if allows_initializers && self.get_constant_bytes(source) <= MAX_SMALL_BYTES =>
            {
                self[copy].origin = Origin::Constant(tensor.clone().into());
                self[source].uses -= 1;
            }
            _ => {
                self.add_node(NodeProto::new::<&str>("Identity", [], []), &[source], &[copy], None);
            }
        }
        copy
    }

    /// Renames each node whose name duplicates an earlier one in its scope, which inlining a branch
    /// can cause.
    pub fn rename_repeated_nodes(&mut self) {
        for scope in self.list_live_scopes() {
            let mut reserved = HashSet::default();
            let mut duplicates = Vec::new();
            for node in self.iter_nodes(scope) {
                if let Some(name) = self[node].proto.name.clone()
                    && !name.is_empty()
                    && !reserved.insert(name.clone())
                {
                    duplicates.push((node, name));
                }
            }
            for (node, name) in duplicates {
                self[node].proto.name =
                    Some(make_unique_name(&mut reserved, &mut self.suffix, &name));
            }
        }
    }
}
