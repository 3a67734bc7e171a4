//! Checks graph invariants, so that a bug in a rewrite causes an error instead of an invalid file.

use dlferry_bridge::{Result, bail};
use foldhash::HashSet;

use super::{Graph, GraphKind, NodeId, Origin, ROOT, ScopeId, Table, ValueId};

impl Graph {
    /// Checks that each used value is defined earlier, in the consumer's scope or an enclosing one.
    pub fn verify_order(&self) -> Result<()> {
        self.verify_scope_order(ROOT, &mut Table::with_len(self.node_count()))
    }

    fn verify_scope_order(
        &self,
        scope: ScopeId,
        is_visited: &mut Table<NodeId, bool>,
    ) -> Result<()> {
        for node in self.iter_nodes(scope) {
            for input in self[node].inputs().map(|input| self.resolve_alias(input)) {
                if !self.is_visible(input, scope, is_visited) {
                    let label = self.get_label(node);
                    let name = &self[input].name;
                    bail!(
                        Malformed,
                        "node {label:?} uses {name:?}, which is not defined before the node in its scope"
                    );
                }
            }
            for &inner in &self[node].subgraphs {
                self.verify_scope_order(inner, is_visited)?;
            }
            is_visited[node] = true;
        }
        match self.iter_outputs(scope).find(|&output| !self.is_visible(output, scope, is_visited)) {
            Some(output) => bail!(
                Malformed,
                "the output {:?} is not defined by any input, initializer or node",
                self[output].name
            ),
            None => Ok(()),
        }
    }

    fn is_visible(&self, value: ValueId, scope: ScopeId, is_visited: &Table<NodeId, bool>) -> bool {
        let is_computed =
            |node| is_visited[node] && self[node].output(self[value].output_index) == Some(value);
        self.encloses(self[value].scope, scope) && self.producer(value).is_none_or(is_computed)
    }

    /// Checks all invariants of a graph before export. `is_allowed` returns whether an added node
    /// is valid for the opset and its input types.
    pub fn verify(&self, is_allowed: impl Fn(NodeId) -> bool) -> Result<()> {
        self.verify_order()?;
        let nodes = self.list_ordered_nodes();
        let scopes = self.list_live_scopes();
        self.verify_names(&nodes, &scopes)?;
        for &scope in &scopes {
            self.verify_outputs(scope)?;
        }
        match nodes.into_iter().find(|&node| self[node].is_added && !is_allowed(node)) {
            Some(node) => {
                let label = self.get_label(node);
                let opset = self.opset;
                bail!(Malformed, "node {label:?} is not valid for its input types in opset {opset}")
            }
            None => Ok(()),
        }
    }

    fn verify_names(&self, nodes: &[NodeId], scopes: &[ScopeId]) -> Result<()> {
        let mut is_in_use = Table::<ValueId, bool>::with_len(self.value_count());
        let mut node_names = HashSet::default();
        node_names.reserve(nodes.len());
        for node in nodes.iter().map(|&node| &self[node]) {
            if let Some(name) = node.proto.name.as_ref().filter(|name| !name.is_empty())
                && !node_names.insert((node.scope, name))
            {
                bail!(Malformed, "two nodes are named {name:?}; expected unique names");
            }
            for value in node.inputs().chain(node.outputs()) {
                is_in_use[value] = true;
            }
        }
        for &value in scopes.iter().flat_map(|&scope| &self[scope].outputs) {
            is_in_use[value] = true;
        }
        let mut names = HashSet::default();
        names.reserve(self.value_count());
        for value in self.value_ids().filter(|&value| is_in_use[value]) {
            if !names.insert(&self[value].name) {
                bail!(
                    Malformed,
                    "two values are named {:?}; expected unique names",
                    self[value].name
                );
            }
        }
        Ok(())
    }

    fn verify_outputs(&self, scope: ScopeId) -> Result<()> {
        for (declared, &output) in self[scope].proto.output.iter().zip(&self[scope].outputs) {
            let name = &self[output].name;
            if self[output].scope != scope || self[output].alias.is_some() {
                bail!(Malformed, "the output {name:?} is not defined by its own graph");
            }
            // onnx's inference derives the type of a subgraph output from its producer, but not
            // from an initializer.
            let is_initializer = self.kind != GraphKind::Function
                && matches!(self[output].origin, Origin::Constant(_));
            if scope != ROOT && is_initializer && !crate::protos::is_typed(declared) {
                bail!(
                    Malformed,
                    "the subgraph output {name:?} has no type; expected a declared tensor type"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use dlferry_bridge::{Tensor, ValueType};
    use dlferry_codec::proto::{AttributeProto, GraphProto, NodeProto, ValueInfoProto};

    use super::*;
    use crate::{
        graph::{Edit, NewNode, Operand},
        weights::encode_value,
    };

    /// Builds `a = Neg(x)`, followed by an If on `x` whose branch computes `b = Abs(a)`.
    fn make_graph() -> Graph {
        let declare_value = |name| [ValueInfoProto::new(name, &ValueType::Unknown).unwrap()];
        let set_shared_name = |mut node: NodeProto| {
            node.name = Some("same".into());
            node
        };
        let branch = GraphProto::new(
            "b",
            [set_shared_name(NodeProto::new("Abs", ["a"], ["b"]))],
            [],
            declare_value("b"),
        );
        let if_node = NodeProto::new("If", ["x"], ["y"]).with(AttributeProto::graph("g", branch));
        let nodes = [set_shared_name(NodeProto::new("Neg", ["x"], ["a"])), if_node];
        Graph::import(
            GraphProto::new("g", nodes, declare_value("x"), declare_value("y")),
            GraphKind::Model,
            &[],
        )
        .unwrap()
    }

    const NEG: NodeId = NodeId(0);
    const IF: NodeId = NodeId(1);
    const ABS: NodeId = NodeId(2);

    fn get_verify_error(edit: impl FnOnce(&mut Graph)) -> String {
        let mut graph = make_graph();
        graph.verify(|_| false).unwrap();
        edit(&mut graph);
        graph.verify(|_| false).unwrap_err().to_string()
    }

    fn connect_input(graph: &mut Graph, consumer: NodeId, producer: NodeId) {
        let value = graph[producer].output(0).unwrap();
        graph.apply_edit(consumer, Edit::SetInput(0, Operand::Value(value)));
    }

    #[test]
    fn verify_rejects_use_before_definition_or_outside_scope() {
        assert!(get_verify_error(|graph| connect_input(graph, NEG, IF)).contains("\"y\""));
        assert!(get_verify_error(|graph| connect_input(graph, IF, ABS)).contains("\"b\""));
        assert!(
            get_verify_error(|graph| _ = graph.apply_edit(NEG, Edit::Remove)).contains("\"a\"")
        );
    }

    #[test]
    fn verify_rejects_duplicate_names() {
        assert!(
            get_verify_error(|graph| graph[ValueId(1)].name = "x".into()).contains("two values")
        );
        let inline = |graph: &mut Graph| {
            let (old, result) = (graph[IF].output(0).unwrap(), graph[ABS].output(0).unwrap());
            graph.apply_edit(IF, Edit::Inline(ScopeId(1)));
            graph.apply_edit(IF, Edit::Replace { old, new: Operand::Value(result) });
            graph.apply_edit(IF, Edit::Remove);
            graph.bind_outputs(|_| true);
        };
        assert!(get_verify_error(inline).contains("two nodes"));
        let mut renamed = make_graph();
        inline(&mut renamed);
        renamed.rename_repeated_nodes();
        renamed.verify(|_| false).unwrap();
    }

    #[test]
    fn verify_rejects_disallowed_added_node() {
        let abs = NewNode::new("Abs", [ValueId(0).into()]);
        assert!(get_verify_error(|graph| _ = graph.apply_edit(NEG, abs.into())).contains("opset"));
    }

    #[test]
    fn verify_rejects_untyped_constant_subgraph_output() {
        let one = encode_value(&Tensor::from_slice(&[1i64], &[]).unwrap().into()).unwrap();
        let store =
            |graph: &mut Graph| _ = graph.store_constant(graph[ABS].output(0).unwrap(), one);
        assert!(get_verify_error(store).contains("no type"));
    }
}
