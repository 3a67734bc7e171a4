//! Checks a value against its declared type, before it is passed to ONNX Runtime.

use dlferry_bridge::{DType, Dim, Error, ErrorKind, Result, Value, ValueType};

/// Checks a tensor against its declared type.
#[inline]
pub(crate) fn check_tensor(declared: &ValueType, dtype: DType, shape: &[i64]) -> Result<()> {
    let kind = match unwrap_optional(declared) {
        ValueType::Unknown => return Ok(()),
        ValueType::Tensor(expected, dims) if *expected == dtype => {
            if matches_shape(dims.as_deref(), shape) {
                return Ok(());
            }
            ErrorKind::Shape
        }
        _ => ErrorKind::DType,
    };
    Err(Error::new(kind, format!("expected {declared}, but got {dtype}{shape:?}")))
}

/// Checks any value against its declared type.
pub(crate) fn check_value(declared: &ValueType, value: &Value) -> Result<()> {
    let kind = match (unwrap_optional(declared), value) {
        (_, Value::Tensor(tensor)) => {
            return check_tensor(declared, tensor.dtype(), tensor.shape());
        }
        (_, Value::None) if matches!(declared, ValueType::Optional(_)) => return Ok(()),
        (ValueType::Strings(dims), Value::Strings(strings))
            if !matches_shape(dims.as_deref(), strings.shape()) =>
        {
            ErrorKind::Shape
        }
        (ValueType::Strings(_), Value::Strings(_)) | (ValueType::Map(..), Value::Map(_)) => {
            return Ok(());
        }
        (ValueType::Sequence(item_type), Value::Sequence(items)) => {
            return check_items(item_type, items);
        }
        (ValueType::Unknown, _) => return Ok(()),
        _ => ErrorKind::DType,
    };
    Err(Error::new(kind, format!("expected {declared}, but got {value}")))
}

/// Checks the items of a sequence, except for their shapes. ONNX Runtime does not enforce the
/// declared item shape, and ONNX's own test models rely on that.
fn check_items(declared: &ValueType, items: &[Value]) -> Result<()> {
    for (index, item) in items.iter().enumerate() {
        if let Err(error) = check_value(declared, item)
            && error.kind() != ErrorKind::Shape
        {
            return Err(error.context(format_args!("item {index}")));
        }
    }
    Ok(())
}

/// Returns the inner type if `declared` is an optional, and otherwise `declared`.
#[inline]
pub(crate) fn unwrap_optional(declared: &ValueType) -> &ValueType {
    match declared {
        ValueType::Optional(inner) => inner,
        other => other,
    }
}

#[inline]
fn matches_shape(dims: Option<&[Dim]>, shape: &[i64]) -> bool {
    match dims {
        None => true,
        // Programs written for onnxruntime often pass `[x]` for a scalar, which onnxruntime
        // accepts.
        Some([]) => shape.iter().all(|&size| size == 1),
        Some(dims) => {
            let matches_dim = |(dim, size): (&Dim, &i64)| match dim {
                Dim::Fixed(fixed) => fixed == size,
                Dim::Named(_) | Dim::Unknown => true,
            };
            dims.len() == shape.len() && dims.iter().zip(shape).all(matches_dim)
        }
    }
}
