//! Writes inferred types into the `value_info` and the outputs of a model's graphs.

use dlferry_bridge::{Dim, Result, ValueType, bail};
use dlferry_codec::{
    internal::iter_subgraphs_mut,
    proto::{GraphProto, Text, ValueInfoProto},
};
use foldhash::HashMap;

use super::dead_branches::OmittedShapeInfo;

/// The inferred type of one value of one graph.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub name: Text,
    pub value_type: ValueType,
    pub omitted: OmittedShapeInfo,
}

impl Entry {
    /// Returns the type to annotate, without the omitted shape information.
    fn to_annotated_type(&self) -> ValueType {
        let clear_constant =
            |dim: &Dim| if let Dim::Fixed(_) = dim { Dim::Unknown } else { dim.clone() };
        let dims = match self.omitted {
            OmittedShapeInfo::Nothing => return self.value_type.clone(),
            OmittedShapeInfo::ConstantDims => {
                self.value_type.shape().map(|dims| dims.iter().map(clear_constant).collect())
            }
            OmittedShapeInfo::Shape => None,
        };
        match self.value_type {
            ValueType::Tensor(dtype, _) => ValueType::Tensor(dtype, dims),
            ValueType::Strings(_) => ValueType::Strings(dims),
            _ => ValueType::Unknown,
        }
    }
}

/// Annotates `graph` with the next entry list of `scopes`, and its subgraphs with the following
/// lists.
pub(super) fn annotate_graph(
    graph: &mut GraphProto,
    scopes: &mut std::slice::Iter<'_, Vec<Entry>>,
) -> Result<()> {
    let Some(entries) = scopes.next() else {
        bail!(
            InvalidArgument,
            "the model has more subgraphs than the model that the types were inferred from"
        );
    };
    let mut pending: HashMap<&Text, &Entry> =
        entries.iter().map(|entry| (&entry.name, entry)).collect();
    let types = pending.clone();
    for declared in graph.output.iter_mut().chain(&mut graph.value_info) {
        if let Some((name, inferred)) = declared.name.as_ref().and_then(|n| types.get_key_value(n))
        {
            update_declaration(declared, &inferred.to_annotated_type())?;
            pending.remove(name);
        }
    }
    for name in graph.node.iter().flat_map(|node| &node.output) {
        if let Some(inferred) = pending.remove(name).map(Entry::to_annotated_type).filter(is_typed)
        {
            graph.value_info.push(ValueInfoProto::new(name.clone(), &inferred)?);
        }
    }
    for subgraph in graph.node.iter_mut().flat_map(iter_subgraphs_mut) {
        annotate_graph(subgraph, scopes)?;
    }
    Ok(())
}

fn is_typed(value_type: &ValueType) -> bool {
    match value_type {
        ValueType::Sequence(inner) | ValueType::Optional(inner) | ValueType::Map(_, inner) => {
            is_typed(inner)
        }
        other => *other != ValueType::Unknown,
    }
}

/// Overwrites the parts of `declared` that `inferred` determines, and keeps the rest.
fn update_declaration(declared: &mut ValueInfoProto, inferred: &ValueType) -> Result<()> {
    let Some(new) = ValueInfoProto::new("", inferred)?.r#type else { return Ok(()) };
    if !is_typed(inferred) {
        return Ok(());
    }
    let old = declared.r#type.get_or_insert_default();
    let (Some(old), Some(new)) = (&mut old.tensor_type, &new.tensor_type) else {
        // An existing declaration of a sparse tensor or container is kept.
        if declared.value_type() == ValueType::Unknown {
            declared.r#type = Some(new);
        }
        return Ok(());
    };
    old.elem_type = new.elem_type;
    let Some(shape) = &new.shape else { return Ok(()) };
    let dims = &mut old.shape.get_or_insert_default().dim;
    if dims.len() != shape.dim.len() {
        dims.clone_from(&shape.dim);
    }
    for (old, new) in dims.iter_mut().zip(&shape.dim) {
        if new.dim_value.is_some() || new.dim_param.is_some() {
            old.dim_value = new.dim_value;
            old.dim_param.clone_from(&new.dim_param);
        }
    }
    Ok(())
}
