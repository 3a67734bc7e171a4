//! Finds constants that may be the old value of a replaced dimension, and that cannot be resized.
//!
//! A tracing exporter writes `x[:, :x.shape[1]]` and `x[:, :8]` identically. Both run with
//! another length, and the original cannot, so no comparison can distinguish the two.

use dlferry_graph::{
    facts::Contents,
    graph::{Graph, NodeId, ValueId},
    infer::Analysis,
    ops::normalize_axis,
    protos::{NodeExt, decode_text, is_default_domain},
    symbols::Sym,
};

/// The lowest `ends` entry of a Slice that denotes the end of the axis.
const UNBOUNDED_END: i64 = 1 << 20;
/// The relative error of a reciprocal that is stored as float16.
const RECIPROCAL_ERROR: f64 = 1e-3;

/// A graph with its facts before and after the dimensions are replaced.
pub struct ResizedGraph<'a> {
    pub graph: &'a Graph,
    pub old: &'a Analysis,
    pub new: &'a Analysis,
    /// The symbol and the old value of each replaced dimension that is a batch size.
    pub batch_dims: &'a [(Sym, i64)],
    /// The old value of each other replaced dimension.
    pub other_lengths: &'a [i64],
}

impl ResizedGraph<'_> {
    /// Returns the role and the value of such a constant of the node `id`.
    pub fn find_stale_constant(&self, id: NodeId) -> Option<(&'static str, i64)> {
        let node = &self.graph[id];
        if let Some(count) = self.find_stale_count(id) {
            return Some(("element count", count));
        }
        let data = node.input(0).filter(|_| is_default_domain(&node.proto.domain))?;
        let (old_dims, new_dims) = (self.old[data].dims.as_ref()?, self.new[data].dims.as_ref()?);
        let rank = old_dims.len();
        let is_batch = |axis: usize| self.batch_dims.iter().any(|dim| dim.0 == new_dims[axis]);
        // The old length of `axis`, if it is resized.
        let get_length = |axis: usize| {
            let old = *old_dims.get(axis)?;
            old.known().filter(|_| new_dims.get(axis).is_some_and(|&new| new != old))
        };
        match node.proto.op() {
            "Slice" => {
                let axes = self.get_ints(id, "axes", 3);
                self.get_ints(id, "ends", 2).iter().enumerate().find_map(|(index, end)| {
                    let axis = axes.get(index).map_or(Some(index as i64), |axis| axis.known())?;
                    let axis = normalize_axis(axis, rank)?;
                    let (length, end) = (get_length(axis)?, end.known()?);
                    let limits_batch = is_batch(axis) && (length..UNBOUNDED_END).contains(&end);
                    (end == length || limits_batch).then_some(("end", end))
                })
            }
            "Gather" => {
                let axis = node.proto.attribute.first().and_then(|axis| axis.i).unwrap_or(0);
                let axis = normalize_axis(axis, rank)?;
                let last = get_length(axis)? - 1;
                let indices = self.new[node.input(1)?].integers()?;
                (last > 0 && indices.contains(&Sym::Known(last))).then_some(("index", last))
            }
            "Resize" => {
                let sizes = self.new[node.input(3)?].integers()?;
                let axes = rank.checked_sub(sizes.len())?..rank;
                axes.zip(sizes).find_map(|(axis, size)| {
                    let size = get_length(axis).and(size.known())?;
                    self.other_lengths.contains(&size).then_some(("size", size))
                })
            }
            "AveragePool" | "LpPool" | "MaxPool" => {
                let output_dims = self.old[node.output(0)?].dims.as_ref()?;
                let kernel = self.get_ints(id, "kernel_shape", 1);
                (2..).zip(kernel).find_map(|(axis, size)| {
                    let length = get_length(axis).filter(|&length| length > 1)?;
                    (size == Sym::Known(length) && output_dims.get(axis) == Some(&Sym::Known(1)))
                        .then_some(("kernel size", length))
                })
            }
            _ => None,
        }
    }

    /// Returns the old number of summands, if the node `id` divides a resized sum by it.
    fn find_stale_count(&self, id: NodeId) -> Option<i64> {
        let node = &self.graph[id];
        let is_division = node.proto.op() == "Div";
        if !is_division && node.proto.op() != "Mul" {
            return None;
        }
        node.inputs().find_map(|sum| {
            let reduction = &self.graph[self.graph.producer(sum)?];
            let data = reduction.input(0).filter(|_| reduction.proto.op() == "ReduceSum")?;
            let count_resized = |value: ValueId| {
                let old_dims = self.old[value].dims.as_ref()?.iter();
                let dims = old_dims.zip(self.new[value].dims.as_ref()?.iter());
                Some(dims.filter(|(old, new)| old != new).count())
            };
            let count_elements = |value: ValueId| {
                let dims = self.old[value].dims.as_ref()?.iter();
                dims.filter_map(|dim| dim.known()).try_fold(1i64, i64::checked_mul)
            };
            let count = count_elements(data)?.checked_div(count_elements(sum)?)?;
            let factor = node.inputs().find(|&other| other != sum)?;
            let Contents::Numbers(numbers) = &self.new[factor].contents else { return None };
            let divisor = if is_division { *numbers.first()? } else { numbers.first()?.recip() };
            let is_count = (divisor / count as f64 - 1.0).abs() < RECIPROCAL_ERROR;
            (is_count && count > 1 && count_resized(data)? > count_resized(sum)?).then_some(count)
        })
    }

    /// Returns the integers of the operand at `index`, or else those of the attribute `name`.
    fn get_ints(&self, id: NodeId, name: &str, index: usize) -> Vec<Sym> {
        let node = &self.graph[id];
        if let Some(operand) = node.input(index) {
            return self.new[operand].integers().unwrap_or_default().to_vec();
        }
        let attributes = node.proto.attribute.iter().filter(|a| decode_text(&a.name) == name);
        attributes.flat_map(|a| a.ints.iter()).map(|&value| Sym::Known(value)).collect()
    }
}
