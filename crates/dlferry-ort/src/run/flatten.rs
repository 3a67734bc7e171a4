//! Converts outputs to named tensors, for file formats that have no sequences or maps.

use std::collections::HashSet;

use dlferry_bridge::{CopyPolicy, MapKey, Result, Value, ValueType};

use super::containers::{collect_integer_keys, collect_map_values, collect_string_keys};
use crate::Outputs;

/// Returns `outputs` as numeric and string tensors.
///
/// The items of a sequence are named `NAME.0`, `NAME.1` and so on. A map becomes `NAME.keys` and
/// `NAME.values`, and so do the maps of a sequence if they have the same keys, with one row of
/// values each. An absent optional and an empty container have no tensor.
pub fn flatten_outputs(outputs: &Outputs) -> Result<Vec<(String, Value)>> {
    let (mut tensors, mut seen_names) = (Vec::new(), HashSet::new());
    for (name, value) in outputs.iter().filter(|(name, _)| seen_names.insert(*name)) {
        flatten_value(name.into(), value, &mut tensors)?;
    }
    Ok(tensors)
}

fn flatten_value(name: String, value: &Value, tensors: &mut Vec<(String, Value)>) -> Result<()> {
    match value {
        Value::Tensor(_) | Value::Strings(_) => tensors.push((name, value.clone())),
        Value::Map(entries) if !entries.is_empty() => {
            tensors.push((format!("{name}.keys"), collect_keys(entries)?));
            tensors.push((format!("{name}.values"), collect_values(entries)?));
        }
        Value::Sequence(items) => match get_numeric_rows(items) {
            Some(rows) => {
                let shape = [rows.len() as i64, rows[0].len() as i64];
                let values = collect_values(&rows.concat())?.into_tensor()?;
                tensors.push((format!("{name}.keys"), collect_keys(rows[0])?));
                let values = values.reshape(&shape, CopyPolicy::IfNeeded)?;
                tensors.push((format!("{name}.values"), values.into()));
            }
            None => {
                for (index, item) in items.iter().enumerate() {
                    flatten_value(format!("{name}.{index}"), item, tensors)?;
                }
            }
        },
        _ => {}
    }
    Ok(())
}

/// Returns the entries of each of `items`, if they are maps of numbers with the same keys.
fn get_numeric_rows(items: &[Value]) -> Option<Vec<&[(MapKey, Value)]>> {
    let Value::Map(first) = items.first()? else { return None };
    first.first()?.1.as_tensor().ok()?;
    let rows = items.iter().map(|item| match item {
        Value::Map(entries) if entries.iter().map(|e| &e.0).eq(first.iter().map(|e| &e.0)) => {
            Some(&entries[..])
        }
        _ => None,
    });
    rows.collect()
}

fn collect_keys(entries: &[(MapKey, Value)]) -> Result<Value> {
    match entries[0].0 {
        MapKey::Int(_) => collect_integer_keys(entries),
        MapKey::String(_) => collect_string_keys(entries),
    }
}

fn collect_values(entries: &[(MapKey, Value)]) -> Result<Value> {
    match &entries[0].1 {
        Value::Tensor(first) => {
            collect_map_values(entries, &ValueType::Tensor(first.dtype(), None))
        }
        _ => collect_map_values(entries, &ValueType::Strings(None)),
    }
}
