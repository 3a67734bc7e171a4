//! Replaces dynamic dimensions of a model's inputs with constants.

use dlferry_bridge::{Dim, Result, ValueType, bail, error, internal::MAX_RANK};
use dlferry_codec::proto::{GraphProto, ModelProto, TensorShapeProtoDimension, ValueInfoProto};

use foldhash::{HashMap, HashSet};

use crate::{
    dim_expressions::{evaluate_dim_expressions, iter_dim_names},
    errors::format_suggestion,
    protos::{decode_text, is_placeholder_dim},
};

/// The input shapes and named dimensions that the caller has fixed.
#[derive(Clone, Debug, Default)]
pub struct FixedDims {
    pub input_shapes: Vec<(String, Vec<i64>)>,
    pub dims: Vec<(String, i64)>,
}

impl FixedDims {
    pub fn is_empty(&self) -> bool {
        self.input_shapes.is_empty() && self.dims.is_empty()
    }

    /// Writes the fixed dimensions into the inputs of `model`, and into their expressions.
    pub fn apply_to_model(&self, model: &mut ModelProto) -> Result<()> {
        model.graph.iter_mut().try_for_each(|graph| self.apply_with_expressions(&mut graph.input))
    }

    /// Writes the fixed dimensions into the inputs of `graph`, but not into their expressions.
    pub fn apply_to_graph(&self, graph: &mut GraphProto) -> Result<()> {
        self.apply_to_inputs(&mut graph.input)
    }

    fn apply_to_inputs(&self, inputs: &mut [ValueInfoProto]) -> Result<()> {
        fix_dims(inputs, &self.dims)?;
        for (name, shape) in &self.input_shapes {
            fix_input(find_input(inputs, name)?, shape)
                .map_err(|error| error.context(format_args!("input {name:?}")))?;
        }
        Ok(())
    }

    /// Writes the fixed dimensions into `inputs`. A name that has one value in all of them is also
    /// substituted in each dimension that is an expression.
    pub fn apply_with_expressions(&self, inputs: &mut [ValueInfoProto]) -> Result<()> {
        let before = inputs.to_vec();
        self.apply_to_inputs(inputs)?;
        let dynamic_names: HashSet<&str> = iter_dim_names(inputs).collect();
        let mut values = HashMap::<String, Option<i64>>::default();
        for (name, value) in list_fixed_named_dims(&before, inputs) {
            if !dynamic_names.contains(&*name) {
                values.entry(name).or_insert(Some(value)).take_if(|other| *other != value);
            }
        }
        let unchanged = evaluate_dim_expressions(&before, &|_| None);
        let evaluated = evaluate_dim_expressions(&before, &|name| *values.get(name)?);
        for dim in iter_dims_mut(inputs) {
            let name = decode_text(&dim.dim_param);
            match evaluated.get(name).filter(|&result| unchanged.get(name) != Some(result)) {
                Some(&Dim::Fixed(value)) => (dim.dim_value, dim.dim_param) = (Some(value), None),
                Some(Dim::Named(remainder)) => dim.dim_param = Some(remainder.clone().into()),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Returns the input called `name`, or a `Name` error that suggests the nearest one.
pub fn find_input<'a>(
    inputs: &'a mut [ValueInfoProto],
    name: &str,
) -> Result<&'a mut ValueInfoProto> {
    let names = || inputs.iter().map(|input| decode_text(&input.name));
    let Some(index) = names().position(|other| other == name) else {
        let (hint, names) = (format_suggestion(name, names()), Vec::from_iter(names().take(20)));
        bail!(Name, "there is no input named {name:?}{hint}; the inputs are {names:?}");
    };
    Ok(&mut inputs[index])
}

/// Lists each named dimension of the inputs `before` that is constant in the inputs `after`, with
/// its value. A name is listed once for each occurrence.
pub fn list_fixed_named_dims(
    before: &[ValueInfoProto],
    after: &[ValueInfoProto],
) -> Vec<(String, i64)> {
    let fixed: HashMap<_, _> = after.iter().map(|input| (&input.name, input)).collect();
    let mut named_values = Vec::new();
    for input in before {
        let declared = input.value_type();
        let fixed = fixed.get(&input.name).map_or(ValueType::Unknown, |fixed| fixed.value_type());
        let declared_dims = declared.shape().into_iter().flatten();
        let fixed_dims = fixed.shape().into_iter().flatten();
        for pair in declared_dims.zip(fixed_dims) {
            if let (Dim::Named(name), &Dim::Fixed(value)) = pair
                && !is_placeholder_dim(name)
            {
                named_values.push((name.clone(), value));
            }
        }
    }
    named_values
}

/// Sets every dimension of `inputs` that has one of the names in `named_dims`.
pub fn fix_dims(inputs: &mut [ValueInfoProto], named_dims: &[(String, i64)]) -> Result<()> {
    let mut known_names: Vec<String> =
        iter_dims_mut(inputs).map(|dim| decode_text(&dim.dim_param).into()).collect();
    known_names.retain(|name| !name.is_empty());
    known_names.sort_unstable();
    known_names.dedup();
    for (index, (name, value)) in named_dims.iter().enumerate() {
        if !known_names.contains(name) {
            let hint = format_suggestion(name, known_names.iter().map(String::as_str));
            bail!(
                Name,
                "no input has a dimension named {name:?}{hint}; the named dimensions are {known_names:?}"
            );
        } else if *value < 0 {
            bail!(Shape, "dimension {name:?} must be non-negative, got {value}");
        } else if let Some((_, other_value)) = named_dims[..index]
            .iter()
            .find(|(other, other_value)| other == name && other_value != value)
        {
            bail!(
                InvalidArgument,
                "dimension {name:?} is set to two different values, {other_value} and {value}"
            );
        }
        for dim in iter_dims_mut(inputs).filter(|dim| decode_text(&dim.dim_param) == name) {
            dim.dim_value = Some(*value);
            dim.dim_param = None;
        }
    }
    Ok(())
}

/// Iterates over the dimensions of the tensors that `infos` declare.
pub fn iter_dims_mut(
    infos: &mut [ValueInfoProto],
) -> impl Iterator<Item = &mut TensorShapeProtoDimension> {
    let shapes = infos
        .iter_mut()
        .filter_map(|info| info.r#type.as_mut()?.tensor_type.as_mut()?.shape.as_mut());
    shapes.flat_map(|shape| &mut shape.dim)
}

/// Sets the dimensions of `input` to `new_shape`. An entry of -1 leaves that dimension unchanged.
fn fix_input(input: &mut ValueInfoProto, new_shape: &[i64]) -> Result<()> {
    let before = input.value_type();
    let mismatch =
        || error!(Shape, "the shape {new_shape:?} does not match the declared type {before}");
    let tensor = input.r#type.as_mut().and_then(|declared| declared.tensor_type.as_mut());
    let shape = tensor.ok_or_else(mismatch)?.shape.get_or_insert_default();
    if before.shape().is_none() && new_shape.len() <= MAX_RANK {
        shape.dim.resize_with(new_shape.len(), Default::default);
    }
    if shape.dim.len() != new_shape.len() {
        return Err(mismatch());
    }
    for (dim, &value) in shape.dim.iter_mut().zip(new_shape).filter(|(_, value)| **value != -1) {
        if value < 0 || dim.dim_value.is_some_and(|fixed| fixed >= 0 && fixed != value) {
            return Err(mismatch());
        }
        dim.dim_value = Some(value);
        dim.dim_param = None;
    }
    Ok(())
}
