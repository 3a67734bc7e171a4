//! Builds the maps of a classifier's ZipMap outputs.
//!
//! ONNX Runtime's C API copies each map of a sequence three times to return it, which takes several
//! times as long as the run. A ZipMap node that only computes a graph output is therefore replaced
//! by an Identity node at load time, and its maps are built from the matrix of scores.

use std::collections::{HashMap, HashSet};

use dlferry_bridge::{DType, MapKey, Result, Tensor, Value, ValueType, bail};
use dlferry_codec::{
    Model,
    internal::{iter_all_nodes, iter_subgraphs},
    proto::{ModelProto, NodeProto, Text, ValueInfoProto},
};

/// The labels of a ZipMap node that dlferry computes.
pub struct ZipMap {
    /// Each label and its column of the scores, sorted by label as in ONNX Runtime.
    pub columns: Vec<(MapKey, usize)>,
    pub(crate) output_type: ValueType,
}

impl ZipMap {
    /// Returns `None` unless `node` is a ZipMap with distinct labels that match `output`. ONNX
    /// Runtime runs or rejects any other node.
    fn from_node(node: &NodeProto, output: &ValueInfoProto) -> Option<Self> {
        let ([_], [attribute]) = (&node.input[..], &node.attribute[..]) else { return None };
        let labels: Vec<_> = match attribute.name.as_deref()? {
            b"classlabels_int64s" => attribute.ints.iter().copied().map(MapKey::Int).collect(),
            b"classlabels_strings" => {
                attribute.strings.iter().map(|label| MapKey::String(label.to_vec())).collect()
            }
            _ => return None,
        };
        let mut columns: Vec<_> = labels.into_iter().zip(0..).collect();
        columns.sort_unstable();
        let key_type = matches!(columns.first()?, (MapKey::Int(_), _)).then_some(DType::INT64);
        let valid_types = [None, Some(Vec::new())].map(|score_shape| {
            let score_type = ValueType::Tensor(DType::FLOAT32, score_shape);
            ValueType::Sequence(ValueType::Map(key_type, score_type.into()).into())
        });
        let output_type = output.value_type();
        let is_valid = valid_types.contains(&output_type)
            && columns.windows(2).all(|pair| pair[0].0 != pair[1].0);
        is_valid.then_some(Self { columns, output_type })
    }

    /// Splits `scores` into one row for each map.
    pub fn split_rows<'a>(
        &self,
        scores: &'a Tensor,
    ) -> Result<impl ExactSizeIterator<Item = &'a [f32]> + use<'a>> {
        let label_count = self.columns.len();
        if !matches!(scores.shape(), &([len] | [_, len]) if len == label_count as i64) {
            bail!(
                Runtime,
                "ZipMap has {label_count} labels, and expects scores of shape [{label_count}] or \
                 [rows, {label_count}], got {:?}",
                scores.shape()
            );
        }
        Ok(scores.as_slice::<f32>()?.chunks_exact(label_count))
    }

    /// Returns the sequence of maps for `scores`.
    pub(crate) fn build_maps(&self, scores: &Tensor) -> Result<Value> {
        let build_map = |row: &[f32]| {
            let build_entry = |(label, column): &(MapKey, usize)| {
                Ok((label.clone(), Tensor::from_vec(vec![row[*column]], &[])?.into()))
            };
            self.columns.iter().map(build_entry).collect::<Result<_>>().map(Value::Map)
        };
        self.split_rows(scores)?.map(build_map).collect::<Result<_>>().map(Value::Sequence)
    }
}

/// Replaces each ZipMap node that only computes a graph output, and returns them by output name.
/// The result shares no memory with `model`.
pub(super) fn replace_zip_maps(model: &mut Model) -> Result<HashMap<Text, ZipMap>> {
    let zip_maps = find_zip_maps(model.proto());
    if zip_maps.is_empty() {
        return Ok(zip_maps);
    }
    let Some(graph) = &mut model.proto_mut().graph else { return Ok(zip_maps) };
    let is_replaced = |name: &Text| zip_maps.contains_key(name);
    for node in &mut graph.node {
        if is_zip_map(node) && node.output.iter().all(is_replaced) {
            node.op_type = Some("Identity".into());
            node.domain = None;
            node.attribute.clear();
        }
    }
    for info in graph.output.iter_mut().chain(&mut graph.value_info) {
        if let Some(name) = info.name.clone().filter(is_replaced) {
            *info = ValueInfoProto::new(name, &ValueType::Tensor(DType::FLOAT32, None))?;
        }
    }
    Ok(zip_maps)
}

fn is_zip_map(node: &NodeProto) -> bool {
    node.op_type.as_deref() == Some(b"ZipMap")
        && node.domain.as_deref() == Some(b"ai.onnx.ml")
        && node.output.len() == 1
}

fn find_zip_maps(model: &ModelProto) -> HashMap<Text, ZipMap> {
    let Some(graph) = model.graph.as_ref().filter(|graph| graph.node.iter().any(is_zip_map)) else {
        return HashMap::new();
    };
    let inner_outputs = iter_all_nodes(model).flat_map(iter_subgraphs).flat_map(|g| &g.output);
    let consumed_names: HashSet<_> = iter_all_nodes(model)
        .flat_map(|node| &node.input)
        .chain(inner_outputs.filter_map(|output| output.name.as_ref()))
        .collect();
    let outputs: HashMap<_, _> =
        graph.output.iter().filter_map(|output| Some((output.name.as_ref()?, output))).collect();
    let read_node = |node: &NodeProto| {
        let name = node.output.first().filter(|name| !consumed_names.contains(name))?;
        Some((name.to_vec().into(), ZipMap::from_node(node, outputs.get(name)?)?))
    };
    graph.node.iter().filter(|node| is_zip_map(node)).filter_map(read_node).collect()
}
