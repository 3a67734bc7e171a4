//! Finds the weights that a run reads only partially, and the inputs that index them.

use dlferry_bridge::Result;
use dlferry_codec::Model;
use dlferry_graph::{
    facts::Fact,
    graph::{Graph, GraphKind, Origin, ROOT, Table, ValueId},
    infer::{Analysis, Functions},
    ops::{Arithmetic, Kind, get_table_lookups, normalize_axis, reads_part_of_first_input},
    symbols::Symbols,
    weights::WeightReader,
};
use foldhash::{HashMap, HashSet};

#[derive(Default)]
pub struct Tables {
    /// For each input whose elements are indices, the row count of the smallest table that it
    /// indexes.
    pub row_counts: HashMap<String, u64>,
    /// The weights that are indexed or sliced depending on an input, directly or through nodes that
    /// consume only weights.
    partially_read: HashSet<String>,
}

impl Tables {
    /// Analyzes `model`. Returns no tables if the import fails, since running the model reports
    /// that error.
    pub fn from_model(model: &Model) -> Self {
        Self::try_from_model(model).unwrap_or_default()
    }

    /// Returns whether the inputs determine which part of the weight `weight_name`, as named by
    /// [`Model::tensors`], a run reads.
    pub fn contains(&self, weight_name: &str) -> bool {
        list_value_names(weight_name).any(|name| self.partially_read.contains(name))
    }

    fn try_from_model(model: &Model) -> Result<Self> {
        let proto = model.proto();
        let main = proto.graph.as_deref().cloned().unwrap_or_default();
        let graph = &Graph::import(main, GraphKind::from_model(proto), &proto.opset_import)?;
        let functions = Functions::new(proto, WeightReader(model), &|_, _| false)?;
        let analysis = Analysis::new(graph, &functions, |tensor| Ok(Fact::from_header(tensor)))?
            .infer_graph(graph, &functions);
        let nodes = graph.list_ordered_nodes();
        let mut is_variable = Table::<ValueId, bool>::default();
        for value in graph.value_ids() {
            is_variable[value] = matches!(graph[value].origin, Origin::Input);
        }
        for node in nodes.iter().map(|&node| &graph[node]) {
            let has_variable_input =
                !node.subgraphs.is_empty() || node.inputs().any(|input| is_variable[input]);
            node.outputs().for_each(|output| is_variable[output] = has_variable_input);
        }

        let symbols = Symbols::default();
        let mut row_counts = HashMap::<ValueId, u64>::default();
        let mut partially_read = HashSet::default();
        for &id in nodes.iter().rev() {
            let (node, facts) = (&graph[id], &analysis[id]);
            let has_variable_output = node.outputs().any(|output| is_variable[output]);
            let mut index_inputs = Vec::new();
            for lookup in analysis.with_inference_context(graph, &symbols, id, get_table_lookups) {
                let Some(table) = node.input(lookup.table_input) else { continue };
                partially_read.extend(has_variable_output.then_some(table));
                let Some(indices) = node.input(lookup.indices_input) else { continue };
                let dims = analysis[table].dims.as_deref().unwrap_or_default();
                let row_count =
                    normalize_axis(lookup.axis, dims.len()).and_then(|i| dims[i].known());
                index_inputs.extend(row_count.filter(|&n| n > 0).map(|n| (indices, n as u64)));
            }
            // Indices remain valid through nodes that only move or cast elements.
            if matches!(facts.operator.arithmetic, Arithmetic::None | Arithmetic::Cast)
                && let Some(&row_count) = node.outputs().filter_map(|v| row_counts.get(&v)).min()
            {
                let data_inputs = match facts.operator.kind {
                    Kind::Concat => 0..node.inputs.len(),
                    Kind::Where => 1..3,
                    _ => 0..1,
                };
                let inputs = data_inputs.filter_map(|index| node.input(index));
                index_inputs.extend(inputs.map(|input| (input, row_count)));
            }
            for (indices, row_count) in index_inputs {
                let smallest = row_counts.entry(indices).or_insert(row_count);
                *smallest = row_count.min(*smallest);
            }

            if has_variable_output && reads_part_of_first_input(&node.proto) {
                partially_read.extend(node.input(0));
            }
            if node.outputs().any(|v| !is_variable[v] && partially_read.contains(&v)) {
                partially_read.extend(node.inputs());
            }
        }

        let original_names: HashMap<_, _> = graph.renamed.iter().cloned().collect();
        let get_name =
            |value: ValueId| original_names.get(&value).unwrap_or(&graph[value].name).to_string();
        let inputs = graph[ROOT].inputs.iter();
        Ok(Self {
            row_counts: inputs.filter_map(|&v| Some((get_name(v), *row_counts.get(&v)?))).collect(),
            partially_read: partially_read.into_iter().map(get_name).collect(),
        })
    }
}

/// Iterates over the possible value names of a weight. In a subgraph, `weight_name` is prefixed
/// with a path that ends in a slash.
pub fn list_value_names(weight_name: &str) -> impl Iterator<Item = &str> {
    let suffixes = weight_name.match_indices('/').map(|(index, _)| &weight_name[index + 1..]);
    suffixes.chain([weight_name])
}
