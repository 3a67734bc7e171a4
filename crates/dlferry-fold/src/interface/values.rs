//! Converts inputs to constants: inputs with a fixed value, and initializers that are also inputs.

use dlferry_bridge::{
    ByteOrder, CopyPolicy, DType, DTypeKind, Dim, Result, Scalar, StringTensor, Tensor, Value,
    ValueType, bail, internal::Size,
};
use dlferry_codec::proto::{ModelProto, TensorProto, ValueInfoProto};
use dlferry_graph::{
    facts::STRING_BYTES,
    fixed_dims::find_input,
    graph::{GraphKind, prune::iter_initializer_names},
    protos::decode_text,
};
use foldhash::HashSet;

use crate::{FoldOptions, check::samples::ReplacedDim};

/// The first IR version in which an initializer need not be an input.
const UNLISTED_INITIALIZERS_IR_VERSION: i64 = 4;

/// Counts the initializers of `model` that are not constants because they are also inputs.
pub fn count_overridable_initializers(model: &ModelProto) -> usize {
    let is_overridable = GraphKind::from_model(model) == GraphKind::Model;
    let Some(graph) = model.graph.as_deref().filter(|_| is_overridable) else { return 0 };
    let inputs: HashSet<_> = graph.input.iter().filter_map(|input| input.name.as_ref()).collect();
    iter_initializer_names(graph).filter(|name| inputs.contains(name)).count()
}

/// Removes each input that has an initializer, which makes that initializer a constant.
pub fn freeze_initializers(model: &mut ModelProto) {
    if GraphKind::from_model(model) == GraphKind::ModelWithListedInitializers {
        model.ir_version = Some(UNLISTED_INITIALIZERS_IR_VERSION);
    }
    let graph = model.graph.get_or_insert_default();
    let names: HashSet<_> = iter_initializer_names(graph).cloned().collect();
    graph.input.retain(|input| input.name.as_ref().is_none_or(|name| !names.contains(name)));
}

/// Replaces each input in `values` by an initializer with its value.
pub fn bind_values(model: &mut ModelProto, values: &[(String, Value)]) -> Result<()> {
    // Before IR version 4 the new initializers would stay inputs, and all others are constants.
    if !values.is_empty() && GraphKind::from_model(model) != GraphKind::Model {
        freeze_initializers(model);
    }
    let graph = model.graph.get_or_insert_default();
    for (name, value) in values {
        graph.input.retain(|input| decode_text(&input.name) != name);
        graph.initializer.retain(|tensor| decode_text(&tensor.name) != name);
        graph.initializer.push(TensorProto::from_value(name.clone(), value, CopyPolicy::Always)?);
    }
    Ok(())
}

/// Converts the input values of `options` to the dtypes and shapes that `inputs` declare.
pub fn convert_values(
    inputs: &mut [ValueInfoProto],
    options: &FoldOptions,
    replaced_dims: &[ReplacedDim],
) -> Result<Vec<(String, Value)>> {
    let mut values: Vec<(String, Value)> = Vec::new();
    for (name, value) in &options.input_values {
        let declared = find_input(inputs, name)?.value_type();
        let is_replaced = |dim: &Dim| matches!(dim, Dim::Named(name) if replaced_dims.iter().any(|dim| dim.name == *name));
        if values.iter().any(|(other, _)| other == name) {
            bail!(InvalidArgument, "input {name:?} has two values; expected one");
        } else if declared.shape().unwrap_or_default().iter().any(is_replaced) {
            bail!(
                InvalidArgument,
                "input {name:?} has a value, so its dimensions cannot be replaced; omit its shape"
            );
        }
        let value = convert_value(value, &declared, options.memory_limit)
            .map_err(|error| error.context(format_args!("the value of input {name:?}")))?;
        values.push((name.clone(), value));
    }
    Ok(values)
}

fn convert_value(value: &Value, declared: &ValueType, memory_limit: u64) -> Result<Value> {
    match (value, declared) {
        (Value::Tensor(tensor), ValueType::Tensor(dtype, _)) => {
            let (shape, count) =
                resolve_shape(tensor.shape(), declared, dtype.bits(), memory_limit)?;
            let tensor = cast_exactly(tensor, *dtype)?;
            if tensor.shape() == shape {
                return Ok(tensor.into());
            }
            let element = tensor.to_bytes(ByteOrder::Little, CopyPolicy::IfNeeded)?;
            let bytes = element.as_bytes()?.repeat(count);
            Tensor::from_bytes(bytes, *dtype, &shape, ByteOrder::Little, CopyPolicy::IfNeeded)
                .map(Value::from)
        }
        (Value::Strings(strings), ValueType::Strings(_)) => {
            let bits = 8 * STRING_BYTES as usize;
            let (shape, count) = resolve_shape(strings.shape(), declared, bits, memory_limit)?;
            let strings: Vec<&[u8]> = strings.iter().collect();
            StringTensor::new(strings.iter().cycle().take(count), &shape).map(Value::from)
        }
        (_, ValueType::Tensor(..) | ValueType::Strings(_)) => {
            bail!(DType, "expected {declared}, got {value}")
        }
        _ => bail!(
            Unsupported,
            "only a tensor can be stored in a model, but the input is {declared}"
        ),
    }
}

/// Returns the shape and element count with which a value of `shape` is stored. A scalar fills the
/// declared shape.
fn resolve_shape(
    shape: &[i64],
    declared: &ValueType,
    bits: usize,
    memory_limit: u64,
) -> Result<(Vec<i64>, usize)> {
    let mut shape = shape.to_vec();
    if let Some(dims) = declared.shape() {
        let get_fixed = |dim: &Dim| if let Dim::Fixed(value) = dim { Some(*value) } else { None };
        if shape.is_empty() {
            let Some(fixed_shape) = dims.iter().map(get_fixed).collect() else {
                bail!(
                    Shape,
                    "a scalar cannot fill {declared}; fix the dimensions, or pass a tensor"
                );
            };
            shape = fixed_shape;
        }
        let is_match = |(dim, &value)| get_fixed(dim).is_none_or(|fixed| fixed == value);
        if dims.len() != shape.len() || !dims.iter().zip(&shape).all(is_match) {
            bail!(Shape, "expected {declared}, got the shape {shape:?}");
        }
    }
    let size = Size::from_shape(&shape, bits)?;
    if size.nbytes as u64 > memory_limit {
        bail!(Limit, "the shape {shape:?} exceeds the memory limit of {memory_limit} bytes");
    }
    Ok((shape, size.len))
}

/// Casts `tensor` to `dtype`. A float may be rounded, but no element may overflow or be truncated.
fn cast_exactly(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    let result = tensor.astype_checked(dtype)?;
    if !matches!(dtype.kind(), DTypeKind::Bool | DTypeKind::Int | DTypeKind::UInt) {
        return Ok(result);
    }
    let to_integer = |scalar| match scalar {
        Scalar::Bool(value) => Some(i128::from(value)),
        Scalar::Int(value) => Some(value.into()),
        Scalar::UInt(value) => Some(value.into()),
        Scalar::Float(value) if value.fract() == 0.0 => Some(value as i128),
        _ => None,
    };
    for (source, target) in tensor.scalars()?.zip(result.scalars()?) {
        if to_integer(source) != to_integer(target) {
            bail!(DType, "expected a number that {dtype} can represent, got {source}");
        }
    }
    Ok(result)
}
