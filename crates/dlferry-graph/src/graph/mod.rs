//! The structure of a main graph or a function, including its subgraphs, without operator
//! semantics.
//!
//! A [`Graph`] stores values, nodes and scopes in three vectors, and an id is an index into one of
//! them. A scope is one `GraphProto`: the outermost graph or a subgraph. Its nodes form a linked
//! list, so that an [`Edit`] takes constant time.
//!
//! Values and nodes are never deleted, so ids stay valid. A replaced value points to its
//! replacement, its *alias*, which [`Graph::resolve_alias`] follows. A removed node is unlinked from
//! its scope.

mod bytes;
mod copy;
mod edit;
mod export;
mod import;
mod operand;
mod outputs;
pub mod prune;
mod subgraph_names;
mod table;
mod verify;

use std::ops::{Index, IndexMut};

pub use copy::get_copy_name;
use dlferry_codec::proto::{
    GraphProto, ModelProto, NodeProto, OperatorSetIdProto, SparseTensorProto, TensorProto, Text,
};
pub use edit::{Edit, Liveness};
use foldhash::HashSet;
pub use operand::{NewNode, Operand};
use smallvec::SmallVec;
pub use table::Table;

/// Declares each id type and implements `Index` for the corresponding vector of the graph.
macro_rules! id_types {
    ($($id:ident => $table:ident: $row:ty),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $id(pub usize);

        impl From<$id> for usize {
            fn from(id: $id) -> usize {
                id.0
            }
        }

        impl Index<$id> for Graph {
            type Output = $row;

            fn index(&self, id: $id) -> &$row {
                &self.$table[id.0]
            }
        }

        impl IndexMut<$id> for Graph {
            fn index_mut(&mut self, id: $id) -> &mut $row {
                &mut self.$table[id.0]
            }
        }
    )*};
}

id_types!(ValueId => values: Definition, NodeId => nodes: Node, ScopeId => scopes: Scope);

/// The outermost scope.
pub const ROOT: ScopeId = ScopeId(0);

/// The owner of a graph, which determines how its constants are exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GraphKind {
    /// A model, whose constants are initializers.
    Model,
    /// A model from before IR 4, in which each initializer is also an input of the main graph.
    ModelWithListedInitializers,
    /// A function, whose constants are Constant nodes.
    Function,
}

impl GraphKind {
    pub fn from_model(model: &ModelProto) -> Self {
        match model.ir_version {
            Some(..4) => Self::ModelWithListedInitializers,
            _ => Self::Model,
        }
    }
}

#[derive(Clone)]
pub struct Graph {
    values: Vec<Definition>,
    nodes: Vec<Node>,
    /// The links of each node. They are separate so that following them causes few cache misses.
    links: Vec<Links>,
    scopes: Vec<Scope>,
    pub kind: GraphKind,
    pub imports: Vec<OperatorSetIdProto>,
    /// The opset version of the default domain.
    pub opset: i64,
    /// The number of edits applied so far.
    pub revision: usize,
    /// The value names in use. Names are unique across scopes, so that any value can move to
    /// another scope.
    names: HashSet<Text>,
    /// The most recent numeric suffix that was appended to make a name unique.
    suffix: usize,
    /// The values that were renamed on import because of a name collision, with their original
    /// names.
    pub renamed: Vec<(ValueId, Text)>,
}

/// The name, origin and usage of a value.
#[derive(Clone)]
pub struct Definition {
    pub name: Text,
    /// The length of the suffix that was appended to make `name` unique.
    suffix_len: usize,
    pub scope: ScopeId,
    pub origin: Origin,
    /// The index of the value among the outputs of its producer.
    pub output_index: usize,
    /// The value that has replaced this one.
    pub alias: Option<ValueId>,
    /// An upper bound on the number of uses as a node input or graph output. The bound is exact
    /// after dead nodes have been removed.
    pub uses: usize,
    pub is_output: bool,
    /// Whether the value must be kept under its name, because a quantization annotation references
    /// it or a kernel may write to it.
    pub is_pinned: bool,
}

/// The source of a value.
#[derive(Clone)]
pub enum Origin {
    Input,
    Constant(Box<TensorProto>),
    /// An initializer that is not constant, such as the default value of an input.
    Initializer(Box<TensorProto>),
    Sparse(Box<SparseTensorProto>),
    Node(NodeId),
}

#[derive(Clone)]
pub struct Node {
    /// The message without its inputs and outputs, and with empty graphs for its subgraphs.
    pub proto: NodeProto,
    pub inputs: SmallVec<[Option<ValueId>; 2]>,
    pub outputs: SmallVec<[Option<ValueId>; 1]>,
    pub subgraphs: Vec<ScopeId>,
    pub scope: ScopeId,
    /// Whether an edit created the node or changed its operator.
    pub is_added: bool,
    /// Whether the node may remain in the graph after its only output has been replaced.
    pub may_outlive_outputs: bool,
}

/// The adjacent nodes in a scope's list.
#[derive(Clone, Copy, Default)]
struct Links {
    previous: Option<NodeId>,
    next: Option<NodeId>,
}

/// The main graph, a function's body, or a subgraph.
#[derive(Clone, Default)]
pub struct Scope {
    /// The message without its nodes and initializers.
    pub proto: GraphProto,
    pub parent: Option<ScopeId>,
    /// A value for each of the message's inputs.
    pub inputs: Vec<ValueId>,
    /// The outputs as imported. [`Graph::iter_outputs`] resolves their aliases.
    pub outputs: Vec<ValueId>,
    /// The values that the scope's quantization annotations reference.
    pub annotated: Vec<ValueId>,
    /// Whether the scope's nodes have been moved into its parent.
    pub is_inlined: bool,
    /// The head and tail of the linked list of nodes, which is in topological order.
    first: Option<NodeId>,
    last: Option<NodeId>,
}

impl Node {
    fn new(proto: NodeProto, scope: ScopeId) -> Self {
        Self {
            proto,
            inputs: SmallVec::new(),
            outputs: SmallVec::new(),
            subgraphs: Vec::new(),
            scope,
            is_added: false,
            may_outlive_outputs: false,
        }
    }

    /// Iterates over the inputs, skipping omitted optional ones.
    pub fn inputs(&self) -> impl DoubleEndedIterator<Item = ValueId> + '_ {
        self.inputs.iter().flatten().copied()
    }

    /// Iterates over the outputs, skipping omitted optional ones.
    pub fn outputs(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.outputs.iter().flatten().copied()
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    pub fn output(&self, index: usize) -> Option<ValueId> {
        *self.outputs.get(index)?
    }
}

impl Graph {
    /// Returns the node that follows `node` in its scope.
    pub fn get_next_node(&self, node: NodeId) -> Option<NodeId> {
        self.links[node.0].next
    }

    /// Returns the number of value ids, including replaced values.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// Returns the number of node ids, including removed nodes.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Returns the number of scope ids. Scopes are numbered in file order.
    pub fn scope_count(&self) -> usize {
        self.scopes.len()
    }

    pub fn value_ids(&self) -> impl Iterator<Item = ValueId> + use<> {
        (0..self.values.len()).map(ValueId)
    }

    /// Iterates over the nodes of `scope` in topological order.
    pub fn iter_nodes(&self, scope: ScopeId) -> impl Iterator<Item = NodeId> + '_ {
        std::iter::successors(self[scope].first, |&node| self.links[node.0].next)
    }

    /// Iterates over the nodes of `scope` in reverse topological order.
    pub fn iter_nodes_rev(&self, scope: ScopeId) -> impl Iterator<Item = NodeId> + '_ {
        std::iter::successors(self[scope].last, |&node| self.links[node.0].previous)
    }

    /// Lists all nodes in topological order, each before the nodes of its subgraphs.
    pub fn list_ordered_nodes(&self) -> Vec<NodeId> {
        fn visit_scope(graph: &Graph, scope: ScopeId, order: &mut Vec<NodeId>) {
            for node in graph.iter_nodes(scope) {
                order.push(node);
                for &inner in &graph[node].subgraphs {
                    visit_scope(graph, inner, order);
                }
            }
        }
        if self.scopes.len() == 1 {
            return self.iter_nodes(ROOT).collect();
        }
        let mut order = Vec::new();
        visit_scope(self, ROOT, &mut order);
        order
    }

    /// Lists the scopes that are still in the graph, each before its nested scopes.
    pub fn list_live_scopes(&self) -> Vec<ScopeId> {
        let mut scopes = vec![ROOT];
        if self.scopes.len() > 1 {
            scopes.extend(
                self.list_ordered_nodes().into_iter().flat_map(|node| &self[node].subgraphs),
            );
        }
        scopes
    }

    /// Follows the aliases of `value` to its current replacement.
    pub fn resolve_alias(&self, mut value: ValueId) -> ValueId {
        while let Some(alias) = self[value].alias {
            value = alias;
        }
        value
    }

    /// Iterates over the outputs of `scope`, with aliases resolved.
    pub fn iter_outputs(&self, scope: ScopeId) -> impl Iterator<Item = ValueId> + '_ {
        self[scope].outputs.iter().map(|&output| self.resolve_alias(output))
    }

    pub fn producer(&self, value: ValueId) -> Option<NodeId> {
        match self[value].origin {
            Origin::Node(node) => Some(node),
            _ => None,
        }
    }

    pub fn constant(&self, value: ValueId) -> Option<&TensorProto> {
        match &self[value].origin {
            Origin::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Iterates over `scope` and its ancestors, innermost first.
    fn iter_enclosing_scopes(&self, scope: ScopeId) -> impl Iterator<Item = ScopeId> + '_ {
        std::iter::successors(Some(scope), |&scope| self[scope].parent)
    }

    /// Returns `scope`, or the scope into which it was inlined.
    pub fn get_host_scope(&self, scope: ScopeId) -> ScopeId {
        self.iter_enclosing_scopes(scope).find(|&scope| !self[scope].is_inlined).unwrap_or(ROOT)
    }

    /// Returns whether the values of `outer` are visible in `inner`.
    pub fn encloses(&self, outer: ScopeId, inner: ScopeId) -> bool {
        let outer = self.get_host_scope(outer);
        self.iter_enclosing_scopes(inner).any(|scope| scope == outer)
    }

    /// Returns the innermost scope whose values are visible in both `a` and `b`.
    pub fn find_common_scope(&self, a: ScopeId, b: ScopeId) -> ScopeId {
        self.iter_enclosing_scopes(a).find(|&scope| self.encloses(scope, b)).unwrap_or(ROOT)
    }

    /// Returns the node's name, or the name of its first output if the node is unnamed.
    pub fn get_label(&self, node: NodeId) -> Text {
        let named = self[node].proto.name.clone().filter(|name| !name.is_empty());
        let output = || self[node].outputs().next().map(|output| self[output].name.clone());
        named.or_else(output).unwrap_or_default()
    }

    /// Adds a value named `base_name`, with a numeric suffix if that name is in use.
    fn define_value(&mut self, base_name: &Text, scope: ScopeId, origin: Origin) -> ValueId {
        let name = make_unique_name(&mut self.names, &mut self.suffix, base_name);
        let suffix_len = name.len() - base_name.len();
        let value = self.define_named_value(name, scope, origin);
        self[value].suffix_len = suffix_len;
        value
    }

    /// Returns the value's name without its uniqueness suffix. Replacements are named after it, so
    /// that suffixes do not accumulate along a chain of replacements.
    fn get_base_name(&self, value: ValueId) -> Text {
        let Definition { name, suffix_len, .. } = &self[value];
        name[..name.len().saturating_sub(*suffix_len)].to_vec().into()
    }

    /// Adds a value with a `name` that the caller has already reserved.
    fn define_named_value(&mut self, name: Text, scope: ScopeId, origin: Origin) -> ValueId {
        self.values.push(Definition {
            name,
            suffix_len: 0,
            scope,
            origin,
            output_index: 0,
            alias: None,
            uses: 0,
            is_output: false,
            is_pinned: false,
        });
        ValueId(self.values.len() - 1)
    }

    /// Inserts `node` into the list of `scope`, before `next` or else at the end.
    fn link_node(&mut self, node: NodeId, scope: ScopeId, next: Option<NodeId>) {
        self.links.resize(self.nodes.len(), Links::default());
        let previous = match next {
            Some(next) => self.links[next.0].previous.replace(node),
            None => self[scope].last.replace(node),
        };
        match previous {
            Some(previous) => self.links[previous.0].next = Some(node),
            None => self[scope].first = Some(node),
        }
        self.links[node.0] = Links { previous, next };
        self[node].scope = scope;
    }

    /// Unlinks `node` from its list. Its `next` field is kept, so that an iteration can continue.
    fn unlink_node(&mut self, node: NodeId) {
        let (Links { previous, next }, scope) = (self.links[node.0], self[node].scope);
        match previous {
            Some(previous) => self.links[previous.0].next = next,
            None => self[scope].first = next,
        }
        match next {
            Some(next) => self.links[next.0].previous = previous,
            None => self[scope].last = previous,
        }
    }
}

/// Reserves and returns `base_name`, with the next unused numeric suffix if it is already reserved.
pub fn make_unique_name(
    reserved_names: &mut HashSet<Text>,
    suffix: &mut usize,
    base_name: &Text,
) -> Text {
    let mut name = base_name.clone();
    while !reserved_names.insert(name.clone()) {
        *suffix += 1;
        name = [base_name, format!("_{suffix}").as_bytes()].concat().into();
    }
    name
}
