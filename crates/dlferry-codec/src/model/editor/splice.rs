//! Inserts, replaces and removes tensors in a model's message, in two passes.
//!
//! The first pass is [`walk`], which provides each tensor's name but cannot modify the lists that
//! contain the tensors. It records an [`Action`] for each tensor's address. The second pass
//! traverses the graphs and applies the actions.

use std::ptr;

use dlferry_bridge::{DType, Result, bail};
use foldhash::{HashMap, HashMapExt, HashSet};

use super::declarations::{Changes, get_type_or_unknown, is_compatible};
use crate::proto::{
    nodes::{get_standard_op, iter_subgraphs_mut},
    walk::{self, AnyTensor, TensorRole},
    *,
};

enum Action {
    Delete,
    Set(Box<TensorProto>),
}

struct Splice {
    /// The action for each edited tensor, keyed by the address of its message.
    actions: HashMap<usize, Action>,
    /// The domains and names of the functions whose output types may have changed.
    stale_functions: HashSet<(Text, Text)>,
}

/// Sets each tensor of `names` to the corresponding item of `tensors`, and removes `removed_names`.
pub(super) fn splice_tensors(
    model: &mut ModelProto,
    names: &[&str],
    tensors: Vec<TensorProto>,
    removed_names: &HashSet<&str>,
) -> Result<()> {
    let indices: HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
    let mut actions = HashMap::with_capacity(names.len() + removed_names.len());
    // The address of the first message that each tensor replaces.
    let mut addresses = vec![None; tensors.len()];
    let mut sparse_list_index = None;
    let mut ambiguous_index = None;
    walk::shared::visit_model(model, &mut |location, message| {
        let name = location.get_name(message);
        let address = match message {
            AnyTensor::Dense(tensor) => get_address(tensor),
            AnyTensor::Sparse(sparse) => get_address(sparse),
        };
        if let Some(&index) = indices.get(&*name) {
            if matches!((location.role, message), (TensorRole::ListAttribute, AnyTensor::Sparse(_)))
            {
                sparse_list_index = Some(index);
            }
            if *addresses[index].get_or_insert(address) != address {
                // Invalid UTF-8 decodes to U+FFFD, so different names can decode to one string.
                if name.contains(char::REPLACEMENT_CHARACTER) {
                    ambiguous_index = Some(index);
                }
                actions.insert(address, Action::Set(tensors[index].clone().into()));
            }
        } else if removed_names.contains(&*name) {
            actions.insert(address, Action::Delete);
        }
    });
    if let Some(index) = sparse_list_index {
        let name = names[index];
        bail!(
            Unsupported,
            "tensor {name:?} is in a list of sparse tensors, and cannot be made dense"
        );
    }
    if let Some(index) = ambiguous_index {
        let name = names[index];
        bail!(
            Name,
            "several tensors match {name:?}, since their names are not UTF-8: expected exactly one match"
        );
    }
    let mut added = Vec::new();
    for (tensor, address) in tensors.into_iter().zip(addresses) {
        match address {
            Some(address) => _ = actions.insert(address, Action::Set(tensor.into())),
            None => added.push(tensor),
        }
    }
    let mut splice = Splice { actions, stale_functions: HashSet::default() };
    splice.edit_model(model, added);
    Ok(())
}

fn get_function_id(domain: &Option<Text>, name: &Option<Text>) -> (Text, Text) {
    (domain.clone().unwrap_or_default(), name.clone().unwrap_or_default())
}

fn get_address<T>(message: &T) -> usize {
    ptr::from_ref(message).addr()
}

/// Returns true if replacing `old` by `new` may change its type or that of a dependent value.
fn is_retyped(old: &TensorProto, new: &TensorProto) -> bool {
    // The values of a short vector may determine another tensor's shape. Such a vector contains
    // integers, or a few floats for Resize and Range.
    let max_len = if matches!(new.dtype(), Ok(DType::INT64 | DType::INT32)) { 128 } else { 8 };
    let may_determine_shape = new.dims.len() <= 1 && new.dims.iter().all(|&len| len <= max_len);
    may_determine_shape || (old.data_type, &old.dims) != (new.data_type, &new.dims)
}

impl Splice {
    fn edit_model(&mut self, model: &mut ModelProto, added: Vec<TensorProto>) {
        let mut has_new_types = false;
        for function in &mut model.functions {
            function.attribute_proto.retain_mut(|attribute| {
                self.edit_attribute(attribute, &mut |_| has_new_types = true)
            });
            has_new_types |= self.edit_function(function);
        }
        if has_new_types {
            // Functions may call each other in any order, so the results of all of them count as
            // stale, and all are visited again.
            let functions = model.functions.iter();
            self.stale_functions = functions
                .map(|function| get_function_id(&function.domain, &function.name))
                .collect();
            for function in &mut model.functions {
                self.edit_function(function);
            }
        }

        // Before IR version 4, each initializer must also be a graph input.
        let lists_initializers = model.ir_version.is_some_and(|version| version < 4);
        let main = model.graph.get_or_insert_default();
        let mut changes = self.edit_graph(main);
        let inputs: HashMap<_, _> =
            main.input.iter().map(|input| (input.name.clone(), input.clone())).collect();
        for tensor in added {
            let input = inputs.get(&tensor.name);
            let is_declared =
                input.is_some_and(|input| is_compatible(input, &get_type_or_unknown(&tensor)));
            if !is_declared {
                changes.mark_retyped(&tensor.name, &tensor);
            }
            if input.is_none() && lists_initializers {
                main.input.push(ValueInfoProto { name: tensor.name.clone(), ..Default::default() });
            }
            main.initializer.push(tensor);
        }
        changes.update_graph(main);

        for training in &mut model.training_info {
            for graph in training.initialization.iter_mut().chain(&mut training.algorithm) {
                self.edit_graph(graph).update_graph(graph);
            }
        }
    }

    /// Edits `function`, and returns true if the type of one of its values may have changed.
    fn edit_function(&mut self, function: &mut FunctionProto) -> bool {
        let mut changes = Changes::default();
        self.edit_nodes(&mut function.node, &mut changes);
        let has_new_types = changes.has_new_types();
        changes.update_value_info(&mut function.node, &mut function.value_info);
        has_new_types
    }

    /// Edits the tensors of `graph`, and returns the changes to apply to its declarations.
    fn edit_graph(&mut self, graph: &mut GraphProto) -> Changes {
        let mut changes = Changes::default();
        graph.initializer.retain_mut(|tensor| {
            let name = tensor.name.clone();
            let is_kept =
                self.edit_dense_tensor(tensor, &mut |new| changes.mark_retyped(&name, new));
            if !is_kept {
                changes.mark_deleted(&name);
            }
            is_kept
        });
        let mut densified = Vec::new();
        graph.sparse_initializer.retain(|sparse| {
            let Some(action) = self.actions.remove(&get_address(sparse)) else { return true };
            let values = sparse.values.as_deref().cloned().unwrap_or_default();
            match action {
                Action::Delete => changes.mark_deleted(&values.name),
                Action::Set(replacement) => {
                    changes.mark_retyped(&values.name, &replacement);
                    densified.push(values.with_values(*replacement));
                }
            }
            false
        });
        self.edit_nodes(&mut graph.node, &mut changes);
        graph.initializer.extend(densified);
        changes
    }

    fn edit_nodes(&mut self, nodes: &mut Vec<NodeProto>, changes: &mut Changes) {
        nodes.retain_mut(|node| {
            let is_constant = get_standard_op(node) == b"Constant";
            let constant_output = if is_constant { node.output.first().cloned() } else { None };
            let attribute_count = node.attribute.len();
            let callee = get_function_id(&node.domain, &node.op_type);
            let mut is_stale = self.stale_functions.contains(&callee);
            node.attribute.retain_mut(|attribute| {
                let was_sparse = attribute.sparse_tensor.is_some();
                let is_kept = self.edit_attribute(attribute, &mut |new| match constant_output {
                    Some(_) => changes.mark_retyped(&constant_output, new),
                    None => is_stale = true,
                });
                // A dense Constant's attribute is named `value` instead of `sparse_value`.
                if constant_output.is_some() && was_sparse && attribute.t.is_some() {
                    attribute.name = Some("value".into());
                }
                is_kept
            });
            for graph in iter_subgraphs_mut(node) {
                let inner = self.edit_graph(graph);
                is_stale |= inner.has_new_types();
                inner.update_graph(graph);
            }
            if is_stale {
                changes.mark_stale(&node.output);
            }
            // Deleting a Constant's tensor deletes the node.
            let is_deleted = constant_output.is_some() && node.attribute.len() < attribute_count;
            if is_deleted {
                changes.mark_deleted(&constant_output);
            }
            !is_deleted
        });
    }

    /// Edits the tensors of `attribute`, and returns false if the attribute must be removed.
    fn edit_attribute(
        &mut self,
        attribute: &mut AttributeProto,
        mark_retyped: &mut dyn FnMut(&TensorProto),
    ) -> bool {
        attribute.tensors.retain_mut(|tensor| self.edit_dense_tensor(tensor, mark_retyped));
        attribute
            .sparse_tensors
            .retain(|sparse| self.actions.remove(&get_address(sparse)).is_none());
        let is_kept = attribute
            .t
            .as_deref_mut()
            .is_none_or(|tensor| self.edit_dense_tensor(tensor, mark_retyped));
        let Some(sparse) = attribute.sparse_tensor.as_deref() else { return is_kept };
        match self.actions.remove(&get_address(sparse)) {
            Some(Action::Delete) => return false,
            Some(Action::Set(replacement)) => {
                mark_retyped(&replacement);
                let values = attribute.sparse_tensor.take().and_then(|sparse| sparse.values);
                attribute.t = Some(values.unwrap_or_default().with_values(*replacement).into());
                attribute.r#type = Some(attribute_type::TENSOR);
            }
            None => {}
        }
        is_kept
    }

    /// Edits `tensor`, and returns false if it must be removed. Calls `mark_retyped` with the
    /// replacement if [`is_retyped`] is true for it.
    fn edit_dense_tensor(
        &mut self,
        tensor: &mut TensorProto,
        mark_retyped: &mut dyn FnMut(&TensorProto),
    ) -> bool {
        match self.actions.remove(&get_address(tensor)) {
            Some(Action::Delete) => return false,
            Some(Action::Set(replacement)) => {
                if is_retyped(tensor, &replacement) {
                    mark_retyped(&replacement);
                }
                *tensor = std::mem::take(tensor).with_values(*replacement);
            }
            None => {}
        }
        true
    }
}
