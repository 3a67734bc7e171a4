//! Inserts inference barriers: Loops of zero iterations that make a value's shape opaque.
//!
//! Such a Loop returns its loop-carried value unchanged, shape inference treats that value's shape
//! as unknown, and no optimizer removes the Loop.

use std::{collections::BTreeSet, mem::take};

use dlferry_bridge::{DType, Result, Tensor, ValueType};
use dlferry_codec::{
    Model,
    internal::iter_subgraphs_mut,
    proto::{AttributeProto, GraphProto, NodeProto, Text, ValueInfoProto},
};
use dlferry_graph::{facts::data_type, protos::get_default_opset, weights::encode_value};

use super::stripped_model::count_definitions;

/// A node index and an input index. Nodes are indexed in file order, each before the nodes of its
/// subgraphs.
pub type InputIndex = (usize, usize);

struct BarrierInserter<'a> {
    inputs: &'a BTreeSet<InputIndex>,
    /// A prefix with which no name in the model begins.
    prefix: String,
    opset: i64,
    next_node_index: usize,
}

/// Inserts a barrier before each of `inputs`.
pub fn insert_barriers(model: &mut Model, inputs: &BTreeSet<InputIndex>) -> Result<()> {
    if inputs.is_empty() {
        return Ok(());
    }
    let defined_names = count_definitions(model);
    let is_free =
        |prefix: &String| !defined_names.keys().any(|name| name.starts_with(prefix.as_bytes()));
    let prefix = (0..).map(|number| format!("hidden{number}_")).find(is_free).unwrap_or_default();
    let opset = get_default_opset(&model.proto().opset_import).unwrap_or(0);
    let main = model.proto_mut().graph.get_or_insert_default();
    BarrierInserter { inputs, prefix, opset, next_node_index: 0 }.insert_into_nodes(&mut main.node)
}

impl BarrierInserter<'_> {
    fn insert_into_nodes(&mut self, nodes: &mut Vec<NodeProto>) -> Result<()> {
        for mut node in take(nodes) {
            let node_index = self.next_node_index;
            self.next_node_index += 1;
            for &(_, input_index) in self.inputs.range((node_index, 0)..(node_index + 1, 0)) {
                let output = format!("{}{node_index}_{input_index}", self.prefix);
                self.add_barrier(nodes, &node.input[input_index], &output)?;
                node.input[input_index] = output.into();
            }
            for graph in iter_subgraphs_mut(&mut node) {
                self.insert_into_nodes(&mut graph.node)?;
            }
            nodes.push(node);
        }
        Ok(())
    }

    /// Appends to `nodes` a barrier from `input` to `output`. All generated names begin with
    /// `output`.
    fn add_barrier(&self, nodes: &mut Vec<NodeProto>, input: &Text, output: &str) -> Result<()> {
        let make_name = |suffix: &str| Text::from(format!("{output}_{suffix}"));
        let make_constant = |output: Text, value: Tensor| -> Result<NodeProto> {
            let value = AttributeProto::tensor("value", encode_value(&value.into())?);
            Ok(NodeProto::new("Constant", None, [output]).with(value))
        };
        if self.opset < 9 {
            // Before opset 9, a Constant supports only floats.
            nodes.push(make_constant(make_name("zero"), Tensor::zeros(DType::FLOAT32, &[])?)?);
            let to = AttributeProto::int("to", data_type::INT64.into());
            nodes.push(
                NodeProto::new("Cast", [make_name("zero")], [make_name("trip_count")]).with(to),
            );
        } else {
            nodes.push(make_constant(make_name("trip_count"), Tensor::zeros(DType::INT64, &[])?)?);
        }
        let declare =
            |suffix, value_type: &ValueType| ValueInfoProto::new(make_name(suffix), value_type);
        let bool_type = ValueType::fixed(DType::BOOL, &[]);
        let body = GraphProto::new(
            output,
            [
                NodeProto::new("Identity", [make_name("going")], [make_name("still_going")]),
                NodeProto::new("Identity", [make_name("before")], [make_name("after")]),
            ],
            [
                declare("iteration", &ValueType::fixed(DType::INT64, &[]))?,
                declare("going", &bool_type)?,
                declare("before", &ValueType::Unknown)?,
            ],
            [declare("still_going", &bool_type)?, declare("after", &ValueType::Unknown)?],
        );
        let loop_inputs = [make_name("trip_count"), Text::default(), input.clone()];
        nodes.push(
            NodeProto::new("Loop", loop_inputs, [output.into()])
                .with(AttributeProto::graph("body", body)),
        );
        Ok(())
    }
}
