//! Loads the tensor files that `--input` flags name.

use std::{
    ffi::{OsStr, OsString},
    path::Path,
};

use clap_lex::OsStrExt;
use dlferry::{CopyPolicy, Result, Value, ValueInfo, ValueType, Weights, bail};

/// A value that was loaded from a file, and its name. The name is empty if the file stores none.
pub(crate) type NamedValue = (String, Value);

/// Loads the files of all `--input` flags for a model whose inputs are `declared_inputs`.
pub(crate) fn load_inputs(
    declared_inputs: &[ValueInfo],
    arguments: &[OsString],
) -> Result<Vec<NamedValue>> {
    let mut inputs = Vec::new();
    for argument in arguments {
        inputs.extend(load_argument(declared_inputs, argument)?);
    }
    Ok(inputs)
}

/// Loads the inputs of one `--input` flag. `argument` is `NAME=FILE`, or only `FILE` if the file
/// stores the names or the model has a single input.
fn load_argument(declared_inputs: &[ValueInfo], argument: &OsStr) -> Result<Vec<NamedValue>> {
    if let Some((name, path)) = split_name_and_path(declared_inputs, argument) {
        let input = declared_inputs.iter().find(|input| input.name() == name);
        return Ok(vec![(name, load_single_value(path, input)?.1)]);
    }
    let path = Path::new(argument);
    let only_input = if let [input] = declared_inputs { Some(input) } else { None };
    let file = open_values(path, only_input)?;
    if file.names().len() > 1 {
        return file.names().map(|name| read_value(&file, name)).collect();
    }
    let (stored_name, value) = read_single_value(path, &file)?;
    if only_input.is_none() && stored_name.is_empty() {
        let path = path.display();
        bail!(Name, "{path}: file stores no input name; pass the name as NAME={path}");
    }
    Ok(vec![(only_input.map_or(stored_name, |input| input.name().into()), value)])
}

/// Opens `path`, decoding a `.pb` file as the type of `declaration`, if there is one.
fn open_values(path: &Path, declaration: Option<&ValueInfo>) -> Result<Weights> {
    Weights::open_values(path, declaration.map_or(&ValueType::Unknown, ValueInfo::value_type))
}

/// Splits `NAME=FILE`, where both parts may contain `=`. Prefers a split whose name is in
/// `declared_inputs`, and otherwise returns `None` if the entire `argument` is an existing path.
fn split_name_and_path<'a>(
    declared_inputs: &[ValueInfo],
    argument: &'a OsStr,
) -> Option<(String, &'a Path)> {
    let splits = list_splits(argument);
    let is_declared = |name: &str| declared_inputs.iter().any(|input| input.name() == name.trim());
    let (name, file) = match splits.iter().find(|(name, _)| is_declared(name)) {
        Some(split) => split,
        None if splits.is_empty() || Path::new(argument).exists() => return None,
        None => &splits[0],
    };
    let file = match file.to_str() {
        Some(text) => Path::new(text.trim()),
        None => Path::new(*file),
    };
    Some((name.trim().into(), file))
}

/// Returns every split of `argument` at an `=` that yields a UTF-8 name, shortest name first.
pub(super) fn list_splits(argument: &OsStr) -> Vec<(String, &OsStr)> {
    let mut splits = Vec::new();
    let mut name_segments = Vec::new();
    let mut remainder = argument;
    while let Some((prefix, suffix)) = remainder.split_once("=")
        && let Some(segment) = prefix.to_str()
    {
        name_segments.push(segment);
        splits.push((name_segments.join("="), suffix));
        remainder = suffix;
    }
    splits
}

/// Loads a file that must contain exactly one value.
pub(crate) fn load_single_value(
    path: &Path,
    declaration: Option<&ValueInfo>,
) -> Result<NamedValue> {
    read_single_value(path, &open_values(path, declaration)?)
}

fn read_single_value(path: &Path, file: &Weights) -> Result<NamedValue> {
    let path = path.display();
    match file.names().collect::<Vec<_>>()[..] {
        [name] => read_value(file, name),
        [] => bail!(InvalidArgument, "{path}: expected 1 tensor, found none"),
        ref names => bail!(
            InvalidArgument,
            "{path}: expected 1 tensor, found {}; omit NAME= to use all of them as inputs",
            names.len()
        ),
    }
}

fn read_value(file: &Weights, name: &str) -> Result<NamedValue> {
    Ok((name.into(), file.get(name, CopyPolicy::IfNeeded)?))
}
