//! Parses the argument of `--input-value`.

use std::{ffi::OsStr, path::Path};

use dlferry::{Model, Result, StringTensor, Tensor, Value, ValueType, bail};
use serde_json::Value as Json;

use super::inputs::{NamedValue, list_splits, load_single_value};

/// Parses `NAME=VALUE`, where `VALUE` is a literal or a tensor file. Both parts may contain `=`.
pub(crate) fn parse_input_value(model: &Model, argument: &OsStr) -> Result<NamedValue> {
    let inputs = model.inputs();
    let find_input = |name: &str| inputs.iter().find(|input| input.name() == name.trim());
    let splits = list_splits(argument);
    let split = splits.iter().find(|(name, _)| find_input(name).is_some()).or(splits.first());
    let Some((name, text)) = split else {
        bail!(InvalidArgument, "--input-value: expected NAME=VALUE, got {argument:?}");
    };
    let (name, input, path) = (name.trim(), find_input(name), Path::new(text));
    let is_string = input.is_some_and(|input| matches!(input.value_type(), ValueType::Strings(_)));
    let value = match text.to_str().filter(|_| !is_string).and_then(parse_numbers) {
        Some(tensor) => Value::from(tensor),
        None if path.is_file() => load_single_value(path, input)?.1,
        // The fold rejects an unknown name, with a suggestion.
        None if is_string || input.is_none() => {
            StringTensor::new([text.as_encoded_bytes()], &[])?.into()
        }
        None => bail!(
            InvalidArgument,
            "input {name:?}: expected a number, true, false, a list or an existing tensor file, got {text:?}"
        ),
    };
    Ok((name.into(), value))
}

/// Parses a number, a boolean, or a nested list of them. The outer brackets may be omitted.
fn parse_numbers(text: &str) -> Option<Tensor> {
    let text = text.trim().to_lowercase();
    if let (Ok(number), Err(_)) = (text.parse::<f64>(), text.parse::<i64>()) {
        return Tensor::from_slice(&[number], &[]).ok();
    }
    let parse = |text: &str| serde_json::from_str::<Json>(text).ok();
    let json = parse(&text).or_else(|| parse(&format!("[{text}]")).filter(|_| !text.is_empty()))?;
    let mut shape = Vec::new();
    let mut items = vec![&json];
    while let Some(Json::Array(first)) = items.first() {
        shape.push(first.len() as i64);
        let rows = items.iter().map(|item| item.as_array().filter(|row| row.len() == first.len()));
        items = rows.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect();
    }
    let integers = items.iter().map(|item| item.as_i64().or(item.as_bool().map(i64::from)));
    match integers.collect::<Option<Vec<_>>>() {
        Some(integers) => Tensor::from_vec(integers, &shape).ok(),
        None => {
            let numbers: Option<Vec<_>> = items.iter().map(|item| item.as_f64()).collect();
            Tensor::from_vec(numbers?, &shape).ok()
        }
    }
}
