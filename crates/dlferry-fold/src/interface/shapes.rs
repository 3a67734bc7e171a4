//! Writes the requested dimensions into the declarations of a model's inputs.
//!
//! A fixed dimension that is replaced first gets a name, even if the request is a number, so that
//! [`resize`](super::resize) and the check can treat both cases alike.

use dlferry_bridge::{Dim, Result, bail, internal::MAX_RANK};
use dlferry_codec::proto::{GraphProto, ValueInfoProto};
use dlferry_graph::{
    dim_expressions::iter_dim_names,
    fixed_dims::{FixedDims, find_input, fix_dims, iter_dims_mut},
    protos::{decode_text, is_placeholder_dim},
};
use foldhash::{HashMap, HashSet};

use crate::{FoldOptions, check::samples::ReplacedDim};

/// The prefix of the temporary name of a dimension that is replaced by a number.
const TEMPORARY_PREFIX: &str = "dlferry_dim_";

/// Writes the shapes and dimensions of `options` into `inputs`. Returns the fixed dimensions that
/// were replaced, which are named in `inputs`.
pub fn declare_dims(
    inputs: &mut [ValueInfoProto],
    options: &FoldOptions,
) -> Result<Vec<ReplacedDim>> {
    let mut shapes = options.input_shapes.clone();
    let mut replaced_dims = Vec::new();
    for (name, shape) in &mut shapes {
        let declared = find_input(inputs, name)?.value_type();
        let declared = declared.shape().filter(|dims| dims.len() == shape.len());
        find_replaced_dims(declared.unwrap_or_default(), shape, options, &mut replaced_dims)
            .map_err(|error| error.context(format_args!("input {name:?}")))?;
    }

    let mut fixed_dims = FixedDims { input_shapes: Vec::new(), dims: options.dims.clone() };
    for (name, shape) in shapes {
        let input = find_input(inputs, &name)?;
        let has_rank = input.value_type().shape().is_some();
        let tensor = input.r#type.as_mut().and_then(|declared| declared.tensor_type.as_mut());
        if let Some(tensor) = tensor.filter(|_| !has_rank && shape.len() <= MAX_RANK) {
            tensor.shape.get_or_insert_default().dim.resize_with(shape.len(), Default::default);
        }
        let mut numbers = vec![-1; shape.len()];
        let mut dims = iter_dims_mut(std::slice::from_mut(input));
        for (axis, requested) in shape.into_iter().enumerate() {
            let dim = dims.next();
            let is_dynamic = dim.as_ref().is_some_and(|dim| dim.dim_value.is_none_or(|n| n < 0));
            let dim_name = match requested {
                Dim::Named(dim_name) => dim_name,
                Dim::Fixed(value) => {
                    // A dynamic dimension with the same number and axis is the same dimension.
                    let is_same = |dim: &&ReplacedDim| dim.new == Some(value) && dim.axis == axis;
                    let Some(same) = replaced_dims.iter().find(is_same).filter(|_| is_dynamic)
                    else {
                        numbers[axis] = value;
                        continue;
                    };
                    same.name.clone()
                }
                Dim::Unknown => continue,
            };
            if let Some(dim) = dim {
                dim.dim_value = None;
                dim.dim_param = Some(dim_name.into());
            }
        }
        fixed_dims.input_shapes.push((name, numbers));
    }
    fixed_dims.dims.retain(|(name, _)| replaced_dims.iter().all(|dim| dim.name != *name));
    fixed_dims.apply_with_expressions(inputs)?;
    Ok(replaced_dims)
}

/// Adds each fixed dimension of `declared` that `shape` replaces to `replaced_dims`, and names it
/// in `shape`.
fn find_replaced_dims(
    declared: &[Dim],
    shape: &mut [Dim],
    options: &FoldOptions,
    replaced_dims: &mut Vec<ReplacedDim>,
) -> Result<()> {
    let requested = shape.to_vec();
    for (axis, pair) in declared.iter().zip(&requested).enumerate() {
        let (old, name, new) = match pair {
            (&Dim::Fixed(old @ 1..), Dim::Named(name)) => {
                if is_placeholder_dim(name) {
                    bail!(
                        Shape,
                        "expected a name for dimension {axis}, got the placeholder {name:?}"
                    );
                }
                let fixed = options.dims.iter().find(|(other, _)| other == name);
                (old, name.clone(), fixed.map(|&(_, value)| value))
            }
            (&Dim::Fixed(old @ 1..), &Dim::Fixed(new @ 1..)) if new != old => {
                // Two axes of one input are different dimensions, even if their values are equal.
                let earlier = declared.iter().zip(&requested).take(axis);
                let occurrence = earlier.filter(|other| *other == pair).count();
                (old, format!("{TEMPORARY_PREFIX}{old}_{new}_{occurrence}"), Some(new))
            }
            _ => continue,
        };
        shape[axis] = Dim::Named(name.clone());
        match replaced_dims.iter_mut().find(|dim| dim.name == name) {
            Some(same) if same.old != old => bail!(
                Shape,
                "the name {name:?} replaces both {} and {old}; expected equal dimensions",
                same.old
            ),
            Some(same) => same.axis = same.axis.min(axis),
            None => replaced_dims.push(ReplacedDim { name, old, new, axis }),
        }
    }
    Ok(())
}

/// Replaces the declaration of each input of `graph` by that in `inputs`. If a dimension has been
/// renamed, the other declarations get its new name.
pub fn replace_inputs(graph: &mut GraphProto, inputs: Vec<ValueInfoProto>) {
    let mut inputs: HashMap<_, _> =
        inputs.into_iter().map(|input| (input.name.clone(), input)).collect();
    let mut new_names = HashMap::default();
    for input in &mut graph.input {
        let Some(new_input) = inputs.remove(&input.name) else { continue };
        let mut old_input = [std::mem::replace(input, new_input)];
        let new_dims = iter_dims_mut(std::slice::from_mut(input));
        for (old, new) in iter_dims_mut(&mut old_input).zip(new_dims) {
            if let Some(new_name) = &new.dim_param
                && !is_placeholder_dim(decode_text(&old.dim_param))
            {
                new_names.insert(decode_text(&old.dim_param).to_owned(), new_name.clone());
            }
        }
    }
    let current_names: HashSet<&str> = iter_dim_names(&graph.input).collect();
    new_names.retain(|old_name, _| !current_names.contains(&**old_name));
    for dim in iter_dims_mut(&mut graph.output).chain(iter_dims_mut(&mut graph.value_info)) {
        if let Some(new_name) = new_names.get(decode_text(&dim.dim_param)) {
            dim.dim_param = Some(new_name.clone());
        }
    }
}

/// Sets each of `replaced_dims` that has a new number, and removes the temporary names.
pub fn fix_replaced_dims(graph: &mut GraphProto, replaced_dims: &[ReplacedDim]) -> Result<()> {
    let numbers: Vec<_> =
        replaced_dims.iter().filter_map(|dim| Some((dim.name.clone(), dim.new?))).collect();
    for dim in iter_dims_mut(&mut graph.output) {
        dim.dim_param.take_if(|name| name.to_string().contains(TEMPORARY_PREFIX));
    }
    fix_dims(&mut graph.input, &numbers)
}
