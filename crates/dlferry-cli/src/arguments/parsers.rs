//! Parsers for flag values. clap prefixes their errors with the flag and the rejected value.

use std::time::Duration;

use dlferry::{Model, fold::Tolerance};
use dlferry_ort::internal::convert_timeout;

pub(crate) fn parse_tolerance(text: &str) -> Result<f64, &'static str> {
    let bound = text.trim().parse().ok().filter(|&bound| Tolerance::new(bound, 0.0).is_ok());
    bound.ok_or("expected a non-negative number, such as 1e-5")
}

pub(crate) fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    let entry = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
    let (key, value) = entry.ok_or("expected KEY=VALUE with a non-empty KEY")?;
    Ok((key.trim().into(), value.trim().into()))
}

/// Parses a number of seconds with an optional `s` suffix, or of milliseconds with an `ms` suffix.
pub(crate) fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let (number, seconds_per_unit) = match text.strip_suffix("ms") {
        Some(number) => (number, 1e-3),
        None => (text.strip_suffix('s').unwrap_or(text), 1.0),
    };
    let number = number.trim().parse::<f64>().ok();
    let timeout = number.and_then(|number| convert_timeout(number * seconds_per_unit).ok());
    let timeout =
        timeout.ok_or("expected a non-negative duration, such as 2.5 (seconds) or 500ms")?;
    Ok(timeout.unwrap_or(Duration::MAX))
}

/// Splits each of `arguments` at its commas, unless the entire argument names a value of `model`.
pub(crate) fn split_value_names<'a>(model: &Model, arguments: &'a [String]) -> Vec<&'a str> {
    let is_value_name = |text: &str| {
        let mut node_values = model.nodes().flat_map(|node| node.input.iter().chain(&node.output));
        node_values.any(|name| name == text)
            || model.inputs().iter().any(|input| input.name() == text)
    };
    let mut names = Vec::new();
    for argument in arguments {
        if is_value_name(argument) {
            names.push(argument.as_str());
        } else {
            names.extend(argument.trim().trim_end_matches(',').split(',').map(str::trim));
        }
    }
    names
}
