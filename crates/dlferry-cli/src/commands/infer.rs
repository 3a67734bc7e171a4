//! `dlferry infer`.

use std::path::{Path, PathBuf};

use dlferry::{
    Dim, ExternalData, Model, Result, SaveOptions, ValueType, error,
    fold::{InferOptions, Inference, infer},
};
use serde_json::json;

use crate::{
    arguments::dims::{DimFlags, resolve_dims},
    console::{CommandOutput, print_warnings},
    format::{format_count, format_data_file, format_list, format_value_infos},
    json::serialize_value_info,
};

#[derive(clap::Args)]
pub(crate) struct InferArguments {
    /// The .onnx file
    #[arg(value_name = "IN")]
    input_path: PathBuf,
    /// Save the model here with the inferred types as value_info, instead of listing them. It may
    /// be the same file as IN
    #[arg(value_name = "OUT")]
    output_path: Option<PathBuf>,
    #[command(flatten)]
    dim_flags: DimFlags,
    /// When to store weights as external data: auto, always (1 KiB or more) or never
    #[arg(long, value_name = "WHEN", default_value = "auto", requires = "output_path")]
    external_data: ExternalData,
}

pub(crate) fn run_command(arguments: &InferArguments) -> Result<CommandOutput> {
    let mut model = Model::open(&arguments.input_path)?;
    let mut options = InferOptions::new();
    for (name, size) in resolve_dims(&arguments.dim_flags.dims, &[&model]) {
        options = options.dim(name, *size);
    }
    for (name, shape) in arguments.dim_flags.resolve_input_shapes(&model) {
        let to_number = |dim: &Dim| match dim {
            Dim::Fixed(value) => Ok(*value),
            Dim::Unknown => Ok(-1),
            Dim::Named(dim) => Err(error!(
                InvalidArgument,
                "input {name:?}: expected a number, got {dim:?}; only `fold` can name a dimension"
            )),
        };
        let shape = shape.iter().map(to_number).collect::<Result<Vec<_>>>()?;
        options = options.input_shape(name, &shape);
    }
    let inference = infer(&model, &options)?;
    let mut json = json!({
        "values": inference.values().iter().map(serialize_value_info).collect::<Vec<_>>(),
        "losses": inference.losses(),
        "data_file": null,
        "warnings": [],
    });
    let mut lines = format_summary(&inference);
    let Some(output_path) = &arguments.output_path else {
        return Ok(CommandOutput::new(
            [format_value_infos(inference.values()), lines].concat(),
            json,
        ));
    };
    let mut warnings = inference.annotate(&mut model)?;
    let saved =
        model.save(output_path, SaveOptions::new().external_data(arguments.external_data))?;
    warnings.extend_from_slice(saved.warnings());
    print_warnings(&warnings);
    json["warnings"] = warnings.into();
    json["data_file"] = saved.data_file().map(Path::to_string_lossy).into();
    lines.extend(saved.data_file().map(format_data_file));
    Ok(CommandOutput::new(lines, json).with_output_file(output_path))
}

fn is_fully_known(value_type: &ValueType) -> bool {
    match value_type {
        ValueType::Sequence(inner) | ValueType::Optional(inner) | ValueType::Map(_, inner) => {
            is_fully_known(inner)
        }
        other => other.shape().is_some_and(|dims| !dims.contains(&Dim::Unknown)),
    }
}

fn format_summary(inference: &Inference) -> Vec<String> {
    let values = inference.values();
    let known_count = values.iter().filter(|value| is_fully_known(value.value_type())).count();
    let total = format_count(values.len(), "value");
    let mut lines = vec![format!("inferred the full shape of {known_count} of {total}")];
    let losses = inference.losses();
    if !losses.is_empty() {
        lines.push(format!("shape information is lost at {}", format_count(losses.len(), "node")));
        lines.extend(format_list("  ", losses.iter().map(ToString::to_string)));
    }
    lines
}
