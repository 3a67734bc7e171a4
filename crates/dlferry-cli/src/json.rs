//! Converts values and types to JSON.

use dlferry::{Dim, MapKey, Scalar, Value, ValueInfo, ValueType};
use serde_json::{Value as Json, json};

use crate::format::{PREVIEW_LEN, is_scalar};

/// Serializes the kind, type and first `PREVIEW_LEN` elements of `value`.
pub(crate) fn serialize_value(value: &Value) -> Json {
    match value {
        Value::Tensor(tensor) => {
            let preview: Json = tensor
                .scalars()
                .into_iter()
                .flatten()
                .take(PREVIEW_LEN)
                .map(serialize_scalar)
                .collect();
            json!({
                "kind": "tensor",
                "dtype": tensor.dtype().to_string(),
                "shape": tensor.shape(),
                "first_values": preview,
            })
        }
        Value::Strings(strings) => {
            let preview: Json =
                strings.iter().take(PREVIEW_LEN).map(String::from_utf8_lossy).collect();
            json!({
                "kind": "tensor",
                "dtype": "string",
                "shape": strings.shape(),
                "first_values": preview,
            })
        }
        Value::Sequence(items) => {
            let preview: Json = items.iter().take(PREVIEW_LEN).map(serialize_value).collect();
            json!({"kind": "sequence", "length": items.len(), "first_values": preview})
        }
        Value::Map(entries) => {
            let (keys, values): (Vec<_>, Vec<_>) =
                entries.iter().take(PREVIEW_LEN).map(serialize_entry).unzip();
            json!({"kind": "map", "length": entries.len(), "first_keys": keys, "first_values": values})
        }
        _ => json!({"kind": "none"}),
    }
}

/// Serializes the key and the value of a map's entry. A value of rank 0 is a number or a string.
fn serialize_entry((key, value): &(MapKey, Value)) -> (Json, Json) {
    let key = match key {
        MapKey::Int(key) => json!(key),
        MapKey::String(key) => json!(String::from_utf8_lossy(key)),
    };
    let object = serialize_value(value);
    (key, if is_scalar(value) { object["first_values"][0].clone() } else { object })
}

/// Serializes NaN and the infinities as strings, because JSON numbers cannot represent them, and a
/// complex number as a pair.
fn serialize_scalar(scalar: Scalar) -> Json {
    match scalar {
        Scalar::Bool(value) => value.into(),
        Scalar::Int(value) => value.into(),
        Scalar::UInt(value) => value.into(),
        Scalar::Float(value) if value.is_finite() => value.into(),
        Scalar::Complex(re, im) => {
            [re, im].into_iter().map(Scalar::Float).map(serialize_scalar).collect()
        }
        other => other.to_string().into(),
    }
}

pub(crate) fn serialize_value_info(info: &ValueInfo) -> Json {
    let value_type = info.value_type();
    let serialize_dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named(name) => json!(name),
        Dim::Unknown => Json::Null,
    };
    let dtype = match value_type {
        ValueType::Tensor(dtype, _) => Some(dtype.to_string()),
        ValueType::Strings(_) => Some("string".into()),
        _ => None,
    };
    let shape = value_type.shape().map(|dims| dims.iter().map(serialize_dim).collect::<Json>());
    json!({"name": info.name(), "type": value_type.to_string(), "dtype": dtype, "shape": shape})
}

/// Appends the entries of the JSON object `extra` to `object`.
pub(crate) fn merge_objects(mut object: Json, extra: Json) -> Json {
    if let (Json::Object(entries), Json::Object(extra_entries)) = (&mut object, extra) {
        entries.extend(extra_entries);
    }
    object
}
