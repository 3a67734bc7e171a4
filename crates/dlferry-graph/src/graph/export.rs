//! Converts a [`Graph`] whose outputs are [bound](Graph::bind_outputs) to protobuf messages.
//!
//! A constant is exported only if a node, an output or an annotation references it.

use std::mem::{replace, take};

use dlferry_codec::internal::iter_subgraphs_mut;
use dlferry_codec::proto::{AttributeProto, GraphProto, NodeProto, TensorProto, Text};
use foldhash::HashSet;

use super::{Graph, GraphKind, NodeId, Origin, ROOT, ScopeId, Table, ValueId};

struct Exporter {
    graph: Graph,
    /// The values that each scope defines.
    scope_values: Table<ScopeId, Vec<ValueId>>,
    /// Whether the messages written so far refer to each value.
    is_referenced: Table<ValueId, bool>,
}

impl Graph {
    pub fn export(self) -> GraphProto {
        let mut scope_values = Table::<ScopeId, Vec<ValueId>>::default();
        for value in self.value_ids().filter(|&value| self[value].alias.is_none()) {
            scope_values[self[value].scope].push(value);
        }
        let is_referenced = Table::with_len(self.value_count());
        Exporter { graph: self, scope_values, is_referenced }.export_scope(ROOT)
    }
}

impl Exporter {
    /// Marks `value` as referenced and returns its name.
    fn reference_value(&mut self, value: ValueId) -> Text {
        self.is_referenced[value] = true;
        self.graph[value].name.clone()
    }

    fn export_scope(&mut self, id: ScopeId) -> GraphProto {
        let mut proto = take(&mut self.graph[id].proto);
        for (declared, output) in proto.output.iter_mut().zip(take(&mut self.graph[id].outputs)) {
            declared.name = Some(self.reference_value(output));
        }
        let nodes: Vec<NodeId> = self.graph.iter_nodes(id).collect();
        proto.node = nodes.into_iter().map(|node| self.export_node(node)).collect();
        for value in take(&mut self.graph[id].annotated) {
            self.is_referenced[value] = true;
        }
        // A constant is an input only because models before IR version 4 list their initializers as
        // inputs.
        let mut inputs = take(&mut self.graph[id].inputs).into_iter();
        proto.input.retain_mut(|declared| {
            let Some(value) = inputs.next() else { return false };
            let is_kept = self.is_referenced[value] || self.graph.constant(value).is_none();
            if is_kept {
                declared.name = Some(self.reference_value(value));
            }
            is_kept
        });

        let mut scope_values = take(&mut self.scope_values[id]);
        scope_values.retain(|&value| self.is_referenced[value]);
        if !proto.value_info.is_empty() {
            let names: HashSet<_> =
                scope_values.iter().map(|&value| &self.graph[value].name).collect();
            proto.value_info.retain(|info| info.name.as_ref().is_some_and(|n| names.contains(n)));
        }
        for value in scope_values {
            self.write_initializer(&mut proto, value);
        }
        match self.graph.kind {
            GraphKind::Model => {}
            GraphKind::ModelWithListedInitializers if id == ROOT => {
                declare_initializers_as_inputs(&mut proto)
            }
            _ => convert_initializers_to_nodes(&mut proto),
        }
        proto
    }

    fn export_node(&mut self, id: NodeId) -> NodeProto {
        let mut proto = take(&mut self.graph[id].proto);
        let inputs = take(&mut self.graph[id].inputs);
        let outputs = take(&mut self.graph[id].outputs);
        let mut name =
            |value: Option<ValueId>| value.map(|v| self.reference_value(v)).unwrap_or_default();
        proto.input = inputs.into_iter().map(&mut name).collect();
        proto.output = outputs.into_iter().map(&mut name).collect();
        for (slot, scope) in iter_subgraphs_mut(&mut proto).zip(take(&mut self.graph[id].subgraphs))
        {
            *slot = self.export_scope(scope);
        }
        proto
    }

    fn write_initializer(&mut self, proto: &mut GraphProto, value: ValueId) {
        let name = Some(self.graph[value].name.clone());
        match replace(&mut self.graph[value].origin, Origin::Input) {
            Origin::Constant(mut tensor) | Origin::Initializer(mut tensor) => {
                tensor.name = name;
                proto.initializer.push(*tensor);
            }
            Origin::Sparse(mut sparse) => {
                sparse.values.get_or_insert_default().name = name;
                proto.sparse_initializer.push(*sparse);
            }
            Origin::Input | Origin::Node(_) => {}
        }
    }
}

/// Converts the initializers to Constant nodes, because a function cannot have initializers, nor
/// can a subgraph before IR version 4.
fn convert_initializers_to_nodes(graph: &mut GraphProto) {
    let inputs: HashSet<_> = graph.input.iter().map(|input| &input.name).collect();
    let constants = graph.initializer.extract_if(.., |tensor| !inputs.contains(&tensor.name));
    let constant = |mut tensor: TensorProto| {
        NodeProto::new("Constant", None, tensor.name.take())
            .with(AttributeProto::tensor("value", tensor))
    };
    graph.node.splice(..0, constants.map(constant));
}

/// Lists each initializer as an input of the main graph, as required before IR version 4.
fn declare_initializers_as_inputs(graph: &mut GraphProto) {
    let listed: HashSet<_> = graph.input.iter().map(|input| input.name.clone()).collect();
    for tensor in graph.initializer.iter().filter(|tensor| !listed.contains(&tensor.name)) {
        graph.input.push(crate::protos::make_value_info(tensor));
    }
}
