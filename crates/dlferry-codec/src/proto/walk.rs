//! Visits every tensor of a model: initializers, attributes, subgraphs, functions, training graphs.
//!
//! [`shared::visit_model`] and [`mutable::visit_model`] visit the tensors in the same order. Each
//! tensor is passed with its [`TensorLocation`], which builds the qualified name only on request.

use std::borrow::Cow;

use super::{find::to_str_lossy, nodes::is_default_domain, *};

/// A tensor's message, dense or sparse.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AnyTensor<Dense, Sparse> {
    Dense(Dense),
    Sparse(Sparse),
}

pub(crate) type AnyTensorRef<'a> = AnyTensor<&'a TensorProto, &'a SparseTensorProto>;
pub(crate) type AnyTensorMut<'a> = AnyTensor<&'a mut TensorProto, &'a mut SparseTensorProto>;

impl AnyTensorMut<'_> {
    /// Returns the name in the message. A sparse tensor has the name of its `values`.
    pub fn name(&self) -> Option<&Text> {
        match self {
            AnyTensor::Dense(tensor) => tensor.name.as_ref(),
            AnyTensor::Sparse(sparse) => sparse.values.as_ref()?.name.as_ref(),
        }
    }

    pub fn for_each_dense(self, visit: &mut dyn FnMut(&mut TensorProto)) {
        match self {
            AnyTensor::Dense(tensor) => visit(tensor),
            AnyTensor::Sparse(sparse) => {
                if let Some(values) = &mut sparse.values {
                    visit(values);
                }
                if let Some(indices) = &mut sparse.indices {
                    visit(indices);
                }
            }
        }
    }
}

/// The role of a tensor in its graph.
#[derive(Clone, Copy)]
pub(crate) enum TensorRole<'a> {
    Initializer,
    /// The value of a Constant node with this output.
    Constant(&'a Text),
    /// Any other attribute that contains one tensor.
    Attribute,
    /// An item of an attribute that is a list of tensors.
    ListAttribute,
}

/// The part of a model that a graph belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Root {
    MainGraph,
    Function,
    Training,
}

/// A graph or a function's body.
pub(crate) struct Scope {
    pub root: Root,
    /// The slash-terminated path of the subgraph or function. Empty for the main graph.
    path: String,
}

impl Scope {
    fn make_child(&self, name: &str) -> Self {
        Self { root: self.root, path: format!("{}{name}/", self.path) }
    }
}

/// The location of a tensor in a model.
pub(crate) struct TensorLocation<'a> {
    pub role: TensorRole<'a>,
    pub scope: &'a Scope,
    /// Builds the name of an attribute's tensor. `None` for an initializer, which has its own name.
    attribute: Option<&'a dyn Fn() -> String>,
}

impl TensorLocation<'_> {
    pub fn is_initializer(&self) -> bool {
        matches!(self.role, TensorRole::Initializer)
    }

    /// Returns the name under which [`Model::tensor`](crate::Model::tensor) finds `message`.
    pub fn get_name<'a>(&self, message: AnyTensorRef<'a>) -> Cow<'a, str> {
        let local_name = match (self.attribute, message) {
            (Some(name), _) => name().into(),
            (None, AnyTensor::Dense(tensor)) => to_str_lossy(&tensor.name),
            (None, AnyTensor::Sparse(sparse)) => {
                sparse.values.as_ref().map_or("".into(), |values| to_str_lossy(&values.name))
            }
        };
        if self.scope.path.is_empty() {
            local_name
        } else {
            format!("{}{local_name}", self.scope.path).into()
        }
    }
}

/// Formats `domain.name`, followed by `:overload` if `function` has one.
fn format_function_name(function: &FunctionProto) -> String {
    let domain = to_str_lossy(&function.domain);
    let name = to_str_lossy(&function.name);
    match &function.overload {
        Some(overload) if !overload.is_empty() => format!("{domain}.{name}:{overload}"),
        _ => format!("{domain}.{name}"),
    }
}

/// Defines the traversal for both `&` and `&mut`, so that the two have the same order.
macro_rules! define_traversal {
    ($module:ident, $any_tensor:ident, $iter:ident $(, $mutable:tt)?) => {
        pub(crate) mod $module {
            use super::*;

            type Visit<'v, 'a> = &'v mut dyn FnMut(&TensorLocation<'_>, $any_tensor<'a>);

            pub fn visit_model<'a>(model: &'a $($mutable)? ModelProto, visit: Visit<'_, 'a>) {
                let make_root = |root| Scope { root, path: String::new() };
                if let Some(main) = & $($mutable)? model.graph {
                    visit_graph(main, &make_root(Root::MainGraph), visit);
                }
                for function in model.functions.$iter() {
                    let scope = make_root(Root::Function).make_child(&format_function_name(function));
                    for default in function.attribute_proto.$iter() {
                        let name = default.name.clone();
                        let format_label = || format!("@{}", to_str_lossy(&name));
                        visit_attribute(default, TensorRole::Attribute, &scope, &format_label, visit);
                    }
                    visit_nodes(& $($mutable)? function.node, &scope, visit);
                }
                for (index, training) in model.training_info.$iter().enumerate() {
                    let scope = |field: &str| {
                        make_root(Root::Training).make_child(&format!("training_info[{index}].{field}"))
                    };
                    if let Some(initialization) = & $($mutable)? training.initialization {
                        visit_graph(initialization, &scope("initialization"), visit);
                    }
                    if let Some(algorithm) = & $($mutable)? training.algorithm {
                        visit_graph(algorithm, &scope("algorithm"), visit);
                    }
                }
            }

            fn visit_graph<'a>(graph: &'a $($mutable)? GraphProto, scope: &Scope, visit: Visit<'_, 'a>) {
                let location = TensorLocation { role: TensorRole::Initializer, scope, attribute: None };
                for tensor in graph.initializer.$iter() {
                    visit(&location, AnyTensor::Dense(tensor));
                }
                for sparse in graph.sparse_initializer.$iter() {
                    visit(&location, AnyTensor::Sparse(sparse));
                }
                visit_nodes(& $($mutable)? graph.node, scope, visit);
            }

            fn visit_nodes<'a>(nodes: &'a $($mutable)? [NodeProto], scope: &Scope, visit: Visit<'_, 'a>) {
                for NodeProto { attribute: attributes, output, op_type, domain, .. } in nodes {
                    // Node names may be missing or repeated, but an output's name is unique.
                    let output = output.iter().find(|name| !name.is_empty());
                    let output = output.cloned().unwrap_or_default();
                    let is_standard = is_default_domain(domain);
                    let is_constant = is_standard && op_type.as_ref().is_some_and(|op| op == "Constant");
                    let role =
                        if is_constant { TensorRole::Constant(&output) } else { TensorRole::Attribute };
                    for attr in attributes.$iter() {
                        let name = attr.name.clone();
                        let format_label = || {
                            if is_constant {
                                output.to_string()
                            } else {
                                format!("{output}@{}", to_str_lossy(&name))
                            }
                        };
                        visit_attribute(attr, role, scope, &format_label, visit);
                    }
                }
            }

            fn visit_attribute<'a>(
                attribute: &'a $($mutable)? AttributeProto,
                role: TensorRole<'_>,
                scope: &Scope,
                format_label: &dyn Fn() -> String,
                visit: Visit<'_, 'a>,
            ) {
                let location = TensorLocation { role, scope, attribute: Some(format_label) };
                if let Some(tensor) = & $($mutable)? attribute.t {
                    visit(&location, AnyTensor::Dense(tensor));
                }
                if let Some(sparse) = & $($mutable)? attribute.sparse_tensor {
                    visit(&location, AnyTensor::Sparse(sparse));
                }
                let dense = attribute.tensors.$iter().map(AnyTensor::Dense);
                let sparse = attribute.sparse_tensors.$iter().map(AnyTensor::Sparse);
                for (index, message) in dense.chain(sparse).enumerate() {
                    let format_label = || format!("{}[{index}]", format_label());
                    let role = TensorRole::ListAttribute;
                    visit(&TensorLocation { role, scope, attribute: Some(&format_label) }, message);
                }
                if let Some(subgraph) = & $($mutable)? attribute.g {
                    visit_graph(subgraph, &scope.make_child(&format_label()), visit);
                }
                for (index, subgraph) in attribute.graphs.$iter().enumerate() {
                    visit_graph(subgraph, &scope.make_child(&format!("{}[{index}]", format_label())), visit);
                }
            }
        }
    };
}

define_traversal!(shared, AnyTensorRef, iter);
define_traversal!(mutable, AnyTensorMut, iter_mut, mut);
