//! Converts protobuf messages to a [`Graph`]: resolves names, and converts Constant nodes to
//! constants.
//!
//! A file may list nodes in any order, so each scope is imported in three passes: define every
//! value, resolve each node's inputs, and sort the nodes topologically.

use std::mem::take;

use dlferry_bridge::{Result, bail, error};
use dlferry_codec::internal::iter_subgraphs_mut;
use dlferry_codec::proto::{GraphProto, NodeProto, OperatorSetIdProto, TensorProto, Text};
use foldhash::HashMap;

use super::{Graph, GraphKind, Node, NodeId, Origin, ROOT, Scope, ScopeId, ValueId};
use crate::{
    protos::{get_default_opset, is_constant_node, to_constant_tensor},
    weights::is_readable,
};

/// The maximum nesting depth of subgraphs.
const MAX_NESTING: usize = 32;

struct Importer {
    graph: Graph,
    /// The names that each open scope defines, outermost first.
    scopes: Vec<HashMap<Text, ValueId>>,
}

impl Graph {
    pub fn import(
        proto: GraphProto,
        kind: GraphKind,
        imports: &[OperatorSetIdProto],
    ) -> Result<Self> {
        let count = proto.node.len() + proto.initializer.len() + proto.input.len();
        let mut graph = Self {
            values: Vec::with_capacity(count + count / 4),
            nodes: Vec::with_capacity(proto.node.len()),
            links: Vec::new(),
            scopes: Vec::new(),
            kind,
            imports: imports.to_vec(),
            opset: get_default_opset(imports).unwrap_or(0),
            revision: 0,
            names: Default::default(),
            suffix: 0,
            renamed: Vec::new(),
        };
        graph.names.reserve(count);
        let mut importer = Importer { graph, scopes: Vec::new() };
        importer.import_scope(proto, None, &mut Vec::new())?;
        Ok(importer.graph)
    }
}

impl Importer {
    /// Imports one graph, and appends the outer-scope values that it uses to `captured`.
    fn import_scope(
        &mut self,
        mut proto: GraphProto,
        parent: Option<ScopeId>,
        captured: &mut Vec<ValueId>,
    ) -> Result<ScopeId> {
        if self.scopes.len() > MAX_NESTING {
            bail!(Limit, "the nesting depth of subgraphs exceeds the limit of {MAX_NESTING}");
        }
        let id = ScopeId(self.graph.scopes.len());
        self.graph.scopes.push(Scope { parent, ..Scope::default() });
        let mut scope = HashMap::default();
        scope.reserve(proto.node.len() + proto.initializer.len());
        self.scopes.push(scope);
        self.define_initializers_and_inputs(id, &mut proto)?;

        // Define all outputs before resolving inputs, because the nodes may be unsorted.
        let first = self.graph.nodes.len();
        for node in take(&mut proto.node) {
            self.define_node(id, node)?;
        }
        let nodes: Vec<NodeId> = (first..self.graph.nodes.len()).map(NodeId).collect();
        // The node at `index` uses the values `uses[bounds[index]..bounds[index + 1]]`.
        let mut uses = Vec::new();
        let mut bounds = vec![0];
        for &node in &nodes {
            self.connect_inputs(node, &mut uses).map_err(|error| {
                error.context(format_args!("node {:?}", self.graph.get_label(node)))
            })?;
            bounds.push(uses.len());
        }
        let get_uses = |index: usize| &uses[bounds[index]..bounds[index + 1]];
        for node in self.sort_topologically(&nodes, get_uses)? {
            self.graph.link_node(node, id, None);
        }
        self.resolve_outputs(id, &mut proto)?;

        let used_values = uses.iter().chain(&self.graph[id].outputs);
        captured.extend(used_values.filter(|&&value| self.graph[value].scope != id));
        let scope = self.scopes.pop().unwrap_or_default();
        for info in &mut proto.value_info {
            if let Some(&value) = info.name.as_ref().and_then(|name| scope.get(name)) {
                info.name = Some(self.graph[value].name.clone());
            }
        }
        self.graph[id].proto = proto;
        Ok(id)
    }

    fn define_initializers_and_inputs(
        &mut self,
        id: ScopeId,
        proto: &mut GraphProto,
    ) -> Result<()> {
        let lists_all_initializers =
            self.graph.kind == GraphKind::ModelWithListedInitializers && id == ROOT;
        // Only one of several initializers with the same name is kept: see `check_initializers`.
        let names = proto.initializer.iter().map(|tensor| tensor.name.clone().unwrap_or_default());
        let last_indices: HashMap<Text, usize> = names.zip(0..).collect();
        for (index, tensor) in take(&mut proto.initializer).into_iter().enumerate() {
            let name = tensor.name.clone().unwrap_or_default();
            if last_indices[&name] == index {
                self.define_tensor(id, &name, tensor)?;
            }
        }
        for sparse in take(&mut proto.sparse_initializer) {
            let name = sparse.values.as_ref().and_then(|values| values.name.clone());
            self.define_value(id, &name.unwrap_or_default(), Origin::Sparse(sparse.into()))?;
        }
        for input in &proto.input {
            let name = input.name.clone().unwrap_or_default();
            let value = match self.scopes.last().and_then(|scope| scope.get(&name)) {
                Some(&value) if !matches!(self.graph[value].origin, Origin::Input) => value,
                _ => self.define_value(id, &name, Origin::Input)?,
            };
            // From IR version 4 on, an initializer that is also an input is only a default value.
            if !lists_all_initializers {
                self.graph.demote_constant(value);
            }
            self.graph[id].inputs.push(value);
        }
        Ok(())
    }

    /// Resolves the names in the graph's outputs and quantization annotations.
    fn resolve_outputs(&mut self, id: ScopeId, proto: &mut GraphProto) -> Result<()> {
        for output in &proto.output {
            let value = self.find_value(&output.name.clone().unwrap_or_default());
            let value = value.map_err(|error| error.context("graph output"))?;
            self.graph[value].is_output = true;
            self.graph[id].outputs.push(value);
        }
        for annotation in &mut proto.quantization_annotation {
            let parameters =
                annotation.quant_parameter_tensor_names.iter_mut().map(|e| &mut e.value);
            for name in parameters.chain([&mut annotation.tensor_name]).flatten() {
                if let Ok(value) = self.find_value(name) {
                    *name = self.graph[value].name.clone();
                    self.graph[value].is_pinned = true;
                    self.graph[id].annotated.push(value);
                }
            }
        }
        Ok(())
    }

    fn define_value(&mut self, scope: ScopeId, name: &Text, origin: Origin) -> Result<ValueId> {
        let value = self.graph.define_value(name, scope, origin);
        if self.graph[value].name.len() != name.len() {
            self.graph.renamed.push((value, name.clone()));
        }
        if self.scopes.last_mut().and_then(|names| names.insert(name.clone(), value)).is_some() {
            bail!(Malformed, "the value {name:?} is defined twice; expected unique names");
        }
        Ok(value)
    }

    fn find_value(&self, name: &Text) -> Result<ValueId> {
        let value = self.scopes.iter().rev().find_map(|scope| scope.get(name));
        value.copied().ok_or_else(|| {
            error!(Malformed, "the value {name:?} is not defined by any input, initializer or node")
        })
    }

    fn define_tensor(
        &mut self,
        scope: ScopeId,
        name: &Text,
        mut tensor: TensorProto,
    ) -> Result<()> {
        tensor.name = Some(name.clone());
        let origin = if is_readable(&tensor) {
            Origin::Constant(tensor.into())
        } else {
            Origin::Initializer(tensor.into())
        };
        self.define_value(scope, name, origin).map(drop)
    }

    /// Adds a node and defines its outputs. A Constant node with a dense tensor becomes a constant
    /// instead.
    fn define_node(&mut self, scope: ScopeId, mut proto: NodeProto) -> Result<()> {
        if proto.op_type.as_ref().is_none_or(|op| op.is_empty()) {
            bail!(
                Malformed,
                "node {:?} has no op_type; expected an operator name",
                proto.name.unwrap_or_default()
            );
        }
        if is_constant_node(&proto)
            && let ([name], [attribute]) = (&proto.output[..], &mut proto.attribute[..])
            && !name.is_empty()
        {
            match to_constant_tensor(take(attribute)) {
                Ok(tensor) => return self.define_tensor(scope, name, tensor),
                Err(original) => *attribute = *original,
            }
        }
        let id = NodeId(self.graph.nodes.len());
        let names = take(&mut proto.output);
        let mut node = Node::new(proto, scope);
        for (output_index, name) in names.iter().enumerate() {
            if name.is_empty() {
                node.outputs.push(None);
                continue;
            }
            let output = self.define_value(scope, name, Origin::Node(id))?;
            self.graph[output].output_index = output_index;
            node.outputs.push(Some(output));
        }
        self.graph.nodes.push(node);
        Ok(())
    }

    /// Resolves a node's inputs and imports its subgraphs. Appends every value that they use to
    /// `uses`.
    fn connect_inputs(&mut self, id: NodeId, uses: &mut Vec<ValueId>) -> Result<()> {
        for name in take(&mut self.graph[id].proto.input) {
            let input = if name.is_empty() { None } else { Some(self.find_value(&name)?) };
            self.graph[id].inputs.push(input);
            uses.extend(input);
        }
        let inner: Vec<_> = iter_subgraphs_mut(&mut self.graph[id].proto).map(take).collect();
        for proto in inner {
            let scope = self.import_scope(proto, Some(self.graph[id].scope), uses)?;
            self.graph[id].subgraphs.push(scope);
        }
        Ok(())
    }

    /// Sorts `nodes`, whose ids are consecutive, by depth-first search. Nodes that are already in
    /// topological order keep their order.
    fn sort_topologically<'r>(
        &self,
        nodes: &[NodeId],
        uses: impl Fn(usize) -> &'r [ValueId],
    ) -> Result<Vec<NodeId>> {
        let Some(&NodeId(first)) = nodes.first() else { return Ok(Vec::new()) };
        let mut is_entered = vec![false; nodes.len()];
        let mut is_emitted = vec![false; nodes.len()];
        let mut order = Vec::with_capacity(nodes.len());
        // The nodes that are entered but not yet emitted, each with its unvisited inputs.
        let mut stack = Vec::new();
        for start in 0..nodes.len() {
            if !is_entered[start] {
                is_entered[start] = true;
                stack.push((start, uses(start).iter()));
            }
            while let Some((index, unvisited)) = stack.last_mut() {
                let Some(&value) = unvisited.next() else {
                    is_emitted[*index] = true;
                    order.push(nodes[*index]);
                    stack.pop();
                    continue;
                };
                // A producer in another scope has no index among `nodes`.
                let producer =
                    self.graph.producer(value).and_then(|node| node.0.checked_sub(first));
                let Some(next) = producer.filter(|&next| is_emitted.get(next) == Some(&false))
                else {
                    continue;
                };
                if is_entered[next] {
                    bail!(
                        Malformed,
                        "node {:?} depends on itself; expected an acyclic graph",
                        self.graph.get_label(nodes[next])
                    );
                }
                is_entered[next] = true;
                stack.push((next, uses(next).iter()));
            }
        }
        Ok(order)
    }
}
