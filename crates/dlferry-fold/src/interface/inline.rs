//! Replaces each call of a model-local function by the function's body.

use std::mem::take;

use dlferry_bridge::{Result, bail};
use dlferry_codec::{
    Model,
    internal::{edit_nested_nodes, iter_all_nodes, iter_subgraphs, iter_subgraphs_mut},
    proto::{FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, Text},
};
use dlferry_graph::{
    graph::{make_unique_name, prune::iter_defined_names},
    infer::{Functions, MAX_CALL_DEPTH, MAX_EXPANSION},
    protos::{NodeExt, bind_references, get_default_opset, get_label, is_default_domain},
    weights::WeightReader,
};
use foldhash::{HashMap, HashSet};

use crate::{Executor, Report, controls::Controls};

/// The opset in which operators such as Softmax changed their meaning, but not their signature.
const REDEFINING_OPSET: i64 = 13;

/// Maps the value names of a function to those at one call.
type Renaming = HashMap<Text, Text>;

struct Inliner<'a> {
    functions: &'a Functions<'a>,
    controls: &'a Controls,
    report: &'a mut Report,
    imports: Vec<OperatorSetIdProto>,
    value_names: HashSet<Text>,
    node_names: HashSet<Text>,
    suffix: usize,
    added_count: u64,
}

/// Inlines every call that is not kept, and removes the functions that have no remaining call.
pub fn inline_functions(
    model: &mut Model,
    executor: &dyn Executor,
    controls: &Controls,
    report: &mut Report,
) -> Result<()> {
    let mut proto = model.proto().clone();
    let is_pure = |domain: &str, op_type: &str| executor.is_pure(domain, op_type);
    let functions = &Functions::new(&proto, WeightReader(model), &is_pure)?;
    let subgraphs = iter_all_nodes(&proto).flat_map(iter_subgraphs);
    let graphs = proto.graph.as_deref().into_iter().chain(subgraphs);
    let mut inliner = Inliner {
        functions,
        controls,
        report,
        imports: proto.opset_import.clone(),
        value_names: graphs.flat_map(iter_defined_names).cloned().collect(),
        node_names: iter_all_nodes(&proto).filter_map(|node| node.name.clone()).collect(),
        suffix: 0,
        added_count: 0,
    };
    let main = proto.graph.get_or_insert_default();
    main.node = inliner.inline_calls(take(&mut main.node), 0)?;

    let roots = functions.list_callees(&main.node);
    let mut is_called = functions.find_reachable(&proto.functions, roots).into_iter();
    proto.functions.retain(|_| is_called.next() == Some(true));
    let used_domains: HashSet<_> = iter_all_nodes(&proto).map(|node| node.domain.clone()).collect();
    inliner.imports.retain(|import| {
        is_default_domain(&import.domain)
            || used_domains.contains(&import.domain)
            || functions.protos.iter().all(|function| function.domain != import.domain)
    });
    proto.opset_import = inliner.imports;
    *model.proto_mut() = proto;
    Ok(())
}

impl<'a> Inliner<'a> {
    fn inline_calls(&mut self, nodes: Vec<NodeProto>, depth: usize) -> Result<Vec<NodeProto>> {
        let mut result = Vec::with_capacity(nodes.len());
        for mut node in nodes {
            let Some(function) = self.find_inlinable_callee(&node) else {
                for graph in iter_subgraphs_mut(&mut node) {
                    graph.node = self.inline_calls(take(&mut graph.node), depth + 1)?;
                }
                result.push(node);
                continue;
            };
            // `Functions` has checked both limits, but not for calls inside graph attributes.
            if depth > 2 * MAX_CALL_DEPTH || self.added_count > MAX_EXPANSION {
                bail!(
                    Limit,
                    "inlining function {:?} exceeds the nesting depth of {} or {MAX_EXPANSION} nodes",
                    node.op(),
                    2 * MAX_CALL_DEPTH
                );
            }
            let body = self.instantiate_body(function, &node);
            result.extend(self.inline_calls(body, depth + 1)?);
        }
        Ok(result)
    }

    /// Returns the function that `node` calls, if the call is to be inlined.
    fn find_inlinable_callee(&mut self, node: &NodeProto) -> Option<&'a FunctionProto> {
        let function = &self.functions.protos[self.functions.classify_node(node, 0, 0).callee?];
        if self.controls.keeps_node(node, &get_label(node)) {
            return None;
        }
        // ONNX requires the operators of a function to be the same in the model's opsets.
        if let Some(opset) = get_default_opset(&function.opset_import)
            && let Some(model_opset) = get_default_opset(&self.imports)
            && opset != model_opset
            && opset.min(model_opset) < REDEFINING_OPSET
        {
            self.report.add_warning(format!(
                "function {:?} was not inlined: it has opset {opset}, and the model has {model_opset}",
                node.op()
            ));
            return None;
        }
        Some(function)
    }

    /// Returns the nodes of `function`, with the inputs, outputs and attributes of `call`.
    fn instantiate_body(&mut self, function: &FunctionProto, call: &NodeProto) -> Vec<NodeProto> {
        for import in &function.opset_import {
            let is_same_domain = |other: &OperatorSetIdProto| {
                other.domain == import.domain
                    || (is_default_domain(&other.domain) && is_default_domain(&import.domain))
            };
            if !self.imports.iter().any(is_same_domain) {
                self.imports.push(import.clone());
            }
        }
        let arguments = call.input.iter().cloned().chain(std::iter::repeat(Text::default()));
        let mut renaming: Renaming = function.input.iter().cloned().zip(arguments).collect();
        let mut copies = Vec::new();
        for (name, result) in function.output.iter().zip(&call.output) {
            match renaming.get(name) {
                _ if result.is_empty() => {}
                Some(source) => {
                    copies.push(NodeProto::new("Identity", [source.clone()], [result.clone()]));
                }
                None => _ = renaming.insert(name.clone(), result.clone()),
            }
        }
        let prefix = get_label(call);
        for name in function.node.iter().flat_map(|node| &node.output) {
            if !name.is_empty() && !renaming.contains_key(name) {
                renaming.insert(name.clone(), self.make_value_name(&prefix, name));
            }
        }
        let mut nodes = function.node.clone();
        self.rename_nodes(&mut nodes, &renaming, &prefix);
        // A graph attribute uses the caller's names, so attributes are bound after the renaming.
        edit_nested_nodes(&mut nodes, &mut |node| {
            bind_references(node, [&call.attribute, &function.attribute_proto]);
            self.added_count += 1;
        });
        nodes.extend(copies);
        nodes
    }

    fn make_value_name(&mut self, prefix: &Text, name: &Text) -> Text {
        make_unique_name(&mut self.value_names, &mut self.suffix, &join_names(prefix, name))
    }

    fn rename_nodes(&mut self, nodes: &mut [NodeProto], renaming: &Renaming, prefix: &Text) {
        for node in nodes {
            let label = get_label(node);
            let name = make_unique_name(
                &mut self.node_names,
                &mut self.suffix,
                &join_names(prefix, &label),
            );
            // A kept node is matched by its label later, and the export makes that name unique.
            node.name = Some(if self.controls.keeps_name(&label) { label } else { name });
            for name in node.input.iter_mut().chain(&mut node.output) {
                rename_value(name, renaming);
            }
            for graph in iter_subgraphs_mut(node) {
                self.rename_subgraph(graph, renaming.clone(), prefix);
            }
        }
    }

    fn rename_subgraph(&mut self, graph: &mut GraphProto, mut renaming: Renaming, prefix: &Text) {
        for name in iter_defined_names(graph) {
            renaming.insert(name.clone(), self.make_value_name(prefix, name));
        }
        let infos = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
        let sparse = graph.sparse_initializer.iter_mut().filter_map(|t| t.values.as_deref_mut());
        let tensor_names = graph.initializer.iter_mut().chain(sparse).map(|t| &mut t.name);
        for name in infos.map(|info| &mut info.name).chain(tensor_names).flatten() {
            rename_value(name, &renaming);
        }
        self.rename_nodes(&mut graph.node, &renaming, prefix);
    }
}

fn join_names(prefix: &Text, name: &Text) -> Text {
    [&prefix[..], b"/", &name[..]].concat().into()
}

fn rename_value(name: &mut Text, renaming: &Renaming) {
    if let Some(new_name) = renaming.get(name) {
        name.clone_from(new_name);
    }
}
