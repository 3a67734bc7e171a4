//! Adapts a graph to input dimensions that were fixed when it was exported.
//!
//! Every value is inferred twice: with the old dimensions, and with a symbol for each replaced one.
//! Where the two differ, the operands in which the exporter stored the old value are edited:
//!
//! | operand | edit |
//! |---|---|
//! | the target of a Reshape, the shape of an Expand, the sizes of a Resize | gets the new dimension |
//! | a constant with one slice per sample, such as a class token or an initial state | the first slice is broadcast or repeated |
//! | the constant indices of a Gather or GatherND that select each sample | are computed from a Range |
//! | the omitted axes of a Squeeze | are listed, so that a dimension that becomes 1 is kept |
//!
//! These edits are hypotheses about the exporter. The [per-sample check](crate::check::samples)
//! verifies them.

use std::mem::take;

use dlferry_bridge::{Result, Tensor, bail};
use dlferry_codec::{
    Model,
    proto::{AttributeProto, ValueInfoProto},
};
use dlferry_graph::{
    facts::{Fact, data_type},
    fixed_dims::iter_dims_mut,
    graph::{Edit, Graph, GraphKind, NewNode, NodeId, Operand, ROOT, ScopeId, Table, ValueId},
    infer::{Analysis, Driver, Functions},
    ops::{KNOWN_OPSETS, Kind, find_target_between, normalize_axis},
    protos::{NodeExt, decode_text, get_default_opset, is_default_domain, is_placeholder_dim},
    symbols::{InferenceMode, Sym, Symbols},
    weights::WeightReader,
};

use super::{reshape_layout::Layouts, stale_constants::ResizedGraph};
use crate::{
    check::samples::{ReplacedDim, find_variable_values},
    rewrite::{encode_constant, make_int_list},
};

/// The first opset that has Range.
const RANGE_OPSET: i64 = 11;
/// The first opset in which the axes of Squeeze are an operand.
const AXES_OPERAND_OPSET: i64 = 13;

struct Resizer<'a> {
    graph: Graph,
    /// The facts with the original dimensions. They describe no value that an edit has added.
    old: Analysis,
    new: Analysis,
    is_variable: Table<ValueId, bool>,
    /// The symbol and the old value of each replaced dimension that is a batch size.
    batch_dims: Vec<(Sym, i64)>,
    /// The old value of each other replaced dimension.
    other_lengths: Vec<i64>,
    layouts: Layouts,
    symbols: &'a Symbols,
    driver: Driver<'a>,
    functions: &'a Functions<'a>,
    weights: WeightReader<'a>,
}

/// Edits `model`, whose inputs declare the names of `replaced_dims`, to accept any value of them.
pub fn resize_model(model: &mut Model, replaced_dims: &[ReplacedDim]) -> Result<()> {
    let proto = model.proto();
    // A model of `ai.onnx.ml` operators may import the default domain at opset 1.
    if let Some(opset) = get_default_opset(&proto.opset_import)
        && !KNOWN_OPSETS.contains(&opset)
        && opset > 1
    {
        bail!(
            Unsupported,
            "replacing a fixed dimension needs an opset in {KNOWN_OPSETS:?}, got {opset}"
        );
    }
    let weights = WeightReader(model);
    let functions = &Functions::new(proto, weights, &|_, _| false)?;
    let main = proto.graph.as_deref().cloned().unwrap_or_default();
    let graph = Graph::import(main, GraphKind::from_model(proto), &proto.opset_import)?;
    let symbols = &Symbols::new(InferenceMode::AssumeValid);
    let driver = Driver::new(functions, symbols);

    let mut new = Analysis::new(&graph, functions, |tensor| Fact::from_constant(tensor, &weights))?;
    driver.init_inputs(
        &graph,
        &mut new,
        &|dim| match (dim.dim_value, decode_text(&dim.dim_param)) {
            (Some(value @ 0..), _) => Sym::Known(value),
            (_, name) if is_placeholder_dim(name) => symbols.make_unnamed_dim(),
            (_, name) => symbols.get_named_dim(name),
        },
    );
    let get_symbol = |dim: &ReplacedDim| symbols.get_named_dim(&dim.name);
    replaced_dims.iter().for_each(|dim| symbols.assume_dim_at_least(get_symbol(dim), 1));
    let mut old = new.clone();
    for &input in &graph[ROOT].inputs {
        let to_old = |&symbol: &Sym| {
            let replaced = replaced_dims.iter().find(|dim| get_symbol(dim) == symbol);
            replaced.map_or(symbol, |dim| Sym::Known(dim.old))
        };
        old[input].dims = new[input].dims.as_ref().map(|dims| dims.iter().map(to_old).collect());
    }
    driver.infer_scope(&graph, &mut old, ROOT);

    let batch_dims = replaced_dims.iter().filter(|dim| dim.is_batch());
    let mut resizer = Resizer {
        is_variable: find_variable_values(&graph),
        batch_dims: batch_dims.map(|dim| (get_symbol(dim), dim.old)).collect(),
        other_lengths: replaced_dims
            .iter()
            .filter(|dim| !dim.is_batch())
            .map(|dim| dim.old)
            .collect(),
        layouts: Layouts::default(),
        graph,
        old,
        new,
        symbols,
        driver,
        functions,
        weights,
    };
    resizer.visit_scope(ROOT)?;
    let mut graph = resizer.graph;
    graph.bind_outputs(|_| true);
    graph.rename_repeated_nodes();
    model.proto_mut().graph = Some(graph.export().into());
    Ok(())
}

impl Resizer<'_> {
    fn visit_scope(&mut self, scope: ScopeId) -> Result<()> {
        for node in self.graph.iter_nodes(scope).collect::<Vec<_>>() {
            for inner in self.graph[node].subgraphs.clone() {
                self.symbols.with_subgraph_scope(|| {
                    self.driver.enter_subgraph(&self.graph, &mut self.new, node, inner);
                    self.visit_scope(inner)
                })?;
            }
            let edits = self.find_edits(node)?;
            // The edit of a Gather replaces all of its constant indices.
            if edits.is_empty() || self.graph[node].proto.op() != "Gather" {
                self.check_constants(node)?;
            }
            for edit in edits {
                self.apply_edit(node, edit)?;
            }
            self.driver.infer_node(&self.graph, &mut self.new, node);
        }
        let mut proto = take(&mut self.graph[scope].proto);
        proto.value_info.clear();
        let outputs = proto.output.iter_mut().zip(&self.graph[scope].outputs);
        let inputs = proto.input.iter_mut().zip(&self.graph[scope].inputs);
        for (declared, &value) in outputs.chain(inputs.filter(|_| scope != ROOT)) {
            self.update_declaration(declared, value, scope == ROOT);
        }
        self.graph[scope].proto = proto;
        Ok(())
    }

    /// Returns an error if the node `id` has a [stale constant](super::stale_constants).
    fn check_constants(&self, id: NodeId) -> Result<()> {
        let Self { graph, old, new, batch_dims, other_lengths, .. } = self;
        let resized = ResizedGraph { graph, old, new, batch_dims, other_lengths };
        if let Some((role, value)) = resized.find_stale_constant(id) {
            bail!(
                Shape,
                "{} node {:?} has the constant {role} {value}, which may depend on a replaced dimension, so its new value is unknown",
                graph[id].proto.op(),
                graph.get_label(id)
            );
        }
        Ok(())
    }

    fn apply_edit(&mut self, node: NodeId, edit: Edit) -> Result<()> {
        let added = self.graph.apply_edit(node, edit);
        for constant in added.constants {
            if let Some(tensor) = self.graph.constant(constant) {
                self.new[constant] = Fact::from_constant(tensor, &self.weights)?;
            }
        }
        for node in added.nodes {
            self.new.classify_node(&self.graph, self.functions, node);
            self.driver.infer_node(&self.graph, &mut self.new, node);
        }
        Ok(())
    }

    /// Replaces each fixed dimension of `declared` that is not known to have kept its value.
    fn update_declaration(&self, declared: &mut ValueInfoProto, value: ValueId, may_name: bool) {
        let mut layer = declared.r#type.as_mut();
        while let Some(declared) = layer {
            let sequence = declared.sequence_type.as_mut().map(|sequence| &mut sequence.elem_type);
            let optional = declared.optional_type.as_mut().map(|optional| &mut optional.elem_type);
            layer = sequence.or(optional).and_then(Option::as_mut);
            if let Some(tensor) = layer.as_mut().and_then(|item| item.tensor_type.as_mut()) {
                tensor.shape = None;
            }
        }
        let dims = iter_dims_mut(std::slice::from_mut(declared));
        for (axis, dim) in dims.enumerate().filter(|(_, dim)| dim.dim_value.is_some()) {
            let symbol = self.new[value].dims.as_ref().and_then(|dims| dims.get(axis).copied());
            let name = symbol.filter(|symbol| may_name && symbol.known().is_none());
            let name = name.and_then(|symbol| self.symbols.format_expression(symbol));
            dim.dim_value = symbol.and_then(Sym::known);
            dim.dim_param = name.map(Into::into);
        }
    }

    /// Returns the old and the new shape of `value`, if both have the same known rank.
    fn get_shapes(&self, value: ValueId) -> Option<[&[Sym]; 2]> {
        let shapes = [self.old[value].dims.as_deref()?, self.new[value].dims.as_deref()?];
        (shapes[0].len() == shapes[1].len()).then_some(shapes)
    }

    fn find_edits(&mut self, id: NodeId) -> Result<Vec<Edit>> {
        let node = &self.graph[id];
        if !is_default_domain(&node.proto.domain) {
            return Ok(Vec::new());
        }
        let edit = match node.proto.op() {
            "Reshape" | "Flatten" => self.resize_reshape(id)?,
            "Expand" => self.resize_shape_operand(id, 1).or_else(|| self.resize_constant(id, 0)),
            "Resize" => self.resize_shape_operand(id, 3),
            "Squeeze" => self.pin_squeeze_axes(id),
            "Gather" | "GatherND" => self.resize_indices(id),
            _ => {
                let indices = 0..node.inputs.len();
                return Ok(indices.filter_map(|index| self.resize_constant(id, index)).collect());
            }
        };
        Ok(Vec::from_iter(edit))
    }

    /// Returns the edit that sets the target shape of a Reshape, and records its layout.
    fn resize_reshape(&mut self, id: NodeId) -> Result<Option<Edit>> {
        let node = &self.graph[id];
        let Some((data, output)) = node.input(0).zip(node.output(0)) else { return Ok(None) };
        let Some([old_input, new_input]) = self.get_shapes(data) else { return Ok(None) };
        let (old_input, new_input) = (old_input.to_vec(), new_input.to_vec());
        let Some(old_output) = self.old[output].dims.clone() else { return Ok(None) };
        // A dimension that the data determines has a different symbol in each pass.
        if old_input == new_input || !new_input.iter().all(|&dim| self.symbols.is_named(dim)) {
            return Ok(None);
        }
        let shape = self.layouts.resize_output(self.symbols, [&old_input, &new_input], &old_output);
        let Some(target) = node.input(1) else { return Ok(None) };
        let [old_entries, new_entries] =
            [&self.old, &self.new].map(|facts| facts[target].integers());
        let is_computed = old_entries != new_entries;
        let shape = match shape {
            Some(shape) => shape,
            None if is_computed => return Ok(None),
            None => bail!(
                Shape,
                "Reshape node {:?} splits a replaced dimension, from {} to {}, so its new target is unknown",
                self.graph.get_label(id),
                self.old[data],
                self.old[output]
            ),
        };
        let (Some(old_entries), Some(new_entries)) = (old_entries, new_entries) else {
            return Ok(None);
        };
        // The model computes the entries that have changed, so they take precedence.
        let is_consistent = |((old, new), dim): ((&Sym, &Sym), &Sym)| old == new || new == dim;
        if !old_entries.iter().zip(new_entries).zip(&shape).all(is_consistent) {
            return Ok(None);
        }
        let reshape = |target| NewNode::from_template(&node.proto, [data.into(), target]);
        let reshape = match find_target_between(self.symbols, &new_input, &shape) {
            Some(entries) => make_int_list(&entries).map(|list| reshape(list).without("allowzero")),
            None => self.make_shape(&shape, data).map(reshape),
        };
        Ok(reshape.map(Edit::from))
    }

    /// Returns the edit that makes a Squeeze without axes remove the axes that it removed before.
    fn pin_squeeze_axes(&self, id: NodeId) -> Option<Edit> {
        let node = &self.graph[id];
        let has_axes = node.input(1).is_some() || !node.proto.attribute.is_empty();
        let data = node.input(0).filter(|_| !has_axes)?;
        let [old_dims, new_dims] = self.get_shapes(data).filter(|[old, new]| old != new)?;
        let mut axes = Vec::new();
        for (axis, (old, new)) in (0..).zip(old_dims.iter().zip(new_dims)) {
            if old.known()? == 1 {
                // The original removes this dimension, which is now longer. The check names the node.
                new.known()?;
                axes.push(axis);
            }
        }
        let squeeze = if axes.is_empty() {
            NewNode::new("Identity", [data.into()])
        } else if self.graph.opset < AXES_OPERAND_OPSET {
            NewNode::new("Squeeze", [data.into()]).with(AttributeProto::ints("axes", axes))
        } else {
            NewNode::new("Squeeze", [data.into(), make_int_list(&axes)?])
        };
        Some(squeeze.into())
    }

    /// Returns the edit for the shape operand at `index`, in which an entry that equaled a resized
    /// dimension of the data keeps doing so.
    fn resize_shape_operand(&self, id: NodeId, index: usize) -> Option<Edit> {
        let (data, operand) = self.graph[id].input(0).zip(self.graph[id].input(index))?;
        let [old_dims, new_dims] = self.get_shapes(data)?;
        let is_expand = self.new[id].operator.kind == Kind::Expand;
        let old_entries = self.new[operand].integers()?;
        let mut entries = old_entries.to_vec();
        let dims = old_dims.iter().zip(new_dims).rev();
        for (entry, (old, &new)) in entries.iter_mut().rev().zip(dims) {
            // A Resize to a fixed spatial size keeps it, even if the input had that size.
            let is_batch = self.batch_dims.iter().any(|&(batch, _)| batch == new);
            if entry == old && *old != new && (is_expand || is_batch) {
                *entry = if is_expand { Sym::Known(1) } else { new };
            }
        }
        if entries == old_entries {
            return None;
        }
        Some(Edit::SetInput(index, self.make_shape(&entries, data)?))
    }

    /// Returns the edit that offsets the first sample's indices for each sample, where the exporter
    /// has evaluated `data[arange(batch), ...]`.
    fn resize_indices(&self, id: NodeId) -> Option<Edit> {
        let node = &self.graph[id];
        let (data, indices) = node.input(0).zip(node.input(1))?;
        let [old_dims, new_dims] = self.get_shapes(data)?;
        let index_dims = self.new[indices].dims.as_deref()?;
        let axis = normalize_axis(self.get_int(id, "axis"), old_dims.len())?;
        let factor = *self.layouts.get_factors(old_dims[axis], new_dims[axis]).first()?;
        let is_per_sample = self.batch_dims.iter().any(|&(batch, _)| batch == factor.new)
            && factor.outer == Sym::Known(1)
            && index_dims.first() == Some(&factor.old)
            && self.get_int(id, "batch_dims") == 0;
        if !is_per_sample || self.graph.opset < RANGE_OPSET {
            return None;
        }
        let mut strides = vec![self.symbols.divide_exactly(new_dims[axis], factor.new)?];
        if node.proto.op() == "GatherND" {
            let [_, .., Sym::Known(depth)] = *index_dims else { return None };
            strides.resize(usize::try_from(depth).ok()?.min(old_dims.len()), Sym::Known(0));
        }
        let make_scalar = |value: i64| encode_constant(Tensor::from_slice(&[value], &[]).ok()?);
        let batch = make_node("Reshape", [self.make_dim(factor.new, data)?, make_int_list(&[])?]);
        let samples = make_node("Range", [make_scalar(0)?.into(), batch, make_scalar(1)?.into()]);
        let mut column_shape = vec![1; index_dims.len()];
        column_shape[0] = -1;
        let column = make_node("Reshape", [samples, make_int_list(&column_shape)?]);
        let offsets = make_node("Mul", [column, self.make_shape(&strides, data)?]);
        let first = NewNode::new("Cast", [make_prefix(indices, 0, 1)?])
            .with(AttributeProto::int("to", data_type::INT64.into()));
        Some(Edit::SetInput(1, make_node("Add", [first.into(), offsets])))
    }

    /// Returns the edit for the operand at `index`, if it is constant and has the old batch size on
    /// an axis that must match a resized axis of another operand.
    fn resize_constant(&self, id: NodeId, index: usize) -> Option<Edit> {
        let node = &self.graph[id];
        let operand = node.input(index).filter(|&operand| !self.is_variable[operand])?;
        let dims = self.new[operand].dims.as_deref()?;
        let mut pairs =
            node.inputs().flat_map(|other| (0..dims.len()).map(move |axis| (other, axis)));
        pairs.find_map(|(other, axis)| {
            let [old_dims, new_dims] = match self.new[id].operator.kind {
                Kind::Expand if other != operand => {
                    [self.old[other].integers()?, self.new[other].integers()?]
                }
                _ => self.get_shapes(other)?,
            };
            let aligned_axis = (axis + new_dims.len()).checked_sub(dims.len());
            let (other_axis, broadcasts) = self.match_axis(id, index, axis, other, aligned_axis)?;
            let (length, new) = (dims[axis].known()?, *new_dims.get(other_axis)?);
            let &(batch, old_batch) = self.batch_dims.iter().find(|&&(batch, old_batch)| {
                length % old_batch == 0 && self.symbols.mul(batch, length / old_batch) == new
            })?;
            if old_dims.get(other_axis) != Some(&dims[axis]) || (broadcasts && length == 1) {
                return None;
            }
            let sample = match old_batch {
                1 => operand.into(),
                _ => make_prefix(operand, axis, length / old_batch)?,
            };
            if broadcasts && new == batch {
                return Some(Edit::SetInput(index, sample));
            }
            let mut repeats = vec![Sym::Known(1); dims.len()];
            repeats[axis] = batch;
            let tiled = make_node("Tile", [sample, self.make_shape(&repeats, other)?]);
            Some(Edit::SetInput(index, tiled))
        })
    }

    /// Returns the axis of the operand `other` that `axis` of the operand at `index` must match,
    /// and whether a dimension of 1 is broadcast to it. `aligned_axis` is the axis of `other` that
    /// broadcasting pairs with `axis`.
    fn match_axis(
        &self,
        id: NodeId,
        index: usize,
        axis: usize,
        other: ValueId,
        aligned_axis: Option<usize>,
    ) -> Option<(usize, bool)> {
        let node = &self.graph[id];
        let rank = self.new[node.input(index)?].dims.as_ref()?.len();
        let is_first = node.input(0) == Some(other);
        match (node.proto.op(), index) {
            ("Concat", _) => {
                (normalize_axis(self.get_int(id, "axis"), rank)? != axis).then_some((axis, false))
            }
            ("Expand", _) => Some((aligned_axis?, true)),
            ("MatMul", _) if axis + 2 < rank => Some((aligned_axis?, true)),
            ("Gemm", 2) if is_first && axis + 2 == rank => {
                Some((usize::from(self.get_int(id, "transA") != 0), true))
            }
            // The sequence lengths, and the initial states.
            ("GRU" | "LSTM" | "RNN", 4..=6) if is_first => {
                let batch_axis = usize::from(self.get_int(id, "layout") == 0);
                (index == 4 || axis == batch_axis).then_some((batch_axis, false))
            }
            _ if self.new[id].operator.is_elementwise => Some((aligned_axis?, true)),
            _ => None,
        }
    }

    /// Returns the integer attribute `name`, or 0 if the node has none.
    fn get_int(&self, id: NodeId, name: &str) -> i64 {
        let mut attributes = self.graph[id].proto.attribute.iter();
        attributes
            .find(|attribute| decode_text(&attribute.name) == name)
            .and_then(|a| a.i)
            .unwrap_or(0)
    }

    /// Creates an int64 vector with the elements `dims`. See [`make_dim`](Self::make_dim).
    fn make_shape(&self, dims: &[Sym], data: ValueId) -> Option<Operand> {
        if let Some(entries) = dims.iter().map(|dim| dim.known()).collect::<Option<Vec<_>>>() {
            return make_int_list(&entries);
        }
        let entries: Option<Vec<_>> = dims.iter().map(|&dim| self.make_dim(dim, data)).collect();
        Some(NewNode::new("Concat", entries?).with(AttributeProto::int("axis", 0)).into())
    }

    /// Creates an int64 vector with the element `dim`, if that is a product of a number and of
    /// dimensions of `data` or of the model's inputs.
    fn make_dim(&self, mut dim: Sym, data: ValueId) -> Option<Operand> {
        let mut factors = Vec::new();
        for &source in [data].iter().chain(&self.graph[ROOT].inputs) {
            let dims = self.new[source].dims.as_deref().unwrap_or_default();
            for (axis, &factor) in (0..).zip(dims).filter(|(_, dim)| dim.known().is_none()) {
                if let Some(quotient) = self.symbols.divide_exactly(dim, factor)
                    && dim.known().is_none()
                {
                    let shape = make_node("Shape", [source.into()]);
                    factors.push(make_node("Gather", [shape, make_int_list(&[axis])?]));
                    dim = quotient;
                }
            }
        }
        if dim != Sym::Known(1) || factors.is_empty() {
            factors.push(make_int_list(&[dim.known()?])?);
        }
        factors.into_iter().reduce(|product, factor| make_node("Mul", [product, factor]))
    }
}

fn make_node<const N: usize>(op_type: &str, inputs: [Operand; N]) -> Operand {
    NewNode::new(op_type, inputs).into()
}

/// Creates a node that selects the first `count` indices of `value` along `axis`.
fn make_prefix(value: ValueId, axis: usize, count: i64) -> Option<Operand> {
    // The limit keeps the allocation small for a dimension that a malformed model has inflated.
    let indices: Vec<i64> = (0..Some(count).filter(|&count| count <= 1 << 20)?).collect();
    let gather = NewNode::new("Gather", [value.into(), make_int_list(&indices)?]);
    Some(gather.with(AttributeProto::int("axis", axis as i64)).into())
}
