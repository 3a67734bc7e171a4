//! The result of [`infer`](crate::infer()).

use dlferry_bridge::{Dim, Result, ValueInfo, ValueType, bail};
use dlferry_codec::{Model, proto::Text};
use foldhash::HashMap;

use super::{
    Loss,
    annotate::{Entry, annotate_graph},
    fingerprint::compute_fingerprint,
};
use crate::fixed_dims::FixedDims;

/// The type of every value in a model's main graph and its subgraphs.
///
/// A named dimension is a Python expression over the dimension names of the inputs, using `+ - * //
/// % min max`.
#[derive(Clone, Debug)]
pub struct Inference {
    values: Vec<ValueInfo>,
    indices: HashMap<String, usize>,
    /// The values of each graph, with the graphs in file order.
    scopes: Vec<Vec<Entry>>,
    losses: Vec<Loss>,
    fixed_dims: FixedDims,
    /// The first node with a branch that is invalid for its inferred shapes.
    dead_branch: Option<Text>,
    /// The fingerprint of the model that the types were inferred from.
    fingerprint: u64,
}

impl Inference {
    pub(super) fn new(
        model: &Model,
        scopes: Vec<Vec<Entry>>,
        losses: Vec<Loss>,
        fixed_dims: FixedDims,
        dead_branch: Option<Text>,
    ) -> Self {
        let mut values = Vec::<ValueInfo>::with_capacity(scopes.iter().map(Vec::len).sum());
        let mut indices = HashMap::default();
        indices.reserve(values.capacity());
        for Entry { name, value_type, .. } in scopes.iter().flatten() {
            let name = name.to_string();
            let index = *indices.entry(name.clone()).or_insert(values.len());
            if index == values.len() {
                values.push(ValueInfo::new(name, value_type.clone()));
            } else {
                let merged_type = merge_types(values[index].value_type(), value_type);
                values[index] = ValueInfo::new(name, merged_type);
            }
        }
        Self {
            values,
            indices,
            scopes,
            losses,
            fixed_dims,
            dead_branch,
            fingerprint: compute_fingerprint(model.proto()),
        }
    }

    /// Returns the inputs, initializers and node outputs of the main graph, followed by those of
    /// each subgraph. A name that several subgraphs use is listed once, with the type that is true
    /// in all of them.
    pub fn values(&self) -> &[ValueInfo] {
        &self.values
    }

    /// Returns the type of the value called `name`.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&ValueType> {
        let name = String::from_utf8_lossy(name.as_ref());
        self.indices.get(&*name).map(|&index| self.values[index].value_type())
    }

    /// Returns the nodes at which a shape first becomes unknown, in topological order.
    pub fn losses(&self) -> &[Loss] {
        &self.losses
    }

    /// Writes the inferred types into `model`, and returns warnings.
    ///
    /// Each node output gets a `value_info` entry, or an updated declaration if it is a graph
    /// output. Declarations are kept where nothing was inferred. Fixed dimensions are written into
    /// the inputs, after which `model` no longer matches this inference.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `model` differs from the inferred model in its nodes, attributes, inputs
    /// or weight shapes. Tensor data is not compared, so infer again after changing a tensor that
    /// determines a shape.
    pub fn annotate(&self, model: &mut Model) -> Result<Vec<String>> {
        if compute_fingerprint(model.proto()) != self.fingerprint {
            bail!(
                InvalidArgument,
                "the types were inferred from a model with other nodes, inputs or weights; expected `model` to be the model that was passed to `infer`"
            );
        }
        self.fixed_dims.apply_to_model(model.proto_mut())?;
        let main = model.proto_mut().graph.get_or_insert_default();
        annotate_graph(main, &mut self.scopes.iter())?;
        let Some(label) = &self.dead_branch else { return Ok(Vec::new()) };
        let mut warning = format!(
            "a branch of node {label:?} is invalid for its inferred shapes, so the constant \
             dimensions upstream of the branch were not written"
        );
        if !self.fixed_dims.is_empty() {
            warning += "; ONNX Runtime may still reject the model because of the fixed dimensions, which a fold repairs";
        }
        Ok(vec![warning])
    }
}

/// Returns the most specific type that describes both `a` and `b`.
fn merge_types(a: &ValueType, b: &ValueType) -> ValueType {
    let dim = |(a, b): (&Dim, &Dim)| if a == b { a.clone() } else { Dim::Unknown };
    let shapes = a.shape().zip(b.shape()).filter(|(a, b)| a.len() == b.len());
    let dims = shapes.map(|(a, b)| a.iter().zip(b).map(dim).collect());
    match (a, b) {
        (ValueType::Tensor(a, _), ValueType::Tensor(b, _)) if a == b => ValueType::Tensor(*a, dims),
        (ValueType::Strings(_), ValueType::Strings(_)) => ValueType::Strings(dims),
        _ if a == b => a.clone(),
        _ => ValueType::Unknown,
    }
}
