//! Determines whether the folded graph needs a kernel that the original does not.
//!
//! A runtime selects a kernel by operator and dtypes. If the folded graph has no new combination of
//! those, the runtime need only check its shapes. ONNX Runtime does that in linear time, whereas
//! planning the execution is quadratic in the node count.

use dlferry_codec::proto::Text;
use dlferry_graph::{
    facts::data_type,
    graph::{Graph, NodeId, ValueId},
    infer::Analysis,
};
use foldhash::HashSet;
use smallvec::SmallVec;

/// The domain and operator of a node, and the dtypes of its inputs and outputs.
type Signature = (Option<Text>, Option<Text>, [SmallVec<[Option<i32>; 4]>; 2]);

/// The signatures of the original graph's nodes.
#[derive(Default)]
pub struct Kernels(HashSet<Signature>);

impl Kernels {
    /// Records `node`, which no edit has added or changed. A node with an unknown dtype is ignored.
    pub fn record_original(&mut self, graph: &Graph, analysis: &Analysis, node: NodeId) {
        let signature = make_signature(graph, analysis, node);
        if !signature.2.iter().any(|dtypes| dtypes.contains(&Some(data_type::UNDEFINED))) {
            self.0.insert(signature);
        }
    }

    /// Returns whether every node of `graph` has a recorded signature and no subgraph. A kernel in
    /// a branch that never runs may reject an input that has become constant.
    pub fn covers_graph(&self, graph: &Graph, analysis: &Analysis) -> bool {
        graph.list_ordered_nodes().into_iter().all(|node| {
            graph[node].subgraphs.is_empty()
                && self.0.contains(&make_signature(graph, analysis, node))
        })
    }
}

fn make_signature(graph: &Graph, analysis: &Analysis, node: NodeId) -> Signature {
    let get_dtypes = |values: &[Option<ValueId>]| {
        values.iter().map(|value| value.map(|value| analysis[value].dtype)).collect()
    };
    let node = &graph[node];
    let domain = node.proto.domain.clone().filter(|domain| !domain.is_empty());
    (domain, node.proto.op_type.clone(), [get_dtypes(&node.inputs), get_dtypes(&node.outputs)])
}
